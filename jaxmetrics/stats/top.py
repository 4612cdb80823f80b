"""`Top`, which keeps the most extreme observations, such as the examples with the highest loss.

The state is a sorted table of `k` rows. Rows are ordered by their score and then by everything
else in them, so the result does not depend on how batches were cut or on the order of merging.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, as_floats, float_dtype, namespace, select
from jaxmetrics.core.protocol import Unordered
from jaxmetrics.results.kinds import Table
from jaxmetrics.stats.smallest import smallest


@struct.dataclass
class _Ids(Count):
    """Integers that stay integers in `Metrics.compute`, as a rounded id names another example."""

    def rounded(self) -> Array:
        if float_dtype() != np.float64:
            low = self.low.astype(np.int32)
            return namespace(low).where(Count.of(low).high == self.high, low, -1)
        return self.high.astype(np.int64) << 32 | self.low.astype(np.int64)


class _Integers(NamedTuple):
    """64-bit integers as two columns that sort as they do."""

    high: Array  # int32
    low: Array  # uint32

    @classmethod
    def of(cls, integers: Any) -> "_Integers":
        if isinstance(integers, _Integers):
            return integers
        words = Count.of(integers)
        return cls(words.high.astype(np.int32), words.low)

    def as_result(self) -> _Ids:
        return _Ids(self.low, self.high.astype(np.uint32))


class _Rows(NamedTuple):
    """Columns, in the order in which they sort the rows."""

    order: Array  # the score, negated if the largest come first; +inf in an unfilled row
    kept: tuple[Any, ...]

    def first(self, k: int) -> "_Rows":
        columns, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, smallest(columns, k))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Top(Unordered):
    """The `k` observations with the largest score since the last reset, and which ones they were.

    Use it to find the examples with the highest loss, which are often mislabelled. The result is a
    dict with an array for `score` and for each name in `keep`, the most extreme observation first.
    Dashboards show it as text, so that ids keep every digit.

    If there were fewer than `k` observations, `summarize` gives shorter arrays. `Metrics.compute`
    pads them instead, with NaN for scores and -1 for kept values. Unless x64 mode is on, it also
    gives -1 for a kept value that needs more than an int32. `summarize` and reports keep it whole.

    Of equal scores, the one with the smaller kept values comes first, so the result is the same on
    any number of devices. A non-finite score is skipped and counted. An example that is logged
    twice can appear twice. A sharded score is never gathered. Weights are not accepted.

    Args:
        score: The name of the value to order by. Like all names, it is looked up in the dict in
            which the metric is declared.
        k: How many observations to keep.
        keep: The name of an integer value to keep with each score, such as an example's id, or a
            tuple of names. Each has the score's shape, or a leading part of it: scores of shape
            `[batch, tokens]` can have ids of shape `[batch]`, and positions of shape `[1, tokens]`.
        largest: If false, the smallest scores are kept.

    Example:
        >>> metrics = jm.Metrics({"worst": jm.Top("loss", 2, keep="id")})
        >>> values = {"loss": jnp.array([0.5, 9.0, 3.0]), "id": jnp.array([70, 71, 72])}
        >>> worst = jm.summarize(metrics.update(values))["worst"]
        >>> worst["id"].tolist(), worst["loss"].tolist()
        ([71, 72], [9.0, 3.0])
    """

    score: keys.Key
    k: int
    keep: keys.Key | Sequence[keys.Key] = ()
    largest: bool = True

    flat = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.k, bool) or not isinstance(self.k, int | np.integer) or self.k < 1:
            raise ValueError(f"Top got k={self.k!r:.80}. Pass how many to keep, at least 1.")
        if not isinstance(self.largest, bool | np.bool_):  # such as a second name to keep
            raise ValueError(
                f"Top got largest={self.largest!r:.80}. Pass True or False. To keep several "
                "values, pass their names as one tuple, as in keep=('id', 'position')."
            )
        keep = self.keep if isinstance(self.keep, tuple | list) else (self.keep,)
        vars(self).update(
            score=keys.as_key(self.score),
            k=int(self.k),
            keep=tuple(map(keys.as_key, keep)),
            largest=bool(self.largest),
        )
        if len(set(self.sources)) < len(self.sources):
            raise ValueError(
                f"Top got the names {self.sources}, of which one is there twice. The score is "
                "always kept, so name only other values in keep."
            )
        keys.check_no_parents(self.sources)

    @property
    def sources(self) -> tuple[str, ...]:  # type: ignore[override]
        return vars(self)["score"], *vars(self)["keep"]

    def prepare(self, scores: Array, *kept: Array) -> _Rows:
        columns = (
            _column(*each, scores.shape) for each in zip(self.sources[1:], kept, strict=True)
        )
        return _Rows(self._signed(as_floats(scores)), tuple(columns))

    def init(self) -> _Rows:
        zeros = _Integers.of(jnp.zeros(self.k, np.int32))
        return _Rows(jnp.full(self.k, np.inf, float_dtype()), (zeros,) * len(self.sources[1:]))

    def measure(self, batch: Batch) -> _Rows:
        return self.update(self.init(), batch)

    def update(self, state: _Rows, batch: Batch) -> _Rows:
        rows = batch.values._replace(order=jnp.where(batch.valid, batch.values.order, np.inf))
        order, kept = rows.first(self.k)
        return self.merge(state, _Rows(order, tuple(map(_Integers.of, kept))))

    def merge(self, a: _Rows, b: _Rows) -> _Rows:
        order, kept = jax.tree.map(lambda *columns: jnp.concatenate(columns), a, b).first(self.k)
        return _Rows(order, select(order < np.inf, kept, self.init().kept))

    def compute(self, state: _Rows) -> Table:
        columns = [self._signed(state.order), *(each.as_result() for each in state.kept)]
        return Table(dict(zip(self.sources, columns, strict=True)), (state.order < np.inf).sum())

    def _signed(self, numbers: Array) -> Array:
        """Turns scores into `order` and back. The two zeros become one, since they tie."""
        return jnp.where(numbers == 0, 0, -numbers if self.largest else numbers)


def _column(name: str, integers: Array, shape: tuple[int, ...]) -> Any:
    """A kept value with an element for each score, in as few 32-bit words as hold it."""
    if not (integers.dtype == bool or jnp.issubdtype(integers.dtype, jnp.integer)):
        raise TypeError(
            f"it keeps integers, such as ids, but {name!r} is {integers.dtype}. Cast it with "
            "astype(int), or keep an id by which to look it up."
        )
    # The value of a traced one cannot be checked.
    if integers.dtype == np.uint64 and (namespace(integers) is not np or (integers >> 63).any()):
        raise ValueError(
            f"it keeps signed 64-bit integers, but {name!r} is uint64, and may be 2^63 or more. "
            "Pass ids.view('int64'), and call view('uint64') on the result to get the ids back."
        )
    fits = all(size in (1, full) for size, full in zip(integers.shape, shape, strict=False))
    if integers.ndim > len(shape) or not fits:
        raise ValueError(
            f"{name!r} has shape {integers.shape}, but the scores have {shape}. Give it that "
            "shape, or a leading part of it. An axis of size 1 repeats, as in positions[None, :]."
        )
    integers = integers.reshape(integers.shape + (1,) * (len(shape) - integers.ndim))
    integers = integers.astype(np.int32) if integers.itemsize < 4 else integers
    kept = _Integers.of(integers) if integers.itemsize == 8 else integers
    return jax.tree.map(lambda words: jnp.broadcast_to(words, shape), kept)
