"""Checks what a step is given. Shapes must match exactly, since broadcasting would miscount."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array, as_floats
from jaxmetrics.engine.values import as_flags, as_numbers
from jaxmetrics.episodes.fields import Field, read_info, read_rewards
from jaxmetrics.episodes.settings import EpisodeSettings
from jaxmetrics.episodes.stepping import Step


def checked_step(
    settings: EpisodeSettings,
    time: tuple[int, ...],
    envs: tuple[int, ...],
    reward: Any,
    done: ArrayLike,
    truncated: ArrayLike,
    info: Any,
    first: ArrayLike | None,
    discount: ArrayLike | None,
) -> Step:
    """The arguments of `step`, or of `rollout` if there is a `time` axis, as flags and floats."""
    leading = time + envs
    axes = ", then ".join(["time"] * len(time) + ["environments"] * bool(envs))
    axes = axes or "one environment, since it was made without num_envs"

    def flags(name: str, value: Any) -> Array:
        return as_flags(_checked(name, value, leading, axes))

    def optional_flags(name: str, value: Any) -> Array | None:
        return None if value is None or value is False else flags(name, value)

    def floats(name: str, field: Field, value: Any) -> Array:
        full = axes + (", then the example's shape" if field.shape else "")
        return as_floats(_checked(keys.join(name, field.key), value, leading + field.shape, full))

    def reward_floats(name: str, values: list[Any]) -> list[Array]:
        return [floats(name, *pair) for pair in zip(settings.rewards, values, strict=True)]

    done = flags("done", done)
    rewards = reward_floats("reward", read_rewards(settings.rewards, reward))
    transformed = None
    transform = settings.reward_transform
    if transform is not None:
        apply = jax.vmap(transform) if time else transform
        transformed = reward_floats("reward_transform", [apply(jnp.asarray(x)) for x in rewards])
    if discount is not None and np.ndim(discount) == 0:
        discount = jnp.full(leading, as_numbers("'discount'", discount))
    return Step(
        rewards,
        transformed,
        [floats("info", field, read_info(field.key, info)) for field in settings.info],
        done,
        optional_flags("truncated", truncated),
        optional_flags("first", first),
        None if discount is None else floats("discount", Field("", ()), discount),
    )


def _checked(name: str, value: Any, shape: tuple[int, ...], axes: str) -> Array:
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name!r} must be one array, but got a dict with the keys {list(value)[:8]}. Pass "
            "one of them, such as done['__all__'], or declare each in the example of reward or "
            "info."
        )
    array = as_numbers(repr(name), value)
    if array.shape != shape:
        raise ValueError(
            f"{name!r} has shape {array.shape}, but Episodes expects {shape}: {axes}. Reshape it, "
            "or give Episodes the right num_envs and an example of one environment's value. For "
            "arrays with a time axis, call rollout in place of step."
        )
    return array
