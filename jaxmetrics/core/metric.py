"""The protocol that every metric follows."""

import abc
import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import feeds
from jaxmetrics.core.axes import varying_like
from jaxmetrics.core.batch import Batch, flattened
from jaxmetrics.core.exact import Array
from jaxmetrics.core.feeds import Feed
from jaxmetrics.core.values import Input, as_floats

State = Any  # a pytree of arrays


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Metric(abc.ABC):
    """A frozen recipe for one statistic. It holds settings, never state.

    A subclass is written for one key and one stream of numbers. `Metrics` applies masks, skips
    non-finite values, and maps the recipe over keys, `shape` and devices. Settings must be
    hashable; declare them as the fields of a frozen dataclass.

    Attributes:
        shape: Trailing axes of the value that are kept apart, each element with its own state.
        lifetime: Whether the state survives `Metrics.reset()`.
    """

    shape: tuple[int, ...] = ()
    lifetime: bool = False

    _takes_floats = True  # false if `batch.values` is anything but one array of floats
    _computes_on_host = False  # true if `compute` works on a stack of NumPy states; not inherited

    def __init_subclass__(cls) -> None:
        # Equal metrics share compiled code, so `dataclass` must not add an equality that would
        # overlook the attributes of a later subclass.
        for name in ("__eq__", "__hash__"):
            if name not in vars(cls):
                setattr(cls, name, getattr(cls, name))
        for name in {"shape", "lifetime"} & vars(cls).keys() - inspect.get_annotations(cls).keys():
            raise TypeError(
                f"{cls.__name__} sets {name} without an annotation, so it would be ignored. Make "
                f"it a field, as in lifetime: bool = dataclasses.field(default=True, kw_only=True)."
            )

    def __post_init__(self) -> None:
        self._set(shape=self._sizes("shape", self.shape), lifetime=bool(self.lifetime))

    @abc.abstractmethod
    def init(self) -> State:
        """The state with no data: a pytree of arrays whose shapes and dtypes never change."""

    @abc.abstractmethod
    def update(self, state: State, batch: Batch) -> State:
        """The state after one tick. A metric that reads `batch.weights` accepts `Weighted`."""

    @abc.abstractmethod
    def merge(self, a: State, b: State) -> State:
        """Joins two states that ran side by side. Associative, with `init()` as its identity."""

    @abc.abstractmethod
    def compute(self, state: State) -> Any:
        """The result: an array or a dict of arrays, NaN where there is no data."""

    def split(self, state: State, n: int) -> State:
        """`n` states on a new leading axis that merge to `state`: by default it, then empties."""

        def parts(used: Array, empty: Array) -> Array:
            rest = jnp.broadcast_to(jnp.asarray(empty, used.dtype), (n - 1, *used.shape))
            return jnp.concatenate([used[None], rest])

        return jax.tree.map(parts, state, self.init())

    def extend(self, state: State, batch: Batch) -> State:
        """The state after a tick for each row of the batch: by default, a scan of `update`."""
        carry = varying_like(state, (state, batch))
        return jax.lax.scan(lambda state, tick: (self.update(state, tick), None), carry, batch)[0]

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), frozenset(vars(self).items())))

    def __repr__(self) -> str:
        return self._describe(functions=True)

    def _describe(self, functions: bool = False) -> str:
        """The recipe as checkpoints store it, without defaults that are promised not to change."""
        is_ours = type(self).__module__.startswith("jaxmetrics.")
        defaults = {
            each.name: each.default for each in dataclasses.fields(self if is_ours else Metric)
        }
        settings = [
            f"{name}={value._describe(functions) if isinstance(value, Metric) else repr(value)}"
            for name, value in sorted(self._settings().items())
            if value != defaults.get(name, dataclasses.MISSING)
            and (functions or not callable(value))
        ]
        return f"{type(self).__name__}({', '.join(settings)})"

    def _settings(self) -> dict[str, Any]:
        return vars(self)

    def _set(self, **settings: Any) -> None:
        vars(self).update(settings)

    def _sizes(self, name: str, sizes: Any) -> tuple[int, ...]:
        """A setting as a tuple of positive integers."""
        listed = tuple(sizes) if np.iterable(sizes) else (sizes,)
        if not all(isinstance(size, int | np.integer) and size >= 1 for size in listed):
            raise ValueError(
                f"{type(self).__name__} got {name}={sizes!r}. Pass integers of at least 1."
            )
        return tuple(map(int, listed))

    def _with_shape(self, shape: tuple[int, ...]) -> Self:
        reshaped = copy.copy(self)
        reshaped._set(shape=shape)
        return reshaped

    def _sources(self) -> tuple[str, ...]:
        """The names of the values that this reads, if not its own key."""
        return ()

    def _storage(self) -> tuple["Metric", bool]:
        """The metric that owns the state, and whether every device holds the same one."""
        return self, False

    def _coerce(self, key: str, numbers: Array) -> Any:
        """The observations in the type that `update` takes."""
        return as_floats(numbers)

    def _usable(self, values: Any) -> Array:
        """False for observations to skip and count as non-finite."""
        return functools.reduce(operator.and_, map(jnp.isfinite, jax.tree.leaves(values)))

    def _feed(self, inputs: Sequence[Input], timed: bool) -> Feed:
        """Checks the inputs of one tick, or of several if `timed`."""
        return feeds.checked(self, inputs[0], timed)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Unordered(Metric):
    """A metric for which ticks do not matter, so that many can be folded in as one."""

    def extend(self, state: State, batch: Batch) -> State:
        return self.update(state, flattened(batch))
