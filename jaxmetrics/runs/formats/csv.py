"""Our CSV format: a row for each record, and a column for each key."""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

import numpy as np

from jaxmetrics.results.kinds import Result
from jaxmetrics.results.record import Record
from jaxmetrics.results.text import printable
from jaxmetrics.results.writable import elements, results_of
from jaxmetrics.runs import resuming
from jaxmetrics.runs.formats import array_files
from jaxmetrics.runs.formats.jsonl import dumps, to_json
from jaxmetrics.runs.log_files import LogFile
from jaxmetrics.runs.logs import as_number
from jaxmetrics.runs.storage import Location, NewerFormatError

FILE_NAME = "metrics.csv"
VERSION = 1
OWN_COLUMNS = ("step", "time", "origin_step", "version")
BOOLS = {"true": "1", "false": "0"}  # as a spreadsheet or another tool spells them
# What a spreadsheet makes of a number that has a format: 1,5 or 1 000 or 12% or (3) or $4.
FORMATTED_NUMBER = re.compile(r"[^\w\[{]*\d[\d.,'\u2019\s]*([eE][+-]?\d+)?[^\w\]}]*")

_ROW = re.compile(r'(?:[^"\r\n]+|"[^"]*")*+(?:\r\n?|\n)')
_LONGEST_CELL = 32_767  # Excel's limit, past which it garbles the table
_FORMULA = re.compile(r"['\t\r\n]|\s*[=+\-@]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")  # pandas ends a cell at a NUL
_ROW_START = re.compile(rb"(-?\d+),[^,]*,(-?\d*),(\d+)[,\r\n]")


def append(log: LogFile, record: Record) -> None:
    """Adds a record's row, after adding a column for each key that is new."""
    columns = _columns(log)  # from the file, to which another writer may have added some
    own = (record.step, record.time, record.origin_step, VERSION)
    cells: dict[str, object] = dict(zip(OWN_COLUMNS, own, strict=True))
    for key, result in results_of(record):
        cells.update((_heading(name), cell) for name, cell in _cells(log, key, result))
    known = set(columns)
    if late := [name for name in cells if name not in known]:
        log.replace(_widened(log, columns, late))
    log.append(_encode(cells.get(name) for name in columns + late))


def file_name() -> str:
    return FILE_NAME


def prepare(log: LogFile) -> resuming.Reached:
    if log.size and tuple(_columns(log)[: len(OWN_COLUMNS)]) != OWN_COLUMNS:
        raise ValueError(
            f"{log.location} does not start with the columns {','.join(OWN_COLUMNS)}, so "
            "another program wrote or changed it. Move it away, or use another folder."
        )
    return resuming.repaired(files_of(log))


def files_of(log: LogFile) -> list[resuming.StoredFile]:
    return [resuming.text_file(log, pieces)]


def pieces(file: BinaryIO, path: Location) -> Iterator[resuming.Piece]:
    """The rows of a log, each with the keys that have a value in it."""
    keys: list[str] | None = None
    for row in _rows(file, path):
        cells = next(csv.reader([row.data.decode(errors="surrogateescape")]), [])
        values = cells[len(OWN_COLUMNS) :]
        keys = list(map(unmarked, values)) if keys is None else keys
        if math.isfinite(row.step):
            filled = list(itertools.compress(keys, values))
            row = row._replace(keys=filled, only=functools.partial(_with_only, keys, cells))
        yield row


def _with_only(columns: list[str], cells: list[str], keys: Collection[str]) -> bytes:
    own, values = cells[: len(OWN_COLUMNS)], cells[len(OWN_COLUMNS) :]
    return _encode(
        own + [x if key in keys else "" for key, x in zip(columns, values, strict=False)]
    )


def unmarked(cell: str) -> str:
    """The key or text in a cell, without the apostrophe that marks it as text."""
    return cell.removeprefix("'")


def row_end(text: str, start: int) -> int:
    """Where the row that starts at `start` ends. A line break within quotes does not end it."""
    return row.end() if (row := _ROW.match(text, start)) else len(text)


def whole_rows(text: str) -> str:
    """The text without its last row, if that is unfinished."""
    end = 0
    while row := _ROW.match(text, end):
        end = row.end()
    return text[:end]


def check_version(version: int, place: str) -> None:
    """Raises if a later release wrote a row."""
    if version > VERSION:
        raise NewerFormatError(place, version, VERSION)


def _columns(log: LogFile) -> list[str]:
    with io.TextIOWrapper(log.open(), encoding="utf-8-sig", errors="replace", newline="") as file:
        return next(csv.reader(file), [])


def _cells(log: LogFile, key: str, result: Result) -> Iterator[tuple[str, object]]:
    value, kind, edges, labels = result
    if kind in ("scalar", "array"):
        for name, number in elements(key, value) if kind == "array" else [(key, value)]:
            yield name, int(number) if isinstance(number, bool) else number
        return
    if kind == "histogram":
        text = dumps({"counts": to_json(value), "edges": to_json(edges)})
    elif labels and kind != "table":  # whose label is in its key already
        text = dumps({"counts": to_json(value), "labels": labels})
    elif isinstance(value, np.ndarray) and value.size > _LONGEST_CELL:
        # Spelling out a video would take seconds.
        text = array_files.attach_array(log, value)
    else:
        text = value if isinstance(value, str) else dumps(to_json(value))
    cell = _text_cell(text)
    yield key, cell if len(cell) <= _LONGEST_CELL else array_files.attach_text(log, text)


def as_text(text: str) -> str:
    """Spells out control characters, and guards a would-be formula with an apostrophe."""
    text = _CONTROL.sub(lambda match: printable(match[0]), text)
    return f"'{text}" if _FORMULA.match(text) else text


def _text_cell(text: str) -> str:
    """`as_text`, which also marks a text that a reader or a spreadsheet would take for a number."""
    cell = as_text(text)
    bare = cell.strip()
    is_number = as_number(bare) is not None or bare.lower() in BOOLS or bare.startswith("#")
    is_unclear = not cell.startswith("'") and (is_number or FORMATTED_NUMBER.fullmatch(bare))
    return f"'{cell}" if is_unclear else cell


@functools.lru_cache(maxsize=4096)
def _heading(key: str) -> str:
    return f"'{key}" if key in OWN_COLUMNS else as_text(key)


def _encode(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().encode(errors="backslashreplace")


def _widened(log: LogFile, columns: list[str], late: list[str]) -> Iterator[bytes]:
    yield _encode(columns + late)
    if columns:
        with log.open() as file:
            for row in _rows(file, log.location):
                if row.step != resuming.KEEP:
                    yield row.data.rstrip(b"\r\n") + b"," * len(late) + b"\r\n"


def _rows(file: BinaryIO, path: Location) -> Iterator[resuming.Piece]:
    """The rows as bytes, so that rewriting the file cannot change a cell."""
    data, is_header = b"", True
    for number, line in enumerate(file, 1):
        data += line
        if data.count(b'"') % 2 or not data.endswith(b"\n"):  # the row goes on
            continue
        if is_header or not data.strip():
            yield resuming.Piece(data, resuming.KEEP)
        else:
            yield resuming.Piece(data, _step(data, f"Line {number} of {path}"))
        data, is_header = b"", False
    if data and is_header:
        raise ValueError(f"{path} ends within its header. Move it away, or use another folder.")
    if data:
        yield resuming.Piece(data + b"\r\n", resuming.TORN)


def _step(row: bytes, place: str) -> int:
    if not (match := _ROW_START.match(row)):
        raise ValueError(
            f"{place} does not start with the cells {','.join(OWN_COLUMNS)} as they were "
            "written. Repair this row, or use another folder."
        )
    step, origin_step, version = match.groups()
    check_version(int(version), place)
    return int(origin_step or step)
