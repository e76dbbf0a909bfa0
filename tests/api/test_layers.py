"""Weights are never stale, layers are snapshots, and caches stay bounded."""

import copy
import pickle

import numpy as np
from support.harness import assert_close, case_for, channels_last, normal, run_python

import faltung
from faltung.api.call import Call
from faltung.api.reference import reference_conv

X, W, BIAS = channels_last(normal((1, 32, 20, 20))), normal((32, 32, 3, 3), 1), normal(32, 2)


def test_conv_reads_the_weights_at_each_call(algorithm):
    case = case_for(algorithm).but(bias=True)
    with faltung.options(algorithm=algorithm):
        for _ in range(2):
            assert_close(faltung.conv(**case.values, **case.geometry), case.expected())
            case.values["w"].flat[case.values["w"].size // 2] += 5
            case.values["bias"][3] += 5


def test_conv_sees_a_change_that_pytorch_does_not_count(torch):
    w = torch.from_numpy(W.copy())
    faltung.conv(X, w)
    w.data[16, 16, 1, 1] += 5
    assert_close(faltung.conv(X, w), reference_conv(X, w))


def test_a_layer_is_a_snapshot():
    w, bias = W.copy(), BIAS.copy()
    layer = faltung.Conv(w, bias)
    w[...] = bias[...] = 0
    assert_close(layer(X), reference_conv(X, W, BIAS))


def test_layers_share_plans_but_not_weights():
    for seed in range(3):
        w = normal(W.shape, seed)
        assert_close(faltung.Conv(w)(X), reference_conv(X, w))


def test_a_layer_takes_inputs_of_any_size():
    layer = faltung.Conv(W, BIAS, padding="same", stride=2)
    for shape in [(1, 32, 9, 10), (3, 32, 1, 1), (32, 31, 4), (1, 32, 9, 10)]:
        x = normal(shape)
        assert_close(layer(x), reference_conv(x, W, BIAS, padding="same", stride=2))


def test_a_layer_reads_the_options_at_each_call(algorithm):
    case = case_for(algorithm)
    x, layer = case.values["x"], faltung.Conv(case.values["w"], **case.geometry)
    for name in ("direct", algorithm, "direct"):
        with faltung.options(algorithm=name):
            plan = layer.plan(x)
            assert plan.algorithm == name
            assert_close(layer(x), case.expected())
            assert np.array_equal(layer(x), plan(x, plan.pack(case.values["w"])))


def test_a_layer_packs_once_and_holds_two_packings_at_most(monkeypatch):
    packed = []
    pack = Call.pack
    monkeypatch.setattr(
        Call, "pack", lambda call, *w: packed.append(call.packing) or pack(call, *w)
    )
    layer = faltung.Conv(W, padding=1)
    assert not packed
    for _ in range(3):
        for name in ("direct", "winograd"):
            with faltung.options(algorithm=name):
                layer(X)
    assert len(packed) == 2
    with faltung.options(algorithm="winograd"):
        for size in (2, 4, 6, 8, 48):
            x = channels_last(normal((1, 32, size, size)))
            assert_close(layer(x), reference_conv(x, W, padding=1))
            assert len(layer._packings) <= 2


def test_a_layer_pickles_without_its_packings():
    layer = faltung.Conv(W, BIAS, activation=faltung.LeakyReLU(0.2))
    y = layer(X)
    assert len(pickle.dumps(layer)) < W.nbytes + 2000
    for clone in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert np.array_equal(clone(X), y)


def test_the_plan_cache_counts_and_clears():
    faltung.conv(X, W)
    compiled = faltung.cache_info().kernels_compiled
    faltung.cache_clear()
    before = faltung.cache_info()
    assert before.size == 0
    for stride in (1, 1, 1):
        faltung.conv(X, W, stride=stride)
    after = faltung.cache_info()
    assert (after.misses - before.misses, after.hits - before.hits, after.size) == (1, 2, 1)
    assert after.kernels_compiled == compiled


def test_the_plan_cache_is_bounded():
    script = """
        import numpy as np, faltung
        for size in range(3, 23):
            faltung.conv(np.ones((1, 1, size), "f"), np.ones((1, 1, 3), "f"))
        print(faltung.cache_info().size, faltung.cache_info().evictions)
    """
    assert run_python(script, FALTUNG_PLAN_CACHE_LIMIT="5") == "5 15"


def test_new_image_sizes_compile_few_kernels(tmp_path):
    script = """
        import numpy as np, faltung
        layer = faltung.Conv(np.ones((32, 32, 3, 3), "f"), padding=1, activation="relu")
        sizes = np.random.default_rng(0).permutation(120 * 120)[:200]
        families = set()
        for height, width in zip(*np.divmod(sizes, 120)):
            x = np.ones((1, height + 1, width + 1, 32), "f").transpose(0, 3, 1, 2)
            layer(x)
            families.add(layer.plan(x).configuration.split()[0])
        print(faltung.cache_info().kernels_compiled, len(families))
    """
    kernels, families = map(int, run_python(script, FALTUNG_CACHE_DIR=str(tmp_path)).split())
    assert families <= 12
    assert kernels <= 6 + 2 * families  # each packs and convolves; the rest are shared
