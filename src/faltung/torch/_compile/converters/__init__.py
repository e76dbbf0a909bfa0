"""From PyTorch's operations to nodes of a graph, by subject.

A converter takes the graph and then the operation's arguments, under PyTorch's names. It raises
ValueError or TypeError for what it cannot honour, so an argument that it does not list leaves the
operation to PyTorch. Its tensors are all float32 or all float64, and so is its result.
"""

from faltung.torch._compile.converters import (
    arranging,
    convolutions,
    norms,
    pointwise,
    products,
    reductions,
    sizes,
    windows,
)
from faltung.torch._compile.converters.table import CONVERTERS

__all__ = [
    "CONVERTERS",
    "arranging",
    "convolutions",
    "norms",
    "pointwise",
    "products",
    "reductions",
    "sizes",
    "windows",
]
