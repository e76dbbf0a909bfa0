"""A large batch passes through its widest layers a few samples at a time."""

from dataclasses import replace

import numpy as np
import pytest
from support.harness import normal

import faltung
from faltung.graph import lowering
from faltung.jit.target import host_target

X, OTHER = normal((5, 8, 20, 20)), normal((1, 8, 20, 20), 1)


def network(graph, x, other):
    """With a residual in place, a concatenation, broadcasts, and results that are read later."""
    w = normal((8, 8, 1, 1), 2) / 3
    first = graph.conv(x, w, activation="relu")
    wide = graph.conv(graph.conv(first, w), normal((8, 1, 3, 3), 3), padding=1, groups=8)
    block = graph.conv(wide, w, residual=first)
    spread = graph.conv(graph.conv(block, w), w, residual=graph.exp(other))
    by_sample = graph.max_pool(graph.conv(spread, w), 3, stride=1, padding=1) * X[:, :, :1, :1]
    joined = graph.concat([graph.conv(graph.conv(by_sample, w), w), block])
    return [graph.conv(graph.conv(joined, normal((8, 16, 1, 1), 4)), w), spread]


def run(monkeypatch, l3_bytes):
    monkeypatch.setattr(lowering, "host_target", lambda: replace(host_target(), l3_bytes=l3_bytes))
    graph = faltung.Graph()
    inputs = graph.input("x", X.shape), graph.input("other", ("n", *OTHER.shape[1:]))
    with faltung.options(deterministic=True):
        compiled = graph.compile(network(graph, *inputs))
    return compiled(X, OTHER), compiled._latest


@pytest.mark.parametrize("samples", [1, 2])
def test_rounds_change_no_bit(monkeypatch, samples):
    expected, whole = run(monkeypatch, host_target().l3_bytes)
    actual, in_rounds = run(monkeypatch, 4 * samples * OTHER.nbytes)
    assert len(in_rounds.launches) > 2 * len(whole.launches)
    for a, b in zip(actual, expected, strict=True):
        assert np.array_equal(a, b)
