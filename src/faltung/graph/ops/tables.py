"""A constant that depends on the size of the call."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.graph.node import Inferred, Op
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents
from faltung.pickles import stored
from faltung.problem.frozen import dataclass


@stored("graph.Table")
@dataclass(frozen=True)
class Table(Op):
    """It has no inputs. `values` is a `Size` that stands for a whole array."""

    values: Any
    shape: Extents

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Table and np.array_equal(self.values, other.values))

    def __hash__(self) -> int:
        return hash(self.shape)

    def infer(self, *shapes: Extents) -> Inferred:
        if isinstance(self.values, np.ndarray) and self.values.shape != self.shape:
            raise ValueError(f"it must have shape {self.shape}, got {self.values.shape}")
        return self.shape

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        distinct = self.values[tuple(slice(None if step else 1) for step in self.values.strides)]
        return site.table(np.array(distinct, site.dtype)).broadcast(site.shape)
