"""What the subcommands do with an ONNX model, as opposed to a list of layers."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import typer

from faltung.api.arrays import Array
from faltung.cli.cases import relative_error
from faltung.cli.console import USAGE_STATUS, counted, fail, milliseconds, print_json, warn
from faltung.cli.measure import BASELINE
from faltung.cli.models import Loaded
from faltung.cli.notations.reading import Reading
from faltung.cli.peers import PACKAGES, WHOLE_MODEL_PEERS, adapter
from faltung.cli.summaries import Json
from faltung.cli.timing import Call, time_interleaved
from faltung.cli.workloads import Workload
from faltung.planner.tuning import machine_name
from faltung.problem.options import Options
from faltung.problem.problem import Problem
from faltung.problem.quantization import Encoding, Quantization
from faltung.problem.text import plain


@dataclass(frozen=True)
class Race:
    """A whole model's calls, by engine."""

    is_quantized: bool
    seconds: dict[str, float]
    errors: dict[str, float]  # Of a quantised model's outputs: from float32, or else from ours.


def model_workload(model: Loaded, dtype: str | None) -> Workload:
    """The convolutions that run on faltung, each with its bias, residual and activation."""
    reading = Reading(model.path, dtype=dtype)
    for problem in _problems(model):
        reading.add(problem)
    if not reading.layers:
        fail(f"{model.path}: no convolution runs on faltung", USAGE_STATUS)
    return Workload(model.path, reading.layers, [])


def race(model: Loaded, threads: int, rounds: int, packages: Collection[str]) -> Race:
    """Beside those of these peers that are installed and read ONNX."""
    sessions = {"faltung": model.session, BASELINE: model.original}
    calls: dict[str, Call] = {
        name: partial(session.run, None, model.feeds)
        for name, session in sessions.items()
        if session
    }
    for package, name in PACKAGES.items():
        if name in WHOLE_MODEL_PEERS and package in packages and find_spec(package):
            calls |= _peer_call(name, model, threads)
    seconds = time_interleaved({name: [call] for name, call in calls.items()}, rounds)
    if not model.is_quantized:
        return Race(False, seconds, {})
    outputs = {name: _numbers(call()) for name, call in calls.items()}
    standard = outputs.pop(BASELINE if model.original else "faltung")
    return Race(True, seconds, {name: relative_error(y, standard) for name, y in outputs.items()})


def race_lines(race: Race, workload: Workload) -> Iterator[str]:
    ours = race.seconds["faltung"]
    rivals = [
        f"{seconds / ours:.2f}x {name} ({milliseconds(seconds)} ms)"
        for name, seconds in race.seconds.items()
        if name != "faltung"
    ]
    converted = any(layer.problem.dtype != "float32" for layer in workload.layers)
    kind = " in int8" if race.is_quantized else " as it is stored" * converted
    yield ", ".join([f"The whole model{kind}: {milliseconds(ours)} ms", *rivals])
    if race.errors:
        standard = "the float32 model's" if BASELINE in race.seconds else "faltung's"
        errors = ", ".join(f"{name} {error:.1e}" for name, error in race.errors.items())
        yield f"Relative L2 distance of its outputs from {standard}: {errors}"


def race_json(race: Race) -> Json:
    return {"model_seconds": race.seconds} | ({"model_errors": race.errors} if race.errors else {})


def describe_model(model: Loaded, options: Options, as_json: bool, **more: Any) -> None:
    """What runs where, and each compiled graph with its plans."""
    if as_json:
        print_json(model_json(model, options) | more)
        return
    typer.echo(model_heading(model, options))
    report = model.session.report()
    typer.echo(str(report))
    for number, part in enumerate(report.parts, 1):
        if part.graph:
            typer.echo(f"\nPart {number}\n{part.graph}")


def model_heading(model: Loaded, options: Options) -> str:
    inputs = [f"{plain(name)} {spelled(array)}" for name, array in model.feeds.items()]
    return f"{model.path}: {', '.join([*inputs, counted(options.threads, 'thread')])}"


def model_json(model: Loaded, options: Options) -> Json:
    report = model.session.report()
    return {
        "model": model.path,
        "machine": machine_name(),
        "options": options._asdict(),
        "inputs": {name: spelled(array) for name, array in model.feeds.items()},
        "outputs": {name: spelled(array) for name, array in model.outputs.items()},
        "parts": [
            part._asdict() | {"graph": part.graph and str(part.graph)} for part in report.parts
        ],
        "unsupported": [refusal._asdict() for refusal in report.unsupported],
        "handed_over": report.handed_over,
    }


def spelled(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{value.dtype}[{'x'.join(map(str, value.shape))}]"


def _peer_call(name: str, model: Loaded, threads: int) -> dict[str, Call]:
    try:
        call = adapter(name).model_call(model.content, model.feeds, threads)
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


def _problems(model: Loaded) -> Iterator[Problem]:
    for graph in model.session.report().graphs:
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
