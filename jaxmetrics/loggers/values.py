"""Takes hold of logged values at once, and reads them later as a batch of float64 observations."""

import dataclasses
import functools
import math
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxmetrics.core.exact import Array
from jaxmetrics.core.terms import all_of
from jaxmetrics.engine.feeds import Feed, product
from jaxmetrics.engine.values import (
    Leading,
    Masked,
    Weighted,
    align,
    as_flags,
    as_numbers,
    flatten_inputs,
)

Captured = float | int | Feed  # whose arrays are private copies

MOST_ELEMENTS = 2**20  # in one key's buffer
_doubles = functools.lru_cache(64)(lambda count: struct.Struct(f"{count}d"))

SCALARS: dict[type, type] = {
    **dict.fromkeys([float, np.float64, np.float32, np.float16], float),
    **dict.fromkeys([int, bool, np.bool_, np.int64, np.int32, np.uint8, np.uint32], int),
}


def elements(feed: Feed) -> tuple[np.ndarray, np.ndarray | None]:
    """Waits for the device, and gives the elements that count, with any weights."""
    array = np.asarray(feed.value)
    if not (feed.masks or feed.weights):
        return array.reshape(-1), None
    if not feed.weights:
        return array[wanted(feed.masks, array.shape)], None
    weights = weights_of(feed.weights, array.shape)
    kept = wanted([*feed.masks, weights], array.shape)
    return array[kept], weights[kept]


def wanted(masks: Iterable[Array], shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(all_of([np.ones(shape, bool), *(as_flags(np.asarray(x)) for x in masks)]))


def weights_of(weights: Iterable[Array], shape: tuple[int, ...]) -> np.ndarray:
    given = [np.asarray(each, np.float64) for each in weights]
    return np.full(shape, product(given) if given else 1.0)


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


def with_value(wrapped: Any, change: Callable[[Any], Any]) -> Any:
    """Applies a function to what is inside any `Masked` and `Weighted`."""
    if isinstance(wrapped, Masked | Weighted):
        return dataclasses.replace(wrapped, value=with_value(wrapped.value, change))
    return change(wrapped)


def as_input(key: str, value: Any) -> Feed:
    """An array, with the masks and weights around it. A list is one array."""
    value = with_value(value, lambda x: x if isinstance(x, np.ma.MaskedArray) else _array(key, x))
    feed = flatten_inputs(value, key=key)[key]
    if feed.awaited:
        raise TypeError(
            f"Key {key!r} got episodes of an evaluation with limit=, but a host logger cannot tell "
            "when all of them have ended. Update a Metrics state, and pass that to log_metrics."
        )
    return feed


def capture_numbers(key: str, value: Any, weighs: bool = False) -> Captured:
    """A number, or an array whose every element is an observation."""
    if convert := SCALARS.get(type(value)):
        return convert(value)
    if type(value) is np.ndarray or not isinstance(value, (Masked, Weighted, np.ma.MaskedArray)):
        return Feed(key, copied(key, _array(key, value)))
    given = as_input(key, value)
    if given.weights and not weighs:
        raise TypeError(
            f"Key {key!r} got a Weighted value, but its metric cannot weigh. Give it a plain or "
            "Masked value, or use a mean, a sum or an EMA without a window."
        )
    array = copied(key, _array(key, given.value))

    def fitted(noun: str, each: Any) -> Array:
        numbers = each if isinstance(each, Leading) else _array(key, each)
        return copied(key, align(f"The {noun} of {key!r}", numbers, array.shape, {array.ndim}))

    return given.around(array, fitted)


def _array(key: str, value: Any) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    for leaf in jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]:
        refuse_tracer(key, leaf)
    try:
        return as_numbers(key, value)
    except (TypeError, ValueError):
        raise TypeError(
            f"Key {key!r} takes a real number or an array of them, but got {value!r:.80}. Log a "
            "dict's values under keys of their own, and other things with reduce=None."
        ) from None


def size_of(captured: Any) -> int:
    """How many numbers a buffered value holds."""
    if type(captured) in SCALARS:
        return 1
    if type(captured) is Feed:
        return captured.size if captured.is_prepared else captured.value.size
    if isinstance(captured, (tuple, list, dict)):
        return sum(map(size_of, captured.values() if isinstance(captured, dict) else captured))
    return captured.size if isinstance(captured, (np.ndarray, jax.Array)) else 1


def shape_of(captured: Captured) -> tuple[int, ...]:
    return captured.value.shape if isinstance(captured, Feed) else ()


def as_float64(captured: Captured, masks: Iterable[Array] = ()) -> np.ndarray:
    """A value in its own shape, with 0 where its own masks or these leave it out."""
    if isinstance(captured, Feed):
        array, masks = np.asarray(captured.value).astype(np.float64), (*masks, *captured.masks)
    else:
        array = np.array(math.inf if abs(captured) > sys.float_info.max else captured, np.float64)
    return np.where(wanted(masks, array.shape), array, 0.0) if masks else array


def skipped_earlier(captured: Iterable[Captured]) -> int:
    counts = (count for each in captured if isinstance(each, Feed) for count in each.skipped)
    return sum(int(elements(Feed("", *count))[0].sum()) for count in counts)


@dataclasses.dataclass(slots=True)
class HostBatch:
    """The finite numbers of some ticks, oldest first."""

    values: np.ndarray
    skipped: int = 0  # how many were not finite
    ticks: np.ndarray | None = None  # each value's tick, unless every tick has one value
    weights: np.ndarray | None = None
    bounds: tuple[float, float] | None = None  # their `extremes`, if those were found already


def extremes(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, or NaN if there is one. Quicker than `min` and `max`."""
    return values.item(values.argmin()), values.item(values.argmax())


def batch_of(buffered: list[Captured]) -> HostBatch:
    ticks: np.ndarray | None = None
    weights, earlier = None, 0
    try:  # packing takes a third of the time of `np.array`
        values = np.frombuffer(_doubles(len(buffered)).pack(*buffered))
        lowest, highest = extremes(values)
        if math.isfinite(highest - lowest):
            return HostBatch(values, 0, None, None, (lowest, highest))
    except struct.error:  # not all are plain numbers
        earlier = skipped_earlier(buffered)
        pairs = [
            elements(each) if isinstance(each, Feed) else (as_float64(each)[None], None)
            for each in buffered
        ]
        values = np.concatenate([array.astype(np.float64) for array, _ in pairs])
        ticks = np.repeat(np.arange(len(pairs)), [array.size for array, _ in pairs])
        if any(each is not None for _, each in pairs):
            weights = np.concatenate([np.ones(x.size) if w is None else w for x, w in pairs])
            values[~np.isfinite(weights)] = np.nan
    finite = np.isfinite(values)
    skipped = values.size - int(np.count_nonzero(finite))
    if skipped:
        values = values[finite]
        ticks, weights = (None if each is None else each[finite] for each in (ticks, weights))
    return HostBatch(values, earlier + skipped, ticks, weights)
