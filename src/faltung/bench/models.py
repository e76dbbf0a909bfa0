"""An ONNX model and its inputs, from the words of a command. Only `load_model` loads onnx."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.bench.errors import BenchError, UsageError
from faltung.system.files import refuse_device
from faltung.system.memory import check_memory

if TYPE_CHECKING:
    from faltung.onnx import InferenceSession

_SHAPE = re.compile(r"[0-9]{1,9}(x[0-9]{1,9})*")


@dataclass(frozen=True)
class LoadedModel:
    """A model that has run once."""

    path: str
    session: "InferenceSession"
    feeds: dict[str, Any]
    outputs: dict[str, Any]
    content: str | bytes  # What the session was made from.
    is_quantized: bool
    original: "InferenceSession | None"  # In floating point, if it was quantised here.


def names_model(words: Sequence[str]) -> bool:
    return words[0].lower().endswith(".onnx")


def load_model(
    words: Sequence[str], batch: int | None = None, dtype: str | None = None, invents: bool = True
) -> LoadedModel:
    """The words are a path and then inputs. If it `invents`, those left out are random.

    A `dtype` of int8 quantises it for those inputs. Any other leaves it as it is.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read if that library loads.
    path, *inputs = words
    with _usage_errors():
        from faltung.onnx import InferenceSession  # First, since it says what to install.

        # isort: split
        from faltung.bench.quantizing import is_quantized, quantize

        session, original = InferenceSession(path), None
        feeds = _feeds(session._inputs, inputs, batch, invents)
        content: str | bytes = path
        if not (quantized := is_quantized(session)) and dtype == "int8":
            content, quantized = quantize(path, feeds), True
            session, original = InferenceSession(content), session
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, feeds), strict=True))
        return LoadedModel(path, session, feeds, outputs, content, quantized, original)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None
    except (ValueError, TypeError, ImportError) as error:
        raise UsageError(str(error)) from None
    except MemoryError as error:
        raise BenchError(f"out of memory: {error}") from None


def _feeds(
    declared: dict[str, Any], words: Sequence[str], batch: int | None, invents: bool
) -> dict[str, Any]:
    """Words that name no input take those that are left, in the model's order."""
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
        given[name] = _stated_shape(name, declared[name].shape, batch)
    generator = np.random.default_rng(0)
    return {
        name: _invented(name, value, declared[name].dtype, generator)
        if isinstance(value, tuple)
        else value
        for name, value in given.items()
    }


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
