"""Our tasks in Dask's terms: layers that can be cloned, and arrays of either of its two kinds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from itertools import product
from math import prod
from typing import Any

import dask.array
from dask.base import clone_key
from dask.graph_manipulation import chunks as chunk_functions
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from faltung.api.arrays import Array
from faltung.pickles import stored
from faltung.problem.nest import Shape


class _OfTasks(Layer):  # type: ignore[misc]
    has_legacy_tasks = False

    def clone(self, keys: set[Any], seed: Hashable, bind_to: Any = None) -> tuple[Layer, bool]:
        """Dask's own finds references only in tuples, and not in a `Task`."""
        tasks, is_bound = {}, False
        for key, task in self.items():
            if key in keys:
                renamed = {k: clone_key(k, seed) for k in task.dependencies if k in keys}
                task = task.substitute(renamed, key=clone_key(key, seed))
                if bind_to is not None and not renamed:
                    task = Task(task.key, chunk_functions.bind, task, TaskRef(bind_to))
                    is_bound = True
            tasks[task.key] = task
        return Tasks(tasks, annotations=self.annotations), is_bound


@stored("dask.Tasks")
class Tasks(_OfTasks, MaterializedLayer):  # type: ignore[misc]
    """Tasks that are made already."""


@stored("dask.Grid")
class Grid(_OfTasks):
    """The keys (name, *index) of a grid, whose tasks are made on demand."""

    def __init__(self, name: str, counts: Shape, task: Callable[[Any], Task]) -> None:
        super().__init__()
        self._name, self._counts, self._task = name, counts, task

    def __contains__(self, key: Any) -> bool:
        if type(key) is not tuple or len(key) != 1 + len(self._counts) or key[0] != self._name:
            return False
        return all(0 <= i < count for i, count in zip(key[1:], self._counts, strict=True))

    def __getitem__(self, key: Any) -> Task:
        if key not in self:
            raise KeyError(key)
        return self._task(key)

    def __iter__(self) -> Iterator[Any]:
        return product([self._name], *map(range, self._counts))

    def __len__(self) -> int:
        return prod(self._counts)

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> set[Any]:
        return set(self)

    def cull(self, keys: set[Any], all_hlg_keys: Collection[Any]) -> tuple[Layer, dict[Any, Any]]:
        tasks = {key: self._task(key) for key in keys if key in self}
        needs = {key: set(task.dependencies) for key, task in tasks.items()}
        return Tasks(tasks, annotations=self.annotations), needs


def layers_of(array: Any) -> tuple[str, HighLevelGraph, tuple[str, ...]]:
    """The name in its chunks' keys, its graph, and the layers that have those keys."""
    if hasattr(array, "__dask_layers__"):
        return array.name, array.__dask_graph__(), array.__dask_layers__()
    name = array.expr.lower_completely().name  # under query planning
    return name, HighLevelGraph.from_collections(name, array.__dask_graph__()), (name,)


def as_array(graph: HighLevelGraph, name: str, chunks: tuple[Shape, ...], meta: Array) -> Any:
    """Of the layer that has this name."""
    if not dask.array.array_expr_enabled():
        return dask.array.Array(graph, name, chunks, meta=meta)
    from dask.array._array_expr._collection import new_collection
    from dask.array._array_expr._io import FromGraph

    # With no token, it would hash the whole graph, and the data in it.
    label, _, token = name.rpartition("-")
    keys = list(graph.layers[name])
    return new_collection(
        FromGraph(graph, meta, chunks, keys, f"{label}-chunk", _determ_token=token)
    )
