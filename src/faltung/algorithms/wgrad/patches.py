"""What all schedules of the weight gradient share: dw in patches, and the pixels in shares."""

from __future__ import annotations

from abc import abstractmethod
from math import prod

from faltung.algorithms.accuracy import round_length
from faltung.algorithms.base import LARGEST_WORKSPACE, Request, Schedule
from faltung.algorithms.costs import Counts, Work, add, add_traffic
from faltung.jit.integers import Const, ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.operands import along_either
from faltung.kernels.panels import Reduction, is_channel_major, specialise_weights
from faltung.kernels.patches import Method, Patches
from faltung.kernels.tile import Tile
from faltung.kernels.transformed.wgrad_guard import PatchGuard
from faltung.kernels.wgrad import (
    PatchRepair,
    alone_kernel,
    combining_kernel,
    repairing_kernel,
    shares_kernel,
)
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import changed, lazy

SHARES = (1, 2, 8, 32)  # of the pixels; not by the threads, on which no sum may depend
_FINER_SHARES = (4, 16, 64, 128)
_BLOCKS_A_SHARE = 3


@dataclass(frozen=True)
class PatchSchedule(Schedule):
    """`piece` is the channels and taps of a patch."""

    nest: Nest
    tile: Tile
    piece: Shape
    chunk: int
    block: Shape
    shares: int

    @property
    @abstractmethod
    def method(self) -> Method: ...

    @property
    def guard(self) -> PatchGuard | None:
        return None

    @property
    def needs_density(self) -> int | None:
        """In percent. A patch with fewer nonzeros in x goes straight to the repair."""
        return None

    @property
    def uses_matrix_unit(self) -> bool:
        return False

    @lazy
    def direct(self) -> PatchSchedule | None:
        """Its repair, if it may need one."""
        return None

    @property
    @abstractmethod
    def method_bytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int:
        return max(self.method_bytes, self.direct.method_bytes if self.direct else 0)

    @lazy
    def patches(self) -> Patches:
        rows = Reduction(self.nest.reduction, self.piece, is_channel_major(self._dw_as_weights))
        shares = Const(1) if self.shares == 1 else self.shares
        return Patches(rows, self.chunk, shares, self.tile.depthwise, self.share_size, self.rounds)

    @property
    @abstractmethod
    def blocks(self) -> int:
        """Of all shares."""

    @property
    def additions(self) -> int:
        """To each total, for a block."""
        return 1

    @lazy
    def rounds(self) -> int | None:
        blocks = ceil_div(self.blocks, self.shares)
        length = round_length(blocks * self.additions)
        return length and min(self.blocks // self.shares, ceil_div(blocks * self.additions, length))

    @property
    def own_sums_bytes(self) -> int:
        """At the start of the scratch."""
        return self.sums_bytes * ((self.shares == 1) + bool(self.rounds))

    @property
    def share_size(self) -> int:
        return prod(self.piece) * self.chunk

    @property
    def sums_bytes(self) -> int:
        return self.share_size * self.nest.dtype.itemsize

    @lazy
    def tasks(self) -> int:
        return self.shares * prod(self.patches.grid(self.nest))

    @property
    def shared_bytes(self) -> int:
        return self.tasks * (self.sums_bytes + 8) if self.shares > 1 else 0

    def steps(self, slot: int, offset: int) -> list[Step]:
        dw = specialise_weights(self._dw_as_weights, self.patches.rows)
        nest = changed(self.nest, x=along_either(self.nest.x), w=along_either(self.nest.w), y=dw)
        direct, patches, scratch = self.direct, self.patches, self.scratch_bytes
        repair = direct and PatchRepair(
            direct.patches, direct.method, self.guard, self.needs_density
        )
        summing = self.tasks, scratch, self.uses_matrix_unit
        if self.shares == 1:
            return [Step(alone_kernel, (nest, patches, self.method, repair), *summing)]
        count = self.tasks // self.shares
        steps = [
            Step(shares_kernel, (nest, patches, self.method, self.needs_density), *summing),
            Step(combining_kernel, (nest, patches, repair, False), count),
        ]
        if repair:
            steps += [
                Step(repairing_kernel, (nest, repair), self.tasks, scratch),
                Step(combining_kernel, (nest, patches, None, True), count),
            ]
        return steps

    def finishing_counts(self, target: Target) -> Counts:
        """Without the adding up of shares."""
        vectors = self.tasks * self.sums_bytes / target.vector_bytes
        counts: Counts = {"task": self.tasks, "transpose": vectors / self.shares}
        add(counts, "share", vectors / 2 * (self.shares > 1))
        add_traffic(counts, target, 3 * self.shared_bytes, self.shared_bytes)
        return counts

    def with_combining(self, counts: Counts, target: Target, fixed_cycles: float = 0.0) -> Work:
        """One thread adds up all the shares of a patch."""
        vectors = self.shares * self.sums_bytes / target.vector_bytes * (self.shares > 1)
        patches = self.tasks // self.shares
        return Work(self.tasks, counts, patches, {"share": vectors / 2}, fixed_cycles)

    @property
    def _dw_as_weights(self) -> Nest:
        return changed(self.nest, w=self.nest.y)


def share_counts(request: Request) -> tuple[int, ...]:
    """A deterministic plan has the same on any threads, and so needs those for many."""
    finest = tuple(sorted(SHARES + _FINER_SHARES))
    return finest if request.deterministic else request.sizes(SHARES, _FINER_SHARES)


def enough_shares(
    nest: Nest, tasks: int, threads: int, inputs: int, outputs: int, pixels: int
) -> int:
    """The fewest that give each thread some tasks, on patches and blocks of these sizes."""
    patches = nest.groups * ceil_div(nest.inputs, inputs) * ceil_div(nest.outputs, outputs)
    blocks = ceil_div(prod(nest.pixels), pixels)
    enough = 1
    for shares in SHARES:
        # Idle threads are worth any cut; evening out their loads only one into long shares.
        idle = enough * patches < threads
        uneven = enough * patches < tasks * threads
        if can_share(nest, blocks if idle else uneven * blocks // _BLOCKS_A_SHARE, shares):
            enough = shares
    return enough


def can_share(nest: Nest, blocks: int, shares: int) -> bool:
    weights = nest.groups * nest.outputs * prod(nest.reduction) * nest.dtype.itemsize
    return shares == 1 or (shares <= blocks and shares * weights <= LARGEST_WORKSPACE)
