PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --editable

.PHONY: demo smoke test lint test-full bench gpu

demo: $(VENV)/.base
	$(BIN)/sdcli -m demo -p "a red circle on a blue background" -o demo.png

smoke: $(VENV)/.base
	$(BIN)/sdcli --preset .ci/smoke.toml --expect .ci/smoke.png -o build/smoke.png
	$(BIN)/sdcli --from-image build/smoke.png --expect .ci/smoke.png -o build/again.png

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy sdcli

test-full: $(VENV)/.test
	$(BIN)/pytest -m full_size

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# With the Python and torch that the GPU machine already has.
gpu:
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks --device cuda --models sd1 sdxl --steps 30 $(ARGS)
	$(PYTHON) -m benchmarks --device cuda --models flux1 $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) ".[$*]"
	$(if $(filter test,$*),$(BIN)/python -m pip install --quiet --no-deps diffsynth==2.1.12)
	touch $@
