"""The numbers of one log, in the form that the reader of every format returns."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE, NONFINITE, join
from jaxmetrics.results.text import place
from jaxmetrics.runs.storage import Location

# A number as `str` shows a tensor or a quantity: tensor(0.5), np.float32(0.5), [0.5] or 1m 5s.
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_VALUE = rf"({_NUMBER}|nan|-?inf)"
_QUANTITY = rf"{_NUMBER} ?([^\W\d]{{1,7}}(/\w+)?|%)"
_WRAPPED_NUMBER = re.compile(rf"[\w.]+\(\[*{_VALUE}\]*(,.*)?\)|\[{_VALUE}\]|({_QUANTITY} ?){{1,3}}")

FORMATS = (
    "The logs that can be read are JSON Lines with an object on each line, CSV, TensorBoard's "
    "event files and CSV downloads, trainer_state.json, progress.txt and mmengine's scalars.json."
)
EARLIEST_DATE = 1e9  # in Unix seconds. Other tools' `time` may count from the start of the run.
_EARLIEST_MILLISECOND = 1000 * EARLIEST_DATE
_RECORDS_TO_KNOW_A_CLOCK = 10

Curve = tuple[np.ndarray, np.ndarray]  # steps, and the value at each
Curves = dict[str, Curve]


class NoLogError(ValueError):
    """A file shows no sign of being a log, as a table of results does."""


class Column(NamedTuple):
    """One key's numbers, with the position of the record that holds each."""

    key: str
    records: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Log:
    """A log's scalars and the elements of its arrays.

    A reader gives them in the order of writing, with every value that a key has at one step.

    Attributes:
        times: The step and the time of each record, in seconds or NaN.
        curves: The points of each key. None of them is NaN. Curves may share their steps.
        copies: The curves made by `against=`, whose steps are on another scale.
        first_nonfinite: The step and the text of each `_first_nonfinite` result, which tells
            where `collect(locate=True)` first met a non-finite value in that report's interval,
            such as `block/hidden in call 41230 at loop index [2, 17]`.
    """

    times: Curve
    curves: Curves
    copies: Curves = dataclasses.field(default_factory=dict)
    first_nonfinite: Sequence[tuple[int, str]] = ()


class Reader(Protocol):
    """Turns the bytes of a run's log into numbers, whether they come at once or bit by bit.

    Attributes:
        can_go_on: False once later bytes cannot simply add to what was taken. The log must then
            be read from its start, by a new reader.
    """

    can_go_on: bool

    def feed(self, log: Location, data: bytes) -> None:
        """Takes the next bytes of one of the run's logs. They may end within a record."""

    def take(self, *, at_end: bool) -> Log:
        """The records fed since the last call. An unfinished record waits for more bytes.

        `at_end` tells that the file may be complete, so that a last row need not end in a newline.
        """


class Records:
    """Gathers a log's records, a batch at a time, into a curve for each key."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self._times: list[float] = []
        self._is_copy: list[bool] = []
        self._places: list[tuple[int, str]] = []
        self._columns: dict[str, list[tuple[int, Column]]] = collections.defaultdict(list)

    def add(
        self,
        steps: Sequence[int],
        columns: Iterable[Column],
        times: Iterable[float] | None = None,
        is_copy: Iterable[bool] | None = None,
        places: Iterable[tuple[int, str]] = (),
    ) -> None:
        """Takes a batch. `columns` and `places` refer to its records by their positions in it."""
        first = len(self.steps)
        for column in columns:
            self._columns[column.key].append((first, column))
        self._places += [(first + at, text) for at, text in places]
        self._times += [np.nan] * len(steps) if times is None else times
        self._is_copy += [False] * len(steps) if is_copy is None else is_copy
        self.steps += steps

    def log(self, clock: "Clock | None" = None, stays: np.ndarray | bool = True) -> Log:
        """Hands over the records that stay.

        A NaN is counted under `_nonfinite`, as by a metric, unless a later attempt replaced it.
        """
        steps, times = np.array(self.steps, np.int64), np.array(self._times, float)
        is_copy = np.array(self._is_copy, bool)
        is_own, is_copy = ~is_copy & stays, is_copy & stays
        own = np.flatnonzero(is_own)
        own_steps = steps[own]
        curves: Curves = {}
        copies: Curves = {}
        skipped: Curves = {}
        has_data_time = "data_time" in self._columns
        for key in list(self._columns):
            records, values = _joined(self._columns.pop(key))
            if not records.size:
                continue
            if key == "time" and clock is not None and clock.shows_in(values, has_data_time):
                times[records] = np.where(values > _EARLIEST_MILLISECOND, values / 1000, values)
                continue
            is_nan = np.isnan(values)
            if np.array_equal(records, own) and not is_nan.any():
                curves[key] = own_steps, values  # a model's thousands of keys need no copy each
                continue
            for found, kept in ((curves, is_own[records]), (copies, is_copy[records])):
                if (kept & ~is_nan).any():
                    found[key] = steps[records[kept & ~is_nan]], values[kept & ~is_nan]
            failed, written = records[is_nan & is_own[records]], records[is_own[records]]
            if failed.size and starts_again(steps[written]):
                failed = np.intersect1d(failed, written[in_last_attempts(steps[written])])
            if failed.size:
                skipped[join(NONFINITE, key)] = steps[failed], np.ones_like(failed)
        curves |= {key: counts for key, counts in skipped.items() if key not in curves}
        places = [(self.steps[at], text) for at, text in self._places if is_own[at]]
        return Log((own_steps, times[own]), curves, copies, places)


class Clock:
    """Tells whether another tool's `time` is a clock. In some, it is the seconds of one step.

    Attributes:
        is_a_guess: Whether it had too few records to go by, so that more may change the answer.
    """

    def __init__(self) -> None:
        self.is_a_guess = False
        self._is_clock: bool | None = None

    def shows_in(self, seconds: np.ndarray, has_data_time: bool) -> bool:
        """The first records decide. mmengine and detectron2 log a step's `data_time` and `time`."""
        if self._is_clock is None:
            changes = np.sign(np.diff(seconds))
            is_date = bool(seconds[0] > EARLIEST_DATE)
            rises = len(seconds) == 1 or np.sum(changes > 0) > 4 * np.sum(changes < 0)  # restarts
            self._is_clock = is_date or (bool(rises) and not has_data_time)
            self.is_a_guess = not is_date and len(seconds) < _RECORDS_TO_KNOW_A_CLOCK
        return self._is_clock


def _joined(batches: Sequence[tuple[int, Column]]) -> tuple[np.ndarray, np.ndarray]:
    """One key's records and values, in the order of writing."""
    records = np.concatenate([first + column.records for first, column in batches])
    values = np.concatenate([column.values for _, column in batches])
    if values.dtype.kind not in "if":
        values = values.astype(np.int64 if values.dtype == bool else float)
    if (records[1:] < records[:-1]).any():
        order = np.argsort(records, kind="stable")
        return records[order], values[order]
    return records, values


def starts_again(steps: np.ndarray) -> bool:
    """Whether a step comes up again after others. Evaluations may just end out of order."""
    changes = np.diff(steps)
    return bool((changes < 0).any() and np.count_nonzero(changes) >= len(np.unique(steps)))


def in_last_attempts(steps: np.ndarray) -> np.ndarray:
    """Marks the points to which no later attempt went back."""
    went_back_to = np.where(steps[1:] < steps[:-1], steps[1:], np.iinfo(steps.dtype).max)
    earliest = np.minimum.accumulate(went_back_to[::-1])[::-1]
    return np.append(steps[:-1] < earliest, True)


def empty_log() -> Log:
    """A log with no record."""
    return Log((np.empty(0, np.int64), np.empty(0)), {})


def place_in(results: Mapping[str, object]) -> str | None:
    """The `_first_nonfinite` among a record's flat results, as the text that dashboards show."""
    if join(FIRST_NONFINITE, "key") not in results:
        return None
    names = ("key", "call", "loop")
    return place({name: results.get(join(FIRST_NONFINITE, name), []) for name in names})


def no_step_column(path: object, steps: Sequence[str], columns: Sequence[str]) -> str:
    """The message for a log that has none of the names in `steps`."""
    shown = ", ".join(repr(name[:60]) for name in columns[:8]) + ", ..." * (len(columns) > 8)
    return (
        f"{path} has no column {' or '.join(map(repr, steps))}, only {shown or 'an empty line'}. "
        "Name the one that holds the steps with read_runs(step=) or --step."
    )


def warn_of_wrapped_numbers(path: object, key: str, texts: Sequence[str]) -> None:
    """Warns if the texts of another tool's key, which are left out, were meant as numbers."""
    wrapped = list(filter(_WRAPPED_NUMBER.fullmatch, texts))
    if len(wrapped) > len(texts) / 2:  # a few of any names or digests look like quantities
        warnings.warn(
            f"{key!r} in {path} is left out, since it holds texts such as {wrapped[0][:40]!r}. "
            "Log plain numbers, with no unit or type around them.",
            stacklevel=1,
        )


def as_number(text: str) -> float | None:
    """The number that a text spells, if any."""
    try:
        return float(text)
    except ValueError:
        return None


def is_step(values: np.ndarray) -> np.ndarray:
    """Which numbers are whole, and fit in 64 bits."""
    if values.dtype.kind == "i":
        return np.ones(values.shape, bool)
    floats = values.astype(float)
    return (np.abs(floats) < 2.0**63) & (floats == np.round(floats))


def skipped_values(curves: Curves, key: str) -> Curve:
    """The counts of non-finite values for a key, or for its metric if it is a part like `mean`."""
    while key and join(NONFINITE, key) not in curves:
        key = key.rpartition("/")[0]
    steps, counts = curves[join(NONFINITE, key)] if key else (np.empty(0, int), np.empty(0, int))
    return steps[counts > 0], counts[counts > 0]


class NonFinite(NamedTuple):
    """A key that was NaN or infinite, and the step. The earlier one compares as smaller."""

    step: int
    key: str


def first_nonfinite(curves: Curves) -> NonFinite | None:
    """The earliest count under `_nonfinite`, or infinite value, if there is one."""
    found = []
    for key, (steps, values) in curves.items():
        name = key.removeprefix(f"{NONFINITE}/")
        if (bad := steps[np.isinf(values) if name == key else values > 0]).size:
            found.append(NonFinite(int(bad.min()), name))
    return min(found, default=None)
