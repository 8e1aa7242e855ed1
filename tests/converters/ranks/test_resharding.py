"""Rank files as a source: ours, and those that vLLM itself saved."""

import shlex
import shutil

import pytest
import torch

from normalize_ckpt import InputError, batch, check, convert, diff, inspect
from normalize_ckpt.cli import execute
from normalize_ckpt.converters.ranks.files import RankFiles
from normalize_ckpt.converters.ranks.inverse import Inverse
from normalize_ckpt.converters.ranks.origin import Origin
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.layout import Piece, Slot, View
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.tensors import Stored
from normalize_ckpt.trace import Header, Step, Trace
from tests.support import families, models
from tests.support.models import (
    assert_same_tensors,
    contents,
    edit_json,
    edit_tensors,
    tensors_in,
    with_tokenizer,
)

RECORD, SECOND = "rank-layout.json", "model-rank-1-part-0.safetensors"
H100 = {"gpu_arch": "sm90", "engine_version": "0.35"}
TP2 = {"tensor_parallel_size": 2}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return lambda k: root / k if (root / k).exists() else with_tokenizer(families.save(root / k, k))


@pytest.fixture
def saved(vllm, tmp_path):
    """As vLLM's save_sharded_state.py leaves it, with all but the weights copied along."""

    def save(source, **flags):
        folder = tmp_path / "saved"
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        vllm.serve(source, save=folder, **flags)
        return folder

    return save


@pytest.fixture
def ranks(base, tmp_path):
    return convert(with_tokenizer(base), tmp_path / "ranks", tp=2, layout="ranks").destination


def found(result):
    return [finding.code for finding in result.findings], [doubt.code for doubt in result.skipped]


def repaired(result):
    """Runs the command that `check` printed."""
    words = shlex.split(result.findings[0].command)
    assert execute([*words[1:], "--quiet"]) == 0
    return words[2]


def test_other_ranks_are_those_of_the_original(base, ranks, adapter, tmp_path):
    for options in ({"tp": 4, "pp": 2, "lora": adapter}, {"target": "hf"}):
        direct, through = (
            contents(
                convert(source, tmp_path / f"{source.name}-out", force=True, **options).destination
            )
            for source in (base, ranks)
        )
        assert direct.keys() == through.keys()
        differing = {name for name in direct if direct[name] != through[name]}
        assert differing <= {"SHA256SUMS", "normalize-ckpt.json"}


def test_every_command_takes_them(base, ranks, adapter, tmp_path):
    assert diff(base, ranks).ok
    assert diff(base, ranks / SECOND).ok  # one file stands for all
    assert diff(convert(adapter, tmp_path / "a", base=ranks).destination, adapter, base=base).ok
    (ranks / "config.json").unlink()
    (jobs := tmp_path / "jobs.toml").write_text('[[job]]\nsrc="ranks"\ndst="b"\nbase="base"')
    assert batch(jobs).ok
    assert_same_tensors(tensors_in(tmp_path / "b"), tensors_in(base))


@pytest.mark.parametrize(
    ("kind", "flags", "source_engine"),
    [
        ("llama-tied", TP2 | {"pipeline_parallel_size": 2}, None),
        ("gpt2", TP2, None),
        ("phi3", TP2, "0.35.0"),
        ("qwen3-moe", TP2 | {"moe_backend": "flashinfer_cutlass"}, "0.35:flashinfer_cutlass"),
        ("qwen3-moe-sparse", TP2, "0.35:flashinfer_cutedsl"),
        ("qwen3-moe", TP2 | {"enable_expert_parallel": True, "sm": 80}, "0.35:triton"),
        ("gpt-oss", TP2, "0.35:triton"),
        ("deepseek-v3", TP2 | {"moe_backend": "triton"}, "0.35:triton"),
    ],
)
@pytest.mark.one_in(2)
def test_what_vllm_saved_comes_back(published, saved, out, refused, kind, flags, source_engine):
    folder = saved(source := published(kind), **flags)
    if source_engine:
        refused(folder, "--source-engine", "nothing says")
        assert found(check(folder, gpu_arch="sm80" if "sm" in flags else None))[1] == [
            "ranks-unjudged"
        ]
    convert(folder, out, target="hf", source_engine=source_engine)
    assert diff(source, folder, source_engine=source_engine).ok
    logits = (models.logits(families.reference(each, kind)) for each in (source, out))
    assert torch.equal(*logits)


def test_a_record_that_vllm_copied_along_is_not_believed(published, saved, tmp_path, out, refused):
    source = published("qwen3-moe")
    folder = saved(convert(source, tmp_path / "ours", tp=2, layout="ranks", **H100).destination)
    assert (folder / RECORD).exists()
    refused(folder, "MoE backend")
    refused(folder, "flashinfer_trtllm", "not known", source_engine="0.35:flashinfer_trtllm")
    result = check(folder, source_engine="0.35:flashinfer_cutedsl", **H100)
    assert found(result) == (["ranks-wrong"], [])  # vLLM would interleave them a second time
    assert [note.code for note in result.notes] == ["record-stale"]
    assert diff(source, repaired(result)).ok


def test_what_vllm_dropped_is_reported_and_not_invented(vllm, published, saved, tmp_path, out):
    folder = saved(source := published("llava"), **TP2)
    [absent] = (f for f in convert(folder, out).findings if f.code == "weights-absent")
    assert absent.warning
    assert set(absent.subjects) == tensors_in(source).keys() - tensors_in(out).keys() != set()
    vllm.serve(out, against=source)
    assert "weights-absent" in [note.code for note in check(out).notes]
    vllm.serve(convert(folder, tmp_path / "four", tp=4, layout="ranks").destination, against=source)


@pytest.mark.parametrize("recorded", [True, False])
def test_files_that_contradict_themselves_are_refused(ranks, refused, recorded):
    if not recorded:
        (ranks / RECORD).unlink()
    before = (ranks / SECOND).read_bytes()
    for name, words in {"model.norm.weight": "differ", "lm_head.weight": "padding"}.items():
        edit_tensors(ranks / SECOND, lambda tensors, name=name: tensors[name].add_(1))
        refused(ranks, SECOND, name, words)
        assert found(check(ranks))[0] == ["ranks-inconsistent"]
        (ranks / SECOND).write_bytes(before)
    shutil.copy(ranks / SECOND, ranks / "model-pp-0-tp-0-part-0.safetensors")
    refused(ranks, "two sets")
    (ranks / "model-pp-0-tp-0-part-0.safetensors").unlink()
    (ranks / SECOND).unlink()
    refused(ranks, "model-rank-1-part-*" if recorded else "the wrong shape")


def test_a_head_that_vllm_untied_is_kept(published, saved, tmp_path):
    source = shutil.copytree(published("llama"), tmp_path / "in")
    edit_json(source / "config.json", tie_word_embeddings=True)
    folder = saved(source, **TP2)
    assert found(result := check(folder)) == (["ranks-wrong"], [])
    assert diff(published("llama"), repaired(result)).ok


def test_what_no_table_can_tell_is_refused(ranks, published, tmp_path, refused):
    (ranks / RECORD).unlink()
    refused(ranks, "vLLM 0.9.0", "not known", source_engine="0.9")
    edit_json(ranks / "config.json", quantization_config={"quant_method": "fp8"})
    refused(ranks, "repacked")
    edit_json(ranks / "config.json", quantization_config=..., architectures=["OlmoForCausalLM"])
    refused(ranks, "no rank layout is known for OlmoForCausalLM")
    assert found(check(ranks)) == ([], ["ranks-unjudged"])
    options = {"tp": 2, "ep": True, "gpu_arch": "sm80", "engine_version": "0.35"}
    dealt = convert(published("deepseek-v3"), tmp_path / "dealt", **options).destination
    (dealt / RECORD).unlink()
    refused(dealt, "--expert-placement-strategy", source_engine="0.35:triton")


def test_check_holds_them_against_the_sizes_and_repairs(published, out):
    sizes = {"tp": 2, "pp": 2, "ep": True}
    convert(published("qwen3-moe"), out, **H100, **sizes)
    result = check(out)
    assert (result.ok, result.tp, result.pp, result.ep) == (True, 2, 2, True)
    assert "--pipeline-parallel-size 2 --enable-expert-parallel --load-format" in result.command
    assert inspect(out).settings.items() >= (sizes | {"vllm": "0.35.0"}).items()
    for given, code in (
        ({"pp": 1}, "pp-mismatch"),
        ({"ep": False}, "ep-mismatch"),
        ({"gpu_arch": "sm80"}, "gpu-mismatch"),
        ({"engine_version": "0.28"}, "ranks-wrong"),
        ({"target": "hf"}, "format-unsupported"),
    ):
        assert found(check(out, **given)) == ([code], [])
    assert not check(out, tp=3).findings[0].repairable
    given = {"tp": 4, "gpu_arch": "sm80", "engine_version": "0.35"}
    assert check(repaired(check(out, **given)), **given).ok


def test_check_knows_which_releases_differ(published, ranks, out):
    assert found(check(ranks, engine_version="0.24")) == ([], [])
    assert found(check(ranks, engine_version="0.99")) == ([], ["ranks-unjudged"])
    convert(published("phi3"), out, tp=2, layout="ranks", engine_version="0.34")
    assert found(check(out, engine_version="0.28")) == ([], [])
    assert found(result := check(out, engine_version="0.35")) == (["ranks-wrong"], [])
    assert check(repaired(result), engine_version="0.35").ok
    (out / RECORD).unlink()
    assert found(check(out)) == ([], ["ranks-unjudged"])
    assert found(check(out, source_engine="0.34")) == (["ranks-wrong"], [])


def run(start, size, step=1):
    return Piece((size,), View(start, (step,)), View(0, (1,)))


def joined(folder, pieces, dtype=DType.BF16, steps=()):
    """A weight of six values, from one piece on each rank."""
    layouts = [{"t": Slot(dtype, piece.shape, (("w", piece),))} for piece in pieces]
    stored = [{"t": Stored(dtype, piece.shape, ())} for piece in pieces]
    trace = Trace({"w": Header(DType.BF16, (6,))}, Parallel(len(pieces)), layouts, {"t": steps})
    return Inverse(RankFiles(folder, trace.parallel, [], stored), Origin(trace, "")).weights({})[
        "w"
    ]


@pytest.mark.parametrize(
    ("pieces", "more", "words"),
    [
        ([run(0, 3), run(2, 3)], {}, "all of its values"),  # as many, but not all
        ([run(0, 3, 2), run(0, 3, 2)], {}, "all of its values"),
        ([run(0, 6)], {"dtype": DType.F16}, "rounded to float16"),
        ([run(0, 6)], {"steps": (Step("round", 0, DType.F16),)}, "rounded to float16"),
        ([run(0, 6)], {"steps": (Step("exp", 0, DType.F32),)}, "exp step"),
    ],
)
def test_only_what_is_exact_is_undone(tmp_path, pieces, more, words):
    assert joined(tmp_path, [run(0, 3, 2), run(1, 3, 2)], DType.F32).dtype is DType.BF16
    assert joined(tmp_path, [run(0, 4), run(2, 4)]).shape == (6,)
    with pytest.raises(InputError, match=f"w cannot be recovered.*{words}"):
        joined(tmp_path, pieces, **more)


def test_ranks_that_share_a_band_read_it_once(ranks, out, monkeypatch):
    read, read_into = [], Reader.read_into

    def counted(self, tensor, offset, buffer):
        read.append(len(buffer))
        read_into(self, tensor, offset, buffer)

    monkeypatch.setattr(Reader, "read_into", counted)
    convert(ranks, out, tp=8, layout="ranks")
    assert sum(read) < 1.5 * inspect(ranks).nbytes
