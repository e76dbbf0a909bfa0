"""A graph that is built to be differentiated."""

from __future__ import annotations

from math import prod
from typing import Any

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.graph.ops.channels import GroupStatistics
from faltung.graph.ops.views import Reshape
from faltung.graph.sizes import are_known


class Differentiable(Graph):
    """Its norms are statistics and one "normalise", whose gradient needs a single pass for sums.

    `updates` has the new value of each input that holds running statistics.
    """

    def __init__(self) -> None:
        super().__init__()
        self.updates: dict[Tensor, Tensor] = {}
        self.detached: set[int] = set()

    def detach(self, x: Tensor) -> Tensor:
        with self._adding("detach", None):
            same = self._append(Reshape(x.shape), (x._index,), x.shape, x.dtype)
        self.detached.add(same._index)
        return same

    def apart_from_inputs(self, x: Tensor) -> Tensor:
        """A copy in place of an input or its view, as that may change before the backward pass."""
        origin = x._index
        while self._nodes[origin].op.is_view:
            origin = self._nodes[origin].inputs[0]
        with self._adding("copy", None):
            return self._pointwise("copy", None, x) if origin in self._inputs else x

    def batch_norm(
        self,
        x: Any,
        mean: Any,
        variance: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        with self._adding("batch_norm", name):
            given = self._by_channels(x, self.detach(mean), self.detach(variance))
            return self._normalised(x, given, weight, bias, eps)

    def learning_batch_norm(
        self, x: Any, running: tuple[Any, Any], weight: Any, bias: Any, momentum: Any, eps: Any
    ) -> Tensor:
        """With the batch's own statistics, towards which the `running` ones move, if given."""
        mean, variance = self._statistics(x, x.shape[1], over_batch=True)
        count = prod(x.shape[2:], start=x.shape[0])
        for old, new in zip(running, (mean, variance * (count / (count - 1))), strict=True):
            if old is not None:
                step = self.reshape(self.detach(new), old.shape) * momentum
                self.updates[old] = step + self.updates.get(old, old) * (1 - momentum)
        return self._normalised(x, [mean, variance], weight, bias, eps)

    def group_norm(
        self,
        x: Any,
        groups: int,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        if x.ndim < 3:
            return super().group_norm(x, groups, weight, bias, eps, name=name)
        with self._adding("group_norm", name):
            return self._normalised(x, self._statistics(x, groups), weight, bias, eps)

    def instance_norm(
        self,
        x: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        return self.group_norm(x, x.shape[1], weight, bias, eps, name=name)

    def _statistics(self, x: Tensor, groups: Any, over_batch: bool = False) -> list[Any]:
        if not are_known(x.shape[1], groups):
            raise ValueError("the number of channels varies")
        both = self._add(GroupStatistics(groups, None, over_batch), x)
        return list(self.split(both, 2))

    def _normalised(
        self, x: Tensor, statistics: list[Any], weight: Any, bias: Any, eps: Any
    ) -> Tensor:
        (mean, variance), (weight, bias) = statistics, self._by_channels(x, weight, bias)
        scale = (1.0 if weight is None else weight) / self.sqrt(variance + eps)
        return self._pointwise("normalise", None, x, mean, scale, 0.0 if bias is None else bias)
