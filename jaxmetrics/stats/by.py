"""A metric kept apart for each group.

The state is the inner metric's, with a leading axis of groups. A scalar code, such as the number of
a layer, updates just its own row. Otherwise the inner metric runs under a `vmap` over the groups,
in which `Batch.reduce` measures them all in one pass (see `core/membership.py`).
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch, flattened, raw_values
from jaxmetrics.core.exact import Array, Count, Total, select
from jaxmetrics.core.membership import map_groups
from jaxmetrics.core.metric import Metric, State, is_ours
from jaxmetrics.core.protocol import Prepared, Unordered, Wrapper, is_measured
from jaxmetrics.results.kinds import Result, ResultType, Table, as_array
from jaxmetrics.stats.bins import checked_names, flat_index
from jaxmetrics.stats.simple import require_integers

_MOST_CURVES_OF_A_GROUP = 64
_SMALL_STATE = 2**14  # elements, which cost less to rewrite than to write a row of in place


@struct.dataclass
class _Coded:
    """The inner metric's observations, each with its group."""

    observed: Any
    codes: Array
    outside: Array  # NaN where the code was out of range, so that it counts as non-finite
    constant: tuple[bool, ...] = struct.field(pytree_node=False)  # for each axis of one tick


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class By(Wrapper):
    """Keeps a separate result for each group of observations, such as each data source.

    Log an integer code beside the value, which says to which group each observation belongs. A code
    that is out of range is skipped, and counted as non-finite.

    >>> metrics = jm.Metrics({"loss": jm.By("source", jm.Mean(), ("web", "code"))})
    >>> values = {"loss": jnp.array([1.0, 3.0, 8.0]), "source": jnp.array([0, 0, 1])}
    >>> jm.summarize(metrics.update(values))
    {'loss': {'code': 8.0, 'web': 2.0}}

    Attributes:
        source: The name of the codes. Like all names, it is looked up in the dict in which the
            metric is declared. The codes line up with the first axes of the observations, and an
            axis of size 1 repeats. So for `[batch, time]` values, `[batch]` codes group by row, and
            `[1, time]` codes by position.
        metric: What to measure. It reads the value under this key, unless it names sources of its
            own.
        groups: The names of the groups, which gives each its own key. Or their number, which gives
            results with an axis of groups, after the metric's `shape`.
    """

    source: keys.Key
    metric: Metric
    groups: int | Sequence[str]

    on_host = False

    def __post_init__(self) -> None:
        super().__post_init__()
        groups = self.groups
        if isinstance(groups, numbers.Integral) and int(groups) >= 1:
            groups = int(groups)
        else:
            groups = checked_names(self, "groups", groups, "their number, or ")
        if hasattr(self.source, "shape") and np.ndim(self.source):
            raise TypeError(
                "By got an array as its source, which is the name of the codes. Pass a name, as in "
                "By('layer', Mean(), 12), and log the codes under that name, beside the values."
            )
        vars(self).update(source=keys.as_key(self.source), groups=groups)

    @property
    def sources(self) -> tuple[Any, ...]:  # type: ignore[override]
        return *(self.inner.sources or (None,)), self.source

    @property
    def masking(self) -> Any:  # type: ignore[override]
        masking = self.inner.masking
        each = (masking,) * (len(self.sources) - 1) if isinstance(masking, str) else masking
        return *each, "observations"

    flat = property(lambda self: self.inner.flat)

    def canonical(self) -> "By":
        return By("group", self.inner.canonical(), self.groups)

    def prepare(self, *values: Array) -> _Coded:
        *given, codes = values
        require_integers(codes, " to name the groups")
        observed = self.inner.prepare(*given)
        shape = jax.tree.leaves(observed)[0].shape
        outer = shape[:-1] if _has_rows(observed) else shape
        fits = all(size in (1, full) for size, full in zip(codes.shape, outer, strict=False))
        if codes.ndim > len(outer) or not fits:
            raise ValueError(
                f"its codes have shape {codes.shape}, but its observations {outer}. Give the codes "
                "that shape, or a leading part of it. To group along a later axis, put axes of "
                "size 1 before it, as in positions[None, :]."
            )
        codes = codes.reshape(codes.shape + (1,) * (len(shape) - codes.ndim))
        index, outside = flat_index([codes], [self._count])
        constant = tuple(size == 1 for size in codes.shape[: len(shape) - len(self.shape)])
        index, outside = (jnp.broadcast_to(x, shape) for x in (index, outside))
        return _Coded(observed, index, outside, constant)

    def init(self) -> State:
        return jax.vmap(self.inner.init, axis_size=self._count)()

    def update(self, state: State, batch: Batch) -> State:
        return self._advanced(state, batch, over_time=False)

    def extend(self, state: State, batch: Batch) -> State:
        return self._advanced(state, batch, over_time=True)

    def merge(self, a: State, b: State) -> State:
        return jax.vmap(self.inner.merge)(a, b)

    def then(self, earlier: State, later: State) -> State:
        return jax.vmap(self.inner.then)(earlier, later)

    def split(self, state: State, n: int) -> State:
        return jax.vmap(lambda group: self.inner.split(group, n), out_axes=1)(state)

    def compute(self, state: State) -> Any:
        results = jax.vmap(self.inner.compute)(state)
        if isinstance(self.groups, int):
            is_few = len(self.shape) > 0 and math.prod(self.shape) <= _MOST_CURVES_OF_A_GROUP
            return jax.tree.map(_as_curves, results, is_leaf=_is_whole) if is_few else results
        return {name: _at(results, code) for code, name in enumerate(self.groups)}

    @property
    def _count(self) -> int:
        return self.groups if isinstance(self.groups, int) else len(self.groups)

    def _advanced(self, state: State, batch: Batch, over_time: bool) -> State:
        advance = self.inner.extend if over_time else self.inner.update
        observed, codes = batch.select(lambda x: x.observed), _compact_codes(batch, over_time)
        if codes.size > 1:
            return map_groups(advance, state, observed, codes, self._count)
        code = codes.reshape(())
        if is_measured(self.inner) and sum(x.size for x in jax.tree.leaves(state)) <= _SMALL_STATE:
            measured = self.inner.measure(flattened(observed) if self.flat else observed)
            merged = jax.vmap(self.inner.merge, in_axes=(0, None))(state, measured)
            return jax.vmap(select)(np.arange(self._count) == code, merged, state)
        # The barrier has the whole row computed before any of it is overwritten in place.
        row = jax.lax.optimization_barrier(advance(_at(state, code), observed))
        innermost = unwrapped(self.metric)
        if not isinstance(innermost, Unordered):  # the other groups have a tick with no data
            shape = batch.valid.shape
            if is_ours(innermost):  # a user's metric may rely on the shape that it is fed
                shape = shape[:over_time] + (1,) * (len(shape) - over_time)
            nothing = jax.tree.map(lambda x: jnp.zeros(shape, x.dtype), observed)
            state = jax.vmap(advance, in_axes=(0, None))(state, nothing)
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=code, axis=0)
        return jax.tree.map(write, state, row)


@struct.dataclass
class _Curves(ResultType):
    """A few numbers for each group, such as one for each head. They never become a picture."""

    values: Array | Count | Total

    def _array(self, axis: int, exact: bool) -> Array:
        return as_array(self.values, axis, exact)

    def _results(self, values: list[np.ndarray], axis: int) -> list[Result]:
        return [Result(each, "array") for each in values]


def _is_whole(part: Any) -> bool:
    return isinstance(part, Count | Total | ResultType | Table)


def _as_curves(part: Any) -> Any:
    return part if isinstance(part, ResultType | Table) else _Curves(part)


def _has_rows(observed: Any) -> bool:
    nodes = jax.tree.leaves(observed, lambda node: isinstance(node, Prepared))
    return any(isinstance(node, Prepared) and node.rows for node in nodes)


def unwrapped(metric: Metric) -> Metric:
    """The metric inside any built-in wrappers, none of which has a state of its own."""
    while isinstance(metric, Wrapper) and is_ours(metric):
        metric = vars(metric)["metric"]
    return metric


def _compact_codes(batch: Batch, over_time: bool) -> Array:
    """The codes, with size 1 along the axes on which they are known to be constant."""
    coded = raw_values(batch)
    if coded is None:  # masked codes are 0 by now, so none can stand for its neighbours
        return batch.values.codes
    rank = batch.valid.ndim - over_time
    constant = coded.constant
    if rank < len(constant):  # the observations were made a vector
        constant = (all(constant),) * rank
    return coded.codes[(..., *(slice(1 if each else None) for each in constant))]


def _at(tree: Any, code: Any) -> Any:
    return jax.tree.map(lambda array: array[code], tree)
