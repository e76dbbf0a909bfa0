"""From nodes to launches, for one size of call: who writes where, and with which plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any, TypeVar, cast

import numpy as np

from faltung.algorithms.base import Blocks, Surroundings
from faltung.api.arrays import Array, address
from faltung.api.packings import pack_weights
from faltung.graph.analysis.batches import Stretch, stretches
from faltung.graph.analysis.storage import storage_dtypes, takes_halves
from faltung.graph.analysis.zeros import reads_rectified
from faltung.graph.launches import Launch, blocks_for_sequel, last_convolution
from faltung.graph.network import Network
from faltung.graph.node import Op, named
from faltung.graph.ops.tables import Table
from faltung.graph.placed import ABSOLUTE, ARENA, Buffer, Placed
from faltung.graph.site import Operands, Site
from faltung.graph.sizes import resolve
from faltung.jit.steps import compile_program
from faltung.jit.target import host_target
from faltung.jit.tracing import memoised, refuse_tracing, settled, unbranched
from faltung.kernels.census import Sequel
from faltung.planner.executable import Executable
from faltung.planner.planner import Planner
from faltung.problem.derivation import noted
from faltung.problem.dtypes import FLOAT32, HALVES
from faltung.problem.geometry import SIZE_LIMIT
from faltung.problem.layout import strides_in_order
from faltung.problem.nest import Nest, Shape
from faltung.problem.options import Options
from faltung.runtime.program import Program

T = TypeVar("T")


class Lowering:
    """`inputs` and `outputs` are the caller's arrays."""

    def __init__(
        self,
        network: Network,
        options: Options,
        shapes: Mapping[int, Shape],
        inputs: Sequence[Placed],
        outputs: Sequence[Placed],
    ) -> None:
        self.network, self.options, self.shapes = network, options, shapes
        self.dtypes = storage_dtypes(network, options, host_target())
        self.launches: list[Launch] = []
        self.buffers: list[Buffer] = []
        self.tables: list[Array] = []
        self.planned: list[int] = []  # the nodes for which no earlier plan would do
        self.memos: dict[Hashable, Any] = {}
        self.placed = network.placed_constants | dict(zip(network.inputs, inputs, strict=True))
        self.reserved: dict[int, Placed] = dict(
            zip(reversed(network.outputs), reversed(outputs), strict=True)
        )
        for stretch in stretches(network, shapes, host_target().l3_bytes // 4):
            for samples in stretch.rounds:
                _Round(self, stretch, samples).lower(stretch.nodes)
            if stretch.rounds:
                self.placed |= {index: self.reserved[index] for index in stretch.lasting}
            else:
                self.lower(stretch.nodes)
        for index, output in zip(network.outputs, outputs, strict=True):
            if self.placed[index] != output:
                self.site(index).copy(self.placed[index], output)

    def lower(self, indices: Iterable[int]) -> None:
        for index in indices:
            node = self.network.nodes[index]
            op = resolve(node.op, self.shapes) if index in self.network.with_sizes else node.op
            try:
                self.placed[index] = self._lowered(index, op, [self.placed[i] for i in node.inputs])
            except ValueError as error:
                raise named(error, node.name, node.kinds[0]) from None

    def append(self, launch: Launch) -> None:
        now = len(self.launches)
        for placed in filter(None, launch.operands):
            buffer = placed.buffer
            buffer.first, buffer.last = now if buffer.first is None else buffer.first, now
        self.launches.append(launch)

    def has_a_place(self, index: int) -> bool:
        """Whether a node must write where `reserve` says."""
        return index in self.reserved or index in self.network.concat_slots

    def reserve(self, index: int, order: Shape) -> Placed:
        """Where a node writes: in an output, in its part of a concatenation, or in the arena."""
        if index not in self.reserved:
            if slot := self.network.concat_slots.get(index):
                before = self.network.nodes[slot.concat].inputs[: slot.position]
                start = sum(self.shapes[other][slot.axis] for other in before)
                taken = range(start, start + self.shapes[index][slot.axis])
                self.reserved[index] = self.reserve(slot.concat, order).sliced(slot.axis, taken)
            else:
                shape, dtype = self.shapes[index], self.dtypes[index]
                self.reserved[index] = self.site(index).temporary(shape, order, dtype)
        return self.reserved[index]

    def _lowered(self, index: int, op: Op, inputs: Sequence[Placed]) -> Placed:
        """An operation that does not take halves gets copies, and its readers its own result."""
        site = self.site(index)
        if not takes_halves(op):
            site.writes_apart = self.dtypes[index].name in HALVES
            inputs = [
                site.copy(x, site.temporary(x.shape, x.order, FLOAT32))
                if x.dtype.name in HALVES
                else x
                for x in inputs
            ]
        return op.lower(site, *inputs)

    def site(self, index: int) -> _NodeSite:
        dtype = self.network.nodes[index].dtype
        return _NodeSite(self.shapes[index], dtype, self.options, self, index)


class _Round(Lowering):
    """A stretch of nodes on some of the samples. Its launches and buffers join the whole's."""

    def __init__(self, whole: Lowering, stretch: Stretch, samples: range) -> None:
        vars(self).update(vars(whole))
        self._whole, self._lasting, self._samples = whole, stretch.lasting, samples
        network = whole.network
        self.shapes = {index: (len(samples), *whole.shapes[index][1:]) for index in stretch.nodes}
        sources = {source for index in stretch.nodes for source in network.nodes[index].inputs}
        self.reserved, self.placed = (
            {},
            {
                index: network.placed_constants.get(index) or whole.placed[index].sliced(0, samples)
                for index in sources - self.shapes.keys()
            },
        )

    def has_a_place(self, index: int) -> bool:
        return index in self._lasting

    def reserve(self, index: int, order: Shape) -> Placed:
        if index in self._lasting:
            return self._whole.reserve(index, order).sliced(0, self._samples)
        return super().reserve(index, order)


@dataclass
class _NodeSite(Site):
    lowering: Lowering
    index: int
    writes_apart: bool = False  # from the place that is reserved, which has another dtype

    def result(self, order: Shape, reusable: Iterable[int] = ()) -> Placed:
        lowering, network = self.lowering, self.lowering.network
        if self.writes_apart:
            return self.temporary(self.shape, order)
        if not lowering.has_a_place(self.index):
            for position in reusable:
                source = network.nodes[self.index].inputs[position]
                placed = lowering.placed[source]
                if network.may_overwrite(self.index, source) and (
                    (placed.dtype, placed.shape, placed.strides)
                    == (
                        lowering.dtypes[self.index],
                        self.shape,
                        strides_in_order(self.shape, order),
                    )
                ):
                    return placed
        return lowering.reserve(self.index, order)

    def temporary(self, shape: Shape, order: Shape, dtype: np.dtype[Any] | None = None) -> Placed:
        dtype = self.dtype if dtype is None else dtype
        if prod(shape) >= SIZE_LIMIT:
            raise ValueError(f"shape {shape} is too large for 64-bit offsets")
        buffer = Buffer(ARENA, size=prod(shape) * dtype.itemsize)
        self.lowering.buffers.append(buffer)
        return Placed(buffer, dtype, shape, strides_in_order(shape, order))

    def table(self, array: Array) -> Placed:
        start, owner, array = unbranched(address, array), array, settled(array)
        self.lowering.tables.append(array)
        op = self.lowering.network.nodes[self.index].op
        if not (type(op) is Table and array.dtype.kind == "f"):  # which may be cut from a weight
            noted(array, None)
        return Placed.of(array)._replace(buffer=Buffer(ABSOLUTE, start, owner=owner))

    def convolve(
        self,
        nest: Nest,
        operands: Operands,
        table: Array | None,
    ) -> None:
        x, w, *rest = operands
        options, weights = self.options, self.lowering.network.weights[self.index]
        # A view of a constant will not do: it may move with the size of the call.
        source = self.lowering.network.nodes[self.index].inputs[1]
        packed = source in self.lowering.network.placed_constants and nest.kind != "wgrad"
        nearby = weights.nearby_plans(nest)
        earlier = None if options.deterministic else next(nearby, None)
        rectified = reads_rectified(self.lowering.network.nodes, self.index)
        around = Surroundings(True, self.lowering.network.is_large, rectified)

        def plan() -> tuple[Executable, Hashable, bool]:
            planner = Planner(nest, options, packed, surroundings=around)
            adapted = map(planner.choose_like, chain([earlier], nearby) if earlier else ())
            similar = next(filter(None, adapted), None)
            if not similar:
                refuse_tracing("a layer needs a new plan")
            executable = similar or planner.choose()
            return executable, (nest.phasing, executable.packing), not similar

        executable, packing, is_new = self.memo((id(nest), id(earlier), packed, around), plan)
        if is_new:
            weights.note(nest, executable)
            self.lowering.planned.append(self.index)
        if packed:
            raw = w.buffer.start + w.offset * w.dtype.itemsize
            w = self.constant(weights.packings.get(packing, pack_weights, executable, raw, table))
        self.lowering.append(Launch(self.index, executable, [x, w, *rest]))

    def blocks_before(self, images: Sequence[Placed], written: Placed | None) -> Blocks | None:
        if self.options.deterministic:  # blocks depend on the threads
            return None
        return blocks_for_sequel(self.lowering.launches, images, written)

    def add_sequel(self, sequel: Sequel, operands: Sequence[Placed]) -> None:
        """The convolution moves behind the launches that make the sequel's other operands."""
        launches = self.lowering.launches
        own = launches[at := cast(int, last_convolution(launches))]
        assert own.executable
        launches[at] = Launch(own.node, compile_program([], host_target()), ())
        program = own.executable.followed_by(sequel)
        plan = f"{own.executable.description}, with a norm's sums"
        self.lowering.append(Launch(own.node, program, [*own.operands, *operands], (own,), plan))

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        return memoised(self.lowering.memos, key, make)

    def launch(self, program: Program, operands: Sequence[Placed | None]) -> None:
        self.lowering.append(Launch(self.index, program, operands))
