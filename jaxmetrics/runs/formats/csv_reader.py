"""Reads the numbers of a CSV log, ours or another tool's, also after a spreadsheet has saved it.

The header is the first line that has the step column's name as a field, and the character beside
that name is the separator. Nothing else is guessed: a cell that may be a number in some other
notation gets a warning or an error.
"""

import collections
import contextlib
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxmetrics._extras import require
from jaxmetrics.core.keys import FIRST_NONFINITE, is_under
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.runs.formats import csv
from jaxmetrics.runs.logs import (
    Clock,
    Column,
    Log,
    NoLogError,
    Records,
    as_number,
    empty_log,
    is_step,
    no_step_column,
    place_in,
    warn_of_wrapped_numbers,
)
from jaxmetrics.runs.storage import Location

# TensorBoard saves one tag of one run in each file.
DOWNLOAD = re.compile(r"run[-_](?P<run>.*?)-tag-(?P<tag>.+)\.csv", re.IGNORECASE)

_CELLS_AT_ONCE = 2**22
_DOWNLOAD_COLUMNS = {"wall time", "step", "value"}
_HOW_TO_SAVE = "A CSV log must be UTF-8, with commas, semicolons or tabs between its cells."
_LOOP = f"{FIRST_NONFINITE}/loop"
_NO_DATA = ("", "na", "n/a", "none", "null")
# Whole cells of a file with semicolons.
_WITH_COMMA = re.compile(r'(?<![^;\r\n" ])([-+]?\d*),(\d+(?:[eE][-+]?\d+)?)(?![^;\r\n" ])')
_WITH_POINT = re.compile(r'(?<![^;\r\n"]) *[-+]?\d*\.\d+(?:[eE][-+]?\d+)? *(?![^;\r\n"])')
_MAY_BE_THOUSANDS = re.compile(r'(?<![^;\r\n" +-])[1-9]\d{0,2}[.,]\d{3}(?![^;\r\n" ])')
_NO_WORDS = re.compile(r"[\W\deE]*\d[\W\deE]*")
_ROUNDED_STEP = re.compile(r"\d\.\d{3,5}E\+1[1-9]")  # as a spreadsheet shows a long number
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}\.000\s*")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average):? *", re.IGNORECASE)


class _Header(NamedTuple):
    text: str
    separator: str
    names: list[str]
    step: str
    is_ours: bool


class _Rows(NamedTuple):
    """Some rows of a file, by column, and their numbers as a spreadsheet counts them."""

    path: str
    cells: dict[str, np.ndarray]
    numbers: np.ndarray

    def quoted(self, name: str, at: int) -> str:
        cell = self.cells[name][at].strip()
        return f"Row {self.numbers[at]} of {self.path} has {cell[:40]!r} under {name!r}."


class CsvReader:
    """A `Reader` of CSV. In another tool's log, the steps are under a name in `steps`."""

    def __init__(self, path: Location, steps: Sequence[str]) -> None:
        self.can_go_on = True
        self._path, self._name, self._steps = without_secrets(str(path)), path.name, steps
        self._unread: list[bytes] = []
        self._header: _Header | None = None
        self._clock = Clock()
        self._last_row = 0  # as a spreadsheet counts them

    def feed(self, log: Location, data: bytes) -> None:
        self._unread.append(data)

    def take(self, *, at_end: bool) -> Log:
        data = b"".join(self._unread)
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if self._header is None and not end and data:  # nothing but a header, which may be cut
            end, self.can_go_on = len(data), False
        text, last_row = self._decoded(data[:end]), data[end:]
        if self._header is None:
            if not text.strip():
                return empty_log()
            self._header, text = self._split_header(text)
        header = self._header
        if header.is_ours and text.count('"') % 2:  # the cut is within a text of several lines
            whole = csv.whole_rows(text)
            text, last_row = whole, text[len(whole) :].encode() + last_row
        if at_end and last_row.strip(b"\0 \t\r\n"):
            # We end every row, so one of ours with no end was cut, maybe within its last number.
            if header.is_ours or _lacks_cells(last_row, header):
                warnings.warn(
                    f"The last row of {self._path} is unfinished, and left out. If it is complete, "
                    "end it with a line break.",
                    stacklevel=1,
                )
            else:
                text, self.can_go_on = text + self._decoded(last_row), False
        self._unread = [last_row]
        log = self._log(header, text) if text else empty_log()
        self.can_go_on &= not self._clock.is_a_guess
        return log

    def _decoded(self, data: bytes) -> str:
        try:
            return data.decode("utf-8-sig")
        except ValueError as error:
            raise NoLogError(f"{self._path} cannot be read ({error}). {_HOW_TO_SAVE}") from error

    def _split_header(self, text: str) -> tuple[_Header, str]:
        """The header, and the text after it."""
        start, end, separator = self._find_header(text)
        self._last_row += len(text[:start].splitlines()) + 1
        line = text[start:end]
        is_untouched = line.startswith(",".join(csv.OWN_COLUMNS))  # so its spaces belong to keys
        names = next(self._tables(line, separator, 1, strips=not is_untouched))[0].tolist()
        names = names if is_untouched else [name.strip() for name in names]
        is_ours = set(names).issuperset(csv.OWN_COLUMNS)
        step = "step" if is_ours else _step_column(names, self._steps)
        if step is None:
            raise NoLogError(f"{no_step_column(self._path, self._steps, names)} {_HOW_TO_SAVE}")
        if _DOWNLOAD_COLUMNS.issubset(map(str.lower, names)):
            download = DOWNLOAD.fullmatch(self._name)
            renamed = {"wall time": "time", "value": download["tag"] if download else "Value"}
            names = [renamed.get(name.lower(), name) for name in names]
        counts = collections.Counter(names)
        if twice := [name for name, count in counts.items() if name and count > 1]:
            raise ValueError(f"{self._path} has two columns named {twice[0]!r}. Rename one.")
        return _Header(line, separator, names, step, is_ours), text[end:]

    def _find_header(self, text: str) -> tuple[int, int, str]:
        """Where the header starts and ends, and its separator. By default it is the first line."""
        names = "|".join(map(re.escape, ("origin_step", *self._steps)))
        field = rf'(?:\A|[\r\n]|([,;\t])) *"? *(?:{names}) *"? *(?:([,;\t])|[\r\n]|\Z)'
        if found := re.search(field, text, re.IGNORECASE):
            start, separator = found.start() + 1, found[2] or found[1] or ","
        else:
            start = len(text) - len(text.lstrip("\r\n"))
            separator = max(",;\t", key=text[start:].partition("\n")[0].count)
        inside = start
        start = _line_start(text, inside)
        while start and text.count('"', start, inside) % 2:  # a heading has several lines
            start = _line_start(text, start - 1)
        return start, csv.row_end(text, start), separator

    def _tables(self, text: str, separator: str, rows: int, strips: bool) -> Iterator[np.ndarray]:
        """Every cell as text, since pandas' own types would round floats and large integers."""
        pandas = require("pandas", install="pandas", purpose="Reading CSV logs")
        try:
            for table in pandas.read_csv(
                io.BytesIO(text.encode()),
                sep=separator,
                header=None,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=strips,
                chunksize=rows,
            ):
                yield table.to_numpy()
        except ValueError as error:
            cause = str(error).strip()
            raise ValueError(f"{self._path} cannot be read ({cause}). {_HOW_TO_SAVE}") from error

    def _log(self, header: _Header, text: str) -> Log:
        if header.separator == ";":
            text = _with_decimal_points(text, self._path)
        records, at_once = Records(), _CELLS_AT_ONCE // len(header.names) + 1
        tables = self._tables(header.text + text, header.separator, at_once, strips=True)
        for number, table in enumerate(tables):
            rows = self._rows_with_steps(header, table if number else table[1:])
            steps = _steps(rows, header)
            if header.is_ours:
                _add_ours(records, steps, rows)
            else:
                _refuse_total(rows)
                keys = [name for name in rows.cells if name != header.step]
                records.add(steps, [_column(rows, key, is_ours=False) for key in keys])
        return records.log(None if header.is_ours else self._clock)

    def _rows_with_steps(self, header: _Header, table: np.ndarray) -> _Rows:
        numbers = self._last_row + 1 + np.arange(len(table))
        self._last_row += len(table)
        has_step = table[:, header.names.index(header.step)] != ""
        if (stepless := numbers[~has_step][(table[~has_step] != "").any(axis=1)]).size:
            warnings.warn(
                f"{len(stepless):,} row(s) of {self._path} have no {header.step!r} and are left "
                f"out, from row {stepless[0]} on.",
                stacklevel=1,
            )
        cells = {name: table[has_step, at] for at, name in enumerate(header.names) if name}
        return _Rows(self._path, cells, numbers[has_step])


class DownloadsReader:
    """A `Reader` of the CSV files that TensorBoard saved of one run."""

    can_go_on = False

    def __init__(self) -> None:
        self._readers: dict[Location, CsvReader] = {}

    def feed(self, log: Location, data: bytes) -> None:
        self._readers.setdefault(log, CsvReader(log, ["step"])).feed(log, data)

    def take(self, *, at_end: bool) -> Log:
        logs = [empty_log(), *(reader.take(at_end=at_end) for reader in self._readers.values())]
        steps, times = map(np.concatenate, zip(*(log.times for log in logs), strict=True))
        order = np.lexsort((steps, times))
        curves = {key: curve for log in logs for key, curve in log.curves.items()}
        return Log((steps[order], times[order]), curves)


def _add_ours(records: Records, steps: list[int], rows: _Rows) -> None:
    versions, clock = (_column(rows, name, is_ours=True) for name in ("version", "time"))
    csv.check_version(int(versions.values.max(initial=0)), rows.path)
    times = np.full(len(steps), np.nan)
    times[clock.records] = clock.values
    places = {name: cells for name, cells in rows.cells.items() if is_under(name, FIRST_NONFINITE)}
    keys = [name for name in rows.cells if name not in csv.OWN_COLUMNS and name not in places]
    columns = [_column(rows, key, is_ours=True)._replace(key=csv.unmarked(key)) for key in keys]
    is_copy = rows.cells["origin_step"] != ""
    records.add(steps, columns, times.tolist(), is_copy.tolist(), _places(places))


def _places(columns: dict[str, np.ndarray]) -> list[tuple[int, str]]:
    """The places in the columns under `_first_nonfinite`, each after its record's position."""
    places = []
    for at, row in enumerate(zip(*columns.values(), strict=True)):
        results = {key: csv.unmarked(cell) for key, cell in zip(columns, row, strict=True) if cell}
        with contextlib.suppress(KeyError, ValueError):  # there may be no loop
            results[_LOOP] = json.loads(results[_LOOP])
        if place := place_in(results):
            places.append((at, place))
    return places


def _line_start(text: str, position: int) -> int:
    return max(text.rfind("\n", 0, position), text.rfind("\r", 0, position)) + 1


def _step_column(names: Sequence[str], steps: Sequence[str]) -> str | None:
    """The column that has the first of the names in `steps`, in its own case or else in any."""
    for step in steps:
        if alike := [name for name in names if name.lower() == step.lower()]:
            return step if step in alike else alike[0]
    return None


def _lacks_cells(row: bytes, header: _Header) -> bool:
    if b'"' in row:
        return row.count(b'"') % 2 == 1
    return row.count(header.separator.encode()) < len(header.names) - 1


def _with_decimal_points(text: str, path: str) -> str:
    """The rows of a file with semicolons, in which a comma in a number is its decimal mark."""
    comma, point = _WITH_COMMA.search(text), _WITH_POINT.search(text)
    if comma and point and (unclear := _MAY_BE_THOUSANDS.search(text)):
        other = point if "," in unclear[0] else comma
        raise ValueError(
            f"{path} has both {unclear[0]!r} and {other[0].strip()!r}, so one of the marks may "
            "separate thousands. Save it with one decimal mark, and no separators in numbers."
        )
    return _WITH_COMMA.sub(r"\1.\2", text)


def _numbers(cells: np.ndarray) -> np.ndarray | None:
    for kind in (np.int64, np.float64):
        with contextlib.suppress(ValueError, OverflowError):
            return cells.astype(kind)
    return None


def _steps(rows: _Rows, header: _Header) -> list[int]:
    cells = rows.cells[header.step]
    steps = _numbers(cells)
    if steps is None:
        steps = np.array([as_number(cell) for cell in cells], float)
    is_wrong = ~is_step(steps)
    if steps.dtype.kind == "f":
        is_wrong |= [bool(_ROUNDED_STEP.fullmatch(cell)) for cell in cells]
        if header.separator != ",":  # where 2.000 may well mean two thousand
            is_wrong |= [bool(_THOUSANDS.fullmatch(cell)) for cell in cells]
    if is_wrong.any():
        raise ValueError(
            f"{rows.quoted(header.step, int(is_wrong.argmax()))} Steps must be whole numbers, with "
            "all their digits and no separators."
        )
    return steps.astype(np.int64).tolist()


def _refuse_total(rows: _Rows) -> None:
    """A spreadsheet's last row may hold the sums of the columns, that of the steps too."""
    name, labels = next(iter(rows.cells.items()))
    if len(labels) > 2 and _TOTAL.fullmatch(labels[-1]) and labels[-1] not in labels[:-1]:
        raise ValueError(f"{rows.quoted(name, -1)} A total is no record, so delete that row.")


def _column(rows: _Rows, name: str, *, is_ours: bool) -> Column:
    """The cells that hold numbers. Texts are passed over, but never a number in disguise."""
    records = np.flatnonzero(rows.cells[name] != "")
    if (values := _numbers(rows.cells[name][records])) is not None:
        return Column(name, records, values)
    cells = np.array(
        [csv.BOOLS.get(x.strip().lower(), x.strip()) for x in rows.cells[name]], object
    )
    is_number = np.array([as_number(cell) is not None for cell in cells])
    texts = [at for at in np.flatnonzero(~is_number) if cells[at].lower() not in _NO_DATA]
    if is_ours:
        texts = [at for at in texts if csv.unmarked(cells[at]) == cells[at]]
    if texts:
        first = rows.quoted(name, int(texts[0]))
        advice = "Save numbers with a decimal point, a plain minus, and no separators or units."
        is_formatted = all(map(csv.FORMATTED_NUMBER.fullmatch, cells[texts]))
        has_no_words = not is_ours and all(map(_NO_WORDS.fullmatch, cells[texts]))
        if is_number.any() and (is_formatted or has_no_words):
            raise ValueError(f"{first} {advice}")
        if is_formatted:
            warnings.warn(f"A column is left out. {first} {advice}", stacklevel=1)  # it may be text
        elif is_number.any() or cells[texts[0]].startswith("#"):  # such as #NAME? for -inf
            count = f"{len(texts):,} cell(s) under {name!r} in {rows.path}"
            example = f"such as {cells[texts[0]][:40]!r} in row {rows.numbers[texts[0]]}"
            warnings.warn(f"{count} are not numbers and are left out, {example}.", stacklevel=1)
        elif not is_ours:
            warn_of_wrapped_numbers(rows.path, name, cells[texts].tolist())
    values = _numbers(cells[is_number])
    assert values is not None
    return Column(name, np.flatnonzero(is_number), values)
