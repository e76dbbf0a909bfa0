"""Which case each number stands for. A seed and a number are all that it takes to run one again."""

import faulthandler
import random
import signal
import time
import warnings
from functools import partial

from support import matrix_unit

from faltung.planner.database import tuning_database
from soak import convolutions, parsers

ROUND, _SHORT_ROUND = 800, 80  # cases
CONVOLUTIONS, _TUNINGS = 160, 16  # of a round, on one theme; the rest are workloads
_LONGEST_CASE = 120  # seconds
FOCUSES = {
    "transforms": "only Winograd and the FFT, on hard data",
    "matrix-unit": "only direct sums, on AMX, which is emulated if this CPU has none",
    "bfloat16": 'only direct sums, under precision="bfloat16"',
}


def _nothing(*_):
    pass


def run_case(seed, number, say=_nothing, focus=()):
    """Raises if the case fails. Returns its kind, and then its features.

    With some of the FOCUSES, every case is a convolution.
    """
    draw, (round_, place) = random.Random(f"{seed} case {number}"), divmod(number, ROUND)
    if place < CONVOLUTIONS or focus:
        round_ = number // _SHORT_ROUND if convolutions.is_special(focus) else round_
        theme = convolutions.Theme.draw(random.Random(f"{seed} theme {round_}"), focus)
        return ["convolutions", *convolutions.check(theme, draw, say)]
    if place < CONVOLUTIONS + _TUNINGS:
        return ["tuning exports", *parsers.check_tuning(draw, say)]
    return ["workloads", *parsers.check_workload(draw.choice(list(parsers.WORKLOADS)), draw, say)]


def work(seed, numbers, deadline, results, verbose, focus):
    """The life of a child process, which ends at its first failure."""
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "Possible", FutureWarning)  # re, of an odd --match
    tuning_database.clear()
    matrix_unit.skip_trials()
    if "matrix-unit" in focus:
        matrix_unit.turn_on()
    if convolutions.is_special(focus):
        matrix_unit.prefer_special_forms()
    say = partial(print, sep="\n", flush=True) if verbose else _nothing
    for number in numbers:
        if time.time() > deadline:
            return
        signal.alarm(_LONGEST_CASE)
        results.send(run_case(seed, number, say, focus))
