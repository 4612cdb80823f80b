"""Every way to reduce by group, on both sides of each threshold and as each platform gets it."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.catalogue import CASES, quantiles, sources
from tests.core.forms import forms_of


def hard(rng, shape, offset=1e7):
    """Values that are all but lost in their offset, with some NaN; weights, and a mask."""
    x = np.float32(offset + rng.integers(3, size=shape))
    x[rng.random(shape) < 0.02] = np.nan
    return x, np.float32(rng.choice([0, 0.9, 0.3], shape)), rng.random(shape) < 0.9


def moments(x, weights):
    x, weights = x.astype("f8"), weights.astype("f8")
    if not weights.sum():
        return [np.nan, np.nan, 0]
    mean = x[0] + np.average(x - x[0], weights=weights)
    return [mean, np.average((x - mean) ** 2, weights=weights), np.count_nonzero(weights)]


def updated(declaration, values):
    return jm.summarize(jax.jit(jm.Metrics.update)(jm.Metrics(declaration), values))


# The values' shape, the codes' shape and the number of groups.
REDUCTIONS = [
    ("cpu", (200,), (200,), 4),
    ("cpu", (2**18,), (2**18,), 5),
    ("cpu", (3, 87_382), (3, 87_382), 5),
    ("cpu", (6, 50, 7), (1, 50, 1), 9),
    ("cuda", (6, 50, 7), (6, 50, 1), 9),
    ("cuda", (2**14,), (2**14,), 256),
    ("cuda", (2**14,), (2**14,), 257),
    ("cuda", (7, 30_001), (7, 30_001), 30),
    ("cuda", (5000, 3), (5000, 1), 1000),
    ("tpu", (5, 3277), (5, 3277), 257),
]


@pytest.mark.parametrize(("platform", "shape", "codes", "groups"), REDUCTIONS)
def test_reduce_by_code_is_exact(platform, shape, codes, groups):
    rng = np.random.default_rng(groups)
    codes = rng.integers(-1, groups + 1, codes)
    x = np.float32(rng.normal(size=shape) * 10.0 ** (codes % 30 - 15))
    integers, valid = rng.integers(-(2**31), 2**31, shape, np.int32), rng.random(shape) < 0.8

    def measure(x, integers, valid, codes):
        return jm.Batch((x, integers), valid, valid.astype("f4")).reduce(
            sums=[lambda v: v[0]],
            counts=[lambda v: v[1], lambda v: v[0] > 0],
            maxima=[lambda v: v[0]],
            by=(codes, groups),
        )

    with forms_of(platform):
        found = jax.jit(measure)(x, integers, valid, codes)
    codes = np.broadcast_to(codes, shape)
    valid &= (codes >= 0) & (codes < groups)

    def totals(values, step=np.add, start=0):
        table = np.full(groups, start, values.dtype)
        step.at(table, codes[valid], values[valid])
        return table

    errors = abs(found.sums[0].exact() - totals(x.astype("f8")))
    assert (errors <= 1e-11 * totals(abs(x.astype("f8")))).all()
    for count, values in zip((found.count, *found.counts), (valid, integers, x > 0), strict=True):
        np.testing.assert_array_equal(count.exact(), totals(values.astype("i8")))
    np.testing.assert_array_equal(found.weight.exact(), found.count.exact())
    np.testing.assert_array_equal(found.maxima[0], totals(x, np.maximum, -np.inf))


# Platforms sum alike up to 8 values, and only a CPU changes its way again, above 2^17.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "size"),
    [("cuda", 8), ("cpu", 9), ("tpu", 31), ("cpu", 2**17 + 2), ("cuda", 2**14 + 2)],
)
def test_variances_keep_their_digits_beside_an_offset(platform, size):
    rng = np.random.default_rng(2 * size)
    x, weights, mask = hard(rng, (2, size))
    halves = np.asarray(256 + 2 * rng.integers(3, size=size), jnp.bfloat16)
    values = {
        "weighted": jm.Masked(jm.Weighted(x[0], weights[0]), mask[0]),
        "even": jm.Weighted(np.float32(1e7 + np.arange(size) % 2), 0.9),
        "plain": jm.Masked(x[1], mask[1]),
        "half": halves,
    }
    declared = dict.fromkeys(values, jm.Summary()) | {"fit": jm.Regression("weighted", "plain")}
    with forms_of(platform):
        found = updated(declared, values)
    valid = mask & np.isfinite(x)
    expected = {
        "weighted": moments(x[0][valid[0]], weights[0][valid[0]]),
        "even": moments(values["even"].value, np.ones(size)),
        "plain": moments(x[1][valid[1]], np.ones(valid[1].sum())),
        "half": moments(halves, np.ones(size)),
    }
    for key, numbers in expected.items():
        assert [found[key][n] for n in ("mean", "var", "count")] == pytest.approx(numbers, 2e-6)
    both = valid.all(axis=0)
    (a, c), (_, b) = np.cov(x[:, both].astype("f8"), aweights=weights[0][both], ddof=0)
    assert found["fit"]["pearson"] == pytest.approx(c / math.sqrt(a * b), abs=1e-6)
    assert found["fit"]["explained_variance"] == pytest.approx((2 * c - a) / b, abs=2e-6)


def test_a_float64_variance_keeps_its_digits_too():
    x = 2.0**52 + np.random.default_rng(0).integers(3, size=2**14 + 2)
    with jax.enable_x64(True):
        assert updated({"x": jm.Summary()}, {"x": x})["x"]["var"] == pytest.approx(
            np.var(x - 2.0**52), 1e-12
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "codes"),
    [("cpu", ()), ("cpu", (6, 40)), ("cuda", (1, 40)), ("cuda", (6, 40, 9))],
    ids=str,
)
def test_statistics_by_codes_of_any_shape(platform, codes):
    rng, edges = np.random.default_rng(len(codes)), 1e7 + np.arange(3)
    x, weights, mask = hard(rng, (6, 40, 9))
    x[:, :, 0] = np.nan  # so that a row's first element cannot speak for its code
    codes = rng.integers(-1, 8, codes) if codes else np.int32(4)
    inner = {"plain": jm.Summary(), "bins": jm.Histogram(edges)}
    declared = {name: jm.By("g", jm.From("x", metric), 7) for name, metric in inner.items()}
    values = {"x": jm.Masked(x, mask), "w": jm.Masked(jm.Weighted(x, weights), mask), "g": codes}
    with forms_of(platform):
        found = updated(declared | {"w": jm.By("g", jm.Summary(), 7)}, values)
    codes = np.broadcast_to(codes.reshape(codes.shape + (1,) * (3 - codes.ndim)), x.shape)
    valid = mask & np.isfinite(x) & (codes >= 0) & (codes < 7)
    for code in range(7):
        at = valid & (codes == code)
        for key, each in {"plain": np.ones(x.shape), "w": weights}.items():
            numbers = [found[key][name][code] for name in ("mean", "var", "count")]
            np.testing.assert_allclose(numbers, moments(x[at], each[at]), 2e-6)
        assert found["bins"][code, 1:-1].tolist() == np.histogram(x[at], edges)[0].tolist()
    assert found["_nonfinite"]["plain"] == found["_nonfinite"]["bins"] == np.sum(mask & ~valid)


TABLES = [
    ("cuda", 71),  # the most that are sorted into a sketch, on any platform
    ("cpu", 72),
    ("tpu", 2**14),  # the most that a TPU scatters, as a GPU does
    ("tpu", 2**14 + 1),
    ("cpu", 600_001),  # in parts
    ("cuda", 600_001),  # into copies of the sketch
]


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "size"), TABLES)
def test_tables_count_exactly(platform, size):
    rng = np.random.default_rng(size)
    x = np.maximum(rng.normal(size=size), 0).astype(jnp.bfloat16)
    labels, guesses = rng.integers(300, size=(2, size))
    weights, mask = np.float32(rng.lognormal(0, 3, size)), rng.random(size) < 0.9
    declared = {
        "x": jm.Quantiles((0.4, 0.9)),
        **{f"of{n}": jm.From("a", jm.Categories([f"c{c}" for c in range(n)])) for n in (40, 41)},
        "plain": jm.Classification("a", "b", 300),
        "weighted": jm.Classification("a", "c", 300),
    }
    values = {"x": x, "a": guesses, "b": labels, "c": jm.Weighted(labels, weights)}
    with forms_of(platform):
        found = updated(declared, jm.Masked(values, mask))
    assert found["x"] == pytest.approx(quantiles(x[mask].astype("f8"), (0.4, 0.9)), 0.01)
    for n in (40, 41):
        counts = np.bincount(guesses[mask], minlength=300)[:n]
        shares = [found[f"of{n}"][f"c{c}"] for c in range(n)]
        np.testing.assert_allclose(shares, counts / counts.sum(), 1e-6)
    cells = (labels * 300 + guesses)[mask]
    for key, each in {"plain": None, "weighted": weights[mask].astype("f8")}.items():
        expected = np.bincount(cells, each, 300**2)
        np.testing.assert_allclose(found[key]["confusion"].ravel(), expected, 1e-10)


@pytest.mark.slow
def test_groups_of_a_sharded_value_exchange_only_their_tables():
    rng, shape = np.random.default_rng(0), (8, 300, 200)
    x, codes = np.float32(rng.normal(size=shape)), rng.integers(6, size=shape[:2])
    devices = jax.devices("cpu")[:4]
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2, devices=devices)
    inner = {"mean": jm.Mean(), "bins": jm.Histogram(np.linspace(-2, 2, 65))}
    state = jm.Metrics({name: jm.By("g", jm.From("x", m), 6) for name, m in inner.items()})
    state = jax.device_put(state, NamedSharding(mesh, P()))
    values = {"x": jax.device_put(x, NamedSharding(mesh, P("a", None, "b"))), "g": codes}
    for platform in ("cpu", "cuda"):
        with forms_of(platform):
            program = jax.jit(jm.Metrics.update).lower(state, values).compile()
        # A CPU gathers the partial results of a reduction with several operands.
        moved = re.findall(r"\[([\d,]+)\]\S* all-(?:gather|to-all)", program.as_text())
        assert all(math.prod(map(int, each.split(","))) <= 2 * codes.size for each in moved)
        summed = re.findall(r"\[([\d,]+)\]\S* all-reduce", program.as_text())
        assert all(math.prod(map(int, each.split(","))) <= codes.size for each in summed)
        found = jm.summarize(program(state, values))
        for code in range(6):
            own = x[codes == code].astype("f8")
            assert found["mean"][code] == pytest.approx(own.mean(), abs=1e-8)
            assert found["bins"][code, 1:-1].tolist() == np.histogram(own, 64, (-2, 2))[0].tolist()


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 3000), (np.float16, 9), ("f4", 10)])
def test_each_form_leaves_out_what_is_masked_or_not_finite_and_leaks_no_tracer(
    platform, dtype, size
):
    rng = np.random.default_rng(size)
    x = np.asarray(rng.choice([-3, -0.0, 0, 0.375, 200, np.inf, -np.inf, np.nan], size), dtype)
    mask = rng.random(size) < 0.7
    x[0], mask[0] = -5, True
    with forms_of(platform), jax.checking_leaks():
        found = updated({"x": jm.Summary()}, {"x": jm.Masked(x, mask)})
    wanted = x[mask].astype("f8")
    kept = wanted[np.isfinite(wanted)]
    assert found.get("_nonfinite", {"x": 0})["x"] == wanted.size - kept.size
    expected = {"count": kept.size, "nonzero": np.count_nonzero(kept), "sum": kept.sum()}
    expected |= {name: getattr(kept, name)() for name in ("mean", "var", "std", "min", "max")}
    assert found["x"] == pytest.approx(expected, 1e-6)


def test_a_gpu_masks_terms_of_any_dtype():
    class Constants(jm.Metric):
        def init(self):
            return jnp.zeros(2)

        def update(self, state, batch):
            terms = [lambda x: np.arange(40.0), lambda x: jnp.ones(40, jnp.int4)]
            return jnp.stack([total.rounded() for total in batch.reduce(sums=terms).sums])

        def merge(self, a, b):
            return a + b

        def compute(self, state):
            return state

    with forms_of("cuda"):
        found = updated({"x": Constants()}, {"x": np.append(np.ones(39), np.nan)})
    assert found["x"].tolist() == [sum(range(39)), 39]


def scatters(metric, codes, platform):
    """The elements and the cells of each scatter in an update of 12.6 million values."""
    values = {"x": jax.ShapeDtypeStruct((16, 1024, 768), jnp.bfloat16)}
    if codes is not None:
        metric, values["g"] = jm.By("g", metric, 48), jax.ShapeDtypeStruct(codes, np.int32)
    traced = jax.jit(jm.Metrics.update).trace(jm.Metrics({"x": metric}), values)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    types = re.findall(r"stablehlo\.scatter.*?\}\) : \((.*?)\) ->", text, re.DOTALL)
    shapes = [re.findall(r"tensor<([\dx]*?)x?[a-z]+\d+>", each) for each in types]
    return [[math.prod(map(int, each[at].split("x"))) for at in (-1, 0)] for each in shapes]


@pytest.mark.slow
def test_what_accelerators_are_given_to_scatter():
    for platform in ("cuda", "tpu"):
        for codes in ((), (16, 1024)):
            assert scatters(jm.Summary(), codes, platform) == []
    assert scatters(jm.Window(5), (), "cuda") == []
    for metric, least in ((jm.Histogram(np.arange(65)), 2**20), (jm.Quantiles(), 2**18)):
        ((elements, cells),) = scatters(metric, None, "cuda")
        assert elements == 16 * 1024 * 768 and cells >= least
        assert scatters(metric, None, "tpu") == scatters(metric, (), "tpu") == []
    assert all(cells >= 2**14 for _, cells in scatters(jm.Mean(), (16, 1024, 768), "cuda"))
    assert scatters(jm.Mean(), (16, 1024, 768), "tpu") == []


def test_checkify_does_not_see_what_a_gpu_drops_from_a_scatter():
    x = np.float32(np.arange(2**17) % 99)
    x[::2] = np.nan
    empty = jm.Metrics({"x": jm.Histogram(np.arange(100))})
    with forms_of("cuda"):
        update = checkify.checkify(jm.Metrics.update, checkify.index_checks)
        error, metrics = jax.jit(update)(empty, jm.Masked({"x": x}, np.arange(x.size) % 3 > 0))
    assert error.get() is None
    found, x = jm.summarize(metrics), x[np.arange(x.size) % 3 > 0]
    assert found["x"][1:-1].tolist() == np.histogram(x, np.arange(100))[0].tolist()
    assert found["_nonfinite"]["x"] == np.isnan(x).sum()


@pytest.mark.slow
def test_checkify_finds_no_index_out_of_range():
    rng = np.random.default_rng(0)
    declared = {name: {"m": case.metric} for name, case in CASES.items()}
    declared["by"] = {"m": jm.By("g", jm.Quantiles(), 5)}
    declared["edges"] = {"m": jm.Histogram(np.linspace(-1, 1, 99))}
    for size in (3, 100):
        values = {
            name: {s: case.sample(rng, (size, *case.metric.shape)) for s in sources(case.metric)}
            for name, case in CASES.items()
        }
        values["edges"] = {"m": np.float32(rng.normal(size=size))}
        # checkify's own rule fails on the vmap of a scatter, which By makes of fewer values.
        values["by"] = {"m": np.float32(rng.normal(size=100)), "g": np.arange(100) - 1}
        for x in jax.tree.leaves(values):
            x[0] = np.nan if x.dtype.kind == "f" else -1
        update = checkify.checkify(jm.Metrics.update, checkify.index_checks)
        error, _ = jax.jit(update)(jm.Metrics(declared), values)
        assert error.get() is None


@pytest.mark.slow
def test_a_gpus_tables_and_strips_on_each_device_and_for_each_seed():
    x = np.float32(np.random.default_rng(0).normal(size=(2, 3, 600, 4)))
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    edges = np.linspace(-4, 4, 2001)

    def measure(x):
        wide = jnp.tile(x, (4, 1))
        metrics = jm.Metrics().log("bins", wide, jm.Histogram(edges))
        return metrics.log("features", x, jm.Summary(shape=(4,))).compute()

    each = jax.shard_map(jax.vmap(jax.vmap(measure)), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    with forms_of("cuda"):
        found = jax.jit(each)(jax.device_put(x, NamedSharding(mesh, P("d"))))
    np.testing.assert_allclose(found["features"]["var"], x.var(axis=2, dtype="f8"), 2e-6)
    np.testing.assert_array_equal(found["features"]["max"], x.max(axis=2))
    expected = [4 * np.histogram(each, np.float32(edges))[0] for each in x.reshape(6, -1)]
    np.testing.assert_array_equal(found["bins"].reshape(6, -1)[:, 1:-1], expected)
