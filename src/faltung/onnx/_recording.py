"""Writing the recipe of a session that has answered its first call."""

from __future__ import annotations

import io
import logging
import pickle
from collections.abc import Mapping, Sequence
from functools import partial
from operator import add, index
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from faltung.api.arrays import Array, address
from faltung.api.packings import pack_by
from faltung.graph.instance import Instance
from faltung.graph.saving import NATIVE, needs_of, record_of
from faltung.jit.native import NativeFunction
from faltung.jit.steps import native_runner
from faltung.jit.target import detected_target
from faltung.onnx._files import ModelFiles
from faltung.onnx._native import NativePart
from faltung.onnx._opened import Opened
from faltung.onnx._partitions import Partitions
from faltung.onnx._recipes import Form, Recipe, Shelf, bytes_of, digest_of, view_of
from faltung.problem.derivation import Address, Derivation, Derivations, noted, noting, owner
from faltung.runtime.code_cache import code_cache
from faltung.runtime.loader import Image, bundle
from faltung.runtime.program import Program
from faltung.saved.builds import Build
from faltung.system import background
from faltung.system.source import source_is_unchanged

_FEWEST_LAYERS = 10  # a smaller model has little to gain
_PROBE_BYTES = 64


class _NoRecipeError(Exception):
    """Its message says why not."""


def sole_part(opened: Opened) -> NativePart | None:
    """If all of the model is one large graph, in floats: tables of scales have no derivation."""
    partitions = None if opened.host else opened.partitions
    if type(partitions) is not Partitions or not partitions._general or partitions.is_provisional:
        return None
    part, *others = *partitions._general._parts, None
    if not (isinstance(part, NativePart) and part.graph and others == [None]):
        return None
    is_plain = not (part._faults or any(feed.as_sizes for feed in part.feeds))
    network = part.graph._network
    is_plain &= not any(getattr(node.op, "bytes", None) for node in network.nodes.values())
    is_large = len(network.weights) >= _FEWEST_LAYERS
    return part if is_plain and is_large and part._tensors == opened.model.outputs else None


def stand_ins(forms: Mapping[str, Form]) -> dict[str, Array]:
    """Arrays to plan for. They have no memory, so they must never be read."""
    return {
        name: np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, strides, writeable=False)
        for name, (dtype, shape, strides) in forms.items()
    }


class Recorder:
    """It is told how constants are made, from loading a model to the end of its first call."""

    def __init__(self, shelf: Shelf, files: ModelFiles) -> None:
        assert files.folder
        self.derivations = Derivations()
        self._shelf, self._pieces = shelf, files.folder.pieces

    def record(self, opened: Opened, forms: Mapping[str, Form]) -> None:
        """In the background, for a call that has been answered."""
        if (part := sole_part(opened)) and part.graph and not opened.partitions.fallback.reasons:
            instance = part.graph._instance_for(part.arguments(stand_ins(forms)))
            background.start(partial(self._keep, opened, part, instance, forms))

    def _keep(self, *call: Any) -> None:
        try:
            if refusal := code_cache.refusal():
                raise _NoRecipeError(refusal)
            recipe = self._recipe(*call)
            if source_is_unchanged():
                self._shelf.keep(recipe)
        except (_NoRecipeError, OSError, ValueError, MemoryError) as why:
            logging.getLogger("faltung.onnx").info("%s gets no recipe: %s", self._shelf.path, why)

    def _recipe(
        self, opened: Opened, part: NativePart, instance: Instance, forms: Mapping[str, Form]
    ) -> Recipe:
        shelf, pieces, target = self._shelf, list(self._pieces.values()), detected_target()
        content = ModelFiles(str(shelf.path)).content
        if digest_of([content], shelf.options) != shelf.digest:
            raise _NoRecipeError("its file has changed")
        assert part.graph
        network = part.graph._network
        graph = record_of(instance, part.arguments(stand_ins(forms)))
        with noting(self.derivations):
            graph = graph._replace(operands=noted(graph.operands, None))
        constants = [node.value for node in network.nodes.values() if node.value is not None]
        pickler = _Pickler([content, *pieces], self.derivations, constants)
        pickler.dump(Build(Image(b"", []), native_runner(target), shelf.options.threads, [graph]))
        addresses = list(map(index, pickler.kernels))
        image, offsets = bundle(addresses)
        return Recipe(
            shelf.tuning,
            list(self._pieces),
            digest_of(pieces, shelf.options),
            {name: (info.dtype, info.shape) for name, info in opened.infos().items()},
            opened.inputs(),
            opened.outputs() if opened.knows_outputs else None,
            opened.overridable(),
            opened.metadata(),
            forms,
            part.inputs,
            list(part._tensors),
            needs_of(NATIVE, target),
            image,
            [offsets[each] for each in addresses],
            pickler.file.getvalue(),
        )


class _Source(int):
    """The number of one of the model's files, or of a piece."""


class _Call:
    """It is made as the pickle loads, and only once."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call


class _Pickler(pickle.Pickler):
    """It writes no array, but where each comes from. Addresses point into the `constants`."""

    def __init__(
        self, sources: Sequence[Any], derivations: Derivations, constants: Sequence[Array]
    ) -> None:
        self.file, self.kernels = io.BytesIO(), dict[NativeFunction, int]()
        super().__init__(self.file)
        self._sources, self._derivations = sources, derivations
        self._constants = constants
        self._origins: dict[int, tuple[Any, int, Array]] = {}
        self._searched = 0  # tensors mostly come in the order of the file

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if type(value) is NativeFunction:
            return "kernel", self.kernels.setdefault(value, len(self.kernels))
        return ("source", int(value)) if type(value) is _Source else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Program:
            return Program, (value._steps, value.workspace_bytes, value._runner)
        if type(value) is Address:
            return self._pointer(value)
        if not isinstance(value, np.ndarray):
            return NotImplemented
        low, high = byte_bounds(value) if value.size else (address(value),) * 2
        memory, shift = self._origin(owner(value)) if value.size else (b"", -low)
        form = value.dtype, value.shape, value.strides
        return view_of, (memory, low + shift, high - low, address(value) - low, form)

    def _pointer(self, pointer: int) -> Any:
        """Into the memory of a constant, all of which stays alive while the pickle loads."""
        for memory in map(owner, self._constants):
            low, high = byte_bounds(memory)
            if low <= pointer < high:
                whole = getattr(self._derivations.get(id(memory)), "result", memory)
                return add, (_Call(address, whole), pointer - address(whole))
        raise _NoRecipeError("it packs something other than a constant")

    def _origin(self, memory: Array) -> tuple[Any, int]:
        """What will have these bytes, and what to add to an address to find it there."""
        if id(memory) not in self._origins:
            self._origins[id(memory)] = (*self._found(memory), memory)
        return self._origins[id(memory)][:2]

    def _found(self, memory: Array) -> tuple[Any, int]:
        derivation = self._derivations.get(id(memory))
        array = derivation.result if derivation else memory
        own = bytes_of(lambda: array)
        if not np.may_share_memory(own, array):
            raise _NoRecipeError(f"a constant of shape {array.shape} has gaps")
        if derivation and derivation.function is None:
            return own.tobytes(), -address(own)
        if derivation:
            if not _would_repeat(derivation, own):
                raise _NoRecipeError(f"a constant of shape {array.shape} was changed in place")
            return _Call(bytes_of, derivation.function, *derivation.arguments), -address(own)
        for number, piece in enumerate(self._sources[1:], 1):
            if piece is memory or (len(piece) == len(own) and np.array_equal(piece, own)):
                return _Source(number), -address(own)
        if (own.reshape(-1, memory.itemsize) == own[: memory.itemsize]).all():
            return _Call(bytes_of, np.full, memory.size, memory.flat[0]), -address(own)
        return _Source(0), self._place_of(own.data, memory) - address(own)

    def _place_of(self, wanted: memoryview, array: Array) -> int:
        content: bytes = self._sources[0]
        for start in (self._searched, 0):
            place = content.find(wanted[:_PROBE_BYTES], start)
            if place >= 0 and not content.startswith(wanted, place):
                place = content.find(wanted, place)
            if place >= 0:
                self._searched = place + len(wanted)
                return place
        raise _NoRecipeError(f"a constant of shape {array.shape} is not in its files")


def _would_repeat(derivation: Derivation, result: Array) -> bool:
    """Packing is not tried: nobody else has its result."""
    _, function, arguments = derivation
    with np.errstate(all="ignore"):
        return function is pack_by or np.array_equal(result, bytes_of(function, *arguments))
