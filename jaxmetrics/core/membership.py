"""How one reduction serves all the groups of a `By`.

There a metric runs inside a `vmap` over the groups, and asks for one group's sums. It gets them
from a reduction of all groups. That reduction is the same in each group, so `vmap` makes it once.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import all_gather_p

from jaxmetrics.core.batch import (
    Batch,
    Codes,
    Reduced,
    Skipped,
    narrowed,
    reduced,
    with_private,
)
from jaxmetrics.core.exact import Array, Count
from jaxmetrics.core.reductions import in_range
from jaxmetrics.core.terms import Terms, shape_of


def map_groups(
    advance: Callable[[Any, Batch], Any], states: Any, batch: Batch, codes: Array, groups: int
) -> Any:
    """`vmap` of `advance` over the groups' states, each with a batch of its own observations."""
    axis_name, values = object(), batch._raw_values

    def one_group(state: Any, code: jax.Array) -> tuple[Any, Count | None]:
        skipped = Skipped()
        everyone = with_private(batch, _skipped=skipped)
        own = narrowed(batch, values, jnp.broadcast_to(codes == code, shape_of(values)))
        own = with_private(own, _membership=Membership(everyone, codes, groups, code, axis_name))
        return advance(state, own), skipped.count

    mapped = jax.vmap(one_group, out_axes=(0, None), axis_name=axis_name)
    states, skipped = mapped(states, jnp.asarray(np.arange(groups, dtype=np.int32)))
    if batch._skipped:
        batch._skipped.offer(skipped)
    return states


class Membership(NamedTuple):
    """The group that a batch stands for, inside a `vmap` over all groups."""

    everyone: Batch
    codes: Array  # with size 1 along the axes where they are constant
    groups: int
    code: jax.Array
    axis_name: Hashable

    def suits(self, terms: Terms, by: Codes | None, given: Any) -> bool:
        """Whether nothing but scalars in `given` can differ from one group to the next."""
        values = self.everyone._raw_values
        if any(np.ndim(x) for x in jax.tree.leaves(given)):
            return False
        if by is not None and (not callable(by[0]) or _closes_over_arrays(by[0], values)):
            return False
        arguments = (values,) if given is None else (values, given)
        functions = jax.tree.leaves(terms, is_leaf=callable)
        return not _closes_over_arrays(lambda *x: [f(*x) for f in functions], *arguments)

    def reduce(self, terms: Terms, by: Codes | None, given: Any) -> Reduced:
        """This group's part of `Batch.reduce` for all."""
        batch, values = self.everyone, self.everyone._raw_values
        if given is not None:  # each observation gets those of its own group
            own = jax.tree.map(lambda x: self._of_all(jnp.asarray(x))[self.codes], given)
            beside = jax.tree.map(lambda x: jnp.broadcast_to(x, shape_of(values)), own)
            batch = with_private(batch, _raw_values=(values, beside))
            terms = jax.tree.map(lambda f: lambda both: f(*both), terms, is_leaf=callable)
        if by is None:
            found = reduced(batch, terms, self.codes, self.groups)
            return jax.tree.map(lambda x: x[self.code], found)
        inner_code, size = by
        assert callable(inner_code)
        inner = in_range(inner_code(values), size)
        cells = jnp.where(inner < size, self.codes * size + inner, -1)
        found = reduced(batch, terms, cells, self.groups * size)
        return jax.tree.map(lambda x: x.reshape(self.groups, size)[self.code], found)

    def kept_by(self, selected: Batch, pick: Callable[[Any], Any]) -> Batch:
        """A batch that `pick` has selected stays a member, unless that may differ by group."""
        if _closes_over_arrays(pick, self.everyone._raw_values):
            return selected
        everyone = with_private(self.everyone, _raw_values=selected._raw_values)
        return with_private(selected, _membership=self._replace(everyone=everyone))

    def _of_all(self, x: jax.Array) -> jax.Array:
        """Not by `lax.all_gather`, which fails on a `vmap`'s axis inside `shard_map`."""
        return all_gather_p.bind(
            x,
            axis_name=(self.axis_name,),
            axis_size=self.groups,
            axis_index_groups=None,
            all_gather_dimension=0,
            tiled=False,
        )


def _closes_over_arrays(function: Callable[..., Any], *arguments: Any) -> bool:
    # A new function, since JAX would keep the user's one, and its tracers, in a cache.
    closed = jax.make_jaxpr(lambda *x: function(*x))(*arguments)
    return any(isinstance(constant, jax.core.Tracer) for constant in closed.consts)
