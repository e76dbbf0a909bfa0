"""What the tests of faltung.dask share. It stays light, since workers import it."""

import math
import os
import signal
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import dask
import numpy as np

import faltung
from faltung.graph.compiled import CompiledGraph
from faltung.graph.network import Network
from faltung.planner.executable import Executable
from faltung.runtime.team import team


def computed(array):
    """Each chunk must have the shape and the dtype that the array declares."""

    def checked(chunk, block_info):
        assert (chunk.shape, chunk.dtype) == (block_info[None]["chunk-shape"], array.dtype)
        return chunk

    return dask.compute(array.map_blocks(checked, meta=array._meta), scheduler="sync")[0]


def random_chunks(rng, shape, most=3):
    edges = (sorted(rng.sample(range(1, n), rng.randint(0, min(most, n - 1)))) for n in shape)
    return tuple(
        tuple(b - a for a, b in pairwise([0, *inner, n]))
        for inner, n in zip(edges, shape, strict=True)
    )


def weights(*shape):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return values / np.float32(math.sqrt(math.prod(shape[1:])))


def compiled(build, shape):
    graph = faltung.Graph()
    return graph.compile(build(graph, graph.input("x", shape)))


def unet(g, x, padding=1, depth=2, norm=lambda x: x):
    """Without padding, the skip connections are cropped, as in the original."""
    rank = x.ndim - 2

    def block(x):
        w = weights(2, x.shape[1], *[3] * rank)
        return g.activation(norm(g.conv(x, w, padding=padding)), "tanh")

    skip = block(x)
    if not depth:
        return skip
    below = unet(g, g.max_pool(skip, 2), padding, depth - 1, norm)
    up = g.conv_transpose(below, weights(2, 2, *[2] * rank), stride=2)
    for axis in range(2, x.ndim) if not padding else ():
        start = (skip.shape[axis] - up.shape[axis]) // 2
        skip = g.slice(skip, axis, start, start + up.shape[axis])
    return block(g.concat([skip, up]))


class FatalStore:
    """The first watched worker to read it after three tiles dies on the spot."""

    def __init__(self, array, chunks, marker):
        self._array, self._marker = array, marker
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, chunks

    def __getitem__(self, index):
        if work["tiles"] >= 3:
            with suppress(FileExistsError):
                self._marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return self._array[index]


work = Counter()  # of this process, once it is watched


def watch():
    """Count what a worker does."""

    def count(owner, method, what):
        original = getattr(owner, method)

        def counted(*arguments):
            work[what] += 1
            return original(*arguments)

        setattr(owner, method, counted)

    count(Network, "__setstate__", "models")
    count(Executable, "pack", "packings")
    count(CompiledGraph, "__call__", "tiles")


def take_work():
    done = {**work, "threads": team._size}
    work.clear()
    return done
