"""What `add_metrics` takes besides the catalogue: metrics that need a clock or a carry."""

import dataclasses

from jaxmetrics.core.keys import Key
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Transform


@dataclasses.dataclass(frozen=True)
class Rate:
    """The sum of a named value per second since the last `reset`, such as frames per second.

    Attributes:
        source: The value's name, relative to the dict in which this is declared.
        lifetime: Measure from `add_metrics` on instead.
    """

    source: Key
    lifetime: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Episodic:
    """A metric of the returns of finished episodes. An episode in progress survives `reset`.

    The two values are numbers, or arrays of one shape with an element for each environment.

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


@dataclasses.dataclass(frozen=True)
class Smoothed:
    """An EMA of another metric's results, with one step at each `summarize` that has new data.

    Attributes:
        metric: Gives one number, and starts afresh after each `summarize`.
        coeff: The weight of the newest result.
    """

    metric: Metric | Rate | Episodic
    coeff: float
