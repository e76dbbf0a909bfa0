"""Inputs, constants, and the adding of nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from faltung.api.arrays import Array, readable
from faltung.graph.node import Node, Op, Source, naming
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.tables import Table
from faltung.graph.ops.views import Concat
from faltung.graph.sizes import Extent, Extents, Size, are_known, checked_shape, extent_of
from faltung.pickles import stored
from faltung.problem.checks import integer, is_sequence
from faltung.problem.derivation import derived
from faltung.problem.dtypes import BYTES, FLOAT32, FLOATS, HALVES, dtype_among, name_of, numpy_dtype
from faltung.problem.formula import COPY, Term, operand
from faltung.problem.limits import MOST_NODES

INTEGERS = (*BYTES, "uint16", "int16", "uint32", "int32", "int64")
_DTYPES = (*FLOATS, *INTEGERS, "bool")


def _operator(function: str, flipped: bool = False) -> Callable[..., Tensor]:
    def apply(self: Tensor, *others: Any) -> Tensor:
        return self._graph._pointwise(function, None, *(self, *others)[:: -1 if flipped else 1])

    return apply


@stored("graph.Tensor")
class Tensor:
    """The result of a node. It has no values and, once compiled, perhaps no memory.

    + - * / ** and abs add nodes, with tensors, arrays and numbers.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, graph: Core, index: int) -> None:
        self._graph, self._index = graph, index

    @property
    def shape(self) -> Extents:
        """An integer for each axis, or a size that varies. Nodes take those as arguments too."""
        return self._graph._nodes[self._index].shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self._graph._nodes[self._index].declared

    @property
    def name(self) -> str:
        """That of its node, as errors and reports give it."""
        return self._graph._nodes[self._index].name

    __add__, __radd__ = _operator("add"), _operator("add", flipped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", flipped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", flipped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", flipped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", flipped=True)
    __neg__, __abs__ = _operator("neg"), _operator("abs")

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}, {self.dtype}{list(self.shape)}>"


class Core:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._inputs: list[int] = []
        self._named_sizes: dict[str, Size] = {}
        self._counts = Counter[str]()
        self._current: tuple[str, str] | None = None

    def input(self, name: str, shape: Sequence[int | str | None], dtype: Any = "float32") -> Tensor:
        """An argument of the compiled graph, which takes them in this order or by name.

        An axis whose size varies between calls is None, or a name such as "batch". Axes that
        share a name must have the same size.
        """
        if not isinstance(name, str) or not is_sequence(shape):
            raise TypeError(f"an input takes a name and then a shape, got {name!r} and {shape!r}")
        with self._adding("input", name):
            if any(self._nodes[other].name == name for other in self._inputs):
                raise ValueError("the graph has an input of this name already")
            dtype = numpy_dtype(dtype_among("dtype", dtype, _DTYPES))
            sizes = [
                n if n is None or isinstance(n, str) else integer("each size", n, 0) for n in shape
            ]
            for axis, size in enumerate(sizes):
                if isinstance(size, str):
                    self._named_sizes.setdefault(size, extent_of(len(self._nodes), axis, size))
            extents = [self._named_sizes[n] if isinstance(n, str) else n for n in sizes]
            self._inputs.append(len(self._nodes))
            return self._append(Source(), (), extents, dtype)

    def constant(self, value: Any, *, name: str | None = None) -> Tensor:
        """A snapshot of an array. An array that is given in a tensor's place becomes one too."""
        with self._adding("constant", name):
            value = np.asarray(value) if isinstance(value, np.generic) else value
            return self._borrow(np.array(readable("a constant", value)))

    def _borrow(self, array: Array, name: str | None = None) -> Tensor:
        """A constant without the copy, for an aligned array that nobody will change."""
        with self._adding("constant", name):
            dtype_among("the dtype of a constant", array.dtype, _DTYPES)
            value = derived(np.asarray, array, FLOAT32) if name_of(array.dtype) in HALVES else array
            return self._append(Source(value), (), array.shape, array.dtype)

    def _redeclared(self, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
        """From one of float32, float16 and bfloat16 to another. It permits rounding, no more."""
        if x.dtype == dtype:
            return x
        with self._adding("cast", None):
            node = self._nodes[x._index]
            op, inputs = (Map(COPY), (x._index,)) if node.value is None else (node.op, ())
            return self._append(op, inputs, x.shape, dtype)

    def _table(self, values: Any, shape: Extents, dtype: Any) -> Tensor:
        """An array that is derived from sizes: once for each size of call, if any varies."""
        if are_known(values):
            return self._borrow(np.asarray(values, dtype))
        with self._adding("table", None):
            dtype = numpy_dtype(dtype_among("the dtype of a constant", dtype, _DTYPES))
            return self._append(Table(values, shape), (), shape, dtype)

    @contextmanager
    def _adding(self, kind: str, name: str | None) -> Iterator[None]:
        """All nodes that one method adds, and its errors, go by one name."""
        if self._current:
            yield
            return
        self._counts[kind] += 1
        name = name or f"{kind}{self._counts[kind]}"
        with self._calling(kind, name), naming(name, kind):
            yield

    @contextmanager
    def _calling(self, kind: str, name: str) -> Iterator[None]:
        """As `_adding`, but errors keep their words."""
        self._current = name, kind
        try:
            yield
        finally:
            self._current = None

    @contextmanager
    def _declaring(self, dtype: np.dtype[Any]) -> Iterator[None]:
        """If this is a half, the float32 nodes that are added within become tensors of it."""
        first = len(self._nodes)
        yield
        for index, node in enumerate(self._nodes[first:], first):
            if name_of(dtype) in HALVES and node.dtype == FLOAT32:
                self._nodes[index] = replace(node, half=name_of(dtype))

    def _add(self, op: Op, *inputs: Any) -> Tensor:
        tensors = [self._tensor(each) for each in inputs]
        if len(dtypes := {name_of(tensor.dtype) for tensor in tensors}) > 1:
            raise TypeError(f"all operands must have one dtype, got {' and '.join(sorted(dtypes))}")
        if name_of(tensors[0].dtype) not in FLOATS and not (op.is_view or isinstance(op, Concat)):
            allowed = FLOATS + BYTES * op.selects
            dtype_among("the dtype, unless it is dequantised first,", tensors[0].dtype, allowed)
        shape = op.infer(*(tensor.shape for tensor in tensors))
        return self._append(op, tuple(tensor._index for tensor in tensors), shape, tensors[0].dtype)

    def _append(
        self, op: Op, inputs: tuple[int, ...], shape: Sequence[Extent | None], dtype: np.dtype[Any]
    ) -> Tensor:
        assert self._current
        index, (name, kind) = len(self._nodes), self._current
        if index >= MOST_NODES:
            raise ValueError(f"the graph is too large: the limit is {MOST_NODES} nodes")
        extents = tuple(extent_of(index, axis) if n is None else n for axis, n in enumerate(shape))
        if are_known(extents):
            checked_shape(extents)
        half = name_of(dtype) if name_of(dtype) in HALVES else None
        self._nodes.append(
            Node(op, inputs, extents, FLOAT32 if half else dtype, name, (kind,), half)
        )
        return Tensor(self, index)

    def _pointwise(self, function: Any, name: str | None, *arguments: Any) -> Tensor:
        with self._adding(function if isinstance(function, str) else function.kind, name):
            tensors: list[Tensor] = []
            wired: list[Any] = []
            for argument in arguments:
                if isinstance(argument, Real | Size):
                    wired.append(argument if isinstance(argument, Size) else float(argument))
                else:
                    wired.append(operand(len(tensors)))
                    tensors.append(argument)
            if not tensors:
                raise TypeError(f"at least one operand must be a tensor, got {arguments}")
            return self._add(Map((Term(function, tuple(wired)),)), *tensors)

    def _tensor(self, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return self.constant(value)
        if value._graph is not self:
            raise ValueError(f"{value!r} belongs to another graph")
        return value


def checked_axis(axis: Any, rank: int) -> int:
    number = integer("axis", axis)
    if not -rank <= number < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1}, got {number}")
    return number % rank


def checked_extent(name: str, value: Any) -> Extent:
    return value if isinstance(value, Size) else integer(name, value)


def checked_extents(name: str, values: Any, count: int | None = None) -> Extents:
    """With a `count`, a single size stands for so many."""
    if not is_sequence(values):
        values = [values] * (count or 1)
    if count not in (None, len(values)):
        raise ValueError(f"{name} must have {count} entries, got {values!r}")
    return tuple(checked_extent(f"each entry of {name}", value) for value in values)
