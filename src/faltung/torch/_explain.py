"""Where the operations of a compiled model ran."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_MOST_NAMES = 6


class RegionReport(NamedTuple):
    """`graph` is the region's compiled graph as it prints: fusions, plans and memory."""

    operations: tuple[str, ...]
    graph: str


@dataclass(frozen=True)
class Explanation:
    """The operations of one call, by their names in Dynamo's graphs.

    regions: those that ran together, as compiled graphs.
    convolutions: those that ran on faltung one by one.
    fallbacks: those that ran on PyTorch, each with the reason.
    """

    regions: list[RegionReport] = field(default_factory=list)
    convolutions: list[str] = field(default_factory=list)
    fallbacks: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        if not (self.regions or self.convolutions or self.fallbacks):
            return 'Nothing ran under torch.compile(..., backend="faltung").'
        inside = sum(len(region.operations) for region in self.regions)
        lines = [
            f"{_counted(inside, 'operation')} in {_counted(len(self.regions), 'region')}, "
            f"{_counted(len(self.convolutions), 'single convolution')}, "
            f"{len(self.fallbacks)} on PyTorch"
        ]
        lines += [f"  region: {r.operations[0]} to {r.operations[-1]}" for r in self.regions]
        by_reason = defaultdict[str, list[str]](list)
        for name, reason in self.fallbacks:
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
            lines.append(f"  {reason}: {', '.join(names[:_MOST_NAMES])}{more}")
        return "\n".join(lines)


recording: ContextVar[Explanation | None] = ContextVar("faltung.explanation", default=None)


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call what `torch.compile(..., backend="faltung")` returned, and say what ran where.

    Code that Dynamo does not capture runs on PyTorch, and is not listed.
    """
    explanation = Explanation()
    token = recording.set(explanation)
    try:
        compiled(*args, **kwargs)
    finally:
        recording.reset(token)
    return explanation


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
