"""Results as text: in outline for a console, and tables in full for dashboards."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE
from jaxmetrics.results.kinds import Result
from jaxmetrics.results.text import number_text, place, printable
from jaxmetrics.results.writable import is_text

_MOST_ELEMENTS = 6
_LONGEST_TEXT = 60


def describe(result: Result) -> str:
    """One result in a few characters: a number in full, anything larger in outline."""
    value, kind = result.value, result.kind
    if isinstance(value, int | float):
        return number_text(value)
    if is_text(value):
        text = repr(value)
        return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
    if kind == "histogram":
        return f"histogram of {number_text(value.sum().item())}"
    if isinstance(value, list):
        return f"series of {len(value)}"
    if kind == "table" and value.ndim == 1:  # ids have no separators, so that they can be copied
        shown = value[:_MOST_ELEMENTS].tolist()
        cells = [str(each) if isinstance(each, int) else number_text(each) for each in shown]
        return f"[{' '.join(cells)}{' ...' * (len(value) > len(shown))}]"
    if kind in ("array", "series", "line") and value.ndim == 1 and value.size <= _MOST_ELEMENTS:
        return f"[{' '.join(map(number_text, value.tolist()))}]"
    return f"{kind} {'x'.join(map(str, value.shape))}"


def with_tables_as_text(results: Iterable[tuple[str, Result]]) -> Iterator[tuple[str, Result]]:
    """The results, with the columns of each table joined into one text under their parent's key."""
    tables: dict[str, dict[str, Any]] = {}
    for key, result in results:
        if result.kind != "table":
            yield key, result
            continue
        name = result.labels[0] if result.labels else key.rpartition("/")[2]
        tables.setdefault(key.removesuffix(f"/{name}"), {})[name] = result.value
    for key, columns in tables.items():
        yield key, Result(place(columns) if key == FIRST_NONFINITE else _table(columns), "text")


def _table(columns: dict[str, Any]) -> str:
    """Aligned rows under a header. Several tables, as from `By`, get a first column of indices."""
    arrays = {name: np.atleast_1d(np.asarray(each, object)) for name, each in columns.items()}
    cells = [[printable(name), *map(_cell, array.flat)] for name, array in arrays.items()]
    shape = next(iter(arrays.values())).shape
    if len(shape) > 1:
        cells.insert(0, ["", *("/".join(map(str, index[:-1])) for index in np.ndindex(shape))])
    widths = [max(map(len, column)) for column in cells]
    rows = itertools.zip_longest(*cells, fillvalue="")
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _cell(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else printable(str(value))


def duration(seconds: float) -> str:
    """A time span as hours, minutes and seconds."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
