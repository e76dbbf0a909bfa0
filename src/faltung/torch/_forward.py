"""Loading the accelerated models that release 0.1.0 pickled, which had these as their `forward`."""

from __future__ import annotations

from functools import partial
from typing import Any

from faltung.torch._marks import MARK, Mark


class Forward:
    def __setstate__(self, state: dict[str, Any]) -> None:
        module, replaced = state["module"], state["replaced"]
        self._original = replaced or partial(type(module).forward, module)
        mark = Mark(not isinstance(self, PassiveForward), freeze=state["snapshot"] is not None)

        def migrate(attributes: dict[str, Any]) -> None:
            attributes[MARK] = mark
            if attributes.get("forward") is self:
                del attributes["forward"]
                attributes |= {} if replaced is None else {"forward": replaced}

        def fill(attributes: dict[str, Any]) -> None:
            del vars(module)["__setstate__"]
            migrate(attributes)
            module.__setstate__(attributes)

        if "_parameters" in vars(module):
            migrate(vars(module))
        else:  # pickle fills the module after this, and asks the instance for the method
            vars(module)["__setstate__"] = fill

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Another library may have wrapped it in turn."""
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._original,)


class LayerForward(Forward):
    pass


class PassiveForward(Forward):
    pass
