PYTHON ?= python3
# More extras and packages for the tests to cover, as in `make test EXTRAS=hf WITH=keras`.
# Tests skip what is not installed.
EXTRAS ?=
WITH ?=
# A pytest marker expression, as in `make test ONLY="not slow"`.
ONLY ?=
# For `make wheels` and `make hardware`, which CONTRIBUTING.md explains.
WHEELS ?= build/wheels
WHEELS_FOR ?= 3.12
RESULTS ?= build/hardware.json
PARTS ?=

BIN := .venv/bin
DEVELOPMENT := dev,mxnet,openvino,opencv,litert,ncnn,gguf,keras,opencl,cuda,dask
# This file marks a finished installation. Its name changes with EXTRAS and WITH.
INSTALLED := .venv/.development$(if $(EXTRAS)$(WITH),-$(firstword $(shell echo '$(EXTRAS) $(WITH)' | cksum)))
BUILD_INPUTS := pyproject.toml setup.py $(shell find kernels/csrc -type f)

.PHONY: demo test lint wheels hardware

demo: .venv/.product
	$(BIN)/layerlag demo

test: $(INSTALLED)
	@# The tests start hundreds of processes, which may not be allowed to save bytecode themselves.
	$(BIN)/python -m compileall -q kernels probes diagnose
	$(BIN)/pytest -q -n auto --dist worksteal -m "$(ONLY)"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy and import-linter find the packages only under their import names.
	@mkdir -p build/typing/layerlag && ln -sf ../../../kernels ../../../probes ../../../diagnose build/typing/layerlag/
	MYPYPATH=build/typing $(BIN)/mypy -p layerlag.kernels -p layerlag.probes -p layerlag.diagnose
	PYTHONPATH=build/typing $(BIN)/lint-imports --no-cache --no-logo

wheels:
	$(PYTHON) tests/hardware/wheels.py "$(WHEELS)" $(WHEELS_FOR)

hardware:
	PYTHONPATH=tests$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -P -m hardware.run --wheels "$(WHEELS)" --output "$(RESULTS)" $(PARTS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.product: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	@# All in one command, so that pip keeps the NumPy that MXNet needs.
	$(BIN)/pip install -q -e ".[$(DEVELOPMENT)$(EXTRAS:%=,%)]" $(WITH)
	@touch $@ .venv/.product
