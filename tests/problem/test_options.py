"""Options: their three levels, the environment, and counting cores."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.harness import normal, run_python

import faltung
from faltung.problem.options import current_options
from faltung.system.cgroups import cpu_quotas
from faltung.system.cores import usable_cores
from faltung.system.environment import read_variable


def test_nested_options_override_only_what_they_name():
    before = current_options()
    with faltung.options(numerics="strict", workspace_limit=5):
        with faltung.options(workspace_limit=None, threads=3):
            changes = {"numerics": "strict", "workspace_limit": None, "threads": 3}
            assert current_options() == before._replace(**changes)
        assert current_options() == before._replace(numerics="strict", workspace_limit=5)
    assert current_options() == before


def test_options_end_with_an_exception():
    before = current_options()
    with pytest.raises(KeyError), faltung.options(threads=7):
        raise KeyError
    assert current_options() == before


def test_configure_shows_through_options_and_reaches_other_threads():
    with faltung.options(threads=3):
        faltung.configure(threads=5, deterministic=True)
        assert (current_options().threads, current_options().deterministic) == (3, True)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(current_options).result().threads == 5
        with faltung.options(threads=3):
            assert pool.submit(current_options).result().threads == 5


def test_threads_are_capped():
    with faltung.options(threads=10**9) as options:
        assert options.threads == 1024


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("search", "guess", ValueError),
        ("search", "exhaustive", ValueError),
        ("numerics", "exact", ValueError),
        ("deterministic", "yes", TypeError),
        ("workspace_limit", -1, ValueError),
        ("workspace_limit", 1.5, TypeError),
        ("algorithm", 3, TypeError),
        ("threads", 0, ValueError),
        ("threads", True, TypeError),
        ("thread", 1, TypeError),
    ],
)
def test_bad_options_change_nothing(name, value, error):
    before = current_options()
    with pytest.raises(error, match=name):
        faltung.configure(**{"numerics": "strict", name: value})
    with pytest.raises(error, match=name), faltung.options(**{name: value}):
        pass
    assert current_options() == before


def test_an_unknown_algorithm_is_refused_with_the_known_ones():
    with faltung.options(algorithm="magic"), pytest.raises(ValueError, match="direct"):
        faltung.conv(normal((1, 1, 5)), normal((1, 1, 3)))


def test_the_environment_sets_the_defaults():
    printed = run_python(
        "from faltung.problem.options import current_options; print(*current_options())",
        FALTUNG_SEARCH="nonsense",
        FALTUNG_NUMERICS="strict",
        FALTUNG_DETERMINISTIC="1",
        FALTUNG_WORKSPACE_LIMIT="4096",
        FALTUNG_NUM_THREADS="3",
        FALTUNG_ALLOW_TF32="1",
        FALTUNG_PRECISION="BFloat16",
    )
    assert printed == "heuristic strict True 4096 None 3 True bfloat16"


def test_an_invalid_variable_warns_once(monkeypatch):
    monkeypatch.setenv("FALTUNG_EXAMPLE", "many")
    with pytest.warns(RuntimeWarning, match="FALTUNG_EXAMPLE='many'") as caught:
        assert [read_variable("FALTUNG_EXAMPLE", int, 7) for _ in range(2)] == [7, 7]
    assert len(caught) == 1


def test_usable_cores(monkeypatch, pytestconfig):
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert usable_cores() == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert 1 <= usable_cores() <= (pytestconfig.getoption("--cores") or os.cpu_count())


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, [1]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, [4]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("garbage", {}, []),
    ],
)
def test_cpu_quotas(tmp_path, membership, files, quotas):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cpu_quotas(tmp_path / "membership", tmp_path)) == quotas
