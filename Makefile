PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint native

demo: .venv/.installed
	$(BIN)/layerlag demo

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# mypy finds the packages only under their import names.
	mkdir -p build/typing/layerlag && ln -sf ../../../kernels ../../../probes ../../../diagnose build/typing/layerlag/
	MYPYPATH=build/typing $(BIN)/mypy -p layerlag.kernels -p layerlag.probes -p layerlag.diagnose

native:
	flock build/native.lock $(BIN)/python setup.py -q build_ext --inplace
