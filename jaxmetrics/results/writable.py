"""Brings a record's results into the few forms that every writer has to know.

A record may hold whatever a user passed: lists, bfloat16 arrays, raw values for a histogram, any
object. Writers, and the readers of their files, deal only with the forms that `results_of` gives.
"""

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxmetrics.core.keys import NONFINITE, join
from jaxmetrics.results.kinds import Flat, Result, infer_kind
from jaxmetrics.results.record import Record, flat_of
from jaxmetrics.results.text import encodable

_BINS = 30


def results_of(record: Record) -> Iterator[tuple[str, Result]]:
    """Each key and result of a record, without those that hold no data.

    The value of a `"scalar"` is a Python number, and that of a `"text"` is a string or a list of
    them. A `"table"` column may be any of those, or an array. A series of pictures, or of items
    that differ in shape, is a list of arrays. Every other value is an array of bools, integers or
    float64. A histogram always has its edges. Keys and texts can be encoded as UTF-8.
    """
    flat = flat_of(record.flat(), record)
    for key, given in flat.items():
        name = key if key.isascii() else encodable(key)
        if type(given) is float:  # the usual case, which needs none of the checks below
            if not math.isnan(given):
                yield name, Result(given, "scalar")
            continue
        if type(given) is not Result:
            given = Result(given, "scalar")
        if given.kind == "histogram" and (array := _as_array(given.value)) is not None:
            yield from _histogram(name, array, given.edges, flat)
        elif (result := _result(given.value, given.kind)) and _has_data(result.value):
            if given.kind == "table" and result.kind != "series":
                result = result._replace(kind="table")
            if given.labels:
                result = result._replace(labels=tuple(map(encodable, given.labels)))
            yield name, result


def is_text(value: Any) -> bool:
    """Whether a value from `results_of` is a string or a list of them."""
    return isinstance(value[0] if isinstance(value, list) else value, str)


def becomes_repr(value: Any) -> bool:
    """Whether `results_of` can give a value, or some item of it, only as the text of its `repr`."""
    if value is None or isinstance(value, str | numbers.Real):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "biuf" and becomes_repr(value.tolist())
    result = _result(value, "scalar")
    if result is None or result.kind != "text":
        return False
    items = value if isinstance(value, list | tuple) else [value]
    return not all(item is None or isinstance(item, str | numbers.Real) for item in items)


def elements(key: str, array: np.ndarray) -> Iterator[tuple[str, Any]]:
    """Each element that holds data, as a Python number named like `key/1/2`."""
    for index in np.ndindex(array.shape):
        if _has_data(number := array[index].item()):
            yield indexed(key, index), number


def indexed(key: str, index: tuple[int, ...]) -> str:
    """The key of one part of an array."""
    return join(key, *map(str, index))


def table_and_heading(key: str, column: Result) -> tuple[str, str]:
    """The key of the table that a column belongs to, and the column's name in it."""
    name = column.labels[0] if column.labels else key.rpartition("/")[2]
    return key.removesuffix(f"/{name}"), name


def table_rows(columns: Mapping[str, Any], text_of: Callable[[Any], str]) -> list[list[str]]:
    """The headings, then the rows. Several tables, as from `By`, get a first column of indices."""
    arrays = {name: np.atleast_1d(np.asarray(each, object)) for name, each in columns.items()}
    cells = [list(map(text_of, (name, *array.flat))) for name, array in arrays.items()]
    shape = next(iter(arrays.values())).shape
    if len(shape) > 1:
        cells.insert(0, ["", *(indexed("", index[:-1]) for index in np.ndindex(shape))])
    return list(map(list, itertools.zip_longest(*cells, fillvalue="")))


def bin_values(values: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
    """Counts and edges of equal bins over the finite values, with ±inf in the outer two."""
    finite = values[np.isfinite(values)].astype(np.float64)
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    if low == high:
        margin = max(0.5, abs(low) * 1e-3)
        edges = np.array([low - margin, high + margin])
    else:
        # NumPy's own equal bins raise on a range that is too narrow or too wide for floats.
        share = np.linspace(0, 1, _BINS + 1)
        edges = np.unique(np.clip(low * (1 - share) + high * share, low, high))
    inner, _ = np.histogram(finite, edges)
    counts = np.array([np.sum(values == -np.inf), *inner, np.sum(values == np.inf)])
    return counts, tuple(edges.tolist())


def _result(value: Any, kind: Any) -> Result | None:
    if value is None:
        return None
    if isinstance(value, int | float):
        return Result(value if isinstance(value, int) else float(value), "scalar")
    if (array := _as_array(value)) is not None:
        if kind == "table" and _rounds_ids(value, array):
            return Result(["" if item is None else str(item) for item in value], "text")
        if not array.ndim:
            return Result(array.item(), "scalar")
        if kind == "series" and array.size and array.ndim > 2:
            pictures = not isinstance(value, np.ndarray) or infer_kind(array[0]) == "image"
            return Result(list(array) if pictures else array, kind)
        return Result(array, "array" if kind == "scalar" else kind)
    if isinstance(value, np.ndarray):
        return _result(value.tolist(), kind)
    if not isinstance(value, list | tuple):
        return Result(_as_text(value), "text")
    arrays = [_as_array(item) for item in value]
    if all(array is not None for array in arrays):
        return Result(arrays, "series")
    if kind == "table":  # every row keeps its place
        return Result(["" if item is None else _as_text(item) for item in value], "text")
    return Result([_as_text(item) for item in value if item is not None], "text")


def _histogram(
    key: str, array: np.ndarray, edges: tuple[float, ...], others: Flat
) -> Iterator[tuple[str, Result]]:
    if not edges:
        finite = array[np.isfinite(array)]
        if finite.size:
            counts, edges = bin_values(finite)
            yield key, Result(counts, "histogram", edges)
        if finite.size < array.size and join(NONFINITE, key) not in others:
            yield join(NONFINITE, key), Result(array.size - finite.size, "scalar")
    elif array.shape[-1:] == (len(edges) + 1,):
        yield key, Result(array, "histogram", tuple(map(float, edges)))
    else:
        warnings.warn(
            f"Histogram {key!r} has {len(edges)} edges, so it needs {len(edges) + 1} counts on its "
            f"last axis (with under- and overflow), but has shape {array.shape}. "
            "It is written as a plain array.",
            stacklevel=1,
        )
        yield key, Result(np.atleast_1d(array), "array")


def _as_array(value: Any) -> np.ndarray | None:
    """The value as real numbers, or None if it is something else."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind in "biu":
        return array
    if array.dtype == object:
        is_real = all(item is None or isinstance(item, numbers.Real) for item in array.flat)
    else:
        is_real = array.dtype.kind == "f" or np.can_cast(array.dtype, np.float64)  # bfloat16
    return array.astype(np.float64) if is_real else None


def _rounds_ids(column: Any, array: np.ndarray) -> bool:
    """Whether a column with gaps became floats that cannot hold its integers."""
    if array.ndim != 1 or array.dtype.kind != "f" or not (abs(array) >= 2**53).any():
        return False
    return any(isinstance(item, numbers.Integral) and abs(int(item)) > 2**53 for item in column)


def _as_text(value: Any) -> str:
    return encodable(value if isinstance(value, str) else repr(value))


def _has_data(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_has_data, value))
    if isinstance(value, np.ndarray):
        return not np.isnan(value).all()
    return not (isinstance(value, float) and math.isnan(value))
