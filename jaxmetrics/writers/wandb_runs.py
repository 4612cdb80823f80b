"""Starts several W&B runs in one process, each with an id of its own that a restart finds again.

W&B expects one run in a process, and has several ways to give that run its id: an argument, an
environment variable, a resume file, or a sweep agent. Whichever it is, we take it as the id of the
job, and add a digest of the run's name and config for each of our runs.
"""

import json
import os
import threading
import uuid
from pathlib import Path
from typing import Any

from jaxmetrics.core.keys import join
from jaxmetrics.results.record import RunId
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs import storage
from jaxmetrics.runs.folders import digest, run_digest, run_name
from jaxmetrics.writers.tracker_names import wandb_group

_starting = threading.Lock()
_ids_in_use: set[str] = set()


class RunStarter:
    """Starts the runs of one writer, from the options that it got for `wandb.init`."""

    def __init__(self, wandb: Any, options: dict[str, Any]) -> None:
        self._wandb, self._options = wandb, options
        self._fresh_id = uuid.uuid4().hex[:8]

    def start(self, run: RunId, given: Any) -> Any:
        """A new or resumed W&B run, beside the user's `given` one if there is one."""
        name = self._options.get("name")
        options = ({} if given is None else _sibling_options(given, name)) | self._options
        if options.get("config") is not None:  # W&B also takes namespaces and paths
            options["config"] = without_secrets(self._wandb.helper.parse_config(options["config"]))
        with _starting:
            shared = self._wandb.setup().settings
            settings = self._settings(shared, options)
            job_id = options.get("id") or settings.run_id or os.environ.get("WANDB_RUN_ID")
            if options.get("resume", settings.resume) in ("auto", True):
                # W&B's file holds one id, which all runs would take for their own.
                job_id = job_id or self._remembered_id(Path(settings.resume_fname))
                options["resume"] = "allow"
            its_id = job_id
            if run != (None, ()):
                group = os.environ.get("WANDB_RUN_GROUP") or options.get("name") or job_id
                options.setdefault("group", group or self._fresh_id)
                options["name"] = join(options.get("name") or "", run_name(run))
                its_id = job_id and f"{job_id}-{run_digest(run)}"
            group = options.get("group") or settings.run_group
            if group:
                options["group"] = wandb_group(group)
            taken = _ids_in_use | {each.id for each in (given, self._wandb.run) if each}
            if shared.sweep_id or shared.launch:
                return self._start_under_agent(shared, options, run_digest(run), taken)
            if its_id:
                options["id"] = uuid.uuid4().hex[:8] if its_id in taken else its_id
            return self._init(options)

    def finish(self, run: Any, exit_code: int, given: Any) -> None:
        """Finishes a run. W&B then deletes the resume file, though it may be the user's run's."""
        file = Path(run.settings.resume_fname)
        theirs = file.read_bytes() if given is not None and file.is_file() else None
        _ids_in_use.discard(run.id)
        run.finish(exit_code=exit_code)
        if theirs is not None:
            storage.replace(file, [theirs])

    def _start_under_agent(
        self, shared: Any, options: dict[str, Any], suffix: str, taken: set[str]
    ) -> Any:
        """An agent waits for a run with its id, and W&B ignores `id=` in favour of that."""
        options.pop("id", None)
        agents_id = shared.run_id
        try:
            if agents_id in taken:
                shared.run_id = f"{agents_id}-{suffix}"
            return self._init(options)
        finally:
            shared.run_id = agents_id

    def _init(self, options: dict[str, Any]) -> Any:
        run = self._wandb.init(**options | {"reinit": "create_new"})
        _ids_in_use.add(run.id)
        return run

    def _settings(self, shared: Any, options: dict[str, Any]) -> Any:
        """The settings that `wandb.init` would come to."""
        settings, own = shared.clone(), options.get("settings") or {}
        settings.update_from_settings(self._wandb.Settings(**own) if isinstance(own, dict) else own)
        if options.get("dir") is not None:
            settings.root_dir = os.fspath(options["dir"])
        return settings

    def _remembered_id(self, file: Path) -> str:
        """The id in W&B's resume file, which W&B deletes once a run finishes well."""
        if not file.is_file():
            storage.replace(file, [json.dumps({"run_id": self._fresh_id}).encode()])
        return json.loads(file.read_bytes())["run_id"]


def _sibling_options(run: Any, name: str | None) -> dict[str, Any]:
    """What puts a new run beside the user's, resumes it with that one, and keeps it offline too."""
    return {
        "project": run.project or None,
        "entity": run.entity or None,
        "id": run.id if name is None else f"{run.id}-{digest(name)}",
        "resume": None if run.offline and not run.settings.resume else "allow",
        "name": run.name,
        "group": run.group or run.name or run.id,
        "job_type": run.job_type or None,
        "tags": run.tags or None,
        "notes": run.notes,
        "config": dict(run.config),
        "mode": run.settings.mode,
        "dir": run.settings.root_dir,
    }
