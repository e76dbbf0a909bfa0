"""Run random convolutions, damaged workloads and damaged tuning exports for a while."""

import argparse
import os
import sys
from functools import partial

from soak.campaign import FOCUSES, work
from soak.supervisor import supervise

parser = argparse.ArgumentParser(prog="soak", description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--first", type=int, default=0, help="the number of the first case")
parser.add_argument("--cases", type=int, default=10**12, help="stop after so many; 1 prints it")
parser.add_argument("--seconds", type=float, default=600, help="stop after so long")
parser.add_argument("--cache", default="build/soak", help="keeps the kernels between runs")
for name, purpose in FOCUSES.items():
    parser.add_argument(f"--{name}", action="append_const", const=name, dest="focus", help=purpose)
parser.set_defaults(focus=[])
given = parser.parse_args()

os.environ["FALTUNG_CACHE_DIR"] = given.cache  # never the user's, whose tuning would be cleared
numbers = range(given.first, given.first + given.cases)
life = partial(work, verbose=given.cases == 1, focus=given.focus)
flags = "".join(f" --{name}" for name in given.focus)
failures = supervise(life, given.seed, numbers, given.seconds, flags)
sys.exit(bool(failures))
