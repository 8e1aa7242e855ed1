"""The ways in which people name a GPU."""

import pytest

from normalize_ckpt import UsageError, check, convert
from normalize_ckpt.mappings.gpus import ARCHS, NAMES, parse_gpu
from tests.support.models import contents

SPELLINGS = {
    "sm80": ["SM80", "8.0", "A100-80GB", "NVIDIA A100-SXM4-40GB", "a30"],
    "sm86": ["sm_86", "A10", "NVIDIA A10G", "NVIDIA RTX A6000", "NVIDIA GeForce RTX 3090"],
    "sm89": ["89", "l4", "NVIDIA L40S", "nvidia-l4", "NVIDIA RTX 6000 Ada Generation"],
    "sm90": ["sm90a", "sm_90a", " 9.0\n", "H100-SXM", "NVIDIA H100 80GB HBM3", "H20-3e"],
    "sm100": ["10.0", "sm_100f", "B200", "NVIDIA GB200"],
    "sm103": ["10.3a", "NVIDIA_B300_SXM6_AC", "gb300"],
    "sm120": ["12.0", "RTX 5090", "NVIDIA RTX PRO 6000 Blackwell Server Edition"],
}


@pytest.mark.parametrize("arch", ARCHS)
def test_each_spelling_gives_its_arch(arch):
    texts = [arch, *SPELLINGS[arch], *(name for name in NAMES if NAMES[name] == arch)]
    assert {text: parse_gpu(text) for text in texts} == dict.fromkeys(texts, arch)


@pytest.mark.parametrize(
    "text",
    [
        "T4",
        "V100",
        "sm75",
        "7.0",
        "sm121",
        "GB10",
        "MI300X",
        "RTX A1000",
        "a100,h100",
        "9",
        " ",
        90,
    ],
)
def test_a_gpu_that_cannot_be_judged_is_a_usage_error(base, out, text):
    with pytest.raises(UsageError):
        convert(base, out, gpu_arch=text)
    with pytest.raises(UsageError):
        check(base, gpu_arch=text)


def test_a_product_and_its_arch_are_one_job(base, tmp_path):
    convert(base, tmp_path / "product", tp=2, gpu_arch="H100-SXM")
    convert(base, tmp_path / "arch", tp=2, gpu_arch="sm90")
    assert contents(tmp_path / "product") == contents(tmp_path / "arch")
    assert "--gpu-arch sm89" in check(tmp_path / "arch", tp=1, gpu_arch="L4").findings[0].command
