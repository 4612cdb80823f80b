"""Writes RLog's pickle files. Nothing here loads one, since loading a pickle can run code."""

import dataclasses
import itertools
import logging
import os
import pickle
import time
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np

from jaxmetrics.logs.handlers import Traced, TraceHandler
from jaxmetrics.results.record import Record
from jaxmetrics.results.writable import results_of
from jaxmetrics.runs import storage
from jaxmetrics.runs.folders import local_folder

_TEXT = "text"
_PROTOCOL = 4
_STALE_SHARE = 0.05
_STALE_SECONDS = 30


@dataclasses.dataclass
class _File:
    path: Path
    data: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    records: int = 0
    unwritten: int = 0
    written_at: float = 0.0

    def write(self) -> None:
        if self.unwritten:
            storage.replace(self.path, [pickle.dumps(self.data, _PROTOCOL)])
            self.unwritten, self.written_at = 0, time.monotonic()


class PickleHandler(TraceHandler):
    """Keeps `<logger name>.pkl` for each logger: `{key: [{"step", "value", "time"}, ...]}`.

    A pickle must be rewritten whole, so this keeps all records in memory, and rewrites a file when
    it has grown by 5% or is 30 seconds old, and on `flush` and `close`. A file from an earlier run
    moves to `<logger name>.pkl.1`, or the next free number.

    Args:
        log_dir: Where the files go.
        timestamp: If given, each file's name starts with it and `_`.
    """

    def __init__(self, log_dir: str | os.PathLike[str], timestamp: object = None) -> None:
        self._folder = local_folder(log_dir)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._prefix = "" if timestamp is None else f"{timestamp}_"
        self._files: dict[str, _File] = {}
        super().__init__()

    def emit(self, record: logging.LogRecord) -> None:
        traced = getattr(record, "traced", None)
        try:
            file = self._files.get(record.name) or self._open(record.name)
            if isinstance(traced, Traced):
                _add_points(file.data, traced.record)
            else:
                file.data.setdefault(_TEXT, []).append(record.getMessage())
            file.records += 1
            file.unwritten += 1
            is_old = time.monotonic() - file.written_at >= _STALE_SECONDS
            if is_old or file.unwritten >= _STALE_SHARE * file.records:
                file.write()
        except Exception as error:
            if isinstance(traced, Traced):
                traced.errors.append(error)
            else:
                self.handleError(record)

    def flush(self) -> None:
        self.acquire()
        try:
            for file in self._files.values():
                file.write()
        finally:
            self.release()

    def _finish(self) -> None:
        self.flush()
        self._files = {}

    def _open(self, name: str) -> _File:
        path = self._folder / f"{urllib.parse.quote(self._prefix + name, safe='')}.pkl"
        if path.exists():
            numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
            path.rename(next(each for each in numbered if not each.exists()))
        self._files[name] = _File(path)
        return self._files[name]


def _add_points(data: dict[str, list[Any]], record: Record) -> None:
    for key, (value, kind, *_) in results_of(record):
        is_series = kind == "series"
        points = enumerate(value, record.step - len(value)) if is_series else [(record.step, value)]
        data.setdefault(f"{key}/value" if key == _TEXT else key, []).extend(
            {"step": step, "value": _plain(each), "time": record.time} for step, each in points
        )


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
