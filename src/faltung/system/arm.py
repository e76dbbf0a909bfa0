"""Which of Arm's extensions may be used, as Linux tells each process.

LLVM's own list lacks the dot products. It also takes for granted whatever the CPU's name implies,
such as SVE on Neoverse, which a kernel or a hypervisor may have turned off.
"""

from __future__ import annotations

import ctypes
import sys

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


def arm_features() -> str | None:
    """For LLVM. Those that are off come last, since turning one on turns on what it builds on."""
    if sys.platform != "linux":
        return None
    signs = {
        name: "+" if _auxiliary_value(entry) >> bit & 1 else "-"
        for entry, bits in _EXTENSIONS.items()
        for name, bit in bits.items()
    }
    return ",".join(["+neon", *sorted(sign + name for name, sign in signs.items())])


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(entry))
