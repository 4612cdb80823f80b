"""What every metric promises: the laws, any devices, checkpoints, loggers and JAX's modes."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics import logs
from tests.stats.tasks.cases import CASES, calibration, probabilities_of, regression
from tests.stats.tasks.together import DECLARATION, assert_close, expected, samples, update

STORED = Path(__file__).parents[2] / "data" / "formats" / "task-metrics-v1.npz"
SIZE = 400
VALUES, VALID = samples(0, SIZE), np.arange(SIZE) % 7 != 0
WEIGHTS = np.random.default_rng(1).lognormal(size=SIZE).astype(np.float32)


@functools.cache
def used():
    return update(jm.Metrics(DECLARATION), VALUES, VALID)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_laws_hold_with_weights(name):
    metric, reference, sample, rtol, _ = CASES[name]
    jm.testing.check_metric(metric, reference=reference, sample=sample, rtol=rtol, weighted=True)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_uneven_parts_padded_with_nan_on_four_devices(axis_type):
    valid = (np.arange(SIZE // 4) < np.array([[100], [0], [61], [3]])).ravel()
    padded = jax.tree.map(np.copy, VALUES)
    for pair in padded.values():
        pair["x"][~valid], pair["y"][~valid] = np.nan, -1
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(axis_type,))):
        sharded = jax.device_put((jm.Weighted(padded, WEIGHTS), valid), P("data"))
        metrics = update(jm.Metrics(DECLARATION), *sharded)
    assert_close(jm.summarize(jax.device_get(metrics)), expected(VALUES, valid, WEIGHTS))


@pytest.mark.slow
def test_a_saved_state_and_the_stored_sample_carry_on(tmp_path):
    jm.save(tmp_path / "now.npz", used())
    wanted = expected(VALUES, np.ones(SIZE, bool))
    for path in (tmp_path / "now.npz", STORED):
        if path == STORED:  # it was fed with ties="first"
            x, y = VALUES["accuracy"]["x"], VALUES["accuracy"]["y"]
            hits = (np.argsort(-x, kind="stable")[:, :2] == y[:, None]).any(axis=-1)[VALID].sum()
            later = expected(VALUES, ~VALID)["accuracy"]["m"] * (~VALID).sum()
            wanted["accuracy"]["m"] = (hits + later) / SIZE
            x, y = VALUES["calibration"]["x"], VALUES["calibration"]["y"]
            probabilities = probabilities_of(x.astype(float))
            wanted["calibration"]["m"] = calibration(probabilities, y, by_argmax=VALID)
        metrics = update(jm.load(path, like=jm.Metrics(DECLARATION)), VALUES, ~VALID)
        assert_close(jm.summarize(metrics), wanted)


@pytest.mark.slow
def test_log_metrics_adds_up_intervals():
    logger = jm.MetricsLogger()
    metrics = logger.log_metrics(used(), key="eval")
    logger.log_metrics(update(metrics, VALUES, ~VALID), key="eval")
    assert_close(logger.reduce()["eval"], expected(VALUES, np.ones(SIZE, bool)))


@pytest.mark.slow
def test_logs_put_with_masks():
    log = logs.init("task_metrics")
    try:
        log.add_metrics(DECLARATION)
        log.put(
            **{name: pair | {"y": jm.Masked(pair["y"], VALID)} for name, pair in VALUES.items()}
        )
        assert_close(log.summarize(), expected(VALUES, VALID))
    finally:
        logs.close()


@pytest.mark.slow
def test_no_data_is_nan_and_an_empty_matrix():
    results = jm.summarize(update(jm.Metrics(DECLARATION), VALUES, np.zeros(SIZE, bool)))
    assert not results["classification"]["m"].pop("confusion").any()
    assert all(np.isnan(result).all() for result in jax.tree.leaves(results))


def test_non_finite_outputs_and_truths_are_counted():
    broken = jax.tree.map(np.copy, VALUES)
    for name, pair in broken.items():
        pair["x"][1:3].reshape(2, -1)[:, -1] = np.nan, np.inf
        pair["y"][3:5] = np.nan if name == "regression" else (-1, 4)
    results = jm.summarize(update(jm.Metrics(DECLARATION), broken, VALID))
    assert results.pop("_nonfinite") == {name: {"m": 4} for name in CASES}
    assert_close(results, expected(VALUES, VALID & (np.arange(SIZE) > 4)))


@pytest.mark.slow
def test_x64_keeps_its_digits():
    with jax.enable_x64(True):
        results = jm.summarize(update(jm.Metrics(DECLARATION), jm.Weighted(VALUES, WEIGHTS), VALID))
    assert_close(results, expected(VALUES, VALID, WEIGHTS.astype(np.float64)), 1e-11, 1e-13)


@pytest.mark.parametrize("size", [8, 2**18])
def test_strict_promotion_and_lowering_for_accelerators(size):
    def step(metrics, values, weights):
        return metrics.update(jm.Weighted(values, weights)).compute()

    def abstract(array):
        dtype = jax.numpy.bfloat16 if array.dtype.kind == "f" else array.dtype
        return jax.ShapeDtypeStruct((size, *array.shape[1:]), dtype)

    arguments = jm.Metrics(DECLARATION), *jax.tree.map(abstract, (VALUES, WEIGHTS))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        traced = jax.jit(step).trace(*arguments)
    traced.lower(lowering_platforms=("cuda",))  # which sums in float64; a TPU has none
    assert "f64" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
def test_each_group_of_by_gets_its_own_scores():
    groups, names = np.arange(SIZE) % 5, ("classification", "regression")
    metrics = jm.Metrics({n: {"m": jm.By("group", CASES[n].metric, tuple("abcde"))} for n in names})
    results = jm.summarize(update(metrics, {n: VALUES[n] | {"group": groups} for n in names}))
    for name in names:
        assert_close(results[name]["m"]["c"], expected(VALUES, groups == 2)[name]["m"])


def test_keys_that_differ_only_in_their_sources_share_storage():
    one = {"a": jm.Accuracy("x", "y")}
    both = jm.Metrics(one | {"b": jm.Accuracy("z", "y")})
    assert len(jax.tree.leaves(both)) == len(jax.tree.leaves(jm.Metrics(one)))
    values = {"x": np.array([0, 1]), "y": np.array([0, 1]), "z": np.array([0, 0])}
    assert jm.summarize(both.update(values)) == {"a": 1, "b": 0.5}


@pytest.mark.slow
def test_a_value_estimate_is_scored_against_the_return_of_finished_episodes():
    episodes = jm.Episodes(2, autoreset="same_step")
    metrics = jm.Metrics(episodes.metrics(overrides={"return": jm.Regression("value", "return")}))
    reward, done = np.float32([[1, 2], [4, 8], [16, 32]]), np.array([[1, 0], [0, 1], [1, 0]])
    _, finished = episodes.rollout(reward, done)
    metrics = metrics.extend(finished | {"value": np.float32([[2, np.nan], [0, 7], [25, 0]])})
    results = jm.summarize(metrics)
    assert "_nonfinite" not in results
    assert_close(results["return"], regression([2, 7, 25], [1, 10, 20]))
