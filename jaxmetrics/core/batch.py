"""The observations that a metric sees, and their exact sums.

A `Batch` offers its values with the masks applied, which is all that a simple metric needs. For a
value of millions of elements that is too costly: if two reductions shared one masked array, XLA
would write that array to memory. So a batch also keeps the raw values and masks that it was made
from, and `reduce` applies the masks inside each pass. XLA discards the masked arrays if nothing
reads them. A batch that a metric changes or rebuilds has no raw form, and is taken as it is.

`terms` turns the functions that `reduce` is given into `Operands`, and `reductions` sums those.
Given codes, it first sums the axes along which they are constant, and then the rest by code. So a
`[batch, time, features]` value with a code for each token takes one plain pass, and only
`batch * time` partial results are grouped.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxmetrics.core.exact import Array, Count, Total, float_dtype, select
from jaxmetrics.core.reductions import (
    Operands,
    exact_sum,
    in_range,
    reduce_elementwise,
    reduce_groups,
)
from jaxmetrics.core.reductions.operands import Axes
from jaxmetrics.core.reductions.passes import FEW_GROUPS
from jaxmetrics.core.terms import Term, Terms, all_of, is_finite, masked, operands_of, shape_of

if TYPE_CHECKING:
    from jaxmetrics.core.membership import Membership

Codes = tuple[Array | Term, int]  # each observation's code, and how many there are


class Reduced(NamedTuple):
    """What `Batch.reduce` found. The sequences are in the order in which they were asked for."""

    count: Count  # type: ignore[assignment]
    weight: Total | None  # Σw, if there are sums
    sums: Sequence[Total]
    counts: Sequence[Count]
    maxima: Sequence[Array]
    norms: Sequence[Array] = ()


@dataclasses.dataclass
class Skipped:
    """The number of non-finite observations, which the first pass over a batch finds on its way."""

    count: Count | None = None
    earlier: Array | Count | None = None  # how many were left out before, and are not in `count`
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)

    @property
    def is_wanted(self) -> bool:
        # A count from an inner trace, such as a branch of `cond`, would leak out of it.
        return self.count is None and self.trace == get_opaque_trace_state()

    def offer(self, count: Count | None) -> None:
        if self.is_wanted:
            self.count = count

    def for_the_first_pass(self) -> Array | None:
        """Hands over `earlier`. That saves an accelerator a kernel, but would slow a CPU down."""
        if self.earlier is None or not self.is_wanted:
            return None
        zeros = functools.partial(jax.tree.map, jnp.zeros_like)
        handed_over, self.earlier = jax.lax.platform_dependent(
            self.earlier,
            exact_sum(self.earlier),
            cpu=lambda each, total: (zeros(each), total),
            default=lambda each, total: (each, zeros(total)),
        )
        return handed_over


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "valid", "weights", "_integers"],
    meta_fields=[],
)
@dataclasses.dataclass(frozen=True)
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
    # The integers that `values` are the floats of, if integers were fed to a plain `Metric`.
    _integers: Array | Count | None = dataclasses.field(default=None, repr=False, kw_only=True)

    if TYPE_CHECKING:  # not fields, since `replace` and `tree.map` must not pass these on
        _raw_values: Any = None  # before the masks were applied
        _raw_weights: Array | None = None
        _wanted: Sequence[Array] = ()  # all hold for an observation that is not masked
        _checked: Sequence[Array] = ()  # floats, all of which are finite for one that is usable
        _skipped: Skipped | None = None  # None in a batch that a metric has built
        _membership: "Membership | None" = None  # set in one of the batches of a `By`

    def __post_init__(self) -> None:
        vars(self).update(_raw_values=self.values, _raw_weights=self.weights, _wanted=[self.valid])
        vars(self).update(_checked=[], _skipped=None, _membership=None)

    def reduce(
        self,
        *,
        sums: Sequence[Term] = (),
        counts: Sequence[Term] = (),
        maxima: Sequence[Term] = (),
        norms: Sequence[Term] = (),
        scale: Array | None = None,
        by: Codes | None = None,
        given: Any = None,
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
            norms: Likewise, each for √Σ w f(x)², even if the squares are beyond a float's range.
            scale: A factor on the weights, which broadcasts against them.
            by: An integer code for each observation, and their number n. Each result is then an
                array with an element for each code from 0 to n - 1. The codes are an elementwise
                function of `values`, or an array. Give an array size 1 along the axes on which it
                is constant, since those are then reduced first, which is much faster.
            given: Scalars, such as a mean from an earlier pass, for the functions to use. Each
                then takes two arguments, as in `lambda x, mean: x - mean`. A function may also
                close over the scalars, but under `By` it then takes a pass for each group.

        Returns:
            A named tuple of `count`, `weight` (Σw, or None without `sums`), `sums`, `counts`,
            `maxima` and `norms`. Each sum is a `Total`, and each count a `Count`.
        """
        terms = Terms(list(sums), list(counts), list(maxima), list(norms))
        if self._membership and scale is None and self._membership.suits(terms, by, given):
            return self._membership.reduce(terms, by, given)
        batch = self
        if scale is not None:
            scale = jnp.broadcast_to(scale, shape_of(self._raw_values))
            weights = scale if self._raw_weights is None else scale * self._raw_weights
            batch = with_private(self, _raw_weights=weights)
        if given is not None:
            terms = jax.tree.map(lambda f: lambda x: f(x, given), terms, is_leaf=callable)
        if by is None:
            return reduced(batch, terms)
        codes, groups = by
        return reduced(batch, terms, codes(self._raw_values) if callable(codes) else codes, groups)

    def select(self, values: Callable[[Any], Any], where: Term | None = None) -> "Batch":
        """A batch for another metric, which `reduce` can still measure without a copy.

        Args:
            values: Picks its values from this batch's: a part, or an elementwise function.
            where: Says, from this batch's values, which of the valid observations it has.
        """
        if where is not None:
            return narrowed(self, values(self._raw_values), where(self._raw_values))
        selected = narrowed(self, values(self._raw_values))
        return self._membership.kept_by(selected, values) if self._membership else selected

    def integers(self) -> Array | Count:
        """The values as integers, for a metric that counts them.

        A plain `Metric` gets floats, which round above 2^24. This has the integers that were fed,
        wherever the metric has not changed the values. Those of 64 bits come as a `Count`.
        """
        values, fed = self.values, self._integers
        if isinstance(values, Count) or values.dtype.kind in "biu":
            return values
        if fed is not None and self._skipped is not None:
            return fed
        nearest = Count.nearest(values)
        still_whole = all(words.dtype.kind in "biu" for words in jax.tree.leaves(fed))
        if fed is None or fed.shape != values.shape or not still_whole:
            return nearest
        # Past one word a count is rounded twice, and so may be a float away from its value.
        slack = jnp.where(abs(values) >= 2.0**31, np.finfo(values.dtype).eps * abs(values), 0)
        return select(abs(Count.of(fed).rounded() - values) <= slack, Count.of(fed), nearest)

    def replace(self, **changes: Any) -> "Batch":
        """A copy with other `values`, `valid` or `weights`."""
        return dataclasses.replace(self, **changes)


def screened(
    values: Any,
    masks: Sequence[Array],
    weights: Array | None,
    integers: Any,
    skipped: Array | None = None,
) -> Batch:
    """The batch of raw values, masks and weights of one shape, without the non-finite ones."""
    checked = [x for x in jax.tree.leaves(values) if jnp.issubdtype(x.dtype, jnp.floating)]
    if weights is not None:
        masks, checked = [*masks, weights != 0], [*checked, weights]
    return _made_from(values, weights, list(masks), checked, Skipped(earlier=skipped), integers)


def narrowed(batch: Batch, values: Any, *wanted: Array) -> Batch:
    """A batch of other raw values, with more masks."""
    skipped = batch._skipped if batch._skipped and not wanted else Skipped()
    return _made_from(
        values, batch._raw_weights, [*batch._wanted, *wanted], batch._checked, skipped
    )


def _made_from(
    values: Any,
    weights: Array | None,
    wanted: Sequence[Array],
    checked: Sequence[Array],
    skipped: Skipped,
    integers: Any = None,
) -> Batch:
    valid = all_of([*map(is_finite, checked), *wanted] or [jnp.ones(shape_of(values), bool)])
    shown = valid.astype(float_dtype()) if weights is None else masked(valid, weights, 0)
    # These masked arrays are for metrics that read them. `reduce` reads the raw ones below.
    batch = Batch(masked(valid, values, 0), valid, shown, _integers=masked(valid, integers, 0))
    return with_private(
        batch,
        _raw_values=values,
        _raw_weights=weights,
        _wanted=wanted,
        _checked=checked,
        _skipped=skipped,
    )


def with_private(batch: Batch, **fields: Any) -> Batch:
    changed = copy.copy(batch)
    vars(changed).update(fields)
    return changed


def flattened(batch: Batch) -> Batch:
    """Several ticks' observations as one vector, oldest first."""
    return jax.tree.map(lambda x: x.reshape(-1), batch)


def skipped_in(batch: Batch) -> Count:
    """How many observations of a screened batch were not masked and not finite."""
    assert batch._skipped is not None
    if batch._skipped.count is None:
        batch.reduce()
    count, earlier = batch._skipped.count, batch._skipped.earlier
    assert count is not None
    return count if earlier is None else count + exact_sum(earlier)


def is_weighted(batch: Batch) -> bool:
    """Whether the weights may be other than 0 and 1."""
    return batch._raw_weights is not None


def is_one_of_many(batch: Batch) -> bool:
    """Whether `reduce` will serve all of a `By`'s groups at once."""
    return batch._membership is not None


def raw_values(batch: Batch) -> Any:
    """The values as they were prepared, masked or not; None if a metric has rebuilt the batch."""
    return batch._skipped and batch._raw_values


def reduced(batch: Batch, terms: Terms, codes: Array | None = None, groups: int = 0) -> Reduced:
    """Reduces what the functions in `terms` make of the valid observations, by code if given."""
    shape = shape_of(batch._raw_values)
    raw = {
        "values": batch._raw_values,
        "weights": batch._raw_weights if terms.sums or terms.squares else None,
        "wanted": batch._wanted,
        "checked": batch._checked,
        "earlier": None,
    }
    if codes is None and batch._wanted and batch._skipped:  # with no mask, `valid` would be wrong
        raw["earlier"] = batch._skipped.for_the_first_pass()
    skipped: Count | None
    if codes is None:
        found, skipped = _along(None, terms, raw)
    elif codes.size < math.prod(shape):
        codes = codes.reshape((1,) * (len(shape) - codes.ndim) + codes.shape)
        constant = tuple(axis for axis, size in enumerate(shape) if codes.shape[axis] < size)
        partial, skipped = _along(constant, terms, raw)
        codes = codes.squeeze(constant)
        partial = jax.tree.map(lambda x: jnp.broadcast_to(x, codes.shape), partial)
        found = reduce_groups(partial, codes, groups)
    else:
        operands = operands_of(terms, bit_masks=False, **raw)
        found, skipped = _by_element(batch, operands, codes.reshape(shape), groups)
    if batch._skipped:
        batch._skipped.offer(skipped)
    count, weight = found.counts["valid"], found.sums.get("weight")
    if weight is None and terms.sums:
        weight = count.as_total(math.prod(shape))
    norms = [squares.root() for squares in found.squares]
    return Reduced(count, weight, found.sums["terms"], found.counts["terms"], found.maxima, norms)


def _along(axes: Axes, terms: Terms, raw: dict[str, Any]) -> tuple[Operands, Count]:
    """Reduces along some axes, and counts the non-finite observations."""
    shape = shape_of(raw["values"])
    if any(terms) or raw["checked"] or raw["wanted"]:
        # Each back end shapes `raw` as it needs, calls its function on that, and reduces that.
        found = reduce_elementwise(
            lambda raw: operands_of(terms, bit_masks=False, **raw),
            raw,
            axes,
            for_gpu=lambda raw: operands_of(terms, bit_masks=True, **raw),
        )
    else:
        found = operands_of(terms, bit_masks=False, **raw)  # of which there are none to reduce
    skipped = found.counts.pop("skipped", Count.of(0))
    size = math.prod(shape if axes is None else (shape[axis] for axis in axes))
    found.counts.setdefault("valid", Count.of(size) - skipped)
    return found, exact_sum(skipped) if skipped.shape else skipped


def _by_element(
    batch: Batch, operands: Operands, codes: Array, groups: int
) -> tuple[Operands, Count | None]:
    """Reduces by a code for each element, and counts the non-finite ones."""
    counts = dict(operands.counts)
    skipped = counts.pop("skipped", jnp.zeros(codes.shape, bool))
    if groups <= FEW_GROUPS or not batch._checked:
        counts.setdefault("valid", ~skipped)
        return reduce_groups(operands._replace(counts=counts), codes, groups), None
    # The non-finite ones make one more group of the scatter, and so need no pass of their own.
    counts["valid"] = all_of(batch._wanted or [jnp.ones(codes.shape, bool)])
    codes = jnp.where(skipped, 0, in_range(codes, groups) + 1)
    found = reduce_groups(operands._replace(counts=counts), codes, groups + 1)
    in_first = jax.tree.map(lambda words: words[0], found.counts["valid"])
    return jax.tree.map(lambda x: x[1:], found), in_first
