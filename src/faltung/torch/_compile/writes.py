"""Operations in place that nothing could tell from ones that return a new tensor."""

from __future__ import annotations

from collections import defaultdict
from math import prod

import torch
from torch import Tensor
from torch.fx import Graph, Node

from faltung.torch._compile.converters import CONVERTERS
from faltung.torch._compile.examples import example, is_alias, storages_of, typical, typical_shape
from faltung.torch._private import GRADIENT_SWITCHES, SET_DATA


def is_write(node: Node) -> bool:
    """Of the operations that have a converter, whether it is in place."""
    converter = CONVERTERS.get(node.target)
    return converter is not None and not converter.may_alias and is_alias(node)


def hide_writes(graph: Graph) -> set[Node]:
    """Return the writes that a region may leave out, once later nodes read their results instead.

    Their memory was allocated in this graph, and no other view of it is read afterwards.
    One under `no_grad` keeps the history that its tensor had before, which a new tensor would lose.
    """
    positions = {node: position for position, node in enumerate(graph.nodes)}
    views, hidden = defaultdict[int, list[Node]](list), set()
    switched = 0
    for node, now in positions.items():
        switched = now if node.target in GRADIENT_SWITCHES else switched
        storages = storages_of(node)
        target = node.args[0] if node.args else None
        if is_write(node) and isinstance(target, Node) and storages == storages_of(target):
            earlier = [view for storage in storages for view in views[storage]]
            others = (view for view in earlier if view is not target)
            if (
                all(view.op in ("call_function", "call_method") for view in earlier)
                and all(positions[user] <= now for view in others for user in view.users)
                and _fills_storage(example(node))
                and not (example(node).requires_grad and positions[earlier[0]] < switched)
            ):
                for user in [user for user in target.users if positions[user] > now]:
                    user.replace_input_with(target, node)
                hidden.add(node)
        for storage in storages:
            views[storage].append(node)
    return hidden


def reshaped_storages(graph: Graph) -> set[int]:
    """Those that an operation like `squeeze_` is applied to: it changes earlier examples too."""
    nodes = (node for node in graph.nodes if _changes_metadata(node))
    return {s for node in nodes for source in node.all_input_nodes for s in storages_of(source)}


def _changes_metadata(node: Node) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    name = name.partition(".")[0]
    if name in ("setattr", SET_DATA):
        return True
    packet = getattr(torch.ops.aten, name, None) if name[-1:] == "_" and name[0] != "_" else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _fills_storage(tensor: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or None in typical_shape(tensor):
        return False
    nbytes = prod(typical_shape(tensor)) * tensor.itemsize
    return bool(nbytes == typical(tensor.untyped_storage().nbytes()))
