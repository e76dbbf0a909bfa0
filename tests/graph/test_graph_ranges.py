"""Sizes that are served by replaying the lowering of another."""

import numpy as np
import pytest
from support.harness import normal

import faltung
from faltung.graph import compiled as compiled_module
from faltung.graph import ranges
from faltung.graph.instance import Instance

SIZES = [(1, 16, *map(int, pair)) for pair in np.random.default_rng(0).integers(20, 40, (24, 2))]


def network(threads=2):
    """A block with squeeze and excitation, a pool, a resize and a transposed layer."""
    graph = faltung.Graph()
    x = graph.input("x", (1, 16, None, None))
    y = graph.conv(x, normal((32, 16, 1, 1), 1) / 4, activation="relu")
    y = graph.conv(y, normal((32, 1, 3, 3), 2) / 3, padding=1, groups=32, activation="relu")
    y = graph.conv(y * graph.mean(y, (2, 3), keepdims=True), normal((16, 32, 1, 1), 3) / 6) + x
    small = graph.max_pool(y, 3, stride=2, padding=1)
    large = graph.conv_transpose(small, normal((16, 16, 2, 2), 4) / 4, stride=2)
    with faltung.options(threads=threads):
        return graph.compile([large, graph.resize(small, scales=2)])


@pytest.fixture(autouse=True)
def _any_network_is_traced(monkeypatch):
    monkeypatch.setattr(ranges, "FEWEST_LAUNCHES", 1)


def is_replayed(compiled):
    return not isinstance(compiled._last_used, Instance)


def test_most_unseen_sizes_are_replayed_and_all_are_right():
    compiled, replayed = network(), 0
    for shape in SIZES:
        x = normal(shape)
        for found, expected in zip(compiled(x), network()(x), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
        replayed += is_replayed(compiled)
    assert replayed > len(SIZES) // 2
    assert is_replayed(compiled)
    assert f"{2 * -(-shape[2] // 2)}" in str(compiled)
    assert compiled.profile(x, repeats=1).nodes


def test_a_size_that_comes_back_has_its_first_bits(monkeypatch):
    monkeypatch.setattr(compiled_module, "_MOST_INSTANCES", 2)
    compiled = network()

    def calls():
        return [
            ([*map(np.ndarray.tobytes, compiled(normal(s)))], is_replayed(compiled)) for s in SIZES
        ]

    first, again = calls(), calls()
    assert [bits for bits, _ in again] == [bits for bits, _ in first]
    assert not again[0][1]


def test_a_size_keeps_its_plans_whatever_comes_between(monkeypatch):
    monkeypatch.setattr(compiled_module, "_MOST_INSTANCES", 2)
    graph = faltung.Graph()
    y = graph.conv(graph.input("x", (1, 16, None, 30)), normal((32, 16, 3, 3)))
    with faltung.options(threads=2):
        compiled = graph.compile(y)

    def configuration(height):
        (launch,) = compiled._instance_for([normal((1, 16, height, 30))]).launches
        return [choice.configuration for choice in launch.executable.choices]

    smallest, between, largest = map(configuration, (4, 11, 38))
    assert between == smallest != largest
    configuration(39)
    assert configuration(11) == between


def test_a_replayed_size_is_saved_as_it_runs(tmp_path):
    compiled = network()
    for shape in SIZES:
        results = compiled(x := normal(shape))
    assert is_replayed(compiled)
    compiled.save(tmp_path / "m", x)
    assert all(map(np.array_equal, (model := faltung.load(tmp_path / "m"))(x), results))
    assert model._opened is None


def test_other_strides_and_wrong_sizes_are_not_replayed():
    compiled = network()
    for shape in SIZES[:6]:
        compiled(normal(shape))
    x = normal((1, 16, 30, 60))[..., ::2]
    np.testing.assert_allclose(compiled(x)[0], network()(x.copy())[0], rtol=1e-4, atol=1e-5)
    assert not is_replayed(compiled)
    with pytest.raises(ValueError, match="node 'conv"):
        compiled(normal((1, 16, 0, 30)))
