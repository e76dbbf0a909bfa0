"""A region at run time: it runs the program that has the caller's weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.autograd import forward_ad

from faltung.problem.values import lazy
from faltung.torch._compile.program import Blueprint
from faltung.torch._compile.redirecting import redirect_convolutions
from faltung.torch._compile.snapshots import Snapshots
from faltung.torch._explain import RegionReport, recording
from faltung.torch._request import NotServedError


class Region:
    """Its first `frozen` arguments are weights. What no program can serve runs in PyTorch."""

    def __init__(self, blueprint: Blueprint, frozen: int) -> None:
        self._blueprint = blueprint
        self._names = tuple(node.name for node in blueprint.operations)
        self._snapshots = Snapshots(blueprint, frozen)

    def run(self, arguments: Sequence[Any]) -> Any:
        explanation = recording.get()
        try:
            if _is_observed():
                raise NotServedError("a mode or a transform is active")
            program = self._snapshots.program_for(arguments)
            results = program.run(arguments)
        except NotServedError as reason:
            if explanation is not None:
                explanation.fallbacks.extend((name, str(reason)) for name in self._names)
        else:
            if explanation is not None:
                explanation.regions.append(RegionReport(self._names, program.describe()))
            return results
        return self._in_pytorch(*arguments)

    @lazy
    def _in_pytorch(self) -> Any:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self._blueprint.graph, {}))
        redirect_convolutions(graph)
        return fx.GraphModule(nn.Module(), graph).forward


def _is_observed() -> bool:
    return bool(
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )
