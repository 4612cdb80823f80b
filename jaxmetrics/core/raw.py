"""How `Batch.reduce` measures a batch from its raw values and masks.

Every reduction has up to two stages. The first reduces the axes along which nothing tells groups
apart, which is all of them if there are no groups (`reduction`). The second reduces what is left by
its codes (`grouping`). So a `[batch, time, features]` value with a code for each token takes one
plain pass over its elements, and only `batch * time` partial results are grouped.

Under `By`, a metric runs inside a `vmap` over the groups, and asks for one group's sums. It gets
them from a reduction of all groups. That reduction is the same in each group, so `vmap` makes it
once.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.extend.core.primitives import all_gather_p

from jaxmetrics.core.exact import Array, Count, Total, namespace
from jaxmetrics.core.reductions.grouping import in_range, reduce_groups
from jaxmetrics.core.reductions.reduction import Operands, exact_sum, reduce_all

Term = Callable[..., Array]
Codes = tuple[Array | Term, int]  # each observation's code, and how many there are


class Reduced(NamedTuple):
    """What `Batch.reduce` found. The last three are in the order in which they were asked for."""

    count: Count  # type: ignore[assignment]
    weight: Total | None  # Σw, if there are sums
    sums: Sequence[Total]
    counts: Sequence[Count]
    maxima: Sequence[Array]


class Terms(NamedTuple):
    """What `Batch.reduce` was asked for."""

    sums: Sequence[Term]
    counts: Sequence[Term]
    maxima: Sequence[Term]


@dataclasses.dataclass
class Skipped:
    """The number of non-finite observations, which the first pass over a batch finds on its way."""

    count: Count | None = None
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)

    def offer(self, count: Count | None) -> None:
        # A count from an inner trace, such as a branch of `cond`, would leak out of it.
        if self.count is None and self.trace == get_opaque_trace_state():
            self.count = count


class Membership(NamedTuple):
    """The group that a batch stands for, inside a `vmap` over all groups."""

    codes: Array  # of all observations, with size 1 along the axes where they are constant
    groups: int
    code: Array
    axis_name: Hashable


@dataclasses.dataclass(frozen=True)
class Raw:
    """A batch before its masks were applied. All arrays have the observations' shape."""

    values: Any
    wanted: list[Array]  # all hold for an observation that is not masked
    usable: list[Array]  # all hold for one that is finite
    weights: Array | None
    skipped: Skipped = dataclasses.field(default_factory=Skipped)
    membership: Membership | None = None  # if set, only that group's observations are wanted

    def narrowed(self, *wanted: Array) -> "Raw":
        """The same observations with more masks, and with their group as one of the masks."""
        if self.membership is not None:
            codes, _, code, _ = self.membership
            wanted += (jnp.broadcast_to(codes == code, _shape(self.values)),)
        if not wanted:
            return self
        return Raw(self.values, [*self.wanted, *wanted], self.usable, self.weights)


def reduce_raw(
    raw: Raw, terms: Terms, scale: Array | None, by: Codes | None, given: Any
) -> Reduced:
    """`Batch.reduce`."""
    if given is not None:
        for term in jax.tree.leaves(terms, is_leaf=callable):
            _require_second_argument(term)
    if raw.membership and scale is None and _suit_all_groups(raw, terms, by, given):
        return _reduced_with_all_groups(raw, raw.membership, terms, by, given)
    raw = raw.narrowed()
    if scale is not None:
        weights = 1 if raw.weights is None else raw.weights
        raw = dataclasses.replace(
            raw, weights=jnp.broadcast_to(scale, _shape(raw.values)) * weights
        )
    if given is not None:
        terms = jax.tree.map(lambda term: lambda x: term(x, given), terms, is_leaf=callable)
    if by is None:
        return _reduced(raw, terms)
    return _reduced(raw, terms, by[0](raw.values) if callable(by[0]) else by[0], by[1])


def _require_second_argument(term: Term) -> None:
    try:
        signature = inspect.signature(term)
    except ValueError:  # some compiled functions have none
        return
    with contextlib.suppress(TypeError):
        # One with a default is the k of `lambda x, k=k`, which `given` would silently replace.
        *_, second = signature.bind("x", "given").arguments
        if signature.parameters[second].default is inspect.Parameter.empty:
            return
    raise TypeError(
        f"Batch.reduce got given=, and a function of {signature}. With given=, every function in "
        "sums, counts and maxima needs a second argument with no default, as in "
        "lambda x, mean: x - mean."
    )


def _reduced(raw: Raw, terms: Terms, codes: Array | None = None, groups: int = 0) -> Reduced:
    """Reduces the axes on which the codes are constant, or all, and then the rest by group."""
    shape = _shape(raw.values)
    arrays = raw.values, raw.weights if terms.sums else None, raw.wanted, raw.usable
    operands = functools.partial(_operands, terms)
    if codes is None:
        found = _along(None, math.prod(shape), raw, terms, arrays)
    else:
        codes = codes.reshape((1,) * (len(shape) - codes.ndim) + codes.shape)
        constant = tuple(axis for axis, size in enumerate(shape) if codes.shape[axis] < size)
        if constant:
            found = _along(constant, math.prod(shape) // codes.size, raw, terms, arrays)
            codes = codes.squeeze(constant)
            count = jax.tree.map(lambda x: jnp.broadcast_to(x, codes.shape), found.integers[-1])
        else:
            found = operands(arrays)
            count = all_of([*raw.usable, *raw.wanted] or [jnp.ones(shape, bool)])
        integers = [*found.integers[: len(terms.counts)], count]
        found = reduce_groups(found._replace(integers=integers), codes, groups)
    *counts, count = found.integers
    weight = None
    if terms.sums:
        weight = count.as_total(math.prod(shape)) if raw.weights is None else found.floats[-1]
    return Reduced(count, weight, found.floats[: len(terms.sums)], counts, found.maxima)


def _along(
    axes: tuple[int, ...] | None, size: int, raw: Raw, terms: Terms, arrays: Any
) -> Operands:
    """Reduces axes of `size` elements in all. The last integer counts the valid observations."""
    found = Operands()
    if any(terms) or raw.usable or raw.wanted:
        found = reduce_all(functools.partial(_operands, terms), arrays, axes)
    skipped = found.integers[len(terms.counts)] if raw.usable else Count.of(0)
    raw.skipped.offer(exact_sum(skipped) if skipped.shape else skipped)
    count = found.integers[-1] if raw.wanted else Count.of(size) - skipped
    return found._replace(integers=[*found.integers[: len(terms.counts)], count])


def _operands(terms: Terms, arrays: Any) -> Operands:
    """The terms, followed by any weights, and by any flags for skipped and for valid."""
    values, weights, wanted, usable = arrays

    def if_valid(term: Any, otherwise: float = 0) -> Any:
        for flags in (*usable, *wanted):
            term = masked(flags, term, otherwise)
        return term

    floats = [_applied(term, values) for term in terms.sums]
    if weights is not None:
        floats = [weights * term for term in floats] + [weights]
    integers = [if_valid(_applied(term, values)) for term in terms.counts]
    if any(x.dtype.kind not in "biu" for x in jax.tree.leaves(integers)):
        warnings.warn(
            "Batch.reduce got a function in counts= that gives floats, whose fractions are lost. "
            "Return bools or integers, or move it to sums=.",
            stacklevel=1,
        )
    integers += [all_of([~all_of(usable), *wanted])] if usable else []
    integers += [all_of([*usable, *wanted])] if wanted else []
    highest = [if_valid(_applied(term, values), -np.inf) for term in terms.maxima]
    return Operands([if_valid(term) for term in floats], integers, highest)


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


def _suit_all_groups(raw: Raw, terms: Terms, by: Codes | None, given: Any) -> bool:
    """Whether nothing but scalars in `given` can differ from one group to the next."""
    if any(np.ndim(x) for x in jax.tree.leaves(given)):
        return False
    if by is not None and (not callable(by[0]) or closes_over_arrays(by[0], raw.values)):
        return False
    arguments = (raw.values,) if given is None else (raw.values, given)
    return not closes_over_arrays(lambda *x: [f(*x) for each in terms for f in each], *arguments)


def closes_over_arrays(function: Callable[..., Any], *arguments: Any) -> bool:
    # A new function, since JAX would keep the user's one, and its tracers, in a cache.
    closed = jax.make_jaxpr(lambda *x: function(*x))(*arguments)
    return any(isinstance(constant, jax.core.Tracer) for constant in closed.consts)


def _reduced_with_all_groups(
    raw: Raw, membership: Membership, terms: Terms, by: Codes | None, given: Any
) -> Reduced:
    codes, groups, code, _ = membership
    values = raw.values
    if given is not None:  # each observation gets those of its own group
        of_all = jax.tree.map(lambda x: _of_all_groups(jnp.asarray(x), membership), given)
        beside = jax.tree.map(lambda x: jnp.broadcast_to(x[codes], _shape(values)), of_all)
        raw = dataclasses.replace(raw, values=(values, beside))
        terms = jax.tree.map(lambda term: lambda x: term(*x), terms, is_leaf=callable)
    if by is None:
        return jax.tree.map(lambda x: x[code], _reduced(raw, terms, codes, groups))
    inner, size = in_range(by[0](values), by[1]), by[1]
    cells = jnp.where(inner < size, codes * size + inner, -1)
    found = _reduced(raw, terms, cells, groups * size)
    return jax.tree.map(lambda x: x.reshape(groups, size)[code], found)


def _of_all_groups(x: Array, membership: Membership) -> Array:
    """Not by `lax.all_gather`, which fails on a `vmap`'s axis inside `shard_map`."""
    return all_gather_p.bind(
        x,
        axis_name=(membership.axis_name,),
        axis_size=membership.groups,
        axis_index_groups=None,
        all_gather_dimension=0,
        tiled=False,
    )


def _shape(values: Any) -> tuple[int, ...]:
    return np.shape(jax.tree.leaves(values)[0])


def all_of(flags: Sequence[Array]) -> Array:
    return functools.reduce(operator.and_, flags)


def masked(flags: Array, tree: Any, otherwise: float) -> Any:
    def choose(x: Array) -> Array:
        return namespace(flags, x).where(flags, x, np.array(otherwise, x.dtype))

    return jax.tree.map(choose, tree)
