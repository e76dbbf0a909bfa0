"""A model with If nodes, as stages: each branch is a model, and so is what lies between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from faltung.graph.report import Profile
from faltung.onnx._converters import OPERATORS
from faltung.onnx._coverage import Coverage
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._expansion import has_convolutions, nodes_within
from faltung.onnx._messages import ModelProto, package
from faltung.onnx._model import Model, Node, assembled, operator_of
from faltung.onnx._partitioner import Partitioner
from faltung.onnx._partitions import Partition, Partitions
from faltung.onnx._report import Report
from faltung.onnx._rewrites import rewritten
from faltung.onnx._rewrites.decided import decided
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info, declaration, info_of
from faltung.problem.errors import UnsupportedError
from faltung.problem.options import current_options

_MOST_RANKS = 4  # combinations of them among a stage's inputs, each with its own packed weights


def divide(model: Model, setup: Setup | None, may_fix_sizes: bool = True) -> Partitions:
    """An If is taken apart if it has convolutions, or if nothing else needs ONNX Runtime.

    Exporters also write one around each squeeze of a size that varies. So a model whose
    conditions follow from sizes is built for those of its first call.
    """
    while branching := [node for node in model.nodes if node.operator == "If"]:
        survey = Partitioner(model.varied(model.outputs, [i.name for i in model.overridable]), {})
        known = (name for node in branching if (name := node.inputs[0]) in survey.constants)
        if conditions := {name: bool(survey.constants[name]) for name in known}:
            model = rewritten(decided(model, conditions))
            continue
        may_fix_sizes &= not current_options().deterministic  # earlier calls must not matter
        if may_fix_sizes and _asks_for_sizes(model, branching):
            return _Staged(model, setup, (), survey.info)
        operators = set(map(operator_of, nodes_within(node.proto for node in model.nodes)))
        is_ours = operators <= {*OPERATORS, "If", "Constant"}
        if cuts := [node for node in branching if is_ours or has_convolutions([node.proto])]:
            staged = _Staged(model, setup, cuts, survey.info)
            report = staged.stages.report
            if staged.is_provisional or report.is_native or report.convolution_share:
                return staged
        break
    return Partitions(model, setup)


def _asks_for_sizes(model: Model, branching: Sequence[Node]) -> bool:
    """Whether fixing its inputs' sizes would decide a condition, in a convolutional network."""
    inputs = model.inputs.values()
    if all(info.is_fixed for info in inputs) or any(info.dtype is None for info in inputs):
        return False
    from_data = set(model.inputs)
    for node in model.nodes:
        if node.operator not in ("Shape", "Size") and not from_data.isdisjoint(node.reads):
            from_data.update(node.outputs)
    is_sized = any(node.inputs[0] not in from_data for node in branching)
    return is_sized and has_convolutions(node.proto for node in model.nodes)


class _Stage:
    """A model whose `checked` inputs have fixed sizes, until a call brings others."""

    def __init__(self, model: Model, whole: Partitions, checked: Collection[str]) -> None:
        self._model, self._whole = model, whole
        self.inputs = [name for name in model.inputs if name in model.used]
        self._checked = [name for name in self.inputs if name in checked]
        self._known: tuple[tuple[list[Info], Partitions], ...] = ()
        self.latest: Partitions | None = None
        self.has_run = False
        self._fixes_sizes = not whole._model.inputs.keys().isdisjoint(checked)

    @property
    def is_provisional(self) -> bool:
        made = self.latest if self._known else None
        return made is None or made.latest is None or made.is_provisional

    def prepare(self, guess: Callable[[str], Info]) -> None:
        """Before any call, if all ranks are known."""
        infos = list(map(guess, self._checked))
        if all(info.dtype is not None and info.shape is not None for info in infos):
            with suppress(InvalidModelError):  # a branch may not fit the sizes that avoid it
                self._add(infos)

    def run(self, values: dict[str, Any], run_options: Any) -> None:
        feed, self.has_run = {name: values[name] for name in self.inputs}, True
        results = self.find(feed)._values(feed, run_options)
        for name in self._model.outputs:
            values[name] = results[name]

    def find(self, feed: Mapping[str, Any]) -> Partitions:
        arrays = [feed[name] for name in self._checked]
        if not all(isinstance(each, np.ndarray) for each in arrays):
            raise UnsupportedError("a value that is no tensor enters or passes an If")
        if known := self._fitting(arrays):
            return known
        with self._whole._building():
            return self._fitting(arrays) or self._add(list(map(info_of, arrays)))

    def _fitting(self, arrays: Sequence[Any]) -> Partitions | None:
        for infos, partitions in self._known:
            pairs = zip(infos, arrays, strict=True)
            if all(info.dtype == each.dtype and info.admits(each.shape) for info, each in pairs):
                self.latest = partitions
                return partitions
        return None

    def _add(self, infos: list[Info]) -> Partitions:
        """It takes the place of one with the same ranks, and lets vary what differs from that."""
        if self._whole._options.deterministic:
            infos = list(map(Info.without_sizes, infos))
        others = []
        for earlier, partitions in self._known:
            if list(map(Info.without_sizes, earlier)) == list(map(Info.without_sizes, infos)):
                infos = list(map(_in_common, earlier, infos))
            else:
                others.append((earlier, partitions))
        whole, proto = self._whole, _bare(self._model)
        proto.graph.node.extend(node.proto for node in self._model.nodes)
        proto.graph.output.extend(self._model.proto.graph.output)
        given = set(self.inputs).difference(self._checked)
        proto.graph.input.extend(i for i in whole._model.proto.graph.input if i.name in given)
        proto.graph.input.extend(map(declaration, self._checked, infos))
        model = assembled(self._model.name, proto, self._model.constants, self._model.has_files)
        made = divide(rewritten(model), whole._setup, may_fix_sizes=not self._fixes_sizes)
        made.fallback = whole.fallback  # which warns once for all
        self._known, self.latest = (*others[1 - _MOST_RANKS :], (infos, made)), made
        return made


class _Switch(_Stage):
    """A function of a few integers, such as a sample rate. Calls seldom change those."""

    _last: tuple[list[bytes], dict[str, Any]] | None = None

    def run(self, values: dict[str, Any], run_options: Any) -> None:
        key, last = [values[name].tobytes() for name in self.inputs], self._last
        if last is None or last[0] != key:
            super().run(values, run_options)
            self._last = last = key, {name: values[name] for name in self._model.outputs}
        for name, result in last[1].items():
            values[name] = result.copy()


def _stage(model: Model, whole: Partitions, guess: Callable[[str], Info]) -> _Stage:
    """Only the whole's own inputs are known to keep their shapes."""
    given = [whole._model.inputs.get(name, Info()) for name in model.inputs]
    is_small = all(info.is_whole_and_small for info in (*given, *map(guess, model.outputs)))
    is_pure = all(node.operator in OPERATORS for node in model.nodes)
    computed = model.inputs.keys() - whole._model.inputs.keys()
    stage = (_Switch if is_small and is_pure else _Stage)(model, whole, computed)
    stage.prepare(guess)
    return stage


class _Choice(NamedTuple):
    """The stages for a false and a true condition. Without one, the first always runs."""

    condition: str | None
    stages: Sequence[_Stage]

    def stage(self, values: Mapping[str, Any]) -> _Stage:
        return self.stages[bool(values[self.condition]) if self.condition else 0]


class _Stages:
    """It stands in for a `Partition`, and describes the stages that have run, or else all."""

    def __init__(self, choices: Sequence[_Choice], outputs: Mapping[str, Info]) -> None:
        self.choices, self.outputs = choices, outputs
        self.all = [stage for choice in choices for stage in choice.stages]

    @property
    def coverage(self) -> Coverage:
        known = [each.coverage for each in self._built()]
        if not (total := sum(each.products for each in known)):
            return Coverage(None)
        share = sum((each.share or 0) * each.products for each in known) / total
        return Coverage(share, "; ".join(dict.fromkeys(c.cause for c in known if c.cause)), total)

    @property
    def report(self) -> Report:
        reports, covered = [each.report for each in self._built()], self.coverage
        return Report(
            tuple(part for each in reports for part in each.parts),
            tuple(refusal for each in reports for refusal in each.unsupported),
            sum(each.folded for each in reports),
            convolution_share=covered.share,
            cause=covered.cause,
        )

    def profile(self, values: dict[str, Any], repeats: int) -> list[Profile]:
        """Of the branches that this call takes."""
        profiles = []
        for choice in self.choices:
            stage = choice.stage(values)
            feed = {name: values[name] for name in stage.inputs}
            stage.run(values, None)
            profiles += stage.find(feed).find(feed).profile(feed, repeats)
        return profiles

    def _built(self) -> list[Partition]:
        stages = [stage for stage in self.all if stage.has_run] or self.all
        return [stage.latest.latest for stage in stages if stage.latest and stage.latest.latest]


class _Staged(Partitions):
    """Without `cuts`, the whole model is one stage that follows the sizes of its inputs."""

    def __init__(
        self, model: Model, setup: Setup | None, cuts: Sequence[Node], guess: Callable[[str], Info]
    ) -> None:
        self._model, self._options, self._locks = model, current_options(), {}
        self._setup = setup or self._setup
        if cuts:
            pieces = _pieces(model, cuts)
            choices = [_Choice(c, [_stage(m, self, guess) for m in models]) for c, models in pieces]
        else:
            choices = [_Choice(None, [stage := _Stage(model, self, model.inputs)])]
            with suppress(InvalidModelError, UnsupportedError):  # It serves only the report.
                stage.latest = divide(model, self._setup, may_fix_sizes=False)
        self.stages = _Stages(choices, {name: guess(name) for name in model.outputs})
        self._general = self.latest = cast(Partition, self.stages)

    @property
    def is_provisional(self) -> bool:
        return any(stage.is_provisional for stage in self.stages.all)

    def _values(self, feed: Mapping[str, Any], run_options: Any) -> dict[str, Any]:
        values = dict(feed)
        for choice in self.stages.choices:
            choice.stage(values).run(values, run_options)
        return values


def _pieces(model: Model, cuts: Sequence[Node]) -> Iterator[tuple[str | None, list[Model]]]:
    """In running order, as a `_Choice` has them. Each repeats its work on constants."""
    fixed, shared, runs = set(model.constants), list[Node](), [list[Node]()]
    for node in model.nodes:
        if fixed.issuperset(node.reads) and node.operator in OPERATORS:
            fixed.update(node.outputs)
            shared.append(node)
        elif any(node is cut for cut in cuts):
            runs += [[node], []]
        elif node.operator == "Identity" and len(runs) > 1 and not runs[-1]:
            runs[-2].append(node)  # it is not worth a stage
        else:
            runs[-1].append(node)

    def piece(nodes: Sequence[Node], outputs: Sequence[str]) -> Model:
        own = fixed.union(*(node.outputs for node in nodes))
        read = dict.fromkeys([*(name for node in nodes for name in node.reads), *outputs])
        proto = _bare(model)
        proto.graph.node.extend(node.proto for node in (*shared, *nodes))
        untyped = package().helper.make_empty_tensor_value_info
        proto.graph.input.extend(untyped(name) for name in read if name not in own)
        proto.graph.output.extend(map(untyped, outputs))
        return assembled(model.name, proto, model.constants, model.has_files)

    readers = {name: at for at, nodes in enumerate(runs) for n in nodes for name in n.reads}
    readers |= dict.fromkeys(model.outputs, len(runs))
    if early := [name for cut in cuts if (name := cut.inputs[0]) in fixed]:
        yield None, [piece([], list(dict.fromkeys(early)))]
    for at, nodes in enumerate(runs):
        outputs = [name for node in nodes for name in node.outputs if readers.get(name, 0) > at]
        if at % 2:
            condition, both = nodes[0].inputs[0], piece(nodes, outputs)
            yield condition, [decided(both, {condition: taken}) for taken in (False, True)]
        elif outputs:
            yield None, [piece(nodes, outputs)]
    if copied := [name for name in model.outputs if name in fixed or name in model.inputs]:
        yield None, [piece([], copied)]


def _bare(model: Model) -> Any:
    """Its message without nodes, inputs and outputs."""
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for field in ("node", "input", "output"):
        proto.graph.ClearField(field)
    return proto


def _in_common(first: Info, second: Info) -> Info:
    pairs = zip(first.shape or (), second.shape or (), strict=True)
    return Info(first.dtype, tuple(a if a == b else None for a, b in pairs))
