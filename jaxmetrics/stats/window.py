"""Statistics of the newest observations."""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Count
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import InputMetric
from jaxmetrics.core.reductions import exact_sum
from jaxmetrics.results.kinds import Series
from jaxmetrics.stats.ring import Ring
from jaxmetrics.stats.simple import Max, Min, Sum
from jaxmetrics.stats.summary import Summary, checked_ddof


def _all_at_once(metric: Metric, batch: Batch) -> Any:
    return metric.compute(metric.update(metric.init(), batch))


def _order_statistic(values: Array, batch: Batch, position: Array) -> Array:
    return jnp.where(batch.valid.any(), values[position], np.nan)


def _median(batch: Batch, ddof: int) -> Array:
    ordered, count = jnp.sort(jnp.where(batch.valid, batch.values, np.inf)), batch.valid.sum()
    lower, upper = (_order_statistic(ordered, batch, at) for at in ((count - 1) // 2, count // 2))
    return jnp.where(lower == upper, lower, lower / 2 + upper / 2)


# Each takes the window's values, oldest first.
_REDUCTIONS: dict[str, Callable[[Batch, int], Any]] = {
    "mean": lambda batch, _: _all_at_once(Mean(), batch),
    "sum": lambda batch, _: _all_at_once(Sum(), batch),
    "min": lambda batch, _: _all_at_once(Min(), batch),
    "max": lambda batch, _: _all_at_once(Max(), batch),
    "median": _median,
    "var": lambda batch, ddof: _all_at_once(Summary(ddof=ddof), batch)["var"],
    "std": lambda batch, ddof: _all_at_once(Summary(ddof=ddof), batch)["std"],
    "nonzero": lambda batch, _: exact_sum(batch.values != 0),
    "count": lambda batch, _: exact_sum(batch.valid),
    "last": lambda batch, _: _order_statistic(batch.values, batch, batch.valid.sum() - 1),
}


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Window(InputMetric):
    """The mean, or another statistic, of the last `size` observations.

    Observations are ordered by the call that logged them, and then by their position in the array.
    So if one call logs more than `size`, only the end of its array is kept. Masked and non-finite
    observations take no room. When devices are merged, the newest observations of all are kept, and
    of those from the same step, the later device's count as newer.

    It survives resets unless you pass `lifetime=False`. `Ema` forgets gradually, in less memory.

    >>> metrics = jm.Metrics({"return": jm.Window(2)}).update({"return": jnp.array([9.0, 1, 3])})
    >>> jm.summarize(metrics)
    {'return': 2.0}

    Attributes:
        size: How many observations to keep.
        reduce: The statistic: `"mean"`, `"sum"`, `"min"`, `"max"`, `"median"`, `"var"`, `"std"`,
            `"nonzero"`, `"count"` or `"last"`. A tuple of these gives a dict. None gives the values
            themselves, oldest first, which `Metrics.compute` pads with NaN. With None and
            `lifetime=False`, the number of values that did not fit is reported under `"_dropped"`.
        ddof: 0 for the population variance in `"var"` and `"std"`, or 1 for the sample variance.
    """

    size: int
    _: dataclasses.KW_ONLY
    reduce: str | tuple[str, ...] | None = "mean"
    ddof: int = 0
    lifetime: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size, int | np.integer) or self.size < 1:
            raise ValueError(
                f"Window got size={self.size!r}. Pass how many observations to keep, an integer "
                "of at least 1; for all of them, use Mean(lifetime=True) or Summary."
            )
        several = isinstance(self.reduce, tuple | list)
        names = tuple(self.reduce or ()) if several else (self.reduce,)
        if self.reduce is not None and not (names and all(name in _REDUCTIONS for name in names)):
            raise ValueError(
                f"Window got reduce={self.reduce!r}. Pass one of {', '.join(_REDUCTIONS)}, a "
                "tuple of them, or None for the values themselves."
            )
        reduce = names if several else self.reduce
        vars(self).update(size=int(self.size), reduce=reduce, ddof=checked_ddof(self, self.ddof))

    def init(self) -> Ring:
        return Ring.empty(self.size)

    def update(self, state: Ring, batch: Batch) -> Ring:
        return state.pushed(batch.values[None], batch.valid[None])

    def extend(self, state: Ring, batch: Batch) -> Ring:
        return state.pushed(batch.values, batch.valid)

    def merge(self, a: Ring, b: Ring) -> Ring:
        return a.merged(b)

    def then(self, earlier: Ring, later: Ring) -> Ring:
        return earlier._replace(ticks=earlier.ticks + later.ticks).merged(later)

    def compute(self, state: Ring) -> Any:
        values = state.oldest_first()
        if self.reduce is None:
            return Series(values, None if self.lifetime else state.seen - Count.of(state.filled))
        valid = ~jnp.isnan(values)
        batch = Batch(jnp.where(valid, values, 0), valid, valid.astype(values.dtype))
        if isinstance(self.reduce, str):
            return _REDUCTIONS[self.reduce](batch, self.ddof)
        return {name: _REDUCTIONS[name](batch, self.ddof) for name in self.reduce}
