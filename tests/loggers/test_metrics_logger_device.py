"""`log_metrics`, against one device state that is fed everything."""

import dataclasses
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Powers(jm.Metric):
    exponent: int = 2

    def init(self):
        return jnp.float32(0)

    def update(self, state, batch):
        return state + (batch.values**self.exponent).sum()

    def merge(self, a, b):
        return a + b

    def compute(self, state):
        return state


EMPTY = jm.Metrics(
    {
        "x": jm.Mean(),
        "pair": jm.From("x", jm.Mean(shape=(2,))),
        "summary": jm.From("x", jm.Summary()),
        "bins": jm.From("x", jm.Histogram([0, 1])),
        "cubes": jm.From("x", Powers(3)),
        "last": jm.From("x", jm.Last()),
        "values": jm.From("x", jm.Window(5, reduce=None, lifetime=False)),
        "ema": jm.From("x", jm.Ema(0.5)),
        "n": jm.Counter(),
        "updates": jm.Replicated(jm.From("n", jm.Sum())),
    }
)
update = jax.jit(lambda metrics, x: metrics.update({"x": x, "n": 1}))


def assert_same(result, metrics):
    result, expected = flatten(result), flatten(jm.summarize(metrics))
    assert result.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(result[key], value, rtol=1e-5, atol=1e-6, err_msg=key)


def batches(seed, count):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, 2, 2)).astype(np.float32)
    values[rng.random(values.shape) < 0.4] = np.nan
    values[2::3] = np.nan
    return values


@pytest.mark.slow
def test_several_calls_between_reduces_read_as_one_interval():
    logger, metrics, whole = jm.MetricsLogger(), EMPTY, EMPTY
    for cycle, ticks in enumerate([1, 30, 0, 6]):
        for tick, x in enumerate(batches(cycle, ticks)):
            metrics, whole = update(metrics, x), update(whole, x)
            if tick % 5 != 1 or tick == ticks - 1:
                metrics = logger.log_metrics(metrics, key="learner")
            if tick == 3:
                logger.set_state(json.loads(json.dumps(logger.get_state(), allow_nan=False)))
        result = logger.reduce()
        counts = {name: result[name]["learner"] for name in result if name.startswith("_")}
        assert_same(result["learner"] | counts, whole)
        whole = whole.reset()
    assert result.edges == {"learner/bins": (0, 1)}


def test_workers_merge_as_devices_do_over_two_levels():
    *loggers, middle, root = (jm.MetricsLogger() for _ in range(5))
    states, wholes = [EMPTY] * 3, [EMPTY] * 3
    for cycle in range(3):
        for at, logger in enumerate(loggers):
            for x in batches(3 * cycle + at, 2):
                states[at] = logger.log_metrics(update(states[at], x))
                wholes[at] = update(wholes[at], x)
        results = pickle.loads(pickle.dumps([logger.reduce() for logger in loggers]))
        middle.aggregate(results[:2])
        results = [middle.reduce(), results[2]]
        root.aggregate(results)
        root.aggregate(results)
        assert_same(root.reduce(), wholes[0].merge(wholes[1]).merge(wholes[2]))
        wholes = [whole.reset() for whole in wholes]
    assert root.peek("n") == 18


@pytest.mark.slow
def test_a_split_state_is_combined_only_on_request():
    logger, empty = jm.MetricsLogger(), jm.Metrics({"x": jm.Mean(), "n": jm.Counter()})
    step = jax.pmap(lambda m, x: m.update({"x": jm.Masked(x, x > 0), "n": 1}))
    metrics = step(empty.split(3), jnp.array([[1.0, 1, 1], [9, 0, 0], [0, 0, 0]]))
    for axes in ((), "seed"):
        with pytest.raises(ValueError, match=r"leading axes \(3,\).*'device'"):
            logger.log_metrics(metrics, axes=axes)
    metrics = logger.log_metrics(metrics, axes="device")
    assert logger.peek() == {"x": 3, "n": 3}
    logger.log_metrics(step(metrics, jnp.eye(3) * 10), axes=["device"])
    assert logger.reduce() == {"x": 6, "n": 6}
    logger.log_metrics(empty.split(1), key="one")
    assert logger.peek("one/n") == 0


def test_the_returned_state_may_be_donated():
    logger, metrics = jm.MetricsLogger(), jm.Metrics({"n": jm.Counter(), "w": jm.Window(2)})
    step = jax.jit(lambda m: m.update({"n": 1, "w": 1.0}), donate_argnums=0)
    for _ in range(3):
        metrics = logger.log_metrics(step(metrics))
    step(metrics)
    assert logger.reduce() == {"n": 3, "w": 1}


def counted(logger, n):
    logger.log_metrics(jm.Metrics({"n": jm.Counter()}).update({"n": n}))
    return logger.reduce()


def restored(logger):
    return pickle.loads(pickle.dumps(logger))


def test_a_restored_worker_takes_its_own_place_in_a_lifetime_key():
    root, first, second = (jm.MetricsLogger() for _ in range(3))
    checkpoint = restored(first)
    root.aggregate([counted(first, 30), counted(second, 40)])
    first = restored(checkpoint)
    root.aggregate([counted(first, 5)])
    assert root.reduce() == {"n": 45}
    clone = restored(second)
    root.aggregate([counted(first, 6), counted(second, 41), counted(clone, 100)])
    root.aggregate([counted(clone, 200)])
    assert root.reduce() == {"n": 247}


def test_a_restored_root_needs_all_workers_once():
    root, first, second = (jm.MetricsLogger() for _ in range(3))
    root.aggregate([counted(first, 30), counted(second, 40)])
    root = restored(restored(root))
    with pytest.raises(ValueError, match="'n' was restored as the total of 2 loggers"):
        root.aggregate([counted(first, 31)])
    assert root.reduce() == {"n": 70}
    first, second = restored(root), jm.MetricsLogger()
    root.aggregate([counted(first, 32), counted(second, 42)])
    root.aggregate([counted(first, 33)])
    assert root.reduce() == {"n": 75}
    root = restored(root)
    root.delete("n")
    root.aggregate([counted(first, 34)])
    assert root.reduce() == {"n": 34}


def test_a_lifetime_key_keeps_an_absent_worker_and_refuses_one_in_its_place():
    root, first, second, restarted = (jm.MetricsLogger() for _ in range(4))
    old = counted(first, 30)
    root.aggregate([old, counted(second, 30)])
    assert root.reduce() == {"n": 60}
    root.aggregate([newest := counted(first, 35)])
    root.aggregate([old])
    assert counted(root, 100) == {"n": 165}
    results = [newest, counted(restarted, 31)]
    with pytest.raises(ValueError, match="'n' has a new worker and lacks an earlier one"):
        root.aggregate(results)
    assert root.peek("n") == 165
    root.delete("n")
    root.aggregate(results)
    assert root.peek("n") == 66


def test_clashes_are_refused():
    logger, metrics = jm.MetricsLogger(), jm.Metrics({"x": jm.Mean()}).update({"x": 1.0})
    logger.log_metrics(metrics)
    logger.log_value("host", 2.0)
    with pytest.raises(ValueError, match=r"'x' is .*Mean.*takes no values"):
        logger.log_value("x", 5.0)
    with pytest.raises(ValueError, match=r"'x' is .*Mean.* and .*Sum"):
        logger.log_metrics(jm.Metrics({"x": jm.Sum()}))
    with pytest.raises(ValueError, match="'host' is Ema"):
        logger.log_metrics(jm.Metrics({"host": jm.Ema(), "new": jm.Sum()}))
    with pytest.raises(TypeError, match="being traced"):
        jax.jit(logger.log_metrics)(metrics)
    with pytest.raises(TypeError, match="Pass the Metrics state"):
        logger.log_metrics({"x": 1.0})
    assert logger.reduce() == {"x": 1, "host": 2}


def test_the_first_nonfinite_place_survives_checkpoints_and_merges():
    step = jax.jit(jm.collect(lambda x: jm.tap("loss", x), locate=True))
    early, late = jm.MetricsLogger(), jm.MetricsLogger()
    for logger, key, losses in ((early, None, [1, np.nan, np.nan]), (late, "a", [1, 1, np.inf])):
        metrics = jm.Metrics()
        for loss in losses:
            metrics = logger.log_metrics(step(metrics, np.float32(loss))[1], key=key)
    assert late.peek("_first_nonfinite") == {"key": "a/loss", "call": 2, "loop": []}
    late.set_state(json.loads(json.dumps(late.get_state())))
    first, second = pickle.loads(pickle.dumps([early.reduce(), late.reduce()]))
    place = {"key": "loss", "call": 1, "loop": []}
    assert first == {"loss": 1, "_nonfinite": {"loss": 2}, "_first_nonfinite": place}
    assert "_first_nonfinite" not in early.reduce()

    root = jm.MetricsLogger()
    root.aggregate([second["a"]], key="b")
    assert root.peek("_first_nonfinite") == {"key": "b/loss", "call": 2, "loop": []}
    root.aggregate([second, first], key="c")
    assert root.peek("_first_nonfinite") == place | {"key": "c/loss"}
    root.delete("c")
    assert root.reduce()["_first_nonfinite"]["key"] == "b/loss"


def test_an_evaluation_has_no_mean_until_its_episodes_have_ended():
    episodes, logger = jm.Episodes(2, autoreset="same_step", limit=1), jm.MetricsLogger()
    metrics, found = jm.Metrics(episodes.metrics(jm.Mean())), []
    for done in np.eye(2, dtype=bool):
        episodes, finished = episodes.step(np.ones(2), done)
        metrics = logger.log_metrics(metrics.update(finished))
        found.append(logger.peek("return"))
    np.testing.assert_equal(found, [np.nan, 1.5])
    assert "_nonfinite" not in logger.reduce()
    with pytest.raises(TypeError, match="pass that to log_metrics"):
        jm.MetricsLogger().log_dict(finished)
