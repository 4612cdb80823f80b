"""`Metric`, the base class that says what a statistic is.

A metric is four pure functions over a state that it does not hold: `init`, `update`, `merge` and
`compute`. Its settings make it hashable, so it can be static data under `jit`, and their text
identifies its state in checkpoints. Read `protocol.py` next, for metrics with several inputs.
"""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.axes import varying_like
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array

_M = TypeVar("_M", bound="Metric")

State = Any  # a pytree of arrays

COMPUTE_ONLY = {"compute_only": True}  # marks a field that checkpoints ignore, as states do


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Metric(abc.ABC):
    """The base class of all metrics. A metric describes a statistic, and holds no data.

    To write your own, subclass it as a frozen dataclass whose fields are its settings, which must
    be hashable. Write `init`, `update`, `merge` and `compute` for one stream of numbers. `Metrics`
    applies masks, skips non-finite values, and takes care of `shape` and devices. For several
    inputs, exact integers or large sharded arrays, subclass `InputMetric` or `protocol.Unordered`.
    Test your metric with `testing.check_metric`.

    >>> class Peak(jm.Metric):
    ...     def init(self): return jnp.zeros(())
    ...     def update(self, state, batch): return jnp.maximum(state, abs(batch.values).max())
    ...     def merge(self, a, b): return jnp.maximum(a, b)
    ...     def compute(self, state): return state
    >>> jm.summarize(jm.Metrics().log("grad", jnp.array([2.0, -3.0]), Peak()))
    {'grad': 3.0}

    Attributes:
        shape: The last axes of the value, whose elements each get their own result. All other axes
            are pooled. With `shape=(8,)`, a value of shape `[batch, 8]` gives 8 results.
        lifetime: Whether the state survives `Metrics.reset()`, and so describes the whole run.
    """

    shape: tuple[int, ...] = ()
    lifetime: bool = False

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
        shape = checked_sizes(self, "shape", self.shape)
        vars(self).update(shape=shape, lifetime=bool(self.lifetime))

    @abc.abstractmethod
    def init(self) -> State:
        """The state with no data: a pytree of arrays whose shapes and dtypes never change."""

    @abc.abstractmethod
    def update(self, state: State, batch: Batch) -> State:
        """The state after one more batch.

        It may be that none of the batch's observations is valid. If the new state does not depend
        on `batch.weights`, logging a `Weighted` value raises an error.
        """

    @abc.abstractmethod
    def merge(self, a: State, b: State) -> State:
        """Joins two states that were updated side by side, such as those of two devices.

        It must be associative, and merging with `init()` must change nothing.
        """

    @abc.abstractmethod
    def compute(self, state: State) -> Any:
        """The result: an array or a dict of arrays, NaN where there is no data."""

    def split(self, state: State, n: int) -> State:
        """`n` states, on a new leading axis, that merge back to `state`.

        By default the first is `state` itself, and the others are empty.
        """

        def parts(used: Array, empty: Array) -> Array:
            rest = jnp.broadcast_to(jnp.asarray(empty, used.dtype), (n - 1, *used.shape))
            return jnp.concatenate([used[None], rest])

        return jax.tree.map(parts, state, self.init())

    def extend(self, state: State, batch: Batch) -> State:
        """The state after an `update` with each row of a `[time, observations]` batch, in order.

        By default it is a `scan` of `update`. Override it if you can do the same faster.
        """

        def step(state: State, tick: Batch) -> tuple[State, None]:
            return self.update(state, tick), None

        carry = varying_like(state, (state, batch))
        return jax.lax.scan(step, carry, batch)[0]

    def __setstate__(self, settings: dict[str, Any]) -> None:
        # One of ours that was stored before a setting existed gets that setting's default.
        for each in dataclasses.fields(self) if is_ours(self) else ():
            if each.default is not dataclasses.MISSING:
                vars(self)[each.name] = each.default
        vars(self).update(settings)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and settings_of(self) == settings_of(other)

    def __hash__(self) -> int:
        return hash((type(self), frozenset(settings_of(self).items())))

    def __repr__(self) -> str:
        return describe(self, functions=True)


def settings_of(metric: Metric) -> dict[str, Any]:
    """The attributes that tell a metric from others of its class."""
    cached = _cached_names(type(metric))
    return {k: v for k, v in vars(metric).items() if k not in cached} if cached else vars(metric)


def with_settings(metric: _M, /, **settings: Any) -> _M:
    """A copy with other settings, which are not checked."""
    changed = object.__new__(type(metric))
    vars(changed).update(settings_of(metric), **settings)
    return changed


def describe(metric: Metric, functions: bool = False) -> str:
    """The metric as checkpoints store it, without defaults that are promised not to change."""
    fields = {each.name: each for each in dataclasses.fields(metric)}
    settings = settings_of(metric)
    if _cached_names(type(metric)) and not functions:
        # Checkpoints of format 1 name whatever `init` caches, too.
        fresh = with_settings(metric)
        jax.eval_shape(fresh.init)
        settings = {k: v for k, v in vars(fresh).items() if _is_setting(v)}

    def is_implied(name: str, value: Any) -> bool:
        if name in fields and fields[name].metadata.get("inherited"):
            return True
        if name in fields and fields[name].metadata.get("compute_only") and not functions:
            return True
        if name in fields and value in fields[name].metadata.get("unstored", ()) and not functions:
            return True
        if is_ours(metric):
            return name in fields and value == fields[name].default
        return name in ("shape", "lifetime") and value == getattr(Metric, name)

    shown = [
        f"{name}={describe(value, functions) if isinstance(value, Metric) else repr(value)}"
        for name, value in sorted(settings.items())
        if not is_implied(name, value) and (functions or not callable(value))
    ]
    return f"{type(metric).__name__}({', '.join(shown)})"


def checked_sizes(metric: Metric, name: str, sizes: Any) -> tuple[int, ...]:
    """A setting as a tuple of positive integers."""
    listed = tuple(sizes) if np.iterable(sizes) else (sizes,)
    if not all(isinstance(size, int | np.integer) and size >= 1 for size in listed):
        raise ValueError(
            f"{type(metric).__name__} got {name}={sizes!r}. Pass integers of at least 1."
        )
    return tuple(map(int, listed))


def is_ours(metric: Metric) -> bool:
    return type(metric).__module__.startswith("jaxmetrics.")


def _is_setting(value: Any) -> bool:
    return isinstance(value, Hashable) and not isinstance(value, jax.Array)


@functools.cache
def _cached_names(kind: type) -> frozenset[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return frozenset(name for name, x in members if isinstance(x, functools.cached_property))
