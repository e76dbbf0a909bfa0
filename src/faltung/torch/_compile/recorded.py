"""Which of Dynamo's operations belong to training, and where autograd needs a region to end."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import fx
from torch.fx import Node
from torch.nn import functional

from faltung.torch._compile.converters import CONVERTERS
from faltung.torch._compile.examples import (
    example,
    is_alias,
    records_gradient,
    storages_of,
    tensors_of,
)
from faltung.torch._compile.writes import is_write

NORMS = functional.batch_norm, functional.group_norm, functional.instance_norm
_LAYERS = *NORMS, functional.layer_norm, functional.leaky_relu, functional.hardtanh
_SOURCES = "placeholder", "get_attr"
# They may stay with PyTorch, but never look at the gradient of their argument.
_BLIND = {torch.rand_like, torch.randn_like, torch.empty_like, "new_empty", "new_zeros", "new_ones"}


def trains(node: Node) -> bool:
    return bool(running_statistics(node)) or any(map(records_gradient, tensors_of(node)))


def running_statistics(node: Node) -> list[Node]:
    """Those that a batch norm updates."""
    if node.target is not functional.batch_norm:
        return []
    names = "input", "running_mean", "running_var", "weight", "bias", "training"
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    own = [given.get(name) for name in names[1:3]] if given.get("training") else []
    return [each for each in own if isinstance(each, Node)]


def private_statistics(graph: fx.Graph) -> set[Node]:
    """Inputs that nothing reads but the norms that update them, so a region may do so last."""
    sources = [node for node in graph.nodes if node.op in _SOURCES]
    sharing = Counter(storage for node in sources for storage in storages_of(node))
    return {
        node
        for node in sources
        if all(_only_updates(user, node) for user in node.users)
        and all(sharing[storage] == 1 for storage in storages_of(node))
    }


def _only_updates(user: Node, source: Node) -> bool:
    uses = sum(each is source for each in (*user.args, *user.kwargs.values()))
    return uses == 1 and source in running_statistics(user)


def is_counter(node: Node) -> bool:
    """Whether it adds a number to an input that nothing else reads, as to `num_batches_tracked`."""
    if node.op != "call_method" or node.target != "add_" or node.users or node.kwargs:
        return False
    counter, *amounts = node.args
    is_private = counter.op in _SOURCES and all(map(_adds_one, counter.users))
    return bool(is_private and amounts == [1] and example(counter).dtype is torch.int64)


def _adds_one(node: Node) -> bool:
    return bool(node.target == "add_" and not node.users and node.args[1:] == (1,))


def layer_floats(items: Sequence[Node]) -> list[Node]:
    """Those of norms and activations, if one is an ε, which shows that all floats are inputs."""
    own = [item for item in items if all(user.target in _LAYERS for user in item.users)]
    norms = {user for item in own for user in item.users if user.target in NORMS}
    epsilons = (node.kwargs.get("eps", node.args[-1]) for node in norms)
    return own if any(isinstance(each, Node) for each in epsilons) else []


def split_for_training(run: Sequence[Node]) -> Iterator[list[Node]]:
    """What comes before training may be frozen, and so stands alone.

    A region also ends at a tensor that the user may hook or ask for its gradient, as Grad-CAM does.
    If the region went on to read it, that part of the gradient would pass it by.
    """
    inside, part, is_training, is_watched = set(run), list[Node](), False, False
    for node in run:
        if trains(node) and (is_watched or not is_training):
            yield part
            part, is_training, is_watched = [], True, False
        part.append(node)
        if any(map(records_gradient, tensors_of(node))) and not inside.isdisjoint(node.users):
            is_watched = is_watched or _may_be_watched(node)
    yield part


def _may_be_watched(node: Node) -> bool:
    return any(
        user.op == "output"
        or (user.target not in CONVERTERS and user.target not in _BLIND)
        or (_may_be_itself(user) and _may_be_watched(user))
        for user in node.users
    )


def _may_be_itself(node: Node) -> bool:
    """As `contiguous` may return its argument."""
    return node.target in CONVERTERS and is_alias(node) and not is_write(node)
