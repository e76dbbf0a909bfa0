"""What applications do: they import ONNX Runtime themselves, and call more than `run`."""

import copy
import logging
import pickle
import queue
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from support.harness import run_python
from support.onnx_models import Builder, reference

import faltung.onnx
from faltung.onnx import _runtime
from faltung.runtime import program

X = Builder().normal(1, 8, 6, 6)
CPU = "CPUExecutionProvider"


def detector():
    """Its second output is a tail that stays on ONNX Runtime."""
    b = Builder()
    y = b.Relu(b.Conv(b.input("x", ["n", 8, 6, 6]), b.weights(8, 8, 3, 3), pads=[1] * 4))
    return b.model(y, b.Det(y)).SerializeToString()


MODEL = detector()
MAPS, TAIL = (each.name for each in reference(MODEL).get_outputs())
WANTED = reference(MODEL).run(None, {"x": X})


def assert_right(results, wanted=WANTED):
    for ours, theirs in zip(results, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, strict=True)


def is_ours(session):
    return hasattr(session, "report")


@pytest.fixture(autouse=True)
def _any_convolution_pays(monkeypatch):
    monkeypatch.setattr("faltung.onnx._gains.convolution_gain", lambda *_, **__: 1e10)


@pytest.fixture
def patched():
    faltung.onnx.patch()
    yield
    faltung.onnx.unpatch()


@pytest.fixture(params=["named", "patched"])
def session(request):
    if request.param == "named":
        return faltung.onnx.InferenceSession(MODEL)
    request.getfixturevalue("patched")
    return onnxruntime.InferenceSession(MODEL)


def test_the_patch_reaches_an_earlier_import_and_is_undone(patched):
    faltung.onnx.patch()
    session = ImportedEarlier(MODEL, providers=onnxruntime.get_available_providers())
    faltung.onnx.unpatch()
    assert not is_ours(ImportedEarlier(MODEL))
    assert isinstance(session, onnxruntime.InferenceSession)
    assert_right(session.run(None, {"x": X}))
    assert [part.runtime for part in session.report().parts] == ["faltung", "onnxruntime"]
    assert not session.report().handed_over
    assert_right(copy.copy(session).run(None, {"x": X}))


def test_a_patched_session_describes_itself_as_before(patched, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(MODEL)
    ours = onnxruntime.InferenceSession(path)
    faltung.onnx.unpatch()
    theirs = onnxruntime.InferenceSession(path)
    path.unlink()

    def description(session):
        values = [
            (v.name, v.type, v.shape) for v in (*session.get_inputs(), *session.get_outputs())
        ]
        providers = session.get_providers(), session.get_provider_options()
        return values, providers, session.get_modelmeta().graph_name, session._model_path

    assert is_ours(ours)
    assert description(ours) == description(theirs)
    assert ours.get_profiling_start_time_ns() == theirs.get_profiling_start_time_ns()
    assert isinstance(ours.get_session_options(), onnxruntime.SessionOptions)


class Doubling(onnxruntime.InferenceSession):
    """A subclass such as applications write to send sessions to other processes."""

    def __init__(self, content):
        super().__init__(content)
        self.content = content

    def run(self, *arguments):
        return [2 * each for each in super().run(*arguments)]

    def __getstate__(self):
        return self.content

    def __setstate__(self, content):
        self.__init__(content)


def test_a_subclass_keeps_its_methods_and_pickles(patched):
    session = pickle.loads(pickle.dumps(Doubling(MODEL)))
    assert isinstance(session, Doubling)
    assert_right(session.run(None, {"x": X}), [2 * each for each in WANTED])
    assert session.report().graphs


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("gpu", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {})])
def test_a_session_that_asks_for_a_gpu_is_left_alone(patched, gpu):
    session = onnxruntime.InferenceSession(MODEL, providers=[gpu, CPU])
    assert type(session) is onnxruntime.InferenceSession

    session = onnxruntime.InferenceSession(MODEL)
    session.set_providers([CPU])
    assert is_ours(session)
    session.set_providers([gpu, CPU])
    assert type(session) is onnxruntime.InferenceSession
    assert_right(session.run(None, {"x": X}))


def test_what_faltung_cannot_load_or_improve_stays_with_the_cause(patched, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "faltung.onnx")
    b = Builder()
    plain = onnxruntime.InferenceSession(b.model(b.Relu(b.input("x", [2]))).SerializeToString())
    monkeypatch.setattr("faltung.onnx._opened.load", lambda *_: 1 / 0)
    unloaded = onnxruntime.InferenceSession(MODEL)
    assert type(plain) is type(unloaded) is onnxruntime.InferenceSession
    assert_right(unloaded.run(None, {"x": X}))
    causes = [message.rpartition(": ")[2] for message in caplog.messages]
    assert causes == ["it has no convolutions", "division by zero"]


def test_errors_under_the_patch_are_onnx_runtimes(patched, tmp_path):
    with pytest.raises(errors.InvalidProtobuf):
        onnxruntime.InferenceSession(MODEL[:-40])
    with pytest.raises(errors.NoSuchFile):
        onnxruntime.InferenceSession(tmp_path / "absent.onnx")
    session, stopped = onnxruntime.InferenceSession(MODEL), onnxruntime.RunOptions()
    with pytest.raises(errors.InvalidArgument, match="invalid dimensions"):
        session.run(None, {"x": X[:, :4]})
    stopped.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, {"x": X}, stopped)


def test_our_session_may_be_put_in_the_place_of_theirs(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", faltung.onnx.InferenceSession)
    assert_right(onnxruntime.InferenceSession(MODEL).run(None, {"x": X}))


@pytest.mark.parametrize("way", [["folder/script.py"], ["-m", "folder.script"]])
def test_a_program_runs_under_the_patch(tmp_path, way):
    b = Builder()
    model = b.model(b.Conv(b.input("x", X.shape), b.weights(8, 8, 3, 3)))
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (folder := tmp_path / "folder").mkdir()
    (folder / "sibling.py").touch()
    (folder / "script.py").write_text(
        "import sys, onnxruntime\n"
        "__package__ or __import__('sibling')\n"
        "print(__name__, sys.argv[1:], onnxruntime.InferenceSession('m.onnx').report().is_native)\n"
        "sys.exit(3)"
    )
    command = [sys.executable, "-m", "faltung.onnx", "--report", *way, "--report", "-m"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (3, "__main__ ['--report', '-m'] True\n")
    assert "m.onnx runs on faltung\n1 of 1 nodes" in done.stderr


def test_the_patch_ignores_the_threads_that_are_meant_for_openmp(tmp_path):
    b = Builder()
    model = b.model(b.Conv(b.input("x", X.shape), b.weights(8, 8, 3, 3)))
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    script = f"""
    import faltung.onnx, onnxruntime
    from faltung.system.cores import allowed_cores
    print(allowed_cores())
    faltung.onnx.patch()
    for chosen in {{}}, {{"threads": 1}}:
        with faltung.options(**chosen):
            print(onnxruntime.InferenceSession({str(path)!r}).report().graphs[0]._options.threads)
    """
    printed = run_python(script, OMP_NUM_THREADS="1", FALTUNG_NUM_THREADS="")
    cores, *threads = printed.split()
    assert threads == [cores, "1"]


def test_only_the_outputs_asked_for_are_computed(session):
    assert_right(session.run([MAPS], {"x": X}), WANTED[:1])
    assert session.report().is_native
    assert_right(session.run([TAIL, MAPS, TAIL], {"x": X}), [*WANTED[::-1], WANTED[1]])
    assert not session.report().is_native


def test_bound_arrays_are_read_at_each_run(session):
    binding, x = session.io_binding(), np.zeros_like(X)
    binding.bind_cpu_input("x", x)
    binding.bind_output(TAIL)
    binding.bind_output(MAPS, "cpu")
    x[...] = X
    session.run_with_iobinding(binding)
    assert_right(binding.copy_outputs_to_cpu(), WANTED[::-1])
    assert_right([each.numpy() for each in binding.get_outputs()], WANTED[::-1])
    assert not session.report().handed_over


@pytest.mark.parametrize("element_type", [np.float32, 1])
def test_bound_buffers_are_filled(session, element_type):
    binding, maps = session.io_binding(), np.zeros_like(WANTED[0])
    tail = faltung.onnx.OrtValue.ortvalue_from_shape_and_type(WANTED[1].shape, np.float32)
    binding.bind_input("x", "cpu", 0, element_type, X.shape, X.ctypes.data)
    binding.bind_output(MAPS, "cpu", 0, element_type, maps.shape, maps.ctypes.data)
    binding.bind_ortvalue_output(TAIL, tail)
    session.run_with_iobinding(binding)
    assert_right([maps, tail.numpy()])
    assert binding.get_outputs()[1].data_ptr() == tail.data_ptr()

    binding.bind_ortvalue_input("x", faltung.onnx.OrtValue.ortvalue_from_numpy(np.vstack([X, X])))
    with pytest.raises(ValueError, match=r"float32\[2, 8, 6, 6\], but its buffer is float32\[1,"):
        session.run_with_iobinding(binding)


def test_a_wrong_binding(session):
    binding = session.io_binding()
    for mistake, error, message in [
        (lambda: binding.bind_cpu_input("y", X), ValueError, r"one of \['x'\], got 'y'"),
        (lambda: binding.bind_output(MAPS, "cuda"), ValueError, "must be 'cpu'"),
        (lambda: binding.bind_input("x", "cpu", 0, 1, X.shape, 0), ValueError, "buffer_ptr"),
        (lambda: binding.bind_input("x", "cpu", 0, object, [1], 8), TypeError, "numbers"),
        (lambda: session.run_with_iobinding(binding), ValueError, "no output is bound"),
        (lambda: (binding.bind_output(MAPS), binding.get_outputs()), RuntimeError, "no results"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    with pytest.raises(ValueError, match="must come from this session"):
        faltung.onnx.InferenceSession(MODEL).run_with_iobinding(binding)


def test_the_arrays_of_ort_values_outlive_them(session):
    def by_values(x):
        feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)}
        return session.run_with_ort_values([MAPS], feed)[0].numpy()

    def by_binding(x):
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output(MAPS)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    for call in by_values, by_binding:
        first, _ = call(X), [call(X + n) for n in range(1, 9)]
        assert_right([first], WANTED[:1])


def test_ort_values_go_in_and_come_out(session):
    results = session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})
    assert_right([each.numpy() for each in results])
    assert not session.report().handed_over


def test_a_call_in_the_background_reports_results_or_an_error(session):
    calls = queue.SimpleQueue()
    session.run_async(None, {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    results, data, error = calls.get(timeout=60)
    assert_right(results)
    assert (data, error, session.report().handed_over) == ("mine", "", ())

    session.run_async(None, {"x": X[0]}, lambda *arguments: calls.put(arguments), None)
    results, _, error = calls.get(timeout=60)
    assert (results, "x" in error) == ([], True)


def test_terminate_ends_native_work_that_has_begun(monkeypatch):
    session, run_options = faltung.onnx.InferenceSession(MODEL), faltung.onnx.RunOptions()
    rounds = []

    def endless(*_):
        rounds.append(1)
        run_options.terminate = len(rounds) == 3
        return 1  # as the runner does when it pauses

    with monkeypatch.context() as changed:
        changed.setattr(program.Program, "_launch", (endless, 0, b"", 1, 64))
        with pytest.raises(ValueError, match="terminate is set"):
            session.run([MAPS], {"x": X}, run_options)
    assert len(rounds) == 3


def test_other_names_are_onnx_runtimes(monkeypatch):
    assert faltung.onnx.__version__ == onnxruntime.__version__
    for name in ("set_default_logger_severity", "disable_telemetry_events", "get_all_providers"):
        assert getattr(faltung.onnx, name) is getattr(onnxruntime, name)
    assert not hasattr(faltung.onnx, "InferenceSesion")
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    with pytest.raises(AttributeError, match="if that is installed"):
        _ = faltung.onnx.OrtValue
