"""Every algorithm on both gradients, against the reference and against forward's adjoint."""

import numpy as np
import pytest
from support.cases import (
    ODD_GEOMETRY,
    in_integers,
    random_case,
    small_signals,
    with_every_channel_count,
)
from support.harness import (
    CONTRACT,
    FAMILIES,
    GRADIENTS,
    LAYOUTS,
    Case,
    assert_close,
    assert_same_places,
    case_for,
    channels_last,
    normal,
    relative_error,
)

import faltung
from faltung.problem.geometry import PADDING_MODES, PADDING_NAMES

EDGES = {
    "stride remainder": Case((2, 17, 12, 13), (16, 17, 3, 3), {"stride": (2, 3)}),
    "phases of 3 taps": Case((1, 16, 18, 17), (16, 16, 6, 5), {"stride": 2, "padding": 2}),
    "stride shares a factor with dilation": Case(
        (1, 5, 23, 24), (7, 5, 3, 4), {"stride": (4, 2), "dilation": (6, 4), "padding": 3}
    ),
    "image shorter than the stride": Case((2, 5, 2, 3), (7, 5, 5, 5), {"stride": 4, "padding": 4}),
    "empty depthwise batch": Case((0, 9, 8, 8), (9, 1, 3, 3), {"groups": 9, "stride": 2}),
    "one filter": Case((2, 40, 9, 9), (1, 40, 3, 3), {"padding": 1}),
    "large batch of pixels": Case((300, 20, 1, 1), (24, 20, 1, 1)),
}
GEOMETRY = ODD_GEOMETRY | EDGES


def test_each_algorithm_is_reached(algorithm, gradient):
    case = case_for(algorithm, gradient)
    assert {plan.algorithm for plan in case.plans(algorithms=[algorithm])} == {algorithm}
    with faltung.options(algorithm=algorithm):
        assert_close(case.call(), case.expected())


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_every_form(family, gradient, layout):
    residual = "out" if layout == "contiguous" else None
    case = family.but(direction=gradient, layout=layout, residual=residual)
    case.check(case.plans([layout == "channels_last"]))


@pytest.mark.parametrize("name", GEOMETRY)
def test_odd_geometry(name, gradient):
    case = GEOMETRY[name].going(gradient)
    case.check(case.a_few_plans())
    case = case.but(layout="contiguous", residual="out")
    case.check(case.a_few_plans(packed=True))


@pytest.mark.parametrize("seed", range(24))
def test_random_geometry(seed, gradient):
    case = random_case(seed).going(gradient)
    case = case.but(residual="out" if case.layout == "contiguous" else None)
    case.check(case.a_few_plans(packed=case.layout == "contiguous"))


@pytest.mark.parametrize("kind", FAMILIES)
def test_channel_counts(kind, gradient):
    for case in with_every_channel_count(kind):
        case = case.going(gradient)
        case.check(case.a_few_plans())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_layout_for_all_operands(family, gradient, layout):
    case = family.going(gradient).but(layout=layout, layouts={"w": layout}, residual="full")
    case.check(case.a_few_plans())


def test_mixed_layouts_and_a_broadcast_residual(family, gradient):
    case = family.going(gradient).but(layouts={"dy": "contiguous"})
    case = case.but(residual=(case.dense.result_shape[1], 1, 1))
    case.check(case.a_few_plans())


def test_zero_strides(algorithm, gradient):
    # The gradient of a sum is such an array.
    for axis in range(4):
        case = case_for(algorithm, gradient).but()
        for name, array in case.values.items():
            case.values[name] = np.broadcast_to(array.take([0], axis), array.shape)
        with faltung.options(algorithm=algorithm):
            assert_close(case.call(), case.expected())


def test_float64(family, gradient):
    case = family.but(direction=gradient, dtype="float64")
    case.check(case.a_few_plans())


@pytest.mark.parametrize("padding", PADDING_NAMES)
def test_named_padding(padding, gradient):
    geometry = {"padding": padding, "stride": (2, 1), "dilation": (1, 3)}
    case = Case((1, 5, 9, 10), (7, 5, 4, 2), geometry).going(gradient)
    assert_close(case.call(), case.expected())


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_padding_modes(family, gradient, mode):
    height, width = family.x_shape[2:]
    most = (mode != "reflect") - 1 + 2 * (mode == "replicate")
    padding = (height + most, 1), (0, width + most)
    geometry = family.geometry | {"padding": padding, "padding_mode": mode}
    case = family.but(geometry=geometry, direction=gradient)
    case.check(case.a_few_plans())


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_padding_modes_with_strides(gradient, mode):
    geometry = {"padding": (2, 3, 4), "stride": (2, 3, 2), "dilation": (2, 1, 1)}
    case = Case((2, 3, 5, 6, 7), (5, 3, 2, 1, 3), geometry | {"padding_mode": mode})
    case = case.but(direction=gradient, residual="out", layout="contiguous")
    case.check(case.a_few_plans(packed=True))


def test_unread_inputs_get_exactly_zero():
    case = Case((2, 5, 12, 13), (7, 5, 2, 1), {"stride": (4, 3)}, direction="dgrad")
    unread = case.expected() == 0
    assert unread.mean() > 0.8
    for plan in case.plans():
        assert not case.run(plan)[unread].any(), plan


def inner(first, second):
    return np.vdot(first.astype("float64"), second.astype("float64"))


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_the_adjoint_identity_is_exact_on_small_integers(mode):
    for case in list(small_signals())[:: 1 if mode == "zeros" else 5]:
        geometry = case.geometry | {"padding_mode": mode}
        if max(geometry["padding"][0]) >= case.x_shape[2] and mode not in ("zeros", "replicate"):
            continue
        x, w = in_integers(case).values.values()
        y = faltung.conv(x, w, **geometry)
        dy = (3 * normal(y.shape)).round()
        dx = faltung.conv_dgrad(dy, w, x.shape, **geometry)
        dw = faltung.conv_wgrad(x, dy, w.shape, **geometry)
        assert inner(y, dy) == inner(x, dx) == inner(w, dw), case


def test_the_adjoint_identity_on_every_algorithm(algorithm):
    case = case_for(algorithm)
    (x, w), dy = case.values.values(), normal(case.y_shape, 2)
    x, dy = channels_last(x), channels_last(dy)
    with faltung.options(algorithm=algorithm):
        y = faltung.conv(x, w, **case.geometry)
        dx = faltung.conv_dgrad(dy, w, x.shape, **case.geometry)
        dw = faltung.conv_wgrad(x, dy, w.shape, **case.geometry)
    rounding = 10 * CONTRACT["float32"] * y.size**0.5  # of a sum of so many terms near 1
    assert [inner(x, dx), inner(w, dw)] == pytest.approx([inner(y, dy)] * 2, abs=rounding)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("direction", "operand"), [("dgrad", "dy"), ("dgrad", "w"), ("wgrad", "x"), ("wgrad", "dy")]
)
def test_a_non_finite_operand_stays_in_place(family, direction, operand, value):
    # Zero padding times Inf is unspecified, and it takes "full" for dgrad to need none around dy.
    padding = {"w": "full", "dy": 0, "x": 1}[operand]
    case = family.but(geometry=family.geometry | {"padding": padding}, direction=direction)
    case = case.but(residual="out", layout="contiguous")
    case.values[operand].flat[[0, -11]] = value
    assert_same_places(case)


@pytest.mark.parametrize(("direction", "operand"), [("dgrad", "dy"), ("wgrad", "x")])
def test_nan_stays_in_place_with_strides(direction, operand):
    for geometry in ({"stride": 2}, {"stride": 4}, {"dilation": 2, "padding_mode": "reflect"}):
        case = Case((2, 16, 12, 12), (16, 16, 3, 3), geometry | {"padding": 1}).going(direction)
        case.values[operand][1, 3, 2, 2] = case.values[operand][0, 5, -1, -1] = np.nan
        assert_same_places(case)


HARD = {
    "dense": Case((8, 8, 514, 514), (8, 8, 3, 3), direction="wgrad"),
    "1 x 1": Case((3, 4, 1000, 1000), (4, 4, 1, 1), direction="wgrad"),
    "depthwise": Case((1, 4, 2_500_000), (4, 1, 3), {"groups": 4}, direction="wgrad"),
    "3-D": Case((2, 16, 34, 34, 34), (16, 16, 3, 3, 3), direction="wgrad"),
    "float64": Case((4, 16, 130, 130), (16, 16, 3, 3), direction="wgrad", dtype="float64"),
    "2048 filters": Case((1, 16, 14, 14), (2048, 16, 3, 3), direction="dgrad"),
}


@pytest.mark.parametrize("name", HARD)
def test_accuracy_over_long_sums(name):
    case = HARD[name].but()
    expected, (first, second) = case.expected(), case.values.values()
    operands = channels_last(first), channels_last(second) if case.direction == "wgrad" else second
    for plan in case.plans([False]):
        assert relative_error(plan(*operands), expected) <= CONTRACT[case.dtype], plan


def test_a_long_sum_of_one_sign_does_not_drift():
    dy = np.full((5, 3, 1000, 1000), 0.1, "float32")
    assert_close(faltung.conv_bgrad(dy), dy.sum(axis=(0, 2, 3), dtype="float64"))


def test_strict_keeps_each_gradient_to_its_own_terms(family, gradient):
    case, random = family.going(gradient), np.random.default_rng(0)
    for array in case.values.values():
        array[...] = 10 ** random.uniform(-9, 9, array.shape) * (random.random(array.shape) < 0.1)
    with faltung.options(numerics="strict"):
        plans = case.plans([False])
    for plan in plans:
        np.testing.assert_allclose(case.run(plan), case.expected(), 1e-5, err_msg=repr(plan))


def test_one_plan_always_gives_the_same_bits(family):
    case = family.going("wgrad")
    for plan in case.plans():
        assert np.array_equal(case.run(plan, "start"), case.run(plan, "end")), plan


@pytest.mark.parametrize(
    "case",
    [
        Case((9, 64, 14, 14), (64, 64, 3, 3), {"padding": 1}),
        Case((5, 3, 60, 60), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
        Case((5, 300, 14, 14), (70, 300, 1, 1)),
        Case((5, 24, 39, 39), (24, 1, 5, 5), {"groups": 24, "stride": 2}),
    ],
    ids=["dense", "stem", "pointwise", "depthwise"],
)
@pytest.mark.parametrize("direction", GRADIENTS)
def test_deterministic_bits_ignore_threads(case, direction):
    case, results = case.going(direction), []
    for threads in (1, 2, 5):
        with faltung.options(deterministic=True, threads=threads):
            results.append(case.call(dy=channels_last(case.values["dy"])))
    assert_close(results[0], case.expected())
    assert all(np.array_equal(result, results[0]) for result in results)
    if direction == "dgrad":
        sample = case.but(x_shape=(1, *case.x_shape[1:]))
        with faltung.options(deterministic=True):
            alone = sample.call(dy=channels_last(case.values["dy"][2:3]), w=case.values["w"])
        assert np.array_equal(alone, results[0][2:3])


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize(
    "case",
    [
        Case((2, 300, 20, 20), (70, 300, 3, 3), {"padding": 1}),
        Case((1, 1500, 9, 9), (70, 1500, 1, 1), {"stride": 2}),
        Case((1, 40, 40, 40), (40, 1, 31, 31), {"groups": 40, "padding": 15}),
        Case((1, 2, 70, 70), (3, 2, 63, 63), {"padding": 2, "padding_mode": "reflect"}),
        Case((1, 3, 9, 9, 9), (5, 3, 3, 3, 3), {"dilation": 30, "padding": 30}),
        Case((1, 1, 30000), (2, 1, 20000), {"stride": 99, "padding": 5}, dtype="float64"),
    ],
    ids=["dense", "pointwise", "depthwise", "63 x 63", "dilated", "long"],
)
def test_every_problem_runs_without_a_workspace(case, gradient, layout):
    case = case.but(direction=gradient, layout=layout)
    with faltung.options(workspace_limit=0):
        plan = faltung.plan(case.problem())
    assert plan.workspace_bytes == 0
    case.check([plan])


@pytest.mark.parametrize(("size", "inputs", "outputs"), [(56, 64, 256), (14, 1024, 256)])
def test_a_dense_channels_last_1x1_needs_no_workspace(gradient, size, inputs, outputs):
    case = Case((2, inputs, size, size), (outputs, inputs, 1, 1), direction=gradient)
    with faltung.options(workspace_limit=0, algorithm="pointwise"):
        plan = faltung.plan(case.problem(packed=gradient == "dgrad"))
    assert plan.workspace_bytes == 0
    case.check([plan])


def test_the_workspace_does_not_grow_with_image_or_batch(algorithm, gradient):
    case = case_for(algorithm, gradient)
    shapes = [(n, case.x_shape[1], size, size) for n, size in [(1, 512), (64, 512), (1, 4096)]]
    with faltung.options(algorithm=algorithm, threads=2):
        large, *larger = (faltung.plan(case.but(x_shape=s).dense).workspace_bytes for s in shapes)
    assert max(larger) <= 2 * large + (256 << 10)  # blocks and shares vary a little


def test_many_phases_give_the_right_gradient():
    dy, w = normal((1, 8, 2, 2)), normal((8, 3, 6, 6), 1)
    expected = np.einsum("nkij,kcrs->ncirjs", dy.astype(float), w).reshape(1, 3, 12, 12)
    assert_close(faltung.conv_dgrad(dy, w, expected.shape, stride=6), expected)
