"""Large values are measured where they lie, as exactly as small ones."""

import dataclasses
import math
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.mean import Quotient
from jaxmetrics.stats.summary import _mean
from tests import streams
from tests.catalogue import quantiles, summary
from tests.core.forms import forms_of

EDGES = np.linspace(-2, 2, 17)
REDUCED = {
    **{name: jm.From("x", getattr(jm, name)()) for name in ("Sum", "Mean", "Min", "Max", "Ema")},
    "Summary": jm.From("x", jm.Summary()),
    "Histogram": jm.From("x", jm.Histogram(EDGES)),
    "Counter": jm.From("code", jm.Counter()),
    "Categories": jm.From("code", jm.Categories(("a", "b"))),
}
FINE_EDGES = np.linspace(-2, 0, 257)
SCATTERED = {
    "Quantiles": jm.From("x", jm.Quantiles()),
    "fine": jm.From("x", jm.Histogram(FINE_EDGES)),
    "cell": jm.Heatmap((9, 9)),
}


def largest_exchange(program):
    lines = re.findall(r"= (.*?) (?:all-\w+|collective-permute)[\w-]*\(", program.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(lines))
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cut"),
    [(AxisType.Auto, P(None, "x", "y")), (AxisType.Explicit, P("y", None, "x"))],
    ids=["auto", "explicit"],
)
def test_a_sharded_value_is_neither_gathered_nor_copied(kind, cut):
    rng, shape = np.random.default_rng(0), (6, 402, 1002)
    x = rng.normal(size=shape).astype(jnp.bfloat16)
    x[rng.random(shape) < 0.01] = np.nan
    cells, mask = rng.integers(9, size=(*shape, 2), dtype=np.int16), rng.random((6, 402, 1)) < 0.9
    mesh = jax.make_mesh((2, 3), ("x", "y"), (kind, kind), devices=jax.devices("cpu")[:6])
    given = jax.device_put(
        {"x": x, "code": cells[..., 0] % 2, "cell": cells}, NamedSharding(mesh, cut)
    )
    shard, results = x.nbytes / 6, {}
    for declared, names, share in ((REDUCED, ("x", "code"), 0.1), (SCATTERED, ("x", "cell"), 3)):
        state = jax.device_put(jm.Metrics(declared), NamedSharding(mesh, P()))
        values = jm.Masked({name: given[name] for name in names}, mask)
        program = jax.jit(jm.Metrics.update).lower(state, values).compile()
        assert largest_exchange(program) < 20_000  # a sketch's bins; a shard has 402,804 values
        stored = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        per_key = share * shard * (len(declared) if declared is SCATTERED else 1)
        assert program.memory_analysis().temp_size_in_bytes < per_key + stored
        results |= jm.summarize(program(state, values))

    wanted = np.broadcast_to(mask, shape)
    valid, codes = x[wanted & np.isfinite(x)].astype(np.float64), cells[wanted]
    assert results["Summary"] == pytest.approx(jax.tree.map(float, summary(valid)), rel=1e-6)
    found = [results[name] for name in ("Sum", "Mean", "Ema", "Min", "Max")]
    assert found == pytest.approx(
        [valid.sum(), *[valid.mean()] * 2, valid.min(), valid.max()], 1e-6
    )
    assert results["Histogram"][1:-1].tolist() == np.histogram(valid, EDGES)[0].tolist()
    assert results["Histogram"][[0, -1]].tolist() == [np.sum(valid < -2), np.sum(valid > 2)]
    assert results["fine"][1:-1].tolist() == np.histogram(valid, FINE_EDGES)[0].tolist()
    assert results["Quantiles"] == pytest.approx(quantiles(valid), rel=0.01)
    assert results["Counter"] == np.sum(codes[:, 0] % 2)
    assert results["Categories"]["b"] == pytest.approx(np.mean(codes[:, 0] % 2))
    assert results["cell"].ravel().tolist() == np.bincount(codes @ [9, 1]).tolist()
    assert results["_nonfinite"]["Quantiles"] == wanted.sum() - valid.size


def hard_values(size):
    """Constants, whose rounding errors all lean one way, and spikes that swallow what follows."""
    spiked = np.full(size, 2.0**-24, np.float32)
    spiked[::1000] = 1
    return [spiked, *(np.full(size, x, np.float32) for x in (0.1, 0.7, 1 + 2**-17, -3e30))]


@pytest.mark.parametrize(
    ("platform", "size"),
    [("cpu", 31), ("cpu", 32), *((name, 200_006) for name in ("cpu", "cuda", "tpu"))],
)
def test_sums_keep_the_promise_in_any_layout_and_on_any_processor(platform, size):
    columns, signed = np.stack(hard_values(size), axis=1), np.full(size, -(2**31), np.int32)
    exact = columns.astype(np.float64).sum(axis=0)
    declared = {"columns": jm.Summary(shape=(5,)), "signed": jm.Counter()}
    declared |= {f"row{n}": jm.Sum() for n in range(2)}
    values = {"columns": columns, "signed": signed, "row0": columns[:, 0], "row1": columns[:, 1]}
    with forms_of(platform):
        found = jm.summarize(jax.jit(jm.Metrics.update)(jm.Metrics(declared), values))
    np.testing.assert_allclose(found["columns"]["sum"], exact, 1e-9)
    np.testing.assert_allclose([found["row0"], found["row1"]], exact[:2], 1e-9)
    np.testing.assert_array_equal(found["columns"]["min"], columns.min(axis=0))
    assert found["signed"] == -(2**31) * size


@pytest.mark.parametrize(
    ("platform", "dtype"), [("cpu", jnp.bfloat16), ("cuda", np.float16), ("tpu", jnp.bfloat16)]
)
def test_one_pass_over_half_floats_keeps_the_digits_of_a_variance(platform, dtype):
    rng, size, limits = np.random.default_rng(0), 300_000, jnp.finfo(dtype)
    rare = [rng.random(size) < share for share in (0.5, 1e-2, 1e-3, 1e-4)]
    rows = [1000 * (1 + float(limits.eps) * each) for each in (*rare, np.arange(size) == 0)]
    rows += [rng.normal(size=size) + 6e4 * (np.arange(size) == 0), 1e-3 * rng.normal(size=size)]
    x = np.stack([*rows, np.full(size, float(limits.max))]).astype(dtype)
    x[:, 1::7] = np.nan
    with forms_of(platform):
        found = jax.jit(jax.vmap(lambda row: jm.Metrics().log("x", row, jm.Summary()).compute()))(x)
    np.testing.assert_allclose(found["x"]["var"], np.nanvar(x.astype("f8"), axis=1), 5e-5)


def test_a_users_wrapper_of_summary_sees_half_floats_widened():
    @dataclasses.dataclass(frozen=True)
    class Squared(jm.protocol.Wrapper):
        metric: jm.Metric

        def update(self, state, batch):
            return self.inner.update(state, batch.replace(values=batch.values**2))

    metrics = jm.Metrics().log("x", np.float16([1000, 1001]), Squared(jm.Summary()))
    assert jm.summarize(metrics)["x"]["max"] == 1001**2


def test_keys_of_many_shapes_with_weights_far_from_zero():
    rng = np.random.default_rng(0)
    shapes = {"a": (), "b": (300,), "c": (70, 301), "d": (70, 301)}
    ticks = [
        {
            k: jm.Weighted(np.float32(1e4 + rng.normal(size=s)), np.float32(rng.random(s)))
            for k, s in shapes.items()
        }
        for _ in range(3)
    ]
    metrics, update = jm.Metrics(dict.fromkeys(shapes, jm.Summary())), jax.jit(jm.Metrics.update)
    for tick in ticks:
        metrics = update(metrics, tick)
    for key, found in jm.summarize(metrics).items():
        x, w = (
            np.ravel([vars(t[key])[f] for t in ticks]).astype("f8") for f in ("value", "weight")
        )
        mean = np.average(x, weights=w)
        expected = [mean, np.average((x - mean) ** 2, weights=w), x.size]
        assert [found["mean"], found["var"], found["count"]] == pytest.approx(expected, rel=2e-6)


@pytest.mark.slow
def test_more_than_four_billion_observations_at_once():
    def measure(row):
        value = jnp.broadcast_to(row, (2**16 + 1, 2**16))  # never stored
        return jm.Metrics().log("n", value > 0, jm.Counter()).log("mean", value)

    row = jnp.full(2**16, 0.5, jnp.bfloat16)
    assert jm.summarize(jax.jit(measure)(row)) == {"n": 2**32 + 2**16, "mean": 0.5}


def test_a_gradient_of_billions_compiles_for_every_metric_but_the_flat_ones():
    value = jax.ShapeDtypeStruct((48, 4096, 2 * 14336), jnp.bfloat16)
    declared = {name: (REDUCED | SCATTERED)[name] for name in ("Summary", "Histogram", "Quantiles")}
    jax.jit(jm.Metrics.update).lower(jm.Metrics(declared), {"x": value})
    with pytest.raises(ValueError, match=r"'x' got 2\^31 observations.*Feed it in parts"):
        jax.eval_shape(jm.Metrics.update, jm.Metrics({"x": jm.Window(3)}), {"x": value})


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_value_sharded_along_the_metrics_shape_compiles_once(kind, compiles):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    state = jax.device_put(jm.Metrics({"x": jm.Mean(shape=(4,))}), NamedSharding(mesh, P()))
    x = jax.device_put(np.arange(12, dtype="f4").reshape(3, 4), NamedSharding(mesh, P(None, "x")))
    step = jax.jit(lambda state, x: state.update({"x": x}))
    compiles.clear()
    state = step(step(step(state, x), x), x)
    assert len(compiles) == 1
    assert jm.summarize(state)["x"].tolist() == [4, 5, 6, 7]


@pytest.mark.slow
def test_everything_lowers_for_accelerators():
    def everything(values, common, large, episodes):
        metrics = jm.Metrics(streams.DECLARED | REDUCED | SCATTERED)
        metrics = metrics.declare({"by": jm.By("code", jm.From("x", jm.Mean()), 100)})
        metrics = streams.extend(metrics, values, common).update(large)
        _, finished = episodes.rollout(large["x"], large["code"])
        return metrics.split(2).combine().compute(), metrics.reset(), finished

    large = {"x": ((20, 1000), "f4"), "code": ((20, 1000), "i4"), "cell": ((20, 1000, 2), "i4")}
    large = {name: jax.ShapeDtypeStruct(*each) for name, each in large.items()}
    episodes = jm.Episodes(1000, autoreset="next_step", gamma=0.9, limit=3)
    traced = jax.jit(everything).trace(*streams.stream(0), large, episodes)
    traced.lower(lowering_platforms=("cuda",))
    assert "f64" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_mean_has_two_words_on_any_processor():
    rng = np.random.default_rng(0)
    weight, truth = rng.lognormal(10, 5, 200), rng.normal(size=200) * rng.lognormal(0, 10, 200)
    weight[0] = truth[0] = 0

    def words(x):
        return jm.protocol.Total(np.float32(x), np.float32(x - np.float32(x)))

    bound = np.float32(2 * np.abs(truth))
    found = jax.jit(_mean)(Quotient(words(truth * weight), words(weight)), -bound, bound)
    np.testing.assert_allclose(found.exact(), truth, 1e-12)


SPACINGS = {
    "random": lambda rng, count: np.cumsum(rng.integers(1, 4, count)) - count,
    "even": lambda rng, count: np.linspace(-4, 4, count),
    "offset": lambda rng, count: 1e7 + np.arange(count),
    "geometric": lambda rng, count: [-3e38, -0.0, *np.geomspace(1e-30, 1e30, count - 2)],
}


@pytest.mark.parametrize(
    ("spacing", "count"),
    [*(("random", n) for n in (33, 34, 66, 70_000)), *((name, 257) for name in SPACINGS)],
)
def test_many_edges_bin_as_numpy_does(spacing, count):
    rng = np.random.default_rng(count)
    edges = np.float32(SPACINGS[spacing](rng, count))
    near = rng.choice(edges[edges != 0], 99)
    beside = [np.nextafter(near, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.float32([*near, *np.ravel(beside), *edges[[0, -1]], 0, -0.0, 3e38, -3.1e38])
    found = jm.summarize(jm.Metrics().log("x", x, jm.Histogram(edges)))["x"]
    assert found.tolist() == [sum(x < edges[0]), *np.histogram(x, edges)[0], sum(x > edges[-1])]


@pytest.mark.slow
def test_a_quantile_has_the_exact_rank_among_any_number_of_values():
    metric, rng = jm.Quantiles((1e-12, 0.1, 1 / 3, 0.5, 0.9, 0.999)), np.random.default_rng(0)
    sketch = jax.jit(metric.update)(
        metric.init(), jm.Batch(jnp.array([1, 1e3]), np.ones(2, bool), np.ones(2))
    )
    bins, compute = np.flatnonzero(sketch.counts.low), jax.jit(metric.compute)
    for q, name in zip(
        ("1e-12", "0.1", "1/3", "0.5", "0.9", "0.999"), metric._named(), strict=True
    ):
        for total in (10_000_001, 3 * 10**12, int(rng.integers(2**30, 2**40))):
            rank = math.ceil(Fraction(q) * total)
            for ones, expected in ((rank, 1), (rank - 1, 1000)):
                counts = np.zeros(sketch.counts.shape, np.int64)
                counts[bins] = ones, total - ones
                found = compute(sketch._replace(counts=jm.protocol.Count.of(counts)))[name]
                assert found == pytest.approx(expected, 0.01), (q, total)


def test_the_compiler_does_not_reduce_a_large_constant_itself():
    """It would take minutes for one the size of a model."""
    step = jax.jit(lambda metrics: metrics.update({"steps": jnp.ones((256, 1024), bool)}))
    empty = jm.Metrics({"steps": jm.Counter()})
    with forms_of("cpu"):  # a GPU's compiler turns this sum into a product
        program = step.lower(jax.device_put(empty, jax.devices("cpu")[0])).compile()
    assert " reduce(" in program.as_text()
    assert jm.summarize(program(jax.device_get(empty))) == {"steps": 2**18}


@pytest.mark.parametrize(
    ("edges", "repeats"),
    [
        ([-1, -1e-40, 0, 1e-40, 1], 1),
        ([-1, -1e-40, 0, 1e-40, 1], 2**12),
        ([-1, -1e-40], 1),
        (np.geomspace(1e-44, 1, 60), 1),
        (np.geomspace(1e-42, 1e-39, 60), 1),
    ],
)
def test_zeros_stay_on_their_side_of_a_subnormal_edge(edges, repeats):
    x = np.repeat(np.float32([-0.5, -2e-38, -0.0, 0, 2e-38, 0.5]), repeats)
    found = jm.summarize(jm.Metrics().log("x", x, jm.Histogram(edges)))["x"]
    x = x.astype("f8")
    assert found.tolist() == [sum(x < edges[0]), *np.histogram(x, edges)[0], sum(x > edges[-1])]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_a_gpu_masks_a_value_beyond_its_cache_alike(dtype):
    x = np.resize(np.array([0, -3, np.nan, 2, np.inf, 9, -np.inf], dtype), (7, 2**20))
    mask = np.arange(7)[:, None] > 0
    with forms_of("cuda"):
        found = jax.jit(lambda x: jm.Metrics().log("x", jm.Masked(x, mask), jm.Summary()))(x)
    found, x = jm.summarize(found), x[1:].astype("f8")
    assert found["x"] == pytest.approx(jax.tree.map(float, summary(x[np.isfinite(x)])), rel=1e-6)
    assert found["_nonfinite"]["x"] == np.sum(~np.isfinite(x))
