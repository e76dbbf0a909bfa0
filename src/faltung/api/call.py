"""The path from arrays to machine code that the functions, layers and plans share.

Shapes, strides and dtypes are checked once for each `signature`, and what passed is remembered.
Overlap depends on addresses, so it is checked at every call.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.api.arrays import (
    Allocator,
    Array,
    address,
    coincide,
    element_strides,
    is_tensor,
    overlap,
)
from faltung.api.log import is_verbose, log_call
from faltung.api.packings import pack_weights
from faltung.planner.cache import plan_cache
from faltung.problem import layout
from faltung.problem.activation import Activation
from faltung.problem.dtypes import BYTES, FLOATS, dtype_among, numpy_dtype
from faltung.problem.errors import WorkspaceError
from faltung.problem.geometry import Shape
from faltung.problem.options import Options
from faltung.problem.problem import Problem
from faltung.problem.quantization import Quantization
from faltung.problem.values import lazy
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.system.fork import no_fork

if TYPE_CHECKING:
    from faltung.planner.executable import Executable
    from faltung.planner.planner import Planner

_BYTES_A_CALL, _BYTES_A_PART = 4 << 10, 5 << 10


class Call:
    """A problem and the code chosen for it. It trusts its arrays to fit the problem."""

    def __init__(
        self,
        problem: Problem,
        options: Options,
        executable: Executable,
        assumption: str | None = None,
    ) -> None:
        self.problem, self.options, self.executable = problem, options, executable
        self.assumption = assumption  # what each use warns of
        self._verbose = is_verbose()

    @property
    def nbytes(self) -> int:
        """About what it holds, once it has run."""
        return _BYTES_A_CALL + _BYTES_A_PART * len(self.executable.choices)

    @lazy
    def packing(self) -> Hashable:
        """Equal for two calls if they can share packed weights."""
        problem = self.problem
        stored = problem.dtype_of("w"), problem.device
        weights = problem.w_shape, problem.data_format, problem.groups, stored
        return weights, (nest := problem.nest()).phasing, nest.w.zero, self.executable.packing

    def table(self, quantization: Quantization | None) -> Array | None:
        """The numbers of a quantisation that has the problem's encoding, as kernels read them."""
        return None if quantization is None else quantization._table(*self._table_key)

    def pack(self, w: Array, table: Array | None = None) -> Array:
        return pack_weights(self.executable, address(w), table)

    def run(
        self,
        first: Array,
        second: Array,
        bias: Array | None,
        residual: Array | None,
        out: Array | None,
        workspace: int = 0,
        table: Array | None = None,
    ) -> Array:
        """Compute in `out`, unless there is none or writing it would change an input."""
        if out is None or would_clobber(out, first, second, bias, residual):
            out = self._output.empty()
        self.launch(
            address(first),
            address(second),
            address(out),
            0 if bias is None else address(bias),
            0 if residual is None else address(residual),
            workspace,
            0 if table is None else address(table),
        )
        return out

    def run_for(self, given: Any, *arguments: Any) -> Array:
        """As `run`. If the caller has `given` a tensor, the work comes from PyTorch."""
        if type(given) is not np.ndarray and is_tensor(given):
            return on_pytorchs_team(self.options, self.run, *arguments)
        return self.run(*arguments)

    def launch(self, *addresses: int) -> None:
        """Takes what `Executable.run` does. Short of memory, it turns to a plan that needs less."""
        began = perf_counter() if self._verbose else 0.0
        executable = self.executable
        try:
            executable.run(*addresses)
        except WorkspaceError:
            if not self._retreat_from(executable):
                raise
            return self.launch(*addresses)
        if self._verbose:
            log_call(self.problem, executable.description, perf_counter() - began)
        return None

    def _retreat_from(self, failed: Executable) -> bool:
        problem = self.problem
        smaller = _planning().with_less_workspace(
            failed, problem.nest(), self.options, problem.packed
        )
        if smaller is not None:
            self.executable = smaller
            plan_cache.forget()  # other entries may hold the same plan
        return smaller is not None

    @lazy
    def _output(self) -> Allocator:
        problem = self.problem
        dtype = numpy_dtype(problem.dtype_of("out"))
        return Allocator(problem.result_shape, problem.strides_of("out"), dtype)

    @lazy
    def _table_key(self) -> tuple[int, str, Activation | None]:
        problem = self.problem
        return problem.shape_of("bias")[0], problem.dtype_of("w"), problem.activation


def planner_for(problem: Problem, options: Options) -> Planner:
    planner: Planner = _planning().Planner.of(problem, options)
    return planner


def signature(array: Array | None) -> Hashable:
    """All that checking and planning read of an array."""
    return None if array is None else (array.shape, array.strides, array.dtype, array.device)


def describe(
    first: Array,
    second: Array,
    bias: Array | None,
    residual: Array | None,
    out: Array | None,
    gradient_shape: Shape = (),
    **settings: Any,
) -> Problem:
    """The problem that these arrays pose, given the other keywords of `Problem`."""
    direction = settings.get("direction", "forward")
    leader = "dy" if direction == "dgrad" else "x"
    settings["dtype"] = dtype_among(f"the dtype of {leader}", first.dtype, FLOATS + BYTES)
    if settings["dtype"] in BYTES:
        settings |= {"w_dtype": second.dtype, "residual_dtype": getattr(residual, "dtype", None)}
    x_shape = gradient_shape if direction == "dgrad" else first.shape
    w_shape = gradient_shape if direction == "wgrad" else second.shape
    dense = Problem(x_shape, w_shape, device=first.device, **settings)
    names = (*dense.inputs, "bias", "residual", "out")
    strides = {
        dense.operand_of(name): checked_strides(name, array, dense)
        for name, array in zip(names, (first, second, bias, residual, out), strict=True)
        if array is not None
    }
    strides.setdefault(dense.result, _strides_following(first, dense))
    return dense.laid_out(strides)


def checked_strides(name: str, array: Array, problem: Problem) -> Shape:
    """The significant strides of an argument, whose dtype and shape must be the problem's."""
    shape = problem.shape_of(name)
    check_device(name, array, problem)
    if array.dtype != numpy_dtype(dtype := problem.dtype_of(name)):
        if problem.quantization:
            raise TypeError(
                f"{name} must be {dtype} in this quantised convolution, got {array.dtype}"
            )
        raise TypeError(
            f"{name} has dtype {array.dtype}, but the convolution is in {problem.dtype}; "
            "all arrays must have the same dtype"
        )
    if name == "residual":
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(
                f"residual must broadcast to the output's shape, {shape}, got {array.shape}"
            ) from None
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return layout.significant(shape, element_strides(array))


def check_device(name: str, array: Array, problem: Problem) -> None:
    if array.device != problem.device:
        raise ValueError(
            f"{name} is on {array.device}, but the convolution is on {problem.device}; "
            "all arrays must be on the same device"
        )


@cache
def _planning() -> ModuleType:
    """The engine and LLVM load at the first plan, which keeps importing the package light."""
    with no_fork:  # a child would wait for ever on the half-done import
        from faltung.planner import planner

    return planner


def _strides_following(image: Array, problem: Problem) -> Shape:
    """Those of a new result, in the memory order of an input."""
    axes, batched, shape = problem.image_axes, problem.batched, problem.result_shape
    order = layout.memory_order(image.shape, image.strides, axes, batched)
    if problem.result == "w":
        inner_channels = order[-1] == axes[batched] and problem.data_format == "channels_first"
        order = tuple(range(len(shape)))
        order = layout.channels_innermost(order, batched=True) if inner_channels else order
    return layout.strides_in_order(shape, order)


def would_clobber(
    out: Array, first: Array, second: Array, bias: Array | None, residual: Array | None
) -> bool:
    if overlap(first, out) or overlap(second, out) or overlap(bias, out):
        return True
    return residual is not None and overlap(residual, out) and not coincide(residual, out)
