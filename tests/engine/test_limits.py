"""Input past a stated limit is refused at once, with the limit in the message."""

import functools

import jax
import numpy as np
import pytest

import jaxmetrics as jm

HUGE = 10**11


@pytest.mark.parametrize(
    "metric",
    [
        jm.Calibration("x", "y", from_logits=True, bins=HUGE),
        jm.By("group", jm.Calibration("x", "y", from_logits=True, bins=HUGE), 3),
        jm.Classification("x", "y", HUGE, confusion=False),
        jm.By("group", jm.Mean(), HUGE),
        jm.Window(HUGE),
        jm.Top("x", HUGE, keep="id"),
        jm.Heatmap((HUGE, HUGE)),
        jm.Mean(shape=HUGE),
    ],
    ids=repr,
)
def test_a_huge_state_is_refused_before_it_is_allocated(metric):
    with pytest.raises(ValueError, match="the limit is 1 GiB"):
        jm.Metrics({"m": metric})


def nested(levels, leaf):
    return functools.reduce(lambda tree, _: {"a": tree}, range(levels), leaf)


def test_the_deepest_key_can_be_reported_with_its_parts_and_a_prefix():
    metrics = jm.Metrics(nested(100, jm.Summary())).update(nested(100, np.array([2, np.nan])))
    with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
        reporter.report(metrics, 1, prefix="train")
    assert memory.records[0].flat()["train/" + "a/" * 100 + "mean"] == 2
    with pytest.raises(ValueError, match="the limit is 100 levels"):
        jm.Metrics(nested(101, jm.Summary()))


def write(tree):
    with jm.Reporter([]) as reporter:
        reporter.write(tree, 1)


@pytest.mark.parametrize(
    "take",
    [
        jm.Metrics,
        lambda tree: jm.Metrics().log("x", [tree]),
        lambda tree: jm.Metrics().log("a/" * 5000 + "a", 1.0),
        lambda tree: jm.MetricsLogger().log_dict(tree),
        lambda tree: jm.Episodes(autoreset="same_step", info=tree),
        lambda tree: jm.Reporter([], config=tree),
        write,
    ],
)
def test_a_tree_that_is_too_deep_or_contains_itself_is_refused(take):
    loop = {}
    loop["a"] = loop
    for tree in (nested(5000, 1.0), loop):
        with pytest.raises(ValueError, match="the limit is 100 levels"):
            take(tree)


def test_a_tpu_refuses_a_state_of_64_bits(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.enable_x64(), pytest.raises(TypeError, match="Switch jax_enable_x64 off"):
        jm.Metrics({"x": jm.Mean()})
    assert jm.summarize(jm.Metrics().log("x", 2.0)) == {"x": 2.0}
