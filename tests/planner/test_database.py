"""The tuning database: storing, exports, formats, and other threads and processes."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from platformdirs import user_cache_path
from support.harness import run_python
from support.systems import WINDOWS, forks

from faltung.planner import database as module
from faltung.planner import database_file
from faltung.planner.database import Decision, Key, Record, TuningDatabase, tuning_database
from faltung.planner.records import to_export
from faltung.system import folders as storage

pytestmark = pytest.mark.filterwarnings("error")

KEY = Key("forward float32 ic64 oc64 k3x3", "avx2 znver3", 2, 1)
DECISION = Decision("winograd", "F(4,3) tile 6x2", "fast", 2, 0.00125)
RECORD = Record(KEY, (1, 56, 56), None, DECISION)
RECORDS = [
    RECORD,
    Record(KEY, (1, 56, 56), 0, Decision("direct", "tile 6x2", "strict", 1, 0.004)),
    Record(Key("wgrad float64 ic3 oc8 k5", "neon µ", 8, 2), (32, 1000), 1 << 20, DECISION),
]
WRITER = """
    import os, signal, threading, warnings
    from faltung.planner.database import Decision, Key, Record, tuning_database as database

    warnings.filterwarnings("error", category=RuntimeWarning)
    def write(name, count):
        for size in range(count):
            database.save(Record(Key(name, "m", 1, 1), (size,), None, Decision("a", "", "", 1, 1)))
"""


@pytest.fixture
def database(tmp_path):
    return TuningDatabase(tmp_path / ("a cache#%41" if WINDOWS else "a cache?#%41"))


def reopened(database):
    return TuningDatabase(database.path.parent)


def test_reading_creates_nothing(database):
    assert (database.lookup(KEY), database.records(), database.clear()) == ((), [], None)
    assert json.loads(to_export(database.records()))["entries"] == []
    assert not database.path.parent.exists()


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    assert tuning_database.path == tmp_path / "tuning.sqlite"


@pytest.mark.parametrize("variable", ["HOME", "XDG_CACHE_HOME"])
def test_the_default_folder_is_the_platforms(monkeypatch, tmp_path, variable):
    monkeypatch.delenv("FALTUNG_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert storage._resolve.__wrapped__("") == user_cache_path("faltung", appauthor=False)


def test_it_loads_no_compiler():
    run_python("import sys, faltung.planner.database; assert 'llvmlite' not in sys.modules")


def test_a_record_replaces_only_that_of_its_key_size_and_limit(database):
    siblings = [RECORD._replace(workspace_limit=limit) for limit in (0, 1 << 70)]
    siblings.append(RECORD._replace(size=(np.int64(2), 56, 56)))
    changes = {"layer": "other", "machine": "other", "threads": 3, "kernel_version": 2}
    strangers = [RECORD._replace(key=KEY._replace(**{f: v})) for f, v in changes.items()]
    newer = RECORD._replace(decision=DECISION._replace(algorithm="direct"))
    for record in (RECORD, *siblings, *strangers, newer):
        database.save(record)
        assert record in database.lookup(record.key)
    assert list(reopened(database).lookup(KEY)) == [*siblings, newer]
    assert reopened(database).records() == [*siblings, *strangers, newer]


def test_warm_lookups_leave_the_file_alone(database, monkeypatch):
    database.save(RECORD)
    os.utime(database.path, (0, 0))
    monkeypatch.setattr(module, "_POLL_SECONDS", 0)
    keys = KEY, KEY._replace(threads=9)
    expected = [database.lookup(key) for key in keys]
    monkeypatch.setattr(database_file, "read", None)
    assert [database.lookup(key) for key in keys] == expected == [(RECORD,), ()]


def test_what_others_write_and_clear_comes_to_be_seen(database):
    other, second = reopened(database), RECORD._replace(size=(1,))
    assert not database.lookup(KEY)
    for change, expected in [
        (lambda: other.save(RECORD), (RECORD,)),
        (lambda: other.save(second), (RECORD, second)),
        (other.clear, ()),
    ]:
        change()
        time.sleep(module._POLL_SECONDS)
        assert database.lookup(KEY) == expected


def test_the_file_and_the_memory_are_bounded(database, monkeypatch):
    monkeypatch.setattr(database_file, "MOST_RECORDS", 5)
    monkeypatch.setattr(module, "_MOST_IN_MEMORY", 10)
    records = [RECORD._replace(size=(size,)) for size in range(12)]
    for record in records:
        database.save(record)
    assert database.records() == records[-5:]
    for threads in range(100):
        database.lookup(KEY._replace(threads=threads))
    assert len(database._view._known) <= 11
    with pytest.raises(ValueError, match="12 entries, and the database holds at most 5"):
        database.import_json(to_export(records))


def test_exports_carry_every_machines_records(database, tmp_path):
    for record in RECORDS:
        database.save(record)
    other, own = TuningDatabase(tmp_path / "other"), RECORD._replace(size=(7,))
    other.save(own)
    assert other.import_json("\ufeff" + to_export(database.records())) == 3
    assert reopened(other).records() == [own, *RECORDS]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("]\n}", "", "not valid JSON"),
        ("faltung-tuning", "other", "not a tuning export"),
        ('"version": 1', '"version": 2', "format version 2.*upgrade"),
        ('"version": 1', '"version": "1"', "version must be"),
        ('"entries": [', '"entries": 5, "x": [', "entries must be a list"),
        ('"entries": [', '"entries": [[], ', "entry 1: the entry must be an object"),
        ('"threads": 8', '"threads": true', r"entry 3 \('wgrad.*threads must be.*not True"),
        ('"threads": 8', '"threads": 0', "entry 3.*threads must be"),
        ("[32, 1000]", "[32, -1]", "entry 3.*size must be"),
        ("[32, 1000]", '"32"', "entry 3.*size must be"),
        ("1048576", "1.5", "entry 3.*workspace_limit must be"),
        ("0.004", "NaN", "entry 2.*seconds must be"),
        ("0.004", "1" + "0" * 400, "entry 2.*seconds must be"),
        ('"math": "strict", ', "", "entry 2.*math is missing"),
        ('"direct"', '"\\u001b[2J"', "entry 2.*algorithm must be printable"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_export_changes_nothing_and_says_why(database, old, new, message):
    text = to_export(RECORDS).replace("\n]}", "]\n}")
    assert old in text
    with pytest.raises(ValueError, match=message):
        database.import_json(text.replace(old, new))
    assert not database.path.exists()


def test_unknown_fields_are_skipped(database):
    text = to_export([RECORD]).replace('"math"', '"code": "90c3", "math"')
    assert database.import_json(text) == 1
    assert b"90c3" not in database.path.read_bytes()
    assert database.records() == [RECORD]


def test_clearing_gives_the_room_back(database):
    database.import_json(to_export(RECORD._replace(size=(n,)) for n in range(1000)))
    database.clear()
    assert not database.lookup(KEY)
    assert database.path.stat().st_size < 20_000


def test_threads_lose_nothing(database):
    def work(size):
        record = RECORD._replace(size=(size,))
        database.save(record)
        assert record in database.lookup(KEY)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
    assert len(reopened(database).records()) == 40


@forks
def test_processes_forked_beside_a_writing_thread_lose_nothing(database):
    script = """
    thread = threading.Thread(target=write, args=("parent", 20))
    thread.start()
    children = []
    for name in "abc":
        if (child := os.fork()) == 0:
            signal.alarm(60)
            write(name, 20)
            os._exit(0)
        children.append(child)
    thread.join()
    assert not any(os.waitpid(child, 0)[1] for child in children)
    """
    run_python(WRITER + script, FALTUNG_CACHE_DIR=str(database.path.parent))
    assert len(database.records()) == 80
