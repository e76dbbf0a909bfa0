"""A layer as an ONNX model, for the peers that read one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper, parser

from faltung.api.arrays import Array
from faltung.bench.cases import Case, QuantizedCase
from faltung.bench.layers import image_shape
from faltung.bench.timing import Runnable


def onnx_model(case: Case) -> bytes:
    """A serialised graph from `x` to `y`, with the weights as a constant."""
    signature = f"(float{list(case.x.shape)} x) => (float{list(image_shape(case.problem, 'y'))} y)"
    return _serialised(signature, f"y = {_convolution(case)} (x, w)", {"w": case.w})


def quantized_model(case: QuantizedCase, as_operator: bool) -> bytes:
    """One QLinearConv `as_operator`, or else a convolution between Dequantize- and QuantizeLinear.

    `x` and `y` are bytes, shaped (N, *spatial, C). The peers' int8 kernels want that order, so they
    drop the transpositions, and convert nothing at the edges.
    """
    order = (0, *range(2, case.x.ndim), 1)
    problem, numbers = case.problem, case.numbers
    x, y = (
        f"{problem.dtype_of(name)}{[image_shape(problem, name)[axis] for axis in order]} {name}"
        for name in "xy"
    )
    constants: dict[str, Any] = {"w": case.w, "bias": case.bias}
    for name in "xwy":
        constants[f"{name}_scale"] = scale = np.asarray(numbers[f"{name}_scale"], np.float32)
        zero = numbers[f"{name}_zero_point"]
        constants[f"{name}_zero"] = np.full(scale.shape, zero, problem.dtype_of(name))
    inwards, outwards = (f"Transpose <perm = {p}>" for p in (np.argsort(order).tolist(), [*order]))
    if as_operator:
        operands = "image, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias"
        nodes = f"""
            image = {inwards} (x)
            result = {_convolution(case, "QLinearConv")} ({operands})
            y = {outwards} (result)
        """
    else:
        constants["bias_scale"] = constants["x_scale"] * constants["w_scale"]
        nodes = f"""
            real_x = DequantizeLinear (x, x_scale, x_zero)
            real_w = DequantizeLinear <axis = {int(problem.transposed)}> (w, w_scale, w_zero)
            real_bias = DequantizeLinear <axis = 0> (bias, bias_scale)
            image = {inwards} (real_x)
            real_y = {_convolution(case)} (image, real_w, real_bias)
            result = QuantizeLinear (real_y, y_scale, y_zero)
            y = {outwards} (result)
        """
    return _serialised(f"({x}) => ({y})", nodes, constants)


def quantized_call(case: QuantizedCase, run: Callable[[dict[str, Array]], Any]) -> Runnable:
    """For a function that takes the inputs of a `quantized_model` to its outputs."""
    feeds, last = {"x": np.moveaxis(case.x, 1, -1).copy()}, case.x.ndim - 1
    return lambda: run(feeds)[0].transpose(0, last, *range(1, last))


def _convolution(case: Case, operator: str = "Conv") -> str:
    problem = case.problem
    begins, ends = zip(*problem.padding, strict=True)
    extra = f"output_padding = {list(problem.output_padding)}," * problem.transposed
    return f"""{"ConvTranspose" if problem.transposed else operator} <
        strides = {list(problem.stride)},
        pads = {[*begins, *ends]}, {extra}
        dilations = {list(problem.dilation)},
        group = {problem.groups}
    >"""


def _serialised(signature: str, nodes: str, constants: dict[str, Array]) -> bytes:
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 13]> layer {signature} {{ {nodes} }}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in constants.items())
    return bytes(model.SerializeToString())
