"""`watch`, against norms taken in NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten


def tree(seed):
    shapes = {"body": {"kernel": (4, 3), "bias": (3,)}, "scale": ()}
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: jnp.float32(random.normal(size=shape)),
        shapes,
        is_leaf=lambda x: type(x) is tuple,
    )


def norms(tree):
    sizes = {key: np.linalg.norm(np.float64(x)) for key, x in flatten(tree).items()}
    return sizes | {"total": np.linalg.norm(list(sizes.values()))}


def watched(optimizer, grads, params=None):
    _, metrics = jax.jit(jm.collect(optimizer.update))(
        jm.Metrics(), grads, optimizer.init(grads), params
    )
    return jm.summarize(metrics)


@pytest.mark.parametrize("plain", [optax.adamw(0.1), optax.MultiSteps(optax.sgd(0.1), 1)])
def test_norms_and_an_unchanged_optimizer(plain):
    optimizer, grads, params = jm.watch(plain, key="opt", depth=2), tree(0), tree(1)
    arguments = grads, plain.init(params), params
    assert type(optimizer) is type(plain)
    chex.assert_trees_all_equal(optimizer.init(params), arguments[1])
    assert str(jax.make_jaxpr(optimizer.update)(*arguments)) == str(
        jax.make_jaxpr(plain.update)(*arguments)
    )

    result, metrics = jax.jit(jm.collect(optimizer.update))(jm.Metrics(), *arguments)
    chex.assert_trees_all_close(result, jax.jit(plain.update)(*arguments))
    moved, sizes = norms(result[0]), norms(params)
    wanted = {"grad_norm": norms(grads), "update_norm": moved, "param_norm": sizes}
    wanted["update_ratio"] = {key: moved[key] / sizes[key] for key in sizes}
    assert flatten(jm.summarize(metrics)) == pytest.approx(flatten({"opt": wanted}), rel=1e-5)


def test_depth_no_params_and_extra_arguments():
    results = watched(jm.watch(optax.sgd(1.0)), tree(0))["optimizer"]
    assert {name: set(each) for name, each in results.items()} == dict.fromkeys(
        ["grad_norm", "update_norm"], frozenset({"body", "scale", "total"})
    )
    assert results["grad_norm"]["body"] == pytest.approx(norms(tree(0)["body"])["total"])

    polyak, x = jm.watch(optax.polyak_sgd()), jnp.array([3.0, 4.0])
    _, metrics = jm.collect(polyak.update)(jm.Metrics(), x, polyak.init(x), value=5.0)
    assert jm.summarize(metrics)["optimizer"]["update_norm"] == {"total": pytest.approx(1)}


def test_zero_parameters_look_healthy_and_a_nan_gradient_does_not():
    grads = {"bias": jnp.full(4096, 300, jnp.float16), "broken": jnp.array([jnp.nan])}
    params = {"bias": jnp.zeros(4096, jnp.float16), "broken": jnp.ones(1)}
    results = watched(jm.watch(optax.sgd(1.0)), grads, params)
    assert results["optimizer"]["grad_norm"]["bias"] == 300 * 64  # its square overflows float16
    assert np.isnan(results["optimizer"]["update_ratio"]["bias"])
    assert results["_nonfinite"]["optimizer"]["update_ratio"] == {"broken": 1, "total": 1}


def test_histograms():
    grads = {"a": [jnp.array([0.0, -2e-3]), jnp.array([5.0])], "b": jnp.array([2e4])}
    counts = watched(jm.watch(optax.sgd(1.0), histograms=True), grads)["optimizer"]["grad_log10"]
    edges = [-np.inf, *np.linspace(-12, 3, 31), np.inf]
    for key, sizes in {"a": [1e-30, 2e-3, 5], "total": [1e-30, 2e-3, 5, 2e4]}.items():
        np.testing.assert_array_equal(counts[key], np.histogram(np.log10(sizes), edges)[0])


def test_axis_name_sums_shards_and_not_copies():
    optimizer = jm.watch(optax.sgd(1.0), depth=2, histograms=True, axis_name="model")
    specs = {"body": {"kernel": P("model"), "bias": P()}, "scale": P()}
    mesh = jax.make_mesh((4,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=specs)
    def update(grads):
        return optimizer.update(grads, optimizer.init(grads))[0]

    results = jm.summarize(jax.jit(jm.collect(update))(jm.Metrics(), tree(0))[1])["optimizer"]
    assert flatten(results["grad_norm"]) == pytest.approx(norms(tree(0)))
    counts = {key: bins.sum() for key, bins in flatten(results["grad_log10"]).items()}
    assert counts == {"body/kernel": 12, "body/bias": 3, "scale": 1, "total": 16}


def test_errors():
    with pytest.raises(TypeError, match=r"optax\.adam\(1e-3\)"):
        jm.watch(optax.adam)
    with pytest.raises(ValueError, match="depth=-1"):
        jm.watch(optax.sgd(1.0), depth=-1)
    with pytest.raises(ValueError, match="depth=0"):
        watched(jm.watch(optax.sgd(1.0)), {"total": jnp.ones(2)})
