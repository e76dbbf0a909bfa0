"""faltung.dask on worker processes, which talk over loopback."""

from functools import partial

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from support.dask_harness import FatalStore, compiled, take_work, unet, watch, weights
from support.harness import assert_close, normal

import faltung
import faltung.dask

CONVOLUTIONS = 4  # in a U-Net of depth 1


def test_workers_get_the_weights_once_keep_to_their_cores_and_may_die(tmp_path):
    """One test, since starting workers takes longer than all that they do."""
    with faltung.options(threads=8):
        model = compiled(partial(unet, depth=1), (1, 2, None))
    x = (normal((1, 2, 1_000_000)) * 2).astype(np.int8)
    whole = model(x.astype(np.float32))
    cluster = LocalCluster(
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=2,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path,
    )
    with cluster, Client(cluster) as client:
        client.amm.stop()  # it drops the copy of a worker that happens to be idle
        client.run(watch)
        chunks = 1, 2, 50_000
        lazy = da.from_array(x, chunks)

        assert_close(faltung.dask.apply(model, lazy).compute(), whole)
        done = [work for work in client.run(take_work).values() if "tiles" in work]
        assert sum(work.pop("tiles") for work in done) >= 20
        assert all(work == {"models": 1, "packings": CONVOLUTIONS, "threads": 1} for work in done)

        w = weights(2, 2, 3)
        y = faltung.dask.conv(lazy, w, padding=1, threads=2).compute()
        assert_close(y, faltung.conv(x.astype(np.float32), w, padding=1))
        done = [work for work in client.run(take_work).values() if "tiles" in work]
        assert {(work["models"], work["packings"], work["threads"]) for work in done} == {(1, 1, 2)}

        first, marker = set(client.nthreads()), tmp_path / "killed"
        y = faltung.dask.apply(model, FatalStore(x, chunks, marker)).compute()
        assert marker.exists()
        assert len(first & set(client.nthreads())) == 1
        assert_close(y, whole)
        client.wait_for_workers(2, timeout=60)  # closing would race with the restart
