"""Runs chains of passes, with ndimage's `output` and on all of its dtypes."""

import warnings
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array, overlap, readable, writable
from faltung.api.filters import Filter, Pass, new_result
from faltung.ndimage._arguments import ArgumentError, DtypeError, Output

Chains = Sequence[Sequence[Pass]]

_CODES = "?bBhHiIlLqQfdFD"  # of the dtypes that SciPy filters
_SMALL_REACH, _LARGEST_REACH = 1 << 13, 1 << 19  # elements in the box that one output depends on


def filtered(
    x: Array, chains: Chains, output: Output, cval: complex, *, magnitude: bool = False
) -> Array:
    """The sum of what the chains make of x, or with `magnitude` the root of their squares' sum.

    An empty chain gives x. Only a lone pass may have complex weights.
    """
    _check_dtype("input", x.dtype)
    x, fill = readable("input", x), cval if type(cval) is float else _fill(cval, x)
    first = chains[0][0] if chains and chains[0] else None
    has_complex_weights = first is not None and first.weights.dtype.kind == "c"
    out = _result(output, x, has_complex_weights or x.dtype.kind == "c")
    y = writable(out)
    if not (chains and y.size):
        y[...] = x
    elif first and has_complex_weights:
        _with_complex_weights(x, first, y, fill)
    else:
        _run(x, chains, y, fill, magnitude)
    if y is not out:
        out[...] = y
    return out


def _run(x: Array, chains: Chains, y: Array, fill: complex, magnitude: bool = False) -> None:
    kind, is_sum = y.dtype.kind, magnitude or len(chains) > 1
    if is_sum and not _engine_adds(chains, y, magnitude):
        _chain_by_chain(x, chains, y, fill, magnitude)
    elif not chains[0]:
        y[...] = x
    elif kind == "c":
        _on_both_parts(x, chains, y, fill)
    elif kind == "b":
        counts = y.view(np.uint8)
        _run(x, chains, counts, fill)
        np.minimum(counts, 1, out=counts)
    elif x.dtype.kind == "b":
        _run(x.view(np.uint8), chains, y, fill, magnitude)
    elif not x.ndim:
        _run(x[None], chains, y[None], fill)
    else:
        Filter(chains, fill.real, magnitude)(x, y)


def _engine_adds(chains: Chains, y: Array, magnitude: bool) -> bool:
    """Not truth values, complex squares or x itself, nor where its blocks would be all halo."""
    if y.dtype.kind == "b" or (y.dtype.kind == "c" and magnitude) or not all(chains):
        return False
    reach = prod({each.axes: each.weights.size for chain in chains for each in chain}.values())
    return reach <= max(_SMALL_REACH, min(y.size // 8, _LARGEST_REACH))


def _chain_by_chain(x: Array, chains: Chains, y: Array, fill: complex, magnitude: bool) -> None:
    x, term = x.copy() if overlap(x, y) else x, np.empty_like(y)
    y[...] = 0
    for chain in chains:
        _run(x, [chain], term, fill)
        y += np.multiply(term, term, out=term) if magnitude else term
    if magnitude:
        np.sqrt(y, out=y, casting="unsafe")


def _on_both_parts(x: Array, chains: Chains, y: Array, fill: complex) -> None:
    if fill.real == fill.imag:  # They are then two channels.
        _run(x[..., None].view(x.real.dtype), chains, y[..., None].view(y.real.dtype), fill)
    else:
        _run(x.real, chains, y.real, fill.real)
        _run(x.imag, chains, y.imag, fill.imag)


def _with_complex_weights(x: Array, only: Pass, y: Array, fill: complex) -> None:
    x = x.copy() if overlap(x, y) else x
    real, imaginary = ([[only._replace(weights=w)]] for w in (only.weights.real, only.weights.imag))
    if x.dtype.kind != "c":
        _run(x, real, y.real, fill)
        _run(x, imaginary, y.imag, fill)
        return
    turned = np.empty_like(y)
    _run(x, real, y, fill)
    _run(x, imaginary, turned, fill)
    with np.errstate(invalid="ignore"):  # Multiplying by 1j would make NaN of an infinity.
        y.real -= turned.imag
        y.imag += turned.real


def _result(output: Any, x: Array, is_complex: bool) -> Array:
    """In C order, as SciPy's is."""
    if output is None:
        dtype = np.promote_types(x.dtype, np.complex64) if is_complex else x.dtype
        return new_result(None, x.shape, dtype)
    if isinstance(output, type | np.dtype | str):
        dtype = np.dtype(output)
        if is_complex and dtype.kind != "c" and not isinstance(output, str):
            warnings.warn("promoting specified output dtype to complex", stacklevel=4)
            dtype = np.promote_types(dtype, np.complex64)
        _check_output(dtype, is_complex)
        return new_result(None, x.shape, dtype)
    out = np.asarray(output)
    if out.shape != x.shape:
        raise ArgumentError(f"output must have the input's shape {x.shape}, got {out.shape}")
    _check_output(out.dtype, is_complex)
    return out


def _check_output(dtype: np.dtype[Any], is_complex: bool) -> None:
    _check_dtype("output", dtype)
    if (dtype.kind == "c") != is_complex:
        raise DtypeError(
            f"output must be complex if and only if the input or the weights are, got {dtype}"
        )


def _check_dtype(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.char not in _CODES:
        raise DtypeError(
            f"{name} must hold bool, integers, or real or complex floats of single or double "
            f"precision, got dtype {dtype}"
        )


def _fill(cval: Any, x: Array) -> complex:
    value = np.asarray(cval)
    if value.ndim or value.dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, got {cval!r}")
    if value.imag and x.dtype.kind != "c":
        raise ValueError(f"cval must be real for an input of {x.dtype}, got {cval!r}")
    return complex(value)
