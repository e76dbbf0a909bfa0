"""A region's forward and backward graphs, run on PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from faltung.graph.compiled import CompiledGraph
from faltung.graph.instance import Layout, Runnable
from faltung.graph.training.backward import check_broadcasts
from faltung.graph.training.forward import Differentiable
from faltung.graph.training.tape import Tape
from faltung.jit.integers import round_up
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Shape
from faltung.problem.options import Options
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.system.caches import CACHE_LINE
from faltung.system.pool import tape_pool
from faltung.torch._compile.bound_graph import Blueprint, check_forms
from faltung.torch._compile.building import convert, declare
from faltung.torch._private import copy_all, layout_check
from faltung.torch._request import NotServedError, memory_order
from faltung.torch._tensors import aligned, are_plain
from faltung.torch._untraced import untraced

Positions = tuple[int, ...]
_MOST_BACKWARDS = 4
_SMALLEST_LEASE = 256 << 10
_CPU = torch.device("cpu")


class Recording(NamedTuple):
    """A forward pass at one size. The saved tensors lie in one tape, at these `offsets`."""

    takes_tensors: Callable[..., bool]
    numbers: Sequence[int]
    instance: Runnable
    offsets: Sequence[int]  # and the tape's size last


class _Backward(NamedTuple):
    compiled: CompiledGraph
    positions: list[int]


class _Lease:
    """Bytes that return to their pool. Fresh pages are slow to write."""

    def __init__(self, size: int) -> None:
        self._give_back = partial(tape_pool.give_back, buffer := tape_pool.take(size))
        self.__array_interface__ = buffer.array[:size].__array_interface__

    @untraced  # a compiled step frees its tapes
    def __del__(self) -> None:
        if hasattr(self, "_give_back"):
            self._give_back()


class TrainedGraph:
    """For one set of options, and of arguments whose gradients are `wanted`.

    Its arguments are the region's, with the tensors first. Raises `NotServedError`.
    """

    def __init__(self, blueprint: Blueprint, wanted: Positions, options: Options) -> None:
        self._options, self._graph = options, Differentiable()
        self._forms = [form for node in blueprint.inputs if (form := blueprint.forms[node])]
        graph, forms = self._graph, blueprint.forms
        values = {node: declare(graph, node.name, forms[node]) for node in blueprint.inputs}
        arguments = list(values.values())
        try:
            for node in blueprint.operations:
                values[node] = convert(graph, node, values, forms[node])
                if node in blueprint.fresh:
                    values[node] = graph.apart_from_inputs(values[node])
            outputs = [*(values[node] for node in blueprint.outputs), *graph.updates.values()]
            self.tape = Tape(graph, [output._index for output in outputs], wanted)
        except (ValueError, TypeError) as error:
            raise NotServedError(str(error)) from error
        self._updated = [arguments.index(old) for old in graph.updates]
        self._results = [forms[node] for node in blueprint.outputs]
        self._results += [self._forms[position] for position in self._updated]
        self._forward = CompiledGraph(self.tape.forward, options, single=False)
        self._backwards: dict[tuple[Positions, Positions], _Backward | None] = {}
        self._latest: Recording | None = None

    def prepare(self, arguments: Sequence[Any]) -> Recording:
        tensors, numbers = arguments[: len(self._forms)], arguments[len(self._forms) :]
        tensors, latest = list(map(aligned, tensors)), self._latest  # a copy has other strides
        if not (latest and latest.numbers == numbers and latest.takes_tensors(*tensors)):
            latest = self._latest = on_pytorchs_team(self._options, self._plan, tensors, numbers)
        return latest

    def forward(self, plan: Recording, arguments: Sequence[Any]) -> tuple[list[Tensor], Tensor]:
        """The region's results and the tape. Running statistics are updated."""
        tape = _leased(plan.offsets[-1])
        layouts = plan.instance.outputs[len(self.tape.saved) :]
        results = [_empty(at, form.dtype) for at, form in zip(layouts, self._results, strict=True)]
        tensors = list(map(aligned, arguments[: len(self._forms)]))
        inputs = [*map(Tensor.data_ptr, tensors), *[0] * len(plan.numbers)]
        self._run(plan.instance, [*inputs, *_places(plan, tape)], results)
        if count := len(self._updated):
            # PyTorch's own norms do not count this in the version either.
            copy_all([arguments[position].data for position in self._updated], results[-count:])
        return results[: len(results) - count], tape

    def backward(
        self,
        plan: Recording,
        saved: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
        wanted: Positions,
    ) -> dict[int, Tensor]:
        """By position, from the tape and the `read_inputs`. Hooks may have laid those out anew."""
        given = tuple(at for at in self.tape.differentiable if _has(gradients, at))
        (tape, *read), seeds = saved, [gradients[at] for at in given]
        if not are_plain(tape) or (tape.dtype, tape.shape) != (torch.uint8, (plan.offsets[-1],)):
            raise NotServedError("a hook has changed a saved tensor")
        forms = [self._forms[at] for at in self.tape.read_inputs]
        check_forms([*read, *seeds], [*forms, *(self._results[at] for at in given)])
        read, seeds = list(map(aligned, read)), list(map(aligned, seeds))
        if not (backward := self._backward(given, wanted)):
            return {}
        layouts, addresses = list(plan.instance.inputs), [0] * len(plan.instance.inputs)
        for at, tensor in zip(self.tape.read_inputs, read, strict=True):
            layouts[at], addresses[at] = _layout(tensor), tensor.data_ptr()
        orders = [memory_order(*plan.instance.inputs[at]) for at in backward.positions]
        layouts += [*plan.instance.outputs[: len(self.tape.saved)], *map(_layout, seeds)]
        instance = on_pytorchs_team(self._options, _instance, backward.compiled, layouts, orders)
        pairs = zip(instance.outputs, backward.positions, strict=True)
        results = [_gradient(layout, self._forms[at].dtype) for layout, at in pairs]
        tape = tape.contiguous()
        self._run(
            instance, [*addresses, *_places(plan, tape), *map(Tensor.data_ptr, seeds)], results
        )
        return dict(zip(backward.positions, results, strict=True))

    def describe(self) -> str:
        """What was fused and planned for the latest call, and for backward passes so far."""
        backwards = [each.compiled for each in self._backwards.values() if each]
        return "\nBackward:\n".join(map(str, [self._forward, *backwards]))

    def _plan(self, tensors: Sequence[Tensor], numbers: Sequence[int]) -> Recording:
        check_forms(tensors, self._forms)
        layouts = [*map(_layout, tensors), *(Layout((number,), (0,)) for number in numbers)]
        orders = [*self.tape.orders, *(form.order for form in self._results)]
        instance, nodes = _instance(self._forward, layouts, orders), self._graph._nodes
        shapes = self.tape.forward.shapes([layout.shape for layout in layouts])
        try:
            check_broadcasts(nodes, shapes)
        except ValueError as error:
            raise NotServedError(str(error)) from error
        sizes = (prod(shapes[i]) * nodes[i].dtype.itemsize for i in self.tape.saved)
        offsets = accumulate((round_up(size, CACHE_LINE) for size in sizes), initial=CACHE_LINE)
        return Recording(layout_check(tensors), numbers, instance, list(offsets))

    def _backward(self, given: Positions, wanted: Positions) -> _Backward | None:
        known, key = self._backwards, (given, wanted)
        if key not in known:
            found = self.tape.backward(given, wanted)
            new = found and _Backward(
                CompiledGraph(found.network, self._options, single=False), found.positions
            )
            known = self._backwards = dict([*known.items()][1 - _MOST_BACKWARDS :]) | {key: new}
        return known[key]

    def _run(self, instance: Runnable, inputs: list[int], results: list[Tensor]) -> None:
        on_pytorchs_team(self._options, instance.run, *inputs, *map(Tensor.data_ptr, results))


def _instance(compiled: CompiledGraph, layouts: list[Layout], orders: list[Shape]) -> Runnable:
    try:
        return compiled._runnable(layouts, tuple(orders))
    except UnsupportedError:  # a forced algorithm, which must not go unnoticed
        raise
    except ValueError as error:
        raise NotServedError(str(error)) from error


def _has(gradients: Sequence[Tensor | None], position: int) -> bool:
    return position < len(gradients) and gradients[position] is not None


def _layout(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def _places(plan: Recording, tape: Tensor) -> list[int]:
    start = tape.data_ptr()
    return [start + offset for offset in plan.offsets[:-1]]


def _empty(layout: Layout, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(*layout, dtype=dtype, device=_CPU)


def _gradient(layout: Layout, dtype: torch.dtype) -> Tensor:
    """It is no view, so autograd can keep it as `.grad`."""
    size = prod(layout.shape) * dtype.itemsize
    if size < _SMALLEST_LEASE:
        return _empty(layout, dtype)
    storage = _leased(size).untyped_storage()
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, *layout)


def _leased(size: int) -> Tensor:
    return torch.from_numpy(np.asarray(_Lease(size)))
