"""Compiled graphs and ONNX models, in the one form that tiling needs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.dask._tasks import Output, Runner, Unpicklable
from faltung.graph.compiled import CompiledGraph
from faltung.graph.network import Network
from faltung.pickles import stored
from faltung.problem.checks import integer
from faltung.problem.nest import Shape
from faltung.problem.options import MAX_THREADS, Options, options


@dataclass(frozen=True)
class Model:
    """It has one input. Without a `network` to analyse, `obstacle` says why."""

    runner: Runner
    shape: tuple[int | None, ...] | None  # None for what may vary
    dtype: np.dtype[Any]
    single: bool
    network: Network | None = None
    obstacle: str = ""

    def outputs(self, shape: Shape) -> list[Output]:
        """What ONNX Runtime makes of a shape is known only by running it."""
        if self.network is None:
            return [Output(y.shape, y.dtype) for y in self.runner(np.zeros(shape, self.dtype))]
        shapes, nodes = self.network.shapes([shape]), self.network.nodes
        return [Output(shapes[index], nodes[index].declared) for index in self.network.outputs]


def as_model(model: Any, threads: int) -> Model:
    if isinstance(model, CompiledGraph):
        _check_inputs(model._names)
        return _of_graph(model, model._single, threads)
    is_source = isinstance(model, str | os.PathLike | bytes | bytearray | memoryview)
    if is_source or type(model).__module__.startswith(("faltung.onnx", "onnx.")):
        return _of_onnx(model, threads)
    raise TypeError(
        "model must be what Graph.compile returns, a faltung.onnx.InferenceSession, "
        f"or an ONNX model's path or bytes, got {type(model).__name__}"
    )


def runner_of(graph: CompiledGraph, threads: int) -> CompiledGraph:
    """The same network and options, on so many threads. It always returns a tuple."""
    return CompiledGraph(graph._network, _on_threads(graph._options, threads), single=False)


def _of_graph(graph: CompiledGraph, single: bool, threads: int) -> Model:
    network = graph._network
    source = network.nodes[network.inputs[0]]
    return Model(runner_of(graph, threads), _fixed(source.shape), source.declared, single, network)


def _of_onnx(model: Any, threads: int) -> Model:
    from faltung.onnx import InferenceSession

    session = model if isinstance(model, InferenceSession) else InferenceSession(model)
    _check_inputs(list(session._inputs))
    report, names = session.report(), [each.name for each in session.get_outputs()]
    single = len(names) == 1
    if [list(part.outputs) for part in report.parts] == [names]:
        for graph in report.graphs:
            if len(graph._names) == 1 and len(graph._network.outputs) == len(names):
                return _of_graph(graph, single, threads)
    ((dtype, shape),) = session._inputs.values()
    if dtype is None:
        raise TypeError("the model's input must be a tensor")
    obstacle = "not all of the model's outputs are tensors that its nodes compute"
    if session._opened.host:
        obstacle = f"the whole model runs on ONNX Runtime ({report.handed_over[0]})"
    elif report.unsupported:
        node, operator, reason = report.unsupported[0]
        obstacle = f"node {node!r} ({operator}) runs on ONNX Runtime ({reason})"
    runner: Runner = _Hosted(session)
    if not session._opened.host:
        partitions = session._partitions
        settings = _on_threads(partitions._options, threads)
        runner = _Hybrid(partitions._model, settings, partitions._setup)
    return Model(runner, _fixed(shape) if shape else None, dtype, single, obstacle=obstacle)


@stored("dask.Hybrid")
class _Hybrid:
    """An ONNX model with parts on ONNX Runtime, which is set up again wherever it lands."""

    def __init__(self, model: Any, settings: Options, setup: Any = None) -> None:
        from faltung.onnx._branches import divide

        with options(**settings._asdict()):
            self._partitions = divide(model, setup)

    def __call__(self, x: Array) -> list[Array]:
        model = self._partitions._model
        return self._partitions.run(model.outputs, dict.fromkeys(model.inputs, x))

    def _stored(self) -> dict[str, Any]:
        own = self._partitions
        return {"model": own._model, "settings": own._options, "setup": own._setup}

    _restore = __init__


class _Hosted(Unpicklable):
    """A session that ONNX Runtime runs whole, under options that cannot be copied."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def __call__(self, x: Array) -> list[Array]:
        return list(self._session.run(None, dict.fromkeys(self._session._inputs, x)))

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "the session cannot leave this process, so use the threaded scheduler: "
            f"{self._session.report().handed_over[0]}"
        )


def _on_threads(settings: Options, threads: int) -> Options:
    return settings._replace(threads=min(integer("threads", threads, minimum=1), MAX_THREADS))


def _fixed(shape: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(size if type(size) is int else None for size in shape)


def _check_inputs(names: Sequence[str]) -> None:
    if len(names) != 1:
        raise ValueError(
            f"the model must have one input, got {list(names)}; "
            "several volumes can go in as the channels of one"
        )
