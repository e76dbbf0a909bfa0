"""Frozen dataclasses that cost next to nothing to define.

The standard decorator compiles six methods for each class, which was half of the time to import the
engine. This one compiles only `__init__`, at the first instance. The result is still a dataclass.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataclasses import dataclass as dataclass
else:

    def dataclass(kind=None, /, **settings):
        """As the standard one. A frozen class has no `__post_init__` and no default factories."""
        if kind is None and settings.pop("frozen", False):
            return partial(_frozen, **settings)
        return dataclasses.dataclass(kind, **settings)


def _frozen(kind: Any, eq: bool = True, kw_only: bool = False) -> Any:
    kind.__doc__ = kind.__doc__ or kind.__name__  # or else one is made, slowly, from its signature
    inherits = dataclasses.is_dataclass(kind)  # and so must be declared as frozen as its base
    dataclasses.dataclass(kind, init=False, repr=False, eq=False, frozen=inherits, kw_only=kw_only)
    kind.__dataclass_params__.frozen = True
    names = [field.name for field in dataclasses.fields(kind)]
    values = attrgetter("__class__", *names)

    def first_init(self: Any, /, *arguments: Any, **keywords: Any) -> None:
        kind.__init__ = _compiled_init(kind)
        kind.__init__(self, *arguments, **keywords)

    def equals(self: Any, other: Any) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    def show(self: Any) -> str:
        shown = ", ".join([f"{name}={getattr(self, name)!r}" for name in names])
        return f"{type(self).__qualname__}({shown})"

    methods: dict[str, Any] = {"__init__": first_init, "__repr__": show}
    methods |= {"__setattr__": _refuse, "__delattr__": _refuse}
    if eq:
        methods |= {"__eq__": equals, "__hash__": lambda self: hash(values(self))}
    for name in methods.keys() - vars(kind).keys():
        setattr(kind, name, methods[name])
    return kind


def _compiled_init(kind: Any) -> Callable[..., None]:
    fields = dataclasses.fields(kind)
    assert not hasattr(kind, "__post_init__")
    scope = {each.name: each.default for each in fields if each.default is not dataclasses.MISSING}
    positional, named = (
        [
            each.name + f"={each.name}" * (each.name in scope)
            for each in fields
            if each.kw_only == only
        ]
        for only in (False, True)
    )
    parameters = ", ".join(["_self", *positional, *["*"] * bool(named), *named])
    stores = "".join(f"; _vars[{each.name!r}] = {each.name}" for each in fields)
    exec(f"def __init__({parameters}): _vars = _self.__dict__{stores}", scope)
    scope["__init__"].__qualname__ = f"{kind.__qualname__}.__init__"
    return scope["__init__"]  # type: ignore[no-any-return]


def _refuse(_: Any, name: str, *value: Any) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot change field {name!r}")
