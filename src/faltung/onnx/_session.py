"""The session: ONNX Runtime's interface, and the checks of what it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung._arrays import readable
from faltung.graph.report import Profile
from faltung.onnx._messages import TensorProto
from faltung.onnx._model import load
from faltung.onnx._report import Report
from faltung.onnx._schedule import Schedules
from faltung.onnx._settings import SessionOptions, get_available_providers
from faltung.onnx._values import Info, declared
from faltung.problem.checks import integer
from faltung.problem.options import options


class NodeArg(NamedTuple):
    """An input or output of a model. `type` reads as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    """What a model says of itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs an ONNX model from a path or bytes, as `onnxruntime.InferenceSession` does.

    What faltung lacks runs on ONNX Runtime, and `report()` says what runs where. A session keeps
    the options that it was built under, and any number of threads may run it. It runs on the CPU,
    whichever providers are named.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(sess_options, str | list | tuple | Mapping):
            raise TypeError(f"sess_options must be a SessionOptions or None, got {sess_options!r}")
        threads = integer(
            "intra_op_num_threads", getattr(sess_options, "intra_op_num_threads", 0), 0
        )
        model = load(path_or_bytes)
        self._proto, self._inputs, self._outputs = model.proto, model.inputs, model.outputs
        self._settings = sess_options or SessionOptions()
        with options(threads=threads) if threads else options():
            self._schedules = Schedules(model, sess_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, with the shapes of `get_outputs`.

        input_feed: for each of `get_inputs`, an array of its shape and type, with any strides.
        """
        if isinstance(output_names, str) or any(n not in self._outputs for n in output_names or ()):
            raise ValueError(
                f"output_names must be None or a list of some of {self._outputs}, "
                f"got {output_names!r}"
            )
        values = self._checked(input_feed)
        self._schedules.find(values).run(values)
        return [values[name] for name in output_names or self._outputs]

    def report(self) -> Report:
        """What runs where. Print it, or read its `parts`, `graphs` and `unsupported`."""
        if self._schedules.latest is None:
            raise RuntimeError(
                f"run the model first: its graph depends on {self._schedules.parameters}"
            )
        return self._schedules.latest.report

    def profile(self, input_feed: Mapping[str, Any], repeats: int = 5) -> list[Profile]:
        """For each of the report's `graphs`, each node's time and shape. It is fed as `run` is."""
        values = self._checked(input_feed)
        return self._schedules.find(values).profile(values, repeats)

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each. A size that varies is a name or None."""
        return [_argument(each) for each in self._proto.graph.input if each.name in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        """As `get_inputs`, in the order of `run`'s results."""
        return [_argument(each) for each in self._proto.graph.output]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: every initializer is a constant."""
        return []

    def get_providers(self) -> list[str]:
        """The same whichever were named: the session runs on the CPU."""
        return get_available_providers()

    def get_session_options(self) -> Any:
        """The `sess_options` that were given, or the defaults."""
        return self._settings

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, names, descriptions, version and `custom_metadata_map`."""
        model, graph = self._proto, self._proto.graph
        return ModelMetadata(
            model.producer_name,
            graph.name,
            graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, dict | Mapping):
            raise TypeError(
                f"input_feed must map {list(self._inputs)} to arrays, got {type(feed).__name__}"
            )
        if feed.keys() != self._inputs.keys():
            raise ValueError(f"the model takes the inputs {list(self._inputs)}, got {list(feed)}")
        return {name: _checked(name, info, feed[name]) for name, info in self._inputs.items()}


def _checked(name: str, info: Info, value: Any) -> Any:
    dtype, shape = info
    if dtype is None:  # no tensor, and so ONNX Runtime's to check
        return value
    if isinstance(value, list | tuple) or dtype.hasobject:
        value = np.asarray(value, dtype)
    array = readable(
        f"input {name!r}", np.asarray(value) if isinstance(value, np.generic) else value
    )
    if array.dtype != dtype:
        raise TypeError(f"input {name!r} must have dtype {dtype}, got {array.dtype}")
    if shape is None or shape == array.shape:
        return array
    pairs = zip(shape, array.shape, strict=False)
    if len(shape) != array.ndim or any(type(a) is int and a != b for a, b in pairs):
        raise ValueError(f"input {name!r} must have shape {shape}, got {array.shape}")
    return array


def _argument(value: Any) -> NodeArg:
    return NodeArg(value.name, _type_name(value.type), list(declared(value.type).shape or ()))


def _type_name(proto: Any) -> str:
    def element(code: int) -> str:
        return str(TensorProto.DataType.Name(code)).lower()

    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({element(proto.map_type.key_type)},{_type_name(proto.map_type.value_type)})"
            )
    return f"tensor({element(proto.tensor_type.elem_type)})"
