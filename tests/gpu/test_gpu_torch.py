"""faltung.torch on a GPU's tensors, against PyTorch in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import faltung
import faltung.torch
from faltung.gpu import devices
from faltung.planner.cache import plan_cache

pytestmark = pytest.mark.usefixtures("gpu", "ieee")


@pytest.fixture
def ieee():
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    yield
    conv.fp32_precision = before


def normal(gpu, *shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
    return values.to(gpu.device, dtype)


def assert_close(ours, exact, tolerance=1e-5):
    assert ours.shape == exact.shape
    assert (ours.double() - exact).norm() <= tolerance * exact.norm()


def latest_plan():
    return faltung.Plan(next(reversed(plan_cache._order)).value)


@pytest.mark.parametrize("algorithm", ["vendor", "direct"])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_a_training_step(gpu, name, algorithm):
    x = normal(gpu, 1, 4, 4, 5).contiguous(memory_format=torch.channels_last)
    tensors = [t.requires_grad_() for t in (x, normal(gpu, 4, 4, 2, 1), normal(gpu, 4))]
    exact = [t.detach().double().requires_grad_() for t in tensors]
    with faltung.options(algorithm=algorithm):
        y = getattr(faltung.torch, name)(*tensors, stride=(2, 1))
    expected = getattr(functional, name)(*exact, stride=(2, 1))
    assert y.stride() == torch.empty_like(y, memory_format=torch.channels_last).stride()
    for result in (y, expected):
        result.relu_().square().sum().backward()  # in place, which a view would not allow
    assert_close(y, expected)
    for ours, theirs in zip(tensors, exact, strict=True):
        assert_close(ours.grad, theirs.grad)
    plan = latest_plan()
    assert (plan.problem.device, plan.algorithm) == ("cuda:0", algorithm)


def test_tf32_and_determinism_follow_pytorchs_flags(gpu):
    x, w = normal(gpu, 1, 16, 4), normal(gpu, 16, 16, 1)

    def plan():
        faltung.torch.conv1d(x, w)
        return latest_plan()

    assert plan().math == "ieee"
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert (plan().math, plan().algorithm) == ("tf32", "vendor")
    with faltung.options(allow_tf32=False):
        assert plan().math == "ieee"
    torch._C._set_cudnn_deterministic(True)
    try:
        assert plan().algorithm == "direct"
    finally:
        torch._C._set_cudnn_deterministic(False)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_model_with_and_without_autocast(gpu, freeze):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3, groups=8))
    model, x = model.to(gpu.device), normal(gpu, 2, 3, 9)
    exact = copy.deepcopy(model).double()(x.double())
    faltung.torch.accelerate(model, freeze)
    with torch.no_grad():
        assert_close(model(x), exact)
        assert latest_plan().problem.packed == freeze
    with torch.autocast(gpu.device.type, torch.float16):
        y = model(x)
    assert (y.dtype, latest_plan().math) == (torch.float16, "half")
    assert_close(y, exact, 2**-9)  # each layer rounds its input, its weights and its output
    assert faltung.torch.report(model).served == ("0", "2")
    y.sum().backward()
    assert model[0].weight.grad.dtype == torch.float32


def test_what_is_not_served_goes_to_pytorch(gpu, monkeypatch):
    layer = faltung.torch.accelerate(nn.Conv1d(2, 2, 1, device=gpu.device, dtype=torch.float64))
    layer(normal(gpu, 1, 2, 3, dtype=torch.float64))
    assert faltung.torch.report(layer).fallbacks == {"": "the dtype is torch.float64"}
    monkeypatch.setattr(devices, "missing_extra", lambda: "the gpu extra is missing")
    with pytest.warns(RuntimeWarning, match="gpu extra is missing. PyTorch computes"):
        layer.float()(normal(gpu, 1, 2, 3))
    assert faltung.cache_info().misses == 0
