"""The TensorBoard writer, which needs the `tensorboard` package but not TensorFlow."""

import contextlib
import io
import os
import struct
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxmetrics.core.record import Record
from jaxmetrics.writers import files
from jaxmetrics.writers.charts import Bins, Chart, charts
from jaxmetrics.writers.entries import entries
from jaxmetrics.writers.folders import output_folder, run_folder
from jaxmetrics.writers.packages import require
from jaxmetrics.writers.pictures import Picture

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
        self._event_files = _require("tensorboard.summary.writer.event_file_writer")
        self._pillow = _require("PIL.Image")
        self._resume_step = files.check_resume_step(resume_step)
        self._folder = output_folder(folder)
        self._folders: dict[int | str | None, Path] = {}
        self._writers: dict[int | str | None, Any] = {}

    def write(self, record: Record) -> None:
        """Appends the record to its run's event file."""
        if record.run not in self._folders:
            self._folders[record.run] = self._resume(run_folder(self._folder, record.run))
        event = self._protos.Event(step=int(record.step), wall_time=record.time)
        for entry in entries(record):
            for tag, chart in charts(entry):
                event.summary.value.add(tag=tag, **self._fields(chart))
        if not event.HasField("summary"):
            return
        events = [event]
        if record.origin_step is not None:
            # An event has no field for this, but readers pass over one that holds only a step.
            events.insert(0, self._protos.Event(step=record.origin_step, wall_time=record.time))
        with files.writing(self._folders[record.run]):
            self._add(record.run, events)

    def close(self) -> None:
        """Closes the event files."""
        with contextlib.ExitStack() as stack:
            while self._writers:
                stack.callback(self._writers.popitem()[1].close)

    def _add(self, run: int | str | None, events: list[Any]) -> None:
        # A writer that fails is dead, so it is put back only on success.
        writer = self._writers.pop(run, None) or self._event_files.EventFileWriter(
            str(self._folders[run]), filename_suffix=_SUFFIX
        )
        for event in events:
            writer.add_event(event)
            writer.flush()
        self._writers[run] = writer

    def _fields(self, chart: Chart) -> dict[str, Any]:
        if isinstance(chart, Picture):
            png = io.BytesIO()
            self._pillow.fromarray(chart.pixels).save(png, format="png")
            image = dict(zip(("height", "width", "colorspace"), chart.pixels.shape, strict=True))
            return {"image": image | {"encoded_image_string": png.getvalue()}}
        if isinstance(chart, Bins):
            return {"histo": _histogram(chart)}
        if isinstance(chart, str):
            # TensorBoard renders Markdown, which leaves an indented block as it is.
            text = textwrap.indent(chart, "    ").encode()
            return {
                "tensor": {"dtype": "DT_STRING", "string_val": [text]},
                "metadata": {"plugin_data": {"plugin_name": "text"}},
            }
        return {"simple_value": float(chart)}

    def _resume(self, folder: Path) -> Path:
        # TensorBoard's own restart event will not do. The default loader ignores it, and the
        # Python loaders purge by each event's step, which is wrong for curves on another scale.
        if self._resume_step is not None:
            for path in sorted(folder.glob(f"events.out.tfevents.*{_SUFFIX}")):
                aside = path.with_name(path.name.replace("tfevents", "superseded"))
                files.supersede(path, self._rows, self._resume_step, aside)
        return folder

    def _rows(self, path: Path) -> Iterator[files.Row]:
        origin_step = None
        with path.open("rb") as file:
            while head := file.read(_FRAME_HEAD.size):
                size = _FRAME_HEAD.unpack(head)[0] if len(head) == _FRAME_HEAD.size else 0
                body = file.read(size + _FRAME_TAIL_SIZE)
                if len(body) < size + _FRAME_TAIL_SIZE:
                    yield files.Row(head + body, files.TORN)
                    return
                event = self._protos.Event.FromString(body[:size])
                step = event.step if origin_step is None else origin_step
                yield files.Row(head + body, files.KEEP if event.file_version else step)
                origin_step = None if event.WhichOneof("what") else event.step


def _histogram(bins: Bins) -> dict[str, Any]:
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
