"""Each function against the errors that the manual states, over all exponents."""

import ctypes
from fractions import Fraction

import numpy as np
import pytest
from support.graph_harness import compile_graph, vectors_of
from support.ulps import BOUNDS, EXACT, SPECIAL, WIDE, arguments, assert_accurate, errors

from faltung.jit.compiler import compile_function
from faltung.jit.target import host_target
from faltung.kernels.activations import activate_all
from faltung.kernels.formulas import evaluate, specialise_formula
from faltung.problem.activation import GELU_TANH, MISH, NAMED_ACTIVATIONS, softplus
from faltung.problem.formula import Term, operand

ACTIVATIONS = NAMED_ACTIVATIONS | {"gelu_tanh": GELU_TANH, "mish": MISH, "softplus": softplus()}
FUNCTIONS = [name for name in EXACT if name != "elu"]  # which the front ends spell out
DENORMAL_OPERAND, ALL_MASKED = 0x2, 0x1F80  # in x86's control register

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture(params=["host", "without FMA"])
def _target(request):
    host = host_target()
    with vectors_of(host.vector_bytes, fma=host.fma and request.param == "host"):
        yield


@pytest.mark.usefixtures("_target")
@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "mish", "softplus"]
)
def test_a_saturated_activation_is_at_its_limit(name, dtype):
    """An ulp short of 1 would leave tanh a gradient, and make 254 of an image's 255."""
    x = np.array([45, 100, 1e30, np.inf], dtype)
    y = compile_graph(lambda g, x: g.activation(x, ACTIVATIONS[name]), x.shape, dtype=dtype)(x)
    np.testing.assert_array_equal(y, 1 if name in ("tanh", "sigmoid") else x)


@pytest.mark.usefixtures("_target")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_stated_error_holds(name, dtype):
    def build(g, x):
        return g.activation(x, ACTIVATIONS[name]) if name in ACTIVATIONS else getattr(g, name)(x)

    x = arguments(dtype, 100 if name in ("erf", "gelu") else 1000)
    assert_accurate(name, x, compile_graph(build, x.shape, dtype=dtype)(x))


def _all_at_once(builder, activation, dtype, address, count):
    x = builder.pointer(address, dtype)
    for start in builder.range(count, step=5 * x.lanes):
        vectors = [(x + start + i * x.lanes).load() for i in range(5)]
        (x + start).store_all(activate_all(builder, vectors, activation))


@pytest.mark.parametrize(
    "name", ["sigmoid", "silu", "tanh", "gelu", "gelu_tanh", "mish", "softplus"]
)
def test_vectors_that_go_abreast_get_the_same_bits(name, dtype):
    activation, x = ACTIVATIONS[name], arguments(dtype, 100)
    x = x[: len(x) // 80 * 80]
    address = compile_function(_all_at_once, host_target(), activation, np.dtype(dtype), 0, 0)
    types = *[ctypes.c_double] * len(activation.parameters), ctypes.c_int64, ctypes.c_int64
    y = x.copy()
    ctypes.CFUNCTYPE(None, *types)(address)(*activation.parameters, y.ctypes.data, len(y))
    alone = compile_graph(lambda g, x: g.activation(x, activation), x.shape, dtype=dtype)(x)
    np.testing.assert_array_equal(y, alone)


@pytest.mark.usefixtures("_target")
@np.errstate(all="ignore")
def test_powers(dtype):
    """The exponents spread the results over the whole range, and a little beyond."""
    info, random = np.finfo(dtype), np.random.default_rng(0)
    near_one = 1 + random.normal(size=3000) * np.geomspace(info.eps, 0.3, 3000)
    x = np.concatenate([arguments(dtype), near_one]).astype(dtype)
    y = random.uniform(-1.2, 1.05, len(x)) * np.log(info.max) / np.log(abs(x))
    y[::2] = y[::2].round()
    special = np.reshape(np.meshgrid(SPECIAL, SPECIAL), (2, -1))
    x, y = np.concatenate([[x, y], special], axis=1).astype(dtype)
    power = compile_graph(lambda g, x, y: x**y, (None,), (None,), dtype=dtype)
    assert errors(power(x, y), x.astype(WIDE) ** y).max() <= BOUNDS["pow"]

    whole = [(Fraction(b, 4), n) for b in range(-99, 100) for n in range(40)]
    cases = [(b, n, b**n) for b, n in whole if abs(b**n).numerator < 2 ** (info.nmant + 1)]
    cases += [(2, n, 2.0**n) for n in range(info.minexp - info.nmant, info.maxexp)]
    cases += [(n * n, 1.5, n**3) for n in range(256)]
    x, y, exact = np.array(cases, dtype).T
    assert np.array_equal(power(x, y), exact)


def _flags(builder, formula, dtype, address, count):
    """What the arithmetic leaves in the control register."""
    before, x = builder.swap_float_control(ALL_MASKED), builder.pointer(address, dtype)
    for start in builder.range(count, step=x.lanes):
        (x + start).store(evaluate(formula, [(x + start).load()], builder.zero(dtype)))
    return builder.swap_float_control(before)


@pytest.mark.skipif(not (host_target().x86 and host_target().fma), reason="it reads x86's flags")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_ordinary_data_meet_no_denormal(name, dtype):
    """Nor do saturated or masked ones, whose results are far from underflow or far past it."""
    formula = (Term(ACTIVATIONS.get(name, name), (operand(0),)),)
    parameters = getattr(formula[0].function, "parameters", ())
    address = compile_function(
        _flags, host_target(), specialise_formula(formula), np.dtype(dtype), 0, 0
    )
    types = *[ctypes.c_double] * len(parameters), ctypes.c_int64, ctypes.c_int64

    def meets_one(values):
        x = np.resize(np.array(values, dtype), 16 * len(values))
        flags = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(address)(
            *parameters, x.ctypes.data, len(x)
        )
        return flags & DENORMAL_OPERAND

    lowest = 9 if name.startswith("gelu") else 60
    above = np.concatenate([np.geomspace(1e-30, 1e30, 999), np.linspace(0, 1000, 9999)])
    assert not meets_one([*above, *-above[above < lowest], -1e4, -1e30, -np.inf, np.inf])
    assert meets_one([np.finfo(dtype).smallest_subnormal])
