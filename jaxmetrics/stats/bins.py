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
from jaxmetrics.core.exact import Array, Count, divide, float_dtype, namespace
from jaxmetrics.core.metric import Metric, State, checked_sizes
from jaxmetrics.core.protocol import Unordered
from jaxmetrics.core.reductions import exact_sum
from jaxmetrics.results.kinds import BinCounts, Image
from jaxmetrics.stats.edges import edges_reached, without_subnormals
from jaxmetrics.stats.simple import require_integers
from jaxmetrics.stats.tally import count_where, has_few_cells, tally


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Binned(Unordered):
    """Keeps a count, or a total weight, in each of a fixed number of bins."""

    flat = False

    @property
    @abc.abstractmethod
    def _bin_count(self) -> int: ...

    def _bins(self, values: Any) -> Array:
        """The bin of each observation: by default, the first array that `prepare` gave."""
        return values[0]

    def init(self) -> State:
        return Count.zero((self._bin_count,))

    def measure(self, batch: Batch) -> State:
        return self.update(self.init(), batch)

    def update(self, state: State, batch: Batch) -> State:
        return tally(state, batch, self._bins)

    def merge(self, a: State, b: State) -> State:
        return a + b


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Histogram(Binned):
    """Counts the observations in bins of your choice.

    The result has one more count than there are edges. The first counts the values below
    `edges[0]`, and the last those above `edges[-1]`. As in NumPy, a bin includes its left edge, and
    the last bin its right edge too. If you do not know the range of the values, use `Quantiles`.

    >>> metrics = jm.Metrics({"x": jm.Histogram([0, 1, 2])}).update({"x": jnp.array([0.5, 2, 7])})
    >>> jm.summarize(metrics)["x"].tolist()
    [0, 1, 1, 1]

    Attributes:
        edges: The edges of the bins: at least two finite numbers, in increasing order.
    """

    edges: Sequence[float] | Array

    flat = False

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
        vars(self).update(edges=tuple(edges.tolist()))

    @property
    def _bin_count(self) -> int:
        return len(self.edges) + 1

    def _bins(self, values: Array) -> Array:
        edges = without_subnormals(np.asarray(self.edges, values.dtype))
        bins = edges_reached(edges[:-1], values)
        return jnp.where(values > edges[-1], bins + 1, bins)

    def update(self, state: Count, batch: Batch) -> Count:
        if not has_few_cells(self._bin_count, batch):
            return super().update(state, batch)
        # One comparison for each edge is cheaper than finding the bin and testing for each.
        *inner, last = without_subnormals(np.asarray(self.edges, batch.values.dtype))
        tests = [lambda x, edge=edge: x >= edge for edge in (-np.inf, *inner)]
        at_least = count_where(batch, [*tests, lambda x: x > last])
        return state + at_least - jax.tree.map(lambda words: jnp.pad(words[1:], (0, 1)), at_least)

    def compute(self, state: Count) -> BinCounts:
        return BinCounts(state, tuple(self.edges))


def checked_names(metric: Metric, setting: str, given: Any, besides: str = "") -> tuple[str, ...]:
    """A setting that names integer codes, as keys."""
    ordered = np.iterable(given) and not isinstance(given, str | set | frozenset)
    names = tuple(map(keys.as_key, given)) if ordered else ()
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"{type(metric).__name__} got {setting}={given!r:.80}. Pass {besides}a sequence of "
            "distinct names in the order of their codes, such as ('win', 'draw', 'loss')."
        )
    keys.check_no_parents(names)
    return names


def flat_index(cells: Sequence[Array], grid: Sequence[int]) -> tuple[Array, Array]:
    """The row-major index of integer coordinates, and a float that is NaN outside the grid."""
    xp = namespace(*cells)
    inside, index = xp.ones((), bool), xp.zeros((), np.int32)
    for cell, size in zip(cells, grid, strict=True):
        cell = cell if cell.dtype.itemsize == 8 else cell.astype(np.int32)
        inside = inside & (cell >= 0) & (cell < size)
        index = index * size + xp.clip(cell, 0, size - 1).astype(np.int32)
    return index, xp.where(inside, np.float32(0), np.float32(np.nan))


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Heatmap(Binned):
    """Counts the visits to each cell of a grid. Dashboards show it as a picture.

    Log integer coordinates, with a last axis that has one for each axis of the grid. A cell outside
    the grid is skipped, and counted as non-finite.

    >>> cells = jnp.array([[0, 2], [0, 2], [1, 0]])
    >>> jm.summarize(jm.Metrics({"at": jm.Heatmap((2, 3))}).update({"at": cells}))["at"].tolist()
    [[0, 0, 2], [1, 0, 0]]

    Attributes:
        grid: The size of each axis, such as `(rows, columns)`.
    """

    grid: tuple[int, ...]

    masking = "elements"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(grid=checked_sizes(self, "grid", self.grid or 0))

    @property
    def _bin_count(self) -> int:
        return math.prod(self.grid)

    def compute(self, state: Count) -> Image:
        return Image(jax.tree.map(lambda words: words.reshape(self.grid), state))

    def prepare(self, cells: Array) -> tuple[Array, Array]:
        require_integers(cells, " after scaling positions to cells")
        if cells.shape[-1:] != (len(self.grid),):
            raise ValueError(
                f"it expects cells [..., {len(self.grid)}], but got the shape {cells.shape}. Stack "
                "the coordinates with jnp.stack(..., axis=-1)."
            )
        return flat_index([cells[..., axis] for axis in range(len(self.grid))], self.grid)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Categories(Binned):
    """The share of the observations in each category, as a dict by name.

    Log integer codes that index `names`, such as the actions that an agent took. A code that is out
    of range is skipped, and counted as non-finite.

    >>> metrics = jm.Metrics({"move": jm.Categories(("left", "right"))})
    >>> jm.summarize(metrics.update({"move": jnp.array([0, 1, 1, 1])}))
    {'move': {'left': 0.25, 'right': 0.75}}

    Attributes:
        names: The distinct names of the categories, in the order of their codes.
    """

    names: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(names=checked_names(self, "names", self.names))

    @property
    def _bin_count(self) -> int:
        return len(self.names)

    def compute(self, state: Count) -> dict[str, Array]:
        counts = state.rounded()
        shares = divide(counts, exact_sum(counts).rounded())
        return dict(zip(self.names, shares, strict=True))

    def prepare(self, codes: Array) -> Array:
        """Floats, which are what a plain metric that forwards to this one has to give."""
        require_integers(codes)
        floats = codes.astype(np.float32)  # which rounds no code into the range
        return namespace(floats).where((floats >= 0) & (floats < len(self.names)), floats, np.nan)

    def _bins(self, values: Array) -> Array:
        return values.astype(np.int32)
