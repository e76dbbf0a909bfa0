PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet

.PHONY: demo test soak giants lint format example clean

demo: .venv/runtime.stamp
	$(BIN)/faltung bench resnet18 --verify --no-peers

# Two processes share the cores, so their idle OpenMP workers must not spin.
test: .venv/dev.stamp
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2

# Random cases for ten minutes. SOAK="--help" lists the options.
soak: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python -m soak $(SOAK)

giants: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python -m soak.giants

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

example: .venv/dev.stamp
	$(BIN)/python examples/classify.py

clean:
	rm -rf .venv .hypothesis .mypy_cache .pytest_cache .ruff_cache build dist

.venv/runtime.stamp: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) install --constraint requirements-dev.txt --editable .
	touch $@

# OpenVINO pulls in a package that reports each import to its vendor, and runs well without it.
.venv/dev.stamp: .venv/runtime.stamp
	$(PIP) install --requirement requirements-dev.txt
	$(PIP) uninstall --yes openvino-telemetry
	touch $@
