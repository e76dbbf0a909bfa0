"""The hot loops, compiled for CPUs that this machine need not be."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from faltung.algorithms.depthwise.bundles import bundled_tile
from faltung.algorithms.direct.planar import planar_tile
from faltung.algorithms.transformed.fourier import fourier_filtering
from faltung.algorithms.transformed.toom_cook import filtering
from faltung.jit.compiler import assembly
from faltung.jit.integers import Const
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.storage import Storage
from faltung.jit.target import named_target
from faltung.kernels.epilogue import Output
from faltung.kernels.filters.endings import Ending
from faltung.kernels.filters.sums import Rows, Taps, Walk, form_for, sum_rows
from faltung.kernels.operands import Operand
from faltung.kernels.sliding import Strip, _Rows, _slide
from faltung.kernels.spectral import butterflies
from faltung.kernels.tile import Product, Series, multiply, tiles_for
from faltung.kernels.transformed.transforms import _transform
from faltung.problem.nest import Axis

FLOAT = np.dtype(np.float32)
ARRAY, TABLE = Pointer(None, None, FLOAT), Pointer(None, None, WORDS)
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


class Cpu(NamedTuple):
    """With patterns for a full-width FMA, and for a vector that goes to or from the stack."""

    isa: str
    triple: str
    fma: str
    spill: str
    features: str = ""

    @property
    def target(self):
        return replace(named_target(self.isa, self.triple), features=self.features)

    @property
    def lanes(self):
        return self.target.lanes(FLOAT)

    def compile(self, routine, *examples):
        return assembly(routine.__wrapped__, self.target, *examples)

    def fmas(self, code):
        return len(re.findall(self.fma, code))

    def spills_among_fmas(self, code):
        blocks = re.split(
            r"^\.LBB.*$|^\s+(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*$", code, flags=re.MULTILINE
        )
        return [line for b in blocks if self.fmas(b) for line in re.findall(self.spill, b)]


CPUS = [
    Cpu("avx2", X86, r"vfn?m(?:add|sub)\d+ps.*%ymm", r".*(?:%ymm.*\(%rsp\)|\(%rsp\).*%ymm).*"),
    Cpu("avx512", X86, r"vfn?m(?:add|sub)\d+ps.*%zmm", r".*(?:%zmm.*\(%rsp\)|\(%rsp\).*%zmm).*"),
    Cpu("neon", ARM, r"fml[as]\s+v\d+\.4s", r"(?:st|ld)u?[rp]\s+q\d+.*\[sp.*"),
]
# The extension that each takes, its terms, and its instruction. None of them saturates.
DOT_PRODUCTS = {
    "avx2": {
        "pairs": ("", "int16", r"vpmaddwd\s.*%ymm"),
        "native pairs": ("+avxvnni", "int16", r"vpdpwssd\s.*%ymm"),
        "bytes": ("+avxvnni", "uint8", r"vpdpbusd\s.*%ymm"),
    },
    "avx512": {
        "pairs": ("", "int16", r"vpmaddwd\s.*%zmm"),
        "native pairs": ("+avx512vnni", "int16", r"vpdpwssd\s.*%zmm"),
        "bytes": ("+avx512vnni", "uint8", r"vpdpbusd\s.*%zmm"),
        "bfloat16": ("+avx512bf16", "bfloat16", r"vdpbf16ps\s.*%zmm"),
    },
    "neon": {
        "pairs": ("", "int16", r"mla\s+v\d+\.4s"),
        "bytes": ("+dotprod", "int8", r"sdot\s+v\d+\.4s"),
        "bfloat16": ("+bf16", "bfloat16", r"bf(?:dot|mmla)\s+v\d+\.4s"),
        "squares": ("+dotprod,+i8mm", "int8", r"smmla\s+v\d+\.4s"),
    },
}
pytestmark = pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.isa)


def assert_in_registers(cpu, tile, product):
    code = cpu.compile(multiply, tile, product, Series(0, 0, 0, 0, product.w), None)
    assert cpu.fmas(code) >= (2 if tile.squares else 4) * tile.rows * tile.vectors
    assert not cpu.spills_among_fmas(code), tile


def test_the_plain_tile(cpu):
    product = Product(ARRAY, 0, Const(1), 0, 0, ARRAY, ARRAY, 0, 0)
    for tile in tiles_for(cpu.target, cpu.lanes):
        assert_in_registers(cpu, tile, product)


@pytest.mark.parametrize("terms", ["pairs", "native pairs", "bytes", "bfloat16", "squares"])
def test_the_tiles_of_dot_products(cpu, terms):
    if terms not in DOT_PRODUCTS[cpu.isa]:
        pytest.skip(f"{cpu.isa} has no instruction for {terms}")
    features, name, instruction = DOT_PRODUCTS[cpu.isa][terms]
    cpu = cpu._replace(fma=instruction, features=features)
    words = Pointer(None, None, FLOAT if name == "bfloat16" else np.dtype(np.int32))
    zero = 0 if terms == "bytes" else None
    product = Product(words, 0, Const(1), 0, 0, words, words, 0, 0, zero=zero)
    for tile in tiles_for(cpu.target, cpu.lanes, terms=name):
        assert_in_registers(cpu, tile, product)
        if cpu.target.x86:
            assert_in_registers(cpu, tile, replace(product, rows=TABLE, steps=TABLE))


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "uint8", "int8"])
def test_conversions_call_no_library(cpu, stored):
    def copy(builder, place):
        place.store_all([place.load(), (place + 1).load(place.address % 4)])

    place = Pointer(None, None, FLOAT, Storage(stored, 0 if "int" in stored else None))
    assert not re.search(r"^\s+(callq?|bl)\s", assembly(copy, cpu.target, place), re.MULTILINE)


@pytest.mark.parametrize("group", [(1, 1), (1, 2), (4, 4)], ids=str)
def test_the_depthwise_and_bundled_tiles(cpu, group):
    product = Product(ARRAY, TABLE, TABLE, 0, 0, ARRAY, ARRAY, 0, 0)
    for tile in tiles_for(cpu.target, cpu.lanes, depthwise=True):
        assert_in_registers(cpu, bundled_tile(tile, cpu.target, *group), product)


@pytest.mark.parametrize("shortest_run", [0, 1, 2])
def test_the_tiles_of_filters(cpu, shortest_run):
    form, rows = form_for(shortest_run, abreast=False), Rows(ARRAY, 0)
    bytes_ = Rows(Pointer(None, None, FLOAT, Storage("uint8", truncates=True)), 0)
    walk = Walk(0, 0, True, False, (rows,))
    code = cpu.compile(sum_rows, form, Taps(TABLE, ARRAY, 0, 0), rows, Ending(), bytes_, walk, None)
    assert cpu.fmas(code) >= form.sets * form.vectors
    assert not cpu.spills_among_fmas(code)


def test_the_planar_tile(cpu):
    product = Product(ARRAY, Const(1), Const(cpu.lanes), 0, 0, ARRAY, ARRAY, 0, 0, TABLE)
    for tile in {planar_tile(cpu.target, cpu.lanes, outputs) for outputs in range(1, 17)}:
        assert_in_registers(cpu, tile, product)


@pytest.mark.parametrize("strip", [Strip(8, 3, 2), Strip(8, 7, 1), Strip(7, 7, 1, 3)], ids=str)
def test_the_sliding_strip(cpu, strip):
    operand = Operand(ARRAY, Const(1), (0, 0, 0, 0))
    rows = _Rows(Axis(0, 0), 0, ARRAY, 0, operand, TABLE, 0, ARRAY, None)
    code = cpu.compile(_slide, strip, rows, Output(operand, None, None, None))
    assert cpu.fmas(code) >= 2 * strip.outputs * strip.taps
    assert not cpu.spills_among_fmas(code)


@pytest.mark.parametrize(
    "form", [filtering(4, 3, 1), fourier_filtering(10, 7, 1)], ids=["toom", "fft"]
)
def test_a_tiles_transform(cpu, form):
    arrays = ARRAY, (0, 0), ARRAY, (0, 0)
    code = cpu.compile(_transform, form.inputs.coefficients, (0,), 0, *arrays)
    assert cpu.fmas(code) >= 6


@pytest.mark.parametrize("inverse", [False, True])
def test_the_butterflies(cpu, inverse):
    code = cpu.compile(butterflies.transform, ARRAY, 0, butterflies.Roots(ARRAY, 0), inverse)
    assert cpu.fmas(code) >= 6  # three complex products
