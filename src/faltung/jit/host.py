"""What LLVM says of itself and of this CPU. A process that finds it on disk need not load LLVM."""

from __future__ import annotations

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from faltung.runtime.code_cache import Routine, code_cache
from faltung.system.features import UNUSED_FEATURES, architecture, cpu_features, cpu_signature
from faltung.system.fork import no_fork


class Host(NamedTuple):
    versions: str
    triple: str
    cpu: str
    features: dict[str, bool]


@cache
def described_host() -> Host:
    with no_fork:  # a child would inherit llvmlite's lock, or that of its import, held
        if kept := code_cache.load(_key()):
            return Host(*json.loads(kept.code))
        import llvmlite
        import llvmlite.binding as llvm

        versions = f"{llvmlite.__version__} {llvm.llvm_version_info}"
        features = dict(llvm.get_host_cpu_features())
        return Host(versions, llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def keep_description() -> None:
    """Unless the CPU has a feature that only LLVM can detect, and so is not in the key."""
    host = described_host()
    used = {name for name, is_on in host.features.items() if is_on} - UNUSED_FEATURES
    if used <= cpu_features() or not host.triple.startswith("x86_64"):
        code_cache.store(_key(), Routine(json.dumps(host).encode(), ()))


def _key() -> str:
    """Builds of one llvmlite may hold different releases of LLVM."""
    import llvmlite  # not at the top, since the command line runs saved models without it

    libraries = Path(llvmlite.__file__).with_name("binding").glob("*llvmlite*")
    build = llvmlite.__version__, sorted(each.stat().st_size for each in libraries)
    facts = Host._fields, build, architecture(), cpu_signature(), sorted(cpu_features())
    return hashlib.sha256(repr(facts).encode()).hexdigest()
