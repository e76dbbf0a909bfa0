"""Transposed convolution: forward's adjoint, with an epilogue, as a function and as a layer."""

import pickle
from itertools import product

import numpy as np
import pytest
from support.cases import in_integers
from support.harness import Case, assert_close, normal

import faltung
from faltung.api.reference import reference_conv


def transposed(x_shape, w_shape, **geometry):
    return Case(x_shape, w_shape, geometry | {"transposed": True})


CORNERS = {
    "upsampling": transposed((2, 17, 5, 6), (17, 19, 2, 2), stride=2),
    "4 x 4 by 2": transposed((1, 16, 9, 9), (16, 16, 4, 4), stride=2, padding=1),
    "output padding": transposed((1, 16, 6, 7), (16, 9, 3, 3), stride=2, output_padding=1),
    "output padding from dilation": transposed(
        (1, 5, 6, 7), (5, 7, 3, 3), dilation=(3, 4), padding=(0, 2), output_padding=(2, 3)
    ),
    "stride past the kernel": transposed((1, 5, 4, 3), (5, 7, 1, 2), stride=4, output_padding=3),
    "padding past the kernel": transposed((1, 16, 12, 13), (16, 16, 3, 3), padding=(4, 5)),
    "no tap reaches the output": transposed((1, 3, 2), (3, 5, 1), stride=4, padding=2),
    "one pixel": transposed((3, 20, 1, 1), (20, 9, 4, 4), stride=2, output_padding=(1, 0)),
    "unused stride": transposed((1, 5, 1, 4), (5, 7, 3, 3), stride=(10**30, 1)),
    "empty batch": transposed((0, 5, 4, 4), (5, 7, 3, 3), stride=2),
    "depthwise": transposed((2, 19, 6, 7), (19, 1, 4, 4), stride=2, padding=1, groups=19),
    "all axes differ": transposed(
        (2, 6, 3, 4, 5),
        (6, 5, 2, 3, 4),
        stride=(1, 2, 3),
        padding=((0, 1), (2, 0), (3, 4)),
        output_padding=(2, 1, 0),
        dilation=(3, 1, 2),
        groups=2,
    ),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners(name):
    case = CORNERS[name].but(bias=True)
    case.check(case.a_few_plans())
    case = case.but(residual="out", activation="relu", layout="contiguous")
    case.check(case.a_few_plans(packed=True))


def test_every_algorithm_with_the_whole_epilogue(family):
    case = family.going("transposed").but(bias=True, residual="out", activation="relu")
    case.check(case.plans([True]))


def test_float64():
    case = CORNERS["output padding"].but(dtype="float64", bias=True)
    assert_close(case.call(), case.expected())


def test_the_adjoint_identity_is_exact_on_small_integers():
    for size, taps, stride, dilation, padding, extra, groups in product(
        (1, 4), (1, 2, 3), (1, 2, 3), (1, 3), [(0, 0), (1, 0), (2, 3)], range(3), (1, 2)
    ):
        geometry = {"stride": stride, "dilation": dilation, "padding": [padding], "groups": groups}
        length = (size - 1) * stride + (taps - 1) * dilation + 1 - sum(padding) + extra
        if extra < max(stride, dilation) and length > 0:
            case = transposed((1, 4, size), (4, 3, taps), output_padding=extra, **geometry)
            x, w = in_integers(case).values.values()
            y, probe = case.call(x=x, w=w), (3 * normal((1, 3 * groups, length))).round()
            back = faltung.conv(probe, w, **geometry)[:, :, :size]
            assert y.shape == probe.shape
            assert np.vdot(y, probe) == np.vdot(x, back), case


@pytest.mark.parametrize("padding", ["same", "same_lower"])
def test_same_padding_is_the_adjoint_of_same_padding(padding):
    for taps, stride, dilation in product((1, 2, 3, 4), (1, 2, 5), (1, 2)):
        x, w = normal((1, 4, 3)), normal((4, 2, taps), 1)
        geometry = {"stride": stride, "dilation": dilation, "padding": padding}
        y = faltung.conv_transpose(x, w, **geometry)
        assert np.array_equal(y, faltung.conv_dgrad(x, w, (1, 2, 3 * stride), **geometry))


@pytest.mark.parametrize(("padding", "size"), [("valid", 11), ("full", 7)])
def test_other_named_padding(padding, size):
    y = faltung.conv_transpose(normal((4, 5)), normal((4, 2, 3)), stride=2, padding=padding)
    assert y.shape == (2, size)


@pytest.mark.parametrize("sample", [slice(None), 1], ids=["batched", "unbatched"])
def test_the_channels_last_format(sample):
    case = CORNERS["all axes differ"].but(bias=True)
    x, w, bias = case.values.values()
    x, w = np.moveaxis(x, 1, -1)[sample].copy(), w.transpose(2, 3, 4, 1, 0).copy()
    keywords = {k: v for k, v in case.geometry.items() if k != "transposed"}
    keywords["data_format"] = "channels_last"
    layer = faltung.ConvTranspose(w, bias, **keywords)
    for y in (faltung.conv_transpose(x, w, bias, **keywords), layer(x)):
        assert y.flags.c_contiguous
        assert_close(y, np.moveaxis(case.expected(), 1, -1)[sample])


def test_a_layer_is_a_snapshot_that_pickles():
    x, w, bias = normal((1, 6, 5, 5)), normal((6, 6, 3, 3), 1), normal(6, 2)
    expected = reference_conv(x, w, bias, transposed=True)
    faltung.Conv(w, bias)(x)  # whose plan it must not take
    layer = faltung.ConvTranspose(w, bias)
    w[...] = bias[...] = 0
    assert_close(layer(x), expected)
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    assert repr(layer).startswith("ConvTranspose(")
    assert layer.plan(x).problem.transposed


@pytest.mark.parametrize(("taps", "stride", "padding"), [(4, 2, 1), (3, 3, 1), (6, 3, (3, 2))])
def test_a_layer_repacks_where_a_size_changes_the_phases(taps, stride, padding):
    w, geometry = normal((5, 7, taps, taps)), {"stride": stride, "padding": [padding]}
    layer = faltung.ConvTranspose(w, **geometry)
    for sizes in product((1, 2, 5), repeat=2):
        x = normal((1, 5, *sizes))
        assert_close(layer(x), reference_conv(x, w, **geometry, transposed=True))


def call_layer(x, **arguments):
    return faltung.ConvTranspose(**arguments)(x)


@pytest.mark.parametrize("convolve", [faltung.conv_transpose, call_layer])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"output_padding": 2}, ValueError, r"output_padding must be smaller.*\(2, 2\)"),
        ({"output_padding": -1}, ValueError, "output_padding must be at least 0"),
        ({"output_padding": 1.0}, TypeError, "output_padding must be an integer"),
        ({"output_padding": (1, 1, 1)}, ValueError, "output_padding.*one entry per spatial axis"),
        ({"padding": "same"}, ValueError, "output_padding must be 0"),
        ({"padding": 6}, ValueError, "leaves no output"),
        ({"padding_mode": "reflect"}, ValueError, "padding_mode must be 'zeros'"),
        ({"groups": 4}, ValueError, "groups=4 must divide the 6 input channels"),
        ({"groups": None}, TypeError, "groups must be an integer"),
        ({"x": normal((1, 4, 5, 5))}, ValueError, "x has 4 channels"),
        ({"x": normal((1, 6, 0, 5))}, ValueError, "only the batch may be empty"),
        ({"bias": normal(6)}, ValueError, r"bias must have shape \(4,\)"),
        ({"stride": 1 << 40}, ValueError, "64-bit"),
    ],
)
def test_bad_arguments(convolve, bad, error, message):
    good = {"x": normal((1, 6, 5, 5)), "w": normal((6, 4, 3, 3)), "stride": 2, "output_padding": 1}
    convolve(**good)
    with pytest.raises(error, match=message):
        convolve(**good | bad)
