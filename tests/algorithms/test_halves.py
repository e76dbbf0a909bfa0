"""float16 and bfloat16: converted in the kernels, summed in float32, and rounded once."""

from dataclasses import replace

import numpy as np
import pytest
from support.cases import random_case
from support.harness import FAMILIES, Case

import faltung
from faltung.jit.target import host_target, named_target
from faltung.problem.dtypes import HALVES, numpy_dtype

HOST = host_target()
TARGETS = {"host": HOST} | ({"sse": named_target("sse", HOST.triple)} if HOST.x86 else {})


def test_every_form_of_plan(family):
    case = family.but(dtype="bfloat16", bias=True, residual="out", activation="relu")
    case.check(case.plans([True]))


def test_gradients(family, gradient):
    family.going(gradient).but(dtype="float16", residual="full").check()


@pytest.mark.parametrize("seed", range(6))
def test_random_geometry(seed):
    case = random_case(seed).going(["transposed", "dgrad", "wgrad"][seed % 3])
    case.but(dtype=HALVES[seed % 2]).check()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", HALVES)
@np.errstate(all="ignore")
def test_every_value_converts_and_rounds_as_numpy_does(dtype, target):
    case = Case((1, 1, 1 << 16), (8, 1, 1), dtype=dtype)
    x, w = case.values.values()
    x[...] = np.arange(1 << 16, dtype=np.uint16).view(x.dtype)
    w[:, 0, 0] = [1, -1, 0.5, 1.5, 3, 0.3, 2.0**-9, 257]
    expected = (x.astype("float32") * w.astype("float32")[:, 0]).astype(x.dtype).astype("float32")
    with faltung.options(numerics="strict"):
        [(planner, plan)] = case.planners(True, ["pointwise"], TARGETS[target])
    actual = case.run(plan(planner.estimate()))
    assert np.array_equal(actual.astype("float32"), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_do_not_stall_where_halves_would(dtype):
    ones = np.ones((1, 1, 1 << 15), numpy_dtype(dtype))
    assert faltung.conv(ones, ones).item() == faltung.conv_bgrad(ones).item() == 1 << 15


def test_native_bfloat16_products_are_a_math_mode():
    native = replace(HOST, emulated_dots=("bfloat16",))
    for x_shape, w_shape in [((1, 18, 6, 7), (16, 18, 3, 3)), ((1, 600, 6, 7), (16, 600, 1, 1))]:
        case = Case(x_shape, w_shape, {"padding": w_shape[2] // 2}, dtype="bfloat16")
        plans = case.plans(algorithms=["direct"], target=native)
        case.check([plan for plan in plans if plan.math == "bfloat16"])
        with faltung.options(numerics="strict"):
            assert {plan.math for plan in case.plans(target=native)} == {"ieee"}


@pytest.mark.parametrize("dtype", HALVES)
def test_tensors_and_layers(torch, dtype):
    case = FAMILIES["pointwise"].but(dtype=dtype, bias=True)
    x, w, bias = (
        torch.from_numpy(array.astype("float32")).to(getattr(torch, dtype))
        for array in case.values.values()
    )
    y = faltung.Conv(w, bias)(x)
    assert y.dtype == x.dtype
    torch.testing.assert_close(y, torch.from_numpy(case.expected()).to(x.dtype))


def test_halves_do_not_mix():
    x, w = FAMILIES["dense"].but(dtype="float16").values.values()
    with pytest.raises(TypeError, match="w has dtype bfloat16, but the convolution is in float16"):
        faltung.conv(x, w.astype(numpy_dtype("bfloat16")))
