"""Compiling generators into routines, once each.

A generator is a function of a `Builder` and of argument trees. `@routine` makes it a function of
its own in machine code, which every kernel that calls it with the same static arguments shares.
A routine that an earlier process left on disk is linked from there, and not even generated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from faltung.jit import ir
from faltung.jit.arguments import Signature, flatten, rebuild
from faltung.jit.builder import Builder
from faltung.jit.identity import routine_key
from faltung.jit.integers import lift, lower
from faltung.jit.ir import WORD
from faltung.jit.native import NativeFunction, callee_name
from faltung.jit.pointers import Pointer
from faltung.jit.target import Target
from faltung.jit.vectors import Real
from faltung.runtime.code_cache import code_cache
from faltung.system.fork import no_fork

P = ParamSpec("P")
Result = TypeVar("Result", int, None)
Generator = Callable[..., int | None]

_functions: dict[tuple[Generator, Signature, Target], NativeFunction] = {}
_by_key: dict[str, NativeFunction] = {}  # those that have a name on disk
_compiled: Counter[Generator] = Counter()


def specialisations(generator: Generator) -> int:
    """How many forms of a generator this process has compiled, rather than found on disk."""
    return _compiled[generator]


def routine(
    generator: Callable[Concatenate[Builder, P], Result],
) -> Callable[Concatenate[Builder, P], Result]:
    """Call the generator's code instead of inlining it. Arguments are positional."""

    @wraps(generator)
    def call(builder: Builder, /, *arguments: P.args, **_: P.kwargs) -> Result:
        leaves: list[Any] = []
        name = _callee(builder, generator, flatten(arguments, leaves))
        result = builder.code.external(name, WORD, *map(_lower_leaf, leaves))
        word: Any = lift(builder.code, result)
        return word  # type: ignore[no-any-return]

    return call


def callback(builder: Builder, generator: Generator, *examples: object) -> int:
    """`compile_function` from within a generator. The linker supplies the address."""
    function = builder.code.declared(_callee(builder, generator, flatten(examples, [])), WORD)
    return lift(builder.code, builder.code.ptrtoint(function, WORD))


def compile_function(generator: Generator, target: Target, *examples: object) -> int:
    """The address of a C function whose parameters are the run-time leaves of `examples`.

    It holds in this process only, so generated code must get it from `callback` instead.
    """
    return int(function_of(generator, flatten(examples, []), target))


def function_of(generator: Generator, signature: Signature, target: Target) -> NativeFunction:
    key = generator, signature, target
    function = _functions.get(key)
    if function is None:
        with no_fork:
            function = _functions[key] = _functions.get(key) or _load_or_compile(*key)
    return function


def assembly(generator: Generator, target: Target, *examples: object) -> str:
    """The code of a generator that calls no routine, for any target."""
    with no_fork:
        from faltung.jit.llvm import assembly_of

        return assembly_of(_generate(generator, flatten(examples, []), target)[0], target)


def _callee(builder: Builder, generator: Generator, signature: Signature) -> str:
    """Callees are named by position, so callers that differ only in them share object code."""
    function = function_of(generator, signature, builder.target)
    return builder.callees.setdefault(function, callee_name(len(builder.callees)))


def _load_or_compile(generator: Generator, signature: Signature, target: Target) -> NativeFunction:
    name = cache(lambda: routine_key(generator, signature, target) or "")
    key = name() if code_cache.exists else ""
    if key and (stored := _load(key, target)):
        return stored
    function = NativeFunction(*_generate(generator, signature, target), target, name)
    _compiled[generator] += 1
    if key and function.key:
        _by_key[key] = function
    return function


def _load(key: str, target: Target) -> NativeFunction | None:
    """A routine from disk, unless it or any of its callees is missing."""
    if key not in _by_key:
        stored = code_cache.load(key)
        if stored is None or not all(_load(callee, target) for callee in stored.callees):
            return None
        callees = [_by_key[callee] for callee in stored.callees]
        _by_key[key] = NativeFunction(stored.code, callees, target, lambda: key)
    return _by_key[key]


def _lower_leaf(leaf: Any) -> ir.Value:
    if isinstance(leaf, Pointer | Real):
        return leaf.value
    return ir.DOUBLE(leaf) if isinstance(leaf, float) else lower(leaf)


def _generate(
    generator: Generator, signature: Signature, target: Target
) -> tuple[str, list[NativeFunction]]:
    builder = Builder(target)
    code = builder.code

    def parameter(kind: type, *details: Any) -> object:
        if kind is Pointer:
            return Pointer(code, code.parameter(ir.ADDRESS), *details)
        return (
            Real(code.parameter(ir.DOUBLE)) if kind is float else lift(code, code.parameter(WORD))
        )

    builder.finish(generator(builder, *rebuild(signature, parameter)))
    return str(code), list(builder.callees)
