"""Metrics that change where another metric's values come from, or how its devices merge."""

import dataclasses
from typing import Any, final

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Transform, Wrapper


def check_transform(metric: Metric, transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(
            f"{type(metric).__name__} got transform={transform!r}. Pass a function of an array."
        )


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Replicated(Wrapper):
    """A metric of a value that is the same on every device, so that it counts once.

    Of two copies, merging keeps the one that has had more ticks.

    >>> parts = jm.Metrics({"updates": jm.Replicated(jm.Counter())}).split(4)
    >>> jm.summarize(jax.vmap(lambda part: part.update({"updates": 1}))(parts).combine())
    {'updates': 1}
    """

    metric: Metric

    replicated = True

    def canonical(self) -> Metric:
        return self.inner.canonical()


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class From(Wrapper):
    """A metric that reads the value named `source` instead of its own key.

    >>> wins = jm.From("reward", jm.Counter(), transform=lambda reward: reward > 0)
    >>> jm.summarize(jm.Metrics({"wins": wins}).update({"reward": jnp.array([0.0, 6.0])}))
    {'wins': 1}

    Attributes:
        source: The value's name, relative to the dict in which this is declared.
        metric: What to measure.
        transform: A function applied to the value before it is masked and screened. It is
            compared by identity, and checkpoints ignore it.
    """

    source: keys.Key
    metric: Metric
    transform: Transform | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_transform(self, self.transform)
        if self.inner.sources or self.inner.transform:
            raise ValueError(f"{self.metric!r} already names its source. Declare it without From.")
        vars(self).update(source=keys.as_key(self.source))

    @property
    def sources(self) -> tuple[keys.Key, ...]:  # type: ignore[override]
        return (self.source,)

    def canonical(self) -> Metric:
        return self.inner.canonical()
