"""Arm's extensions, with a mocked operating system and cross-compiled assembly."""

import mmap
import re
import sys

import numpy as np
import pytest

from faltung.jit.compiler import assembly
from faltung.jit.host import Host
from faltung.jit.integers import Const
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.target import detected_target
from faltung.kernels.tile import Product, Series, multiply, tiles_for
from faltung.system import arm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these bits")

AT_HWCAP, AT_HWCAP2 = 16, 26
BASE, ATOMICS, HALVES, DOTPROD, SVE = 0b11, 1 << 8, 0b11 << 9, 1 << 20, 1 << 22
SVE2, I8MM, BF16 = 1 << 1, 1 << 13, 1 << 14
CPUS = ["neoverse-n1", "neoverse-v1", "neoverse-n2", "neoverse-v2", "a64fx", "generic"]


@pytest.fixture
def target_of(monkeypatch):
    def target_of(cpu, first, second=0):
        with monkeypatch.context() as patch:
            patch.delenv("FALTUNG_MAX_ISA", raising=False)
            host = Host("", "aarch64-unknown-linux-gnu", cpu, {})
            patch.setattr("faltung.jit.target.described_host", lambda: host)
            patch.setattr(arm, "_auxiliary_value", {AT_HWCAP: first, AT_HWCAP2: second}.get)
            return detected_target.__wrapped__()

    return target_of


def counted_copy(builder, place, counter):
    """LLVM would mask the tail with SVE, and count with one atomic instruction."""
    count = counter.atomic_add(1)
    (place + 4).store(place.load(count), count)


def test_the_auxiliary_vector_is_read():
    assert arm._auxiliary_value(6) == mmap.PAGESIZE  # AT_PAGESZ


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("is_on", [False, True])
def test_code_uses_only_what_the_system_has_on(target_of, cpu, is_on, capfd):
    target = target_of(cpu, BASE | HALVES | (SVE | ATOMICS) * is_on, SVE2 * is_on)
    pointers = Pointer(None, None, np.dtype(np.float32)), Pointer(None, None, WORDS)
    code = assembly(counted_copy, target, *pointers)
    assert bool(re.search(r"\b[zp]\d+\b", code)) is is_on
    assert ("ldadd" in code) is is_on
    assert not capfd.readouterr().err  # where LLVM names the features that it does not know


@pytest.mark.parametrize(
    ("terms", "words", "bits", "instruction"),
    [
        ("int8", np.int32, (BASE | DOTPROD, 0), "sdot"),
        ("bfloat16", np.float32, (BASE, BF16), "bfdot"),
        ("bfloat16", np.float32, (BASE, BF16), "bfmmla"),
        ("int8", np.int32, (BASE | DOTPROD, I8MM), "smmla"),
    ],
)
def test_dot_products_are_taken_where_the_system_has_them(
    target_of, terms, words, bits, instruction
):
    assert target_of("neoverse-v1", BASE).dots == ()
    target = target_of("neoverse-v1", *bits)
    assert target.dots[0] == terms
    array = Pointer(None, None, np.dtype(words))
    product = Product(array, 0, Const(1), 0, 0, array, array, 0, 0, zero={"int8": 0}.get(terms))
    tile, *_ = tiles_for(target, 4, terms=terms)
    series = Series(0, 0, 0, 0, array)
    assert instruction in assembly(multiply.__wrapped__, target, tile, product, series, None)
