"""Whose weights a compiled model computes with, frozen and not."""

import copy
import gc
import weakref

import pytest
import torch
from support.dynamo_harness import (  # noqa: F401
    Block,
    any_gain_pays,
    assert_native,
    check,
    compiled,
    fresh_dynamo,
    no_recompiling,
    randomised,
)
from torch import nn

from faltung.torch._compile.bound_graph import BoundGraph


@pytest.fixture
def model():
    return randomised(Block())


@pytest.fixture
def x():
    return torch.randn(2, 8, 9, 7)


def test_weights_are_never_stale(model, x):
    fast = torch.compile(model, backend="faltung")
    assert_native(check(fast, model, x))
    changes = (
        lambda: model.first.weight.data.mul_(2),
        lambda: model.norm.running_mean.numpy().fill(0.5),
        lambda: model.load_state_dict(randomised(Block()).state_dict()),
        lambda: model.load_state_dict(randomised(Block()).state_dict(), assign=True),
        lambda: setattr(model.first.weight, "data", torch.randn(8, 8, 3, 3)),
        lambda: setattr(model.first.weight, "data", torch.randn(8, 8, 3, 3).transpose(2, 3)),
    )
    for change in changes:
        change()
        assert_native(check(fast, model, x))


@pytest.mark.parametrize("freeze", [False, True])
def test_instances_that_share_code_keep_their_own_weights(model, x, freeze):
    first = compiled(model, freeze)
    check(first, model, x)
    with no_recompiling():
        for _ in range(2):  # a new tensor may get the address of one that has gone
            other = randomised(Block())
            other.first = model.first
            assert_native(check(compiled(other, freeze), other, x))
            check(first, model, x)
            del other
            gc.collect(1)


class Scaled(nn.Module):
    gain = 2

    def __init__(self):
        super().__init__()
        self.block, self.shifts = Block(), [1]

    def forward(self, x):
        return self.block(x) * self.gain + self.shifts[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: setattr(model.block.second, "bias", nn.Parameter(torch.randn(8))),
        lambda model, _: setattr(model.block.norm, "eps", 0.5),
        lambda model, _: setattr(model.block, "relu", nn.Tanh()),
        lambda model, _: setattr(model.block.relu, "__class__", nn.SiLU),
        lambda model, _: setattr(model, "gain", 3),
        lambda _, patch: patch.setattr(Scaled, "gain", 3),
        lambda model, _: model.shifts.insert(0, 5),
        lambda model, _: model.train(),
    ],
)
def test_a_frozen_model_still_sees_new_tensors_layers_and_modes(x, change, monkeypatch):
    model = randomised(Scaled())
    fast = compiled(model, freeze=True)
    fast(x)
    with no_recompiling():
        assert_native(check(fast.eval(), model, x))
    change(model, monkeypatch)
    check(fast, model, x)


def test_snapshots_belong_to_their_models_and_go_with_them(x):
    def snapshots():
        gc.collect()
        return sum(type(each) is BoundGraph for each in gc.get_objects())

    models = [randomised(Block()) for _ in range(3)]
    for index in range(3):
        check(compiled(models[index], freeze=True), models[index], x)
    before, weights = snapshots(), [weakref.ref(each.first.weight) for each in models]
    del models[:2]
    assert snapshots() == before - 2
    assert [weight() is None for weight in weights] == [True, True, False]


class Streaming(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.conv, self.in_place = nn.Conv1d(8, 8, 3), in_place
        self.register_buffer("tail", torch.zeros(1, 8, 2))

    def forward(self, x):
        y = self.conv(torch.cat([self.tail, x], 2))
        if self.in_place:
            self.tail.copy_(x[..., -2:])
        else:
            self.tail = x[..., -2:].clone()
        return y


@pytest.mark.usefixtures("any_gain_pays")
@pytest.mark.parametrize("in_place", [False, True])
def test_state_is_not_frozen(in_place, monkeypatch):
    model = Streaming(in_place)
    fast = compiled(copy.deepcopy(model), freeze=True)
    for call in range(4):
        assert check(fast, model, torch.randn(1, 8, 5)).regions
        if call == 1:
            monkeypatch.delattr(BoundGraph, "__init__")
