"""Whole networks through torch.compile, with every operation native."""

import classify
import pytest
import skimage
import torch
import transformers
from support.dynamo_harness import assert_native, check, compiled, fresh_dynamo, randomised  # noqa: F401
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm


def test_trained_resnet_50():
    try:
        model = transformers.ResNetForImageClassification.from_pretrained(classify.MODEL).eval()
    except OSError as error:
        pytest.skip(f"{classify.MODEL} cannot be downloaded: {error}")
    x = torch.from_numpy(classify.preprocess(skimage.data.chelsea())).contiguous()
    fast = compiled(model, freeze=True)

    assert_native(check(lambda x: fast(x).logits, lambda x: model(x).logits, x))

    logits = fast(x).logits
    torch.testing.assert_close(logits, model(x).logits, rtol=0, atol=1e-4)
    assert "cat" in model.config.id2label[logits.argmax().item()]


def test_convnext():
    sizes = {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ConvNextConfig(**sizes, initializer_range=0.3)
    model = randomised(transformers.ConvNextForImageClassification(config))
    fast, x = compiled(model, freeze=True), torch.randn(2, 3, 32, 32)
    assert_native(check(lambda x: fast(x).logits, lambda x: model(x).logits, x))


class MobileBlock(nn.Module):
    """With squeeze-and-excitation, and timm's padding for any size."""

    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU6(True))
        self.depthwise = nn.Sequential(nn.Conv2d(16, 16, 3, 2, groups=16), nn.Hardswish(True))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(0.2, inplace=True), nn.Linear(16, 5))

    def forward(self, x):
        x = self.expand(x)
        rows, columns = (max((-(-size // 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        x = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        x = self.depthwise(x)
        return self.head(torch.flatten(F.adaptive_avg_pool2d(x * self.gate(x), (1, 1)), 1))


class UNet(nn.Module):
    def __init__(self, rank):
        super().__init__()
        kinds = "Conv", "ConvTranspose", "InstanceNorm", "MaxPool"
        conv, up, norm, pool = (getattr(nn, f"{kind}{rank}d") for kind in kinds)
        self.down = nn.Sequential(conv(3, 8, 3, padding=1), norm(8, affine=True), nn.PReLU())
        self.bottom = nn.Sequential(pool(2), conv(8, 8, 1), nn.GroupNorm(2, 8), up(8, 8, 2, 2))
        self.head = conv(16, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([skip, self.bottom(skip)], dim=1)).softmax(1)


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = weight_norm(nn.ConvTranspose1d(3, 8, 8, 4, 2))
        self.blocks = nn.ModuleList(
            weight_norm(nn.Conv1d(8, 8, 3, dilation=gap, padding=gap)) for gap in (1, 3)
        )
        self.post = nn.Conv1d(8, 1, 7, padding=3)

    def forward(self, x):
        x = self.up(x)
        x = sum(x + block(F.leaky_relu(x, 0.1)) for block in self.blocks) / 2
        return torch.tanh(self.post(F.leaky_relu(x)))


@pytest.mark.parametrize(
    ("make", "rank", "freeze", "dynamic"),
    [
        (MobileBlock, 2, True, True),
        (lambda: UNet(1), 1, False, False),
        (lambda: UNet(3), 3, True, False),
        (Vocoder, 1, True, True),
    ],
)
def test_networks_are_native(make, rank, freeze, dynamic):
    model = randomised(make())
    fast = compiled(model, freeze, dynamic=dynamic)
    for batch, size in [(2, 10), (4, 16)][: 1 + dynamic]:
        shape = batch, 3, *range(size, size + 2 * rank, 2)
        assert_native(check(fast, model, torch.randn(shape)))
