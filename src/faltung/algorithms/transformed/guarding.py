"""The memory, the steps and the work of a transformed convolution's guard."""

from __future__ import annotations

from math import prod

from faltung.algorithms.transformed.noise import trust_ratio
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.steps import Step
from faltung.kernels.tile import Tile
from faltung.kernels.transformed import filter_profile
from faltung.kernels.transformed.filter_profile import FilterProfile, Trait
from faltung.kernels.transformed.guard import UNROLL, Guard, verdict_words
from faltung.kernels.transformed.strips import Transforms
from faltung.kernels.transformed.weights import Filters
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, View
from faltung.problem.values import changed, lazy
from faltung.system.caches import lay_out

_SAMPLED_FILTERS = 32
_WIDE_DEPTH = 1 << 14
_MAPS = 5


@dataclass(frozen=True)
class GuardLayout:
    """For a dense nest, whose windows hold up to `run` channels side by side.

    With `samples_filters`, a few filters give the channels' sizes. That is as safe, since all are
    compared with them, but a layer whose filters differ much may lose the guard's trust.
    """

    nest: Nest
    tile: Tile
    transforms: Transforms
    piece: int
    run: int
    strips: int
    window: Shape
    outputs: Shape
    samples_filters: bool

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    @property
    def profile_bytes(self) -> int:
        return self._profile.summaries.offset * self.nest.dtype.itemsize + self.summary_bytes

    @property
    def summary_bytes(self) -> int:
        return self.nest.groups * self._profile.summaries.group * self.nest.dtype.itemsize

    @property
    def profiling_bytes(self) -> int:
        """Scratch for a vector of filters, and for what is summed of them."""
        channels, taps = self.nest.inputs, self._profile.taps
        spare = max(channels + 1, taps * max(2, self.run if self.run < channels else 0) + 1)
        return (channels * taps + spare) * self._panel.width * self.nest.dtype.itemsize

    @property
    def profiled_vectors(self) -> int:
        profile = self._profile
        filters = self.nest.groups * (profile.vectors + profile.sampled)
        return filters * self.nest.inputs * profile.taps

    @property
    def accesses_a_tile(self) -> float:
        """In the units of a transform's loads and stores."""
        lanes, tiles = self.tile.lanes, self.outputs[3] // self.transforms.tile[3]
        measuring = prod(self.window) * 1.5 * ceil_div(self.nest.inputs, lanes)
        return (measuring + prod(self.outputs) * (self._profile.taps + 24) / lanes) / tiles

    def guard(self, slot: int, offset: int, scratch: int) -> Guard:
        """The profile is so many elements into an operand, and the rest at this offset in bytes."""
        nest, (taps, verdicts, *maps) = self.nest, (scratch + at for at in self._layout[0])
        terms = min(self.piece, nest.inputs) + ceil_div(nest.inputs, self.piece)
        margin = trust_ratio(terms, self.transforms.rank, nest.dtype) ** 2
        vectors = Const(min(self.tile.vectors, ceil_div(self.run, self.tile.lanes)))
        words = verdict_words(self.outputs, self.tile.lanes)
        return Guard(
            self.profile(slot, offset), margin, vectors, words, taps, tuple(maps), verdicts
        )

    def profiling_steps(self, raw: Nest, panels: Filters, slot: int, offset: int) -> list[Step]:
        profile, groups, scratch = self.profile(slot, offset), raw.groups, self.profiling_bytes
        reading = Filters(self._panel, panels.piece, panels.kernel, panels.order, panels.stacked)
        filters = raw, reading, profile
        sampled, every = (
            groups * ceil_div(n, self._panel.vectors) for n in (profile.sampled, profile.vectors)
        )
        return [
            Step(filter_profile.weighing_kernel, filters, sampled, scratch),
            Step(filter_profile.channels_kernel, (raw.dtype, profile, self.nest.inputs), groups),
            Step(filter_profile.comparing_kernel, filters, every, scratch),
            Step(filter_profile.summary_kernel, (raw.dtype, profile), groups),
        ]

    @property
    def _panel(self) -> Tile:
        """Filters that lie side by side are read a few cache lines at a time."""
        wide = self.nest.w.channel == 1 and self.nest.inputs * prod(self.nest.kernel) <= _WIDE_DEPTH
        return Tile(1, 4 if wide else 1, self.tile.lanes)

    def profile(self, slot: int, offset: int) -> FilterProfile:
        profile = self._profile
        summaries, reports = (
            changed(view, slot=slot, offset=offset + view.offset)
            for view in (profile.summaries, profile.reports)
        )
        return changed(profile, summaries=summaries, reports=reports)

    @lazy
    def _profile(self) -> FilterProfile:
        nest, lanes = self.nest, self.tile.lanes
        channels, taps = round_up(nest.inputs, lanes) + self.tile.width + lanes, prod(nest.kernel)
        vectors, report = (
            ceil_div(nest.outputs, lanes),
            max(2 * channels, (taps + len(Trait) + 1) * lanes),
        )
        sampled = min(vectors, _SAMPLED_FILTERS // lanes) if self.samples_filters else vectors
        reports = View(0, vectors * report, 0, (0, 0, 0, 0))
        size, start = FilterProfile.summary_size(channels, taps), nest.groups * reports.group
        summaries = View(0, size, 0, (0, 0, 0, 0), start)
        return FilterProfile(summaries, reports, channels, taps, vectors, sampled, report)

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        lanes = self.tile.lanes
        overrun = (UNROLL + self.nest.axes[3].stride) * lanes
        pixels = (prod(self.window) + overrun) * self.nest.dtype.itemsize
        verdicts = 8 * self.strips * verdict_words(self.outputs, lanes)
        return lay_out(8 * prod(self.nest.kernel), verdicts, *[pixels] * _MAPS)
