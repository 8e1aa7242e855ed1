"""The command line's help, its flags, and the values that a shell completes."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import click

from normalize_ckpt.codes import codes

# What each command does, and examples.
HELP = {
    "convert": (
        "Convert the checkpoint SRC into the folder DST. Paths may be s3://, gs:// or az:// "
        "URLs, and DST may be hf://org/name. This is the default command.",
        "in/ out/ --tp 2 --gpu-arch h100",
        "base/ out/ --lora sft/ --lora style/:0.5 --dtype bf16",
    ),
    "check": (
        "Say whether SRC serves as it is, and if not, what to run. Rank files are judged at their "
        "own TP, PP and EP sizes unless others are given.",
        "in/ --tp 8 --engine-version 0.35.0",
        "adapter/ --base llama/",
    ),
    "eval": (
        "Run SRC on a short text, in little memory, and say whether it still predicts it.",
        "out/",
        "out/ --server http://localhost:8000",
    ),
    "inspect": ("Show the format, architecture, dtypes and sizes of SRC.", "model.gguf --tensors"),
    "verify": ("Verify a folder against its SHA256SUMS or the Hub's hashes.", "out/"),
    "diff": ("Compare two checkpoints, whatever their formats.", "in/ out/ --atol 1e-3"),
    "batch": ("Run the conversions that the TOML file JOBS lists.", "jobs.toml --dry-run"),
    "explain": ("Give the cause and the remedy of a code that a message shows.", "tp-indivisible"),
}
# By group in --help. A command has the flags whose first spelling is a keyword of its function.
FLAGS = {
    "Engine": {
        "--target vllm|sglang|hf": "The engine that will load the model. [default: vllm]",
        "--engine-version VERSION": "Its release. [default: the installed one, else the newest]",
        "--engine-python PATH": "Ask the vLLM that is installed for this interpreter.",
        "--gpu-arch GPU": "The GPU that will serve it, such as h100, l40s or sm90.",
    },
    "Parallelism": {
        "--tp --tensor-parallel-size -tp N": "The tensor-parallel size. [default: 1]",
        "--pp --pipeline-parallel-size -pp N": "The pipeline-parallel size. [default: 1]",
        "--ep --enable-expert-parallel": "Give each rank whole experts.",
        "--layout hf|ranks": "An ordinary Hugging Face folder, or files for each rank. "
        "[default: ranks for more than one GPU]",
        "--pad-for-tp": "Add zero heads and MLP units until the TP size divides them.",
    },
    "Source and adapters": {
        "--base PATH": "An adapter's base model, or a folder with a config and tokenizer to use.",
        "--lora PATH[:WEIGHT]": "Merge this adapter. May be repeated.",
        "--no-merge": "Write an adapter for vLLM's --enable-lora instead of merging it.",
        "--already-merged": "Leave out an adapter that lies in SRC and is in its weights already.",
        "--residual-base": "The base is the one that PiSSA or a similar method modified.",
        "--qlora": "Round the 16-bit base through NF4 before merging, as QLoRA trained on it.",
        "--source-engine VERSION[:MOE_BACKEND]": "The vLLM that saved the source's rank files.",
        "--verify-source": "Verify every file of the inputs against its checksum first.",
        "--no-verify-source": "Skip the checksums that came with the weights.",
    },
    "Weights": {
        "--dtype DTYPE": "Cast to bf16, fp16 or fp32. [default: auto]",
        "--dequantize": "Dequantize GPTQ, AWQ, FP8 and other quantized safetensors.",
        "--quantize SCHEME": "Quantize to fp8, fp8-block, w8a8, w8a16, w4a16, mxfp4 or nvfp4; or "
        "keep the format of a quantized base while merging.",
        "--keep-precision GLOB": "Leave the layers that match unquantized. May be repeated.",
        "--text-only": "Keep only the language model of a vision-language model.",
        "--drop GLOB": "Leave out the tensors that match. May be repeated.",
        "--rename OLD=NEW": "Replace a prefix of tensor names. May be repeated.",
        "--pad-vocab N": "Pad the vocabulary to a multiple of N.",
    },
    "Config and other files": {
        "--set KEY=VALUE": "Set a key of the config or the generation config. May be repeated.",
        "--chat-template FILE": "Use this Jinja file as the chat template.",
        "--copy GLOB": "Also copy the files that match and would stay behind. May be repeated.",
    },
    "Judging": {
        "--allow CODE": "Make this refusal a warning. May be repeated.",
        "--deep": "Also read every value, to find NaN, holes and scales of zero.",
        "--allow-unjudged": "Exit 0 instead of 5 if no problem is found but not all was judged.",
        "--atol X": "The absolute difference to accept: the largest in diff [default: 0], and the "
        "mean from a server's log-probabilities [default: 0.1].",
        "--logits": "Compare logits in transformers, with adapters unmerged.",
        "--eval": "Run the output on a short text, and publish it only if it passes.",
        "--text FILE": "Evaluate on this text instead of the built-in one.",
        "--max-bits-per-byte X": "Fail above this. [default: 1.4 on the built-in text, else none]",
        "--max-kl X": "Fail above this KL divergence from the source, or from A, in nats.",
        "--server URL": "Compare with this OpenAI-compatible server's log-probabilities.",
    },
    "Writing": {
        "--dry-run": "Say what would be done, and write nothing.",
        "--force": "Replace an older or damaged output of this tool.",
        "--max-shard-size SIZE": "The size of the largest weights file. [default: 5GB]",
        "--link": "Hard-link the source's weights files that need no change, instead of copying.",
    },
    "Resources": {
        "--device auto|cpu|cuda": "Where to compute; cuda:N picks a GPU. [default: auto]",
        "--threads N": "The number of worker threads. [default: up to two for each usable core]",
        "--max-memory SIZE": "The most memory to use, such as 2GB.",
        "--ray ADDRESS": "Write on a Ray cluster: HOST:PORT, auto or local.",
    },
    "Printing": {
        "--tensors": "List each tensor's name, dtype and shape.",
        "--json": "Print one JSON object.",
        "--quiet -q": "Print only warnings and errors.",
        "--verbose -v": "Print every detail, such as routine repairs and each stage's time.",
    },
}
PRINTING = ("json", "quiet", "verbose")  # which every command has
PATH = click.Path(readable=False)  # for completion alone: the API judges all values
TYPES: dict[str, Any] = {"N": int, "X": float, "PATH": PATH, "PATH[:WEIGHT]": PATH, "FILE": PATH}


def _complete(metavar: str, _context: object, _parameter: object, typed: str) -> list[str]:
    from normalize_ckpt.dtypes import DTYPE_NAMES
    from normalize_ckpt.mappings import gpus, schemes
    from normalize_ckpt.mappings.vllm.releases import RELEASES

    known: dict[str, Iterable[str]] = {
        "GPU": (*gpus.NAMES, *gpus.ARCHS),
        "DTYPE": ("auto", *DTYPE_NAMES),
        "SCHEME": (*schemes.SCHEMES, schemes.KEEP),
        "VERSION": RELEASES,
        "ADDRESS": ("auto", "local"),
        "CODE": codes(),
    }
    values = metavar.split("|") if "|" in metavar else known.get(metavar.partition("[")[0], ())
    return [value for value in values if value.startswith(typed)]


def argument(name: str) -> click.Argument:
    if name == "code":
        return click.Argument([name], shell_complete=partial(_complete, "CODE"))
    return click.Argument([name], type=PATH)


class Flag(click.Option):
    group = ""


def flags_for(keywords: Mapping[str, Any]) -> Iterator[Flag]:
    """`keywords` are a function's. A flag may be repeated if its default is ()."""
    for group, rows in FLAGS.items():
        for usage, text in rows.items():
            names = [word for word in usage.split() if word.startswith("-")]
            if (keyword := names[0][2:].replace("-", "_")) not in (*keywords, *PRINTING):
                continue
            settings: dict[str, Any] = {"is_flag": True}
            if (metavar := usage.split()[-1]) not in names:
                settings = {"metavar": metavar, "multiple": keywords[keyword] == ()}
                values = {"shell_complete": partial(_complete, metavar)}
                settings |= {"type": TYPES[metavar]} if metavar in TYPES else values
            flag = Flag([*names, keyword], help=text, **settings)
            flag.group = group
            yield flag


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        params = self.get_params(ctx) if ctx.command is self else self.params  # with --help
        options = [each for each in params if isinstance(each, click.Option)]
        for group in FLAGS:
            flags = [flag for flag in options if getattr(flag, "group", "Printing") == group]
            if records := [record for flag in flags if (record := flag.get_help_record(ctx))]:
                with formatter.section(group):
                    formatter.write_dl(records, col_max=26)
