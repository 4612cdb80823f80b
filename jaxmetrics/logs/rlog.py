"""RLog's metrics by their own names. Each describes one key for `addMetrics`."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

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

_METARG = re.compile(r"(?P<function>clip|int)\((?P<argument>[^()]+)\)|(?P<plain>[^()]+)")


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
    (source, *_), transforms = _parsed(name, metargs)  # RLog ignores all but the first
    return NamedMetric(name, Rate(source, lifetime=not resetable), transforms[:1])


def AvgMetric(
    name: str, resetable: bool = True, emph: bool = False, metargs: Metargs = None
) -> NamedMetric:
    """The sum of the first of `metargs` over that of the second. One may be a number."""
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


def _average(
    name: str, metargs: Metargs, lifetime: bool, of_two: Callable[[str, str], Metric]
) -> NamedMetric:
    sources, transforms = _parsed(name, metargs, most=2)
    count = metargs[1] if metargs and len(sources) == 2 else 1
    if count == 1:
        return NamedMetric(name, From(sources[0], Mean(lifetime=lifetime)), transforms[:1])
    is_named = isinstance(count, str)
    metric = of_two(*sources) if is_named else Ratio(*sources, lifetime=lifetime)
    return NamedMetric(name, metric, transforms)


def _named(name: str, metargs: Metargs, make: Callable[[str], Metric]) -> NamedMetric:
    sources, transforms = _parsed(name, metargs, most=1)
    return NamedMetric(name, make(*sources), transforms)


def _parsed(
    name: str, metargs: Metargs, most: float = math.inf
) -> tuple[list[str], tuple[Transform | None, ...]]:
    """The value that each argument reads, and its function. A number takes the other's shape."""
    listed = [name] if metargs is None else [metargs] if isinstance(metargs, str) else metargs
    texts = {each: _METARG.fullmatch(each) for each in listed if isinstance(each, str)}
    named = {text: match for text, match in texts.items() if match}
    are_valid = all(each in named or (isinstance(each, int | float) and each) for each in listed)
    if not (named and are_valid and len(listed) <= most):
        raise ValueError(
            f"Metric {name!r} got metargs={metargs!r}. Pass a value's name, alone or in clip() or "
            "int(). An average takes two, of which one may be a number other than 0."
        )
    sources, transforms = [], []
    for each in listed:
        match = named[each] if isinstance(each, str) else next(iter(named.values()))
        sources.append(match["argument"] or match["plain"])
        function = {"clip": _clip, "int": _whole}.get(match["function"])
        transforms.append(function if isinstance(each, str) else functools.partial(_constant, each))
    return sources, tuple(transforms)


def _constant(number: float, like: Any) -> Any:
    return number if isinstance(like, int | float) else np.full(np.shape(like), number)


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
