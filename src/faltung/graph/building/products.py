"""Products of tensors: of matrices, by Einstein's notation, and attention."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import numpy as np

from faltung.graph.building.core import Tensor
from faltung.graph.building.quantizing import Quantizing
from faltung.graph.building.subscripts import Labels, parse_subscripts
from faltung.graph.ops.convolution import MOST_LINEAR_AXES, Convolution
from faltung.graph.ops.matrices import MatMul
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.rows import Softmax
from faltung.graph.sizes import agreed, are_known, derive
from faltung.kernels.softmax import Zeroes
from faltung.pickles import stored
from faltung.problem.checks import flag
from faltung.problem.dtypes import FLOAT32


class Products(Quantizing):
    def matmul(self, a: Any, b: Any, *, name: str | None = None) -> Tensor:
        """a @ b, as in NumPy: (..., M, K) by (..., K, N), in batches that broadcast.

        A vector counts as one row of a or one column of b, which the result then lacks.
        """
        with self._adding("matmul", name):
            a, b = self._tensor(a), self._tensor(b)
            if not a.ndim or not b.ndim:
                raise ValueError(f"both factors must have an axis, got {a.shape} and {b.shape}")
            if b.ndim == 2 and a.ndim <= MOST_LINEAR_AXES and self._is_like_weights(b):
                return self._add(Convolution("linear"), a, self.transpose(b, (1, 0)))
            left = a if a.ndim > 1 else self.reshape(a, (1, *a.shape))
            y = self._add(MatMul(), left, b if b.ndim > 1 else self.reshape(b, (*b.shape, 1)))
            kept = (*y.shape[:-2], *y.shape[-2:-1] * (a.ndim > 1), *y.shape[-1:] * (b.ndim > 1))
            return self._reshaped(y, kept)

    def einsum(self, subscripts: str, *operands: Any, name: str | None = None) -> Tensor:
        """As in NumPy, but without diagonals. It multiplies its operands from left to right."""
        with self._adding("einsum", name):
            tensors = [self._tensor(each) for each in operands]
            terms, wanted = parse_subscripts(subscripts, [each.ndim for each in tensors])
            y, labels = tensors[0], terms[0]
            for done in range(1, len(terms)):
                later = set(wanted).union(*terms[done + 1 :])
                y, labels = self._contracted(y, labels, tensors[done], terms[done], later)
            return self._arranged(*self._summed(y, labels, set(wanted)), wanted)

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        mask: Any = None,
        *,
        scale: float | None = None,
        causal: bool = False,
        grouped: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """softmax(q @ kᵀ * scale + mask) @ v, for q (..., L, D), k (..., S, D) and v (..., S, E).

        The scale is 1 / √D by default. The mask broadcasts with (..., L, S), and a boolean one adds
        -Inf where it is false. A query whose scores are all -Inf gives zeros.

        If it is `causal`, query i sees only the keys up to i. If it is `grouped`, each head of k
        and v, on axis -3, serves several consecutive heads of q.
        """
        with self._adding("attention", name):
            q, k, v = map(self._matrices, "qkv", (q, k, v))
            if flag("grouped", grouped):
                if min(q.ndim, k.ndim, v.ndim) < 3:
                    raise ValueError(f"heads need an axis, got {q.shape}, {k.shape} and {v.shape}")
                heads, groups = (
                    q.shape[-3],
                    agreed("the heads of k and v", (k.shape[-3], v.shape[-3])),
                )
                mask = None if mask is None else self.expand(mask, (heads, 1, 1))
                parts = [x and self._in_groups(x, groups) for x in (q, k, v, mask)]
                y = self.attention(*parts, scale=scale, causal=causal)
                return self.reshape(y, (*y.shape[:-4], heads, *y.shape[-2:]))
            scores = self._scores(q, k, scale)
            if mask is not None:
                mask = self._tensor(mask)
                scores = scores + (self._additive(mask, q.dtype) if mask.dtype == bool else mask)
            return self._add(MatMul(), self._weights(scores, "masked", flag("causal", causal)), v)

    def _weights(self, scores: Tensor, zeroes: Zeroes = None, causal: bool = False) -> Tensor:
        with self._adding("softmax", None):
            return self._add(Softmax(causal=causal, zeroes=zeroes), scores)

    def _additive(self, allowed: Tensor, dtype: np.dtype[Any]) -> Tensor:
        """0 where a boolean mask is true, and -Inf elsewhere."""
        zero = self._borrow(np.zeros((), np.promote_types(dtype, FLOAT32)))
        return self._redeclared(self._where(allowed, zero, -inf), dtype)

    def _scores(self, q: Tensor, k: Tensor, scale: Any) -> Any:
        factor = derive(_usual_scale, q.shape[-1]) if scale is None else scale
        columns = self.transpose(k, (*range(k.ndim - 2), -1, -2))
        with self._adding("matmul", None):
            return self._add(MatMul(), q * factor, columns)

    def _in_groups(self, x: Tensor, groups: Any) -> Tensor:
        return self.reshape(x, (*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:]))

    def _matrices(self, what: str, x: Any) -> Tensor:
        tensor = self._tensor(x)
        if tensor.ndim < 2:
            raise ValueError(f"{what} must have two axes or more, got shape {tensor.shape}")
        return tensor

    def _is_like_weights(self, b: Tensor) -> bool:
        """Whether a linear layer takes this matrix, which it may then pack once."""
        source = self._nodes[b._index]
        while source.op.is_view or isinstance(source.op, Map):
            source = self._nodes[source.inputs[0]]
        return not source.inputs and are_known(b.shape) and 0 not in b.shape

    def _contracted(
        self, a: Tensor, in_a: Labels, b: Tensor, in_b: Labels, later: set[str]
    ) -> tuple[Tensor, Labels]:
        """Their product, summed over the labels that are not needed `later`."""
        a, in_a = self._summed(a, in_a, later | {*in_b})
        b, in_b = self._summed(b, in_b, later | {*in_a})
        of_a, of_b = dict(zip(in_a, a.shape, strict=True)), dict(zip(in_b, b.shape, strict=True))
        batch = [label for label in in_a if label in of_b and label in later]
        summed = [label for label in in_a if label not in later]
        rows = [label for label in in_a if label not in of_b]
        columns = [label for label in in_b if label not in of_a]
        common = {label: _common_extent(of_a[label], of_b[label]) for label in summed}
        a = self._as_matrices(a, in_a, batch, (rows, summed), of_a | common)
        b = self._as_matrices(b, in_b, batch, (summed, columns), of_b | common)
        y = self.matmul(a, b)
        own = (*(of_a[label] for label in rows), *(of_b[label] for label in columns))
        return self._reshaped(y, (*y.shape[:-2], *own)), (*batch, *rows, *columns)

    def _as_matrices(
        self,
        x: Tensor,
        labels: Labels,
        batch: list[str],
        sides: tuple[list[str], list[str]],
        extents: dict[str, Any],
    ) -> Tensor:
        order = (*batch, *sides[0], *sides[1])
        x, whole = self._arranged(x, labels, order), tuple(extents[label] for label in order)
        x = x if x.shape == whole else self.expand(x, whole)
        joined = ([extents[label] for label in side] or [1] for side in sides)
        return self._reshaped(x, (*whole[: len(batch)], *(prod(n[1:], start=n[0]) for n in joined)))

    def _summed(self, x: Tensor, labels: Labels, kept: set[str]) -> tuple[Tensor, Labels]:
        axes = [axis for axis, label in enumerate(labels) if label not in kept]
        return self.sum(x, axes) if axes else x, tuple(label for label in labels if label in kept)

    def _arranged(self, x: Tensor, labels: Labels, order: Labels) -> Tensor:
        return x if labels == order else self.transpose(x, list(map(labels.index, order)))

    def _reshaped(self, x: Tensor, shape: Sequence[Any]) -> Tensor:
        return x if x.shape == tuple(shape) else self.reshape(x, shape)


def _common_extent(first: Any, second: Any) -> Any:
    return first if first == second else derive(_broadcast_extent, first, second)


@stored("graph.broadcast_extent")
def _broadcast_extent(first: int, second: int) -> int:
    return second if first == 1 else first


@stored("graph.usual_scale")
def _usual_scale(depth: int) -> float:
    return float(max(depth, 1) ** -0.5)
