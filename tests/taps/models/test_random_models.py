"""`instrument` on random trees of modules, against outputs and gradients taken by hand."""

import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from tests.taps.models import random_models
from tests.taps.models.random_models import WIDTH, WRAPPERS

FRAMEWORKS = ["linen", "nnx", "equinox", "haiku"]
SEEDS = range(int(os.environ.get("JAXMETRICS_MODEL_SEEDS", 1)))
MICROBATCHES, BATCH = 2, 4


def loss(y):
    return jnp.sum(jnp.cos(y))


def sizes(arrays, mask):
    values = np.concatenate([array[rows].ravel() for array, rows in zip(arrays, mask, strict=True)])
    return {"rms": np.sqrt(np.mean(values**2)), "max_abs": abs(values).max(), "mean": values.mean()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_module_of_a_sharded_model_with_accumulated_gradients(framework, seed):
    random = np.random.default_rng([seed, FRAMEWORKS.index(framework)])
    plan = random_models.random_plan(random, [*random.permutation([*WRAPPERS, "scan"]).tolist()])
    root = "net" if framework == "haiku" else ""
    weights = random_models.random_weights(random, plan, root, framework)
    weights = {path: w / 2 for path, w in weights.items()}
    xs = jnp.float32(random.normal(size=(MICROBATCHES, BATCH, WIDTH)))
    masks = random.permuted(np.tile([True, True, True, False], (MICROBATCHES, 1)), axis=1)

    def grads(weights, xs):
        def summed(weights, x, mask):
            return loss(jm.instrument(random_models.built(framework, plan, weights), mask=mask)(x))

        return jax.lax.map(lambda batch: jax.grad(summed, (0, 1))(weights, *batch), (xs, masks))

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(xs, NamedSharding(mesh, P(None, "data")))
    result, metrics = jax.jit(jm.collect(grads, locate=True))(jm.Metrics(), weights, sharded)
    chex.assert_trees_all_equal(result, jax.jit(grads)(weights, sharded))

    found = flatten(jm.summarize(metrics))
    seen = [random_models.by_hand(plan, root, framework, weights, x, loss) for x in xs]
    assert {key.rpartition("/")[0] for key in found} == set(seen[0])
    for key, layers in seen[0].items():
        rows = np.repeat(masks, len(next(iter(layers.values()))), axis=0)
        wanted = [sizes([x for each in seen for x in each[key][at]], rows) for at in sorted(layers)]
        for part in wanted[0]:
            column = np.squeeze([each[part] for each in wanted])
            assert np.shape(found[f"{key}/{part}"]) == column.shape, (key, plan)
            np.testing.assert_allclose(found[f"{key}/{part}"], column, 1e-3, 1e-4, err_msg=key)
