"""The instructions that this process may use, under LLVM's names, but without asking LLVM.

On x86-64 the processor itself is asked, since /proc/cpuinfo describes the host of an emulator.
"""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from faltung.system import macos
from faltung.system.arm import arm_features
from faltung.system.environment import read_variable
from faltung.system.executable import map_code

if sys.platform == "win32":  # Python's own machine, which Windows may be emulating
    SYSTEM, MACHINE = "windows", "x86_64" if "AMD64" in sys.version else "aarch64"
else:
    SYSTEM, MACHINE = sys.platform, os.uname().machine.replace("arm64", "aarch64")
# Narrowest first. NEON stands beside SSE, so that no cap leaves Arm without a vector unit.
ISA_RANK = {"sse": 0, "neon": 0, "avx2": 1, "avx512": 2, "amx": 3}
_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000
_HAS_XGETBV = 27  # a bit of leaf 1's ecx
# uint32 xgetbv(void), and at _CPUID, void cpuid(uint32 *registers), which reads eax and ecx there.
_ARGUMENT_TO_R8 = "4989c8" if SYSTEM == "windows" else "4989f8"
_QUERIES = bytes.fromhex(
    f"31c9 0f01d0 c3  53 {_ARGUMENT_TO_R8} 418b00 418b4808 0fa2"
    "418900 41895804 41894808 4189500c 5b c3"
)
_CPUID = 6
# Those that LLVM can choose instructions from: by leaf, subleaf and register, the bit of each.
_BITS = {
    (1, 0, _ECX): "sse3:0 pclmul:1 ssse3:9 fma:12 cx16:13 sse4.1:19 sse4.2:20 crc32:20 movbe:22 "
    "popcnt:23 avx:28 f16c:29",
    (1, 0, _EDX): "cx8:8 cmov:15 mmx:23 sse:25 sse2:26",
    (7, 0, _EBX): "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 avx512ifma:21 avx512cd:28 "
    "avx512bw:30 avx512vl:31",
    (7, 0, _ECX): "avx512vbmi:1 avx512vbmi2:6 gfni:8 vpclmulqdq:10 avx512vnni:11 avx512bitalg:12 "
    "avx512vpopcntdq:14",
    (7, 0, _EDX): "amx-bf16:22 avx512fp16:23 amx-tile:24 amx-int8:25",
    (7, 1, _EAX): "avxvnni:4 avx512bf16:5 avxifma:23",
    (7, 1, _EDX): "avxvnniint8:4 avxneconvert:5 avxvnniint16:10",
    (_EXTENDED + 1, 0, _ECX): "sahf:0 lzcnt:5 sse4a:6 prfchw:8",
    (_EXTENDED + 1, 0, _EDX): "64bit:29",
}
# The registers that the operating system must keep for them, by the start of their names.
_STATES = {"avx": 0x6, "fma": 0x6, "f16c": 0x6, "vpclmul": 0x6, "avx512": 0xE6, "amx": 0x60000}
# Only intrinsics that no kernel calls lead to these.
_UNUSED = (
    "adx aes amx-complex amx-fp16 avx512vp2intersect cldemote clflushopt clwb clzero enqcmd "
    "fsgsbase fxsr hreset invpcid kl movdir64b movdiri mwaitx pconfig pku prefetchi ptwrite rdpid "
    "rdpru rdrnd rdseed rtm serialize sgx sha shstk tsxldtrk uintr vaes waitpkg wbnoinvd widekl "
    "xsave xsavec xsaveopt xsaves"
)
UNUSED_FEATURES = frozenset(_UNUSED.split())


def widest_isa() -> str:
    """That the user allows."""
    return read_variable("FALTUNG_MAX_ISA", _parse_isa, "amx")


def architecture() -> str:
    """As in "linux-x86_64". Machine code runs nowhere else."""
    return f"{SYSTEM}-{MACHINE}"


@cache
def cpu_features() -> frozenset[str]:
    """It needs `map_code`. AMX needs `request_tile_state` as well."""
    if MACHINE != "x86_64":
        return frozenset(each[1:] for each in arm_features(SYSTEM).split(",") if each[:1] == "+")
    has_state = _cpuid(1, 0)[_ECX] >> _HAS_XGETBV & 1
    state = ctypes.CFUNCTYPE(ctypes.c_uint32)(_queries())() if has_state else 0
    lacking = tuple(start for start, bits in _STATES.items() if bits & ~state)
    return frozenset(
        name
        for (leaf, subleaf, register), entries in _BITS.items()
        for word in [_cpuid(leaf, subleaf)[register]]
        for name, bit in (entry.split(":") for entry in entries.split())
        if word >> int(bit) & 1 and not name.startswith(lacking)
    )


@cache
def cpu_signature() -> str:
    """The maker's numbers for this model of processor, whatever its stepping."""
    if MACHINE == "x86_64":
        return f"{_cpuid(0, 0)[_EBX]:x}-{_cpuid(1, 0)[_EAX] >> 4:x}"
    if SYSTEM == "darwin":
        return f"{macos.number('hw.cpufamily'):x}"
    with suppress(OSError):
        return Path("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1").read_text()[:-2]
    return "unknown"


def _parse_isa(text: str) -> str:
    if text.lower() not in ISA_RANK:
        raise ValueError(f"expected one of {', '.join(ISA_RANK)}")
    return text.lower()


@cache
def _cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
    """Zeros for a leaf that the processor lacks."""
    if (first := leaf & _EXTENDED) != leaf and leaf > _cpuid(first, 0)[_EAX]:
        return 0, 0, 0, 0
    registers = (ctypes.c_uint32 * 4)(leaf, 0, subleaf)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_queries() + _CPUID)(registers)
    return tuple(registers)


@cache
def _queries() -> int:
    return map_code(len(_QUERIES), lambda _: bytearray(_QUERIES))
