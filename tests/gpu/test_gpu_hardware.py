"""What only a card can show: streams, graphs, its allocator, its clock, and CuPy."""

from dataclasses import replace

import pytest
import torch
from support.gpu_harness import GPU_ALGORITHMS, GpuCase, download
from support.harness import run_python

import faltung
import faltung.torch

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

CASE = GpuCase((4, 32, 14, 14), (32, 1, 5, 5), {"padding": 2, "groups": 32}, dtype="float16")
DENSE = GpuCase((8, 64, 28, 28), (64, 64, 3, 3), {"padding": 1}, dtype="float16", bias=True)
LONG_ENOUGH = 200_000_000  # cycles, for the host to get ahead


@pytest.fixture(params=GPU_ALGORITHMS)
def _forced(request):
    with faltung.options(algorithm=request.param):
        yield


@pytest.mark.usefixtures("_forced")
@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_a_warm_call_is_captured_in_a_graph(direction):
    case = CASE.going(direction)
    arrays = case.tensors()
    inputs = {name: torch.zeros_like(array) for name, array in arrays.items()}
    case.call(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case.call(**inputs)
    for name, array in arrays.items():
        inputs[name].copy_(array)
    graph.replay()
    case.assert_right(result)


@pytest.mark.usefixtures("_forced")
def test_a_layer_works_on_the_current_stream():
    x, w = CASE.tensors().values()
    layer, late = faltung.Conv(w, **CASE.geometry), torch.zeros_like(x)
    layer(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_ENOUGH)
        y = layer(late.copy_(x))
    torch.cuda.synchronize()
    CASE.assert_right(y)


def test_a_search_times_on_the_card_and_releases_its_memory():
    problem = DENSE.problem()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    plans = faltung.find(problem)
    assert torch.cuda.memory_reserved() <= before
    assert {plan.algorithm for plan in plans} == {"vendor", "direct"}
    assert all(0 < plan.seconds < 1 for plan in plans)
    DENSE.check(plans)


def test_another_process_remembers_the_choice(tmp_path):
    script = f"""
    import faltung
    plan = faltung.plan(faltung.Problem({CASE.x_shape}, {CASE.w_shape}, groups=32, device="cuda"))
    print(plan.origin, plan.algorithm, plan.configuration)
    """
    first = run_python(script, FALTUNG_CACHE_DIR=str(tmp_path), FALTUNG_SEARCH="measure")
    assert first.startswith("measured")
    second = run_python(script, FALTUNG_CACHE_DIR=str(tmp_path))
    assert second == first.replace("measured", "remembered")


@pytest.mark.parametrize("case", [CASE, DENSE], ids=["depthwise", "dense"])
def test_deterministic_bits_depend_on_neither_batch_nor_strides(case):
    arrays = case.tensors()
    last = arrays["x"].contiguous(memory_format=torch.channels_last)
    with faltung.options(deterministic=True):
        whole = case.call(**arrays)
        assert torch.equal(case.call(**arrays | {"x": last}), whole)
        assert torch.equal(case.call(**arrays | {"x": last[1:2]}), whole[1:2])


@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_float32_keeps_its_accuracy_unless_tf32_is_allowed(direction):
    case = replace(DENSE, dtype="float32", bias=False).going(direction)
    case.check()
    with faltung.options(allow_tf32=True):
        case.check()


@pytest.mark.usefixtures("_forced")
def test_cupy_arrays_on_a_stream_of_their_own():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, w = map(cupy.asarray, CASE.values.values())
        y = CASE.call(x=x[:, :, ::-1].copy()[:, :, ::-1], w=w)
        assert isinstance(y, cupy.ndarray)
        CASE.assert_right(y.get())
        y[...] = 0
        assert CASE.call(x=x, w=w, out=y) is y
        CASE.assert_right(y.get())


def test_a_compiled_model_runs_its_convolutions_here():
    model = torch.nn.Conv2d(8, 8, 3, device="cuda", dtype=torch.float16)
    x = torch.ones(1, 8, 5, 5, device="cuda", dtype=torch.float16)
    expected = download(model(x))
    y = torch.compile(
        lambda x: faltung.torch.conv2d(x, model.weight, model.bias), backend="aot_eager"
    )(x)
    assert abs(download(y) - expected).max() < 1e-2
    assert faltung.cache_info().misses == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.usefixtures("_forced")
def test_a_gpu_that_is_not_the_current_one():
    x, w = (tensor.to("cuda:1") for tensor in CASE.tensors().values())
    CASE.assert_right(CASE.call(x=x, w=w))
    with pytest.raises(ValueError, match=r"w is on cuda:0, but .* on cuda:1"):
        CASE.call(x=x, w=w.to("cuda:0"))
