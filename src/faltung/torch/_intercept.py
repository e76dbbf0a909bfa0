"""Catching the convolutions that a module's own code makes, however it spells them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from faltung.torch._private import current_function_mode, pop_function_mode, push_function_mode
from faltung.torch._request import ORDINARY, TENSOR_TYPES, TRANSPOSED, Settings, hand_back

Arguments = tuple[Tensor, Tensor, Tensor | None, Settings]
Handler = Callable[[Tensor, Tensor, Tensor | None, Settings], Tensor]
_PLAIN_TYPES = TENSOR_TYPES | {type(None)}


def intercepting(handler: Handler, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function, and let the handler compute its convolutions on this thread."""
    mode = current_function_mode()
    if type(mode) is not _Interceptor:
        with _Interceptor(handler):
            return function(*args, **kwargs)
    # Every operation visits every mode on the stack, so nested modules share one.
    outer, mode.handler = mode.handler, handler
    try:
        return function(*args, **kwargs)
    finally:
        mode.handler = outer


def not_intercepting(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function as if no enclosing call were intercepting."""
    if type(current_function_mode()) is not _Interceptor:
        return function(*args, **kwargs)
    mode = pop_function_mode()
    try:
        return function(*args, **kwargs)
    finally:
        push_function_mode(mode)


def after_subclasses(
    handler: Handler, image: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    """Call the handler. A subclass first sees PyTorch's function, as it would without us."""
    if _PLAIN_TYPES.issuperset((type(image), type(weight), type(bias))):
        return handler(image, weight, bias, settings)
    return intercepting(handler, hand_back, (image, weight, bias, settings), {})


class _Interceptor(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        bind = None if is_dynamo_compiling() else BINDERS.get(function)
        if bind is None:
            return function(*args, **kwargs) if kwargs else function(*args)
        if types:  # a subclass goes first. If it has only metadata to keep, it calls this again
            return NotImplemented
        return self.handler(*bind(*args, **kwargs or {}))


def _bind_ordinary(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Arguments:
    return input, weight, bias, Settings(rank, False, stride, padding, dilation, groups)


def _bind_transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Arguments:
    settings = Settings(rank, True, stride, padding, dilation, groups, output_padding)
    return input, weight, bias, settings


BINDERS = {function: partial(_bind_ordinary, rank) for rank, function in ORDINARY.items()} | {
    function: partial(_bind_transposed, rank) for rank, function in TRANSPOSED.items()
}
