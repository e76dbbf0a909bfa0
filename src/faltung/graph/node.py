"""A node: an operation on earlier nodes, which it names by number. Each has one result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extent, Extents
from faltung.pickles import stored
from faltung.problem.dtypes import numpy_dtype
from faltung.problem.errors import UnsupportedError
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

Inferred = Sequence[Extent | None]  # None for a size that is new, and unknown so far


class Op(ABC):
    """A frozen dataclass. Its fields may hold sizes, which are numbers when it is lowered."""

    is_view = False  # whether its result may be the memory of its input

    @property
    def selects(self) -> bool:
        """Whether it only moves elements, or picks them by their order, so that bytes will do."""
        return self.is_view

    @abstractmethod
    def infer(self, *shapes: Extents) -> Inferred:
        """The result's shape. It runs as the node is added, and again for each size of call."""

    @abstractmethod
    def lower(self, site: Site, *inputs: Placed) -> Placed:
        """Add the steps that compute the result, and say where it is."""

    def products(self, shape: Shape, *shapes: Shape) -> int:
        """The multiply-adds of its direct formula, for a result and inputs of these shapes."""
        return 0

    def fold(self, *arrays: Array) -> Array | None:
        """The result for constant inputs, where NumPy has it without compiling a kernel."""
        return None


@stored("graph.Source")
@dataclass(frozen=True, eq=False)
class Source(Op):
    """An input of the graph, or a constant with its `value`."""

    value: Array | None = None

    def infer(self, *shapes: Extents) -> Inferred:
        raise NotImplementedError("a source is given its shape")

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        assert self.value is not None
        return site.constant(self.value)


@stored("graph.Node")
@dataclass(frozen=True, eq=False)
class Node:
    """`kinds` are the methods of `Graph` that made it: several, once others are fused in.

    A tensor of float16 or bfloat16 has that name as its `half`, and is computed as float32.
    """

    op: Op
    inputs: tuple[int, ...]
    shape: Extents
    dtype: np.dtype[Any]
    name: str
    kinds: tuple[str, ...]
    half: str | None = None

    @property
    def declared(self) -> np.dtype[Any]:
        """The dtype that the graph's user sees."""
        return numpy_dtype(self.half) if self.half else self.dtype

    @property
    def value(self) -> Array | None:
        return self.op.value if isinstance(self.op, Source) else None


@contextmanager
def naming(name: str, kind: str) -> Iterator[None]:
    """Put a node's name on the errors about it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise named(error, name, kind) from None


def named(error: Exception, name: str, kind: str) -> Exception:
    family = next(c for c in (UnsupportedError, TypeError, Exception) if isinstance(error, c))
    return (ValueError if family is Exception else family)(f"node {name!r} ({kind}): {error}")
