"""faltung.dask.apply against the same model on the whole array."""

import pickle
import random
from functools import partial
from itertools import product

import dask.array as da
import numpy as np
import pytest
import zarr
from dask.array.core import PerformanceWarning
from support.dask_harness import compiled, computed, random_chunks, unet, weights
from support.harness import assert_close, normal
from support.onnx_models import Builder, reference

import faltung
import faltung.onnx
from faltung.dask import apply, tiling

pytestmark = pytest.mark.filterwarnings("ignore::dask.array.core.PerformanceWarning")
SIGNAL, IMAGE = (None, 2, None), (None, 2, None, None)


def assert_exact(model, x, chunks, **settings):
    y = apply(model, da.from_array(x, chunks), **settings)
    assert y.npartitions > 1
    np.testing.assert_allclose(computed(y), model(x), rtol=0, atol=1e-5, strict=True)
    return y


def random_step(rng, g, x):
    """A node on a signal with two channels."""
    taps, stride = rng.randint(1, 4), rng.choice([1, 1, 2, 3])
    pair = [(rng.randint(0, 3), rng.randint(0, 3))]
    window = {"stride": stride, "padding": rng.choice([pair, pair, "same", "same_lower"])}
    mode = rng.choice(["zeros", "reflect", "replicate", "symmetric"])
    resizing = {
        "scales": rng.choice([2, 3, 0.5, 1.5, 0.75]),
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "coordinates": rng.choice(["half_pixel", "half_pixel_symmetric", "asymmetric"]),
        "rounding": rng.choice(["floor", "ceil", "round_prefer_floor"]),
    }
    if (resizing["mode"], resizing["coordinates"]) == ("nearest", "half_pixel_symmetric"):
        resizing["scales"] = 2
    w, ceil_mode = weights(2, 2, taps), rng.random() < 0.5
    steps = [
        lambda: g.conv(x, w, dilation=rng.randint(1, 3), padding_mode=mode, **window),
        lambda: g.conv_transpose(x, w, dilation=rng.randint(1, 2), **window),
        lambda: g.conv(x, w, padding="same", residual=x),
        lambda: g.max_pool(x, 4, ceil_mode=ceil_mode, **window),
        lambda: g.avg_pool(x, 4, ceil_mode=ceil_mode, count_include_pad=taps > 2, **window),
        lambda: g.resize(x, **resizing),
        lambda: g.resize(x, **resizing),
        lambda: g.pad(x, pair, mode),
        lambda: g.slice(x, 2, pair[0][0], -pair[0][1] or None, stride),
        lambda: g.depth_to_space(g.concat([x, -x]), 2),
    ]
    return rng.choice(steps)()


def check_random_network(seed):
    rng = random.Random(seed)

    def build(g, x):
        for _ in range(rng.randint(1, 4)):
            x = random_step(rng, g, x)
        return x

    model, x = compiled(build, SIGNAL), normal((1, 2, rng.randint(400, 500)), seed)
    edges = sorted({1, 200, x.shape[2] - 1, *rng.sample(range(1, 400), 3)})
    assert_exact(model, x, (1, 2, tuple(np.diff([0, *edges, x.shape[2]]))))
    assert_exact(model, x, -1, tile=rng.randint(250, 300))


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(seed):
    check_random_network(seed)


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_a_cubic_resize_whose_outputs_partly_fall_on_inputs(coordinates):
    model = compiled(
        lambda g, x: g.resize(x, scales=3, mode="cubic", coordinates=coordinates), SIGNAL
    )
    assert_exact(model, normal((1, 2, 12)), (1, 2, 4))


@pytest.mark.parametrize(("padding", "shape"), [(1, (2, 2, 48, 56)), (0, (2, 2, 62, 66))])
def test_unets(padding, shape):
    model = compiled(partial(unet, padding=padding), IMAGE)
    assert_exact(model, normal(shape), random_chunks(random.Random(3), shape, 2))
    assert_exact(model, normal(shape), -1, tile=(46, 50))


def test_the_halo_is_what_an_output_reads():
    """NaN spreads as far as the taps do."""
    model, x = compiled(partial(unet, depth=3), SIGNAL), normal((1, 2, 160))
    places = np.arange(160)
    probes = np.where(places[:, None, None] == places, np.float32("nan"), x)
    read = np.flatnonzero(np.isnan(model(probes))[:, 0, 80:88].any(axis=1))
    found = tiling(model, da.from_array(x, (1, 2, 40)))
    assert found.alignment == (8,)
    assert found.halo == ((80 - read[0] // 8 * 8, read[-1] // 8 * 8 + 8 - 88),) == ((24, 24),)
    assert (found.tiles, found.tile, found.extra_work) == (4, (88,), pytest.approx(0.9))
    assert str(found) == (
        "4 tiles of up to 88, exact with a halo of 24+24 and an alignment of 8: 90% extra work"
    )
    with pytest.warns(PerformanceWarning, match="extra work; a larger `tile`"):
        apply(model, da.from_array(x, (1, 2, 4)))


def test_chunks_that_need_the_same_tile_share_it():
    model, x = compiled(unet, SIGNAL), normal((1, 2, 52))
    assert assert_exact(model, x, -1, tile=40).chunks[2] == (16, 16, 16, 4)
    assert tiling(model, x, tile=40).tiles == 3


def test_arithmetic_on_sizes_sets_the_alignment():
    def build(g, x):
        y = unet(g, g.pad(x, [(0, -x.shape[2] % 12)], "reflect"), depth=1)
        return g.slice(y, 2, 0, x.shape[2])

    model, x = compiled(build, SIGNAL), normal((1, 2, 101))
    assert tiling(model, x).alignment == (12,)
    assert assert_exact(model, x, 25).chunks[2] == (25, 25, 25, 25, 1)


def test_several_outputs_and_an_integer_store_without_batch_or_channels():
    def build(g, x):
        y = unet(g, x / 1000, depth=1)
        return [g.softmax(y, 1), g.transpose(g.sum(g.max_pool(y, 2), 1), (0, 2, 1))]

    model = compiled(build, (1, 1, None, None))
    x = np.random.default_rng(0).integers(0, 1000, (24, 36), np.uint16)
    results = apply(model, zarr.array(x, chunks=(12, 16)))
    assert [y.chunks for y in results] == [((2,), (12, 12), (16, 16, 4)), ((8, 8, 2), (6, 6))]
    for y, whole in zip(results, model(x[None, None].astype(np.float32)), strict=True):
        assert_close(computed(y), whole[0])


def test_a_quantized_graph_takes_only_what_fits_its_bytes():
    g = faltung.Graph()
    x = g.dequantize(g.input("x", (1, 1, None), "uint8"), 0.5)
    model = g.compile(g.quantize(g.avg_pool(x, 3, stride=1), 0.5))
    x = np.random.default_rng(0).integers(0, 256, (1, 1, 40), np.uint8)
    assert np.array_equal(computed(apply(model, da.from_array(x, 16))), model(x))
    with pytest.raises(TypeError, match="must fit the model's uint8 as it is, got int16"):
        apply(model, x.astype(np.int16))


def test_channels_last():
    def build(g, x):
        return g.transpose(unet(g, g.transpose(x, (0, 2, 1))), (0, 2, 1))

    model = compiled(build, (None, None, 2))
    assert_exact(model, normal((2, 64, 2)), (1, 20, 1), data_format="channels_last")


@pytest.mark.parametrize(("padding", "size"), [(1, 48), (0, 46)])
def test_a_model_of_fixed_size_extends_to_the_volume(padding, size):
    fixed, free = (compiled(partial(unet, padding=padding), s) for s in [(2, 2, size), SIGNAL])
    x = normal((3, 2, size + 100))
    assert_close(computed(apply(fixed, x)), free(x))
    with pytest.raises(ValueError, match=f"x may have {size + 96} or {size + 100} there"):
        apply(fixed, x[..., 1:])
    with pytest.raises(ValueError, match=f"tile must be {size} on axis 2"):
        apply(fixed, x, tile=64)
    with pytest.raises(ValueError, match="x has only 40; pad it"):
        apply(fixed, x[..., :40])


OBSTACLES = {
    r"\(instance_norm\) reduces over the whole axis": lambda g, x: g.instance_norm(x, name="it"),
    "reduces over": lambda g, x: x * g.adaptive_avg_pool(g.relu(x), name="it"),
    "wraps around": lambda g, x: g.pad(x, [1], "circular", name="it"),
    "aligns the corners": lambda g, x: g.resize(
        x, scales=2, coordinates="align_corners", name="it"
    ),
    "depends on the size": lambda g, x: g.div(x, x.shape[2], name="it"),
    "depends on the size of": lambda g, x: g.resize(x, 20, name="it"),
    "depends on the": lambda g, x: g.adaptive_max_pool(x, 4, name="it"),
    "no simple fraction": lambda g, x: g.resize(x, scales=0.7, name="it"),
    "last bits": lambda g, x: g.resize(
        x, scales=0.3125, coordinates="half_pixel_symmetric", name="it"
    ),
    "whose last bits": lambda g, x: g.resize(x, scales=41, name="it"),
    "reverses": lambda g, x: g.slice(x, 2, step=-1, name="it"),
    "concatenates along": lambda g, x: g.concat([x, x], 2, name="it"),
    "merges the axis": lambda g, x: g.flatten(x, name="it"),
    "sums over": lambda g, x: g.linear(x, weights(2, 40), name="it"),
    "tied to places": lambda g, x: g.add(x, weights(1, 40), name="it"),
    "combines distant places": lambda g, x: g.add(
        g.slice(x, 1, 1), g.transpose(g.slice(x, 1, 1), (0, 2, 1)), name="it"
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_node_that_is_not_local_is_named(reason):
    model = compiled(OBSTACLES[reason], SIGNAL)
    x = da.ones((1, 2, 40), chunks=10, dtype="float32")
    with pytest.raises(faltung.UnsupportedError, match=f"axis 2: node 'it' .*{reason}.*`overlap`"):
        apply(model, x)


def test_an_axis_that_is_not_cut_needs_no_halo():
    model, x = compiled(lambda g, x: g.instance_norm(x), SIGNAL), normal((3, 2, 40))
    assert_exact(model, x, (1, 1, -1))
    assert tiling(model, x).halo == (None,)


def blend(run, x, tile, overlap, scale=1):
    """Sliding-window inference as it is usually written."""
    starts = [sorted({*range(0, n - tile, tile - overlap), n - tile}) for n in x.shape[2:]]
    total, weight = (np.zeros((len(x), 2, *(scale * n for n in x.shape[2:]))) for _ in range(2))
    for corner in product(*starts):
        y = run(x[(..., *(slice(start, start + tile) for start in corner))])
        size = y.shape[-1]
        squares = ((np.indices(y.shape[2:]) - (size - 1) / 2) ** 2).sum(axis=0)
        bell = np.exp(-squares / (2 * (size / 8) ** 2))
        place = ..., *(slice(scale * start, scale * start + size) for start in corner)
        total[place] += y * bell
        weight[place] += bell
    covered = ..., *(slice(scale * each[-1] + size) for each in starts)
    return total[covered] / weight[covered]


@pytest.mark.parametrize(
    ("declared", "padding", "overlap"), [(IMAGE, 1, 11), (IMAGE, 0, 9), ((1, 2, 16, 16), 1, 0)]
)
def test_instance_norm_is_blended(declared, padding, overlap):
    def build(g, x):
        return g.resize(unet(g, x, padding, depth=0, norm=g.instance_norm), scales=2)

    model, x = compiled(build, declared), normal((2, 2, 27, 33))
    y = apply(model, da.from_array(x, 10), tile=16, overlap=overlap)
    assert_close(computed(y), blend(compiled(build, IMAGE), x, 16, overlap, scale=2))
    assert f"up to 16 x 16, blended over {overlap} x {overlap}" in str(
        tiling(model, x, tile=16, overlap=overlap)
    )


def onnx_unet(shape, last="Tanh"):
    b = Builder()
    skip = b.Tanh(b.Conv(b.input("x", shape), weights(2, 2, 3, 3), pads=[1] * 4))
    low = b.Conv(
        b.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]), weights(2, 2, 3, 3), pads=[1] * 4
    )
    sizes = b.Concat(b.Shape(low, end=2), b.Shape(skip, start=2), axis=0)
    up = b.Resize(low, "", "", sizes, mode="linear")
    y = b.Conv(b.Concat(skip, up, axis=1), weights(2, 4, 3, 3), pads=[1] * 4)
    return b.model(getattr(b, last)(y))


@pytest.mark.parametrize("shape", [("n", 2, "height", "width"), (1, 2, 24, 24)])
def test_onnx_models(shape, tmp_path):
    model, x = onnx_unet(shape), normal((1, 2, 32, 40))
    (whole,) = reference(onnx_unet((1, 2, 32, 40))).run(None, {"x": x})
    (path := tmp_path / "unet.onnx").write_bytes(model.SerializeToString())
    for given in (path, faltung.onnx.InferenceSession(model)):
        y = apply(given, da.from_array(x, 20))
        assert y.npartitions > 1
        assert_close(computed(y), whole)


def test_a_model_that_needs_onnx_runtime_is_blended():
    model, x = onnx_unet(("n", 2, "height", "width"), last="Atan"), normal((1, 2, 24, 30))
    with pytest.raises(faltung.UnsupportedError, match=r"\(Atan\) runs on ONNX Runtime.*`overlap`"):
        apply(model, x)
    session = reference(model)
    wanted = blend(lambda tile: session.run(None, {"x": tile})[0], x, 16, 4)
    assert_close(computed(apply(model, x, tile=16, overlap=4)), wanted)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": faltung.Graph()}, TypeError, "what Graph.compile returns"),
        ({"model": compiled(lambda g, x: x + g.input("y", SIGNAL), SIGNAL)}, ValueError, "one in"),
        ({"x": normal((1, 2, 61))}, ValueError, r"node 'concat2'.*pad its spatial axes to \(64,\)"),
        ({"x": normal((1, 3, 64))}, ValueError, "takes 2 channels"),
        ({"x": normal((1, 1, 2, 64))}, ValueError, "x may lack the first"),
        ({"tile": 27}, ValueError, r"at least 28 on axis 2, for a halo of \(12, 12\)"),
        ({"tile": (32, 32)}, ValueError, "one entry per spatial axis"),
        ({"overlap": 4}, ValueError, "overlap needs a `tile`"),
        ({"tile": 16, "overlap": 16}, ValueError, "overlap must be from 0 to 15"),
        ({"tile": 17, "overlap": 4}, ValueError, r"cannot take a tile of shape \(1, 2, 17\)"),
        (
            {"model": compiled(lambda g, x: g.mean(x, 2), SIGNAL), "tile": 16, "overlap": 4},
            faltung.UnsupportedError,
            "is no map of a tile",
        ),
        (
            {"model": compiled(lambda g, x: g.max_pool(x, 2), SIGNAL), "tile": 16, "overlap": 3},
            ValueError,
            "moves in steps of 2",
        ),
    ],
)
def test_bad_arguments_are_refused_at_once(changes, error, message):
    with pytest.raises(error, match=message):
        apply(**{"model": compiled(unet, SIGNAL), "x": normal((1, 2, 64))} | changes)


def test_a_compiled_graph_pickles_without_addresses_or_packed_weights():
    with faltung.options(numerics="strict"):
        model, x = compiled(partial(unet, padding=0), SIGNAL), normal((1, 2, 62))
    before, wanted, buffers = len(pickle.dumps(model)), model(x), []
    assert len(pickle.dumps(model)) < 1.1 * before
    head = pickle.dumps(model, protocol=5, buffer_callback=buffers.append)
    unaligned = [memoryview(b"?" + buffer.raw())[1:] for buffer in buffers]
    del model
    copy = pickle.loads(head, buffers=unaligned)
    assert copy._options.numerics == "strict"
    np.testing.assert_array_equal(copy(x), wanted)
