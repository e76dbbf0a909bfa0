"""ONNX Runtime's names for setting up a session, so that a script need change only its import."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum


class GraphOptimizationLevel(IntEnum):
    """For the nodes that run on ONNX Runtime. faltung always fuses its own."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Either is accepted. Nodes run one after another, each on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """As ONNX Runtime's, whose own class will do too. Other attributes may be set, and are ignored.

    intra_op_num_threads: for both runtimes. 0 leaves it to faltung's `threads` option.
    graph_optimization_level, log_severity_level, enable_cpu_mem_arena: passed on to ONNX Runtime.
    execution_mode, inter_op_num_threads: ignored, since nodes run one after another.
    """

    intra_op_num_threads: int = 0
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    enable_cpu_mem_arena: bool = True
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    inter_op_num_threads: int = 0

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted and ignored."""


def get_available_providers() -> list[str]:
    """faltung's own name, and the one that scripts look for. Both mean the CPU."""
    return ["FaltungExecutionProvider", "CPUExecutionProvider"]


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"
