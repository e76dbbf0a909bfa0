PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet

.PHONY: test-many-cores test-windows test-arm cross-check
.PHONY: demo test soak giants scipy-check isa-check applications gpu-check gpu-sweep lint format example clean

demo: .venv/runtime.stamp
	$(BIN)/faltung bench resnet18 --verify --no-peers

# Two processes share the cores, so their idle OpenMP workers must not spin. Many tests start an
# interpreter, which is much quicker with bytecode.
test: .venv/dev.stamp
	$(BIN)/python -m compileall -q src
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2

# The suite on 64 threads, however few cores there are. TESTS names some of it.
test-many-cores: .venv/dev.stamp
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --cores 64 --numprocesses 2 $(TESTS)

# Under Wine and QEMU: see docs/platforms.md. TESTS names other tests, and options for pytest.
test-windows: TESTS ?= $(addprefix tests/,api cli graph onnx planner platforms problem runtime saved system)
test-windows: build/windows/ready.stamp
	tests/platforms/wine-python -m pytest $(TESTS)

test-arm: TESTS ?= tests/platforms/test_on_arm.py tests/runtime/test_loader.py
test-arm: build/arm/ready.stamp
	QEMU_CPU=cortex-a53 tests/platforms/qemu-python -m pytest $(TESTS)
	QEMU_CPU=max,pauth=off tests/platforms/qemu-python -m pytest $(TESTS)

# Every family of kernels, compiled for macOS and Windows on Arm.
cross-check: .venv/dev.stamp
	$(BIN)/python -m pytest --cross -m cross tests/platforms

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

# Wheels for another system, which pip only unpacks.
UNPACK := $(PYTHON) -m pip --quiet install --python-version 3.11 --only-binary :all: --no-compile \
	--upgrade
FOREIGN := $(UNPACK) --constraint requirements-dev.txt
RUNTIME := llvmlite ml_dtypes numpy platformdirs rich threadpoolctl typer
CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge python=3.11

# pip takes this machine's side on which dependencies apply: colorama's and PyTorch's differ. Typer
# is the oldest that we allow, since the newest loads a library that Wine 8 lacks.
build/windows/ready.stamp: WHEELS := --platform win_amd64 --target build/windows/python/Lib/site-packages
build/windows/ready.stamp: requirements-dev.txt
	$(CONDA) --platform win-64 --prefix $(CURDIR)/$(@D)/python
	$(FOREIGN) $(WHEELS) $(RUNTIME) colorama matplotlib onnx onnxruntime pytest scikit-image \
		dask huggingface_hub numba safetensors filelock fsspec jinja2 sympy
	$(FOREIGN) $(WHEELS) --no-deps torch
	$(UNPACK) $(WHEELS) typer==0.16.1 'click<8.3'
	touch $@

build/arm/ready.stamp: requirements-dev.txt
	$(CONDA) --platform linux-aarch64 --prefix $(CURDIR)/$(@D)/python 'sysroot_linux-aarch64>=2.28'
	$(FOREIGN) --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		--target $(@D)/python/lib/python3.11/site-packages $(RUNTIME) pytest
	touch $@

build/applications/venv.stamp: pyproject.toml benchmarks/applications/requirements.txt
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/python -m pip --quiet install --editable . \
		--requirement benchmarks/applications/requirements.txt
	touch $@
