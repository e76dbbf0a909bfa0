"""AMX: when it is detected, the instructions that are emitted, and the emulation's own rules."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
from support.harness import run_python
from support.systems import forks

from faltung.jit import target as targets
from faltung.jit.compiler import assembly, compile_function
from faltung.jit.host import Host
from faltung.jit.integers import Const
from faltung.jit.matrix_unit import MatrixUnit, configured
from faltung.jit.pointers import BYTES, WORDS, Pointer
from faltung.jit.storage import Storage
from faltung.jit.target import host_target, named_target
from faltung.kernels.matrix import Bands, matrix_tile, multiply_bands
from faltung.kernels.tile import Product, Series
from faltung.problem.dtypes import FLOAT32, INT32, numpy_dtype

AMX = ["amx-tile", "amx-bf16", "amx-int8"]
AVX512 = ["avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16"]
SERVER = replace(
    named_target("avx512", "x86_64-unknown-linux-gnu"),
    features=",".join(f"+{name}" for name in AMX + AVX512),
)
HOST = host_target()
MATRIX = HOST if HOST.has_matrix_unit else replace(HOST, emulates_matrix=True)


@pytest.mark.parametrize(
    ("features", "granted", "cap", "expected"),
    [
        (AMX, True, "", True),
        (AMX, False, "", False),
        (AMX, True, "avx512", False),
        (AMX, True, "avx2", False),
        (AMX[:2], True, "amx", False),
        ([], True, "amx", False),
    ],
)
def test_detection_goes_by_features_and_leave(monkeypatch, features, granted, cap, expected):
    asked = []
    monkeypatch.setenv("FALTUNG_MAX_ISA", cap)
    host = Host("", SERVER.triple, "rocketlake", dict.fromkeys(features + AVX512, True))
    monkeypatch.setattr(targets, "described_host", lambda: host)
    monkeypatch.setattr(targets, "request_tile_state", lambda: asked.append(True) or granted)
    assert targets.detected_target.__wrapped__().has_matrix_unit == expected
    assert len(asked) == (bool(features) and cap in ("", "amx"))


@pytest.mark.parametrize(
    ("terms", "product", "products", "loads"),
    [("split", "tdpbf16ps", 12, 8), ("bfloat16", "tdpbf16ps", 4, 4), ("uint8", "tdpbusd", 4, 4)],
)
def test_a_step_loads_each_factor_once(terms, product, products, loads):
    words = Pointer(None, None, INT32 if terms == "uint8" else FLOAT32)
    of = Product(words, Pointer(None, None, WORDS), Const(1), 0, 0, words, words, 0, 0)
    bands = Bands(MatrixUnit(), Pointer(None, None, BYTES), 0, 0, 0)
    arguments = matrix_tile(16, terms), of, Series(0, 0, 0, 0, words), None, bands
    code = assembly(multiply_bands.__wrapped__, SERVER, *arguments)
    step = max(re.split(r"^\.LBB.*$", code, flags=re.MULTILINE), key=lambda b: b.count(product))
    assert (step.count(product), step.count("tileloadd")) == (products, loads)
    assert "call" not in code


def test_a_kernel_configures_the_unit_and_releases_it():
    def kernel(builder, floats):
        with configured(builder) as unit:
            floats.cast(FLOAT32, Storage("bfloat16", None, True, 64)).store(floats.load())
            unit.load(builder, 0, floats, 16)

    code = assembly(kernel, SERVER, Pointer(None, None, FLOAT32))
    found = re.findall(r"ldtilecfg|vcvtneps2bf16|tileloadd|tilerelease", code)
    assert found == ["ldtilecfg", "vcvtneps2bf16", "vcvtneps2bf16", "tileloadd", "tilerelease"]


def _product(builder, sums, x, w, terms):
    with configured(builder) as unit:
        for register, operand in enumerate((sums, x, w)):
            unit.load(builder, register, operand, 16)
        unit.add_product(builder, 0, 1, 2, terms)
        unit.store(builder, 0, sums, 16)


def multiplied(sums, x, w):
    """sums + x @ w, where w is given as a plain matrix."""
    fold, terms = x.shape[1] // 16, x.dtype.name
    words = np.ascontiguousarray(w.reshape(16, fold, 16).transpose(0, 2, 1))
    address = compile_function(_product, MATRIX, *[Pointer(None, None, sums.dtype)] * 3, terms)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(address)
    function(sums.ctypes.data, x.ctypes.data, words.ctypes.data)
    return sums


def test_bytes_do_not_saturate():
    random = np.random.default_rng(0)
    x, w = (
        random.integers(0, 256, (16, 64), np.uint8),
        random.integers(-128, 128, (64, 16), np.int8),
    )
    x[0], w[:, 0] = 255, -128
    assert np.array_equal(multiplied(np.ones((16, 16), "i4"), x, w), x.astype(int) @ w + 1)


def test_bfloat16_products_are_exact_and_denormals_are_zero():
    random, bfloat16 = np.random.default_rng(0), numpy_dtype("bfloat16")
    x, w = (random.integers(-128, 128, shape).astype(bfloat16) for shape in ((16, 32), (32, 16)))
    x[0], x[1], w[:, 1] = 2.0**-130, 2.0**-70, 2.0**-70
    sums = multiplied(np.zeros((16, 16), "f4"), x, w)
    assert np.array_equal(sums[2:], x[2:].astype(float) @ w.astype(float))
    assert not sums[0].any()
    assert sums[1, 1] == 0 != sums[1, 0]


@forks
def test_the_emulation_faults_where_the_hardware_would():
    endings = run_python("""
        import ctypes, faulthandler, os, resource
        from dataclasses import replace
        from faltung.jit import matrix_emulation, matrix_unit
        from faltung.jit.compiler import compile_function
        from faltung.jit.pointers import BYTES
        from faltung.jit.target import host_target

        def kernel(builder, mistake):
            record, unit = matrix_unit.configuration(), matrix_unit.MatrixUnit
            places = {"palette": (0, 2), "reserved": (9, 1), "rows": (48, 17), "unused": (49, 0)}
            place, value = places.get(mistake, (0, 1))
            record[place] = value
            unit = unit(builder.stack(matrix_emulation.STATE_BYTES, BYTES))
            matrix_emulation.configure(builder, unit.emulated, builder.constants(record))
            if mistake == "released":
                matrix_emulation.release(builder, unit.emulated)
            unit.load(builder, 2, builder.stack(64, BYTES), 1 << 44 if mistake == "stride" else 0)
            unit.add_product(builder, 0, 1, 1 if mistake == "twice" else 2, "uint8")

        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for mistake in "none palette reserved rows unused released stride twice".split():
            function = ctypes.CFUNCTYPE(None)(compile_function(kernel, host_target(), mistake))
            if not os.fork():
                os._exit(function() or 0)
            print(os.WIFSIGNALED(os.wait()[1]))
    """)
    assert endings.split() == ["False"] + ["True"] * 7
