"""What sessions and saved models alike offer, under ONNX Runtime's names."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from faltung.ort import background
from faltung.ort.binding import IOBinding
from faltung.pickles import stored


@stored("onnx.NodeArg")
class NodeArg(NamedTuple):
    """An input or output of a model. `type` reads as "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@stored("onnx.ModelMetadata")
class ModelMetadata(NamedTuple):
    """What a model says of itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """faltung's own name, and the one that scripts look for. Both mean the CPU."""
    return ["FaltungExecutionProvider", "CPUExecutionProvider"]


class Interface:
    """The methods that follow from `run`."""

    @abstractmethod
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, from arrays of the inputs' shapes."""

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: background.Callback,
        user_data: Any = None,
        run_options: Any = None,
    ) -> None:
        """Start `run` on another thread, with arrays of the same shapes, and return at once.

        That thread then calls `callback(results, user_data, error)`. The error is "" or a message.
        """
        run = partial(self.run, output_names, dict(input_feed), run_options)
        background.start(run, callback, user_data)

    def io_binding(self) -> IOBinding:
        """An empty set of inputs and outputs for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Compute the bound outputs from the bound inputs."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise ValueError("iobinding must come from this session's io_binding()")
        iobinding._run(run_options)

    def get_providers(self) -> list[str]:
        """The same whichever were named: the session runs on the CPU."""
        return get_available_providers()

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Without effect: the session runs on the CPU."""
