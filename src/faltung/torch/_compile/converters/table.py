"""The table of converters, and what they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn import functional

from faltung.graph.graph import Graph
from faltung.torch._private import native_functional

Function = TypeVar("Function", bound=Callable[..., Any])


class Converter(NamedTuple):
    """Unless it `may_alias`, an operation that returns its argument's memory has written to it.

    Unless it `is_differentiable`, its nodes would get another gradient at a kink than PyTorch's.
    """

    convert: Callable[..., Any]
    may_alias: bool
    is_differentiable: bool


CONVERTERS: dict[Any, Converter] = {}  # by a node's target: a function, or a method's name


def converts(
    *targets: Any, may_alias: bool = False, is_differentiable: bool = True
) -> Callable[[Function], Function]:
    """A name stands for the method and the functions of that name, and their in-place forms."""

    def register(convert: Function) -> Function:
        for target in targets:
            for spelling in _spellings(target, may_alias) if isinstance(target, str) else [target]:
                CONVERTERS[spelling] = Converter(convert, may_alias, is_differentiable)
        return convert

    return register


def _spellings(name: str, may_alias: bool) -> list[Any]:
    names = [name] if may_alias else [name, f"{name}_"]  # `squeeze_` changes a shape, not values
    modules = torch, functional, native_functional
    functions = [getattr(module, n, None) for n in names for module in modules]
    return [*names, *filter(callable, functions)]


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def listed(values: Any) -> tuple[Any, ...]:
    """Of `*values` that may also have come as one sequence."""
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values)


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    entries = listed([value])
    require(len(entries) in (1, rank), f"{value} does not have {rank} entries")
    return entries * (rank // len(entries))


def batched(graph: Graph, x: Any, rank: int, apply: Callable[[Any], Any]) -> Any:
    """Apply a function of (N, C, *spatial) to x, which may lack the batch axis."""
    if x.ndim == rank + 2:
        return apply(x)
    y = apply(graph.reshape(x, (1, *x.shape)))
    return graph.reshape(y, y.shape[1:])
