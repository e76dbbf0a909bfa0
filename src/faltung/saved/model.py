"""A loaded model. It runs its saved code where that serves, and compiles its graph for the rest."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import numpy as np

from faltung.api.arrays import deliver, is_tensor
from faltung.api.entries import entry_point
from faltung.ort.element_types import tensor_dtype
from faltung.ort.feeds import check_output_names, checked_input
from faltung.ort.interface import Interface, ModelMetadata, NodeArg
from faltung.ort.termination import terminable
from faltung.ort.values import as_ort_value
from faltung.pickles import stored
from faltung.problem.dtypes import FLOATS
from faltung.problem.options import Options, current_options
from faltung.problem.text import plain
from faltung.runtime.thread_limit import on_pytorchs_team
from faltung.saved.compiled import Compiled, Running, layout
from faltung.saved.container import Container
from faltung.saved.objects import read_object
from faltung.saved.routes import NotSavedError
from faltung.saved.summary import Summary, summarise

# What machine code is bound to. The file's hold, unless others are asked for as it loads.
_BUILT_IN = "numerics", "deterministic", "workspace_limit", "algorithm", "precision"


def load(path_or_bytes: Any) -> SavedModel:
    """The model in a file that `faltung compile` or a `save` method wrote.

    The file holds machine code, so trust it as you would a pickle or a shared library. It is a
    `ValueError` if it is truncated or damaged. The model runs on the `threads` that are in force.
    """
    if isinstance(path_or_bytes, str | os.PathLike):
        path_or_bytes = os.fsdecode(path_or_bytes)
    elif not isinstance(path_or_bytes, bytes | bytearray | memoryview):
        raise TypeError(f"the model must be a path or bytes, got {type(path_or_bytes).__name__}")
    return SavedModel(path_or_bytes, current_options())


def release() -> str:
    return str(import_module("faltung").__version__)


@stored("saved.Model")
class SavedModel(Interface):
    """What `load` returns. Use it as an ONNX session, or call it as a compiled graph.

    Any number of threads may. Printing it shows what the file holds, and what of that runs here.
    """

    def __init__(self, source: Any, asked: Options) -> None:
        self._container = container = Container(source)
        self._manifest = manifest = container.manifest
        self._is_graph = manifest["kind"] == "graph"
        self._asked, self._outputs = asked, [name for name, _, _ in manifest["outputs"]]
        self._inputs = {
            name: (tensor_dtype(kind), shape and tuple(shape))
            for name, kind, shape in manifest["inputs"]
        }
        saved = {name: manifest["options"].get(name, getattr(asked, name)) for name in _BUILT_IN}
        changes = {
            name: value
            for name in _BUILT_IN
            if (value := getattr(asked, name)) not in (saved[name], Options._field_defaults[name])
        }
        self._options = asked._replace(**saved | changes)
        self._compiled: Compiled | None = None
        self._running: Running | None = None
        self._opened: Any = None
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit one held
        self._has_compiled = False
        self._status = self._start(changes)
        if not self._running:
            self._log(self._status)

    @entry_point
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, with the shapes of `get_outputs`.

        input_feed: for each of `get_inputs`, an array of its shape and type, with any strides.
        run_options: ONNX Runtime's `RunOptions`.
        """
        names = check_output_names(output_names, self._outputs)
        try:
            return self._run_saved(names, input_feed, run_options)
        except NotSavedError as error:
            self._log(f"it was not saved for {error}")
        portable = self._portable
        if not self._is_graph:
            return list(portable.run(names, input_feed, run_options))
        with nullcontext() if run_options is None else terminable(run_options):
            results = portable._run(list(self._checked(input_feed).values()))
        return [results[self._outputs.index(name)] for name in names]

    @entry_point
    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """From arrays of the inputs' shapes, in order or by name: the output, or a tuple."""
        names = list(self._inputs)
        if len(arrays) > len(names) or named.keys() != set(names[len(arrays) :]):
            raise TypeError(
                f"the model takes the inputs {names}, "
                f"got {len(arrays)} by position and {list(named)} by name"
            )
        feed = dict(zip(names, arrays, strict=False), **named)
        if names and is_tensor(feed[names[0]]):
            outputs = on_pytorchs_team(self._options, self.run, None, feed)
        else:
            outputs = self.run(None, feed)
        results = tuple(deliver(y, feed[names[0]] if names else y, None) for y in outputs)
        return results[0] if self._manifest["single"] else results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, from and to ONNX Runtime's `OrtValue`s."""
        arguments = output_names, input_dict_ort_values, run_options
        if not all(each.type.startswith("tensor") for each in self.get_outputs()):
            return list(self._portable.run_with_ort_values(*arguments))
        return list(map(as_ort_value, self.run(*arguments)))

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each. A size that varies is a name or None."""
        return self._arguments("inputs")

    def get_outputs(self) -> list[NodeArg]:
        """As `get_inputs`, in the order of `run`'s results."""
        return self._arguments("outputs")

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that a call may feed. Such a call uses the portable graph."""
        return self._arguments("overridable")

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, names, descriptions, version and `custom_metadata_map`."""
        metadata = self._manifest["metadata"]
        entries = dict(metadata["custom_metadata_map"])
        return ModelMetadata(**metadata | {"custom_metadata_map": entries})

    def get_session_options(self) -> Any:
        """Those of the session that was saved."""
        return self._session.get_session_options()

    def report(self) -> Any:
        """What runs where, as a session's `report` says it of the portable graph."""
        return self._session.report()

    def profile(self, input_feed: Mapping[str, Any], repeats: int = 5) -> list[Any]:
        """For each compiled graph, each node's time and shape. It uses the portable graph."""
        if self._is_graph:
            return [self._portable.profile(*self._checked(input_feed).values(), repeats=repeats)]
        return list(self._portable.profile(input_feed, repeats))

    def save(
        self, path: Any, *feeds: Mapping[str, Any], isa: str | Sequence[str] = "native"
    ) -> None:
        """Build it anew for this release: for the `feeds`, or else for the shapes that it has."""
        calls = [] if feeds else self._manifest["calls"]
        if any(dtype not in FLOATS for call in calls for dtype, _ in call.values()):
            raise ValueError("give `save` a feed for each size, since integers may decide sizes")
        blanks = [
            {name: np.zeros(shape, self._inputs[name][0]) for name, (_, shape) in call.items()}
            for call in calls
        ]
        self._portable.save(path, *map(dict, feeds or blanks), isa=isa)

    def __str__(self) -> str:
        return f"{plain(self._container.name)}: {self._summary}"

    def __repr__(self) -> str:
        return f"<SavedModel of {', '.join(self._inputs) or 'no inputs'}>"

    def _start(self, changes: Mapping[str, Any]) -> str:
        """Load the best build, and say which that is or why there is none."""
        manifest, container = self._manifest, self._container
        if (manifest["release"], manifest["layout"]) != (release(), layout()):
            other = "another state of" if manifest["release"] == release() else "release"
            return f"its code is from {other} {manifest['release']}, and this is {release()}"
        self._compiled = compiled = read_object(container, manifest["compiled"], self._options)
        if changes:
            asked = ", ".join(f"{name}={value!r}" for name, value in changes.items())
            return f"it was not saved under {asked}"
        if isinstance(best := compiled.best_build(), str):
            return best
        needs, block = best
        try:
            self._running = Running(container, compiled, block, self._options)
        except OSError as error:
            return f"its {needs.name} code cannot be loaded: {error}"
        return f"its {needs.name} code runs here"

    def _run_saved(self, names: Sequence[str], feed: Any, run_options: Any) -> list[Any]:
        """It raises `NotSavedError` for a call that only the portable graph can take."""
        self._container.check_unchanged()
        values = self._checked(feed)
        if not self._running:
            raise NotSavedError("this machine")
        if run_options is None:
            self._running.run(values, None)
        elif self._manifest["overridable"]:
            raise NotSavedError("run_options, whose adapters may feed its initializers")
        else:
            with terminable(run_options):
                self._running.run(values, run_options)
        return [values[name] for name in names]

    def _checked(self, feed: Any) -> dict[str, Any]:
        inputs, manifest = self._inputs, self._manifest
        if not isinstance(feed, dict | Mapping):
            kind = type(feed).__name__
            raise TypeError(f"input_feed must map {list(inputs)} to arrays, got {kind}")
        if feed.keys() != inputs.keys():
            optional = {name for name, kind, _ in manifest["inputs"] if kind.startswith("optional")}
            known = {*inputs, *(name for name, _, _ in manifest["overridable"])}
            given = {name for name, value in feed.items() if value is not None or name in inputs}
            if inputs.keys() - optional <= given <= known:
                raise NotSavedError(f"the inputs {list(feed)}")
            raise ValueError(f"the model takes the inputs {list(inputs)}, got {list(feed)}")
        if not self._is_graph and any(value is None for value in feed.values()):
            raise NotSavedError("an input of None")
        return {name: checked_input(name, *info, feed[name]) for name, info in inputs.items()}

    def _arguments(self, which: str) -> list[NodeArg]:
        return [
            NodeArg(name, kind, list(shape or ())) for name, kind, shape in self._manifest[which]
        ]

    @property
    def _summary(self) -> Summary:
        build = self._running.build if self._running else None
        return summarise(self._container, self._compiled, build, self._status)

    @property
    def _session(self) -> Any:
        if self._is_graph:
            raise TypeError(f"{self._container.name} was saved from a graph: print it instead")
        return self._portable

    @property
    def _portable(self) -> Any:
        """The session or the compiled graph that was saved."""
        self._container.check_unchanged()
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._opened is None:
                block = self._manifest["portable"]
                self._opened = read_object(self._container, block, self._options)
        return self._opened

    def _log(self, reason: str) -> None:
        """Once, since a model that sees many sizes would fill the log."""
        if not self._has_compiled:
            import logging  # Only those who have to compile pay for the import.

            self._has_compiled, name = True, self._container.name
            message = "%s is compiled from its portable graph: %s"
            logging.getLogger("faltung.saved").warning(message, name, reason)

    def _stored(self) -> dict[str, Any]:
        """With the whole file, which may be gone when the copy is made."""
        self._container.check_unchanged()
        return {"source": self._container.memory.tobytes(), "asked": self._asked}

    _restore = __init__
