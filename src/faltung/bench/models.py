"""An ONNX or a saved model and its inputs, from the words of a command."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

import faltung
from faltung.bench.errors import BenchError, UsageError
from faltung.problem.dtypes import FLOATS
from faltung.problem.values import lazy
from faltung.saved.container import is_saved
from faltung.system.files import refuse_device
from faltung.system.memory import check_memory

_INTEGER_OPERATORS = {"DequantizeLinear", "QLinearConv", "ConvInteger"}
_SHAPE = re.compile(r"[0-9]{1,9}(x[0-9]{1,9})*")


@dataclass(frozen=True)
class LoadedModel:
    """A model that has run once."""

    path: str
    session: Any  # Or a saved model.
    feeds: dict[str, Any]
    outputs: dict[str, Any]
    content: str | bytes | None  # The ONNX model that the session was made from.
    original: Any  # The session in floating point, if it was quantised here.

    @property
    def is_saved(self) -> bool:
        return self.content is None

    @property
    def is_quantized(self) -> bool:
        return _is_quantized(self.session)

    @property
    def is_native(self) -> bool:
        """Whether nothing runs on ONNX Runtime."""
        return (self.is_saved and self.session._is_graph) or bool(self.session.report().is_native)

    @lazy
    def graphs(self) -> list[Any]:
        """Compiled for the feeds. A saved model has no nodes, so its portable graph stands in."""
        session = self.session._portable if self.is_saved else self.session
        if isinstance(session, faltung.CompiledGraph):
            session(**self.feeds)
            return [session]
        if self.is_saved:
            session.run(None, self.feeds)
        return list(session.report().graphs)

    @lazy
    def onnx_model(self) -> str | bytes | None:
        """For other engines. A saved graph has none."""
        if not self.is_saved or isinstance(
            session := self.session._portable, faltung.CompiledGraph
        ):
            return self.content
        from faltung.onnx._host_session import whole_model

        return whole_model(session._opened.model)


def names_model(words: Sequence[str]) -> bool:
    return words[0].lower().endswith(".onnx") or is_saved(words[0])


def open_model(path: str) -> Any:
    """A session, or a saved model."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read if that library loads.
    return faltung.load(path) if is_saved(path) else faltung.onnx.InferenceSession(path)


def load_model(
    words: Sequence[str], batch: int | None = None, dtype: str | None = None, invents: bool = True
) -> LoadedModel:
    """The words are a path and then inputs. If it `invents`, those left out are random.

    A `dtype` of int8 quantises it for those inputs. Any other leaves it as it is.
    """
    path, *inputs = words
    with usage_errors():
        session, original = open_model(path), None
        feeds = read_feeds(session, inputs, batch, invents)
        content: str | bytes | None = None if is_saved(path) else path
        if dtype == "int8" and not _is_quantized(session):
            if content is None:
                raise ValueError(f"{path} is compiled already, so it cannot be quantised")
            from faltung.bench.quantizing import quantize

            content = quantize(path, feeds)
            session, original = type(session)(content), session
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, feeds), strict=True))
        return LoadedModel(path, session, feeds, outputs, content, original)


def _is_quantized(session: Any) -> bool:
    if isinstance(session, faltung.SavedModel):
        session = session._portable
    if isinstance(session, faltung.CompiledGraph):
        return any(getattr(node.op, "bytes", None) for node in session._network.nodes.values())
    nodes = () if session._opened.host else session._opened.model.nodes
    return any(node.proto.op_type in _INTEGER_OPERATORS for node in nodes)


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    except (ValueError, TypeError, ImportError) as error:
        raise UsageError(str(error)) from None
    except MemoryError as error:
        raise BenchError(f"out of memory: {error}") from None


def saved_calls(session: Any) -> list[dict[str, Any]]:
    return session._manifest["calls"] if isinstance(session, faltung.SavedModel) else []


def read_feeds(
    session: Any, words: Sequence[str], batch: int | None, invents: bool, call: int = 0
) -> dict[str, Any]:
    """Words that name no input take those that are left, in the model's order.

    What is invented for a saved model has the shape of this one of its calls.
    """
    declared: dict[str, Any] = session._inputs
    saved = calls[call] if (calls := saved_calls(session)) and batch is None else {}
    given: dict[str, Any] = {}
    unnamed = []
    for word in words:
        name, equals, source = word.partition("=")
        if not equals or os.path.exists(word):  # noqa: PTH110
            name, source = "", word
        value = _read(source)
        if isinstance(value, dict):
            given |= value
        elif name:
            given[name] = value
        else:
            unnamed.append(value)
    left = [name for name in declared if name not in given]
    if len(unnamed) > len(left) or given.keys() - declared.keys():
        raise ValueError(f"the model takes the inputs {list(declared)}, got {' '.join(words)}")
    given |= zip(left, unnamed, strict=False)
    for name in left[len(unnamed) :]:
        if not invents:
            raise ValueError(f"input {name!r} is missing; give it as {name}=FILE.npy")
        shape = saved[name][1] if name in saved else declared[name][1]
        given[name] = _stated_shape(name, shape, batch)
    generator = np.random.default_rng(0)
    return {
        name: _invented(name, value, declared[name][0], generator)
        if isinstance(value, tuple)
        else _narrowed(value, declared[name][0])
        for name, value in given.items()
    }


def _narrowed(array: Any, dtype: Any) -> Any:
    """NumPy makes float64 unless it is told otherwise."""
    is_wide = array.dtype.kind == "f" and array.dtype.itemsize == 8
    wants_floats = dtype is not None and dtype.name in FLOATS
    return array.astype(dtype, copy=False) if is_wide and wants_floats else array


def _read(source: str) -> Any:
    """An array, the arrays of an archive by name, or a shape."""
    if _SHAPE.fullmatch(source):
        return tuple(map(int, source.split("x")))
    refuse_device(path := Path(source))
    check_memory(path.stat().st_size, source)
    with path.open("rb") as file:
        try:
            content = np.load(file)
            if isinstance(content, np.ndarray):
                return content
            check_memory(sum(member.file_size for member in content.zip.infolist()), source)
            return dict(content)
        except MemoryError:
            raise
        except Exception:  # Those of the header's parser and of the archive have no common base.
            raise ValueError(f"{source} is not a whole .npy or .npz file of numbers") from None


def _stated_shape(name: str, shape: Any, batch: int | None) -> tuple[int, ...]:
    if shape is None or not all(isinstance(size, int) for size in shape[1:]):
        raise ValueError(
            f"input {name!r} has shape {shape}; give it as {name}=FILE.npy, "
            f"or by a shape such as {name}=1x3x224x224"
        )
    if shape and isinstance(shape[0], int) and batch not in (None, shape[0]):
        raise ValueError(f"input {name!r} has shape {shape}, so --batch cannot be {batch}")
    return tuple(size if isinstance(size, int) else batch or 1 for size in shape)


def _invented(name: str, shape: tuple[int, ...], dtype: Any, generator: Any) -> Any:
    if dtype is None or dtype.kind != "f":  # Integers mean something: indices, lengths.
        raise ValueError(f"input {name!r} is not of floats, so give it as {name}=FILE.npy")
    check_memory(prod(shape) * (8 + dtype.itemsize), f"input {name!r}")
    return generator.standard_normal(shape).astype(dtype)
