PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# `cuda` or `cpu`. FBGEMM's CUDA build loads only where there is a driver.
STACK ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
READY := $(VENV)/.ready-$(STACK)
INSTALL := $(BIN)/python -m pip install --quiet

NODE_MODULES := conformance/implementations/zarrita_reader/node_modules tests/storage/azurite/node_modules

# Many tests wait for a disk, a server or a rank, so three workers keep two cores busy.
WORKERS ?= 3
# By file, as a file's tests share ranks and fixtures.
SIDE_BY_SIDE := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist loadfile --no-loadscope-reorder --durations=10
RAN := $(VENV)/ran-without-torch.json

.PHONY: setup node demo quick quick-core quick-torch test lint bench gpu stacks

# `make demo USE=python` runs in an environment that you already have, and builds none.
USE ?= $(GPU_PYTHON)
RUN := PYTHONPATH=$(CURDIR)/reference $(or $(USE),$(abspath $(BIN))/python)
ENVIRONMENT := $(if $(USE),,$(READY))

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "embzarr needs Python 3.11 or later: set PYTHON=")'
	test -f $@ || $(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) torch==2.13.0
ifeq ($(STACK),cuda)
	$(INSTALL) --editable '.[torchrec,dev]' 'fbgemm-gpu==1.8.*' 'torchrec==1.8.*'
else
	$(INSTALL) --editable '.[torchrec-cpu,dev]' 'fbgemm-gpu-cpu==1.8.*' torchmetrics==1.0.3
	$(INSTALL) --no-deps torchrec==1.8.0
endif
	touch $@

demo: $(ENVIRONMENT)
	$(RUN) reference/examples/demo.py $(if $(RATINGS),--ratings '$(RATINGS)') $(ARGS)

node: $(NODE_MODULES)

%/node_modules: %/package-lock.json
	if command -v npm >/dev/null; then cd $* && npm ci --silent --no-audit --no-fund && touch node_modules; fi

# Every test runs once: with torch hidden if it can, and otherwise in the second pass.
test: $(READY) node
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(SIDE_BY_SIDE) --without-torch -rfE --write-ran=$(RAN); status=$$?; \
		$(SIDE_BY_SIDE) --skip-ran=$(RAN) && exit $$status
endif

quick: $(ENVIRONMENT)
	$(MAKE) --no-print-directory --jobs=2 quick-core quick-torch

quick-core:
	$(RUN) -m pytest -q --without-torch -m 'not slow' tests/format tests/array tests/checkpoint tests/run tests/importers \
		tests/rewriting tests/analysis tests/cli tests/storage/test_local.py tests/test_layers.py tests/test_spec.py $(ARGS)

quick-torch:
	$(RUN) -m pytest -q -m 'not slow' tests/torch $(ARGS)

stacks:
	.ci/stacks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(ENVIRONMENT)
	cd reference && $(RUN) -m benchmarks $(ARGS)

# Needs only torch and embzarr's own dependencies, pytest, hypothesis and cloudpickle.
gpu: $(ENVIRONMENT)
	$(RUN) -m pytest tests/devices/test_cuda.py
	cd reference && $(RUN) -m benchmarks.cuda $(ARGS)
