"""Reads the numbers of a JSON Lines log, ours or another tool's.

A log may hold tens of millions of numbers. So lines are parsed in batches, and each key's values
become an array at once. pandas' reader is not used: it rounds floats, and cannot say which line is
damaged.
"""

import collections
import functools
import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE
from jaxmetrics.results.secrets import without_secrets
from jaxmetrics.results.writable import indexed
from jaxmetrics.runs.formats import jsonl
from jaxmetrics.runs.formats.jsonl import LINES_AT_ONCE, Line
from jaxmetrics.runs.logs import (
    FORMATS,
    Clock,
    Column,
    Log,
    NoLogError,
    Records,
    as_number,
    no_step_column,
    place_in,
    warn_of_wrapped_numbers,
)
from jaxmetrics.runs.storage import Location

_TEXTS_LOOKED_AT = 100  # of each key, to tell whether they were meant as numbers
_NUMBERS = {int, float, bool}


class JsonlReader:
    """A `Reader` of JSON Lines. In another tool's log, the steps are under a name in `steps`."""

    def __init__(self, path: Location, steps: Sequence[str]) -> None:
        self.can_go_on = True
        self._path = path
        self._unread = b""
        self._lines_read = 0
        self._is_ours: bool | None = None
        self._records = Records()
        self._foreign = _ForeignRecords(path, steps, "line")

    def feed(self, log: Location, data: bytes) -> None:
        text = self._unread + data
        end = text.rfind(b"\n") + 1
        self._read(text[:end])
        self._unread = text[end:]

    def take(self, *, at_end: bool) -> Log:
        last_line = self._unread.rpartition(b"\r")[2]
        unfinished = last_line if jsonl.is_torn(last_line, start=b"{") else b""
        self._read(self._unread.removesuffix(unfinished))
        self._unread = unfinished
        records, self._records = self._records, Records()
        log = records.log() if self._is_ours else self._foreign.take()
        self.can_go_on = not self._foreign.clock.is_a_guess
        return log

    def _read(self, text: bytes) -> None:
        lines = dict(enumerate(text.splitlines(), self._lines_read + 1))
        self._lines_read += len(lines)
        if self._is_ours is None:
            first = next((n for n, line in lines.items() if not jsonl.is_blank(line)), None)
            if first is None:
                return
            self._is_ours = jsonl.is_ours(lines[first])
            if not self._is_ours:
                self._check_is_log({first: lines[first]})
        unread = iter(lines.items())
        at_once = LINES_AT_ONCE if self._is_ours or self._foreign.knows_steps else len(lines)
        as_batch = functools.partial(_as_batch, has_places=FIRST_NONFINITE.encode() in text)
        while batch := dict(itertools.islice(unread, at_once)):
            if self._is_ours:
                self._records.add(*jsonl.decode(batch, self._path, as_batch))
            else:
                self._foreign.add(jsonl.objects(batch, self._path))

    def _check_is_log(self, first_line: dict[int, bytes]) -> None:
        try:
            jsonl.objects(first_line, self._path)
        except ValueError as error:
            raise NoLogError(
                f"Line {min(first_line)} of {self._path} is not one JSON object in UTF-8. "
                f"{FORMATS} Convert it to one of those."
            ) from error


class TrainerStateReader:
    """A `Reader` of the `trainer_state.json` that Hugging Face's `Trainer` saves."""

    can_go_on = False  # each save writes the whole file anew

    def __init__(self, path: Location, steps: Sequence[str]) -> None:
        self._path, self._steps = path, steps
        self._data = bytearray()

    def feed(self, log: Location, data: bytes) -> None:
        self._data += data

    def take(self, *, at_end: bool) -> Log:
        try:
            history = [dict(entry) for entry in json.loads(self._data)["log_history"]]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self._path} cannot be read ({error!r}). It must be a JSON object whose "
                "log_history is a list of objects, as Hugging Face's Trainer saves it."
            ) from error
        records = _ForeignRecords(self._path, list(dict.fromkeys([*self._steps, "step"])), "record")
        records.add(dict(enumerate(history, 1)))
        return records.take()


class _ForeignRecords:
    """Reads another tool's JSON objects. Messages count them in `unit`s."""

    def __init__(self, path: Location, step_names: Sequence[str], unit: str) -> None:
        self.clock = Clock()
        self._path, self._step_names, self._unit = without_secrets(str(path)), step_names, unit
        self._step_name: str | None = None
        self._training_step: int | None = None
        self._records = Records()
        self._stepless: dict[int, list[str]] = {}  # the keys of each such object
        self._texts: dict[str, list[str]] = collections.defaultdict(list)

    @property
    def knows_steps(self) -> bool:
        """If not, the next objects decide which of the names holds the steps, so give it many."""
        return self._step_name is not None or len(self._step_names) == 1

    def add(self, objects: dict[int, Line]) -> None:
        flat = {number: _flattened(each) for number, each in objects.items()}
        for name in self._step_names:
            if self._step_name is None and any(x.get(name) is not None for x in flat.values()):
                self._step_name = name
        steps, results = [], []
        for number, result in flat.items():
            if self._step_name is None or result.get(self._step_name) is None:
                self._stepless[number] = list(result)
                continue
            step = self._checked(result.pop(self._step_name), number)
            # mmengine gives a validation its epoch as the step. It follows the last training step.
            if "data_time" in result and "time" in result and "loss" in result:
                self._training_step = step
            elif self._training_step is not None:
                step = max(step, self._training_step)
            steps.append(step)
            results.append(result)
        self._records.add(steps, self._columns(results))

    def take(self) -> Log:
        first = min(self._stepless, default=0)
        if self._stepless and self._step_name is None:
            raise NoLogError(no_step_column(self._path, self._step_names, self._stepless[first]))
        if self._stepless:
            warnings.warn(
                f"{len(self._stepless):,} {self._unit}(s) of {self._path} have no "
                f"{self._step_name!r} and are left out, from {self._unit} {first} on.",
                stacklevel=1,
            )
        for key, texts in self._texts.items():
            warn_of_wrapped_numbers(self._path, key, texts)
        records, self._records = self._records, Records()
        self._stepless.clear()
        self._texts.clear()
        return records.log(self.clock)

    def _columns(self, results: list[Line]) -> Iterator[Column]:
        for key, records, values in _by_key(results):
            if _NUMBERS.issuperset(map(type, values)):
                yield Column(key, records, np.array(values))
                continue
            self._texts[key] += [x for x in values[:_TEXTS_LOOKED_AT] if type(x) is str]
            is_number = [type(value) in _NUMBERS for value in values]
            if any(is_number):
                numbers = np.array([*itertools.compress(values, is_number)])
                yield Column(key, records[is_number], numbers)

    def _checked(self, step: object, number: int) -> int:
        if (type(step) is int or (type(step) is float and step.is_integer())) and abs(step) < 2**63:
            return int(step)
        place = f"{self._unit.title()} {number} of {self._path}"
        raise ValueError(f"{place} has the step {step!r}, not a whole number.")


def _as_batch(
    lines: list[Line], has_places: bool
) -> tuple[list[int], list[Column], list[float], list[bool], list[tuple[int, str]]]:
    """Our own lines, as the arguments of `Records.add`."""
    steps = [line["step"] for line in lines]
    results = [_curves_in(line) if "kinds" in line else line["results"] for line in lines]
    columns = [
        column
        for key, positions, values in _by_key(results)
        for column in _elements(key, positions, jsonl.from_json(key, list(values)))
    ]
    times = [line.get("time", math.nan) for line in lines]
    times = [seconds if type(seconds) in _NUMBERS else math.nan for seconds in times]
    places = [place_in(line["results"] | line.get("texts", {})) for line in lines if has_places]
    is_copy = ["origin_step" in line for line in lines]
    return steps, columns, times, is_copy, [(at, x) for at, x in enumerate(places) if x]


def _curves_in(line: Line) -> Line:
    """A line's scalars and arrays."""
    kinds = line["kinds"]
    return {key: x for key, x in line["results"].items() if kinds.get(key, "array") == "array"}


def _elements(key: str, records: np.ndarray, values: np.ndarray | list[Any]) -> Iterator[Column]:
    """A column for each element of a key's values. In our own logs, NaN is no data."""
    if isinstance(values, list):  # the shape changes
        for at, value in enumerate(values):
            yield from _elements(key, records[at : at + 1], np.array([value]))
        return
    has_gaps = values.dtype.kind == "f" and np.isnan(values).any()
    indices = itertools.product(*map(range, values.shape[1:]))
    for index, column in zip(indices, values.reshape(len(values), -1).T, strict=True):
        kept = ~np.isnan(column) if has_gaps else slice(None)
        yield Column(indexed(key, index) if index else key, records[kept], column[kept])


def _by_key(results: Iterable[Line]) -> Iterator[tuple[str, np.ndarray, tuple[Any, ...]]]:
    """A key, some of the records that have it, and its values there, until all have been given."""
    positions, rows = collections.defaultdict(list), collections.defaultdict(list)
    for position, result in enumerate(results):
        keys = tuple(result)
        positions[keys].append(position)
        rows[keys].append(result.values())
    for keys, records in positions.items():
        yield from zip(keys, itertools.repeat(np.array(records)), zip(*rows[keys], strict=True))


def _flattened(record: Line, prefix: str = "") -> Line:
    flat: Line = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}/")
        elif isinstance(value, str) and (number := as_number(value)) is not None:
            flat[prefix + name] = number  # as `default=str` writes a NumPy number
        else:
            flat[prefix + name] = value
    return flat
