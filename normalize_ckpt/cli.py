"""The command line: the only place that prints."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

import normalize_ckpt
from normalize_ckpt import NormalizeError, UsageError, display
from normalize_ckpt.errors import os_failures
from normalize_ckpt.report import Result, error_fields
from normalize_ckpt.signals import exiting

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

R = TypeVar("R", bound=Result)
CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
PATH = click.Path(readable=False)  # for completion alone: the API judges paths
SOURCE_ENGINE = "V[:MOE_BACKEND]"
OWN_FLAGS = ("--version", "--make-fragment")
SIGNALLED = 128  # plus the signal's number, as shells report it


class Commands(click.Group):
    """`convert` is the default command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        shared = list(takewhile(("--json", "--quiet", "-q").__contains__, args))
        if (rest := args[len(shared) :]) and rest[0] in self.commands:
            args = [rest[0], *shared, *rest[1:]]
        elif args and args[0] not in (*ctx.help_option_names, *OWN_FLAGS):
            args = ["convert", *args]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        self.commands["convert"].format_options(ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """The first word may be a command, or already a flag or the source of `convert`."""
        items = super().shell_complete(ctx, incomplete)
        if incomplete.startswith("-"):
            flags = self.commands["convert"].shell_complete(ctx, incomplete)
            return list({item.value: item for item in (*items, *flags)}.values())
        return items or PATH.shell_complete(ctx, self.params[0], incomplete)


def _show_fragment(ctx: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        path = Path(normalize_ckpt.__file__).with_name("convert.mk")
        click.echo(str(path).replace(" ", "\\ "))  # as make's `include` wants it
        ctx.exit()


@click.group(cls=Commands, context_settings=CONTEXT, subcommand_metavar="SRC DST | COMMAND ...")
@click.version_option(normalize_ckpt.__version__, message="%(prog)s %(version)s")
@click.option("--make-fragment", is_flag=True, expose_value=False, callback=_show_fragment)
def commands() -> None:
    """Turn any LLM checkpoint into one that an inference engine loads.

    \b
      normalize-ckpt check in/ --tp 2
      normalize-ckpt in/ out/ --target vllm --tp 2

    --version prints the version, and --make-fragment the path of rules to include in a Makefile.
    """


def output_options(command: Callable[..., int]) -> Callable[..., int]:
    as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    quiet = click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
    return as_json(quiet(command))


def run(work: Callable[..., R], show: Callable[[R, bool], None], given: dict[str, Any]) -> int:
    as_json, quiet = given.pop("as_json"), given.pop("quiet")
    with display.progress(quiet) as progress:
        result = work(**given, progress=progress)
    with os_failures("standard output"), suppress(BrokenPipeError):  # as under `| head`
        if as_json:
            click.echo(json.dumps(result.to_dict()))
        else:
            show(result, quiet)
    return result.exit_code


def engine_options(command: Callable[..., int]) -> Callable[..., int]:
    for flag, metavar, default, text in (
        ("--source-engine", SOURCE_ENGINE, None, "The vLLM that saved rank files itself."),
        ("--base", "PATH", None, "An adapter's base, or a config and tokenizer to use."),
        ("--gpu-arch", "sm80|sm90|sm100", None, "The GPUs, where rank shapes depend on them."),
        ("--engine-python", "PATH", None, "Ask the vLLM that is installed for this interpreter."),
        ("--engine-version", "V", None, "[the installed engine's, else the newest known]"),
        ("--target", "vllm|sglang|hf", "vllm", "Who will load it. [vllm]"),
    ):
        command = click.option(
            flag,
            metavar=metavar,
            default=default,
            help=text,
            type=PATH if metavar == "PATH" else str,
        )(command)
    return command


@commands.command()
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@engine_options
@click.option("--tp", default=1, metavar="N", help="Tensor-parallel size. [1]")
@click.option("--pp", default=1, metavar="N", help="Pipeline-parallel size. [1]")
@click.option("--ep", is_flag=True, help="Give each rank whole experts.")
@click.option("--layout", metavar="hf|ranks", help="[ranks for more than one GPU, else hf]")
@click.option(
    "--lora",
    multiple=True,
    type=PATH,
    metavar="PATH[:WEIGHT]",
    help="Merge an adapter; repeatable.",
)
@click.option("--no-merge", is_flag=True, help="Write an adapter that --enable-lora applies.")
@click.option("--already-merged", is_flag=True, help="Leave out an adapter that lies in SRC.")
@click.option(
    "--residual-base", is_flag=True, help="The base is the one that PiSSA or kin changed."
)
@click.option("--dtype", default="auto", metavar="NAME", help="bfloat16, float16, float32. [auto]")
@click.option("--dequantize", is_flag=True, help="Decode quantized safetensors.")
@click.option("--text-only", is_flag=True, help="Leave out a vision tower.")
@click.option("--drop", multiple=True, metavar="GLOB", help="Leave out tensors; repeatable.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Replace a prefix; repeatable.")
@click.option("--pad-vocab", type=int, metavar="N", help="Grow the vocabulary to a multiple of N.")
@click.option("--pad-for-tp", is_flag=True, help="Add zero heads and units until --tp divides.")
@click.option("--device", default="auto", metavar="NAME", help="cpu, cuda or cuda:N. [auto]")
@click.option("--threads", type=int, metavar="N", help="[twice the usable cores]")
@click.option("--max-memory", metavar="SIZE", help="Use fewer threads to stay below this.")
@click.option("--max-shard-size", metavar="SIZE", help="The largest weights file. [5GB]")
@click.option("--ray", metavar="ADDRESS", help="Write on a Ray cluster: HOST:PORT, auto or local.")
@click.option(
    "--verify-source", is_flag=True, help="First hold the inputs against their checksums."
)
@click.option("--dry-run", is_flag=True, help="Say what would be done, and write nothing.")
@click.option("--force", is_flag=True, help="Replace an older or damaged output of this tool.")
@output_options
def convert(**given: Any) -> int:
    """Convert the checkpoint SRC into the folder DST (the default)."""
    return run(normalize_ckpt.convert, display.show_report, given)


@commands.command()
@click.argument("jobs", type=PATH)
@click.option("--ray", metavar="ADDRESS", help="Write on a Ray cluster: HOST:PORT, auto or local.")
@click.option("--dry-run", is_flag=True, help="Plan every job, and write nothing.")
@click.option("--force", is_flag=True, help="Replace older or damaged outputs of this tool.")
@output_options
def batch(**given: Any) -> int:
    """Run the conversions that the TOML file JOBS lists."""
    return run(normalize_ckpt.batch, display.show_batch, given)


@commands.command()
@click.argument("src", type=PATH)
@engine_options
@click.option(
    "--tp", type=int, metavar="N", help="Tensor-parallel size. [that of rank files, or 1]"
)
@click.option("--pp", type=int, metavar="N", help="Pipeline-parallel size. [likewise]")
@click.option("--ep", is_flag=True, default=None, help="Each rank has whole experts. [likewise]")
@click.option("--deep", is_flag=True, help="Also read every value, for NaN and infinity.")
@output_options
def check(**given: Any) -> int:
    """Say whether SRC would serve as it is, and if not, what to run."""
    return run(normalize_ckpt.check, display.show_diagnosis, given)


@commands.command()
@click.argument("src", type=PATH)
@output_options
def inspect(**given: Any) -> int:
    """Say what SRC is: format, architecture, dtypes and sizes."""
    return run(lambda src, progress: normalize_ckpt.inspect(src), display.show_description, given)


@commands.command()
@click.argument("folder", type=PATH)
@output_options
def verify(**given: Any) -> int:
    """Check a folder's files against its SHA256SUMS or the Hub's hashes."""
    return run(normalize_ckpt.verify, display.show_verification, given)


@commands.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--atol", default=0.0, metavar="X", help="The largest difference to accept. [0]")
@click.option("--base", type=PATH, metavar="PATH", help="The base of a side that is an adapter.")
@click.option(
    "--source-engine", metavar=SOURCE_ENGINE, help="The vLLM that saved rank files itself."
)
@click.option("--logits", is_flag=True, help="Run both in transformers, with adapters unmerged.")
@click.option("--max-memory", metavar="SIZE", help="With --logits, keep the rest on disk.")
@output_options
def diff(**given: Any) -> int:
    """Compare two checkpoints, whatever their formats."""
    return run(normalize_ckpt.diff, display.show_comparison, given)


def _terminate(number: int, _frame: object) -> NoReturn:
    exiting.set()
    raise SystemExit(SIGNALLED + number)  # unwinds, so that unfinished files are removed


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
        with suppress(OSError):  # the error may be that very one
            click.echo(json.dumps({"ok": False, "error": error_fields(error)}))
    return error.exit_code


def main() -> NoReturn:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's would never be used
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    gc.set_threshold(100_000)  # imports and headers make many objects and next to no cycles
    try:
        code = execute(sys.argv[1:])
    except SystemExit as stop:
        if exiting.is_set() and "ray" in sys.modules:  # its exit hooks would wait for the cluster
            os._exit(int(stop.code or 0))
        raise
    try:
        sys.stdout.flush()
    except OSError:  # it has been told, and Python would tell it again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares the last collection, at exit
    sys.exit(code)
