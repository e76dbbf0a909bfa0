"""Runs SciPy's own tests, from its installed package, with our functions in the place of its own.

    PYTHONPATH=tests python -m support.scipy_suite [pytest's options]

It counts the tests that call one of ours.
"""

import inspect
import re
import sys
from collections import Counter
from functools import cache, wraps
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import scipy.ndimage
import scipy.signal
from scipy._lib._array_api import xp_capabilities_table

import faltung

SCIPY = Path(scipy.__file__).parent
SCIPYS_FFTCONVOLVE = scipy.signal.fftconvolve
FILES = [
    "ndimage/tests/test_filters.py",
    "ndimage/tests/test_ni_support.py",
    "signal/tests/test_signaltools.py",
]
MENTION = re.compile("conv(olv|appr)|correlate|gaussian|uniform|sobel|prewitt|laplace", re.I)
DIFFERENT = {
    "test_gauss03": "it expects a float32 blur to keep its total to 3e-8, as sums in float64 do",
    "test_fft_nan": "it expects a warning that one NaN has spoilt the result, which ours does not",
}


class StandIn:
    """A plugin for pytest."""

    def __init__(self):
        self.was_called, self.outcomes = False, Counter()

    def pytest_configure(self):
        for name in "ndimage", "signal":
            ours, theirs = getattr(faltung, name), getattr(scipy, name)
            for function in ours.__all__:
                watched = self._watched(getattr(ours, function))
                xp_capabilities_table[watched] = xp_capabilities_table[getattr(theirs, function)]
                setattr(theirs, function, watched)

    def _watched(self, function):
        @wraps(function)
        def watched(*arguments, **keywords):
            self.was_called = True
            return function(*arguments, **keywords)

        return watched

    def pytest_collection_modifyitems(self, items):
        mentions = cache(lambda test: MENTION.search(inspect.getsource(test)))
        items[:] = [i for i in items if MENTION.search(i.nodeid) or mentions(i.function)]
        for item in items:
            if reason := DIFFERENT.get(item.originalname):
                item.add_marker(pytest.mark.xfail(reason=reason))

    @pytest.fixture(autouse=True)
    def _independent_reference(self, request, monkeypatch):
        """`oaconvolve` is checked against `fftconvolve`, which here would be the same function."""
        if "TestOAConvolve" in request.node.nodeid:
            monkeypatch.setattr(request.module, "fftconvolve", SCIPYS_FFTCONVOLVE)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and self.was_called:
            self.outcomes[report.nodeid.partition("/")[0], report.outcome == "passed"] += 1
        self.was_called = False

    def pytest_terminal_summary(self, terminalreporter):
        for name in sorted({name for name, _ in self.outcomes}):
            passed, others = self.outcomes[name, True], self.outcomes[name, False]
            terminalreporter.line(f"faltung.{name} passes {passed} of {passed + others} tests")


def main(options):
    # One test of the median filter imports these.
    for name in "hypothesis", "hypothesis.extra", "hypothesis.extra.numpy":
        sys.modules.setdefault(name, MagicMock())
    # Neither our configuration applies, nor is anything written among SciPy's files.
    apart = ["-c", "/dev/null", f"--rootdir={SCIPY}", f"--confcutdir={SCIPY}", "--assert=plain"]
    files = [str(SCIPY / name) for name in FILES]
    return pytest.main(
        [*apart, "-p", "no:cacheprovider", "-qrfx", "--disable-warnings", *files, *options],
        [StandIn()],
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
