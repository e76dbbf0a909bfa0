"""faltung: a convolution engine that generates its own vector kernels.

The public interface is the names in `__all__`, and the submodules `dask`, `onnx`, `signal` and
`torch`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from faltung._functional import conv, conv_bgrad, conv_dgrad, conv_transpose, conv_wgrad
from faltung._layers import Conv, ConvTranspose
from faltung._plan import Plan, find, plan
from faltung.planner.cache import cache_clear, cache_info
from faltung.problem.activation import Clip, LeakyReLU
from faltung.problem.errors import AssumptionWarning, UnsupportedError
from faltung.problem.fork import no_fork
from faltung.problem.options import configure, options
from faltung.problem.problem import Problem
from faltung.problem.quantization import Quantization
from faltung.problem.thread_limit import register_with_threadpoolctl

if TYPE_CHECKING:
    from faltung import dask as dask
    from faltung import onnx as onnx
    from faltung import signal as signal
    from faltung import torch as torch
    from faltung.graph.graph import Graph

__version__ = "0.1.0"

__all__ = [
    "AssumptionWarning",
    "Clip",
    "Conv",
    "ConvTranspose",
    "Graph",
    "LeakyReLU",
    "Plan",
    "Problem",
    "Quantization",
    "UnsupportedError",
    "cache_clear",
    "cache_info",
    "configure",
    "conv",
    "conv_bgrad",
    "conv_dgrad",
    "conv_transpose",
    "conv_wgrad",
    "find",
    "options",
    "plan",
]

register_with_threadpoolctl()


def __getattr__(name: str) -> Any:
    """`Graph` brings LLVM with it, and a front end its framework, so they load on first use."""
    if name in ("dask", "onnx", "signal", "torch"):
        return import_module(f"{__name__}.{name}")
    if name != "Graph":
        raise AttributeError(f"module 'faltung' has no attribute {name!r}")
    with no_fork:
        from faltung.graph.graph import Graph
    return Graph
