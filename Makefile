PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
ADAPTERS := .venv/adapters

.PHONY: run test test-adapters lint

run: $(READY)
	$(BIN)/sparsetrain train quickstart-normuon $(ARGS)

test: $(READY)
	$(BIN)/python -m compileall -q sparsetrain
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# These releases also pin the lowest compressed-tensors that we allow, which is vLLM's too.
test-adapters: $(ADAPTERS)/.installed
	OMP_NUM_THREADS=1 $(ADAPTERS)/bin/python -m pytest $(ARGS) \
		$(addprefix tests/compress/test_,adapters.py gptq.py quantize.py whole_model.py) \
		tests/inference/test_quantized_decoding.py \
		$(addprefix tests/bench/test_bench_,gptq_tools.py torchao.py)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,serve]'
	touch $@

# An environment on top of .venv, so that what these tools downgrade stays out of the main one.
$(ADAPTERS)/.installed: $(READY)
	$(BIN)/python -m venv --clear --without-pip $(ADAPTERS)
	echo $(CURDIR)/.venv/lib/python*/site-packages > "$$(echo $(ADAPTERS)/lib/python*/site-packages)/base.pth"
	$(ADAPTERS)/bin/python -m pip install --constraint constraints.txt \
		llmcompressor==0.15.0 gptqmodel==7.6.0 compressed-tensors==0.20.1 torchao
	touch $@
