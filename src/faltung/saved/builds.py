"""A build: a model's machine code, steps and packed weights, for one kind of CPU."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Allocator, Array, address
from faltung.problem.layout import significant
from faltung.problem.options import Options
from faltung.runtime.loader import Image
from faltung.runtime.program import CompiledStep, NativeRunner, Program, with_threads
from faltung.system.features import ISA_RANK, architecture, cpu_features, cpu_signature, widest_isa
from faltung.system.matrix_state import request_tile_state
from faltung.system.pool import scratch_pool

Shape = tuple[int, ...]
_MOST_NAMED = 4  # missing features


class Needs(NamedTuple):
    """What a build asks of a CPU. With a `signature`, only that model will do."""

    name: str
    isa: str
    architecture: str
    features: Sequence[str]
    signature: str | None

    @property
    def merit(self) -> tuple[int, int]:
        return ISA_RANK[self.isa], len(self.features)

    def objection(self) -> str | None:
        """Why it cannot run here."""
        if self.architecture != architecture():
            return f"is for {self.architecture}"
        if missing := sorted(set(self.features) - cpu_features()):
            named = ", ".join(missing[:_MOST_NAMED]) + " and more" * (len(missing) > _MOST_NAMED)
            return f"needs {named}"
        if ISA_RANK[self.isa] > ISA_RANK[widest_isa()]:
            return "is above FALTUNG_MAX_ISA"
        if self.signature not in (None, cpu_signature()):
            return "has been tried on another model of CPU only"
        if self.isa == "amx" and not request_tile_state():
            return "needs AMX, which the system refuses"
        return None


class Argument(NamedTuple):
    """As `Allocator` takes it."""

    shape: Shape
    strides: Shape  # in elements
    dtype: np.dtype[Any]


class GraphRecord(NamedTuple):
    """A graph at one size, without addresses. Its kernels are offsets into the build's image.

    Each of the `operands` is a base and an offset. The bases are numbered in this order: nothing,
    the arena, the inputs, the outputs, and the constants. The workspace follows the arena.
    """

    steps: Sequence[CompiledStep]
    arena_bytes: int
    workspace_bytes: int
    inputs: Sequence[Argument]
    outputs: Sequence[Argument]
    constants: Sequence[Array]
    operands: Array
    description: str


class Build(NamedTuple):
    image: Image
    runner: NativeRunner  # as offsets into the image
    threads: int  # that it was planned for
    graphs: Sequence[GraphRecord]


class LoadedGraph:
    """A record, bound to the `base` of its image. Any number of threads can run it at once."""

    def __init__(self, build: Build, record: GraphRecord, base: int, options: Options) -> None:
        self._record = record
        steps = [step._replace(kernel=base + index(step.kernel)) for step in record.steps]
        runner = NativeRunner(*(base + index(offset) for offset in build.runner))
        program = Program(steps, record.workspace_bytes, runner)
        self._program = with_threads(program, build.threads, options)
        self._bases, self._offsets = record.operands
        self._constants = list(map(address, record.constants))
        self._allocators = [Allocator(*output) for output in record.outputs]

    def __call__(self, arrays: Sequence[Array | None]) -> list[Array]:
        """They are readable, and have the saved shapes and dtypes. None stands for an empty one."""
        inputs = list(map(_laid_out, arrays, self._record.inputs))
        outputs = [allocator.empty() for allocator in self._allocators]
        arena = scratch_pool.take(self._record.arena_bytes + self._program.workspace_bytes)
        bases = [0, arena.address, *map(address, inputs), *map(address, outputs), *self._constants]
        self._program.run((np.array(bases, np.int64)[self._bases] + self._offsets).tobytes())
        scratch_pool.give_back(arena)
        return outputs


def _laid_out(array: Array | None, wanted: Argument) -> Array:
    """A copy, if its strides are not those that the steps were made for."""
    if array is None:
        return np.empty(wanted.shape, wanted.dtype)
    strides = tuple([stride // array.itemsize for stride in array.strides])
    if strides == wanted.strides or (
        significant(wanted.shape, strides) == significant(wanted.shape, wanted.strides)
    ):
        return array
    copy = Allocator(*wanted).empty()
    copy[...] = array
    return copy
