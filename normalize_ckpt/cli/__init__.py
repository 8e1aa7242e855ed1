"""The command line: the only place that prints."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import click

import normalize_ckpt
from normalize_ckpt import NormalizeError, UsageError
from normalize_ckpt.cli import display
from normalize_ckpt.report import Result

R = TypeVar("R", bound=Result)
CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
SIGNALLED = 128  # plus the signal's number, as shells report it


class Commands(click.Group):
    """`convert` is the default command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names, "--version"):
            args = ["convert", *args]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        self.commands["convert"].format_options(ctx, formatter)


@click.group(cls=Commands, context_settings=CONTEXT, subcommand_metavar="SRC DST | COMMAND ...")
@click.version_option(normalize_ckpt.__version__, message="%(prog)s %(version)s")
def commands() -> None:
    """Turn any LLM checkpoint into one that an inference engine loads.

    \b
      normalize-ckpt in/ out/ --target vllm --tp 2
    """


def output_options(command: Callable[..., int]) -> Callable[..., int]:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    quiet = click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
    return as_json(quiet(command))


def run(work: Callable[..., R], show: Callable[[R, bool], None], given: dict[str, Any]) -> int:
    as_json, quiet = given.pop("as_json"), given.pop("quiet")
    with display.progress(quiet) as progress:
        result = work(**given, progress=progress)
    if as_json:
        click.echo(json.dumps(result.to_dict()))
    else:
        show(result, quiet)
    return 0 if result.ok else 1


@commands.command()
@click.argument("src")
@click.argument("dst")
@click.option("--target", default="vllm", metavar="vllm|hf", help="Who will load it. [vllm]")
@click.option("--engine-version", metavar="V", help="[the installed vLLM's, else the newest known]")
@click.option("--tp", default=1, metavar="N", help="Tensor-parallel size. [1]")
@click.option("--layout", metavar="hf|ranks", help="[ranks if --tp is above 1, else hf]")
@click.option("--base", metavar="PATH", help="An adapter's base, or a config and tokenizer to use.")
@click.option(
    "--lora", multiple=True, metavar="PATH[:WEIGHT]", help="Merge an adapter; repeatable."
)
@click.option("--already-merged", is_flag=True, help="Leave out an adapter that lies in SRC.")
@click.option(
    "--residual-base", is_flag=True, help="The base is the one that PiSSA or kin changed."
)
@click.option("--dtype", default="auto", metavar="NAME", help="bfloat16, float16, float32. [auto]")
@click.option("--dequantize", is_flag=True, help="Decode GPTQ, AWQ, NF4, FP4 or FP8 weights.")
@click.option("--drop", multiple=True, metavar="GLOB", help="Leave out tensors; repeatable.")
@click.option("--device", default="auto", metavar="NAME", help="cpu, cuda or cuda:N. [auto]")
@click.option("--threads", type=int, metavar="N", help="[twice the usable cores]")
@click.option("--max-memory", metavar="SIZE", help="Use fewer threads to stay below this.")
@click.option("--max-shard-size", metavar="SIZE", help="The largest weights file. [5GB]")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and write nothing.")
@click.option("--force", is_flag=True, help="Replace an older or damaged output of this tool.")
@output_options
def convert(**given: Any) -> int:
    """Convert the checkpoint SRC into the folder DST (the default)."""
    return run(normalize_ckpt.convert, display.show_report, given)


@commands.command()
@click.argument("folder")
@output_options
def verify(**given: Any) -> int:
    """Check a folder's files against its SHA256SUMS."""
    return run(normalize_ckpt.verify, display.show_verification, given)


@commands.command()
@click.argument("a")
@click.argument("b")
@click.option("--atol", default=0.0, metavar="X", help="The largest difference to accept. [0]")
@click.option("--base", metavar="PATH", help="The base of a side that is an adapter.")
@click.option("--logits", is_flag=True, help="Run both in transformers, with adapters unmerged.")
@click.option("--max-memory", metavar="SIZE", help="With --logits, keep the rest on disk.")
@output_options
def diff(**given: Any) -> int:
    """Compare two checkpoints, whatever their formats."""
    return run(normalize_ckpt.diff, display.show_comparison, given)


def _terminate(number: int, _frame: object) -> NoReturn:
    raise SystemExit(SIGNALLED + number)  # unwinds, so that the staged files are removed


def execute(args: list[str]) -> int:
    try:
        return int(commands.main(args, "normalize-ckpt", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as problem:
        problem.show()
        return problem.exit_code
    except click.UsageError as problem:
        error: NormalizeError = UsageError(problem.format_message(), "see normalize-ckpt --help")
    except click.Abort:
        return SIGNALLED + signal.SIGINT
    except NormalizeError as problem:
        error = problem
    display.show_error(error)
    if "--json" in args:
        fields = {"type": type(error).__name__, "message": error.message, "fix": error.fix}
        click.echo(json.dumps({"ok": False, "error": fields | {"exit_code": error.exit_code}}))
    return error.exit_code


def main() -> NoReturn:
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # numpy would start threads that we never use
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(100_000)  # imports and headers make many objects and next to no cycles
    code = execute(sys.argv[1:])
    gc.freeze()  # spares the last collection, at exit
    sys.exit(code)
