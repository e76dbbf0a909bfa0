"""Each node of a model beside its floor: what its arithmetic or its traffic alone would take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from faltung.bench.errors import UsageError
from faltung.bench.models import LoadedModel
from faltung.graph.report import NodeReport
from faltung.planner.peak import measure_bandwidth, measure_peak_flops

_CALLS_A_ROUND = 3


class Floored(NamedTuple):
    """`bound` is "FLOPs" or "bytes", whichever takes longer."""

    node: NodeReport
    floor: float
    bound: str

    @property
    def gap(self) -> float:
        return self.node.seconds - self.floor


@dataclass(frozen=True)
class Floors:
    """The nodes that do work, in the order in which they run."""

    peak_flops: float
    bandwidth: float
    nodes: list[Floored]


def measure_floors(model: LoadedModel, threads: int, rounds: int) -> Floors:
    profiles = model.session.profile(model.feeds, _CALLS_A_ROUND * rounds)
    busy = [node for profile in profiles for node in profile.nodes if node.bytes]
    if not busy:
        raise UsageError(f"{model.path}: nothing runs on faltung; `faltung explain` says why")
    return floors_of(busy, measure_peak_flops(threads), measure_bandwidth(threads))


def floors_of(nodes: Iterable[NodeReport], peak_flops: float, bandwidth: float) -> Floors:
    def floored(node: NodeReport) -> Floored:
        limits = (node.flops / peak_flops, "FLOPs"), (node.bytes / bandwidth, "bytes")
        return Floored(node, *max(limits))

    return Floors(peak_flops, bandwidth, list(map(floored, nodes)))
