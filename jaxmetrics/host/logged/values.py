"""Takes hold of logged values at once, and reads them later as float64 observations."""

import dataclasses
import math
import struct
import sys
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmetrics.core.exact import Array
from jaxmetrics.core.values import Masked, align, as_numbers

_SCALARS: dict[type, type] = {
    **dict.fromkeys([float, np.float64, np.float32, np.float16], float),
    **dict.fromkeys([int, bool, np.bool_, np.int64, np.int32, np.uint8, np.uint32], int),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Deferred:
    """A private copy of an array, which may still be on its way on a device."""

    array: Array
    mask: Array | None = None

    def elements(self) -> np.ndarray:
        array = np.asarray(self.array)
        if self.mask is None:
            return array.reshape(-1)
        return array[np.broadcast_to(np.asarray(self.mask) != 0, array.shape)]


Entry = float | int | Deferred


def copied(key: str, array: Array) -> Array:
    """A copy that outlives a donation or a change in place. It does not wait for the device."""
    if not isinstance(array, jax.Array):
        return array.copy()
    refuse_tracer(key, array)
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise ValueError(
            f"The value of {key!r} spans several processes. Log this process's part, or feed it "
            "to a Metrics state and pass that to log_metrics."
        )
    # A jitted copy is quicker, but blocks once a few dozen are queued behind a running step.
    return refuse_tracer(key, jax.device_put(array, may_alias=False))


def refuse_tracer(key: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"Key {key!r} got a tracer: a host logger cannot run inside jit, grad, vmap or scan. "
            "Return the value and log it outside, or update a jaxmetrics.Metrics state inside."
        )
    return value


def capture_numbers(key: str, value: Any) -> Entry:
    """A number, or an array whose every element is an observation."""
    if convert := _SCALARS.get(type(value)):
        return convert(value)
    if isinstance(value, np.ma.MaskedArray):
        value = Masked(value.data, ~np.ma.getmaskarray(value))
    if not isinstance(value, Masked):
        return Deferred(_array(key, value))
    array = _array(key, value.value)
    mask = align(f"The mask of {key!r}", _array(key, value.mask), array.shape, {array.ndim})
    return Deferred(array, mask)


def _array(key: str, value: Any) -> Array:
    if isinstance(value, list | tuple):
        jax.tree.map(lambda leaf: refuse_tracer(key, leaf), value)
    try:
        array = as_numbers(key, value)
    except (TypeError, ValueError):
        raise TypeError(
            f"Key {key!r} takes a real number or an array of them, but got {value!r:.80}. Log a "
            "dict's values under keys of their own, and other things with reduce=None."
        ) from None
    return copied(key, array)


def capture_item(key: str, item: Any) -> Any:
    """Anything, with the arrays and plain containers in it copied."""
    if convert := _SCALARS.get(type(item)):
        return item if isinstance(item, bool) else convert(item)
    return _map_arrays(item, lambda array: copied(key, array))


def on_host(item: Any) -> Any:
    """An item with its arrays as NumPy's, and those without axes as Python numbers."""
    return _map_arrays(item, lambda array: np.asarray(array) if array.ndim else array.item())


def _map_arrays(item: Any, change: Any) -> Any:
    if isinstance(item, np.ndarray | np.generic | jax.Array):
        return change(item)
    if type(item) is dict:
        return {name: _map_arrays(each, change) for name, each in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_map_arrays(each, change) for each in item)
    return item


def size_of(entry: Any) -> int:
    """How many numbers a buffered entry holds."""
    if isinstance(entry, tuple | list | dict):
        return sum(map(size_of, entry.values() if isinstance(entry, dict) else entry))
    array = entry.array if isinstance(entry, Deferred) else entry
    return array.size if isinstance(array, np.ndarray | jax.Array) else 1


def as_float64(entry: Entry) -> np.ndarray:
    """An entry in its own shape, with 0 where it is masked."""
    if isinstance(entry, Deferred):
        array = np.asarray(entry.array).astype(np.float64)
        return array if entry.mask is None else np.where(np.asarray(entry.mask), array, 0.0)
    return np.array(math.inf if abs(entry) > sys.float_info.max else entry, np.float64)


class Observations(NamedTuple):
    """The finite numbers of some entries, oldest first."""

    values: np.ndarray
    ticks: np.ndarray | None  # each value's entry, if that is not one apiece
    skipped: int


def observe(entries: list[Entry]) -> Observations:
    try:
        values, ticks = np.frombuffer(struct.pack(f"{len(entries)}d", *entries)), None
    except struct.error:
        arrays = [
            entry.elements() if isinstance(entry, Deferred) else as_float64(entry)[None]
            for entry in entries
        ]
        values = np.concatenate([array.astype(np.float64) for array in arrays])
        ticks = np.repeat(np.arange(len(arrays)), [array.size for array in arrays])
    finite = np.isfinite(values)
    skipped = values.size - int(np.count_nonzero(finite))
    if not skipped:
        return Observations(values, ticks, 0)
    return Observations(values[finite], None if ticks is None else ticks[finite], skipped)


def integer_total(entries: list[Any]) -> int | None:
    """The exact sum of the finite entries, if they are all integers."""
    if type(entries[0]) is int and set(map(type, entries)) == {int}:
        return sum(entries)
    total = 0
    for entry in entries:
        if isinstance(entry, int):
            total += entry
        elif not isinstance(entry, Deferred):
            if math.isfinite(entry):
                return None
        elif entry.array.dtype.kind in "biu":
            total += sum(entry.elements().tolist())
        elif np.isfinite(entry.elements().astype(np.float64)).any():
            return None
    return total
