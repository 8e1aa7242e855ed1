"""The commands, and how the process starts and ends. `display` does the printing."""

import atexit
import gc
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from difflib import get_close_matches
from inspect import signature
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click
from click.core import ParameterSource

import normalize_ckpt
from normalize_ckpt import Batch, NormalizeError, Report, UsageError, display, streams
from normalize_ckpt.commands.explain import explain
from normalize_ckpt.flags import HELP, PATH, Command, argument, flags_for
from normalize_ckpt.report import Result, error_fields
from normalize_ckpt.signals import exiting

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
OWN_FLAGS = ("--version", "--make-fragment")
SHARED_FLAG = re.compile("--json|--quiet|--verbose|-[qv]+")
SIGNALLED = 128  # plus the signal's number, as shells report it


class Commands(click.Group):
    """`convert` is the default command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        shared = list(takewhile(SHARED_FLAG.fullmatch, args))
        if (rest := args[len(shared) :]) and rest[0] in self.commands:
            args = [rest[0], *shared, *rest[1:]]
        elif args and args[0] not in (*ctx.help_option_names, *OWN_FLAGS):
            if not ctx.resilient_parsing:
                self._refuse_mistyped_command(ctx, args)
            args = ["convert", *args]
        return super().parse_args(ctx, args)

    def _refuse_mistyped_command(self, ctx: click.Context, args: list[str]) -> None:
        lenient: dict[str, Any] = {"resilient_parsing": True, "ignore_unknown_options": True}
        word = str(self.commands["convert"].make_context("", args[:], ctx, **lenient).params["src"])
        meant = get_close_matches(word, [*self.commands, *OWN_FLAGS], 1, cutoff=0.8)
        if meant and word.lstrip("-").isalpha() and not os.path.lexists(word):
            raise UsageError(f"{word} does not exist", f"did you mean `normalize-ckpt {meant[0]}`?")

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


def _command(
    work: Callable[..., Result], show: Callable[[Any, int], None], name: str = ""
) -> Command:
    """Its arguments and flags are those of `work`. The flags not given keep its defaults."""
    name, keywords = name or work.__name__, work.__kwdefaults__ or {}

    def run(**values: Any) -> int:
        source = click.get_current_context().get_parameter_source
        given = {key: v for key, v in values.items() if source(key) is not ParameterSource.DEFAULT}
        as_json, detail = given.pop("json", False), given.pop("verbose", 0) - given.pop("quiet", 0)
        with display.progress(quiet=detail < 0) as progress:
            result = work(**given, **({"progress": progress} if "progress" in keywords else {}))
        click.echo(json.dumps(result.to_dict())) if as_json else show(result, detail)
        on_disk = isinstance(result, Report | Batch) and not (as_json or given.get("dry_run"))
        if on_disk and (lost := streams.lost_output()):  # a summary is not worth failing a job
            display.say("warning:", "yellow", f" {lost.message}", err=True)
        return result.exit_code

    text, *examples = HELP[name]
    text += "\n\n\b\nExamples:" + "".join(f"\n  normalize-ckpt {name} {each}" for each in examples)
    arguments = [argument(each) for each in signature(work).parameters if each not in keywords]
    return Command(name, callback=run, params=[*arguments, *flags_for(keywords)], help=text)


commands.add_command(_command(normalize_ckpt.convert, display.show_report))
commands.add_command(_command(normalize_ckpt.check, display.show_diagnosis))
commands.add_command(_command(normalize_ckpt.evaluate, display.show_evaluation, "eval"))
commands.add_command(_command(normalize_ckpt.inspect, display.show_description))
commands.add_command(_command(normalize_ckpt.verify, display.show_verification))
commands.add_command(_command(normalize_ckpt.diff, display.show_comparison))
commands.add_command(_command(normalize_ckpt.batch, display.show_batch))
commands.add_command(_command(explain, display.show_explanation))


def _terminate(number: int, _frame: object) -> NoReturn:
    exiting.set()
    raise SystemExit(SIGNALLED + number)  # unwinds, so that unfinished files are removed


def execute(args: list[str]) -> int:
    try:
        code = int(commands.main(args, "normalize-ckpt", standalone_mode=False))
        if lost := streams.lost_output():
            raise lost
        return code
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
        click.echo(json.dumps({"ok": False, "error": error_fields(error)}))
    return error.exit_code


def main() -> NoReturn:
    streams.protect()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's would never be used
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    gc.set_threshold(100_000)  # imports and headers make many objects and next to no cycles
    atexit.register((last := ExitStack()).close)  # it runs after what Ray and torch register
    try:
        code = execute(sys.argv[1:])
    except SystemExit as stop:
        if exiting.is_set() and sys.modules.keys() & {"ray", "obstore"}:  # they would wait
            os._exit(int(stop.code or 0))
        raise
    last.callback(os._exit, code)  # spares taking 500 modules apart
    for stream in (sys.stdout, sys.stderr):
        last.callback(stream.flush)
    sys.exit(code)
