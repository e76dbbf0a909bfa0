"""Tying a frozen graph to its model, so that a call need not visit every layer first.

Before each call, Dynamo checks each attribute that it read and fetches each weight. With cold
caches that takes a sixth of MobileNet's time. Nearly all those checks are of entries in the
modules' dictionaries, so one check that no dictionary has changed implies them. When it fails,
Dynamo compiles again, and that graph keeps all of its guards and serves any instance.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from faltung.torch._compile.watch import Watch, can_watch

_KNOWN_RELEASE = "2.13."  # what a guard means is private, so others keep all of theirs
_FEWEST_WEIGHTS = 24  # fewer are not worth a second compilation
_ATOMS = type(None), bool, int, float, str
# Guards that look at their own value alone, and no deeper than its type, keys or layout.
_SHALLOW = {
    *("TYPE_MATCH", "ID_MATCH", "NN_MODULE", "TENSOR_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"),
    *("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "SEQUENCE_LENGTH"),
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH"),
}


class Pinning:
    """`watches` has the weights that regions may take from there instead of from an argument."""

    def __init__(self, graph: fx.Graph, frozen: Collection[Node]) -> None:
        self.watches: dict[Node, Watch] = {}
        self._roots: dict[Any, Watch] = {}
        self._graph, self._found = graph, dict[Any, tuple[Any, Watch | None]]()
        self._output: Any = _output_for(graph) if len(frozen) >= _FEWEST_WEIGHTS else None
        for node in frozen if self._output else ():
            value, watch = self._find(getattr(node, "_dynamo_source", None))
            if watch and isinstance(value, Tensor):
                watch.weights[node.name], self.watches[node] = value, watch

    def apply(self) -> None:
        """Drop the arguments that nothing reads any more, and the guards that watches imply."""
        unread = [node for node in self.watches if not node.users]
        if not unread or self._output is None:
            return
        pinned = {id(self.watches[node].weights[node.name]) for node in unread}
        for node in unread:
            self._graph.erase_node(node)
        context, kept = self._output.tracing_context.guards_context, torch._guards.GuardsSet()
        for guard in context.dynamo_guards:
            is_shallow = guard.create_fn_name() in _SHALLOW
            value, watch = self._find(guard.originating_source) if is_shallow else (None, None)
            if not watch or (isinstance(value, Tensor) and id(value) not in pinned):
                kept.add(guard)
        for source, watch in self._roots.items():
            kept.add(source.make_guard(partial(_unchanged, watch=watch)))
        context.dynamo_guards = kept

    def _find(self, source: Any) -> tuple[Any, Watch | None]:
        """A source's value, and the watch that would notice if it had another."""
        if source not in self._found:
            self._found[source] = self._look_up(source)
        return self._found[source]

    def _look_up(self, source: Any) -> tuple[Any, Watch | None]:
        parent, watch = (
            self._find(source.base)
            if isinstance(source, torch._guards.ChainedSource)
            else (0, None)
        )
        scope = {"L": self._output.local_scope, "G": self._output.global_scope}
        try:
            value = source.get_value(scope, dict(torch._dynamo.guards._get_closure_vars()), {})
        except Exception:  # some guards are on what is absent, or on no value at all
            return None, None
        if watch and value is parent:
            return value, watch
        if not (watch and _is_entry(parent, source)):
            watch = None
        if isinstance(value, nn.Module):
            if not watch:
                return value, self._roots.setdefault(source, Watch(value))
            watch.layers[id(value)], watch.dictionaries[id(vars(value))] = value, vars(value)
        elif watch and (type(value) is dict or (type(value) is OrderedDict and not value)):
            watch.dictionaries[id(value)] = value
        elif not (isinstance(value, Tensor) or _is_immutable(value)):
            watch = None
        return value, watch


def _unchanged(builder: Any, guard: Any, watch: Watch) -> None:
    """Dynamo calls this to build the guard."""
    manager = builder.get_guard_manager(guard)
    manager.add_lambda_guard(watch.start(), [f"{guard.name} is unchanged"], guard.user_stack)


def _output_for(graph: fx.Graph) -> Any:
    """Dynamo's record of a frame's first graph, if `requires_grad` cannot matter to it."""
    if not torch.__version__.startswith(_KNOWN_RELEASE):
        return None
    try:
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    except AttributeError:  # another caller than Dynamo
        return None
    is_first = output.dynamo_compile_id.frame_compile_id == 0
    is_inference = not torch.is_grad_enabled() and not graph.find_nodes(
        op="call_function", target=torch._C._set_grad_enabled
    )
    is_ordinary = output.graph is graph and not output.export and output.package is None
    return output if is_first and is_inference and is_ordinary and can_watch() else None


def _is_entry(parent: Any, source: Any) -> bool:
    """Whether a source reads what its parent holds, and not its class."""
    member = getattr(source, "member", None)
    if isinstance(parent, nn.Module):
        return member == "__dict__" or member in vars(parent)
    return isinstance(parent, dict | tuple) and hasattr(source, "index")


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in _ATOMS
