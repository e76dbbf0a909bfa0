"""The mark of an accelerated module, and how a call of the module comes to it.

A mark refers to no module, so each copy or replica that inherits one runs as itself. A `forward` on
the instance could not do that, and hooks are moved, cleared and, after Ctrl-C, left unpaired.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from faltung.pickles import stored
from faltung.torch._convolve import serve
from faltung.torch._frozen import Snapshot
from faltung.torch._intercept import after_subclasses, intercepting, not_intercepting
from faltung.torch._private import ordinary_call, set_default_compiled_call
from faltung.torch._request import NotServedError, Settings, hand_back, job_for
from faltung.torch._stock import stock_settings
from faltung.torch._untraced import is_capturing, uncompiled

MARK = "_faltung"  # the attribute that holds it


@stored("torch.Mark")
class Mark:
    """Unless it `intercepts`, it suspends the interception of the modules around it."""

    def __init__(self, intercepts: bool, freeze: bool) -> None:
        self._intercepts = intercepts
        self._snapshot = Snapshot() if freeze else None
        self.served = False
        self.fallback: str | None = None
        self.is_on_trial = False  # a whole model, whose first call shows if anything is served
        set_default_compiled_call(_DETOUR)

    def _stored(self) -> dict[str, Any]:
        return {"intercepts": self._intercepts, "freeze": self._snapshot is not None}

    _restore = __init__

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._intercepts:
            result = not_intercepting(ordinary_call(module), args, kwargs)
        elif len(args) == 1 and not kwargs and (settings := stock_settings(module)):
            result = not_intercepting(self._call_layer, (module, *args, settings), kwargs)
        else:
            handler = partial(self._convolve, module)
            result = intercepting(handler, ordinary_call(module), args, kwargs)
        if self.is_on_trial:
            self.is_on_trial = False
            _warn_unless_served(module)
        return result

    def _call_layer(self, layer: nn.Module, image: Tensor, settings: Settings) -> Tensor:
        handler = partial(self._convolve, layer)
        return after_subclasses(handler, image, layer.weight, layer.bias, settings)

    def _convolve(
        self,
        module: nn.Module,
        image: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
    ) -> Tensor:
        try:
            job = job_for(image, weight, bias, settings)
        except NotServedError as reason:
            self.fallback = str(reason)
        else:
            self.served = True
            if self._snapshot is None:
                return serve(image, weight, bias, job)
            return serve(image, weight, bias, job, partial(self._snapshot.run, module))
        return hand_back(image, weight, bias, settings)


class _Detour:
    """The default of every module's compiled call, which a module calls if it is not None.

    It is None, as in PyTorch, without a mark and while a graph is captured, which should hold
    ordinary nodes. `Module.compile` overrides it on the instance.
    """

    @uncompiled
    def __get__(self, module: nn.Module | None, _: Any = None) -> Callable[..., Any] | None:
        mark = None if module is None else module.__dict__.get(MARK)
        return None if mark is None or is_capturing() else partial(mark.call, module)


_DETOUR = _Detour()


def mark_of(module: nn.Module) -> Mark | None:
    mark: Mark | None = vars(module).get(MARK)
    return mark


def warn_of_no_gain(reason: str, stacklevel: int) -> None:
    message = f"faltung.torch.accelerate leaves this model to PyTorch: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)


def _warn_unless_served(model: nn.Module) -> None:
    marks = list(filter(None, map(mark_of, model.modules())))
    if not any(mark.served for mark in marks):
        reasons = (mark.fallback for mark in marks if mark.fallback)
        warn_of_no_gain(next(reasons, "its first call made no convolution in Python"), stacklevel=5)
