"""float16 and bfloat16 through `faltung.torch`: under autocast, and in models of those types."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import faltung.torch
from faltung.api.call import Call


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The problem of each call that reaches our kernels."""
    torch.manual_seed(0)
    seen, launch = [], Call.launch
    monkeypatch.setattr(Call, "launch", lambda *args: seen.append(args[0].problem) or launch(*args))
    return seen


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(16, 16, 1), nn.Softplus(), nn.ConvTranspose2d(16, 16, 1))


@pytest.fixture
def x():
    return torch.randn(2, 16, 6, 6).to(memory_format=torch.channels_last).requires_grad_()


def assert_near(ours, theirs, half):
    """Each side rounds a few times on the way."""
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert (a.double() - b.double()).norm() <= 2 * torch.finfo(half).eps * b.double().norm()


def derivatives(y, inputs):
    """The result, its gradients, and the gradients of a penalty on the first of those."""
    first = torch.autograd.grad(y.float().square().sum(), inputs, create_graph=True)
    return [y, *first, *torch.autograd.grad(first[0].float().square().mean(), inputs)]


def kinds(launches):
    return {(problem.dtype, problem.direction, problem.transposed) for problem in launches}


@pytest.mark.parametrize(
    ("half", "mode", "route"),
    [
        (torch.bfloat16, "autocast", "accelerate"),
        (torch.float16, "autocast", "compile"),
        (torch.float16, "converted", "accelerate"),
        (torch.bfloat16, "converted", "compile"),
    ],
)
def test_training(model, x, half, mode, route, launches):
    if mode == "converted":
        model, x = model.to(half), x.detach().to(half).requires_grad_()
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    if route == "compile":
        fast = torch.compile(twin, backend="faltung")
    else:
        fast = faltung.torch.accelerate(twin)
    with torch.autocast("cpu", half, enabled=mode == "autocast"):
        ours, theirs = fast(x), model(x)
    with torch.profiler.profile() as profile:
        results = derivatives(ours, [x, *twin.parameters()])
    assert_near(results, derivatives(theirs, [x, *model.parameters()]), half)
    name = str(half).removeprefix("torch.")
    assert kinds(launches) == {
        (name, "forward", False),
        (name, "forward", True),
        (name, "wgrad", False),
    }
    assert not [event for event in profile.events() if event.name.startswith("aten::conv")]


@pytest.mark.parametrize("kind", ["conv", "conv_transpose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_function_follows_autocast(kind, rank, launches):
    x, w, name = torch.randn(16, *[3] * rank), torch.randn(16, 16, *[1] * rank), f"{kind}{rank}d"
    with torch.autocast("cpu"):
        ours, theirs = (
            getattr(m, name)(x, w.half(), w[0].flatten()) for m in (faltung.torch, functional)
        )
    assert_near([ours], [theirs], torch.bfloat16)
    assert len(launches) == 1


def test_autocast_leaves_float64_and_integers_alone(x, launches):
    w = torch.randn(16, 16, 1, 1)
    with torch.autocast("cpu"):
        assert faltung.torch.conv2d(x.double(), w.double()).dtype == torch.float64
        for pair in (x, w.double()), (x.double(), w), (x, w.int()):
            with pytest.raises(RuntimeError):
                faltung.torch.conv2d(*pair)
    assert len(launches) == 1


def test_a_backward_pass_under_autocast_keeps_the_forward_dtype(model, x, launches):
    y = faltung.torch.accelerate(model)(x)
    with torch.autocast("cpu"):
        y.sum().backward()
    assert {problem.dtype for problem in launches} == {"float32"}


def test_transforms_under_autocast(x, launches):
    w = torch.randn(16, 16, 1, 1)

    with torch.autocast("cpu"):
        tangents = [
            torch.func.jvp(m.conv2d, (x, w), (x, w))[1] for m in (faltung.torch, functional)
        ]
        mapped = torch.vmap(faltung.torch.conv2d, (0, None))(x, w)
        assert_near([tangents[0], mapped], [tangents[1], functional.conv2d(x, w)], torch.bfloat16)
    assert len(launches) == 4


@pytest.mark.parametrize("mode", ["autocast", "converted"])
def test_frozen_weights_are_converted_and_packed_once(model, x, mode, launches, monkeypatch):
    if mode == "converted":
        model, x = model.bfloat16(), x.bfloat16()
    packs, pack = [], Call.pack
    monkeypatch.setattr(Call, "pack", lambda *args: packs.append(1) or pack(*args))
    fast = faltung.torch.accelerate(copy.deepcopy(model), freeze=True)
    with torch.autocast("cpu", enabled=mode == "autocast"):
        expected = model(x)
        with torch.inference_mode():
            assert_near([fast(x), fast(x)], [expected] * 2, torch.bfloat16)
        assert ([problem.packed for problem in launches], len(packs)) == ([True] * 4, 2)
        y = pickle.loads(pickle.dumps(fast))(x) + fast(x)
    gradients = (torch.autograd.grad(each.sum(), x) for each in (y, 2 * expected))
    assert_near(*gradients, torch.bfloat16)
    assert not faltung.torch.report(fast).fallbacks


def test_the_functions_are_traced_with_their_casts(x, launches):
    def function(x, w):
        with torch.autocast("cpu"):
            return faltung.torch.conv2d(x, w)

    w = torch.randn(16, 16, 1, 1, requires_grad=True)
    results = torch.compile(function, backend="aot_eager", fullgraph=True)(x, w), function(x, w)
    assert_near(*([y, *torch.autograd.grad(y.sum(), [x, w])] for y in results), torch.bfloat16)
    assert {problem.dtype for problem in launches} == {"bfloat16"}
