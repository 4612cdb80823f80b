"""`Tracked` around gymnax's two forms of `step`, against a plain count."""

import gymnax
import jax
import numpy as np
import pytest
from gymnax.wrappers.compat import LegacyStepAPIWrapper

import jaxmetrics as jm
from tests.environments.fragments import ENVS, counted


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
