import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.catalogue import floats

INNER = {
    "sum": (jm.Sum(), np.sum, 0),
    "mean": (jm.Mean(), np.mean, np.nan),
    "min": (jm.Min(), np.min, np.nan),
    "max": (jm.Max(), np.max, np.nan),
    "std": (jm.Summary(), np.std, np.nan),
    "window": (jm.Window(3), lambda x: x[-3:].mean(), np.nan),
}


def with_codes(groups):
    return lambda rng, shape: (floats(rng, shape), rng.integers(-1, groups + 1, shape, np.int32))


@pytest.mark.slow
def test_the_laws_hold_with_weights():
    def reference(values, valid, weights):
        x, codes = values
        chosen = [valid & (codes == code) for code in range(5)]
        return np.array([np.average(x[at], weights=weights[at]) for at in chosen])

    metric = jm.By("group", jm.Mean(), 5)
    jm.testing.check_metric(metric, reference=reference, sample=with_codes(5), weighted=True)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [3, 40])
def test_random_groups_on_two_devices(groups):
    rng = np.random.default_rng(groups)
    x = (rng.normal(size=(2, 30, 4)) * 10.0 ** rng.integers(-9, 9, (2, 30, 1))).astype("f4")
    x[rng.random(x.shape) < 0.1] = np.nan
    counts = rng.integers(-(2**31), 2**31, x.shape, np.int32)
    codes, mask = rng.integers(-1, groups + 1, (2, 30)), rng.random(x.shape) < 0.8
    declared = {name: jm.By("g", jm.From("x", m), groups) for name, (m, *_) in INNER.items()}
    parts = jm.Metrics(declared | {"n": jm.By("g", jm.Counter(), groups)}).split(2)
    update = jax.pmap(lambda state, values, mask: state.update(values, mask=mask))
    results = jm.summarize(update(parts, {"x": x, "n": counts, "g": codes}, mask).combine())
    results["std"] = results["std"]["std"]

    members = [mask & (codes[..., None] == code) for code in range(groups)]
    assert results["n"].tolist() == [sum(counts[at].tolist()) for at in members]
    for name, (_, reference, empty) in INNER.items():
        for found, at in zip(results[name], members, strict=True):
            chosen = x[at & np.isfinite(x)].astype(np.float64)
            expected = reference(chosen) if chosen.size else empty
            np.testing.assert_allclose(
                found, expected, 1e-6, 1e-7 * abs(chosen).sum(), err_msg=name
            )
    good = np.any(members, axis=0) & np.isfinite(x)
    assert results["_nonfinite"]["mean"] == np.sum(mask & ~good)


def test_a_large_batch_keeps_every_digit_in_one_scatter():
    codes = np.arange(3_000_001) % 7
    x = np.float32([0.1, 1e-30, 3e31, -7.7, 0, 2**-24, 3e38])[codes]
    x[5] = 1
    empty = jm.Metrics({"x": jm.By("g", jm.Sum(), 1000)})
    program = jax.jit(jm.Metrics.update).lower(empty, {"x": x, "g": codes}).compile()
    found = jm.summarize(program(empty, {"x": x, "g": codes}))["x"]
    np.testing.assert_allclose(found[:6], np.bincount(codes, x.astype("f8"))[:6], 1e-7)
    assert found[6] == np.inf
    assert program.cost_analysis()["flops"] < 200 * x.size  # a pass for each group would be 1,000


@pytest.mark.slow
def test_logging_declares_it_once_and_names_become_keys(tmp_path):
    metric = jm.By("task", jm.Window(1, reduce=None, lifetime=False), ("easy", "hard"))
    given = {"value": np.array([[1.0, 2], [3, 4], [5, 6]]), "task": np.array([0, 1, 1])}
    metrics = jm.Metrics().log("a/b", given, metric)
    metrics = metrics.log("a/b", given | {"task": jm.Masked(given["task"], np.array([1, 0, 0]))})
    jm.save(tmp_path / "saved", metrics)
    results = jm.summarize(jm.load(tmp_path / "saved", metrics))
    assert results == {
        "a": {"b": {"easy": [2], "hard": [6]}},
        "_dropped": {"a": {"b": {"easy": 3, "hard": 3}}},
    }


def test_a_masked_code_or_side_drops_a_ratios_pair():
    metrics = jm.Metrics({"r": jm.By("g", jm.Ratio("a", "b"), 2)})
    values = {
        "a": jm.Masked(jnp.array([1.0, 2, 4, 8]), jnp.array([1, 0, 1, 1])),
        "b": jnp.ones(4),
        "g": jm.Masked(jnp.array([0, 0, 1, 1]), jnp.array([1, 1, 1, 0])),
    }
    assert jm.summarize(metrics.update(values))["r"].tolist() == [1, 4]


@pytest.mark.slow
def test_return_per_task():
    episodes = jm.Episodes(3, autoreset="same_step")
    metrics = jm.Metrics(episodes.metrics(overrides={"return": jm.By("task", jm.Mean(), 2)}))
    done = jnp.array([[1, 0, 1], [1, 1, 0]])
    episodes, finished = episodes.rollout(jnp.array([[1.0, 2, 4], [8, 16, 32]]), done)
    metrics = metrics.extend(finished | {"task": jnp.array([[0, 1, 1]] * 2)})
    assert jm.summarize(metrics)["return"].tolist() == [4.5, 11]


@pytest.mark.parametrize(
    ("codes", "error", "message"),
    [
        (np.zeros(3, int), ValueError, r"'x' is a By.*codes have shape \(3,\).*leading part"),
        (np.zeros(2), TypeError, "'x' is a By.*integers"),
    ],
)
def test_bad_codes(codes, error, message):
    with pytest.raises(error, match=message):
        jm.Metrics({"x": jm.By("g", jm.Mean(), 2)}).update({"x": np.ones((2, 3)), "g": codes})


@pytest.mark.parametrize("groups", [0, (), "ab", ("a", "a"), 2.5])
def test_bad_groups(groups):
    with pytest.raises(ValueError, match="By got groups"):
        jm.By("g", jm.Mean(), groups)


class Squares(jm.Metric):
    """A plain metric whose pass depends on its state, which differs between groups."""

    def init(self):
        return jnp.zeros(())

    def update(self, state, batch):
        # A power of two divides exactly, so no bit depends on how the compiler fuses this.
        return state + batch.reduce(sums=[lambda x: (x - state) ** 2]).sums[0].rounded() / 128

    def merge(self, a, b):
        return a + b

    def compute(self, state):
        return state


@pytest.mark.parametrize(
    "metric",
    [
        jm.Mean(),
        jm.Ema(0.3),
        jm.Last(),
        jm.Window(4),
        Squares(),
        pytest.param(jm.Quantiles(), marks=pytest.mark.slow),
    ],
    ids=lambda metric: type(metric).__name__,
)
def test_a_scalar_code_leaves_the_state_that_a_code_for_each_element_does(metric):
    """Also in the groups that it does not name, whose ages decide a merge of devices."""
    rng = np.random.default_rng(0)
    x, codes = np.float32(rng.integers(9, size=(12, 2, 3))), rng.integers(-1, 6, 12)
    x[rng.random(x.shape) < 0.2] = np.nan

    @jax.jit
    def run(codes):
        def tick(metrics, values):
            return metrics.update(values), None

        return jax.lax.scan(tick, jm.Metrics({"x": jm.By("g", metric, 5)}), {"x": x, "g": codes})[0]

    spread = np.broadcast_to(codes[:, None, None], x.shape)
    jax.tree.map(np.testing.assert_array_equal, run(codes), run(spread))


@pytest.mark.parametrize("groups", [2**12, 2**12 + 1])
def test_a_scalar_code_for_each_seed_and_a_shape(groups):
    x = np.random.default_rng(0).normal(size=(3, 5, 2)).astype("f4")
    empty, codes = jm.Metrics({"x": jm.By("g", jm.Mean(shape=(2,)), groups)}), np.array([7, 0, 7])
    seeds = jax.jit(jax.vmap(lambda x, code: empty.update({"x": x, "g": code})))(x, codes)
    found = jm.summarize(seeds)["x"]
    np.testing.assert_allclose(found[np.arange(3), :, codes], x.mean(axis=1, dtype="f8"), 1e-6)
    assert np.isfinite(found).sum() == 6


@pytest.mark.slow
def test_groups_within_groups_and_over_time():
    rng = np.random.default_rng(0)
    x, kinds = np.float32(rng.normal(size=(4, 9, 3))), rng.integers(5, size=(4, 9))
    layers = np.array([1, 0, 1, 5])
    empty = jm.Metrics({"x": jm.By("layer", jm.By("kind", jm.Sum(), 5), 6)})
    values, expected = {"x": x, "kind": kinds, "layer": layers}, np.zeros((6, 5))
    np.add.at(expected, (layers[:, None], kinds), x.sum(axis=-1, dtype="f8"))
    ticks = jax.lax.scan(lambda metrics, tick: (metrics.update(tick), None), empty, values)[0]
    for metrics in (ticks, empty.extend(values), empty.update(values)):
        np.testing.assert_allclose(jm.summarize(metrics)["x"], expected, 1e-6)


class EachEnvironment(Squares):
    """An ordered metric that relies on the shape of its batches."""

    def init(self):
        return jnp.zeros(3)

    def update(self, state, batch):
        return state + batch.values.reshape(3)


def test_a_scalar_code_feeds_a_users_metric_only_batches_of_the_logged_shape():
    metrics = jm.Metrics({"x": jm.By("g", EachEnvironment(), 2)})
    found = jm.summarize(metrics.update({"x": np.array([1.0, 2, 3]), "g": 1}))["x"]
    assert found.tolist() == [[0, 0, 0], [1, 2, 3]]


def test_a_code_cannot_split_an_observation_that_is_a_row():
    metric = jm.By("g", jm.Classification("p", "y", 3, multilabel=True), 2)
    values = {"p": np.ones((4, 3), int), "y": np.ones((4, 3), int), "g": np.zeros((4, 3), int)}
    with pytest.raises(ValueError, match=r"codes have shape \(4, 3\), but its observations \(4,\)"):
        jm.Metrics({"x": metric}).update(values)


def test_a_second_pass_by_group_inside_shard_map():
    rng = np.random.default_rng(0)
    x, codes = np.float32(rng.normal(size=(2, 20))), rng.integers(3, size=(2, 20))
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices()[:2])

    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    def variances(x, codes):
        metrics = jm.Metrics({"x": jm.By("g", jm.Summary(), 3)})
        return metrics.update({"x": x, "g": codes}).compute()["x"]["var"][None]

    expected = [[x[d, codes[d] == code].var(dtype="f8") for code in range(3)] for d in range(2)]
    np.testing.assert_allclose(jax.jit(variances)(x, codes), expected, 1e-6)
