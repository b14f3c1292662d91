# Each target first makes a virtual environment and installs the project into it.
VENV ?= .venv
GPUS := $(shell nvidia-smi -L 2>/dev/null | wc -l)
RANKS ?= 2
SMOKE := not exhaustive
OLDER_PYTHON ?= 3.14
GPU_WORKERS ?= 10
GPU_TESTS := tests/test_gpu_models.py tests/test_gpu.py $(addprefix tests/kernels/test_,copies.py triton_kernels.py matmul_kernel.py)
PYTHON := $(VENV)/bin/python
LAUNCH := $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS)
export GLOO_SOCKET_IFNAME ?= $(if $(filter Darwin,$(shell uname)),lo0,lo)

.PHONY: demo test test-all test-exhaustive smoke lint bench zoo gpu gpu-test gpu-bench

demo: $(VENV)/installed
	OMP_NUM_THREADS=1 $(LAUNCH) examples/demo.py

test: $(VENV)/installed
	$(PYTHON) -m pytest -m 'not slow'

test-all: test
	$(PYTHON) -m pytest -m 'slow and not exhaustive'

# What CI has no time for.
test-exhaustive: SMOKE =
test-exhaustive: smoke-2.11 smoke-2.14
	$(PYTHON) -m pytest -m exhaustive

lint: $(VENV)/installed
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports --no-cache

# DeepSpeed is a peer in one table, so it is kept out of the project's own packages.
bench: RANKS = $(if $(filter 0,$(GPUS)),2,$(GPUS))
bench: export PYTHONPATH := $(VENV)/peers
bench: export DS_ACCELERATOR := $(if $(filter 0,$(GPUS)),cpu,cuda)
bench: $(VENV)/installed $(VENV)/peers
	$(LAUNCH) benchmarks/attention.py --docs
	$(LAUNCH) benchmarks/llama.py --docs
	$(LAUNCH) benchmarks/memory.py --docs tiling
	$(LAUNCH) benchmarks/memory.py --docs working-set peaks longest
	$(PYTHON) benchmarks/one_node.py --docs
	$(LAUNCH) benchmarks/long_context.py --docs
	$(LAUNCH) benchmarks/prefixes.py --docs
	$(LAUNCH) benchmarks/inference.py --docs --seconds 60
	$(LAUNCH) benchmarks/overheads.py --docs
	$(PYTHON) benchmarks/plans.py --docs
	$(PYTHON) benchmarks/counts.py --docs
	$(if $(filter 0,$(GPUS)),,$(PYTHON) benchmarks/gpu.py --docs)

$(VENV)/peers: | $(VENV)/installed
	DS_BUILD_OPS=0 $(PYTHON) -m pip install --target $@ --no-deps deepspeed einops hjson msgpack ninja py-cpuinfo

# Older versions of torch, each in an environment of its own. They have no build for Python 3.15.
smoke: smoke-2.11

smoke-%: $(VENV)/installed
	$(PYTHON) -m uv venv --quiet --allow-existing --python $(OLDER_PYTHON) $(VENV)/torch-$*
	$(PYTHON) -m uv pip install --quiet --python $(VENV)/torch-$* --editable . 'torch==$*.*' 'numpy<2.4' pytest transformers
	$(VENV)/torch-$*/bin/python -m pytest -m '$(SMOKE)' tests/compat tests/test_smoke.py tests/test_forced_paths.py

$(VENV)/installed: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[dev]'
	touch $@

zoo: $(VENV)/installed
	PYTHONPATH=tests/support $(PYTHON) benchmarks/zoo.py --docs

# For a GPU machine that already has torch, triton, transformers, pytest and pytest-xdist. They install nothing.
gpu:
	$(MAKE) --keep-going --jobs=1 gpu-test gpu-bench

gpu-test:
	PYTHONPATH=. python3 -m pytest --numprocesses $(GPU_WORKERS) --maxschedchunk 1 $(GPU_TESTS)

gpu-bench:
	PYTHONPATH=. python3 benchmarks/gpu.py
