import math
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics import logs
from jaxmetrics.core.keys import flatten


@pytest.mark.slow
def test_metrics_read_as_on_the_device(log):
    of_x = {
        "mean": jm.Mean(),
        "min": jm.Min(lifetime=True),
        "last": jm.Last(),
        "ema": jm.Ema(0.1),
        "window": jm.Window(7),
        "values": jm.Window(7, reduce=None, lifetime=False),
        "bins": jm.Histogram([-1, 0, 1]),
        "pair": jm.Max(shape=(2,)),
    }
    declaration = {
        "a": {key: jm.From("x", metric) for key, metric in of_x.items()}
        | {"ratio": jm.Ratio("x", "n", transform=abs), "n": jm.Replicated(jm.Counter())}
    }
    log.add_metrics(declaration)
    metrics, rng = jm.Metrics(declaration), np.random.default_rng(0)
    update = jax.jit(jm.Metrics.update)
    for _ in range(2):
        for _ in range(50):
            x = np.where(rng.random((3, 2)) < 0.1, np.inf, rng.normal(size=(3, 2)))
            values = {"x": jm.Masked(x, rng.random((3, 1)) < 0.8), "n": rng.integers(5, size=3)}
            metrics = update(metrics, {"a": values})
            log.put(a=values)
        summary, expected = flatten(log.summarize()), flatten(jm.summarize(metrics))
        assert summary.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_allclose(summary[key], value, rtol=1e-5, atol=1e-6, err_msg=key)
        log.reset()
        metrics = metrics.reset()


def test_values_of_any_length_share_a_block(log):
    log.add_metrics({"x": jm.Histogram([0, 2, 4]), "cell": jm.Heatmap((2, 2))})
    for x in (1, [math.nan, 3, math.inf], [], jnp.ones(2)):
        log.put(x=x, cell=[1, 0])
    summary = log.summarize()
    assert (summary["x"].tolist(), summary["_nonfinite"]) == ([0, 3, 1, 0], {"x": 2})
    assert summary["cell"].tolist() == [[0, 0], [4, 0]]


def test_episodes_of_several_environments_span_blocks_and_resets(log):
    log.add_metrics({"returns": logs.Episodic("r", "d", over=jm.Window(9999, reduce=None))})
    rng, running, expected = np.random.default_rng(1), [0.0] * 3, []
    for step in range(5000):
        reward, done = rng.normal(size=3), rng.random(3) < [0.3, 0.02, 0.001]
        log.put(r=reward, d=done)
        for env in range(3):
            running[env] += reward[env]
            if done[env]:
                expected.append(running[env])
                running[env] = 0.0
        if step == 300:
            log.reset()
    np.testing.assert_allclose(log.summarize()["returns"], expected, rtol=1e-12)


def test_an_episode_skips_nonfinite_rewards(log):
    log.add_metrics({"return": logs.Episodic("r", "d")})
    for reward, done in [(1, 0), (math.nan, 0), (2, 1), (math.inf, 1)]:
        log.put(r=reward, d=done)
    assert log.summarize() == {"return": 3, "_nonfinite": {"return": 2}}


def test_the_output_of_episodes_can_be_put(log):
    episodes = jm.Episodes(1, autoreset="next_step")
    log.add_metrics({"episode": episodes.metrics()})
    for reward, done in zip([1, 2, 0, 3, 4], [0, 1, 0, 0, 1], strict=True):
        episodes, finished = episodes.step(np.array([reward]), np.array([done]))
        log.put(episode=finished)
    summary = log.summarize()["episode"]
    assert [summary[key] for key in ("return", "length", "count", "steps")] == [5, 2, 2, 4]


def test_smoothing_steps_once_for_each_summary_with_data(log):
    log.add_metrics({"x": logs.Smoothed(jm.Mean(), 0.25)})
    log.put(x=[2, 6, math.nan])
    assert log.summarize() == log.summarize() == {"x": 4, "_nonfinite": {"x": 1}}
    log.reset()
    log.put(x=8)
    assert log.summarize() == log.summarize() == {"x": 5}


def test_a_refused_put_changes_nothing(log):
    log.add_metrics(
        {
            "x": jm.Sum(),
            "n": jm.Counter(),
            "pair": jm.Mean(shape=(2,)),
            "ratio": jm.Ratio("top", "bottom"),
            "return": logs.Episodic("r", "d"),
        }
    )
    log.put(x=0.1, n=2**70)
    for values, error, message in [
        ({"n": 0.5}, TypeError, "'n' is a Counter"),
        ({"n": "one"}, TypeError, "'n' takes a real number"),
        ({"pair": np.ones(3)}, ValueError, r"'pair' has shape \(3,\)"),
        ({"top": 1}, KeyError, "'bottom' was not given"),
        ({"r": np.ones(2), "d": True}, ValueError, "each environment"),
    ]:
        with pytest.raises(error, match=message):
            log.put(x=1.0, **values)
    with pytest.raises(TypeError, match="'x' got a tracer"):
        jax.jit(lambda x: log.put(x=x))(1.0)
    with pytest.warns(UserWarning, match="'pairs'.*Did you mean 'pair'") as caught:
        log.put(pairs=1)
    assert caught[0].filename == __file__
    assert log.summarize() == {"x": 0.1, "n": 2**70}


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        (jm.Mean(), "by key"),
        ({"x": jm.Mean}, "Call the class"),
        ({"step": jm.Counter()}, "step of trace"),
        ({"_x": jm.Mean()}, "starts with"),
        ({"x": jm.Mean(), "x/y": jm.Mean()}, "parent"),
        ({"x": logs.Smoothed(jm.Sum(lifetime=True), 0.5)}, "lifetime=False"),
        ({"x": logs.Smoothed(jm.Mean(), 2)}, "at most 1"),
        ({"x": logs.Episodic("r", "d", over=jm.Counter())}, "plain floats"),
    ],
)
def test_bad_declarations(log, declaration, message):
    with pytest.raises((TypeError, ValueError), match=message):
        log.add_metrics(declaration)
    with pytest.raises(KeyError, match="add_metrics"):
        log.put(x=1)


def test_trace_and_log_loses_no_put_of_another_thread(log):
    log.add_metrics({"n": jm.Sum()})
    thread, total = threading.Thread(target=lambda: [log.put(n=1) for _ in range(50_000)]), 0
    thread.start()
    while thread.is_alive():
        total += log.trace_and_log(0).get("n", 0)
    assert total + log.summarize().get("n", 0) == 50_000


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_values(log):
    log.add_metrics(
        {
            "a": jm.Mean(),
            "b": jm.Window(10, reduce=None),
            "c": jm.Ema(),
            "rate": logs.Rate("d"),
            "ratio": jm.Ratio("e", "f"),
            "return": logs.Episodic("g", "h"),
            "i": jm.Histogram([0, 1]),
        }
    )
    blocks = []
    for _ in range(10):
        for _ in range(2048):
            log.put(i=0.5)
        for step in range(12_500):
            x = step + 0.5
            log.put(a=x, b=x, c=x, d=1, e=x, f=2, g=1.0, h=step % 100 == 99)
        blocks.append(sys.getallocatedblocks())
    assert max(blocks) - blocks[0] < 15_000
    summary = log.summarize()
    assert (summary["a"], summary["ratio"], summary["return"]) == (6250, 3125, 100)
    assert summary["i"].tolist() == [0, 20_480, 0]


def test_rewards_that_episodes_skipped_are_counted(log):
    episodes = jm.Episodes(2, autoreset="same_step")
    metrics = jm.Metrics({"episode": episodes.metrics()})
    log.add_metrics({"episode": episodes.metrics()})
    log.add_metrics({"episode": {"spread": jm.From("return", jm.Summary())}})
    for reward, done in zip([-1, math.nan, math.nan, -1], [0, 0, 0, 1], strict=True):
        episodes, finished = episodes.step(np.array([reward, 1.0]), np.array([done, 0]))
        log.put(episode=finished)
        metrics = metrics.update({"episode": finished})
    expected = jm.summarize(metrics)["_nonfinite"]["episode"]
    assert expected["return"] == 2
    assert log.summarize()["_nonfinite"]["episode"] == expected | {"spread": 2}


def test_episodes_over_a_metric_that_runs_in_jax(log):
    log.add_metrics({"median": logs.Episodic("r", "d", over=jm.Window(5, reduce="median"))})
    for reward in (1.0, 9.0, 2.0):
        log.put(r=reward, d=True)
    assert log.summarize() == {"median": 2}


@pytest.mark.slow
def test_plain_numbers_and_arrays_keep_their_order_in_jax(log):
    log.add_metrics({"x": jm.Window(9, reduce=("last", "count", "sum"))})
    for x in (1.0, 2.0, 3, 4, [5.0, 6.0], 2**40, math.nan, True, np.float32(7)):
        log.put(x=x)
    assert log.summarize() == {
        "x": {"last": 7, "count": 9, "sum": pytest.approx(2**40)},
        "_nonfinite": {"x": 1},
    }


def test_weights_reach_only_the_metrics_that_weigh(log):
    log.add_metrics({"x": jm.Mean(), "ema": jm.From("x", jm.Ema(0.5)), "top": jm.Max()})
    log.put(x=jm.Weighted(1.0, 3))
    log.put(x=jm.Weighted([5.0, 100.0, 100.0], [1, 0, -1]))
    assert log.summarize() == {"x": 2, "ema": 2, "_nonfinite": {"x": 1, "ema": 1}}
    with pytest.raises(TypeError, match="'top' got a Weighted value"):
        log.put(top=jm.Weighted(1.0, 3))


@pytest.mark.parametrize(
    "metric", [logs.Rate("x"), logs.Episodic("r", "d"), logs.Smoothed(jm.Mean(), 0.5)]
)
def test_a_metric_of_the_host_is_refused_elsewhere(log, metric):
    with pytest.raises(TypeError, match="works only in"):
        jm.Metrics({"x": metric})
    with pytest.raises(TypeError, match="works only in"):
        log.add_metrics({"x": jm.By("code", metric, 2)})
    with pytest.raises(TypeError, match="works only in"):
        log.add_metrics({"x": jm.From("y", logs.Smoothed(jm.Mean(), 0.5))})


def test_a_ratio_leaves_a_masked_pair_out_of_both_sums(log):
    log.add_metrics(declaration := {"ratio": jm.Ratio("a", "b")})
    metrics = jm.Metrics(declaration)
    for values in (
        {"a": jm.Masked(np.ones(4), np.array([1, 1, 0, 0])), "b": np.array([1, 1, math.nan, 1])},
        {"a": 7, "b": jm.Masked(1, False)},
    ):
        log.put(**values)
        metrics = metrics.update(values)
    assert log.summarize() == jm.summarize(metrics) == {"ratio": 1}


@pytest.mark.parametrize("given", [list, np.float16, lambda x: jnp.array(x, jnp.bfloat16)])
def test_a_transform_gets_an_array_that_does_not_round(log, given):
    transforms = {"doubled": lambda x: x * 2, "squared": lambda x: x**2}
    log.add_metrics({key: jm.From("x", jm.Mean(), transform=f) for key, f in transforms.items()})
    log.put(x=given([3.0, 300.0]))
    assert log.summarize() == {"doubled": 303, "squared": 45004.5}
