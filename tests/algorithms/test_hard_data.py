"""Each output holds the contract on any data, under default options."""

import ctypes

import numpy as np
import pytest
import scipy.stats
from support.hard_data import PATTERNS, excess, fill
from support.harness import Case, channels_last, normal, run_python
from support.systems import posix_only

import faltung
from faltung.algorithms.transformed import spectral
from faltung.planner.timing import Testbed as Bed

_DENSE = Case((2, 32, 15, 20), (16, 32, 3, 3), {"padding": 1})
_SIGNAL = Case((1, 1, 2500), (1, 1, 700), {"padding": 400}, layout="contiguous")
# The case, the algorithm, and how its plans' configurations start.
LAYERS = {
    "winograd": (_DENSE, "winograd", "F("),
    "its data gradient": (_DENSE.going("dgrad"), "winograd", "F("),
    "its weight gradient": (_DENSE.going("wgrad"), "winograd", "F("),
    "transposed": (
        Case((1, 16, 9, 11), (16, 16, 4, 4), {"stride": 2, "transposed": True}),
        "winograd",
        "F(",
    ),
    "float64": (_DENSE.but(dtype="float64"), "winograd", "F("),
    "stacked": (
        Case((1, 3, 40, 44), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
        "winograd",
        "stacked",
    ),
    "volume": (Case((1, 16, 7, 9, 10), (16, 16, 3, 3, 3), {"padding": 1}), "winograd", "F("),
    "fft": (Case((1, 32, 90), (16, 32, 7), {"padding": 6, "dilation": 2}), "fft", "F("),
    "its weight gradient too": (Case((2, 16, 150), (16, 16, 7), direction="wgrad"), "fft", "F("),
    "spectral": (_SIGNAL, "fft", "spectral"),
    "spectral in float64": (_SIGNAL.but(dtype="float64"), "fft", "spectral"),
    "spectral images": (
        Case((1, 2, 30, 34), (1, 2, 21, 25), {"padding": 12}, layout="contiguous"),
        "fft",
        "spectral",
    ),
    "direct": (_DENSE, "direct", "blocks"),
}


def best_plan(case, algorithm, start, packed=False):
    plans = case.plans([packed], [algorithm], every=True)
    return next(plan for plan in plans if plan.configuration.startswith(start))


@pytest.mark.parametrize("name", LAYERS)
def test_each_output_holds_the_contract(name):
    case, *wanted = LAYERS[name]
    case, plan = case.but(), best_plan(case, *wanted)
    for seed, pattern in enumerate(PATTERNS):
        for turn, patterns in enumerate([(pattern, "plain"), ("plain", pattern), None]):
            data = fill(case, np.random.default_rng([seed, turn]), patterns)
            assert excess(case, case.run(plan)) <= 1, (plan, data)


@pytest.mark.parametrize("name", LAYERS)
def test_whole_numbers_are_exact(name):
    case, *wanted = LAYERS[name]
    case, random = case.but(), np.random.default_rng(0)
    plan, most = best_plan(case, *wanted), 2 ** (np.finfo(case.dtype).nmant + 1) // 1200
    for largest in (2, 2**7, most):
        for array, high in zip(
            case.values.values(), (max(most // largest, 2), largest), strict=True
        ):
            array[...] = random.integers(0, high, array.shape)
        assert np.array_equal(case.run(plan), case.expected()), (plan, largest)


@pytest.fixture(params=[False, True], ids=["own jobs", "shared jobs"])
def long_kernel(request, monkeypatch):
    """Long enough that transforms repair it, where direct sums would for a short one."""
    if request.param:
        monkeypatch.setattr(spectral, "_SHAREABLE", 1)
    case = Case((1, 1, 12_000), (1, 1, 4_000), {"padding": 3_999}, layout="contiguous")
    plan = best_plan(case, "fft", "spectral ratio=8")
    assert ("all threads" in repr(plan)) == request.param

    def convolve(x, w):
        return plan(*(np.asarray(a, "float32").reshape(1, 1, -1) for a in (x, w)))[0, 0]

    return convolve


def correlated(x, w):
    with np.errstate(all="ignore"):
        return np.correlate(*(np.asarray(a, "float32").astype(float) for a in (x, w)), "full")


@pytest.mark.parametrize(
    "changes",
    [
        {6000: np.nan},
        {6000: np.inf},
        {5000: np.inf, 7000: -np.inf, 11_000: np.nan},
        {6000: 1e30},
        {1000: 1e30, 6000: 1e15},
        {(2000, 9000): 0},
        {(2000, 9000): 1e-25},
        {(0, 12_000): 1e-42},
    ],
    ids=str,
)
def test_a_long_kernel_is_repaired_in_steps(long_kernel, changes):
    x, w = normal(12_000), normal(4_000, 1)
    w[::7] = 0
    for place, factor in changes.items():
        x[slice(*place) if isinstance(place, tuple) else place] *= np.float32(factor)
    result, expected, size = long_kernel(x, w), correlated(x, w), correlated(abs(x), abs(w))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    allowed = 1e-4 * size + 4_000 * 2.0**-149 * (size > 0)
    assert (abs(result[finite] - expected[finite]) <= allowed[finite]).all()


def test_a_long_kernel_with_a_huge_tap_or_whose_terms_cancel(long_kernel):
    x, w = normal(12_000), normal(4_000, 1)
    w[2000] = 1e20
    assert (abs(long_kernel(x, w) - correlated(x, w)) <= 1e-4 * correlated(abs(x), abs(w))).all()
    flat, wave = np.full(12_000, 0.1), np.sin(np.linspace(-9, 9, 4_000)) * np.hanning(4_000) ** 4
    error = abs(long_kernel(flat, wave) - correlated(flat, wave))
    assert (error <= 1e-4 * correlated(flat, abs(wave))).all()


@pytest.mark.parametrize("sources", [0, 3, 20, 150])
def test_point_sources_under_a_kernel_with_faint_tails(long_kernel, sources):
    x, w = np.zeros(12_000), np.exp(-(np.linspace(-3, 8, 4_000) ** 2))
    x[np.random.default_rng(0).choice(5_000, sources)] = normal(sources) * 1000
    x[11_999] = np.nan
    np.testing.assert_array_equal(np.isnan(long_kernel(x, w)), np.isnan(correlated(x, w)))
    x[11_999] = 0
    assert (abs(long_kernel(x, w) - correlated(x, w)) <= 1e-4 * correlated(abs(x), w)).all()


def test_point_sources_in_a_volume_are_spread_with_their_reflections():
    case = Case((1, 1, 20, 30, 41), (1, 1, 9, 10, 11), {"padding": 5, "padding_mode": "reflect"})
    case = case.but(layout="contiguous")
    case.values["x"] *= np.random.default_rng(0).random(case.x_shape) < 1e-3
    result = case.run(best_plan(case, "fft", "spectral"))
    assert excess(case, result) <= 1
    assert 0.2 < np.mean(result == 0) < 0.8


def test_the_tails_of_two_binomial_distributions():
    p, q = (scipy.stats.binom.pmf(np.arange(n + 1), n, 0.5) for n in (5000, 1000))
    result = faltung.signal.convolve(p, q, method="fft")
    np.testing.assert_allclose(result, np.convolve(p, q), rtol=1e-10, atol=1e-320)


@posix_only
def test_ctrl_c_ends_a_repair_by_direct_sums():
    # Both operands span 100 decades, which no transform resolves. The sums would take minutes.
    run_python(
        """
        import signal
        import numpy as np
        import faltung

        def operand(size):
            return 10 ** np.linspace(-50, 50, size)

        faltung.signal.convolve(operand(70_000), operand(70_000)[:4000], method="fft")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(2)
        try:
            faltung.signal.convolve(operand(1_000_000), operand(1_000_000))
        except KeyboardInterrupt:
            assert faltung.signal.convolve(np.ones(70_000), np.ones(70_000)).max() == 70_000
        else:
            raise SystemExit("it was not interrupted")
    """,
        timeout=60,
    )


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 1_500_000, 1, 2), (16, 1_500_000, 1, 1)),
        Case((8, 8, 500, 500), (8, 8, 1, 1), direction="wgrad"),
        Case((8, 8, 500, 504), (8, 1, 1, 3), {"groups": 8}, direction="wgrad"),
    ],
    ids=["forward", "weight gradient", "depthwise"],
)
def test_long_sums_of_equal_terms_do_not_drift(case):
    terms = case.dense.nest().multiplications / np.prod(case.dense.result_shape)
    first, second = np.float32([1.2345678, 1.7654321])
    operands = [
        channels_last(np.full(case.dense.shape_of(name), value))
        for name, value in zip(case.dense.inputs, (first, second), strict=True)
    ]
    problem = faltung.Problem(case.x_shape, case.w_shape, **case.geometry, direction=case.direction)
    for limit in (None, 0):
        with faltung.options(workspace_limit=limit, threads=1):
            result = case.call(**dict(zip(problem.inputs, operands, strict=True)))
        np.testing.assert_allclose(result, terms * float(first) * float(second), rtol=2e-5)


def repaired_share(plan, x, w):
    """With NaN for the weights that direct sums read, the repaired outputs show."""
    packed, schedule = plan._call.pack(w), plan._call.executable.leading.schedule
    packed.view(w.dtype)[schedule._group_size : schedule._profile_start] = np.nan
    return np.isnan(plan._call.run(x, packed, None, None, None)).mean()


@pytest.mark.parametrize("weights", ["plain", "denormal taps", "dead channels", "dead filters"])
def test_ordinary_layers_need_no_repair(weights):
    case = Case((1, 64, 24, 24), (32, 64, 3, 3), {"padding": 1})
    x, w = channels_last(case.values["x"].clip(0)), case.values["w"]
    dead = {
        "denormal taps": normal(w.shape) > 1.7,
        "dead channels": np.s_[:, ::5],
        "dead filters": np.s_[::5],
    }
    if weights != "plain":
        w[dead[weights]] *= np.float32(1e-39)
    x[:, ::5] *= weights != "dead channels"
    case.values["x"][...] = x
    plan = best_plan(case, "winograd", "F(6x6", packed=True)
    assert repaired_share(plan, x, w) < 0.005
    assert excess(case, case.run(plan)) <= 1


def test_only_the_rim_of_a_hole_is_summed_again():
    case = Case((1, 32, 48, 48), (16, 32, 3, 3), {"padding": 1})
    x = channels_last(case.values["x"])
    x[..., 9:40, 9:40] = 0
    plan = best_plan(case, "winograd", "F(6x6", packed=True)
    assert repaired_share(plan, x, case.values["w"]) < 4 * 31 / 48**2


def test_a_measurement_times_the_transforms_and_not_their_repair():
    case = Case((1, 32, 24, 24), (16, 32, 3, 3), {"padding": 1})
    executable = best_plan(case, "winograd", "F(", packed=True)._call.executable
    (steering,) = executable.steering
    real = np.zeros(executable.packed_bytes, np.uint8)
    constant = np.full(case.w_shape, 2.0**-6, "float32")
    executable.pack(constant.ctypes.data, real.ctypes.data)
    seen = []

    class Spy:
        def __getattr__(self, name):
            return getattr(executable, name)

        def run(self, x, w, *rest):
            seen.append(ctypes.string_at(w + steering.start, 128))

    Bed(case.problem(True).nest()).race([Spy()], packed=True)
    assert set(seen) == {real[steering][:128].tobytes()}


@pytest.mark.parametrize("name", ["winograd", "direct", "spectral"])
def test_denormal_inputs_and_results_count(name):
    case, *wanted = LAYERS[name]
    case = case.but()
    case.values["x"][...], case.values["w"][...] = 2.0**-145, 1
    assert np.array_equal(case.run(best_plan(case, *wanted)), case.expected())


@pytest.mark.parametrize("groups", [1, 16])
def test_a_snapshot_drops_only_negligible_denormal_weights(groups):
    x, w = np.zeros((1, 16, 9, 9), "float32"), np.full((16, 16 // groups, 3, 3), 1e-40, "float32")
    x[..., 4, 4], w[:8, :, 0, 0] = 1e20, 1
    with faltung.options(numerics="strict"):
        kept, dropped = faltung.conv(x, w, groups=groups), faltung.Conv(w, groups=groups)(x)
    assert kept[0, :, 3, 3].all()
    assert not dropped[0, :8, 3, 3].any()
    np.testing.assert_allclose(dropped[0, 8:], kept[0, 8:], rtol=1e-6)


def test_a_tone_leaves_no_trace_in_the_silence_after_it():
    taps, half = 30_000, 45_000
    tone, box = 1448 * (-1.0) ** np.arange(half), np.ones(taps, "float32")
    for level in (0, 1):
        x = np.concatenate([tone, np.full(half, level)]).astype("float32")
        for w in (box, box / 7):
            result = faltung.signal.fftconvolve(x, w, "valid")[half:]
            np.testing.assert_allclose(
                result, level * taps * float(w[0]), rtol=1e-4 * (w is not box)
            )


def test_a_weight_gradient_whose_terms_do_not_cancel():
    case = Case((4, 32, 42, 42), (32, 32, 3, 3), {"padding": 1}, direction="wgrad")
    x, dy = (np.abs(array, out=array) for array in case.values.values())
    x[:, 0, :, 22:] *= 3e-5
    dy[:, 0, :, :23] = 0
    assert excess(case, case.run(best_plan(case, "winograd", "F("))) <= 1


def test_a_filter_that_is_weak_on_the_channels_that_remain():
    case = Case((1, 64, 42, 42), (64, 64, 3, 3), {"padding": 1})
    x, w = case.values.values()
    w[40, :48] *= 0.005
    x[:, 48:, :, 20:], x[:, :48, :, 20:] = 0, x[:, :48, :, 20:] * 0.01
    assert excess(case, case.run(best_plan(case, "winograd", "F(6x6"))) <= 1


def test_a_whole_filter_is_exact_beside_others():
    case = _DENSE.but()
    x, w = case.values.values()
    x[...], w[5] = np.rint(100 * x), np.rint(100 * w[5])
    assert np.array_equal(case.run(best_plan(case, "winograd", "F("))[:, 5], case.expected()[:, 5])
