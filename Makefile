PYTHON ?= python3
BIN := .venv/bin
# Many tests start a new process, which would compile the package again without its bytecode.
PYTEST := env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest -q --numprocesses=auto --maxprocesses=4
# Every file of benchmarks/ that can be run
RUNNABLE_BENCHMARKS = $(basename $(notdir $(shell grep -l __main__ benchmarks/*.py)))
# Those that are excluded require arguments, which their pages in docs/benchmarks give.
BENCHMARKS ?= $(filter-out bridge choices forecast relabel,$(RUNNABLE_BENCHMARKS))

.PHONY: install demo test examples lint docs bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[all,dev]"
	touch $@

demo: install
	$(BIN)/w2s data=gaussian
	@echo
	$(BIN)/w2s data=digits

test: install
	$(PYTEST) --dist=loadfile -m "not example and not pretrained"

examples: install
	$(PYTEST) --dist=worksteal -m "example or pretrained"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/pip install --quiet --editable ".[docs]"
	$(BIN)/mkdocs build --strict

# The variables that are unset would hold the peers to an older BLAS kernel.
bench: install
	$(BIN)/pip install --quiet --editable ".[bench]"
	for name in $(BENCHMARKS); do \
		env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.$$name || exit; \
	done
