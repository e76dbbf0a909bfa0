"""Recipes: what the first call of a model came to, kept in the cache folder for the next start.

A recipe has machine code and steps, and says how to make their constants from the model's own
files. With one, a session parses no model, plans nothing, and imports neither graphs nor LLVM.
"""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array, address
from faltung.onnx._files import ModelFiles, Piece
from faltung.onnx._settings import SessionOptions
from faltung.ort.interface import ModelMetadata, NodeArg
from faltung.problem.options import Options
from faltung.problem.values import lazy
from faltung.runtime.code_cache import Routine, code_cache
from faltung.runtime.loader import Image
from faltung.saved.builds import Build, LoadedGraph, Needs
from faltung.saved.compiled import base_of
from faltung.system.caches import cache_sizes
from faltung.system.environment import parse_flag, read_variable
from faltung.system.features import cpu_features, cpu_signature
from faltung.system.folders import TUNING_FILE, cache_folder
from faltung.system.source import source_digest
from faltung.system.threads import together

Form = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]  # an array's dtype, shape and strides
_PLAIN_SETTINGS = vars(SessionOptions()).keys()
_HASHED_AT_ONCE = 4 << 20  # bytes


class Recipe(NamedTuple):
    """`graph` is a pickle of a `Build`, which makes its constants as it loads."""

    tuning: object
    pieces: Sequence[Piece]
    digest: bytes  # of those
    infos: Mapping[str, tuple[Any, Any]]  # the dtype and the shape that each input is declared with
    inputs: list[NodeArg]
    outputs: list[NodeArg] | None  # if they were at hand
    overridable: list[NodeArg]
    metadata: ModelMetadata
    forms: Mapping[str, Form]  # by input
    arguments: Sequence[str]  # the inputs that the graph takes
    results: Sequence[str]  # its outputs, in the model's order
    needs: Needs
    image: Image
    kernels: Sequence[int]  # offsets into that
    graph: bytes


class Shelf:
    """The place of one model's recipe. It holds the latest."""

    def __init__(self, files: ModelFiles, settings: SessionOptions, options: Options) -> None:
        self.path, self.options = Path(files.name).absolute(), options
        self.digest, self.tuning = digest_of([files.content], options), _tuning_stamp()
        machine = cpu_signature(), sorted(cpu_features()), cache_sizes()
        variables = sorted(
            each
            for each in os.environ.items()
            if each[0].startswith("FALTUNG_") and each[0] != "FALTUNG_CACHE_DIR"
        )
        versions = np.__version__, sys.version_info[:2]
        self._facts = repr((self.digest, vars(settings), options, machine, variables, versions))

    @classmethod
    def of(cls, files: ModelFiles, settings: Any, options: Options) -> Shelf | None:
        """Only for a file: of a model that is given as bytes, nothing is ever written."""
        is_plain = type(settings) is SessionOptions and vars(settings).keys() <= _PLAIN_SETTINGS
        if not (is_plain and isinstance(files.source, str) and Path(files.source).is_file()):
            return None
        is_wanted = read_variable("FALTUNG_RECIPES", parse_flag, True)
        if settings._tensors or settings._libraries or not is_wanted:
            return None
        return cls(files, settings, options)

    def recall(self, files: ModelFiles) -> Recalled | None:
        if not (code_cache.exists and self._key and (kept := code_cache.load(self._key))):
            return None
        recipe: Recipe = pickle.loads(kept.code)
        if recipe.tuning != self.tuning or recipe.needs.objection():
            return None
        assert files.folder
        with suppress(ValueError):  # which loading the model will raise again
            pieces = list(map(files.folder.read, recipe.pieces))
            if digest_of(pieces, self.options) == recipe.digest:
                return Recalled(recipe, [files.content, *pieces], self.options)
        return None

    def keep(self, recipe: Recipe) -> None:
        if self._key:
            code_cache.store(self._key, Routine(pickle.dumps(recipe), ()))

    @lazy
    def _key(self) -> str | None:
        source = source_digest()
        return source and hashlib.sha256(f"{source} {self._facts}".encode()).hexdigest()


class Recalled:
    """A recipe, and the bytes of the model that it has been checked against."""

    def __init__(self, recipe: Recipe, sources: Sequence[Any], options: Options) -> None:
        self.recipe, self.has_answered = recipe, False
        self._sources, self._options = sources, options

    def serves(self, names: Any, feed: Any) -> bool:
        is_whole = names is None or (type(names) is list and names in ([], self.recipe.results))
        return is_whole and forms_of(feed) == self.recipe.forms

    def run(self, feed: Mapping[str, Array]) -> list[Array]:
        self.has_answered = True
        return self._graph([feed[name] for name in self.recipe.arguments])

    @lazy
    def _graph(self) -> LoadedGraph:
        recipe, base = self.recipe, base_of(self.recipe.image)
        known = {"source": self._sources, "kernel": [base + each for each in recipe.kernels]}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: tuple[str, int]) -> Any:
                return known[reference[0]][reference[1]]

        with np.errstate(all="ignore"):
            build: Build = Unpickler(io.BytesIO(recipe.graph)).load()
        return LoadedGraph(build, build.graphs[0], 0, self._options)


def forms_of(feed: Any) -> dict[str, Form] | None:
    """None unless kernels can read all of it as it is."""
    if type(feed) is not dict:
        return None
    if all(type(x) is np.ndarray and x.flags.aligned and x.dtype.isnative for x in feed.values()):
        return {name: (x.dtype, x.shape, x.strides) for name, x in feed.items()}
    return None


def digest_of(contents: Sequence[Any], options: Options) -> bytes:
    parts = [
        memoryview(content)[start : start + _HASHED_AT_ONCE]
        for content in contents
        for start in range(0, len(content), _HASHED_AT_ONCE)
    ]
    digests, waiting = dict[int, bytes](), iter(list(enumerate(parts)))

    def work() -> None:
        for place, part in waiting:
            digests[place] = hashlib.sha256(part).digest()

    together(work, min(options.threads, sum(map(len, contents)) // _HASHED_AT_ONCE))
    return hashlib.sha256(b"".join(digests[place] for place in range(len(parts)))).digest()


# What a recipe's pickle calls.


def view_of(memory: Any, first: int, span: int, start: int, form: Form) -> Array:
    """The array at `start`, within `span` bytes from the `first`. They are copied if unaligned."""
    dtype, shape, strides = form
    own = np.frombuffer(memory, np.uint8, span, first)
    own = own.copy() if (address(own) + start) % dtype.alignment else own
    return np.ndarray(shape, dtype, own, start, strides)


def bytes_of(function: Any, *arguments: Any) -> Array:
    """Those of its result, in the order of memory."""
    return np.asarray(function(*arguments)).ravel("K").view(np.uint8)


def _tuning_stamp() -> object:
    """Plans follow the tuning database."""
    with suppress(OSError):
        status = (cache_folder() / TUNING_FILE).stat()
        return status.st_size, status.st_mtime_ns
    return None
