"""`tap_grad`, against gradients that are worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from tests.taps.results import collected, results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEPT = jm.Window(8, reduce=None)


def cube(x):
    return jm.tap_grad("grad", x, KEPT) ** 3


def gradients(f, *args):
    return results(f, *args)["grad"].tolist()


def test_outside_collect_it_adds_nothing():
    assert str(jax.make_jaxpr(jax.grad(cube))(2.0)) == str(
        jax.make_jaxpr(jax.grad(lambda x: x**3))(2.0)
    )


def test_each_backward_pass_logs_once_and_forward_mode_never():
    def twice(x):
        back = jax.vjp(cube, x)[1]
        return back(1.0), back(10.0)

    assert gradients(twice, 2.0) == [12, 120]
    assert gradients(jax.hessian(cube), 2.0) == [12]
    assert collected(cube, 2.0) == (8, {})
    assert collected(jax.jacfwd(cube), 2.0) == (12, {})


@pytest.mark.slow
def test_under_vmap_a_shared_value_logs_the_sum_and_a_branch_that_is_not_taken_nothing():
    def shared(w, xs):
        return jax.vmap(lambda x: x * jm.tap_grad("grad", w, KEPT))(xs).sum()

    def branched(xs):
        return jax.vmap(lambda x: lax.cond(x > 0, cube, jnp.sin, x))(xs).sum()

    xs = jnp.array([-1.0, 1.0, -3.0, 2.0])
    assert gradients(jax.grad(shared), 1.0, xs) == [-1]
    assert gradients(jax.grad(branched), xs) == [3, 12]


def test_a_tree_with_a_mask():
    def loss(x):
        tree = {"a": x, "b": [2 * x], "ids": jnp.arange(3)}
        tree = jm.tap_grad("grad", tree, jm.Sum(), mask=x > 1)
        return (tree["a"] * tree["b"][0] * tree["ids"]).sum()

    found = results(jax.grad(loss), jnp.array([1.0, 2.0, 3.0]))
    assert found == {"grad": {"a": 4 * 1 + 6 * 2, "b": {"0": 2 * 1 + 3 * 2}}}


def test_by_iteration_follows_the_forward_order():
    def loss(x, scales):
        def layer(x, scale):
            return jm.tap_grad("grad", x, jm.Mean(), by_iteration=True) * scale, None

        return lax.scan(jax.checkpoint(layer), x, scales)[0]

    assert gradients(jax.grad(loss), 1.0, jnp.array([2.0, 3.0, 5.0])) == [30, 15, 5]


def test_grad_around_collect_warns():
    with pytest.warns(UserWarning, match=r"'grad'.*collect\(grad\(f\)\)"):
        slope, metrics = jax.grad(lambda x: jm.collect(cube)(jm.Metrics(), x), has_aux=True)(2.0)
    assert (slope, jm.summarize(metrics)) == (12, {})


def test_by_default_it_logs_the_gradient_s_size_unless_the_key_is_declared():
    grad = jax.grad(lambda x: jm.tap_grad("grad", x) @ jnp.array([1e4, -1e4]))
    assert results(grad, jnp.ones(2))["grad"] == {"rms": 1e4, "max_abs": 1e4, "mean": 0, "zeros": 0}
    assert results(grad, jnp.ones(2), metrics=jm.Metrics({"grad": jm.Min()})) == {"grad": -1e4}


def test_a_metric_with_sources():
    peak, by = jm.From("value", jm.Max(), transform=abs), jm.By("code", jm.Sum(), 2)

    def loss(x):
        x = jm.tap("x", jm.tap_grad("lone", x, peak), peak)
        x = jm.tap_grad("named", {"value": x}, peak)["value"]
        x = jm.tap_grad("by", {"code": jnp.array([1, 0, 1]), "value": x}, by)["value"]
        return x @ jnp.array([1.0, 2.0, -7.0])

    found = results(jax.grad(loss), -jnp.ones(3))
    np.testing.assert_equal(found, {"lone": 7, "named": 7, "by": [2, -6], "x": 1})
    with pytest.raises(TypeError, match=r"'grad' got several float arrays"):
        results(lambda x: jm.tap_grad("grad", {"a": x, "b": x}, jm.Ratio("a", "b")), 1.0)


def test_a_pullback_keeps_the_scopes_in_which_it_was_made():
    probe = jax.jit(lambda x: jm.tap_grad("g", x, jm.Sum()))

    def f(x):
        with jm.scope("agent"):
            with jm.scope("actor"):
                actor = jax.vjp(probe, x)[1]
            with jm.scope("critic"):
                critic = jax.vjp(lambda x: jm.tap_grad("g", x, jm.Sum()), x)[1]
            jax.jit(actor)(2.0)
        critic(100.0)
        with jm.scope("agent"), jm.scope("critic"):
            critic(1.0)
        with jm.scope("again"):
            actor(5.0)

    assert flatten(results(f, 1.0)) == {
        "agent/actor/g": 2,
        "agent/critic/g": 101,
        "again/agent/actor/g": 5,
    }
