"""Reading the pickles of release 0.1.0, which named private modules and held private state.

Pickle imports a module and takes a name from it. So each module that those pickles name can still
be imported, and answers to the names that it had. What they stand for is found by kind, and no
move or renaming needs a change here. Only a name's reuse in its old module would break them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from faltung.pickles.kinds import find


def upgraded(version: int, kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """An object's fields as they are stored today."""
    if version == 0 and kind == "graph.Network":
        kept = {name: state[name] for name in ("nodes", "inputs", "outputs")}
        return kept | {"fixed": state["_fixed"], "rules": state["_rules"]}
    if version == 0 and kind == "onnx.InferenceSession":
        old, settings = state["_schedules"], state["_settings"]
        return {"model": old._model, "setup": None, "built_under": old._options, "given": settings}
    return state


class _Remains:
    """For what is now derived as a pickle loads."""

    def __new__(cls, *fields: Any) -> _Remains:
        return super().__new__(cls)


class _Fields:
    """For a named tuple that is now stored as a plain one."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Forward:
    """An accelerated module had one as its `forward`, and gets a mark in its place."""

    intercepts = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, replaced = state["module"], state["replaced"]
        self._original = replaced or partial(type(module).forward, module)
        mark = find("torch.Mark")(self.intercepts, freeze=state["snapshot"] is not None)

        def migrate(attributes: dict[str, Any]) -> None:
            attributes["_faltung"] = mark
            if attributes.get("forward") is self:
                del attributes["forward"]
                attributes |= {} if replaced is None else {"forward": replaced}

        def fill(attributes: dict[str, Any]) -> None:
            del vars(module)["__setstate__"]
            migrate(attributes)
            module.__setstate__(attributes)

        if "_parameters" in vars(module):
            migrate(vars(module))
        else:  # pickle fills the module after this, and asks the instance for the method
            vars(module)["__setstate__"] = fill

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Another library may have wrapped it in turn."""
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._original,)


class _PassiveForward(_Forward):
    intercepts = False


def _kinds(prefix: str, names: str) -> dict[str, Any]:
    return {name: prefix + name.lstrip("_") for name in names.split()}


def _exported(module: str, names: str) -> dict[str, Any]:
    return {name: (module, name) for name in names.split()}


def _derived(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _Remains)


# By module and name: a kind, an exported name, or a class from above.
_NAMES: dict[str, dict[str, Any]] = {
    "_functional": _exported("faltung", "conv conv_transpose conv_dgrad conv_wgrad conv_bgrad"),
    "_layers": _kinds("", "Conv ConvTranspose"),
    "_packings": _kinds("", "Packings"),
    "_plan": _exported("faltung", "plan find"),
    "problem.activation": _kinds("", "Activation Clip LeakyReLU"),
    "problem.errors": _exported("faltung", "AssumptionWarning UnsupportedError"),
    "problem.formula": _kinds("graph.", "Ref Term"),
    "problem.geometry": _kinds("", "Geometry"),
    "problem.options": _kinds("", "Options"),
    "problem.problem": _kinds("", "Problem"),
    "problem.quantization": _kinds("", "Encoding Quantization"),
    "gpu.arrays": {"_unpickled": "gpu.array"},
    "graph.building.arranging": _kinds("graph.", "_total"),
    "graph.building.core": _kinds("graph.", "Tensor"),
    "graph.compiled": _kinds("graph.", "CompiledGraph"),
    "graph.graph": _kinds("graph.", "Graph"),
    "graph.network": {"Network": "graph.Network", "_Rule": _Fields, "Home": _Remains},
    "graph.node": _kinds("graph.", "Node Source"),
    "graph.ops.convolution": _kinds("graph.", "Convolution Sliding"),
    "graph.ops.padding": _kinds("graph.", "Pad"),
    "graph.ops.pointwise": _kinds("graph.", "Map Reduce"),
    "graph.ops.quantized": _kinds("graph.", "ByteOperands Levels"),
    "graph.ops.stencils": _kinds("graph.", "AdaptivePool Pool Resize"),
    "graph.ops.views": _kinds("graph.", "Broadcast Concat Reshape Slice Transpose"),
    "graph.report": _kinds("graph.", "NodeReport Profile"),
    "graph.sizes": _kinds("graph.", "Size"),
    "onnx._converters.arranging": _kinds("onnx.", "_index _last_part _reshaped"),
    "onnx._converters.shapes": _kinds("onnx.", "_divide"),
    "onnx._converters.windows": _kinds("onnx.", "_cropped_end _scaled"),
    "onnx._importer": _derived("Feed"),
    "onnx._model": _kinds("onnx.", "Model Node"),
    "onnx._native": _derived("NativePart"),
    "onnx._report": _kinds("onnx.", "PartReport Refusal Report"),
    "onnx._schedule": _derived("Schedule Schedules"),
    "onnx._session": _kinds("onnx.", "InferenceSession ModelMetadata NodeArg"),
    "onnx._settings": _kinds("onnx.", "ExecutionMode GraphOptimizationLevel SessionOptions"),
    "onnx._values": _kinds("onnx.", "Info"),
    "dask._cuts": _kinds("dask.", "Cut Share"),
    "dask._models": _kinds("dask.", "_Hybrid"),
    "dask._sources": _kinds("dask.", "Blocks Gathering Piece"),
    "dask._tasks": _kinds("dask.", "Output _Crop _Grid _add_up _chunk_task _run_tile _tile_task"),
    "torch._forward": {
        "Forward": _Forward,
        "LayerForward": _Forward,
        "PassiveForward": _PassiveForward,
    },
    "torch._frozen": _derived("Snapshot"),
    "torch._functional": _exported(
        "faltung.torch", "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
    ),
}
_MODULES = {f"faltung.{module}": names for module, names in _NAMES.items()}


def _former(module: str, name: str) -> Any:
    match _MODULES[module].get(name):
        case None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        case str(kind):
            return find(kind)
        case (package, exported):
            return getattr(import_module(package), exported)
        case stand_in:
            return stand_in


def _add_former_names(module: ModuleType) -> None:
    lookup: Callable[[str], Any] = partial(_former, module.__name__)
    vars(module)["__getattr__"] = lookup


class _Loader:
    """`own` is the module's loader, or None if the module is gone."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._own and module.__spec__:
            module.__loader__ = module.__spec__.loader = self._own
            self._own.exec_module(module)
        _add_former_names(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, found), None) or ModuleSpec(name, None)
        spec.loader = cast(Any, _Loader(spec.loader))  # its base class is slow to import
        return spec


def serve_former_names() -> None:
    """Pickle imports `faltung` before any module within it, and that calls this."""
    sys.meta_path.insert(0, _Finder())
    for name in _MODULES.keys() & sys.modules.keys():
        _add_former_names(sys.modules[name])
