"""The numbers of one log, in the form that the reader of every format returns."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE, NONFINITE, join
from jaxmetrics.results.text import place
from jaxmetrics.runs.storage import Location

# A number as `str` shows a tensor or a quantity: tensor(0.5), np.float32(0.5), [0.5] or 1m 5s.
_NUMBER = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_VALUE = rf"({_NUMBER}|nan|-?inf)"
_QUANTITY = rf"{_NUMBER} ?([^\W\d]{{1,7}}(/\w+)?|%)"
_WRAPPED_NUMBER = re.compile(rf"[\w.]+\(\[*{_VALUE}\]*(,.*)?\)|\[{_VALUE}\]|({_QUANTITY} ?){{1,3}}")

Curve = tuple[np.ndarray, np.ndarray]  # steps, and the value at each
Curves = dict[str, Curve]
Column = tuple[Sequence[int] | np.ndarray, Sequence[Any] | np.ndarray]  # record numbers, values


@dataclasses.dataclass(frozen=True)
class Log:
    """A log's scalars and the elements of its arrays.

    A reader gives them in the order of writing, with every value that a key has at one step.

    Attributes:
        times: The step and the time of each record, in seconds or NaN.
        curves: The points of each key. None of them is NaN.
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


def log_of(
    steps: np.ndarray,
    times: np.ndarray,
    is_copy: np.ndarray,
    columns: Mapping[str, Column],
    first_nonfinite: Iterable[tuple[int, str]] = (),
) -> Log:
    """Turns records into curves. A NaN is counted under `_nonfinite`, as a metric would do.

    `columns` and `first_nonfinite` refer to records by their positions in the other arguments.
    """
    places = [(int(steps[at]), text) for at, text in first_nonfinite if not is_copy[at]]
    log = Log((steps[~is_copy], times[~is_copy]), {}, first_nonfinite=places)
    for key, column in columns.items():
        records, values = np.asarray(column[0], int), np.asarray(column[1])
        if values.dtype.kind not in "if":
            values = values.astype(np.int64 if values.dtype == bool else float)
        is_nan, copied = np.isnan(values), is_copy[records]
        for curves, kept in ((log.curves, ~is_nan & ~copied), (log.copies, ~is_nan & copied)):
            if kept.any():
                curves[key] = steps[records[kept]], values[kept]
        if (skipped := records[is_nan & ~copied]).size:
            log.curves.setdefault(join(NONFINITE, key), (steps[skipped], np.ones_like(skipped)))
    return log


def empty_log() -> Log:
    """A log with no record."""
    return Log((np.empty(0, np.int64), np.empty(0)), {})


def place_in(results: Mapping[str, Any]) -> str | None:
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
