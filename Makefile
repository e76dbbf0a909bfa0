PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet

.PHONY: demo test soak giants scipy-check isa-check applications gpu-check gpu-sweep lint format example clean

demo: .venv/runtime.stamp
	$(BIN)/faltung bench resnet18 --verify --no-peers

# Two processes share the cores, so their idle OpenMP workers must not spin. Many tests start an
# interpreter, which is much quicker with bytecode.
test: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2

# Random cases for ten minutes. SOAK="--help" lists the options.
soak: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python -m soak $(SOAK)

giants: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python -m soak.giants

# SciPy's own tests of the functions that we share with it, and random calls of both.
scipy-check: .venv/dev.stamp
	PYTHONPATH=tests $(BIN)/python -m support.scipy_suite
	PYTHONPATH=tests $(BIN)/python -m support.scipy_calls 2000

# Tries, tests and times the special instructions of this CPU, and writes isa-check.md.
isa-check: .venv/dev.stamp
	timeout 600 $(BIN)/python benchmarks/isa_check.py

# Real applications, with and without the patch. They need several GB, and APPLICATIONS="piper"
# names some of them.
applications: build/applications/venv.stamp
	build/applications/venv/bin/python benchmarks/applications/compare.py $(APPLICATIONS)

# On a machine with a GPU, with the packages that $(PYTHON) has. It installs nothing, and each half
# has a time limit. The benchmark runs even if a test fails.
gpu-check: export PYTHONPATH := src
gpu-check:
	timeout 220 $(PYTHON) -m pytest --gpu --gpu-sweep --numprocesses logical --maxprocesses 12 \
		$(filter-out %_compile.py,$(wildcard tests/gpu/test_*.py)); tested=$$?; \
	FALTUNG_CACHE_DIR=$$(mktemp -d) timeout 250 $(PYTHON) -u benchmarks/gpu.py --seconds 210 \
		&& exit $$tested

# Without one: many more cases under the interpreter, and the largest tiles compiled.
gpu-sweep: .venv/dev.stamp
	$(BIN)/python -m pytest --gpu-sweep -m gpu_sweep --numprocesses 2 tests/gpu/test_*.py

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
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

build/applications/venv.stamp: pyproject.toml benchmarks/applications/requirements.txt
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/python -m pip --quiet install --editable . \
		--requirement benchmarks/applications/requirements.txt
	touch $@
