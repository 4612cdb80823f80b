"""The stacked state of all keys that share a recipe.

A step may log hundreds of keys, one call each. If every call updated its own row, the step would
compile to hundreds of kernels. So while tracing, a group remembers its latest updates, and redoes
them together with the new one as a single stacked update. The earlier results are then unused, and
JAX discards them. Every state on the way is complete, so the user may read any of them.

To redo all earlier updates at every call would take time in n². Long stretches of updates are
therefore joined only when they are equally long, or when all the declared keys have been fed.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmetrics.core.axes import sharded_like
from jaxmetrics.core.protocol import is_measured
from jaxmetrics.engine import kernels, rows
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.layout import Layout
from jaxmetrics.engine.packing import WORDS, Arrays
from jaxmetrics.engine.recipe import Recipe

_CHEAP_BYTES = 4096  # of one key's state and value together
MOST_STACKED = 2**14  # elements of a value; a larger one is reduced where it lies
_SHORT_STRETCH = 31  # keys, which are few enough to redo at every call


class _Stretch(NamedTuple):
    """Traced updates in a row that fed different keys, and the group before the first of them."""

    start: "Group"
    feeds: dict[str, Feed]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["arrays"],
    meta_fields=["layout"],
    drop_fields=["recent"],
)
@dataclasses.dataclass(frozen=True)
class Group:
    """Arrays shaped `[*leading, keys, *shape, ...]`, and what their rows mean.

    Attributes:
        recent: The traced updates that led to `arrays`, oldest first. It is no part of the pytree,
            so it is forgotten wherever the group crosses into or out of a trace.
    """

    arrays: Arrays
    layout: Layout
    recent: tuple[_Stretch, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @classmethod
    def empty(cls, layout: Layout, beside: "Group | None" = None) -> "Group":
        """A group with no data, placed like `beside`."""
        if beside is None:
            return cls(kernels.empty(layout.recipe, layout.size), layout)
        leading, words = len(beside.batch_shape), beside.arrays[WORDS]
        return cls(kernels.empty_beside(layout.recipe, layout.size, leading, words), layout)

    @property
    def recipe(self) -> Recipe:
        return self.layout.recipe

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.arrays[WORDS])[: -2 - len(self.recipe.metric.shape)]

    def reshaped(self, batch_shape: tuple[int, ...]) -> "Group":
        """The group with leading axes of size 1 added or removed."""
        if batch_shape == self.batch_shape:
            return self
        rank = len(self.batch_shape)
        arrays = jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[rank:]), self.arrays)
        return Group(arrays, self.layout)

    def arranged(self, layout: Layout) -> "Group":
        """The group with its rows moved to where `layout` has them, and new keys empty."""
        if layout is self.layout:
            return self
        old, past_the_end = self.layout.rows, self.layout.size
        index = np.array([old.get(key, past_the_end) for key in layout.rows], np.int32)
        arrays = rows.rearrange(self.recipe, len(self.batch_shape), self.arrays, index)
        return Group(arrays, layout, self.recent)

    def updated(self, feeds: dict[str, Feed], over_time: bool) -> "Group":
        """The group after one tick for the given keys, or after several if `over_time`."""
        self._check_uncut(next(iter(feeds)))
        if over_time:
            return self._advanced(feeds, over_time)
        # With no recent updates to join, all of this comes to `self._advanced(feeds, over_time)`.
        recent, last = list(self.recent), _Stretch(self, feeds)
        all_fed = bool(recent) and self._is_fed_by([*recent, last])
        while recent and (all_fed or len(recent[-1].feeds) <= max(_SHORT_STRETCH, len(last.feeds))):
            start, earlier = recent.pop()
            if earlier.keys().isdisjoint(last.feeds) and self._are_cheap(earlier | last.feeds):
                last = _Stretch(start, earlier | last.feeds)
            else:
                recent, all_fed = [], False
        padded = last.start is not self and not all_fed
        group = last.start.arranged(self.layout)._advanced(last.feeds, over_time, padded)
        if not isinstance(group.arrays[WORDS], jax.core.Tracer):
            return group
        return Group(group.arrays, self.layout, (*recent, last))

    def followed(self, keys: Sequence[str], later: Arrays) -> "Group":
        """The group after ticks that were measured apart, with a row for each of these keys."""
        self._check_uncut(keys[0])
        targets = np.array([self.layout.rows[key] for key in keys], np.int32)
        earlier = rows.take(self.reshaped(()).arrays, targets)
        return self._replaced([(targets, kernels.then(self.recipe, earlier, later))])

    def _check_uncut(self, key: str) -> None:
        stored = (self.layout.size, *self.recipe.metric.shape)
        if self.arrays[WORDS].shape[-1 - len(stored) : -1] != stored:
            raise ValueError(
                f"The state of {key!r} was cut along an axis that it does not have. "
                "Call split(n) before pmap or shard_map; under vmap, pass in_axes=None for it."
            )

    def _is_fed_by(self, stretches: list[_Stretch]) -> bool:
        """Whether they have as many feeds as there were keys before them, so no more can follow."""
        fed = sum(len(each.feeds) for each in stretches)
        return fed == stretches[0].start.layout.size == self.layout.size

    def _advanced(
        self, feeds: Mapping[str, Feed], over_time: bool, padded: bool = False
    ) -> "Group":
        alike = collections.defaultdict(list)
        for key in sorted(feeds, key=self.layout.rows.__getitem__):
            feed = feeds[key]
            can_stack = feed.size <= MOST_STACKED or self.recipe.protocol.flat
            alike[feed.signature if can_stack else key].append((self.layout.rows[key], feed))
        stacks = []
        for members in alike.values():
            if padded:  # to a power of two, so that a growing stretch traces only a few sizes
                members += members[-1:] * (2 ** (len(members) - 1).bit_length() - len(members))
            numbers, stackable = zip(*members, strict=True)
            stacks.append((np.array(numbers, np.int32), stackable))
        recipe, arrays = self.recipe, self.reshaped(()).arrays
        if len(stacks) > 1 and is_measured(recipe.metric):  # so that the merge compiles only once
            keys = [self.layout.entries[row].key for index, _ in stacks for row in index]
            parts = [kernels.measure_apart(recipe, over_time, stackable) for _, stackable in stacks]
            return self.followed(keys, rows.joined(rows.apart(parts)))
        new = []
        for index, stackable in stacks:
            old = rows.take(arrays, index)
            new.append((index, kernels.advance(recipe, over_time, old, stackable)))
        return self._replaced(new)

    def _replaced(self, new: Sequence[tuple[np.ndarray, Arrays]]) -> "Group":
        arrays = rows.replaced(self.reshaped(()).arrays, new)
        arrays = Group(arrays, self.layout).reshaped(self.batch_shape).arrays
        return Group(sharded_like(arrays, self.arrays) if self.batch_shape else arrays, self.layout)

    def _are_cheap(self, feeds: Mapping[str, Feed]) -> bool:
        """Whether it would not matter if repeated updates of these keys were really run twice."""
        size = self.recipe.bytes_per_key + 4 * max(feed.size for feed in feeds.values())
        forms = {feed.form for feed in feeds.values()}
        behaviours = (self.recipe.behaviour(form, over_time=False) for form in forms)
        return size <= _CHEAP_BYTES and not any(each.has_effects for each in behaviours)
