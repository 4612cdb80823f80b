"""The observations that a metric sees, and their sums."""

from typing import Any

import jax
from flax import struct

from jaxmetrics.core.exact import Array, Total


@struct.dataclass
class Batch:
    """One key's observations: vectors in `update`, `[time, observations]` in `extend`.

    Attributes:
        values: In JAX's default float, finite, and 0 where not valid.
        valid: False for observations that were masked or not finite.
        weights: 1 unless the value was `Weighted`, and 0 where not valid.
    """

    values: Any
    valid: Array
    weights: Array
    _weighted: bool = struct.field(pytree_node=False, default=True)


def flattened(batch: Batch) -> Batch:
    """Several ticks' observations as one vector, oldest first."""
    return jax.tree.map(lambda array: array.reshape(-1), batch)


def weighted_sum(batch: Batch) -> Total:
    """Σ wx."""
    return Total.sum_of(batch.values * batch.weights if batch._weighted else batch.values)


def total_weight(batch: Batch) -> Total:
    """Σ w."""
    if batch._weighted or batch.weights.size > 2**24:
        return Total.sum_of(batch.weights)
    return Total.of(batch.weights.sum())  # zeros and ones add exactly
