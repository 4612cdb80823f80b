"""The MLflow writer."""

import contextlib
import functools
import os
import posixpath
import re
from typing import Any

from jaxmetrics.core.keys import join
from jaxmetrics.core.record import Record
from jaxmetrics.writers.charts import charts
from jaxmetrics.writers.folders import digest, run_name
from jaxmetrics.writers.json_format import dumps, to_json
from jaxmetrics.writers.packages import require
from jaxmetrics.writers.pictures import Picture
from jaxmetrics.writers.results import Result, results_of

# What MLflow takes on every platform, as characters to replace and a length in bytes.
# An image's key is restricted further, and becomes part of a long file name.
_METRIC_RULE = re.compile(r"[^\w/. -]"), 250
_ARTIFACT_RULE = re.compile(r"[^\w/. -]", re.ASCII), 120


class Mlflow:
    """Logs curves and images to MLflow, and texts, series and histograms as artifacts.

    Each seed or named run gets an MLflow run of its own, nested under `run` if there is one.

    Args:
        run: A run, or the id of one, to log to. The writer never ends it. If neither `experiment`
            nor `name` is given either, the active run is used if there is one.
        experiment: The name of the experiment for the runs that the writer starts, created if
            need be. By default that of `run`, or else the one that MLflow is set to.
        name: The name of the runs that the writer starts. Those are ended by `close`.
        tracking_uri: The server or store. By default the one that MLflow is set to.
    """

    def __init__(
        self,
        *,
        run: Any = None,
        experiment: str | None = None,
        name: str | None = None,
        tracking_uri: str | None = None,
    ) -> None:
        self._mlflow = _require("mlflow")
        self._pillow = _require("PIL.Image")
        self._tracking_uri = tracking_uri or self._mlflow.get_tracking_uri()
        if run is None and experiment is None and name is None:
            run = self._mlflow.active_run()  # only this thread knows it
        if run is not None and not (isinstance(run, str) or hasattr(run, "info")):
            raise TypeError(f"run must be an MLflow run or its id, but got {run!r}.")
        self._given = self._client.get_run(run) if isinstance(run, str) else run
        self._experiment = experiment
        self._name = name
        self._run_ids: dict[int | str | None, str] = {}
        if self._given is not None:
            self._run_ids[None] = self._given.info.run_id
        self._started = contextlib.ExitStack()

    def write(self, record: Record) -> None:
        """Logs the record to its run."""
        if record.run not in self._run_ids:
            self._run_ids[record.run] = self._start(record.run)
        run_id, step, millis = self._run_ids[record.run], int(record.step), int(record.time * 1000)
        metrics, others = [], []
        for result in results_of(record):
            if result.kind in ("scalar", "array"):
                metrics += [
                    self._mlflow.entities.Metric(_name(key, *_METRIC_RULE), number, millis, step)
                    for key, number in charts(result)
                ]
            else:
                others.append(result)
        # Curves go first, in case the artifact store fails. The client cuts batches to size.
        self._client.log_batch(run_id, metrics=metrics, synchronous=True)
        for result in others:
            self._log_artifacts(run_id, result, step, millis)

    def close(self) -> None:
        """Ends the runs that this writer started."""
        self._started.close()

    @functools.cached_property
    def _client(self) -> Any:
        # Connecting creates a local store, which a process that never writes must not do.
        return self._mlflow.MlflowClient(self._tracking_uri)

    def _log_artifacts(self, run_id: str, result: Result, step: int, millis: int) -> None:
        key, kind, value, edges = result
        path = f"{_name(key, *_ARTIFACT_RULE)}/{step}"
        if kind == "text":
            for _, text in charts(result):
                self._client.log_text(run_id, text, f"texts/{path}.txt")
        elif kind == "histogram":
            text = dumps({"counts": to_json(value), "edges": to_json(edges)})
            self._client.log_text(run_id, text, f"histograms/{path}.json")
        else:
            shown = dict(charts(result))
            pictures = {name: chart for name, chart in shown.items() if isinstance(chart, Picture)}
            for name, picture in pictures.items():
                self._client.log_image(
                    run_id,
                    self._pillow.fromarray(picture.pixels),
                    key=_name(name, *_ARTIFACT_RULE),
                    step=step,
                    timestamp=millis,
                    synchronous=True,
                )
            if len(pictures) < len(shown):
                self._client.log_text(run_id, dumps(to_json(value)), f"series/{path}.json")

    def _start(self, run: int | str | None) -> str:
        name = join(self._name or "", "" if run is None else run_name(run))
        tags = {} if self._given is None else {"mlflow.parentRunId": self._given.info.run_id}
        started = self._client.create_run(self._experiment_id(), run_name=name or None, tags=tags)
        self._started.callback(self._client.set_terminated, started.info.run_id)
        return started.info.run_id

    def _experiment_id(self) -> str:
        if self._experiment is None and self._given is not None:
            return self._given.info.experiment_id
        # `mlflow.set_experiment` leaves its choice in this variable.
        if self._experiment is None and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        return self._client.create_experiment(name)


def _name(key: str, unsafe: re.Pattern[str], longest: int) -> str:
    """The key if MLflow takes it, or else a likeness with a digest that keeps it distinct."""
    is_plain_path = posixpath.normpath(key) == key and key != "." and not key.startswith("..")
    if is_plain_path and not unsafe.search(key) and len(key.encode()) <= longest:
        return key
    likeness = unsafe.sub("_", key if is_plain_path else key.replace(".", "_"))
    suffix = f"-{digest(key)}"
    return likeness.encode()[: longest - len(suffix)].decode(errors="ignore") + suffix


def _require(module: str) -> Any:
    return require(module, install="mlflow pillow", purpose="The Mlflow writer")
