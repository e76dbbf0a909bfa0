"""A part of a model that runs on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from faltung._arrays import Array
from faltung.onnx._model import Node


@dataclass
class HostPart:
    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]
    graph = None
    session: Any = None
    prefix: str = ""  # of its inputs and outputs within the session
    placeholders: dict[str, Array] = field(default_factory=dict)

    def run(self, values: dict[str, Any]) -> None:
        feeds = self.placeholders | {self.prefix + name: values[name] for name in self.inputs}
        try:
            results = self.session.run([self.prefix + name for name in self.outputs], feeds)
        except Exception as error:  # its errors have no common base
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise ValueError(f"ONNX Runtime cannot run these inputs: {error}") from error
        values.update(zip(self.outputs, results, strict=True))
