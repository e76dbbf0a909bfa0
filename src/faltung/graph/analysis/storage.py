"""The dtype in which each tensor lies in memory. Whatever that is, halves are computed as float32.

A feature map on its way from one convolution to the next is stored as bfloat16, where that is
allowed and the CPU multiplies it as it is. The choice does not depend on the size of a call.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from faltung.graph.network import Network
from faltung.graph.node import Node, Op
from faltung.graph.ops.channels import GroupStatistics, Interleave
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.rows import Standardise
from faltung.graph.ops.stencils import Spatial
from faltung.graph.ops.views import Concat
from faltung.jit.target import Target
from faltung.problem.activation import Activation
from faltung.problem.dtypes import FLOAT32, numpy_dtype
from faltung.problem.formula import is_typed
from faltung.problem.options import Options

_FEWEST_ELEMENTS = 4096  # of a sample. A smaller tensor stays in the nearest cache anyway
# These neither amplify a relative error, as `exp` does, nor jump, as a comparison does.
_TAME = {"copy", "add", "sub", "mul", "div", "neg", "abs", "sqrt", "erf", "prelu"}
_TAME |= {"maximum", "minimum", "bfloat16"}


def takes_halves(op: Op) -> bool:
    """Whether its kernels convert as they load and store."""
    if isinstance(op, Convolution):
        return op.bytes is None
    if isinstance(op, Map):
        return not is_typed(op.formula)
    return op.is_view or isinstance(
        op, Reduce | Standardise | Spatial | Pad | Concat | Interleave | GroupStatistics
    )


def storage_dtypes(network: Network, options: Options, target: Target) -> dict[int, np.dtype[Any]]:
    """For each node, the dtype of what it writes."""
    nodes, ends = network.nodes, {*network.inputs, *network.outputs}
    dtypes = {i: node.declared if i in ends else node.dtype for i, node in nodes.items()}
    if "bfloat16" in target.dots and options.numerics != "strict" and not options.deterministic:
        allowed = {i for i, n in nodes.items() if options.allows_bfloat16 or n.half == "bfloat16"}
        rounded = _worth_rounding(network, allowed - ends) if allowed else ()
        dtypes |= {index: numpy_dtype("bfloat16") for index in rounded}
    for index, slot in reversed(network.concat_slots.items()):  # the outermost first
        dtypes[index] = dtypes[index if index in ends else slot.concat]
    return dtypes


def _worth_rounding(network: Network, allowed: set[int]) -> set[int]:
    features, harmless = _features(network), _harmless(network) & allowed
    for index, slot in network.concat_slots.items():  # a part is stored as the whole is
        if index not in harmless:
            harmless.discard(slot.concat)
    nodes = network.nodes
    return {i for i in harmless & features if takes_halves(nodes[i].op) and _is_large(nodes[i])}


def _features(network: Network) -> set[int]:
    """Those that come from a convolution, other than through a statistic."""
    found = set[int]()
    for index, node in network.nodes.items():
        is_statistic = isinstance(node.op, Reduce | GroupStatistics)
        inherits = not (is_statistic or found.isdisjoint(node.inputs))
        if node.dtype == FLOAT32 and (inherits or isinstance(node.op, Convolution)):
            found.add(index)
    return found


def _harmless(network: Network) -> set[int]:
    """Those that reach the outputs only as factors of products, which may round them anyway."""
    nodes, found = network.nodes, set[int]()
    convolutions = {i for i, n in nodes.items() if isinstance(n.op, Convolution) and not n.op.bytes}

    def multiplies(reader: int | None, index: int) -> bool:
        return reader in convolutions and index in nodes[reader].inputs[:2]

    for index in reversed(nodes):
        readers = network.readers.get(index, [])
        others = [reader for reader in readers if not multiplies(reader, index)]
        if len(others) < len(readers):  # so a residual stream need not be harmless to its end
            others = [reader for reader in others if reader not in convolutions]
        if all(reader in found and _is_tame(nodes[reader].op) for reader in others):
            found.add(index)
    return found


def _is_tame(op: Op) -> bool:
    if isinstance(op, Map | Reduce | Standardise):
        return all(isinstance(t.function, Activation) or t.function in _TAME for t in op.formula)
    return takes_halves(op)


def _is_large(node: Node) -> bool:
    sizes = [n if isinstance(n, int) else _FEWEST_ELEMENTS for n in node.shape[1:]]
    return prod(sizes) >= _FEWEST_ELEMENTS
