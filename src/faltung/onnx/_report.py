"""What runs where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import floor
from textwrap import fill
from typing import NamedTuple

from faltung.graph.compiled import CompiledGraph
from faltung.onnx._coverage import Coverage
from faltung.onnx._expansion import has_convolutions
from faltung.onnx._host import HostPart
from faltung.onnx._model import Model
from faltung.onnx._partitioner import Part, Partitioner
from faltung.pickles import stored
from faltung.problem.text import plain

NATIVE, HOST = "faltung", "onnxruntime"
_WIDTH = 100


@stored("onnx.PartReport")
class PartReport(NamedTuple):
    """Nodes that run together on one `runtime`: "faltung", as `graph`, or "onnxruntime"."""

    runtime: str
    nodes: tuple[str, ...]
    operators: Mapping[str, int]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    graph: CompiledGraph | None


@stored("onnx.Refusal")
class Refusal(NamedTuple):
    """A node that faltung cannot run, and why."""

    node: str
    operator: str
    reason: str


@stored("onnx.Report")
@dataclass(frozen=True)
class Report:
    """The parts in the order in which they run. `folded` nodes were computed at import.

    handed_over: why ONNX Runtime has been given the whole model, for some calls or for all.
    convolution_share: the fraction of convolution FLOPs in faltung's parts, or None without any.
    cause: why the rest are in ONNX Runtime's.
    """

    parts: tuple[PartReport, ...]
    unsupported: tuple[Refusal, ...]
    folded: int
    handed_over: tuple[str, ...] = ()
    convolution_share: float | None = None
    cause: str = ""

    @property
    def is_native(self) -> bool:
        """Whether nothing runs on ONNX Runtime."""
        return not self.handed_over and all(part.runtime == NATIVE for part in self.parts)

    @property
    def graphs(self) -> list[CompiledGraph]:
        """Print one to see what was fused and chosen."""
        return [part.graph for part in self.parts if part.graph]

    def __str__(self) -> str:
        total = sum(len(part.nodes) for part in self.parts)
        native = sum(len(part.nodes) for part in self.parts if part.runtime == NATIVE)
        lines = [f"{native} of {total} nodes run on faltung ({self.folded} folded at import)"]
        lines *= bool(self.parts or not self.handed_over)
        if self.convolution_share is not None:
            percent = floor(1000 * self.convolution_share) / 10
            text = f"{percent:g}% of convolution FLOPs run on faltung"
            lines.append(_wrapped("", f"{text}: {self.cause}" if self.cause else text))
        for number, part in enumerate(self.parts, 1):
            lines.append(_wrapped(f"{number:3}  {part.runtime:11}  ", _counted(part.operators)))
        reasons: dict[str, Counter[str]] = {}
        for refusal in self.unsupported:
            reasons.setdefault(refusal.reason, Counter())[refusal.operator] += 1
        lines += ["Unsupported:"] * bool(reasons)
        lines += [_wrapped("  ", f"{_counted(found)}: {why}") for why, found in reasons.items()]
        lines += ["The whole model runs on ONNX Runtime where:"] * bool(self.handed_over)
        lines += [_wrapped("  ", why) for why in self.handed_over]
        return "\n".join(lines)


def make_report(partitioner: Partitioner, parts: Sequence[Part], covered: Coverage) -> Report:
    refused: Iterable[tuple[int, str]] = sorted(partitioner.refusals.items())
    return Report(
        tuple(map(_part_report, parts)),
        tuple(
            Refusal(partitioner.nodes[i].name, partitioner.nodes[i].operator, why)
            for i, why in refused
        ),
        partitioner.folded,
        convolution_share=covered.share,
        cause=covered.cause,
    )


def whole_report(model: Model | None, reason: str) -> Report:
    """Of a model that ONNX Runtime runs in every call. It is None if faltung could not read it."""
    if model is None:
        return Report((), (), 0, (reason,))
    part = HostPart(model.nodes, list(model.inputs), model.outputs, {})
    share = 0.0 if has_convolutions(node.proto for node in model.nodes) else None
    return Report((_part_report(part),), (), 0, (reason,), share)


def _part_report(part: Part) -> PartReport:
    return PartReport(
        HOST if isinstance(part, HostPart) else NATIVE,
        tuple(node.name for node in part.nodes),
        Counter(node.operator for node in part.nodes),
        tuple(part.inputs),
        tuple(part.outputs),
        part.graph,
    )


def _counted(operators: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(operators).most_common())


def _wrapped(start: str, text: str) -> str:
    return fill(
        plain(text), _WIDTH, initial_indent=start, subsequent_indent=" " * max(len(start), 4)
    )
