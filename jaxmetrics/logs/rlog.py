"""RLog's metrics by their own names. Each describes one key for `addMetrics`."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxmetrics.core.exact import namespace
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Transform
from jaxmetrics.loggers.metrics import Items
from jaxmetrics.logs.declarations import Episodic, Rate, Smoothed
from jaxmetrics.stats.ratio import Ratio
from jaxmetrics.stats.simple import Max, Sum
from jaxmetrics.stats.wrappers import From

Metargs = Sequence[str | float] | None


@dataclasses.dataclass(frozen=True)
class NamedMetric:
    """A key, its metric, and what to apply to each of the metric's sources."""

    name: str
    metric: Metric
    transforms: tuple[Transform | None, ...]


def SumMetric(
    name: str, resetable: bool = True, emph: bool = False, metargs: Metargs = None
) -> NamedMetric:
    """The sum of one value, for `addMetrics`.

    >>> from jaxmetrics import logs as rlog
    >>> log = rlog.getLogger("rlog")
    >>> log.addMetrics(rlog.SumMetric("wins", metargs=["clip(reward)"]))
    >>> log.put(reward=7)
    >>> log.summarize()
    {'wins': 1}

    Args:
        name: The key of the result.
        resetable: Whether `reset` clears it.
        emph: Has no effect.
        metargs: The names in `put` of the values that it reads, by default `name`. `"clip(x)"`
            reads x clipped to [-1, 1], and `"int(x)"` its whole part.
    """
    return _named(name, metargs, lambda x: From(x, Sum(lifetime=not resetable)))


def MaxMetric(
    name: str, resetable: bool = True, emph: bool = False, metargs: Metargs = None
) -> NamedMetric:
    """The largest of one value. The arguments are those of `SumMetric`."""
    return _named(name, metargs, lambda x: From(x, Max(lifetime=not resetable)))


def ValueMetric(
    name: str,
    resetable: bool = True,
    emph: bool = False,
    metargs: Metargs = None,
    tb_type: str = "scalar",
) -> NamedMetric:
    """A list of all that was put. TensorBoard shows a histogram, whatever `tb_type` says."""
    return _named(name, metargs, lambda x: From(x, Items("series", lifetime=not resetable)))


def FPSMetric(
    name: str, resetable: bool = True, emph: bool = False, metargs: Metargs = None
) -> NamedMetric:
    """The sum of one value per second: a `Rate`. The arguments are those of `SumMetric`."""
    first = metargs[:1] if isinstance(metargs, list | tuple) else metargs  # RLog ignores the rest
    return _named(name, first, lambda x: Rate(x, lifetime=not resetable))


def AvgMetric(
    name: str, resetable: bool = True, emph: bool = False, metargs: Metargs = None
) -> NamedMetric:
    """The sum of the first of `metargs` over that of the second, which may be a number.

    >>> from jaxmetrics import logs as rlog
    >>> log = rlog.getLogger("average")
    >>> log.addMetrics(rlog.AvgMetric("R/ep", metargs=["reward", "done"]))
    >>> for done in (False, True):
    ...     log.put(reward=1.5, done=done)
    >>> log.summarize()
    {'R/ep': 3.0}
    """
    lifetime = not resetable
    return _average(name, metargs, lifetime, lambda x, y: Ratio(x, y, lifetime=lifetime))


def EpisodicMetric(
    name: str, resetable: bool = True, emph: bool = False, metargs: Metargs = None
) -> NamedMetric:
    """The mean return of finished episodes, from `metargs=[reward, done]`: an `Episodic`."""
    mean = Mean(lifetime=not resetable)
    return _average(name, metargs, mean.lifetime, lambda x, y: Episodic(x, y, over=mean))


def EWMAvgMetric(
    name: str, emph: bool = False, metargs: Metargs = None, beta: float = 0.1
) -> NamedMetric:
    """An `AvgMetric` that is `Smoothed` at each summary. `beta` is the old result's weight."""
    if not 0 < beta < 1:
        raise ValueError(f"EWMAvgMetric {name!r} got beta={beta!r}. Pass one between 0 and 1.")
    average = AvgMetric(name, metargs=metargs)
    return dataclasses.replace(average, metric=Smoothed(average.metric, 1 - beta))


def _average(name: str, metargs: Any, lifetime: bool, of_two: Callable[..., Metric]) -> NamedMetric:
    count = 1
    if isinstance(metargs, list | tuple) and len(metargs) == 2:
        if not (isinstance(metargs[1], int | float) and metargs[1]):
            return _named(name, metargs, of_two, 2)
        metargs, count = metargs[:1], metargs[1]
    mean = _named(name, metargs, lambda x: From(x, Mean(lifetime=lifetime)))
    first = mean.transforms[0] or _as_numbers
    return mean if count == 1 else NamedMetric(name, mean.metric, (lambda x: first(x) / count,))


def _named(name: str, metargs: Any, make: Callable[..., Metric], count: int = 1) -> NamedMetric:
    listed = [name] if metargs is None else [metargs] if isinstance(metargs, str) else metargs
    pattern = re.compile(r"(clip|int)\(([^()]+)\)|([^()]+)")
    found = [match for x in listed if isinstance(x, str) and (match := pattern.fullmatch(x))]
    if not len(found) == len(listed) == count:
        raise ValueError(
            f"Metric {name!r} got metargs={metargs!r}. Pass a value's name, alone or in clip() or "
            "int(). An average takes a second one, or a number other than 0."
        )
    transforms = tuple({"clip": _clip, "int": _whole}.get(each[1]) for each in found)
    return NamedMetric(name, make(*(each[2] or each[3] for each in found)), transforms)


def _clip(value: Any) -> Any:
    if isinstance(value, int | float):
        return min(max(value, -1), 1)  # in this order NaN stays
    return _as_numbers(value).clip(-1, 1)


def _whole(value: Any) -> Any:
    if isinstance(value, int | float):
        return int(value) if math.isfinite(value) else value
    array = _as_numbers(value)
    return array if array.dtype.kind in "biu" else namespace(array).trunc(array)


def _as_numbers(value: Any) -> Any:
    return value if hasattr(value, "clip") else namespace(value).asarray(value)
