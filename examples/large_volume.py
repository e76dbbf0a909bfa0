"""Run a 3-D U-Net over a Zarr volume that is several times larger than the workers' memory.

    pip install ".[dask]" distributed zarr
    python examples/large_volume.py FOLDER

It writes 3.9 GiB of uint16 noise to FOLDER/volume.zarr, unless that exists, and the result to
FOLDER/result.zarr. The weights are random: any compiled graph or ONNX model can take its place.
"""

import argparse
import resource
import sys
from pathlib import Path
from time import perf_counter

import dask.array as da
import numpy as np
import zarr
from dask.utils import format_bytes, parse_bytes
from distributed import Client, LocalCluster

import faltung
import faltung.dask


def network():
    rng = np.random.default_rng(0)

    def weights(outputs, inputs, taps):
        values = rng.standard_normal((outputs, inputs, taps, taps, taps), np.float32)
        return values * np.float32((2 / values[0].size) ** 0.5)

    g = faltung.Graph()
    x = g.input("volume", (1, 1, None, None, None)) / 2048 - 1
    skip = g.conv(x, weights(8, 1, 3), stride=2, padding=1, activation="relu")
    y = g.conv(skip, weights(16, 8, 3), stride=2, padding=1, activation="relu")
    y = g.conv(y, weights(16, 16, 3), padding=1, activation="relu")
    y = g.conv_transpose(y, weights(16, 8, 2), stride=2, residual=skip, activation="relu")
    y = g.conv_transpose(y, weights(8, 1, 2), stride=2, activation="sigmoid")
    return g.compile(y * 255)


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def write_noise(path, side):
    noise = da.random.default_rng(0).integers(0, 4096, (side,) * 3, np.uint16, chunks=128)
    da.store(noise, create(path, noise, chunks=(64,) * 3), lock=False)


def create(path, like, chunks):
    return zarr.create_array(
        path,
        shape=like.shape,
        chunks=chunks,
        dtype=like.dtype,
        compressors=None,
        overwrite=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=1280, help="of the cube; a multiple of 4")
    parser.add_argument("--tile", type=int, default=140, help="the size that the network is given")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=parse_bytes, default="512MiB", help="for each worker")
    args = parser.parse_args()
    if not (source := args.folder / "volume.zarr").exists():
        write_noise(source, args.side)

    # Given the Zarr array itself, each task reads its own halo, and no chunk waits in memory.
    model, volume = network(), zarr.open_array(source, mode="r")
    print(faltung.dask.tiling(model, volume, tile=args.tile))
    levels = faltung.dask.apply(model, volume, tile=args.tile)[0].astype(np.uint8)
    result = create(args.folder / "result.zarr", levels, levels.chunksize)

    cluster = LocalCluster(
        host="127.0.0.1",
        n_workers=args.workers,
        threads_per_worker=1,
        memory_limit=args.memory,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its status pages, on any port
    )
    with cluster, Client(cluster) as client:
        began = perf_counter()
        da.store(levels, result, lock=False)
        seconds, peak = perf_counter() - began, max(client.run(peak_memory).values())
    print(f"{format_bytes(volume.nbytes)} in {seconds:.1f} s on {args.workers} workers")
    print(f"Each may use {format_bytes(args.memory)}, and the peak was {format_bytes(peak)}")

    # A corner in which eight tiles meet, in one piece. Its own far ends see padding.
    side = min(levels.chunksize[0] + 32, *volume.shape)
    whole = model(volume[:side, :side, :side].astype(np.float32)[None, None])[0, 0]
    inner = (slice(side - 16),) * 3
    difference = np.abs(whole[inner].astype(np.uint8) - result[inner].astype(int)).max()
    print(f"A corner that was computed in one piece differs by at most {difference} of 255 levels")


if __name__ == "__main__":
    main()
