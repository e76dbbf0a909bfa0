"""Trouble with the tuning database costs one warning at most."""

import os
import random
import sqlite3
import warnings
from contextlib import closing, contextmanager

import pytest
from support.harness import run_python
from support.systems import forks, posix_only

from faltung.planner import database as module
from faltung.planner import database_file
from faltung.planner.database import Decision, Key, Record, TuningDatabase
from faltung.planner.records import to_export

pytestmark = pytest.mark.filterwarnings("error")

DECISION = Decision("direct", 'tile {"6": 2}', "fast", 2, 0.5)
RECORDS = [Record(Key(f"layer {n}", "machine", 2, 1), (n,), None, DECISION) for n in range(100)]
NEW = Record(Key("new", "machine", 2, 1), (1,), None, DECISION)
PAGE = 4096
SCRIPT = f"""
    import os, signal, sys, warnings
    if sys.platform != 'win32':
        import resource
    from faltung.planner.database import Decision, Key, Record, tuning_database as database

    NEW = {NEW}
"""


@pytest.fixture
def database(tmp_path):
    TuningDatabase(tmp_path).import_json(to_export(RECORDS))
    return TuningDatabase(tmp_path)


@contextmanager
def one_warning(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        yield
    assert len(caught) == 1


def execute(database, statement):
    with closing(sqlite3.connect(database.path)) as connection:
        connection.executescript(statement)


def use(database):
    """Read and write as planning would. Returns the earlier records that were found."""
    found = [record for record in RECORDS if record in database.lookup(record.key)]
    database.save(NEW._replace(size=(2,)))
    database.save(NEW)
    assert NEW in database.lookup(NEW.key)
    return found


def stored(database):
    return set(TuningDatabase(database.path.parent).records())


def run(database, script):
    return run_python(SCRIPT + script, FALTUNG_CACHE_DIR=str(database.path.parent))


DAMAGE = {
    "header": lambda data: bytes(200) + data[200:],
    "schema": lambda data: data.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
    "table name": lambda data: data.replace(b"decisions", b"derisions"),
    "version": lambda data: data[:60] + bytes(4) + data[64:],
    "root": lambda data: data[:PAGE] + bytes(PAGE) + data[2 * PAGE :],
    "page": lambda data: data[: 4 * PAGE] + b"\xa5" * PAGE + data[5 * PAGE :],
    "truncated": lambda data: data[: len(data) // 2 + 1],
    "noise": lambda data: random.Random(0).randbytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_corrupt_file_is_set_aside_and_a_new_one_starts(database, damage):
    damaged = damage(database.path.read_bytes())
    database.path.write_bytes(damaged)
    with one_warning("was corrupt: kept it as .*corrupt1"):
        assert database.records() == []
    assert use(database) == []
    assert stored(database) == {NEW, NEW._replace(size=(2,))}
    assert database.path.with_name("tuning.sqlite.corrupt1").read_bytes() == damaged


def test_random_damage_never_raises(database):
    draw, sound = random.Random(1), database.path.read_bytes()
    for _ in range(40):
        damaged = bytearray(sound)
        for _ in range(8):
            damaged[draw.randrange(len(sound) // PAGE) * PAGE + draw.randrange(128)] ^= 0xFF
        database.path.write_bytes(damaged)
        database.reload()
        with warnings.catch_warnings(action="ignore"):
            database.lookup(RECORDS[50].key), database.save(NEW), database.records()
    assert len(list(database.path.parent.iterdir())) <= 4


@forks
def test_processes_that_meet_one_corrupt_file_replace_it_once(database):
    database.path.write_bytes(bytes(200) + database.path.read_bytes()[200:])
    script = """
    children = []
    for size in range(4):
        if (child := os.fork()) == 0:
            database.save(NEW._replace(size=(size,)))
            os._exit(0)
        children.append(child)
    assert not any(os.waitpid(child, 0)[1] for child in children)
    """
    run(database, script)
    assert len(stored(database)) == 4
    assert len(list(database.path.parent.iterdir())) == 2


def test_a_corrupt_file_that_cannot_be_replaced_is_left_alone(database):
    damaged = bytes(200) + database.path.read_bytes()[200:]
    database.path.write_bytes(damaged)
    for number in (1, 2, 3):
        database.path.with_name(f"tuning.sqlite.corrupt{number}").mkdir()
    with one_warning("cannot be replaced"):
        assert use(database) == []
    assert database.path.read_bytes() == damaged


@pytest.mark.parametrize("entry", ["'{'", "'[]'", "x'ff00'", "7", "replace(entry, '0.5', '-1')"])
def test_a_malformed_row_is_skipped(database, entry):
    execute(database, f"UPDATE decisions SET entry = {entry} WHERE age = 1")
    with one_warning("malformed entry"):
        assert use(database) == RECORDS[1:]
    database.save(RECORDS[0])
    assert stored(database) > set(RECORDS)


def test_a_record_that_could_not_be_read_back_is_not_written(database):
    with one_warning("seconds must be"):
        database.save(NEW._replace(decision=DECISION._replace(seconds=float("nan"))))
    assert stored(database) == set(RECORDS)


@pytest.mark.parametrize("truncated", [False, True])
def test_a_newer_format_is_never_touched(database, truncated):
    execute(database, "PRAGMA user_version = 2")
    if truncated:
        os.truncate(database.path, 2 * PAGE)
    before = database.path.read_bytes()
    with one_warning("version 2.*upgrade"):
        assert use(database) == []
    for action in (database.clear, lambda: database.import_json(to_export([NEW]))):
        with pytest.raises(OSError, match="version 2"):
            action()
    assert database.path.read_bytes() == before
    assert list(database.path.parent.iterdir()) == [database.path]


def test_a_read_only_file_is_still_read(database, monkeypatch):
    connect = database_file._connect  # permissions would not stop root
    monkeypatch.setattr(database_file, "_connect", lambda path, mode: connect(path, "ro"))
    with one_warning("cannot write.*readonly"):
        assert use(database) == RECORDS
    with pytest.raises(OSError, match=r"cannot import into .*tuning\.sqlite"):
        database.import_json(to_export([NEW._replace(size=(9,))]))
    with pytest.raises(OSError, match="cannot clear"):
        database.clear()
    assert len(database.records()) == 102


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    database = TuningDatabase(tmp_path / "file/cache")
    with one_warning("cannot write"):
        use(database)
    assert NEW in database.records()


@posix_only
def test_a_full_disk(database):
    script = """
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in range(30):
            database.save(NEW._replace(size=(size,)))
        print(len(database.lookup(NEW.key)), len(database.records()), len(caught))
    """
    assert run(database, script) == "30 130 1"
    assert stored(database) == set(RECORDS)


def test_records_wait_in_memory_while_the_file_is_locked(database, monkeypatch):
    monkeypatch.setattr(database_file, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(module, "_RETRY_SECONDS", 0)
    with closing(sqlite3.connect(database.path)) as other, one_warning("locked"):
        other.execute("BEGIN EXCLUSIVE")
        use(database)
    database.save(RECORDS[0])
    assert stored(database) > {*RECORDS, NEW}


@forks
def test_a_kill_in_mid_write_loses_only_that_write(database):
    size = database.path.stat().st_size
    script = f"""
    from faltung.planner.records import to_export

    if (child := os.fork()) == 0:  # it dies as the file grows, with old pages already overwritten
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, ({size + PAGE}, {size + PAGE}))
        database.import_json(to_export(NEW._replace(size=(n,)) for n in range(500)))
        os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    """
    run(database, script)
    assert database.path.stat().st_size > size
    assert database.records() == RECORDS
    assert use(database) == RECORDS
