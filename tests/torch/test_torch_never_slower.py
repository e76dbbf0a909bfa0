"""What `accelerate` leaves to PyTorch, and what it stops watching."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode
from torch.utils.checkpoint import checkpoint

import faltung
from faltung.torch import _engine, _rival, accelerate, explain, report
from faltung.torch._rival import MARGIN, PYTORCH_IS_FASTER

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture
def predicting(monkeypatch):
    monkeypatch.setattr(_rival, "MARGIN", MARGIN)


def gated():
    """A large layer, and then a tiny one."""
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(32, 4, 1)
    return nn.Sequential(*layers), torch.randn(1, 32, 64, 64)


@pytest.mark.usefixtures("predicting")
@pytest.mark.filterwarnings("error")
class TestPrediction:
    @pytest.mark.parametrize("trains", [False, True])
    def test_a_tiny_layer_is_left_to_pytorch(self, trains):
        plain, x = gated()
        model = accelerate(copy.deepcopy(plain))
        with torch.set_grad_enabled(trains):
            assert_close([model(x), model(x)], [plain(x)] * 2)
        assert report(model).served == ("0",)
        assert report(model).fallbacks == {"2": PYTORCH_IS_FASTER}

    def test_a_model_of_such_layers_gives_no_warning(self):
        layer = accelerate(nn.ConvTranspose2d(2, 2, 1, dtype=torch.float64))
        layer(torch.ones(2, 1, 1, dtype=torch.float64))
        assert report(layer).fallbacks == {"": PYTORCH_IS_FASTER}

    @pytest.mark.parametrize(
        "options",
        [
            {"deterministic": True},
            {"numerics": "strict"},
            {"algorithm": "pointwise"},
            {"workspace_limit": 0},
        ],
    )
    def test_options_that_make_a_promise_keep_it_on_faltung(self, options):
        layer, x = accelerate(nn.Conv2d(32, 4, 1)), torch.ones(1, 32, 1, 1)
        layer(x)
        with faltung.options(**options), torch.profiler.profile() as profile:
            layer(x)
        assert not [event for event in profile.events() if event.name.startswith("aten::conv")]

    def test_a_checkpoint_repeats_the_route_of_its_forward_pass(self):
        layer, x = accelerate(nn.Conv2d(4, 4, 1)), torch.ones(1, 4, 1, 1, requires_grad=True)
        with torch.autocast("cpu"), faltung.options(deterministic=True):
            y = checkpoint(layer, x, use_reentrant=False)
        y.sum().backward()
        assert report(layer).served == ("",)

    @torch.no_grad()
    def test_a_matrix_unit_that_our_plan_does_not_use(self, monkeypatch):
        monkeypatch.setattr(_rival, "_uses_onednn", lambda *_: True)
        monkeypatch.setattr(_rival, "_capabilities", lambda: {"amx_fp16": True})
        model = nn.Sequential(nn.Conv2d(512, 512, 1), nn.Conv2d(512, 512, 3, groups=512))
        x = torch.ones(1, 512, 28, 28).to(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.float16):
            accelerate(model)(x)
        assert (report(model).served, [*report(model).fallbacks]) == (("1",), ["0"])

    @pytest.mark.filterwarnings("ignore")
    def test_a_compiled_model_without_regions_is_divided_alike(self, monkeypatch):
        monkeypatch.setattr("faltung.torch._compile.pipeline.choose_regions", lambda *_: [])
        torch.compiler.reset()
        model, x = gated()
        explanation = explain(torch.compile(model, backend="faltung"), x)
        assert explanation.convolutions == ["input_1"]
        assert ("input_3", PYTORCH_IS_FASTER) in explanation.fallbacks


@torch.no_grad()
def test_a_call_that_differs_from_the_last_takes_its_own_route():
    plain, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 6, 6)
    layer = accelerate(copy.deepcopy(plain))

    def check(x):
        assert_close(ours := layer(x), theirs := plain(x), rtol=0.02, atol=0.02)
        assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)

    check(x), check(x.to(memory_format=torch.channels_last)), check(x)
    with torch.enable_grad():
        for learns in False, True:
            layer.requires_grad_(learns), plain.requires_grad_(learns), check(x)
    with torch.autocast("cpu"):
        check(x), check(x.bfloat16())
    layer.stride = plain.stride = [1, 1]
    check(x)
    layer.stride[0] = 2
    check(x)
    layer.double(), plain.double(), check(x.double())
    layer.bias = plain.bias = None
    check(x.double())


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.watched = nn.Conv2d(2, 2, 1), []

    def forward(self, x):
        self.watched.append(_get_current_function_mode() is not None)
        return self.conv(x)


class Sometimes(Spy):
    def forward(self, x, blur=False):
        return self.blurred(x) if blur else super().forward(x)

    def blurred(self, x):
        return functional.conv2d(x, torch.ones(2, 2, 1, 1))


def test_a_module_that_does_not_convolve_is_watched_once_in_each_mode():
    spy, x = accelerate(Spy()), torch.ones(1, 2, 3, 3)
    spy(x), spy(x), spy.eval()(x), spy(x)
    with faltung.options(deterministic=True):
        spy(x)
    assert spy.watched == [True, False, True, False, True]
    assert report(spy).served == ("conv",)


def test_a_module_whose_code_names_a_convolution_stays_watched():
    model, x = accelerate(Sometimes()), torch.ones(1, 2, 3, 3)
    model(x), model(x), model(x, blur=True)
    assert report(model).served == ("", "conv")


def test_a_later_patch_or_hook_is_watched():
    patched, hooked, x = accelerate(Spy()), accelerate(Spy()), torch.ones(1, 2, 3, 3)
    patched(x), hooked(x)
    patched.forward = partial(Sometimes.blurred, patched)
    hooked.register_forward_hook(lambda _, args, y: Sometimes.blurred(None, y))
    patched(x), hooked(x)
    assert report(patched).served == report(hooked).served == ("", "conv")


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_layer_whose_sizes_keep_changing_is_not_planned_again(kind, monkeypatch):
    torch.manual_seed(0)
    layer, posed, pose = kind(8, 8, 3, 2, 1), [], _engine._problem
    reference, fast = copy.deepcopy(layer).double(), accelerate(layer)
    monkeypatch.setattr(_engine, "_problem", lambda *given: posed.append(1) or pose(*given))
    for number in range(20):
        if number == 14:
            posed.clear()
        x = torch.randn(2, 8, 20 + 2 * (number % 5), 21 + 2 * (number // 5), requires_grad=True)
        y, expected = fast(x), reference(x.double())
        seed = torch.randn_like(y)
        got = y, *torch.autograd.grad(y, [x, *layer.parameters()], seed)
        wanted = (
            expected,
            *torch.autograd.grad(expected, [x, *reference.parameters()], seed.double()),
        )
        torch.testing.assert_close(got, wanted, check_dtype=False, rtol=1e-4, atol=1e-4)
    assert len(posed) < 6  # of 24: each size has three directions and a bias
