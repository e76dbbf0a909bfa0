"""Classify a photograph with the trained ResNet-50, every convolution on faltung.

    pip install . huggingface_hub safetensors scikit-image
    python examples/classify.py [PHOTOGRAPH]

The first run downloads the weights of microsoft/resnet-50 (100 MB) from Hugging Face.
"""

import argparse
import json
import time
from functools import reduce
from itertools import product
from pathlib import Path

import numpy as np
import skimage
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import faltung

MODEL = "microsoft/resnet-50"
BLOCKS_PER_STAGE = (3, 4, 6, 3)
BATCH_NORM_EPSILON = 1e-5

# How the model's training images were prepared.
SHORT_SIDE, CROP = 256, 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Weights = dict[str, np.ndarray]


def folded_conv(weights: Weights, name: str, stride=1, activation="relu") -> faltung.Conv:
    """A convolution and its batch norm as one layer: the norm is a scale and a shift a channel."""
    gain, shift, mean, variance = (
        weights[f"{name}.normalization.{part}"].astype(np.float64)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
    w = (weights[f"{name}.convolution.weight"] * scale[:, None, None, None]).astype(np.float32)
    bias = (shift - mean * scale).astype(np.float32)
    return faltung.Conv(w, bias, stride=stride, padding=w.shape[-1] // 2, activation=activation)


class Bottleneck:
    """relu(expand(mix(reduce(x))) + shortcut(x)); the sum and the ReLU are part of `expand`."""

    def __init__(self, weights: Weights, name: str, stride: int) -> None:
        self.reduce = folded_conv(weights, f"{name}.layer.0")
        self.mix = folded_conv(weights, f"{name}.layer.1", stride)
        self.expand = folded_conv(weights, f"{name}.layer.2")
        self.shortcut = None
        if f"{name}.shortcut.convolution.weight" in weights:
            self.shortcut = folded_conv(weights, f"{name}.shortcut", stride, activation=None)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        residual = x if self.shortcut is None else self.shortcut(x)
        return self.expand(self.mix(self.reduce(x)), residual=residual)


class ResNet50:
    """Logits from images shaped (N, 3, H, W). Each layer keeps its input's order in memory."""

    def __init__(self, weights: Weights) -> None:
        self.stem = folded_conv(weights, "resnet.embedder.embedder", stride=2)
        self.blocks = [
            Bottleneck(
                weights,
                f"resnet.encoder.stages.{stage}.layers.{block}",
                stride=2 if stage > 0 and block == 0 else 1,
            )
            for stage, blocks in enumerate(BLOCKS_PER_STAGE)
            for block in range(blocks)
        ]
        # A linear layer is a 1 x 1 convolution of a 1 x 1 image.
        self.classifier = faltung.Conv(
            weights["classifier.1.weight"][:, :, None, None], weights["classifier.1.bias"]
        )

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = max_pool(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.classifier(x.mean(axis=(2, 3), keepdims=True))[:, :, 0, 0]


def max_pool(x: np.ndarray) -> np.ndarray:
    """3 x 3 at stride 2 with padding 1, channels-last in memory."""
    pixels = np.pad(np.moveaxis(x, 1, -1), [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge")
    height, width = x.shape[2:]
    taps = (
        pixels[:, i : i + height : 2, j : j + width : 2] for i, j in product(range(3), repeat=2)
    )
    return np.moveaxis(reduce(np.maximum, taps), -1, 1)


def preprocess(photograph: np.ndarray) -> np.ndarray:
    """A batch of one normalised central crop: shaped (1, 3, H, W), channels-last in memory."""
    rgb = photograph[..., :3] if photograph.ndim == 3 else skimage.color.gray2rgb(photograph)
    scaled = skimage.transform.rescale(rgb, SHORT_SIDE / min(rgb.shape[:2]), 3, channel_axis=-1)
    top, left = ((side - CROP) // 2 for side in scaled.shape[:2])
    crop = (scaled[top : top + CROP, left : left + CROP] - MEAN) / DEVIATION
    return np.moveaxis(np.ascontiguousarray(crop[None], np.float32), -1, 1)


def download() -> tuple[Weights, list[str]]:
    """The trained weights and the names of the classes."""
    names = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return weights, [names[str(index)] for index in range(len(names))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path, help="default: scikit-image's cat")
    path = parser.parse_args().photograph
    if path and not path.is_file():
        parser.error(f"{path} is not a file")
    x = preprocess(skimage.io.imread(path) if path else skimage.data.chelsea())

    weights, labels = download()
    network = ResNet50(weights)
    for run in ("first run, which compiles kernels and packs weights", "second run"):
        start = time.perf_counter()
        (logits,) = network(x)
        print(f"{(time.perf_counter() - start) * 1e3:5.0f} ms  {run}")

    odds = np.exp(logits - logits.max())
    print()
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():8.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
