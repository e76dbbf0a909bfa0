"""Tensors of float16 and bfloat16, which are computed as float32 and so need no casts."""

from __future__ import annotations

from dataclasses import replace

from faltung.graph.node import Node, Source
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.pointwise import Map
from faltung.graph.passes.rewriter import Rewriter
from faltung.problem.formula import COPY


def note_bfloat16_factors(rewriter: Rewriter, node: Node) -> Node | None:
    """Before fusion, which gives a convolution the dtype of what follows it."""
    if isinstance(node.op, Convolution) and node.half == "bfloat16":
        return replace(node, op=replace(node.op, in_bfloat16=True))
    return None


def skip_redeclarations(rewriter: Rewriter, node: Node) -> Node | None:
    def original(index: int) -> int:
        source = rewriter.nodes[index]
        return source.inputs[0] if _redeclares(rewriter, source) else index

    return replace(node, inputs=tuple(map(original, node.inputs)))


def write_as_declared(rewriter: Rewriter, node: Node) -> Node | None:
    """The redeclarations that are left are outputs, which their sources can write."""
    source = rewriter.nodes[node.inputs[0]]
    if not _redeclares(rewriter, node) or not rewriter.is_private(node.inputs[0]):
        return None
    return None if isinstance(source.op, Source) else replace(source, half=node.half)


def _redeclares(rewriter: Rewriter, node: Node) -> bool:
    return node.op == Map(COPY) and rewriter.nodes[node.inputs[0]].dtype == node.dtype
