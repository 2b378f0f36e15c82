# Each target installs what it needs into .venv. To use an environment of your own, in which nothing is installed,
# name its interpreter: make test PYTHON=python3

# Extras to install as well. "frameworks" is several gigabytes, and without it the tests that need it skip.
EXTRAS :=
# More arguments for pytest.
ARGS :=
BENCH_JSON := build/bench.json
# Which CUDA to install for, 12 or 13: the newest that the driver runs, and 12 without a driver.
DRIVER := $(shell python3 -c "from ctypes import *; v = c_int(); CDLL('libcuda.so.1').cuDriverGetVersion(byref(v)); \
	print(min(v.value // 1000, 13))" 2>/dev/null)
CUDA := $(if $(filter 13,$(DRIVER)),13,12)

ifeq ($(CUDA),12)
PROJECT := .
# Any CuPy prefers NVRTC 13, whose kernels a driver for CUDA 12 cannot load. With another driver, PyTorch may need it.
OTHER_CUDA := cuops-cu13 cupy-cuda13x$(if $(filter 12,$(DRIVER)), nvidia-cuda-nvrtc nvidia-cuda-runtime)
else ifeq ($(CUDA),13)
PROJECT := ./cu13
OTHER_CUDA := cuops cupy-cuda12x
else
$(error CUDA must be 12 or 13)
endif

VENV := .venv
PYTHON := $(VENV)/bin/python

ifeq ($(origin PYTHON),command line)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
needs =
WORKERS :=
else
needs = $(addprefix $(VENV)/.has-,package $(1) $(EXTRAS))
WORKERS := -n auto --maxprocesses 8
endif

.PHONY: help demo test bench report lint
.NOTPARALLEL:

help:
	@echo "make demo     one serving step, on the GPU if there is one"
	@echo "make test     the test suite; add EXTRAS=frameworks for PyTorch, transformers, JAX and Paddle"
	@echo "make bench    the benchmarks, into $(BENCH_JSON); needs a GPU"
	@echo "make report   the docs' tables, chart and figures, from $(BENCH_JSON)"
	@echo "make lint     ruff and mypy"

demo: $(call needs)
	$(PYTHON) examples/demo.py

test: $(call needs,test)
	$(PYTHON) -m pytest $(WORKERS) $(ARGS)

bench: $(call needs,test)
	@mkdir -p "$(dir $(BENCH_JSON))"
	$(PYTHON) -m pytest tests/benchmarks --benchmark-json="$(BENCH_JSON)" $(ARGS)

report: $(call needs,test)
	$(PYTHON) tests/benchmarks/report.py "$(BENCH_JSON)"

lint: $(call needs,lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

# pip and not python, which a failed `venv` leaves behind.
$(VENV)/bin/pip:
	python3 -m venv $(VENV)

# The two distributions overwrite each other's files, so the other one goes first.
$(VENV)/.cuda-$(CUDA): | $(VENV)/bin/pip
	@rm -f $(VENV)/.cuda-*
	$(PYTHON) -m pip uninstall --quiet --quiet --yes $(OTHER_CUDA)
	@touch $@

$(VENV)/.has-package: pyproject.toml cu13/pyproject.toml $(VENV)/.cuda-$(CUDA)
	$(PYTHON) -m pip install --quiet --editable $(PROJECT)
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/.has-package
	$(PYTHON) -m pip install --quiet --editable "$(PROJECT)[$*]"
	@touch $@
