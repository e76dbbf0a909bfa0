"""The cost model for GPUs, in cycles of one multiprocessor.

The rates are round numbers from the specification of an H100. They have not been fitted to
timings: they only order our own tiles, and put the vendor's library ahead of all of them.
"""

from __future__ import annotations

from math import prod

from faltung.gpu.launch import itemsize
from faltung.gpu.target import GpuTarget
from faltung.jit.integers import ceil_div
from faltung.problem.nest import Nest

_PRODUCTS = {"half": 4096, "tf32": 2048, "ieee": 128}  # in a cycle, as are the next three
_CACHED_BYTES = 48
_MEMORY_BYTES = 14
_SCATTERED_ELEMENTS = 8
_STEP_CYCLES, _TASK_CYCLES = 150, 600  # mostly for addresses
LAUNCH_CYCLES = 4000


def floor_cycles(nest: Nest, math: str, target: GpuTarget) -> float:
    """Of any direct summation: its products at the peak, or one pass over its operands."""
    moved = sum(prod(extents) * itemsize(view) for view, extents in nest.operands()[:3])
    return max(nest.multiplications / _PRODUCTS[math], moved / _MEMORY_BYTES) / target.processors


def load_cycles(elements: int, size: int, in_vectors: bool) -> float:
    return elements * size / _CACHED_BYTES if in_vectors else elements / _SCATTERED_ELEMENTS


def task_cycles(steps: int, products: int, loading: float, math: str) -> float:
    """A step forms so many products, while the next one loads."""
    return steps * (max(products / _PRODUCTS[math], loading) + _STEP_CYCLES) + _TASK_CYCLES


def kernel_cycles(tasks: int, each: float, target: GpuTarget) -> float:
    return ceil_div(tasks, target.processors) * each


def copy_cycles(moved_bytes: int, target: GpuTarget) -> float:
    return LAUNCH_CYCLES + 2 * moved_bytes / (_MEMORY_BYTES * target.processors)
