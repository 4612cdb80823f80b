"""Applies the functions that `Batch.reduce` is given, and then the batch's weights and masks."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import Array, namespace
from jaxmetrics.core.reductions import Operands

Term = Callable[..., Array]  # an elementwise function of a batch's values

_EXPONENT = 0x7F800000


def operands_of(
    terms: Operands,
    values: Any,
    weights: Array | None,
    wanted: Sequence[Array],
    checked: Sequence[Array],
) -> Operands:
    """Each term's masked results, beside any weights and any flags for skipped and for valid."""
    usable = [is_finite(floats) for floats in checked]

    def if_valid(tree: Any, otherwise: float = 0) -> Any:
        for flags in (*usable, *wanted):
            tree = masked(flags, tree, otherwise)
        return tree

    found = jax.tree.map(lambda term: _applied(term, values), terms, is_leaf=callable)
    if any(x.dtype.kind not in "biu" for x in jax.tree.leaves(found.counts)):
        raise TypeError(
            "Batch.reduce got a function in counts= that gives floats. Return bools or integers, "
            "or move it to sums=."
        )
    sums, squares = {"terms": found.sums}, found.squares
    if weights is not None:
        sums = {"terms": [weights * x for x in found.sums], "weight": weights}
        squares = [weights**0.5 * x for x in found.squares]
    counts = {"terms": if_valid(found.counts)}
    if usable:
        counts["skipped"] = all_of([~all_of(usable), *wanted])
    if wanted:
        counts["valid"] = all_of([*usable, *wanted])
    return Operands(if_valid(sums), counts, if_valid(found.maxima, -np.inf), if_valid(squares))


def _applied(term: Term, values: Any) -> Any:
    """A function's result for each observation. A constant is repeated."""
    first = jax.tree.leaves(values)[0]

    def for_each(result: Array) -> Array:
        if np.ndim(result) and np.shape(result) != np.shape(first):
            raise ValueError(
                f"Batch.reduce got a function that turned values of shape {np.shape(first)} into "
                f"{np.shape(result)}. It must work element by element. To make one observation of "
                "each vector, reduce that axis in prepare."
            )
        return result if np.ndim(result) else namespace(first, result).full(np.shape(first), result)

    return jax.tree.map(for_each, term(values))


def shape_of(values: Any) -> tuple[int, ...]:
    return np.shape(jax.tree.leaves(values)[0])


def is_finite(x: Array) -> Array:
    """`isfinite`, by the exponent's bits, which takes a CPU fewer instructions."""
    if x.dtype != np.float32 or x.size == 1:
        return jnp.isfinite(x)
    return jax.lax.bitcast_convert_type(x, np.int32) & _EXPONENT != _EXPONENT


def all_of(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags)


def masked(flags: Array, tree: Any, otherwise: float) -> Any:
    def choose(x: Array) -> Array:
        return namespace(flags, x).where(flags, x, np.array(otherwise, x.dtype))

    return jax.tree.map(choose, tree)
