"""The commands, and how the process starts and ends. `display` does the printing."""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

import normalize_ckpt
from normalize_ckpt import NormalizeError, UsageError, display
from normalize_ckpt.codes import codes
from normalize_ckpt.commands.explain import explain
from normalize_ckpt.errors import os_failures
from normalize_ckpt.flags import PATH, Command, completion, flags_for
from normalize_ckpt.report import Result, error_fields
from normalize_ckpt.signals import exiting

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
OWN_FLAGS = ("--version", "--make-fragment")
SHARED_FLAGS = ("--json", "--quiet", "-q", "--verbose", "-v")
SIGNALLED = 128  # plus the signal's number, as shells report it


class Commands(click.Group):
    """`convert` is the default command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        shared = list(takewhile(SHARED_FLAGS.__contains__, args))
        first, *rest = args[len(shared) :] or [""]
        if first in self.commands:
            args = [first, *shared, *rest]
        elif args and args[0] not in (*ctx.help_option_names, *OWN_FLAGS):
            meant = get_close_matches(first, self.commands, 1, cutoff=0.75)
            if meant and first.isalpha() and not os.path.lexists(first):
                raise UsageError(
                    f"{first} is neither a command nor a path", f"did you mean {meant[0]}?"
                )
            args = ["convert", *args]
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        self.commands["convert"].format_options(ctx, formatter)
        with formatter.section("About this tool"):
            formatter.write_dl([r for p in self.get_params(ctx) if (r := p.get_help_record(ctx))])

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
@click.option(
    "--make-fragment",
    is_flag=True,
    expose_value=False,
    callback=_show_fragment,
    help="Show the path of rules to include in a Makefile.",
)
def commands() -> None:
    """Turn any LLM checkpoint into one that an inference engine loads.

    \b
    Examples:
      normalize-ckpt check in/ --tp 2               Will it serve as it is?
      normalize-ckpt in/ out/ --tp 2                Repair it, and shard it for two GPUs
      normalize-ckpt adapter/ out/ --base llama/    Merge a LoRA adapter
      normalize-ckpt model-Q4_K_M.gguf out/         Dequantize a GGUF file
      normalize-ckpt explain tp-indivisible         What does this code mean?
    """


def _add(
    work: Callable[..., Result],
    show: Callable[[Any, int], None],
    usage: str,
    text: str,
    *examples: str,
) -> None:
    """The command's flags are the keywords of `work`. Those not given keep its defaults."""
    keywords, (name, *arguments) = work.__kwdefaults__ or {}, usage.split()

    def run(**values: Any) -> int:
        source = click.get_current_context().get_parameter_source
        given = {
            k: v for k, v in values.items() if source(k) is not click.core.ParameterSource.DEFAULT
        }
        as_json, detail = given.pop("json", False), given.pop("verbose", 0) - given.pop("quiet", 0)
        with display.progress(quiet=detail < 0) as progress:
            result = work(**given, **({"progress": progress} if "progress" in keywords else {}))
        with os_failures("standard output"), suppress(BrokenPipeError):  # as under `| head`
            click.echo(json.dumps(result.to_dict())) if as_json else show(result, detail)
        return result.exit_code

    params: list[click.Parameter] = [
        click.Argument([each], shell_complete=completion(codes))
        if each == "CODE"
        else click.Argument([each], type=PATH)
        for each in arguments
    ]
    text += "\n\n\b\nExamples:" + "".join(f"\n  normalize-ckpt {name} {each}" for each in examples)
    commands.add_command(
        Command(name, callback=run, params=[*params, *flags_for(keywords)], help=text)
    )


_add(
    normalize_ckpt.convert,
    display.show_report,
    "convert SRC DST",
    "Convert the checkpoint SRC into the folder DST. This is the default command.",
    "in/ out/ --tp 2 --gpu-arch h100",
    "base/ out/ --lora sft/ --lora style/:0.5 --dtype bf16",
)
_add(
    normalize_ckpt.check,
    display.show_diagnosis,
    "check SRC",
    "Say whether SRC serves as it is, and if not, what to run. Rank files are judged at their own "
    "TP, PP and EP sizes unless others are given.",
    "in/ --tp 8 --engine-version 0.35.0",
    "adapter/ --base llama/",
)
_add(
    normalize_ckpt.inspect,
    display.show_description,
    "inspect SRC",
    "Show the format, architecture, dtypes and sizes of SRC.",
    "model.gguf --tensors",
)
_add(
    normalize_ckpt.verify,
    display.show_verification,
    "verify FOLDER",
    "Verify a folder against its SHA256SUMS or the Hub's hashes.",
    "out/",
)
_add(
    normalize_ckpt.diff,
    display.show_comparison,
    "diff A B",
    "Compare two checkpoints, whatever their formats.",
    "in/ out/ --atol 1e-3",
    "adapter/ merged/ --base llama/ --logits",
)
_add(
    normalize_ckpt.batch,
    display.show_batch,
    "batch JOBS",
    "Run the conversions that the TOML file JOBS lists.",
    "jobs.toml --dry-run",
)
_add(
    explain,
    display.show_explanation,
    "explain CODE",
    "Give the cause and the remedy of a code that a message shows.",
    "tp-indivisible",
)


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
        command = problem.ctx.command_path if problem.ctx else "normalize-ckpt"
        error: NormalizeError = UsageError(problem.format_message(), f"see `{command} --help`")
    except click.Abort:
        return SIGNALLED + signal.SIGINT
    except NormalizeError as problem:
        error = problem
    display.show_error(error_fields(error))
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
