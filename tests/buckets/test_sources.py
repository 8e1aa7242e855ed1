"""Reading from a bucket gives what reading a folder gives, and fetches little else."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from normalize_ckpt import InputError, batch, check, convert, diff, evaluate, inspect, verify
from tests.support import ROOT, consolidated, models, packed, quantizers, writers
from tests.support.bucket import save_noise
from tests.support.samples import ADAPTER, GGUF, MODEL, WEIGHTS, findings, flip_a_bit, hashes

LONG = pytest.mark.buckets
TRAINERS = ROOT / "tests" / "fixtures" / "trainers"


def converted(**options):
    return lambda folder: (convert(MODEL, folder, **options).destination, {})


def pickled(**settings):
    def make(folder):
        shutil.copytree(MODEL, folder, ignore=shutil.ignore_patterns(WEIGHTS))
        torch.save(load_file(MODEL / WEIGHTS), folder / "pytorch_model.bin", **settings)
        return folder, {}

    return make


def quantized(form, **options):
    def make(folder):
        packed.quantize(packed.save_plain(folder, "llama"), form)
        return folder, options

    return make


def trained(name):
    base = {"base": TRAINERS / "zero3-fp16"} if name.startswith("dcp") else {}
    return lambda _: (TRAINERS / name, {"drop": ["extra.*"], **base})


def bitsandbytes(folder):
    quantizers.save_bnb(folder, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    return folder, {"dequantize": True}


def from_meta(folder):
    base = models.save_tiny(folder.with_name("base"), rms_norm_eps=1e-5, rope_theta=5000.0)
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(consolidated.PARAMS["llama"]))
    torch.save(consolidated.as_the_vendor_has_it(base), folder / "consolidated.00.pth")
    return folder, {"base": base}


def with_adapter(folder):
    shutil.copytree(ADAPTER, folder)
    return MODEL, {"lora": folder}


def from_megatron(folder):
    shutil.copytree(run := TRAINERS.with_name("megatron") / "llama", folder)
    shutil.copy(run.with_suffix(".json"), folder / "config.json")
    return folder, {}


def from_mlx(folder):
    original = writers.save_for_mlx(folder.with_name("original"), "llama-tied")
    return writers.mlx_convert(original, folder, 64, 4), {}


def with_mlx_adapter(folder):
    writers.mlx_adapted(base := writers.save_for_mlx(folder.with_name("base"), "qwen2"), folder)
    return folder, {"base": base}


# Each gives a source and its options. A new source format gets a row.
SOURCES = {
    "safetensors": lambda _: (MODEL, {}),
    "shards": converted(max_shard_size="100kB"),
    "rank files": converted(tp=2, pp=2),
    "gguf": lambda _: (GGUF, {}),
    "adapter": lambda _: (ADAPTER, {"base": MODEL}),
    "lora": with_adapter,
    "moe": lambda folder: (models.save_tiny(folder, "mixtral"), {}),
    "torch zip": pickled(),
    "consolidated": from_meta,
    "bitsandbytes": bitsandbytes,
    "megatron": from_megatron,
    **{f"to {s}": lambda _, s=s: (MODEL, {"quantize": s}) for s in ("fp8", "nvfp4")},
    "mlx": from_mlx,
    "mlx adapter": with_mlx_adapter,
    **{form: quantized(form) for form in ("gptq", "awq", "fp8-block", "w4a16")},
    **{f"{f} decoded": quantized(f, dequantize=True) for f in ("gptq", "awq", "fp8-block", "w8a8")},
    **{path.name: trained(path.name) for path in sorted(TRAINERS.glob("[a-z]*")) if path.is_dir()},
}
QUICK = {("adapter", "ranks"), ("dcp-tp", "hf")}
CASES = [
    pytest.param(name, layout, marks=() if (name, layout) in QUICK else LONG)
    for name in SOURCES
    for layout in ("hf", "ranks")
]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_the_bytes_are_those_of_a_local_run(bucket, local, tmp_path, name, layout):
    source, options = SOURCES[name](tmp_path / "source")
    options = options | {"tp": 2, "layout": layout, "engine_version": "0.35.0", "gpu_arch": "h100"}
    urls = {key: bucket.upload(options[key]) for key in options.keys() & {"base", "lora"}}
    convert(bucket.upload(source), bucket.url("out"), **options | urls)
    assert bucket.hashes("out") == local(source, **options)


def test_headers_are_all_that_planning_fetches_and_a_job_fetches_once(bucket, tmp_path, out):
    source = save_noise(tmp_path / "noise", 8, 2 << 20)
    url, size = bucket.upload(source), (source / WEIGHTS).stat().st_size
    assert check(url, target="hf").source.name == "noise"
    assert convert(url, bucket.url("out"), target="hf", dry_run=True).status == "planned"
    assert bucket.proxy.fetched() < 300_000
    assert not bucket.proxy.changes()
    bucket.proxy.log.clear()
    bucket.proxy.delay, bucket.proxy.most_busy = 0.02, 0
    convert(url, out, target="hf", threads=1)
    assert size <= bucket.proxy.fetched() < 1.02 * size
    assert sum(request.path.endswith(WEIGHTS) for request, _ in bucket.proxy.log) < 10
    assert bucket.proxy.most_busy > 1
    assert diff(source, out).ok


@LONG
@pytest.mark.parametrize("options", [{"tp": 8}, {"tp": 2, "dtype": "fp32"}, {"tp": 2, "pp": 2}])
def test_ranks_share_what_is_fetched(bucket, local, tmp_path, options):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 8192}
    source = models.save_tiny(tmp_path / "wide", **sizes)
    convert(bucket.upload(source), bucket.url("out"), layout="ranks", **options)
    assert bucket.proxy.fetched(WEIGHTS) < 1.1 * (source / WEIGHTS).stat().st_size
    assert bucket.hashes("out") == local(source, layout="ranks", **options)


@LONG
def test_checksums_are_tested_only_when_a_second_fetch_is_asked_for(bucket, tmp_path, out):
    convert(MODEL, source := tmp_path / "in")
    flip_a_bit(source / WEIGHTS)
    url = bucket.upload(source)
    assert findings(convert(url, out))["source-unverified"].subjects == (f"{url}/{WEIGHTS}",)
    with pytest.raises(InputError) as caught:
        convert(url, tmp_path / "verified", verify_source=True)
    assert caught.value.code == "file-changed"
    assert [finding.code for finding in verify(url).findings] == ["file-changed"]


@pytest.mark.parametrize("name", [WEIGHTS, pytest.param("tokenizer.json", marks=LONG)])
def test_a_source_that_is_replaced_stops_the_job(bucket, name):
    url, data = bucket.upload(MODEL, "in"), (MODEL / name).read_bytes()

    def replace(request):
        if request.method == "PUT":
            bucket.proxy.fault = lambda _: None
            bucket.put(f"in/{name}", data[:-1] + bytes([data[-1] ^ 1]))

    bucket.proxy.fault = replace
    with pytest.raises(InputError, match=f"{url}/{name} changed while"):
        convert(url, bucket.url("out"))
    assert not bucket.names("out")


@LONG
def test_every_command_takes_a_url(bucket):
    model, gguf = bucket.upload(MODEL), bucket.upload(GGUF)
    assert inspect(gguf, tensors=True).tensors == inspect(GGUF, tensors=True).tensors
    assert diff(model, MODEL).ok
    assert not diff(model, gguf).ok
    ours, theirs = (check(source, deep=True, tp=2) for source in (model, MODEL))
    assert (ours.findings, ours.tp_sizes) == (theirs.findings, theirs.tp_sizes)
    assert ours.command.startswith(f"vllm serve {model} ")
    assert evaluate(model).perplexity == evaluate(MODEL).perplexity
    adapter = bucket.upload(ADAPTER)
    assert evaluate(adapter, base=model).perplexity == evaluate(ADAPTER).perplexity
    assert check(gguf).findings[0].command.split()[1:3] == [gguf, f"{gguf[:-5]}-normalized"]


@LONG
def test_an_adapter_finds_its_base_and_takes_a_weight(bucket, local, adapter, base, out):
    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=bucket.upload(base))
    convert(url := bucket.upload(adapter), out)
    assert hashes(out)[WEIGHTS] == local(adapter, base=base)[WEIGHTS]
    convert(base, out, lora=f"{url}:0.5", force=True)
    assert hashes(out)[WEIGHTS] == local(base, lora=f"{adapter}:0.5")[WEIGHTS]


@LONG
def test_a_batch_globs_in_a_bucket(bucket, local, tmp_path):
    bucket.upload(MODEL, "runs/a b+c/tiny-llama")
    bucket.upload(GGUF, f"runs/q/{GGUF.name}")
    job = f"[[job]]\nsrc = '{bucket.url('runs/*/tiny*')}'\ndst = '{bucket.url('out/{name}')}'\n"
    (tmp_path / "jobs.toml").write_text(job)
    assert [job.error for job in batch(tmp_path / "jobs.toml").jobs] == [None, None]
    assert bucket.hashes("out/a b+c-tiny-llama") == local(MODEL)
    assert bucket.hashes("out/q-tiny-q8_0") == local(GGUF)


@LONG
def test_a_jobs_file_in_a_bucket_has_paths_relative_to_it(bucket, local):
    bucket.upload(MODEL, "models/tiny-llama")
    bucket.put("jobs/all.toml", b"[[job]]\nsrc = '../models/*'\ndst = '../out/{name}'\n")
    assert [job.error for job in batch(bucket.url("jobs/all.toml")).jobs] == [None]
    assert bucket.hashes("out/tiny-llama") == local(MODEL)


@LONG
@pytest.mark.parametrize("name", ["50% of [it]", "ü#1", "a=b&c", "a%20b", "x~y{z}^"])
def test_keys_are_taken_as_they_are_typed(bucket, local, name):
    url = bucket.upload(MODEL, f"{name}/tiny-llama")
    bucket.put(f"{name}/tiny-llama/", b"")  # as a console marks a folder
    convert(f"{url}/", bucket.url(f"{name}/{name}/"))
    assert bucket.hashes(f"{name}/{name}") == local(MODEL)
