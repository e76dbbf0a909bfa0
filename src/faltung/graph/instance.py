"""A network at one size: a single program, and the addresses that it runs on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Allocator
from faltung.graph.chains import join_chains
from faltung.graph.drafts import Drafted, drafts_pay, may_draft
from faltung.graph.lowering import Lowering
from faltung.graph.network import Network
from faltung.graph.placed import ABSOLUTE, ARENA, FIRST_ARGUMENT, Buffer, Placed, lay_out_arena
from faltung.jit.native import Batch
from faltung.jit.self_check import checked_target
from faltung.jit.steps import native_runner
from faltung.jit.tracing import unbranched
from faltung.problem.layout import strides_in_order
from faltung.problem.nest import Shape
from faltung.problem.options import Options
from faltung.runtime.program import CompiledStep, Program
from faltung.system.memory import collector_paused
from faltung.system.pool import scratch_pool

_STEP_BYTES = 1 << 12  # roughly, in Python objects and records
_WORKSPACE = ~0


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in elements


Orders = tuple[Shape | None, ...]  # of the outputs' axes in memory, outermost first. None is C's


class Outline(NamedTuple):
    """All that calls need of a lowering, in plain values.

    Each of the `places` of operands is a base and an offset. Buffer i of the arena has base ~i,
    counted from 1, and the workspace follows them as number 0.
    """

    outputs: Sequence[tuple[Layout, np.dtype[Any]]]
    steps: Sequence[CompiledStep]
    workspace_bytes: int
    buffers: Sequence[tuple[int, int | None, int]]  # the size, and the first and the last launch
    places: Sequence[tuple[int, int]]
    constants: Sequence[Any]  # the array behind each absolute address, which it keeps alive


class Runnable:
    """It holds no activations, so any number of threads can run it at once.

    `nbytes` is what it keeps alive, apart from weights.
    """

    described: Runnable | None = None  # an `Instance` of the same size, once somebody has asked

    def __init__(self, inputs: Sequence[Layout], orders: Orders, found: Outline) -> None:
        self.last_use, self.inputs, self.orders, self.outline = 0, inputs, orders, found
        self.outputs = [layout for layout, _ in found.outputs]
        self.allocators = [Allocator(*layout, dtype) for layout, dtype in found.outputs]
        self._buffers = [Buffer(ARENA, 0, *each) for each in found.buffers]
        self.arena_bytes, self.workspace_bytes = lay_out_arena(self._buffers), found.workspace_bytes
        self.nbytes = _STEP_BYTES * len(found.steps)
        starts = [self.arena_bytes, *(buffer.start for buffer in self._buffers)]
        places = [
            (ARENA, starts[~base] + at) if base < 0 else (base, at) for base, at in found.places
        ]
        self.operands = np.array(places, np.int64).T.copy()
        self._bases, self._offsets = self.operands
        runner = native_runner(checked_target())
        self._program = Program(list(found.steps), found.workspace_bytes, runner)
        self._run = self._program.run

    def run(self, *addresses: int) -> None:
        """On the inputs and then the outputs, which must overlap nothing."""
        arena = scratch_pool.take(self.arena_bytes + self.workspace_bytes)
        self._run(self._table(arena.address, addresses).tobytes())
        scratch_pool.give_back(arena)

    def _table(self, arena: int, addresses: Sequence[int]) -> np.ndarray[Shape, np.dtype[np.int64]]:
        return np.array([0, arena, *addresses], np.int64)[self._bases] + self._offsets  # type: ignore[no-any-return]


class Instance(Runnable):
    """One that has been lowered, and so knows its nodes and their plans.

    If it is `hurried`, its first call may run on drafts of the kernels. Their final code is then
    made meanwhile, and the second waits for it.
    """

    def __init__(
        self,
        network: Network,
        options: Options,
        inputs: Sequence[Layout],
        orders: Sequence[Shape | None],
        hurried: bool = False,
    ) -> None:
        batch = Batch(drafts=hurried and may_draft(network, options))
        with (
            batch.collecting(),
            nullcontext() if options.search == "measure" else collector_paused(),
        ):
            lowering, outputs = lowered(network, options, inputs, orders)
            super().__init__(inputs, tuple(orders), outline(lowering, outputs))
        for buffer, own in zip(lowering.buffers, self._buffers, strict=True):
            buffer.start = own.start
        self.launches, self.shapes = lowering.launches, dict(lowering.shapes)
        self.dtypes = lowering.dtypes | {i: placed.dtype for i, placed in lowering.placed.items()}
        self.reuses_plans = not lowering.planned
        self.nbytes += sum(table.nbytes for table in lowering.tables)
        if drafts_pay(batch, self.launches, options):
            self._run = Drafted(self._program, batch).run
        else:
            batch.finish()

    def time(self, *addresses: int) -> list[float]:
        """As `run`, but launch by launch. Returns the seconds of each."""
        arena = scratch_pool.take(self.arena_bytes + self.workspace_bytes)
        table, seconds = self._table(arena.address, addresses), []
        for launch in self.launches:
            operands, table = np.split(table, [1 + len(launch.operands)])
            own, began = operands.tobytes(), perf_counter()
            launch.program.run(own)
            seconds.append(perf_counter() - began)
        scratch_pool.give_back(arena)
        return seconds


def lowered(
    network: Network, options: Options, inputs: Sequence[Layout], orders: Sequence[Shape | None]
) -> tuple[Lowering, list[Placed]]:
    """With its outputs."""
    shapes = network.shapes([layout.shape for layout in inputs])
    outputs = [
        Layout(shapes[i], strides_in_order(shapes[i], order or range(len(shapes[i]))))
        for i, order in zip(network.outputs, orders, strict=True)
    ]
    layouts = zip((*network.inputs, *network.outputs), (*inputs, *outputs), strict=True)
    arguments = [
        Placed(Buffer(base), network.nodes[index].declared, *layout)
        for base, (index, layout) in enumerate(layouts, FIRST_ARGUMENT)
    ]
    lowering = Lowering(
        network, options, shapes, arguments[: len(inputs)], arguments[len(inputs) :]
    )
    join_chains(lowering)
    return lowering, arguments[len(inputs) :]


def outline(lowering: Lowering, outputs: Sequence[Placed]) -> Outline:
    """It compiles what is left to compile."""
    bases = {buffer: ~number for number, buffer in enumerate(lowering.buffers, 1)}

    def place(operand: Placed | None) -> tuple[int, int]:
        if operand is None:
            return ABSOLUTE, 0
        buffer = operand.buffer
        return bases.get(
            buffer, buffer.base
        ), buffer.start + operand.offset * operand.dtype.itemsize

    steps, places = list[CompiledStep](), list[tuple[int, int]]()
    for launch in lowering.launches:
        steps += [CompiledStep(*step[:-1], len(places)) for step in launch.program._steps]
        places += [(_WORKSPACE, 0), *map(place, launch.operands)]
    booked = [launch.program.workspace_bytes for launch in lowering.launches]
    operands = (each for launch in lowering.launches for each in launch.operands if each)
    return Outline(
        [(Layout(y.shape, y.strides), y.dtype) for y in outputs],
        steps,
        unbranched(max, [0, *booked]),
        [(buffer.size, buffer.first, buffer.last) for buffer in lowering.buffers],
        [*places, (ARENA, 0)],
        [each.buffer.owner for each in operands if each.buffer.base == ABSOLUTE],
    )
