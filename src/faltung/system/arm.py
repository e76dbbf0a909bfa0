"""Which of Arm's extensions may be used, as the system tells each process.

LLVM's own list lacks the dot products. It also takes for granted whatever the CPU's name implies,
such as SVE on Neoverse, which a kernel or a hypervisor may have turned off.
"""

from __future__ import annotations

import ctypes
import sys

from faltung.system import macos

if sys.platform == "win32":
    from faltung.system import windows

_HWCAP, _HWCAP2 = 16, 26  # entries of the auxiliary vector
# Those that LLVM can choose instructions from, by its names, with their bits in <asm/hwcap.h>.
_EXTENSIONS = {
    _HWCAP: {
        "aes": 4,
        "lse": 8,
        "fullfp16": 10,
        "rdm": 12,
        "jsconv": 13,
        "complxnum": 14,
        "rcpc": 15,
        "sha3": 17,
        "dotprod": 20,
        "sve": 22,
        "fp16fml": 23,
        "lse2": 25,
        "rcpc-immo": 26,
        "flagm": 27,
    },
    _HWCAP2: {
        "sve2": 1,
        "fptoint": 8,
        "i8mm": 13,
        "bf16": 14,
        "sme": 23,
        "cssc": 34,
        "mops": 43,
        "hbc": 44,
        "rcpc3": 46,
        "lse128": 47,
        "faminmax": 50,
    },
}
# Their names after "hw.optional.arm.FEAT_". No Mac has SVE, and SME needs a mode of its own.
_ON_MACOS = {
    "lse": "LSE",
    "fullfp16": "FP16",
    "rdm": "RDM",
    "jsconv": "JSCVT",
    "complxnum": "FCMA",
    "rcpc": "LRCPC",
    "dotprod": "DotProd",
    "fp16fml": "FHM",
    "lse2": "LSE2",
    "rcpc-immo": "LRCPC2",
    "flagm": "FlagM",
    "fptoint": "FRINTTS",
    "i8mm": "I8MM",
    "bf16": "BF16",
}
_ON_WINDOWS = {"lse": 34, "dotprod": 43}  # for IsProcessorFeaturePresent


def arm_features(system: str) -> str:
    """For LLVM. Those that are off come last, since turning one on turns on what it builds on."""
    present = _present(system)
    signed = ("-+"[name in present] + name for bits in _EXTENSIONS.values() for name in bits)
    return ",".join(["+neon", *sorted(signed)])


def _present(system: str) -> set[str]:
    if system == "darwin":
        return {n for n, key in _ON_MACOS.items() if macos.number(f"hw.optional.arm.FEAT_{key}")}
    if sys.platform == "win32" and system == "windows":
        asked = _ON_WINDOWS.items()
        return {name for name, key in asked if windows.attempt("IsProcessorFeaturePresent", key)}
    return {
        name
        for entry, bits in _EXTENSIONS.items()
        for name, bit in bits.items()
        if _auxiliary_value(entry) >> bit & 1
    }


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(entry))
