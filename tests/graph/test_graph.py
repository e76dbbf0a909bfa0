"""Building, compiling and calling a graph: its arguments, errors, weights, threads and reports."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import harness
from support.graph_harness import (
    Reference,
    assert_matches,
    compile_graph,
    rows,
    tensor,
    torch,
    weights,
)
from support.harness import channels_last, normal
from support.systems import forks

import faltung
from faltung.planner.executable import Executable

VARYING = "n", 16, "h", "w"
W = weights(16, 16, 3, 3)
REFLECT = {"padding": 1, "padding_mode": "reflect"}


def network(g, x):
    y = g.conv(g.relu(g.conv(x, W, padding=1)), W, padding=1, residual=x)
    y = g.group_norm(g.max_pool(y, 2), 4)
    return g.softmax(g.linear(g.mean(y * y, (2, 3)), weights(10, 16)))


def expected(x):
    return network(Reference(), tensor(x))


def test_inputs_by_position_and_name():
    graph = faltung.Graph()
    a, b = graph.input("a", ("n", 3)), graph.input("b", ("n", 1))
    compiled, x, y = graph.compile([a - b, b]), normal((2, 3)), normal((2, 1))
    for results in (compiled(x, y), compiled(x, b=y), compiled(b=y, a=x)):
        assert_matches(results, [x - y, y])
        assert not np.shares_memory(results[1], y)
    assert isinstance(compiled(torch.from_numpy(x), y)[0], torch.Tensor)
    for error, message, arguments in [
        (TypeError, r"takes the inputs \['a', 'b'\]", [x]),
        (TypeError, "'b' must have dtype float32, got float64", [x, y.astype(float)]),
        (TypeError, "b must be a NumPy array", [x, [1.0]]),
        (ValueError, r"'b' must have shape \(n, 1\), got \(2, 3\)", [x, x]),
        (ValueError, r"'b' has shape \(1, 1\), but n is 2", [x, y[:1]]),
    ]:
        with pytest.raises(error, match=message):
            compiled(*arguments)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("conv", [weights(4, 3, 3, 3)], "x has 16 channels"),
        ("conv", [W, normal(3)], "bias must have shape"),
        ("conv", [W.astype(float)], "one dtype"),
        ("conv_dgrad", [W, (1, 16)], "must have 4 axes"),
        ("conv_dgrad", [W, (1, 16, 8, 8)], "dy must have shape"),
        ("linear", [weights(4, 5)], "features"),
        ("add", [normal(5)], "do not broadcast"),
        ("activation", ["rectify"], "must be one of"),
        ("group_norm", [3], "must divide"),
        ("batch_norm", [normal(3), normal(3)], "channels"),
        ("sum", [(1, -3)], "must differ"),
        ("softmax", [4], "axis must be"),
        ("max_pool", [9], "does not fit"),
        ("resize", [0], "at least 1"),
        ("reshape", [(7, -1)], "cannot become"),
        ("transpose", [(0, 1)], "each axis"),
        ("expand", [(1 << 60, 1, 1, 1)], "too large"),
        ("split", [[3, 3]], "add up to 16"),
        ("pad", [[-1]], "padding"),
        ("depth_to_space", [3], "multiple of 9"),
    ],
)
def test_an_error_names_the_node(method, arguments, message):
    graph = faltung.Graph()
    x = graph.input("x", (1, 16, 8, 8))
    with pytest.raises((ValueError, TypeError), match=rf"^node 'here' \({method}\): .*{message}"):
        getattr(graph, method)(x, *arguments, name="here")
    assert graph.compile(x)(normal(x.shape)).shape == x.shape


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.relu(g.conv(x, W, name="here")), "does not fit"),
        (lambda g, x: g.add(g.conv(x, W, padding=1), normal(5), name="here"), "broadcast"),
        (lambda g, x: g.split(x, [1, 2], 2, name="here"), "add up to 2"),
        (lambda g, x: g.reshape(x, (x.shape[1] * x.shape[2] / 2, -1), name="here"), "integers"),
        (lambda g, x: g.resize(x, 4, scales=x.shape[2] - 2, name="here"), "positive"),
        (lambda g, x: g.pad(x, [x.shape[2] - 3], name="here"), "padding"),
        (lambda g, x: g.slice(x, 2, 4 // (x.shape[2] - 2), name="here"), "zero"),
    ],
)
def test_an_error_at_the_call_names_the_node(build, message):
    compiled = compile_graph(build, VARYING)
    with pytest.raises((ValueError, TypeError), match=rf"^node 'here' .*{message}"):
        compiled(normal((1, 16, 2, 2)))


def test_a_tensor_belongs_to_one_graph():
    x = faltung.Graph().input("x", (3,))
    with pytest.raises(ValueError, match="another graph"):
        faltung.Graph().compile(x)


def test_constants_are_snapshots():
    w, x = W.copy(), normal((1, 16, 5, 5))
    graph = faltung.Graph()
    y = graph.conv(graph.input("x", x.shape), w)
    w[8, 8] = 7
    assert_matches(graph.compile(y)(x), faltung.conv(x, W))


def test_weights_may_be_inputs():
    compiled, x = compile_graph(lambda g, x, w: g.conv(x, w), VARYING, W.shape), normal(W.shape)
    for w in (W, -W):
        assert_matches(compiled(x, w), faltung.conv(x, w))


def test_weights_are_packed_once_and_at_most_twice_over(monkeypatch):
    packed, pack = [], Executable.pack
    monkeypatch.setattr(Executable, "pack", lambda *args: packed.append(pack(*args)))
    compiled = compile_graph(lambda g, x: g.conv(x, W, padding=1), VARYING)
    for size in (20, 20, 21, 24, 20):
        compiled(normal((1, 16, size, size)))
    assert len(packed) == 1

    # With reflection, a gradient's packing differs for each size.
    def build(g, x):
        return g.conv_dgrad(x, W[..., 0], x.shape, **REFLECT)

    compiled = compile_graph(build, VARYING[:3])
    for size in (5, 6, 7, 8, 5):
        x = normal((1, 16, size))
        assert_matches(compiled(x), faltung.conv_dgrad(x, W[..., 0], x.shape, **REFLECT))
        launches = [each.launches[0] for each in compiled._instances.values()]
        assert len({launch.operands[1].buffer.start for launch in launches}) <= 2


def test_only_recent_sizes_are_kept():
    compiled = compile_graph(lambda g, x: -x, (None,))
    for size in range(200):
        compiled(normal(size))
    assert len(compiled._instances) == 64


def test_options_are_those_of_compile():
    with faltung.options(algorithm="winograd", threads=1):
        compiled = compile_graph(lambda g, x: g.conv(x, W), VARYING)
    with faltung.options(algorithm="direct"):
        compiled(normal((1, 16, 9, 9)))
    assert rows(compiled)[0][3].startswith("winograd")


def test_deterministic_bits_depend_on_the_sample_alone():
    x, graphs = normal((5, 16, 44, 40)), []
    for threads in (1, 3):
        with faltung.options(deterministic=True, threads=threads):
            graphs.append(compile_graph(network, VARYING))
    whole = graphs[1](x)
    assert_matches(whole, expected(x))
    assert np.array_equal(graphs[0](x[2:3]), whole[2:3])
    assert np.array_equal(graphs[1](channels_last(x[:2])), whole[:2])


def test_many_threads_with_mixed_sizes():
    compiled = compile_graph(network, VARYING)
    images = [normal((1 + i % 2, 16, 20 + i, 24), i) for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(compiled, images * 20))
    assert_matches(results, [expected(x) for x in images] * 20)


@forks
def test_a_forked_child_can_call_it():
    source = """
        import os, numpy as np, faltung
        graph = faltung.Graph()
        compiled = graph.compile(graph.sum(graph.input("x", (None,))))
        assert compiled(np.ones(1 << 20, "float32")) == 1 << 20
        with compiled._locks[os.getpid()]:  # as if another thread were meeting a new size
            if not (child := os.fork()):
                os._exit(int(compiled(np.ones(1 << 21, "float32")) != 1 << 21))
        print(os.waitpid(child, 0)[1])
    """
    assert harness.run_python(source, timeout=30) == "0"


@pytest.mark.parametrize(
    ("build", "products"),
    [
        (lambda g, x: g.conv(x, weights(6, 2, 3, 3), groups=2), 2 * 6 * 3 * 5 * 18),
        (lambda g, x: g.conv_transpose(x, weights(4, 3, 2, 2), stride=2), 2 * 4 * 35 * 12),
        (lambda g, x: g.linear(x, weights(3, 7)), 2 * 4 * 35 * 3),
        (lambda g, x: g.attention(x, x, g.slice(x, 3, 0, 2)), 2 * 4 * 25 * (7 + 2)),
    ],
)
def test_a_profile_counts_the_products(build, products):
    profile = compile_graph(build, (2, 4, 5, 7)).profile(normal((2, 4, 5, 7)), repeats=1)
    assert sum(node.flops for node in profile.nodes) == 2 * products


def test_printing_and_profile():
    compiled, x = compile_graph(network, VARYING), normal((2, 16, 20, 24))
    assert "appear after a call" in str(compiled)
    profile = compiled.profile(x, repeats=1)
    assert rows(compiled)[0][:3] == ["conv1", "conv + relu", "2x16x20x24"]
    assert re.search(r"Peak memory [\d.]+ MiB: activations", str(compiled))
    assert [node.name for node in profile.nodes] == [row[0] for row in rows(compiled)]
    assert profile.seconds == sum(node.seconds for node in profile.nodes)
    assert str(profile).splitlines()[-1].endswith("total")
