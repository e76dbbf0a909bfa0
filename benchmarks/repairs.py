"""Data that makes faltung repair its transforms, beside the same shapes on noise and beside a peer.

Layers race PyTorch in its better memory format, and must not be slower. Long kernels race SciPy's
`fftconvolve`, whose results are not right on this data, and may take twice its time.
"""

import argparse
import sys
from functools import partial

import numpy as np
import scipy.fft
import scipy.signal
import skimage.data
import torch

import faltung
from faltung.bench.timing import time_interleaved
from faltung.cli.console import milliseconds, new_table, show

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def blobs(shape, share):
    """A mask of smooth regions that cover this share."""
    coarse = torch.from_numpy(noise(1, 1, *(n // 24 + 2 for n in shape)))
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    field = torch.nn.functional.interpolate(coarse, shape, mode=mode)[0, 0].numpy()
    return field > np.quantile(field, 1 - share)


def photograph():
    """The astronaut, with black bars and black regions."""
    image = skimage.data.astronaut().transpose(2, 0, 1)[None, :, ::2, ::2] / np.float32(255)
    image[..., :30, :] = image[..., -30:, :] = 0
    return image * blobs(image.shape[2:], 0.8)


def features(image, channels):
    """What a first layer without a bias makes of an image."""
    return faltung.conv(image, noise(channels, image.shape[1], 3, 3), padding=1, activation="relu")


def speech(seconds, floor):
    """Words of coloured noise at 16 kHz, with pauses at this level."""
    voice = scipy.signal.lfilter([1], [1, -0.9], noise(16_000 * seconds))
    lengths = RANDOM.integers(2_000, 12_000, 8 * seconds)
    loud = np.repeat(np.arange(len(lengths)) % 2, lengths)[: len(voice)]
    return (voice * np.where(loud, 1, floor)).astype(np.float32)


def with_one(value, signal):
    signal[len(signal) // 2] = value
    return signal


def layers():
    yield "a volume that is 70% empty", noise(1, 16, 64, 64, 64) * blobs((64,) * 3, 0.3), (16, 3), 1
    yield "a photograph with black regions, first layer", photograph(), (64, 7), 2
    yield "its features", features(photograph(), 64), (64, 3), 1
    yield "features of speech with pauses", noise(1, 128, 16_000) * (speech(1, 0) != 0), (128, 7), 1


def filters():
    mask, bell = blobs((1024, 1024), 0.4).astype(np.float32), scipy.signal.windows.gaussian(63, 9)
    reverb = noise(16_000) * np.logspace(0, -3, 16_000, dtype=np.float32)
    yield "energy of speech with silent pauses", speech(30, 0) ** 2, np.full(400, 1 / 400, "f")
    yield "the same with pauses 80 dB down", speech(30, 1e-4) ** 2, np.full(400, 1 / 400, "f")
    yield "speech with silent pauses, reverberated", speech(30, 0), reverb
    yield "a binary mask under ones", mask, np.ones((63, 63), "f")
    yield "a binary mask under a Gaussian", mask, np.outer(bell, bell).astype("f")
    yield "one NaN in a long signal", with_one(np.nan, noise(480_000)), noise(480_000)
    yield "one 1e20 in a long signal", with_one(1e20, noise(480_000)), noise(48_000)


def layer_engines(x, outputs, taps, stride):
    w = noise(outputs, x.shape[1], *[taps] * (x.ndim - 2))
    layer, convolve = (
        faltung.Conv(w, stride=stride, padding=taps // 2),
        getattr(torch, f"conv{x.ndim - 2}d"),
    )
    last = [
        np.moveaxis(np.ascontiguousarray(np.moveaxis(a, 1, -1)), -1, 1)
        for a in (x, w, noise(*x.shape))
    ]
    peers = [
        partial(convolve, *map(torch.from_numpy, pair), None, stride, taps // 2)
        for pair in ((np.ascontiguousarray(x), w), last[:2])
    ]
    return {"hard": [partial(layer, last[0])], "noise": [partial(layer, last[2])], "peer": peers}


def filter_engines(x, w):
    return {
        "hard": [partial(faltung.signal.convolve, x, w, "same")],
        "noise": [partial(faltung.signal.convolve, noise(*x.shape), noise(*w.shape), "same")],
        "peer": [partial(scipy.signal.fftconvolve, x, w, "same")],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2, help="for every engine")
    parser.add_argument("--rounds", type=int, default=4, help="turns for each engine")
    arguments = parser.parse_args()
    faltung.configure(threads=arguments.threads)
    torch.set_num_threads(arguments.threads)
    races = [(name, layer_engines(x, *w, stride), 1.0) for name, x, w, stride in layers()]
    races += [(name, filter_engines(x, w), 0.5) for name, x, w in filters()]
    table, missed = (
        new_table("data", ">faltung\nms", ">on noise\nms", ">peer\nms", ">speed-up", ">target"),
        0,
    )
    with scipy.fft.set_workers(arguments.threads), np.errstate(invalid="ignore", over="ignore"):
        for name, ways, target in races:
            seconds = time_interleaved(ways, arguments.rounds)
            ratio = seconds["peer"] / seconds["hard"]
            missed += ratio < target
            table.add_row(name, *map(milliseconds, seconds.values()), f"{ratio:.2f}x", f"{target}x")
    show(table)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
