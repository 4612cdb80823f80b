"""`instrument` on nnx models, which change in place."""

import concurrent.futures
import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxmetrics as jm
from tests.taps.models.outlines import tapped

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind JAX

KEY = jax.random.key(0)
X = jnp.arange(12.0).reshape(4, 3) / 4 - 1
MAX = jm.Max()


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(1, 3, decode=True, rngs=rngs)
        self.attention.init_cache((4, 2, 3))

    def step(self, x):
        x = self.attention(self.dropout(self.norm(x))[:, None])
        self.norm.seen = nnx.Intermediate(x)
        return x, self.norm


@pytest.mark.slow
def test_an_nnx_model_updates_its_statistics_streams_and_caches():
    def twice(model):
        step = jm.instrument(model.step, metric=MAX, include=["norm", "attention/*"])
        (first, _), (second, norm) = step(X), step(X)
        assert norm is model.norm
        return first, second

    plain, model = Stateful(), Stateful()
    result, metrics = nnx.jit(jm.collect(twice))(jm.Metrics(), model)
    chex.assert_trees_all_equal(result, nnx.jit(twice)(plain))
    assert nnx.graphdef(model) == nnx.graphdef(plain)
    chex.assert_trees_all_equal(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (model, plain)))
    assert jm.summarize(metrics)["model"]["attention"]["out"]["output"] == np.max(result)


def test_classes_and_other_threads_are_left_alone():
    dense, methods = nn.Dense(2), dict(vars(nnx.Linear))
    params = jax.eval_shape(dense.init, KEY, X)

    def elsewhere():
        assert type(model.layers[0]) is nnx.Linear and dict(vars(nnx.Linear)) == methods
        return tapped(lambda params: (model.layers[0](X), dense.apply(params, X)), params)

    def meanwhile(x):
        with concurrent.futures.ThreadPoolExecutor() as threads:
            assert threads.submit(elsewhere).result() == {}
        return x

    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), meanwhile)
    assert set(tapped(jm.instrument(model, metric=MAX), X)) == {"output", "layers/0/output"}
    assert elsewhere() == {}


def test_nnx_modules_inside_linen_are_remarked():
    model = nnx.bridge.to_linen(nnx.Linear, 3, 2)
    with pytest.warns(UserWarning, match="cannot see the nnx modules"):
        tapped(jm.instrument(model.apply), jax.eval_shape(model.init, KEY, X), X)


def test_a_function_that_also_holds_nnx_or_equinox_modules_is_refused():
    dense, linear = nn.Dense(3), nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    params, (graph, state) = dense.init(KEY, X), nnx.split(linear)

    def then(other, x):
        return other(dense.apply(params, x))

    class Agent:
        def __init__(self):
            self.parts = {1: linear, "unsortable": None}

        def act(self, x):
            return then(self.parts[1], x)

    for function in [
        lambda x: then(linear, x),
        jax.jit(lambda x: then(nnx.merge(graph, state), x)),
        functools.partial(then, eqx.nn.Linear(4, 4, use_bias=False, key=KEY)),
        Agent().act,
    ]:
        with pytest.raises(ValueError, match="Instrument each model on its own"):
            tapped(jm.instrument(function, metric=MAX), X)
    with pytest.raises(ValueError, match="calls of the Linear"):
        tapped(lambda x: jm.instrument(then, metric=MAX)(linear, x), X)
    squash = eqx.filter_jit(jnp.tanh)
    assert tapped(jm.instrument(lambda x: then(squash, x), metric=MAX), X) == {"output": ()}
