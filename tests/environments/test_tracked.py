"""`Tracked` around real environments, against a plain count."""

import gymnax
import jax
import jaxmarl
import numpy as np
import pytest
from gymnax.wrappers.compat import LegacyStepAPIWrapper

import jaxmetrics as jm
from tests.environments.fragments import ENVS, counted


@pytest.mark.end_to_end
@pytest.mark.parametrize("form", [lambda env: env, LegacyStepAPIWrapper], ids=["new", "old"])
def test_cartpole(form):
    cartpole, params = gymnax.make("CartPole-v1")
    params, bare = params.replace(max_steps_in_episode=20), form(cartpole)
    tracked = jm.episodes.Tracked(bare, over=jm.Sum())

    def play(env):
        def step(state, keys):
            actions = jax.random.randint(keys[0], (ENVS,), 0, 2)
            obs, state, *rest = jax.vmap(env.step, (0, 0, 0, None))(keys, state, actions, params)
            return state, (obs, *rest)

        keys = jax.random.split(jax.random.key(0), (100, ENVS))
        return jax.lax.scan(step, jax.vmap(env.reset, (0, None))(keys[0], params)[1], keys)[1]

    steps, metrics = jax.jit(jm.collect(lambda: play(tracked)))(jm.Metrics())
    jax.tree.map(np.testing.assert_allclose, steps, jax.jit(lambda: play(bare))())
    reward, info = steps[1], steps[-1]
    returns, lengths = counted(np.array(reward), np.array(info["terminated"] | info["truncated"]))

    results = jm.summarize(metrics)["episode"]
    assert (results["count"], results["steps"]) == (len(lengths), 100 * ENVS)
    assert (results["return"], results["length"]) == (returns.sum(), lengths.sum())
    assert 0 < results["truncated"] == np.sum(lengths == 20) < len(lengths)
    assert tracked.action_space(params).n == 2


def random_play(env, envs, steps):
    """The rewards and done flags of JaxMARL environments whose agents act at random."""

    def step(state, keys):
        def act(key):
            return {agent: env.action_space(agent).sample(key) for agent in env.agents}

        _, state, reward, done, _ = jax.vmap(env.step)(keys, state, jax.vmap(act)(keys))
        return state, (reward, done["__all__"])

    keys = jax.random.split(jax.random.key(0), (steps, envs))
    return jax.lax.scan(step, jax.vmap(env.reset)(keys[0])[1], keys)[1]


@pytest.mark.end_to_end
def test_each_agent_of_a_jaxmarl_environment_has_its_return():
    env = jm.episodes.Tracked(jaxmarl.make("switch_riddle"), over=jm.Sum())
    collected = jax.jit(jm.collect(lambda: random_play(env, ENVS, 20)))
    (rewards, endings), metrics = collected(jm.Metrics())
    results = jm.summarize(metrics)["episode"]
    assert results["return"].keys() == set(env.agents)
    for agent in env.agents:
        returns, lengths = counted(np.array(rewards[agent]), np.array(endings))
        assert results["return"][agent] == pytest.approx(returns.sum())
        assert (results["count"], results["length"]) == (len(lengths), lengths.sum())


class Countdown:
    """Pays 1 a step, and ends after as many steps as `reset` is given."""

    def reset(self, length):
        return 0.0, (length, 0)

    def step(self, key, state):
        length, time = state
        return 0.0, (length, (time + 1) % length), 1.0, time + 1 == length, {}


def evaluation(env, lengths, steps, unfinished=True):
    def evaluate():
        state = jax.vmap(env.reset)(lengths)[1]
        state = jax.lax.fori_loop(0, steps, lambda _, x: jax.vmap(env.step)(lengths, x)[1], state)
        if unfinished:
            env.tap_unfinished(state)

    return jm.collect(evaluate)


def test_every_episode_since_the_last_report_counts_and_no_earlier_one():
    env, metrics = jm.episodes.Tracked(Countdown()), jm.Metrics()

    @jax.jit
    def evaluate(metrics, lengths):
        return evaluation(env, lengths, 4, unfinished=False)(metrics.reset())[1]

    # On the last step, 1,024 episodes end together. Those of the last environments are the longest.
    for lengths, wanted in [(np.repeat([2, 4], 512), 8 / 3), (np.full(1024, 1), 1)]:
        metrics = evaluate(metrics, lengths)
        assert jm.summarize(metrics)["episode"]["return"] == pytest.approx(wanted)


def test_a_limit_waits_for_the_longest_episode():
    env = jm.episodes.Tracked(Countdown(), limit=1)
    _, metrics = jax.jit(evaluation(env, np.array([1, 5]), 4, unfinished=False))(jm.Metrics())
    assert np.isnan(jm.summarize(metrics)["episode"]["return"])


def test_episodes_that_outlast_an_evaluation_are_counted_as_truncated():
    env = jm.episodes.Tracked(Countdown(), limit=1, gamma=0.5)
    _, metrics = jax.jit(evaluation(env, np.array([1, 4, 5, 90]), 4))(jm.Metrics())
    results, lengths = jm.summarize(metrics)["episode"], np.array([1, 4, 4, 4])
    assert (results["count"], results["steps"], results["truncated"]) == (4, 13, 0.5)
    assert results["return"] == results["length"] == lengths.mean()
    assert results["discounted_return"] == pytest.approx(np.mean(2 - 2 * 0.5**lengths))
