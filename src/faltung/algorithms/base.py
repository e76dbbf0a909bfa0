"""What the planner knows of an algorithm."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from faltung.algorithms.costs import Work
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape

LARGEST_WORKSPACE = 8 << 20  # of scratch for each thread, and of what steps share; weights aside
FEW_THREADS = 4  # likely settings suit so many. For more, the planner turns their knobs.

Setting = tuple[Any, ...]  # a value for each knob of a family
USUAL = "usual"  # a knob's value that leaves it to the family. A configuration does not name it.


class Surroundings(NamedTuple):
    """What a graph knows of a layer's calls."""

    in_graph: bool = False  # its layers share one workspace
    cold: bool = False  # other layers will have pushed its packed weights out of the caches
    rectified: bool = False  # x comes from a ReLU


ALONE = Surroundings()


@dataclass(frozen=True)
class Request:
    """The terms on which schedules are offered.

    With `raw_weights`, schedules that pack as they go are of interest too. With `deterministic`,
    every `arithmetic` on offer for one sample is on offer for any batch and strides.
    """

    target: Target
    threads: int
    raw_weights: bool
    strict: bool
    deterministic: bool
    forced: bool  # no other algorithm competes
    thorough: bool  # offer families that have no likely setting too
    family: str | None = None  # the only one of interest, so others need not be offered
    tf32: bool = False  # float32 operands may be cut to it
    limits_workspace: bool = False
    bfloat16: bool = False  # float32 factors may be rounded to it
    surroundings: Surroundings = ALONE
    trusts: Callable[[str], bool] = lambda _: True  # a form of product; asking may run its trial

    def sizes(self, usual: tuple[int, ...], finer: tuple[int, ...]) -> tuple[int, ...]:
        """A knob's values. Many threads need more of them, to get a whole number of tasks each."""
        return tuple(sorted(usual + finer)) if self.threads > FEW_THREADS else usual

    @property
    def promises_no_workspace(self) -> bool:
        """For a 1 x 1 on channels-last data."""
        return not (self.raw_weights or self.surroundings.in_graph)


class Blocks(NamedTuple):
    """A result's pixels and channels, and the box of pixels that a task finishes."""

    pixels: Shape
    block: Shape
    channels: int


class Schedule(ABC):
    """One way to compute a nest: a frozen dataclass, which compiles nothing."""

    math = "ieee"  # how products are formed: here, at the full precision of the dtype
    form: str | None = None  # of its products, if they must pass a trial on each CPU
    notes: tuple[str, ...] = ()  # where its results differ from plain summation's
    grows_with_kernel = False  # its workspace does, and may then exceed LARGEST_WORKSPACE

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    @abstractmethod
    def arithmetic(self) -> Hashable:
        """Schedules of one algorithm that agree in this give the same bits."""

    @property
    def identity(self) -> Hashable:
        """Equal for the settings that come to the same schedule of one nest."""
        fields = self.__dataclass_fields__  # type: ignore[attr-defined]
        return type(self), *[getattr(self, name) for name in fields if name != "nest"]

    @abstractmethod
    def work(self, target: Target) -> Work: ...

    @abstractmethod
    def steps(self, slot: int, offset: int) -> list[Step]:
        """Compute the nest. A packing, if one is read, is so many elements into this operand."""

    @property
    def finishes(self) -> Blocks | None:
        """If its last step can take a census as a further argument, and run it after each task."""
        return None

    @property
    def scratch_bytes(self) -> int:
        """For each thread, in any step."""
        return 0

    @property
    def shared_bytes(self) -> int:
        """For what one step hands to the next: first in the workspace, after a packing there."""
        return 0

    # The defaults from here on suit a schedule that has no weights to pack.

    @property
    def reads_packing(self) -> bool:
        """Whether it needs all weights packed beforehand. Otherwise it packs as it goes."""
        return False

    @property
    def packing(self) -> Hashable:
        """Schedules of one layer that agree in this can share packed weights."""
        return None

    @property
    def packed_bytes(self) -> int:
        return 0

    @property
    def steering_bytes(self) -> int:
        """At the end of a packing: those that decide what is done, and so how long it takes."""
        return 0

    def with_packed_weights(self) -> Schedule:
        return self

    def packing_work(self, target: Target) -> Work:
        return Work(0, {})

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        return []

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        """What follows the packing steps where their result is kept for many calls."""
        return []

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        """Compute the nest from the same packing, with no workspace."""
        return self.steps(slot, offset)


class Family(NamedTuple):
    """Schedules that differ in a few knobs.

    A knob is a limit or a mode, never an extent, so a setting that was measured at one image size
    serves another. `build` returns None for a setting that does not suit this nest. The cost model
    ranks the `likely` settings alone, which keeps a plan cheap; a measured search tries the rest.
    """

    name: str
    build: Callable[..., Schedule | None]
    knobs: Mapping[str, Sequence[Any]]
    likely: Sequence[Setting]
    floor: float = 0.0  # the cycles of its multiplications alone, which may rule it out unpriced


def last_resort(build: Callable[[], Schedule]) -> Family:
    """The schedule that serves any nest and books no workspace."""
    return Family("frugal", build, {}, ())


class Algorithm(Protocol):
    name: str  # stored with tuning results, as are the names of families and knobs
    kinds: tuple[str, ...]  # of the nests that it serves

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        """Offer at least one family, or raise UnsupportedError with the reason."""
