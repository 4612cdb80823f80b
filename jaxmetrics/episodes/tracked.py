"""`Tracked`, a wrapper that taps the finished episodes of a gymnax or JaxMARL environment."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxmetrics.core import keys
from jaxmetrics.core.mean import Mean
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import resolve
from jaxmetrics.engine import layout
from jaxmetrics.episodes.fields import read_info
from jaxmetrics.episodes.tracker import Episodes

_MEAN = Mean()
_OTHER_SUITES = (
    "Tracked needs the API of gymnax or JaxMARL. For brax, jumanji and other suites, call "
    "jm.Episodes beside the environment, as docs/episodes.md shows, and pass what finished to "
    "Metrics.update or jm.tap."
)


@struct.dataclass
class TrackedState:
    """The wrapped environment's state, and its episode in progress."""

    env_state: Any
    episodes: Episodes


class Tracked:
    """Wraps a gymnax or JaxMARL environment, so that `step` taps each episode as it finishes.

    Use it to log episodes from a trainer whose code you cannot change. It wraps one environment,
    which the trainer may `vmap`. Wrap the trainer in `collect`, and the keys of `Episodes.metrics`
    appear under `key`. Every step counts, so evaluate on `unwrapped`, or on a second wrapper with
    another `key`.

    `step` returns what the wrapped one does: five values with `done`, or six with `terminated` and
    `truncated`. The wrapped state is `state.env_state`. Other attributes are passed through. In a
    JaxMARL environment each agent gets its own return, and `done["__all__"]` ends the episode.

    Args:
        env: An environment with `reset(key, ...)` and `step(key, state, action, ...)`, which resets
            itself when an episode ends.
        key: The key under which all results appear.
        over: The metric that pools the episodes. The default is the mean over the episodes since
            the last report.
        overrides: Other metrics for some keys, as in `Episodes.metrics`. If one of them reads
            another value, such as the codes of a `By`, that is taken from each step's `info`.
        **options: Those of `Episodes`, such as `gamma` and `info`. Here `autoreset` has the default
            `"same_step"`, as in gymnax.

    Attributes:
        unwrapped: `env` itself, with any other wrappers that it has.

    Example:
        >>> class Walk:  # ends after every second step
        ...     def reset(self, key, params=None):
        ...         return 0.0, 0
        ...     def step(self, key, time, action, params=None):
        ...         return 0.0, time + 1, action, time % 2 == 1, {}
        >>> env = jm.episodes.Tracked(Walk())
        >>> def play(key):
        ...     _, state = env.reset(key)
        ...     for action in (1.0, 2.0):
        ...         _, state, *_ = env.step(key, state, action)
        >>> _, metrics = jm.collect(play)(jm.Metrics(), jax.random.key(0))
        >>> jm.summarize(metrics)["episode"]["return"]
        3.0
    """

    _agents: tuple[Any, ...] = ()  # whose rewards are tracked, if the environment has several

    def __init__(
        self,
        env: Any,
        *,
        key: keys.Key = "episode",
        over: Metric = _MEAN,
        overrides: Any = None,
        **options: Any,
    ) -> None:
        if not (hasattr(env, "reset") and hasattr(env, "step")):
            raise TypeError(
                f"Tracked got {env!r:.80}. Pass an environment with reset and step, such as the "
                "first result of gymnax.make."
            )
        if "num_envs" in options:
            raise TypeError("Tracked wraps one environment. Leave out num_envs, and vmap it.")
        self.unwrapped = env
        self._key = keys.as_key(key)
        self._options: dict[str, Any] = {"autoreset": "same_step"} | options
        self._agents = () if "reward" in options else _agents_of(env)
        if self._agents:
            self._options["reward"] = dict.fromkeys(self._agents, 0.0)
        self._declaration = Episodes(**self._options).metrics(over, overrides=overrides)

    def reset(self, *args: Any, **kwargs: Any) -> tuple[Any, TrackedState]:
        """The wrapped `reset`, with no episode in progress."""
        results = self.unwrapped.reset(*args, **kwargs)
        if not (isinstance(results, tuple | list) and len(results) == 2):
            raise TypeError(
                f"The reset of {self.unwrapped!r:.80} returned a {type(results).__name__}, and not "
                f"(obs, state). {_OTHER_SUITES}"
            )
        observation, state = results
        return observation, TrackedState(state, Episodes(**self._options))

    def step(self, key: Any, state: TrackedState, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The wrapped `step`, which also taps the episode if this ends it."""
        if not isinstance(state, TrackedState):
            raise TypeError(
                f"Tracked.step got a {type(state).__name__}. Pass a random key and then the state "
                f"that this wrapper's reset returned, or call unwrapped.step. {_OTHER_SUITES}"
            )
        results = self.unwrapped.step(key, state.env_state, *args, **kwargs)
        if len(results) not in (5, 6):
            raise TypeError(
                f"The step of {self.unwrapped!r:.80} returned {len(results)} values. Tracked needs "
                "(obs, state, reward, done, info), or terminated and truncated in place of done."
            )
        observation, inner, reward, done, *truncated, info = results
        if not truncated and isinstance(info, Mapping) and "truncated" in info:
            truncated = [info["truncated"]]  # where gymnax's adapter for the old form keeps it
        if self._agents:  # some environments add the team's reward, under "__all__"
            reward = {agent: _scalar(reward[agent]) for agent in self._agents}
        episodes, finished = state.episodes.step(
            reward if "reward" in self._options else _scalar(reward),
            _flag(done),
            truncated=_flag(*truncated) if truncated else False,
            info=info,
        )
        self._tap(finished, info)
        return observation, TrackedState(inner, episodes), *results[2:]

    def tap_unfinished(self, state: TrackedState, *, info: Any = None) -> None:
        """Taps the episodes in progress as if they were truncated now. See `Episodes.unfinished`.

        Call it once, after an evaluation of fixed length, so that the longest episodes count too.

        Args:
            state: What the last `step` returned. It may have the leading axes of a `vmap`.
            info: That step's info, if a metric of `overrides` reads from it.
        """
        self._tap(state.episodes.unfinished(), info)

    def _tap(self, finished: dict[str, Any], info: Any) -> None:
        from jaxmetrics.taps.calls import tap_declared  # keeps `import jaxmetrics` quick

        values = keys.flatten(finished)
        for entry in layout.parse(self._declaration)[0]:
            for source, name in zip(entry.sources, resolve(entry.metric).sources, strict=False):
                if source not in values:  # such as the codes of a `By`
                    values[source] = read_info(keys.as_key(name), info)
        tap_declared(self._key, values, self._declaration)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "unwrapped":  # `copy` asks before it sets any attribute
            raise AttributeError(name)
        return getattr(self.unwrapped, name)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Tracked":
        # It never changes. rejax copies its environment, which gymnax's wrappers do not survive.
        return self

    def __repr__(self) -> str:
        return f"Tracked({self.unwrapped!r}, key={self._key!r})"


def _agents_of(env: Any) -> tuple[Any, ...]:
    """The agents of a JaxMARL environment, whose observations and rewards are dicts by agent."""
    if isinstance(getattr(env, "agents", None), list | tuple) and hasattr(env, "step_env"):
        # A wrapper may pass those attributes through, and yet act as a single agent's environment.
        with contextlib.suppress(TypeError):
            observation, _ = jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0)))
            if isinstance(observation, Mapping) and observation.keys() >= set(env.agents):
                return tuple(env.agents)
    return ()


def _flag(done: Any) -> Any:
    """Whether the episode is over. JaxMARL also has a flag for each agent, which resets nothing."""
    return _scalar(done.get("__all__", done) if isinstance(done, Mapping) else done)


def _scalar(value: Any) -> Any:
    """Some of gymnax's environments give a reward or a flag the shape (1,)."""
    return jnp.squeeze(value) if getattr(value, "shape", ()) == (1,) else value
