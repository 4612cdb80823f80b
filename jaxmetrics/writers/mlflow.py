"""The MLflow writer."""

import contextlib
import functools
import itertools
import os
import posixpath
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from jaxmetrics._extras import require
from jaxmetrics.core.keys import join
from jaxmetrics.results.kinds import Result
from jaxmetrics.results.record import Outcome, Record, RunId, run_id
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import configs
from jaxmetrics.runs.folders import digest, run_digest, run_name
from jaxmetrics.runs.formats.jsonl import dumps, to_json
from jaxmetrics.writers.render.charts import charts, dashboard_results
from jaxmetrics.writers.render.pictures import Picture, Video, checked_fps
from jaxmetrics.writers.tracker_names import mlflow_artifact, mlflow_metric, mlflow_run

_PARENT_TAG = "mlflow.parentRunId"
_RUN_TAG = "jaxmetrics.run"  # tells runs apart whose names are the same
_LONGEST_PARAMETER = 6000
_DEFAULT_EXPERIMENT = "0"  # every store has it, under whatever name
_SQLITE = "sqlite:///"
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


class Mlflow:
    """Logs curves, images and parameters to MLflow, and any other result as an artifact.

    Each run gets an MLflow run of its own. Those are nested under `run` if there is one, and a
    later writer with the same `run` continues them. A run starts with its first record, and ends
    as FINISHED, FAILED or KILLED. To train on while the server is down, pass `on_error="warn"` to
    the `Reporter`. Needs the `mlflow` extra.

    Args:
        run: A run, or the id of one, to log to. The writer never ends it. If neither `experiment`
            nor `name` is given either, the writer uses the active run, or else the one that
            `MLFLOW_RUN_ID` names, as `mlflow run` sets it.
        experiment: The name of the experiment for the runs that the writer starts, created if
            need be. By default that of `run`, or else the one that MLflow is set to.
        name: The name of the runs that the writer starts. Those are ended by `close`.
        tracking_uri: The server or store. By default the one that MLflow is set to. In any other,
            the active run and `mlflow.set_experiment` do not apply.
        fps: The frames per second of videos, at most 50.
    """

    def __init__(
        self,
        *,
        run: Any = None,
        experiment: str | None = None,
        name: str | None = None,
        tracking_uri: str | None = None,
        fps: float = 20,
    ) -> None:
        self._fps = checked_fps(fps)
        self._mlflow = _require("mlflow")
        self._pillow = _require("PIL.Image")
        self._tracking_uri = tracking_uri or self._mlflow.get_tracking_uri()
        self._store = _store_of(self._tracking_uri)
        self._inherited_id = None
        if run is None and experiment is None and name is None and self._is_mlflows_store():
            run = self._mlflow.active_run()  # only this thread knows it
            self._inherited_id = os.environ.get("MLFLOW_RUN_ID")
        if run is not None and not (isinstance(run, str) or hasattr(run, "info")):
            raise TypeError(f"run must be an MLflow run or its id, but got {run!r}.")
        if run is not None:
            self._given = self._client.get_run(run) if isinstance(run, str) else run
        self._experiment = experiment
        self._name = name
        self._run_ids: dict[RunId, str] = {}
        self._unsent_configs: dict[str, dict[str, Any]] = {}  # by the id of the MLflow run
        self._outcome: Outcome = "finished"
        self._started = contextlib.ExitStack()

    def write(self, record: Record) -> None:
        """Logs the record to its run."""
        run = run_id(record.run, record.run_config)
        if run not in self._run_ids:
            self._run_ids[run] = self._open(run)
            if record.config:
                self._unsent_configs[self._run_ids[run]] = configs.dashboard_config(record)
        mlflow_id, step, millis = self._run_ids[run], int(record.step), int(record.time * 1000)
        metrics, others = [], []
        for key, result in dashboard_results(record):
            if result.kind in ("scalar", "array"):
                metrics += [
                    self._mlflow.entities.Metric(mlflow_metric(name), number, millis, step)
                    for name, number in charts(key, result)
                ]
            else:
                others.append((key, result))
        # Curves go first, in case the artifact store fails. The client cuts batches to size.
        self._client.log_batch(mlflow_id, metrics=metrics, synchronous=True)
        try:
            self._send_config(mlflow_id)
        finally:
            for key, result in others:
                self._log_artifacts(mlflow_id, key, result, step, millis)

    def set_outcome(self, outcome: Outcome) -> None:
        """Chooses how `close` ends the runs: as FINISHED, FAILED or KILLED."""
        self._outcome = outcome

    def close(self) -> None:
        """Ends the runs that this writer started. If it is used again, it acts as a new one."""
        for mlflow_id in self._unsent_configs:
            self._started.callback(self._send_config, mlflow_id)
        try:
            self._started.close()
        finally:
            self._run_ids, self._outcome = {}, "finished"
            vars(self).pop("_children", None)

    @functools.cached_property
    def _given(self) -> Any:
        """The user's run, if there is one. The constructor sets it, unless it is inherited."""
        return self._client.get_run(self._inherited_id) if self._inherited_id else None

    @functools.cached_property
    def _client(self) -> Any:
        # Connecting creates a local store, which a process that never writes must not do.
        if not self._store.startswith(_SQLITE):
            return self._mlflow.MlflowClient(self._tracking_uri)
        # MLflow makes the tables of a new SQLite store with no lock, so rival jobs would fail.
        name = f"jaxmetrics-{digest(os.path.expanduser('~') + self._store)}.lock"
        with FileLock(Path(tempfile.gettempdir(), name)):
            return self._mlflow.MlflowClient(self._tracking_uri)

    def _is_mlflows_store(self) -> bool:
        return self._store == _store_of(self._mlflow.get_tracking_uri())

    @functools.cached_property
    def _children(self) -> list[Any]:
        """The runs that earlier writers nested under the given one, newest first."""
        if self._given is None:
            return []
        search = functools.partial(
            self._client.search_runs,
            [self._experiment_id()],
            f"tags.`{_PARENT_TAG}` = '{self._given.info.run_id}'",
        )
        pages = [search()]
        while pages[-1].token:
            pages.append(search(page_token=pages[-1].token))
        return [child for page in pages for child in page]

    def _send_config(self, mlflow_id: str) -> None:
        """Logs a run's parameters once. If that fails, its next record or `close` tries again."""
        if mlflow_id not in self._unsent_configs:
            return
        stored = without_secrets(self._client.get_run(mlflow_id).data.params)
        new, changes = _new_parameters(stored, self._unsent_configs[mlflow_id])
        parameters = [self._mlflow.entities.Param(*each) for each in new.items()]
        self._client.log_batch(mlflow_id, params=parameters, synchronous=True)
        del self._unsent_configs[mlflow_id]
        if changes:
            kept_in = "its parameters, the new values as <name>.changed_1 and so on"
            configs.warn_of_changes(f"MLflow run {mlflow_id}", changes, kept_in)

    def _log_artifacts(
        self, mlflow_id: str, key: str, result: Result, step: int, millis: int
    ) -> None:
        value, kind, edges, _ = result
        path = f"{mlflow_artifact(key)}/{step}"
        if kind == "text":
            for _, text in charts(key, result):
                self._client.log_text(mlflow_id, text, f"texts/{path}.txt")
        elif kind == "histogram":
            text = dumps({"counts": to_json(value), "edges": to_json(edges)})
            self._client.log_text(mlflow_id, text, f"histograms/{path}.json")
        else:
            shown = dict(charts(key, result))
            pictures = {name: chart for name, chart in shown.items() if isinstance(chart, Picture)}
            for name, picture in pictures.items():
                self._client.log_image(
                    mlflow_id,
                    self._pillow.fromarray(picture.pixels),
                    key=mlflow_artifact(name),
                    step=step,
                    timestamp=millis,
                    synchronous=True,
                )
            if isinstance(video := shown.get(key), Video):
                with tempfile.TemporaryDirectory() as folder:
                    file = Path(folder, f"{step}.gif")
                    file.write_bytes(video.gif(self._fps))
                    self._client.log_artifact(mlflow_id, file, f"videos/{posixpath.dirname(path)}")
            elif len(pictures) < len(shown):
                self._client.log_text(mlflow_id, dumps(to_json(value)), f"series/{path}.json")

    def _open(self, run: RunId) -> str:
        if run == (None, ()) and self._given is not None:
            return self._given.info.run_id
        name, mark = mlflow_run(join(self._name or "", run_name(run))), run_digest(run)
        for child in self._children:
            held = child.info.run_name or ""
            has_name = mlflow_run(held) == name and child.data.tags.get(_RUN_TAG, mark) == mark
            # A mark that was made from a secret cannot be made again, so the name must do.
            if has_name or (held != name and without_secrets(held) == name):
                mlflow_id = child.info.run_id
                self._client.update_run(mlflow_id, status="RUNNING")
                break
        else:
            tags = {_RUN_TAG: mark}
            if self._given is not None:
                tags[_PARENT_TAG] = self._given.info.run_id
            new = self._client.create_run(self._experiment_id(), run_name=name or None, tags=tags)
            mlflow_id = new.info.run_id
        self._started.callback(
            lambda: self._client.set_terminated(mlflow_id, _STATUS[self._outcome])
        )
        return mlflow_id

    def _experiment_id(self) -> str:
        if self._experiment is None and self._given is not None:
            return self._given.info.experiment_id
        # An experiment's id means nothing in another store, but its name does.
        is_mlflows = self._is_mlflows_store()
        chosen = os.environ.get("MLFLOW_EXPERIMENT_ID")  # where `set_experiment` leaves its choice
        if self._experiment is None and is_mlflows and chosen:
            return chosen
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:  # MLflow's default may be that of a Databricks notebook, or of a plugin
            defaults = _require("mlflow.tracking.default_experiment.registry")
            return defaults.get_experiment_id() if is_mlflows else _DEFAULT_EXPERIMENT
        found = self._client.get_experiment_by_name(name)
        if found:
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        return self._client.get_experiment_by_name(name).experiment_id  # another job was quicker


def _store_of(uri: str | os.PathLike[str]) -> str:
    """One spelling for the URIs of a store."""
    text = os.fspath(uri).rstrip("/")
    path = text.removeprefix(_SQLITE)
    return _SQLITE + os.path.realpath(path) if path != text else text


def _new_parameters(
    stored: Mapping[str, str], config: Mapping[str, Any]
) -> tuple[dict[str, str], str]:
    """The parameters that a run lacks, and in words which values have changed.

    A parameter cannot change, so another value goes beside it as `<name>.changed_1`.
    """
    new, changes = {}, []
    for key, value in config.items():
        name, text, old = mlflow_metric(key), str(value)[:_LONGEST_PARAMETER], None
        numbers = itertools.count(1)
        while name in stored:
            old, name = stored[name], mlflow_metric(f"{key}.changed_{next(numbers)}")
        if old is None:
            new[name] = text
        elif not configs.is_same(_parsed(old), _parsed(text)):
            new[name] = text
            changes.append(f"{key} was {old} and is {text}")
    return new, ", ".join(changes)


def _parsed(text: str) -> Any:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def _require(module: str) -> Any:
    return require(module, install="mlflow pillow", purpose="The Mlflow writer")
