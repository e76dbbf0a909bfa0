"""How engines are timed, and how their times add up."""

import pytest

from faltung import Problem
from faltung.bench import timing
from faltung.bench.layers import Layer
from faltung.bench.measure import Measured, Settings, Total, measure


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)


def test_engines_take_turns_and_score_their_fastest_way(monkeypatch):
    log = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(log))

    def taking(seconds):
        return lambda: log.append(seconds)

    seconds = timing.time_interleaved({"a": [taking(3), taking(1)], "b": [taking(2)]}, rounds=2)

    assert seconds == {"a": 1, "b": 2}
    assert log == [3, 3, 1, 1, 2, 2] * 2


def test_total_is_weighted_and_compares_with_the_best_peer_of_each_layer():
    two_giga_flop = Problem((2, 1000, 500), (1000, 1000, 1))
    results = [
        Measured(Layer("a", 3, two_giga_flop), None, 1, {"p": 2, "q": 4}, None),
        Measured(Layer("b", 1, two_giga_flop), None, 2, {"p": 9, "q": 4, "r": 5}, None),
    ]
    assert Total.of(results) == Total(4, 5, 1.6e9, {"p": 15, "q": 16}, speed_up=2)


def test_failing_peer_is_left_out():
    engines = {"broken": lambda *_: [lambda: 1 / 0], "sound": lambda *_: [list]}
    layer = Layer("a", 1, Problem((1, 4, 9), (4, 4, 3)))
    with pytest.warns(UserWarning, match="broken failed, and is left out: division by zero"):
        result = measure(layer, Settings(1, 1, False, engines))
    assert list(result.peer_seconds) == ["sound"]
