"""Linking one of LLVM's ELF objects, for x86-64 or AArch64, into code that runs at any address.

Its sections are laid end to end. Each function that it imports gets a slot for its address, and a
stub that jumps there, so that the code itself never changes again.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

from faltung.runtime.loader import ALIGNMENT, SLOT_BYTES, Code

_HEADER = struct.Struct("<18xH20xQ12xH")  # the machine, and the place and count of the sections
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_PROGRAM, _SYMBOLS, _RELOCATIONS = 1, 2, 4  # kinds of section
_WRITTEN, _LOADED = 1, 2  # their flags
_GLOBAL = 1  # a symbol's binding
_STUB_BYTES = 8

# Makes the word at `place` refer to `target`: patch(word, place, target).
_Patch = Callable[[int, int, int], int]


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Machine(NamedTuple):
    """Its patches go by the numbers of their relocations in the processor's ELF supplement."""

    stub: Callable[[int], bytes]  # jumps to the address in a slot that is so many bytes ahead
    to_symbol: dict[int, _Patch]
    to_slot: dict[int, _Patch]


def relocatable(elf: bytes) -> Code:
    """The object exports one function, and has no variables."""
    number, table, count = _HEADER.unpack_from(elf)
    machine = _MACHINES[number]
    sections = [
        _Section(*_SECTION.unpack_from(elf, table + index * _SECTION.size))
        for index in range(count)
    ]

    def body(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    content, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _WRITTEN and section.size:
            raise NotImplementedError("generated code cannot have global variables")
        if section.flags & _LOADED and section.kind == _PROGRAM:
            content += bytes(-len(content) % (section.alignment or 1))
            starts[index] = len(content)
            content += body(section)
    content += bytes(-len(content) % SLOT_BYTES)

    (symbols,) = (section for section in sections if section.kind == _SYMBOLS)
    names, entry = body(sections[symbols.link]), 0
    places, imports = dict[int, int](), dict[int, str]()  # by symbol
    for index, (name, info, home, value) in enumerate(_SYMBOL.iter_unpack(body(symbols))):
        if home in starts:
            places[index] = starts[home] + value
            entry = places[index] if info >> 4 == _GLOBAL else entry
        elif name and not home:
            places[index] = len(content) + len(imports) * _STUB_BYTES
            imports[index] = names[name : names.index(0, name)].decode()
    to_slots = len(imports) * _STUB_BYTES  # from each stub to its own
    content += machine.stub(to_slots) * len(imports) + bytes(len(imports) * SLOT_BYTES)

    for section in sections:
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(body(section)):
                place, target = starts[section.info] + offset, places[symbol] + addend
                if kind in machine.to_slot and symbol in imports:
                    patch, target = machine.to_slot[kind], target + to_slots
                elif (known := machine.to_symbol.get(kind)) is None:
                    raise NotImplementedError(f"relocation {kind} of machine {number} is unknown")
                else:
                    patch = known
                word = patch(int.from_bytes(content[place : place + 4], "little"), place, target)
                content[place : place + 4] = word.to_bytes(4, "little")
    return Code(bytes(content), entry, tuple(imports.values()))


def _distance(word: int, place: int, target: int) -> int:
    return (target - place) % (1 << 32)


def _field(word: int, value: int, first: int, bits: int) -> int:
    mask = (1 << bits) - 1
    return word & ~(mask << first) | (value & mask) << first


def _instructions_away(first: int, bits: int) -> _Patch:
    return lambda word, place, target: _field(word, (target - place) // 4, first, bits)


def _bytes_away(word: int, place: int, target: int) -> int:
    return _field(_field(word, target - place, 29, 2), (target - place) >> 2, 5, 19)


def _pages_away(word: int, place: int, target: int) -> int:
    return _bytes_away(word, place // ALIGNMENT, target // ALIGNMENT)


def _within_page(scale: int) -> _Patch:
    return lambda word, place, target: _field(word, target % ALIGNMENT // scale, 10, 12)


_MACHINES = {
    62: _Machine(  # x86-64
        lambda ahead: struct.pack("<2si2s", b"\xff\x25", ahead - 6, b"\xcc\xcc"),  # jmp *slot(%rip)
        to_symbol={2: _distance, 4: _distance},  # PC32 and PLT32
        to_slot=dict.fromkeys([9, 41, 42, 43], _distance),  # the forms of GOTPCREL
    ),
    183: _Machine(  # AArch64
        lambda ahead: struct.pack("<2I", 0x58000010 | ahead // 4 << 5, 0xD61F0200),  # ldr x16; br
        to_symbol={
            261: _distance,  # PREL32
            273: _instructions_away(5, 19),  # LD_PREL_LO19
            274: _bytes_away,  # ADR_PREL_LO21
            275: _pages_away,  # ADR_PREL_PG_HI21
            277: _within_page(1),  # ADD_ABS_LO12_NC
            278: _within_page(1),  # LDST8_ABS_LO12_NC
            282: _instructions_away(0, 26),  # JUMP26
            283: _instructions_away(0, 26),  # CALL26
            284: _within_page(2),  # LDST16_ABS_LO12_NC
            285: _within_page(4),  # LDST32_ABS_LO12_NC
            286: _within_page(8),  # LDST64_ABS_LO12_NC
            299: _within_page(16),  # LDST128_ABS_LO12_NC
        },
        to_slot={311: _pages_away, 312: _within_page(8)},  # ADR_GOT_PAGE and LD64_GOT_LO12_NC
    ),
}
