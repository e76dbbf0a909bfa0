"""The file of a saved model: old ones open, damaged ones do not, and writing is safe."""

import json
import os
import pickle
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import saved
from support.saved import W, X, expected
from support.systems import WINDOWS, posix_only

import faltung
from faltung.saved import compiled, container
from faltung.saved.container import VERSION

FIXTURES = Path(__file__).parents[1] / "data" / "saved"


@pytest.mark.parametrize("kind", ["graph", "session"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_the_files_of_every_version_open(version, kind, caplog, tmp_path):
    model = faltung.load(FIXTURES / str(version) / f"{kind}.faltung")
    assert "compiled from its portable graph: its code is from release" in caplog.text
    assert [(each.name, each.type) for each in model.get_inputs()] == [("x", "tensor(float)")]
    np.testing.assert_allclose(model.run(None, {"x": X})[0], expected(X), atol=1e-5)
    model.save(tmp_path / "anew")
    np.testing.assert_array_equal((anew := faltung.load(tmp_path / "anew"))(X), model(X))
    assert anew._opened is None


def test_the_frame_is_as_documented(content):
    magic, version, start, end = struct.unpack_from("<8s3Q", content)
    assert (magic, version, len(content)) == (b"\x89faltung", 1, end + -end % 4096 + 4)
    words = np.frombuffer(content[:-4], "<u8").reshape(-1, 512)
    sums = words.sum(1).tobytes() + words.sum(0).tobytes()
    assert content[-4:] == struct.pack("<I", zlib.crc32(sums))
    first, last = json.loads(content[start:end])["portable"]
    assert set(re.findall(rb"faltung(?:\.\w+)*", content[first:last])) == {b"faltung"}


def test_the_weights_are_recovered_exactly(tmp_path):
    w = W.copy()
    w.flat[:3] = 1e-44, -0.0, np.nan
    g = faltung.Graph()
    g.compile(g.conv(g.input("x", X.shape), w)).save(tmp_path / "m")
    nodes = faltung.load(tmp_path / "m")._portable._network.nodes.values()
    assert [n.value.tobytes() for n in nodes if n.value is not None] == [w.tobytes()]


def test_any_damage_is_an_error_before_code_is_loaded(content, monkeypatch):
    monkeypatch.setattr(compiled, "base_of", None)
    random = np.random.default_rng(0)
    places = [*range(32), *random.integers(0, len(content), 200), len(content) - 1]
    damaged = [content[:size] for size in (0, 5, 20, 4096, len(content) - 1)] + [content + b"\0"]
    for place in places:
        damaged.append(flipped := bytearray(content))
        flipped[place] ^= 1 << int(random.integers(8))
    damaged.append(content[:4096] + content[8192:12288] + content[4096:8192] + content[12288:])
    for each in damaged:
        with pytest.raises(ValueError, match=r"is (truncated or damaged|damaged|not a saved)"):
            faltung.load(each)


def test_each_piece_of_a_large_file_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_PIECE", 4096)
    monkeypatch.setattr(container, "_PIECES_A_THREAD", 1)
    saved.graph().save(path := tmp_path / "m", X)
    with faltung.options(threads=3):
        faltung.load(path)
        with path.open("r+b") as file:
            file.seek(9000)
            file.write(b"damage")
        with pytest.raises(ValueError, match="m is damaged: bytes 8192 to 12288 do not match"):
            faltung.load(path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(container, "VERSION", VERSION + 1)
        saved.graph().save(tmp_path / "m", X)
    with pytest.raises(ValueError, match="pip install --upgrade faltung"):
        faltung.load(tmp_path / "m")


@posix_only
def test_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in pipe, tmp_path:
        for use in faltung.load, lambda path: saved.graph().save(path, X):
            with pytest.raises(ValueError, match="is not a regular file"):
                use(path)
    with pytest.raises(FileNotFoundError, match="absent/m'"):
        saved.graph().save(tmp_path / "absent" / "m", X)
    with pytest.raises(TypeError, match="a path or bytes, got int"):
        faltung.load(3)


def test_only_a_saved_model_or_an_empty_file_is_replaced(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(content := saved.onnx_model().SerializeToString())
    with pytest.raises(ValueError, match="exists and is not a saved model"):
        faltung.onnx.InferenceSession(path).save(path, {"x": X})
    assert path.read_bytes() == content
    path.write_bytes(b"")
    for _ in range(2):
        saved.graph().save(path, X)


def test_an_interrupted_save_leaves_the_old_file(path, content, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(container.Writer, "finish", interrupt)
    with pytest.raises(KeyboardInterrupt):
        saved.graph().save(path, X)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], content)


def test_a_model_outlives_the_replacement_of_its_file(path):
    path.chmod(0o600)
    link = path
    if not WINDOWS:
        (link := path.with_name("link")).symlink_to(path)
    model = faltung.load(link)
    g = faltung.Graph()
    g.compile(g.conv(g.input("x", X.shape), -W, saved.BIAS, activation="relu")).save(link)
    assert WINDOWS or (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    np.testing.assert_allclose(faltung.load(path)(X), expected(-X), atol=1e-5)
    copy = pickle.loads(pickle.dumps(model))
    path.unlink()
    for each in model, copy:
        np.testing.assert_allclose(each(X), expected(X), atol=1e-5)
        assert each._opened is None


@posix_only
@pytest.mark.parametrize("size", [0, 100_000])
def test_a_file_that_is_overwritten_in_place_is_noticed(path, size):
    model = faltung.load(path)
    os.utime(path)
    model(X)
    path.write_bytes(bytes(size))
    with pytest.raises(RuntimeError, match="overwritten after it was loaded"):
        model(X)


def test_the_file_holds_nothing_that_was_in_memory(tmp_path):
    def content(filling):
        freed = [np.full(size, filling, np.uint8) for size in range(64, 9000, 16)]
        del freed
        g = faltung.Graph()
        y = g.conv(g.input("x", X.shape), W[:3], saved.BIAS[:3], activation="relu")
        g.compile(y).save(tmp_path / "m")
        return (tmp_path / "m").read_bytes()

    assert content(0xAB) == content(0xCD)
