"""Late threads, and corners of planning."""

import subprocess
import sys

import numpy as np
import pytest
from support.harness import assert_close, channels_last, normal

import faltung
from faltung.api.reference import reference_conv


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("taps", [5, 7])
def test_accuracy_holds_where_most_taps_lie_in_the_padding(size, taps):
    x, w = normal((16, 128, size, size)), normal((64, 128, taps, taps), 1)
    assert_close(faltung.conv(x, w, padding="same"), reference_conv(x, w, padding="same"))


def test_a_deterministic_weight_gradient_fits_any_workspace_limit():
    problem = faltung.Problem((1, 64, 32, 32), (8, 64, 5, 5), direction="wgrad")
    with faltung.options(deterministic=True, workspace_limit=0):
        assert faltung.plan(problem).workspace_bytes == 0


def test_many_phases_give_the_right_gradient():
    dy, w = normal((1, 8, 2, 2)), normal((8, 3, 6, 6), 1)
    expected = np.einsum("nkij,kcrs->ncirjs", dy.astype(float), w).reshape(1, 3, 12, 12)
    assert_close(faltung.conv_dgrad(dy, w, expected.shape, stride=6), expected)


def test_a_weight_gradient_does_not_fetch_the_rows_that_its_stride_skips():
    x, dy = channels_last(normal((1, 16, 4, 2048))), channels_last(normal((1, 16, 3, 2048), 1))
    dw = faltung.conv_wgrad(x, dy, (16, 16, 1, 1), stride=(10**9, 1), padding=(10**9, 0))
    assert_close(dw[:, :, 0, 0], dy[0, :, 1].astype(float) @ x[0, :, 0].T)


LATE_WORKER = """
import ctypes, signal
import numpy as np
import faltung

random = np.random.default_rng(0)
w = random.standard_normal((96, 32, 5, 5), np.float32)
dy = random.standard_normal((1, 96, 13, 13), np.float32)
faltung.configure(threads=2, algorithm="direct")
gradient = lambda: faltung.conv_dgrad(dy, w, (1, 32, 40, 40), stride=3, padding=1)
expected = gradient()
# Only the worker takes the signal, and it sleeps wherever that finds it.
libc = ctypes.CDLL(None)
libc.signal(signal.SIGALRM, libc.usleep)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
signal.setitimer(signal.ITIMER_REAL, 1.3e-4, 1.3e-4)
same = all(np.array_equal(gradient(), expected) for _ in range(2000))
signal.setitimer(signal.ITIMER_REAL, 0)
assert same
"""


def test_a_late_worker_leaves_the_next_steps_workspace_alone():
    subprocess.run([sys.executable, "-c", LATE_WORKER], check=True, timeout=120)
