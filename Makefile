PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `cuda` or `cpu`. FBGEMM's CUDA build loads only where there is a driver.
STACK ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
READY := $(VENV)/.ready-$(STACK)
INSTALL := $(BIN)/python -m pip install --quiet

JS_READER := conformance/implementations/zarrita_reader

.PHONY: setup demo test lint bench gpu

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "embzarr needs Python 3.11 or later: set PYTHON=")'
	test -f $@ || $(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) torch==2.13.0
ifeq ($(STACK),cuda)
	$(INSTALL) --editable '.[torchrec,dev]'
else
	$(INSTALL) --editable '.[torchrec-cpu,dev]'
	$(INSTALL) --no-deps torchrec==1.8.0
endif
	touch $@

demo: $(READY)
	$(BIN)/python reference/examples/demo.py $(if $(RATINGS),--ratings '$(RATINGS)') $(ARGS)

$(JS_READER)/node_modules: $(JS_READER)/package-lock.json
	if command -v npm >/dev/null; then cd $(JS_READER) && npm ci --silent --no-audit --no-fund && touch node_modules; fi

test: $(READY) $(JS_READER)/node_modules
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	cd reference && $(abspath $(BIN))/python -m benchmarks $(ARGS)

# Needs only torch and embzarr's own dependencies, pytest, hypothesis and cloudpickle.
GPU_PYTHON ?= $(abspath $(BIN))/python
gpu: $(if $(filter file,$(origin GPU_PYTHON)),$(READY))
	PYTHONPATH=reference $(GPU_PYTHON) -m pytest tests/torch/test_gpu.py
	cd reference && $(GPU_PYTHON) -m benchmarks.cuda $(ARGS)
