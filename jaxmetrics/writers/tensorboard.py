"""The TensorBoard writer, which needs the `tensorboard` package but not TensorFlow."""

import collections
import io
import json
import os
import re
import warnings
import weakref
from typing import Any

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.results.layers import Layered, layered
from jaxmetrics.results.record import Record, run_id
from jaxmetrics.runs.configs import dashboard_config
from jaxmetrics.runs.folders import digest, run_name
from jaxmetrics.runs.formats import events
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.writers.folder_writer import FolderWriter
from jaxmetrics.writers.render.charts import Bins, Chart, charts_of
from jaxmetrics.writers.render.pictures import Picture, Video, checked_fps


class TensorBoard(FolderWriter):
    """Writes event files with curves, histograms, images, videos, texts and hparams.

    View them with `tensorboard --logdir <folder>`. Numbers are rounded to float32, and `Jsonl` may
    share the folder to keep them exactly. Each layer of a model has a curve of its own, and the
    Custom Scalars tab has one chart of them all. Needs the `tensorboard` extra.

    Args:
        folder: Where the files go, as a path or an fsspec URL. Each run gets a subfolder.
        resume_step: The step of the checkpoint that training restarts from. Before a run's first
            new record, its events past this step move to files that TensorBoard does not read.
        upload_seconds: For a URL, the longest that a record waits before its upload starts.
        fps: The frames per second of videos, at most 50.

    Example:
        >>> with jm.Reporter([jm.writers.TensorBoard("runs/tensorboard")]) as reporter:
        ...     reporter.write({"loss": 0.5, "rollout": np.zeros((8, 32, 32, 3), np.uint8)}, 10)
        >>> jm.read_run("runs/tensorboard")["loss"]
        (array([10]), array([0.5]))
    """

    _format = events

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        resume_step: int | None = None,
        upload_seconds: float = 15,
        fps: float = 20,
    ) -> None:
        self._event = _require("tensorboard.compat.proto.event_pb2").Event
        self._pillow = _require("PIL.Image")
        super().__init__(folder, resume_step=resume_step, upload_seconds=upload_seconds)
        self._fps = checked_fps(fps)
        self._last_steps = weakref.WeakKeyDictionary[LogFile, dict[str, int]]()
        self._layer_charts = weakref.WeakKeyDictionary[LogFile, dict[str, str]]()
        self._has_warned = False

    def _append(self, log: LogFile, record: Record) -> None:
        data = b""
        if log not in self._last_steps and record.config:
            data = events.encode(self._event(wall_time=record.time, summary=_hparams(record)))
        last_steps = self._last_steps.setdefault(log, {})
        event = self._event(step=int(record.step), wall_time=record.time)
        step, charts, values = int(record.step), list(charts_of(record)), event.summary.value
        for tag, chart in charts:
            values.add(tag=tag, **self._fields(chart))
        if any(tag not in last_steps for tag, _ in charts):
            curves = (tag for tag, chart in charts if isinstance(chart, int | float))
            data += self._new_layout(log, record, layered(curves))
        if charts:
            data += events.encode(event, record.origin_step)
        log.append(data)
        for tag, _ in charts:
            last_step, last_steps[tag] = last_steps.get(tag, step), step
            if step < last_step and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{tag!r} goes back from step {last_step} to {step}. The event "
                    "file has every point, but TensorBoard hides those that were gone back over, "
                    "unless it is started with --load_fast=false.",
                    stacklevel=1,
                )

    def _new_layout(self, log: LogFile, record: Record, quantities: list[Layered]) -> bytes:
        """The layout of Custom Scalars, if it gains a chart. TensorBoard reads only the newest."""
        known = self._layer_charts.setdefault(log, {})
        if all(quantity.name in known for quantity in quantities):
            return b""
        known |= {quantity.name: _expression(quantity) for quantity in quantities}
        step = record.step if record.origin_step is None else record.origin_step
        event = self._event(step=int(step), wall_time=record.time)
        event.summary.value.add(tag="custom_scalars__config__", **_layout(known))
        return events.encode(event)

    def _fields(self, chart: Chart) -> dict[str, Any]:
        if isinstance(chart, Picture):
            png = io.BytesIO()
            self._pillow.fromarray(chart.pixels).save(png, format="png")
            return _image(chart.pixels.shape, png.getvalue())
        if isinstance(chart, Video):
            return _image((*chart.frames.shape[1:3], 3), chart.gif(self._fps))
        if isinstance(chart, Bins):
            return {"histo": _histogram(chart)}
        if isinstance(chart, str):
            return events.text_fields(chart)
        return {"simple_value": float(chart)}


def _hparams(record: Record) -> Any:
    values = {
        name: value if isinstance(value, int | float | str) else json.dumps(value)
        for name, value in dashboard_config(record).items()
    }
    # TensorBoard pools the runs of one trial, so other values must make another.
    name = run_name(run_id(record.run, record.run_config))
    trial = f"{name} {digest(repr(sorted(values.items())))}".strip()
    return _require("tensorboard.plugins.hparams.summary_v2").hparams_pb(values, trial)


def _expression(quantity: Layered) -> str:
    """A regular expression for the tags of all layers, also those that have had no value yet."""
    if quantity.keys[0] == f"{quantity.name}/{quantity.layers[0]}":
        return re.escape(quantity.name) + "/[0-9]+$"
    return "_?[0-9*]*".join(map(re.escape, re.split(r"_?\*", quantity.name))) + "$"


def _layout(expressions: dict[str, str]) -> dict[str, Any]:
    """A chart for each quantity. They are grouped by module, and only the first group is open."""
    layout = _require("tensorboard.plugins.custom_scalar.layout_pb2").Layout()
    modules = collections.defaultdict(list)
    for name, expression in expressions.items():
        chart = {"title": name, "multiline": {"tag": [expression]}}
        modules[name.rpartition("/")[0] or name].append(chart)
    for module in sorted(modules, key=lambda module: module.count("/")):
        layout.category.add(title=module, chart=modules[module], closed=bool(layout.category))
    return {
        "tensor": {"dtype": "DT_STRING", "string_val": [layout.SerializeToString()]},
        "metadata": {"plugin_data": {"plugin_name": "custom_scalars"}},
    }


def _image(shape: tuple[int, ...], data: bytes) -> dict[str, Any]:
    image = dict(zip(("height", "width", "colorspace"), shape, strict=True))
    return {"image": image | {"encoded_image_string": data}}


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
