"""What a user meets first: docstrings, the version, and the message for a missing extra."""

import inspect
from importlib import import_module

import pytest
from harness import run_python
from typer.testing import CliRunner

import faltung
from faltung.cli import app


def public_members(owner):
    """The methods and properties that we define, inherited ones included."""
    ours = [base for base in getattr(owner, "__mro__", ()) if base.__module__.startswith("faltung")]
    for base in ours:
        for name, member in vars(base).items():
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and (inspect.isfunction(member) or isinstance(member, property)):
                yield name, member


@pytest.mark.parametrize("suffix", ["", ".dask", ".onnx", ".signal", ".torch"])
def test_every_public_name_has_a_docstring(suffix):
    module = import_module(f"faltung{suffix}")
    named = {name: getattr(module, name) for name in module.__all__}
    for name, owner in list(named.items()):
        named |= {f"{name}.{inner}": member for inner, member in public_members(owner)}
    # A dataclass or a named tuple without one gets its signature.
    bare = [n for n, value in named.items() if (value.__doc__ or f"{n}(").startswith(f"{n}(")]
    assert bare == []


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
