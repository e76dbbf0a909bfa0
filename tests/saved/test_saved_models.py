"""Loaded models: when their machine code runs, and when their portable graph does."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support import saved
from support.harness import run_python
from support.saved import BIAS, W, X, expected, values

import faltung
from faltung.graph import saving
from faltung.jit.target import named_target
from faltung.planner import trials
from faltung.runtime.program import CompiledStep, Program, with_threads
from faltung.saved import builds
from faltung.saved.objects import read_object

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds for x86-64")
OTHER = values(2, 8, 5, 7)


def check(model, x=X, at_once=True):
    np.testing.assert_allclose(model(x), expected(x), atol=1e-5)
    assert (model._opened is None) == at_once


def test_a_saved_size_needs_no_compiler_and_writes_nothing(path, tmp_path):
    np.savez(tmp_path / "io.npz", x=X, y=saved.session().run(None, {"x": X})[0])
    script = f"""
    import os, sys
    import numpy as np
    sys.modules.update(llvmlite=None, onnx=None, onnxruntime=None, google=None)
    import faltung
    x, y = np.load({str(tmp_path / "io.npz")!r}).values()
    model = faltung.load({str(path)!r})
    assert np.array_equal(model.run(None, {{"x": x}})[0], y)
    if hasattr(os, "fork"):
        if not os.fork():
            os._exit(not np.array_equal(model(x), y))
        assert os.wait()[1] == 0
    assert not [name for name in sys.modules if name.startswith(("faltung.jit", "faltung.onnx"))]
    if sys.platform == "linux":
        (mapping,) = (line for line in open("/proc/self/maps") if "m.faltung" in line)
        assert mapping.split()[1] == "r--s"
    """
    home = str(tmp_path / "home")
    run_python(script, HOME=home, FALTUNG_CACHE_DIR=home)
    assert not (tmp_path / "home").exists()


def test_no_step_keeps_an_address_of_the_process_that_saved_it(tmp_path):
    """A block of a mobile network, with tables, views and a constant that is read in place."""
    g, x = faltung.Graph(), values(1, 8, 24, 24)
    y = g.conv(g.input("x", x.shape), values(32, 8, 1, 1), activation="relu")
    y = g.conv(y, values(32, 1, 3, 3), padding=1, groups=32, activation="relu")
    y = g.conv(y, values(8, 32, 1, 1), BIAS)
    graph = g.compile(g.resize(g.slice(y, 1, 2), (5, 7), mode="linear") * values(6, 5, 9)[..., 1:8])
    graph.save(tmp_path / "m")
    np.savez(tmp_path / "io.npz", x=x, y=graph(x))
    script = f"""
    import sys
    import numpy as np
    import faltung
    x, y = np.load({str(tmp_path / "io.npz")!r}).values()
    print(np.array_equal(faltung.load({str(tmp_path / "m")!r})(x), y), "llvmlite" in sys.modules)
    """
    assert run_python(script) == "True False"


def test_it_has_the_interface_of_a_session(path):
    model, session = faltung.load(path), saved.session()
    for method in "get_inputs", "get_outputs", "get_modelmeta", "get_providers":
        assert getattr(model, method)() == getattr(session, method)()
    (y,), name = session.run(None, {"x": X}), session.get_outputs()[0].name
    binding = model.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output(name)
    model.run_with_iobinding(binding, options := onnxruntime.RunOptions())
    (value,) = model.run_with_ort_values([name], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})
    results = binding.copy_outputs_to_cpu()[0], value.numpy(), model.run([], {"x": X.tolist()})[0]
    np.testing.assert_equal(results, (y, y, y))
    options.terminate = True
    with pytest.raises(ValueError, match="terminate is set"):
        model.run(None, {"x": X}, options)
    assert "Conv + Relu" in str(model)
    assert not hasattr(model, "eval")
    assert model._opened is None
    assert model.report().is_native


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (["z"], {"x": X}, ValueError, "output_names must be None or"),
        (None, {"z": X}, ValueError, r"takes the inputs \['x'\], got \['z'\]"),
        (None, [X], TypeError, "input_feed must map"),
        (None, {"x": X.astype(float)}, TypeError, "must have dtype float32, got float64"),
        (None, {"x": X[:, :4]}, ValueError, r"must have shape \('n', 8, 'h', 'w'\)"),
    ],
)
def test_a_wrong_call_is_refused_without_compiling(path, names, feed, error, message):
    model = faltung.load(path)
    with pytest.raises(error, match=message):
        model.run(names, feed)
    assert model._opened is None


def test_any_strides_and_any_threads(path):
    model = faltung.load(path)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    inputs = [X, np.asfortranarray(X), X[..., ::-1], np.broadcast_to(X[:, :1], X.shape), unaligned]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: check(model, x), inputs * 20))


def test_tensors_give_tensors(path, torch):
    y = faltung.load(path)(x=torch.from_numpy(X))
    np.testing.assert_allclose(y.numpy(), expected(X), atol=1e-5)


def test_another_size_is_compiled_and_logged_once(path, caplog):
    model = faltung.load(path)
    check(model)
    assert not caplog.records
    for x in OTHER, OTHER[:1], X:
        check(model, x, at_once=False)
    reason = "it was not saved for 'x' as float32[2, 8, 5, 7]"
    assert caplog.messages == [f"{path} is compiled from its portable graph: {reason}"]


@pytest.mark.parametrize("make", [saved.graph, saved.session])
def test_the_sizes_that_ran_are_saved(make, tmp_path):
    original = make()
    with pytest.raises(ValueError, match="the size of input 'x' varies"):
        original.save(tmp_path / "m")
    channels_last = np.moveaxis(values(1, 4, 4, 8), 3, 1)
    run = original if callable(original) else lambda x: original.run(None, {"x": x})[0]
    results = [(x, run(x)) for x in (X, OTHER, channels_last)]
    original.save(tmp_path / "m")
    model = faltung.load(tmp_path / "m")
    for x, y in results:
        np.testing.assert_array_equal(model(x), y)
    assert model._opened is None
    assert model._running.build.graphs[2].inputs[0].strides[1] == 1
    check(model, OTHER[:1], at_once=False)


def test_a_graph_keeps_its_calling_convention(tmp_path):
    g = faltung.Graph()
    x, z = g.input("x", X.shape), g.input("z", (0, 3), "bfloat16")
    y = g.conv(x, W, BIAS, activation="relu", name="y")
    g.compile([y, y, z]).save(tmp_path / "m")
    model = faltung.load(tmp_path / "m")
    assert [each.name for each in model.get_outputs()] == ["y", "y'", "z'"]
    first, second, empty = model(X, z=np.zeros((0, 3), z.dtype))
    np.testing.assert_allclose([first, second], [expected(X)] * 2, atol=1e-5)
    assert (empty.shape, empty.dtype, model._opened) == ((0, 3), z.dtype, None)
    with pytest.raises(TypeError, match=r"takes the inputs \['x', 'z'\], got 1 by position"):
        model(X)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (faltung, "__version__", "99", "from release"),
        (builds, "cpu_features", frozenset, "code needs"),
        (builds, "architecture", lambda: "plan9-mips", f"is for {builds.architecture()}"),
    ],
)
def test_elsewhere_the_portable_graph_runs(path, monkeypatch, caplog, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    check(faltung.load(path), at_once=False)
    (message,) = caplog.messages
    assert reason in message


def test_options_that_were_saved_hold_unless_others_are_asked_for(path, tmp_path, caplog):
    with faltung.options(numerics="strict"):
        check(model := faltung.load(path), at_once=False)
        assert "not saved under numerics='strict'" in caplog.text
        assert model._portable._partitions._options.numerics == "strict"
        saved.graph().save(tmp_path / "strict", X)
    with faltung.options(threads=3, search="measure"):
        check(model := faltung.load(tmp_path / "strict"))
    assert (model._portable._options.numerics, model._portable._options.threads) == ("strict", 3)


def test_another_number_of_threads_gives_the_same_bits(tmp_path):
    x, g = values(16, 8, 60, 60), faltung.Graph()
    with faltung.options(threads=2):
        graph = g.compile(g.conv(g.input("x", x.shape), W, BIAS, activation="relu"))
    graph.save(tmp_path / "m")
    for threads in 1, 3:
        with faltung.options(threads=threads):
            model = faltung.load(tmp_path / "m")
        np.testing.assert_array_equal(model(x), graph(x))
        assert max(step.threads for step in model._running._graphs[0]._program._steps) == threads


def test_further_threads_get_scratch_of_their_own():
    steps = [CompiledStep(0, b"", tasks, 128, 1000, threads) for tasks, threads in [(5, 2), (9, 1)]]
    program = Program(steps, 128 + 2000 + 64, None)
    with faltung.options(threads=8) as options:
        wider = with_threads(program, 2, options)
        limited = with_threads(program, 2, options._replace(workspace_limit=3000))
    assert ([s.threads for s in wider._steps], wider.workspace_bytes) == ([5, 1], 128 + 5000 + 64)
    assert (limited._steps, limited.workspace_bytes) == (steps, program.workspace_bytes)


@on_x86
def test_loading_picks_the_best_build_that_fits(tmp_path, monkeypatch):
    saved.graph().save(path := tmp_path / "m", X, isa="neon, avx512,sse")
    monkeypatch.delenv("FALTUNG_MAX_ISA", raising=False)
    widest = "avx512" if "avx512vl" in builds.cpu_features() else "sse"
    check(model := faltung.load(path))
    assert model._status == f"its {widest} code runs here"
    for _, block in model._compiled.builds:  # packed here, by kernels for their vectors
        constants = read_object(model._container, block, None).graphs[0].constants
        assert set(W.flat) <= {each for array in constants for each in array.view("f4")}
    monkeypatch.setenv("FALTUNG_MAX_ISA", "avx2")
    check(model := faltung.load(path))
    assert model._status == "its sse code runs here"
    with pytest.raises(ValueError, match="isa must name some of native, sse"):
        saved.graph().save(path, X, isa="avx3")


@on_x86
def test_special_instructions_stay_on_the_cpu_that_they_were_tried_on(monkeypatch):
    names = "amx-tile", "amx-bf16", "amx-int8", "avx512f"
    features = ",".join(f"+{name}" for name in (*names, "rdrnd"))
    target = replace(named_target("avx512", "x86_64"), cpu="sapphirerapids", features=features)
    monkeypatch.delenv("FALTUNG_MAX_ISA", raising=False)
    monkeypatch.setattr(trials, "verdicts", {"matrix bfloat16": trials.TRUSTED})
    for module in saving, builds:
        monkeypatch.setattr(module, "cpu_features", lambda: frozenset(names))
    needs = saving.needs_of("native", target)
    for is_granted, objection in (True, None), (False, "needs AMX, which the system refuses"):
        monkeypatch.setattr(builds, "request_tile_state", lambda answer=is_granted: answer)
        assert needs.objection() == objection
    monkeypatch.setattr(builds, "cpu_signature", lambda: "another")
    assert "another model of CPU" in needs.objection()
