"""Split, bfloat16 and byte products against the reference: on AMX, or else on its emulation."""

from dataclasses import replace
from math import prod
from unittest.mock import patch

import numpy as np
import pytest
from support.cases import ODD_GEOMETRY, random_case
from support.hard_data import PATTERNS, excess, fill
from support.harness import LAYOUTS, Case, as_plan, one_of_each_form, relative_error
from support.quantized_harness import EXACT, REQUANTIZED, QuantizedCase

import faltung
from faltung.algorithms.base import Surroundings
from faltung.jit.target import host_target, named_target
from faltung.planner import offers
from faltung.planner.machine import machine_name
from faltung.planner.planner import Planner
from faltung.problem.dtypes import numpy_dtype

HOST = host_target()
# One target for all forms, which then share most of their compiled routines.
NATIVE = HOST.has_matrix_unit and not HOST.emulates_matrix
MATRIX = replace(HOST, emulates_matrix=not NATIVE, emulated_dots=("bfloat16",))
FORMS = ["matrix split", "matrix bfloat16", "matrix uint8", "vector bfloat16"]
FLOAT_FORMS = [form for form in FORMS if "int" not in form]
DENSE = Case((2, 40, 9, 21), (50, 40, 3, 3), {"padding": 1})
POINTWISE = Case((2, 64, 7, 9), (96, 64, 1, 1))
UNSERVED = "empty batch", "wide dilation"
DIRECTIONS = ["forward", "dgrad", "wgrad"]


def offered(case, form, packed=False):
    """What makes a plan, and the candidates in this form."""
    precision = "bfloat16" if "bfloat16" in form else "float32"
    problem = case.problem(packed and case.direction != "wgrad")
    algorithm = "pointwise" if prod(case.w_shape[2:]) == 1 else "direct"
    with (
        faltung.options(algorithm=algorithm, precision=precision) as options,
        patch.object(offers, "is_trusted", lambda _, asked: asked == form),
    ):
        planner = Planner(
            problem.nest(), options, problem.packed, MATRIX, Surroundings(in_graph=True)
        )
        candidates = planner.candidates()
    in_form = [each for each in candidates if each.leading and each.leading.schedule.form == form]
    return lambda executable: as_plan(problem, options, executable), in_form


def plans(case, form, packed=False):
    plan, candidates = offered(case, form, packed)
    assert candidates, f"{form} does not serve {case}"
    return list(map(plan, one_of_each_form(candidates, case.x_shape)))


def suited(case, form):
    """Factors that bfloat16 holds are multiplied exactly, so every form meets the same bound."""
    if "int" in form:
        return QuantizedCase.of(case, numbers=EXACT | {"x_zero_point": 3})
    case = case.but()
    for name in case.dense.inputs if "bfloat16" in form else ():
        case.values[name][...] = case.values[name].astype(numpy_dtype("bfloat16"))
    return case


def check(case, form, packed=False, most=None):
    case = suited(case, form)
    case.check(plans(case, form, packed)[-most if most else 0 :])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", [DENSE, POINTWISE], ids=["dense", "pointwise"])
def test_every_candidate(case, form):
    case = suited(case.but(bias=True, residual="out", activation="relu"), form)
    plan, candidates = offered(case, form, packed=True)
    case.check(list(map(plan, candidates)))


@pytest.mark.parametrize("form", FORMS)
def test_odd_geometry(form):
    for name, case in ODD_GEOMETRY.items():
        if name not in UNSERVED and "depthwise" not in name:
            check(case, form, most=1)


@pytest.mark.parametrize("form", FLOAT_FORMS)
def test_odd_geometry_in_the_weight_gradient(form):
    for name, case in ODD_GEOMETRY.items():
        if name not in (*UNSERVED, "long filter", "large depthwise"):
            check(case.going("wgrad"), form, most=2)


@pytest.mark.parametrize("form", FLOAT_FORMS)
def test_random_geometry(form):
    """The forms take turns, and each meets every direction."""
    for seed in range(FLOAT_FORMS.index(form), 12, len(FLOAT_FORMS)):
        check(random_case(seed).going([*DIRECTIONS, "transposed"][seed % 4]), form, most=2)


@pytest.mark.parametrize("form", FORMS)
def test_channel_and_pixel_counts(form):
    for count in (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 128):
        check(Case((1, count, 35), (129 - count, count, 1)), form)
        check(Case((1, 64, count), (32, 64, 1)), form)


@pytest.mark.parametrize("layout", [LAYOUTS[0], *LAYOUTS[3:5]])
@pytest.mark.parametrize("direction", ["forward", "wgrad"])
def test_layouts_and_padding_modes(direction, layout):
    geometry = {"padding": (1, 2), "padding_mode": "reflect" if layout == "stepped" else "zeros"}
    case = DENSE.but(geometry=geometry, layout=layout, direction=direction)
    check(case, "matrix split", most=2)


@pytest.mark.parametrize("form", ["matrix bfloat16", "vector bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_arrays_of_bfloat16(direction, form):
    for case in (DENSE.but(w_shape=(50, 39, 3, 3), x_shape=(2, 39, 9, 21)), POINTWISE):
        check(case.but(dtype="bfloat16", direction=direction), form)


def test_arrays_of_float16_are_split_and_never_rounded():
    case = POINTWISE.but(dtype="float16")
    check(case, "matrix split")
    assert not offered(case, "matrix bfloat16")[1]


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 200), ("int8", -128)])
def test_bytes_are_exact_at_the_extremes(dtype, zero):
    for layer in (DENSE, Case((1, 9024, 20), (40, 9024, 1))):
        numbers = REQUANTIZED | {"x_zero_point": zero} if zero else EXACT
        case = QuantizedCase.of(layer, dtype=dtype, bias=True, numbers=numbers)
        case.check(plans(case, "matrix uint8"))
        case.values["x"][...], case.values["w"][...] = np.iinfo(dtype).max, -128
        case.check(plans(case, "matrix uint8"))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_split_products_hold_the_contract_on_hard_data(direction):
    case = Case((2, 32, 9, 11), (40, 32, 3, 3), {"padding": 1}, direction=direction)
    plan = plans(case, "matrix split", packed=direction == "forward")[0]
    assert plan.math == "split bfloat16"
    assert 1e-6 < relative_error(case.run(plan), case.expected()) < 1e-5
    for seed, pattern in enumerate(PATTERNS):
        for turn, patterns in enumerate([(pattern, "plain"), ("plain", pattern), None]):
            data = fill(case, np.random.default_rng([seed, turn]), patterns)
            assert excess(case, case.run(plan)) <= 1, data


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_split_whole_numbers_are_exact(direction, packed):
    case, random = Case((1, 33, 20), (34, 33, 1), direction=direction), np.random.default_rng(0)
    plan = plans(case, "matrix split", packed)[0]
    for sizes in [(700, 700), (2, 1 << 18), (1 << 18, 2)]:
        for array, size in zip(case.values.values(), sizes, strict=True):
            array[...] = random.integers(-size, size, array.shape)
        assert np.array_equal(case.run(plan), case.expected()), sizes


def test_one_whole_filter_among_others_is_exact():
    case = Case((1, 32, 40), (96, 32, 1))
    x, w = case.values.values()
    x[...], w[70] = (x * 300).round(), (w[70] * 2000).round()
    for plan in plans(case, "matrix split"):
        assert np.array_equal(case.run(plan)[:, 70], case.expected()[:, 70])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "scales", [(1e-41, 1e9), (1e9, 1e-41), (1e-19, 1e-18), (1e37, 1e-30), (1e-30, 1e37), (8e8, 8e8)]
)
def test_split_products_of_any_size(scales, direction):
    case = POINTWISE.but(direction=direction)
    for array, scale in zip(case.values.values(), scales, strict=True):
        array *= np.float32(scale)
    assert excess(case, case.run(plans(case, "matrix split")[0])) <= 1


@pytest.mark.parametrize("form", FLOAT_FORMS)
@pytest.mark.parametrize("direction", ["forward", "wgrad"])
@pytest.mark.parametrize("value", [np.inf, np.nan, 2.0**127])
@np.errstate(all="ignore")
def test_what_is_not_finite_stays_in_place(value, direction, form):
    """The deep layer has several pieces, and updates its result."""
    deep = Case((1, 2500, 40), (70, 2500, 1), residual="out" if direction == "forward" else None)
    for layer in (Case((1, 33, 8, 9), (40, 33, 3, 3)), deep):
        case = suited(layer.going(direction), form)
        case.values["x"][0, -1, -1] = value
        case.values[case.dense.inputs[1]][...] /= 64
        expected, slack = case.expected(), 1e33 if np.isfinite(value) else 1e-3
        assert np.isfinite(expected).any()
        for plan in plans(case, form, packed=True):
            np.testing.assert_allclose(case.run(plan), expected, 1e-3, slack)


def test_the_largest_float_does_not_become_inf():
    case = POINTWISE.but()
    x, w = case.values.values()
    x[0, 3, 4, 5], w[...] = np.finfo(np.float32).max, w.clip(-0.9, 0.9)
    assert excess(case, case.run(plans(case, "matrix split")[0])) <= 1


@pytest.mark.parametrize("form", FORMS)
def test_packed_weights_serve_without_workspace(form):
    case = suited(Case((1, 200, 9, 20), (40, 200, 3, 3), {"padding": 1}), form)
    plan, (best, *_) = offered(case, form, packed=True)
    frugal = replace(best, frugal=True)
    assert frugal.program.workspace_bytes == 0
    case.check([plan(frugal)])


@pytest.mark.parametrize("form", FLOAT_FORMS)
def test_a_plan_for_raw_weights_packs_them_too(form):
    case = suited(POINTWISE, form)
    x, w = case.place()["x"].array, case.values["w"]
    w[5] = 1  # for the vector units, if it is split
    plan = plans(case, form)[0]
    assert np.array_equal(plan(x, plan.pack(w)), plan(x, w))


@pytest.mark.parametrize("options", [{"numerics": "strict"}, {"deterministic": True}])
def test_options_that_rule_them_out(options):
    for direction in DIRECTIONS:
        with faltung.options(precision="bfloat16", **options):
            every = POINTWISE.going(direction).plans(target=MATRIX)
        assert {plan.math for plan in every} == {"ieee"}


def test_the_planner_takes_the_unit_where_it_pays():
    def math(case, **options):
        problem = case.problem(packed=True)
        with faltung.options(**options) as chosen:
            return (
                Planner(problem.nest(), chosen, True, MATRIX, Surroundings(in_graph=True))
                .estimate()
                .math
            )

    wide, stem = Case((1, 256, 28, 28), (512, 256, 1, 1)), ODD_GEOMETRY["stem"]
    assert [math(wide), math(wide, precision="bfloat16")] == ["split bfloat16", "bfloat16"]
    assert math(stem) == math(wide, workspace_limit=0, numerics="strict") == "ieee"


def test_tuning_without_the_unit_does_not_keep_a_process_from_it():
    without = replace(MATRIX, emulates_matrix=False, features=HOST.features.replace("+amx", "-amx"))
    assert machine_name(without) != machine_name(MATRIX)


def test_plans_of_one_arithmetic_give_the_same_bits():
    case, results = POINTWISE.but(), {}
    case.values["x"][1, 0, 3, 4], case.values["w"][70] = 1e20, 1  # for the vector units, if split
    for form in FLOAT_FORMS:
        plan, candidates = offered(case, form, packed=True)
        for candidate in candidates:
            result = case.run(plan(candidate))
            assert np.array_equal(results.setdefault(candidate.arithmetic, result), result)


def test_factors_of_one_size_have_three_times_the_error_at_worst():
    """Every product then errs the same way: here by nearly all that two roundings can lose."""
    case = POINTWISE.but()
    for array in case.values.values():
        array[...] = np.sign(array) * (1 + 2**-8 - 2**-17 * 1.01)
    assert relative_error(case.run(plans(case, "matrix split")[0]), case.expected()) < 2**-15


@pytest.mark.parametrize("terms", ["bfloat16", "int8"])
def test_arms_products_of_two_rows_by_two_outputs(terms):
    target = replace(
        named_target("sse" if HOST.x86 else "neon", HOST.triple),
        registers=32,
        emulated_dots=(terms, f"{terms} squares"),
    )
    for x_shape, w_shape in [((1, 44, 23), (8, 44, 1)), ((1, 76, 1), (8, 76, 1))]:
        case = suited(Case(x_shape, w_shape, dtype="bfloat16"), f"vector {terms}")
        [(planner, plan)] = case.planners(True, ["pointwise"], target)
        squared = [each for each in planner.candidates() if each.leading.schedule.form]
        assert squared[0].leading.schedule.tile.squares
        case.check([plan(squared[0])])


def test_a_packed_1x1_of_its_own_books_only_what_it_is_offered():
    nest = Case((1, 256, 28, 28), (512, 256, 1, 1)).problem(packed=True).nest()
    for limit, math in ((None, "ieee"), (8 << 20, "split bfloat16")):
        with faltung.options(workspace_limit=limit) as options:
            chosen = Planner(nest, options, True, MATRIX).estimate()
        assert (chosen.math, chosen.workspace_bytes > 0) == (math, bool(limit))


def test_a_1x1_part_in_a_graph_is_split_beside_a_forced_algorithm():
    case = Case((1, 256, 56, 56), (256, 256, 3, 3), {"stride": 2, "padding": 1}, direction="dgrad")
    with faltung.options(algorithm="winograd") as options:
        planner = Planner(
            case.problem(packed=True).nest(), options, True, MATRIX, Surroundings(in_graph=True)
        )
    others = [each for each in planner.estimate().choices if each.algorithm != "winograd"]
    assert {choice.schedule.math for choice in others} == {"split bfloat16"}
