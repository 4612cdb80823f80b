"""Results, from what a metric's `compute` returns to what writers and readers handle.

An array alone does not say how it should be shown: five counts may be five curves or a histogram.
So `compute` may wrap an array in a result type, such as `BinCounts`. On the host that becomes a
`Result`, which holds the value together with its kind, edges and labels. Results then travel in a
flat dict by key. Code along the way may rename keys or join dicts, and passes on kinds that it does
not know.

To add a kind, name it in `Kind` and describe it in `Record`. If a metric returns it, subclass
`ResultType` here, as `Image` does, and export that from `jaxmetrics/protocol.py`. Then show it in
`writers/render/charts.py` and `text.py`, and list it in `docs/reporting.md`. Until then it is
shown, and always stored, as a plain array. Read `record.py` and `writable.py` next.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array, Count, Total, namespace

Kind = Literal[
    "scalar", "array", "series", "histogram", "image", "video", "line", "confusion", "table"
]

ARRAY_KINDS = ("array", "line", "image")  # the ways to show any array, for `kinds=`

_MOST_CURVES = 64  # a larger grid of numbers reads better as a picture

# A NaN has spare bits. These ones say that it means "no data", and not that a number went wrong.
# They survive pickling, slicing, arithmetic and a cast to float32.
_NO_DATA_BITS = np.uint64(0x7FFD_A7A0_0000_0000)
_NO_DATA = float(_NO_DATA_BITS.view(np.float64))


class Result(NamedTuple):
    """A value on the host, with all that says how to show it.

    Attributes:
        value: A Python number, a NumPy array, or whatever the user gave to `Reporter.write`.
        kind: One of those that `Record` describes. Only `writable.results_of` gives `"text"`.
        edges: A histogram's bin edges. One that has none holds raw values, and not counts.
        labels: A confusion matrix's class names, or a table column's name if it has a slash.
    """

    value: Any
    kind: Kind | Literal["text"]
    edges: tuple[float, ...] = ()
    labels: tuple[str, ...] = ()


# Results by slash-separated key. A value whose kind can be inferred need not be in a `Result`, so
# that the usual hundreds of plain numbers cost nothing to wrap and unwrap.
Flat = dict[str, Any]


def value_of(result: Result | Any) -> Any:
    return result.value if type(result) is Result else result


def values_of(flat: Flat) -> dict[str, Any]:
    """The values alone. It may be the same dict."""
    if Result not in set(map(type, flat.values())):
        return flat
    return {key: each.value if type(each) is Result else each for key, each in flat.items()}


def in_order(flat: Flat) -> Flat:
    """Sorted by key, so that the order does not depend on how the keys were stored."""
    order = sorted(flat)
    return flat if order == list(flat) else {key: flat[key] for key in order}


def nest_sorted(values: dict[str, Any]) -> dict[str, Any]:
    """The nested dict that users get, from flat values."""
    return keys.nest(in_order(values)) if "/" in "".join(values) else in_order(values)


def with_no_data_marked(values: dict[str, Any]) -> dict[str, Any]:
    """Flat values for a user, whose NaNs `count_nonfinite` will pass over if they come back.

    A key that skipped non-finite values gets no mark, since it may come back without its count.
    """
    if set(map(type, values.values())) <= {float, int} and not math.isnan(sum(values.values())):
        return values
    has_counts = keys.NONFINITE in "".join(values)
    return values | {
        key: _NO_DATA if type(x) is float else np.where(np.isnan(x), _NO_DATA, x)
        for key, x in values.items()
        if (x != x if type(x) is float else _is_array_with_nan(x))
        and not (has_counts and is_counted(key, values))
    }


def _is_array_with_nan(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "f" and bool(np.isnan(value).any())


def is_counted(key: str, flat: Flat) -> bool:
    """Whether the results have a count of non-finite values for a key, or for one above it."""
    return any(f"{keys.NONFINITE}/{name}" in flat for name in (key, *keys.parents(key)))


def count_nonfinite(numbers: np.ndarray) -> int:
    """How many floats are infinite, or NaN with no mark from `with_no_data_marked`."""
    nonfinite = numbers[~np.isfinite(numbers)].real.astype(np.float64)
    return int(np.count_nonzero(np.abs(nonfinite).view(np.uint64) != _NO_DATA_BITS))


def infer_kind(value: Any) -> Kind:
    """The kind of a value that came without one."""
    if isinstance(value, float | int):  # the usual case, for which NumPy is slow
        return "scalar"
    if isinstance(value, list | tuple):
        return "series"
    shape = np.shape(value)
    if not shape:
        return "scalar"
    if len(shape) == 4 and shape[-1] in (1, 3, 4) and getattr(value, "dtype", None) == np.uint8:
        return "video"
    drawable = len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4))
    return "image" if drawable and np.size(value) > _MOST_CURVES else "array"


def with_kind(key: str, result: Result | Any, kind: Any, edges: Sequence[float] = ()) -> Result:
    """The result with the kind that a user asked for. Raises if its value cannot be shown so."""
    if kind not in get_args(Kind):
        raise ValueError(f"Key {key!r} got the kind {kind!r}. Pass one of {get_args(Kind)}.")
    value, _, old_edges, labels = result if type(result) is Result else Result(result, kind)
    if kind in ("video", "confusion", "line"):
        if not isinstance(value, np.ndarray | jax.Array):
            value = np.asarray(value)  # a list of frames or rows
        fits, form = {
            "video": (infer_kind(value) == "video", "uint8[time, height, width, 1, 3 or 4]"),
            "confusion": (value.ndim == 2 and len(set(value.shape)) == 1, "a square matrix"),
            "line": (value.ndim > 0, "an array"),
        }[kind]
        if not fits:
            raise ValueError(
                f"The kind {kind!r} needs {form}, but {key!r} is {value.dtype}{list(value.shape)}."
            )
    edges = (tuple(map(float, edges)) or old_edges) if kind == "histogram" else ()
    return Result(value, kind, edges, labels)


class ResultType:
    """The base of the types in which `compute` wraps an array, to say how it is shown.

    These methods get the results of several keys at once. The arrays are shaped
    `[*leading, keys, ...]`, and `axis` is that of the keys.
    """

    def _array(self, axis: int, exact: bool) -> Array:
        """The numbers alone. See `as_array`."""
        raise NotImplementedError

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        """A result for each key, from that key's part of `_array`."""
        raise NotImplementedError


@struct.dataclass
class Series(ResultType):
    """A result that lists values in the order in which they were logged.

    Attributes:
        values: The values, oldest first, padded with NaN. `summarize` trims the padding.
        dropped: How many values were lost for lack of room, or None if that is no loss.
    """

    values: Array
    dropped: Count | None

    def _array(self, axis: int, exact: bool) -> Array:
        values = as_array(self.values, axis, exact)
        return namespace(values).moveaxis(values, -1, axis + 1)  # as they were logged

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        return [Result(_without_padding(each, axis), "series") for each in values]


@struct.dataclass
class BinCounts(ResultType):
    """A result that writers show as a histogram.

    Attributes:
        counts: One more than there are edges: the first is the underflow, the last the overflow.
        edges: The edges of the bins, in increasing order.
    """

    counts: Count
    edges: tuple[float, ...] = struct.field(pytree_node=False)

    def _array(self, axis: int, exact: bool) -> Array:
        return as_array(self.counts, axis, exact)

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        return [Result(each, "histogram", self.edges) for each in values]


@struct.dataclass
class Image(ResultType):
    """A result that writers show as a heatmap.

    Attributes:
        counts: A count for each cell of a grid.
    """

    counts: Count

    def _array(self, axis: int, exact: bool) -> Array:
        return as_array(self.counts, axis, exact)

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        return [Result(each, "image") for each in values]


@struct.dataclass
class Confusion(ResultType):
    """A result that writers show as a confusion matrix.

    Attributes:
        counts: A square matrix, with a row for each true class and a column for each prediction.
        names: The names of the classes.
    """

    counts: Count | Total
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def _array(self, axis: int, exact: bool) -> Array:
        return as_array(self.counts, axis, exact)

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        return [Result(each, "confusion", (), self.names) for each in values]


@struct.dataclass
class Table:
    """A result made of named columns. Dashboards show it as text, and files keep it exactly.

    Use it for numbers that make no sense as curves, such as the ids of examples. It reads as a dict
    of arrays. `summarize` trims the rows that are not filled. `Metrics.compute` cannot change a
    shape, so it pads them: with NaN in a column of floats, and with -1 in a column of integers
    (which wraps around if they are unsigned). Where there are several tables, as under `By` or with
    leading axes, `summarize` pads the shorter ones in the same way.

    >>> class Highest(jm.Metric):
    ...     def init(self): return jnp.full(3, -jnp.inf)
    ...     def update(self, state, batch):
    ...         return self.merge(state, jnp.where(batch.valid, batch.values, -jnp.inf))
    ...     def merge(self, a, b): return jax.lax.top_k(jnp.concatenate([a, b]), 3)[0]
    ...     def compute(self, state):
    ...         columns = {"rank": jnp.arange(1, 4), "value": state}
    ...         return jm.protocol.Table(columns, rows=jnp.isfinite(state).sum())
    >>> metrics = jm.Metrics().log("loss", jnp.array([2.0, 5.0]), Highest())
    >>> jm.summarize(metrics)
    {'loss': {'rank': array([1, 2], dtype=int32), 'value': array([5., 2.])}}
    >>> metrics.compute()["loss"]["rank"].tolist()
    [1, 2, -1]

    Attributes:
        columns: By name, vectors of one length. Each is an array, a `Count` or a `Total`.
        rows: How many rows are filled, counted from the first: an integer scalar.
    """

    columns: Mapping[str, Array | Count | Total]
    rows: Array


@dataclasses.dataclass(frozen=True)
class _Column(ResultType):
    """One column of a `Table`, which gets a key of its own."""

    name: str
    values: Array | Count | Total
    rows: Array

    def _array(self, axis: int, exact: bool) -> Array:
        values = as_array(self.values, axis, exact)
        padding = np.array(-1 if values.dtype.kind in "biu" else np.nan).astype(values.dtype)
        row = np.arange(values.shape[-1], dtype=self.rows.dtype)
        is_filled = row.reshape(*[1] * self.rows.ndim, -1) < self.rows[..., None]
        return namespace(values).where(is_filled, values, padding)

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        labels = (self.name,) if "/" in self.name else ()
        filled = zip(values, np.moveaxis(np.asarray(self.rows), axis, 0), strict=True)
        return [Result(each[..., : int(rows.max())], "table", (), labels) for each, rows in filled]


_LEAVES = (np.ndarray, jax.Array, Count, Total, ResultType, Table)


def parts(computed: Any) -> Iterator[tuple[str, Any]]:
    """Each part that gets a key of its own, with its name under the metric's key."""
    for name, part, _ in keys.walk(computed, lambda node: isinstance(node, _LEAVES)):
        if isinstance(part, Table):
            for column, values in keys.flatten(part.columns).items():
                yield keys.join(name, column), _Column(column, values, part.rows)
        else:
            yield name, part


def as_array(part: Any, axis: int, exact: bool) -> Array:
    """A part's numbers: if `exact` in 64 bits, which needs NumPy arrays, or else rounded."""
    if isinstance(part, ResultType):
        return part._array(axis, exact)
    if isinstance(part, Count | Total):
        return part.exact() if exact else part.rounded()
    return part.astype(np.float64) if exact and part.dtype.kind not in "biu" else part


def on_host(part: Any, axis: int) -> Sequence[Result | Any]:
    """A part of NumPy arrays, as an exact result for each key."""
    if type(part) is np.ndarray and part.ndim == 1:  # the usual case: a plain number for each key
        return part.tolist()
    array = as_array(part, axis, exact=True)
    values = array.tolist() if array.ndim == 1 else list(np.moveaxis(np.asarray(array), axis, 0))
    return part._results(values, axis) if isinstance(part, ResultType) else values


def _without_padding(series: np.ndarray, axis: int) -> np.ndarray:
    others = tuple(other for other in range(series.ndim) if other != axis)
    return series.compress(~np.isnan(series).all(axis=others), axis=axis)
