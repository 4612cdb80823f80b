"""The metric of a host logger's key: those that only a host can keep, and RLlib's options."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, TypedDict

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import InputMetric, resolve
from jaxmetrics.loggers.windows import STATISTICS
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.ratio import Ratio
from jaxmetrics.stats.simple import Sum
from jaxmetrics.stats.window import Window

Span = Literal["interval", "lifetime"]

_EMA_COEFF = 0.01
_PERCENTILES = (0.0, 50.0, 75.0, 90.0, 95.0, 99.0, 100.0)
_NAMES = ("mean", "ema", "sum", "min", "max", "percentiles", "item", "item_series")
_STATISTICS: dict[str | None, str] = {name: name for name in _NAMES}
_STATISTICS |= {"lifetime_sum": "sum", None: "series"}


def canonical(metric: Metric) -> Metric:
    """The metric that does this one's work. Keys can be merged if it is equal for them."""
    return metric._kept_as() if isinstance(metric, HostMetric) else resolve(metric).canonical()


class HostMetric(InputMetric):
    """A metric that needs a clock or a state that grows, and so cannot be part of `Metrics`."""

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise TypeError(f"{self!r} works only in logs.add_metrics, and in no other metric.")

    init = update = merge = compute = canonical = _refuse

    def _kept_as(self) -> Metric:
        """The metric whose state a host logger keeps for this one."""
        return self


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Items(HostMetric):
    """The newest `size` things that were logged, or all. An `"item"` is the newest alone."""

    style: str
    size: int | None = None

    def canonical(self) -> Metric:  # type: ignore[override]
        return self  # so that `From` can wrap it


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Percentiles(HostMetric):
    """Exact percentiles of the newest `size` values, or of all."""

    percentiles: tuple[float, ...]
    size: int | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Throughput(HostMetric):
    """A sum with its growth per second: in the interval, and for `"lifetime"` since a restore."""

    span: Span

    def _kept_as(self) -> Metric:
        return Sum(lifetime=self.lifetime)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DeviceState(HostMetric):
    """A key of a `Metrics` state, which takes more such states and no values."""

    metric: Metric
    replicated: bool = False
    dtype: str = "float32"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Formula(HostMetric):
    """A `Derived` key. It and its inputs are named from their common parent, which may move."""

    path: str
    inputs: tuple[str, ...]


class Options(TypedDict, total=False):
    """The keyword arguments that say how a key is reduced."""

    reduce: str | None
    window: int | float | None
    ema_coeff: float | None
    clear_on_reduce: bool | None
    with_throughput: bool
    percentiles: Sequence[float] | bool | None


def metric_for(
    statistic: str,
    clear: bool,
    window: int | None = None,
    ema_coeff: float | None = None,
    percentiles: Sequence[float] = (),
    throughput: Span | None = None,
) -> Metric:
    """The metric with these settings, which are those of a stored state."""
    lifetime = not clear
    if throughput:
        return Throughput(throughput, lifetime=lifetime)
    if ema_coeff:
        return Ema(ema_coeff, lifetime=lifetime)
    if statistic == "ratio":
        return Ratio("units", "seconds", lifetime=lifetime)
    if statistic == "percentiles":
        return Percentiles(tuple(percentiles), window, lifetime=lifetime)
    if statistic in ("series", "item_series", "item"):
        return Items(statistic, 1 if statistic == "item" else window, lifetime=lifetime)
    if window:
        return Window(window, reduce=statistic, lifetime=lifetime)
    return STATISTICS[statistic][0](lifetime=lifetime)


def parse(key: str, options: Options) -> Metric:
    """Checks the options and fills in the defaults."""
    for name in options.keys() - Options.__optional_keys__:
        hint = keys.suggestion(name, Options.__optional_keys__)
        raise TypeError(f"Key {key!r} got the unknown option {name!r}. {hint}")

    def refuse(problem: str) -> ValueError:
        given = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return ValueError(f"Key {key!r} got {given}. {problem}")

    reduce, window = options.get("reduce", "mean"), options.get("window")
    if not isinstance(reduce, str | None) or reduce not in _STATISTICS:
        raise refuse(
            f"Pass one of {', '.join(map(repr, _STATISTICS))} as reduce. For any other metric, "
            "update a Metrics state and pass that to log_metrics."
        )
    statistic = _STATISTICS[reduce]
    if statistic == "mean" and window is None:
        statistic = "ema"

    size = None if window is None or window == math.inf else window
    if size is not None and not (isinstance(size, numbers.Real) and size >= 1 and size % 1 == 0):
        raise refuse("Pass a window of at least 1 whole value, or float('inf') for all of them.")
    if size is not None and reduce in ("ema", "lifetime_sum", "item"):
        raise refuse(f"reduce={reduce!r} has no window. Leave out one of the two.")

    percentiles: tuple[float, ...] = ()
    wanted = options.get("percentiles")
    if statistic == "percentiles" or (wanted is not None and wanted is not False):
        if options.get("reduce") not in (None, "percentiles"):
            raise refuse("Percentiles need reduce='percentiles', or no reduce at all.")
        statistic, percentiles = "percentiles", _percentiles(wanted)
        if not percentiles:
            raise refuse("Pass distinct percentiles from 0 to 100, such as [50, 99].")

    coeff = options.get("ema_coeff")
    if statistic == "ema":
        coeff = _EMA_COEFF if coeff is None else coeff
        if not (isinstance(coeff, numbers.Real) and 0 < coeff <= 1):
            raise refuse("Pass an ema_coeff above 0 and at most 1: the newest value's weight.")
    elif coeff is not None:
        raise refuse("Only a mean with no window is an EMA. Leave out ema_coeff.")

    clear = options.get("clear_on_reduce")
    if clear is None:
        clear = reduce in ("item", "item_series", "percentiles")
    if clear and reduce == "lifetime_sum":
        raise refuse("A lifetime sum is never cleared. Pass reduce='sum'.")
    grows = size is None and statistic in ("series", "item_series", "percentiles")
    throughput: Span | None = None
    if options.get("with_throughput"):
        if statistic != "sum" or size is not None:
            raise refuse("Only a sum with no window has a throughput. Pass reduce='sum'.")
        throughput = "lifetime" if reduce == "lifetime_sum" else "interval"
    size = None if size is None else int(size)
    return metric_for(statistic, bool(clear or grows), size, coeff, percentiles, throughput)


def _percentiles(wanted: Sequence[float] | bool | None) -> tuple[float, ...]:
    """The percentiles as floats, or none if they are not valid."""
    if wanted is None or isinstance(wanted, bool):
        return _PERCENTILES
    listed = np.ravel(wanted).tolist()
    valid = all(isinstance(each, int | float) and 0 <= each <= 100 for each in listed)
    return tuple(map(float, listed)) if valid and len(set(listed)) == len(listed) else ()
