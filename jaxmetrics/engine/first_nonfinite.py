"""The state behind `collect(locate=True)`: where the interval's first non-finite value was seen.

It is two ordinary keys under a reserved name, so that `split`, `merge`, `reset` and checkpoints
need no code for it. One counts the calls, for the whole run. The other holds one place, for the
interval. Only reading differs: `compute` leaves both out, and the host gets the place decoded.
`taps/collector.py` feeds them.
"""

import dataclasses
from collections.abc import Sequence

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


def encoded(found: Array, call: Count, order: Array, loop: Sequence[Array], key: Array) -> Array:
    """What to feed to `PLACE`: this place if `found`, or else none. `key` is from `key_words`."""
    loop = loop[:_MOST_LOOPS]
    numbers = [call.high, call.low, order, len(loop), *loop, *[0] * (_MOST_LOOPS - len(loop))]
    words = jnp.concatenate([jnp.stack([jnp.uint32(number) for number in numbers]), key])
    return jnp.where(found, words, _NEVER)


def key_words(key: str) -> np.ndarray:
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
