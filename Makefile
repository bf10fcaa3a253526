PYTHON ?= python3
VENV := .venv
MEGATRON_ENV := .venv-megatron
NEWEST_ENV := .venv-newest
MACHINE_PATH := $(PATH)
# The DeepSpeed launcher and the tests look for commands on PATH.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: setup demo test test-quick test-megatron test-deepspeed-oldest test-newest test-nvme \
	test-pretend gpu-kit gpu lint

setup: $(VENV)/.installed

# torch goes first, so that no other package chooses its version.
$(VENV)/.installed: pyproject.toml constraints.txt scale_bema/averaging/_native.c
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --constraint constraints.txt torch
	@# The install goes on if the C file does not compile. The tests must not get an earlier build.
	rm -f scale_bema/averaging/_native.$$($(VENV)/bin/python -c \
		"import sysconfig; print(sysconfig.get_config_var('SOABI'))").so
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

# The costliest of Megatron's layouts run only under its newest release, in `make test-megatron`.
# Under this one, smaller layouts and the trainer's tests cover each kind of parallelism.
LEFT_TO_TEST_MEGATRON := \
	$(foreach layout,tp2-dp2-distributed-fp16 pp2-virtual-dp2-overlap-bf16 ep2-tp2-sequence, \
		--deselect "tests/engines/megatron/test_contract.py::test_contract[$(layout)]")

# A skip fails unless tests/expected_skips.py lists it. The legs below allow none at all.
test: setup
	$(VENV)/bin/pytest $(LEFT_TO_TEST_MEGATRON) $(ARGS)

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
	@# For --async-save. Its wheel asks for a newer glibc than the parts that the test uses need.
	$(MEGATRON_ENV)/bin/python -m pip install --quiet --no-deps --upgrade --only-binary :all: \
		--platform manylinux_2_39_$$(uname -m) --target $(MEGATRON_ENV)/nvrx \
		nvidia-resiliency-ext==0.7.1
	@# Transformer Engine's Python, without its CUDA libraries. Only its own tests see this folder.
	$(MEGATRON_ENV)/bin/python -m pip install --quiet --no-deps --upgrade --only-binary :all: \
		--target $(MEGATRON_ENV)/transformer_engine transformer_engine==2.21.0 einops==0.8.2
	touch $@

# Left to `make test`: the comparisons with DeepSpeed, and the test of a release before 0.20.
test-megatron: $(MEGATRON_ENV)/.installed
	$(MEGATRON_ENV)/bin/python -m pytest --fail-on-skip -k "not zero3 and not older_release" \
		tests/engines/megatron tests/integrations/megatron_lm tests/train/backends/megatron \
		tests/posthoc/test_megatron.py tests/with_transformer_engine \
		tests/benchmarks/test_all.py::test_overhead_with_megatrons_flags \
		tests/benchmarks/test_all.py::test_constant_rate $(ARGS)

# The oldest DeepSpeed that we support, in a folder that goes before .venv's own on the path.
OLDEST_DEEPSPEED := 0.18.0
OLDEST := $(CURDIR)/$(VENV)/deepspeed-$(OLDEST_DEEPSPEED)

$(OLDEST)/.installed: | setup
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target "$(OLDEST)" \
		deepspeed==$(OLDEST_DEEPSPEED)
	touch $@

# One or two tests of each kind. They fail unless the ranks import SCALE_BEMA_TEST_DEEPSPEED.
OLDEST_TESTS := \
	$(foreach layout,zero0-fp16 zero2-bf16 zero3-fp32-3-ranks zero3-offload pipeline-zero0 \
		moe-zero0 autotp-zero0 ulysses-zero1 muon-zero2, \
		"tests/engines/deepspeed/test_contract.py::test_contract[$(layout)]") \
	tests/engines/deepspeed/test_swaps.py tests/engines/deepspeed/test_engine_checkpoints.py \
	tests/train/backends/test_workarounds.py \
	"tests/train/test_training.py::test_matches_a_plain_loop[zero3]" \
	"tests/train/test_training.py::test_matches_a_plain_loop[autotp]" \
	"tests/train/test_resume.py::test_stops_before_at_and_after_update_after_change_no_bit[zero0-fp16]"

# This release's hpZ fails on a parameter with fewer elements than ranks, as in the tests' model.
test-deepspeed-oldest: $(OLDEST)/.installed
	PYTHONPATH="$(OLDEST)" SCALE_BEMA_TEST_DEEPSPEED=$(OLDEST_DEEPSPEED) \
		$(VENV)/bin/pytest --fail-on-skip -k "not hpz" $(OLDEST_TESTS) $(ARGS)

# What a fresh install gets today. The other packages are those of constraints.txt, but for triton,
# whose release torch chooses. This torch is the CUDA build of several GB, which uv unpacks quickly.
# The package itself is imported from here: to install it would rebuild its C file under other legs.
NEWEST := torch==2.16.0 deepspeed==0.20.4 trl==1.21.0
UV := $(VENV)/uv/bin/uv

$(NEWEST_ENV)/.installed: Makefile pyproject.toml constraints.txt | setup
	$(VENV)/bin/pip install --quiet --upgrade --target $(VENV)/uv uv==0.14.0
	$(UV) venv --quiet --allow-existing --python $(VENV)/bin/python $(NEWEST_ENV)
	grep -vE '^(torch|deepspeed|trl|triton)==' constraints.txt > $(NEWEST_ENV)/constraints.txt
	$(UV) pip install --quiet --python $(NEWEST_ENV) --constraint $(NEWEST_ENV)/constraints.txt \
		--requirement pyproject.toml --extra deepspeed $(NEWEST) hypothesis pytest
	touch $@

NEWEST_TESTS := \
	tests/engines/torch/test_contract.py tests/engines/torch/test_swaps.py \
	$(foreach layout,zero0-fp16 zero1-fp32 zero2-bf16 zero3-fp32-3-ranks bf16-optimizer \
		zero2-offload zero3-offload pipeline-zero0 moe-zero0 autotp-zero0 lora-zero3, \
		"tests/engines/deepspeed/test_contract.py::test_contract[$(layout)]") \
	tests/train/backends/test_workarounds.py \
	tests/engines/torch/test_fsdp1.py::test_a_swap_in_the_middle_of_a_step_leaves_no_trace \
	tests/parallel/test_ranks.py::test_timeouts_are_set_without_a_warning \
	"tests/train/test_training.py::test_matches_a_plain_loop[zero3]" \
	"tests/train/test_resume.py::test_stops_before_at_and_after_update_after_change_no_bit[zero2-bf16]" \
	"tests/integrations/transformers/test_distributed.py::test_train_evaluate_and_resume[fsdp]" \
	tests/integrations/transformers/test_trl.py

# uv compiles no bytecode. Unless Python may save it, each process would compile torch anew.
test-newest: $(NEWEST_ENV)/.installed
	PATH="$(CURDIR)/$(NEWEST_ENV)/bin:$$PATH" PYTHONDONTWRITEBYTECODE= \
		$(NEWEST_ENV)/bin/pytest --fail-on-skip $(NEWEST_TESTS) $(ARGS)

# DeepSpeed compiles its NVMe code against libaio, which conda-forge supplies without root.
LIBAIO := $(CURDIR)/$(VENV)/libaio

test-nvme: setup
	test -d "$(LIBAIO)" || micromamba create --yes --quiet --prefix "$(LIBAIO)" \
		--override-channels --channel conda-forge --no-deps libaio
	CPATH="$(LIBAIO)/include" LIBRARY_PATH="$(LIBAIO)/lib" LD_LIBRARY_PATH="$(LIBAIO)/lib" \
		SCALE_BEMA_TEST_NVME=1 $(VENV)/bin/pytest --fail-on-skip \
		tests/engines/deepspeed/test_nvme.py $(ARGS)

# The checks of `make gpu`, and planted bugs that they must catch. See docs/development.md.
test-pretend: setup
	$(VENV)/bin/python -m tests.gpu.pretend --gpus 2 $(VENV)/bin/pytest --fail-on-skip tests/gpu $(ARGS)

# These two use the machine's own Python, even where there is a .venv.
gpu-kit gpu: export PATH := $(MACHINE_PATH)

KIT := gpu-kit
KIT_PYTHON := 3.12
KIT_ARCH := x86_64
KIT_PIP := --quiet --disable-pip-version-check --no-deps --constraint $(KIT)/constraints.txt

gpu-kit:
	mkdir -p $(KIT) && rm -f $(KIT)/*.whl
	@# pip would evaluate the markers for this machine's Python, not for KIT_PYTHON.
	sed -e '/python_version $(if $(filter 3.11,$(KIT_PYTHON)),>=,<) "3.12"/d' -e 's/;.*//' \
		constraints.txt > $(KIT)/constraints.txt
	$(PYTHON) -m pip download $(KIT_PIP) --dest $(KIT) --python-version $(KIT_PYTHON) \
		$(foreach glibc,_2_28 _2_17 2014,--platform manylinux$(glibc)_$(KIT_ARCH)) \
		--only-binary :all: --requirement tests/validate_gpu/kit.txt $(KIT_EXTRA)
	@# DeepSpeed publishes only its source. Without ops, its wheel suits any machine.
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(PYTHON) -m pip wheel $(KIT_PIP) --use-pep517 \
		--wheel-dir $(KIT) deepspeed
	@du -sh $(KIT)

REPORT := runs/gpu.md
MINUTES := 8

gpu:
	$(PYTHON) -B -m tests.validate_gpu --kit "$(KIT)" --report "$(REPORT)" --minutes $(MINUTES) \
		--pretend $(or $(PRETEND),0) $(ARGS)

lint: setup
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
