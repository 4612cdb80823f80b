"""The state behind `collect(locate=True)`: where the interval's first non-finite value was seen.

It is two ordinary keys under a reserved name, so that `split`, `merge`, `reset` and checkpoints
need no code for it. One counts the calls, for the whole run. The other holds one place, for the
interval. Only reading differs: `compute` leaves both out, and the host gets the place decoded.
`taps/tracing/collector.py` feeds them.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count
from jaxmetrics.core.protocol import InputMetric
from jaxmetrics.engine.layout import Entry
from jaxmetrics.results.kinds import Flat

CALLS = f"{keys.FIRST_NONFINITE}/calls"
PLACE = f"{keys.FIRST_NONFINITE}/place"

# A place is a vector of uint32 words, and checkpoints store it as it is: the call (high word, then
# low), the taps run so far in that call, the number of loops, their indices, and the key in UTF-8.
_TIME_WORDS, _MOST_LOOPS, _KEY_BYTES = 3, 8, 256
_LOOPS_AT = _TIME_WORDS + 1
_KEY_AT = _LOOPS_AT + _MOST_LOOPS
_WORDS = _KEY_AT + _KEY_BYTES // 4
_NEVER = np.uint32(2**32 - 1)  # in every word of an empty place, so that it is later than any other
_NO_DELAY = 2**30  # stands for a tap that saw nothing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calls(InputMetric):
    """Counts its ticks. Every device counts every call, so a merge keeps the larger count."""

    lifetime: bool = dataclasses.field(default=True, kw_only=True)

    replicated = True

    def init(self) -> Count:
        return Count.zero()

    def update(self, state: Count, batch: Batch) -> Count:
        return state + Count.of(np.uint32(1))

    def merge(self, a: Count, b: Count) -> Count:
        return a + b

    def compute(self, state: Count) -> Count:
        return state


class FirstPlace(InputMetric):
    """Keeps the first place that it is fed, and the earliest of two that are merged."""

    flat = False

    def prepare(self, *values: Array) -> Array:
        return values[0]

    def init(self) -> Array:
        return jnp.full(_WORDS, _NEVER)

    def update(self, state: Array, batch: Batch) -> Array:
        return jnp.where(state[0] == _NEVER, batch.values, state)

    def merge(self, a: Array, b: Array) -> Array:
        deciding = jnp.argmax(a[:_TIME_WORDS] != b[:_TIME_WORDS])
        return jnp.where(b[deciding] < a[deciding], b, a)

    def compute(self, state: Array) -> Array:
        return state


def entries() -> list[Entry]:
    """New ones each time, because an entry remembers whether x64 was on when it was first used."""
    return [Entry(CALLS, Calls(), (CALLS,)), Entry(PLACE, FirstPlace(), (PLACE,))]


class Loop(NamedTuple):
    """A scan around a tap."""

    period: int  # the number of taps in one iteration
    first: int  # the index of the iteration that runs first


class Place(NamedTuple):
    """Where a tap is, in a stretch of the program that has no branches and no open-ended loops."""

    name: str  # by which to tell the user of it
    start: int  # the number of taps before it first runs
    loops: tuple[Loop, ...] = ()  # outermost first


def earliest(
    taps: Sequence[Sequence[Place]],
    saw: Sequence[jax.Array],
    call: Count,
    clock: jax.Array,
    around: Sequence[jax.Array],
) -> jax.Array:
    """What to feed to `PLACE`: where a stretch of the program first saw a non-finite value.

    Args:
        taps: Those of the stretch, in sets that have as many iterations.
        saw: For each set, flags shaped `[*loops, taps]` for where they saw such a value.
        call: The number of earlier calls.
        clock: The number of taps in this call before the stretch.
        around: The index of each loop around the stretch.
    """
    places = [place for each in taps for place in each]
    by_name = sorted(range(len(places)), key=places.__getitem__)  # which decides a tie
    places = [places[at] for at in by_name]
    delays = jnp.concatenate(list(map(_delays, taps, saw)))[np.array(by_name)]
    times = delays + np.array([place.start for place in places], np.int32)
    is_winner = np.arange(len(places)) == times.argmin()

    def of_winner(values: Array) -> jax.Array:
        # Indexing would be plainer, but XLA's CPU back end can fail to compile it here.
        flags = jnp.expand_dims(is_winner, range(1, values.ndim))
        return jnp.where(flags, values, 0).sum(0, dtype=values.dtype)

    time = of_winner(times)
    table = np.array([_loop_table(place.loops, len(around)) for place in places], np.int32)
    outer_periods, periods, firsts = of_winner(table).T
    indices = abs(firsts - of_winner(delays) % outer_periods // periods)
    indices = jnp.concatenate([*(each[None] for each in around), indices[len(around) :]])
    depths = jnp.array([min(len(around) + len(x.loops), _MOST_LOOPS) for x in places], np.uint32)
    head = jnp.stack([call.high, call.low, clock + jnp.uint32(time), of_winner(depths)])
    key = of_winner(np.stack([_key_words(place.name) for place in places]))
    words = jnp.concatenate([head, indices[:_MOST_LOOPS].astype(np.uint32), key])
    return jnp.where(time < _NO_DELAY, words, _NEVER)


def _delays(places: Sequence[Place], saw: jax.Array) -> jax.Array:
    """For each tap, the number of taps from its first run to the first that saw something."""
    delays = jnp.zeros(saw.shape, np.int32)
    for axis in range(saw.ndim - 1):
        loops = np.array([place.loops[axis] for place in places], np.int32)
        periods, firsts = (jnp.broadcast_to(each, saw.shape) for each in loops.T)
        delays += periods * abs(jax.lax.broadcasted_iota(np.int32, saw.shape, axis) - firsts)
    return jnp.where(saw, delays, _NO_DELAY).min(range(saw.ndim - 1))


def _loop_table(loops: Sequence[Loop], skipped: int) -> list[tuple[int, int, int]]:
    """For each index of a place: the period of the loop around it, its own, and its first value."""
    outer_periods = [_NO_DELAY, *(loop.period for loop in loops)]
    own = [(outer, *loop) for outer, loop in zip(outer_periods, loops, strict=False)]
    always_zero = [(1, 1, 0)]
    return (always_zero * skipped + own + always_zero * _MOST_LOOPS)[:_MOST_LOOPS]


def _key_words(key: str) -> np.ndarray:
    """The key's own text, since another program's state may not have that key."""
    text = key.encode(errors="backslashreplace")
    if len(text) > _KEY_BYTES:
        text = b"..." + text[3 - _KEY_BYTES :]
    return np.frombuffer(text.ljust(_KEY_BYTES, b"\0"), "<u4")


@struct.dataclass
class PlaceReadings:
    """The `Readings` of `PLACE`, shaped `[*leading, 1, words]`."""

    words: Array

    def on_device(self) -> dict[str, Array]:
        return {}

    def on_host(self, into: Flat) -> None:
        """Adds the place, if there is one. With leading axes, its parts are arrays of objects."""
        words = self.words[..., 0, :]
        found = words[..., 0] != _NEVER
        if not found.any():
            return
        parts = {name: np.full(found.shape, None) for name in ("key", "call", "loop")}
        for index in map(tuple, np.argwhere(found)):
            for name, value in _decoded(np.asarray(words[index])).items():
                parts[name][index] = value
        into.update({f"{keys.FIRST_NONFINITE}/{name}": x[()] for name, x in parts.items()})


def _decoded(words: np.ndarray) -> dict[str, object]:
    high, low, _, loops = words[:_LOOPS_AT].tolist()
    return {
        "key": words[_KEY_AT:].astype("<u4").tobytes().rstrip(b"\0").decode(errors="ignore"),
        "call": high << 32 | low,
        "loop": words[_LOOPS_AT : _LOOPS_AT + loops].tolist(),
    }
