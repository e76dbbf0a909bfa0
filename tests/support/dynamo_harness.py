"""What the tests of the torch.compile backend share."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import faltung.torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def any_gain_pays(monkeypatch):
    """Small layers make regions beside PyTorch too."""
    monkeypatch.setattr("faltung.torch._compile.choosing.convolution_gain", lambda *_: 1e10)


def compiled(model, freeze=False, **keywords):
    return torch.compile(model, backend="faltung", options={"freeze": freeze}, **keywords)


def no_recompiling():
    return torch.compiler.set_stance("fail_on_recompile")


def assert_same(got, expected, tolerance=2e-5):
    """Values, and strides wherever they mean something."""
    for position, (a, b) in enumerate(zip(tree_leaves(got), tree_leaves(expected), strict=True)):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        scale = b.detach().nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        torch.testing.assert_close(
            a,
            b,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text, position=position: f"result {position}: {text}",
        )
        assert _strides(a) == _strides(b), f"result {position}"


def _strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def check(fast, model, *inputs, tolerance=2e-5):
    """Compare the two on copies of the inputs, which must end the same. Returns the explanation."""
    ours, theirs, results = [x.clone() for x in inputs], [x.clone() for x in inputs], []
    explanation = faltung.torch.explain(lambda: results.append(fast(*ours)))
    assert_same((results[0], ours), (model(*theirs), theirs), tolerance)
    return explanation


def assert_native(explanation):
    assert len(explanation.regions) == 1, explanation
    assert not explanation.fallbacks, explanation
    assert not explanation.convolutions, explanation


def randomised(model):
    """In eval mode, with norms that do something."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("var", "weight")) else (-0.3, 0.3)))
    return model.eval()


class Block(nn.Module):
    """As torchvision writes it, in place."""

    def __init__(self, channels=8):
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.second = nn.Conv2d(channels, channels, 1)
        self.norm, self.relu = nn.BatchNorm2d(channels), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.norm(self.first(x))))
        out += x
        return self.relu(out)
