PYTHON ?= python3
VENV := .venv
MEGATRON_ENV := .venv-megatron
# The DeepSpeed launcher and the tests look for commands on PATH.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test test-quick test-megatron gpu lint

setup: $(VENV)/.installed

# torch goes first, so that no other package chooses its version.
$(VENV)/.installed: pyproject.toml constraints.txt scale_bema/averaging/_native.c
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt torch
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# A CPU build of torch has no triton, and the engines are tested without it, as they are
	@# installed beside that build. So the tests of the kernels get a copy in a folder of its own.
	$(VENV)/bin/python -c "import triton" 2>/dev/null || test "$$(uname)" != Linux || \
		$(VENV)/bin/pip install --quiet --constraint constraints.txt --no-deps --upgrade \
		--target $(VENV)/triton triton
	@# Exports are also tested with the Transformers that much serving code pins.
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(VENV)/transformers4 \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@

# Two ranks, or one on a machine with a single GPU.
RANKS ?= $(shell test "$$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -eq 1 && echo 1 || echo 2)

demo: setup
	$(VENV)/bin/deepspeed --num_gpus $(RANKS) launch/train.py --config configs/demo.yaml $(ARGS)

test: setup
	$(VENV)/bin/pytest $(ARGS)

test-quick: setup
	$(VENV)/bin/pytest -m "not slow" $(ARGS)

# Megatron-Core 0.21 needs Python 3.12. conda-forge has that and a CPU build of torch, where pip
# would fetch the CUDA build of several GB. The rest is installed as a user would install it.
$(MEGATRON_ENV)/.installed: pyproject.toml constraints.txt scale_bema/averaging/_native.c
	@command -v micromamba >/dev/null || { echo "make test-megatron needs micromamba on PATH." \
		"To install it, see https://mamba.readthedocs.io" >&2; exit 1; }
	test -x $(MEGATRON_ENV)/bin/pip || micromamba create --yes --quiet \
		--prefix "$(CURDIR)/$(MEGATRON_ENV)" --override-channels --channel conda-forge \
		python=3.12 pip pytorch-cpu=$$(sed -n 's/^torch==//p' constraints.txt)
	$(MEGATRON_ENV)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[megatron]" hypothesis pytest
	touch $@

# Left to `make test`: the comparisons with DeepSpeed, and the test of a release before 0.20.
test-megatron: $(MEGATRON_ENV)/.installed
	$(MEGATRON_ENV)/bin/python -m pytest --fail-on-skip -k "not zero3 and not older_release" \
		tests/engines/megatron tests/integrations/megatron_lm tests/train/backends/megatron \
		"tests/compatibility/test_old_imports.py::test_it_imports_without_a_warning[megatron]" $(ARGS)

gpu: setup
	$(VENV)/bin/python -c "import torch; torch.cuda.init()"
	SCALE_BEMA_TEST_GPU=1 $(VENV)/bin/pytest tests/gpu
	$(VENV)/bin/python -m benchmarks.hook kernels

lint: setup
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
