"""Finds the runs that a plot compares, and loads their curves."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmetrics.analysis.runs import Curves, collect, find_log, logs_in_subfolders, read_entries
from jaxmetrics.writers.entries import elements
from jaxmetrics.writers.folders import SEED_FOLDER
from jaxmetrics.writers.json_format import FILE_NAME

Folder = str | os.PathLike[str]
Folders = Folder | Iterable[Folder] | Mapping[str, Folder]


def load_runs(folders: Folders) -> dict[str, list[Curves]]:
    """For each run's label, the curves of each of its seeds."""
    runs = {}
    for label, folder in _labelled(folders).items():
        logs = logs_in_subfolders(folder)
        seeds = [_load(log) for log in logs if SEED_FOLDER.fullmatch(log.parent.name)]
        if seeds:
            runs[label] = seeds
        if not logs or (folder / FILE_NAME).is_file():
            runs[f"{label} (no seed)" if seeds else label] = [_load(find_log(folder))]
        for log in logs:
            if not SEED_FOLDER.fullmatch(log.parent.name):
                runs[f"{label}/{log.parent.name}"] = [_load(log)]
    return runs


def _labelled(folders: Folders) -> dict[str, Path]:
    if isinstance(folders, Mapping):
        labelled = {str(label): Path(path).expanduser() for label, path in folders.items()}
    else:
        listed = [folders] if isinstance(folders, str | os.PathLike) else folders
        paths = [Path(folder).expanduser() for folder in listed]
        labelled = {path.absolute().name: path for path in paths}
        if len(labelled) < len(paths):
            labelled = {str(path): path for path in paths}
    if not labelled:
        raise ValueError("There are no runs to plot. Give at least one folder that Jsonl wrote to.")
    return labelled


def _load(log: Path) -> Curves:
    """The numbers in a log, as floats sorted by step."""

    def points() -> Iterator[tuple[str, int, Any]]:
        for step, (key, kind, value, _) in read_entries(log):
            if kind in ("scalar", "array"):
                for name, number in elements(key, np.asarray(value, float)):
                    yield name, step, number

    curves, repeated = {}, []
    for key, (steps, values) in collect(points()).items():
        order = np.argsort(steps, kind="stable")
        curves[key] = steps[order], values[order]
        if (steps[1:] < steps[:-1]).any() and len(np.unique(steps)) < len(steps):
            repeated.append(key)
    if repeated:
        warnings.warn(
            f"In {log}, {repeated[0]!r} goes back and repeats steps, so its curve may mix two "
            "runs. Give each run its own folder, or pass resume_step= when restarting.",
            stacklevel=1,
        )
    return curves
