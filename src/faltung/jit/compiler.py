"""Compiling generators into routines, once each.

A generator is a function of a `Builder` and of argument trees. `@routine` makes it a function of
its own in machine code, which every kernel that calls it with the same static arguments shares.
Code is never unloaded: LLVM leaks memory when it is, and a worker may still be running it.
A routine that an earlier process left on disk is linked from there, and not even generated.
"""

from __future__ import annotations

import ctypes
import gc
import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import llvmlite.binding as llvm
from llvmlite import ir

from faltung.jit.arguments import Signature, flatten, rebuild
from faltung.jit.builder import Builder
from faltung.jit.identity import routine_key, source_is_unchanged
from faltung.jit.integers import WORD, lift, lower
from faltung.jit.pointers import ADDRESS, Pointer
from faltung.jit.target import Target
from faltung.jit.vectors import Real
from faltung.runtime.code_cache import Routine, code_cache
from faltung.runtime.elf import relocatable
from faltung.runtime.loader import load
from faltung.system.executable import LOADS_ELF
from faltung.system.fork import no_fork

P = ParamSpec("P")
Result = TypeVar("Result", int, None)
Generator = Callable[..., int | None]

_SYMBOL = "routine"
_library_numbers = itertools.count()
_addresses: dict[tuple[Generator, Signature, Target], int] = {}
_objects: dict[tuple[bytes, Target], bytes] = {}
_compiled: Counter[Generator] = Counter()
# The routines that have a key on disk, in both directions.
_address_by_key: dict[str, int] = {}
_key_by_address: dict[int, str] = {}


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
    name, module = _callee(builder, generator, flatten(examples, [])), builder.code.module
    function = module.globals.get(name) or ir.Function(module, ir.FunctionType(WORD, []), name)
    return lift(builder.code, builder.code.ptrtoint(function, WORD))


def compile_function(generator: Generator, target: Target, *examples: object) -> int:
    """The address of a C function whose parameters are the run-time leaves of `examples`.

    It holds in this process only, so generated code must get it from `callback` instead.
    """
    return address_of(generator, flatten(examples, []), target)


def address_of(generator: Generator, signature: Signature, target: Target) -> int:
    key = generator, signature, target
    address = _addresses.get(key)
    if address is None:
        with no_fork:
            address = _addresses[key] = _addresses.get(key) or _load_or_compile(*key)
    return address


def assembly(generator: Generator, target: Target, *examples: object) -> str:
    """The code of a generator that calls no routine, for any target."""
    with no_fork:
        source, _ = _generate(generator, flatten(examples, []), target)
        return cast(str, _machine(target).emit_assembly(_prepare(source, target)))


def _callee(builder: Builder, generator: Generator, signature: Signature) -> str:
    """Callees are named by position, so callers that differ only in them share object code."""
    address = address_of(generator, signature, builder.target)
    names = {known: name for name, known in builder.callees.items()}
    name = names.get(address, _callee_name(len(names)))
    builder.callees[name] = address
    return name


def _callee_name(position: int) -> str:
    return f"callee{position}"


def _load_or_compile(generator: Generator, signature: Signature, target: Target) -> int:
    key = routine_key(generator, signature, target)
    if key and (address := _load(key)):
        return address
    with _collector_paused():
        source, callees = _generate(generator, signature, target)
    code = _emit(source, target)
    address = _link(code, list(callees.values()))
    _compiled[generator] += 1
    callee_keys = tuple(_key_by_address.get(callee, "") for callee in callees.values())
    if key and all(callee_keys) and source_is_unchanged():
        _address_by_key[key], _key_by_address[address] = address, key
        code_cache.store(key, Routine(code, callee_keys))
    return address


@contextmanager
def _collector_paused() -> Iterator[None]:
    """All of a function's instructions live until its end, so collecting meanwhile is in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _load(key: str) -> int:
    """Link a routine from disk, after its callees. If any of them is missing, this returns 0."""
    if key not in _address_by_key:
        stored = code_cache.load(key)
        if stored is None or not all(map(_load, stored.callees)):
            return 0
        address = _link(stored.code, [_address_by_key[callee] for callee in stored.callees])
        _address_by_key[key], _key_by_address[address] = address, key
    return _address_by_key[key]


def _lower_leaf(leaf: Any) -> ir.Value:
    if isinstance(leaf, Pointer | Real):
        return leaf.value
    return ir.DoubleType()(leaf) if isinstance(leaf, float) else lower(leaf)


def _generate(
    generator: Generator, signature: Signature, target: Target
) -> tuple[str, dict[str, int]]:
    types: list[ir.Type] = []
    by_kind = {int: WORD, float: ir.DoubleType(), Pointer: ADDRESS}
    rebuild(signature, lambda kind, *_: types.append(by_kind[kind]))
    function = ir.Function(ir.Module(), ir.FunctionType(WORD, types), _SYMBOL)
    function.attributes.add("nounwind")
    builder, parameters = Builder(function, target), iter(function.args)

    def parameter(kind: type, *details: Any) -> object:
        if kind is Pointer:
            return Pointer(builder.code, next(parameters), *details)
        return Real(next(parameters)) if kind is float else lift(builder.code, next(parameters))

    builder.finish(generator(builder, *rebuild(signature, parameter)))
    return str(function.module), builder.callees


def _prepare(source: str, target: Target) -> llvm.ModuleRef:
    """Only move variables to registers: generators emit the code that they want."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(_machine(target), llvm.PipelineTuningOptions(0)))
    return module


def _emit(source: str, target: Target) -> bytes:
    key = hashlib.sha256(source.encode()).digest(), target
    if key not in _objects:
        _objects[key] = _machine(target).emit_object(_prepare(source, target))
    return _objects[key]


def _link(code: bytes, callees: list[int]) -> int:
    if LOADS_ELF:
        return load(relocatable(code), {_callee_name(i): each for i, each in enumerate(callees)})
    linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for position, address in enumerate(callees):
        linker.import_symbol(_callee_name(position), address)
    library = linker.export_symbol(_SYMBOL).link(_jit(), f"faltung{next(_library_numbers)}")
    return cast(int, _immortal(library)[_SYMBOL])


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    if target.triple == llvm.get_process_triple():
        _initialize_native()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # Unless told that it is fast, LLVM splits this instruction in two, and then spills.
    features = target.features + ",+fast-dpwssd" * ("int16" in target.native_dots)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _jit() -> llvm.LLJIT:
    _initialize_native()
    # The older linker maps code and constants apart, at times beyond the reach of 32-bit offsets.
    return _immortal(llvm.create_lljit_compiler(use_jit_link=True))


def _initialize_native() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _immortal(resource: Any) -> Any:
    """Outlive the interpreter's shutdown, during which workers still run this code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource
