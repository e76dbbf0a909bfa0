"""Bad input gets an error that names the argument, before anything is written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.harness import normal

import faltung

X, W, BIAS = normal((2, 4, 8, 8)), normal((6, 4, 3, 3)), normal(6)
Y_SHAPE = (2, 6, 6, 6)

BAD_ARGUMENTS = [
    ({"x": X.tolist()}, TypeError, "x must be a NumPy array"),
    ({"x": None}, TypeError, "x must be a NumPy array"),
    ({"x": X.astype("int32")}, TypeError, "x must.*int32"),
    ({"x": X.astype("complex64")}, TypeError, "x must.*complex64"),
    ({"x": X.astype(object)}, TypeError, "x must.*object"),
    ({"x": X[0, 0]}, ValueError, "x must have 4 axes"),
    ({"x": X[:, :3]}, ValueError, "x has 3 channels"),
    ({"x": X[:, :, :2]}, ValueError, "does not fit in x"),
    ({"x": X[:, :, :0], "padding": 4}, ValueError, "only the batch may be empty"),
    ({"w": W.astype("float64")}, TypeError, "w.*float64"),
    ({"w": W[0, 0]}, ValueError, "w must have"),
    ({"w": W[None, None]}, ValueError, "w must have"),
    ({"w": W[:, :, :0]}, ValueError, "w must not be empty"),
    ({"bias": BIAS[:5]}, ValueError, r"bias must have shape \(6,\)"),
    ({"bias": BIAS[:1]}, ValueError, r"bias must have shape \(6,\)"),
    ({"bias": BIAS.astype("float64")}, TypeError, "bias.*float64"),
    ({"bias": 1.0}, TypeError, "bias must be"),
    ({"residual": X}, ValueError, "residual must broadcast"),
    ({"residual": normal((1, *Y_SHAPE))}, ValueError, "residual must broadcast"),
    ({"residual": np.zeros(Y_SHAPE)}, TypeError, "residual.*float64"),
    ({"stride": 0}, ValueError, "stride must be at least 1"),
    ({"stride": 1.0}, TypeError, "stride must be an integer"),
    ({"stride": True}, TypeError, "stride must be an integer"),
    ({"stride": (1, 1.0)}, TypeError, "stride must be an integer"),
    ({"stride": (1, 1, 1)}, ValueError, "stride.*one entry per spatial axis"),
    ({"stride": "same"}, TypeError, "stride must be an integer"),
    ({"dilation": -1}, ValueError, "dilation must be at least 1"),
    ({"dilation": 1 << 70}, ValueError, "does not fit"),
    ({"padding": -1}, ValueError, "padding must be at least 0"),
    ({"padding": False}, TypeError, "padding must be an integer"),
    ({"padding": None}, TypeError, "padding must be an integer"),
    ({"padding": "SAME"}, ValueError, "padding must be one of"),
    ({"padding": (0, 0, 0, 0)}, ValueError, "nested"),
    ({"padding": [(0, 0, 0), 0]}, ValueError, r"\(begin, end\)"),
    ({"padding": 1 << 40}, ValueError, "64-bit"),
    ({"padding": 8, "padding_mode": "reflect"}, ValueError, "at most"),
    ({"padding_mode": "wrap"}, ValueError, "padding_mode must be one of"),
    ({"padding_mode": ["zeros"]}, TypeError, "padding_mode must be one of"),
    ({"groups": 0}, ValueError, "groups must be at least 1"),
    ({"groups": 4}, ValueError, "groups=4 must divide"),
    ({"groups": 2}, ValueError, "x has 4 channels"),
    ({"groups": 1.0}, TypeError, "groups must be an integer"),
    ({"activation": "swish"}, ValueError, "activation must be one of"),
    ({"activation": np.tanh}, TypeError, "activation must be one of"),
    ({"data_format": "NHWC"}, ValueError, "data_format must be one of"),
]


def call_layer(x, residual=None, out=None, **arguments):
    return faltung.Conv(**arguments)(x, residual, out)


@pytest.mark.parametrize("convolve", [faltung.conv, call_layer])
@pytest.mark.parametrize(("bad", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments(convolve, bad, error, message):
    good = {"x": X, "w": W, "bias": BIAS, "out": np.empty(Y_SHAPE, "float32")}
    for stride in (1, (1, 1)):  # a remembered call must not let a look-alike pass
        convolve(**good, stride=stride)
    good["out"][...] = 7
    with pytest.raises(error, match=message):
        convolve(**good | bad)
    assert (good["out"] == 7).all()


@pytest.mark.parametrize("convolve", [faltung.conv, call_layer])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda out: out[:1], ValueError, r"out must have shape \(2, 6, 6, 6\)"),
        (lambda out: out.view("int32"), TypeError, "out has dtype int32"),
        (lambda out: as_strided(out, writeable=False), ValueError, "out must be writable"),
        (lambda out: as_strided(out, strides=(0, 144, 24, 4)), ValueError, "overlap itself"),
        (lambda out: as_strided(out, strides=(864, 144, 20, 4)), ValueError, "overlap itself"),
        (lambda out: out.tolist(), TypeError, "out must be a NumPy array"),
    ],
)
def test_bad_out(convolve, spoil, error, message):
    out = np.empty(Y_SHAPE, "float32")
    convolve(x=X, w=W, out=out)
    out[...] = 7
    with pytest.raises(error, match=message):
        convolve(x=X, w=W, out=spoil(out))
    assert (out == 7).all()


def test_a_layer_checks_its_settings_when_it_is_made():
    for bad in ({"stride": 0}, {"groups": 4}, {"bias": BIAS[:2]}, {"activation": "swish"}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            faltung.Conv(W, **bad)
