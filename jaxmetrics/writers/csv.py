"""The CSV writer: a row for each record, for spreadsheets and data frames."""

import csv
import io
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxmetrics.core.record import Record
from jaxmetrics.writers import files
from jaxmetrics.writers.folders import output_folder, run_folder
from jaxmetrics.writers.json_format import NewerFormatError, dumps, to_json
from jaxmetrics.writers.results import Result, elements, results_of

_FILE_NAME = "metrics.csv"
_VERSION = 1
_OWN_COLUMNS = ("step", "time", "origin_step", "version")
_LONGEST_CELL = 32_767  # Excel's limit, past which it garbles the table
_FORMULA = re.compile(r"['\t\r\n]|\s*[=+\-@]")
_ROW_START = re.compile(rb"(-?\d+),[^,]*,(-?\d*),(\d+)[,\r\n]")


class Csv:
    """Appends one row for each record to `metrics.csv`, which gains columns as new keys appear.

    Args:
        folder: Where the file goes. Each seed or named run gets a subfolder.
        resume_step: The step of the checkpoint that training restarts from. Before a run's first
            new record, its rows past this step move to `metrics.superseded.csv`.
    """

    def __init__(self, folder: str | os.PathLike[str], *, resume_step: int | None = None) -> None:
        self._resume_step = files.check_resume_step(resume_step)
        self._folder = output_folder(folder)
        self._tables: dict[int | str | None, tuple[Path, list[str]]] = {}

    def write(self, record: Record) -> None:
        """Appends the record to its run's file."""
        if record.run not in self._tables:
            self._tables[record.run] = self._open(record)
        path, columns = self._tables[record.run]
        own = (record.step, record.time, record.origin_step, _VERSION)
        cells: dict[str, object] = dict(zip(_OWN_COLUMNS, own, strict=True))
        for result in results_of(record):
            cells.update((_heading(key), cell) for key, cell in _cells(result))
        known = set(columns)
        if late := [name for name in cells if name not in known]:
            files.replace(path, _widened(path, columns, late))
            columns += late
        files.append(path, _encode(cells.get(name) for name in columns))

    def close(self) -> None:
        """Does nothing, since no file stays open between records."""

    def _open(self, first: Record) -> tuple[Path, list[str]]:
        path = run_folder(self._folder, first.run) / _FILE_NAME
        if not (path.is_file() and path.stat().st_size):
            return path, []
        with path.open(encoding="utf-8-sig", newline="") as file:
            columns = next(csv.reader(file), [])
        if tuple(columns[: len(_OWN_COLUMNS)]) != _OWN_COLUMNS:
            raise ValueError(
                f"{path} does not start with the columns {','.join(_OWN_COLUMNS)}, so another "
                "program wrote or changed it. Move it away, or use another folder."
            )
        files.reopen(path, _rows, self._resume_step, first)
        return path, columns


def _cells(result: Result) -> Iterator[tuple[str, object]]:
    key, kind, value, edges = result
    if kind in ("scalar", "array"):
        for name, number in elements(key, value) if kind == "array" else [(key, value)]:
            yield name, int(number) if isinstance(number, bool) else number
        return
    if kind == "histogram":
        text = dumps({"counts": to_json(value), "edges": to_json(edges)})
    else:
        text = _as_text(value) if isinstance(value, str) else dumps(to_json(value))
    if len(text) <= _LONGEST_CELL:
        yield key, text
    else:
        warnings.warn(
            f"{key!r} is left out of the CSV file, since it exceeds the {_LONGEST_CELL:,} "
            "characters of a spreadsheet's cell. The Jsonl writer keeps it.",
            stacklevel=1,
        )


def _as_text(text: str) -> str:
    """Guards a would-be formula with an apostrophe. Removing one always restores the text."""
    return f"'{text}" if _FORMULA.match(text) else text


def _heading(key: str) -> str:
    return f"'{key}" if key in _OWN_COLUMNS else _as_text(key)


def _encode(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode(errors="backslashreplace")


def _widened(path: Path, columns: list[str], late: list[str]) -> Iterator[bytes]:
    yield _encode(columns + late)
    for row in _rows(path) if columns else ():
        if row.step != files.KEEP:
            yield row.data.rstrip(b"\r\n") + b"," * len(late) + b"\r\n"


def _rows(path: Path) -> Iterator[files.Piece]:
    """The rows as bytes, so that rewriting the file cannot change a cell."""
    data, is_header = b"", True
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            data += line
            if data.count(b'"') % 2 or not data.endswith(b"\n"):  # the row goes on
                continue
            if is_header or not data.strip():
                yield files.Piece(data, files.KEEP)
            else:
                yield files.Piece(data, _step(data, f"Line {number} of {path}"))
            data, is_header = b"", False
    if data and is_header:
        raise ValueError(f"{path} ends within its header. Move it away, or use another folder.")
    if data:
        yield files.Piece(data + b"\r\n", files.TORN)


def _step(row: bytes, place: str) -> int:
    if not (match := _ROW_START.match(row)):
        raise ValueError(
            f"{place} does not start with the cells {','.join(_OWN_COLUMNS)} as they were "
            "written. Repair or delete this row, or use another folder."
        )
    step, origin_step, version = match.groups()
    if int(version) > _VERSION:
        raise NewerFormatError(place, int(version), _VERSION)
    return int(origin_step or step)
