"""What stands in for a module's `forward`. These are objects since closures cannot be pickled."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from faltung.torch._convolve import hand_back, serve
from faltung.torch._frozen import Snapshot
from faltung.torch._intercept import intercepting, not_intercepting
from faltung.torch._request import NotServedError, Settings, job_for


class Forward:
    """Runs the module's own code, and catches its convolutions."""

    def __init__(self, module: nn.Module, freeze: bool) -> None:
        self.module = module
        self.snapshot = Snapshot(module) if freeze else None
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        self.served = False
        self.fallback: str | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What `inspect.signature` follows, and with it the exporters."""
        return self.replaced or MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads it for a file name."""
        code: CodeType = type(self.module).forward.__code__
        return code

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or torch._C._is_tracing():  # a graph should hold ordinary nodes
            return self._original(*args, **kwargs)
        return self._eagerly(args, kwargs)

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return intercepting(self._convolve, self._original, args, kwargs)

    def _original(self, /, *args: Any, **kwargs: Any) -> Any:
        """Looked up at each call, since lazy and parametrized modules change their class."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _convolve(
        self, image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
    ) -> Tensor:
        try:
            job = job_for(image, weight, bias, settings)
        except NotServedError as reason:
            self.fallback = str(reason)
        else:
            self.served = True
            if self.snapshot is not None and self.snapshot.covers(weight, bias):
                return serve(image, weight, bias, job, self.snapshot.run)
            return serve(image, weight, bias, job)
        return hand_back(image, weight, bias, settings)


class LayerForward(Forward):
    """A short cut for PyTorch's own Conv1d, Conv2d and Conv3d, whose one call is known."""

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.module.padding_mode != "zeros":
            return super()._eagerly(args, kwargs)
        return not_intercepting(self._layer, args, kwargs)

    def _layer(self, input: Tensor) -> Tensor:
        layer = self.module
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        settings = Settings(len(layer.kernel_size), False, *geometry)
        return self._convolve(input, layer.weight, layer.bias, settings)


class PassiveForward(Forward):
    """For a module that makes no convolution itself, and is better off without interception."""

    def _eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return not_intercepting(self._original, args, kwargs)
