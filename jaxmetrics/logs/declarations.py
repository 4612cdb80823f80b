"""What `add_metrics` takes besides the catalogue: metrics that need a clock or a carry."""

import dataclasses

from jaxmetrics.core.keys import Key
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Transform, resolve
from jaxmetrics.loggers.metrics import HostMetric, canonical
from jaxmetrics.stats.ema import Ema
from jaxmetrics.stats.simple import Sum


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rate(HostMetric):
    """The sum of a named value per second since the last `reset`, such as frames per second.

    >>> from jaxmetrics import logs
    >>> log = logs.getLogger("rate")
    >>> log.add_metrics({"fps": logs.Rate("frames")})
    >>> log.put(frames=64)
    >>> log.summarize()["fps"] > 0
    True

    Attributes:
        source: The value's name, relative to the dict in which this is declared.
        lifetime: Measure from `add_metrics` on instead.
    """

    source: Key
    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)

    sources = property(lambda self: (self.source,))

    def _kept_as(self) -> Metric:
        return Sum(lifetime=self.lifetime)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodic(HostMetric):
    """A metric of the returns of finished episodes. An episode in progress survives `reset`.

    The two values are numbers, or arrays of one shape with an element for each environment.

    >>> from jaxmetrics import logs
    >>> log = logs.getLogger("episodic")
    >>> log.add_metrics({"return": logs.Episodic("reward", "done")})
    >>> for done in (False, True, False):
    ...     log.put(reward=1.5, done=done)
    >>> log.summarize()
    {'return': 3.0}

    Attributes:
        reward: The name of the value to sum over each episode.
        done: The name of the value that is non-zero on an episode's last step.
        over: How to aggregate the returns.
        transform: A function applied to each reward.
    """

    reward: Key
    done: Key
    _: dataclasses.KW_ONLY
    over: Metric = dataclasses.field(default_factory=Mean)
    transform: Transform | None = None
    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)
    lifetime: bool = dataclasses.field(default=False, init=False)

    sources = property(lambda self: (self.reward, self.done))

    def _kept_as(self) -> Metric:
        return canonical(self.over)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Smoothed(HostMetric):
    """An EMA of another metric's results, with one step at each `summarize` that has new data.

    >>> from jaxmetrics import logs
    >>> log = logs.getLogger("smoothed")
    >>> log.add_metrics({"loss": logs.Smoothed(jm.Mean(), 0.25)})
    >>> for losses in ([2, 6], [8]):
    ...     log.put(loss=losses)
    ...     print(log.summarize())
    {'loss': 4.0}
    {'loss': 5.0}

    Attributes:
        metric: Gives one number, and starts afresh after each `summarize`.
        coeff: The weight of the newest result.
    """

    metric: Metric
    coeff: float
    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)
    lifetime: bool = dataclasses.field(default=True, init=False)

    sources = property(lambda self: resolve(self.metric).sources)
    transform = property(lambda self: resolve(self.metric).transform)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.metric, Metric):
            raise TypeError(f"Smoothed got metric={self.metric!r}. Pass one such as Mean().")

    def _kept_as(self) -> Metric:
        return Ema(self.coeff)
