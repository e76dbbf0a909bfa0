"""Well-known networks with seeded random weights, and an input for each."""

import torch
import transformers
from torch import nn


class Logits(nn.Module):
    """A classifier of `transformers` that returns a plain tensor."""

    def __init__(self, config):
        super().__init__()
        config.num_labels = 1000
        self.model = transformers.AutoModelForImageClassification.from_config(config)
        for layer in self.modules():  # its own rule lets the activations fade to denormals
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x):
        return self.model(x).logits


class UNet(nn.Module):
    def __init__(self, rank, channels):
        super().__init__()
        conv, up, pool = (
            getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "MaxPool")
        )

        def pair(inputs, outputs):
            first, second = conv(inputs, outputs, 3, 1, 1), conv(outputs, outputs, 3, 1, 1)
            return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

        self.down = nn.ModuleList(map(pair, channels, channels[1:]))
        self.up = nn.ModuleList(up(2 * n, n, 2, 2) for n in reversed(channels[1:-1]))
        self.merge = nn.ModuleList(pair(2 * n, n) for n in reversed(channels[1:-1]))
        self.pool, self.head = pool(2), conv(channels[1], 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for stage in self.down[1:]:
            skips.append(stage(self.pool(skips[-1])))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


def vgg16():
    layers, inputs = [], 3
    for outputs, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
            inputs = outputs
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers)


def resnet18():
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    return Logits(transformers.ResNetConfig(layer_type="basic", **sizes))


_PHOTO = (3, 224, 224)
NETWORKS = {
    "resnet50": (lambda: Logits(transformers.ResNetConfig()), _PHOTO),
    "resnet18": (resnet18, _PHOTO),
    "vgg16": (vgg16, _PHOTO),
    "mobilenet_v2": (lambda: Logits(transformers.MobileNetV2Config(tf_padding=False)), _PHOTO),
    "unet2d": (lambda: UNet(2, [3, 32, 64, 128, 256, 512]), (3, 256, 256)),
    "unet3d": (lambda: UNet(3, [1, 16, 32, 64, 128]), (1, 64, 64, 64)),
    "mobilenet_v1": (lambda: Logits(transformers.MobileNetV1Config(tf_padding=False)), _PHOTO),
    "regnet": (lambda: Logits(transformers.RegNetConfig()), _PHOTO),
    "convnext_tiny": (lambda: Logits(transformers.ConvNextConfig()), _PHOTO),
}


def build(name, batch=1):
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    return make().eval(), torch.randn(batch, *shape)
