"""A model as a sequence of parts, each on faltung or on ONNX Runtime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.analysis.regions import Operation, find_regions
from faltung.onnx import _runtime
from faltung.onnx._converters import OPERATORS
from faltung.onnx._converters.quantized import DEQUANTIZERS
from faltung.onnx._gains import CONVOLUTIONS, Gains
from faltung.onnx._host import HostPart
from faltung.onnx._importer import Importer
from faltung.onnx._inference import infer_outputs, infer_types
from faltung.onnx._messages import ModelProto
from faltung.onnx._model import Model, Node
from faltung.onnx._native import NativePart
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info, info_of
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import current_options
from faltung.problem.values import lazy

Part = NativePart | HostPart
_NO_CONTAINERS = None, "tensor_type"


class Lessons(NamedTuple):
    """What later calls are `assumed` to share with one that was observed, and its own `sizes`.

    Those may count `in_costs`, where otherwise typical sizes stand in.
    """

    assumed: Mapping[str, Info] = {}
    sizes: Mapping[str, Info] = {}
    in_costs: bool = False


class Partitioner:
    """One import of the whole model, which shows what is supported and what is constant.

    `given` are inputs whose values it may rely on. Nodes go by their position in `nodes`.
    Those leave out DequantizeLinear, which each part repeats for itself: both runtimes need it
    beside its reader to compute on bytes.

    The sizes that ONNX infers are hints, which each call checks. Given an earlier partitioner whose
    hints were `doubted`, it takes them only to estimate costs. `lessons` fill their gaps.
    """

    def __init__(
        self,
        model: Model,
        given: Mapping[str, Array],
        doubted: Partitioner | None = None,
        lessons: Lessons = Lessons(),  # noqa: B008
    ) -> None:
        self.model, self.trusts_hints, self.lessons = model, doubted is None, lessons
        self._inferred = (doubted or self).info
        self._importer = importer = Importer(model, model.constants | dict(given), self._outside)
        reasons = [importer.add(node) for node in model.nodes]
        hinted = set[str]()  # a shape that is folded from a hint would escape the check
        for node, reason in zip(model.nodes, reasons, strict=True):
            if reason or not hinted.isdisjoint(node.reads):
                hinted.update(node.outputs)
        self.constants = {
            name: value
            for name, value in importer.values.items()
            if isinstance(value, np.ndarray) and name not in hinted
        }
        wanted, kept = set(model.outputs), []
        for node, reason in zip(reversed(model.nodes), reversed(reasons), strict=True):
            if any(name in wanted and name not in self.constants for name in node.outputs):
                wanted.update(node.reads)
                kept.append((node, reason))
        self.folded, self._is_whole = len(model.nodes) - len(kept), not any(reasons)
        self.nodes: list[Node] = []
        self.refusals: dict[int, str] = {}
        self._dequantizers: dict[str, Node] = {}
        for node, reason in reversed(kept):
            *before, _ = self._with_dequantizers([node])
            if node.operator in DEQUANTIZERS and not (
                reason or before or node.outputs[0] in model.outputs
            ):
                self._dequantizers[node.outputs[0]] = node
                continue
            reads = [name for each in (*before, node) for name in each.reads]
            self.refusals |= {len(self.nodes): reason} if reason else {}
            self.nodes.append(node._replace(reads=tuple(dict.fromkeys(reads))))

    def info(self, name: str) -> Info:
        return info_of(self._importer.value(name))

    def likely(self, name: str) -> Info:
        """With the sizes of the call that was observed, if any."""
        return self.lessons.sizes.get(name) or self._inferred(name)

    @property
    def is_blind(self) -> bool:
        """Whether an unknown rank keeps a node from faltung that comes before a convolution."""
        last = max((i for i, n in enumerate(self.nodes) if n.operator in CONVOLUTIONS), default=0)
        refused = (self.nodes[position] for position in self.refusals if position < last)
        reads = (name for node in refused if node.operator in OPERATORS for name in node.reads)
        return any(self.info(name).shape is None for name in reads)

    def lessons_from(self, observed: Mapping[str, Info]) -> Lessons:
        """They assume the types and ranks of a call, and those sizes that some node needs."""
        ranks = {name: info.without_sizes() for name, info in observed.items()}
        loose, strict = (
            Partitioner(self.model, {}, None, Lessons(each)) for each in (ranks, observed)
        )
        still_refused = {strict.nodes[position].outputs for position in strict.refusals}
        refused, needed = {loose.nodes[position].outputs for position in loose.refusals}, set[str]()
        for node in reversed(self.model.nodes):
            is_helped = node.outputs in refused or not needed.isdisjoint(node.outputs)
            needed.update(node.reads if is_helped and node.outputs not in still_refused else ())
        pinned = {name: observed[name] for name in needed & observed.keys()}
        return Lessons(ranks | pinned, observed)

    def doubting(self) -> Partitioner:
        """One that relies on no size, be it inferred or observed."""
        ranks = {name: info.without_sizes() for name, info in self.lessons.assumed.items()}
        return Partitioner(self.model, {}, self, self.lessons._replace(assumed=ranks))

    def parts(self, setup: Setup) -> list[Part]:
        """In the order in which they run."""
        self._connect([part for part in self.divided if isinstance(part, HostPart)], setup)
        return self.divided

    @lazy
    def divided(self) -> list[Part]:
        """The parts, before ONNX Runtime has its own."""
        if self._is_whole:
            produced = {name for node in self.nodes for name in node.outputs}
            outputs = [name for name in self.model.outputs if name in produced]
            nodes = self._with_dequantizers(self.nodes)
            return [NativePart(self._importer, nodes, outputs)] if outputs else []
        parts = None
        while parts is None:
            if self.refusals and not _runtime.is_installed():
                raise UnsupportedError(self._missing())
            parts = self._try(find_regions(self._operations()))
        return parts

    def _connect(self, hosted: Sequence[HostPart], setup: Setup) -> None:
        """Parts share one session, except those with other ends than tensors of a known type."""
        groups = defaultdict[int | None, list[HostPart]](list)
        for number, part in enumerate(hosted):
            ends = *part.inputs, *part.outputs
            groups[number if any(self.info(n).dtype is None for n in ends) else None].append(part)
        for group in groups.values():
            from faltung.onnx._host_session import connect  # which loads all of onnx

            model, threads = self._stating(group[0].inputs), current_options().threads
            connect(group, model, self.constants, self._declared, setup, threads)

    def _stating(self, names: Sequence[str]) -> Model:
        """The model, with declarations of the containers among these values."""
        new = [n for n in names if n not in self.model.inputs and self.info(n).dtype is None]
        if not new:
            return self.model
        proto = ModelProto()
        proto.CopyFrom(self.model.proto)
        for name in new:
            proto.graph.input.add(name=name, type=self._containers[name])
        return replace(self.model, proto=proto)

    def _estimate(self, name: str) -> Info:
        return self.likely(name) if self.lessons.in_costs else self._inferred(name)

    def _declared(self, name: str) -> Info:
        """To ONNX Runtime, which would infer the same wrong sizes from right ones."""
        return self.info(name) if self.trusts_hints else self.info(name).without_sizes()

    def _with_dequantizers(self, nodes: Sequence[Node]) -> list[Node]:
        """Each comes just before the first node that reads it."""
        ordered, seen = list[Node](), set[str]()
        for node in nodes:
            ordered += filter(
                None, (self._dequantizers.get(n) for n in node.reads if n not in seen)
            )
            ordered.append(node)
            seen.update(node.reads)
        return ordered

    @lazy
    def _types(self) -> dict[str, Info]:
        return {
            name: info if self.trusts_hints or info.is_whole_and_small else info.without_sizes()
            for name, info in infer_types(self.model).items()
        }

    def _outside(self, name: str) -> Info:
        learnt = self.lessons.assumed.get(name)
        if stated := self.model.inputs.get(name):
            return learnt.without_sizes() if learnt and stated.shape is None else stated
        hint = self._types.get(name, Info())
        if learnt is None or learnt.shape is None:
            return hint
        return hint if hint.has_rank_of(learnt) and not learnt.is_fixed else learnt

    @lazy
    def _sources(self) -> list[tuple[int, ...]]:
        producers = {name: i for i, node in enumerate(self.nodes) for name in node.outputs}
        return [tuple(producers[n] for n in node.reads if n in producers) for node in self.nodes]

    def _operations(self) -> list[Operation]:
        gains = Gains(self.nodes, self._inferred, self._estimate)
        read = {name for node in self.nodes for name in node.reads}  # an output is written anyway
        return [
            Operation(
                sources,
                supported := position not in self.refusals,
                gains.of(node) if supported else 0.0,
                sum(gains.crossing(name) for name in node.outputs if name in read),
            )
            for position, (node, sources) in enumerate(zip(self.nodes, self._sources, strict=True))
        ]

    def _try(self, regions: Sequence[Sequence[int]]) -> list[Part] | None:
        """None if a node needs more than its region knows. It is then among the refusals."""
        groups, parts, before = self._in_order(regions), list[Part](), len(self.refusals)
        reads = [{name for i in group for name in self.nodes[i].reads} for _, group in groups]
        last_reader = {name: number for number, names in enumerate(reads) for name in names}
        last_reader |= dict.fromkeys(self.model.outputs, len(groups))
        for number, (is_native, group) in enumerate(groups):
            own = [self.nodes[position] for position in group]
            nodes = self._with_dequantizers(own)
            produced = [name for node in nodes for name in node.outputs]
            outputs = [n for node in own for n in node.outputs if last_reader.get(n, 0) > number]
            if not is_native:
                inputs = sorted(n for n in reads[number] - set(produced) if n not in self.constants)
                later = {n: self.info(n) for each in reads[number + 1 :] for n in each & {*outputs}}
                assumed = {name: info for name, info in later.items() if info.dtype is not None}
                parts.append(HostPart(nodes, inputs, outputs, assumed))
                continue
            importer = Importer(self.model, self.constants, self.info)
            self.refusals |= {i: why for i in group if (why := self._add(importer, self.nodes[i]))}
            if len(self.refusals) == before:
                parts.append(NativePart(importer, nodes, outputs))
        if len(self.refusals) > before:
            return None
        waiting = {n for part in parts if isinstance(part, HostPart) for n in part.inputs}
        untyped = {name for name in waiting - {*self.model.inputs} if self.info(name).dtype is None}
        return parts if not untyped or untyped <= self._containers.keys() else self._try([])

    @lazy
    def _containers(self) -> dict[str, Any]:
        """The `TypeProto` of each sequence, map or optional that ONNX can infer."""
        kinds = infer_outputs(self.model).items()
        return {
            name: kind for name, kind in kinds if kind.WhichOneof("value") not in _NO_CONTAINERS
        }

    def _add(self, importer: Importer, node: Node) -> str | None:
        *before, _ = self._with_dequantizers([node])
        new = [each for each in before if each.outputs[0] not in importer.values]
        return next(filter(None, map(importer.add, [*new, node])), None)

    def _in_order(self, regions: Sequence[Sequence[int]]) -> list[tuple[bool, list[int]]]:
        """Regions have the odd turns. The host's nodes run as late as they can, and so together."""
        turns = {i: 2 * number + 1 for number, region in enumerate(regions) for i in region}
        latest = [2 * len(regions)] * len(self.nodes)
        for position in reversed(range(len(self.nodes))):
            limit = turns.get(position, latest[position]) // 2 * 2
            for source in self._sources[position]:
                latest[source] = min(latest[source], limit)
        groups = defaultdict[int, list[int]](list)
        for position in range(len(self.nodes)):
            groups[turns.get(position, latest[position])].append(position)
        return [(turn % 2 == 1, groups[turn]) for turn in sorted(groups)]

    def _missing(self) -> str:
        first: dict[str, str] = {}
        for position, reason in self.refusals.items():
            node = self.nodes[position]
            first.setdefault(node.operator, f"\n  {node.operator}, as in {node.name!r}: {reason}")
        return (
            f"{self.model.name} needs ONNX Runtime (pip install onnxruntime) for these operators:"
            + "".join(line for _, line in sorted(first.items()))
        )
