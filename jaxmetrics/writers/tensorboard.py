"""The TensorBoard writer, which needs the `tensorboard` package but not TensorFlow."""

import io
import os
import struct
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxmetrics.core.record import Record
from jaxmetrics.writers import files
from jaxmetrics.writers.charts import Bars, Chart, charts
from jaxmetrics.writers.folders import output_folder, run_folder
from jaxmetrics.writers.packages import require
from jaxmetrics.writers.pictures import Picture
from jaxmetrics.writers.results import results_of

_SUFFIX = ".jaxmetrics"  # marks the event files that `resume_step` may change
_FRAME_HEAD = struct.Struct("<QI")  # the event's size, and a checksum
_FRAME_TAIL_SIZE = 4


class TensorBoard:
    """Writes event files with curves, histograms, images and texts.

    Args:
        folder: Where the files go. Each seed or named run gets a subfolder.
        resume_step: The step of the checkpoint that training restarts from. Before a run's first
            new record, its events past this step move to files that TensorBoard does not read.
    """

    def __init__(self, folder: str | os.PathLike[str], *, resume_step: int | None = None) -> None:
        self._protos = _require("tensorboard.compat.proto.event_pb2")
        self._framing = _require("tensorboard.summary.writer.record_writer")
        self._pillow = _require("PIL.Image")
        self._resume_step = files.check_resume_step(resume_step)
        self._folder = output_folder(folder)
        self._paths: dict[int | str | None, Path] = {}

    def write(self, record: Record) -> None:
        """Appends the record to its run's event file."""
        if record.run not in self._paths:
            self._paths[record.run] = self._open(run_folder(self._folder, record.run))
        event = self._protos.Event(step=int(record.step), wall_time=record.time)
        for result in results_of(record):
            for tag, chart in charts(result):
                event.summary.value.add(tag=tag, **self._fields(chart))
        if not event.HasField("summary"):
            return
        events = [event]
        if record.origin_step is not None:
            # An event has no field for this, but readers pass over one that holds only a step.
            events.insert(0, self._protos.Event(step=record.origin_step, wall_time=record.time))
        self._append(self._paths[record.run], events)

    def close(self) -> None:
        """Does nothing, since no file stays open between records."""

    def _append(self, path: Path, events: list[Any]) -> None:
        # `EventFileWriter` only adds a thread to this, which can swallow a full disk's error.
        data = io.BytesIO()
        for event in events:
            self._framing.RecordWriter(data).write(event.SerializeToString())
        files.append(path, data.getvalue())

    def _fields(self, chart: Chart) -> dict[str, Any]:
        if isinstance(chart, Picture):
            png = io.BytesIO()
            self._pillow.fromarray(chart.pixels).save(png, format="png")
            image = dict(zip(("height", "width", "colorspace"), chart.pixels.shape, strict=True))
            return {"image": image | {"encoded_image_string": png.getvalue()}}
        if isinstance(chart, Bars):
            return {"histo": _histogram(chart)}
        if isinstance(chart, str):
            # TensorBoard renders Markdown, which leaves an indented block as it is.
            text = textwrap.indent(chart, "    ").encode()
            return {
                "tensor": {"dtype": "DT_STRING", "string_val": [text]},
                "metadata": {"plugin_data": {"plugin_name": "text"}},
            }
        return {"simple_value": float(chart)}

    def _open(self, folder: Path) -> Path:
        # TensorBoard's own restart event will not do. The default loader ignores it, and the
        # Python loaders purge by each event's step, which is wrong for curves on another scale.
        if self._resume_step is not None:
            for path in sorted(folder.glob(f"events.out.tfevents.*{_SUFFIX}")):
                aside = path.with_name(path.name.replace("tfevents", "superseded"))
                files.supersede(path, self._rows, self._resume_step, aside)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        path = folder / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}{_SUFFIX}"
        self._append(path, [self._protos.Event(wall_time=seconds, file_version="brain.Event:2")])
        return path

    def _rows(self, path: Path) -> Iterator[files.Piece]:
        origin_step = None
        with path.open("rb") as file:
            while head := file.read(_FRAME_HEAD.size):
                size = _FRAME_HEAD.unpack(head)[0] if len(head) == _FRAME_HEAD.size else 0
                body = file.read(size + _FRAME_TAIL_SIZE)
                if len(body) < size + _FRAME_TAIL_SIZE:
                    yield files.Piece(head + body, files.TORN)
                    return
                event = self._protos.Event.FromString(body[:size])
                step = event.step if origin_step is None else origin_step
                yield files.Piece(head + body, files.KEEP if event.file_version else step)
                origin_step = None if event.WhichOneof("what") else event.step


def _histogram(bins: Bars) -> dict[str, Any]:
    counts, edges = bins
    # TensorBoard drops empty outer bins, then stretches the rest to `min` and `max`.
    used = np.flatnonzero(counts)
    return {
        "min": edges[used[0]],
        "max": edges[used[-1] + 1],
        "num": float(counts.sum()),
        "bucket_limit": edges[1:].tolist(),
        "bucket": counts.astype(float).tolist(),
    }


def _require(module: str) -> Any:
    return require(module, install="tensorboard pillow", purpose="The TensorBoard writer")
