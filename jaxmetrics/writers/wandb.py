"""The Weights & Biases writer."""

import atexit
import contextlib
import inspect
import io
import math
import warnings
from typing import Any

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.results.record import Outcome, Record, RunId, run_id
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import configs
from jaxmetrics.runs.outcomes import ErrorWatch, outcome_of
from jaxmetrics.writers.render.charts import Bins, Chart, charts_of
from jaxmetrics.writers.render.pictures import Picture, Video, checked_fps
from jaxmetrics.writers.tracker_names import WANDB_OTHER_STEP, WANDB_STEP, wandb_key
from jaxmetrics.writers.wandb_runs import RunStarter

_EARLIER_VALUES = "earlier_values"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # as W&B's own exit hook has them


class Wandb:
    """Logs curves, histograms, images, videos, texts and configs to Weights & Biases.

    Each run gets a W&B run of its own, and these share a group. A run starts with its first
    record, and ends with an exit code that tells how the job did. To train on while the service is
    down, pass `on_error="warn"` to the `Reporter`. Needs the `wandb` extra.

    Args:
        run: A run from `wandb.init` to log to. The writer never finishes it. With no arguments at
            all, the active run is used if there is one.
        fps: The frames per second of videos, at most 50.
        **options: Passed to `wandb.init` for each run that the writer starts, such as `project`,
            `name` and `config`. Those runs are finished by `close`.
    """

    def __init__(self, *, run: Any = None, fps: float = 20, **options: Any) -> None:
        self._fps = checked_fps(fps)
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
        self._errors = ErrorWatch()
        self._starter = RunStarter(self._wandb, options)
        self._outcome: Outcome = "finished"
        self._runs: dict[RunId, tuple[Any, set[str]]] = {}
        self._started = contextlib.ExitStack()

    def write(self, record: Record) -> None:
        """Logs the record as one row of its run's history."""
        row = {
            wandb_key(key, isinstance(chart, Picture | Video)): self._value(chart)
            for key, chart in charts_of(record)
        }
        if not row:
            return
        known_as = run_id(record.run, record.run_config)
        if known_as not in self._runs:
            self._runs[known_as] = self._open(known_as, record), set()
        run, defined = self._runs[known_as]
        axis = WANDB_STEP if record.origin_step is None else WANDB_OTHER_STEP
        if axis not in defined:
            run.define_metric(axis, hidden=True)
            defined.add(axis)
        # Key by key: a pattern would claim the user's own metrics, and skips `_nonfinite/...`.
        for name in row:
            if name not in defined:
                run.define_metric(name, step_metric=axis)
                defined.add(name)
        run.log(row | {axis: int(record.step)})

    def set_outcome(self, outcome: Outcome) -> None:
        """Chooses the exit code with which `close` finishes the runs: 0, 1 or 255."""
        self._outcome = outcome

    def close(self) -> None:
        """Finishes the runs that this writer started."""
        atexit.unregister(self._before_teardown)
        self._runs.clear()
        self._started.close()

    def _before_teardown(self) -> None:
        """W&B's exit hook is next. It finishes all runs, but misses a crash before their start."""
        error = self._errors.error()
        if error is None:
            self._started.pop_all()
        else:
            self._outcome = outcome_of(error)
            self._started.close()

    def _open(self, known_as: RunId, first: Record) -> Any:
        given = self._given or (None if self._options else self._wandb.run)
        if known_as == (None, ()) and given is not None:
            run = given
            warnings.warn(
                "The Wandb writer shares your run, and each record advances W&B's own step. W&B "
                "drops a row of yours if its step= lies behind that, so log it as "
                "run.log({..., 'step': step}), or give the writer a run of its own with name=.",
                stacklevel=1,
            )
        else:
            run = self._starter.start(known_as, given)
            self._started.callback(
                lambda: self._starter.finish(run, _EXIT_CODES[self._outcome], given)
            )
            atexit.register(self._before_teardown)
        if first.config:
            _update_config(run, configs.dashboard_config(first), run is given or run.resumed)
        return run

    def _value(self, chart: Chart) -> Any:
        if isinstance(chart, Picture):
            return self._wandb.Image(self._pillow.fromarray(chart.pixels), caption=chart.caption)
        if isinstance(chart, Video):
            return self._wandb.Video(io.BytesIO(chart.gif(self._fps)), format="gif")
        if isinstance(chart, Bins):
            bins = _coarsened(chart, self._wandb.Histogram.MAX_LENGTH)
            return self._wandb.Histogram(np_histogram=bins)
        return chart


def _update_config(run: Any, config: dict[str, Any], has_history: bool) -> None:
    held = without_secrets(dict(run.config)) if has_history else {}
    changed = {
        name: held[name]
        for name, value in config.items()
        if name in held and not configs.is_same(held[name], value)
    }
    earlier = [*held.get(_EARLIER_VALUES, []), changed]
    run.config.update(config | ({_EARLIER_VALUES: earlier} if changed else {}), True)
    if changed:
        changes = configs.differences(changed, {name: config[name] for name in changed})
        configs.warn_of_changes(f"W&B run {run.id}", changes, f"its config's {_EARLIER_VALUES}")


def _coarsened(bins: Bins, most: int) -> Bins:
    """Joins neighbouring bins until there are at most `most`."""
    starts = np.arange(0, len(bins.counts), math.ceil(len(bins.counts) / most))
    return Bins(np.add.reduceat(bins.counts, starts), np.append(bins.edges[starts], bins.edges[-1]))


def _require(module: str) -> Any:
    return require(module, install="wandb pillow", purpose="The Wandb writer")
