"""What users stored still opens, and what they store now names nothing private.

The folder "0" was written by release 0.1.0, and each other one by the version of its name.
"""

import copy
import pickle
import re
from inspect import isabstract
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from support import stored
from support.harness import run_python
from support.stored import BIAS, GROUPS, X_BYTES, W, X

import faltung
from faltung.graph.node import Op
from faltung.pickles import VERSION, migration
from faltung.pickles.kinds import KINDS

FOLDERS = [Path(__file__).parents[1] / "data" / "pickles" / str(n) for n in range(VERSION + 1)]
PUBLIC = {b"faltung", b"faltung.torch", b"faltung.signal", b"faltung.ndimage", b"faltung.dask"}
NEEDS = {"sessions": "onnxruntime", "lazy_arrays": "dask", "models": "torch"}


def modules_named(data):
    """By their text, since a pickle may hold others as bytes."""
    return set(re.findall(rb"faltung(?:\.\w+)*", data))


def loads(group, data):
    if group == "models":
        return pytest.importorskip("torch").load(BytesIO(data), weights_only=False)
    return pickle.loads(data)


@pytest.fixture(params=GROUPS)
def group(request):
    pytest.importorskip(NEEDS.get(request.param, "numpy"))
    return request.param


def test_a_fresh_process_gives_the_stored_results(group):
    paths = [str(folder / f"{group}.pickle") for folder in FOLDERS]
    script = f"""
    import pickle, sys
    import numpy as np
    load = pickle.load
    if {group == "models"}:
        import functools, torch
        load = functools.partial(torch.load, weights_only=False)
    assert "faltung" not in sys.modules
    for path in {paths}:
        with open(path, "rb") as file:
            entries = load(file)
        from support.stored import results
        for name, (model, x, expected) in entries.items():
            for found, wanted in zip(results(model, x), expected, strict=True):
                assert found.dtype == wanted.dtype
                np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, err_msg=name)
            print(name)
    """
    assert len(run_python(script).split()) > len(paths)


def test_each_part_loads_its_own_kinds():
    script = f"""
    import pickle, sys
    import faltung
    pickle.loads({pickle.dumps(faltung.Conv(W))!r})
    assert not [name for name in sys.modules if name.startswith(("faltung.graph", "llvmlite"))]
    for kind in "graph.Size", "onnx.Model", "dask.Grid":
        print(type(faltung.unpickle(1, kind)).__module__.split(".")[1])
    """
    assert run_python(script).split() == ["graph", "onnx", "dask"]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_what_was_loaded_is_stored_again_under_public_names(group, folder):
    entries = loads(group, (folder / f"{group}.pickle").read_bytes())
    data = stored.dumps(group, entries)
    if group != "lazy_arrays" or folder.name != "0":  # whose model is bytes until it runs
        assert modules_named(data) <= PUBLIC
    for model, x, expected in loads(group, data).values():
        for found, wanted in zip(stored.results(model, x), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)


def test_a_new_pickle_names_nothing_private(group):
    entries = GROUPS[group]()
    for entry in entries.values():
        stored.results(*entry)
    assert b"faltung" in (named := modules_named(stored.dumps(group, entries)))
    assert named <= PUBLIC


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_values_equal_new_ones(folder):
    old, new = pickle.loads((folder / "values.pickle").read_bytes()), stored.values()
    assert (old["activations"], old["problems"]) == (new["activations"], new["problems"])
    assert list(map(hash, old["problems"])) == list(map(hash, new["problems"]))
    np.testing.assert_array_equal(
        *(faltung.conv(X_BYTES, stored.W_BYTES, quantization=v["quantization"]) for v in (old, new))
    )


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_settings_are_kept(folder, torch):
    pytest.importorskip("onnxruntime")
    graphs, sessions, models = (
        loads(group, (folder / f"{group}.pickle").read_bytes())
        for group in ("graphs", "sessions", "models")
    )
    assert graphs["compiled"][0]._options.numerics == "strict"
    session = sessions["native"][0]
    assert session.get_session_options().intra_op_num_threads == 1
    assert [graph._options.threads for graph in session.report().graphs] == [1]
    assert [each.shape for each in session.get_inputs()] == [["n", 3, "h", "w"]]
    for name in "accelerated", "frozen":
        model, x, _ = models[name]
        with faltung.options(deterministic=True):  # or layers so small would be left to PyTorch
            stored.results(model, x)
        assert faltung.torch.report(model).served == ("0", "2")
        assert (model[0]._faltung._snapshot is not None) == (name == "frozen")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol(protocol):
    values = [*stored.values()["problems"], faltung.cache_info()]
    data = pickle.dumps([values, faltung.UnsupportedError("why"), faltung.Conv(W)], protocol)
    assert modules_named(data) == {b"faltung"}
    copies, error, layer = pickle.loads(data)
    assert (copies, type(error), error.args) == (values, faltung.UnsupportedError, ("why",))
    np.testing.assert_array_equal(layer(X), faltung.Conv(W)(X))


def test_every_operation_of_a_graph_has_a_kind():
    def descendants(base):
        return [each for child in base.__subclasses__() for each in (child, *descendants(child))]

    faltung.Graph()
    leaves = [op for op in descendants(Op) if not (isabstract(op) or op.__subclasses__())]
    assert len(leaves) > 10
    assert [op for op in leaves if op not in KINDS.values()] == []


def test_every_name_of_the_first_release_stands_for_something(torch):
    pytest.importorskip("dask")
    for module, names in migration._MODULES.items():
        for name, meaning in names.items():
            found = pickle.loads(f"c{module}\n{name}\n.".encode())
            assert found is KINDS[meaning] if isinstance(meaning, str) else callable(found), name


class Named(faltung.Conv):
    pass


@pytest.mark.parametrize("kind", [faltung.Conv, Named])
def test_a_subclass_and_the_users_attributes_are_kept(kind):
    layer = kind(W, BIAS)
    layer.owner = [layer]
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert type(twin) is kind
        assert twin.owner[0] is twin
        np.testing.assert_array_equal(twin(X), layer(X))


@pytest.mark.parametrize("value", [faltung.Clip(0, 1), Named(W)], ids=["ours", "a subclass"])
def test_a_newer_version_is_refused(value, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(faltung.pickles, "VERSION", VERSION + 1)
        data = pickle.dumps(value)
    with pytest.raises(pickle.UnpicklingError, match=f"version {VERSION + 1} .*--upgrade faltung"):
        pickle.loads(data)


def test_an_unknown_kind_is_refused():
    with pytest.raises(pickle.UnpicklingError, match=r"has no 'graph\.Telepathy'"):
        faltung.unpickle(VERSION, "graph.Telepathy")


def test_a_plan_says_that_it_does_not_pickle():
    plan = faltung.plan(faltung.Problem(X.shape, W.shape))
    assert copy.deepcopy(plan) is copy.copy(plan) is plan
    with pytest.raises(TypeError, match="keep its problem"):
        pickle.dumps(plan)
