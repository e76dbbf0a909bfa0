"""Machine code on disk: what a second process skips, and what it must never load."""

import hashlib
import os
import shutil
import stat
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from support.harness import run_python
from support.systems import WINDOWS, posix_only

import faltung
from faltung.jit import identity, runner
from faltung.jit.arguments import Static, flatten
from faltung.jit.identity import routine_key
from faltung.jit.integers import Const
from faltung.jit.target import host_target
from faltung.kernels.tile import Tile, multiply
from faltung.runtime import code_cache as module
from faltung.runtime.code_cache import CodeCache, Routine
from faltung.system import source

ROUTINE = Routine(b"\x7fELF\n code", ("a" * 64, "b" * 64))
CONVOLVE = """
import sys, warnings
import numpy as np, faltung
{}
with warnings.catch_warnings(record=True) as caught, faltung.options(threads=2):
    warnings.simplefilter("always")
    assert (faltung.conv(np.ones((1, 8, 200, 200), "f"), np.ones((8, 8, 1, 1), "f")) == 8).all()
print(min(1, faltung.cache_info().kernels_compiled), len(caught))
"""
NO_GENERATING = "from faltung.jit import compiler; compiler._generate = None"


def key(number):
    return hashlib.sha256(b"%d" % number).hexdigest()


def convolve(folder, preamble="", **environment):
    """Whether a new process compiles, and how many warnings it gives."""
    script = CONVOLVE.format(preamble)
    compiles, warned = run_python(script, FALTUNG_CACHE_DIR=str(folder), **environment).split()
    return compiles == "1", int(warned)


@pytest.fixture
def cache(tmp_path):
    cache = CodeCache(tmp_path / "cache")
    cache.store(key(0), ROUTINE)
    return cache


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    assert convolve(folder) == (True, 0)
    return folder


@pytest.fixture
def warm(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "warm")


def test_a_second_process_generates_nothing(warm):
    assert convolve(warm, NO_GENERATING) == (False, 0)


def test_a_second_process_does_not_load_llvm_unless_the_cpu_is_another(warm):
    script = CONVOLVE + "print('llvmlite.binding' in sys.modules)"
    another = "from faltung.system import features; features.cpu_signature = lambda: 'another'"
    for preamble, loads in [("", False), (another, True)]:
        printed = run_python(script.format(preamble), FALTUNG_CACHE_DIR=str(warm))
        assert printed.split() == ["0", "0", str(loads)]


def test_loaded_code_runs_on_pytorchs_team(warm, torch):
    host = "from faltung.runtime.thread_limit import openmp_host as h; h.set(torch._C.__file__)"
    script = CONVOLVE.format(f"import torch; {host}; {NO_GENERATING}")
    script += "from faltung.runtime.team import team; assert any(team._borrowed.values())"
    assert run_python(script, FALTUNG_CACHE_DIR=str(warm)) == "0 0"


def test_damaged_callees_cost_one_warning_and_are_replaced(warm):
    for path in (warm / "code").iterdir():
        if not CodeCache(warm).load(path.name).callees:
            path.write_bytes(path.read_bytes()[:-1])
    assert convolve(warm)[1] == 1
    assert convolve(warm, NO_GENERATING) == (False, 0)


@posix_only
def test_a_full_disk_costs_one_warning(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert convolve(tmp_path, limit, PYTHONDONTWRITEBYTECODE="1") == (True, 1)
    assert CodeCache(tmp_path).usage() == (0, 0)


@posix_only
def test_a_user_without_a_home_costs_one_warning():
    homeless = "import os, pwd; os.environ.pop('HOME', None); pwd.getpwuid = {}.__getitem__"
    assert convolve("", homeless, XDG_CACHE_HOME="") == (True, 1)


def test_keys_follow_the_source_and_end_when_it_changes_under_a_process(tmp_path):
    package = Path(faltung.__file__).parent
    shutil.copytree(package, tmp_path / "faltung", ignore=shutil.ignore_patterns("__pycache__"))
    tile = tmp_path / "faltung/kernels/tile.py"
    script = """
        import faltung
        {}
        from faltung.jit import identity, runner, target
        print(identity.routine_key(runner.run, (), target.host_target()))
    """

    def copys_key(action=""):
        time.sleep(0.02)
        return run_python(script.format(action), PYTHONPATH=str(tmp_path))

    assert copys_key() == routine_key(runner.run, (), host_target())
    assert copys_key(f"print('#', file=open({str(tile)!r}, 'a'), flush=True)") == "None"
    assert copys_key() not in ("None", routine_key(runner.run, (), host_target()))


def test_keys_cover_every_file_of_the_package():
    assert set(map(Path, source._sources())) == set(Path(faltung.__file__).parent.rglob("*.py"))


def test_keys_tell_apart_all_that_code_depends_on(monkeypatch):
    target = host_target()
    arguments = [1, 1.0, True, "1", None, (1,), Const(1), Const(2), Tile(1, 2, 8), Tile(2, 1, 8)]
    arguments += [np.dtype("f4"), np.dtype("f8"), runner.run, runner.serve]
    keys = [routine_key(runner.run, flatten(argument, []), target) for argument in arguments]
    changes = [{}, {"cpu": "other"}, {"features": "+other"}, {"vector_bytes": 128}, {"l1_bytes": 1}]
    keys += [routine_key(runner.serve, (), replace(target, **change)) for change in changes]
    monkeypatch.setattr(identity, "_toolchain", identity._toolchain.__wrapped__)
    other = identity.described_host()._replace(versions="0")
    monkeypatch.setattr(identity, "described_host", lambda: other)
    keys.append(routine_key(runner.serve, (), target))
    assert None not in keys
    assert len(set(keys)) == len(keys)


def test_what_comes_from_outside_the_package_has_no_key():
    @dataclass(frozen=True)
    class Foreign(Static):
        size: int

    target = host_target()
    for generator in (convolve, lambda builder: None, multiply):  # the last is a wrapper
        assert routine_key(generator, (), target) is None
    for argument in (Foreign(1), convolve, object(), Tile(1, 1, convolve)):
        assert routine_key(runner.run, flatten(argument, []), target) is None


def test_looking_creates_nothing(tmp_path):
    cache = CodeCache(tmp_path / "absent")
    assert (cache.load(key(0)), cache.usage(), cache.clear()) == (None, (0, 0), None)
    assert not list(tmp_path.iterdir())


@posix_only
def test_files_are_private_whatever_the_umask(tmp_path):
    cache, umask = CodeCache(tmp_path / "cache"), os.umask(0)
    try:
        cache.store(key(0), ROUTINE)
    finally:
        os.umask(umask)
    paths = cache.folder.parent, cache.folder, cache.folder / key(0)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]
    assert cache.load(key(0)) == ROUTINE


SPOILERS = {
    "empty": lambda path: path.write_bytes(b""),
    "flipped": lambda path: path.write_bytes(path.read_bytes().replace(b"ELF", b"ELG")),
    "another key's": lambda path: path.with_name(key(1)).replace(path),
}
POSIX_SPOILERS = {
    "group-writable": lambda path: path.chmod(0o620),
    "world-writable": lambda path: path.chmod(0o602),
    "link": lambda path: path.symlink_to(path.rename(path.with_name("elsewhere"))),
    "pipe": lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
}
SPOILERS |= {} if WINDOWS else POSIX_SPOILERS


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_bad_file_is_refused_and_replaced(cache, spoil):
    for number in (1, 2):
        cache.store(key(number), ROUTINE)
    spoil(cache.folder / key(0))
    with pytest.warns(RuntimeWarning, match="not using the machine code") as caught:
        assert [cache.load(key(number)) for number in (0, 0, 2)] == [None, None, ROUTINE]
    assert len(caught) == 1
    cache.store(key(0), ROUTINE)
    assert cache.load(key(0)) == ROUTINE


@posix_only
@pytest.mark.parametrize("cause", ["other users can write", "belongs to another user"])
def test_a_folder_that_is_not_private_is_neither_read_nor_written(cache, cause, monkeypatch):
    if "write" in cause:
        cache.folder.chmod(0o770)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match=cause):
        assert cache.load(key(0)) is None
    cache.store(key(1), ROUTINE)
    assert cache.usage()[0] == 1


@pytest.mark.parametrize(("bound", "value"), [("MOST_FILES", 6), ("MOST_BYTES", 1000)])
def test_the_least_recently_used_files_make_room(cache, monkeypatch, bound, value):
    monkeypatch.setattr(module, bound, value)
    monkeypatch.setattr(module, "_STORES_BETWEEN_TRIMS", 1)
    for number in range(1, 20):
        os.utime(cache.folder / key(number - 1), (number, number))
        assert cache.load(key(0)) == ROUTINE
        cache.store(key(number), ROUTINE)
        assert cache.usage()[0] <= 6
    assert (cache.load(key(1)), cache.load(key(18))) == (None, ROUTINE)


def test_what_a_killed_writer_left_is_removed_and_other_files_are_not(cache):
    left, notes = cache.folder / f"{key(1)}.0123.tmp", cache.folder / "notes.txt"
    for path in (left, notes):
        path.write_bytes(b"half")
        os.utime(path, (0, 0))
    CodeCache(cache.folder.parent).store(key(0), ROUTINE)
    assert cache.usage() == (1, (cache.folder / key(0)).stat().st_size)
    cache.clear()
    assert list(cache.folder.iterdir()) == [notes]


def test_readers_never_see_half_a_file(cache):
    large = Routine(bytes(1 << 18), ())

    def work(turn):
        own = CodeCache(cache.folder.parent)
        own.clear() if turn % 25 == 0 else own.store(key(1), large)
        assert own.load(key(1)) in (large, None)

    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(100)))
