"""With a `limit`, there is no result until every wanted episode is in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.episodes import oracle

LENGTHS = np.array([10, 500])


def played(episodes, start, stop):
    done = (np.arange(start, stop)[:, None] + 1) % LENGTHS == 0
    return episodes.rollout(np.ones(done.shape), done)


def evaluation(limit=1):
    return jm.Episodes(2, autoreset="same_step", limit=limit)


def test_no_mean_until_all_have_ended_or_are_logged_as_unfinished(tmp_path):
    episodes, finished = played(evaluation(), 0, 400)
    metrics = jm.Metrics(episodes.metrics()).extend(finished)
    for results in (jm.summarize(metrics), metrics.compute()):
        assert np.isnan([results[key] for key in ("return", "length", "truncated")]).all()
        assert (results["count"], results["steps"]) == (1, 410)
    assert "_nonfinite" not in jm.summarize(metrics)

    cut = jm.summarize(metrics.update(episodes.unfinished()))
    assert (cut["return"], cut["truncated"]) == (205, 0.5)
    jm.save(tmp_path / "metrics.npz", metrics.split(3).combine())
    metrics = jm.load(tmp_path / "metrics.npz", like=metrics)
    assert jm.summarize(metrics.extend(played(episodes, 400, 800)[1]))["return"] == 255


def test_it_holds_for_any_metric_and_for_values_at_the_end():
    def results(episodes, metrics):
        episodes, finished = episodes.step(jnp.array([1.0, np.nan]), jnp.array([True, False]))
        ending = jm.episodes.at_end(finished, {"won": jnp.ones(2)})
        metrics = metrics.log("all", finished).log("end", ending, jm.Summary())
        return jm.summarize(metrics), jm.summarize(metrics.log("all", episodes.unfinished()))

    waiting, cut = results(evaluation(), jm.Metrics())
    assert np.isnan([waiting["all"]["return"], waiting["end"]["won"]["max"]]).all()
    assert cut["all"]["return"] == 1
    assert (
        waiting["_nonfinite"] == cut["_nonfinite"] == {"all": {"return": 1, "reward_per_step": 1}}
    )


@pytest.mark.parametrize(("over", "wanted"), [(jm.Mean(), np.nan), (jm.Window(4), 255)])
def test_a_report_halfway_never_leaves_only_the_long_episodes(over, wanted):
    episodes, finished = played(evaluation(), 0, 400)
    metrics = jm.Metrics(episodes.metrics(over)).extend(finished).reset()
    assert np.isnan(jm.summarize(metrics)["return"])
    metrics = metrics.extend(played(episodes, 400, 800)[1])
    np.testing.assert_equal(jm.summarize(metrics)["return"], wanted)


def test_an_abandoned_evaluation_does_not_spoil_the_next():
    metrics = jm.Metrics(evaluation().metrics()).extend(played(evaluation(), 0, 400)[1]).reset()
    episodes, first = played(evaluation(), 0, 400)
    metrics = metrics.extend(first).extend(played(episodes, 400, 800)[1])
    assert jm.summarize(metrics)["return"] == 255


def test_no_report_between_the_first_step_and_the_last_gives_a_number():
    episodes = evaluation(limit=3)
    metrics = jm.Metrics(episodes.metrics())
    for start in (0, 10, 20):  # in the second stretch, neither environment begins or completes
        episodes, finished = played(episodes, start, start + 10)
        metrics = metrics.reset().extend(finished)
        assert np.isnan(jm.summarize(metrics)["return"])


@pytest.mark.parametrize("over", [jm.Mean(), jm.Window(2)])
def test_unfinished_episodes_count_once_or_give_no_number(over):
    episodes, finished = played(evaluation(), 0, 400)
    metrics = jm.Metrics(episodes.metrics(over)).extend(finished)
    twice = metrics.update(episodes.unfinished()).update(episodes.unfinished())
    assert np.isnan(jm.summarize(twice)["return"])

    episodes, later = played(episodes, 400, 800)
    next_time = twice.reset().extend(finished).extend(later).update(episodes.unfinished())
    assert jm.summarize(next_time)["return"] == 255


def test_a_mask_of_the_users_and_groups_choose_among_all_the_episodes():
    _, finished = played(evaluation(), 0, 800)
    returns = finished["return"]
    values = {"long": jm.Masked(returns, returns.value > 100), "return": returns}
    tasks = np.tile([0, 1], (800, 1))
    metrics = jm.Metrics({"long": jm.Mean(), "return": jm.By("task", jm.Mean(), 2)})
    steps = values | {"task": tasks}
    early = jm.summarize(metrics.extend(jax.tree.map(lambda x: x[:400], steps)))
    assert np.isnan([early["long"], *early["return"]]).all()
    results = jm.summarize(metrics.extend(steps))
    assert (results["long"], *results["return"]) == (500, 10, 500)


def test_a_reward_with_axes_of_its_own():
    reward = np.arange(6.0).reshape(2, 3)
    episodes = jm.Episodes(2, autoreset="same_step", reward=reward, limit=1)
    episodes, finished = episodes.step(np.stack([reward, 3 * reward]), np.array([True, False]))
    metrics = jm.Metrics(episodes.metrics()).update(finished)
    assert np.isnan(jm.summarize(metrics)["return"]).all()
    cut = jm.summarize(metrics.update(episodes.unfinished()))
    np.testing.assert_array_equal(cut["return"], 2 * reward)


def test_tracked_seeds_each_wait_for_their_own_episodes():
    class Corridor:
        def reset(self, length):
            return 0.0, (0, length)

        def step(self, key, state, action):
            time, length = state
            return 0.0, ((time + 1) % length, length), 1.0, time + 1 == length, {}

    env = jm.episodes.Tracked(Corridor(), limit=2)

    def play(length):  # each environment stops by itself, so taps run in some lanes only
        def step(carry):
            return carry[0] + 1, env.step(None, carry[1], None)[1]

        def goes_on(carry):
            return (carry[0] < 9) & ~carry[1].episodes.complete

        jax.lax.while_loop(goes_on, step, (0, env.reset(length)[1]))

    seeds = jax.jit(jax.vmap(jm.collect(jax.vmap(play)), (None, 0)))
    _, metrics = seeds(jm.Metrics(), jnp.array([[1, 4], [1, 5]]))
    np.testing.assert_equal(jm.summarize(metrics)["episode"]["return"], [2.5, np.nan])


def test_random_streams_on_several_devices():
    settings = {"autoreset": "next_step", "limit": 2}

    @jax.pmap
    def until_each_tick(steps):
        def tick(carry, step):
            episodes, finished = carry[0].step(**step)
            metrics = carry[1].update(finished)
            return (episodes, metrics), metrics

        episodes = jm.Episodes(oracle.ENVS // 2, **settings)
        return jax.lax.scan(tick, (episodes, jm.Metrics(episodes.metrics())), steps)[1]

    seen = []
    for seed in range(4):
        steps = oracle.stream(seed, settings, optional=False, spoilt=0)
        halves = jax.tree.map(lambda x: np.stack(np.split(x, 2, axis=1)), steps)
        returns = jm.summarize(until_each_tick(halves).combine())["return"]
        expected = oracle.expected(settings, steps)
        is_complete = (expected["count"].cumsum(axis=0) == 2).all(axis=1)
        wanted = np.where(is_complete, np.nanmean(expected["return"]), np.nan)
        np.testing.assert_allclose(returns, wanted, 1e-5)
        seen += is_complete.tolist()
    assert 0.1 < np.mean(seen) < 0.9
