"""Exact counts in bins: of numbers, of grid cells and of named codes."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count, Total, divide, float_dtype, namespace
from jaxmetrics.core.metric import Unordered
from jaxmetrics.core.results import Bins, Image
from jaxmetrics.stats.simple import require_integers

_BINS_PER_OBSERVATION = 256  # adding to this many costs less than sorting one observation
_FEW_EDGES = 32  # comparing with each of this many costs less than a binary search


def tally(counts: Count, bins: Array, valid: Array) -> Count:
    """The counts with one added to the bin of each valid observation."""
    ones = valid.astype(jnp.uint32)
    if counts.low.size <= _BINS_PER_OBSERVATION * bins.size:
        return counts + Count.of(jnp.zeros_like(counts.low).at[bins].add(ones))
    # With many bins, visit only those that were hit. Each word is only ever added to, never read
    # and written back, so the first visit to a bin carries for all of them.
    low = counts.low.at[bins].add(ones)
    hit = jnp.sort(bins)
    is_first = jnp.diff(hit, prepend=-1) != 0
    carry = is_first & (low[hit] < counts.low[hit])
    return Count(low, counts.high.at[hit].add(carry.astype(jnp.uint32)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Binned(Unordered):
    @property
    @abc.abstractmethod
    def _bin_count(self) -> int: ...

    def init(self) -> Count:
        return Count.zero((self._bin_count,))

    def update(self, state: Count, batch: Batch) -> Count:
        return tally(state, batch.values, batch.valid)

    def merge(self, a: Count, b: Count) -> Count:
        return a + b


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Histogram(_Binned):
    """Counts below `edges[0]`, in each bin, and above `edges[-1]`: one more count than edges.

    As in NumPy, a bin includes its left edge, and the last bin its right edge too.

    Attributes:
        edges: At least two finite, increasing numbers.
    """

    edges: Sequence[float] | Array

    def __post_init__(self) -> None:
        super().__post_init__()
        edges = np.asarray(self.edges, np.float64)
        with np.errstate(over="ignore"):
            rounded = edges.astype(float_dtype())
        usable = edges.ndim == 1 and edges.size >= 2 and np.isfinite(rounded).all()
        if not (usable and (rounded[1:] > rounded[:-1]).all()):
            raise ValueError(
                f"Histogram got edges={self.edges!r:.80}. Pass at least two finite numbers that "
                f"increase in {float_dtype()}, such as np.linspace(0, 1, 11)."
            )
        self._set(edges=tuple(edges.tolist()))

    @property
    def _bin_count(self) -> int:
        return len(self.edges) + 1

    def update(self, state: Count, batch: Batch) -> Count:
        edges = np.asarray(self.edges, batch.values.dtype)
        method = "compare_all" if edges.size <= _FEW_EDGES else "scan"
        bins = jnp.searchsorted(edges[:-1], batch.values, side="right", method=method)
        return tally(state, jnp.where(batch.values > edges[-1], bins + 1, bins), batch.valid)

    def compute(self, state: Count) -> Bins:
        return Bins(state, tuple(self.edges))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Coded(_Binned):
    """Fed integers that name their bins. Those out of range count as non-finite."""

    _takes_floats = False

    def _flat_index(self, cells: Array, grid: tuple[int, ...]) -> Array:
        """The row-major index of `[..., len(grid)]` cells, or -1 for one outside the grid."""
        xp = namespace(cells)
        cells = cells if cells.dtype.itemsize == 8 else cells.astype(np.int32)
        inside, index = True, 0
        for axis, size in enumerate(grid):
            inside &= (cells[..., axis] >= 0) & (cells[..., axis] < size)
            index = index * size + xp.clip(cells[..., axis], 0, size).astype(np.int32)
        return xp.where(inside, index, np.int32(-1))

    def _usable(self, values: Any) -> Array:
        return values >= 0


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Heatmap(_Coded):
    """Visit counts on a grid, fed integer cells shaped `[..., len(grid)]`.

    Attributes:
        grid: The size of each axis, such as `(rows, columns)`.
    """

    grid: tuple[int, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(grid=self._sizes("grid", self.grid or 0))

    @property
    def _bin_count(self) -> int:
        return math.prod(self.grid)

    def compute(self, state: Count) -> Image:
        return Image(jax.tree.map(lambda words: words.reshape(self.grid), state))

    def _coerce(self, key: str, numbers: Array) -> Array:
        require_integers(self, key, numbers, " after scaling positions to cells")
        if numbers.shape[-1:] != (len(self.grid),):
            raise ValueError(
                f"The value of {key!r} has shape {numbers.shape}, but {self!r} expects cells "
                f"[..., {len(self.grid)}]. Stack the coordinates with jnp.stack(..., axis=-1)."
            )
        return self._flat_index(numbers, self.grid)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Categories(_Coded):
    """A dict with the share of each name, fed integer codes that index `names`.

    Attributes:
        names: Distinct strings, which become keys.
    """

    names: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        ordered = np.iterable(self.names) and not isinstance(self.names, str | set | frozenset)
        names = tuple(map(keys.as_key, self.names)) if ordered else ()
        if not names or len(set(names)) < len(names):
            raise ValueError(
                f"Categories got names={self.names!r:.80}. Pass a sequence of distinct names in "
                "the order of their codes, such as ('win', 'draw', 'loss')."
            )
        keys.check_no_parents(names)
        self._set(names=names)

    @property
    def _bin_count(self) -> int:
        return len(self.names)

    def compute(self, state: Count) -> dict[str, Array]:
        counts = state.rounded()
        shares = divide(counts, Total.sum_of(counts).rounded())
        return dict(zip(self.names, shares, strict=True))

    def _coerce(self, key: str, numbers: Array) -> Array:
        require_integers(self, key, numbers, "")
        return self._flat_index(numbers[..., None], (len(self.names),))
