"""A region's graphs: one for each set of frozen weights, made again when those change."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from faltung.problem.options import current_options
from faltung.problem.values import lazy
from faltung.torch._compile.bound_graph import Blueprint, BoundGraph, check_forms
from faltung.torch._stamp import Stamp

# A snapshot costs as much as many calls. Once so many in a row have lasted for only a few calls, as
# a moving average does, weights are read afresh until they have stood still for that long.
_MOST_SHORT_LIVES, _FEW_CALLS = 3, 8

Addresses = tuple[int, ...]


@dataclass
class _Snapshot:
    stamp: Stamp
    positions: list[int]
    identities: list[int]
    calls: int = 0
    graph: BoundGraph | None = None


class Snapshots:
    """Every instance of a class calls the same region. The addresses of its weights tell which."""

    def __init__(self, blueprint: Blueprint, frozen: int) -> None:
        self._blueprint = blueprint
        self._positions = list(range(frozen))
        self._kept: dict[Addresses, _Snapshot] = {}
        self._latest: dict[int, Any] = {}  # by position, a weak reference to the weight's storage
        self._short_lives = 0

    def graph_for(self, arguments: Sequence[Any]) -> BoundGraph:
        """Raises `NotServedError`."""
        if not (positions := self._positions):
            return self._unfrozen
        weights = [arguments[position] for position in positions]
        snapshot = self._kept.get(tuple(map(Tensor.data_ptr, weights)))
        if not (snapshot and snapshot.stamp.holds(weights)):
            snapshot = self._renew(arguments)
        snapshot.calls += 1
        if snapshot.graph is None:
            if not self._is_worth_a_graph(snapshot):
                return self._unfrozen
            constants = {position: arguments[position] for position in snapshot.positions}
            snapshot.graph = BoundGraph(self._blueprint, constants)
        return snapshot.graph

    @lazy
    def _unfrozen(self) -> BoundGraph:
        return BoundGraph(self._blueprint, {})

    def _is_worth_a_graph(self, snapshot: _Snapshot) -> bool:
        """Folding changes the bits, so under `deterministic` it cannot depend on earlier calls."""
        is_settled = self._short_lives < _MOST_SHORT_LIVES or snapshot.calls >= _FEW_CALLS
        return bool(snapshot.positions) and (is_settled or current_options().deterministic)

    def _renew(self, arguments: Sequence[Any]) -> _Snapshot:
        forms = [self._blueprint.forms[self._blueprint.inputs[at]] for at in self._positions]
        check_forms([arguments[position] for position in self._positions], forms)
        positions = self._positions = self._still_frozen(arguments)
        weights = [arguments[position] for position in positions]
        addresses, identities = tuple(map(Tensor.data_ptr, weights)), list(map(id, weights))
        for key, old in self._kept.copy().items():
            if key == addresses or old.identities == identities or old.positions != positions:
                self._drop(key)
        stamp = Stamp(weights, on_release=partial(self._drop, addresses))
        self._latest = dict(zip(positions, stamp.storages, strict=True))
        snapshot = self._kept[addresses] = _Snapshot(stamp, positions, identities)
        return snapshot

    def _still_frozen(self, arguments: Sequence[Any]) -> list[int]:
        """A buffer that is replaced while the parameters stay is state, such as a stream's tail."""
        latest = self._latest.items()
        new = {at for at, storage in latest if storage() is not arguments[at].untyped_storage()}
        state = set() if any(isinstance(arguments[at], nn.Parameter) for at in new) else new
        return [at for at in self._positions if not (at in state or arguments[at].is_inference())]

    def _drop(self, addresses: Addresses) -> None:
        if snapshot := self._kept.pop(addresses, None):
            self._short_lives = self._short_lives + 1 if snapshot.calls < _FEW_CALLS else 0
