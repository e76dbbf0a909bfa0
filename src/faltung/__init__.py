"""faltung: a convolution engine that generates its own vector kernels.

The public interface is the names in `__all__`, here and in the submodules `dask`, `ndimage`,
`onnx`, `signal` and `torch`. Every other module is private, and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from faltung.pickles import name_publicly, unpickle
from faltung.pickles.migration import serve_former_names
from faltung.problem.errors import AssumptionWarning, UnsupportedError
from faltung.problem.options import configure, options
from faltung.runtime.thread_limit import register_with_threadpoolctl
from faltung.system.fork import no_fork

if TYPE_CHECKING:
    from faltung import dask as dask
    from faltung import ndimage as ndimage
    from faltung import onnx as onnx
    from faltung import signal as signal
    from faltung import torch as torch
    from faltung.api.functional import conv, conv_bgrad, conv_dgrad, conv_transpose, conv_wgrad
    from faltung.api.layers import Conv, ConvTranspose
    from faltung.api.plan import PackedWeights, Plan, find, plan
    from faltung.graph.building.core import Tensor
    from faltung.graph.compiled import CompiledGraph
    from faltung.graph.graph import Graph
    from faltung.planner.cache import cache_clear, cache_info
    from faltung.problem.activation import Clip, LeakyReLU
    from faltung.problem.problem import Problem
    from faltung.problem.quantization import Quantization
    from faltung.saved.model import SavedModel, load

__version__ = "0.1.0"

__all__ = [
    "AssumptionWarning",
    "Clip",
    "CompiledGraph",
    "Conv",
    "ConvTranspose",
    "Graph",
    "LeakyReLU",
    "PackedWeights",
    "Plan",
    "Problem",
    "Quantization",
    "SavedModel",
    "Tensor",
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
    "load",
    "options",
    "plan",
    "unpickle",
]

# A saved model needs few of these modules, and a front end brings its framework. So each loads on
# first use.
_NAMES = {
    "api.functional": "conv conv_bgrad conv_dgrad conv_transpose conv_wgrad",
    "api.layers": "Conv ConvTranspose",
    "api.plan": "PackedWeights Plan find plan",
    "graph.building.core": "Tensor",
    "graph.compiled": "CompiledGraph",
    "graph.graph": "Graph",
    "planner.cache": "cache_clear cache_info",
    "problem.activation": "Clip LeakyReLU",
    "problem.problem": "Problem",
    "problem.quantization": "Quantization",
    "saved.model": "SavedModel load",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
_FRONT_ENDS = "dask", "ndimage", "onnx", "signal", "torch"

name_publicly(__name__, map(globals().get, __all__))
serve_former_names()
register_with_threadpoolctl()


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _FRONT_ENDS:
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'faltung' has no attribute {name!r}")
        with no_fork:
            value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        name_publicly(__name__, [value])
        return value
