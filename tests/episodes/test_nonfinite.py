"""A run whose rewards are skipped must not look healthy."""

import io

import jax
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from tests.episodes import oracle


@pytest.mark.slow
def test_nine_rewards_in_ten_are_nan():
    episodes = jm.Episodes(1, autoreset="same_step")
    declared = episodes.metrics() | {"best": jm.From("return", jm.Max())}
    declared |= {f"of_{n}": jm.By("task", jm.From("return", jm.Mean()), n) for n in (2, 9)}
    reward = np.array([-1, *[np.nan] * 9])[:, None]
    _, finished = episodes.rollout(reward, np.arange(10)[:, None] == 9)
    metrics = jm.Metrics(declared).extend(finished | {"task": np.ones((10, 1), int)})

    results = jm.summarize(metrics)
    assert (results["return"], results["nonfinite_rewards"]) == (-1, 9)
    assert results["_nonfinite"] == dict.fromkeys(
        ["best", "of_2", "of_9", "return", "reward_per_step"], 9
    )
    assert finished["return"].mask.sum() == 1
    with jm.Reporter([jm.writers.Console(file=(printed := io.StringIO()))]) as reporter:
        reporter.report(metrics, step=10)
    assert "non-finite" in printed.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["rollout", "tapped for each environment"])
def test_each_key_counts_what_it_skipped(form):
    settings = {"autoreset": "next_step", "reward": np.zeros(2), "gamma": 0.9}
    settings |= {"reward_transform": oracle.clip, "info": {"cost": 0.0}}
    steps = oracle.stream(0, settings)
    episodes = jm.Episodes(oracle.ENVS, **settings)
    metrics = jm.Metrics({"it": episodes.metrics()})

    def one_environment(steps):
        def step(episodes, given):
            episodes, finished = episodes.step(**given)
            jm.tap("it", finished)
            return episodes, None

        jax.lax.scan(step, jm.Episodes(**settings), steps)

    if form == "rollout":
        metrics = metrics.extend({"it": episodes.rollout(**steps)[1]})
    else:
        _, metrics = jax.jit(jm.collect(jax.vmap(one_environment, 1)))(metrics, steps)

    live = oracle.expected(settings, steps)["steps"] == 1
    rewards, costs = steps["reward"][live], steps["info"]["cost"][live]
    clipped = ["reward_per_step", "discounted_return", "mean_discounted_return"]
    wanted = dict.fromkeys(clipped, np.isnan(rewards).sum(0))
    wanted |= {"return": np.sum(~np.isfinite(rewards), 0), "info/cost": np.isinf(costs).sum()}
    np.testing.assert_equal(flatten(jm.summarize(metrics)["_nonfinite"]["it"]), wanted)
