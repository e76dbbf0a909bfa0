"""ONNX Runtime's names for setting up a session, so that a script need change only its import."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from faltung.ort.library import is_installed, onnxruntime
from faltung.pickles import stored
from faltung.problem.checks import integer

FOLDER = "session.model_external_initializers_file_folder_path"
_Calls = tuple[tuple[str, tuple[Any, ...]], ...]  # of ONNX Runtime's methods, with their arguments


@stored("onnx.GraphOptimizationLevel")
class GraphOptimizationLevel(IntEnum):
    """For the nodes that run on ONNX Runtime. faltung always fuses its own."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@stored("onnx.ExecutionMode")
class ExecutionMode(IntEnum):
    """Either is accepted. Nodes run one after another, each on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@stored("onnx.SessionOptions")
@dataclass
class SessionOptions:
    """As ONNX Runtime's, whose own class will do too. Its other attributes may be set as well.

    intra_op_num_threads: for both runtimes. Below 1, faltung's `threads` option decides.
    graph_optimization_level, log_severity_level, enable_cpu_mem_arena: passed on to ONNX Runtime.
    execution_mode, inter_op_num_threads: without effect, since nodes run one after another.
    """

    intra_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    enable_cpu_mem_arena: bool = True
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    inter_op_num_threads: int = 0
    _entries: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    _dimensions: tuple[tuple[str, str, int], ...] = field(default=(), repr=False)
    _tensors: _Calls = field(default=(), repr=False)
    _libraries: _Calls = field(default=(), repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set one of ONNX Runtime's entries, such as "session.x64quantprecision"."""
        self._entries = tuple((dict(self._entries) | {key: value}).items())

    def get_session_config_entry(self, key: str) -> str:
        """The value of an entry. It is a `RuntimeError` if there is none."""
        if key not in (entries := dict(self._entries)):
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the size of the inputs' axes that have this name."""
        self._dimensions += (("dim_param", name, integer("size", size, 0)),)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix the size of the inputs' axes that have this denotation, such as "DATA_BATCH"."""
        self._dimensions += (("denotation", denotation, integer("size", size, 0)),)

    def add_initializer(self, name: str, value: Any) -> None:
        """Use an `onnxruntime.OrtValue` for an initializer. The model then runs on ONNX Runtime."""
        self._tensors += (("add_initializer", (name, value)),)

    def add_external_initializers(self, names: list[str], values: list[Any]) -> None:
        """As `add_initializer`, for initializers with external data."""
        self._tensors += (("add_external_initializers", (names, values)),)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the files of external data. The model then runs on ONNX Runtime."""
        method = "add_external_initializers_from_files_in_memory"
        self._tensors += ((method, (names, buffers, lengths)),)

    def register_custom_ops_library(self, path: str) -> None:
        """Load a shared library with operators for ONNX Runtime."""
        self._libraries += (("register_custom_ops_library", (path,)),)


def is_settings(value: Any) -> bool:
    """Whether it is of either class."""
    return isinstance(value, SessionOptions) or (
        is_installed() and isinstance(value, onnxruntime().SessionOptions)
    )


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"
