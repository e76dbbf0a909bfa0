"""Training through the torch.compile backend, against eager PyTorch in float64."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.dynamo_harness import (  # noqa: F401
    Block,
    any_gain_pays,
    assert_same,
    compiled,
    fresh_dynamo,
    no_recompiling,
    randomised,
)
from support.harness import run_python
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import faltung
import faltung.torch
from faltung.torch._compile.trained_graph import TrainedGraph

pytestmark = pytest.mark.usefixtures("any_gain_pays")


@pytest.fixture(autouse=True)
def with_gradients(fresh_dynamo):  # noqa: F811
    with torch.enable_grad():
        yield


@pytest.fixture
def model():
    return randomised(Block()).train()


@pytest.fixture
def x():
    return torch.randn(2, 8, 9, 7)


def state(model, *inputs):
    gradients = [each.grad for each in (*model.parameters(), *inputs)]
    return gradients, list(model.state_dict().values())


def narrowed(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, _float32, tree)


def _float32(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


def compare(use, model, x, tolerance=1e-4, **keywords):
    """`use` takes a model and an input. Its result, the gradients and the buffers must agree."""
    reference, results = copy.deepcopy(model).double(), []
    ours, theirs = x.clone().requires_grad_(), x.double().requires_grad_()
    fast = compiled(model, **keywords)
    explanation = faltung.torch.explain(lambda: results.append(use(fast, ours)))
    expected = use(reference, theirs), state(reference, theirs)
    assert_same((results[0], state(model, ours)), narrowed(expected), tolerance)
    return explanation


def loss(y):
    return (y * torch.arange(y.numel()).view(y.shape).sin()).sum()


def step(model, x):
    y = model(x)
    loss(y).backward()
    return y


def steps(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for _ in range(3):
        optimiser.zero_grad()
        y = step(model, x)
        optimiser.step()
    return y


def unit(activation, norm=nn.BatchNorm2d, **keywords):
    return nn.Sequential(nn.Conv2d(8, 8, 1, bias=False, **keywords), norm(8), activation)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        activations = nn.ReLU6(), nn.SiLU(inplace=True), nn.Hardswish()
        self.units = nn.Sequential(Block(), *map(unit, activations))
        self.frozen = unit(nn.ReLU())
        self.grouped = unit(nn.ReLU(), partial(nn.GroupNorm, 2), stride=2)
        self.single = unit(nn.LeakyReLU(), nn.InstanceNorm2d)
        self.gate, self.head = nn.Linear(8, 8), nn.Conv2d(16, 8, 1)

    def forward(self, x):
        x = self.frozen(self.units(x))
        x = x * self.gate(x.mean((2, 3))).sigmoid()[:, :, None, None]
        small = self.single(self.grouped(x) + F.max_pool2d(x, 3, 2, 1))
        large = F.interpolate(small, x.shape[2:], mode="bilinear")
        return self.head(torch.cat([x, large], 1))


def test_every_unit_over_several_steps(x):
    model = randomised(Everything()).train()
    model.frozen.eval()
    explanation = compare(steps, model, x)
    assert (len(explanation.regions), explanation.convolutions, explanation.fallbacks) == (
        3,
        [],
        [],
    )


def test_a_mean_that_dwarfs_the_spread(x):
    def run(norm, x):
        y = step(norm, x)
        return y - y.mean((0, 2, 3), keepdim=True)  # a mean in float32 is rounded by 0.002

    norm = randomised(nn.BatchNorm2d(8, momentum=1.0)).train()
    reference, far = copy.deepcopy(norm).double(), x + 3e4
    assert_same(run(compiled(norm), far), run(reference, far.double()).float(), 1e-5)
    assert_same(norm.state_dict(), narrowed(reference.state_dict()), 1e-6)


def test_kinks_and_ties_fall_as_in_pytorch():
    def function(x):
        kinked = F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.leaky_relu, F.elu, abs
        kinked += partial(torch.clamp, min=0, max=3), partial(F.prelu, weight=x[0, :, 0, 0])
        total = sum(each(x) * 2**i for i, each in enumerate(kinked))
        return F.max_pool2d(x, 3, 1, 1) + total

    x = (torch.randint(-1, 3, (2, 8, 30, 40)) * 3.0).requires_grad_()
    got, expected = (torch.autograd.grad(loss(f(x)), x) for f in (compiled(function), function))
    assert_same(got, expected, 1e-6)


def test_hardswish_passes_a_nan_to_its_gradient():
    def function(x):
        return F.hardswish(F.max_pool2d(x, 1) * 2)

    x = torch.randn(2, 8, 32, 32)
    x[1, 3, 5, 7] = torch.nan
    (gradient,) = torch.autograd.grad(compiled(function)(x.requires_grad_()).sum(), x)
    assert torch.equal(gradient.isnan(), x.isnan())


def twice_through_one_graph(model, x):
    total = loss(model(x))
    total.backward(retain_graph=True)
    total.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        total.backward()


def two_passes_before_any_backward(model, x):
    (loss(model(x)) + loss(model(x * 2))).backward()


def only_the_inputs_gradient(model, x):
    return torch.autograd.grad(loss(model(x)), x)


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(loss(model(x).square()), x, create_graph=True)
    slope.square().mean().backward()


def batched_gradients(model, x):
    y = model(x).sum((1, 2, 3))
    return torch.autograd.grad(y, x, torch.eye(2, dtype=y.dtype), is_grads_batched=True)


def checkpointed(model, x):
    for is_reentrant in False, True:
        loss(checkpoint(model, x, use_reentrant=is_reentrant)).backward()


def saved_by_copy(model, x):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.mT.clone().mT if t.ndim > 1 else t.clone(), lambda t: t
    ):
        step(model, x)


def statistics_without_gradients(model, x):
    with torch.no_grad():
        return model(x)


def some_parameters_fixed(model, x):
    step(model, x)
    model.first.requires_grad_(False)
    model.norm.weight.requires_grad_(False)
    step(model, x.detach())


def test_autograd_as_in_eager(model, x):
    uses = (
        (twice_through_one_graph, two_passes_before_any_backward, only_the_inputs_gradient),
        (gradient_penalty, batched_gradients, checkpointed, saved_by_copy),
        (statistics_without_gradients, some_parameters_fixed),
    )
    for use in sum(uses, ()):
        explanation = compare(use, copy.deepcopy(model), x)
        assert explanation.regions, use
        assert not explanation.fallbacks, use


def test_a_weight_that_changes_before_backward_is_an_error(model, x):
    y = compiled(model)(x)
    with torch.no_grad():
        model.second.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Rescaled(Block):
    def forward(self, x):
        y = self.first(x)
        with torch.no_grad():
            y.mul_(2)
        return self.second(y)


def test_a_write_under_no_grad_keeps_the_history(x):
    assert compare(step, Rescaled(), x).regions


class Drifting(nn.Conv2d):
    """Its buffer changes before the backward pass, and PyTorch saves only copies of it."""

    def __init__(self):
        super().__init__(8, 8, 1)
        self.register_buffer("centre", torch.randn(8, 1, 1))

    def forward(self, x):
        y = super().forward(x)
        y = (y - self.centre).square() + y.square()
        y = y * self.centre.clone() + y * self.centre.repeat(1, 9, 1)
        y = y + y * self.centre.expand(8, 1, 7).contiguous()
        self.centre.data.mul_(0.5)
        return y


def test_a_buffer_may_change_before_backward(x):
    assert compare(step, Drifting(), x).regions


def test_an_input_that_is_misaligned_and_strided(model, x):
    memory = torch.frombuffer(bytearray(2 * x.nbytes + 1), dtype=x.dtype, offset=1)
    odd, reference = memory[::2].view(x.shape).copy_(x), copy.deepcopy(model).double()
    got, expected = step(compiled(model), odd), step(reference, x.double())
    assert_same((got, state(model)), narrowed((expected, state(reference))), 1e-4)


class Forked(nn.Module):
    """It shares a block, stops one gradient, and returns what it goes on to read."""

    def __init__(self):
        super().__init__()
        self.block, self.main, self.spare = Block(), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        features = self.block(self.block(x) + x.detach())
        return features, self.main(features), self.spare(features)


def test_shared_layers_unused_results_and_the_gradient_of_a_result(x):
    def use(model, x):
        features, y, _ = model(x)
        features.retain_grad()
        loss(y.mul_(2)).backward()
        return features.grad

    assert len(compare(use, randomised(Forked()).train(), x).regions) == 2


class Halved(Block):
    def forward(self, x):
        kept, rest = self.first(x).chunk(2, 1)
        return kept, self.second(torch.cat([rest, kept], 1))


def test_a_view_that_is_returned_and_read(x):
    def use(model, x):
        kept, y = model(x)
        return torch.autograd.grad(loss(y), [kept, x])

    assert len(compare(use, Halved(), x).regions) == 2


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(self.dropping, x, use_reentrant=False)

    def dropping(self, x):
        return super().forward(x) * (torch.rand(x.shape) < 0.5)


def test_a_checkpoint_within_the_compiled_model(x):
    def use(model, x):
        torch.manual_seed(0)
        return steps(model, x)

    explanation = compare(use, randomised(Checkpointed()).train(), x)
    assert explanation.regions
    assert not explanation.convolutions


def test_sizes_and_floats_that_are_inputs(model):
    def use(model, x):
        step(model, x * 1)
        with no_recompiling():
            return step(model, x[1:, :, 2:, 1:] * 1)

    assert not compare(use, model, torch.randn(3, 8, 9, 6), dynamic=True).fallbacks


@pytest.mark.parametrize("norm", [partial(nn.BatchNorm2d, momentum=None), nn.SyncBatchNorm])
def test_other_batch_norms(model, x, norm):
    model.norm = norm(8)
    compare(steps, model, x)


def test_half_precision_stays_with_single_convolutions(model, x):
    with torch.autocast("cpu"):
        explanation = faltung.torch.explain(compiled(model), x)
    assert len(explanation.convolutions) == 2
    assert "it trains in half precision" in dict(explanation.fallbacks).values()


def test_a_whole_step_is_fused(model, x):
    def train(model, x):
        optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)

        def whole():
            loss(model(x)).backward()
            optimiser.step()

        return whole

    reference = copy.deepcopy(model).double()
    train(reference, x.double())()
    explanation = faltung.torch.explain(compiled(train(model, x)))
    assert_same(state(model), narrowed(state(reference)), 1e-4)
    assert "batch_norm" in "".join(region.graph for region in explanation.regions)
    assert not explanation.convolutions


def test_distributed_data_parallel(tmp_path):
    def train(rank):
        script = f"""
            import copy, torch, faltung.torch
            from support.dynamo_harness import Block, assert_same, randomised

            store = torch.distributed.FileStore({str(tmp_path / "store")!r}, 2)
            torch.distributed.init_process_group("gloo", store=store, rank={rank}, world_size=2)
            ours, x = randomised(Block()).train(), torch.randn(2, 2, 8, 40, 40)[{rank}]
            theirs = copy.deepcopy(ours).double()
            fast, slow = map(torch.nn.parallel.DistributedDataParallel, (ours, theirs))

            def steps(model, x):
                optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
                for _ in range(3):
                    optimiser.zero_grad()
                    model(x).sin().mean().backward()
                    optimiser.step()

            assert faltung.torch.explain(steps, torch.compile(fast, backend="faltung"), x).regions
            steps(slow, x.double())
            assert_same(ours.state_dict(), theirs.float().state_dict(), 1e-4)
            print([each.sum().item() for each in ours.parameters()])
        """
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return run_python(script, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(train, range(2))
    assert first == second


def test_deterministic_bits_do_not_depend_on_the_threads(model):
    x, states = torch.randn(4, 8, 40, 40), []
    for threads in 1, 3:
        with faltung.options(deterministic=True, threads=threads):
            step(compiled(own := copy.deepcopy(model)), x)
        states.append(state(own))
    assert_same(*states, tolerance=0)


def test_a_norm_and_its_activation_are_not_saved(model, x, monkeypatch):
    tapes, forward = [], TrainedGraph.forward
    monkeypatch.setattr(TrainedGraph, "forward", lambda *a: tapes.append(forward(*a)) or tapes[0])
    compiled(model)(x)
    images = tapes[0][1].nbytes / x.nbytes
    assert 2 < images < 2.2  # the first layer's result and the last, where PyTorch saves three


def inverted_residual(norm):
    layers = (
        (16, 40, 1, 1, 1),
        (40, 40, 3, 1, 40),
        (40, 40, 3, 2, 40),
        (40, 16, 1, 1, 1),
        (16, 24, 3, 1, 1),
    )
    units = [
        (
            nn.Conv2d(inputs, outputs, size, stride, size // 2, 1, groups, False),
            norm(outputs),
            nn.ReLU6(),
        )
        for inputs, outputs, size, stride, groups in layers
    ]
    return randomised(nn.Sequential(*(layer for each in units for layer in each))).train()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, partial(nn.GroupNorm, 4)])
@pytest.mark.parametrize("shape", [(1, 16, 23, 50), (3, 16, 17, 49)])
def test_convolutions_take_a_norms_sums_and_apply_it_as_they_read(norm, shape):
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    (_, region, _) = compare(steps, inverted_residual(norm), x, 1e-3).regions
    forward, backward = region.graph.split("Backward:")
    assert "with a norm's sums" in forward
    assert "with a norm's sums" in backward or shape[0] > 1
    assert "batch_norm + hardtanh + conv2d'" in backward.replace("group", "batch")
