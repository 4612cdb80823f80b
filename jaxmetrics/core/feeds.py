"""From a user's input to the flat, screened batch that a metric sees."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, float_dtype
from jaxmetrics.core.values import Input, align, as_flags, as_floats, as_numbers

_SCALARS_PER_KERNEL = 32


@struct.dataclass
class Feed:
    """One key's input after its checks: masks and weights broadcast against `values`.

    `values` is an array, or a tree of arrays of one shape.
    """

    values: Any
    masks: tuple[Array, ...] = ()
    weights: tuple[Array, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self.values)[0].shape

    @functools.cached_property
    def signature(self) -> Any:
        """Equal for feeds that can be stacked."""
        leaves, structure = jax.tree.flatten(self)
        return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def checked(metric: Any, given: Input, timed: bool) -> Feed:
    """A metric's feed for one tick, or for several if `timed`."""
    key = given.key
    numbers = as_numbers(f"The value of {key!r}", given.value)
    feed = Feed(metric._coerce(key, numbers))
    shape, kept = feed.shape, metric.shape
    leading = len(shape) - len(kept)
    if leading < timed or shape[leading:] != kept:
        wanted = ", ".join(["time"] * timed + ["..."] + [str(size) for size in kept])
        remedy = "use update for one tick" if leading == 0 and timed else "change its shape="
        raise ValueError(
            f"The value of {key!r} has shape {numbers.shape}, but {metric!r} expects "
            f"observations shaped [{wanted}]. Reshape the value, or {remedy}."
        )
    if math.prod(shape[:leading]) >= 2**31:
        raise ValueError(f"{key!r} got 2^31 observations or more at once. Feed it in parts.")

    ranks = {leading, len(shape), numbers.ndim, int(timed)}

    def aligned(noun: str, array: Any) -> Array:
        what = f"The {noun} of {key!r}"
        return align(what, as_numbers(what, array), numbers.shape, ranks)

    masks = [as_flags(aligned("mask", mask)) for mask in given.masks]
    # An observation that spans an axis, as a grid cell does, is masked as a whole.
    masks = [mask.all(axis=-1) if mask.ndim > len(shape) else mask for mask in masks]
    weights = [as_floats(aligned("weight", weight)) for weight in given.weights]
    return Feed(feed.values, tuple(masks), tuple(weights))


def stack(arrays: Sequence[Array]) -> Array:
    """`jnp.stack`, made cheap for hundreds of scalars."""
    if arrays[0].ndim:
        return jnp.stack(arrays)
    # XLA gives each operand of a wide concatenation a kernel of its own, but fuses a selection.
    blocks = []
    for start in range(0, len(arrays), _SCALARS_PER_KERNEL):
        block = arrays[start : start + _SCALARS_PER_KERNEL]
        cases = [jax.lax.broadcast(scalar, (len(block),)) for scalar in block]
        blocks.append(jax.lax.select_n(jax.lax.iota(jnp.int32, len(block)), *cases))
    return jnp.concatenate(blocks)


def spread(feed: Feed, timed: bool, kept: tuple[int, ...]) -> Feed:
    """Gives a feed one mask and at most one weight, all shaped `[time?, observations, *kept]`."""
    shape = feed.shape
    ticks = shape[:1] if timed else ()
    observations = math.prod(shape[len(ticks) : len(shape) - len(kept)])

    def flatten(array: Array) -> Array:
        if not observations:  # an empty batch is a tick with one masked observation
            return jnp.zeros((*ticks, 1, *kept), array.dtype)
        return jnp.broadcast_to(array, shape).reshape(*ticks, observations, *kept)

    mask = functools.reduce(operator.and_, feed.masks, jnp.bool_(True))
    # Two negative weights must not make a valid one.
    weights = [jnp.where(weight < 0, jnp.nan, weight) for weight in feed.weights]
    product = (functools.reduce(operator.mul, weights),) if weights else ()
    return jax.tree.map(flatten, Feed(feed.values, (mask,), product))


def screen(feed: Feed, usable: Callable[[Any], Array]) -> tuple[Batch, Count]:
    """The batch of a spread feed, and how many unmasked observations it had to skip."""
    (wanted,) = feed.masks
    good = usable(feed.values)
    for weight in feed.weights:
        wanted &= weight != 0
        good &= jnp.isfinite(weight)
    valid = wanted & good
    values = jax.tree.map(lambda x: jnp.where(valid, x, jnp.zeros_like(x)), feed.values)
    weights = jnp.where(valid, feed.weights[0], 0) if feed.weights else valid.astype(float_dtype())
    skipped = Count.sum_of((wanted & ~good).reshape(-1))
    return Batch(values, valid, weights, bool(feed.weights)), skipped
