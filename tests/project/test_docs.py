"""The manual: its code runs, its commands parse and its links resolve."""

import doctest
import re
import shlex
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from support.harness import FAMILIES, Case, normal
from support.onnx_models import Builder
from typer.main import get_command

import faltung
from faltung.bench.workloads import load_workload
from faltung.cli import app
from faltung.onnx._converters.node_view import ON_TENSORS
from faltung.planner import backends

ROOT = Path(__file__).parents[2]
MANUAL = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", *MANUAL]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, *languages):
    """The language, the code and the number of lines before it."""
    text = read(page)
    found = (match for match in FENCE.finditer(text) if match[1] in languages)
    return [(match[1], match[2], text.count("\n", 0, match.start(2))) for match in found]


def run(page, names, languages=("python", "pycon"), edit=str):
    """A page's blocks in order, in one namespace. Sessions must print what the page shows."""
    for language, code, line in blocks(page, *languages):
        if language == "python":
            exec(compile("\n" * line + edit(code), ROOT / page, "exec"), names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page, page, line)
            assert not doctest.DocTestRunner(verbose=False).run(session, clear_globs=False).failed
    return SimpleNamespace(**names)


# What a page's prose takes as given. Files are written to the current folder.


def onnx_model(path, name, shape):
    """A convolution to two classes."""
    model, w = Builder(), normal((2, shape[1], *[3] * (len(shape) - 2)))
    y = model.Conv(model.input(name, shape), w, pads=[1] * 2 * (len(shape) - 2))
    Path(path).write_bytes(model.model(y).SerializeToString())


def classifier():
    onnx_model("resnet50.onnx", "images", (1, 3, 8, 8))
    return {"images": normal((1, 3, 8, 8))}


def torch_model():
    import torch

    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU())
    return {"model": model, "x": torch.randn(1, 3, 8, 8)}


def volume():
    import zarr

    onnx_model("unet.onnx", "x", (1, 1, "depth", "height", "width"))
    zarr.save_array("brain.zarr", np.arange(8**3, dtype=np.uint16).reshape(8, 8, 8))
    return {}


GIVEN = {
    "README.md": lambda: classifier() | torch_model(),
    "docs/applications.md": classifier,
    "docs/dask.md": volume,
    "docs/onnx.md": classifier,
    "docs/pytorch.md": torch_model,
    "docs/saved-models.md": classifier,
}
TESTED_APART = {"CONTRIBUTING.md", "docs/gpu.md"}
WITH_CODE = [page for page in PAGES if blocks(page, "python", "pycon")]


@pytest.fixture(autouse=True)
def _pages_leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    faltung.cache_clear()


@pytest.mark.parametrize("page", [page for page in WITH_CODE if page not in TESTED_APART])
def test_the_code_runs(page):
    given = GIVEN.get(page, dict)()
    assert vars(run(page, dict(given))).keys() > {*given, "__builtins__"}


def test_the_code_for_gpus_runs(gpu):
    gpu.computes = False  # The interpreter would take hours over so large a search.
    page = run("docs/gpu.md", {}, edit=lambda code: code.replace('"cuda"', f'"{gpu.device}"'))
    assert (page.y.shape, page.y.dtype) == (page.x.shape, page.x.dtype)


@pytest.fixture
def contributed():
    """What the examples for contributors define. Their operator is registered meanwhile."""
    with patch.dict(ON_TENSORS):
        yield run("CONTRIBUTING.md", {"__name__": __name__}, ["python"])


def test_the_example_of_assembly_shows_the_products(contributed):
    assert "vfmadd" in contributed.listing


@pytest.mark.usefixtures("contributed")
def test_the_example_of_an_operator_is_right(monkeypatch):
    for module in (
        "_converters",
        "_partitioner",
        "_partitions",
    ):  # which listed the operators as they were imported
        monkeypatch.setattr(f"faltung.onnx.{module}.OPERATORS", {"Cosh"})
    model, x = Builder(), np.float32([-89, -1, 0, 1e-3, 20, 89])
    cosh = model.model(model.Cosh(model.input("x", x.shape)))
    session = faltung.onnx.InferenceSession(cosh)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], np.cosh(np.float64(x)), rtol=1e-6)
    assert session.report().is_native


def test_the_example_of_an_algorithm_is_right(contributed, monkeypatch):
    algorithms = (*backends._CPU.algorithms, contributed.Naive())
    monkeypatch.setattr(backends, "_CPU", backends._CPU._replace(algorithms=algorithms))
    run("CONTRIBUTING.md", vars(contributed), ["pycon"])

    geometry = {"stride": (1, 2, 1), "dilation": (1, 1, 2), "groups": 2, "padding": 1}
    odd = Case((2, 6, 4, 7, 5), (22, 3, 2, 3, 2), geometry, layout="contiguous")
    for case in [
        FAMILIES["dense"].but(bias=True, residual="out", activation="relu"),
        FAMILIES["depthwise"].but(dtype="float16"),
        odd.but(geometry=geometry | {"padding_mode": "reflect"}, dtype="float64"),
        odd.going("dgrad"),
    ]:
        case.check(case.plans(algorithms=["naive"], every=True))
    with faltung.options(algorithm="naive"), pytest.raises(faltung.UnsupportedError, match="terms"):
        Case((1, 64, 4, 4), (8, 64, 3, 3)).call()


def commands(page):
    """The words of each command in the shell blocks, without variables and redirections."""
    for _, code, _ in blocks(page, "sh"):
        for command in re.split(r"[\n;|]", re.sub(r" +# .*|2?> \S+", "", code)):
            if words := shlex.split(re.sub(r"^(\s*[A-Z_]+=\S+)+", "", command)):
                yield words


def parsed(words):
    """The arguments of a subcommand, as the command line reads them."""
    command = get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context(command.name, words).params


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_the_commands_parse(page):
    Path("shapes.txt").write_text("ic3ih8oc4kh3")
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    for program, *words in commands(page):
        if program == "faltung":
            # An option that a command lacks would pass for part of the problem, so read that too.
            first, *rest = parsed(words).get("source") or ["-"]
            if first == "-" or first.endswith((".onnx", ".log")):
                assert not [word for word in rest if word.startswith("-")]
            else:
                assert load_workload([first, *rest]).layers
        elif program == "make":
            assert f"\n{words[0]}:" in read("Makefile")
        elif program == "pip":
            assert set(re.findall(r"\[(\w+)\]", " ".join(words))) <= extras.keys()
        else:
            assert program == "python"
            path = words[2] if words[:2] == ["-m", "pytest"] else words[0]
            assert "/" not in path or (ROOT / path).exists()


def test_the_example_of_a_table_is_read():
    ((_, table, _),) = blocks("docs/workloads.md", "csv")
    workload = load_workload([table])
    assert (len(workload.layers), workload.notes) == (table.count("\n") - 1, [])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", FENCE.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_the_source_files_that_are_named_exist(page):
    for path in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", read(page)):
        found = any((folder / path).exists() for folder in (ROOT, ROOT / "src" / "faltung"))
        assert found or path == "code/", path


def test_the_readme_lists_every_page():
    assert [page for page in MANUAL if f"]({page}) |" not in read("README.md")] == []


def test_the_readme_names_the_wheel_of_this_version():
    for page in "README.md", "docs/saved-models.md":
        assert f"faltung-{faltung.__version__}-py3-none-any.whl" in read(page)
