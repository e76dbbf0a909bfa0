"""Quantised layers and plans, and what is refused."""

import pickle

import numpy as np
import pytest
from support.harness import FAMILIES
from support.quantized_harness import REQUANTIZED, QuantizedCase, random_bytes

import faltung
from faltung import Quantization

NUMBERS = REQUANTIZED | {"w_zero_point": "each"}
CASE = QuantizedCase.of(FAMILIES["dense"], bias=True, numbers=NUMBERS)
X, W, BIAS = CASE.values.values()
SCALES = {"x_scale": 0.1, "w_scale": 0.1}


def test_a_layer_gives_what_the_function_does_and_pickles():
    layer = faltung.Conv(W, BIAS, padding=1, **CASE.extras)
    CASE.assert_right(layer(X))
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(X), CASE.call())


def test_a_layer_takes_either_kind_of_byte():
    layer = faltung.Conv(W, padding=1)
    for x in (X, X.view("int8")):
        assert np.array_equal(layer(x), faltung.conv(x, W, padding=1))


def test_tensors_give_tensors(torch):
    y = CASE.call(x=torch.from_numpy(X), w=torch.from_numpy(W))
    assert y.dtype == torch.uint8
    CASE.assert_right(y.numpy())


def test_new_scales_need_no_new_plan():
    def scaled(scale):
        return faltung.conv(X, W, quantization=Quantization(x_scale=scale, w_scale=1))

    first, misses = scaled(1), faltung.cache_info().misses
    assert np.array_equal(scaled(4), 4 * first)
    assert faltung.cache_info().misses == misses


def test_a_plan_takes_its_scales_at_each_call():
    problem = faltung.Problem(X.shape, W.shape, padding=1, dtype="uint8", bias=True, **CASE.extras)
    plan = faltung.plan(problem)
    CASE.assert_right(plan(X, plan.pack(W, **CASE.extras), BIAS, **CASE.extras))
    for call in (lambda: plan(X, W, BIAS), lambda: plan.pack(W)):
        with pytest.raises(ValueError, match="quantization is missing"):
            call()
    with pytest.raises(ValueError, match="zero points"):
        plan(X, W, BIAS, quantization=Quantization(**SCALES))
    other = CASE.but(numbers=NUMBERS | {"w_zero_point": np.arange(len(W))})
    with pytest.raises(ValueError, match="another w_zero_point"):
        plan(X, plan.pack(W, **other.extras), BIAS, **CASE.extras)


@pytest.mark.parametrize("options", [{"search": "measure"}, {"workspace_limit": 0}], ids=str)
def test_options_change_no_bit(options):
    with faltung.options(**options):
        y = CASE.call()
    assert np.array_equal(y, CASE.call())


def test_a_pointwise_layer_books_no_workspace_at_any_size():
    shapes = (8, 64, 56, 56), (64, 64, 1, 1)
    problem = faltung.Problem(*shapes, dtype="uint8", memory_format="channels_last", packed=True)
    assert faltung.plan(problem).workspace_bytes == 0


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ({"x_scale": 0, "w_scale": 1}, "x_scale must be positive and finite"),
        ({"x_scale": 1, "w_scale": [1, np.nan]}, "w_scale must be positive and finite"),
        ({"x_scale": 1e-60, "w_scale": 1}, "x_scale must be positive and finite in float32"),
        ({"x_scale": [1, 2], "w_scale": 1}, "x_scale must be a single number"),
        ({"x_scale": "1", "w_scale": 1}, "x_scale must hold real numbers"),
        ({"x_scale": 1}, "x_scale needs w_scale"),
        ({"x_scale": 1, "w_scale": [1, 2]}, r"w_scale must be a number or have shape \(21,\)"),
        ({"x_scale": 1e30, "w_scale": 1e30}, "ratios of the scales must be finite"),
        ({"x_zero_point": -1}, "x_zero_point must be from 0 to 255 for uint8"),
        ({"x_zero_point": 1.5}, "x_zero_point must hold an integer"),
        ({"w_zero_point": [128] + [0] * 20}, "w_zero_point must be from -128 to 127"),
        ({"y_zero_point": 3}, "y_zero_point needs y_scale"),
        (SCALES | {"y_dtype": "uint8"}, "y_dtype, with no y_scale, must be float32"),
        (SCALES | {"y_scale": 1, "y_dtype": "int32"}, "must be uint8 or int8"),
    ],
)
def test_invalid_numbers(numbers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        faltung.conv(X, W, quantization=Quantization(**numbers))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": W.astype("float32")}, "dtype of w, with x in uint8, must be uint8 or int8"),
        ({"x": X.astype("int16")}, "dtype of x must be float32, .* or int8, got int16"),
        ({"bias": BIAS.astype("float32")}, "bias must be int32"),
        ({"out": np.empty((2, 21, 11, 13), "float32")}, "out must be int32"),
        ({"residual": X[0, 0, 0, 0, ...]}, "residual, without a residual_scale, must be int32"),
        ({"activation": "gelu"}, "give x_scale and w_scale"),
        ({"quantization": {"x_scale": 1}}, "must be a faltung.Quantization"),
        (
            {"x": X.astype("float32"), "w": W.astype("float32"), "quantization": Quantization()},
            "quantization is for uint8 and int8",
        ),
    ],
)
def test_mixed_dtypes(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        faltung.conv(**{"x": X, "w": W} | changes)


def test_gradients_of_bytes_are_refused():
    with pytest.raises(TypeError, match="gradients take floating-point"):
        faltung.conv_dgrad(random_bytes((2, 21, 11, 13), "uint8"), W, X.shape)
