"""Built-in workloads, CSV files, and the variants of a layer that flags ask for."""

import re

import numpy as np
import pytest

import faltung
from faltung import Problem
from faltung.api.reference import reference_conv
from faltung.bench.cases import Case
from faltung.bench.layers import Layer
from faltung.bench.notations.reading import WorkloadError
from faltung.bench.workloads import BUILT_IN, load_workload

HEADER = "name,count,in_channels,out_channels,size,kernel,stride,padding,dilation,groups,transposed"
TABLE = f"{HEADER}\ncafé,2,4,1024,8x9,3,1,1x0,1,2,0\nup,1,8,4,5,2,2,0,1,1,1\n"
AS_CONV = {"memory_format": "channels_last", "packed": True}
LAYERS = [
    Layer("café", 2, Problem((1, 4, 8, 9), (1024, 2, 3, 3), padding=(1, 0), groups=2, **AS_CONV)),
    Layer("up", 1, Problem((1, 8, 5), (8, 4, 2), stride=2, transposed=True, **AS_CONV)),
]


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "layers.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_workload([str(path)])

    return write_and_load


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_workloads_load(name):
    workload = load_workload([name])
    assert len(workload.layers) == len(BUILT_IN[name].read_text().splitlines()) - 1
    assert not workload.notes


@pytest.mark.parametrize(
    ("name", "published_gmac"),
    [("resnet50", 4.09), ("resnet18", 1.81), ("vgg16", 15.35), ("mobilenet_v2", 0.30)],
)
def test_operation_counts_are_the_published_ones(name, published_gmac):
    flop = sum(layer.count * layer.flop for layer in load_workload([name]).layers)
    assert flop / 2e9 == pytest.approx(published_gmac, abs=0.005)


SAVED = {
    "plain": TABLE,
    "BOM and CRLF": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "tabs": TABLE.replace(",", "\t"),
    "semicolons": TABLE.replace(",", ";").replace("8x9", "8\u00d79"),
    "separator hint": "sep=;\n" + TABLE.replace(",", ";"),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', TABLE),
    "header case": TABLE.replace(HEADER, HEADER.title().replace("_", " ")),
    "empty cells and rows": TABLE.replace("\n", ",,\n\n") + ",,,,,,,,,,,,\n",
    "title": "Layers, by size,,\n\n" + TABLE,
    "remarks and a total": TABLE.replace("\n", ",Remarks\n") + "Total,3\n",
    "from Markdown": f"```csv\n{TABLE}```\n",
    "spaces": TABLE.replace(",", " , ").replace("8x9", "8 X 9"),
    "number formats": TABLE.replace("1024", '"1,024.00"').replace(",2,0\n", ",2.0,FALSE\n"),
    "exponents": TABLE.replace("1024", "1.024E+03").replace(",2,4,", ",2.00E+00,4e0,"),
    "full width": TABLE.replace("8x9", "\uff18\uff58\uff19"),
}


@pytest.mark.parametrize("form", SAVED)
def test_as_spreadsheets_save_it(load, form):
    assert load(SAVED[form]).layers == LAYERS


def test_optional_columns(load):
    header = "size,kernel,in_channels,out_channels,batch,padding,direction,dtype,layout,activation"
    rows = "8x9,3,2,4,5,0:1x2,dgrad,float64,contiguous,\n8,2,2,4,,same,,,,relu\n8,1,1,1,,,,int4,,"
    workload = load(f"{header}\n{rows}")
    first, second = workload.layers
    assert first.name == "2to4_8x9_k3"
    assert first.problem == Problem(
        (5, 2, 8, 9), (4, 2, 3, 3), padding=[(0, 1), 2], direction="dgrad", dtype="float64"
    )
    assert second.problem == Problem(
        (1, 2, 8), (4, 2, 2), padding="same", activation="relu", **AS_CONV
    )
    assert re.search("line 4: .* no int4;", workload.notes[0])


def test_short_row_takes_defaults_and_says_so(load):
    workload = load(f"{TABLE}a,1,4,4,8x8,3x3\n")
    assert workload.layers[-1].problem.stride == (1, 1)
    assert "line 4: fewer cells" in workload.notes[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("a,1,4,4,8,8,3,1,0,1,1,0", "12 cells, but the header has 11"),
        ("a,1,,4,8x8,3,1,0,1,1,0", "in_channels is empty"),
        ("a,two,4,4,8x8,3,1,0,1,1,0", "count is 'two'; expected an integer from 1 up"),
        ("a,1,4,4,8x8,3,1,0,1,0,0", "groups is '0'"),
        ("a,1,4,4,8*8,3,1,0,1,1,0", "size is '8*8'"),
        ("a,1,4,4,8.5,3,1,0,1,1,0", "size is '8.5'"),
        ("a,1,4,4,16.000,3,1,0,1,1,0", "could be 16 or 16000"),
        ("a,1,4,1.02E+03,8,3,1,0,1,1,0", "out_channels is '1.02E+03', which may be rounded"),
        ("a,1,4,4.5E+00,8,3,1,0,1,1,0", "out_channels is '4.5E+00'; expected an integer"),
        ("a,1,4,4,8x8x8x8,3,1,0,1,1,0", "one to three axes"),
        ("a,1,4,4,8x8,3x3x3,1,0,1,1,0", "kernel has 3 axes, but size has 2"),
        ("a,1,4,4,8x8,3,0,0,1,1,0", "stride is '0'; expected an integer from 1 up"),
        ("a,1,4,4,8x8,3,1,-1,1,1,0", "padding is '-1'; expected an integer from 0 up"),
        ("a,1,4,6,8x8,3,1,0,1,4,0", "groups is 4, which must divide"),
        ("a,1,4,4,8x8,3,1,0,4,1,0", "does not fit"),
        ("a,1,4,4,8x8,3,1,0,1,1,maybe", "transposed is 'maybe'; expected 1 or 0"),
    ],
)
def test_bad_row_names_line_and_cause(load, line, cause):
    with pytest.raises(WorkloadError, match=f"layers.csv, line 6: .*{re.escape(cause)}"):
        load(f"A title\n{TABLE}\n{line}\nfine,1,4,4,8,3,1,0,1,1,0\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no layers"),
        (HEADER, "no layers"),
        ("name,size,kernel", "line 1: the header lacks in_channels, out_channels"),
        (HEADER.replace("padding", "pad"), "line 1: unknown column 'pad'; if it is padding"),
        (f"{HEADER},size", "line 1: column 'size' appears twice"),
        (b"PK\x03\x04\x14\x00\x06\x00", "not a text file"),
        (TABLE.encode("utf-16"), 'line 1: .* save it as "CSV UTF-8"'),
        (TABLE.encode("utf-16-le"), 'save it as "CSV UTF-8"'),
        (HEADER.encode("utf-16-be"), 'save it as "CSV UTF-8"'),
        (TABLE.encode("cp1252"), 'line 2: .* save it as "CSV UTF-8"'),
    ],
)
def test_bad_file(load, content, message):
    with pytest.raises(WorkloadError, match=message):
        load(content)


def test_sources(tmp_path):
    (tmp_path / "prose").write_text("Nothing here is a layer.")
    with pytest.raises(WorkloadError, match="prose: found no CSV header"):
        load_workload([str(tmp_path / "prose")])
    with pytest.raises(WorkloadError, match="directory"):
        load_workload([str(tmp_path)])
    assert load_workload([TABLE]).layers == LAYERS
    assert len(load_workload(["vgg16", "resnet18"]).layers) == 9 + 11


@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": 2, "padding": 1, "output_padding": 1},
        {"stride": 3, "padding": [(0, 2)], "groups": 2},
        {"dilation": 3, "padding": 2, "output_padding": 2},
    ],
)
def test_gradients_of_a_transposed_layer_are_its_adjoints(geometry):
    problem = Problem((2, 4, 6), (4, 3, 3), transposed=True, **geometry)
    dgrad, wgrad = (Layer("up", 1, problem).towards(d) for d in ("dgrad", "wgrad"))
    case, dy = Case(problem), np.random.default_rng(1).standard_normal(problem.y_shape)
    sliding = {name: getattr(dgrad.problem, name) for name in ("stride", "padding", "dilation")}

    dx = reference_conv(dy, case.w, groups=problem.groups, **sliding)

    assert np.vdot(dx, case.x) == pytest.approx(np.vdot(dy, case.reference()))
    assert (dgrad.direction, dgrad.problem.x_shape) == ("dgrad", problem.y_shape)
    assert (wgrad.direction, wgrad.problem.y_shape) == ("wgrad", problem.x_shape)
    assert dgrad.flop == wgrad.flop == Layer("up", 1, problem).flop


def test_another_batch_keeps_the_memory_order():
    x, w = np.ones((1, 6, 5, 3), np.float32), np.ones((2, 2, 3, 4), np.float32)
    logged = faltung.Conv(w, data_format="channels_last").plan(x).problem
    expected = Problem((8, 3, 6, 5), (4, 3, 2, 2), **AS_CONV)
    assert Layer("a", 1, logged).but(batch=8).problem == expected
