"""The state behind `collect(locate=True)`: where the interval's first non-finite value was seen.

It is two ordinary keys under a reserved name, so that `split`, `merge`, `reset` and checkpoints
need no code for it. One counts the calls, for the whole run. The other holds one place, for the
interval. Only reading differs: `compute` leaves both out, and the host gets the place decoded.
`taps/tracing/collector.py` feeds them.
"""

import dataclasses
from collections.abc import Sequence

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
NEVER_SEEN = 2**30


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


def earliest(
    taps: Sequence[tuple[str, int, Sequence[tuple[int, int]]]],
    delays: jax.Array,
    call: Count,
    clock: jax.Array,
    loop: Sequence[jax.Array],
) -> jax.Array:
    """What to feed to `PLACE`: the first place at which one of some taps saw a non-finite value.

    Args:
        taps: Each one's key, the number of taps between `clock` and its first run, and the loops
            around it. A loop is its number of taps in one iteration, and its first index.
        delays: For each, the number of taps from its first run to that place, or else `NEVER_SEEN`.
        call: The number of earlier calls.
        clock: The number of earlier taps in this call.
        loop: The indices of the loops around all of them.
    """
    by_key = sorted(range(len(taps)), key=lambda at: taps[at][0])  # which decides a tie
    names, starts, loops = zip(*(taps[at] for at in by_key), strict=True)
    delays = delays[np.array(by_key)]
    times = delays + np.array(starts, np.int32)
    first = times.argmin()
    # For each loop of each tap: the taps in one iteration of it and of the loop around it.
    table = np.ones((len(names), 3, _MOST_LOOPS), np.int32) * np.int32([[1], [1], [0]])
    for row, each in zip(table, loops, strict=True):
        outer = NEVER_SEEN
        for at, (period, start) in zip(range(len(loop), _MOST_LOOPS), each, strict=False):
            row[:, at], outer = (period, outer, start), period
    periods, outer_periods, firsts = jnp.asarray(table)[first]
    indices = abs(firsts - delays[first] % outer_periods // periods)
    indices = jnp.concatenate([*(x[None] for x in loop), indices[len(loop) :]])[:_MOST_LOOPS]
    depths = jnp.array([min(len(loop) + len(each), _MOST_LOOPS) for each in loops], np.uint32)
    head = jnp.stack([call.high, call.low, clock + jnp.uint32(times[first]), depths[first]])
    key = jnp.asarray(np.stack([_key_words(key) for key in names]))[first]
    words = jnp.concatenate([head, indices.astype(np.uint32), key])
    return jnp.where(times[first] < NEVER_SEEN, words, _NEVER)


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
            for name, value in _decoded(words[index]).items():
                parts[name][index] = value
        into.update({f"{keys.FIRST_NONFINITE}/{name}": x[()] for name, x in parts.items()})


def _decoded(words: np.ndarray) -> dict[str, object]:
    high, low, _, loops = words[:_LOOPS_AT].tolist()
    return {
        "key": words[_KEY_AT:].astype("<u4").tobytes().rstrip(b"\0").decode(errors="ignore"),
        "call": high << 32 | low,
        "loop": words[_LOOPS_AT : _LOOPS_AT + loops].tolist(),
    }
