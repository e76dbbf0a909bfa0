"""Regions of float16 and bfloat16: under autocast, and in models of those types."""

import copy

import pytest
import torch
from support.dynamo_harness import (
    Block,
    assert_native,
    check,
    compiled,
    fresh_dynamo,  # noqa: F401
    randomised,
)
from torch import nn
from torch.nn import functional

import faltung.torch
from faltung.graph import lowering

HALVES = torch.bfloat16, torch.float16


def network():
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10), nn.Softmax(1)
    return randomised(nn.Sequential(nn.Conv2d(3, 16, 3), Block(16), nn.MaxPool2d(2), *head))


def tolerance(half):
    return 3 * torch.finfo(half).eps


@pytest.mark.parametrize(
    ("half", "mode", "freeze"),
    [
        (torch.bfloat16, "autocast", True),
        (torch.bfloat16, "autocast", False),
        (torch.bfloat16, "converted", True),
        (torch.float16, "autocast", True),
        (torch.float16, "converted", False),
    ],
)
def test_a_network_is_one_region(half, mode, freeze):
    model, x = network(), torch.randn(1, 3, 20, 20)
    if mode == "converted":
        model, x = model.to(half), x.to(half)
    with torch.autocast("cpu", half, enabled=mode == "autocast"):
        explanation = check(compiled(model, freeze), model, x, tolerance=tolerance(half))
    assert_native(explanation)
    graph = explanation.regions[0].graph
    assert "conv2d + iadd + relu" in graph
    assert ("conv2d + batch_norm + relu" in graph) == freeze


def test_frozen_weights_are_packed_once_and_follow_changes(monkeypatch):
    packs, pack = [], lowering.pack_weights
    monkeypatch.setattr(lowering, "pack_weights", lambda *a: packs.append(1) or pack(*a))
    model, x = randomised(Block(16)), torch.randn(1, 16, 18, 18)
    fast = compiled(model, freeze=True)
    with torch.autocast("cpu", cache_enabled=False):
        fast(x), fast(x)
        assert len(packs) == 2
        model.second.weight.mul_(-3)
        check(fast, model, x, tolerance=tolerance(torch.bfloat16))


@pytest.mark.parametrize("half", HALVES)
def test_a_cast_rounds_and_results_have_pytorchs_dtypes(half):
    def function(x):
        high = x.to(half)
        return high, x - high.float(), high * x, torch.cat([high, x]), x.type_as(high).half()

    x = torch.randn(40)
    x[:4] = torch.tensor([torch.nan, torch.inf, 7e4, 1e-6])
    assert_native(check(compiled(function), function, x, tolerance=0))


@pytest.mark.parametrize("half", HALVES)
def test_operations_on_halves(half):
    def function(x):
        first, second = x.chunk(2, 1)
        return (
            functional.rms_norm(x * 0.01, (7,)),
            functional.group_norm(x, 2),
            functional.interpolate(x, scale_factor=1.7, mode="bilinear"),
            first * second.sigmoid(),
            x.sum(1, dtype=torch.float32),
            x.max(1)[0],
        )

    x = torch.randn(2, 16, 5, 7).to(half)
    assert_native(check(compiled(function), function, x, tolerance=tolerance(half)))


def test_bits_are_reinterpreted_by_pytorch():
    def function(x):
        return (x * 2).view(torch.float16) + 1

    check(compiled(function), function, torch.randn(8).bfloat16(), tolerance=0)


def test_layers_outside_autocast_keep_float32():
    conv, x = nn.Conv2d(16, 16, 1), torch.randn(1, 16, 18, 18)
    rounded = copy.deepcopy(conv).bfloat16()

    def function(x):
        return rounded(x.bfloat16()), conv(conv(x))

    results = []
    assert_native(faltung.torch.explain(lambda: results.extend(compiled(function, True)(x))))
    torch.testing.assert_close(results[1], conv(conv(x)))
