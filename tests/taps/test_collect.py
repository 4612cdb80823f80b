"""`tap` and `collect`: what is logged, what is left alone, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import jaxmetrics as jm
from tests.taps.results import collected, results


def running_total(xs):
    return lax.scan(lambda total, x: (total + jm.tap("x", x, jm.Sum()), None), 0.0, xs)[0]


def test_outside_collect_the_program_is_the_one_without_taps():
    def program(tap):
        def f(x):
            return lax.fori_loop(0, 3, lambda _, x: lax.cond(x > 0, tap, jnp.sin, x), x)

        return jax.jit(jax.grad(f))

    tapped, bare = program(lambda x: jm.tap("x", x) * 2), program(lambda x: x * 2)
    assert results(tapped, 1.0) == {"x": pytest.approx(7 / 3)}
    assert tapped.lower(1.0).as_text() == bare.lower(1.0).as_text()
    text = object()
    assert jm.tap("x", text) is text


@pytest.mark.slow
def test_ticks_keep_the_order_of_the_program():
    def f(xs):
        jm.tap("x", -1.0)
        lax.scan(lambda _, x: (None, jax.vmap(lambda x: jm.tap("x", x))(x)), None, xs, reverse=True)
        jax.grad(lambda y: lax.fori_loop(0, 2, lambda _, z: z * jm.tap("x", y), y))(9.0)

    xs = jnp.arange(4.0).reshape(2, 2)
    declared = jm.Metrics({"x": jm.Window(10, reduce=None), "ema": jm.From("x", jm.Ema(0.5))})
    by_hand = declared
    for value in (-1.0, xs[1], xs[0], 9.0, 9.0):
        by_hand = by_hand.update({"x": value})
    actual = results(f, xs, metrics=declared)
    assert actual["x"].tolist() == [-1, 2, 3, 0, 1, 9, 9]
    assert actual["ema"] == pytest.approx(jm.summarize(by_hand)["ema"])


def test_masks_weights_and_shapes_follow_the_lanes():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(4, 3, 5, 2)), random.uniform(size=(3, 4))
    rows = random.uniform(size=(3, 5)) < 0.7

    def lane(x, weight, rows):
        jm.tap("weighted", jm.Weighted({"all": x, ("one", 0): x[0, 0]}, weight), mask=weight > 0.3)
        jm.tap("columns", x, jm.Mean(shape=(2,)), mask=rows)
        jm.tap("huge", 2**40 + 1, jm.Counter())

    inner = jax.vmap(lane, (0, 0, None))
    actual = results(jax.vmap(inner, (1, 0, 0)), x, weight, rows)
    kept = np.where(weight > 0.3, weight, 0).T
    assert actual["weighted"]["all"] == pytest.approx(np.average(x.mean((2, 3)), weights=kept))
    assert actual["weighted"]["one"]["0"] == pytest.approx(np.average(x[..., 0, 0], weights=kept))
    np.testing.assert_allclose(actual["columns"], x[:, rows].mean((0, 1)), rtol=1e-5)
    assert actual["huge"] == 12 * (2**40 + 1)


def test_an_idle_lane_is_not_counted_as_non_finite():
    def root(x):
        return lax.cond(x >= 0, lambda: jm.tap("root", jnp.sqrt(x)), lambda: x)

    assert results(jax.vmap(root), jnp.array([-1.0, 4.0])) == {"root": 2}


def test_arguments_and_results_may_be_anything():
    def f(x, name, *, times):
        for _ in range(times):
            jm.tap(name, x, jm.Sum())
        return {"name": name, "x": x, "double": x * 2, "none": None}

    result, metrics = jm.collect(f)(jm.Metrics(), jnp.float32(2), "mine", times=3)
    assert result == {"name": "mine", "x": 2, "double": 4, "none": None}
    assert jm.summarize(metrics) == {"mine": 6}


def test_the_innermost_collect_gets_the_tap():
    def f(xs):
        total, inner = jm.collect(running_total)(jm.Metrics(), xs)
        jm.tap("outer", inner.compute()["x"] + total)

    assert results(f, jnp.arange(4.0)) == {"outer": 12}


def test_a_declared_step_compiles_once_is_donated_and_is_a_scan_body(compiles):
    step, xs = jm.collect(running_total), jnp.arange(4.0)
    metrics = jm.Metrics()
    metrics = metrics.declare(jax.eval_shape(step, metrics, xs)[1])
    scanned, _ = lax.scan(lambda m, xs: step(m, xs)[::-1], metrics, jnp.stack([xs, xs]))
    assert jm.summarize(scanned) == {"x": 12}

    compiles.clear()
    jitted = jax.jit(step, donate_argnums=0)
    for _ in range(3):
        before, (_, metrics) = metrics, jitted(metrics, xs)
    assert len(compiles) == 1
    assert any(leaf.is_deleted() for leaf in jax.tree.leaves(before))
    assert jm.summarize(metrics) == {"x": 18}


def test_collect_around_a_jitted_step_does_not_compile_at_each_call(compiles):
    step, xs = jax.jit(running_total), jnp.arange(4.0)
    _, metrics = jm.collect(step)(jm.Metrics(), xs)
    compiles.clear()
    for _ in range(2):
        _, metrics = jm.collect(step)(metrics, xs)
    assert not compiles
    assert jm.summarize(metrics) == {"x": 18}


def test_memory_does_not_grow_with_the_loop():
    def temporary_bytes(length):
        def f(x):
            return lax.fori_loop(0, length, lambda _, x: jm.tap("x", jnp.sin(x)), x)

        compiled = jax.jit(jm.collect(f)).lower(jm.Metrics(), jnp.ones(100)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1_000_000) == temporary_bytes(257) < temporary_bytes(256) < 2**16


def test_jvp_of_a_loop_changes_a_ref_and_calls_back_as_often_as_without_collect():
    calls = []

    def doubled(x):
        ref = jax.new_ref(1.0)

        def step(carry):
            ref[...] *= 2
            jax.debug.callback(calls.append, carry[0])
            return carry[0] + 1, jm.tap("x", carry[1], jm.Sum()) * 3

        return lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))[1], ref[...]

    found = collected(lambda x: jax.jvp(doubled, (x,), (1.0,), has_aux=True), 1.0)
    jax.effects_barrier()
    assert found == ((27, 27, 8), {"x": 1 + 3 + 9})
    assert sorted(calls) == [0, 1, 2]


def test_a_kernel_for_another_platform_is_never_compiled():
    def kernel(x, out):
        out[...] = 2 * x[...]

    def on_tpu(x):
        return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(jm.tap("tpu", x))

    def f(x):
        return lax.platform_dependent(x, tpu=on_tpu, default=lambda x: 2 * jm.tap("other", x))

    result, found = collected(f, jnp.ones(8))
    assert result.tolist() == [2] * 8
    np.testing.assert_equal(found, {"other": 1, "tpu": np.nan})


def solved(x):
    return jax.scipy.sparse.linalg.cg(lambda v: jm.tap("inner", 2 * v), x)[0]


def at_compile_time(x):
    with jax.ensure_compile_time_eval():
        jm.tap("inner", jnp.ones(2))


def of_a_tangent(x):
    f = jax.custom_jvp(jnp.sum)
    f.defjvp(lambda x, t: (x[0].sum(), jm.tap("inner", t[0]).sum()))
    return jax.grad(f)(x)


def in_custom_vmap(x):
    jax.custom_batching.sequential_vmap(lambda x: jm.tap("inner", x))(x)


def by_of_a_tree(x):
    jm.tap("inner", {"layer": 0, "value": {"a": x, "b": x}}, jm.By("layer", jm.Mean(), 2))


def twice_declared(x):
    jm.tap("inner", x, jm.Max())
    jm.tap("inner", x, jm.Min())


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (solved, ValueError, "'inner' from inside custom_linear_solve.*tap it in the caller"),
        (in_custom_vmap, ValueError, "'inner' from inside custom_vmap"),
        (at_compile_time, ValueError, "'inner'.*tap it in the caller"),
        (of_a_tangent, ValueError, "'inner' from a tangent.*custom_vjp"),
        (twice_declared, ValueError, "'inner'"),
        (by_of_a_tree, KeyError, "'inner/value' takes one array.*each leaf"),
        (lambda x: jm.tap("inner", {"a": "text"}), TypeError, "'inner/a'"),
        (lambda x: jm.tap("inner", x, mask=jnp.ones(3)), ValueError, "mask of 'inner'"),
    ],
)
def test_refusals_name_the_key(f, error, message):
    with pytest.raises(error, match=message):
        results(f, jnp.ones(2))


def test_a_forgotten_state_is_explained():
    with pytest.raises(TypeError, match="state first"):
        jm.collect(running_total)(jnp.ones(2))
    with pytest.raises(TypeError, match=r"collect\(f\)"):
        jm.collect(jm.Metrics())


class Hits(jm.InputMetric):
    sources = ("logits", "labels")
    init, update = jm.Mean().init, jm.Mean().update
    merge, compute = jm.Mean().merge, jm.Mean().compute

    def prepare(self, logits, labels):
        return jnp.float32(logits.argmax(-1) == labels)


def test_a_metric_with_sources_under_lanes_with_one_weight_for_each():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(4, 5, 3)), random.integers(3, size=(4, 5))
    weights = np.array([1.0, 0.0, 2.0, 5.0])

    def lane(logits, labels, weight):
        def log():
            jm.tap("hits", jm.Weighted({"logits": logits, "labels": labels}, weight), Hits())

        lax.cond(weight < 5, log, lambda: None)

    wanted = np.average((logits.argmax(-1) == labels).mean(1)[:3], weights=weights[:3])
    assert results(jax.vmap(lane), logits, labels, weights) == {"hits": pytest.approx(wanted)}
