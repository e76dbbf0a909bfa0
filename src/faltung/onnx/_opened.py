"""A model that has been read and divided, and the calls that a session passes on to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from faltung.graph.report import Profile
from faltung.onnx import _probes, _signature
from faltung.onnx._branches import divide
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._feeds import checked_feed
from faltung.onnx._files import ModelFiles
from faltung.onnx._model import Model, load
from faltung.onnx._partitions import Partitions
from faltung.onnx._report import Report, whole_report
from faltung.onnx._rewrites import rewritten
from faltung.onnx._runtime import HostSession
from faltung.onnx._saving import Calls
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info
from faltung.onnx._variants import Variants
from faltung.onnx._whole import may_be_offered, own_session, warn_of_host
from faltung.ort.feeds import check_output_names
from faltung.ort.interface import ModelMetadata, NodeArg
from faltung.ort.termination import terminable
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import current_options
from faltung.problem.values import lazy


class Opened:
    """It has `partitions`, or else a `host` that has the whole model in every call."""

    host: HostSession | None = None
    partitions: Partitions
    _report: Report  # with a host

    def __init__(self) -> None:
        self.calls = Calls()

    @classmethod
    def read(
        cls, files: ModelFiles, settings: Any, keywords: Mapping[str, Any], may_hand_over: bool
    ) -> Opened:
        opened, model, source, threads = cls(), None, files.source, current_options().threads
        try:
            model = load(files)
            setup = Setup(settings, keywords, model)
            model.fix_sizes(setup.fixed_sizes(model))
            opened.partitions = divide(rewritten(model), setup)
        except Exception as error:
            if not (may_hand_over and may_be_offered(source, error)):
                raise
            try:
                opened.host = own_session(source, settings, keywords, threads)
            except InvalidModelError:
                if model is None:  # and so the error tells what is wrong with the file
                    raise error from None
                raise
            opened._report = whole_report(model, str(error))
            warn_of_host(model, "all of its convolution work", str(error))
        else:
            if getattr(settings, "optimized_model_filepath", ""):
                own_session(source, settings, keywords, threads)  # which writes that file
        return opened

    @classmethod
    def restored(cls, model: Model, setup: Setup | None, settings: Any) -> Opened:
        opened = cls()
        opened.partitions = divide(model, setup or Setup(settings, {}, model))
        return opened

    @property
    def model(self) -> Model:
        return self.partitions._model

    @property
    def whole_session(self) -> HostSession:
        return self.host or self.partitions.fallback.session

    def infos(self) -> dict[str, Info]:
        """Of the inputs."""
        if self.host:
            return {each.name: _signature.info(each) for each in self.inputs()}
        return self.model.inputs

    @property
    def knows_outputs(self) -> bool:
        """Without ONNX's inference, which takes long to import."""
        latest = self.partitions.latest
        is_stated = _signature.states_outputs(self.model, latest.outputs if latest else {})
        return is_stated or "_outputs" in vars(self)

    def require_gain(self) -> None:
        """It raises where ONNX Runtime would run all of the model."""
        partitions = self.partitions
        if (latest := partitions.latest) and not (
            latest.report.convolution_share or partitions.is_provisional
        ):
            partitions.warn_of_share(latest.report)
            raise UnsupportedError(f"no part of it would gain:\n{latest.report}")

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        if self.host:
            return self.host.run(output_names or [], input_feed, run_options)
        model = self.model
        names = check_output_names(output_names, model.outputs)
        values, reason = checked_feed(model, input_feed)
        self.calls.note(values)
        if run_options is None:
            return self._run(names, values, None, reason)
        with terminable(run_options):
            if model.overridable and _probes.feeds_inputs(run_options):
                reason = "run_options has active adapters"
            return self._run(names, values, run_options, reason)

    def report(self) -> Report:
        if self.host:
            return self._report
        latest, reasons = self._variants.latest.latest, self.partitions.fallback.reasons
        if latest is None and not reasons:
            raise RuntimeError(
                f"run the model first: its graph depends on {self.partitions.parameters}"
            )
        return replace(latest.report if latest else Report((), (), 0), handed_over=reasons)

    def profile(self, input_feed: Mapping[str, Any], repeats: int) -> list[Profile]:
        if self.host:
            return []
        values, reason = checked_feed(self.model, input_feed)
        if reason or self.partitions.fallback.has_rescued(values):
            return []
        return self._variants.find(self.model.outputs, values).find(values).profile(values, repeats)

    def inputs(self) -> list[NodeArg]:
        if self.host:
            return _arguments(self.host.opened.get_inputs())
        stated = self.model.proto.graph.input
        return [_signature.argument(each) for each in stated if each.name in self.model.inputs]

    def outputs(self) -> list[NodeArg]:
        if self.host:
            return _arguments(self.host.opened.get_outputs())
        return _arguments(self._outputs)

    def overridable(self) -> list[NodeArg]:
        if self.host:
            return _arguments(self.host.opened.get_overridable_initializers())
        return list(map(_signature.argument, self.model.overridable))

    def metadata(self) -> ModelMetadata:
        if self.host:
            theirs = self.host.opened.get_modelmeta()
            return ModelMetadata(*(getattr(theirs, field) for field in ModelMetadata._fields))
        return _signature.metadata(self.model)

    def delegate(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        if method.startswith("run") and not self.host:
            self.partitions.fallback.note(f"{method} is called")
        return self.whole_session.call(method, *arguments, **keywords)

    def _run(
        self, names: Sequence[str], values: Mapping[str, Any], run_options: Any, reason: str
    ) -> list[Any]:
        fallback = self.partitions.fallback
        if reason:
            return fallback.run(names, values, run_options, reason)
        try:
            variant = self._variants.find(names, values)
        except Exception as error:
            return fallback.rescue(error, names, values, run_options)
        return variant.run(names, values, run_options)

    @lazy
    def _variants(self) -> Variants:
        return Variants(self.partitions)

    @lazy
    def _outputs(self) -> list[NodeArg]:
        latest = self.partitions.latest
        if latest and not latest.report.is_native and _signature.eludes_onnx(self.model):
            return _arguments(self.partitions.fallback.open().opened.get_outputs())
        return _signature.outputs(self.model, latest.outputs if latest else {})


def _arguments(values: Sequence[Any]) -> list[NodeArg]:
    return [NodeArg(each.name, each.type, list(each.shape)) for each in values]
