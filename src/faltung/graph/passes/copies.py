"""Concatenations, splits and channel shuffles, rearranged so that they copy less."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from typing import Any, cast

from faltung.graph.node import Node
from faltung.graph.ops.channels import Interleave
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.views import Concat, Reshape, Slice, Transpose
from faltung.graph.passes.convolutions import fuse_epilogue
from faltung.graph.passes.rewriter import Rewriter, Use, applied, applying, joined
from faltung.graph.sizes import are_known

_MOST_INTERLEAVED = 8


def skip_identities(rewriter: Rewriter, node: Node) -> Node | None:
    """Exporters leave slices of everything, and divisions by 1."""
    inputs = tuple(
        rewriter.nodes[i].inputs[0] if _is_identity(rewriter, rewriter.nodes[i]) else i
        for i in node.inputs
    )
    # Rules take a formula's operands to be distinct if its inputs were.
    is_safe = inputs != node.inputs and len(set(inputs)) == len(set(node.inputs))
    return replace(node, inputs=inputs) if is_safe else None


def rejoin_slices(rewriter: Rewriter, node: Node) -> Node | None:
    """A concatenation takes a tensor whole, rather than all of its parts in their order."""
    if not isinstance(node.op, Concat):
        return None
    inputs, axis = list[int](), node.op.axis
    whole, reached, first = None, 0, 0  # what the inputs from the first on cover the start of
    for index in node.inputs:
        source, taken = _sliced(rewriter, index, axis) or (None, range(0))
        if taken.start == 0:
            whole, reached, first = source, 0, len(inputs)
        inputs.append(index)
        if source != whole or taken.start != reached:
            whole = None
        reached = taken.stop
        if whole is not None and reached == rewriter.nodes[whole].shape[axis]:
            inputs[first:] = [whole]
    return replace(node, inputs=tuple(inputs))


def nest_concats(rewriter: Rewriter, node: Node) -> Node | None:
    """One that starts or ends as an earlier one does takes that as a part, and grows in place."""
    if not isinstance(node.op, Concat):
        return None
    inputs, count = node.inputs, 2
    while count < len(inputs):
        if (part := rewriter.earlier(node.op, inputs[:count])) is not None:
            inputs, count = (part, *inputs[count:]), 2
        elif (part := rewriter.earlier(node.op, inputs[-count:])) is not None:
            inputs, count = (*inputs[:-count], part), 2
        else:
            count += 1
    return replace(node, inputs=inputs)


def convolve_slices_apart(rewriter: Rewriter, node: Node) -> Node | None:
    """Each part of a split 1 x 1 convolution gets its own, if one can then be written in place."""
    if not (found := _sliced(rewriter, rewriter.current, 1)):
        return None
    source, taken = found
    conv = rewriter.nodes[source]
    op, constants = conv.op, [rewriter.nodes[index].value for index in conv.inputs[1:]]
    if not isinstance(op, Convolution) or op.kind != "forward" or op.residual or op.bytes:
        return None
    if any(value is None for value in constants) or not _is_better_apart(rewriter, source):
        return None
    parts = [rewriter.constant(each[taken.start : taken.stop], conv) for each in constants]  # type: ignore[index]
    return joined(op, (conv.inputs[0], *parts), conv, node)


def fuse_through_concat(rewriter: Rewriter, node: Node) -> Node | None:
    """An epilogue after a concatenation of convolutions goes into each of them."""
    function, arguments = applied(node)
    for source in filter(rewriter.is_private, node.inputs) if function else ():
        whole = rewriter.nodes[source]
        widths: Any = [rewriter.nodes[part].shape[1:2] for part in whole.inputs]
        if whole.op != Concat(1) or whole.shape != node.shape or not are_known(*widths):
            continue
        others = (rewriter.nodes[i].shape[1 - len(node.shape) :][:1] for i in node.inputs)
        if not (_are_own_convolutions(rewriter, whole.inputs) and are_known(*others)):
            continue
        parts, ends = [], accumulate((width for (width,) in widths), initial=0)
        for part, taken in zip(whole.inputs, pairwise(ends), strict=True):
            own = {i: _channels(rewriter, i, node, taken) for i in node.inputs if i != source}
            moved = (Use(own.get(a, part)) if type(a) is Use else a for a in arguments)
            early = replace(applying(node, function, *moved), shape=rewriter.nodes[part].shape)
            parts.append(fuse_epilogue(rewriter, early))
        if all(parts):
            inputs = tuple(map(rewriter.add_private, filter(None, parts)))
            return replace(whole, inputs=inputs, half=node.half)
    return None


def recognise_shuffle(rewriter: Rewriter, node: Node) -> Node | None:
    """The channels, split into groups and transposed. Each group may be a part of a concat."""
    swapped = rewriter.nodes[node.inputs[0]]
    if not (isinstance(node.op, Reshape) and isinstance(swapped.op, Transpose)):
        return None
    split, axes = rewriter.nodes[swapped.inputs[0]], swapped.op.axes
    if not isinstance(split.op, Reshape) or axes != (0, 2, 1, *range(3, len(axes))):
        return None
    (source,), (batch, groups, size) = split.inputs, cast(Any, split.shape[:3])
    x = rewriter.nodes[source]
    if node.dtype.kind != "f" or node.shape != x.shape or len(x.shape) < 3:
        return None
    if not are_known(groups, size) or x.shape[:2] != (batch, groups * size):
        return None
    if not (size and 1 < groups <= _MOST_INTERLEAVED):
        return None
    widths = [rewriter.nodes[part].shape[1] for part in x.inputs] if x.op == Concat(1) else []
    if widths == [size] * groups and rewriter.is_private(source):
        return joined(Interleave(), x.inputs, x, split, swapped, node)
    part = replace(x, inputs=(source,), shape=(batch, size, *x.shape[2:]), kinds=("slice",))
    slices = (Slice(1, (i * size, (i + 1) * size, None)) for i in range(groups))
    parts = [rewriter.add(replace(part, op=op)) for op in slices]
    return joined(Interleave(), parts, split, swapped, node)


def _are_own_convolutions(rewriter: Rewriter, parts: tuple[int, ...]) -> bool:
    """Whether each is a different layer that nothing else reads, with its channels on axis 1."""
    ops = [rewriter.nodes[part].op for part in set(parts) if rewriter.is_private(part)]
    layers = [op for op in ops if isinstance(op, Convolution) and op.kind == "forward"]
    return sum(not op.bytes for op in layers) == len(parts)


def _channels(rewriter: Rewriter, index: int, reader: Node, taken: tuple[int, int]) -> int:
    """What a node has for some of its reader's channels."""
    node = rewriter.nodes[index]
    axis = len(node.shape) - len(reader.shape) + 1
    if axis < 0 or node.shape[axis] == 1:
        return index
    op, shape = Slice(axis, (*taken, None)), list(node.shape)
    if node.value is not None:
        return rewriter.constant(op.fold(node.value), node)
    shape[axis] = taken[1] - taken[0]
    return rewriter.add(replace(node, op=op, inputs=(index,), shape=(*shape,), kinds=("slice",)))


def _is_identity(rewriter: Rewriter, node: Node) -> bool:
    if len(node.inputs) != 1:
        return False
    op, source, (function, arguments) = node.op, rewriter.nodes[node.inputs[0]], applied(node)
    if (node.shape, node.dtype, node.half) != (source.shape, source.dtype, source.half):
        return False
    if function in ("mul", "div"):
        return type(arguments[1]) is float and arguments[1] == 1
    return isinstance(op, Reshape | Concat) or (isinstance(op, Slice) and op.bounds[2] in (None, 1))


def _sliced(rewriter: Rewriter, index: int | None, axis: int) -> tuple[int, range] | None:
    """The source of a node that takes some neighbours on an axis, and which."""
    if index is None or not isinstance(op := rewriter.nodes[index].op, Slice) or op.axis != axis:
        return None
    (source,) = rewriter.nodes[index].inputs
    extent: Any = rewriter.nodes[source].shape[axis]
    taken = range(extent)[slice(*op.bounds)] if are_known(extent, op) else range(0)
    return (source, taken) if taken and taken.step == 1 else None


def _is_better_apart(rewriter: Rewriter, index: int) -> bool:
    """Whether only slices read a convolution, and reading its input again costs less than a copy.

    Some of those slices may already have become convolutions.
    """
    conv, readers = rewriter.nodes[index], rewriter.readers[index]
    left = [r for r in readers if r is None or index in rewriter.nodes[r].inputs]
    if len(left) < len(readers):
        return True
    w_shape: Any = rewriter.nodes[conv.inputs[1]].shape
    parts = {r: found[1] for r in readers if (found := _sliced(rewriter, r, 1))}
    if len(parts) < len(readers) or prod(w_shape[2:]) > 1 or conv.op.sliding.groups != 1:  # type: ignore[attr-defined]
        return False
    if any(a.stop > b.start for a, b in pairwise(sorted(parts.values(), key=min))):
        return False
    copied = sum(len(taken) for r, taken in parts.items() if _is_concatenated(rewriter, r))
    return 0 < 2 * copied >= w_shape[1] * (len(parts) - 1)


def _is_concatenated(rewriter: Rewriter, index: Any) -> bool:
    readers = (rewriter.nodes[r] for r in rewriter.readers[index] if r is not None)
    return any(isinstance(reader.op, Concat) for reader in readers)
