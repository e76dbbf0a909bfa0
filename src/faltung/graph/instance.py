"""A network at one size: a single program, and the addresses that it runs on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter
from typing import NamedTuple

import numpy as np

from faltung.api.arrays import Allocator
from faltung.graph.chains import join_chains
from faltung.graph.drafts import Drafted, drafts_pay, may_draft
from faltung.graph.lowering import Lowering
from faltung.graph.network import Network
from faltung.graph.placed import ABSOLUTE, ARENA, FIRST_ARGUMENT, Buffer, Placed, lay_out_arena
from faltung.jit.native import Batch
from faltung.jit.steps import compile_program
from faltung.jit.target import host_target
from faltung.problem.layout import strides_in_order
from faltung.problem.nest import Shape
from faltung.problem.options import Options
from faltung.system.memory import collector_paused
from faltung.system.pool import scratch_pool

_LAUNCH_BYTES = 1 << 12  # roughly, in Python objects and records


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in elements


class Instance:
    """It holds no activations, so any number of threads can run it at once.

    `orders` are the outputs' memory orders, from the outermost axis on. None is C order.
    `nbytes` is what it keeps alive, apart from weights. If it is `hurried`, its first call may run
    on drafts of the kernels. Their final code is then made meanwhile, and the second waits for it.
    """

    def __init__(
        self,
        network: Network,
        options: Options,
        inputs: Sequence[Layout],
        orders: Sequence[Shape | None],
        hurried: bool = False,
    ) -> None:
        self.last_use, self.inputs = 0, inputs
        shapes = network.shapes([layout.shape for layout in inputs])
        self.shapes = dict(shapes)
        self.outputs = [
            Layout(shapes[i], strides_in_order(shapes[i], order or range(len(shapes[i]))))
            for i, order in zip(network.outputs, orders, strict=True)
        ]
        layouts = zip((*network.inputs, *network.outputs), (*inputs, *self.outputs), strict=True)
        arguments = [
            Placed(Buffer(base), network.nodes[index].declared, *layout)
            for base, (index, layout) in enumerate(layouts, FIRST_ARGUMENT)
        ]
        self.allocators = [Allocator(a.shape, a.strides, a.dtype) for a in arguments[len(inputs) :]]
        batch = Batch(drafts=hurried and may_draft(network, options))
        with (
            batch.collecting(),
            nullcontext() if options.search == "measure" else collector_paused(),
        ):
            ends = arguments[: len(inputs)], arguments[len(inputs) :]
            lowering = Lowering(network, options, shapes, *ends)
            join_chains(lowering)
            programs = [launch.program for launch in lowering.launches]
        self.launches, self.arena_bytes = lowering.launches, lay_out_arena(lowering.buffers)
        self.dtypes = lowering.dtypes | {i: placed.dtype for i, placed in lowering.placed.items()}
        self.nbytes = _LAUNCH_BYTES * len(self.launches) + sum(t.nbytes for t in lowering.tables)
        self._program = compile_program([], host_target())
        places: list[tuple[int, int]] = []
        self._firsts = []
        for launch, program in zip(self.launches, programs, strict=True):
            self._firsts.append(len(places))
            self._program.extend(program, len(places))
            places += [(ARENA, self.arena_bytes), *map(_place, launch.operands)]
        self._bases, self._offsets = np.array([*places, (ARENA, 0)], np.int64).T.copy()
        self._run = self._program.run
        if drafts_pay(batch, self.launches, options):
            self._run = Drafted(self._program, batch).run
        else:
            batch.finish()

    @property
    def workspace_bytes(self) -> int:
        return self._program.workspace_bytes

    def run(self, *addresses: int) -> None:
        """On the inputs and then the outputs, which must overlap nothing."""
        arena = scratch_pool.take(self.arena_bytes + self.workspace_bytes)
        self._run(self._table(arena.address, addresses).tobytes())
        scratch_pool.give_back(arena)

    def time(self, *addresses: int) -> list[float]:
        """As `run`, but launch by launch. Returns the seconds of each."""
        arena = scratch_pool.take(self.arena_bytes + self.workspace_bytes)
        table, seconds = self._table(arena.address, addresses), []
        for launch, first in zip(self.launches, self._firsts, strict=True):
            operands = table[first : first + 1 + len(launch.operands)].tobytes()
            began = perf_counter()
            launch.program.run(operands)
            seconds.append(perf_counter() - began)
        scratch_pool.give_back(arena)
        return seconds

    def _table(self, arena: int, addresses: Sequence[int]) -> np.ndarray[Shape, np.dtype[np.int64]]:
        return np.array([0, arena, *addresses], np.int64)[self._bases] + self._offsets  # type: ignore[no-any-return]


def _place(operand: Placed | None) -> tuple[int, int]:
    if operand is None:
        return ABSOLUTE, 0
    return operand.buffer.base, operand.buffer.start + operand.offset * operand.dtype.itemsize
