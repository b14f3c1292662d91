# Each target first makes a virtual environment and installs the project into it.
VENV ?= .venv
RANKS ?= 2
PYTHON := $(VENV)/bin/python
LAUNCH := $(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS)
export GLOO_SOCKET_IFNAME ?= $(if $(filter Darwin,$(shell uname)),lo0,lo)

.PHONY: demo test lint bench zoo gpu

demo: $(VENV)/installed
	OMP_NUM_THREADS=1 $(LAUNCH) examples/demo.py

test: $(VENV)/installed
	$(PYTHON) -m pytest

lint: $(VENV)/installed
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

bench: $(VENV)/installed
	$(LAUNCH) benchmarks/attention.py
	$(LAUNCH) benchmarks/llama.py
	$(PYTHON) benchmarks/plans.py

$(VENV)/installed: pyproject.toml
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --editable '.[dev]'
	touch $@

zoo: $(VENV)/installed
	$(LAUNCH) benchmarks/zoo.py

# For a GPU machine that already has torch, triton and pytest. It installs nothing.
gpu:
	PYTHONPATH=. python3 -m pytest tests/test_gpu.py tests/test_triton_kernels.py tests/test_matmul_kernel.py
	PYTHONPATH=. python3 benchmarks/gpu.py
