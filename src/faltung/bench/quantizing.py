"""A float model in int8, as ONNX Runtime's `quantize_static` writes it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

_PER_CHANNEL_OPSET = 13


def quantize(path: str, feeds: dict[str, Any]) -> bytes:
    """In QDQ form, with uint8 tensors calibrated on these inputs and int8 weights by channel."""
    import onnx  # It takes longer than a model takes to run.

    try:
        from onnxruntime import quantization
    except ImportError as error:
        raise ImportError(
            f"quantising a model needs onnxruntime and sympy ({error}): "
            "pip install onnxruntime sympy, or give a model that is quantised already"
        ) from None

    samples = iter([feeds])
    with TemporaryDirectory() as folder, _without_advice():
        source, folded, result = (Path(folder, f"{n}.onnx") for n in ("float", "folded", "int8"))
        try:
            onnx.save(_modern(path), source)  # given a message, it fails on constant shapes
            quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
            quantization.quantize_static(
                folded,
                result,
                SimpleNamespace(get_next=lambda: next(samples, None)),
                quant_format=quantization.QuantFormat.QDQ,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                per_channel=True,
            )
        except Exception as error:  # Its errors have no common base.
            raise ValueError(f"{path}: ONNX Runtime cannot quantise it: {error}") from None
        return result.read_bytes()


def _modern(path: str) -> Any:
    import onnx

    model = onnx.load(path)
    if any(not o.domain and o.version < _PER_CHANNEL_OPSET for o in model.opset_import):
        return onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    return model


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser logs to the root logger, and would install a handler there if it had none."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
