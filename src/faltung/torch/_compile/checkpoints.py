"""Checkpoints within Dynamo's graph, made to run as they do eagerly.

Its own operator expects a compiler to trace it. Run directly, it would draw new random numbers for
the second pass, and hide the body from regions behind a dispatch mode.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from faltung.torch._compile.recorded import is_counter
from faltung.torch._private import CHECKPOINT_CONTEXT, checkpoint_operator


def eager_checkpoints(module: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.Graph]]:
    """Each call and its body. It is changed once the caller has made the body's regions."""
    for call in module.graph.find_nodes(op="call_function", target=checkpoint_operator()):
        body = module.get_submodule(call.args[0].target)
        yield call, body.graph
        call.target = _checkpoint
        yield from eager_checkpoints(body)
        for node in filter(is_counter, body.graph.nodes):
            node.op, node.target = "call_function", _count


def _checkpoint(body: fx.GraphModule, *arguments: Any, **settings: Any) -> Any:
    context = body.meta.get(CHECKPOINT_CONTEXT, noop_context_fn)
    return checkpoint(
        body, *arguments, **settings | {"use_reentrant": False, "context_fn": context}
    )


def _count(counter: Tensor, amount: int) -> None:
    """Dynamo makes buffers the checkpoint's inputs, whose versions must not change."""
    counter.data.add_(amount)
