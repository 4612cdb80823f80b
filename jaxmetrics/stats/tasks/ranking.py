"""Orders the scores on a last axis of classes, which may be huge and sharded.

A language model's logits are the largest array of its step, so they must not be sorted, copied or
read twice. A label's rank is found by picking its own score, and counting the classes that beat it.
That pass is one `lax.reduce` of several operands, because XLA computes those operands inside it.

The scores are compared by their bits, and never converted. A CPU would first store a float32 copy
of half-precision floats. A GPU may skip the rounding that made them, for the row but not for the
picked score, which would then no longer equal itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmetrics.core.exact import Array, as_floats

_FEW_CLASSES = 16  # with more, `rank_of` vectorizes and is faster than looking for the best


class Rank(NamedTuple):
    """Where each label's score stands in its row."""

    ahead: Array  # how many classes come before it for certain
    tied: Array  # how many share its place, with itself
    is_usable: Array  # false if the row has a NaN or +inf, or nothing but -inf


def chance_in_top(
    scores: Array, labels: Array, k: int = 1, lower_class_wins: bool = False
) -> tuple[Array, Array]:
    """Each label's chance to be among the first `k` if ties fall at random, and `is_usable`."""
    if k > 1 or scores.shape[-1] > _FEW_CLASSES:
        ahead, tied, is_usable = rank_of(scores, labels, lower_class_wins)
        return as_floats(jnp.clip(k - ahead, 0, tied)) / as_floats(tied), is_usable
    if lower_class_wins:
        predicted, is_usable = top_class(scores)
        return predicted == labels, is_usable
    return _chance_at_top(scores, labels)


def rank_of(scores: Array, labels: Array, lower_class_wins: bool) -> Rank:
    """The rank of labels that are all in range. With `lower_class_wins`, there are no ties."""
    bits, infinity = _bits(scores)
    labels = jnp.expand_dims(labels, -1)
    picked = jnp.take_along_axis(bits, labels, axis=-1, mode="promise_in_bounds")

    def one_pass(comparable: Callable[[Array], Array]) -> tuple[Array, ...]:
        order, own, limit = comparable(bits), comparable(picked), comparable(infinity)
        tests = [order > own, order == own]
        if lower_class_wins:
            tests = [(order > own) | ((order == own) & (_classes(scores) < labels))]
        counts = ((test.astype(np.int32), lax.add) for test in tests)
        lowest, best, *found = _over_classes((order, lax.min), (order, lax.max), *counts)
        # A negative NaN is alone in sorting below -inf.
        return (lowest >= -limit) & (jnp.abs(best) < limit), *found

    is_usable, ahead, *tied = lax.platform_dependent(
        cuda=lambda: one_pass(_order_in_floats), default=lambda: one_pass(_order)
    )
    return Rank(ahead, tied[0] if tied else jnp.ones_like(ahead), is_usable)


def top_class(scores: Array) -> tuple[Array, Array]:
    """The class that comes first, and whether its row is usable, as in `Rank`."""

    def first(a_wins: Array, b_wins: Array, a: Array, b: Array) -> Array:
        return lax.select(a_wins | (~b_wins & (a < b)), a, b)

    return _of_the_best(scores, _classes(scores), first)


def _chance_at_top(scores: Array, labels: Array) -> tuple[Array, Array]:
    def added(a_wins: Array, b_wins: Array, a: Array, b: Array) -> Array:
        return jnp.where(b_wins, 0, a) + jnp.where(a_wins, 0, b)

    # One sum has the number of best classes in its low byte, and above it whether the label is one.
    marks = jnp.where(_classes(scores) == jnp.expand_dims(labels, -1), np.int32(257), np.int32(1))
    total, is_usable = _of_the_best(scores, marks, added)
    if scores.shape[-1] > 4:
        return as_floats(total >> 8) / as_floats(jnp.maximum(total & 255, 1)), is_usable
    chance = jnp.zeros_like(total, float)
    for tied in range(1, scores.shape[-1] + 1):  # a division would take longer than all the rest
        chance = jnp.where(total == 256 + tied, 1 / tied, chance)
    return chance, is_usable


def _of_the_best(
    scores: Array, marks: Array, join: Callable[[Array, Array, Array, Array], Array]
) -> tuple[Array, Array]:
    """Joins the marks of each row's best classes, and says whether the row is usable."""
    bits, infinity = _bits(scores)
    order = _order(bits)
    order = jnp.where(order < -infinity, infinity, order)  # so that a negative NaN wins too

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (a_order, a_mark), (b_order, b_mark) = a, b
        return lax.max(a_order, b_order), join(a_order > b_order, b_order > a_order, a_mark, b_mark)

    best, mark = lax.reduce((order, marks), (-infinity, np.int32(0)), combine, (bits.ndim - 1,))
    return mark, abs(best) < infinity


def _classes(scores: Array) -> Array:
    return lax.broadcasted_iota(np.int32, scores.shape, scores.ndim - 1)


def _bits(scores: Array) -> tuple[Array, Array]:
    """The scores and +inf, as signed integers."""
    if scores.dtype not in (jnp.bfloat16, np.float16):
        scores = as_floats(scores)
    signed = np.dtype(f"i{scores.dtype.itemsize}")
    return lax.bitcast_convert_type(scores, signed), np.array(np.inf, scores.dtype).view(signed)


def _order(bits: Array) -> Array:
    """Integers that compare as the floats do, with both zeros equal."""
    return jnp.where(bits < 0, np.array(np.iinfo(bits.dtype).min, bits.dtype) - bits, bits)


def _order_in_floats(bits: Array) -> Array:
    """Floats that begin with these bits, and so compare alike. A GPU makes one in a single step.

    Those of a tiny float16 are subnormal. A GPU compares them as they are, but a CPU would not.
    """
    words = jnp.astype(bits, np.promote_types(bits.dtype, np.int32))
    return (words << 8 * (words.itemsize - bits.itemsize)).view(f"f{words.itemsize}")


def _over_classes(*operands: tuple[Array, Callable[[Array, Array], Array]]) -> tuple[Array, ...]:
    """Reduces arrays in one pass, each with `lax.add`, `lax.min` or `lax.max`."""
    arrays, steps = zip(*operands, strict=True)

    def start(array: Array, step: Callable[[Array, Array], Array]) -> Array:
        highest = np.inf if array.dtype.kind == "f" else np.iinfo(array.dtype).max
        identity = 0 if step is lax.add else highest if step is lax.min else -highest
        return np.array(identity, array.dtype)

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(step(x, y) for step, x, y in zip(steps, a, b, strict=True))

    return lax.reduce(arrays, tuple(map(start, arrays, steps)), combine, (arrays[0].ndim - 1,))
