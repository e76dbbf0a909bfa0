"""The reference, against PyTorch and by hand: every other test leans on it."""

import numpy as np
import pytest
from support.harness import normal
from support.ulps import EXACT

import faltung
from faltung.api import reference
from faltung.api.reference import reference_conv, reference_dgrad, reference_wgrad
from faltung.kernels import activations
from faltung.problem.activation import GELU_TANH, MISH, softplus


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_agrees_with_pytorch(torch, rank, mode):
    geometry = {
        "stride": (2, 1, 3)[:rank],
        "padding": (1, 3, 2)[:rank],
        "dilation": (3, 2, 1)[:rank],
        "groups": 2,
        "padding_mode": mode,
    }
    torch.manual_seed(0)
    module = getattr(torch.nn, f"Conv{rank}d")(6, 4, (2, 3, 4)[:rank], **geometry).double()
    x = torch.randn(2, 6, *(9, 8, 10)[:rank], dtype=torch.float64)
    with torch.no_grad():
        for image in (x, x[0]):
            actual = reference_conv(image, module.weight, module.bias, **geometry)
            np.testing.assert_allclose(actual, module(image).numpy(), atol=1e-13)
    y = module(x.requires_grad_())
    dy, w = torch.randn_like(y), module.weight.detach()
    dx, dw = torch.autograd.grad(y, (x, module.weight), dy)
    np.testing.assert_allclose(reference_dgrad(dy, w, x.shape, **geometry), dx, atol=1e-12)
    np.testing.assert_allclose(reference_wgrad(x.detach(), dy, w.shape, **geometry), dw, atol=1e-12)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_agrees_with_pytorch(torch, rank):
    geometry = {
        "stride": (2, 1, 3)[:rank],
        "padding": (0, 3, 1)[:rank],
        "output_padding": (2, 1, 2)[:rank],
        "dilation": (3, 2, 1)[:rank],
        "groups": 2,
    }
    shapes = (2, 6, *(4, 5, 3)[:rank]), (6, 2, *(2, 3, 4)[:rank]), (4,)
    operands = [torch.from_numpy(normal(shape, 0, "float64")) for shape in shapes]
    expected = getattr(torch.nn.functional, f"conv_transpose{rank}d")(*operands, **geometry)
    actual = reference_conv(*operands, **geometry, transposed=True)
    np.testing.assert_allclose(actual, expected, atol=1e-13)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_agrees_with_pytorch(torch):
    x, w = normal((1, 2, 7, 8), 0, "float64"), normal((3, 2, 4, 2), 1, "float64")
    geometry = {"padding": "same", "dilation": (1, 3)}
    expected = torch.nn.functional.conv2d(torch.from_numpy(x), torch.from_numpy(w), **geometry)
    np.testing.assert_allclose(reference_conv(x, w, **geometry), expected.numpy(), atol=1e-13)


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardswish"]
)
def test_activations_agree_with_pytorch(torch, name):
    x = np.linspace(-9, 9, 181).reshape(1, 1, -1)
    expected = getattr(torch.nn.functional, name)(torch.from_numpy(x)).numpy()
    actual = reference_conv(x, np.ones((1, 1, 1)), activation=name)
    np.testing.assert_allclose(actual, expected, atol=1e-14)


def test_symmetric_padding_repeats_the_edge():
    x = np.array([[1.0, 2, 3]])
    y = reference_conv(x, np.ones((1, 1, 1)), padding=2, padding_mode="symmetric")
    assert y.tolist() == [[2, 1, 1, 2, 3, 3, 2]]


def test_the_activation_comes_last():
    x, w = np.array([[1.0, 2, 3, 4]]), np.array([[[1.0, -2]]])
    y = reference_conv(x, w, np.ones(1), residual=x[:, :3] ** 2, activation=faltung.Clip(0, 4))
    assert y.tolist() == [[0, 1, 4]]


def test_it_knows_every_activation_of_the_kernels():
    x = np.linspace(-6, 6, 25)
    assert reference._ACTIVATIONS.keys() == activations._FORMULAS.keys()
    for activation in GELU_TANH, MISH, softplus():
        found = reference.reference_epilogue(x, None, activation)
        np.testing.assert_allclose(found, EXACT[activation.kind](x).astype(float), rtol=1e-12)
    silu, slope = (reference._ACTIVATIONS[name] for name in ("silu", "silu_slope"))
    np.testing.assert_allclose(slope(x), (silu(x + 1e-6) - silu(x - 1e-6)) / 2e-6, atol=1e-8)
