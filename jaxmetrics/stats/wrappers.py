"""Metrics that change where another metric's values come from, or how its devices merge."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, namespace
from jaxmetrics.core.feeds import Feed
from jaxmetrics.core.metric import Metric, State
from jaxmetrics.core.values import Input, as_floats, as_numbers

Transform = Callable[[Array], Array]


def transformed(given: Input, transform: Transform | None, timed: bool) -> Input:
    """The input with `transform` applied to the value of each tick."""
    if transform is None:
        return given
    numbers = as_numbers(f"The value of {given.key!r}", given.value)
    if numbers.dtype.kind not in "biu":  # the transform must not round in half precision
        numbers = jnp.asarray(as_floats(numbers))
    if not (timed and numbers.ndim):
        value = transform(numbers)
    elif isinstance(numbers, np.ndarray) and len(numbers):  # vmap would cut an int64 to 32 bits
        ticks = [transform(tick) for tick in numbers]
        value = namespace(*ticks).stack(ticks)
    else:
        value = jax.vmap(transform)(numbers)
    return dataclasses.replace(given, value=value)


def check_transform(metric: Metric, transform: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(
            f"{type(metric).__name__} got transform={transform!r}. Pass a function of an array."
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Wrapper(Metric):
    """Takes its shape, lifetime and mathematics from the `metric` field of its subclass."""

    shape: tuple[int, ...] = dataclasses.field(default=(), init=False)
    lifetime: bool = dataclasses.field(default=False, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self._inner, Metric):
            raise TypeError(
                f"{type(self).__name__} got metric={self._inner!r}. Pass one such as Mean()."
            )
        self._set(shape=self._inner.shape, lifetime=self._inner.lifetime)

    @property
    def _inner(self) -> Metric:
        return vars(self)["metric"]

    def init(self) -> State:
        return self._inner.init()

    def update(self, state: State, batch: Batch) -> State:
        return self._inner.update(state, batch)

    def merge(self, a: State, b: State) -> State:
        return self._inner.merge(a, b)

    def compute(self, state: State) -> Any:
        return self._inner.compute(state)

    def _settings(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("shape", "lifetime")}

    def _with_shape(self, shape: tuple[int, ...]) -> Self:
        reshaped = super()._with_shape(shape)
        reshaped._set(metric=self._inner._with_shape(shape))
        return reshaped


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Replicated(_Wrapper):
    """A metric of a value that is the same on every device, so that it counts once.

    Of two copies, merging keeps the one that has had more ticks.
    """

    metric: Metric

    def _sources(self) -> tuple[str, ...]:
        return self.metric._sources()

    def _storage(self) -> tuple[Metric, bool]:
        return self.metric._storage()[0], True

    def _feed(self, inputs: Sequence[Input], timed: bool) -> Feed:
        return self.metric._feed(inputs, timed)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class From(_Wrapper):
    """A metric that reads the value named `source` instead of its own key.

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
        if self.metric._sources():
            raise ValueError(f"{self.metric!r} already names its source. Declare it without From.")
        self._set(source=keys.as_key(self.source))

    def _sources(self) -> tuple[str, ...]:
        return (keys.as_key(self.source),)

    def _storage(self) -> tuple[Metric, bool]:
        return self.metric._storage()

    def _feed(self, inputs: Sequence[Input], timed: bool) -> Feed:
        return self.metric._feed([transformed(inputs[0], self.transform, timed)], timed)
