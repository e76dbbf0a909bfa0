"""An ONNX model as a workload: its layers, and its time as a whole beside the peers'."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.bench.cases import relative_error
from faltung.bench.errors import UsageError, Warn
from faltung.bench.measure import BASELINE
from faltung.bench.models import LoadedModel
from faltung.bench.notations.reading import Reading
from faltung.bench.peers import PACKAGES, WHOLE_MODEL_PEERS, adapter
from faltung.bench.timing import Runnable, time_interleaved
from faltung.bench.workloads import Workload
from faltung.problem.options import current_options, options
from faltung.problem.problem import Problem
from faltung.problem.quantization import Encoding, Quantization


@dataclass(frozen=True)
class Race:
    """A whole model's calls, by engine."""

    is_quantized: bool
    seconds: dict[str, float]
    errors: dict[str, float]  # Of quantised or rounded outputs: from float32, or else from ours.


def model_workload(model: LoadedModel, dtype: str | None) -> Workload:
    """The convolutions that run on faltung, each with its bias, residual and activation."""
    reading = Reading(model.path, dtype=dtype)
    for problem in _problems(model):
        reading.add(problem)
    if not reading.layers:
        raise UsageError(f"{model.path}: no convolution runs on faltung")
    return Workload(model.path, reading.layers, [])


def race(
    model: LoadedModel, threads: int, rounds: int, packages: Collection[str], warn: Warn
) -> Race:
    """Beside those of these peers that are installed and read ONNX."""
    original = model.original or _unrounded(model)
    sessions = {"faltung": model.session, BASELINE: original}
    calls: dict[str, Runnable] = {
        name: partial(session.run, None, model.feeds)
        for name, session in sessions.items()
        if session
    }
    for package, name in PACKAGES.items():
        if name in WHOLE_MODEL_PEERS and package in packages and find_spec(package):
            calls |= _peer_call(name, model, threads, warn)
    seconds = time_interleaved({name: [call] for name, call in calls.items()}, rounds)
    if not (model.is_quantized or original):
        return Race(False, seconds, {})
    outputs = {name: _numbers(call()) for name, call in calls.items()}
    standard = outputs.pop(BASELINE if original else "faltung")
    errors = {name: relative_error(y, standard) for name, y in outputs.items()}
    return Race(model.is_quantized, seconds, errors)


def _unrounded(model: LoadedModel) -> Any:
    """Its session in float32, if the options allow bfloat16."""
    if model.is_saved or model.is_quantized or not current_options().allows_bfloat16:
        return None
    with options(precision=BASELINE):
        return type(model.session)(model.content)


def _peer_call(name: str, model: LoadedModel, threads: int, warn: Warn) -> dict[str, Runnable]:
    try:
        if model.onnx_model is None:
            return {}
        call = adapter(name).model_call(model.onnx_model, model.feeds, threads)
        call()
    except Exception as error:  # Each engine has exceptions of its own for what it cannot run.
        warn(f"{name} is left out of the whole model's timing: {error}")
        return {}
    return {name: call}


def _numbers(outputs: Any) -> Array:
    """Those of all outputs that are arrays of numbers, in one vector."""
    arrays = [y for y in outputs if isinstance(y, np.ndarray) and y.dtype.kind in "fiu"]
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])


def _rounding_once(quantization: Quantization) -> Encoding:
    """A graph may round a sum before it adds the residual, which a layer alone cannot ask for."""
    return replace(quantization._encoding, sum_levels=None)


def _problems(model: LoadedModel) -> Iterator[Problem]:
    for graph in model.graphs:
        if not graph._latest:  # ONNX Runtime took the call.
            continue
        nodes = graph._network.nodes
        for node in nodes.values():
            op: Any = node.op
            if getattr(op, "kind", None) in ("forward", "transposed"):
                x, w, *rest = (nodes[source].dtype for source in node.inputs)
                yield Problem(
                    *(graph._latest.shapes[source] for source in node.inputs[:2]),
                    **vars(op.sliding),
                    transposed=op.kind == "transposed",
                    output_padding=op.output_padding,
                    dtype=x,
                    w_dtype=w if op.bytes else None,
                    residual_dtype=rest[-1] if op.bytes and op.residual else None,
                    quantization=op.bytes and _rounding_once(op.bytes.quantization),
                    memory_format="channels_last",
                    bias=op.bias,
                    residual=op.residual,
                    activation=op.activation,
                    packed=True,
                )
