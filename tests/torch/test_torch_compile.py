"""The torch.compile backend: effects, sizes, training and options."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.dynamo_harness import (  # noqa: F401
    Block,
    any_gain_pays,
    assert_native,
    assert_same,
    check,
    compiled,
    fresh_dynamo,
    no_recompiling,
    randomised,
)
from support.onnx_models import Builder
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import faltung
import faltung.onnx
import faltung.signal
import faltung.torch
from faltung.torch._compile.bound_graph import BoundGraph


@pytest.fixture
def model():
    return randomised(Block())


@pytest.fixture
def x():
    return torch.randn(2, 8, 9, 7)


def writes_its_input(x, w):
    y = F.conv2d(x, w)
    x.relu_()
    return y + F.conv2d(x, w)


def writes_through_a_view(x, w):
    y = F.conv2d(x, w)
    y[:, :2].mul_(3)
    y[:, 3] = 1
    return F.conv2d(y, w), y


def writes_under_a_view(x, w):
    y = F.conv2d(x, w)
    view = y.flatten(2)
    y += 1
    return view * 2, F.conv2d(y, w)


def reads_the_old_name(x, w):
    y = F.conv2d(x, w)
    before = y * 2
    F.relu(y, inplace=True)
    return before, y, torch.cumsum(y, 1)


def writes_to_pytorchs_result(x, w):
    y = torch.cumsum(x, 1)
    y.relu_()
    return F.conv2d(y, w), y


def writes_through_dropout(x, w):
    y = F.conv2d(x, w)
    z = F.dropout(y, training=False)
    z += 1
    torch.dropout(x, 0.0, True).relu_()
    return F.conv2d(y, w), z


def writes_after_an_idle_shuffle(x, w):
    y = F.conv2d(x, w)
    z = F.channel_shuffle(y, 1)
    y += 1
    return F.conv2d(y, w), z


def reshapes_in_place(x, w):
    y = F.conv2d(x, w)
    z = y[..., :7, :] * 2
    z.transpose_(2, 3)
    return F.conv2d(z, w)


def changes_modes(x, w):
    y = F.conv2d(x, w)
    with torch.autocast("cpu"):
        low = F.conv2d(x.round(), w.round())  # whether factors are rounded is left open
    return F.conv2d(y, w), low


@pytest.mark.usefixtures("any_gain_pays")
@pytest.mark.parametrize(
    "function",
    [
        writes_its_input,
        writes_through_a_view,
        writes_under_a_view,
        reads_the_old_name,
        writes_to_pytorchs_result,
        writes_through_dropout,
        writes_after_an_idle_shuffle,
        reshapes_in_place,
        changes_modes,
    ],
)
def test_effects_keep_their_order(function, x):
    assert check(compiled(function), function, x, torch.randn(8, 8, 1, 1)).regions


def test_results_alias_as_in_pytorch(x):
    def function(x, w):
        y = F.conv2d(x[:, :4], w)
        return x[:, :4], y, y.permute(0, 2, 3, 1)[0], x.contiguous(), x.clone(), y + 0

    def sharing(tensors):
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return list(map(addresses.index, addresses))

    fast, w = compiled(function), torch.randn(8, 4, 1, 1)
    assert_native(check(fast, function, x, w))
    assert sharing([x, *fast(x, w)]) == sharing([x, *function(x, w)])


def test_strides_of_inputs_and_results(model, x):
    fast = compiled(model)
    check(fast, model, x.to(memory_format=torch.channels_last))
    for view in x[:, :, ::2, 1:], x[:1].expand(3, -1, -1, -1), torch._neg_view(x):
        assert_same(fast(view), model(view))


def test_one_graph_serves_all_sizes(monkeypatch):
    class Head(nn.Module):
        def forward(self, x):
            return F.leaky_relu(x, 0.2).view(x.size(0), -1) / x.shape[2], x.shape[3] * 2

    model = randomised(nn.Sequential(Block(), nn.LeakyReLU(0.1), nn.MaxPool2d(2), Head()))
    fast = compiled(model, freeze=True, dynamic=True)
    assert_native(check(fast, model, torch.randn(2, 8, 10, 12)))
    monkeypatch.delattr(faltung.Graph, "compile")
    with no_recompiling():
        for shape in (3, 8, 15, 6), (5, 8, 4, 21):
            assert_native(check(fast, model, torch.randn(shape)))


@pytest.mark.usefixtures("any_gain_pays")
def test_sizes_and_numbers_cross_between_regions():
    def function(x, w, gain):
        y = torch.cumsum(F.conv2d(x, w, stride=2), 1)
        y = F.interpolate(F.conv2d(y, w), size=x.shape[2:], mode="bilinear")
        return torch.arange(y.shape[3]) + y * gain, (x * 2)[x > 0] + 1

    fast, w = compiled(function, dynamic=True), nn.Parameter(torch.randn(8, 8, 1, 1))
    for size, gain in (10, 0.5), (13, 1.5):
        x = torch.randn(2, 8, size, 7)
        assert_same(fast(x, w, gain), function(x, w, gain))
        assert len(faltung.torch.explain(fast, x, w, gain).regions) >= 2


def test_graph_breaks(model, x):
    def function(x):
        y = model(x)
        return model(y) if y.sum() > 0 else y

    assert check(compiled(function, freeze=True), function, x).regions


def test_regions_are_taken_where_they_pay():
    def function(x, w):
        return torch.cumsum(F.conv2d(x, w, padding=1).relu(), 1)

    fast = compiled(function, dynamic=False)
    small = check(fast, function, torch.randn(1, 8, 5, 5), torch.randn(8, 8, 3, 3))
    assert (small.regions, small.convolutions) == ([], ["conv2d"])
    large = check(fast, function, torch.randn(1, 64, 80, 80), torch.randn(64, 64, 3, 3))
    assert str(large).splitlines() == [
        "2 operations in 1 region, 0 single convolutions, 1 on PyTorch",
        "  region: conv2d to relu",
        "  faltung has no such operation: cumsum",
    ]


@pytest.mark.parametrize("freeze", [False, True])
def test_training(model, x, freeze):
    reference = copy.deepcopy(model.train())
    fast = compiled(model, freeze)
    for batch in x, torch.randn(3, 8, 6, 6):
        with torch.enable_grad():
            for each in fast, reference:
                each.zero_grad()
                each(batch).square().mean().backward()
        assert_same(*([p.grad for p in each.parameters()] for each in (model, reference)), 1e-4)
        for each in model, reference:
            torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_same(model.state_dict(), reference.state_dict(), 1e-4)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_leaves_no_convolution_to_pytorch(model, x, checkpointed):
    def function(x):
        return checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)

    fast = compiled(function, fullgraph=True)
    with torch.enable_grad():
        x.requires_grad_()
        (expected,) = torch.autograd.grad(function(x).sum(), x)
        fast(x)
        with torch.profiler.profile() as profile:
            fast(x).sum().backward()
    assert_same(x.grad, expected)
    assert not [event.name for event in profile.events() if "aten::conv" in event.name]


def test_backward_within_a_compiled_step_is_not_traced(model, x):
    def step(x):
        model(x).sum().backward()

    frames = []
    for backend in "eager", "faltung":
        torch.compiler.reset()
        counters.clear()
        with torch.enable_grad():
            torch.compile(step, backend=backend)(x)
        frames.append(counters["frames"]["total"])
    assert frames[0] == frames[1]


@pytest.mark.usefixtures("any_gain_pays")
@pytest.mark.parametrize("freeze", [False, True])
def test_a_backbone_without_gradients_is_a_region(model, x, freeze):
    whole = nn.Sequential(model.requires_grad_(False), nn.Conv2d(8, 2, 1))
    fast = compiled(whole, freeze)
    with torch.enable_grad():
        explanation = check(fast, whole, x)
        assert (len(explanation.regions), len(explanation.convolutions)) == (2, 0)
        model.requires_grad_(True)
        fast(x).sum().backward()
    assert model.first.weight.grad is not None


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_other_dtypes_devices_and_modes(model, x):
    fast = compiled(model)
    with torch.inference_mode():
        assert_native(check(fast, model, x))
    with FlopCounterMode(display=False):
        assert_same(fast(x), model(x))
    assert fast.to("meta", torch.float32)(x.to("meta")).is_meta


def test_transforms(model, x):
    def function(x):
        return torch.vmap(model.first)(x[:, None]), torch.func.jvp(model.second, (x,), (x,))

    check(compiled(function), function, x)


def test_options_and_threads_are_read_at_each_call(model, x, monkeypatch):
    seen, compile_ = [], BoundGraph._compile
    monkeypatch.setattr(BoundGraph, "_compile", lambda p, o: seen.append(o) or compile_(p, o))
    monkeypatch.setattr("faltung.torch._options.threads_were_chosen", lambda _: False)
    fast = compiled(model, freeze=True)
    fast(x)
    with faltung.options(numerics="strict"):
        fast(x)
    with faltung.options(algorithm="winograd"), pytest.raises(faltung.UnsupportedError):
        fast(x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    fast(x)
    assert [options.numerics for options in seen[:2]] == ["fast", "strict"]
    assert seen[-1].threads == 5


def test_many_threads_at_once(model):
    fast = torch.no_grad()(compiled(model, freeze=True, dynamic=True))
    inputs = [torch.randn(2, 8, 10 + index % 3, 5) for index in range(24)]
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), list(map(model, inputs)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"freezing": True}}, "unknown option 'freezing'.*'freeze'"),
        ({"options": {"freeze": "yes"}}, "freeze must be"),
        ({"mode": "max-autotune"}, "has no modes"),
    ],
)
def test_bad_options(model, x, keywords, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(model, backend="faltung", **keywords)(x)


@pytest.mark.parametrize("kind", ["function", "layer", "graph"])
def test_the_engine_is_not_traced(kind):
    x, w, graph = torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3), faltung.Graph()
    convolve = {
        "function": lambda x: faltung.conv(x, w),
        "layer": faltung.Conv(w),
        "graph": graph.compile(graph.conv(graph.input("x", tuple(x.shape)), w)),
    }[kind]
    frames = torch._dynamo.utils.counters["frames"]
    before = frames["total"]
    assert_same(compiled(lambda x: convolve(x + 1) * 2)(x), torch.conv2d(x + 1, w) * 2)
    assert frames["total"] - before <= 4


@pytest.mark.parametrize("name", ["convolve", "correlate", "fftconvolve", "oaconvolve"])
def test_a_filter_is_not_traced(name):
    apply, x, w = getattr(faltung.signal, name), torch.randn(50), torch.randn(5).numpy()

    def step(x):
        return torch.from_numpy(apply((x + 1).numpy(), w)) * 2

    before = counters["frames"]["total"]
    assert_same(compiled(step)(x), step(x))
    assert counters["frames"]["total"] - before <= 4


def test_an_onnx_session_is_not_traced():
    model, x, w = Builder(), torch.randn(1, 4, 8, 8), torch.randn(4, 4, 3, 3)
    y = model.Conv(model.input("x", tuple(x.shape)), w.numpy())
    session = faltung.onnx.InferenceSession(model.model(y).SerializeToString())

    def step(x):
        return torch.from_numpy(session.run(None, {"x": (x + 1).numpy()})[0]) * 2

    before = counters["frames"]["total"]
    assert_same(compiled(step)(x), torch.conv2d(x + 1, w) * 2)
    assert counters["frames"]["total"] - before <= 4
