"""Replays of traced Python give what Python would, or say that they cannot."""

import math
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pytest

from faltung.jit import tracing
from faltung.jit.tracing import GuardError, Tape, UntraceableError, memoised, settled, unbranched
from faltung.problem.nest import Axis, Box


def replay_of(function, *inputs):
    tape = Tape(inputs)
    with tape.recording():
        result = function(*tape.inputs)
    return tape.replay_of(result)


FUNCTIONS = {
    "arithmetic": lambda a, b: (1 - a, 100 // a, a % b * 0, -a << 2, a / 2 * 1, abs(3 - a) ** 2),
    "branches": lambda a, b: [max(a, b), sorted([b, a, 7]), a if a % 2 else b, bool(a - b)],
    "plain numbers": lambda a, b: (len(range(a)), math.gcd(b, 6), float(np.float32(a))),
    "floats": lambda a, b: (math.floor(a * 0.7), int(b / 4), math.sqrt(a), a.bit_length()),
    "trees": lambda a, b: (Box((a, 0), (b, 1)), Axis(a, b, 3).padded, (a, 1) == (b, 1)),
    "memos": lambda a, b: [memoised(memos, n, lambda n=n: n + 1) for memos in [{}] for n in (a, b)],
    "calls": lambda a, b: unbranched(Axis.span, Axis(a, a, stride=b), unbranched(max, a, b), 3),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_replay_is_right_or_refuses(function):
    pairs, served = [(a, b) for a in range(1, 10) for b in range(1, 10)], set()
    for traced in pairs[::4]:
        replay = replay_of(function, *traced)
        assert replay(traced) == function(*traced)
        for pair in pairs:
            with suppress(GuardError):
                assert repr(replay(pair)) == repr(function(*pair))
                served.add((traced, pair))
    assert len(served) > len(pairs[::4]) or function is FUNCTIONS["plain numbers"]


def test_what_is_unbranched_or_settled_has_no_guard():
    replay = replay_of(lambda a, b: (unbranched(max, a, b), settled((a, 1)) > (b,)[:0], a), 2, 3)
    assert replay((9, 4)) == (9, True, 9)
    assert replay_of(lambda a: a + settled(a), 2)((10,)) == 12


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a in {1, 2},
        lru_cache(lambda a: a),
        lambda a: unbranched(lambda hidden: hidden["a"] + 1, {"a": a}),
        lambda a: tracing.refuse_tracing("it lasts"),
    ],
)
def test_what_no_guard_could_see_is_refused(function):
    with pytest.raises(UntraceableError):
        replay_of(function, 3)
