"""A session's options, whichever class they came in, and what they mean for each runtime."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from typing import Any

from faltung.onnx import _probes
from faltung.onnx._model import Model
from faltung.onnx._settings import FOLDER, SessionOptions
from faltung.ort.sessions import PlainOptions, config_entry, taking_turns
from faltung.pickles import stored
from faltung.problem.errors import UnsupportedError

_NO_DENORMALS = "session.set_denormal_as_zero"
_ARITHMETIC = (  # the entries that bear on the results of its CPU kernels
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "mlas.qnbit.force_fp32",
    "mlas.use_lut_gemm",
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.disable_double_qdq_remover",
    "session.disable_quant_qdq",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdq_matmulnbits_block_size",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
)


def as_given(settings: Any, threads: int) -> Any:
    """ONNX Runtime's form of the settings, with all that they ask for."""
    if not isinstance(settings, SessionOptions):
        return settings
    options = _plain(settings).made()
    options.intra_op_num_threads = threads
    return options


def _plain(settings: SessionOptions) -> PlainOptions:
    attributes = {
        name: int(value) if hasattr(type(value), "__members__") else value  # an enumeration
        for name, value in vars(settings).items()
        if not name.startswith("_")
    }
    calls = [("add_session_config_entry", entry) for entry in settings._entries]
    overrides = [
        (f"add_free_dimension_override_by_{'name' if field == 'dim_param' else field}", (key, size))
        for field, key, size in settings._dimensions
    ]
    return PlainOptions(attributes, [*calls, *settings._tensors, *settings._libraries, *overrides])


@stored("onnx.Setup")
class Setup:
    """A snapshot of the settings, for the sessions that run what faltung does not.

    It raises `UnsupportedError` for what only a session of the user's own would honour.
    `keywords` are those of ONNX Runtime's constructor.
    """

    def __init__(self, settings: Any, keywords: Mapping[str, Any], model: Model) -> None:
        self.keywords = dict(keywords)
        if getattr(settings, "enable_profiling", False):
            raise UnsupportedError("enable_profiling asks for a profile of ONNX Runtime")
        if config_entry(settings, _NO_DENORMALS) == "1":
            raise UnsupportedError(f"{_NO_DENORMALS} is set, and faltung keeps denormals")
        if isinstance(settings, SessionOptions):
            self._settings = copy(settings)
            source = next((method for method, _ in settings._tensors), None)
        else:
            source = self._examine(settings, model)
        if source:
            raise UnsupportedError(f"the options bring tensors of their own, by {source}")

    def fixed_sizes(self, model: Model) -> dict[str, dict[int, int]]:
        """By input and axis: the free dimensions that the settings override."""
        inputs = [each for each in model.proto.graph.input if each.name in model.inputs]
        free = {
            each.name: axes
            for each in inputs
            if (axes := _free_dimensions(each.type.tensor_type.shape))
        }
        if isinstance(self._settings, SessionOptions):
            return {
                name: {
                    axis: size
                    for field, value, size in self._settings._dimensions
                    for axis, dim in axes.items()
                    if _overrides(field, value, dim)
                }
                for name, axes in free.items()
            }
        shapes = _probes.input_shapes(self._settings, [i for i in inputs if i.name in free])
        return {
            name: {axis: shapes[name][axis] for axis in axes if type(shapes[name][axis]) is int}
            for name, axes in free.items()
        }

    def options(self, threads: int) -> Any:
        """A new object of ONNX Runtime's, for a session that takes turns with faltung."""
        if isinstance(self._settings, SessionOptions):
            return taking_turns(as_given(self._settings, threads), threads)
        return taking_turns(_probes.copy_of(self._settings), threads)

    @property
    def plain_options(self) -> PlainOptions:
        """As far as they can be told."""
        return _plain(self._stored()["_settings"])

    def _stored(self) -> dict[str, Any]:
        """ONNX Runtime's options neither pickle nor list their entries."""
        if isinstance(theirs := self._settings, SessionOptions):
            return vars(self)
        ours = SessionOptions(
            graph_optimization_level=int(theirs.graph_optimization_level),
            log_severity_level=theirs.log_severity_level,
            enable_cpu_mem_arena=theirs.enable_cpu_mem_arena,
        )
        for key in _ARITHMETIC:
            if (value := config_entry(theirs, key)) is not None:
                ours.add_session_config_entry(key, value)
        return vars(self) | {"_settings": ours}

    def _examine(self, settings: Any, model: Model) -> str | None:
        """Copy ONNX Runtime's own options, and name the method that gave them tensors, if any."""
        try:
            self._settings = _probes.copy_of(settings)
        except Exception as error:  # its errors have no common base
            if "initializer" not in str(error):
                raise
            return "add_external_initializers"
        self._settings.optimized_model_filepath = ""
        folder = {FOLDER: path} if (path := config_entry(settings, FOLDER)) else {}
        if model.has_files and _probes.has_files_in_memory(settings, folder):
            return "add_external_initializers_from_files_in_memory"
        return "add_initializer" if _probes.replaced(self._settings, model.constants) else None


def _free_dimensions(shape: Any) -> dict[int, Any]:
    return {axis: dim for axis, dim in enumerate(shape.dim) if not dim.HasField("dim_value")}


def _overrides(field: str, value: str, dim: Any) -> bool:
    """Only denotations match in any letter case."""
    own: str = getattr(dim, field)
    return own == value or (field == "denotation" and own.lower() == value.lower())
