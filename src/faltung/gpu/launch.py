"""A kernel with all its arguments but the addresses, and its translation into Triton's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from faltung.gpu.arguments import VECTOR, Aligned, KernelForm
from faltung.gpu.target import GpuTarget
from faltung.problem.nest import View

ALIGNMENT = 16  # bytes
_ELEMENTS = {"float32": ("fp32", 4), "float16": ("fp16", 2), "bfloat16": ("bf16", 2)}

Path = tuple[int, ...]


class GpuPointer(NamedTuple):
    """So many bytes into an operand. `element` is Triton's name for the dtype."""

    slot: int
    offset: int
    element: str

    @classmethod
    def to(cls, view: View | None) -> GpuPointer | None:
        if view is None:
            return None
        element, size = _ELEMENTS[dtype_of(view)]
        return cls(view.slot, view.offset * size, element)


def dtype_of(view: View) -> str:
    return view.dtype or "float32"


def itemsize(view: View) -> int:
    return _ELEMENTS[dtype_of(view)][1]


class Variant(NamedTuple):
    """All that machine code depends on. `aligned` are the arguments that vectors divide."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[Path, Any], ...]
    aligned: tuple[tuple[Path, int], ...]
    warps: int
    stages: int


@dataclass(frozen=True)
class GpuLaunch:
    """`kernel(*pointers, sizes, form)` for each of so many tasks."""

    kernel: Any
    tasks: int
    pointers: tuple[GpuPointer | None, ...]
    sizes: tuple[Any, ...]
    form: KernelForm
    warps: int
    stages: int = 1

    def addresses(self, operands: Sequence[int]) -> list[int | None]:
        """Of its pointers, from those of the operands."""
        return [pointer and operands[pointer.slot] + pointer.offset for pointer in self.pointers]

    def variant(self, aligned: bool = True) -> Variant:
        """`aligned` says whether all of its addresses are."""
        arguments = *self.pointers, self.sizes, self.form
        leaves = list(_leaves(arguments))
        divisors = {Aligned: VECTOR, GpuPointer: ALIGNMENT * aligned}
        return Variant(
            self.kernel,
            _type_of(arguments, self.form.wide),
            tuple((path, leaf) for path, leaf in leaves if _is_constant(leaf)),
            tuple((path, n) for path, leaf in leaves if leaf and (n := divisors.get(type(leaf)))),
            self.warps,
            self.stages,
        )


@cache
def compiled(variant: Variant, target: GpuTarget) -> Any:
    """Needs no GPU. Triton keeps the machine code on disk, and loads it at the first launch."""
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, variant.types, strict=True)),
        {path: _as_constant(value) for path, value in variant.constants},
        {path: [["tt.divisibility", divisor]] for path, divisor in variant.aligned},
    )
    machine = GPUTarget(target.backend, target.architecture, target.warp_size)
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    return triton.compile(source, machine, options)


def _as_constant(value: Any) -> Any:
    """Triton takes a number or a name for a constant only where it comes as an argument itself."""
    if not isinstance(value, KernelForm):
        return value
    plain = {name: field for name, field in vars(value).items() if type(field) in (int, str)}
    return replace(value, **{name: tl.constexpr(field) for name, field in plain.items()})


def _is_branch(value: object) -> bool:
    return isinstance(value, tuple) and not isinstance(value, GpuPointer)


def _is_constant(value: object) -> bool:
    """Axes that a layer lacks, and strides of 1, cost nothing once the compiler knows them."""
    return (
        value is None
        or isinstance(value, KernelForm)
        or (isinstance(value, int) and value in (0, 1))
    )


def _leaves(tree: tuple[Any, ...], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for index, value in enumerate(tree):
        if _is_branch(value):
            yield from _leaves(value, (*path, index))
        else:
            yield (*path, index), value


def _type_of(value: Any, wide: bool) -> Any:
    if _is_branch(value):
        types = [_type_of(entry, wide) for entry in value]
        return value._make(types) if hasattr(value, "_make") else tuple(types)
    if _is_constant(value):
        return "constexpr"
    if isinstance(value, GpuPointer):
        return f"*{value.element}"
    return "fp32" if isinstance(value, float) else "i64" if wide else "i32"
