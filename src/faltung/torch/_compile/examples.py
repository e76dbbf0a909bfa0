"""What Dynamo's example values tell about a node."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from faltung.problem.nest import Shape
from faltung.torch._private import FakeTensor, storage_identity
from faltung.torch._request import memory_order
from faltung.torch._tensors import DTYPES

_ORIGINALS = "_faltung_originals"  # on a graph: the storages that others stand for


class TensorForm(NamedTuple):
    """A tensor at every size that Dynamo's guards admit. None is an extent that varies."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    order: Shape


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[Tensor]:
    value = example(node)
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, Tensor)]


def storages_of(node: Node) -> set[int]:
    """Nodes that share one are views of each other."""
    dense = (t for t in tensors_of(node) if type(t) is FakeTensor and t.layout is torch.strided)
    originals = vars(node.graph).get(_ORIGINALS, {})
    return {originals.get(own := storage_identity(tensor), own) for tensor in dense}


def note_hidden_aliases(graph: Graph) -> None:
    """A dropout that drops nothing returns its argument, but its example is a copy."""
    originals = vars(graph)[_ORIGINALS] = dict[int, int]()
    for node in graph.nodes:
        if node.target in (functional.dropout, torch.dropout):
            source = node.args[0] if node.args else node.kwargs["input"]
            originals.update(zip(storages_of(node), storages_of(source), strict=False))


def is_alias(node: Node) -> bool:
    own = storages_of(node)
    return any(own & storages_of(source) for source in node.all_input_nodes)


def can_cross(node: Node) -> bool:
    """Whether a region can take it as an argument."""
    return isinstance(example(node), Tensor | torch.SymInt | int)


def typical(size: Any) -> Any:
    """Its value in the call being compiled, or None if that depends on data. It adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def typical_shape(tensor: Tensor) -> Shape:
    return tuple(map(typical, tensor.shape))


def form_of(value: Any) -> TensorForm | None:
    """None for all but a tensor."""
    if not isinstance(value, Tensor):
        return None
    shape = tuple(n if isinstance(n, int) else n.node.maybe_as_int() for n in value.shape)
    strides = tuple(map(typical, value.stride()))
    return TensorForm(shape, value.dtype, memory_order(typical_shape(value), strides))


def records_gradient(tensor: Tensor) -> bool:
    """Not `requires_grad`, which a view of a parameter has even under `no_grad`."""
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # such a view, after a write to its base
        return True


def objection_to(tensor: Tensor) -> str | None:
    """Why a region cannot read or write it."""
    if type(tensor) is not FakeTensor:
        return "a tensor is a subclass, or under a transform"
    if tensor.device.type != "cpu":
        return f"the device is {tensor.device}"
    if tensor.dtype not in DTYPES:
        return f"the dtype is {tensor.dtype}"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return "a tensor is not dense"
    if None in map(typical, (*tensor.shape, *tensor.stride())):
        return "a size depends on data"
    return "a tensor is empty" if 0 in typical_shape(tensor) else None
