"""The public functions, layers and plans on a GPU's arrays, and how their plans are chosen."""

import io
import pickle
import sys
from dataclasses import replace
from subprocess import CalledProcessError
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.gpu_harness import GpuCase, download, upload
from support.gpu_targets import H100, MI300X
from support.harness import normal, run_python
from triton.runtime.errors import OutOfResources

import faltung
from faltung.api.explain import explain
from faltung.gpu import devices, library
from faltung.planner.database import tuning_database
from faltung.planner.planner import Planner
from faltung.problem.options import Options

CASE = GpuCase((2, 8, 4, 5), (16, 8, 2, 2), {"padding": 1}, bias=True)
LAYER = faltung.Problem(
    (8, 64, 14, 14), (64, 64, 3, 3), padding=1, dtype="float16", memory_format="channels_last"
)


@pytest.fixture(params=["vendor", "direct"])
def forced(request, gpu):
    with faltung.options(algorithm=request.param):
        yield request.param


@pytest.fixture
def planning(gpu):
    """The interpreter, with kernels that do nothing and take the time that a test gives them."""
    if gpu.real:
        pytest.skip("it needs a clock of its own")
    gpu.computes = False
    return gpu


def on_gpu(**changes):
    return replace(LAYER, device="cuda", **changes)


def favouring(rows):
    return lambda launches: 1e-3 if [each.form.rows for each in launches] == [rows] else 2e-3


@pytest.mark.parametrize("direction", ["forward", "transposed", "dgrad", "wgrad"])
def test_a_result_is_a_tensor_in_the_order_of_x(gpu, forced, direction):
    case = CASE.but(bias=False).going(direction)
    arrays = case.tensors()
    first = next(iter(arrays))
    arrays[first] = arrays[first].contiguous(memory_format=torch.channels_last)
    result = case.call(**arrays)
    case.assert_right(result)
    assert result.device.type == gpu.device.type
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_keras_shapes_without_a_batch(forced):
    x, w, bias = CASE.tensors().values()
    x, w = x[0].permute(1, 2, 0).contiguous(), w.permute(2, 3, 1, 0).contiguous()
    y = faltung.conv(x, w, bias, padding=1, data_format="channels_last")
    assert y.is_contiguous()
    np.testing.assert_allclose(download(y.permute(2, 0, 1)), CASE.expected()[0], atol=1e-5)


def test_out_may_be_an_input_and_a_residual_may_broadcast(forced):
    case = GpuCase((2, 4, 5), (4, 4, 3), {"padding": 1}, residual=(4, 1))
    arrays = case.tensors()
    version = arrays["x"]._version
    assert case.call(**arrays, out=arrays["x"]) is arrays["x"]
    case.assert_right(arrays["x"])
    assert arrays["x"]._version > version


def test_an_array_that_starts_off_a_vector(gpu):
    arrays = CASE.tensors()
    with faltung.options(algorithm="direct"):
        CASE.call(**arrays)
        shifted = torch.cat([arrays["bias"][:1], arrays["bias"]])[1:]
        CASE.assert_right(CASE.call(**arrays | {"bias": shifted}))
    assert faltung.cache_info()[:2] == (1, 1)


def test_the_bias_gradient(gpu):
    dy, total = normal((2, 3, 4, 5)), upload(normal((3,)))
    expected = dy.sum((0, 2, 3)) + download(total)
    assert faltung.conv_bgrad(upload(dy), residual=total, out=total) is total
    np.testing.assert_allclose(download(total), expected, atol=1e-5)
    assert faltung.conv_bgrad(upload(dy)).shape == (3,)


def test_a_layer_keeps_a_snapshot_and_pickles(forced):
    x, w, bias = CASE.tensors().values()
    layer = faltung.Conv(w, bias, padding=1)
    w.zero_(), bias.zero_()
    CASE.assert_right(layer(x))
    CASE.assert_right(pickle.loads(pickle.dumps(layer))(x))
    assert (layer.plan(x).algorithm, layer.plan(x).problem.device) == (forced, "cuda:0")


def test_a_layer_is_not_loaded_onto_another_device(gpu):
    torch.save(faltung.Conv(CASE.tensors()["w"]), file := io.BytesIO())
    file.seek(0)
    with pytest.raises(ValueError, match="stays on cuda:0, but its weights were loaded on meta"):
        torch.load(file, map_location="meta", weights_only=False)


def test_arrays_of_another_library_come_and_go_by_dlpack(gpu, monkeypatch):
    class Foreign:
        __module__ = "foreign.core"

        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack_device__(self):
            return self.tensor.__dlpack_device__()

        def __dlpack__(self, **keywords):
            return self.tensor.__dlpack__(**keywords)

    monkeypatch.setitem(sys.modules, "foreign", type("Library", (), {"from_dlpack": Foreign}))
    if not gpu.real:
        monkeypatch.setattr(devices, "_DLPACK_GPUS", [1])
    arrays = {name: Foreign(tensor) for name, tensor in CASE.tensors().items()}
    y = CASE.call(**arrays)
    CASE.assert_right(y.tensor)
    y.tensor.zero_()
    assert CASE.call(**arrays, out=y) is y
    CASE.assert_right(y.tensor)
    y.strides = (-4, 4, 4, 4)
    with pytest.raises(ValueError, match="out has negative strides"):
        CASE.call(**arrays, out=y)


@pytest.mark.parametrize("name", ["x", "w", "bias", "residual", "out"])
def test_mixed_devices_are_named(gpu, name):
    case = CASE.but(residual="full")
    values = case.values | {"out": case.values["residual"]}
    arrays = {key: value if key == name else upload(value) for key, value in values.items()}
    message = "w is on cuda:0, but .* on cpu" if name == "x" else f"{name} is on cpu, but .* cuda:0"
    with pytest.raises(ValueError, match=message):
        case.call(**arrays)


def test_other_mistakes_are_named(gpu):
    x, w, bias = CASE.tensors().values()
    plan = faltung.plan(faltung.Problem(x.shape, w.shape, device=x.device if gpu.real else "cuda"))
    for error, message, mistake in [
        (TypeError, "on cuda:0, must be float32.*float64", lambda: faltung.conv(x.double(), w)),
        (TypeError, "w has dtype float16", lambda: faltung.conv(x, w.half())),
        (TypeError, "x must be a plain, dense", lambda: faltung.conv(x.to_sparse(), w)),
        (ValueError, "w requires grad", lambda: faltung.conv(x, w.clone().requires_grad_())),
        (ValueError, "residual must broadcast", lambda: faltung.conv(x, w, residual=bias)),
        (ValueError, "out must not overlap", lambda: faltung.conv(x, w, out=bias[0].expand(2, 2))),
        (ValueError, "bias must be on the device", lambda: faltung.Conv(w, CASE.values["bias"])),
        (ValueError, "w is on cpu", lambda: faltung.Conv(CASE.values["w"])(x)),
        (ValueError, "x is on cpu", lambda: plan(CASE.values["x"], w)),
        (ValueError, "workspace is on cpu", lambda: plan(x, w, workspace=bytearray(9))),
        (ValueError, "workspace must not overlap x", lambda: plan(x, w, workspace=x)),
        (ValueError, "device must be 'cpu', 'cuda'", lambda: replace(LAYER, device="tpu")),
        (ValueError, "negative on a GPU", lambda: on_gpu(w_strides=(-576, 9, 3, 1))),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    with faltung.options(algorithm="winograd"), pytest.raises(ValueError, match=r"GPU.*'vendor'"):
        faltung.conv(x, w)


def test_without_the_extra_or_a_card_the_error_says_so():
    script = """
    import sys, faltung
    from faltung.gpu import devices
    faltung.plan(faltung.Problem((1, 1, 3), (1, 1, 1)))
    assert not {"torch", "triton"} & sys.modules.keys()
    devices.find_spec = {"torch": "found"}.get
    try:
        faltung.plan(faltung.Problem((1, 1, 3), (1, 1, 1), device="cuda"))
    except ImportError as error:
        print(error)
    """
    assert 'need triton: pip install "faltung[gpu]"' in run_python(script)
    with pytest.raises(faltung.UnsupportedError, match=r"cuda:99 does not exist.*finds \d GPUs"):
        faltung.plan(replace(LAYER, device="cuda:99"))


@pytest.mark.parametrize(
    ("options", "changes", "reason"),
    [
        ({"deterministic": True}, {}, "deterministic"),
        ({"numerics": "strict"}, {}, "strict"),
        ({"workspace_limit": 0}, {}, "workspace_limit"),
        ({}, {"padding_mode": "reflect"}, "zeros only"),
        ({}, {"padding": [(0, 1)]}, "both ends"),
    ],
)
def test_the_library_is_preferred_where_it_keeps_the_contracts(gpu, options, changes, reason):
    assert faltung.plan(on_gpu()).algorithm == "vendor"
    with faltung.options(**options):
        plan = faltung.plan(on_gpu(**changes))
        assert plan.algorithm == "direct"
        assert plan.workspace_bytes <= options.get("workspace_limit", np.inf)
        with faltung.options(algorithm="vendor"), pytest.raises(ValueError, match=reason):
            faltung.plan(on_gpu(**changes))


def test_a_plan_is_explained(gpu):
    (part,) = explain(on_gpu(direction="wgrad")).parts
    assert part.chosen.algorithm == "vendor"
    assert any(len(other.steps) == 3 and "atomic" in other.description for other in part.others)
    assert "narrow groups" in part.refusals["depthwise"]


def test_tf32_needs_consent(gpu):
    problem = on_gpu(dtype="float32")
    for algorithm in ("vendor", "direct"):
        with faltung.options(algorithm=algorithm):
            assert faltung.plan(problem).math == "ieee"
            with faltung.options(allow_tf32=True):
                assert [faltung.plan(p).math for p in (problem, on_gpu())] == ["tf32", "half"]
    with faltung.options(allow_tf32=True, numerics="strict"):
        assert faltung.plan(problem).math == "ieee"


@pytest.mark.parametrize("tf32", [False, True])
def test_the_library_is_told_of_tf32_and_the_flags_are_restored(planning, monkeypatch, tf32):
    cudnn, seen = torch.backends.cudnn, []
    before = cudnn.benchmark, cudnn.conv.fp32_precision

    def backward(dy, x, w, *rest):
        seen.append((cudnn.benchmark, cudnn.conv.fp32_precision == "tf32"))
        return None, w.zero_()

    def forward(*arguments, convolution=torch._convolution):
        seen.append((arguments[-4], arguments[-1]))
        return convolution(*arguments)

    monkeypatch.setattr(torch.ops.aten, "convolution_backward", backward)
    monkeypatch.setattr(torch, "_convolution", forward)
    for search in ("heuristic", "measure"):
        seen.clear()
        with faltung.options(allow_tf32=tf32, search=search, algorithm="vendor"):
            for case in (CASE, CASE.but(bias=False).going("wgrad")):
                case.call(**case.tensors())
        assert set(seen) == {(search == "measure", tf32)}
    assert (cudnn.benchmark, cudnn.conv.fp32_precision) == before


def test_pytorchs_tf32_flags_follow_each_other_as_before():
    script = """
    import torch
    from faltung.gpu.library import library_flags
    backends, cudnn = torch.backends, torch.backends.cudnn

    def state():
        seen, own = [], backends.fp32_precision
        for backends.fp32_precision in ("ieee", "tf32", "none", own):
            seen.append((cudnn.fp32_precision, cudnn.conv.fp32_precision))
        return seen

    for flags in (None, backends, cudnn, cudnn.conv):
        if flags:
            backends.fp32_precision, flags.fp32_precision = "none", "tf32"
        before = state()
        with library_flags(False, allow_tf32=False):
            print(cudnn.conv.fp32_precision)
        assert state() == before, flags
    """
    assert run_python(script).split() == ["ieee"] * 4


@pytest.mark.parametrize("target", [H100, MI300X], ids=lambda target: target.backend)
@pytest.mark.parametrize("groups", [1, 64])
def test_a_deterministic_sum_depends_on_neither_batch_nor_strides(gpu, target, groups):
    def arithmetic(batch, **changes):
        shapes = {"x_shape": (batch, 64, 14, 14), "w_shape": (64, 64 // groups, 5, 5)}
        nest = on_gpu(**shapes, groups=groups, **changes).nest()
        return Planner(nest, Options(deterministic=True), False, target).choose().arithmetic

    assert arithmetic(1) == arithmetic(256) == arithmetic(3, memory_format="contiguous")
    with faltung.options(deterministic=True):
        (part,) = explain(
            on_gpu(direction="wgrad", w_shape=(64, 64 // groups, 1, 1), groups=groups)
        ).parts
    assert not any("atomic" in each.description for each in (part.chosen, *part.others))


def test_a_measured_choice_is_remembered_for_its_card_math_and_epilogue(planning):
    planning.clock, problem = favouring(rows=32), on_gpu(dtype="float32", x_shape=(1, 64, 6, 6))
    with faltung.options(search="measure"):
        measured = faltung.plan(problem)
    assert (measured.origin, measured.algorithm) == ("measured", "direct")
    assert "rows=32" in measured.configuration
    assert planning.releases == 2  # after each race
    (record,) = tuning_database.records()
    assert (record.key.machine, record.decision.math) == (planning.target.machine, "ieee")

    def origin(problem, **options):
        faltung.cache_clear()
        tuning_database.reload()
        with faltung.options(**options):
            return faltung.plan(problem).origin

    assert origin(problem, threads=7) == "remembered"
    assert faltung.plan(problem).configuration == measured.configuration
    assert origin(problem, allow_tf32=True) == origin(replace(problem, bias=True)) == "model"
    assert origin(replace(problem, device="cpu")) == "model"
    planning.target = replace(planning.target, name="another")
    assert origin(problem) == "model"


def test_the_library_wins_unless_it_is_beaten(planning):
    state = torch.get_rng_state()
    plans = faltung.find(on_gpu(x_shape=(1, 64, 3, 3), packed=True))
    assert [plan.algorithm for plan in plans[:2]] == ["vendor", "direct"]
    assert "benchmark mode" in faltung.plan(plans[0].problem).description
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "error",
    [OutOfResources(2, 1, "shared memory"), CalledProcessError(1, "gcc")],
    ids=["card", "compiler"],
)
def test_a_kernel_that_cannot_be_built_is_left_out(planning, monkeypatch, error):
    monkeypatch.setattr(planning, "launcher", Mock(side_effect=error))
    with pytest.warns(RuntimeWarning, match="left out of the search: Triton cannot build"):
        plans = faltung.find(on_gpu(x_shape=(1, 64, 3, 3)))
    assert [plan.algorithm for plan in plans] == ["vendor"]
    with faltung.options(algorithm="direct"), pytest.raises(faltung.UnsupportedError) as raised:
        CASE.call(**CASE.tensors())
    assert str(error) in str(raised.value)


def test_a_layer_that_the_library_refuses_goes_to_our_kernels(planning, monkeypatch):
    monkeypatch.setattr(torch, "_convolution", Mock(side_effect=RuntimeError("no engine")))
    with faltung.options(search="measure"), pytest.warns(RuntimeWarning, match="no engine"):
        assert faltung.plan(on_gpu(x_shape=(1, 64, 3, 3))).algorithm == "direct"


def out_of_memory(*arguments, **keywords):
    raise torch.OutOfMemoryError("CUDA out of memory")


def test_without_memory_to_measure_in_the_model_chooses(planning, monkeypatch):
    monkeypatch.setattr(torch, "randn", out_of_memory)
    with faltung.options(search="measure"):
        assert faltung.plan(on_gpu()).origin == "model"
    assert not tuning_database.records()


@pytest.mark.parametrize("packed", [False, True])
def test_when_the_library_runs_out_of_memory_our_kernels_take_over(gpu, monkeypatch, packed):
    x, w, bias = CASE.tensors().values()
    layer = (
        faltung.Conv(w, bias, padding=1)
        if packed
        else lambda x: faltung.conv(x, w, bias, padding=1)
    )
    monkeypatch.setattr(library.Library, "_convolve", out_of_memory)
    with faltung.options(algorithm="vendor"), pytest.raises(MemoryError, match="out of memory"):
        layer(x)
    CASE.assert_right(layer(x))
    assert not tuning_database.records()


def test_a_workspace_that_cannot_be_had_is_done_without(gpu, monkeypatch):
    case = GpuCase((2, 9, 150), (9, 9, 1), direction="wgrad", layout="contiguous")
    x, dy = case.tensors().values()
    plan = case.plan_like("direct", "shares")
    with faltung.options(deterministic=True):
        fixed = case.plan_like("direct", "shares")
    monkeypatch.setattr(torch, "empty", out_of_memory)
    with pytest.raises(MemoryError, match="workspace of"):
        fixed(x, dy)
    case.assert_right(plan(x, dy))
    assert plan.workspace_bytes == 0


def test_calls_are_logged_with_their_device(gpu, monkeypatch, caplog):
    for module in ("call", "dispatch"):
        monkeypatch.setattr(f"faltung.api.{module}.is_verbose", lambda: True)
    with caplog.at_level("INFO", "faltung"):
        CASE.but(dtype="bfloat16").call(**CASE.but(dtype="bfloat16").tensors())
    assert [line.split()[1] for line in caplog.messages] == ["plan", "call"]
    assert all("dtype=bfloat16" in line and "device=cuda:0" in line for line in caplog.messages)
