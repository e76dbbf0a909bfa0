"""What a compiled graph tells of itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from faltung.graph.instance import Instance
from faltung.graph.network import Network
from faltung.graph.node import Op, Source
from faltung.graph.ops.tables import Table
from faltung.graph.ops.views import Concat
from faltung.graph.sizes import Extents
from faltung.pickles import stored
from faltung.problem.frozen import dataclass
from faltung.problem.text import plain


@stored("graph.NodeReport")
class NodeReport(NamedTuple):
    """`fused` lists the nodes that became this one, and `plan` says how it runs.

    `dtype` is its result's in memory, after that of its first operand if they differ, as in
    "uint8 to float32". `flops` are two for each product of a convolution's or a matrix product's
    direct formula, and `bytes` are those that its steps read and write.
    """

    name: str
    fused: tuple[str, ...]
    shape: Extents
    dtype: str
    plan: str
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


@stored("graph.Profile")
@dataclass(frozen=True)
class Profile:
    """The time of each node, in the order in which they run."""

    nodes: tuple[NodeReport, ...]

    @property
    def seconds(self) -> float:
        """The sum over the nodes."""
        return sum(node.seconds for node in self.nodes)

    def __str__(self) -> str:
        rows = [(f"{node.seconds * 1e3:8.3f}", *_cells(node)) for node in self.nodes]
        return _table([("      ms", *_HEADINGS), *rows, (f"{self.seconds * 1e3:8.3f}", "total")])


_HEADINGS = "node", "fused", "shape", "dtype", "plan"


def profile(network: Network, instance: Instance, seconds: Sequence[float]) -> Profile:
    reports = _reports(network, instance)
    for launch, taken in zip(instance.launches, seconds, strict=True):
        report, links = reports[launch.node], launch.links or [launch]
        reports[launch.node] = report._replace(
            seconds=report.seconds + taken,
            flops=2 * sum(_products(network, instance, link.node) for link in links),
            bytes=report.bytes + sum(each.nbytes for each in launch.operands if each),
        )
    return Profile(tuple(reports.values()))


def _products(network: Network, instance: Instance, index: int) -> int:
    node = network.nodes[index]
    return node.op.products(*(instance.shapes[each] for each in (index, *node.inputs)))


def describe(network: Network, instance: Instance | None) -> str:
    table = _table([_HEADINGS, *map(_cells, _reports(network, instance).values())])
    if instance is None:
        return f"{table}\nPlans and memory depend on the size, and appear after a call."
    sizes = {
        "activations": instance.arena_bytes,
        "workspace": instance.workspace_bytes,
        "constants": network.constant_bytes,
        "packed weights": sum(weights.packings.nbytes for weights in network.weights.values()),
    }
    parts = ", ".join(f"{what} {size / 2**20:.1f}" for what, size in sizes.items())
    return f"{table}\nPeak memory {sum(sizes.values()) / 2**20:.1f} MiB: {parts}"


def _reports(network: Network, instance: Instance | None) -> dict[int, NodeReport]:
    launches = instance.launches if instance else []
    busy = {launch.node for launch in launches}
    chosen = {each.node: each.executable.description for each in launches if each.executable}
    chosen |= {link.node: "in a chain" for each in launches for link in each.links}
    chosen |= {each.node: each.plan for each in launches if each.plan}
    dtypes = instance.dtypes if instance else {i: n.declared for i, n in network.nodes.items()}
    reports = {}
    for index, node in network.nodes.items():
        if index in busy or not isinstance(node.op, Source):
            plan = chosen.get(index, _plan(node.op, index in busy)) if instance else ""
            shape = instance.shapes[index] if instance else node.shape
            dtype = " to ".join(dict.fromkeys(dtypes[i].name for i in (*node.inputs[:1], index)))
            reports[index] = NodeReport(node.name, node.kinds, shape, dtype, plan)
    return reports


def _plan(op: Op, is_busy: bool) -> str:
    if isinstance(op, Table) and not is_busy:
        return "once for each size"
    if op.is_view or isinstance(op, Concat | Source):
        return "copy" if is_busy else "view" if op.is_view else "in place"
    return "generated" if is_busy else "empty"


def _cells(node: NodeReport) -> tuple[str, ...]:
    cells = node.name, " + ".join(node.fused), "x".join(map(str, node.shape)), node.dtype, node.plan
    return tuple(map(plain, cells))


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
