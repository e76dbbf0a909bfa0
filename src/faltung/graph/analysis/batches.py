"""Which nodes take a batch a few samples at a time, so that their tensors stay in cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

from faltung.graph.network import Network
from faltung.graph.node import Source
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.stencils import Spatial
from faltung.jit.integers import ceil_div
from faltung.jit.tracing import settled
from faltung.problem.nest import Shape

_MOST_ROUNDS = 32  # each is lowered anew


class Stretch(NamedTuple):
    """Consecutive nodes. With `rounds`, all of them run on one range of samples after another.

    Of those, only the `lasting` ones then keep the whole batch.
    """

    nodes: Sequence[int]
    rounds: Sequence[range] = ()
    lasting: frozenset[int] = frozenset()


def stretches(
    network: Network, shapes: Mapping[int, Shape], cached_bytes: int
) -> Iterator[Stretch]:
    """They cover the nodes that compute. A tensor of `cached_bytes` stays in cache."""

    def size(index: int) -> int:
        return prod(settled(shapes[index])) * network.nodes[index].dtype.itemsize

    def batch_of(index: int) -> int:
        """Or 0, where samples interact, or weigh less than the weights that each would read."""
        node, shape = network.nodes[index], shapes[index]
        if len(shape) < 3 or shape[0] < 2 or index in network.with_sizes:
            return 0
        shared = [source for source in node.inputs if source in network.placed_constants]
        own = [source for source in node.inputs if source not in shared]
        if isinstance(node.op, Convolution) and node.op.kind in ("forward", "transposed"):
            weights = node.inputs[1 : 2 + node.op.bias]
        elif isinstance(node.op, Map | Spatial):
            weights = ()
        else:
            return 0
        separate = (
            all(source in shared for source in weights)
            and all(len(shapes[i]) == len(shape) and shapes[i][0] == shape[0] for i in own)
            and all(
                len(shapes[i]) < len(shape) or shapes[i][0] == 1 for i in {*shared} - {*weights}
            )
        )
        light = sum(map(size, shared)) * settled(shape[0]) <= sum(map(size, (index, *own)))
        return shape[0] * (separate and light)

    computing = [index for index, node in network.nodes.items() if not isinstance(node.op, Source)]
    for batch, run in groupby(computing, batch_of):
        nodes = list(run)
        lasting = _lasting(network, nodes) if batch else frozenset(nodes)
        largest = max((size(index) for index in nodes if index not in lasting), default=0)
        if largest <= 2 * cached_bytes:
            yield Stretch(nodes)
            continue
        step = ceil_div(batch, min(ceil_div(largest, cached_bytes), _MOST_ROUNDS))
        yield Stretch(nodes, [range(batch)[i : i + step] for i in range(0, batch, step)], lasting)


def _lasting(network: Network, nodes: Sequence[int]) -> frozenset[int]:
    within = set(nodes)
    return frozenset(index for index in nodes if not within.issuperset(network.readers[index]))
