"""From Dynamo's graph to one that calls regions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.fx import Node

from faltung.problem.checks import flag
from faltung.torch._compile.checkpoints import eager_checkpoints
from faltung.torch._compile.choosing import choose_regions
from faltung.torch._compile.cutting import cut
from faltung.torch._compile.examples import (
    example,
    note_hidden_aliases,
    records_gradient,
    storages_of,
    tensors_of,
)
from faltung.torch._compile.recorded import layer_floats
from faltung.torch._compile.redirecting import redirect_convolutions
from faltung.torch._compile.support import find_objections, is_item, operations_of, tidy
from faltung.torch._explain import recording
from faltung.torch._private import (
    comes_from_a_buffer,
    real_forward,
    retrace_with_values,
)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="faltung", options={"freeze": ...})` calls."""
    freeze, graph = _wants_freezing(options or {}, mode), module.graph
    _specialise_floats(graph)
    left = _make_regions(graph, _weights(module, example_inputs), freeze)
    for call, body in eager_checkpoints(module):
        del left[call]
        left |= _make_regions(body, _parameters(body), freeze=False)
    for each in module.modules():  # the bodies of `checkpoint` and `cond` are graphs too
        if isinstance(each, fx.GraphModule):
            for node in redirect_convolutions(each.graph):
                left.pop(node, None)
            each.recompile()
    fallbacks = [(node.name, reason) for node, reason in left.items() if not is_item(node)]
    return _recorded(module, fallbacks)


def _make_regions(graph: fx.Graph, weights: set[Node], freeze: bool) -> dict[Node, str]:
    """Returns the operations that are left, with the reasons."""
    tidy(graph)
    note_hidden_aliases(graph)
    objections, operations = find_objections(graph), operations_of(graph)
    frozen = _never_written(weights, objections) if freeze else set()
    left = dict.fromkeys(operations, "no gain is predicted") | objections
    for nodes in list(choose_regions(operations, objections, weights)):
        if cut(graph, nodes, frozen):
            for node in nodes:
                del left[node]
    return left


def _parameters(body: fx.Graph) -> set[Node]:
    inputs = body.find_nodes(op="placeholder")
    return {node for node in inputs if isinstance(example(node), nn.Parameter)}


def _recorded(module: fx.GraphModule, fallbacks: list[tuple[str, str]]) -> Callable[..., Any]:
    forward = real_forward(module)

    def run(*arguments: Any) -> Any:
        if (explanation := recording.get()) is not None:
            explanation.fallbacks.extend(fallbacks)
        return forward(*arguments)

    return run


def _wants_freezing(options: Mapping[str, Any], mode: str | None) -> bool:
    if mode is not None:
        raise ValueError(f"the faltung backend has no modes, got mode={mode!r}")
    for name in options.keys() - {"freeze"}:
        raise ValueError(
            f"unknown option {name!r}; the faltung backend has only 'freeze'. "
            "Set the engine's options with faltung.options or faltung.configure"
        )
    return flag("freeze", options.get("freeze", False))


def _specialise_floats(graph: fx.Graph) -> None:
    """With `dynamic=True`, a layer's ε or slope is an input. Have Dynamo trace with its value.

    Arguments of the call stay dynamic, as does most in training: those are the ones that change.
    """
    items = graph.find_nodes(op="call_method", target="item")
    if any(records_gradient(tensor) for node in graph.nodes for tensor in tensors_of(node)):
        items = layer_floats(items)
    retrace_with_values(
        (node.args[0], value)
        for node in items
        if isinstance(value := example(node), torch.SymFloat)
    )


def _weights(module: fx.GraphModule, example_inputs: Sequence[Any]) -> set[Node]:
    """The parameters and buffers that the graph reads."""
    graph, weights = module.graph, set()
    for node, value in zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        is_buffer = isinstance(value, torch.Tensor) and comes_from_a_buffer(node)
        if is_buffer or isinstance(value, nn.Parameter):
            weights.add(node)
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(getattr(module, node.target, None), nn.Parameter):
            weights.add(node)
    return weights


def _never_written(weights: set[Node], unsupported: Mapping[Node, str]) -> set[Node]:
    """An operation that stays in PyTorch might write to any of its arguments."""
    exposed = {s for node in unsupported for a in node.all_input_nodes for s in storages_of(a)}
    return {weight for weight in weights if not storages_of(weight) & exposed}
