"""A region in training, which autograd records as one operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from faltung.problem.options import Options
from faltung.torch._compile.bound_graph import Blueprint
from faltung.torch._compile.trained_graph import Positions, TrainedGraph
from faltung.torch._options import options_in_force
from faltung.torch._private import (
    is_in_backward,
    is_transforming,
    keeps_graph,
    version_of,
    will_execute,
)
from faltung.torch._request import NotServedError
from faltung.torch._untraced import untraced

_MOST_GRAPHS = 4


class Training:
    """`in_pytorch` computes the region too, for the backward passes that no graph can serve."""

    def __init__(self, blueprint: Blueprint, in_pytorch: Callable[..., Any]) -> None:
        self._blueprint, self._in_pytorch = blueprint, in_pytorch
        self._graphs: dict[tuple[Positions, Options], TrainedGraph] = {}
        self._latest: TrainedGraph | None = None
        self._options: Options | None = None

    def run(self, arguments: Sequence[Any]) -> Any:
        """Raises `NotServedError`."""
        tensors = arguments if torch.is_grad_enabled() else ()
        wanted = tuple(at for at, x in enumerate(tensors) if getattr(x, "requires_grad", False))
        # A checkpoint repeats its forward pass, perhaps once that one's options have ended.
        options = self._options = (is_in_backward() and self._options) or options_in_force()
        if not (graph := self._graphs.get((wanted, options))):
            graph = TrainedGraph(self._blueprint, wanted, options)
            recent = [*self._graphs.items()][1 - _MOST_GRAPHS :]
            self._graphs = dict([*recent, ((wanted, options), graph)])
        plan, self._latest = graph.prepare(arguments), graph
        if not graph.tape.differentiable:
            return graph.forward(plan, arguments)[0]
        return FaltungRegion.apply((graph, plan, self._in_pytorch), *arguments)

    def describe(self) -> str:
        return self._latest.describe() if self._latest else ""


class FaltungRegion(torch.autograd.Function):  # type: ignore[misc]
    """It saves only the arguments that its backward graph reads, so the others may be written."""

    @staticmethod
    def forward(ctx: Any, ways: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, ...]:
        ctx.graph, ctx.plan, ctx.in_pytorch = graph, plan, _ = ways
        (results, tape), unread = graph.forward(plan, arguments), dict(enumerate(arguments))
        ctx.save_for_backward(tape, *map(unread.pop, graph.tape.read_inputs))
        ctx.unread, ctx.versions = unread, _versions(unread)
        fixed = [y for at, y in enumerate(results) if at not in graph.tape.differentiable]
        ctx.mark_non_differentiable(*fixed)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @untraced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, saved, found = ctx.needs_input_grad[1:], ctx.saved_tensors, None
        edges = zip(enumerate(needs), ctx.next_functions, strict=False)  # only tensors have one
        wanted = tuple(at for (at, is_needed), (to, _) in edges if is_needed and will_execute(to))
        if not (torch.is_grad_enabled() or is_transforming()):
            with suppress(NotServedError):
                found = ctx.graph.backward(ctx.plan, saved, gradients, wanted)
        if found is None:
            found = _by_pytorch(ctx, saved[1:], gradients, wanted)
        if not keeps_graph():
            del ctx.unread
        return None, *map(found.get, range(len(needs)))


def _by_pytorch(
    ctx: Any, read: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Positions
) -> dict[int, Tensor]:
    """From a second forward pass, for gradients that are themselves differentiated or mapped."""
    if _versions(ctx.unread) != ctx.versions:
        raise RuntimeError(
            "an input of a compiled region has been modified by an inplace operation, "
            "and this backward pass needs to compute the region again"
        )
    known = ctx.unread | dict(zip(ctx.graph.tape.read_inputs, read, strict=True))
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # One argument may be computed from another, and autograd must not follow that path here.
        starts = {at: known[at].view_as(known[at]) for at in wanted}
        arguments = (starts.get(at, known[at]) for at in range(len(known)))
        results = ctx.in_pytorch(*(x.clone() if isinstance(x, Tensor) else x for x in arguments))
    pairs = [(y, g) for y, g in zip(results, gradients, strict=True) if g is not None]
    pairs = [(y, g) for y, g in pairs if y.requires_grad]
    if not (pairs and wanted):
        return {}
    ends, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(
        ends, [*starts.values()], seeds, create_graph=is_recorded, allow_unused=True
    )
    return dict(zip(wanted, found, strict=True))


def _versions(arguments: dict[int, Any]) -> list[int]:
    tensors = (x for x in arguments.values() if isinstance(x, Tensor))
    return [version_of(x) for x in tensors if not x.is_inference()]
