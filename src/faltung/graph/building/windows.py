"""Pooling and resizing, of (N, C, *spatial) with one to three spatial axes."""

from __future__ import annotations

from numbers import Real
from typing import Any

from faltung.graph.building.arithmetic import Arithmetic
from faltung.graph.building.arranging import image_shape
from faltung.graph.building.core import Tensor, checked_extents
from faltung.graph.ops.coordinates import COORDINATES, PYTORCH_NEAREST, ROUNDINGS
from faltung.graph.ops.stencils import WIDTHS, AdaptivePool, Pool, Resize
from faltung.graph.sizes import Size
from faltung.problem.checks import choice, integers, is_sequence
from faltung.problem.geometry import Padding, PerAxis, make_geometry


class Windows(Arithmetic):
    def max_pool(
        self,
        x: Any,
        kernel: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Of (N, C, *spatial), with the paddings of `conv`. The stride defaults to the kernel."""
        with self._adding("max_pool", name):
            return self._pool("max", x, kernel, (stride, padding, dilation), ceil_mode, False)

    def avg_pool(
        self,
        x: Any,
        kernel: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        name: str | None = None,
    ) -> Tensor:
        """As `max_pool`, of (N, C, *spatial). With `count_include_pad`, padding counts as zeros."""
        with self._adding("avg_pool", name):
            return self._pool(
                "mean", x, kernel, (stride, padding, dilation), ceil_mode, count_include_pad
            )

    def adaptive_avg_pool(self, x: Any, sizes: Any = 1, *, name: str | None = None) -> Tensor:
        """(N, C, *spatial) to (N, C, *sizes), as PyTorch's. A size of 1 is global pooling."""
        with self._adding("adaptive_avg_pool", name):
            return self._adaptive_pool("mean", x, sizes)

    def adaptive_max_pool(self, x: Any, sizes: Any = 1, *, name: str | None = None) -> Tensor:
        """(N, C, *spatial) to (N, C, *sizes), as `adaptive_avg_pool`."""
        with self._adding("adaptive_max_pool", name):
            return self._adaptive_pool("max", x, sizes)

    def resize(
        self,
        x: Any,
        sizes: Any = None,
        *,
        scales: Any = None,
        mode: str = "nearest",
        coordinates: str | None = None,
        rounding: str = "floor",
        cubic_coefficient: float = -0.75,
        name: str | None = None,
    ) -> Tensor:
        """(N, C, *spatial) to (N, C, *sizes), or by scales. Given both, scales place the outputs.

        mode: "nearest", "linear" or "cubic".
        coordinates: ONNX's "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric",
            "align_corners" or "asymmetric". The default is PyTorch's: the last for "nearest",
            and otherwise the first.
        rounding: for "nearest": "floor", "ceil", "round_prefer_floor" or "round_prefer_ceil".
        """
        with self._adding("resize", name):
            coordinates = coordinates or ("asymmetric" if mode == "nearest" else "half_pixel")
            is_pytorchs = mode == "nearest" and (coordinates, rounding) in PYTORCH_NEAREST.values()
            method = mode, coordinates, rounding, cubic_coefficient
            return self._resize(x, sizes, scales, *method, "pytorch" if is_pytorchs else "float64")

    def _resize(
        self,
        x: Any,
        sizes: Any,
        scales: Any,
        mode: str,
        coordinates: str,
        rounding: str,
        cubic_coefficient: float,
        arithmetic: str,
    ) -> Tensor:
        """A front end names the arithmetic in which its host places the outputs."""
        x = self._tensor(x)
        rank = len(image_shape(x)) - 2
        if sizes is None and scales is None:
            raise ValueError("sizes or scales must be given")
        resize = Resize(
            None if sizes is None else checked_extents("sizes", sizes, rank),
            None if scales is None else _checked_scales(scales, rank),
            choice("mode", mode, WIDTHS),
            choice("coordinates", coordinates, COORDINATES),
            choice("rounding", rounding, ROUNDINGS),
            float(cubic_coefficient),
            arithmetic,
        )
        return self._add(resize, x)

    def _pool(
        self,
        kind: str,
        x: Any,
        kernel: PerAxis,
        sliding: tuple[Any, ...],
        ceil_mode: bool,
        count_padding: bool,
        overhang: str | None = None,
    ) -> Tensor:
        x, (stride, *rest) = self._tensor(x), sliding
        taps = integers("kernel", checked_extents("kernel", kernel, len(image_shape(x)) - 2), 1)
        window = make_geometry((1, 1, *taps), taps if stride is None else stride, *rest)
        return self._add(Pool(kind, window, bool(ceil_mode), bool(count_padding), overhang), x)

    def _adaptive_pool(self, kind: str, x: Any, sizes: Any) -> Tensor:
        x = self._tensor(x)
        sizes = checked_extents("sizes", sizes, len(image_shape(x)) - 2)
        if set(sizes) == {1}:
            pooled: Tensor = getattr(self, kind)(x, range(2, x.ndim), keepdims=True)
            return pooled
        return self._add(AdaptivePool(kind, sizes), x)


def _checked_scales(scales: Any, rank: int) -> tuple[Any, ...]:
    given = list(scales) if is_sequence(scales) else [scales] * rank
    if len(given) != rank or not all(isinstance(scale, Size | Real) for scale in given):
        raise ValueError(f"scales must be a number, or {rank} of them, got {scales!r}")
    return tuple(scale if isinstance(scale, Size) else float(scale) for scale in given)
