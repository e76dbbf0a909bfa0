"""Inputs and outputs that are named once, and then serve many calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.ort.values import array_at, as_array, as_ort_value, lend


class IOBinding:
    """As ONNX Runtime's, for memory on the CPU. A session's `io_binding` makes one.

    A run reads what the bound arrays hold at that time, and fills the bound buffers.
    """

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}  # by output, or None for one that a run allocates
        self._results: list[Any] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """An array of the input's shape and type."""
        self._inputs[self._input(name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        """An `OrtValue` of the input's shape and type."""
        self._inputs[self._input(name)] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """A C-contiguous array at this address, which the caller keeps alive."""
        _check_device(device_type)
        self._inputs[self._input(name)] = array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output. Given an address, its values go there in C order."""
        _check_device(device_type)
        if buffer_ptr is None:
            self._bind(name, None)
        elif element_type is None or shape is None:
            raise ValueError("buffer_ptr needs an element_type and a shape")
        else:
            self._bind(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        """Ask for an output, whose values go into this `OrtValue`."""
        _check_device(ortvalue.device_name())
        self._bind(name, ortvalue)

    def get_outputs(self) -> list[Any]:
        """The latest results as `OrtValue`s, in the order in which they were bound."""
        values = self._results = [
            lend(each) if each is buffer and isinstance(each, np.ndarray) else as_ort_value(each)
            for each, buffer in zip(self._latest(), self._buffers.values(), strict=True)
        ]
        return values.copy()

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the latest results as arrays, in the order in which they were bound."""
        return [as_array(each).copy() for each in self._latest()]

    def clear_binding_inputs(self) -> None:
        """Forget all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forget all outputs."""
        self._buffers, self._results = {}, None

    def synchronize_inputs(self) -> None:
        """Nothing is pending on a CPU."""

    def synchronize_outputs(self) -> None:
        """Nothing is pending on a CPU."""

    def _input(self, name: str) -> str:
        if name not in self._inputs:
            session = self._session
            _check_name(name, [*session.get_inputs(), *session.get_overridable_initializers()])
        return name

    def _bind(self, name: str, buffer: Any) -> None:
        if name not in self._buffers:
            _check_name(name, self._session.get_outputs())
        self._buffers[name], self._results = buffer, None

    def _latest(self) -> list[Any]:
        results = self._results or list(self._buffers.values())
        if any(each is None for each in results):
            raise RuntimeError("there are no results yet: call run_with_iobinding first")
        return results

    def _run(self, run_options: Any) -> None:
        if not self._buffers:
            raise ValueError("no output is bound")
        results = self._session.run(list(self._buffers), self._inputs, run_options)
        for position, (name, buffer) in enumerate(self._buffers.items()):
            if buffer is not None:
                _fill(name, as_array(buffer), results[position])
                results[position] = buffer
        self._results = results


def _fill(name: str, buffer: Array, result: Array) -> None:
    if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
        raise ValueError(
            f"output {name!r} is {result.dtype}{list(result.shape)}, "
            f"but its buffer is {buffer.dtype}{list(buffer.shape)}"
        )
    buffer[...] = result


def _check_name(name: str, arguments: Sequence[Any]) -> None:
    if name not in (names := [each.name for each in arguments]):
        raise ValueError(f"name must be one of {names}, got {name!r}")


def _check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise ValueError(f"device_type must be 'cpu', got {device_type!r}")
