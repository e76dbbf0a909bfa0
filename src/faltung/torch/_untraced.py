"""Keeping Dynamo out of our own code.

Within a compiled function it traces each Python frame that is entered, also those that autograd or
the dispatcher calls. `torch.compiler.disable` would load Dynamo, which takes a second, even in a
program that compiles nothing. So the frames are marked as Dynamo marks those that it gives up on.
"""

from __future__ import annotations

import torch

from faltung.api.entries import Function, mark_entries
from faltung.torch._private import frame_callback, is_script_tracing, skip_frames


def untraced(function: Function) -> Function:
    """Dynamo compiles neither this function's frame nor any below it."""
    skip_frames(function, also_below=True)
    return function


def uncompiled(function: Function) -> Function:
    """Dynamo passes over this frame, but stays on, so that `is_capturing` can tell from there."""
    skip_frames(function, also_below=False)
    return function


@uncompiled
def is_capturing() -> bool:
    """Whether a compiler, an exporter or TorchScript is making a graph of what is called now."""
    return bool(
        torch.compiler.is_compiling() or frame_callback() is not None or is_script_tracing()
    )


mark_entries(untraced)
