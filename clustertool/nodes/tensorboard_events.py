"""Read the TensorBoard events that a node has passed on, with TensorBoard's own library."""

from __future__ import annotations

import base64
import functools
import logging
import re
import struct
from collections.abc import Iterator
from typing import Any

from clustertool.errors import ClusterToolError
from clustertool.results.series import MARK
from clustertool.results.summary import Row
from clustertool.util import extras

NO_LIBRARY = (
    "it wrote TensorBoard event files, and to read those takes: pip install 'clustertool[search]'"
)

_SPLIT = r"train(ing)?|val(id(ation)?)?|test|eval"


def rows_of(sent: Row) -> list[Row]:
    """A row for each step. Without the library, the events are kept as they are, for later."""
    if "events" not in sent:
        return [sent]
    try:
        _provide()
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event
    except Exception:  # a protobuf of the wrong version raises other things than ImportError
        return [sent | {"unread": NO_LIBRARY}]
    steps: list[dict[str, float]] = []
    for text in sent["events"]:
        try:
            event = Event.FromString(base64.b64decode(text))
        except DecodeError:  # torn by a power cut
            continue
        for tag, value in _scalars(event):
            name = name_of(tag, sent["folder"], sent.get("split", ""))
            if not steps or steps[-1]["step"] != event.step or name in steps[-1]:
                steps.append({"step": float(event.step)})
            steps[-1].setdefault(name, value)
    return [{"seconds": sent["seconds"], "values": step, "source": "events"} for step in steps]


def name_of(tag: str, folder: str, split: str = "") -> str:
    """Keras and `add_scalars` give several series one tag, and a folder each."""
    if folder.startswith(prefix := tag.replace("/", "_") + "_"):
        return f"{tag}/{folder.removeprefix(prefix)}"
    names_a_split = re.search(rf"(?i)(?<![a-z])({_SPLIT})(?![a-z])", tag)
    if split and not names_a_split:
        return f"{tag}{MARK}{split}"
    return f"{folder}/{tag}" if re.fullmatch(_SPLIT, folder) and not names_a_split else tag


@functools.cache
def _provide() -> None:
    """Once, since a failure takes long, and holds up the node's other news."""
    try:
        extras.provide("tensorboard")
    except ClusterToolError as error:
        logging.getLogger(__name__).warning("%s", error)


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        is_scalar = value.metadata.plugin_data.plugin_name in ("", "scalars")
        if value.HasField("simple_value"):
            yield value.tag, _as_written(value.simple_value)
        elif is_scalar and value.HasField("tensor") and not value.tensor.tensor_shape.dim:
            from tensorboard.util.tensor_util import make_ndarray

            try:
                number = make_ndarray(value.tensor)
            except (TypeError, ValueError, KeyError):
                continue
            if number.dtype.kind in "fiu":
                yield value.tag, float(str(number))


def _as_written(single: float) -> float:
    """0.9 is stored as 0.89999998, which would miss a `target` of 0.9."""
    for digits in (6, 7, 8):
        short = float(f"{single:.{digits}g}")
        if abs(short) < 3e38 and struct.pack("f", short) == struct.pack("f", single):
            return short
    return float(f"{single:.9g}")
