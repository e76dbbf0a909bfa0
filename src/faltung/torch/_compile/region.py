"""A region at run time: it finds the program that has the caller's weights."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

from faltung.problem.values import lazy
from faltung.torch._compile.program import Blueprint, Program
from faltung.torch._compile.redirecting import redirect_convolutions
from faltung.torch._explain import RegionReport, recording
from faltung.torch._request import NotServedError


class Region(ABC):
    """A call that no program can serve runs the same operations in PyTorch."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint = blueprint
        self._names = tuple(node.name for node in blueprint.operations)
        self._programs: dict[tuple[int, ...], tuple[Program, object]] = {}

    def run(self, arguments: Sequence[Any]) -> Any:
        explanation = recording.get()
        try:
            if _is_observed():
                raise NotServedError("a mode or a transform is active")
            known = self._programs.get(self._key(arguments))
            program = known[0] if known else self._build(self._complete(arguments))
            results = program.run(arguments)
        except NotServedError as reason:
            if explanation is not None:
                explanation.fallbacks.extend((name, str(reason)) for name in self._names)
        else:
            if explanation is not None:
                explanation.regions.append(RegionReport(self._names, program.describe()))
            return results
        return self._in_pytorch(*self._complete(arguments))

    @abstractmethod
    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """What tells one snapshot from another."""

    @abstractmethod
    def _complete(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """All inputs of the blueprint, of which the arguments are the last."""

    @abstractmethod
    def _constants(self, inputs: Sequence[Any]) -> dict[int, Tensor]:
        """The inputs to snapshot, by position."""

    def _build(self, inputs: Sequence[Any]) -> Program:
        constants = self._constants(inputs)
        key, programs = self._key(inputs), self._programs
        program = Program(self._blueprint, constants)
        # The snapshot goes with the first of its tensors, before another can get that identity.
        watches = [weakref.ref(t, lambda _: programs.pop(key, None)) for t in constants.values()]
        programs[key] = program, watches
        return program

    @lazy
    def _in_pytorch(self) -> Any:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self._blueprint.graph, {}))
        redirect_convolutions(graph)
        return fx.GraphModule(nn.Module(), graph).forward


class SharedRegion(Region):
    """Every instance of a class calls it. The first `frozen` arguments tell which one does."""

    def __init__(self, blueprint: Blueprint, frozen: int) -> None:
        super().__init__(blueprint)
        self._frozen = frozen
        self._thawed: frozenset[int] = frozenset()
        self._latest: list[weakref.ref[Tensor]] = []

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        key, thawed = tuple(map(id, arguments[: self._frozen])), self._thawed
        return tuple(0 if i in thawed else n for i, n in enumerate(key)) if thawed else key

    def _complete(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments

    def _constants(self, inputs: Sequence[Any]) -> dict[int, Tensor]:
        """A buffer that is replaced while the parameters stay is state, such as a stream's tail."""
        weights = inputs[: self._frozen]
        pairs = zip(self._latest, weights, strict=False)
        new = {position for position, (old, tensor) in enumerate(pairs) if old() is not tensor}
        if not any(isinstance(weights[position], nn.Parameter) for position in new):
            self._thawed |= new
        self._latest = list(map(weakref.ref, weights))
        return {i: weight for i, weight in enumerate(weights) if i not in self._thawed}


class PinnedRegion(Region):
    """Guards admit one model only. Its weights are no arguments, but entries of these tables."""

    def __init__(
        self, blueprint: Blueprint, weights: Sequence[tuple[Mapping[str, Tensor], str]]
    ) -> None:
        super().__init__(blueprint)
        self._weights = weights

    def _key(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return ()

    def _complete(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return [*(table[name] for table, name in self._weights), *arguments]

    def _constants(self, inputs: Sequence[Any]) -> dict[int, Tensor]:
        return dict(enumerate(inputs[: len(self._weights)]))


def _is_observed() -> bool:
    return bool(
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )
