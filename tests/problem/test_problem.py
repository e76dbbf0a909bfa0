"""Problems: padding, shapes and layouts, without running anything."""

import dataclasses
import pickle
from itertools import product

import numpy as np
import pytest

from faltung import Clip, LeakyReLU, Problem

X, W = (2, 4, 9, 10), (6, 4, 3, 4)


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        (2, ((2, 2), (2, 2))),
        (np.int64(2), ((2, 2), (2, 2))),
        ((2,), ((2, 2), (2, 2))),
        ([1, 2], ((1, 1), (2, 2))),
        (np.array([[1, 2], [3, 4]]), ((1, 2), (3, 4))),
        ((1, (0, 3)), ((1, 1), (0, 3))),
        ("valid", ((0, 0), (0, 0))),
        ("full", ((4, 4), (3, 3))),
        ("same", ((2, 2), (1, 2))),
        ("same_lower", ((2, 2), (2, 1))),
    ],
)
def test_padding_spellings(padding, pairs):
    assert Problem(X, W, padding=padding, dilation=(2, 1)).padding == pairs


def test_same_padding_gives_the_size_over_the_stride():
    for size, taps, stride, dilation in product(range(1, 9), range(1, 5), range(1, 6), (1, 2)):
        geometry = {"stride": stride, "dilation": dilation}
        upper = Problem((1, size), (1, 1, taps), padding="same", **geometry)
        lower = Problem((1, size), (1, 1, taps), padding="same_lower", **geometry)
        assert upper.y_shape == lower.y_shape == (1, -(-size // stride))
        ((begin, end),) = upper.padding
        assert 0 <= begin <= end <= begin + 1
        assert lower.padding == ((end, begin),)


@pytest.mark.parametrize(
    ("mode", "most"), [("reflect", 4), ("circular", 5), ("symmetric", 5)], ids=str
)
def test_padding_goes_round_once(mode, most):
    Problem((1, 5), (1, 1, 1), padding=most, padding_mode=mode)
    with pytest.raises(ValueError, match=mode):
        Problem((1, 5), (1, 1, 1), padding=[(0, most + 1)], padding_mode=mode)


def test_shapes_in_both_data_formats():
    assert Problem(X, W).y_shape == (2, 6, 7, 7)
    assert Problem(X[1:], W).y_shape == (6, 7, 7)
    assert Problem((2, 9, 11, 4), (3, 4, 4, 6), data_format="channels_last").y_shape == (2, 7, 8, 6)
    assert Problem((9, 11, 4), (3, 4, 4, 6), data_format="channels_last").y_shape == (7, 8, 6)


def test_a_problem_is_a_value():
    problem = Problem(list(X), W, stride=[2, 2], activation="relu6", dtype=np.float64)
    same = Problem(X, W, stride=2, padding="valid", activation=Clip(0, 6), dtype="float64")
    assert len({problem, same, pickle.loads(pickle.dumps(problem))}) == 1
    assert dataclasses.replace(problem, stride=1).y_shape == (2, 6, 7, 7)
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.groups = 2


def test_every_direction_keeps_the_shapes_of_the_convolution():
    for direction, result in [("forward", (2, 6, 7, 7)), ("dgrad", X), ("wgrad", W)]:
        problem = Problem(X, W, direction=direction)
        assert (problem.y_shape, problem.result_shape) == ((2, 6, 7, 7), result)


def test_a_transposed_problem_reads_back_in_numbers():
    problem = Problem((2, 6, 5, 5), W, transposed=True, stride=(5, 1), padding="same", groups=2)
    assert problem.y_shape == (2, 8, 25, 5)
    assert (problem.padding, problem.output_padding) == (((0, 0), (1, 2)), (2, 0))
    assert dataclasses.replace(problem) == problem


def test_memory_format_is_short_for_strides():
    spelled = Problem(X, W, x_strides=(360, 1, 40, 4), y_strides=(294, 1, 42, 6))
    assert Problem(X, W, memory_format="channels_last").nest() == spelled.nest()


def test_the_stride_of_an_axis_of_size_one_is_ignored():
    shapes = (1, 1, 5, 5), (2, 1, 3, 3)
    assert Problem(*shapes, x_strides=(-7, 1 << 70, 5, 1)).nest() == Problem(*shapes).nest()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"direction": "dgrad", "bias": True}, ValueError, "bias needs direction='forward'"),
        ({"direction": "wgrad", "activation": "relu"}, ValueError, "activation needs"),
        ({"direction": "wgrad", "transposed": True}, ValueError, "transposed needs"),
        ({"direction": "wgrad", "packed": True}, ValueError, "packed must be False"),
        ({"direction": "dgrad", "x_strides": (0, 90, 10, 1)}, ValueError, "x overlap"),
        ({"direction": "wgrad", "w_strides": (48, 12, 1, 1)}, ValueError, "w overlap"),
        ({"direction": "dgrad", "y_strides": (1 << 62, 49, 7, 1)}, ValueError, "64-bit"),
        ({"output_padding": 1, "stride": 2}, ValueError, "transposed=True"),
        ({"direction": "backward"}, ValueError, "direction"),
        ({"dtype": "int16"}, TypeError, "dtype"),
        ({"dtype": None}, TypeError, "dtype"),
        ({"memory_format": "nhwc"}, ValueError, "memory_format"),
        ({"bias": np.ones(6)}, TypeError, "bias"),
        ({"x_shape": (2, 4, -9, 10)}, ValueError, "x_shape"),
        ({"x_shape": 5}, TypeError, "x_shape"),
        ({"x_shape": (1 << 40, 4, 1 << 20, 10)}, ValueError, "64-bit"),
        ({"x_strides": (1, 1)}, ValueError, "x_strides"),
        ({"x_strides": (1 << 62, 90, 10, 1)}, ValueError, "64-bit"),
        ({"y_strides": (294, 49, 6, 1)}, ValueError, "overlap"),
        ({"residual_strides": (0, 0, 0, 0)}, ValueError, "residual=True"),
    ],
)
def test_bad_problems(arguments, error, message):
    with pytest.raises(error, match=message):
        Problem(**{"x_shape": X, "w_shape": W} | arguments)


def test_bad_activation_parameters():
    with pytest.raises(ValueError, match="low"):
        Clip(1, 0)
    with pytest.raises(ValueError, match="NaN"):
        Clip(0, float("nan"))
    with pytest.raises(TypeError, match="slope"):
        LeakyReLU("0.1")
