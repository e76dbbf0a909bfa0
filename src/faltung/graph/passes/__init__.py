"""Rewrites. Each replaces a node by another with the same value, and keeps its number."""

from __future__ import annotations

from collections.abc import Sequence

from faltung.graph.network import Nodes
from faltung.graph.passes.constants import fold_constant, inline_scalars
from faltung.graph.passes.convolutions import fuse_epilogue, fuse_input_activation, fuse_padding
from faltung.graph.passes.formulas import expand_power, fuse_formulas
from faltung.graph.passes.patterns import recognise_activation, recognise_layer_norm
from faltung.graph.passes.rewriter import Rewriter

# The rules of a pass are tried on each node in turn, from the inputs on.
_PASSES = (
    (inline_scalars, fold_constant),
    (recognise_activation, recognise_layer_norm),
    (expand_power, fuse_padding, fuse_epilogue),
    (fuse_formulas,),
    (fuse_input_activation,),
)


def optimise(nodes: Nodes, inputs: Sequence[int], outputs: Sequence[int]) -> Nodes:
    rewriter = Rewriter(nodes, inputs, outputs)
    for rules in _PASSES:
        rewriter.apply(rules)
    return rewriter.nodes
