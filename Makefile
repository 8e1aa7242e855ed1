# Every target installs what it needs, into folders of this checkout.
PYTHON ?= python3
SRC ?= samples/models
WORKERS ?= 2

PIP = -m pip install --quiet --disable-pip-version-check
EDITABLE = --editable . --config-settings editable_mode=compat
TOOL = .venv/bin/normalize-ckpt
DEV = .venv-dev/bin
GPU_PYTHON ?= .venv-gpu/bin/python
LLAMA = .tools/llama.cpp/bin
# vLLM's wheel, the tests' judge, installs only here. Elsewhere its tests skip, and say so.
JUDGE = $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.venv-vllm/ready)
GPU = $(filter .venv-gpu/ready,$(GPU_PYTHON:bin/python=ready))

.PHONY: demo test test-slow fuzz dist lint coverage bench bench-disk test-gpu bench-gpu clean

demo: .venv/ready
	$(TOOL) samples/adapter $(OUT)/demo --target vllm --tp 2 --force
	$(TOOL) samples/models/tiny-q8_0.gguf $(OUT)/demo-gguf --target vllm --tp 2 --force
	$(TOOL) verify $(OUT)/demo

NORMALIZE_CKPT = $(TOOL)
include normalize_ckpt/convert.mk
$(CONVERSIONS): | .venv/ready

test: .venv-dev/ready .tools/transformers4/ready $(JUDGE)
	OMP_NUM_THREADS=1 $(DEV)/pytest --numprocesses $(WORKERS)

test-slow: .venv-dev/ready
	$(DEV)/pytest -m slow

# One parser after another, each for FUZZ_SECONDS. What they find is left in build/fuzz.
FUZZ_SECONDS ?= 600
fuzz: .venv-dev/ready
	$(DEV)/python $(PIP) atheris
	for parser in safetensors gguf pickle; do \
	  $(DEV)/python -m tests.fuzz $$parser -max_total_time=$(FUZZ_SECONDS) || exit; \
	done
	$(DEV)/python -m tests.fuzz.extremes

dist: .venv-dev/ready
	$(DEV)/python -m build

lint: .venv-dev/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

bench: .venv-dev/ready $(if $(shell command -v micromamba),$(LLAMA))
	$(DEV)/python -m benchmarks.decoders
	$(DEV)/python -m benchmarks.check
	PATH="$$PATH:$(abspath $(LLAMA))" $(DEV)/python -m benchmarks.jobs memory

coverage: .venv-dev/ready $(JUDGE)
	$(DEV)/python -m scripts.coverage

bench-disk: .venv-dev/ready
	$(DEV)/python -m benchmarks.jobs disk scale

test-gpu: $(GPU)
	TRITON_INTERPRET=0 $(GPU_PYTHON) -m pytest tests/kernels/test_cuda.py tests/pipeline/test_devices.py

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
	$(DEV)/python $(PIP) $(EDITABLE) --requirement requirements-dev.txt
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

.venv-gpu/ready: setup.cfg
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(PIP) --editable '.[cuda]' accelerate peft pytest transformers
	touch $@

$(LLAMA):
	micromamba create --quiet --yes --prefix .tools/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'
