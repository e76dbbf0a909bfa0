"""Machine code, linked and loaded without LLVM."""

import ctypes
import struct

import llvmlite.binding as llvm
import numpy as np
import pytest

from faltung.jit.compiler import callback, compile_function, routine
from faltung.jit.system_calls import yield_core
from faltung.jit.target import host_target
from faltung.runtime.elf import relocatable
from faltung.runtime.loader import bundle, load_image
from faltung.system.features import MACHINE, UNUSED_FEATURES, cpu_features

PRIMES = np.array([2, 3, 5, 7, 11])
SOURCE = """
@table = private constant [2 x i64] [i64 1234, i64 5678], align 64
declare i64 @far(ptr, ptr)
define i64 @routine() nounwind {
  %result = call i64 @far(ptr @table, ptr @far)
  ret i64 %result
}
"""


def prime(builder, index):
    yield_core(builder)
    return builder.constants(PRIMES)[index]


def two_primes(builder, index):
    indirect = builder.call_address(callback(builder, prime, 0), index + 1)
    return routine(prime)(builder, index) * 100 + indirect


def test_an_image_has_all_that_a_routine_calls_and_runs_elsewhere():
    address = compile_function(two_primes, host_target(), 0)
    image, offsets = bundle([address])
    copy = load_image(image) + offsets[address]
    assert copy != address
    assert len(offsets) == 2
    call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    assert [call(each)(3) for each in (address, copy)] == [711, 711]


def test_aarch64_finds_its_constants_and_its_imports():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine(reloc="pic", codemodel="small")
    code = relocatable(machine.emit_object(llvm.parse_assembly(SOURCE)))
    words = np.frombuffer(code.content, "<u4").tolist()

    def only(mask, pattern):
        (at,) = (at for at, word in enumerate(words[:8]) if word & mask == pattern)
        return at, words[at]

    assert code.imports == ("far",)
    _, add = only(0xFFC0001F, 0x91000000)  # add x0, x0, #table
    assert struct.unpack_from("<2q", code.content, add >> 10 & 0xFFF) == (1234, 5678)
    _, load = only(0xFFC0001F, 0xF9400001)  # ldr x1, [x1, #slot]
    assert 8 * (load >> 10 & 0xFFF) == code.slots[0]
    at, call = only(0xFC000000, 0x94000000)  # bl stub
    stub = at + (call & 0x3FFFFFF)
    assert 4 * (stub + (words[stub] >> 5 & 0x7FFFF)) == code.slots[0]


@pytest.mark.skipif(MACHINE != "x86_64", reason="LLVM's list is complete only there")
def test_the_cpu_has_the_features_that_llvm_finds():
    theirs = {name for name, is_on in llvm.get_host_cpu_features().items() if is_on}
    assert {"sse2", "64bit"} <= cpu_features() <= theirs
    assert {"avx2", "fma", "avx512f", "avx512vnni", "amx-tile"} & theirs <= cpu_features()
    assert not cpu_features() & UNUSED_FEATURES
