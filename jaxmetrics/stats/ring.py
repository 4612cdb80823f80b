"""A ring of the newest valid observations, each stamped with its tick."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmetrics.core.axes import varying_like
from jaxmetrics.core.exact import Array, Count, float_dtype, select

_WORD = 32
_SMALL_RING = 128  # rewriting this many slots costs less than a scatter
_FEW_WORDS = 64  # comparing with each of this many costs less than a binary search


class Ring(NamedTuple):
    values: Array  # -inf marks an empty slot; a NaN would stop jax_debug_nans
    stamps: Count
    head: Array  # the next slot to write, which holds the oldest value once the ring is full
    ticks: Count
    seen: Count

    @classmethod
    def empty(cls, size: int) -> "Ring":
        values = jnp.full(size, -jnp.inf, float_dtype())
        return cls(values, Count.zero((size,)), jnp.int32(0), Count.zero(), Count.zero())

    @property
    def filled(self) -> Array:
        return jnp.sum(jnp.isfinite(self.values), dtype=jnp.int32)

    def oldest_first(self) -> Array:
        """The values in order, followed by NaN for the empty slots."""
        values = jnp.roll(self.values, self.filled - self.head)
        return jnp.where(jnp.isinf(values), jnp.nan, values)

    def pushed(self, values: Array, valid: Array) -> "Ring":
        """The ring after the valid ones of `[ticks, observations]` values."""
        ticks, width = valid.shape
        small = self.values.size <= max(valid.size, _SMALL_RING)
        write = self._write_every_slot if small else self._write_some_slots
        values, stamps, added = write(values.reshape(-1), valid.reshape(-1), width)
        return Ring(
            values,
            stamps,
            self._head_after(added),
            self.ticks + Count.of(jnp.uint32(ticks)),
            self.seen + Count.of(added),
        )

    def merged(self, other: "Ring") -> "Ring":
        """The newest values of two rings by age in ticks. At equal age, `other` is newer."""
        size = self.values.size
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), self._aged(), other._aged())
        values, age = both
        # Inverted ages sort oldest first, and a stable sort keeps the order within one age.
        high, low, values = jax.lax.sort((~age.high, ~age.low, values), num_keys=2, is_stable=True)
        ticks = select(self.ticks < other.ticks, other.ticks, self.ticks)
        stamps = ticks - Count(~low[size:], ~high[size:])
        return Ring(values[size:], stamps, jnp.int32(0), ticks, self.seen + other.seen)

    def _aged(self) -> tuple[Array, Count]:
        """Values and their ages in ticks, oldest first. Empty slots are older than any value."""
        oldest = Count.of(jnp.int32(-1))
        age = select(jnp.isinf(self.values), oldest, self.ticks - self.stamps)
        return jax.tree.map(lambda array: jnp.roll(array, -self.head), (self.values, age))

    def _head_after(self, added: Array) -> Array:
        size = jnp.int32(self.values.size)
        return jax.lax.rem(self.head + jax.lax.rem(added, size), size)

    def _stamps(self, positions: Array, width: int, observations: int) -> Count:
        if width == observations:
            return self.ticks
        return self.ticks + Count.of(jax.lax.div(positions, jnp.int32(width)).astype(jnp.uint32))

    def _write_every_slot(
        self, values: Array, valid: Array, width: int
    ) -> tuple[Array, Count, Array]:
        """Each slot looks up the observation that lands in it: best for large batches."""
        size = self.values.size
        # Under a `vmap` over an Explicit mesh axis, JAX will not index what all lanes share.
        values, valid = varying_like((values, valid), self.head)
        words, ends = _pack(valid)
        added = ends[-1]
        behind = self._head_after(added) - 1 - jnp.arange(size, dtype=jnp.int32)
        rank = added - 1 - jnp.where(behind < 0, behind + size, behind)
        positions = _find(words, ends, rank) if valid.size > 1 else jnp.zeros_like(rank)
        new = _nearest(values, positions), self._stamps(positions, width, valid.size)
        values, stamps = select(rank >= 0, new, (self.values, self.stamps))
        return values, stamps, added

    def _write_some_slots(
        self, values: Array, valid: Array, width: int
    ) -> tuple[Array, Count, Array]:
        """Each observation is scattered to its slot: best for large rings, in donated state."""
        count = jnp.cumsum(valid, dtype=jnp.int32)
        # What is not valid rewrites the first slot that stays, since `checkify` would report an
        # index out of range as the user's fault.
        slots = self._head_after(jnp.where(valid, count - 1, count[-1]))
        stamps = self._stamps(jnp.arange(valid.size, dtype=jnp.int32), width, valid.size)
        old = self.values, self.stamps
        staying = jax.tree.map(lambda array: array[self._head_after(count[-1])], old)
        new = jax.lax.optimization_barrier(select(valid, (values, stamps), staying))
        values, stamps = jax.tree.map(lambda array, x: array.at[slots].set(x), old, new)
        return values, stamps, count[-1]


def _pack(valid: Array) -> tuple[Array, Array]:
    """Flags as the bits of words, and how many are set up to the end of each word."""
    width = min(_WORD, valid.size)
    bits = jnp.pad(valid, (0, -valid.size % width)).reshape(-1, width).astype(jnp.uint32)
    places = jnp.arange(bits.shape[1], dtype=jnp.uint32)
    words = jnp.sum(bits << places[None], axis=1, dtype=jnp.uint32)
    return words, jnp.cumsum(_bits_set(words), dtype=jnp.int32)


def _find(words: Array, ends: Array, rank: Array) -> Array:
    """The position of the set bit of each rank, counting from 0."""
    method = "compare_all" if words.size <= _FEW_WORDS else "scan_unrolled"
    index = jnp.searchsorted(ends, rank, side="right", method=method).astype(jnp.int32)
    word = _nearest(words, index)
    rank -= _nearest(ends, index) - _bits_set(word)
    bit = jnp.zeros_like(word)
    for step in (16, 8, 4, 2, 1):
        below = _bits_set(word << (_WORD - step - bit))
        bit = jnp.where(below <= rank, bit + step, bit)
    return index * _WORD + bit.astype(jnp.int32)


def _nearest(array: Array, index: Array) -> Array:
    return jnp.asarray(array).at[jnp.clip(index, 0, array.size - 1)].get(mode="promise_in_bounds")


def _bits_set(words: Array) -> Array:
    return jax.lax.population_count(words).astype(jnp.int32)
