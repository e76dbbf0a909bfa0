"""Frozen weights follow every change that PyTorch makes, under `accelerate` and `torch.compile`."""

import copy

import pytest
import torch
from support.dynamo_harness import assert_same, check, compiled, fresh_dynamo, randomised  # noqa: F401
from torch import nn
from torch.optim import SGD, Adam

import faltung
from faltung.api.call import Call
from faltung.torch import accelerate, restore
from faltung.torch._compile.bound_graph import BoundGraph

ROUTES = {"accelerate": accelerate, "compile": compiled}
each_route = pytest.mark.parametrize("route", ROUTES)


def network():
    return randomised(nn.Sequential(nn.Conv2d(8, 24, 3), nn.BatchNorm2d(24), nn.ReLU()))


@pytest.fixture
def model():
    return network()


@pytest.fixture
def x():
    return torch.randn(2, 8, 7, 7)


@pytest.fixture
def snapshots(monkeypatch):
    """An entry for each time that a layer packs its weights, or a region copies its own."""
    taken, pack, build = [], Call.pack, BoundGraph.__init__
    monkeypatch.setattr(Call, "pack", lambda *args: taken.append(None) or pack(*args))

    def counted(graph, blueprint, constants):
        taken.extend([None] * bool(constants))
        build(graph, blueprint, constants)

    monkeypatch.setattr(BoundGraph, "__init__", counted)
    return taken


def assert_current(fast, model, x):
    assert_same(fast(x).contiguous(), restore(copy.deepcopy(model))(x).contiguous())


def step(optimiser, **settings):
    """It moves one weight in the middle, so that nothing but the step itself can tell."""

    def change(model, _):
        weight = model[0].weight
        weight.grad = torch.zeros_like(weight)
        weight.grad[12, 4, 1, 1] = 1
        optimiser([weight], lr=1, **settings).step()

    return change


def recalibrate_last_channel(model, _):
    """The others get their statistics back, and no version counts any of it."""
    norm = model[1]
    before = norm.running_mean.clone(), norm.running_var.clone()
    norm.train()(torch.randn(4, 24, 3, 3) + 5)
    norm.eval().running_mean.data[:-1], norm.running_var.data[:-1] = (t[:-1] for t in before)


def load_by_swapping(model, _):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(network().state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def give_new_memory_twice(model, _):
    """The second may get the address that the snapshot was taken of."""
    values = model[0].weight.clone()
    values[12] += 1
    for _ in range(2):
        model[0].weight.data = values.clone()


CHANGES = {
    "load": lambda model, _: model.load_state_dict(network().state_dict()),
    "assign": lambda model, _: model.load_state_dict(network().state_dict(), assign=True),
    "swap": load_by_swapping,
    "step": step(SGD),
    "foreach step": step(Adam, foreach=True),
    "fused step": step(Adam, fused=True),
    "in place": lambda model, _: model[0].weight[12, 4].mul_(9),
    "through a state dict": lambda model, _: model.state_dict()["0.weight"][12].neg_(),
    "bias": lambda model, _: model[0].bias[-1].add_(1),
    "parameter": lambda model, _: setattr(model[0], "weight", network()[0].weight),
    "statistics": recalibrate_last_channel,
    "rounding": lambda model, _: model.bfloat16().float(),
    "new memory": give_new_memory_twice,
    "new strides": lambda model, _: setattr(model[0].weight, "data", model[0].weight.data.mT),
    "moving average": lambda model, _: model[0].weight.data.lerp_(network()[0].weight, 0.5),
    "buffer": lambda model, _: setattr(model[1], "running_var", torch.ones(24)),
}


@each_route
def test_every_change_takes_effect(route, model, x, monkeypatch, subtests):
    monkeypatch.setattr("faltung.torch._compile.snapshots._MOST_SHORT_LIVES", 100)
    fast = ROUTES[route](model, freeze=True)
    for name, change in CHANGES.items():
        before = fast(x)
        change(model, x)
        with subtests.test(name):
            assert not torch.equal(fast(x), before)
            assert_current(fast, model, x)


@each_route
def test_training_and_validation_in_turn(route, model, x, snapshots):
    twin = copy.deepcopy(model)
    fast = ROUTES[route](model, freeze=True)
    for _ in range(2):
        for each in fast, twin:
            with torch.enable_grad():
                each.train()(x).square().mean().backward()
            SGD(each.parameters(), lr=0.1, fused=True).step()
        for _ in range(3):
            assert_same(fast.eval()(x), twin.eval()(x), 1e-4)
    assert len(snapshots) == 2


@each_route
def test_gradients_are_given_in_eval_mode_too(route, model, x):
    twin = copy.deepcopy(model)
    fast = ROUTES[route](model, freeze=True)
    fast(x)
    with torch.enable_grad():
        losses = [
            (each(x.requires_grad_()).sum(), [x, *each.parameters()]) for each in (fast, twin)
        ]
    assert_same(*(torch.autograd.grad(*loss) for loss in losses), 1e-4)


@each_route
def test_a_step_of_other_weights_costs_no_snapshot(route, model, x, snapshots):
    fast, student = ROUTES[route](model, freeze=True), nn.Parameter(torch.ones(3))
    student.grad = torch.ones(3)
    for _ in range(3):
        assert_current(fast, model, x)
        SGD([student, *model.parameters()], fused=True).step()
    assert len(snapshots) == 1


@each_route
def test_weights_made_in_inference_mode(route, x):
    with torch.inference_mode():
        model = network()
        fast = ROUTES[route](model, freeze=True)
        for _ in range(2):
            assert_current(fast, model, x)
            model[0].weight[12].neg_()


def test_computed_weights_stay_live(model, x):
    nn.utils.parametrizations.weight_norm(accelerate(model, freeze=True)[0])
    for _ in range(2):
        assert_same(model[0](x), torch.conv2d(x, model[0].weight, model[0].bias))
        model[0].parametrizations.weight.original1.data[12].neg_()


@pytest.mark.parametrize("guards", [None, torch.compiler.skip_guard_on_inbuilt_nn_modules_unsafe])
def test_the_norm_is_folded_again(model, x, guards):
    options = {"freeze": True, "guard_filter_fn": guards}
    fast = torch.compile(model, backend="faltung", options=options)
    for _ in range(2):
        assert "conv2d + batch_norm + relu" in check(fast, model, x).regions[0].graph
        model.load_state_dict(network().state_dict(), assign=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_weights_that_change_at_every_call_are_read_afresh(model, x, snapshots, deterministic):
    fast = compiled(model, freeze=True)
    with faltung.options(deterministic=deterministic):
        for _ in range(6):
            model[0].weight.mul_(1.1)
            assert_current(fast, model, x)
        assert len(snapshots) == (6 if deterministic else 3)
        for _ in range(10):
            assert_current(fast, model, x)
        assert len(snapshots) == (6 if deterministic else 4)
