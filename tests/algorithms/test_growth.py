"""Large arrays, large kernels and long lives: nothing may grow faster than the work."""

import gc
import math
import sys
import tracemalloc
from itertools import product

import numpy as np
import pytest
from soak.giants import ending_in
from support.harness import ALGORITHM_NAMES, Case, assert_close, channels_last, normal

import faltung
from faltung.algorithms.base import LARGEST_WORKSPACE
from faltung.algorithms.parts import parts_of
from faltung.api.reference import reference_conv, reference_wgrad
from faltung.planner.cache import plan_cache
from faltung.problem.dtypes import numpy_dtype


@pytest.mark.skipif(sys.platform != "linux", reason="maps memory without reserving it")
@pytest.mark.parametrize("w_shape", [(1, 1, 3), (16, 16, 1), (16, 1, 3)], ids=str)
def test_the_far_end_of_two_billion_elements(w_shape):
    """The stride leaves most pages alone. `make soak` visits them all."""
    channels, stride, taps = w_shape[0], 1 << 20, w_shape[2]
    far, w = normal((1, channels, taps)), normal(w_shape, 1)
    x = ending_in(far, (1 << 31) // channels + stride + taps)
    groups = channels // w_shape[1]
    with faltung.options(workspace_limit=1 << 20):
        y = faltung.conv(x, w, stride=stride, groups=groups)
        dw = faltung.conv_wgrad(x, y, w_shape, stride=stride)
    assert not y[..., :-1].any()
    assert_close(y[..., -1:], reference_conv(far, w, groups=groups))
    assert_close(dw, reference_wgrad(far, y[..., -1:], w_shape, groups=groups))


@pytest.mark.skipif(sys.platform != "linux", reason="maps memory without reserving it")
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_far_end_in_narrow_dtypes(dtype):
    values = np.arange(-4, 5).astype(numpy_dtype(dtype)).reshape(1, 1, 9)
    y = faltung.conv(ending_in(values, (1 << 32) + 9), values, stride=1 << 24)
    assert y.ravel().tolist() == [0] * 256 + [60]


def test_memory_mapped_files(tmp_path):
    x, w = normal((2, 5, 9, 9)), normal((4, 5, 3, 3), 1)
    np.save(tmp_path / "x.npy", x)
    out = np.memmap(tmp_path / "y", "float32", "w+", offset=4, shape=(2, 4, 7, 7))
    assert faltung.conv(np.load(tmp_path / "x.npy", mmap_mode="r"), w, out=out) is out
    out.flush()
    assert_close(np.fromfile(tmp_path / "y", "float32")[1:], reference_conv(x, w).ravel())


@pytest.mark.parametrize(
    ("direction", "dtype"),
    [*product(["forward", "dgrad", "wgrad"], ["float32", "bfloat16"]), ("forward", "int8")],
)
@pytest.mark.parametrize("groups", [1, 4])
def test_a_huge_kernel_is_never_unfolded_whole(direction, dtype, groups):
    settings, served = {"groups": groups, "direction": direction, "dtype": dtype}, 0
    problem = faltung.Problem((2, 4, 1400, 1400), (4, 4 // groups, 127, 127), **settings)
    for algorithm in ALGORITHM_NAMES:
        with faltung.options(algorithm=algorithm, threads=1):
            try:
                plan = faltung.plan(problem)
            except faltung.UnsupportedError:
                continue
        weights = plan._packed_call.executable.packed_bytes
        assert plan.workspace_bytes <= 2 * LARGEST_WORKSPACE + weights
        served += 1
    assert served


@pytest.mark.parametrize("x_shape", [(10, 16, 64, 64), (1, 16, 200, 205)], ids=["batch", "image"])
def test_ten_times_the_work_takes_no_memory_but_its_result(x_shape):
    x, w = normal(x_shape), normal((16, 16, 3, 3), 1)
    with faltung.options(workspace_limit=0):
        y = faltung.conv(x, w, padding=1)
        tracemalloc.start()
        faltung.conv(x, w, padding=1, out=y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < y.nbytes / 10


def test_memory_levels_off_over_a_stream_of_lengths(monkeypatch):
    monkeypatch.setattr(plan_cache, "limit", 4)
    x, layer = normal((1, 9, 4000)), faltung.Conv(normal((9, 9, 1), 1))

    def objects_after(lengths):
        for length in lengths:
            layer(x[..., :length])
        gc.collect()
        # They hold on to the names that were looked up last.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return sys.getallocatedblocks()

    with faltung.options(algorithm="pointwise"):
        settled = objects_after(range(2000, 4000, 10))
        assert objects_after(range(2001, 4000, 10)) < settled + 100


CORNERS = {
    "depthwise transposed": Case((1, 64, 900, 900), (64, 1, 4, 4), {"groups": 64, "stride": 2}),
    "dilated": Case((1, 8, 900, 900), (8, 8, 3, 3), {"dilation": 3, "stride": 2}),
    "grouped 3-D": Case((1, 64, 90, 90, 90), (64, 2, 3, 3, 3), {"groups": 32, "stride": 3}),
}


@pytest.mark.parametrize("name", CORNERS)
def test_gradients_insert_no_zeros(gradient, name):
    """A phase has its own taps alone. Only its edges read past dy."""
    case = CORNERS[name]
    parts = parts_of(case.going(gradient).dense.nest(), may_depend_on_strides=True)
    products = sum(part.multiplications for part in parts if part.kind != "fill")
    assert products <= 1.02 * math.prod(case.w_shape) * math.prod(case.y_shape[2:])
    assert {part.groups for part in parts} == {case.dense.groups}


def test_a_kernel_that_is_longer_than_any_transform():
    x, w = normal((1, 1, 150_000)), normal((1, 1, 70_000), 1)
    spectra = (np.fft.rfft(a.astype(float), 1 << 18) for a in (x, w[..., ::-1]))
    expected = np.fft.irfft(np.multiply(*spectra))[..., 69_999:150_000]
    with faltung.options(algorithm="fft"):
        assert_close(faltung.conv(x, w), expected)


@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        ((1, 8, 2 * 10**6), (8, 8, 10**6), {"padding": "same"}),
        ((1, 8, 4, 4), (8, 8, 10**6, 3), {"padding": (10**6 // 2, 1)}),
        ((1, 8, 40, 20), (8, 8, 9, 9), {"stride": (1, 10**9)}),
        ((1, 8, 20, 20), (8, 8, 5, 5), {"dilation": (1, 10**9), "padding": "same"}),
    ],
)
def test_planning_takes_no_step_for_each_tap(x_shape, w_shape, geometry, direction):
    problem, calls = faltung.Problem(x_shape, w_shape, **geometry, direction=direction), [0]

    def count(*_):
        calls[0] += 1
        assert calls[0] < 10**6

    sys.setprofile(count)
    try:
        faltung.plan(problem)
    finally:
        sys.setprofile(None)


def test_a_weight_gradient_does_not_fetch_the_rows_that_its_stride_skips():
    x, dy = channels_last(normal((1, 16, 4, 2048))), channels_last(normal((1, 16, 3, 2048), 1))
    dw = faltung.conv_wgrad(x, dy, (16, 16, 1, 1), stride=(10**9, 1), padding=(10**9, 0))
    assert_close(dw[:, :, 0, 0], dy[0, :, 1].astype(float) @ x[0, :, 0].T)
