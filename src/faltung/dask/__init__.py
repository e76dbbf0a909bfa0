"""Convolutions and whole networks on chunked arrays, which may be larger than memory."""

from importlib.util import find_spec

if find_spec("dask") is None:
    raise ModuleNotFoundError('faltung.dask needs dask: pip install "faltung[dask]"', name="dask")

from faltung.dask._apply import TilingReport, apply, tiling
from faltung.dask._conv import conv
from faltung.pickles import name_publicly

__all__ = ["TilingReport", "apply", "conv", "tiling"]
name_publicly(__name__, map(globals().get, __all__))
