"""What a session of ONNX Runtime becomes under the patch.

It stays an instance of the class that the application named, and gains a base that passes the
calls to faltung. For all else, and to raise ONNX Runtime's own errors, it borrows the state of a
session that has the whole model.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from faltung.onnx._files import name_of
from faltung.onnx._model import mentions_convolutions
from faltung.onnx._report import Report
from faltung.onnx._session import InferenceSession
from faltung.onnx._whole import is_refusal
from faltung.ort import background
from faltung.ort.binding import IOBinding
from faltung.ort.library import onnxruntime
from faltung.ort.sessions import initialize, session_class
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import current_options, options, threads_were_chosen
from faltung.problem.values import lazy
from faltung.system.cores import allowed_cores

_CPU = "CPUExecutionProvider"
_LOCAL = _CPU, "AzureExecutionProvider"  # the second comes with every build, and takes no nodes
_Theirs: Any = session_class()
# Each is told what became of a new session.
observers: list[Callable[[str, InferenceSession | None], object]] = []


def accelerate(
    session: Any,
    path_or_bytes: Any = None,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **keywords: Any,
) -> bool:
    """Make a new session run on faltung. If this is False, it is ONNX Runtime's to set up."""
    session.__class__ = plain = vars(type(session)).get("_plain", type(session))
    source = os.fspath(path_or_bytes) if isinstance(path_or_bytes, os.PathLike) else path_or_bytes
    try:
        names = _local_providers(providers, provider_options, sess_options)
        if not (isinstance(source, str | bytes) and mentions_convolutions(source)):
            raise UnsupportedError("it has no convolutions")
        # ONNX Runtime ignores OMP_NUM_THREADS, which Ultralytics for one sets to 1 for PyTorch.
        is_chosen = threads_were_chosen(current_options())
        with options() if is_chosen else options(threads=allowed_cores()):
            ours = InferenceSession._on_faltung(source, sess_options, keywords)
    except Exception as error:  # If the fault is the caller's, ONNX Runtime will say so.
        _tell(f"{name_of(source)} stays on ONNX Runtime: {error}", None)
        return False
    _tell(f"{name_of(source)} runs on faltung", ours)
    session.__class__ = _accelerated(plain)
    path, content = (source, None) if isinstance(source, str) else (None, source)
    vars(session).update(_faltung=ours, _providers=names, _model_path=path, _model_bytes=content)
    vars(session).update(_given_options=sess_options, _keywords=keywords)
    return True


class AcceleratedSession(_Theirs):  # type: ignore[misc]
    _plain = _Theirs
    _faltung: InferenceSession

    def run(
        self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        try:
            return self._faltung.run(output_names, input_feed, run_options)
        except Exception as error:
            if not is_refusal(error):
                raise
        return list(super().run(output_names, input_feed, run_options))

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        arguments = output_names, input_dict_ort_values, run_options
        try:
            return self._faltung.run_with_ort_values(*arguments)
        except Exception as error:
            if not is_refusal(error):
                raise
        return list(super().run_with_ort_values(*arguments))

    def run_async(
        self,
        output_names: Any,
        input_feed: Mapping[str, Any],
        callback: background.Callback,
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        run = partial(AcceleratedSession.run, self, output_names, dict(input_feed), run_options)
        background.start(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        return self._faltung.io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, IOBinding):
            self._faltung.run_with_iobinding(iobinding, run_options)
        else:
            super().run_with_iobinding(iobinding, run_options)

    def report(self) -> Report:
        return self._faltung.report()

    def get_inputs(self) -> Sequence[Any]:
        return self._inputs_meta

    def get_outputs(self) -> Sequence[Any]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> Sequence[Any]:
        return self._faltung.get_overridable_initializers()

    def get_modelmeta(self) -> Any:
        return self._faltung.get_modelmeta()

    def get_session_options(self) -> Any:
        return self._given_options or onnxruntime().SessionOptions()

    def get_provider_options(self) -> dict[str, Any]:
        return {name: {} for name in self._providers}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Another device makes it an ordinary session."""
        try:
            self._providers = _local_providers(providers, provider_options, None)
        except (UnsupportedError, TypeError):
            arguments = self._model_path or self._model_bytes, self._given_options, providers
            initialize(self, *arguments, provider_options, **self._keywords)
            self.__class__ = self._plain
            del self._faltung

    @lazy
    def _inputs_meta(self) -> Sequence[Any]:
        return self._faltung.get_inputs()

    @lazy
    def _outputs_meta(self) -> Sequence[Any]:
        return self._faltung.get_outputs()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A subclass that restores itself goes by its own name, since ours has none."""
        if hasattr(self._plain, "__setstate__"):
            return object.__new__, (self._plain,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or not name.startswith("_") or name == "_faltung":
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._faltung._opened.whole_session.opened, name)


def _tell(message: str, session: InferenceSession | None) -> None:
    logging.getLogger("faltung.onnx").info(message)
    for observer in observers:
        observer(message, session)


@lru_cache(maxsize=64)
def _accelerated(plain: type) -> type:
    """A subclass comes first, so that its own methods reach ours through `super`."""
    if plain is _Theirs:
        return AcceleratedSession
    names = {"_plain": plain, "__module__": plain.__module__}
    return type(plain.__name__, (plain, AcceleratedSession), names)


def _local_providers(providers: Any, provider_options: Any, settings: Any) -> list[str]:
    """As the session will list them. It is an `UnsupportedError` if one is not the CPU."""
    names = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
    if others := [name for name in names if name not in _LOCAL]:
        raise UnsupportedError(f"it asks for {others[0]}")
    if any(provider_options or ()) or (settings is not None and settings.has_providers()):
        raise UnsupportedError("its options configure providers")
    return list(dict.fromkeys([*names, _CPU]))
