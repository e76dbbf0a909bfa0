"""Plans: caller-owned outputs, workspace and packed weights."""

import gc
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support.harness import Case, assert_close, case_for, channels_last, normal

import faltung
from faltung.api.reference import reference_conv
from faltung.jit.target import host_target
from faltung.planner.planner import Planner
from faltung.problem.options import current_options

X, W = normal((1, 64, 30, 30)), normal((64, 64, 3, 3), 1)
Y = reference_conv(X, W, padding=1)


def make_plan(x_shape=X.shape, w_shape=W.shape, **keywords):
    return faltung.plan(faltung.Problem(x_shape, w_shape, **{"padding": 1} | keywords))


@pytest.fixture
def hungry():
    """A plan that needs a workspace."""
    with faltung.options(algorithm="winograd"):
        plan = make_plan()
    assert plan.workspace_bytes > 0
    return plan


def test_a_plan_is_what_conv_runs():
    plan = make_plan()
    assert plan.algorithm in plan.description
    assert np.array_equal(plan(X, W), faltung.conv(X, W, padding=1))


def test_a_plan_keeps_the_options_it_was_made_under(hungry):
    y = hungry(X, W)
    with faltung.options(algorithm="direct"):
        assert np.array_equal(hungry(X, W), y)


@pytest.mark.parametrize("packed", [False, True])
def test_raw_and_packed_weights_give_the_same_bits(family, packed):
    x, w = channels_last(family.values["x"]), family.values["w"]
    for plan in family.plans([packed]):
        workspace = np.empty(plan.workspace_bytes, "uint8")
        assert np.array_equal(plan(x, w), plan(x, plan.pack(w), workspace=workspace)), plan


def test_packed_weights_are_a_snapshot(algorithm):
    case = case_for(algorithm).but()
    with faltung.options(algorithm=algorithm):
        plan = faltung.plan(case.problem(packed=True))
    expected, packed = case.expected(), plan.pack(case.values["w"])
    case.values["w"][...] = np.nan
    assert_close(plan(channels_last(case.values["x"]), packed), expected)


def test_explicit_strides():
    x, w = X[:, ::-1, ::2, :20], W.transpose(1, 0, 3, 2)
    strides = {f"{name}_strides": [s // 4 for s in a.strides] for name, a in (("x", x), ("w", w))}
    plan = make_plan(x.shape, w.shape, **strides, y_strides=(0, -1, 2000, -70))
    y = plan(x, w)
    assert y.strides[1:] == (-4, 8000, -280)
    assert_close(y, reference_conv(x, w, padding=1))


def test_any_buffer_at_any_alignment_is_a_workspace(hungry):
    size = hungry.workspace_bytes
    spare = np.full(size + 64, 0xFF, "uint8")
    for workspace in (bytearray(size), np.empty(size // 4 + 1, "float32"), memoryview(spare)):
        assert_close(hungry(X, W, workspace=workspace), Y)
    for offset in (1, 17, 63):
        spare[:] = 0xFF
        assert_close(hungry(X, W, workspace=spare[offset : offset + size]), Y)
        assert (np.delete(spare, np.s_[offset : offset + size]) == 0xFF).all()


def test_a_call_with_its_own_memory_allocates_no_arrays(hungry):
    memory = {"out": np.empty_like(X), "workspace": bytearray(hungry.workspace_bytes)}
    hungry(X, W, **memory)
    tracemalloc.start()
    hungry(X, W, **memory)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8192


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"x": X[:, :, 1:]}, ValueError, "x must have shape"),
        ({"x": X.astype("float64")}, TypeError, "x has dtype float64"),
        ({"x": channels_last(X)}, ValueError, "x has strides"),
        ({"w": W[::-1]}, ValueError, "w has strides"),
        ({"bias": normal(64)}, ValueError, "bias=False"),
        ({"residual": X}, ValueError, "residual=False"),
        ({"out": channels_last(X)}, ValueError, "out has strides"),
        ({"workspace": bytearray(10)}, ValueError, "workspace must have at least"),
        ({"workspace": bytes(10)}, ValueError, "workspace must be writable"),
        ({"workspace": np.empty(10)[::2]}, ValueError, "contiguous"),
        ({"workspace": np.empty(10, object)}, TypeError, "workspace"),
        ({"workspace": 1 << 20}, TypeError, "workspace"),
    ],
)
def test_arrays_must_fit_the_plan(hungry, bad, error, message):
    good = {"x": X, "w": W, "out": np.empty_like(X)}
    hungry(**good)
    good["out"][...] = 7
    with pytest.raises(error, match=message):
        hungry(**good | bad)
    assert (good["out"] == 7).all()


def test_a_planned_bias_is_required():
    with pytest.raises(ValueError, match="bias is missing"):
        make_plan(bias=True)(X, W)


def test_the_workspace_must_stand_alone(hungry):
    workspace = np.zeros(hungry.workspace_bytes + X.size, "float32")
    inside = workspace[: X.size].reshape(X.shape)
    with pytest.raises(ValueError, match="overlap x"):
        hungry(inside, W, workspace=workspace)
    with pytest.raises(ValueError, match="overlap out"):
        hungry(X, W, out=inside, workspace=workspace)


def test_weights_packed_for_another_plan_are_refused(hungry):
    with faltung.options(algorithm="direct"):
        direct, narrow = make_plan(), make_plan(w_shape=(32, 64, 3, 3))
    for plan, packed in [(hungry, direct.pack(W)), (direct, narrow.pack(W[:32]))]:
        with pytest.raises(ValueError, match="packed for another"):
            plan(X, packed)
    with pytest.raises(TypeError, match="pack again"):
        pickle.dumps(direct.pack(W))


def test_raw_weights_do_not_fit_a_workspace_booked_for_packed_ones():
    plan = make_plan(packed=True)
    with pytest.raises(ValueError, match=r"plan\.pack"):
        plan(X, W, workspace=bytearray(plan.workspace_bytes))


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 300, 20, 20), (70, 300, 3, 3), {"padding": 1}),
        Case((1, 1500, 9, 9), (70, 1500, 1, 1), {"stride": 2}),
        Case((1, 40, 40, 40), (40, 1, 31, 31), {"groups": 40, "padding": 15}),
        Case((1, 2, 140, 140), (3, 2, 127, 127), {"padding": 2, "padding_mode": "reflect"}),
        Case((1, 3, 9, 9, 9), (5, 3, 3, 3, 3), {"dilation": 30, "padding": 30}),
        Case((1, 1, 30000), (2, 1, 20000), {"stride": 999, "padding": 5}, dtype="float64"),
    ],
    ids=["dense", "pointwise", "depthwise", "127 x 127", "dilated", "long"],
)
def test_every_problem_runs_without_a_workspace(case, layout):
    case = case.but(bias=True, layout=layout)
    with faltung.options(workspace_limit=0):
        plans = [faltung.plan(case.problem(packed)) for packed in (False, True)]
    assert [plan.workspace_bytes for plan in plans] == [0, 0]
    case.check(plans)


def test_every_candidate_keeps_to_the_limit():
    case = Case((1, 128, 28, 28), (128, 128, 3, 3), {"padding": 1})
    for limit in (1, 100_000, 400_000, 1_000_000):
        with faltung.options(workspace_limit=limit):
            assert max(plan.workspace_bytes for plan in case.plans()) <= limit


@pytest.mark.parametrize(
    ("size", "inputs", "outputs"),
    [(56, 64, 256), (56, 256, 64), (14, 1024, 256), (7, 2048, 512), (56, 40, 255)],
)
def test_a_packed_channels_last_1x1_books_nothing(size, inputs, outputs):
    shapes = (1, inputs, size, size), (outputs, inputs, 1, 1)
    keywords = {"padding": 0, "memory_format": "channels_last", "packed": True}
    plan = make_plan(*shapes, **keywords)
    assert plan.workspace_bytes == 0
    widest = replace(host_target(), vector_bytes=64, registers=32)
    assert (
        Planner(plan.problem.nest(), current_options(), True, widest).estimate().workspace_bytes
        == 0
    )


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("memory_format", ["contiguous", "channels_last"])
def test_the_workspace_does_not_grow_with_image_or_batch(algorithm, memory_format, packed):
    case = case_for(algorithm)
    keywords = case.geometry | {"memory_format": memory_format, "packed": packed}
    with faltung.options(algorithm=algorithm, threads=2):
        booked = [
            make_plan(
                (batch, case.x_shape[1], size, size), case.w_shape, **{"padding": 0} | keywords
            )
            for batch, size in [(1, 512), (64, 512), (1, 16384)]
        ]
    large, *larger = (plan.workspace_bytes for plan in booked)
    assert max(larger) <= 1.5 * large + (64 << 10)  # blocks are evened out, so they vary a little


@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_a_plan_holds_under_ten_kibibytes(family, direction):
    case = family.going(direction)
    problem = case.problem()
    case.run(faltung.plan(problem))
    faltung.cache_clear()
    tracemalloc.start()
    plans = []
    for _ in range(10):
        plans.append(faltung.plan(problem))
        case.run(plans[-1])
        faltung.cache_clear()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    has_two_schedules = plans[0].math == "split bfloat16"
    assert held / len(plans) < (10 + 2 * has_two_schedules) << 10
