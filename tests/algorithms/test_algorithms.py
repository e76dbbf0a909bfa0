"""The candidates of every algorithm against the reference: geometry, channels and layouts.

`Case.check` runs each on arrays and a workspace that are poisoned and touch protected pages.
"""

import mmap
from dataclasses import replace

import numpy as np
import pytest
from support.cases import (
    ODD_GEOMETRY,
    in_integers,
    random_case,
    small_signals,
    with_every_channel_count,
)
from support.harness import GRADIENTS, LAYOUTS, Case, assert_close, case_for, normal
from support.systems import linux_only

import faltung
from faltung.api.reference import reference_conv
from faltung.jit.target import host_target
from faltung.problem.geometry import PADDING_MODES, PADDING_NAMES


def test_each_algorithm_is_reached(algorithm):
    assert {plan.algorithm for plan in case_for(algorithm).plans(algorithms=[algorithm])} == {
        algorithm
    }


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_every_candidate(family, layout):
    case = family.but(layout=layout, bias=True)
    case.check(case.plans([layout == "channels_last"], every=True))


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("name", ODD_GEOMETRY)
def test_odd_geometry(name, layout):
    ODD_GEOMETRY[name].but(layout=layout, bias=True).check()


@pytest.mark.parametrize("seed", range(40))
def test_random_geometry(seed):
    random_case(seed).but(bias=True).check()


def test_all_small_signals():
    for case in map(in_integers, small_signals()):
        assert np.array_equal(case.call(), case.expected()), case


@pytest.mark.parametrize("padding", PADDING_NAMES)
def test_named_padding(padding):
    geometry = {"padding": padding, "stride": (2, 1), "dilation": (1, 3)}
    Case((1, 5, 9, 10), (7, 5, 4, 2), geometry, bias=True).check()


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_padding_modes(family, mode, layout):
    height, width = family.x_shape[2:]
    most = (mode != "reflect") - 1 + 9 * (mode == "replicate")
    for padding in [((2, 0), (1, 3)), (height + most, width + most)]:
        geometry = family.geometry | {"padding": padding, "padding_mode": mode}
        family.but(geometry=geometry, layout=layout, bias=True).check()


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_padding_modes_with_strides(mode):
    geometry = {"padding": (2, 3, 4), "stride": (2, 3, 2), "dilation": (2, 1, 1)}
    Case((2, 3, 5, 6, 7), (5, 3, 2, 1, 3), geometry | {"padding_mode": mode}, bias=True).check()


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("kind", ["dense", "pointwise", "depthwise"])
def test_channel_counts(kind, layout):
    for case in with_every_channel_count(kind):
        case.but(bias=True, layout=layout).check()


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_pixel_counts(family, layout):
    for width in range(1, 20):
        x_shape = (1, family.x_shape[1], 1 + width % 7, width)
        family.but(x_shape=x_shape, layout=layout, bias=True).check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_layout_for_all_operands(family, layout):
    layouts = {"w": layout, "bias": layout}
    family.but(layout=layout, layouts=layouts, bias=True, residual="full").check()


@pytest.mark.parametrize(
    ("x", "out", "residual"),
    [
        ("contiguous", "channels_last", "contiguous"),
        ("channels_last", "contiguous", "channels_last"),
    ],
)
def test_mixed_layouts(family, x, out, residual):
    layouts = {"x": x, "out": out, "residual": residual}
    family.but(layouts=layouts, bias=True, residual="full").check()


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_float64(family, layout):
    family.but(dtype="float64", layout=layout, bias=True).check()


@pytest.mark.parametrize(("vector_bytes", "registers"), [(16, 32), (64, 32)])
def test_other_vector_widths(family, vector_bytes, registers):
    # LLVM splits vectors that are too wide for this machine, so any host runs any width.
    target = replace(host_target(), vector_bytes=vector_bytes, registers=registers)
    for case in (family.but(bias=True), family.going("wgrad")):
        case.check(case.a_few_plans(target=target))


def test_zero_strides(algorithm):
    case = case_for(algorithm).but(bias=True)
    for axis in range(4):
        x, w, bias = (
            np.broadcast_to(array.take([0], axis % array.ndim), array.shape)
            for array in case.values.values()
        )
        with faltung.options(algorithm=algorithm):
            y = faltung.conv(x, w, bias, **case.geometry)
        assert_close(y, reference_conv(x, w, bias, **case.geometry))


@linux_only
@pytest.mark.parametrize("direction", ["forward", *GRADIENTS])
@pytest.mark.parametrize("axis", range(4))
def test_strides_beyond_32_bits(algorithm, axis, direction):
    def spread(values):
        far, mode = min(axis, values.ndim - 1), getattr(mmap, "MAP_NORESERVE", 0x4000)
        strides = list(values.strides)
        strides[far] = (1 << 33) + 4096
        size = values.shape[far] * strides[far]
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mode)
        except OSError:
            pytest.skip("the system refuses a large sparse mapping")
        array = np.ndarray(values.shape, values.dtype, memory, 0, strides)
        array[...] = values
        return array

    case = case_for(algorithm, direction).but(bias=direction == "forward", residual="full")
    arrays = {name: spread(values) for name, values in case.values.items()}
    out = spread(np.full(case.dense.result_shape, np.nan, "float32"))
    with faltung.options(algorithm=algorithm):
        case.call(**arrays, out=out)
    assert_close(out, case.expected())


def test_a_forced_algorithm_says_why_it_does_not_apply(algorithm):
    case = ODD_GEOMETRY["all axes differ"]
    if not case.plans([False], [algorithm]):
        refusal = pytest.raises(faltung.UnsupportedError, match=rf"{algorithm}.+\w+ \w+")
        with faltung.options(algorithm=algorithm), refusal:
            faltung.conv(**case.values, **case.geometry)


def test_a_lone_row_has_the_bits_that_it_has_in_a_batch():
    x, w, bias = normal((2, 700, 1), 1), normal((333, 700, 1), 2), normal((333,), 3)
    with faltung.options(algorithm="pointwise", deterministic=True):
        layer = faltung.Conv(w, bias, activation="relu")
        both, alone = layer(x), layer(x[:1])
    np.testing.assert_array_equal(alone, both[:1])
    np.testing.assert_allclose(alone[0, :, 0], (w[..., 0] @ x[0, :, 0] + bias).clip(0), atol=1e-3)
