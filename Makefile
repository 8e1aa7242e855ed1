# Every target installs what it needs, into folders of this checkout.
PYTHON ?= python3
SRC ?= samples/models
WORKERS ?= 2

PIP = -m pip install --quiet --disable-pip-version-check
EDITABLE = --editable . --config-settings editable_mode=compat
TOOL = .venv/bin/normalize-ckpt
DEV = .venv-dev/bin
GPU_PYTHON ?= .venv-gpu/bin/python
# Older releases of vLLM, which `make test-engines` holds the tool against.
ENGINES ?= 0.20.0 0.21.0 0.22.1 0.23.0 0.24.0 0.25.1 0.26.0 0.27.1 0.28.0 0.29.0 0.30.0 0.31.0 \
  0.32.0 0.33.0 0.34.0
LLAMA = .tools/llama.cpp/bin
# llama.cpp comes from conda-forge. Without micromamba its tests skip, and say so.
GGML = $(if $(shell command -v micromamba),$(LLAMA))
# vLLM's wheel, the tests' judge, installs only here. Elsewhere its tests skip, and say so.
JUDGE = $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.venv-vllm/ready)
WRITERS = $(if $(JUDGE),.tools/writers/ready)
# The S3 server of the tests, from conda-forge too.
WEED = .tools/seaweedfs/bin
S3 = $(and $(GGML),$(JUDGE),$(WEED))
GPU = $(filter .venv-gpu/ready,$(GPU_PYTHON:bin/python=ready))

.PHONY: demo golden test-tools test test-wheel test-slow test-buckets test-sglang test-engines test-serve fuzz dist lint coverage bench bench-buckets bench-disk test-gpu bench-gpu clean

demo: .venv/ready
	$(TOOL) samples/adapter $(OUT)/demo --target vllm --tp 2 --force
	$(TOOL) samples/models/tiny-q8_0.gguf $(OUT)/demo-gguf --target vllm --tp 2 --force
	$(TOOL) verify $(OUT)/demo

NORMALIZE_CKPT = $(TOOL)
include normalize_ckpt/convert.mk
$(CONVERSIONS): | .venv/ready

# Only what is imported gets compiled, and only once, though the tests start hundreds of Pythons.
unexport PYTHONDONTWRITEBYTECODE

test-tools: .venv-dev/ready .tools/transformers4/ready $(JUDGE) $(WRITERS) $(GGML) $(S3)

test: test-tools
	OMP_NUM_THREADS=1 $(DEV)/pytest -rfE --numprocesses $(WORKERS)

# The one slow test that CI runs: the wheel, with the newest release of each dependency.
test-wheel: .venv-dev/ready
	$(DEV)/pytest -m slow -k wheel tests/test_package.py

test-slow: test-tools .tools/llmcompressor/ready
	$(DEV)/pytest -m slow

# All of tests/buckets, of which `make test` runs a part. Every server is on 127.0.0.1.
test-buckets: .venv-dev/ready $(WEED) $(WRITERS) $(if $(JUDGE),.tools/runai/ready)
	OMP_NUM_THREADS=1 $(DEV)/pytest -m "" tests/buckets

test-engines: .venv-dev/ready $(ENGINES:%=.tools/vllm-%/ready)
	ENGINES="$(ENGINES)" OMP_NUM_THREADS=1 $(DEV)/pytest -m engines

test-sglang: .venv-dev/ready .tools/sglang-1.0.1/ready
	OMP_NUM_THREADS=1 $(DEV)/pytest -m sglang

# Starts real servers on loopback. VLLM is the `vllm` command of any install, for a CPU or two GPUs.
test-serve: .venv-dev/ready
	VLLM="$(VLLM)" $(DEV)/pytest -m serve --capture no tests/evaluation/test_served.py

# One parser after another, each for FUZZ_SECONDS. What they find is left in build/fuzz.
FUZZ_SECONDS ?= 600
fuzz: .venv-dev/ready
	$(DEV)/python $(PIP) atheris
	for parser in safetensors gguf pickle; do \
	  $(DEV)/python -m tests.fuzz $$parser -max_total_time=$(FUZZ_SECONDS) || exit; \
	done
	$(DEV)/python -m tests.fuzz.extremes

# Compares this tree with a release. GOLDEN takes the flags of `python -m scripts.golden --help`.
golden: .venv-dev/ready
	$(DEV)/python -m scripts.golden $(GOLDEN)

dist: .venv-dev/ready
	$(DEV)/python -m build

lint: .venv-dev/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

bench: .venv-dev/ready .tools/llmcompressor/ready $(GGML)
	$(DEV)/python -m benchmarks.decoders
	$(DEV)/python -m benchmarks.check
	$(DEV)/python -m benchmarks.experts
	$(DEV)/python -m benchmarks.lock
	$(DEV)/python -m benchmarks.evaluation
	$(DEV)/python -m benchmarks.trainers megatron megatron-tp4
	$(DEV)/python -m benchmarks.quantize
	PATH="$$PATH:$(abspath $(LLAMA))" $(DEV)/python -m benchmarks.jobs memory larger checksums

coverage: .venv-dev/ready $(JUDGE)
	$(DEV)/python -m scripts.coverage

bench-buckets: .venv-dev/ready $(WEED)
	$(DEV)/python -m benchmarks.buckets

bench-disk: .venv-dev/ready
	$(DEV)/python -m benchmarks.jobs disk scale

test-gpu: $(GPU)
	TRITON_INTERPRET=0 $(GPU_PYTHON) -m pytest -m "" tests/kernels/test_cuda.py \
	  tests/pipeline/write/test_devices.py tests/commands/test_evaluate.py::test_a_gpu_agrees_with_the_cpu

bench-gpu: $(GPU)
	$(GPU_PYTHON) -m benchmarks.gpu_kernels
	$(GPU_PYTHON) -m benchmarks.gpu_jobs

clean:
	rm -rf .venv .venv-dev .venv-vllm .venv-gpu .tools build dist

.venv/ready: setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) $(EDITABLE)
	touch $@

.venv-dev/ready: setup.cfg requirements-dev.txt
	$(PYTHON) -m venv .venv-dev
	$(DEV)/python $(PIP) --no-compile $(EDITABLE) --requirement requirements-dev.txt
	$(DEV)/python $(PIP) --no-deps auto-round==0.16.1 bitsandbytes==0.50.2 compressed-tensors==0.21.0
	touch $@

# torch goes in with its dependencies, so that either a CPU or a CUDA build will import.
.venv-vllm/ready: tests/oracle/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python $(PIP) --constraint $< torch==2.13.0
	.venv-vllm/bin/python $(PIP) --no-compile --no-deps --requirement $<
	touch $@

# What pinned engines read configs and tokenizers with.
.tools/transformers4/ready: | .venv-dev/ready
	$(DEV)/python $(PIP) --no-deps --upgrade --target $(@D) \
	  transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1
	touch $@

# The judges of MLX's models and adapters, and of Tinker's adapters.
.tools/writers/ready: | .venv-dev/ready
	$(DEV)/python $(PIP) --no-deps --no-compile --upgrade --target $(@D) \
	  mlx==0.32.5 mlx-cpu==0.32.5 mlx-lm==0.32.2 tinker-cookbook==0.8.1 pyrage==1.4.0
	touch $@

# The peer of --quantize, with the compressed-tensors that it pins. The rest is .venv-dev's.
.tools/llmcompressor/ready: | .venv-dev/ready
	$(DEV)/python $(PIP) --no-deps --no-compile --upgrade --target $(@D) \
	  llmcompressor==0.15.0 compressed-tensors==0.20.1 pillow nvidia-ml-py
	touch $@

# Older releases of vLLM import names that the judge's transformers has lost. All accept this one.
.tools/transformers5/ready: | .venv-vllm/ready
	.venv-vllm/bin/python $(PIP) --no-deps --no-compile --upgrade --target $(@D) \
	  transformers==5.16.1 huggingface_hub==1.33.0 httpx==0.28.1 httpcore==1.0.9
	touch $@

# The Python source of another vLLM release, and a `python` that prefers it to the judge's own.
.tools/vllm-%/ready: | .tools/transformers5/ready
	rm -rf $(@D)
	.venv-vllm/bin/python -m pip download --quiet --disable-pip-version-check --no-deps \
	  --only-binary :all: --dest $(@D) vllm==$*
	unzip -q $(@D)/*.whl 'vllm/*.py' '*.dist-info/METADATA' -d $(@D)
	rm $(@D)/*.whl
	printf '%s\n' '#!/bin/sh' 'here=$$(cd -P "$$(dirname "$$0")" && pwd)' \
	  'export PYTHONPATH="$$here:$${here%/*}/transformers5$${PYTHONPATH:+:$$PYTHONPATH}"' \
	  'exec "$${here%/*/*}/.venv-vllm/bin/python" "$$@"' > $(@D)/python
	chmod +x $(@D)/python
	touch $@

# The judge of --target sglang, with the transformers that it pins. The rest is .venv-vllm's.
.tools/sglang-1.0.1/ready: | .venv-vllm/ready
	.venv-vllm/bin/python $(PIP) --no-compile --no-deps --upgrade --target $(@D) \
	  sglang==1.0.1 transformers==5.19.0
	touch $@

# What vLLM streams from S3 with. The first would bring a second torch.
.tools/runai/ready: | .venv-vllm/ready
	.venv-vllm/bin/python $(PIP) --no-deps --upgrade --target $(@D) \
	  runai-model-streamer==0.18.0 runai-model-streamer-s3==0.18.0
	.venv-vllm/bin/python $(PIP) --no-warn-conflicts --upgrade --target $(@D) boto3 humanize
	touch $@

.venv-gpu/ready: setup.cfg
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(PIP) --editable '.[cuda]' accelerate peft pytest transformers
	touch $@

$(LLAMA):
	micromamba create --quiet --yes --prefix .tools/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

$(WEED):
	micromamba create --quiet --yes --prefix .tools/seaweedfs --channel conda-forge seaweedfs=4.18
