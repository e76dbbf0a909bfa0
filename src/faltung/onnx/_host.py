"""A part of a model that runs on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from faltung.api.arrays import Array
from faltung.onnx._model import Node
from faltung.onnx._values import Info


@dataclass
class HostPart:
    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]
    assumed: Mapping[str, Info]  # what later parts take some of the outputs to be
    graph = None
    session: Any = None
    prefix: str = ""  # of its inputs and outputs within the session
    placeholders: dict[str, Array] = field(default_factory=dict)

    def run(self, values: dict[str, Any], run_options: Any = None) -> None:
        feeds = self.placeholders | {self.prefix + name: values[name] for name in self.inputs}
        names = [self.prefix + name for name in self.outputs]
        values.update(zip(self.outputs, self.session.run(names, feeds, run_options), strict=True))
        for name, info in self.assumed.items():
            if not (info.dtype == values[name].dtype and info.admits(values[name].shape)):
                found = f"{values[name].dtype}{list(values[name].shape)}"
                raise ValueError(f"{name!r} is {found}, which is not what was inferred")
