"""A region at run time: it runs the graph that is bound to the caller's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from faltung.problem.values import lazy
from faltung.torch._compile.bound_graph import Blueprint
from faltung.torch._compile.redirecting import redirect_convolutions
from faltung.torch._compile.snapshots import Snapshots
from faltung.torch._compile.training import Training
from faltung.torch._explain import RegionReport, recording
from faltung.torch._private import dispatch_mode_count, is_transforming
from faltung.torch._request import NotServedError


class Region:
    """Its first `frozen` arguments are weights. What no graph can serve runs in PyTorch."""

    def __init__(self, blueprint: Blueprint, frozen: int, trains: bool) -> None:
        self._blueprint = blueprint
        self._names = tuple(node.name for node in blueprint.operations)
        self._snapshots = Snapshots(blueprint, frozen)
        self._training = Training(blueprint, self._in_pytorch) if trains else None

    def run(self, arguments: Sequence[Any]) -> Any:
        explanation = recording.get()
        try:
            if is_transforming() or dispatch_mode_count():
                raise NotServedError("a mode or a transform is active")
            graph = self._training or self._snapshots.graph_for(arguments)
            results = graph.run(arguments)
        except NotServedError as reason:
            if explanation is not None:
                explanation.fallbacks.extend((name, str(reason)) for name in self._names)
        else:
            if explanation is not None:
                explanation.regions.append(RegionReport(self._names, graph.describe()))
            return results
        return self._in_pytorch(*arguments)

    def _in_pytorch(self, *arguments: Any) -> Any:
        return self._eager(*arguments)

    @lazy
    def _eager(self) -> Any:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self._blueprint.graph, {}))
        redirect_convolutions(graph)
        return fx.GraphModule(nn.Module(), graph).forward
