"""PPO for gymnax's CartPole, as pure functions that know nothing of logging.

`ppo.py` and `ppo_in_one_jit.py` train this agent and measure what `update` returns.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

NUM_ACTIONS = 2
NUM_ENVS = 128  # over all devices
ROLLOUT_STEPS = 128
UPDATES = 60
EPOCHS = 4
MINIBATCHES = 4
LEARNING_RATE = 1e-3
GAMMA = 0.99
LAMBDA = 0.95
CLIP = 0.2
VALUE_WEIGHT = 0.5
ENTROPY_WEIGHT = 0.01
REWARD_SCALE = 0.1  # keeps the values near the scale that the network starts at


def optimizer(learning_rate: float | Array) -> optax.GradientTransformation:
    """Adam, whose learning rate may be traced, and falls to a hundredth over the training."""
    steps = UPDATES * EPOCHS * MINIBATCHES
    schedule = optax.linear_schedule(learning_rate, learning_rate / 100, steps)
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(schedule))


@functools.cache
def cartpole() -> Any:
    """The environment. Importing gymnax fixes JAX's devices, so it waits until they are chosen."""
    with jax.ensure_compile_time_eval():  # its constants must not become part of a trace
        import gymnax

    return gymnax.make("CartPole-v1")[0]


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        def mlp(x: Array, outputs: int, scale: float) -> Array:
            for _ in range(2):
                x = nn.tanh(nn.Dense(64)(x))
            return scale * nn.Dense(outputs)(x)

        return nn.log_softmax(mlp(obs, NUM_ACTIONS, 0.1)), mlp(obs, 1, 1.0)[..., 0]


class Agent(NamedTuple):
    """All that one device carries from one update to the next."""

    params: Any
    optimizer_state: Any
    env_state: Any
    obs: Array
    key: Array


class Rollout(NamedTuple):
    """Transitions, with the axes `[time, environment]`."""

    obs: Array
    action: Array
    log_prob: Array
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Array  # before any reset


def init(seed: Array, axis_name: str | None = None, num_envs: int = NUM_ENVS) -> Agent:
    """A new agent. The devices of `axis_name` get equal weights and share out the environments."""
    params_key, key = jax.random.split(jax.random.key(seed))
    if axis_name is not None:
        key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        num_envs //= jax.lax.axis_size(axis_name)
    keys = jax.random.split(key, num_envs + 1)
    obs, env_state = jax.vmap(cartpole().reset)(keys[1:])
    # gymnax starts `time` as a Python integer, which would cost a second compile.
    env_state = env_state.replace(time=jnp.zeros(num_envs, jnp.int32))
    params = ActorCritic().init(params_key, obs)
    return Agent(params, optimizer(LEARNING_RATE).init(params), env_state, obs, keys[0])


def update(
    agent: Agent, axis_name: str | None = None, learning_rate: float | Array = LEARNING_RATE
) -> tuple[Agent, Rollout, dict[str, Any]]:
    """Collects a rollout and learns from it. The statistics have one entry per gradient step."""
    key, rollout_key, shuffle_key = jax.random.split(agent.key, 3)
    agent, rollout = jax.lax.scan(_act, agent, jax.random.split(rollout_key, ROLLOUT_STEPS))
    samples = rollout.obs, rollout.action, rollout.log_prob, *_targets(agent.params, rollout)
    samples = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), samples)

    def learn(agent: Agent, indices: Array) -> tuple[Agent, dict[str, Any]]:
        grads, stats = jax.grad(_loss, has_aux=True)(agent.params, *(x[indices] for x in samples))
        if axis_name is not None:
            grads = jax.lax.pmean(grads, axis_name)
        changes, optimizer_state = optimizer(learning_rate).update(grads, agent.optimizer_state)
        params = optax.apply_updates(agent.params, changes)
        agent = agent._replace(params=params, optimizer_state=optimizer_state)
        return agent, stats | {"grad_norm": optax.tree.norm(grads)}

    epochs = jnp.tile(jnp.arange(rollout.reward.size), (EPOCHS, 1))
    order = jax.random.permutation(shuffle_key, epochs, axis=1, independent=True)
    agent, stats = jax.lax.scan(learn, agent, order.reshape(EPOCHS * MINIBATCHES, -1))
    return agent._replace(key=key), rollout, stats


def _act(agent: Agent, key: Array) -> tuple[Agent, Rollout]:
    keys = jax.random.split(key, len(agent.obs) + 1)
    log_probs, _ = ActorCritic().apply(agent.params, agent.obs)
    action = jax.random.categorical(keys[0], log_probs)
    obs, env_state, reward, terminated, truncated, info = jax.vmap(cartpole().step)(
        keys[1:], agent.env_state, action
    )
    log_prob, next_obs = _of_action(log_probs, action), info["final_observation"]
    step = Rollout(agent.obs, action, log_prob, reward, terminated, truncated, next_obs)
    return agent._replace(env_state=env_state, obs=obs), step


def _targets(params: Any, rollout: Rollout) -> tuple[Array, Array]:
    """Generalised advantage estimates, and the returns that go with them."""
    _, (value, next_value) = ActorCritic().apply(params, jnp.stack([rollout.obs, rollout.next_obs]))
    # A time limit ends the episode, but the state that it stopped in still has its value.
    error = REWARD_SCALE * rollout.reward + GAMMA * next_value * ~rollout.terminated - value
    decay = GAMMA * LAMBDA * ~(rollout.terminated | rollout.truncated)

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    _, advantage = jax.lax.scan(back, jnp.zeros_like(error[0]), (error, decay), reverse=True)
    return advantage, advantage + value


def _loss(
    params: Any, obs: Array, action: Array, old_log_prob: Array, advantage: Array, target: Array
) -> tuple[Array, dict[str, Any]]:
    log_probs, value = ActorCritic().apply(params, obs)
    ratio = jnp.exp(_of_action(log_probs, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    policy_loss = -jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage).mean()
    value_loss = jnp.square(value - target).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    stats = {"loss": {"policy": policy_loss, "value": value_loss}, "entropy": entropy}
    return policy_loss + VALUE_WEIGHT * value_loss - ENTROPY_WEIGHT * entropy, stats


def _of_action(log_probs: Array, action: Array) -> Array:
    return (log_probs * jax.nn.one_hot(action, NUM_ACTIONS)).sum(-1)
