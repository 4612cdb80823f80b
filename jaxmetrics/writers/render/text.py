"""Results as text: in outline for a console, and tables in full for dashboards."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmetrics.core.keys import FIRST_NONFINITE
from jaxmetrics.results.kinds import Result
from jaxmetrics.results.layers import Layered, in_number_order, layered
from jaxmetrics.results.text import number_text, place, printable
from jaxmetrics.results.writable import is_text, table_and_heading, table_rows

_MOST_ELEMENTS = 6
_LONGEST_TEXT = 60
_MOST_DETAILS = 12  # of one model or optimizer
_LEADING_DETAILS = 2

# What `instrument` and `watch` log for each part of a model, and which of that says the most.
_DETAIL = re.compile(r"(^|/)output(_grad)?/|/((grad|update|param)_norm|update_ratio)/(?!total)")
_LEADING = re.compile(r"/output(_grad)?/(rms|std)$|/grad_norm/")


class _Layout(NamedTuple):
    """The names of a record's cells in order, and the cells that stand for several keys."""

    names: list[str]
    layered: dict[str, Layered]
    left_out: dict[str, int]


def cells_of(results: Mapping[str, Result], *, in_full: bool) -> dict[str, str]:
    """A text for each result or layered quantity. Unless `in_full`, a model has only a few."""
    layout = _layout(tuple((key, result.kind) for key, result in results.items()), in_full)
    cells = {}
    for name in layout.names:
        if name in layout.left_out:
            cells[name] = f"{layout.left_out[name]:,} more, not shown"
        elif quantity := layout.layered.get(name):
            values = np.array([results[key].value for key in quantity.keys])
            cells[name] = _extremes(values, quantity.layers)
        else:
            cells[name] = describe(results[name])
    return cells


@functools.lru_cache(maxsize=16)  # a run's records have a few sets of keys, again and again
def _layout(kinds: tuple[tuple[str, str], ...], in_full: bool) -> _Layout:
    quantities = layered(key for key, kind in kinds if kind == "scalar")
    long = {each.name: each for each in quantities if len(each.layers) > _MOST_ELEMENTS}
    joined = {key: name for name, each in long.items() for key in each.keys}
    names = list(dict.fromkeys(joined.get(key, key) for key, _ in kinds))
    numbered = iter(sorted(filter(_has_digit, names), key=in_number_order))
    names = [next(numbered) if _has_digit(name) else name for name in names]
    has_layers = {*long, *(key for key, kind in kinds if kind == "array")}
    left_out = {}
    details = [] if in_full else sorted(filter(_DETAIL.search, names))
    for root, group in itertools.groupby(details, lambda name: name.partition("/")[0]):
        own = list(group)
        if len(own) > _MOST_DETAILS:
            leading = [name for name in own if _LEADING.search(name)]
            leading.sort(key=lambda name: (name not in has_layers, name.count("/")))
            hidden = set(own) - set(leading[:_LEADING_DETAILS])
            names = [*(name for name in names if name not in hidden), f"{root}/**"]
            left_out[f"{root}/**"] = len(hidden)
    return _Layout(names, long, left_out)


def _has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))


def _extremes(values: np.ndarray, places: Sequence[int]) -> str:
    """The smallest, the median and the largest, and the layers or indices of the two extremes."""
    known = np.flatnonzero(~np.isnan(values))
    order = known[np.argsort(values[known], kind="stable")]
    middle = (
        float(values[order[(len(order) - 1) // 2]]) + float(values[order[len(order) // 2]])
    ) / 2
    low, high = (f"{number_text(values[at].item())} at {places[at]}" for at in order[[0, -1]])
    return f"min {low}, median {number_text(middle)}, max {high}"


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
    if kind == "array" and value.ndim == 1:
        return _extremes(value, range(len(value)))
    return f"{kind} {'x'.join(map(str, value.shape))}"


def with_tables_as_text(results: Iterable[tuple[str, Result]]) -> Iterator[tuple[str, Result]]:
    """The results, with the columns of each table joined into one text under their parent's key."""
    tables: dict[str, dict[str, Any]] = {}
    for key, result in results:
        if result.kind != "table":
            yield key, result
            continue
        table, name = table_and_heading(key, result)
        tables.setdefault(table, {})[name] = result.value
    for key, columns in tables.items():
        yield key, Result(place(columns) if key == FIRST_NONFINITE else _table(columns), "text")


def _table(columns: dict[str, Any]) -> str:
    """Aligned rows under a header."""
    rows = table_rows(columns, _cell)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _cell(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else printable(str(value))


def duration(seconds: float) -> str:
    """A time span as hours, minutes and seconds."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
