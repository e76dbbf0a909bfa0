"""Which runs of supported operations are worth a region, by the rule that ONNX models get too."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import chain, groupby
from math import prod

from torch import Tensor
from torch.fx import Node

from faltung.graph.analysis.regions import Operation, convolution_gain, crossing_cost, find_regions
from faltung.torch._compile.converters.convolutions import bind
from faltung.torch._compile.converters.table import per_axis
from faltung.torch._compile.examples import can_cross, example, tensors_of, typical_shape
from faltung.torch._compile.recorded import NORMS, split_for_training, trains
from faltung.torch._compile.support import is_item

_NORM_CROSSINGS = 3  # what fusing one saves in training, forward and backward
_DIRECTIONS = 3


def choose_regions(
    operations: Sequence[Node], unsupported: Collection[Node], weights: Collection[Node]
) -> Iterator[list[Node]]:
    for is_unsupported, nodes in groupby(operations, unsupported.__contains__):
        parts = [] if is_unsupported else split_for_training(list(nodes))
        for run in chain.from_iterable(map(_self_contained, parts)):
            if chosen := _chosen(run, weights, is_everything=not unsupported):
                yield _unbroken(run, min(chosen), max(chosen) + 1)


def _self_contained(part: list[Node]) -> Iterator[list[Node]]:
    """Without the nodes that read a tuple or a float from before them, which could not enter."""
    run: dict[Node, None] = {}
    for node in part:
        if all(source in run or can_cross(source) for source in node.all_input_nodes):
            run[node] = None
        else:
            yield list(run)
            run = {}
    yield list(run)


def _chosen(run: list[Node], weights: Collection[Node], is_everything: bool) -> list[int]:
    """Positions in the run. PyTorch's part is one operation for each value that enters it."""
    inside = set(run)
    sources = dict.fromkeys(s for node in run for s in node.all_input_nodes if s not in inside)
    entering = [] if is_everything else [source for source in sources if source not in weights]
    positions = {node: position for position, node in enumerate([*entering, *run])}
    operations = [Operation((), False, 0.0, _boundary_cost(node)) for node in entering]
    for node in run:
        inputs = tuple(positions[s] for s in node.all_input_nodes if s in positions)
        operations.append(Operation(inputs, True, _gain(node), _boundary_cost(node)))
    if not is_everything:
        leaving = tuple(positions[node] for node in run if not inside.issuperset(node.users))
        operations.append(Operation(leaving, False, 0.0, 0.0))
    return [position - len(entering) for region in find_regions(operations) for position in region]


def _unbroken(run: list[Node], start: int, end: int) -> list[Node]:
    """All between the two, widened until only tensors and integers enter."""
    positions = {node: position for position, node in enumerate(run)}
    while end < len(run) and is_item(run[end]):
        end += 1
    position = end
    while (position := position - 1) >= start:
        needed = [positions[s] for s in run[position].all_input_nodes if not can_cross(s)]
        start = min([start, *needed])
    return run[start:end]


def _boundary_cost(node: Node) -> float:
    return crossing_cost(sum(map(_nbytes, tensors_of(node))))


def _nbytes(tensor: Tensor) -> int:
    return int(prod(n or 1 for n in typical_shape(tensor)) * tensor.itemsize)


def _gain(node: Node) -> float:
    bound = bind(node.target, node.args, node.kwargs)
    if bound is None:
        is_norm = node.target in NORMS and trains(node)
        return _NORM_CROSSINGS * _boundary_cost(node) if is_norm else 0.0
    _, weight, _, settings = bound
    shape, rank = typical_shape(example(node)), settings.rank
    return (_DIRECTIONS if trains(node) else 1) * convolution_gain(
        typical_shape(example(weight)),
        settings.groups,
        per_axis(settings.stride, rank),
        prod(shape) // shape[-1 - rank],
        settings.transposed,
    )
