"""Reads the numbers of a JSON Lines log, ours or another tool's.

pandas' reader is not used: it rounds floats, and cannot say which line is damaged.
"""

import collections
import io
import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE
from jaxmetrics.results.writable import elements
from jaxmetrics.runs.formats import jsonl
from jaxmetrics.runs.logs import (
    Log,
    as_number,
    empty_log,
    is_step,
    log_of,
    no_step_column,
    place_in,
    warn_of_wrapped_numbers,
)
from jaxmetrics.runs.storage import Location

_BYTES_AT_ONCE = 2**16  # one call parses this much, and its objects stay in the cache
_TEXTS_LOOKED_AT = 100  # of each key, to tell whether they were meant as numbers
_NUMBERS = {int, float, bool}

_Parts = dict[str, list[tuple[np.ndarray, np.ndarray]]]


def numbered_lines(text: bytes, count: int = 0) -> Iterator[tuple[list[int], list[bytes]]]:
    """Some lines at a time, with their numbers, given that `count` lines came before."""
    stream = io.BytesIO(text)
    while lines := (stream.read(_BYTES_AT_ONCE) + stream.readline()).splitlines(keepends=True):
        yield list(range(count + 1, count + 1 + len(lines))), lines
        count += len(lines)


def is_ours(text: bytes) -> bool:
    """Whether the `Jsonl` writer wrote a log."""
    lines = (data for _, some in numbered_lines(text) for data in some)
    return jsonl.is_ours(next((data for data in lines if not jsonl.is_blank(data)), b""))


class JsonlReader:
    """A `Reader` of JSON Lines. In another tool's log, the steps are under a name in `steps`."""

    can_go_on = True

    def __init__(self, path: Location, steps: Sequence[str]) -> None:
        self._path, self._steps = path, steps
        self._unread: list[bytes] = []
        self._lines_read = 0
        self._is_ours: bool | None = None
        self._foreign: _ForeignRecords | None = None

    def feed(self, log: Location, data: bytes) -> None:
        self._unread.append(data)

    def take(self, *, at_end: bool) -> Log:
        text = b"".join(self._unread)
        self._unread.clear()
        if _is_unfinished(last_line := text[text.rfind(b"\n") + 1 :].rpartition(b"\r")[2]):
            text, self._unread = text.removesuffix(last_line), [last_line]
        if self._is_ours is None:
            if jsonl.is_blank(text[:_BYTES_AT_ONCE]) and jsonl.is_blank(text):
                self._unread.insert(0, text)
                return empty_log()
            self._is_ours = is_ours(text)
        return self._read_ours(text) if self._is_ours else self._read_foreign(text)

    def _read_ours(self, text: bytes) -> Log:
        table, has_places = _Table(), FIRST_NONFINITE.encode() in text
        for numbers, lines, records in self._chunks(text):
            results = _our_results(self._path, numbers, lines, records)
            if has_places:
                table.first_nonfinite += _places(records, len(table.steps))
            table.is_copy += ["origin_step" in record for record in records]
            times = [record.get("time") for record in records]
            table.add([record["step"] for record in records], times, results)
        return table.log()

    def _read_foreign(self, text: bytes) -> Log:
        if self._foreign is None:
            self._foreign = _ForeignRecords(self._path, self._steps, self._step_name(text), "line")
        return self._foreign.read((numbers, records) for numbers, _, records in self._chunks(text))

    def _step_name(self, text: bytes) -> str:
        """The first of the names that any line has."""
        for name in self._steps[:-1]:
            chunks = (_records(self._path, False, *some)[2] for some in numbered_lines(text))
            records = itertools.chain.from_iterable(chunks)
            if any(_flattened(record).get(name) is not None for record in records):
                return name
        return self._steps[-1]

    def _chunks(self, text: bytes) -> Iterator[tuple[list[int], list[bytes], list[Any]]]:
        for numbers, lines in numbered_lines(text, self._lines_read):
            self._lines_read += len(lines)
            yield _records(self._path, bool(self._is_ours), numbers, lines)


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
        step = next((x for x in self._steps if any(x in entry for entry in history)), "step")
        records = _ForeignRecords(self._path, self._steps, step, "record")
        return records.read([(range(1, len(history) + 1), history)])


class _Table:
    """Gathers records, some at a time, into a column for each key."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.is_copy: list[bool] = []
        self.first_nonfinite: list[tuple[int, str]] = []
        self._times: list[Any] = []
        self._parts: _Parts = collections.defaultdict(list)

    def add(self, steps: list[int], times: list[Any], results: list[dict[str, Any]]) -> None:
        _add_columns(self._parts, results, len(self.steps))
        self.steps += steps
        self._times += times

    def log(self) -> Log:
        columns = {
            key: (np.concatenate([at for at, _ in some]), np.concatenate([v for _, v in some]))
            for key, some in self._parts.items()
        }
        times = np.array([x if type(x) in _NUMBERS else math.nan for x in self._times], float)
        steps, is_copy = np.array(self.steps, np.int64), np.array(self.is_copy, bool)
        return log_of(steps, times, is_copy, columns, self.first_nonfinite)


class _ForeignRecords:
    """Reads another tool's JSON objects, whose steps are under `step`. Messages count `unit`s."""

    def __init__(self, path: Location, asked_for: Sequence[str], step: str, unit: str) -> None:
        self._path, self._asked_for, self._step, self._unit = path, asked_for, step, unit
        self._has_steps = False

    def read(self, chunks: Iterable[tuple[Sequence[int], list[Any]]]) -> Log:
        table, step = _Table(), self._step
        stepless: dict[int, dict[str, Any]] = {}
        texts: dict[str, list[str]] = collections.defaultdict(list)
        for numbers, records in chunks:
            flat = dict(zip(numbers, map(_flattened, records), strict=True))
            stepless |= {n: flat.pop(n) for n in numbers if flat[n].get(step) is None}
            steps = [self._checked(record.pop(step), n) for n, record in flat.items()]
            results = list(flat.values())
            table.is_copy += [False] * len(results)
            table.add(steps, [record.pop("time", None) for record in results], results)
            for key, value in itertools.chain.from_iterable(map(dict.items, results)):
                if type(value) is str and len(texts[key]) < _TEXTS_LOOKED_AT:
                    texts[key].append(value)
        self._has_steps |= bool(table.steps)
        if stepless and not self._has_steps:
            columns = list(stepless[min(stepless)])
            raise ValueError(no_step_column(self._path, self._asked_for, columns))
        if stepless:
            warnings.warn(
                f"{len(stepless):,} {self._unit}(s) of {self._path} have no {step!r} and are left "
                f"out, from {self._unit} {min(stepless)} on.",
                stacklevel=1,
            )
        for key, some in texts.items():
            warn_of_wrapped_numbers(self._path, key, some)
        return table.log()

    def _checked(self, step: Any, number: int) -> int:
        if type(step) not in (int, float) or not is_step(np.asarray(step)):
            place = f"{self._unit.title()} {number} of {self._path}"
            raise ValueError(f"{place} has the step {step!r}, not a whole number.")
        return int(step)


def _is_unfinished(last_line: bytes) -> bool:
    """Whether a line with no newline is the start of a JSON object, by whichever tool."""
    return jsonl.is_torn(last_line, start=b"{")


def _records(
    path: Location, ours: bool, numbers: list[int], lines: list[bytes]
) -> tuple[list[int], list[bytes], list[Any]]:
    """The numbers, bytes and objects of the lines that are not blank."""
    try:
        records = json.loads(b"[" + b",".join(lines) + b"]")
    except ValueError:
        records = []
    if len(records) == len(lines) and set(map(type, records)) == {dict}:
        return numbers, lines, records
    kept = [at for at, data in enumerate(lines) if not jsonl.is_blank(data)]
    records = [_parse(lines[at], f"Line {numbers[at]} of {path}", ours) for at in kept]
    return [numbers[at] for at in kept], [lines[at] for at in kept], records


def _parse(data: bytes, place: str, ours: bool) -> dict[str, Any]:
    if ours:
        jsonl.decode(data, place)  # for its more exact message
    try:
        record = json.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else error
    else:
        if isinstance(record, dict):
            return record
        cause = f"found a {type(record).__name__}"
    raise ValueError(f"{place} is not one JSON object in UTF-8 ({cause}), as JSON Lines must be.")


def _places(records: list[Any], first: int) -> list[tuple[int, str]]:
    return [
        (at, place)
        for at, record in enumerate(records, first)
        if "texts" in record and (place := place_in(record["results"] | record["texts"]))
    ]


def _our_results(
    path: Location, numbers: list[int], lines: list[bytes], records: list[Any]
) -> list[dict[str, Any]]:
    """Each record's numbers. Only a line with something unusual goes through the full decoder."""
    found = [record.get("results") for record in records]
    if _are_plain(records, found) and not any("kinds" in record for record in records):
        return found
    for at, record in enumerate(records):
        if type(kinds := record.get("kinds")) is type(found[at]) is dict:
            found[at] = {k: v for k, v in found[at].items() if kinds.get(k, "array") == "array"}
        if not _are_plain([record], [found[at]]):
            decoded = jsonl.decode(lines[at], f"Line {numbers[at]} of {path}").results
            found[at] = {
                name: value
                for key, result in decoded.items()
                if result.kind in ("scalar", "array")
                for name, value in elements(key, np.asarray(result.value))
            }
    return found


def _are_plain(records: list[Any], results: list[Any]) -> bool:
    """Whether records are sound, and their results all numbers."""
    versions = [record.get("version") for record in records]
    return (
        set(map(type, versions + [record.get("step") for record in records])) == {int}
        and max(versions) <= jsonl.VERSION
        and set(map(type, results)) == {dict}
        and _NUMBERS.issuperset(map(type, itertools.chain.from_iterable(map(dict.values, results))))
    )


def _flattened(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{name}/")
        elif isinstance(value, str) and (number := as_number(value)) is not None:
            flat[prefix + name] = number  # as `default=str` writes a NumPy number
        else:
            flat[prefix + name] = value
    return flat


def _add_columns(parts: _Parts, results: list[dict[str, Any]], first: int) -> None:
    """Adds the numbers of some records to each key's column."""
    records_by_keys = collections.defaultdict(list)
    for number, result in enumerate(results):
        records_by_keys[tuple(result)].append(number)
    found = collections.defaultdict(list)
    for keys, numbers in records_by_keys.items():
        columns = zip(*(results[number].values() for number in numbers), strict=True)
        for key, values in zip(keys, columns, strict=True):
            if _NUMBERS.issuperset(map(type, values)):
                found[key].append((np.array(numbers), np.array(values)))
            elif any(kept := [type(value) in _NUMBERS for value in values]):
                found[key].append(
                    (np.array(numbers)[kept], np.array([*itertools.compress(values, kept)]))
                )
    for key, some in found.items():
        at, stacked = map(np.concatenate, zip(*some, strict=True))
        order = np.argsort(at, kind="stable")
        parts[key].append((first + at[order], stacked[order]))
