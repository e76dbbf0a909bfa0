import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")
# Set before the test modules are imported, since some of them plan as they are collected.
CACHE_FOLDER = os.environ["FALTUNG_CACHE_DIR"] = tempfile.mkdtemp(prefix="faltung-tests-")

import harness  # noqa: E402
from harness import ALGORITHM_NAMES, FAMILIES, GRADIENTS  # noqa: E402

from faltung.planner.cache import plan_cache  # noqa: E402
from faltung.planner.database import tuning_database  # noqa: E402

# Scripts inherit none of our variables.
harness.run_python = partial(harness.run_python, FALTUNG_CACHE_DIR=CACHE_FOLDER)


def pytest_unconfigure():
    shutil.rmtree(CACHE_FOLDER, ignore_errors=True)


@pytest.fixture(autouse=True)
def _nothing_is_left_on_disk():
    """Each test starts without tuning, and what it means to compile is not found on disk."""
    yield
    tuning_database.reload()
    if any(Path(CACHE_FOLDER).glob("tuning.*")):
        plan_cache.forget()
    shutil.rmtree(CACHE_FOLDER)
    Path(CACHE_FOLDER).mkdir(0o700)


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
def torch():
    return pytest.importorskip("torch")
