"""`Episodes`, the pytree that turns environment steps into finished episodes."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.axes import in_place_of
from jaxmetrics.core.exact import Array
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.values import as_flags, as_floats
from jaxmetrics.episodes import fields, stepping
from jaxmetrics.episodes.stepping import Progress, Settings, Step
from jaxmetrics.stats.simple import Counter

_MEAN = Mean()


@struct.dataclass(init=False, repr=False, eq=False)
class Episodes:
    """Running totals of the episodes in progress, which live beside the environments' state.

    Every leaf has the environment axis first, so it shards, reshapes and vmaps like that state.

    >>> episodes = jm.Episodes(1, autoreset="same_step")
    >>> metrics = jm.Metrics(episodes.metrics())
    >>> for reward, done in [(1.0, False), (2.0, True)]:
    ...     episodes, finished = episodes.step(jnp.array([reward]), jnp.array([done]))
    ...     metrics = metrics.update(finished)
    >>> jm.summarize(metrics)["return"]
    3.0

    Args:
        num_envs: How many environments step together.
        autoreset: Required. `"same_step"` if the step after a done opens a new episode, or
            `"next_step"` if it is a dummy to ignore.
        gamma: Adds `discounted_return` and `mean_discounted_return`.
        reward: An example of one environment's reward: a scalar by default, an array or a tree.
        info: An example of the info fields to track. Each is summed over the episode, unless its
            name or a parent's ends in `@step` (mean), `@max`, `@min`, `@last` or `@any`.
        reward_transform: Applied to each reward array for the discounted returns and
            `reward_per_step`, before the test for finiteness. `return` stays raw.
        limit: Count only each environment's first `limit` episodes and their steps.
        min_length: Adds `short`, which counts episodes of fewer steps.
    """

    _progress: Progress
    _settings: Settings = struct.field(pytree_node=False)

    def __init__(
        self,
        num_envs: int | None = None,
        *,
        autoreset: Literal["same_step", "next_step"] | None = None,
        gamma: float | None = None,
        reward: Any = None,
        info: Any = None,
        reward_transform: Callable[[Array], Array] | None = None,
        limit: int | None = None,
        min_length: int | None = None,
        _progress: Progress | None = None,
        _settings: Settings | None = None,
    ) -> None:
        if _settings is None:  # JAX rebuilds a pytree by passing its fields
            envs = (_positive("num_envs", num_envs),)
            _settings = Settings(
                _autoreset(autoreset),
                None if gamma is None else _gamma(gamma),
                fields.declare("reward", 0.0 if reward is None else reward),
                fields.declare_info(info),
                reward_transform,
                None if limit is None else _positive("limit", limit),
                None if min_length is None else _positive("min_length", min_length),
            )
            _progress = stepping.start(_settings, envs)
        vars(self).update(_progress=_progress, _settings=_settings)

    def step(
        self,
        reward: Any,
        done: Any,
        *,
        truncated: Any = False,
        info: Any = None,
        first: Any = None,
        discount: Any = None,
    ) -> tuple["Episodes", dict[str, Any]]:
        """Takes one step of every environment.

        Args:
            reward: Shaped like the constructor's example, after the environment axis.
            done: Non-zero where this step ends an episode.
            truncated: Non-zero where a time limit does; that ends the episode too.
            info: Holds the declared fields, with or without their suffixes.
            first: Non-zero on dummy steps that begin an episode. It drops an unfinished one.
            discount: The environment's own discount, for `mean_discounted_return`.

        Returns:
            The new tracker, and a nested dict of `Masked` values for `Metrics.update`.
        """
        given = self._checked((), reward, done, truncated, info, first, discount)
        progress, finished = stepping.step(self._settings, self._progress, given)
        return self._with(progress), finished

    def rollout(
        self,
        reward: Any,
        done: Any,
        *,
        truncated: Any = False,
        info: Any = None,
        first: Any = None,
        discount: Any = None,
    ) -> tuple["Episodes", dict[str, Any]]:
        """`step` with a leading time axis on every argument and result, for `Metrics.extend`."""
        ticks = np.shape(done)[:1] or (1,)
        given = self._checked(ticks, reward, done, truncated, info, first, discount)
        progress, finished = stepping.rollout(self._settings, self._progress, given)
        return self._with(progress), finished

    def metrics(self, over: Metric = _MEAN, *, overrides: Any = None) -> dict[str, Any]:
        """The declaration that matches what `step` returns.

        Args:
            over: How to aggregate each per-episode value. It takes the shape of each field.
            overrides: Other metrics for some keys, or for all the keys under a parent.
        """
        settings = self._settings
        shapes: dict[str, tuple[int, ...]] = {"length": (), "truncated": ()}
        for name in {"reward_per_step", *settings.reward_sums}:
            shapes |= {keys.join(name, field.key): field.shape for field in settings.rewards}
        shapes |= {f"info/{field.key}": field.shape for field in settings.info}
        counters = [name for name in stepping.COUNTERS if name != "short" or settings.min_length]
        declared = dict.fromkeys(sorted(shapes), over) | dict.fromkeys(counters, Counter())

        leaves = keys.walk(overrides, lambda node: isinstance(node, Metric))
        for parent, metric, _ in sorted(leaves, key=lambda leaf: len(leaf[0])):
            matched = [key for key in declared if f"{key}/".startswith(f"{parent}/")]
            if not matched:
                raise KeyError(f"Cannot override {parent!r}. {keys.suggestion(parent, declared)}")
            declared |= dict.fromkeys(matched, metric)
        return keys.nest(
            {key: _shaped(key, declared[key], shapes.get(key, ())) for key in declared}
        )

    def reset(self) -> "Episodes":
        """Forgets the episodes in progress and the count toward `limit`, as after a full reset."""
        zeros = jax.tree.map(jnp.zeros_like, self._progress)
        return self._with(in_place_of(zeros, self._progress))

    @property
    def complete(self) -> jax.Array:
        """Whether every environment has finished `limit` episodes."""
        if self._progress.finished is None:
            raise ValueError(
                "Episodes without a limit are never complete. Pass limit= to Episodes."
            )
        return jnp.all(self._progress.finished >= self._settings.limit)

    def __repr__(self) -> str:
        envs = np.shape(self._progress.length)
        return f"Episodes(envs={envs}, autoreset={self._settings.autoreset!r})"

    def _with(self, progress: Progress) -> "Episodes":
        return Episodes(_progress=progress, _settings=self._settings)

    def _checked(
        self,
        ticks: tuple[int, ...],
        reward: Any,
        done: Any,
        truncated: Any,
        info: Any,
        first: Any,
        discount: Any,
    ) -> Step:
        settings, leading = self._settings, ticks + self._progress.length.shape
        axes = "time, then environments" if ticks else "environments"

        def flags(name: str, value: Any) -> Array:
            return as_flags(fields.checked(name, value, leading, axes))

        def floats(name: str, field: fields.Field, value: Any) -> Array:
            full = axes + (", then the example's shape" if field.shape else "")
            key = keys.join(name, field.key)
            return as_floats(fields.checked(key, value, leading + field.shape, full))

        def reward_floats(name: str, values: list[Any]) -> list[Array]:
            return [floats(name, *pair) for pair in zip(settings.rewards, values, strict=True)]

        done = flags("done", done)
        rewards = reward_floats("reward", fields.read_rewards(settings.rewards, reward))
        transformed = None
        if transform := settings.reward_transform:
            apply = jax.vmap(transform) if ticks else transform
            transformed = reward_floats(
                "reward_transform", [apply(jnp.asarray(x)) for x in rewards]
            )
        if discount is not None and np.ndim(discount) == 0:
            discount = jnp.full(leading, discount)
        return Step(
            rewards,
            transformed,
            [floats("info", field, fields.read_info(field, info)) for field in settings.info],
            done,
            None if truncated is False or truncated is None else flags("truncated", truncated),
            None if first is None else flags("first", first),
            None if discount is None else floats("discount", fields.Field("", ()), discount),
        )


def _shaped(key: str, metric: Any, shape: tuple[int, ...]) -> Metric:
    if not isinstance(metric, Metric):
        raise TypeError(f"Key {key!r} needs a metric such as Mean(), but got {metric!r:.80}.")
    if metric.shape not in ((), shape):
        raise ValueError(
            f"Key {key!r} has shape {shape}, but got {metric!r}. Leave out shape=, since each "
            "key takes the shape of its field."
        )
    return metric._with_shape(shape)


def _positive(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value < 2**31:
        raise ValueError(f"Episodes got {name}={value!r}. Pass an integer from 1 to 2^31 - 1.")
    return int(value)


def _gamma(value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise ValueError(f"Episodes got gamma={value!r}. Pass a number from 0 to 1, such as 0.99.")
    return float(value)


def _autoreset(value: Any) -> str:
    if value not in ("same_step", "next_step"):
        raise (TypeError if value is None else ValueError)(
            f"Episodes got autoreset={value!r}. Pass 'same_step' if the step after a done opens a "
            "new episode (gymnax, brax, jaxmarl), or 'next_step' if it is a dummy (gymnasium)."
        )
    return value
