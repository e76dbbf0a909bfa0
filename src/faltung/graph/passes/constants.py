"""What is constant is computed once."""

from __future__ import annotations

from dataclasses import replace

from faltung.api.arrays import Array, address
from faltung.graph.instance import Instance
from faltung.graph.network import Network
from faltung.graph.node import Node, Source
from faltung.graph.passes.rewriter import Rewriter, Use, applied, applying
from faltung.graph.sizes import are_known
from faltung.problem.formula import Typed
from faltung.problem.options import current_options


def inline_scalars(rewriter: Rewriter, node: Node) -> Node | None:
    """A constant with one element becomes a number in the formula, unless it adds axes."""
    function, arguments = applied(node)
    tensors = {a: rewriter.nodes[a] for a in arguments if type(a) is Use}
    numbers = {
        a: float(n.value.item())
        for a, n in tensors.items()
        if n.value is not None and n.value.size == 1
    }
    if (
        not numbers
        or isinstance(function, Typed)
        or all(len(n.shape) < len(node.shape) or a in numbers for a, n in tensors.items())
    ):
        return None
    return applying(
        node, function, *(numbers.get(a, a) if type(a) is Use else a for a in arguments)
    )


def fold_constant(rewriter: Rewriter, node: Node) -> Node | None:
    sources = {index: rewriter.nodes[index] for index in node.inputs}
    arrays = [value for index in node.inputs if (value := sources[index].value) is not None]
    if len(arrays) < len(node.inputs) or not are_known(node.op):
        return None
    value = node.op.fold(*arrays)
    value = _compute(sources, node) if value is None else value.astype(node.dtype, copy=False)
    return replace(node, op=Source(value), inputs=(), kinds=("constant",))


def fold_unless_dequantized(rewriter: Rewriter, node: Node) -> Node | None:
    """Bytes are kept until convolutions have had their chance at them."""
    reads_bytes = rewriter.nodes[node.inputs[0]].dtype.itemsize == 1
    return None if reads_bytes and node.dtype.kind == "f" else fold_constant(rewriter, node)


def _compute(sources: dict[int, Node], node: Node) -> Array:
    index = max(sources) + 1
    nodes = sources | {index: replace(node, half=None)}
    instance = Instance(Network(nodes, nodes, [], [index]), current_options(), [], [None])
    value = instance.allocators[0].empty()
    instance.run(address(value))
    return value
