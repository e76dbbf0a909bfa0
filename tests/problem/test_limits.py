"""Absurd requests are refused before any work, and what users bring is not."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import helper
from support.harness import Case, assert_close, run_python
from support.systems import posix_only

import faltung
from faltung.algorithms.parts import parts_of
from faltung.graph.building import core
from faltung.onnx import InferenceSession, InvalidModelError
from faltung.planner.offers import Offers
from faltung.system import memory
from faltung.system.cgroups import memory_quotas

HUGE = 1 << 40


@contextmanager
def within_calls(most):
    """A bound on Python's work that no busy machine can break."""
    calls = [0]

    def count(*_):
        calls[0] += 1
        assert calls[0] < most

    sys.setprofile(count)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_what_cannot_fit_is_refused_under_a_memory_cap():
    run_python("""
        import resource
        import numpy as np
        import faltung
        from faltung.onnx import InferenceSession
        from support.onnx_models import Builder

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        def model(nodes):
            builder = Builder()
            session = InferenceSession(builder.model(nodes(builder, builder.input("x", x.shape))))
            return session.run(None, {"x": x})

        def refused(request, message):
            try:
                request()
            except MemoryError as error:
                assert message in str(error), error
            else:
                raise AssertionError(f"nothing said {message}")

        x, w, huge = ones(1, 4, 8), ones(4, 4, 3), 1 << 40
        faltung.conv(x, w)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (512 << 20),) * 2)
        refused(lambda: faltung.conv(ones(1, 4, 1 << 36), w), "result needs 1.0 TiB, but there")
        refused(lambda: faltung.conv(ones(1, 4, 1 << 26), w), "1.0 GiB, which the system refuses")
        refused(lambda: faltung.Conv(w, padding=huge)(x), "result needs 32.0 TiB")
        refused(lambda: faltung.conv_transpose(x, w, stride=huge), "result needs 112.0 TiB")
        refused(lambda: faltung.conv_dgrad(x[..., :1], w, (1, 4, huge), stride=huge), "16.0 TiB")
        refused(lambda: faltung.signal.convolve(ones(huge), ones(5)), "result needs 4.0 TiB")
        refused(lambda: faltung.find(faltung.Problem((1, 4, huge), w.shape)), "measur")
        refused(lambda: model(lambda b, x: b.Conv(x, w, pads=[huge, 0])), "result needs 16.0 TiB")
        refused(lambda: model(lambda b, x: b.Softmax(b.Tile(x, [1, 1, huge]))), "128.0 TiB")
        refused(lambda: model(lambda b, x: b.ReduceMax(b.Pad(x, [0] * 5 + [huge]))), "intermediate")
        assert (faltung.conv(x, w) == 12).all()
    """)


@posix_only
def test_a_containers_memory_counts(tmp_path, monkeypatch):
    files = {"a/memory.max": 3 << 30, "a/b/memory.max": "max", "memory/memory.limit_in_bytes": 9}
    for name, text in (files | {"membership": "0::/a/b\n4:memory:/\n3:cpu:/a"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(memory_quotas(tmp_path / "membership", tmp_path)) == [3 << 30, 9]
    monkeypatch.setattr(memory, "memory_quotas", lambda: [0])
    swap = memory.usable_memory()
    monkeypatch.setattr(memory, "memory_quotas", lambda: [1 << 20])
    assert memory.usable_memory() == swap + (1 << 20)


ABSURD = {
    "stride phases": ((1, 1, HUGE), (1, 1, 1 << 27), {"stride": 1 << 27}),
    "phases on all axes": ((1, 1, 999, 999, 999), (1, 1, 333, 333, 333), {"stride": 333}),
    "phases without a tap": ((1, 1, HUGE), (1, 1, 3), {"stride": 1 << 30, "residual": True}),
    "a repeated edge": ((1, 1, 8), (1, 1, 3), {"padding": HUGE, "padding_mode": "replicate"}),
    "repeated corners": (
        (1, 1, 8, 8, 8),
        (1, 1, 3, 3, 3),
        {"padding": 500, "padding_mode": "replicate"},
    ),
    "pixels to sum": ((1, 1, 8), (1, 1, 3), {"padding": HUGE, "direction": "wgrad"}),
    "taps": ((1, 1, HUGE), (1, 1, HUGE), {}),
    "channels": ((1, HUGE, 1), (1, HUGE, 1), {"direction": "forward"}),
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_problems_are_refused_before_they_are_planned(name):
    x_shape, w_shape, settings = ABSURD[name]
    problem = faltung.Problem(x_shape, w_shape, **{"direction": "dgrad"} | settings)
    with within_calls(10**6), pytest.raises(ValueError, match=r"too large: .* the limit is \d+"):
        faltung.plan(problem)


def test_a_short_image_has_few_phases_however_long_the_stride():
    long = 1 << 27
    problem = faltung.Problem((1, 1, 5), (1, 1, long), stride=long, padding=long, direction="dgrad")
    with within_calls(10**4):
        assert len(parts_of(problem.nest(), True)) == 5
    for dilation in (1, 4, 5):
        geometry = {"stride": 6, "dilation": dilation, "padding": [(17, 23)]}
        Case((1, 2, 2), (3, 2, 7), geometry, direction="dgrad").check()


def test_many_phases_of_one_shape_are_ranked_once(monkeypatch):
    ranked, best = [], Offers.best
    monkeypatch.setattr(Offers, "best", lambda part: ranked.append(part) or best(part))
    case = Case((1, 3, 40, 40), (8, 3, 10, 10), {"stride": 10}, direction="dgrad")
    assert_close(case.call(), case.expected())
    assert len(ranked) == 1


def functions(depth, calls, cyclic=False):
    """A model whose every function calls the one before it so many times."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]

    def chain(callee, count):
        names = ["x", *(f"v{i}" for i in range(count - 1)), "y"]
        operator, domain = ("Relu", "") if callee is None else (f"f{callee}", "own")
        return [
            helper.make_node(operator, [names[i]], [names[i + 1]], domain=domain)
            for i in range(count)
        ]

    callees = [depth - 1 if cyclic else None, *range(depth - 1)]
    made = [
        helper.make_function("own", f"f{i}", ["x"], ["y"], chain(callee, calls), opsets)
        for i, callee in enumerate(callees)
    ]
    x, y = (helper.make_tensor_value_info(name, 1, [2]) for name in "xy")
    graph = helper.make_graph(chain(depth - 1, 1), "nested", [x], [y])
    return helper.make_model(graph, opset_imports=opsets, functions=made)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((40, 2), f"too large, with {HUGE} nodes"),
        ((300, 1), "nest more than 100 deep"),
        ((3, 1, True), r"function 'f\d' calls itself"),
    ],
)
def test_functions_that_would_never_finish_expanding(shape, message):
    with pytest.raises(InvalidModelError, match=message):
        InferenceSession(functions(*shape))


def test_the_nodes_of_a_graph_are_counted(monkeypatch):
    monkeypatch.setattr(core, "MOST_NODES", 3)
    y = -abs(faltung.Graph().input("x", [2]))
    with pytest.raises(ValueError, match="the graph is too large: the limit is 3 nodes"):
        y + y


def test_sizes_may_build_on_each_other_to_any_depth():
    graph = faltung.Graph()
    x = graph.input("x", [None])
    size = x.shape[0]
    for _ in range(1000):  # as each block of a windowed transformer pads its input
        size = size + (4 - size % 4) % 4
    compiled = graph.compile(x * size)
    with within_calls(10**7):
        assert (compiled(np.ones(5, "float32")) == 8).all()
