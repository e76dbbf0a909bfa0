"""The backend of `torch.compile`, which PyTorch finds through its entry point.

It works on Dynamo's graph of Python calls, not on AOTAutograd's. Operations such as `interpolate`
are still whole there, what stays in PyTorch runs as it does eagerly, and autograd needs no help.
That graph has effects: writes, random numbers, changes of mode. So nothing is reordered, and a
region is an unbroken run of operations that have none.
"""

from faltung.torch._compile.pipeline import backend

__all__ = ["backend"]
