"""Sizes that are known only once a graph is called, and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from math import prod
from typing import Any

from faltung.pickles import stored
from faltung.problem.geometry import SIZE_LIMIT
from faltung.problem.nest import Shape
from faltung.problem.values import changed


def _operator(function: Callable[[Any, Any], Any], flipped: bool = False) -> Any:
    return lambda self, other: derive(function, *(self, other)[:: -1 if flipped else 1])


@stored("graph.Size")
class Size:
    """The extent of an axis that varies between calls, or a number that is computed from such.

    Take it from a tensor's `shape`, and combine it with numbers by + - * / // and %.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        nodes: frozenset[int],
        name: str = "?",
    ) -> None:
        """Without arguments, the function takes the shape of the one node."""
        self._function, self._arguments, self._nodes, self._name = function, arguments, nodes, name

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, flipped=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, flipped=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, flipped=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, flipped=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, flipped=True)
    __floordiv__ = _operator(operator.floordiv)
    __rfloordiv__ = _operator(operator.floordiv, flipped=True)

    def __neg__(self) -> Any:
        return derive(operator.neg, self)

    def __bool__(self) -> bool:
        raise TypeError("this size is not known until the graph is called")

    def __repr__(self) -> str:
        return self._name


Extent = int | Size
Extents = tuple[Extent, ...]


def extent_of(node: int, axis: int, name: str = "?") -> Size:
    return Size(operator.itemgetter(axis), (), frozenset([node]), name)


def derive(function: Callable[..., Any], *arguments: Any) -> Any:
    """function(*arguments): at once if all are known, and otherwise as a Size."""
    nodes = frozenset(nodes_behind(arguments))
    if not nodes:
        return function(*arguments)
    return Size(function, arguments, nodes)


def are_known(*values: Any) -> bool:
    return not _sizes_in(values)


def nodes_behind(value: Any) -> Iterator[int]:
    """Those whose shapes decide the sizes in a tree of tuples and dataclasses."""
    for size in _sizes_in(value):
        yield from size._nodes


class Shapes(dict[int, Shape]):
    """Those of the nodes in one call. It remembers the sizes that are resolved with it."""

    def __init__(self, shapes: Mapping[int, Shape]) -> None:
        super().__init__(shapes)
        self.numbers: dict[Size, Any] = {}


def resolve(value: Any, shapes: Mapping[int, Shape]) -> Any:
    """The same tree with numbers for sizes."""
    # Each size once, and without recursion: in a deep network, each is made of earlier ones.
    numbers = shapes.numbers if isinstance(shapes, Shapes) else {}
    waiting = _sizes_in(value)
    while waiting:
        size = waiting.pop()
        if size in numbers:
            continue
        if not size._arguments:
            numbers[size] = size._function(shapes[min(size._nodes)])
        elif missing := [each for each in _sizes_in(size._arguments) if each not in numbers]:
            waiting += [size, *missing]
        else:
            numbers[size] = size._function(*_substituted(size._arguments, numbers))
    return _substituted(value, numbers)


def _sizes_in(value: Any) -> list[Size]:
    sizes, waiting = [], [value]
    for each in waiting:
        if (kind := type(each)) is Size:
            sizes.append(each)
        elif kind is tuple:
            waiting += each
        elif kind is not int and hasattr(each, "__dataclass_fields__"):
            waiting += vars(each).values()
    return sizes


def _substituted(value: Any, numbers: Mapping[Size, Any]) -> Any:
    if type(value) is Size:
        return numbers[value]
    if type(value) is tuple:
        return tuple([_substituted(child, numbers) for child in value])
    if is_dataclass(value):
        return changed(value, **{k: _substituted(v, numbers) for k, v in vars(value).items()})
    return value


def checked_shape(extents: Sequence[Any]) -> Shape:
    """Arithmetic on sizes can give anything, and kernels must not see it."""
    shape = tuple(extents)
    if any(extent.__class__ is not int for extent in shape):
        raise TypeError(f"sizes must be integers, got {shape}; divide them with //")
    if prod(filter(None, shape)) >= SIZE_LIMIT:
        raise ValueError(f"shape {shape} is too large for 64-bit offsets")
    return shape


def agreed(what: str, extents: Sequence[Extent]) -> Extent:
    """The extent that all must have."""
    known = _distinct(extent for extent in extents if type(extent) is not Size)
    if len(known) > 1:
        raise ValueError(f"{what} must agree, got {' and '.join(map(str, extents))}")
    return known.pop() if known else extents[0]


def broadcast(*shapes: Extents) -> tuple[Extent | None, ...]:
    """None stands for a size that could be either of two."""
    if len(_distinct(shapes)) == 1:
        return shapes[0]
    rank, extents = max(map(len, shapes)), list[Extent | None]()
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = _distinct(extent for extent in column if extent != 1)
        known = [extent for extent in distinct if type(extent) is not Size]
        if len(known) > 1:
            raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        extents.append(
            known[0] if known else None if len(distinct) > 1 else next(iter(distinct), 1)
        )
    return tuple(extents)


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Without a set, since a traced size has no hash."""
    found: list[Any] = []
    for value in values:
        if value not in found:
            found.append(value)
    return found
