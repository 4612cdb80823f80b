"""Reads back what the `Jsonl` writer wrote."""

import collections
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxmetrics.core.keys import join
from jaxmetrics.writers import json_format
from jaxmetrics.writers.entries import Entry

Curves = dict[str, tuple[np.ndarray, np.ndarray]]

_EDGES = "_edges"


def read_run(folder: str | os.PathLike[str]) -> Curves:
    """Reads one run that the `Jsonl` writer logged, even while it is still being written.

    Args:
        folder: The run's folder, or its `metrics.jsonl`.

    Returns:
        `{key: (steps, values)}`, as NumPy arrays in the order of writing. `values[i]` was written
        at `steps[i]`, and steps at which a key had no data are left out. Integers stay exact.
        Texts, and values that differ in shape, come as arrays of objects. A histogram's edges are
        under `_edges/<key>`.

    Raises:
        FileNotFoundError: There is no log in the folder.
        ValueError: A line is damaged, or in a newer format. An unfinished last line, as a crash
            leaves it, is passed over.
    """

    def points() -> Iterator[tuple[str, int, Any]]:
        for step, entry in read_entries(find_log(folder)):
            yield entry.key, step, entry.value
            if entry.edges:
                yield join(_EDGES, entry.key), step, np.array(entry.edges)

    return collect(points())


def find_log(folder: str | os.PathLike[str]) -> Path:
    """The log file of the run in a folder, or an error that says what is there instead."""
    path = Path(folder).expanduser()
    if path.is_file():
        return path
    if (path / json_format.FILE_NAME).is_file():
        return path / json_format.FILE_NAME
    if not path.exists():
        raise FileNotFoundError(f"There is no folder {path}.")
    if logs := logs_in_subfolders(path):
        names = ", ".join(log.parent.name for log in logs[:8]) + (", ..." if logs[8:] else "")
        raise FileNotFoundError(
            f"{path} has no run of its own, only runs in subfolders: {names}. "
            f"Read them one at a time, as in read_run({str(logs[0].parent)!r})."
        )
    raise FileNotFoundError(
        f"{path} has no {json_format.FILE_NAME}. The Jsonl writer makes it with its first record."
    )


def logs_in_subfolders(folder: Path) -> list[Path]:
    """The logs of the seeds and named runs in a folder."""
    return sorted(folder.glob(f"*/{json_format.FILE_NAME}"))


def read_entries(log: Path) -> Iterator[tuple[int, Entry]]:
    """Every result in a log file, with its step."""
    with log.open("rb") as file:
        for number, data in enumerate(file, 1):
            if json_format.is_torn(data):
                return  # even if a writer is about to finish it
            if not json_format.is_blank(data):
                line = json_format.decode(data, f"Line {number} of {log}")
                yield from ((line.step, entry) for entry in line.entries)


def collect(points: Iterable[tuple[str, int, Any]]) -> Curves:
    """Gathers `(key, step, value)` by key."""
    steps, values = collections.defaultdict(list), collections.defaultdict(list)
    for key, step, value in points:
        steps[key].append(step)
        values[key].append(value)
    return {key: (_stack(steps[key]), _stack(values[key])) for key in steps}


def _stack(values: list[Any]) -> np.ndarray:
    """One array of numbers if that changes no value, or else an array of objects."""
    if all(isinstance(value, int | float) for value in values):
        array = np.array(values)
        if array.tolist() == values:
            return array
    elif all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values):
        return np.stack(values)
    return np.fromiter(values, object, len(values))
