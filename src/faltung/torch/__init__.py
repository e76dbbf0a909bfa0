"""faltung in PyTorch: the six functional convolutions, and `accelerate` for whole models."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'faltung.torch needs torch: pip install "faltung[torch]"', name="torch"
    )

from faltung.pickles import name_publicly
from faltung.torch._accelerate import accelerate, report, restore
from faltung.torch._explain import Explanation, explain
from faltung.torch._functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from faltung.torch._report import Report

__all__ = [
    "Explanation",
    "Report",
    "accelerate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain",
    "report",
    "restore",
]
name_publicly(__name__, map(globals().get, __all__))
