"""What users feed: trees of values, their masks and weights, and the checks on their shapes.

`Metrics`, taps and the host loggers all accept the same values. Each of them calls `flatten_inputs`
to take a tree apart, `as_numbers` for each array in it, and `align` to fit a mask to its value.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.engine.feeds import Feed, MaskedCounts


@struct.dataclass
class Masked:
    """A value, or a tree of values, that counts only where `mask` is non-zero.

    >>> losses = jm.Masked(jnp.array([1.0, 3.0, 99.0]), jnp.array([True, True, False]))
    >>> jm.summarize(jm.Metrics().log("loss", losses))
    {'loss': 2.0}
    """

    value: Any
    mask: Any


@struct.dataclass
class Weighted:
    """A value, or a tree of values, whose elements each count `weight` times.

    A weight is shaped like a mask. Zero leaves its element out; a negative or non-finite weight
    skips the element and counts it as non-finite.

    >>> metrics = jm.Metrics().log("loss", jm.Weighted(1.0, 30)).log("loss", jm.Weighted(5.0, 10))
    >>> jm.summarize(metrics)
    {'loss': 2.0}
    """

    value: Any
    weight: Any


@struct.dataclass
class Screened(Masked):
    """A value that also says what is missing from it.

    Attributes:
        skipped: How many non-finite values were already left out, to count as such.
        awaited: n where it announces n observations that are yet to come, and -1 where one arrives.
            A user's mask does not hide these, since it may differ between the two steps.
    """

    skipped: Any = None
    awaited: Any = None


@struct.dataclass
class Leading:
    """A mask or weight for any number of its value's leading axes."""

    array: Any


def flatten_inputs(tree: Any, mask: Any = None, key: str = "") -> dict[str, Feed]:
    """The inputs in a tree of values, by key."""
    inputs = _unwrap(Feed(key, tree, () if mask is None else (mask,)))
    flat = keys.unique((each.key, each) for each in inputs)
    if "" in flat:
        raise TypeError(
            f"Expected values by key, but got a bare {type(flat[''].value).__name__}. "
            "Pass a dict, as in update({'loss': loss})."
        )
    return flat


def _unwrap(outer: Feed) -> list[Feed]:
    inputs = []
    for key, node, _ in keys.walk(outer.value, _is_wrapped_or_array, outer.key):
        if _is_masked_array(node):
            node = Masked(node.data, ~np.ma.getmaskarray(node))
        if isinstance(node, Feed):  # which a tap has taken apart already
            awaited = _masked(node.awaited, outer.masks)  # which say where the tap ran
            inputs.append(_inside(outer, key, dataclasses.replace(node, awaited=awaited)))
        elif isinstance(node, Masked | Weighted):
            inputs += _unwrap(_inside(outer, key, _as_feed(node)))
        else:
            inputs.append(Feed(key, node, outer.masks, outer.weights, outer.skipped, outer.awaited))
    return inputs


def _as_feed(node: Masked | Weighted) -> Feed:
    if isinstance(node, Weighted):
        return Feed("", node.value, weights=(node.weight,))
    counts = (node.skipped, node.awaited) if isinstance(node, Screened) else (None, None)
    skipped, awaited = (() if each is None else ((each, ()),) for each in counts)
    return Feed("", node.value, (node.mask,), skipped=skipped, awaited=awaited)


def _inside(outer: Feed, key: str, inner: Feed) -> Feed:
    """The inner feed's value, in the wrappings of both."""
    masks, weights = outer.masks + inner.masks, outer.weights + inner.weights
    skipped = outer.skipped + _masked(inner.skipped, outer.masks)
    return Feed(key, inner.value, masks, weights, skipped, outer.awaited + inner.awaited)


def _masked(counts: MaskedCounts, masks: tuple[Any, ...]) -> MaskedCounts:
    return tuple((count, masks + own) for count, own in counts)


def _is_wrapped_or_array(node: Any) -> bool:
    return isinstance(node, jax.Array | Masked | Weighted | Feed)


def _is_masked_array(node: Any) -> bool:
    return isinstance(node, np.ndarray) and hasattr(node, "mask")  # without importing numpy.ma


def as_numbers(what: str, value: Any, masked: int | None = None) -> Array:
    """A JAX or NumPy array of real numbers. Host values keep their precision.

    The hidden elements of a NumPy masked array become `masked`, and are refused without it.
    """
    if _is_masked_array(value) and np.ma.is_masked(value):
        if masked is None:
            raise ValueError(
                f"{what} is a NumPy masked array, whose mask has no meaning here. Call its "
                "filled(), with NaN for elements to skip and count."
            )
        value = value.filled(masked)
    # A copy, since JAX reads it later, and by then an environment may have reused its buffer.
    array = value if isinstance(value, jax.Array) else np.array(value)
    real = (jnp.bool_, jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in real):
        raise TypeError(
            f"{what} must be bools, integers below 2^63 or real floats, but got {value!r:.80}. "
            "Pass numbers; for text, feed its integer code to a Categories metric."
        )
    return array


def as_flags(array: Array) -> Array:
    """True where the numbers are non-zero."""
    return array if array.dtype == bool else array != 0


def _axes_hint(given: tuple[int, ...], shape: tuple[int, ...]) -> str:
    """Spells out the indexing that would fit a mask to the first or last axes of its value."""
    own, new = [":"] * len(given), ["None"] * (len(shape) - len(given))
    ways = [(shape[: len(given)], own + new), (shape[-len(given) :], new + own)]
    fits = [f"[{', '.join(index)}]" for sizes, index in ways if new and sizes == given]
    return f"An axis of size 1 repeats, so index it with {' or '.join(fits)}. " if fits else ""


def align(what: str, given: Any, shape: tuple[int, ...], ranks: set[int]) -> Array:
    """Checks a mask or weight against the observations' shape, and gives it their rank."""
    if isinstance(given, Leading):
        given, ranks = given.array, set(range(len(shape) + 1))
    array = as_numbers(what, given, masked=0)
    if array.ndim == 0:
        return array
    fits = all(size in (1, wanted) for size, wanted in zip(array.shape, shape, strict=False))
    if array.ndim not in ranks or not fits:
        allowed = " or ".join(str(shape[:rank]) for rank in sorted(ranks - {0}))
        raise ValueError(
            f"{what} has shape {array.shape}, but its observations have shape {shape}. "
            "Pass a scalar"
            + (f", or shape {allowed}" if allowed else "")
            + f". {_axes_hint(array.shape, shape)}To mask or weigh only some keys, wrap them in "
            "Masked(value, mask) or Weighted(value, weight)."
        )
    if array.ndim == len(shape):
        return array
    return array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
