import gc
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

pytest.register_assert_rewrite("support")
# Set before the test modules are imported, since some of them plan as they are collected.
CACHE_FOLDER = os.environ["FALTUNG_CACHE_DIR"] = tempfile.mkdtemp(prefix="faltung-tests-")
# A run compiles each kernel once: its workers and their scripts share the first process's code.
CODE = Path(CACHE_FOLDER, "code")
if "PYTEST_XDIST_WORKER" in os.environ and os.name != "nt":  # where links need a privilege
    CODE.symlink_to(os.environ["FALTUNG_TESTS_CODE"])
else:
    CODE.mkdir(0o700)
    os.environ["FALTUNG_TESTS_CODE"] = str(CODE)
# The suite's bits and plans do not depend on a matrix unit, unless --matrix-unit asks for one.
NO_MATRIX_UNIT = {"FALTUNG_MAX_ISA": os.environ.get("FALTUNG_MAX_ISA", "avx512")}

from support import harness, many_cores, matrix_unit  # noqa: E402
from support.harness import ALGORITHM_NAMES, FAMILIES, GRADIENTS  # noqa: E402

import faltung  # noqa: E402
from faltung.planner.cache import plan_cache  # noqa: E402
from faltung.planner.database import tuning_database  # noqa: E402
from faltung.problem import options  # noqa: E402

# Scripts inherit none of our variables.
harness.run_python = partial(harness.run_python, FALTUNG_CACHE_DIR=CACHE_FOLDER, **NO_MATRIX_UNIT)


# Tests with one of these markers run only under the option of the same name.
OPTIONAL = {
    "gpu": "run the GPU tests on a real one, with those that the interpreter cannot run",
    "gpu_sweep": "run and compile many more GPU cases",
    "cross": "compile every family of kernels for other systems",
}


def pytest_addoption(parser):
    for marker, purpose in OPTIONAL.items():
        parser.addoption(f"--{marker.replace('_', '-')}", action="store_true", help=purpose)
    parser.addoption(
        "--matrix-unit", action="store_true", help="plan with AMX, emulated if this CPU has none"
    )
    parser.addoption("--cores", type=int, help="plan and run as if the machine had so many")


def pytest_configure(config):
    for marker, purpose in OPTIONAL.items():
        config.addinivalue_line("markers", f"{marker}: {purpose}")
    if config.getoption("--matrix-unit"):
        matrix_unit.turn_on()
    else:
        os.environ.update(NO_MATRIX_UNIT)
    matrix_unit.skip_trials()
    if cores := config.getoption("--cores"):
        many_cores.pretend(cores)
    # Triton reads this as it is imported, which PyTorch may do in any test.
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(config, items):
    unwanted = [marker for marker in OPTIONAL if not config.getoption(marker)]
    left_out = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    shutil.rmtree(CACHE_FOLDER, ignore_errors=True)


@pytest.fixture(autouse=True)
def _no_tuning_is_left():
    yield
    tuning_database.reload()
    for path in Path(CACHE_FOLDER).glob("tuning.*"):
        path.unlink()
        plan_cache.forget()


@pytest.fixture(autouse=True)
def _the_environment_is_restored():
    """A Dask cluster sets OMP_NUM_THREADS, which the scripts of later tests would inherit."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _the_default_options_are_restored():
    with patch.multiple(options, _defaults=options.default_options(), _threads_configured=False):
        yield


@pytest.fixture(params=ALGORITHM_NAMES)
def algorithm(request):
    """The name of each registered algorithm."""
    return request.param


@pytest.fixture(params=FAMILIES)
def family(request):
    """A small case of each kind of layer, whose values the test may change."""
    return FAMILIES[request.param].but()


@pytest.fixture(params=GRADIENTS)
def gradient(request):
    """The direction of each gradient."""
    return request.param


@pytest.fixture
def gpu(request, monkeypatch):
    """With --gpu, the first one. Otherwise the interpreter, and every tensor counts as on it."""
    from support.gpu_harness import install

    faltung.cache_clear()
    yield install(monkeypatch, real=request.config.getoption("--gpu"))
    faltung.cache_clear()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
