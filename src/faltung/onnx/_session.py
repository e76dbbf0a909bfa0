"""The session: ONNX Runtime's interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from faltung.api.entries import entry_point
from faltung.onnx import _runtime
from faltung.onnx._files import ModelFiles, as_source
from faltung.onnx._settings import FOLDER, SessionOptions, is_settings
from faltung.onnx._start import Start
from faltung.ort.interface import Interface, ModelMetadata, NodeArg
from faltung.ort.sessions import config_entry
from faltung.ort.values import as_ort_value
from faltung.pickles import stored
from faltung.problem.checks import integer
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import MAX_THREADS, Options, options

if TYPE_CHECKING:  # A start from a recipe needs none of them.
    from faltung.graph.report import Profile
    from faltung.onnx._model import Model
    from faltung.onnx._opened import Opened
    from faltung.onnx._partitions import Partitions
    from faltung.onnx._report import Report
    from faltung.onnx._setup import Setup


@stored("onnx.InferenceSession")
class InferenceSession(Interface):
    """Runs an ONNX model from a path or bytes, as `onnxruntime.InferenceSession` does.

    What faltung lacks runs on ONNX Runtime, and `report()` says what runs where. A session keeps
    the options that it was built under, and any number of threads may run it. It runs on the CPU,
    whichever providers are named.
    """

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
        session._opened.require_gain()
        return session

    def _open(
        self, source: str | bytes, given: Any, keywords: Mapping[str, Any], may_hand_over: bool
    ) -> None:
        self._settings = settings = SessionOptions() if given is None else given
        if not is_settings(settings):
            raise TypeError(f"sess_options must be a SessionOptions or None, got {given!r}")
        threads = min(integer("intra_op_num_threads", settings.intra_op_num_threads), MAX_THREADS)
        files = ModelFiles(source, config_entry(settings, FOLDER))
        with options(threads=threads) if threads > 0 else options():
            self._start = Start()
            self._start.begin(files, settings, keywords, may_hand_over)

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
        return self._start.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, from and to ONNX Runtime's `OrtValue`s."""
        arguments = output_names, input_dict_ort_values, run_options
        if self._opened.host or not all(
            each.type.startswith("tensor") for each in self.get_outputs()
        ):
            return list(self._opened.delegate("run_with_ort_values", *arguments))
        return list(map(as_ort_value, self.run(*arguments)))

    def save(
        self, path: Any, *feeds: Mapping[str, Any], isa: str | Sequence[str] = "native"
    ) -> None:
        """Write a file for `faltung.load`, with machine code for calls like the `feeds`.

        Without any, it is for the sizes that the session has run at, or else those of the model.
        isa: the CPUs to build for, among "native", "sse", "avx2", "avx512" and "neon".
        """
        if self._opened.host:
            raise UnsupportedError(
                "a session that ONNX Runtime runs whole has nothing to save: "
                f"{self.report().handed_over[0]}"
            )
        from faltung.onnx._saving import save_session

        save_session(self, path, feeds, isa)

    def report(self) -> Report:
        """What runs where. Print it, or read its `parts`, `graphs` and `unsupported`.

        It covers the outputs that the latest call asked for.
        """
        return self._opened.report()

    def profile(self, input_feed: Mapping[str, Any], repeats: int = 5) -> list[Profile]:
        """For each of the report's `graphs`, each node's time and shape. It is fed as `run` is."""
        opened = self._opened
        self.run(None, input_feed)
        return opened.profile(input_feed, repeats)

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each. A size that varies is a name or None."""
        return self._start.described("inputs")  # type: ignore[no-any-return]

    def get_outputs(self) -> list[NodeArg]:
        """As `get_inputs`, in the order of `run`'s results. What is not declared is inferred."""
        return self._start.described("outputs")  # type: ignore[no-any-return]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that a call may feed."""
        return self._start.described("overridable")  # type: ignore[no-any-return]

    def get_session_options(self) -> Any:
        """The `sess_options` that were given, or the defaults."""
        return self._settings

    def get_modelmeta(self) -> ModelMetadata:
        """The model's producer, names, descriptions, version and `custom_metadata_map`."""
        return self._start.described("metadata")  # type: ignore[no-any-return]

    if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

        def __getattr__(self, name: str) -> Any:
            """ONNX Runtime's other methods, such as `end_profiling`, use the whole model there."""
            if name.startswith("_") or not _runtime.has_method(name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return partial(self._opened.delegate, name)

    def _stored(self) -> dict[str, Any]:
        if self._opened.host:
            raise TypeError(
                "a session that ONNX Runtime runs whole cannot be pickled: "
                f"{self.report().handed_over[0]}"
            )
        own, given = self._partitions, self._settings
        ours = given if isinstance(given, SessionOptions) else own._setup._stored()["_settings"]
        derived = "_start", "_settings"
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
        from faltung.onnx._opened import Opened

        vars(self).update(others, _settings=given)
        with options(**built_under._asdict()):
            self._start = Start(Opened.restored(model, setup, given))

    @property
    def _opened(self) -> Opened:
        return self._start.opened()

    @property
    def _partitions(self) -> Partitions:
        return self._opened.partitions

    @property
    def _inputs(self) -> dict[str, tuple[Any, Any]]:
        """The dtype and the shape of each, as far as they are declared."""
        return self._start.described("infos")  # type: ignore[no-any-return]

    def _bare(self) -> InferenceSession:
        """To be pickled, without a subclass and its attributes."""
        bare = InferenceSession.__new__(InferenceSession)
        bare._start, bare._settings = self._start, self._settings
        return bare
