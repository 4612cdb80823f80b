"""Healthy runs whose target moves: PPO, with its actor and critic in one module."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

import jaxmetrics as jm

ENVS, HORIZON, UPDATES, EPOCHS, DISCOUNT = 8, 64, 200, 4, 0.99


class ActorCritic(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        def tower(outputs: int, gain: float) -> jax.Array:
            hidden = x
            for _ in range(2):
                hidden = nn.tanh(nn.Dense(32, kernel_init=nn.initializers.orthogonal(1.4))(hidden))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(gain))(hidden)

        return nn.log_softmax(tower(self.actions, 0.01)), tower(1, 1.0)[..., 0]


@dataclasses.dataclass(frozen=True)
class Ppo:
    environment: str
    seed: int = 0
    rate: float = 3e-3
    trace: float = 0.95  # GAE's lambda

    def log_to(self, folder: Path) -> None:
        start, update = _program(self.environment, self.trace)
        state, metrics = start(jax.random.key(self.seed)), jm.Metrics()
        with jm.Reporter([jm.writers.Jsonl(folder)]) as reporter:
            for number in range(1, UPDATES + 1):
                state, metrics = update(metrics, *state, self.rate)
                metrics = reporter.report(metrics, number * ENVS * HORIZON)


@functools.cache
def _program(name: str, trace: float) -> tuple[Any, Any]:
    env, _ = gymnax.make(name)
    model = ActorCritic(env.num_actions)
    optimizer = jm.watch(optax.chain(optax.clip_by_global_norm(0.5), optax.scale_by_adam()))

    def start(key: jax.Array) -> Any:
        seen, worlds = jax.vmap(env.reset)(jax.random.split(key, ENVS))
        seen = seen.reshape(ENVS, -1)
        params = model.init(key, seen)
        return params, optimizer.init(params), (seen, worlds, jnp.zeros(ENVS)), key

    def loss(params: Any, seen: Any, actions: Any, old: Any, gains: Any, targets: Any) -> Any:
        log_odds, values = jm.instrument(model.apply)(params, seen)
        ratios = jnp.exp(jnp.take_along_axis(log_odds, actions[..., None], -1)[..., 0] - old)
        policy = -jnp.minimum(ratios * gains, jnp.clip(ratios, 0.8, 1.2) * gains).mean()
        value = jnp.mean((values - targets) ** 2)
        return jm.tap("loss", jm.tap("policy_loss", policy) + 0.5 * jm.tap("value_loss", value))

    def update(params: Any, moments: Any, playing: Any, key: jax.Array, rate: float) -> Any:
        def act(playing: Any, key: jax.Array) -> Any:
            seen, worlds, returns = playing
            log_odds, values = model.apply(params, seen)
            actions = jax.random.categorical(key, log_odds)
            step_keys = jax.random.split(key, ENVS)
            later, worlds, rewards, ended, cut, _ = jax.vmap(env.step)(step_keys, worlds, actions)
            done = ended | cut
            jm.tap("return", returns + rewards, mask=done)
            old = log_odds[jnp.arange(ENVS), actions]
            playing = later.reshape(ENVS, -1), worlds, jnp.where(done, 0, returns + rewards)
            return playing, (seen, actions, old, values, rewards, DISCOUNT * ~done)

        def look_back(later: Any, now: Any) -> Any:
            (gain, next_value), (value, reward, discount) = later, now
            gain = reward + discount * (next_value + trace * gain) - value
            return (gain, value), gain

        def learn(state: Any, _: None) -> Any:
            params, moments = state
            grads = jax.grad(loss)(params, *taken, jax.nn.standardize(gains, None), gains + values)
            updates, moments = optimizer.update(grads, moments, params)
            return (jax.tree.map(lambda x, u: x - rate * u, params, updates), moments), None

        key, acting = jax.random.split(key)
        playing, steps = jax.lax.scan(act, playing, jax.random.split(acting, HORIZON))
        taken, values = steps[:3], steps[3]
        last = jnp.zeros(ENVS), model.apply(params, playing[0])[1]
        _, gains = jax.lax.scan(look_back, last, steps[3:], reverse=True)
        (params, moments), _ = jax.lax.scan(learn, (params, moments), length=EPOCHS)
        return params, moments, playing, key

    return jax.jit(start), jax.jit(jm.collect(update))
