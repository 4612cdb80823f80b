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
from jaxmetrics.core.reductions.operands import bits_of

Term = Callable[..., Array]  # an elementwise function of a batch's values
Terms = Operands  # with a term in the place of each operand that it will make


def operands_of(
    terms: Terms,
    *,
    bit_masks: bool,
    values: Any,
    weights: Array | None,
    wanted: Sequence[Array],
    checked: Sequence[Array],
    earlier: Array | None,
) -> Operands:
    """Each term's masked results, beside any weights and any flags for skipped and for valid.

    Args:
        bit_masks: Whether to mask by integers' bits. For a GPU, XLA would store bools that several
            operands share, since they are small, and so read the value twice.
        values: A batch's raw values, which are not masked. Nor are its `weights`.
        wanted: Its masks.
        checked: The floats that must be finite.
        earlier: Counts of values that were skipped before they reached the batch.
    """
    usable = [(_ones_if_finite if bit_masks else is_finite)(floats) for floats in checked]

    def if_valid(tree: Any, otherwise: float = 0) -> Any:
        for mask in (*usable, *wanted):
            tree = masked(mask, tree, otherwise)
        return tree

    applied = jax.tree.map(lambda term: _applied(term, values), terms, is_leaf=callable)
    if any(x.dtype.kind not in "biu" for x in jax.tree.leaves(applied.counts)):
        raise TypeError(
            "Batch.reduce got a function in counts= that gives floats. Return bools or integers, "
            "or move it to sums=."
        )
    sums, squares = {"terms": applied.sums}, applied.squares
    if weights is not None:
        sums = {"terms": [weights * x for x in applied.sums], "weight": weights}
        squares = [weights**0.5 * x for x in applied.squares]
    sums, squares = if_valid((sums, squares))
    if bit_masks and weights is None and jnp.square in terms.sums:
        # A GPU then masks once, for the sum and for this.
        sums["terms"][terms.sums.index(jnp.square)] = jnp.square(if_valid(values))
    counts = {"terms": if_valid(applied.counts)}
    if usable:
        counts["skipped"] = all_of([~all_of(usable).astype(bool), *wanted])
    if earlier is not None:
        counts["skipped"] = earlier + jnp.astype(counts.get("skipped", False), earlier.dtype)
    if wanted:
        counts["valid"] = if_valid(wanted[0])
    return Operands(sums, counts, if_valid(applied.maxima, -np.inf), squares)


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


def is_finite(floats: Array) -> Array:
    """`isfinite`, by the exponent's bits, which takes a CPU fewer instructions."""
    exponent, of_infinity = _exponents(floats)
    return exponent != of_infinity


def _ones_if_finite(floats: Array) -> Array:
    """`is_finite` with no bool on the way. The GPU's kernel makes one comparison of it."""
    exponent, of_infinity = _exponents(floats)
    return -jnp.sign(exponent ^ of_infinity).astype(np.int32)


def _exponents(floats: Any) -> tuple[Array, np.ndarray]:
    bits = bits_of(floats.astype(np.float32) if floats.itemsize < 4 else floats)
    of_infinity = bits_of(np.array(np.inf, f"f{bits.itemsize}"))
    return bits & of_infinity, of_infinity


def all_of(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags)


def masked(mask: Array, tree: Any, otherwise: float) -> Any:
    """`where`, by bools or by words whose bits are all 1 or all 0."""

    def choose(x: Any) -> Array:
        if mask.dtype == bool:
            return namespace(mask, x).where(mask, x, np.array(otherwise, x.dtype))
        x = jnp.asarray(x)  # a NumPy float64 has more bits than JAX would keep
        other = np.array(otherwise, x.dtype)
        if x.dtype == bool:
            return x.astype(mask.dtype) & mask != 0
        if x.itemsize == 1:  # such as int4, which has no integer of its size
            return jnp.where(mask != 0, x, other)
        keep = mask.astype(bits_of(other).dtype)
        return ((bits_of(x) ^ bits_of(other)) & keep ^ bits_of(other)).view(x.dtype)

    return jax.tree.map(choose, tree)
