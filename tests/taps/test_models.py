"""Taps inside flax linen and equinox models."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from tests.taps.layers import LAYERS, WIDTH, X, activations, assert_tapped, tapped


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
