"""Pointwise nodes, joined into one pass over memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from faltung.graph.node import Node
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.rows import Standardise
from faltung.graph.passes.rewriter import Rewriter, Use, applied, joined
from faltung.graph.sizes import Extents
from faltung.problem.formula import COPY, Formula, Ref, Term, is_typed, operand, result

_MOST_TERMS, _MOST_OPERANDS = 24, 8  # more would spill registers
_X = operand(0)
_SQUARE, _ROOT, _INVERSE = Term("mul", (_X, _X)), Term("sqrt", (_X,)), Term("div", (1.0, result(0)))
_POWERS: dict[float, Formula] = {
    1: (Term("copy", (_X,)),),
    2: (_SQUARE,),
    3: (_SQUARE, Term("mul", (result(0), _X))),
    4: (_SQUARE, Term("mul", (result(0), result(0)))),
    0.5: (_ROOT,),
    -0.5: (_ROOT, _INVERSE),
    -1: (Term("div", (1.0, _X)),),
    -2: (_SQUARE, _INVERSE),
}


def expand_power(rewriter: Rewriter, node: Node) -> Node | None:
    function, arguments = applied(node)
    if function != "pow" or type(arguments[0]) is not Use or type(arguments[1]) is not float:
        return None
    return replace(node, op=Map(_POWERS[arguments[1]])) if arguments[1] in _POWERS else None


def fuse_formulas(rewriter: Rewriter, node: Node) -> Node | None:
    for source in dict.fromkeys(node.inputs):
        if isinstance(node.op, Map | Reduce) and _is_better_inlined(rewriter, source, node):
            node = _inlined(rewriter.nodes[source], source, node) or node
    return node


def fuse_into_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """The formula after a layer norm becomes its own."""
    if not isinstance(node.op, Map) or is_typed(node.op.formula):
        return None
    if {rewriter.nodes[source].dtype for source in node.inputs} != {node.dtype}:
        return None
    for source in filter(rewriter.is_private, node.inputs):
        norm, others = (
            rewriter.nodes[source],
            [i for i in dict.fromkeys(node.inputs) if i != source],
        )
        if isinstance(norm.op, Standardise) and norm.op.formula == COPY:
            refs = {index: operand(i) for i, index in enumerate([source, *others])}
            op = replace(norm.op, formula=rewired(node.op.formula, node, refs))
            return joined(op, (*norm.inputs, *others), norm, node)
    return None


def _is_better_inlined(rewriter: Rewriter, source: int, reader: Node) -> bool:
    """Not if it is broadcast, which would repeat it. Several readers may repeat one subtraction."""
    producer = rewriter.nodes[source]
    if not isinstance(producer.op, Map):
        return False
    if is_typed(producer.op.formula) != is_typed(reader.op.formula):  # type: ignore[attr-defined]
        return False
    if any(spreads(producer.shape, rewriter.nodes[other].shape) for other in reader.inputs):
        return False
    others = [None if r is None else rewriter.nodes[r].op for r in rewriter.readers[source]]
    whole = sum(not spreads(rewriter.nodes[i].shape, producer.shape) for i in producer.inputs)
    cheap = applied(producer)[0] in ("add", "sub", "mul") and whole == 1
    if applied(producer)[0] == "dequantize" and whole == 1:  # bytes are a quarter of the memory
        return True
    return rewriter.is_private(source) or (
        cheap and all(isinstance(op, Map | Reduce) for op in others)
    )


def spreads(shape: Extents, other: Extents) -> bool:
    padded = (1,) * (len(other) - len(shape)) + shape
    return any(a == 1 and b != 1 for a, b in zip(padded[::-1], other[::-1], strict=False))


def _inlined(producer: Node, source: int, reader: Node) -> Node | None:
    assert isinstance(producer.op, Map)
    assert isinstance(reader.op, Map | Reduce)
    inputs = list(dict.fromkeys([*producer.inputs, *(i for i in reader.inputs if i != source)]))
    refs, first = {index: operand(i) for i, index in enumerate(inputs)}, producer.op.formula
    second = rewired(reader.op.formula, reader, refs | {source: result(len(first) - 1)}, len(first))
    formula = rewired(first, producer, refs) + second
    if len(formula) > _MOST_TERMS or len(inputs) > _MOST_OPERANDS:
        return None
    return joined(replace(reader.op, formula=formula), inputs, producer, reader, name=reader.name)


def rewired(formula: Formula, node: Node, refs: Mapping[int, Ref], shift: int = 0) -> Formula:
    def moved(ref: Ref) -> Ref:
        return refs[node.inputs[ref.index]] if ref.kind == "operand" else result(ref.index + shift)

    return tuple(
        Term(term.function, tuple(moved(a) if type(a) is Ref else a for a in term.arguments))
        for term in formula
    )
