"""Other ways to write a model, restated in the standard operators of a recent opset.

The result is still a valid model, so either runtime can take any part of it.
"""

from __future__ import annotations

from contextlib import suppress

from faltung.onnx._model import Model
from faltung.onnx._rewrites.blocked import without_blocks
from faltung.onnx._rewrites.float16 import widened
from faltung.onnx._rewrites.fused import unfused
from faltung.onnx._rewrites.old_opsets import upgraded


def rewritten(model: Model) -> Model:
    """A rewrite that meets something unexpected changes nothing, and ONNX Runtime is the judge."""
    for rewrite in (widened, upgraded, without_blocks, unfused):
        with suppress(ValueError, TypeError, LookupError):
            model = rewrite(model)
    return model
