"""The first use of a special instruction on a CPU model: is it right, and is it faster?

One small layer runs in that form and on the plain vector kernels. The verdict goes to the tuning
database, so later processes only look it up.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.algorithms import ALGORITHMS, KERNEL_VERSION
from faltung.algorithms.base import Algorithm, Request, Schedule
from faltung.jit.target import Target, host_target
from faltung.planner.database import Decision, Key, Record, tuning_database
from faltung.planner.executable import Choice, Executable
from faltung.planner.machine import machine_name
from faltung.planner.timing import race
from faltung.problem.dtypes import FLOAT32, numpy_dtype, summing_dtype
from faltung.problem.errors import UnsupportedError
from faltung.problem.layout import strides_in_order
from faltung.problem.nest import Nest, make_nest
from faltung.problem.precision import in_bytes
from faltung.problem.quantization import Quantization
from faltung.system.cores import cpu_model
from faltung.system.fork import no_fork
from faltung.system.memory import mapped

Array = np.ndarray[Any, Any]

TRUSTED, WRONG, SLOWER = "trusted", "wrong", "slower"
# Padding, and channels that fill no whole register. All are in the order N, H, W, C.
_X_SHAPE, _W_SHAPE, _Y_SHAPE = (1, 15, 14, 124), (90, 3, 3, 124), (1, 15, 14, 90)
_TOLERANCE = 5e-5  # of the largest result. The inputs of a form that rounds are rounded beforehand.

verdicts: dict[str, str] = {}  # of this process, by form


class Outcome(NamedTuple):
    verdict: str
    seconds: float
    speed_up: float


def is_trusted(target: Target, form: str) -> bool:
    """Only the host's own instructions can be tried."""
    unit, terms = form.split()
    emulated = target.emulates_matrix if unit == "matrix" else terms in target.emulated_dots
    if emulated or target.features != host_target().features:
        return True
    if form not in verdicts:
        with no_fork:
            verdicts[form] = verdicts.get(form) or _recall(form) or _judge(form)
    return verdicts[form] == TRUSTED


def try_form(target: Target, form: str) -> Outcome:
    nest, x, w = _sample(form)
    plain = Request(target, 1, False, False, False, False, False, trusts=lambda _: False)
    special = replace(plain, bfloat16=form.endswith("bfloat16"), trusts=form.__eq__)
    tried, algorithm = _likeliest(ALGORITHMS, nest, special, form)
    usual, _ = _likeliest([algorithm], nest, plain, None)
    results, runs = zip(*(_prepare(each, target, x, w) for each in (usual, tried)), strict=True)
    before, after = race(runs)
    expected, actual = (result.astype(np.float64) for result in results)
    allowed = 0 if nest.quantized else _TOLERANCE * abs(expected).max()
    right = (abs(actual - expected) <= allowed).all()
    return Outcome(
        WRONG if not right else SLOWER if after > before else TRUSTED, after, before / after
    )


def _judge(form: str) -> str:
    verdict, seconds, _ = try_form(host_target(), form)
    tuning_database.save(Record(_key(form), (), None, Decision("trial", verdict, form, 1, seconds)))
    if verdict != TRUSTED:
        verdicts[form] = verdict  # first, since the warning may be raised as an error
        warnings.warn(
            f"faltung will not use this CPU's {form} products: in a trial they were "
            f"{'wrong' if verdict == WRONG else 'slower than the plain kernels'}. "
            "`faltung cache clear` has them tried again.",
            RuntimeWarning,
            stacklevel=2,
        )
    return verdict


def _recall(form: str) -> str | None:
    records = tuning_database.lookup(_key(form))
    return records[-1].decision.configuration if records else None


def _key(form: str) -> Key:
    return Key(f"{form} products on {cpu_model()}", machine_name(), 1, KERNEL_VERSION)


def _sample(form: str) -> tuple[Nest, Array, Array]:
    shapes = [(n, c, h, w) for n, h, w, c in (_X_SHAPE, _W_SHAPE, _Y_SHAPE)]
    strides = [strides_in_order(shape, (0, 2, 3, 1)) for shape in shapes]
    nest = make_nest(
        dtype=FLOAT32,
        x_shape=shapes[0],
        w_shape=shapes[1],
        y_shape=shapes[2],
        stride=(1, 1),
        padding=[(1, 1)] * 2,
        dilation=(1, 1),
        groups=1,
        padding_mode="zeros",
        activation=None,
        x_strides=strides[0],
        w_strides=strides[1],
        y_strides=strides[2],
        bias_stride=None,
        residual_strides=None,
    )
    random = np.random.default_rng(0)
    if form.endswith("int8"):
        encoding = Quantization(x_zero_point=7)._encoding.checked("uint8", "int8", None, None)
        image = random.integers(0, 256, _X_SHAPE, np.uint8)
        weights = random.integers(-128, 128, _W_SHAPE, np.int8)
        return in_bytes(nest, encoding, "uint8", "int8", None), image, weights
    kept = numpy_dtype("bfloat16") if form.endswith("bfloat16") else FLOAT32
    x, w = (random.standard_normal(s).astype(kept).astype(FLOAT32) for s in (_X_SHAPE, _W_SHAPE))
    return nest, x, w


def _likeliest(
    algorithms: Sequence[Algorithm], nest: Nest, request: Request, form: str | None
) -> tuple[Schedule, Algorithm]:
    offers = []
    for algorithm in algorithms:
        with suppress(UnsupportedError):
            families = algorithm.families(nest, request)
            built = (family.build(*setting) for family in families for setting in family.likely)
            offers += [(each, algorithm) for each in built if each and each.form == form]
    return min(offers, key=lambda offer: offer[0].work(request.target).cycles(1))


def _prepare(
    schedule: Schedule, target: Target, x: Array, w: Array
) -> tuple[Array, Callable[[], None]]:
    """Its result, and what computes that."""
    choice = Choice("", "", schedule, 1, False, 0.0)
    executable = Executable((choice,), choice, FLOAT32.itemsize, target)
    packed = mapped(executable.packed_bytes, np.dtype(np.uint8))
    y = np.zeros(_Y_SHAPE, summing_dtype(x.dtype.name))
    executable.pack(w.ctypes.data, packed.ctypes.data)
    return y, lambda: executable.run(x.ctypes.data, packed.ctypes.data, y.ctypes.data, 0, 0, 0)
