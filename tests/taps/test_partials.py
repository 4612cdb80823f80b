"""Taps that leave partial results give what one `update` for each tick would."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from tests.taps.results import results

EDGES = np.linspace(-2, 2, 5)
METRICS = {
    "summary": jm.Summary(),
    "size": jm.Magnitude(),
    "columns": jm.Max(shape=(4,)),
    "bins": jm.Histogram(EDGES),
    "last": jm.Last(),
}


def in_numpy(ticks):
    """The results of `METRICS` for rows of 4 values, of which the last row is finite."""
    x = np.float64(ticks).reshape(-1, 4)
    finite = x[np.isfinite(x)]
    return {
        "summary/count": finite.size,
        "summary/mean": finite.mean(),
        "summary/std": finite.std(),
        "summary/min": finite.min(),
        "size/rms": np.sqrt(np.mean(finite**2)),
        "columns": np.nanmax(x, axis=0),
        "bins": np.bincount(np.digitize(finite, EDGES), minlength=6),
        "last": x[-1, -1],
    }


# Both sides of the most iterations that are stacked, and of the largest value that is.
@pytest.mark.parametrize(("outer", "layers", "rows"), [(2, 3, 2**14 + 1), (64, 4, 2), (3, 257, 2)])
@pytest.mark.slow
def test_pooled_and_layered_taps_against_numpy(outer, layers, rows):
    random = np.random.default_rng(rows + layers)
    x = random.normal(size=(outer, layers, rows, 4)).astype(np.float32)
    broken = sorted((random.integers(outer), random.integers(layers)) for _ in range(3))
    for place in broken:
        x[(*place, 0, 1)] = np.nan

    def layer(_, x):
        for name, metric in METRICS.items():
            jm.tap(f"pooled/{name}", x, metric)
            jm.tap(f"layers/{name}", x, metric, by_iteration=True)
        jax.jit(lambda x: jm.tap("pooled/twice", jm.tap("pooled/twice", x[1:]) + 2))(x)
        return None, None

    def f(x):
        lax.map(lambda x: lax.scan(layer, None, x, reverse=True), x)

    found = results(f, x, locate=True)
    first = min(broken, key=lambda place: (place[0], -place[1]))
    assert found["_first_nonfinite"] == {"key": "pooled/summary", "call": 0, "loop": list(first)}
    assert found["_nonfinite"]["layers"]["size"] == len(set(broken))
    assert found["pooled"]["twice"] == pytest.approx(x[:, :, 1:].mean() + 1, abs=1e-6)
    pooled, apart = flatten(found["pooled"]), flatten(found["layers"])
    each_layer = [in_numpy(x[:, at]) for at in range(layers)]
    for key, wanted in in_numpy(x[:, ::-1]).items():
        np.testing.assert_allclose(pooled[key], wanted, rtol=1e-5, atol=1e-7, err_msg=key)
        wanted = np.array([each[key] for each in each_layer])
        wanted = wanted.T if key == "columns" else wanted
        np.testing.assert_allclose(apart[key], wanted, rtol=1e-5, atol=1e-7, err_msg=key)


@pytest.mark.slow
def test_many_keys_in_a_scan():
    x = np.random.default_rng(0).normal(size=(101, 45)).astype(np.float32)
    found = results(lambda x: lax.map(lambda row: jm.tap("x", list(row)), x), x)["x"]
    np.testing.assert_allclose(
        [found[str(at)] for at in range(45)], np.float64(x).mean(0), rtol=1e-6
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
@pytest.mark.slow
def test_devices_exchange_nothing_in_a_loop(kind):
    kinds = (AxisType.Auto if kind == "shard_map" else kind,) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=kinds, devices=jax.devices("cpu")[:4])
    cut = P("a", "b")

    def layer(x):
        jm.tap("summary", x, jm.Summary(), by_iteration=True)
        jm.tap("bins", x, jm.Histogram(EDGES), mask=x > -1)
        return 2 * x

    def f(x):
        step = jax.shard_map(layer, in_specs=cut, out_specs=cut) if kind == "shard_map" else layer
        return lax.fori_loop(0, 3, lambda _, x: step(x), x)

    x = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)
    x[5, 4] = np.nan
    with jax.set_mesh(mesh):
        arguments = jm.Metrics(), jax.device_put(x, cut)
        program = jax.jit(jm.collect(f, locate=True)).lower(*arguments).compile()
        found = jm.summarize(program(*arguments)[1])
    collectives = re.findall(r" (?:all-\w+|collective-permute)\(.*", program.as_text())
    assert collectives and not any("/while/" in each for each in collectives)
    layers = np.float64([x, 2 * x, 4 * x])
    np.testing.assert_allclose(found["summary"]["std"], np.nanstd(layers, (1, 2)), rtol=1e-6)
    assert found["bins"].tolist() == np.bincount(np.digitize(layers[layers > -1], EDGES)).tolist()
    assert found["_first_nonfinite"] == {"key": "summary", "call": 0, "loop": [0]}


@pytest.mark.slow
def test_seeds_on_an_explicit_mesh_axis():
    def row(x):
        jm.tap("pooled", {"x": x, "ones": jnp.ones(2)})
        jm.tap("layers", x, by_iteration=True)

    x = np.arange(24.0).reshape(4, 3, 2)
    x[1, 2, 0] = np.nan
    seeds = jax.vmap(jm.collect(lambda x: lax.map(row, x), locate=True), (None, 0))
    with jax.set_mesh(jax.make_mesh((4,), ("seed",), devices=jax.devices("cpu")[:4])):
        found = jm.summarize(jax.jit(seeds)(jm.Metrics(), jax.device_put(x, P("seed")))[1])
    np.testing.assert_allclose(found["pooled"]["x"], np.nanmean(x, (1, 2)))
    np.testing.assert_allclose(found["layers"], np.nanmean(x, 2))
    assert found["_first_nonfinite"]["loop"].tolist() == [None, [2], None, None]


def test_a_state_with_leading_axes_is_refused():
    with pytest.raises(ValueError, match=r"Cannot feed 'x'.*leading axes \(2,\)"):
        jm.collect(lambda: jm.tap("x", 1.0))(jm.Metrics().split(2))


@pytest.mark.parametrize("metric", [jm.Quantiles(), jm.Histogram(np.linspace(0, 1, 1000))])
@pytest.mark.slow
def test_large_states_on_a_mesh_take_little_memory(metric):
    def f(x):
        return lax.fori_loop(0, 256, lambda _, x: jm.tap("x", x, metric) + 1, x)

    mesh = jax.make_mesh((8,), ("a",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu"))
    x = jax.device_put(np.ones((8, 100_000), np.float32), jax.NamedSharding(mesh, P("a")))
    program = jax.jit(jm.collect(f)).lower(jm.Metrics(), x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**24
