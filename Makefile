# Each target installs what it needs into .venv. To use an environment of your own, in which nothing is installed,
# name its interpreter: make test PYTHON=python3

# Extras to install as well. "frameworks" is several gigabytes, and without it the tests that need it skip.
EXTRAS :=
# More arguments for pytest.
ARGS :=
BENCH_JSON := build/bench.json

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
	@echo "make report   the tables and the chart, from $(BENCH_JSON)"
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

$(VENV)/.has-package: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --quiet --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(PYTHON) -m pip install --quiet --editable ".[$*]"
	@touch $@
