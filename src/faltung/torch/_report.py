"""Where an accelerated model's convolutions ran."""

from __future__ import annotations

from dataclasses import dataclass

from faltung.pickles import stored


@stored("torch.Report")
@dataclass(frozen=True)
class Report:
    """Modules by their names in `named_modules`, from the calls made so far.

    served: those whose every convolution ran on faltung.
    fallbacks: those that left one to PyTorch, each with the latest reason.
    idle: convolution layers that have not been called.
    """

    served: tuple[str, ...]
    fallbacks: dict[str, str]
    idle: tuple[str, ...]

    def __str__(self) -> str:
        counts = f"{len(self.served)} on faltung, {len(self.fallbacks)} on PyTorch"
        lines = [f"{counts}, {len(self.idle)} not called"]
        lines += [f"  {name or '(model)'}: {reason}" for name, reason in self.fallbacks.items()]
        return "\n".join(lines)
