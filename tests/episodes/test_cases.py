"""Small cases whose answers are known by hand."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.episodes.oracle import dense

T, F = True, False


def run(rewards, dones, *, autoreset="same_step", **settings):
    """Each key's finished values for one environment."""
    episodes = jm.Episodes(1, autoreset=autoreset, **settings)
    _, finished = episodes.rollout(np.array(rewards)[:, None], np.array(dones)[:, None])
    return {key: array[~np.isnan(array)].tolist() for key, array in dense(finished).items()}


def test_no_data_is_nan_and_a_zero_return_is_data():
    episodes = jm.Episodes(2, autoreset="same_step")
    metrics = jm.Metrics(episodes.metrics())
    episodes, finished = episodes.step(np.zeros(2), np.array([F, F]))
    metrics = metrics.update(finished)
    assert jm.summarize(metrics)["count"] == 0
    assert math.isnan(jm.summarize(metrics)["return"])

    _, finished = episodes.step(np.array([0.0, 5.0]), np.array([T, F]))
    results = jm.summarize(metrics.update(finished))
    assert (results["count"], results["return"], results["steps"]) == (1, 0, 4)


def test_resetting_metrics_leaves_an_episode_whole():
    episodes = jm.Episodes(2, autoreset="same_step")
    metrics, points = jm.Metrics(episodes.metrics()), []
    for step in range(1, 7):
        episodes, finished = episodes.step(np.full(2, -2.0), np.array([step == 5, F]))
        metrics = metrics.update(finished)
        if step % 2 == 0:
            points.append(jm.summarize(metrics)["return"])
            metrics = metrics.reset()
    np.testing.assert_array_equal(points, [np.nan, np.nan, -10])


def test_next_step_reset():
    for dummy in (0.0, 99.0, np.nan):
        results = run([1.0, 2, dummy, 3, 4], [F, T, F, F, T], autoreset="next_step")
        assert (results["return"], results["length"]) == ([3, 7], [2, 2])
        assert (sum(results["steps"]), sum(results["nonfinite_rewards"])) == (4, 0)


def test_same_step_reset():
    results = run([1.0, 2, 10, 20], [F, T, F, T])
    assert (results["return"], results["length"]) == ([3, 30], [2, 2])


@pytest.mark.parametrize(("limit", "mean", "steps"), [(1, 5, 10), (None, 3.2, 16)])
def test_limit_removes_the_bias_toward_short_episodes(limit, mean, steps):
    episodes = jm.Episodes(2, autoreset="same_step", limit=limit)
    done = np.arange(1, 9)[:, None] % np.array([2, 8]) == 0
    _, finished = episodes.rollout(np.ones((8, 2)), done)
    results = jm.summarize(jm.Metrics(episodes.metrics()).extend(finished))
    assert (results["return"], results["steps"]) == (pytest.approx(mean), steps)


def test_limit_ignores_a_done_flag_that_stays_set():
    assert run([1.0, 2, 0, 0], [F, T, T, T], limit=1)["return"] == [3]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_long_episode_keeps_its_digits(dtype):
    length, gamma, reward = 108_000, 0.99999, np.asarray(0.1, dtype)
    results = run(np.full(length, reward), np.arange(length) == length - 1, gamma=gamma)
    weights = (1 - gamma ** np.arange(1, length + 1)) / (1 - gamma)
    sums = {
        "return": length,
        "reward_per_step": 1,
        "discounted_return": weights[-1],
        "mean_discounted_return": weights.mean(),
    }
    assert results["length"] == [length]
    for key, factor in sums.items():
        assert results[key] == [pytest.approx(float(reward) * factor, rel=1e-6)], key


@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_is_infinite_and_ends_with_its_episode(sign):
    big = sign * 3e38
    results = run([big, big, -big, 1, 2], [F, F, T, F, T], gamma=1.0)
    for key in ("return", "discounted_return"):
        assert results[key] == [sign * math.inf, 3]
    assert math.isinf(results["mean_discounted_return"][0])
    assert results["mean_discounted_return"][1] == 2.5


def test_an_overflowed_return_is_counted_as_non_finite():
    episodes = jm.Episodes(2, autoreset="same_step")
    metrics = jm.Metrics(episodes.metrics())
    for done in (F, T):
        episodes, finished = episodes.step(np.array([3e38, 1.0]), np.full(2, done))
        metrics = metrics.update(finished)
    results = jm.summarize(metrics)
    assert (results["return"], results["_nonfinite"]["return"]) == (2, 1)


def test_a_reward_that_the_transform_spoils_is_counted():
    results = run([1.0, -1, 4, 9], [F, F, F, T], reward_transform=jnp.sqrt)
    assert (results["return"], results["reward_per_step"]) == ([13], [1.5])
    assert sum(results["nonfinite_rewards"]) == 1


def test_a_scalar_discount_holds_for_every_environment_and_a_nan_shows():
    for discount, wanted in [(0.5, 1.125), (np.nan, np.inf)]:
        episodes = jm.Episodes(1, autoreset="same_step", gamma=0.5)
        _, finished = episodes.rollout(np.ones((2, 1)), np.array([[F], [T]]), discount=discount)
        assert dense(finished)["mean_discounted_return"][1] == wanted


def test_an_empty_rollout_changes_nothing():
    episodes, _ = jm.Episodes(2, autoreset="same_step").step(np.ones(2), np.zeros(2))
    episodes, finished = episodes.rollout(np.ones((0, 2)), np.ones((0, 2)))
    assert finished["return"].value.shape == (0, 2)
    assert episodes.step(np.ones(2), np.ones(2))[1]["return"].value.tolist() == [2, 2]


def test_info_is_found_in_any_container_and_spelling():
    class Sensors(NamedTuple):
        speed: np.ndarray
        name: str

    declared = {"a@max": {"x": 0, "y@min": 0}, "b/speed@step": 0, "c": [0], "d/e": 0, "f@last": 0}
    episodes = jm.Episodes(1, autoreset="same_step", info=declared)
    values = np.array([[1.0], [4.0], [1.0]])
    info = {
        "a": {"x": values, "y@min": values},
        "b": Sensors(values, "radar"),
        "c": [values, "unread"],
        ("d", "e"): values,
        "f@last": values,
        "f": -values,
        "unread": object(),
    }
    _, finished = episodes.rollout(values, np.array([[F], [F], [T]]), info=info)
    results = {key: array[-1, 0] for key, array in dense(finished).items() if "info" in key}
    assert results == {
        "info/a@max/x": 4,
        "info/a@max/y@min": 1,
        "info/b/speed@step": 2,
        "info/c/0": 6,
        "info/d/e": 6,
        "info/f@last": 1,
    }


def test_overrides_apply_to_keys_and_parents_and_take_each_shape():
    episodes = jm.Episodes(2, autoreset="same_step", reward={"a": np.zeros(3), "ab": 0.0})
    overrides = {"return/a": jm.Max(), "return": jm.Sum(), "steps": jm.Counter(lifetime=False)}
    assert episodes.metrics(jm.Window(5), overrides=overrides) == {
        "return": {"a": jm.Max(shape=(3,)), "ab": jm.Sum()},
        "reward_per_step": {"a": jm.Window(5, shape=(3,)), "ab": jm.Window(5)},
        "length": jm.Window(5),
        "truncated": jm.Window(5),
        "count": jm.Counter(),
        "steps": jm.Counter(lifetime=False),
        "nonfinite_rewards": jm.Counter(),
    }
