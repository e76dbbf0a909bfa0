"""The checks of what a call is fed. They refuse only what ONNX Runtime refuses too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from faltung.onnx._model import Model
from faltung.onnx._values import declared
from faltung.ort.feeds import checked_input


def checked_feed(model: Model, feed: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """The values, and the reason why only ONNX Runtime can take them, if there is one."""
    inputs, reason = model.inputs, ""
    if not isinstance(feed, dict | Mapping):
        raise TypeError(f"input_feed must map {list(inputs)} to arrays, got {type(feed).__name__}")
    if feed.keys() != inputs.keys():
        optional = [i.name for i in model.proto.graph.input if i.type.HasField("optional_type")]
        given = {name: value for name, value in feed.items() if value is not None or name in inputs}
        fed = {i.name: declared(i.type) for i in model.overridable if i.name in given}
        inputs, feed = inputs | fed, dict.fromkeys(optional) | given
        if feed.keys() != inputs.keys():
            raise ValueError(f"the model takes the inputs {list(model.inputs)}, got {list(given)}")
    values: dict[str, Any] = {}
    for name, info in inputs.items():
        if feed[name] is None and name not in model.used:
            values[name] = None
            continue
        values[name] = value = checked_input(name, *info, feed[name])
        if info.shape == () and value.ndim:
            reason = f"input {name!r} is declared without axes, but has some"
    return values, reason
