"""Writing a saved model: its graphs as records, at the sizes of some calls and for some CPUs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import count
from operator import index
from typing import Any, Protocol

import numpy as np

from faltung.api.arrays import Array, address, element_strides
from faltung.graph.instance import Instance, Layout, Runnable
from faltung.graph.network import Network
from faltung.graph.placed import ABSOLUTE, FIRST_ARGUMENT
from faltung.graph.report import describe
from faltung.graph.sizes import are_known
from faltung.jit.steps import native_runner
from faltung.jit.target import Target, building_for, detected_target, named_target, runnable
from faltung.ort.element_types import tensor_type
from faltung.ort.interface import ModelMetadata
from faltung.ort.sessions import SessionRecord
from faltung.planner import trials
from faltung.problem.options import Options
from faltung.runtime.loader import bundle
from faltung.runtime.program import NativeRunner
from faltung.saved.builds import Argument, Build, GraphRecord, Needs
from faltung.saved.compiled import Compiled, layout
from faltung.saved.container import Writer, check_replaceable
from faltung.saved.model import release
from faltung.saved.objects import write_object
from faltung.saved.routes import Action, Choice, Expect, GraphCall
from faltung.system.features import UNUSED_FEATURES, architecture, cpu_features, cpu_signature
from faltung.system.mapped_files import replacing

NATIVE = "native"
MOST_CALLS = 16  # that are saved unasked
_AVX2 = "avx avx2 bmi bmi2 cx16 f16c fma lzcnt movbe popcnt sahf sse3 sse4.1 sse4.2 ssse3"
# The machine of each instruction set, and what LLVM takes for granted on its plainest CPU.
_ISAS = {
    "sse": ("x86_64", ""),
    "avx2": ("x86_64", _AVX2),
    "avx512": ("x86_64", f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"),
    "neon": ("aarch64", ""),
}


class _Graph(Protocol):
    """A `CompiledGraph`."""

    _network: Network
    _options: Options
    _single: bool

    def _layouts(self, inputs: Sequence[Array]) -> list[Layout]: ...

    def _runnable(self, layouts: Sequence[Layout]) -> Runnable: ...

    def _instance_for(self, inputs: Sequence[Array]) -> Instance: ...


class Recording:
    """It collects the routes of sample calls, and the graphs and sessions that those run.

    `isa` names the instruction sets to build for, in a list or with commas.
    """

    def __init__(self, path: Any, isa: str | Sequence[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
        self._path, self._targets = os.fsdecode(path), targets(isa)
        check_replaceable(self._path)
        self._graphs: dict[Any, tuple[_Graph, Sequence[Array]]] = {}
        self._routes: list[Sequence[Action]] = []
        self._calls: list[dict[str, Any]] = []
        self.sessions: list[SessionRecord] = []

    def graph(self, graph: _Graph, inputs: Sequence[Array]) -> int:
        """The number of a graph, for inputs such as these."""
        key = graph, *((array.shape, array.strides) for array in inputs)
        self._graphs.setdefault(key, (graph, inputs))
        return list(self._graphs).index(key)

    def add_route(self, feed: Mapping[str, Any], route: Sequence[Action]) -> None:
        self._routes.append(route)
        arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
        call = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        self._calls += [call] * (call not in self._calls)

    def write(self, portable: object, options: Options, interface: dict[str, Any]) -> None:
        """`interface` is what the manifest says of the model."""
        with replacing(self._path) as file:
            writer = Writer(file)
            builds = []
            for name, target in self._targets.items():
                build = self._build(name, target, options)
                builds.append((needs_of(name, target), write_object(writer, build)))
            routes = Choice(self._routes, [name for name, _, _ in interface["outputs"]])
            writer.finish(
                {
                    "release": release(),
                    "layout": layout(),
                    "options": options._asdict(),
                    "calls": self._calls,
                    "compiled": write_object(writer, Compiled(routes, self.sessions, builds)),
                    "portable": write_object(writer, portable),
                    **interface,
                }
            )

    def _build(self, name: str, target: Target, options: Options) -> Build:
        if name == NATIVE:
            records = [_record(*each) for each in self._graphs.values()]
        else:
            with building_for(target):
                can_measure = runnable(target) == target
                if options.search == "measure" and not can_measure:
                    message = f"this CPU cannot run {name} code, so its plans are not measured"
                    warnings.warn(message, RuntimeWarning, stacklevel=4)
                twins = {graph: _twin(graph, can_measure) for graph, _ in self._graphs.values()}
                records = [_record(twins[graph], arrays) for graph, arrays in self._graphs.values()]
        runner = list(map(index, native_runner(target)))
        kernels = (index(step.kernel) for record in records for step in record.steps)
        image, offsets = bundle([*runner, *kernels])
        relocated = [
            record._replace(
                steps=[s._replace(kernel=offsets[index(s.kernel)]) for s in record.steps]
            )
            for record in records
        ]
        entries = NativeRunner(*map(offsets.__getitem__, runner))
        return Build(image, entries, options.threads, relocated)


def targets(isa: str | Sequence[str]) -> dict[str, Target]:
    """By name. All are for this operating system."""
    words = isa.split(",") if isinstance(isa, str) else isa
    names = [str(word).strip().lower() for word in words]
    if not names or not set(names) <= {NATIVE, *_ISAS}:
        raise ValueError(f"isa must name some of {NATIVE}, {', '.join(_ISAS)}, got {isa!r}")
    system = detected_target().triple.partition("-")[2]
    return {
        name: detected_target()
        if name == NATIVE
        else named_target(name, f"{_ISAS[name][0]}-{system}")
        for name in names
    }


def save_graph(
    graph: _Graph, path: Any, samples: Sequence[Sequence[Array]], isa: str | Sequence[str]
) -> None:
    """Each sample has the graph's inputs."""
    recording, network = Recording(path, isa), graph._network
    inputs, outputs = ([network.nodes[i] for i in end] for end in (network.inputs, network.outputs))
    names, results = [node.name for node in inputs], list[str]()
    for node in outputs:  # one may be an input, or be returned twice
        name = node.name
        while name in (*names, *results):
            name += "'"
        results.append(name)
    for sample in samples:
        feed = dict(zip(names, (np.array(x, order="K") for x in sample), strict=True))
        graph._instance_for(list(feed.values()))  # which checks them
        call = GraphCall(recording.graph(graph, list(feed.values())), names, results)
        recording.add_route(feed, [*map(Expect.like, feed, feed.values()), call])

    def declared(name: str, node: Any) -> tuple[Any, ...]:
        shape = [n if type(n) is int else None if repr(n) == "?" else repr(n) for n in node.shape]
        return name, tensor_type(node.declared), shape

    interface = {
        "kind": "graph",
        "inputs": list(map(declared, names, inputs)),
        "outputs": list(map(declared, results, outputs)),
        "overridable": [],
        "single": graph._single,
        "metadata": ModelMetadata("faltung", "", "", "", "", 0, {})._asdict(),
        "report": "",
    }
    recording.write(graph, graph._options, interface)


def blank_calls(network: Network, layouts: Sequence[Sequence[Layout]]) -> list[list[Array]]:
    """Inputs for the latest of these calls. Without any, for the sizes that are declared."""
    nodes: list[Any] = [network.nodes[i] for i in network.inputs]
    if not layouts:
        require_fixed({node.name: are_known(node.shape) for node in nodes})
        return [[np.zeros(node.shape, node.declared) for node in nodes]]
    by_size = {tuple(layout.shape for layout in call): call for call in layouts}
    return [
        [blank(*layout, node.declared) for layout, node in zip(call, nodes, strict=True)]
        for call in list(by_size.values())[-MOST_CALLS:]
    ]


def require_fixed(inputs: Mapping[str, bool]) -> None:
    if varying := [name for name, is_fixed in inputs.items() if not is_fixed]:
        raise ValueError(
            f"the size of input {varying[0]!r} varies: run the model at the sizes to save, "
            "or give `save` a sample of each"
        )


def blank(shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Dense zeros, whose axes are in the order of these strides."""
    steps = [abs(stride) * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    order = sorted(range(len(shape)), key=lambda axis: (steps[axis] > 0, -steps[axis]))
    if sorted(moving := [axis for axis in order if steps[axis]]) == moving:
        return np.zeros(shape, dtype)
    return np.zeros([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def _twin(graph: _Graph, can_measure: bool) -> _Graph:
    """Without the plans and the packed weights."""
    options = graph._options if can_measure else graph._options._replace(search="heuristic")
    kind: Any = type(graph)
    twin: _Graph = kind(copy(graph._network), options, graph._single)
    return twin


def _record(graph: _Graph, arrays: Sequence[Array]) -> GraphRecord:
    """Of what a call runs, which may be a replay. Only a lowering can describe itself."""
    record = record_of(graph._runnable(graph._layouts(arrays)), arrays)
    return record._replace(description=describe(graph._network, graph._instance_for(arrays)))


def record_of(runnable: Runnable, arrays: Sequence[Array]) -> GraphRecord:
    """Whatever its kernels are, a step finds all memory through its operands.

    Its kernels are still those of this process.
    """
    found, operands = runnable.outline, runnable.operands.copy()
    inputs = [Argument(array.shape, element_strides(array), array.dtype) for array in arrays]
    outputs = [Argument(*own, dtype) for own, dtype in found.outputs]
    constants = {id(array): array for array in found.constants}
    bases = dict(zip(constants, count(FIRST_ARGUMENT + len(inputs) + len(outputs))))
    places = np.flatnonzero((operands[0] == ABSOLUTE) & (operands[1] != 0))
    for place, array in zip(places, found.constants, strict=True):
        operands[:, place] = bases[id(array)], operands[1, place] - address(array)
    sizes = runnable.arena_bytes, runnable.workspace_bytes
    return GraphRecord(found.steps, *sizes, inputs, outputs, [*constants.values()], operands, "")


def needs_of(name: str, target: Target) -> Needs:
    """Another model of CPU may not be as good at special instructions as this one's trial found.

    Nor can it be asked for a feature that only LLVM knows.
    """
    if name != NATIVE or not target.features:
        machine, features = _ISAS[target.isa]
        return Needs(target.isa, target.isa, f"{target.system}-{machine}", features.split(), None)
    used = {each[1:] for each in target.features.split(",") if each[:1] == "+"} - UNUSED_FEATURES
    is_special = trials.TRUSTED in trials.verdicts.values() and (
        target.native_dots or target.has_matrix_unit
    )
    signature = cpu_signature() if is_special or used - cpu_features() else None
    isa = "amx" if "amx-tile" in used else target.isa
    return Needs(target.cpu, isa, architecture(), sorted(used & cpu_features()), signature)
