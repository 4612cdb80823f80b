"""The arithmetic of one environment step, on inputs that have been checked.

Shapes under `jit` are fixed, so a step cannot return a list of the episodes that ended. `_advance`
adds the step to every environment's running totals, and clears those whose episode ended.
`_finished` returns the totals of all environments, masked to those that ended.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec

from jaxmetrics.core import keys
from jaxmetrics.core.axes import compiled, varying_like
from jaxmetrics.core.exact import Array, Total, Tree, float_dtype
from jaxmetrics.engine.values import Masked, Screened
from jaxmetrics.episodes.fields import Field
from jaxmetrics.episodes.running import Running
from jaxmetrics.episodes.settings import EpisodeSettings
from jaxmetrics.stats.ema import decay_over

_UNROLL = 8

Finished = dict[str, Any]  # nested, with `Masked` leaves


class Step(NamedTuple):
    """The checked arguments of a step. Lists have an array for each declared field."""

    rewards: list[Array]
    transformed: list[Array] | None
    info: list[Array]
    done: Array
    truncated: Array | None
    first: Array | None
    discount: Array | None


class Progress(NamedTuple):
    """The episodes in progress, environment axis first. A part that is not needed is None."""

    length: Array
    running: dict[str, Running]
    carried_weight: Total | None  # gamma * d * w of the last step, for the mean discounted return
    awaiting_dummy: Array | None  # whether the next step only resets, with "next_step"
    finished: Array | None  # how many episodes have ended, which `limit` is compared with


@struct.dataclass
class OfOneEnvironment(Masked):
    """Marks the flags of one environment, so that a time axis is not taken for environments."""


class _Totals(NamedTuple):
    """Each episode so far, with this step included."""

    live: Array  # whether the step counts, which one that only resets does not
    ended: Array
    length: Array
    running: dict[str, Running]
    awaited: Array | None  # the `limit` at an environment's first step, less 1 at each end


def start(settings: EpisodeSettings, envs: tuple[int, ...]) -> Progress:
    running = {
        key: Running.zero(each.how, envs + each.shape) for key, each in settings.aggregates.items()
    }
    return Progress(
        jnp.zeros(envs, jnp.uint32),
        running,
        None if settings.gamma is None else jax.tree.map(jnp.asarray, Total.zero(envs)),
        jnp.zeros(envs, bool) if settings.autoreset == "next_step" else None,
        None if settings.limit is None else jnp.zeros(envs, jnp.uint32),
    )


@compiled(0)
def step(settings: EpisodeSettings, progress: Progress, given: Step) -> tuple[Progress, Finished]:
    progress, given = _sharded_alike(progress, jax.lax.stop_gradient(given))
    progress, totals = _advance(settings, progress, given, *_flags(given))
    finished = _finished(settings, totals, given, progress.length.ndim)
    # Without a barrier, each of a GPU's kernels for the metrics would redo the step, and the
    # running totals would have to be copied for them. These two are mostly masked by a constant.
    counters = {key: finished.pop(key) for key in ("steps", "nonfinite_rewards")}
    stored = functools.partial(jax.tree.map, jax.lax.optimization_barrier)
    finished = jax.lax.platform_dependent(finished, cpu=lambda x: x, default=stored)
    return progress, finished | counters


@compiled(0)
def rollout(
    settings: EpisodeSettings, progress: Progress, steps: Step
) -> tuple[Progress, Finished]:
    progress, steps = _sharded_alike(progress, jax.lax.stop_gradient(steps))

    def in_turn(unroll: int, progress: Progress, *inputs: Any) -> tuple[Progress, _Totals]:
        def advance(now: Progress, one_step: Any) -> tuple[Progress, _Totals]:
            return _advance(settings, now, *one_step)

        return jax.lax.scan(advance, progress, inputs, unroll=unroll)

    # An accelerator launches several kernels for each iteration of a loop. It can do without one
    # unless what a step adds depends on the steps before it.
    needs_order = settings.autoreset == "next_step" or settings.gamma is not None or settings.limit
    elsewhere = functools.partial(_by_doubling, settings)
    if needs_order or not len(steps.done):
        elsewhere = functools.partial(in_turn, _UNROLL)
    carry, on_cpu = varying_like(progress, (progress, steps)), functools.partial(in_turn, 1)
    progress, totals = jax.lax.platform_dependent(
        carry, steps, *_flags(steps), cpu=on_cpu, default=elsewhere
    )
    return progress, _finished(settings, totals, steps, progress.length.ndim)


@compiled(0)
def unfinished(settings: EpisodeSettings, progress: Progress) -> Finished:
    """The episodes in progress, ended by a truncated step that adds nothing to their totals."""

    def zeros(key: str) -> Array:
        return jnp.zeros_like(progress.running[key].steps, float_dtype())

    started = progress.length > 0
    rewards = [zeros(keys.join("return", field.key)) for field in settings.rewards]
    info = [zeros(f"info/{field.key}") for field in settings.info]
    given = Step(rewards, None, info, started, started, None, None)
    _, totals = _advance(settings, progress, given, jnp.zeros_like(started), started)
    if settings.limit:
        totals = totals._replace(awaited=-_awaited(settings, progress))
    return _finished(settings, totals, given, progress.length.ndim)


def _flags(given: Step) -> tuple[Array, Array]:
    """Where the step counts and where it ends an episode, before `autoreset` and `limit` apply."""
    live = jnp.ones_like(given.done) if given.first is None else ~given.first
    truncated = jnp.zeros_like(given.done) if given.truncated is None else given.truncated
    ends = jax.lax.platform_dependent(given.done, truncated, cpu=_either, default=jnp.logical_or)
    return live, live & ends


def _advance(
    settings: EpisodeSettings, progress: Progress, given: Step, live: Array, ended: Array
) -> tuple[Progress, _Totals]:
    if progress.awaiting_dummy is not None:
        live, ended = (flag & ~progress.awaiting_dummy for flag in (live, ended))
    if progress.finished is not None and settings.limit is not None:
        live, ended = (flag & (progress.finished < settings.limit) for flag in (live, ended))
    length = progress.length + live.astype(jnp.uint32)
    weights, carried = _discount_weights(settings, progress, given)

    running = {}

    def track(key: str, how: str, value: Array, finite: Array) -> None:
        added = Running.of(how, value, finite & _like(live, value))
        running[key] = progress.running[key].then(how, added)

    for field, raw, reward in _rewards(settings, given):
        for name in settings.reward_sums:
            value = raw if name == "return" else reward
            weighted = value * _like(weights[name], value) if name in weights else value
            track(keys.join(name, field.key), "sum", weighted, jnp.isfinite(value))
    for field, value in zip(settings.info, given.info, strict=True):
        track(f"info/{field.key}", field.suffix, value, jnp.isfinite(value))

    after = Progress(length, running, carried, None, None)
    after = _kept(live & ~ended, after)._replace(
        awaiting_dummy=None if progress.awaiting_dummy is None else ended,
        finished=None
        if progress.finished is None
        else progress.finished + ended.astype(jnp.uint32),
    )
    awaited = _awaited(settings, after) - _awaited(settings, progress) if settings.limit else None
    return after, _Totals(live, ended, length, running, awaited)


def _awaited(settings: EpisodeSettings, progress: Progress) -> Array:
    """How many of its `limit` episodes each environment that has begun has yet to finish.

    Every end changes it, so that no report halfway through an evaluation looks complete.
    """
    assert progress.finished is not None and settings.limit is not None
    has_begun = (progress.length > 0) | (progress.finished > 0)
    return jnp.where(has_begun, settings.limit - progress.finished.astype(jnp.int32), 0)


def _by_doubling(
    settings: EpisodeSettings, progress: Progress, steps: Step, live: Array, ended: Array
) -> tuple[Progress, _Totals]:
    """What a scan of `_advance` gives, in a number of passes that is the logarithm of its length.

    At first each step's totals cover only itself. Each pass adds the totals from `span` steps
    earlier, if those are of the same episode, and so doubles the number of steps that they cover.
    """
    ticks, continues = len(live), live & ~ended

    def padded(leaf: Array, before: int) -> Array:
        widths = [(before, ticks - before - len(leaf), 0)] + [(0, 0, 0)] * (leaf.ndim - 1)
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), widths)

    at_first_step = jax.tree.map(lambda leaf: padded(leaf[None], 0), progress)
    _, alone = _advance(settings, at_first_step, steps, live, ended)
    length, running = alone.length, alone.running
    same_episode = padded(continues, 1)
    for span in (2**power for power in range((ticks - 1).bit_length())):
        earlier = jax.tree.map(functools.partial(padded, before=span), (length, running))
        earlier_length, earlier_running = _kept(same_episode, earlier)
        length += earlier_length
        running = {
            key: earlier_running[key].then(each.how, running[key])
            for key, each in settings.aggregates.items()
        }
        same_episode &= padded(same_episode, span)
    last = jax.tree.map(lambda leaf: leaf[-1], Progress(length, running, None, None, None))
    return _kept(continues[-1], last), _Totals(live, ended, length, running, None)


def _finished(settings: EpisodeSettings, totals: _Totals, given: Step, env_axes: int) -> Finished:
    """The dict that `step` returns. A rollout makes it once for all its steps, after the scan."""
    live, ended, length, running, awaited = totals
    finished: dict[str, Masked] = {}

    def finish(key: str, source: str, bad: Array, divisor: Array | None = None) -> None:
        """`bad` counts at the step itself, so that a run is warned of even if no episode ends."""
        value, has_data = running[source].result(settings.aggregates[source].how)
        finished[key] = Screened(
            value if divisor is None else value / _like(divisor, value),
            has_data & _like(ended, value),
            bad & _like(live, bad),
            None if awaited is None else _like(awaited, value),
        )

    steps, skipped = jnp.maximum(length, 1).astype(float_dtype()), jnp.zeros_like(length)
    for field, raw, reward in _rewards(settings, given):
        for name in sorted({"reward_per_step", *settings.reward_sums}):
            summed = name if name in settings.reward_sums else "return"
            finish(
                keys.join(name, field.key),
                keys.join(summed, field.key),
                bad=~jnp.isfinite(raw if name == "return" else reward),
                divisor=steps if name in ("reward_per_step", "mean_discounted_return") else None,
            )
        bad = ~(jnp.isfinite(raw) & jnp.isfinite(reward))
        skipped += bad.sum(axis=tuple(range(live.ndim, bad.ndim)), dtype=jnp.uint32)
    for field, value in zip(settings.info, given.info, strict=True):
        key = f"info/{field.key}"
        finish(key, key, bad=jnp.isinf(value))  # NaN means that it has no value

    truncated = jnp.zeros_like(ended) if given.truncated is None else given.truncated
    finished["length"] = Screened(length, ended, awaited=awaited)
    finished["truncated"] = Screened(truncated, ended, awaited=awaited)
    finished["count"] = Masked(ended, ended)
    finished["steps"] = Masked(live, live)
    scalar_reward = [field.shape for field in settings.rewards] == [()]
    finished["nonfinite_rewards"] = Masked(skipped > 0 if scalar_reward else skipped, live)
    if settings.min_length is not None:
        wrapper = Masked if env_axes else OfOneEnvironment
        finished["short"] = wrapper(ended & (length < settings.min_length), ended)
    return keys.nest(finished)


def _rewards(settings: EpisodeSettings, given: Step) -> Iterator[tuple[Field, Array, Array]]:
    """Each reward field, with its raw and its transformed value."""
    return zip(settings.rewards, given.rewards, given.transformed or given.rewards, strict=True)


def _either(done: Array, truncated: Array) -> Array:
    """`done | truncated`, as a reduction.

    A CPU stores a reduction's result, but would repeat a plain OR, and with it the environment's
    own test for the end, inside every kernel that follows.
    """
    is_first = jnp.arange(2).reshape(2, *[1] * done.ndim) == 0
    return jnp.where(is_first, done[None], truncated[None]).any(axis=0)


def _discount_weights(
    settings: EpisodeSettings, progress: Progress, given: Step
) -> tuple[dict[str, Array], Total | None]:
    """This step's weight in each discounted sum, and what it carries to the next step."""
    gamma = settings.gamma
    if gamma is None or progress.carried_weight is None:
        return {}, None
    ones = jnp.ones_like(progress.length, float_dtype())
    # A running product of a rounded gamma would drift over a long episode.
    power, _ = decay_over(progress.length, math.log(gamma) if gamma else -math.inf)
    weight = progress.carried_weight + Total.of(ones)
    discount = ones if given.discount is None else given.discount
    carried = weight.decayed(gamma * discount, (1 - gamma) + gamma * (1 - discount))
    return {"discounted_return": power, "mean_discounted_return": weight.high}, carried


def _sharded_alike(progress: Progress, given: Step) -> tuple[Progress, Step]:
    """If any array has its environments sharded over Explicit mesh axes, shards all that way.

    JAX will not mix sharded and replicated arrays in a `where`, nor change a `scan` carry's type.
    """
    env_axes = progress.length.ndim
    time_axes = given.done.ndim - env_axes
    for skipped, tree in ((0, progress), (time_axes, given)):
        for leaf in jax.tree.leaves(tree):
            sharding = jax.typeof(leaf).sharding
            envs = sharding.spec[skipped : skipped + env_axes]
            if any(envs):
                state = NamedSharding(sharding.mesh, PartitionSpec(*envs))
                steps = NamedSharding(sharding.mesh, PartitionSpec(*[None] * time_axes, *envs))
                return jax.sharding.reshard(progress, state), jax.sharding.reshard(given, steps)
    return progress, given


def _kept(where: Array, totals: Tree) -> Tree:
    """The totals of the environments for which `where` holds, and empty ones for the others."""
    return jax.tree.map(lambda x: jnp.where(_like(where, x), x, jnp.zeros_like(x)), totals)


def _like(per_env: Array, value: Array) -> Array:
    """Adds axes of size 1 for a field's own shape."""
    return jnp.expand_dims(per_env, tuple(range(per_env.ndim, value.ndim)))
