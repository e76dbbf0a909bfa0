"""Other engines to time beside faltung. Each has a module here, imported only if it is wanted."""

import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from faltung import Problem
from faltung.bench.cases import Case
from faltung.bench.errors import BenchError, UsageError, Warn
from faltung.bench.peers.terms import is_frozen
from faltung.bench.precision import dtype_name
from faltung.bench.timing import Runnable
from faltung.problem.dtypes import FLOATS

# Given a case and a thread count: each way that the engine can run it, without the epilogue.
Peer = Callable[[Case, int], list[Runnable]]

# Heading: (the engine's package, our module for it)
PEERS = {
    "PyTorch": ("torch", "with_torch"),
    "ONNX Runtime": ("onnxruntime", "with_onnxruntime"),
    "OpenVINO": ("openvino", "with_openvino"),
    "ncnn": ("ncnn", "with_ncnn"),
}
PACKAGES = {package: name for name, (package, _) in PEERS.items()}
WHOLE_MODEL_PEERS = ("ONNX Runtime", "OpenVINO")
# What each is timed in, besides float32.
_DTYPES = {"PyTorch": FLOATS, **dict.fromkeys(WHOLE_MODEL_PEERS, ("int8",))}


def installed_peers(problems: Sequence[Problem], warn: Warn = warnings.warn) -> dict[str, Peer]:
    """The peers that load. All but PyTorch compile a model first, and have no gradients."""
    peers = {}
    for name in PEERS:
        served = [problem for problem in problems if name == "PyTorch" or is_frozen(problem)]
        if not served or find_spec(PEERS[name][0]) is None or not _has_a_dtype(name, served, warn):
            continue
        try:
            peers[name] = _load(name)
        except (ImportError, OSError) as error:
            warn(f"{name} is installed, but left out: {error}")
    return peers


def chosen_peers(
    packages: Sequence[str], problems: Sequence[Problem], warn: Warn = warnings.warn
) -> dict[str, Peer]:
    """The user named these, so one that does not load is an error."""
    peers = {}
    for package in packages:
        if package not in PACKAGES:
            raise UsageError(f"--peer is {package!r}; expected one of {', '.join(PACKAGES)}")
        if find_spec(package) is None:
            raise UsageError(f"{package} is not installed: pip install {package}")
        if not _has_a_dtype(PACKAGES[package], problems, warn):
            continue
        try:
            peers[PACKAGES[package]] = _load(PACKAGES[package])
        except (ImportError, OSError) as error:
            raise BenchError(f"{package} is installed, but does not load: {error}") from None
    return peers


def adapter(name: str) -> ModuleType:
    return import_module(f"{__name__}.{PEERS[name][1]}")


def _has_a_dtype(name: str, problems: Sequence[Problem], warn: Warn) -> bool:
    dtypes = dict.fromkeys(map(dtype_name, problems))
    if dtypes.keys() & {"float32", *_DTYPES.get(name, ())}:
        return True
    warn(f"{name} is left out: it is not timed in {' or '.join(dtypes)}")
    return False


def _load(name: str) -> Peer:
    calls: Peer = adapter(name).calls
    return calls
