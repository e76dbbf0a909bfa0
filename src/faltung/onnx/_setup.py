"""A session's options, whichever class they came in, and what they mean for each runtime."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from typing import Any

from faltung.onnx import _probes
from faltung.onnx._model import Model
from faltung.onnx._runtime import is_installed, onnxruntime
from faltung.onnx._settings import SessionOptions
from faltung.pickles import stored
from faltung.problem.errors import UnsupportedError

FOLDER = "session.model_external_initializers_file_folder_path"
_NO_DENORMALS = "session.set_denormal_as_zero"
_STOP_SPINNING = "session.force_spinning_stop"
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


def config_entry(settings: Any, key: str) -> str | None:
    with suppress(RuntimeError):  # as both classes say that there is none
        return str(settings.get_session_config_entry(key))
    return None


def as_given(settings: Any, threads: int) -> Any:
    """ONNX Runtime's form of the settings, with all that they ask for."""
    if not isinstance(settings, SessionOptions):
        return settings
    options = onnxruntime().SessionOptions()
    for name, value in vars(settings).items():
        if not name.startswith("_") and hasattr(options, name):
            its_type = type(getattr(options, name))  # it refuses our enumerations
            setattr(options, name, its_type(value))
    for key, value in settings._entries:
        options.add_session_config_entry(key, value)
    for method, arguments in (*settings._tensors, *settings._libraries):
        getattr(options, method)(*arguments)
    for field, name, size in settings._dimensions:
        way = "name" if field == "dim_param" else field
        getattr(options, f"add_free_dimension_override_by_{way}")(name, size)
    options.intra_op_num_threads = threads
    return options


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
            options = as_given(self._settings, threads)
        else:
            options = _probes.copy_of(self._settings)
        options.intra_op_num_threads, options.optimized_model_filepath = threads, ""
        options.execution_mode = onnxruntime().ExecutionMode.ORT_SEQUENTIAL  # one pool of threads
        if config_entry(options, _STOP_SPINNING) is None:
            # Its workers wait actively between its own nodes, and must not while ours run.
            options.add_session_config_entry(_STOP_SPINNING, "1")
        return options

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


def is_settings(value: Any) -> bool:
    """Whether it is of either class."""
    return isinstance(value, SessionOptions) or (
        is_installed() and isinstance(value, onnxruntime().SessionOptions)
    )


def _free_dimensions(shape: Any) -> dict[int, Any]:
    return {axis: dim for axis, dim in enumerate(shape.dim) if not dim.HasField("dim_value")}


def _overrides(field: str, value: str, dim: Any) -> bool:
    """Only denotations match in any letter case."""
    own: str = getattr(dim, field)
    return own == value or (field == "denotation" and own.lower() == value.lower())
