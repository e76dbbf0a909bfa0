"""The tables of `faltung bench --profile`."""

from collections.abc import Sequence
from operator import attrgetter

from rich.table import Table

from faltung.bench.floors import Floored, Floors
from faltung.cli.console import milliseconds, new_table
from faltung.cli.reports.summaries import Json
from faltung.problem.text import plain

_FIGURES = ">ms", ">floor", ">gap", ">of all"
_GAP = attrgetter("gap")


def limits_line(floors: Floors) -> str:
    return (
        f"Floors are FLOPs over {floors.peak_flops / 1e9:.0f} GFLOP/s, "
        f"or bytes over {floors.bandwidth / 1e9:.0f} GB/s"
    )


def nodes_table(floors: Floors, worst: int | None) -> Table:
    """The largest gap comes first, and # is a node's place in the run."""
    table = new_table(">#", *_FIGURES, "bound", "node", "fused", "shape", "plan")
    ranked = sorted(enumerate(floors.nodes, 1), key=lambda entry: -entry[1].gap)
    for place, each in ranked[:worst]:
        node = each.node
        words = node.name, " + ".join(node.fused), "x".join(map(str, node.shape)), node.plan
        table.add_row(str(place), *_figures([each], floors), each.bound, *map(plain, words))
    return table


def kinds_table(floors: Floors) -> Table:
    """Convolutions go by their algorithm, and other nodes by what was fused into them."""
    kinds: dict[str, list[Floored]] = {}
    for each in floors.nodes:
        method = each.node.plan.partition(" ")[0]
        kind = " + ".join(each.node.fused) if method in ("generated", "copy") else method
        kinds.setdefault(kind, []).append(each)
    table = new_table(">count", *_FIGURES, "kind")
    for kind, nodes in sorted(kinds.items(), key=lambda item: -sum(map(_GAP, item[1]))):
        table.add_row(str(len(nodes)), *_figures(nodes, floors), plain(kind))
    table.add_section()
    table.add_row(str(len(floors.nodes)), *_figures(floors.nodes, floors), "total")
    return table


def floors_json(floors: Floors) -> Json:
    nodes = [
        each.node._asdict() | {"floor_seconds": each.floor, "bound": each.bound}
        for each in floors.nodes
    ]
    return {"peak_flops": floors.peak_flops, "bytes_per_second": floors.bandwidth, "nodes": nodes}


def _figures(nodes: Sequence[Floored], floors: Floors) -> list[str]:
    seconds, whole = (sum(each.node.seconds for each in some) for some in (nodes, floors.nodes))
    floor = sum(each.floor for each in nodes)
    return [*map(milliseconds, (seconds, floor, seconds - floor)), f"{seconds / whole:.1%}"]
