"""The session: ONNX Runtime's interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from faltung.api.entries import entry_point
from faltung.graph.report import Profile
from faltung.onnx import _probes, _runtime, _signature
from faltung.onnx._branches import divide
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._feeds import checked_feed
from faltung.onnx._model import Model, as_source, load
from faltung.onnx._report import Report, whole_report
from faltung.onnx._rewrites import rewritten
from faltung.onnx._runtime import HostSession
from faltung.onnx._saving import Calls, save_session
from faltung.onnx._settings import SessionOptions
from faltung.onnx._setup import FOLDER, Setup, is_settings
from faltung.onnx._values import Info
from faltung.onnx._variants import Variants
from faltung.onnx._whole import may_be_offered, own_session, warn_of_host
from faltung.ort.feeds import check_output_names
from faltung.ort.interface import Interface, ModelMetadata, NodeArg
from faltung.ort.sessions import config_entry
from faltung.ort.termination import terminable
from faltung.ort.values import as_ort_value
from faltung.pickles import stored
from faltung.problem.checks import integer
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import MAX_THREADS, Options, current_options, options
from faltung.problem.values import lazy


@stored("onnx.InferenceSession")
class InferenceSession(Interface):
    """Runs an ONNX model from a path or bytes, as `onnxruntime.InferenceSession` does.

    What faltung lacks runs on ONNX Runtime, and `report()` says what runs where. A session keeps
    the options that it was built under, and any number of threads may run it. It runs on the CPU,
    whichever providers are named.
    """

    _host: HostSession | None = None  # if it has the whole model, in every call

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._open(as_source(path_or_bytes), sess_options, kwargs, may_hand_over=True)

    @classmethod
    def _on_faltung(
        cls, source: str | bytes, settings: Any, keywords: Mapping[str, Any]
    ) -> InferenceSession:
        """It raises where ONNX Runtime would run all of the model."""
        session = cls.__new__(cls)
        session._open(source, settings, keywords, may_hand_over=False)
        partitions = session._partitions
        if (latest := partitions.latest) and not (
            latest.report.convolution_share or partitions.is_provisional
        ):
            partitions.warn_of_share(latest.report)
            raise UnsupportedError(f"no part of it would gain:\n{latest.report}")
        return session

    def _open(
        self, source: str | bytes, given: Any, keywords: Mapping[str, Any], may_hand_over: bool
    ) -> None:
        self._settings = settings = SessionOptions() if given is None else given
        if not is_settings(settings):
            raise TypeError(f"sess_options must be a SessionOptions or None, got {given!r}")
        threads = min(integer("intra_op_num_threads", settings.intra_op_num_threads), MAX_THREADS)
        model = None
        with options(threads=threads) if threads > 0 else options():
            threads = current_options().threads
            try:
                model = load(source, config_entry(settings, FOLDER))
                setup = Setup(settings, keywords, model)
                model.fix_sizes(setup.fixed_sizes(model))
                self._partitions = divide(rewritten(model), setup)
            except Exception as error:
                if not (may_hand_over and may_be_offered(source, error)):
                    raise
                try:
                    self._host = own_session(source, settings, keywords, threads)
                except InvalidModelError:
                    if model is None:  # and so the error tells what is wrong with the file
                        raise error from None
                    raise
                self._report = whole_report(model, str(error))
                warn_of_host(model, "all of its convolution work", str(error))
            else:
                if getattr(settings, "optimized_model_filepath", ""):
                    own_session(source, settings, keywords, threads)  # which writes that file

    @entry_point
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, with the shapes of `get_outputs`.

        Only those are computed.

        input_feed: for each of `get_inputs`, an array of its shape and type, with any strides.
        run_options: ONNX Runtime's `RunOptions`.
        """
        if self._host:
            return self._host.run(output_names or [], input_feed, run_options)
        model = self._model
        names = check_output_names(output_names, model.outputs)
        values, reason = checked_feed(model, input_feed)
        self._calls.note(values)
        if run_options is None:
            return self._run(names, values, None, reason)
        with terminable(run_options):
            if model.overridable and _probes.feeds_inputs(run_options):
                reason = "run_options has active adapters"
            return self._run(names, values, run_options, reason)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, from and to ONNX Runtime's `OrtValue`s."""
        arguments = output_names, input_dict_ort_values, run_options
        if self._host or not all(each.type.startswith("tensor") for each in self.get_outputs()):
            return list(self._delegate("run_with_ort_values", *arguments))
        return list(map(as_ort_value, self.run(*arguments)))

    def save(
        self, path: Any, *feeds: Mapping[str, Any], isa: str | Sequence[str] = "native"
    ) -> None:
        """Write a file for `faltung.load`, with machine code for calls like the `feeds`.

        Without any, it is for the sizes that the session has run at, or else those of the model.
        isa: the CPUs to build for, among "native", "sse", "avx2", "avx512" and "neon".
        """
        if self._host:
            raise UnsupportedError(
                "a session that ONNX Runtime runs whole has nothing to save: "
                f"{self._report.handed_over[0]}"
            )
        save_session(self, path, feeds, isa)

    def report(self) -> Report:
        """What runs where. Print it, or read its `parts`, `graphs` and `unsupported`.

        It covers the outputs that the latest call asked for.
        """
        if self._host:
            return self._report
        latest, reasons = self._variants.latest.latest, self._partitions.fallback.reasons
        if latest is None and not reasons:
            raise RuntimeError(
                f"run the model first: its graph depends on {self._partitions.parameters}"
            )
        return replace(latest.report if latest else Report((), (), 0), handed_over=reasons)

    def profile(self, input_feed: Mapping[str, Any], repeats: int = 5) -> list[Profile]:
        """For each of the report's `graphs`, each node's time and shape. It is fed as `run` is."""
        self.run(None, input_feed)
        if self._host:
            return []
        values, reason = checked_feed(self._model, input_feed)
        if reason or self._partitions.fallback.has_rescued(values):
            return []
        return (
            self._variants.find(self._model.outputs, values).find(values).profile(values, repeats)
        )

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each. A size that varies is a name or None."""
        if self._host:
            return _arguments(self._host.opened.get_inputs())
        stated = self._model.proto.graph.input
        return [_signature.argument(each) for each in stated if each.name in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """As `get_inputs`, in the order of `run`'s results. What is not declared is inferred."""
        if self._host:
            return _arguments(self._host.opened.get_outputs())
        return _arguments(self._output_arguments)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that a call may feed."""
        if self._host:
            return _arguments(self._host.opened.get_overridable_initializers())
        return list(map(_signature.argument, self._model.overridable))

    def get_session_options(self) -> Any:
        """The `sess_options` that were given, or the defaults."""
        return self._settings

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, names, descriptions, version and `custom_metadata_map`."""
        if self._host:
            theirs = self._host.opened.get_modelmeta()
            return ModelMetadata(*(getattr(theirs, field) for field in ModelMetadata._fields))
        return _signature.metadata(self._model)

    if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

        def __getattr__(self, name: str) -> Any:
            """ONNX Runtime's other methods, such as `end_profiling`, use the whole model there."""
            if name.startswith("_") or not _runtime.has_method(name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return partial(self._delegate, name)

    def _run(
        self, names: Sequence[str], values: Mapping[str, Any], run_options: Any, reason: str
    ) -> list[Any]:
        fallback = self._partitions.fallback
        if reason:
            return fallback.run(names, values, run_options, reason)
        try:
            variant = self._variants.find(names, values)
        except Exception as error:
            return fallback.rescue(error, names, values, run_options)
        return variant.run(names, values, run_options)

    def _delegate(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        if method.startswith("run") and not self._host:
            self._partitions.fallback.note(f"{method} is called")
        return self._whole_session.call(method, *arguments, **keywords)

    def _stored(self) -> dict[str, Any]:
        if self._host:
            raise TypeError(
                "a session that ONNX Runtime runs whole cannot be pickled: "
                f"{self._report.handed_over[0]}"
            )
        own, given = self._partitions, self._settings
        ours = given if isinstance(given, SessionOptions) else own._setup._stored()["_settings"]
        derived = "_partitions", "_settings", "_output_arguments", "_variants", "_calls"
        return {name: value for name, value in vars(self).items() if name not in derived} | {
            "model": own._model,
            "setup": own._setup,
            "built_under": own._options,
            "given": ours,
        }

    def _restore(
        self, model: Model, setup: Setup | None, built_under: Options, given: Any, **others: Any
    ) -> None:
        """The model is divided again, for the machine that it lands on."""
        vars(self).update(others, _settings=given)
        with options(**built_under._asdict()):
            self._partitions = divide(model, setup or Setup(given, {}, model))

    @property
    def _model(self) -> Model:
        return self._partitions._model

    def _bare(self) -> InferenceSession:
        """To be pickled, without a subclass and its attributes."""
        bare = InferenceSession.__new__(InferenceSession)
        bare._partitions, bare._settings = self._partitions, self._settings
        return bare

    @lazy
    def _calls(self) -> Calls:
        return Calls()

    @lazy
    def _variants(self) -> Variants:
        return Variants(self._partitions)

    @property
    def _whole_session(self) -> HostSession:
        return self._host or self._partitions.fallback.session

    @property
    def _inputs(self) -> dict[str, Info]:
        if self._host:
            return {each.name: _signature.info(each) for each in self.get_inputs()}
        return self._model.inputs

    @lazy
    def _output_arguments(self) -> list[NodeArg]:
        latest = self._partitions.latest
        if latest and not latest.report.is_native and _signature.eludes_onnx(self._model):
            return _arguments(self._partitions.fallback.open().opened.get_outputs())
        return _signature.outputs(self._model, latest.outputs if latest else {})


def _arguments(values: Sequence[Any]) -> list[NodeArg]:
    return [NodeArg(each.name, each.type, list(each.shape)) for each in values]
