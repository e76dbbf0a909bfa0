"""What each operating system asks of machine code. It is ELF for all, so that one linker serves."""

from __future__ import annotations

from typing import NamedTuple

from faltung.jit.target import Target

_PLAIN_ARM = "aarch64-unknown-none-elf"
# Apple and Windows keep x18 for themselves, and walk the stack by its frame pointers.
_X18, _FRAMES = "+reserve-x18", '"frame-pointer"="non-leaf"'


class Conventions(NamedTuple):
    triple: str  # that LLVM is given
    features: str = ""
    attributes: str = ""  # of each function


def conventions(target: Target) -> Conventions:
    """Windows grows a stack one page at a time, so a large frame must touch each in turn.

    A triple without a system has the standard calls, and counts on no extension of the C library.
    Apple's calls differ only for variadic or narrow arguments, and ours are all of 64 bits.
    """
    match target.system, target.x86:
        case "windows", True:
            return Conventions("x86_64-pc-windows-msvc-elf")  # it probes by calling __chkstk
        case "windows", False:
            return Conventions(_PLAIN_ARM, _X18, f'{_FRAMES} "probe-stack"="inline-asm"')
        case "darwin", True:
            return Conventions("x86_64-unknown-none-elf")
        case "darwin", False:
            return Conventions(_PLAIN_ARM, _X18, _FRAMES)
    return Conventions(target.triple)
