"""The Weights & Biases writer."""

import contextlib
import inspect
import math
import os
import re
import uuid
from typing import Any

import numpy as np

from jaxmetrics.core.keys import join
from jaxmetrics.core.record import Record
from jaxmetrics.writers.charts import Bars, Chart, charts
from jaxmetrics.writers.folders import digest, run_name
from jaxmetrics.writers.packages import require
from jaxmetrics.writers.pictures import Picture
from jaxmetrics.writers.results import results_of

# W&B drops a row whose own step is earlier than the last, so steps are logged as metrics.
_STEP = "step"
_OTHER_STEP = "vs_step"
_RESERVED = re.compile(rf"({_STEP}|{_OTHER_STEP}|_step|_runtime|_timestamp|_wandb)_*")
# `define_metric` takes a star for a pattern. A percent sign is escaped only where it must be.
_STAR = re.compile(r"\*|%(?=2A|25)")


class Wandb:
    """Logs curves, histograms, images and texts to Weights & Biases.

    Each seed or named run gets a W&B run of its own, and these share a group.

    Args:
        run: A run from `wandb.init` to log to. The writer never finishes it. With no arguments at
            all, the active run is used if there is one.
        **options: Passed to `wandb.init` for each run that the writer starts, such as `project`,
            `name` and `config`. Those runs are finished by `close`.
    """

    def __init__(self, *, run: Any = None, **options: Any) -> None:
        self._wandb = _require("wandb")
        self._pillow = _require("PIL.Image")
        if run is not None and not hasattr(run, "define_metric"):
            raise TypeError(
                f"run must be what wandb.init returned, but got {run!r}. "
                "To name a new run, pass name=."
            )
        # Runs start on the reporter's thread, which is late to learn of a misspelt option.
        inspect.signature(self._wandb.init).bind(**options)
        self._given = run
        self._options = options
        self._group = options.get("name") or uuid.uuid4().hex[:8]
        self._runs: dict[int | str | None, tuple[Any, set[str]]] = {}
        self._started = contextlib.ExitStack()

    def write(self, record: Record) -> None:
        """Logs the record as one row of its run's history."""
        row = {
            _name(key): self._value(chart)
            for result in results_of(record)
            for key, chart in charts(result)
        }
        if not row:
            return
        if record.run not in self._runs:
            self._runs[record.run] = self._open(record.run), set()
        run, defined = self._runs[record.run]
        axis = _STEP if record.origin_step is None else _OTHER_STEP
        if axis not in defined:
            run.define_metric(axis, hidden=True)
            defined.add(axis)
        # Key by key: a pattern would claim the user's own metrics, and skips `_nonfinite/...`.
        for name in row:
            if name not in defined:
                run.define_metric(name, step_metric=axis)
                defined.add(name)
        run.log(row | {axis: int(record.step)})

    def close(self) -> None:
        """Finishes the runs that this writer started."""
        self._runs.clear()
        self._started.close()

    def _open(self, name: int | str | None) -> Any:
        given = self._given or (None if self._options else self._wandb.run)
        if name is None and given is not None:
            return given
        options = ({} if given is None else _sibling_options(given)) | self._options
        if name is not None:
            options["name"] = join(options.get("name") or "", run_name(name))
            options.setdefault("group", os.environ.get("WANDB_RUN_GROUP") or self._group)
            # A fixed id would make all seeds one run.
            if shared_id := options.get("id") or os.environ.get("WANDB_RUN_ID"):
                options["id"] = f"{shared_id}-{digest(repr(name))}"
        run = self._wandb.init(**options | {"reinit": "create_new"})
        self._started.callback(run.finish)
        return run

    def _value(self, chart: Chart) -> Any:
        if isinstance(chart, Picture):
            return self._wandb.Image(self._pillow.fromarray(chart.pixels), caption=chart.caption)
        if isinstance(chart, Bars):
            bins = _coarsened(chart, self._wandb.Histogram.MAX_LENGTH)
            return self._wandb.Histogram(np_histogram=bins)
        return chart


def _sibling_options(run: Any) -> dict[str, Any]:
    """What puts a new run beside the user's, and keeps it offline if that one is."""
    return {
        "project": run.project or None,
        "entity": run.entity or None,
        "name": run.name,
        "group": run.group or run.name or run.id,
        "config": dict(run.config),
        "mode": run.settings.mode,
        "dir": run.settings.root_dir,
    }


def _name(key: str) -> str:
    if _RESERVED.fullmatch(key):
        return f"{key}_"
    return _STAR.sub(lambda match: f"%{ord(match[0]):02X}", key)


def _coarsened(bins: Bars, most: int) -> Bars:
    """Joins neighbouring bins until there are at most `most`."""
    starts = np.arange(0, len(bins.counts), math.ceil(len(bins.counts) / most))
    return Bars(np.add.reduceat(bins.counts, starts), np.append(bins.edges[starts], bins.edges[-1]))


def _require(module: str) -> Any:
    return require(module, install="wandb pillow", purpose="The Wandb writer")
