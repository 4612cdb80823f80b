"""Metrics of several inputs, `By`, `Derived` and users' wrappers, in both host loggers."""

import dataclasses
import json
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics import logs
from jaxmetrics.core.keys import flatten

DECLARATION = {
    "train": {
        "loss": jm.Mean(),
        "perplexity": jm.Derived(jnp.exp, "loss"),
        "by_source": jm.By("source", jm.From("loss", jm.Mean()), ("web", "code")),
        "gap": jm.Derived(jnp.subtract, "by_source/web", "by_source/code"),
        "top2": jm.Accuracy("logits", "labels", top_k=2),
        "report": jm.Classification("logits", "labels", ("cat", "dog", "bird")),
        "auc": jm.Auc("loss", "source", from_logits=True),
        "calibration": jm.Calibration("logits", "labels", from_logits=True, bins=3),
        "fit": jm.Regression("loss", "target"),
    }
}
EMPTY = jm.Metrics(DECLARATION)
update = jax.jit(jm.Metrics.update)


def batches(seed, count):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        values = {
            "loss": np.where(rng.random(8) < 0.1, np.nan, rng.normal(size=8)),
            "target": rng.normal(size=8),
            "source": rng.integers(2, size=8),
            "logits": jnp.asarray(rng.normal(size=(8, 3))),
            "labels": rng.integers(4, size=8),
        }
        yield {"train": jm.Weighted(jm.Masked(values, rng.random(8) < 0.8), rng.random(8))}


def assert_same(result, metrics):
    result, expected = flatten(result), flatten(jm.summarize(metrics))
    assert result.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(result[key], value, rtol=1e-4, atol=1e-6, err_msg=key)


def through_json(logger):
    restored = jm.MetricsLogger()
    restored.set_state(json.loads(json.dumps(logger.get_state(), allow_nan=False)))
    return restored


@pytest.mark.slow
def test_put_reads_as_on_the_device():
    log = logs.init("tasks", writers=[memory := jm.writers.Memory()])
    log.add_metrics(DECLARATION)
    assert log.summarize() == {}
    metrics, total, weight = EMPTY, 0.0, 0.0
    for at, values in enumerate(batches(0, 8)):
        metrics = update(metrics, values)
        log.put(**values)
        weighted = values["train"]
        loss = weighted.value.value["loss"]
        valid = weighted.value.mask & np.isfinite(loss)
        total, weight = (
            total + (weighted.weight @ np.where(valid, loss, 0)),
            weight + (weighted.weight @ valid),
        )
        if at == 3:
            assert_same(log.summarize(), metrics)
    summary = log.trace_and_log(8)
    logs.close()
    assert_same(summary, metrics)
    assert summary["train"]["loss"] == pytest.approx(total / weight, rel=1e-14)
    assert memory.records[0].labels["train/report/confusion"] == ("cat", "dog", "bird")


def test_put_refuses_two_weights_for_one_observation():
    log = logs.getLogger("weights")
    log.add_metrics({"hits": jm.Accuracy("guess", "truth")})
    with pytest.raises(ValueError, match=r"'hits \(predictions\)' and 'hits \(labels\)'"):
        log.put(guess=jm.Weighted(1, 2.0), truth=jm.Weighted(0, 3.0))
    for guess, weight in ((1, 3.0), (0, 1.0)):
        log.put(guess=jm.Weighted(guess, weight), truth=1)
    assert log.summarize() == {"hits": 0.75}


@pytest.mark.slow
def test_workers_states_merge_before_anything_is_derived():
    root, workers, whole = jm.MetricsLogger(), [jm.MetricsLogger(), jm.MetricsLogger()], EMPTY
    for at, values in enumerate(batches(1, 6)):
        workers[at % 2] = through_json(workers[at % 2])
        workers[at % 2].log_metrics(update(EMPTY, values))
        whole = update(whole, values)
    root.aggregate([pickle.loads(pickle.dumps(each.reduce())) for each in workers])
    root = pickle.loads(pickle.dumps(root))
    assert root.peek("train/perplexity") == pytest.approx(math.exp(root.peek("train/loss")))
    assert_same(result := root.reduce(), whole)
    assert result.labels == {"train/report/confusion": ("cat", "dog", "bird")}

    moved = jm.MetricsLogger()
    moved.aggregate([result["train"]], key="all/learners")
    assert moved.peek("all/learners/gap") == result["train"]["gap"]


def test_a_derived_key_without_its_function_reads_nan_and_says_so():
    logger = jm.MetricsLogger()
    metrics = jm.Metrics({"x": jm.Mean(), "twice": jm.Derived(lambda x: 2 * x, "x")})
    metrics = logger.log_metrics(metrics.update({"x": 1.0}), key="a")
    assert logger.peek("a/twice") == 2
    for restored in (through_json(logger), pickle.loads(pickle.dumps(logger))):
        with pytest.warns(UserWarning, match=r"\['a/twice'\] read NaN"):
            assert math.isnan(restored.peek("a/twice"))
        restored.log_metrics(metrics.update({"x": 3.0}), key="a")
        assert restored.reduce() == {"a": {"x": 2, "twice": 4}}


def test_a_derived_key_waits_for_all_its_inputs():
    log = logs.getLogger("derived")
    total = jm.Derived(lambda parts: parts["a"] + parts["b"], "parts")
    log.add_metrics({"parts": {"a": jm.Sum(), "b": jm.Sum()}, "total": total})
    log.add_metrics({"negative": jm.Derived(jnp.negative, "total")})
    log.put(parts={"a": 1})
    assert log.summarize() == {"parts": {"a": 1}}
    log.put(parts={"b": 2})
    assert log.summarize() == {"parts": {"a": 1, "b": 2}, "total": 3, "negative": -3}
    with pytest.raises(KeyError, match=r"unknown key 'totl'\. Did you mean 'total'"):
        log.add_metrics({"typo": jm.Derived(jnp.exp, "totl")})
    log.add_metrics({"typo": jm.Derived(jnp.exp, "parts/a/mean")})
    with pytest.raises(KeyError, match="unknown key 'parts/a/mean'"):
        log.summarize()


@dataclasses.dataclass(frozen=True)
class Several(jm.Metric):
    """Forwards the four methods of a plain metric, and knows nothing of `then`."""

    metrics: tuple

    def init(self):
        return [metric.init() for metric in self.metrics]

    def update(self, state, batch):
        return [metric.update(x, batch) for metric, x in zip(self.metrics, state, strict=True)]

    def merge(self, a, b):
        return [metric.merge(*pair) for metric, *pair in zip(self.metrics, a, b, strict=True)]

    def compute(self, state):
        return {at: self.metrics[at].compute(each) for at, each in enumerate(state)}


@dataclasses.dataclass(frozen=True)
class SeveralInOrder(Several, jm.InputMetric):
    def then(self, earlier, later):
        return [x.then(*pair) for x, *pair in zip(self.metrics, earlier, later, strict=True)]


def test_a_users_wrapper_of_an_ordered_metric_must_say_how_intervals_join():
    logger = jm.MetricsLogger()
    with pytest.raises(TypeError, match=r"'x' is a .*then\(earlier, later\)"):
        logger.log_metrics(jm.Metrics({"x": Several((jm.Sum(), jm.Last()))}))
    assert logger.reduce() == {}


@pytest.mark.slow
def test_a_users_wrapper_keeps_the_order_of_its_intervals():
    wrapper = SeveralInOrder((jm.Last(), jm.Window(2, reduce="sum"), jm.Ema(1.0), jm.Sum()))
    logger, metrics = jm.MetricsLogger(), jm.Metrics({"x": jm.By("code", wrapper, ("only",))})
    # A tick with no value makes the later interval's value look the older one.
    for ticks in ([8.0, 1.0], [4.0, 2.0, math.nan], [math.nan]):
        for x in ticks:
            metrics = update(metrics, {"x": x, "code": 0})
        metrics = logger.log_metrics(metrics)
        logger = through_json(logger)
    assert logger.peek("x/only") == {"0": 2, "1": 6, "2": 2, "3": 15}


def test_a_setting_that_json_cannot_hold_stays_in_the_state():
    @dataclasses.dataclass(frozen=True)
    class Applied(jm.protocol.Wrapper):
        metric: jm.Metric
        function: object

        def compute(self, state):
            return self.function(self.inner.compute(state))

    logger, restored = jm.MetricsLogger(), jm.MetricsLogger()
    logger.log_metrics(jm.Metrics().log("x", 9.0, Applied(jm.Mean(), jnp.sqrt)))
    restored.set_state(logger.get_state())
    assert restored.peek("x") == 3
