"""No element of a key covers different layers."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.taps.models.outlines import tapped

X, STACK = jnp.ones((4, 2)), jnp.ones((4, 2, 2))
MAX = jm.Max()


def layer(x, kernel):
    return nn.Dense(kernel.shape[1], use_bias=False).apply({"params": {"kernel": kernel}}, x)


def scanned(x, stack):
    return jax.lax.scan(lambda x, kernel: (layer(x, kernel), None), x, stack)[0]


def indexed(x, stack, first, end):
    return jax.lax.fori_loop(first, end, lambda at, x: layer(x, stack[at]), x)


def with_gradient(model, stack=STACK):
    return tapped(jax.grad(lambda stack: model(X, stack).sum()), stack)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, stack: scanned(scanned(x, stack[:2]), stack[2:]),
        lambda x, stack: scanned(jax.remat(scanned)(x, stack), stack[::-1]),
        lambda x, stack: indexed(indexed(x, stack, 0, 2), stack, 2, 4),
    ],
)
def test_two_scans_over_different_layers_are_refused(model):
    with pytest.raises(ValueError, match=r"two scans.*a key of its own"):
        with_gradient(jm.instrument(model, metric=MAX))


def test_a_stack_may_be_run_twice_and_a_model_with_new_parameters():
    def twice(x, stack):
        x = jax.remat(scanned)(x, stack.astype(jnp.bfloat16) * 2)
        return jax.vmap(scanned, (0, None))(x, stack.astype(jnp.bfloat16) * 2)

    model = jax.jit(jm.instrument(twice, metric=MAX))
    found = with_gradient(lambda x, stack: model(model(x, stack), stack + 1))
    assert found == {"output": (4,), "output_grad": (4,)}


def on_mesh(body, *specs):
    mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    model = jm.instrument(body, metric=MAX)
    return jax.shard_map(model, mesh=mesh, in_specs=(P("a"), P(*specs)), out_specs=P("a"))


def test_devices_that_hold_different_layers_are_refused():
    def pipeline(x, stages):
        def tick(x, _):
            x = jax.vmap(scanned, (0, None))(x, stages[0])
            return jax.lax.ppermute(x, "a", [(0, 1)]), None

        return jax.lax.scan(tick, x, length=2)[0]

    for body, stack in [(scanned, STACK), (pipeline, STACK.reshape(2, 2, 2, 2))]:
        with pytest.raises(ValueError, match=r"hold different layers\. Put collect inside"):
            with_gradient(on_mesh(body, "a"), stack)


def test_devices_may_hold_parts_or_copies_of_every_layer():
    def gathered(x, stack):
        return scanned(x, jax.lax.all_gather(stack, "a", tiled=True))

    def by_columns(x, stack):
        def step(x, kernel):
            return jax.lax.all_gather(layer(x, kernel), "a", axis=1, tiled=True), None

        return jax.lax.scan(step, x, stack)[0]

    wanted = {"output": (4,), "output_grad": (4,)}
    assert with_gradient(on_mesh(gathered, "a")) == wanted
    assert with_gradient(on_mesh(by_columns, None, None, "a")) == wanted
    as_in_pmap = on_mesh(lambda x, copies: scanned(x, copies[0]), "a")
    assert with_gradient(as_in_pmap, jnp.stack([STACK, STACK])) == wanted
