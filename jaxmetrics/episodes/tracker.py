"""`Episodes`, the pytree that turns environment steps into finished episodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct
from jax.typing import ArrayLike

from jaxmetrics.core import keys
from jaxmetrics.core.axes import in_place_of
from jaxmetrics.core.exact import Array
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import with_shape
from jaxmetrics.episodes import stepping
from jaxmetrics.episodes.fields import Field
from jaxmetrics.episodes.inputs import checked_step
from jaxmetrics.episodes.settings import EpisodeSettings, checked_count, checked_settings
from jaxmetrics.episodes.stepping import Progress
from jaxmetrics.stats.simple import Counter

_MEAN = Mean()
_PICKLE_VERSION = 1


@struct.dataclass(init=False, repr=False, eq=False)
class Episodes:
    """The running totals of each environment's episode in progress.

    It is a pytree, which you carry beside the environments' state. Call `step` or `rollout` with
    the rewards and done flags. They return a new `Episodes`, and the episodes that have just
    finished. Log those to a `Metrics` that was declared with `metrics`. If you cannot change the
    training loop, use `episodes.Tracked` instead.

    The first axis of each of its arrays is that of the environments, so you can shard, reshape and
    `vmap` it just as you do their state.

    Args:
        num_envs: How many environments step together. Leave it out for one environment, whose
            rewards and flags have no environment axis.
        autoreset: Required. Pass `"same_step"` if the step after a done flag is the first of a new
            episode, as in gymnax and brax. Pass `"next_step"` if that step only resets the
            environment and should be ignored, as in gymnasium.
        gamma: The discount factor. It adds the keys `discounted_return` and
            `mean_discounted_return`.
        reward: An example of one environment's reward, if that is an array or a tree and not a
            scalar.
        info: An example of one environment's info fields that you want to track. Each is summed
            over the episode, unless its name or a parent's ends in `@step` (the mean), `@max`,
            `@min`, `@last` or `@any`.
        reward_transform: A function of each reward array, such as a clip. The discounted returns
            and `reward_per_step` use its result, while `return` sums the raw rewards.
        limit: Count only each environment's first `limit` episodes and their steps. Use it to
            evaluate, since short episodes would otherwise be counted more often than long ones.
            Until all of them have ended, or `unfinished()` is logged, the results are NaN.
        min_length: Adds the key `short`, which counts the episodes with fewer steps than this.

    Example:
        >>> episodes = jm.Episodes(1, autoreset="same_step")
        >>> metrics = jm.Metrics(episodes.metrics())
        >>> for reward, done in [(1.0, False), (2.0, True)]:
        ...     episodes, finished = episodes.step(jnp.array([reward]), jnp.array([done]))
        ...     metrics = metrics.update(finished)
        >>> jm.summarize(metrics)["return"]
        3.0
    """

    # One entry, named after the settings, so that no checkpoint restores into other settings.
    _state: dict[str, Progress]
    _settings: EpisodeSettings = struct.field(pytree_node=False)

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
        _state: dict[str, Progress] | None = None,
        _settings: EpisodeSettings | None = None,
    ) -> None:
        if _settings is None:  # JAX rebuilds a pytree by passing its fields
            envs = () if num_envs is None else (checked_count("num_envs", num_envs),)
            _settings = checked_settings(
                autoreset, gamma, reward, info, reward_transform, limit, min_length
            )
            _state = {_settings.name: stepping.start(_settings, envs)}
        vars(self).update(_state=_state, _settings=_settings)

    def step(
        self,
        reward: Any,
        done: ArrayLike,
        *,
        truncated: ArrayLike = False,
        info: Any = None,
        first: ArrayLike | None = None,
        discount: ArrayLike | None = None,
    ) -> tuple["Episodes", dict[str, Any]]:
        """Adds one step of every environment to the running totals.

        Args:
            reward: Each environment's reward. After the environment axis, it is shaped like the
                constructor's example.
            done: Non-zero where this step ends an episode.
            truncated: Non-zero where a time limit is reached. That ends the episode too.
            info: A dict or an object with the declared info fields. Their names need no suffixes.
            first: Non-zero on steps that only begin an episode and have no reward, such as dm_env's
                `FIRST` steps. An episode that was still in progress there is dropped.
            discount: The environment's own discount, which only `mean_discounted_return` uses.

        Returns:
            The new `Episodes`, and a nested dict to pass to `Metrics.update`. Its values are
            `Masked`, so that only the episodes that ended on this step count.

        Example:
            >>> episodes = jm.Episodes(2, autoreset="same_step")
            >>> episodes, finished = episodes.step(jnp.array([1.0, 5.0]), jnp.array([False, True]))
            >>> finished["return"].value.tolist(), finished["return"].mask.tolist()
            ([1.0, 5.0], [False, True])
        """
        given = checked_step(
            self._settings, (), self._envs, reward, done, truncated, info, first, discount
        )
        progress, finished = stepping.step(self._settings, self._progress, given)
        return self._with(progress), finished

    def rollout(
        self,
        reward: Any,
        done: ArrayLike,
        *,
        truncated: ArrayLike = False,
        info: Any = None,
        first: ArrayLike | None = None,
        discount: ArrayLike | None = None,
    ) -> tuple["Episodes", dict[str, Any]]:
        """Adds many steps at once. It is `step` with a leading time axis on all arrays.

        Pass the finished episodes that it returns to `Metrics.extend`.

        Example:
            >>> episodes = jm.Episodes(autoreset="same_step")  # one environment
            >>> episodes, finished = episodes.rollout(jnp.ones(5), jnp.array([0, 1, 0, 0, 1]))
            >>> jm.summarize(jm.Metrics(episodes.metrics()).extend(finished))["length"]
            2.5
        """
        time = np.shape(done)[:1] or (1,)
        given = checked_step(
            self._settings, time, self._envs, reward, done, truncated, info, first, discount
        )
        progress, finished = stepping.rollout(self._settings, self._progress, given)
        return self._with(progress), finished

    def unfinished(self) -> dict[str, Any]:
        """The episodes in progress, in the form that `step` gives finished ones, as if truncated.

        Log this once, after an evaluation of fixed length. It counts the episodes that outlast the
        evaluation, which are the longest. With a `limit`, there are no results until you do.

        Example:
            >>> episodes = jm.Episodes(2, autoreset="same_step", limit=1)
            >>> dones = jnp.array([[True, False], [False, False], [False, False]])
            >>> episodes, finished = episodes.rollout(jnp.ones((3, 2)), dones)
            >>> metrics = jm.Metrics(episodes.metrics()).extend(finished)
            >>> results = jm.summarize(metrics.update(episodes.unfinished()))
            >>> results["return"], results["truncated"]
            (2.0, 0.5)
        """
        return stepping.unfinished(self._settings, self._progress)

    def metrics(self, over: Metric = _MEAN, *, overrides: Any = None) -> dict[str, Any]:
        """The metrics to declare for the finished episodes that `step` and `rollout` return.

        Args:
            over: The metric that pools the episodes' returns, lengths and other values. The default
                is the mean over the episodes since the last report. A `Window` should be at least
                as large as the number of environments, which may all finish on one step. Leave out
                `shape`, which is set for each key.
            overrides: A dict of other metrics for some keys, such as `{"length": jm.Max()}`. The
                name of a parent stands for all the keys under it.

        Returns:
            A nested dict of metrics, for `Metrics`.

        Example:
            >>> episodes = jm.Episodes(4, autoreset="same_step")
            >>> declaration = episodes.metrics(jm.Max(), overrides={"length": jm.Min()})
            >>> declaration["return"], declaration["length"], declaration["count"]
            (Max(), Min(), Counter())
        """
        return _declaration(self._settings, over, overrides)

    def reset(self) -> "Episodes":
        """Forgets the episodes in progress. Use it when you reset the environments yourself.

        The count toward `limit` starts again too.

        Example:
            >>> episodes, _ = jm.Episodes(autoreset="same_step").step(1.0, False)
            >>> float(episodes.reset().step(2.0, True)[1]["return"].value)
            2.0
        """
        zeros = jax.tree.map(jnp.zeros_like, self._progress)
        return self._with(in_place_of(zeros, self._progress))

    @property
    def complete(self) -> jax.Array:
        """Whether every environment has finished `limit` episodes.

        Inside `pmap` or `shard_map`, it covers only that device's environments.

        Example:
            >>> episodes = jm.Episodes(autoreset="same_step", limit=1)
            >>> bool(episodes.complete), bool(episodes.step(1.0, True)[0].complete)
            (False, True)
        """
        if self._progress.finished is None or self._settings.limit is None:
            raise ValueError(
                "Episodes without a limit are never complete. Pass limit= to Episodes."
            )
        return jnp.all(self._progress.finished >= self._settings.limit)

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle outlives the classes that hold it here."""
        settings = {
            x.name: getattr(self._settings, x.name) for x in dataclasses.fields(self._settings)
        }
        for name in ("rewards", "info"):
            settings[name] = {field.key: field.shape for field in settings[name]}
        arrays = serialization.to_state_dict(self._progress)
        return {"version": _PICKLE_VERSION, "settings": settings, "arrays": arrays}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "version" not in stored:  # the attributes themselves, as jaxmetrics 0.1.0 stored them
            vars(self).update(stored)
            return
        if stored["version"] != _PICKLE_VERSION:
            raise ValueError("These episodes were pickled by a later release. Upgrade jaxmetrics.")
        fields = {
            name: tuple(Field(key, shape) for key, shape in stored["settings"][name].items())
            for name in ("rewards", "info")
        }
        settings = EpisodeSettings(**stored["settings"] | fields)
        progress = serialization.from_state_dict(stepping.start(settings, ()), stored["arrays"])
        vars(self).update(_state={settings.name: progress}, _settings=settings)

    def __repr__(self) -> str:
        return f"Episodes(envs={np.shape(self._progress.length)}, {self._settings.description})"

    @property
    def _progress(self) -> Progress:
        return self._state[self._settings.name]

    @property
    def _envs(self) -> tuple[int, ...]:
        return self._progress.length.shape

    def _with(self, progress: Progress) -> "Episodes":
        return Episodes(_state={self._settings.name: progress}, _settings=self._settings)


def _declaration(settings: EpisodeSettings, over: Metric, overrides: Any) -> dict[str, Any]:
    shapes = {key: each.shape for key, each in settings.aggregates.items()}
    shapes |= {keys.join("reward_per_step", field.key): field.shape for field in settings.rewards}
    shapes |= {"length": (), "truncated": ()}
    counters = ["count", "steps", "nonfinite_rewards"] + ["short"] * bool(settings.min_length)
    declared = dict.fromkeys(sorted(shapes), over) | dict.fromkeys(counters, Counter())

    leaves = keys.walk(overrides or {}, lambda node: node is None or isinstance(node, Metric))
    for parent, metric, _ in sorted(leaves, key=lambda leaf: len(leaf[0])):  # the innermost wins
        matched = [key for key in declared if f"{key}/".startswith(f"{parent}/")]
        if not matched:
            raise KeyError(f"Cannot override {parent!r}. {keys.suggestion(parent, declared)}")
        declared |= dict.fromkeys(matched, metric)
    return keys.nest({key: _shaped(key, declared[key], shapes.get(key, ())) for key in declared})


def _shaped(key: str, metric: Metric, shape: tuple[int, ...]) -> Metric:
    if not isinstance(metric, Metric):
        raise TypeError(f"Key {key!r} needs a metric such as Mean(), but got {metric!r:.80}.")
    if metric.shape not in ((), shape):
        raise ValueError(
            f"Key {key!r} has shape {shape}, but got {metric!r}. Leave out shape=, since each "
            "key takes the shape of its field."
        )
    return with_shape(metric, shape)


def _to_state_dict(episodes: Episodes) -> dict[str, Any]:
    return serialization.to_state_dict(episodes._state)


def _from_state_dict(target: Episodes, stored: dict[str, Any]) -> Episodes:
    if stored.keys() != target._state.keys():
        raise ValueError(
            f"These episodes were not saved with {target._settings.description}. Restore into "
            "an Episodes with the settings that were saved, or reset the environments and start "
            "a new one."
        )
    return target._with(serialization.from_state_dict(target._progress, *stored.values()))


serialization.register_serialization_state(
    Episodes, _to_state_dict, _from_state_dict, override=True
)
