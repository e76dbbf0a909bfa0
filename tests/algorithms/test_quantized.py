"""Convolutions of bytes: exact on every plan and instruction set."""

from dataclasses import replace

import numpy as np
import pytest
from support.cases import ODD_GEOMETRY, random_case
from support.harness import FAMILIES, LAYOUTS, Case
from support.quantized_harness import EXACT, REAL, REQUANTIZED, QuantizedCase

import faltung
from faltung.jit.target import host_target, named_target

RANGES = {"uint8": (0, 255), "int8": (-128, 127)}
HOST = host_target()
# What FALTUNG_MAX_ISA can select here, and other CPUs' kernels with their instructions emulated.
TARGETS = {
    "host": HOST,
    "vnni": replace(HOST, emulated_dots=("int16", "uint8")),
    "sdot": replace(HOST, emulated_dots=("int8",)),
    "16 lanes": replace(HOST, vector_bytes=64, registers=32),
} | {
    isa: named_target(isa, HOST.triple)
    for isa in {"avx512": ["sse", "avx2"], "avx2": ["sse"]}.get(HOST.isa, [])
}


def test_every_form_of_plan(family):
    case = QuantizedCase.of(family, bias=True, numbers=REQUANTIZED)
    case.check(case.plans())


@pytest.mark.parametrize("target", TARGETS)
def test_the_extremes_are_exact(family, target):
    case = QuantizedCase.of(family, bias=True)
    plans = case.a_few_plans(target=TARGETS[target])
    case.check(plans)
    for weight in (127, -128):
        case.values["x"][...], case.values["w"][...] = 255, weight
        case.check(plans)


@pytest.mark.parametrize("target", ["vnni", "sdot"])
@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 200), ("int8", -128), ("int8", 0)])
def test_padding_holds_the_zero_point_in_dot_products_of_bytes(target, dtype, zero):
    numbers = {"x_zero_point": zero, "w_zero_point": 128}
    padded = Case((1, 7, 6, 9), (16, 7, 3, 2), {"padding": ((2, 0), (1, 3))})
    for layer in (padded, Case((1, 1200, 3, 5), (16, 1200, 1, 1))):
        case = QuantizedCase.of(layer, dtype=dtype, w_dtype="uint8", numbers=numbers)
        [(planner, plan)] = case.planners(True, ["direct"], TARGETS[target])
        assert planner.estimate().leading.schedule.nest.fold == 4
        case.check([plan(planner.estimate())])


@pytest.mark.parametrize("name", ODD_GEOMETRY)
def test_odd_geometry(name):
    QuantizedCase.of(ODD_GEOMETRY[name], numbers=EXACT).check()


@pytest.mark.parametrize("seed", range(12))
def test_random_geometry_and_zero_points(seed):
    case = random_case(seed)
    numbers = {"x_zero_point": 100, "w_zero_point": ["each", 3][seed % 2]}
    dtype = list(RANGES)[seed // 6]
    case = case.going("transposed") if seed % 3 == 0 else case
    QuantizedCase.of(case, dtype=dtype, w_dtype=dtype, numbers=numbers).check()


@pytest.mark.parametrize("layout", LAYOUTS[2:4])
def test_any_strides(family, layout):
    layouts = {"w": layout, "bias": layout}
    QuantizedCase.of(family, layout=layout, layouts=layouts, bias=True, numbers=REQUANTIZED).check()


@pytest.mark.parametrize(
    ("numbers", "epilogue"),
    [
        (EXACT, {"residual": "out", "activation": "relu"}),
        (REAL, {"residual": (1, 1), "activation": "gelu"}),
        (REQUANTIZED | {"y_dtype": "int8"}, {"activation": "relu6"}),
        (
            REQUANTIZED | {"residual_scale": 0.3, "residual_zero_point": 90},
            {"residual": "out", "activation": "relu"},
        ),
    ],
)
def test_epilogues(numbers, epilogue):
    QuantizedCase.of(FAMILIES["dense"], bias=True, numbers=numbers, **epilogue).check()
    transposed = Case((1, 6, 9, 8), (10, 3, 2, 2), {"stride": 3, "groups": 2}).going("transposed")
    QuantizedCase.of(transposed, bias=True, numbers=numbers, **epilogue).check()


def test_ties_round_to_even_before_the_zero_point_is_added():
    x, w = np.arange(-8, 9, dtype="int8").reshape(1, -1), np.ones((1, 1, 1), "int8")
    halved = faltung.Quantization(x_scale=1, w_scale=1, y_scale=2, y_zero_point=1)
    assert np.array_equal(faltung.conv(x, w, quantization=halved), np.round(x / 2) + 1)


@pytest.mark.parametrize(("channels", "largest"), [(114, "F(4x4,3x3)"), (1827, "F(2x2,3x3)")])
def test_winograd_is_offered_just_while_it_is_exact(channels, largest):
    def plans_of(case):
        found = {}
        for planner, plan in case.planners(True, ["winograd"]):
            for executable in planner.candidates():
                found.setdefault(executable.leading.family, plan(executable))
        return found

    case, deeper = (QuantizedCase((1, n, 6, 6), (8, n, 3, 3)) for n in (channels, channels + 1))
    case.values["x"][...], case.values["w"][...] = 255, -128
    case.check([plans_of(case)[largest]])
    assert largest not in plans_of(deeper)


def test_winograd_with_strides_and_long_kernels():
    for inputs, taps, stride in [(9, 3, 2), (9, 5, 1), (3, 7, 2)]:
        geometry = {"stride": stride, "padding": 2, "padding_mode": "reflect"}
        case = QuantizedCase((1, inputs, 14, 15), (16, inputs, taps, taps), geometry, numbers=EXACT)
        case.check(case.plans([True], ["winograd"]))


def test_a_sum_that_could_overflow_is_refused():
    x, w = np.full((65_794, 1), 255, "uint8"), np.full((1, 65_794, 1), -128, "int8")
    with pytest.raises(faltung.UnsupportedError, match=r"65794 products.*overflow int32.*65793"):
        faltung.conv(x, w)
    assert faltung.conv(x[1:], w[:, 1:]).item() == -255 * 128 * 65_793
