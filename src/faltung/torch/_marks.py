"""The mark of an accelerated module, and how a call of the module comes to it.

A mark refers to no module, so each copy or replica that inherits one runs as itself. A `forward` on
the instance could not do that, and hooks are moved, cleared and, after Ctrl-C, left unpaired.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor, nn

from faltung.pickles import stored
from faltung.problem.options import current_options
from faltung.torch._convolve import serve
from faltung.torch._engine import compute
from faltung.torch._frozen import Snapshot
from faltung.torch._intercept import after_subclasses, intercepting, not_intercepting
from faltung.torch._private import (
    count_hooks,
    has_function_mode,
    ordinary_call,
    set_default_compiled_call,
)
from faltung.torch._request import Settings, hand_back
from faltung.torch._rival import PYTORCH_IS_FASTER, insists_on_faltung
from faltung.torch._routes import Routes
from faltung.torch._stock import mentions_convolution, stock_settings
from faltung.torch._untraced import is_capturing, uncompiled

MARK = "_faltung"  # the attribute that holds it
_MOST_STATES = 8


@stored("torch.Mark")
class Mark:
    """Unless it `intercepts`, it suspends the interception of the modules around it."""

    def __init__(self, intercepts: bool, freeze: bool) -> None:
        self._intercepts = intercepts
        self._snapshot = Snapshot() if freeze else None
        self._routes = Routes(packed=freeze)
        self._is_quiet: dict[Hashable, bool] = {}  # by state, while the module has not convolved
        self.served = False
        self.fallback: str | None = None
        self.is_on_trial = False  # a whole model, whose first call shows if anything is served
        set_default_compiled_call(_DETOUR)

    def _stored(self) -> dict[str, Any]:
        return {"intercepts": self._intercepts, "freeze": self._snapshot is not None}

    _restore = __init__

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.stands_aside(module):
            result = not_intercepting(ordinary_call(module), args, kwargs)
        elif len(args) == 1 and not kwargs and (settings := stock_settings(module)):
            result = not_intercepting(self._call_layer, (module, *args, settings), kwargs)
        else:
            handler = partial(self._convolve, module)
            result = intercepting(handler, ordinary_call(module), args, kwargs)
            self._note_quiet(module)
        if self.is_on_trial:
            self.is_on_trial = False
            _warn_unless_served(module)
        return result

    def stands_aside(self, module: nn.Module) -> bool:
        """Interception slows every operation, so it ends for a module that has no use for it."""
        if not self._is_quiet:
            return not self._intercepts
        is_quiet = self._is_quiet.get(_state_of(module), False)
        return is_quiet and not insists_on_faltung(current_options())

    def _note_quiet(self, module: nn.Module) -> None:
        if self.served or self.fallback is not None:
            self._is_quiet = {}
        elif (state := _state_of(module)) not in self._is_quiet:
            recent = list(self._is_quiet.items())[1 - _MOST_STATES :]
            self._is_quiet = dict([*recent, (state, not mentions_convolution(module))])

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
        job, reason, is_direct = self._routes.find(image, weight, bias, settings)
        if job is None:
            self.fallback = reason
            return hand_back(image, weight, bias, settings)
        self.served = True
        if self._snapshot is not None:
            return serve(image, weight, bias, job, partial(self._snapshot.run, module))
        return (compute if is_direct else serve)(image, weight, bias, job)


class _Detour:
    """The default of every module's compiled call, which a module calls if it is not None.

    It is None, as in PyTorch, without a mark and while a graph is captured, which should hold
    ordinary nodes. `Module.compile` overrides it on the instance.
    """

    @uncompiled
    def __get__(self, module: nn.Module | None, _: Any = None) -> Callable[..., Any] | None:
        mark = None if module is None else module.__dict__.get(MARK)
        if mark is None or is_capturing():
            return None
        is_idle = not (mark.is_on_trial or has_function_mode()) and mark.stands_aside(module)
        return None if is_idle else partial(mark.call, module)


_DETOUR = _Detour()


def _state_of(module: nn.Module) -> Hashable:
    """What decides, with its arguments, which code a call runs. It refers to no module."""
    forward = module.forward
    return id(getattr(forward, "__func__", forward)), module.training, count_hooks(module)


def mark_of(module: nn.Module) -> Mark | None:
    mark: Mark | None = vars(module).get(MARK)
    return mark


def warn_of_no_gain(reason: str, stacklevel: int) -> None:
    message = f"faltung.torch.accelerate leaves this model to PyTorch: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)


def _warn_unless_served(model: nn.Module) -> None:
    marks = list(filter(None, map(mark_of, model.modules())))
    if not any(mark.served or mark.fallback == PYTORCH_IS_FASTER for mark in marks):
        reasons = (mark.fallback for mark in marks if mark.fallback)
        warn_of_no_gain(next(reasons, "its first call made no convolution in Python"), stacklevel=5)
