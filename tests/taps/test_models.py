"""Taps inside flax linen, flax nnx and equinox models, against the same layers in NumPy."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm

LAYERS, WIDTH = 3, 8
X = np.random.default_rng(0).normal(size=(2, 8, WIDTH)).astype(np.float32)


def tapped(hidden):
    jm.tap("calls", 1, jm.Counter())
    return jm.tap("hidden", hidden, jm.Summary())


def activations(kernels, x):
    """`[layers, *x.shape]`."""
    return np.array([x := np.tanh(x @ np.asarray(kernel, np.float64)) for kernel in kernels])


def assert_tapped(metrics, hidden, calls, tolerance=1e-5):
    results = jm.summarize(metrics)
    assert (results["calls"], results["hidden"]["count"]) == (calls, hidden.size)
    assert results["hidden"]["std"] == pytest.approx(hidden.std(), rel=tolerance)


def test_linen_scan_of_remat():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return tapped(jnp.tanh(nn.Dense(WIDTH, use_bias=False)(x))), None

    lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYERS}
    model = nn.scan(nn.remat(Block), **lifted)()
    params = jax.jit(model.init)(jax.random.key(0), X, None)
    grad = jax.grad(lambda params: model.apply(params, X, None)[0].sum())
    grads, metrics = jax.jit(jm.collect(grad))(jm.Metrics(), params)

    assert_tapped(metrics, activations(params["params"]["Dense_0"]["kernel"], X), LAYERS)
    np.testing.assert_allclose(*jax.tree.leaves((grads, jax.jit(grad)(params))), atol=1e-5)


def test_equinox():
    def activation(x):
        return tapped(jnp.tanh(x))

    shape = {"width_size": WIDTH, "depth": LAYERS, "use_bias": False}
    model = eqx.nn.MLP(WIDTH, 1, activation=activation, key=jax.random.key(0), **shape)

    @eqx.filter_jit
    def step(model, x):
        grads = eqx.filter_grad(lambda model: jax.vmap(eqx.filter_checkpoint(model))(x).sum())(
            model
        )
        return eqx.apply_updates(model, grads)

    new, metrics = eqx.filter_jit(jm.collect(step))(jm.Metrics(), model, X[0])
    hidden = activations([layer.weight.T for layer in model.layers[:-1]], X[0])
    assert_tapped(metrics, hidden, hidden.size)  # equinox maps an activation over the units
    assert eqx.tree_equal(new, step(model, X[0]), atol=1e-5)


class Stack(nnx.Module):
    def __init__(self):
        shape = (LAYERS, WIDTH, WIDTH)
        self.kernels = nnx.Param(np.random.default_rng(1).normal(size=shape).astype(np.float32) / 3)
        self.passes = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layer(x, kernel, number):
            hidden = jnp.tanh(x @ kernel.astype(x.dtype))
            squares = jnp.square(hidden.astype(jnp.float32))
            jm.tap("square", {"layer": number, "value": squares}, jm.By("layer", jm.Mean(), LAYERS))
            return tapped(hidden)

        self.passes[...] += 1
        return layer(x.astype(jnp.bfloat16), self.kernels[...], jnp.arange(LAYERS))


def loss(model, x):
    return jnp.square(model(x).astype(jnp.float32)).mean()


def test_nnx_objects_change_in_place():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(loss)(model, x))

    models = Stack(), Stack()
    first, second = (nnx.Optimizer(m, jm.watch(optax.sgd(0.1)), wrt=nnx.Param) for m in models)
    hidden = activations(models[0].kernels[...], X)
    _, metrics = nnx.jit(jm.collect(step))(jm.Metrics(), models[0], first, X)
    nnx.jit(step)(models[1], second, X)

    assert_tapped(metrics, hidden, LAYERS, tolerance=0.01)
    assert set(jm.summarize(metrics)["optimizer"]["grad_norm"]) == {"kernels", "total"}
    assert first.step[...] == models[0].passes[...] == 1
    np.testing.assert_allclose(*(model.kernels[...] for model in models), atol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_nnx_with_accumulated_gradients_on_a_mesh(kind):
    graph, params, rest = nnx.split(Stack(), nnx.Param, ...)

    def step(params, microbatches):
        def add(total, x):
            grads = jax.grad(lambda params: loss(nnx.merge(graph, params, rest, copy=True), x))
            return jax.tree.map(jnp.add, total, grads(params)), None

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), microbatches)[0]

    hidden = activations(*jax.tree.leaves(params), X)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(kind,))):
        x = jax.device_put(X, P(None, "data"))
        grads, metrics = jax.jit(jm.collect(step))(jm.Metrics(), params, x)
        np.testing.assert_allclose(*jax.tree.leaves((grads, jax.jit(step)(params, x))), atol=1e-3)
    assert_tapped(metrics, hidden, LAYERS * len(X), tolerance=0.01)
    by_layer = jm.summarize(metrics.declare({"rms": jm.Derived(jnp.sqrt, "square")}))["rms"]
    np.testing.assert_allclose(by_layer, np.sqrt(np.mean(hidden**2, (1, 2, 3))), rtol=0.01)
