"""Long runs and awkward numbers, with x64 off unless a test turns it on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.catalogue import CASES, quantiles, sources


def repeated(metrics, values, times):
    def run(state, values):
        return jax.lax.fori_loop(0, times, lambda _, state: state.update(values), state)

    # An accelerator would take minutes to launch so many kernels.
    return jax.jit(run)(*jax.device_put((metrics, values), jax.devices("cpu")[0]))


def summary_of(metric, *ticks):
    metrics = jm.Metrics({"x": metric})
    for tick in ticks:
        metrics = metrics.update({"x": tick})
    return jm.summarize(metrics)["x"]


def test_a_tenth_logged_thirty_million_times():
    metrics = repeated(jm.Metrics({"x": jm.Mean()}), {"x": 0.1}, 30_000_000)
    assert jm.summarize(metrics)["x"] == pytest.approx(0.1, rel=1e-6)


def test_a_sum_a_billion_updates_in_still_takes_small_values():
    metrics = jm.Metrics({"x": jm.Sum()}).update({"x": 1e8})
    gained = jm.summarize(repeated(metrics, {"x": 0.1}, 1_000_000))["x"] - 1e8
    assert gained == pytest.approx(1e5, rel=1e-6)


def test_more_than_four_billion_observations():
    declared = {"mean": jm.Mean(), "all": jm.Summary(), "bins": jm.Histogram([0, 1])}
    metrics = jm.Metrics(declared).update(dict.fromkeys(declared, jnp.full(3, 0.1)))
    double = jax.jit(lambda state: state.merge(state))
    for _ in range(33):
        metrics = double(metrics)
    results = jm.summarize(metrics.update(dict.fromkeys(declared, jnp.full(3, 0.1))))
    assert results["all"]["count"] == results["bins"][1] == 3 * 2**33 + 3
    assert [results["mean"], results["all"]["mean"]] == pytest.approx([0.1, 0.1], rel=1e-6)
    assert results["all"]["std"] == 0


@pytest.mark.parametrize("size", [7, 1000, 3_000_001])
def test_one_large_batch(size):
    values = np.random.default_rng(0).uniform(0.09, 0.11, size).astype(np.float32)
    assert summary_of(jm.Sum(), values) == pytest.approx(math.fsum(values), rel=5e-7)


@pytest.mark.parametrize(
    "ticks",
    [
        [jnp.int32(1_000_000_000)] * 5,
        [np.full(1000, 2**31 - 1, np.int32), np.full(3, 2**32 - 1, np.uint32)],
        [2**33 + 5, np.int64(2**62), -7, np.array([2**40, -1])],
        [jnp.array([-128, -1], jnp.int8), jnp.array([True, False, True]), -(2**31)],
    ],
)
def test_counters_are_exact(ticks):
    total = summary_of(jm.Counter(), *ticks)
    assert type(total) is int
    assert total == sum(sum(np.ravel(tick).tolist()) for tick in ticks)


@pytest.mark.slow
def test_a_slow_ema_does_not_stall():
    metrics = jm.Metrics({"x": jm.Ema(1e-6)}).update({"x": 0.0})
    expected = -math.expm1(5_000_000 * math.log1p(-1e-6))
    for state in (
        repeated(metrics, {"x": 1.0}, 5_000_000),
        metrics.extend({"x": jnp.ones(5_000_000)}),
    ):
        assert jm.summarize(state)["x"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 100, 20_000])
def test_variance_far_from_zero(width):
    values = (1e4 + np.random.default_rng(0).normal(size=(20_000 // width, width))).astype("f4")
    declared = {"all": jm.Summary(), "window": jm.Window(20_000, reduce="std")}
    step = jax.jit(lambda state, x: (state.update(dict.fromkeys(declared, x)), None))
    results = jm.summarize(jax.lax.scan(step, jm.Metrics(declared), values)[0])
    expected = values.astype(np.float64).std()
    assert [results["all"]["std"], results["window"]] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.uint8, jnp.bool_])
def test_narrow_inputs_are_widened_first(dtype):
    values = jnp.asarray(np.random.default_rng(0).uniform(0, 200, 5000), dtype)
    assert summary_of(jm.Mean(), values) == pytest.approx(np.asarray(values, "f8").mean(), 1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_is_infinite_and_never_nan(sign):
    huge = np.full(20, sign * 3e38, np.float32)
    assert summary_of(jm.Sum(), huge, huge / 1e30) == sign * math.inf
    assert summary_of(jm.Mean(), huge[:1], huge[:1], huge[:1] / 1e30) == sign * math.inf
    assert summary_of(jm.Ema(0.5), huge, huge / 1e30) == sign * math.inf
    assert math.isinf(summary_of(jm.Sum(), huge, -huge))
    assert summary_of(jm.Mean(), jm.Weighted(np.full(2, sign * 0.1), 3e38)) == sign * math.inf
    spread = summary_of(jm.Summary(), huge, -huge, huge / 1e30)
    assert not any(map(math.isnan, spread.values()))
    assert spread["var"] == math.inf


RNG = np.random.default_rng(0)
SAMPLES = {
    "heavy": RNG.pareto(0.3, 8000),
    "negative": -RNG.lognormal(0, 20, 8000).clip(1e-37, 1e38),
    "mixed": RNG.standard_cauchy(8000) * (RNG.random(8000) < 0.7),
    "narrow": 1e4 + RNG.normal(size=8000),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_quantiles_are_within_a_percent_also_after_merging(name):
    fractions = (0, 0.001, 0.1, 0.36, 0.5, 0.9, 0.99, 0.999, 1)
    values, empty = SAMPLES[name].astype(np.float32), jm.Metrics({"x": jm.Quantiles(fractions)})
    parts = jax.vmap(lambda state, x: state.update({"x": x}))(empty.split(8), values.reshape(8, -1))
    for metrics in (empty.update({"x": values}), parts.combine()):
        expected = pytest.approx(quantiles(values.astype(np.float64), fractions), rel=0.01, abs=0)
        assert jm.summarize(metrics)["x"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("x64", [True, False])
def test_every_metric_under_strict_promotion_and_x64(x64):
    rng, valid = np.random.default_rng(0), np.ones((3, 8), bool)
    declared = {name: {"m": case.metric} for name, case in CASES.items()}
    fed = {
        name: {
            source: case.sample(rng, (3, 8, *case.metric.shape)) for source in sources(case.metric)
        }
        for name, case in CASES.items()
    }

    @jax.jit
    def run(fed):
        metrics = jm.Metrics(declared).update(jax.tree.map(lambda x: x[0], fed)).split(2).combine()
        return metrics.extend(jax.tree.map(lambda x: x[1:], fed)).compute()

    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        results = jax.device_get(run(fed) if x64 else jax.eval_shape(run, fed))
    floats = results | {"top": results["top"]["m"]["x"]}
    assert {leaf.dtype for leaf in jax.tree.leaves(floats)} == {np.dtype("f8" if x64 else "f4")}
    for name, case in CASES.items() if x64 else ():
        values = [x.astype("f8") if x.dtype.kind == "f" else x for x in fed[name].values()]
        expected = case.reference(values if len(values) > 1 else values[0], valid)
        rtol = 0.01 if name == "quantiles" else 1e-12
        jax.tree.map(
            lambda *x, r=rtol: np.testing.assert_allclose(*x, r), results[name]["m"], expected
        )


def test_switching_x64_under_a_state_raises():
    metrics = jm.Metrics({"x": jm.Mean()})
    with jax.enable_x64(True), pytest.raises(TypeError, match="jax_enable_x64"):
        metrics.update({"x": 1.0})
