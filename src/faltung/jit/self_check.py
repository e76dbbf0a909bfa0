"""Before a process's first kernel: does generated code behave here as the generator assumes?

It is for the systems that the test suite has met only under emulation, or not at all.
"""

from __future__ import annotations

import ctypes
from functools import cache, reduce

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import callback, compile_function, routine
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.system_calls import now, yield_core
from faltung.jit.target import Target, detected_target
from faltung.problem.dtypes import FLOAT32
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.features import architecture

_DIGITS = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 8], WORDS)  # more than any convention has registers
_NUMBER = 3141592658
_MOST_NANOSECONDS = 3600 * 10**9
_PROBE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


@cache
def checked_target() -> Target:
    target = detected_target()
    if target.system != "linux" and (faults := surprises(target)):
        raise RuntimeError(
            f"faltung cannot run on this {architecture()} machine, since its generated code fails "
            f"a self-check of {', '.join(faults)}. Please report that, with `faltung info`."
        )
    return target


def surprises(target: Target) -> list[str]:
    """What does not work."""
    words, lanes = np.zeros(3, WORDS), np.arange(target.lanes(FLOAT32), dtype=FLOAT32)
    squares = lanes * lanes + lanes
    examples = (Pointer(None, None, kind) for kind in (WORDS, FLOAT32))  # type: ignore[arg-type]
    probe = _PROBE(compile_function(_probe, target, *examples))
    direct, (indirect, kept, elapsed) = probe(words.ctypes.data, lanes.ctypes.data), words
    findings = {
        "constants and calls": direct == indirect == _NUMBER,
        "a large stack frame": kept == _DIGITS.sum(),
        "the clock": 0 <= elapsed < _MOST_NANOSECONDS,
        "vectors across calls": np.array_equal(lanes, squares),
    }
    return [name for name, works in findings.items() if not works]


def _probe(builder: Builder, words: Pointer, lanes: Pointer) -> int:
    start, vector, table = now(builder), lanes.load(), builder.constants(_DIGITS)
    digits = [table[place] for place in range(len(_DIGITS))]
    count = STACK_SCRATCH // WORDS.itemsize
    frame, apart = builder.stack(count), count // len(digits)
    for place in builder.range(len(digits)):
        frame[place * apart] = table[place]
    yield_core(builder)
    words[0] = builder.call_address(callback(builder, _number, *digits), *digits)
    words[1] = sum(frame[place * apart] for place in range(len(digits)))
    words[2] = now(builder) - start
    lanes.store(vector.fma(vector, vector))
    return routine(_number)(builder, *digits)


def _number(builder: Builder, *digits: int) -> int:
    return reduce(lambda number, digit: 10 * number + digit, digits)
