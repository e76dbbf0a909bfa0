"""Softmax and attention, put together from the nodes that spell them out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from faltung.graph.node import Node
from faltung.graph.ops.attention import Attention
from faltung.graph.ops.matrices import MatMul
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.rows import Softmax
from faltung.graph.ops.views import Broadcast, Reshape, Transpose
from faltung.graph.passes.formulas import rewired
from faltung.graph.passes.rewriter import Rewriter, Use, applied, joined
from faltung.problem.formula import COPY, is_typed, operand

_SMALLEST_SCALE = 2.0**-12  # that may move from one factor to the other without an underflow


def recognise_softmax(rewriter: Rewriter, node: Node) -> Node | None:
    """exp(x - max(x)) over its sum, where a kernel of its own may beat fusing with what follows."""
    function, arguments = applied(node)
    if function not in ("mul", "div") or not all(type(a) is Use for a in arguments):
        return None
    powers, total = arguments
    if function == "mul":
        one, total = rewriter.match(total, "div") or (None, None)
        if type(one) is not float or one != 1:
            return None
    axis = _axis_of(rewriter, total, "sum", powers)
    function, exponent = applied(rewriter.nodes[powers])
    if axis is None or function != "exp" or len(set(rewriter.readers[powers])) > 2:
        return None
    x, greatest = rewriter.match(exponent[0], "sub") or (None, None)
    if type(x) is not Use or _axis_of(rewriter, greatest, "max", x) != axis:
        return None
    length = node.shape[axis]
    is_row = axis == -1 and (type(length) is not int or length in Softmax.LENGTHS)
    if not (is_row or _is_a_factor(rewriter, rewriter.current)):
        return None
    return replace(node, op=Softmax(axis), inputs=(int(x),))


def fuse_zeroing(rewriter: Rewriter, node: Node) -> Node | None:
    """where(isnan(weights), 0, weights), by which PyTorch's exporters serve masked rows."""
    function, arguments = applied(node)
    if function != "where" or type(arguments[2]) is not Use or repr(arguments[1]) != "0.0":
        return None
    index, weights = arguments[2], rewriter.nodes[arguments[2]]
    compared = rewriter.match((rewriter.match(arguments[0], "not") or [None])[0], "equal") or []
    if [a for a in compared if type(a) is Use] != [index, index]:
        return None
    if not isinstance(weights.op, Softmax) or len(set(rewriter.readers[index])) > 2:
        return None
    return joined(replace(weights.op, zeroes="undefined"), weights.inputs, weights, node)


def fuse_scores(rewriter: Rewriter, node: Node) -> Node | None:
    """The formula before a softmax becomes its own."""
    if not isinstance(node.op, Softmax) or node.op.formula != COPY:
        return None
    scores = rewriter.nodes[node.inputs[0]]
    if not isinstance(scores.op, Map) or not rewriter.is_private(node.inputs[0]):
        return None
    dtypes = {rewriter.nodes[source].dtype.name for source in scores.inputs}
    if is_typed(scores.op.formula) or not dtypes <= {node.dtype.name, "bool"}:
        return None
    op = replace(node.op, formula=scores.op.formula)
    return joined(op, scores.inputs, scores, node, name=node.name)


def fuse_attention(rewriter: Rewriter, node: Node) -> Node | None:
    """A product that sums over the softmax of another product."""
    if not isinstance(node.op, MatMul):
        return None
    for lead in (True, False):
        factor, values = node.inputs[:: 1 if lead else -1]
        index, is_flipped = _behind_views(rewriter, factor)
        weights, summed = rewriter.nodes[index], -1 if lead != is_flipped else -2
        softmax = weights.op
        if not (isinstance(softmax, Softmax) and softmax.axis == summed and factor != values):
            continue
        if not rewriter.is_private(index) or (source := _product_among(rewriter, weights)) is None:
            continue
        product = rewriter.nodes[_behind_views(rewriter, source)[0]]
        (a, first), (b, second) = (_unscaled(rewriter, each) for each in product.inputs)
        operands = list(dict.fromkeys([source, *weights.inputs]))
        formula = rewired(softmax.formula, weights, {n: operand(i) for i, n in enumerate(operands)})
        op = Attention(replace(softmax, formula=formula), lead, first * second)
        return joined(op, (a, b, values, *operands[1:]), product, weights, node)
    return None


def _axis_of(rewriter: Rewriter, argument: Any, kind: str, x: int) -> int | None:
    """From the end, if the argument is this reduction of x over one axis."""
    if type(argument) is not Use or not rewriter.is_private(argument):
        return None
    node = rewriter.nodes[argument]
    if not isinstance(node.op, Reduce) or len(node.op.axes) != 1 or node.inputs != (x,):
        return None
    return node.op.axes[0] - len(node.shape) if node.op == Reduce(kind, node.op.axes) else None


def _is_a_factor(rewriter: Rewriter, index: int) -> bool:
    while rewriter.is_private(index):
        index = rewriter.readers[index][0] or 0
        if not rewriter.nodes[index].op.is_view:
            return isinstance(rewriter.nodes[index].op, MatMul)
    return False


def _product_among(rewriter: Rewriter, weights: Node) -> int | None:
    for source in weights.inputs:
        index, is_flipped = _behind_views(rewriter, source)
        is_product = isinstance(rewriter.nodes[index].op, MatMul) and rewriter.is_private(index)
        if is_product and not is_flipped:
            return source
    return None


def _behind_views(rewriter: Rewriter, index: int) -> tuple[int, bool]:
    """Through private views that at most transpose each matrix. Also whether they do."""
    is_flipped = False
    while (node := rewriter.nodes[index]).op.is_view and rewriter.is_private(index):
        rank, before = len(node.shape), rewriter.nodes[node.inputs[0]].shape
        flips = node.op == Transpose((*range(rank - 2), rank - 1, rank - 2))
        if not (flips or (isinstance(node.op, Reshape | Broadcast) and node.shape == before)):
            break
        index, is_flipped = node.inputs[0], is_flipped != flips
    return index, is_flipped


def _unscaled(rewriter: Rewriter, index: int) -> tuple[int, float]:
    """A factor without the number that it was multiplied by, and that number."""
    arguments = rewriter.match(Use(index), "mul") or []
    for tensor, number in (arguments, arguments[::-1]) if arguments else ():
        if type(number) is float and _SMALLEST_SCALE <= abs(number) <= 1:
            return int(tensor), number
    return index, 1.0
