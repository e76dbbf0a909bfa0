"""What differs most between systems: names of files, who may write them, and sharing them."""

import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import saved
from support.harness import run_python
from support.systems import WINDOWS

import faltung
from faltung.planner.database import TuningDatabase
from faltung.runtime.code_cache import CodeCache, Routine
from faltung.system.folders import locked

AWKWARD = "Zoë's 模型 #1 100%"
KEY, ROUTINE = "a" * 64, Routine(b"\x7fELF\r\n\x1a code", ())
windows_only = pytest.mark.skipif(not WINDOWS, reason="`make test-windows` emulates it")


def test_two_processes_fill_one_cache_whose_name_has_spaces_and_accents(tmp_path):
    script = """
        import warnings
        import numpy as np, faltung
        from faltung.planner.database import Decision, Key, Record, tuning_database

        warnings.simplefilter("error")
        assert (faltung.conv(np.ones((1, 8, 9, 9), "f"), np.ones((8, 8, 1, 1), "f")) == 8).all()
        for size in range(10):
            key, decision = Key("{}", "machine", 1, 1), Decision("direct", "", "ieee", 1, 1.0)
            tuning_database.save(Record(key, (size,), None, decision))
        print(faltung.cache_info().kernels_compiled)
    """

    def run(name):
        return run_python(script.format(name), FALTUNG_CACHE_DIR=str(tmp_path / AWKWARD))

    with ThreadPoolExecutor(2) as pool:
        assert any(map(int, list(pool.map(run, "ab"))))
    assert run("c") == "0"
    assert len(TuningDatabase(tmp_path / AWKWARD).records()) == 30
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_model_with_such_a_name_is_saved_loaded_and_saved_over(tmp_path):
    (folder := tmp_path / AWKWARD).mkdir()
    graph, path = saved.graph(), folder / f"{AWKWARD}.faltung"
    graph.save(path, saved.X)
    model = faltung.load(path)
    graph.save(path, saved.X)
    for each in model, pickle.loads(pickle.dumps(model)), faltung.load(path):
        np.testing.assert_array_equal(each(saved.X), graph(saved.X))
        assert each._opened is None


def test_a_locked_folder_keeps_others_out_and_is_left_clean(tmp_path):
    with locked(tmp_path, 0), pytest.raises(TimeoutError), locked(tmp_path, 0):
        pass
    with locked(tmp_path, 0):
        pass
    assert not list(tmp_path.iterdir())


@windows_only
@pytest.mark.parametrize("name", ["", KEY], ids=["folder", "file"])
def test_code_that_everyone_can_write_is_refused(tmp_path, name):
    cache = CodeCache(tmp_path)
    cache.store(KEY, ROUTINE)
    assert cache.load(KEY) == ROUTINE
    security, system = ctypes.c_void_p(), ctypes.WinDLL("advapi32")
    read = system.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert read("D:(A;;FA;;;WD)", 1, ctypes.byref(security), None)
    assert system.SetFileSecurityW(str(cache.folder / name), 4, security)  # its access list
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert cache.load(KEY) is None


@windows_only
def test_pytorchs_work_runs_on_intels_openmp(torch):
    run_python("""
        import torch, faltung.torch
        from faltung.runtime.team import team

        torch.set_num_threads(2)
        x, w = torch.ones(1, 32, 66, 66), torch.ones(32, 32, 3, 3)
        for _ in range(20):
            assert (faltung.conv(x, w) == 288).all() and (faltung.torch.conv2d(x, w) == 288).all()
        assert any(team._borrowed.values()) and team._size == 1
    """)
