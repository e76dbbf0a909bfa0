"""Rewrites. Each replaces a node by another with the same value, and keeps its number."""

from __future__ import annotations

from collections.abc import Sequence

from faltung.graph.network import Nodes
from faltung.graph.passes.attention import (
    fuse_attention,
    fuse_scores,
    fuse_zeroing,
    recognise_softmax,
)
from faltung.graph.passes.byte_convolutions import (
    convolve_bytes,
    fuse_byte_epilogue,
    fuse_integer_bias,
)
from faltung.graph.passes.bytes import (
    dequantize_after_view,
    fuse_dequantize,
    fuse_quantize,
    prefer_unsigned,
    quantize_early,
    skip_copies,
)
from faltung.graph.passes.constants import fold_constant, fold_unless_dequantized, inline_scalars
from faltung.graph.passes.convolutions import (
    fuse_input_activation,
    fuse_late_residual,
    fuse_padding,
)
from faltung.graph.passes.copies import (
    convolve_slices_apart,
    fuse_through_concat,
    nest_concats,
    recognise_shuffle,
    rejoin_slices,
    skip_identities,
)
from faltung.graph.passes.dead_channels import drop_dead_channels
from faltung.graph.passes.formulas import expand_power, fuse_formulas, fuse_into_norm
from faltung.graph.passes.halves import (
    note_bfloat16_factors,
    skip_redeclarations,
    write_as_declared,
)
from faltung.graph.passes.norms import (
    recognise_group_norm,
    recognise_instance_norm,
    weigh_statistics,
)
from faltung.graph.passes.patterns import recognise_activation, recognise_layer_norm
from faltung.graph.passes.prologues import fuse_prologue
from faltung.graph.passes.reordering import (
    fuse_through_views,
    pool_first,
    resize_last,
    shuffle_last,
)
from faltung.graph.passes.rewriter import Rewriter
from faltung.graph.passes.views import compose_views

# The rules of a pass are tried on each node in turn, from the inputs on.
_FOR_BYTES = (
    (inline_scalars, fold_unless_dequantized, dequantize_after_view),
    (skip_copies, quantize_early),
    (prefer_unsigned,),
    (fuse_padding, convolve_bytes, fuse_integer_bias),
)
_FOR_HALVES = (note_bfloat16_factors, skip_redeclarations), (write_as_declared,)
_PASSES = (
    *_FOR_BYTES,
    (inline_scalars, fold_constant),
    (skip_identities,),
    (recognise_group_norm, recognise_shuffle),
    (recognise_instance_norm,),
    (weigh_statistics,),
    (recognise_activation, recognise_layer_norm, recognise_softmax, fuse_zeroing),
    (expand_power, fuse_padding, fuse_byte_epilogue, fuse_through_views, fuse_through_concat),
    (resize_last, shuffle_last, pool_first),
    (drop_dead_channels,),
    (rejoin_slices, nest_concats),
    (convolve_slices_apart,),
    (fuse_dequantize, fuse_quantize),
    (fuse_formulas,),
    (fuse_scores, fuse_into_norm),
    (fuse_attention,),
    (compose_views,),
    (fuse_input_activation,),
    (fuse_prologue,),
    (fuse_late_residual,),
)


def optimise(nodes: Nodes, inputs: Sequence[int], outputs: Sequence[int]) -> Nodes:
    rewriter = Rewriter(nodes, inputs, outputs)
    has_bytes = any(node.dtype.itemsize == 1 for node in nodes.values())
    has_halves = any(node.half for node in nodes.values())
    for rules in _FOR_HALVES * has_halves + _PASSES:
        if has_bytes or rules not in _FOR_BYTES:
            rewriter.apply(rules)
    return rewriter.nodes
