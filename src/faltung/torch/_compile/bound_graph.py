"""A region's graph with one set of constants, run on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from faltung.graph.compiled import CompiledGraph
from faltung.graph.graph import Graph
from faltung.graph.instance import Layout, Runnable
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import Options, options
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.torch._compile.building import convert, declare
from faltung.torch._compile.examples import TensorForm
from faltung.torch._options import options_in_force
from faltung.torch._private import layout_check
from faltung.torch._request import NotServedError
from faltung.torch._tensors import aligned, are_plain, array

_MOST_OPTION_SETS = 4
_CPU = torch.device("cpu")


class Blueprint(NamedTuple):
    """A region's operations, as a graph of their own. Only tensors have a form."""

    graph: fx.Graph
    forms: Mapping[Node, Any]
    fresh: set[Node]  # the operations to whose result PyTorch gives memory of its own
    inputs: list[Node]
    operations: list[Node]
    outputs: list[Node]


class _Ready(NamedTuple):
    """An instance, and the calls that it serves."""

    takes_tensors: Callable[..., bool]
    numbers: Sequence[int]
    options: Options
    instance: Runnable


class BoundGraph:
    """It copies the `constants`, checked arguments by position. Raises `NotServedError`."""

    def __init__(self, blueprint: Blueprint, constants: Mapping[int, Tensor]) -> None:
        forms = [blueprint.forms[node] for node in blueprint.inputs]
        live = [position for position in range(len(forms)) if position not in constants]
        self._tensors = [position for position in live if forms[position]]
        self._numbers = [position for position in live if not forms[position]]
        self._forms: list[TensorForm] = [forms[position] for position in self._tensors]
        self._results: list[TensorForm] = [blueprint.forms[node] for node in blueprint.outputs]
        self._compiled: dict[Options, CompiledGraph] = {}
        self._ready: _Ready | None = None
        self._graph = graph = Graph()
        values = {
            blueprint.inputs[position]: graph.constant(array(aligned(tensor)))
            for position, tensor in constants.items()
        }
        for position in (*self._tensors, *self._numbers):
            node = blueprint.inputs[position]
            values[node] = declare(graph, node.name, forms[position])
        try:
            for node in blueprint.operations:
                values[node] = convert(graph, node, values, blueprint.forms[node])
        except (ValueError, TypeError) as error:
            raise NotServedError(str(error)) from error
        self._outputs = [values[node] for node in blueprint.outputs]

    def run(self, arguments: Sequence[Any]) -> list[Tensor]:
        current = options_in_force()
        return on_pytorchs_team(current, self._run, arguments, current)

    def describe(self) -> str:
        """What was fused and planned for the latest call."""
        return str(self._compiled.get(self._ready.options, "")) if self._ready else ""

    def _run(self, arguments: Sequence[Any], current: Options) -> list[Tensor]:
        tensors = [aligned(arguments[position]) for position in self._tensors]
        numbers = [arguments[position] for position in self._numbers]
        ready = self._ready
        if not (
            ready
            and ready.options == current
            and ready.numbers == numbers
            and ready.takes_tensors(*tensors)
        ):
            ready = self._ready = self._prepare(tensors, numbers, current)
        results = [
            torch.empty_strided(*layout, dtype=form.dtype, device=_CPU)
            for layout, form in zip(ready.instance.outputs, self._results, strict=True)
        ]
        address = Tensor.data_ptr
        ready.instance.run(*map(address, tensors), *[0] * len(numbers), *map(address, results))
        return results

    def _prepare(self, tensors: list[Tensor], numbers: list[int], current: Options) -> _Ready:
        check_forms(tensors, self._forms)
        layouts = [Layout(tuple(tensor.shape), tensor.stride()) for tensor in tensors]
        layouts += [Layout((number,), (0,)) for number in numbers]
        try:
            compiled = self._compiled.get(current) or self._compile(current)
            instance = compiled._runnable(layouts, tuple(form.order for form in self._results))
        except UnsupportedError:  # a forced algorithm, which must not go unnoticed
            raise
        except ValueError as error:
            raise NotServedError(str(error)) from error
        return _Ready(layout_check(tensors), numbers, current, instance)

    def _compile(self, current: Options) -> CompiledGraph:
        with options(**current._asdict()):
            compiled = self._graph.compile(self._outputs)
        self._compiled = dict([*self._compiled.items()][1 - _MOST_OPTION_SETS :]) | {
            current: compiled
        }
        return compiled


def check_forms(tensors: Sequence[Tensor], forms: Sequence[TensorForm]) -> None:
    """Dynamo skips its guards on a module's tensors until the module is assigned to."""
    if not are_plain(*tensors):
        raise NotServedError("a tensor is not plain memory on the CPU")
    for tensor, form in zip(tensors, forms, strict=True):
        pairs = zip(form.shape, tensor.shape, strict=False)
        fits = tensor.ndim == len(form.shape) and all(n in (None, size) for n, size in pairs)
        if tensor.dtype is not form.dtype or not fits:
            raise NotServedError("a tensor has changed its dtype or shape")
