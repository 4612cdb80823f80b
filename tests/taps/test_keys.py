"""Which keys the taps log to: `scope`, `skip` and `by_iteration`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from tests.taps.results import results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_function_that_was_jitted_earlier_takes_each_scope_without_a_new_trace():
    traces = []

    @jax.jit
    def block(x):
        traces.append(x)
        with jm.scope("block"):
            return jm.tap("out", 2 * jm.tap_grad("grad", x, jm.Mean()))

    def loss(x):
        with jm.scope("first"):
            x = block(x)
        with jm.scope("second"), jm.scope(0), jax.named_scope("for_the_profiler"):
            x = block(x)
        return block(x)

    block(1.0)
    with jm.scope("outside"):
        found = flatten(results(jax.grad(loss), 1.0))
    assert found == {
        **{"first/block/out": 2, "second/0/block/out": 4, "block/out": 8},
        **{"first/block/grad": 8, "second/0/block/grad": 4, "block/grad": 2},
    }
    assert len(traces) == 2  # outside collect, and inside


def test_the_same_name_can_be_nested_and_an_inner_collect_starts_afresh():
    def f(x):
        with jm.scope("a"), jm.scope("a"):
            inner = jm.collect(lambda: jm.tap("x", x))(jm.Metrics())[1]
            return jm.tap_grad("grad", jm.tap("x", inner.compute()["x"] * 0 + x), jm.Mean())

    assert flatten(results(jax.grad(f), 3.0)) == {"a/a/x": 3, "a/a/grad": 1}


def test_a_custom_rule_takes_the_scope_of_its_call():
    f = jax.custom_vjp(lambda x: jm.tap("x", x, jm.Sum()))
    f.defvjp(lambda x: (f(x), None), lambda _, back: (jm.tap("back", back, jm.Sum()),))

    def step(x, _):
        with jm.scope("inner"):
            return f(x), None

    def loss(x):
        with jm.scope("outer"):
            return lax.scan(step, x, length=3)[0]

    assert flatten(results(jax.grad(loss), 2.0)) == {"outer/inner/x": 6, "outer/inner/back": 3}


def costly(x, tap=jm.tap):
    def loss(x):
        with jm.scope("costly"):
            tap("sorted", jnp.sort(x)[1])
        tap("tree", {"cheap": x, "costly": jnp.sort(-x)[1], "costly_too": 1.0})
        return x.sum()

    return jax.grad(lambda x: lax.map(jax.checkpoint(loss), x).sum())(x)


@pytest.mark.slow
def test_skipped_taps_leave_no_work_and_a_light_step_shares_the_full_one_s_state():
    x = jnp.arange(6.0).reshape(2, 3)
    full, light = (jax.jit(jm.collect(costly, skip=x)) for x in [(), ("costly", "tree/costly")])
    assert jm.summarize(light(jm.Metrics(), x)[1]) == {"tree": {"cheap": 2.5, "costly_too": 1}}
    metrics = full(jm.Metrics(), x)[1]
    assert " sort(" in full.lower(metrics, x).compile().as_text()
    assert " sort(" not in light.lower(metrics, x).compile().as_text()
    assert flatten(jm.summarize(light(metrics, x + 10)[1])) == {
        "costly/sorted": 2.5,
        **{"tree/cheap": 7.5, "tree/costly": -2.5, "tree/costly_too": 1},
    }


@pytest.mark.slow
def test_a_step_whose_taps_are_all_skipped_is_the_bare_step():
    def step(x, optimizer, tap, tap_grad):
        def layer(x, _):
            return tap("hidden", jnp.sin(tap_grad("grad", x))), None

        grads = jax.grad(lambda x: lax.scan(jax.checkpoint(layer), x, length=3)[0].sum())(x)
        return optimizer.update(grads, (optax.EmptyState(),) * 2, x)[0]

    def flops(f):
        return jax.jit(f).lower(jnp.ones(64)).compile().cost_analysis()["flops"]

    plain = optax.sgd(0.1)
    light = jm.collect(step, skip=("hidden", "grad", "optimizer"))
    assert flops(lambda x: light(jm.Metrics(), x, jm.watch(plain), jm.tap, jm.tap_grad)) == flops(
        lambda x: step(x, plain, *[lambda key, x: x] * 2)
    )


def test_skip_and_scope_apply_to_watch():
    optimizer, grads = jm.watch(optax.sgd(1.0), histograms=True), {"w": jnp.array([3.0, 4.0])}

    def step(grads):
        with jm.scope("actor"):
            optimizer.update(grads, optimizer.init(grads))

    skip = [f"actor/optimizer/{x}" for x in ("grad_log10", "update_log10", "update_norm/w")]
    wanted = {"grad_norm": {"w": 5, "total": 5}, "update_norm": {"total": 5}}
    assert results(step, grads, skip=skip) == {"actor": {"optimizer": wanted}}


def test_skip_takes_patterns():
    def f(x):
        jm.tap("h", {"0": {"out": x, "grad": x}, "1": {"mlp": {"grad": x}, "out": x}})

    assert set(flatten(results(f, 1.0, skip="**/grad"))) == {"h/0/out", "h/1/out"}
    assert set(flatten(results(f, 1.0, skip=["h/*/out", "*/*/m*"]))) == {"h/0/grad"}


def test_a_name_that_skips_nothing_warns():
    with pytest.warns(UserWarning, match="skip='hiden', which no tap matches.*'hidden'"):
        assert results(lambda x: jm.tap("hidden", x), 1.0, skip="hiden") == {"hidden": 1}


X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


@pytest.mark.parametrize(
    "loop",
    [
        lambda f, xs: lax.fori_loop(0, 3, lambda i, _: f(xs[i]), None),
        lambda f, xs: lax.scan(lambda _, x: (f(x), None), None, xs, reverse=True, unroll=2),
    ],
)
@pytest.mark.slow
def test_by_iteration_keeps_the_innermost_scan_s_iterations_apart(loop):
    def row(x):
        jm.tap("tree", {"x": x, "ones": 1}, by_iteration=True)
        jm.tap("positive", x, jm.Sum(), mask=x > 0, by_iteration=True)
        jax.vmap(lambda x: jm.tap("pairs", x, jm.Max(shape=(2,)), by_iteration=True))(
            x.reshape(2, 2)
        )
        jm.tap("ratio", {"a": x, "b": x**2}, jm.Ratio("a", "b"), by_iteration=True)

    found = flatten(results(lambda x: lax.map(lambda xs: loop(row, xs), x), X))
    wanted = {
        "tree/x": X.mean((0, 2)),
        "tree/ones": np.ones(3),
        "positive": np.maximum(X, 0).sum((0, 2)),
        "pairs": X.reshape(2, 3, 2, 2).max((0, 2)).T,
        "ratio": X.sum((0, 2)) / (X**2).sum((0, 2)),
    }
    assert found.keys() == wanted.keys()
    for key in wanted:
        np.testing.assert_allclose(found[key], wanted[key], rtol=1e-5)


def test_other_keys_that_read_a_value_pool_its_iterations():
    declared = jm.Metrics({"peak": jm.From("x", jm.Max(), transform=abs)})
    found = results(lambda x: lax.map(each, x), jnp.array([[1, -5], [2, -7]]), metrics=declared)
    np.testing.assert_equal(found, {"peak": 7, "x": [-2, -2.5]})


def each(x):
    return jm.tap("x", x, by_iteration=True)


@pytest.mark.slow
def test_by_iteration_takes_up_to_1024_iterations():
    np.testing.assert_array_equal(
        results(lambda x: lax.map(each, x), jnp.arange(1024))["x"], np.arange(1024)
    )


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (each, "no scan inside collect"),
        (lambda x: lax.map(lambda x: lax.while_loop(jnp.isnan, each, x), x), "while_loop"),
        (lambda x: lax.map(each, jnp.ones(1025)), "1,025 iterations"),
        (lambda x: (lax.map(each, x), lax.map(each, x[1:])), "of 2 iterations, but already has 3"),
        (
            lambda x: lax.map(lambda x: lax.map(each, x, batch_size=2), jnp.ones((2, 5))),
            "batch_size",
        ),
        (lambda x: (jm.tap("x", x), lax.map(each, x)), "iteration.*another key"),
        (lambda x: (lax.map(each, x), jm.tap("x", x)), "iteration.*another key"),
    ],
)
def test_by_iteration_s_refusals(f, message):
    with pytest.raises(ValueError, match=f"'x'.*{message}"):
        results(f, jnp.ones(3))
