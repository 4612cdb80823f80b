"""Applies the functions that `Batch.reduce` is given, and then the batch's weights and masks."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmetrics.core.exact import Array, namespace
from jaxmetrics.core.reductions import Operands
from jaxmetrics.core.reductions.operands import bits_of

Term = Callable[..., Array]  # an elementwise function of a batch's values


def operands_of(
    terms: Operands,
    values: Any,
    weights: Array | None,
    wanted: Sequence[Array],
    checked: Sequence[Array],
) -> Operands:
    """Each term's masked results, beside any weights and any flags for skipped and for valid."""
    usable = all_of([_ones_if_finite(floats) for floats in checked]) if checked else None

    def if_valid(tree: Any, otherwise: float = 0) -> Any:
        if usable is not None:
            tree = jax.tree.map(lambda x: _masked_by_bits(usable, x, otherwise), tree)
        for flags in wanted:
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
    if usable is not None:
        counts["skipped"] = all_of([usable == 0, *wanted])
    if wanted:
        counts["valid"] = if_valid(wanted[0])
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


def _ones_if_finite(floats: Any) -> Array:
    """A mask of 32 bits. Bools are so small that XLA would store them, between two kernels."""
    bits = bits_of(floats.astype(np.float32) if floats.itemsize < 4 else floats)
    exponent = bits_of(np.array(np.inf, f"f{bits.itemsize}"))
    return ((bits & exponent) - exponent >> 8 * bits.itemsize - 1).astype(np.int32)


def _masked_by_bits(keep: Array, x: Any, otherwise: float) -> Array:
    if x.dtype == bool:
        return x.astype(np.int32) & keep != 0
    bits = bits_of(x)
    keep = keep.astype(bits.dtype)
    bits = bits & keep
    if otherwise:
        bits |= ~keep & bits_of(np.array(otherwise, x.dtype))
    return bits.view(x.dtype)


def all_of(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags)


def masked(flags: Array, tree: Any, otherwise: float) -> Any:
    def choose(x: Array) -> Array:
        return namespace(flags, x).where(flags, x, np.array(otherwise, x.dtype))

    return jax.tree.map(choose, tree)
