"""The metrics that describe what only a host logger can keep."""

import dataclasses
from typing import Any, Literal, NoReturn

from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import InputMetric, resolve
from jaxmetrics.stats.simple import Sum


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

    span: Literal["interval", "lifetime"]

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
