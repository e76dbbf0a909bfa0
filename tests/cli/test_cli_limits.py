"""Files that are endless, huge or made to be slow are refused, with the limit that they pass."""

import io
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import Builder
from support.systems import WINDOWS, posix_only
from typer.testing import CliRunner

from faltung.bench.notations import benchdnn
from faltung.bench.workloads import load_workload
from faltung.cli import app
from faltung.planner import database_file
from faltung.system.files import read_stream

HEADER = "in_channels,out_channels,size,kernel"
DRIVER = "MIOpenDriver conv -F 1"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(benchdnn, "_MATCHING_SECONDS", 0.05)
    b = Builder()
    onnx.save(b.model(b.Relu(b.input("x", ["n", "m"]))), "m.onnx")
    if not WINDOWS:
        Path("device.onnx").symlink_to("/dev/zero")
        with Path("huge.onnx").open("wb") as file:
            file.truncate(1 << 40)  # It takes no room.


def refusal(line, stdin=None, status=2):
    result = CliRunner().invoke(app, line.split(), input=stdin, catch_exceptions=False)
    assert result.exit_code == status
    assert len(result.stderr) < 3000
    return result.stderr


@pytest.mark.parametrize("command", ["bench", "explain", "tune", "run", "cache import"])
@pytest.mark.parametrize(
    ("file", "message"),
    [("/dev/zero", "is a device"), ("device.onnx", "is a device"), ("huge.onnx", "too large")],
)
@posix_only
def test_a_device_or_a_huge_file(command, file, message):
    assert message in refusal(f"{command} {file}")


def test_a_stream_is_read_only_to_its_limit():
    stream = io.BytesIO(bytes(8 << 20))
    with pytest.raises(ValueError, match="it is too large: the limit for a text is 2 MiB"):
        read_stream(stream, "it", 2 << 20, "a text")
    assert stream.tell() == 3 << 20


@posix_only
def test_the_inputs_of_a_model():
    assert "is a device" in refusal("run m.onnx /dev/zero")
    assert "out of memory" in refusal("run m.onnx huge.onnx", status=1)
    assert "out of memory" in refusal("run m.onnx 9999999x9999999", status=1)
    np.savez_compressed("x.npz", x=np.ones((50, 50), np.float32))
    content = bytearray(Path("x.npz").read_bytes())
    content[60:70] = b"\xff" * 10
    Path("x.npz").write_bytes(content)
    assert "not a whole .npy" in refusal("run m.onnx x.npz")
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x01\x00\x04\x00{((\n")
    assert "not a whole .npy" in refusal("run m.onnx x.npz")


TEXTS = {
    "50004 columns; the limit is 1000": lambda: HEADER + ",remark" * 50_000,
    "size has 100002 characters": lambda: f"{HEADER}\n1,1,8{' ' * 100_000}8,3",
    "a heading has 2000 characters": lambda: f"{HEADER},{'ab' * 1000}",
    "limit is 20000 entries": lambda: HEADER + "".join(f"\n1,1,{n},1" for n in range(30_000)),
    "too many lines": lambda: "\n" * 2_000_001,
    "too many layers": lambda: f"--mb={'1,' * 9000}1" + " ic1ih8oc1kh3" * 3,
    "a descriptor has 60000 characters": lambda: "ic1ih8" * 10_000,
    "the limit for benchdnn's text": lambda: "--conv" + " " * (4 << 20),
    "the count is": lambda: f"ic1ih8oc1kh3nname*{'9' * 400}",
    "simplify it": lambda: f"--match=(a+)+$ ic1ih8oc1kh3n{'a' * 60}b",
    "the entry has 100022 characters": lambda: DRIVER + " -n 1" * 20_000,
    "the entry has 100016 characters": lambda: f"dnnl_verbose,exec,convolution,,mb1{'a' * 100_000}",
    "the entry has 100021 characters": lambda: f"faltung_verbose call {'1x' * 50_000}",
}


@pytest.mark.parametrize("message", TEXTS)
def test_a_text_beyond_a_limit(message):
    assert message in refusal("explain -", TEXTS[message]())


def test_what_spreadsheets_and_logs_pad_still_reads():
    padding, remark = "," * 16_380, "a remark " * 10_000
    rows = f"{HEADER},note{padding}\n" + f"2,4,8 x 9{' ' * 100_000},3,{remark}{padding}\n" * 2
    (layer,) = load_workload([rows + ",,,\n" * 30_000]).layers
    assert (layer.problem.x_shape, layer.count) == ((1, 2, 8, 9), 2)
    log = f"{'convLogCmdFind' * 20_000}\n" + f"{DRIVER}\n" * 30_000
    assert [layer.count for layer in load_workload([log]).layers] == [30_000]


@posix_only
def test_a_huge_file_in_the_place_of_the_database_is_set_aside_unread():
    size = Path("huge.onnx").stat().st_size
    assert database_file.read(Path("huge.onnx")) == []
    assert Path("huge.onnx.corrupt1").stat().st_size == size
