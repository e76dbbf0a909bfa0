"""A compiled graph: it checks its arguments, and keeps an instance for each recent size."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np

from faltung.api.arrays import Array, address, deliver, element_strides, is_tensor, readable
from faltung.api.entries import entry_point
from faltung.graph.instance import Instance, Layout, Orders, Runnable
from faltung.graph.network import Network
from faltung.graph.ranges import Ranges
from faltung.graph.report import Profile, describe, profile
from faltung.graph.saving import blank_calls, save_graph
from faltung.graph.sizes import Extent, are_known
from faltung.pickles import stored
from faltung.problem.checks import integer
from faltung.problem.layout import strides_in_order
from faltung.problem.nest import Shape
from faltung.problem.options import Options
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.system import background

_MOST_INSTANCES, _MOST_BYTES = 64, 64 << 20


@stored("graph.CompiledGraph")
class CompiledGraph:
    """Call it with an array for each input, in order or by name. Any number of threads may.

    Inputs may have any strides. Results are C-contiguous, with the array type of the first input.
    Printing it shows what was fused and, for the latest size, the plans and the peak memory.
    It pickles with its options, and the copy plans and packs for the machine that it lands on.
    """

    def __init__(self, network: Network, options: Options, single: bool) -> None:
        self._network, self._options, self._single = network, options, single
        self._names = [network.nodes[index].name for index in network.inputs]
        self._instances: dict[Hashable, Runnable] = {}
        self._last_used: Runnable | None = None
        self._ranges = Ranges(network, options)
        self._plain_orders: Orders = (None,) * len(network.outputs)
        self._clock, self._evictions = count(), 0
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit one held

    @entry_point
    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """From arrays of the inputs' shapes and dtypes: the output, or a tuple of them."""
        given = self._in_order(arrays, named)
        if given and is_tensor(given[0]):
            outputs = on_pytorchs_team(self._options, self._run, given)
        else:
            outputs = self._run(given)
        results = tuple(deliver(y, given[0] if given else y, None) for y in outputs)
        return results[0] if self._single else results

    def profile(self, /, *arrays: Any, repeats: int = 5, **named: Any) -> Profile:
        """Time each node within whole calls. Print the result, or read its `nodes`."""
        inputs = list(map(readable, self._names, self._in_order(arrays, named)))
        instance = self._instance_for(inputs)
        outputs = [allocator.empty() for allocator in instance.allocators]
        addresses = [address(array) for array in (*inputs, *outputs)]
        instance.run(*addresses)
        background.wait()  # what follows a first call would take the cores and the GIL
        calls = [instance.time(*addresses) for _ in range(integer("repeats", repeats, minimum=1))]
        return profile(self._network, instance, np.median(calls, axis=0).tolist())

    def save(self, path: Any, *samples: Any, isa: str | Sequence[str] = "native") -> None:
        """Write a file for `faltung.load`, with machine code for the shapes of the `samples`.

        Each is an array, or has one for each input in a tuple or by name. Without any, it is for
        the sizes that the graph has been called at, or else those of its inputs.
        isa: the CPUs to build for, among "native", "sse", "avx2", "avx512" and "neon".
        """
        calls = [
            self._in_order((), each)
            if isinstance(each, dict)
            else self._in_order(each if isinstance(each, tuple | list) else [each], {})
            for each in samples
        ]
        given = [list(map(readable, self._names, arrays)) for arrays in calls]
        layouts = [instance.inputs for instance in self._instances.values()]
        save_graph(self, path, given or blank_calls(self._network, layouts), isa)

    def __str__(self) -> str:
        shapes: list[Any] = [self._network.nodes[index].shape for index in self._network.inputs]
        if self._last_used is None and are_known(*shapes):
            self._runnable([Layout(s, strides_in_order(s, range(len(s)))) for s in shapes])
        return describe(self._network, self._latest)

    def __repr__(self) -> str:
        return f"<CompiledGraph of {', '.join(self._names) or 'no inputs'}>"

    def _stored(self) -> dict[str, Any]:
        return {"network": self._network, "options": self._options, "single": self._single}

    _restore = __init__

    def _run(self, given: Sequence[Any]) -> list[Array]:
        inputs = list(map(readable, self._names, given))
        instance = self._runnable(self._layouts(inputs), hurried=True)
        outputs = [allocator.empty() for allocator in instance.allocators]
        instance.run(*map(address, inputs), *map(address, outputs))
        return outputs

    def _in_order(self, arrays: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
        rest = self._names[len(arrays) :]
        if len(arrays) > len(self._names) or named.keys() != set(rest):
            raise TypeError(
                f"the graph takes the inputs {self._names}, "
                f"got {len(arrays)} by position and {list(named)} by name"
            )
        return [*arrays, *map(named.__getitem__, rest)]

    @property
    def _latest(self) -> Instance | None:
        last = self._last_used
        return self._instance(last.inputs, last.orders) if last else None

    def _layouts(self, inputs: Sequence[Array]) -> list[Layout]:
        for name, index, array in zip(self._names, self._network.inputs, inputs, strict=True):
            if array.dtype != (dtype := self._network.nodes[index].declared):
                raise TypeError(f"input {name!r} must have dtype {dtype}, got {array.dtype}")
        return [Layout(array.shape, element_strides(array)) for array in inputs]

    def _instance_for(self, inputs: Sequence[Array]) -> Instance:
        return self._instance(self._layouts(inputs), self._plain_orders)

    def _instance(self, layouts: Sequence[Layout], orders: Orders) -> Instance:
        """As `_runnable`, but never from a replay, which knows nothing of nodes."""
        found = self._runnable(layouts, orders)
        if isinstance(found, Instance):
            return found
        if not found.described:
            with self._lock:
                found.described = Instance(self._network, self._options, layouts, orders)
                self._drop_stale()
        assert isinstance(found.described, Instance)
        return found.described

    def _runnable(
        self, layouts: Sequence[Layout], orders: Orders = (), hurried: bool = False
    ) -> Runnable:
        """For inputs of the right dtypes. The rest is as `Instance` takes it."""
        orders = orders or self._plain_orders
        found = self._instances.get((*layouts, *orders)) or self._make(layouts, orders, hurried)
        self._last_used, found.last_use = found, next(self._clock)
        return found

    @property
    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _drop_stale(self) -> None:
        """Instances and ranges that read an evicted packing would keep it alive."""
        evictions = sum(weights.packings.evictions for weights in self._network.weights.values())
        if evictions != self._evictions:
            self._instances, self._evictions = {}, evictions
            self._ranges.clear()

    def _make(self, layouts: Sequence[Layout], orders: Orders, hurried: bool) -> Runnable:
        key = *layouts, *orders
        self._check([layout.shape for layout in layouts])
        with self._lock:
            if known := self._instances.get(key):
                return known
            if not (instance := self._ranges.find(layouts, orders)):
                instance = Instance(self._network, self._options, layouts, orders, hurried)
                self._drop_stale()
                self._ranges.learn_from(instance)
            kept = sorted(self._instances.items(), key=lambda item: item[1].last_use)
            del kept[: 1 - _MOST_INSTANCES]
            while kept and instance.nbytes + sum(old.nbytes for _, old in kept) > _MOST_BYTES:
                del kept[0]
            self._instances = dict([*kept, (key, instance)])
            return instance

    def _check(self, shapes: Sequence[Shape]) -> None:
        seen: dict[Extent, int] = {}
        for name, index, shape in zip(self._names, self._network.inputs, shapes, strict=True):
            declared = self._network.nodes[index].shape
            pairs = list(zip(declared, shape, strict=False))
            if len(shape) != len(declared) or any(type(a) is int and a != b for a, b in pairs):
                raise ValueError(f"input {name!r} must have shape {declared}, got {shape}")
            for extent, size in pairs:
                if seen.setdefault(extent, size) != size:
                    raise ValueError(
                        f"input {name!r} has shape {shape}, "
                        f"but {extent} is {seen[extent]} elsewhere"
                    )
