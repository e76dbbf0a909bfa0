"""What a user meets first: names, docstrings, the version, and the message for a missing extra."""

import inspect
import pkgutil
import re
import sys
from importlib import import_module

import pytest
from support.harness import run_python
from typer.testing import CliRunner

import faltung
from faltung.cli import app

SUBMODULES = "dask", "ndimage", "onnx", "onnx.backend", "signal", "torch"
MODULES = ["faltung", *(f"faltung.{name}" for name in SUBMODULES)]
ARRAYS = {"x", "w", "dy", "input", "weight", "in1", "input_feed", "inputs", "tensors", "a"}
OPAQUE = {"Activation", "Encoding", "Nest"}  # A problem holds these for the algorithms.
# Such as (N, C, *spatial), or else words that relate the result's shape to the arguments'.
A_SHAPE = re.compile(r"\([NKC],|shape|broadcast|each element|\bax[ie]s\b", re.IGNORECASE)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("faltung")


def members(owner):
    """The public methods and properties that we define, inherited ones included."""
    for base in filter(is_ours, getattr(owner, "__mro__", ())):
        for name, member in vars(base).items():
            member = member.fget if isinstance(member, property) else member
            if (name == "__call__" or not name.startswith("_")) and inspect.isfunction(member):
                yield f"{owner.__name__}.{name}", member


def classes_given(value):
    """Ours that a function returns, or that a class has as fields."""
    hints = inspect.get_annotations(value)
    text = str(hints.get("return") if inspect.isfunction(value) else list(hints.values()))
    known = vars(sys.modules[value.__module__])
    named = (known.get(word) for word in re.findall(r"\w+", text))
    return [(each.__name__, each) for each in named if inspect.isclass(each) and is_ours(each)]


@pytest.fixture(scope="module")
def public():
    """The name of all that is exported, and of all that a user can reach from there."""
    modules = map(import_module, MODULES)
    waiting = [(f"{m.__name__}.{name}", getattr(m, name)) for m in modules for name in m.__all__]
    found = {}
    while waiting:
        name, value = waiting.pop()
        if callable(value) and value not in found and name not in OPAQUE:
            found[value] = name
            waiting += [*members(value), *classes_given(value)]
    return found


def test_every_public_name_has_a_docstring(public):
    assert {"Graph.conv", "Profile.seconds", "NodeArg"} <= set(public.values())
    # A dataclass or a named tuple without one gets its signature.
    bare = [n for v, n in public.items() if re.match(rf"{v.__name__}\(|$", v.__doc__ or "")]
    assert bare == []


def test_whatever_takes_an_array_states_its_shape(public):
    def takes_an_array(value):
        function = vars(value).get("__init__") if inspect.isclass(value) else value
        return inspect.isfunction(function) and ARRAYS & set(inspect.signature(function).parameters)

    silent = [n for v, n in public.items() if takes_an_array(v) and not A_SHAPE.search(v.__doc__)]
    assert silent == []


@pytest.mark.parametrize("name", [name for name in MODULES[1:] if "backend" not in name])
def test_a_front_end_hides_its_modules(name):
    module = import_module(name)
    inner = {each.name for each in pkgutil.iter_modules(module.__path__)}
    assert {each for each in inner if not each.startswith("_")} <= set(module.__all__)


def test_completion_offers_the_public_names_alone():
    assert {name for name in dir(faltung) if not name.startswith("_")} == set(faltung.__all__)


def test_the_command_prints_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"faltung {faltung.__version__}\n"


def test_a_missing_extra_says_what_to_install():
    script = """
    import sys
    sys.modules.update(dask=None, onnx=None, torch=None)
    import faltung
    from typer.testing import CliRunner
    from faltung.cli import app
    for extra in "dask", "onnx", "torch":
        try:
            getattr(faltung, extra)
        except ModuleNotFoundError as error:
            print(error)
    print(CliRunner().invoke(app, ["run", "model.onnx"]).stderr)
    """
    commands = [line.rpartition(": ")[2] for line in run_python(script).splitlines()]
    assert commands == [f'pip install "faltung[{x}]"' for x in ("dask", "onnx", "torch", "onnx")]
