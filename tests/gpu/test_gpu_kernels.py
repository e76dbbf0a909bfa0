"""The GPU's algorithms on the shared cases, against the reference.

The interpreter takes milliseconds for each step of each task, so by default few and small cases
run. Those named "sweep" need --gpu-sweep. bfloat16 needs --gpu: the interpreter's is wrong.
"""

import mmap
from itertools import islice, product

import numpy as np
import pytest
import torch
from support.cases import (
    ODD_GEOMETRY,
    in_integers,
    random_case,
    small_signals,
    with_every_channel_count,
)
from support.gpu_harness import GPU_ALGORITHMS, OURS, GpuCase, download, upload
from support.harness import FAMILIES
from support.ulps import arguments, assert_accurate

import faltung
from faltung.problem.activation import NAMED_ACTIVATIONS
from faltung.problem.geometry import PADDING_MODES

pytestmark = pytest.mark.usefixtures("gpu")

DIRECTIONS = ["forward", "dgrad", "wgrad"]
DENSE = GpuCase((2, 19, 5, 6), (21, 19, 2, 2), {"padding": 1, "stride": (2, 1)})
STEM = GpuCase((2, 3, 9, 8), (10, 3, 3, 3), {"padding": 1, "stride": 2})
DEPTHWISE = GpuCase((2, 8, 6, 5), (8, 1, 3, 2), {"padding": 1, "groups": 8})
NARROW = GpuCase((2, 6, 5, 5), (9, 2, 2, 2), {"groups": 3, "stride": (1, 2)})
LARGE = GpuCase((2, 2, 4, 19), (2, 1, 2, 7), {"padding": (1, 3), "groups": 2}, dtype="float16")
# Each kernel, by a case and by the algorithm and family that reach it.
KERNELS = {
    "tiles": (DENSE, "direct", "^tiles"),
    "folded": (STEM, "direct", "^folded|^tiles"),
    "depthwise": (DEPTHWISE, "depthwise", "^lanes"),
    "narrow": (NARROW, "depthwise", "^lanes"),
}


@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def dtype(request):
    return request.param


def with_epilogue(case):
    if case.direction != "forward":
        return case.but(residual="out")
    return case.but(bias=True, residual="full", activation="relu")


def test_each_algorithm_is_reached():
    assert [plan.algorithm for plan in DEPTHWISE.a_few_plans()] == GPU_ALGORITHMS


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_kernel(kernel, direction, dtype):
    case, algorithm, family = KERNELS[kernel]
    turn = DIRECTIONS.index(direction) + (dtype == "float32")
    layout = ["channels_last", "contiguous"][turn % 2]
    case = with_epilogue(case.but(dtype=dtype, layout=layout).going(direction))
    case.check([case.plan_like(algorithm, family, packed=dtype == "float16")])


@pytest.mark.parametrize("layout", ["channels_last", "contiguous", "cropped"])
@pytest.mark.parametrize("direction", [*DIRECTIONS, "transposed"])
def test_the_vendors_library(direction, layout):
    for case in (DENSE, NARROW, GpuCase((1, 4, 9), (6, 2, 3), {"groups": 2, "stride": 3})):
        case = with_epilogue(case.but(layout=layout).going(direction))
        case.check([case.plan_like("vendor", packed=packed) for packed in (False, True)])


@pytest.mark.parametrize(
    ("direction", "layout", "x"),
    [("forward", "channels_last", "staged"), ("transposed", "contiguous", "direct")],
)
def test_large_kernels_as_banded_matrices(direction, layout, x):
    case = with_epilogue(LARGE.but(layout=layout).going(direction))
    case.check([case.plan_like("depthwise", f"^toeplitz.* x={x}")])


@pytest.mark.parametrize("operand", ["x", "w"])
def test_a_band_does_not_spread_a_nan(operand):
    case = LARGE.but(x_shape=(1, 2, 2, 12), w_shape=(2, 1, 1, 5), geometry={"groups": 2})
    case.values[operand][(0, 0, 0, 2)] = np.inf
    result = case.run(case.plan_like("depthwise", "^toeplitz")).astype(float)
    np.testing.assert_allclose(result, case.expected(), 2e-3, 2e-3)


@pytest.mark.parametrize("sums", ["ordered", "atomic"])
@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        (GpuCase((1, 300, 4), (5, 300, 2), dtype="float16"), "direct"),
        (GpuCase((2, 5, 150), (7, 5, 1), direction="wgrad", layout="contiguous"), "direct"),
        (GpuCase((1, 16, 70), (16, 1, 2), {"groups": 16}, direction="wgrad"), "depthwise"),
    ],
)
def test_split_sums(case, algorithm, sums):
    case = with_epilogue(case)
    plan = case.plan_like(algorithm, f"sums={sums}.*shares")
    assert plan.workspace_bytes > 0
    assert any("atomic" in note for note in plan.notes) == (sums == "atomic")
    case.check([plan])


@pytest.mark.parametrize("w_shape", [(1, 1, 1), (1, 1, 3), (3, 1, 1)])
def test_weights_with_at_most_one_long_axis_are_packed(w_shape):
    case = GpuCase((1, 1, 5), w_shape)
    case.check([case.plan_like("vendor", packed=True)])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_all_axes_differ(direction):
    geometry = {"stride": (1, 2, 3), "padding": ((0, 1), (2, 0), (1, 2)), "dilation": (2, 2, 1)}
    case = GpuCase((1, 2, 3, 4, 5), (2, 1, 2, 2, 2), geometry | {"groups": 2}).going(direction)
    case.check()


@pytest.mark.parametrize("name", ["empty batch", "only padding is read", "stride past the image"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_outputs_that_no_tap_reaches(name, direction):
    case = with_epilogue(GpuCase.of(ODD_GEOMETRY[name]).going(direction))
    case.check([plan(planner.estimate()) for planner, plan in case.planners(False, ["direct"])])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_padding_modes(mode, direction):
    geometry = {"padding": [(2, 1)], "padding_mode": mode, "stride": 2}
    case = GpuCase((2, 2, 5), (3, 2, 3), geometry).going(direction)
    case.check([case.plan_like(OURS[DIRECTIONS.index(direction) % 2])])


@pytest.mark.parametrize("activation", [*NAMED_ACTIVATIONS, faltung.Clip(-np.inf, 0.5)], ids=str)
def test_activations_are_accurate_and_keep_a_nan(activation):
    case = GpuCase((1, 1, 64), (1, 1, 1), activation=activation)
    case.values["w"][...] = 1
    sizes = np.geomspace(1e-4, 30, 31)
    case.values["x"][...] = [*sizes, *-sizes, 0, np.nan]
    for algorithm in ("direct", "vendor"):
        result = case.run(case.plan_like(algorithm))
        np.testing.assert_allclose(result, case.expected(), 1e-5, 5e-7)


@pytest.mark.parametrize("activation", ["sigmoid", "silu", "tanh", "gelu"])
def test_activations_hold_over_all_exponents(activation):
    x = arguments("float32", 30)
    x = x[x != 0]  # a sum has no -0
    case = GpuCase((1, 1, len(x)), (1, 1, 1), activation=activation)
    case.values["w"][...], case.values["x"][...] = 1, x
    assert_accurate(activation, x, case.run(case.plan_like("direct")).ravel().astype(x.dtype), 12)


def test_long_sums_are_carried_to_a_total():
    case = in_integers(GpuCase((1, 1100, 3), (2, 1100, 1)))
    assert np.array_equal(case.run(case.plan_like("direct", "waves=0")), case.expected())


@pytest.mark.parametrize(
    ("kernel", "direction"), [*product(["tiles", "narrow"], DIRECTIONS), ("large", "forward")]
)
def test_offsets_beyond_32_bits(gpu, kernel, direction):
    case, algorithm, _ = KERNELS.get(kernel, (LARGE, "depthwise", ""))
    case = case.but(dtype="float16", x_shape=(2, case.x_shape[1], 3, 4)).going(direction)
    far, room = (1 << 31) + 64, 1 << 12
    if gpu.real:
        memory = torch.empty(far + 3 * room, dtype=torch.float16, device=gpu.device)
    else:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
        mapping = mmap.mmap(-1, 2 * (far + 3 * room), flags=flags)
        memory = torch.frombuffer(mapping, dtype=torch.float16)
    starts = iter(range(0, 3 * room, room))

    def spread(values):
        strides = (far, *upload(values).stride()[1:])
        return memory.as_strided(values.shape, strides, next(starts)).copy_(upload(values))

    arrays = case.tensors() | {name: spread(v) for name, v in case.values.items() if name != "w"}
    if direction != "wgrad":
        arrays["out"] = spread(np.zeros(case.dense.result_shape, "float16"))
    with faltung.options(algorithm=algorithm):
        case.assert_right(case.call(**arrays))
    assert gpu.real or any(launch.form.wide for launch in gpu.launched)


def check_exactly(cases, direction):
    for case in cases:
        case = in_integers(GpuCase.of(case).going(direction))
        for name in OURS:
            with faltung.options(algorithm=name):
                assert np.array_equal(download(case.call(**case.tensors())), case.expected()), case


def test_the_phases_of_some_small_signals():
    check_exactly(islice(small_signals(), 7, None, 29), "dgrad")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.gpu_sweep
def test_sweep_of_small_signals(gpu, direction):
    # On a card, each new combination of zeros and ones is a kernel to compile.
    check_exactly(islice(small_signals(), 0, None, 23 if gpu.real else 1), direction)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.gpu_sweep
def test_sweep_of_each_form(gpu, name, direction):
    turn = list(FAMILIES).index(name) + DIRECTIONS.index(direction)
    dtype, layout = [("float16", "channels_last"), ("float32", "contiguous")][turn % 2]
    case = GpuCase.of(FAMILIES[name], dtype=dtype, layout=layout)
    if not gpu.real:
        case = case.but(x_shape=(2, case.x_shape[1], 5, 7))
    case = with_epilogue(case.going(direction))
    case.check(case.one_plan_of_each_form())


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ODD_GEOMETRY)
@pytest.mark.gpu_sweep
def test_sweep_of_odd_geometry(gpu, name, direction):
    case = GpuCase.of(ODD_GEOMETRY[name], dtype="float16").going(direction)
    if gpu.real:
        case.check()
        return
    # The library's stand-in, PyTorch on a CPU, rounds its running sums to float16.
    wide = case.but(dtype="float32")
    if plans := [plan for plan in wide.a_few_plans() if plan.algorithm not in OURS]:
        wide.check(plans)
    check_ours(case, case.a_few_plans())


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.gpu_sweep
def test_sweep_of_random_geometry(gpu, seed):
    case = GpuCase.of(random_case(seed)).going([*DIRECTIONS, "transposed"][seed % 4])
    with faltung.options(allow_tf32=seed % 3 == 0):
        plans = with_epilogue(case).a_few_plans()
    if gpu.real:
        with_epilogue(case).check(plans)
    else:
        check_ours(with_epilogue(case), plans)


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.gpu_sweep
def test_sweep_of_channel_counts(kind):
    for case in islice(with_every_channel_count(kind), 0, None, 3):
        case = GpuCase.of(case, dtype="float16", bias=True)
        case.check([case.plan_like("depthwise" if kind == "depthwise" else "direct")])


def check_ours(case, plans):
    plans = [plan for plan in plans if plan.algorithm in OURS and _steps(plan) < 500]
    if not plans:
        pytest.skip("too long for the interpreter")
    case.check(plans)


def _steps(plan):
    schedules = [choice.schedule for choice in plan._call.executable.choices]
    return sum(
        each.tasks(each.nest) * (5 + each.steps_a_task * each.tile.run) for each in schedules
    )
