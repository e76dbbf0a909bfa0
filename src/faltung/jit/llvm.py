"""From the text of a function to object code, on other threads while Python writes the next.

This module loads LLVM, so only those who must compile import it.
"""

from __future__ import annotations

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from faltung.jit.conventions import conventions
from faltung.jit.target import Target
from faltung.problem.options import current_options
from faltung.system.cores import unbound
from faltung.system.fork import delaying_forks
from faltung.system.memory import release_pages_of

_MOST_HELPERS = 6  # Python cannot keep more of them busy
_BACKLOG = 6  # for each thread: a module that waits holds about a megabyte
# Without the lock that llvmlite takes around every call. LLVM needs none, as long as each thread
# has a context and a machine of its own.
_emit_to_memory = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
_waiting: deque[Emission] = deque()
_emitted: deque[Emission] = deque()
_idle_contexts: list[llvm.ContextRef] = []
_helpers: list[threading.Thread] = []
_idle_machines: defaultdict[tuple[Target, bool], list[llvm.TargetMachine]] = defaultdict(list)

release_pages_of("/libllvmlite.so")  # 20 MB of them served only to load it


class Emission:
    """Object code in the making. Make it, and ask for its `code`, under `no_fork`.

    A `draft` takes a seventh of the time, and runs two or three times as long. It has the same
    instructions for all arithmetic, since nothing is ever contracted or reordered.
    """

    def __init__(self, source: str, target: Target, draft: bool = False) -> None:
        self._kind, self._lock = (target, draft), threading.Lock()
        while _emitted:  # which frees their modules
            _emitted.popleft()._collect()
        self._context = _idle_contexts.pop() if _idle_contexts else _immortal(llvm.create_context())
        self._module: llvm.ModuleRef | None = _prepared(source, self._context, target, draft)
        self._buffer: Any = None
        self._code = b""
        threads = min(current_options().threads, 1 + _MOST_HELPERS)
        _waiting.append(self)
        _call_for_help(threads - 1)
        while len(_waiting) > _BACKLOG * threads:
            _emit_next()

    @property
    def code(self) -> bytes:
        """While another thread emits it, this one emits what else is waiting."""
        while self._lock.locked() and _emit_next():
            pass
        self.emit()
        self._collect()
        return self._code

    def emit(self) -> None:
        """It makes a single call into LLVM, since a helper must wait for the GIL after each."""
        with self._lock:
            if self._buffer is None:
                with _machine(*self._kind) as machine:
                    message = ctypes.c_char_p()
                    buffer = _emit_to_memory(machine, self._module, True, ctypes.byref(message))
                if not buffer:
                    raise RuntimeError(f"LLVM cannot emit code: {message.value!r}")
                self._buffer = buffer
                _emitted.append(self)

    def _collect(self) -> None:
        if (module := self._module) is not None:
            start = ffi.lib.LLVMPY_GetBufferStart(self._buffer)
            self._code = ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(self._buffer))
            self._module = None
            ffi.lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
            module.close()
            _idle_contexts.append(self._context)


def assembly_of(source: str, target: Target) -> str:
    with _machine(target, False) as machine:
        return cast(str, machine.emit_assembly(_prepared(source, None, target, False)))


def _call_for_help(wanted: int) -> None:
    """Helpers end when nothing waits. Without any, the thread that needs the code emits it."""
    _helpers[:] = [helper for helper in _helpers if helper.is_alive()]
    if len(_helpers) < wanted:
        # The process must not end, and destroy LLVM's statics, while one is at work.
        helper = threading.Thread(target=_help, name="faltung compiler", daemon=False)
        with suppress(RuntimeError), unbound():  # at a limit on threads, or as Python exits
            helper.start()
            _helpers.append(helper)


def _help() -> None:
    while _waiting:
        with delaying_forks():
            _emit_next()


def _emit_next() -> bool:
    try:
        emission = _waiting.popleft()
    except IndexError:
        return False
    if not emission._lock.locked():
        emission.emit()
    return True


def _prepared(
    source: str, context: llvm.ContextRef | None, target: Target, draft: bool
) -> llvm.ModuleRef:
    """Only move variables to registers: generators emit the code that they want."""
    module = llvm.parse_assembly(source, context)
    module.triple, module.data_layout = conventions(target).triple, _data_layout(target, draft)
    if not draft:
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        with _machine(target, draft) as machine:
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(0)))
    return module


@cache
def _data_layout(target: Target, draft: bool) -> str:
    with _machine(target, draft) as machine:
        return str(machine.target_data)


@contextmanager
def _machine(target: Target, draft: bool) -> Iterator[llvm.TargetMachine]:
    """One that no other thread has meanwhile."""
    idle = _idle_machines[target, draft]
    try:
        machine = idle.pop()
    except IndexError:
        _initialize(target.triple)
        triple, reserved, _ = conventions(target)
        # Unless told that it is fast, LLVM splits this instruction in two, and then spills.
        fast = "+fast-dpwssd" * ("int16" in target.native_dots)
        features = ",".join(filter(None, [target.features, reserved, fast]))
        machine = llvm.Target.from_triple(triple).create_target_machine(
            cpu=target.cpu, features=features, opt=0 if draft else 2, reloc="pic", codemodel="small"
        )
    yield machine
    idle.append(machine)


@cache
def _initialize(triple: str) -> None:
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def _immortal(resource: Any) -> Any:
    """Outlive the modules that it holds."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource
