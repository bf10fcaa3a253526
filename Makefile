PYTHON ?= python3
VENV := .venv
# The DeepSpeed launcher and the tests look for commands on PATH.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test test-quick gpu lint

setup: $(VENV)/.installed

# torch goes first, so that no other package chooses its version.
$(VENV)/.installed: pyproject.toml constraints.txt scale_bema/averaging/_native.c
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt torch
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# A CPU build of torch has no triton. Kept apart, it serves only the tests of the kernels.
	$(VENV)/bin/python -c "import triton" 2>/dev/null || test "$$(uname)" != Linux || \
		$(VENV)/bin/pip install --quiet --constraint constraints.txt --no-deps --upgrade \
		--target $(VENV)/triton triton
	touch $@

# Two ranks, or one on a machine with a single GPU.
RANKS ?= $(shell test "$$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -eq 1 && echo 1 || echo 2)

demo: setup
	$(VENV)/bin/deepspeed --num_gpus $(RANKS) launch/train.py --bema $(ARGS)

test: setup
	$(VENV)/bin/pytest $(ARGS)

test-quick: setup
	$(VENV)/bin/pytest -m "not slow" $(ARGS)

gpu: setup
	$(VENV)/bin/python -c "import torch; torch.cuda.init()"
	SCALE_BEMA_TEST_GPU=1 $(VENV)/bin/pytest tests/gpu
	$(VENV)/bin/python -m benchmarks.hook kernels

lint: setup
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
