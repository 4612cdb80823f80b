"""The settings of `Episodes`, which are static under `jit`, and the checks on them."""

import dataclasses
import functools
import hashlib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array
from jaxmetrics.episodes.fields import Field, declare, declare_info


class Aggregate(NamedTuple):
    """One running value of each environment's episode."""

    how: str  # "sum", or an info field's suffix
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class EpisodeSettings:
    autoreset: str
    gamma: float | None
    rewards: tuple[Field, ...]
    info: tuple[Field, ...]
    reward_transform: Callable[[Array], Array] | None
    limit: int | None
    min_length: int | None

    @property
    def reward_sums(self) -> list[str]:
        """The sums that each reward field needs."""
        transformed = ["reward_per_step"] if self.reward_transform else []
        discounted = [] if self.gamma is None else ["discounted_return", "mean_discounted_return"]
        return ["return", *transformed, *discounted]

    @functools.cached_property
    def aggregates(self) -> dict[str, Aggregate]:
        sums = {
            keys.join(name, field.key): Aggregate("sum", field.shape)
            for field in self.rewards
            for name in self.reward_sums
        }
        return sums | {f"info/{x.key}": Aggregate(x.suffix, x.shape) for x in self.info}

    @property
    def description(self) -> str:
        """The settings that the totals depend on. Checkpoints store a hash of this text."""
        rewards = {field.key: field.shape for field in self.rewards}
        given = {
            "autoreset": repr(self.autoreset),
            "gamma": self.gamma,
            "reward": rewards.get("", rewards) or None,
            "info": {field.key: field.shape for field in self.info} or None,
            "reward_transform": None if self.reward_transform is None else "...",
            "limit": self.limit,
        }
        return ", ".join(f"{name}={value}" for name, value in given.items() if value is not None)

    @functools.cached_property
    def name(self) -> str:
        """The state's path in the pytree."""
        return f"Episodes_{hashlib.sha256(self.description.encode()).hexdigest()[:16]}"


Settings = EpisodeSettings  # its name in the oldest pickles


def checked_settings(
    autoreset: str | None,
    gamma: float | None,
    reward: Any,
    info: Any,
    reward_transform: Callable[[Array], Array] | None,
    limit: int | None,
    min_length: int | None,
) -> EpisodeSettings:
    """The settings for these arguments of `Episodes`."""
    if autoreset is None or autoreset not in ("same_step", "next_step"):
        raise (TypeError if autoreset is None else ValueError)(
            f"Episodes got autoreset={autoreset!r}. Pass 'same_step' if the step after a done flag "
            "is the first of a new episode (gymnax, brax, jaxmarl), or 'next_step' if it only "
            "resets the environment (gymnasium)."
        )
    if not (gamma is None or (isinstance(gamma, numbers.Real) and 0 <= float(gamma) <= 1)):
        raise ValueError(
            f"Episodes got gamma={gamma!r}. Pass a Python number from 0 to 1, such as 0.99."
        )
    if not (reward_transform is None or callable(reward_transform)):
        raise TypeError(
            f"Episodes got reward_transform={reward_transform!r}. Pass a function of an array, "
            "such as jnp.sign."
        )
    return EpisodeSettings(
        autoreset,
        None if gamma is None else float(gamma),
        declare("reward", 0.0 if reward is None else reward),
        declare_info(info),
        reward_transform,
        None if limit is None else checked_count("limit", limit),
        None if min_length is None else checked_count("min_length", min_length),
    )


def checked_count(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value < 2**31:
        raise ValueError(f"Episodes got {name}={value!r}. Pass an integer from 1 to 2^31 - 1.")
    return int(value)
