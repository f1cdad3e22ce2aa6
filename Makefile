PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test lint

run: $(READY)
	$(BIN)/sparsetrain train quickstart $(ARGS)

test: $(READY)
	$(BIN)/python -m compileall -q sparsetrain
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,serve]'
	touch $@
