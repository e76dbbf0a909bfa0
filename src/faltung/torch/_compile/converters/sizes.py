"""Shapes, and arithmetic on their entries. Dynamo records these only where sizes are dynamic."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.graph.sizes import derive
from faltung.torch._compile.converters.table import converts, require

# Each with what it means for plain numbers. The operators that tensors have too are pointwise.
_FUNCTIONS: dict[Any, Any] = {
    **{f: f for f in (operator.floordiv, operator.mod, math.floor, math.ceil, math.trunc)},
    **{f: f for f in (math.sqrt, min, max, int, float, round)},
    **{getattr(operator, n): getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
    torch.sym_int: int,
    torch.sym_float: float,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_sqrt: math.sqrt,
}


def _of_numbers(target: Any, function: Any) -> None:
    @converts(target)
    def convert(graph: Graph, *numbers: Any) -> Any:
        require(not any(isinstance(n, Tensor) for n in numbers), "faltung has it only for sizes")
        return derive(function, *numbers)


for _target, _function in _FUNCTIONS.items():
    _of_numbers(_target, _function)


@converts("size", torch.ops.aten.sym_size.int)
def _size(graph: Graph, input: Any, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@converts("numel")
def _numel(graph: Graph, input: Any) -> Any:
    return math.prod(input.shape)


@converts(torch.sym_sum)
def _sum(graph: Graph, terms: Any) -> Any:
    return sum(terms)
