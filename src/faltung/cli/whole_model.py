"""What the subcommands do with an ONNX model, as opposed to a list of layers."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import typer

from faltung.cli.console import USAGE_STATUS, counted, fail, milliseconds, print_json
from faltung.cli.models import Loaded
from faltung.cli.notations.reading import Reading
from faltung.cli.summaries import Json
from faltung.cli.timing import Call, time_interleaved
from faltung.cli.workloads import Workload
from faltung.planner.tuning import machine_name
from faltung.problem.options import Options
from faltung.problem.problem import Problem
from faltung.problem.text import plain

_PEER = "ONNX Runtime"


def model_workload(model: Loaded, dtype: str | None) -> Workload:
    """The convolutions that run on faltung, each with its bias, residual and activation."""
    reading = Reading(model.path)
    for problem in _problems(model, dtype):
        reading.add(problem)
    if not reading.layers:
        fail(f"{model.path}: no convolution runs on faltung", USAGE_STATUS)
    return Workload(model.path, reading.layers, [])


def time_model(model: Loaded, threads: int, rounds: int, with_peer: bool) -> dict[str, float]:
    """Seconds for a whole call, by engine."""
    engines: dict[str, list[Call]] = {"faltung": [lambda: model.session.run(None, model.feeds)]}
    if with_peer and find_spec("onnxruntime"):
        from faltung.cli.peers.with_onnxruntime import model_calls

        engines |= (
            {_PEER: calls} if (calls := model_calls(model.path, model.feeds, threads)) else {}
        )
    return time_interleaved(engines, rounds)


def times_line(seconds: dict[str, float]) -> str:
    line = f"The whole model: {milliseconds(seconds['faltung'])} ms"
    if _PEER not in seconds:
        return line
    ratio = seconds[_PEER] / seconds["faltung"]
    return f"{line}, {ratio:.2f}x {_PEER} ({milliseconds(seconds[_PEER])} ms)"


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
    }


def spelled(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{value.dtype}[{'x'.join(map(str, value.shape))}]"


def _problems(model: Loaded, dtype: str | None) -> Iterator[Problem]:
    for graph in model.session.report().graphs:
        assert graph._latest
        for node in graph._network.nodes.values():
            op: Any = node.op
            if getattr(op, "kind", None) in ("forward", "transposed"):
                yield Problem(
                    *(graph._latest.shapes[source] for source in node.inputs[:2]),
                    **vars(op.sliding),
                    transposed=op.kind == "transposed",
                    output_padding=op.output_padding,
                    dtype=dtype or node.dtype,
                    memory_format="channels_last",
                    bias=op.bias,
                    residual=op.residual,
                    activation=op.activation,
                    packed=True,
                )
