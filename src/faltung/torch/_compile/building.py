"""Running the converters over nodes. They see float16 and bfloat16 as float32."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.fx import Node, map_arg

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.problem.dtypes import FLOAT32, HALVES
from faltung.torch._compile.converters import CONVERTERS
from faltung.torch._compile.examples import TensorForm
from faltung.torch._tensors import DTYPES


def operation_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def declare(graph: Graph, name: str, form: TensorForm | None) -> Any:
    """An input. An integer enters as the length of a vector that is never read."""
    if form is None:
        return graph.input(name, [None]).shape[0]
    return graph.input(name, form.shape, DTYPES[form.dtype])


def convert(graph: Graph, node: Node, values: Mapping[Node, Any], form: TensorForm | None) -> Any:
    """Add a node whose arguments have `values`, and hold the result to the form PyTorch expects."""
    with graph._adding(operation_name(node), node.name):
        given = {source: _widened(graph, values[source]) for source in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        converter = partial(CONVERTERS[node.target].convert, graph, *args, **kwargs)
        if form is None:
            return converter()
        dtype = DTYPES[form.dtype]
        with graph._declaring(dtype):
            result = _conformed(graph, converter(), form)
            is_cast = any(result is given[s] and values[s].dtype != dtype for s in given)
            if is_cast and dtype.name in HALVES:  # the only rounding that a model can rely on
                result = graph._pointwise(dtype.name, None, result)
        return graph._redeclared(result, dtype)


def _widened(graph: Graph, value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype.name in HALVES
    return graph._redeclared(value, FLOAT32) if is_half else value


def _conformed(graph: Graph, result: Any, form: TensorForm) -> Tensor:
    if not isinstance(result, Tensor) or result.ndim != len(form.shape):
        raise ValueError(f"PyTorch's result has shape {form.shape}, and faltung's is {result}")
    pairs = list(zip(result.shape, form.shape, strict=True))
    if any(type(ours) is int and theirs not in (None, ours) for ours, theirs in pairs):
        raise ValueError(f"PyTorch's result has shape {form.shape}, not {result.shape}")
    # Guards can fix an extent that the graph takes for varying, and `squeeze` must know of it.
    shape = tuple(ours if theirs is None else theirs for ours, theirs in pairs)
    return result if shape == result.shape else graph.reshape(result, shape)
