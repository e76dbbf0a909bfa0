"""Bringing machine code into this process, and gathering it up again for another.

Code is never unloaded, since a worker may still be running it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from faltung.system.executable import c_function, map_code

ALIGNMENT = 4096  # of code: AArch64 finds its constants by the page
SLOT_BYTES = 8
_SLOT = struct.Struct("<Q")


class Code(NamedTuple):
    """One routine, which runs at any aligned address. It ends in a slot for each import."""

    content: bytes
    entry: int
    imports: tuple[str, ...]

    @property
    def slots(self) -> range:
        end = len(self.content)
        return range(end - SLOT_BYTES * len(self.imports), end, SLOT_BYTES)


class Image(NamedTuple):
    """Routines, with all that they call. All numbers are offsets into the content.

    `links` pairs each slot with what it leads to: a routine, or the name of a C function.
    """

    content: bytes
    links: list[tuple[int, int | str]]


_loaded: dict[int, tuple[Code, Mapping[str, int]]] = {}  # by the address of the entry


def load(code: Code, callees: Mapping[str, int]) -> int:
    """The routine's address. Imports other than the `callees` come from the C library."""
    content = bytearray(code.content)
    for slot, name in zip(code.slots, code.imports, strict=True):
        _SLOT.pack_into(content, slot, callees.get(name) or c_function(name))
    address = map_code(len(content), lambda _: content) + code.entry
    _loaded[address] = code, callees
    return address


def bundle(addresses: Iterable[int]) -> tuple[Image, dict[int, int]]:
    """Of routines that `load` returned. Also, by its address here, the offset of each there."""
    content, links, offsets = bytearray(), list[tuple[int, int | str]](), dict[int, int]()
    same: dict[object, int] = {}  # kernels may differ in their names alone

    def add(address: int) -> int:
        if address not in offsets:
            code, callees = _loaded[address]
            targets = [add(callees[name]) if name in callees else name for name in code.imports]
            if (key := (code, *targets)) not in same:
                content.extend(bytes(-len(content) % ALIGNMENT))
                same[key] = len(content) + code.entry
                links.extend(zip((len(content) + at for at in code.slots), targets, strict=True))
                content.extend(code.content)
            offsets[address] = same[key]
        return offsets[address]

    for address in addresses:
        add(address)
    return Image(bytes(content), links), offsets


def load_image(image: Image) -> int:
    """The address that its offsets count from."""

    def linked(base: int) -> bytearray:
        content = bytearray(image.content)
        for slot, to in image.links:
            _SLOT.pack_into(content, slot, base + to if isinstance(to, int) else c_function(to))
        return content

    return map_code(len(image.content), linked)
