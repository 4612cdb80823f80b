"""The observations that a metric sees, and their exact sums."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend.core import get_opaque_trace_state

from jaxmetrics.core.exact import Array, Count, Total, float_dtype, namespace
from jaxmetrics.core.reduction import Operands, reduce_all
from jaxmetrics.core.segments import reduce_segments

Term = Callable[[Any], Array]

_EXPONENT = 0x7F800000


class Reduced(NamedTuple):
    """What `Batch.reduce` found. The last three are in the order in which they were asked for."""

    count: Count  # type: ignore[assignment]
    weight: Total | None  # Σw, if there are sums
    sums: Sequence[Total]
    counts: Sequence[Count]
    maxima: Sequence[Array]


@dataclasses.dataclass
class _Origin:
    """What a batch was screened from.

    Reducing these, and not the batch's fields, lets XLA screen inside each pass. A screened array
    or a joined mask that two passes shared would be stored.
    """

    values: Any
    wanted: list[Array]  # all hold for an observation that is not masked
    usable: list[Array]  # all hold for one that is finite
    weights: Array | None
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    skipped: Count | None = None  # found on the way by the first pass


@struct.dataclass
class Batch:
    """One key's observations: vectors in `update`, `[time, observations]` in `extend`.

    An `InputMetric` with `flat = False` gets them in their own shape instead.

    Attributes:
        values: Finite, and 0 where not valid. In JAX's default float, or as `prepare` made them.
        valid: False for observations that were masked or not finite.
        weights: 1 unless the value was `Weighted`, and 0 where not valid.
    """

    values: Any
    valid: Array
    weights: Array

    def reduce(
        self,
        *,
        sums: Sequence[Term] = (),
        counts: Sequence[Term] = (),
        maxima: Sequence[Term] = (),
        scale: Array | None = None,
        by: tuple[Array, int] | None = None,
    ) -> Reduced:
        """Exact statistics of the valid observations, without a copy of them.

        >>> batch = jm.Batch(jnp.array([3.0, 0.0]), jnp.array([True, False]), jnp.array([2.0, 0.0]))
        >>> found = batch.reduce(sums=[jnp.square], maxima=[jnp.negative])
        >>> float(found.sums[0]), float(found.weight), int(found.count), float(found.maxima[0])
        (18.0, 2.0, 1, -3.0)

        Args:
            sums: Elementwise functions f of `values`, each for the weighted sum Σ w f(x).
            counts: Likewise, each giving bools or integers, for their sum without weights.
            maxima: Likewise, each for its largest float, which is -inf with no data.
            scale: A factor on the weights, which broadcasts against them.
            by: An integer code for each observation, and their number n. Each result is then an
                array with an element for each code from 0 to n - 1.

        Returns:
            A named tuple of `count`, `weight` (Σw, or None without `sums`), `sums`, `counts` and
            `maxima`. Each sum is a `Total`, and each count a `Count`.
        """
        origin = _origin(self)
        weights, size = origin.weights if sums else None, np.size(self.valid)
        if scale is not None:
            weights = jnp.broadcast_to(scale, self.valid.shape) * (
                1 if weights is None else weights
            )

        def operands(arrays: Any) -> Operands:
            values, weights, wanted, usable = arrays

            def if_valid(term: Any, otherwise: float = 0) -> Any:
                for flags in (*usable, *wanted):
                    term = _where(flags, term, otherwise)
                return term

            floats = [term(values) for term in sums]
            if weights is not None:
                floats = [weights * term for term in floats] + [weights]
            integers = [if_valid(term(values)) for term in counts]
            integers += [_all([~_all(usable), *wanted])] if usable else []
            integers += [_all([*usable, *wanted])] if wanted else []
            highest = [if_valid(term(values), -np.inf) for term in maxima]
            return Operands([if_valid(term) for term in floats], integers, highest)

        arrays, found = (origin.values, weights, origin.wanted, origin.usable), Operands()
        if by is not None:  # a segment's size is not known, so a mask has it counted
            everywhere = jnp.ones(self.valid.shape, bool)
            arrays = origin.values, weights, origin.wanted or [everywhere], origin.usable
            found = reduce_segments(operands(arrays), *by)
            count = found.integers[-1]
        else:
            if sums or counts or maxima or origin.usable or origin.wanted:
                found = reduce_all(operands, arrays)
            skipped = found.integers[len(counts)] if origin.usable else Count.of(0)
            if origin.skipped is None and origin.trace == get_opaque_trace_state():
                origin.skipped = skipped  # but not from an inner trace, out of which it would leak
            count = found.integers[-1] if origin.wanted else Count.of(size) - skipped
        weight = None
        if sums:
            weight = count.as_total(size) if weights is None else found.floats[-1]
        totals, tallies = found.floats[: len(sums)], found.integers[: len(counts)]
        return Reduced(count, weight, totals, tallies, found.maxima)

    def select(self, values: Callable[[Any], Any], where: Term | None = None) -> "Batch":
        """A batch for another metric, which `reduce` can still measure without a copy.

        Args:
            values: Picks its values from this batch's: a part, or an elementwise function.
            where: Says, from this batch's values, which of the valid observations it has.
        """
        origin = _origin(self)
        wanted = [] if where is None else [where(origin.values)]
        valid, chosen = _all([self.valid, *wanted]), values(origin.values)
        part = Batch(_where(valid, chosen, 0), valid, _where(valid, self.weights, 0))
        vars(part)["origin"] = _Origin(
            chosen, origin.wanted + wanted, origin.usable, origin.weights
        )
        return part

    def integers(self) -> Array | Count:
        """The values as integers, for a metric that counts them.

        A plain `Metric` gets floats, which round above 2^24. As long as it has the batch that it
        was given, this has the integers that were fed; 64-bit ones come as a `Count`.
        """
        exact = vars(self).get("exact", self.values)
        is_whole = isinstance(exact, Count) or exact.dtype.kind in "biu"
        return exact if is_whole else Count.nearest(exact)


def screened(values: Any, masks: Sequence[Array], weights: Array | None, exact: Any) -> Batch:
    """The batch of values, masks and weights of one shape, with `exact` integers for the floats."""
    leaves = jax.tree.leaves(values)
    usable = [_is_finite(leaf) for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
    wanted = list(masks)
    if weights is not None:
        wanted.append(weights != 0)
        usable.append(_is_finite(weights))
    valid = _all([*usable, *wanted]) if usable or wanted else jnp.ones(leaves[0].shape, bool)
    kept = valid.astype(float_dtype()) if weights is None else _where(valid, weights, 0)
    batch = Batch(_where(valid, values, 0), valid, kept)
    # Not fields, so that a batch which a metric changes or rebuilds is taken at its word.
    vars(batch)["origin"] = _Origin(values, wanted, usable, weights)
    return with_integers(batch, _where(valid, exact, 0))


def with_integers(batch: Batch, exact: Any) -> Batch:
    if exact is not None:
        vars(batch)["exact"] = exact
    return batch


def apart_from_integers(batch: Batch) -> tuple[Batch, Any]:
    """The inverse of `with_integers`, as a pytree."""
    return batch, vars(batch).get("exact")


def flattened(batch: Batch) -> Batch:
    """Several ticks' observations as one vector, oldest first."""
    return with_integers(*jax.tree.map(lambda x: x.reshape(-1), apart_from_integers(batch)))


def skipped_in(batch: Batch) -> Count:
    """How many observations of a screened batch were not masked and not finite."""
    origin = vars(batch)["origin"]
    if origin.skipped is None:
        batch.reduce()
    return origin.skipped


def _origin(batch: Batch) -> _Origin:
    return vars(batch).get("origin") or _Origin(batch.values, [batch.valid], [], batch.weights)


def _all(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags)


def _where(flags: Array, tree: Any, otherwise: float) -> Any:
    def choose(x: Array) -> Array:
        return namespace(flags, x).where(flags, x, np.array(otherwise, x.dtype))

    return jax.tree.map(choose, tree)


def _is_finite(x: Array) -> Array:
    """`isfinite`, by the exponent's bits, which takes a CPU fewer instructions."""
    if x.dtype != np.float32 or x.size == 1:
        return jnp.isfinite(x)
    return jax.lax.bitcast_convert_type(x, np.int32) & _EXPONENT != _EXPONENT
