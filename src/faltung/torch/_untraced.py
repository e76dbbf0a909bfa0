"""Keeping Dynamo out of our own code.

Within a compiled function it traces each Python frame that is entered, also those that autograd or
the dispatcher calls. `torch.compiler.disable` would load Dynamo, which takes a second, even in a
program that compiles nothing. So the frames are marked as Dynamo marks those that it gives up on.
"""

from __future__ import annotations

import torch

from faltung.api.entries import Function, mark_entries

_frames = torch._C._dynamo.eval_frame
_SKIP, _DEFAULT = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT


def untraced(function: Function) -> Function:
    """Dynamo compiles neither this function's frame nor any below it."""
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(_SKIP, _SKIP))
    vars(function)["_torchdynamo_disable"] = True  # nor does it inline it
    return function


def uncompiled(function: Function) -> Function:
    """Dynamo passes over this frame, but stays on, so that `is_capturing` can tell from there."""
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(_SKIP, _DEFAULT))
    return function


@uncompiled
def is_capturing() -> bool:
    """Whether a compiler, an exporter or TorchScript is making a graph of what is called now."""
    return bool(
        torch.compiler.is_compiling()
        or _frames.get_eval_frame_callback() is not None
        or torch._C._is_tracing()
    )


mark_entries(untraced)
