"""How a session starts: from a recipe if there is one, and else by a first call that leaves one."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any

from faltung.onnx._files import ModelFiles
from faltung.onnx._recipes import Recalled, Shelf, forms_of
from faltung.problem.derivation import noting
from faltung.problem.options import current_options, options
from faltung.system.fork import no_fork
from faltung.system.memory import collector_paused

if TYPE_CHECKING:
    from faltung.onnx._opened import Opened
    from faltung.onnx._recording import Recorder


class Start:
    """With a recipe, the model is opened only for a call or a question that goes beyond it.

    It is opened from the bytes that were read at the start, whatever became of the files.
    """

    def __init__(self, opened: Opened | None = None) -> None:
        self._opened = opened
        self._recalled: Recalled | None = None
        self._recorder: Recorder | None = None  # until the first call
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit one held

    def begin(
        self, files: ModelFiles, settings: Any, keywords: Mapping[str, Any], may_hand_over: bool
    ) -> None:
        self._options = current_options()
        is_usual = may_hand_over and not keywords
        self._shelf = shelf = Shelf.of(files, settings, self._options) if is_usual else None
        self._recalled = shelf.recall(files) if shelf else None
        self._given: Any = files, copy(settings) if shelf else settings, keywords, may_hand_over
        if not self._recalled:
            self.opened()

    def opened(self) -> Opened:
        if self._opened is None:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._opened is None:
                    with options(**self._options._asdict()), collector_paused():
                        self._opened = self._open()
                    self._recalled = self._given = None
        return self._opened

    def described(self, what: str) -> Any:
        """A field of the recipe, or else the method of `Opened` that has its name."""
        recalled = self._recalled
        known = getattr(recalled.recipe, what) if recalled else None
        return getattr(self.opened(), what)() if known is None else deepcopy(known)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        if (recalled := self._recalled) and run_options is None and recalled.serves(names, feed):
            return recalled.run(feed)
        opened = self.opened()
        recorder, self._recorder = self._recorder, None
        if not recorder:
            return opened.run(names, feed, run_options)
        with noting(recorder.derivations):
            results = opened.run(names, feed, run_options)
        forms, is_whole = forms_of(feed), list(names or ()) in ([], opened.model.outputs)
        if is_whole and run_options is None and forms and forms.keys() == opened.infos().keys():
            recorder.record(opened, forms)
        return results

    def _open(self) -> Opened:
        with no_fork:
            from faltung.onnx._opened import Opened
            from faltung.onnx._recording import Recorder, sole_part, stand_ins

        (files, *rest), recalled = self._given, self._recalled
        recorder = Recorder(self._shelf, files) if self._shelf else None
        with noting(recorder.derivations if recorder else None):
            # Reading gives up the content, which is needed again if this is interrupted.
            opened = Opened.read(copy(files) if recalled else files, *rest)
        part = recorder and sole_part(opened)
        if part and part.graph and recalled and recalled.has_answered:
            # That size comes first again, so that it keeps its plans, and thereby its bits.
            part.graph._instance_for(part.arguments(stand_ins(recalled.recipe.forms)))
            opened.calls.note_forms(recalled.recipe.forms)
        elif part:
            self._recorder = recorder
        return opened
