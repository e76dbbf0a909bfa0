"""A quick slice of `make soak`, and its report of a failure."""

import os
import signal

import pytest
from soak import campaign
from soak.supervisor import supervise


@pytest.mark.parametrize("round_", [0, 2])
def test_a_slice(round_):
    first = round_ * campaign.ROUND
    others = first + campaign.CONVOLUTIONS
    kinds = set()
    for number in [*range(first, first + 6), *range(others, others + 120)]:
        print(f'make soak SOAK="--seed 1 --first {number} --cases 1"')
        kinds.add(campaign.run_case(1, number)[0])
    assert kinds == {"convolutions", "tuning exports", "workloads"}


def killed_at_five(seed, numbers, deadline, results):
    for number in numbers:
        if number == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        results.send(["cases", "odd" if number % 2 else "even"])


def test_a_crash_is_reported_with_its_replay(capsys):
    assert supervise(killed_at_five, 7, range(2, 6), seconds=600) == 1
    assert capsys.readouterr().out.splitlines() == [
        'Case 5 ended in SIGKILL. To replay it: make soak SOAK="--seed 7 --first 5 --cases 1"',
        "3 cases: 2 even, 1 odd",
        "Seed 7: 4 cases from 2 on, of which 1 failed",
    ]
