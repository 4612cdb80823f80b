"""`tap` and `collect`: what is logged, what is left alone, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmetrics as jm
from jaxmetrics.taps import guards


def results(f, *args, metrics=None):
    return jm.summarize(jax.jit(jm.collect(f))(metrics or jm.Metrics(), *args)[1])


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

    assert temporary_bytes(10) == temporary_bytes(1_000_000)


@jax.custom_vjp
def spy(x):
    return x


def spy_forward(x):
    return jm.tap("forward", x, jm.Sum()), None


spy.defvjp(spy_forward, lambda _, cotangent: (jm.tap("backward", cotangent + 1, jm.Sum()) - 1,))


def test_taps_in_a_rule_count_when_the_rule_runs():
    def looped(x):
        return lax.fori_loop(0, 3, jax.checkpoint(lambda _, total: total + 2 * spy(x)), 0.0)

    def branched(xs):
        return jax.vmap(lambda x: lax.cond(x > 0, spy, jnp.sin, x))(xs).sum()

    compiled = jax.jit(looped)
    assert jax.grad(lambda x: jm.collect(compiled)(jm.Metrics(), x)[0])(5.0) == 6
    assert results(compiled, 5.0) == {}
    assert results(jax.grad(compiled), 5.0) == {"forward": 15, "backward": 9}
    assert results(jax.grad(branched), jnp.array([3.0, -1, 4])) == {"forward": 7, "backward": 4}


def test_a_function_s_taps_count_even_if_its_rule_never_calls_it():
    sine = jax.custom_vjp(lambda x: jnp.sin(jm.tap("x", x, jm.Sum())))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, back: (jnp.cos(x) * back,))
    assert results(jax.grad(lambda xs: jax.vmap(sine)(xs).sum()), jnp.arange(4.0)) == {"x": 6}


@pytest.mark.parametrize("mapped", [jax.vmap, lambda f: lambda x: lax.map(f, x), lambda f: f])
def test_a_rule_that_calls_its_function_once_on_several_points_adds_no_count(mapped):
    def square(x):
        return jm.tap("x", x, jm.Sum()) ** 2

    def finite_difference(primals, tangents):
        below, at, above = mapped(square)(primals[0] + jnp.arange(-1, 2))
        return at, (above - below) / 2 * tangents[0]

    f = jax.custom_jvp(square)
    f.defjvp(finite_difference)
    slope, metrics = jm.collect(jax.grad(f))(jm.Metrics(), 3.0)
    assert (slope, jm.summarize(metrics)) == (6, {"x": 3})


def test_a_rule_that_refuses_or_calls_itself_is_no_obstacle():
    @jax.custom_jvp
    def strict(x):
        return x + 1

    @strict.defjvp
    def refuse(primals, tangents):
        raise RuntimeError("not differentiable")

    @jax.custom_jvp
    def double(x):
        return 2 * x

    double.defjvp(lambda x, t: (lax.fori_loop(0, 1, lambda _, x: double(x), x[0]), 7 * t[0]))

    def f(x):
        return lax.fori_loop(0, 2, lambda _, y: jm.tap("y", y) + strict(1.0) * double(x), x)

    slope, metrics = jm.collect(jax.grad(f))(jm.Metrics(), 1.0)
    assert (slope, jm.summarize(metrics)) == (29, {"y": 3})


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
        (lambda x: jm.tap("inner", {"a": "text"}), TypeError, "'inner/a'"),
        (lambda x: jm.tap("inner", x, mask=jnp.ones(3)), ValueError, "mask of 'inner'"),
    ],
)
def test_refusals_name_the_key(f, error, message):
    with pytest.raises(error, match=message):
        results(f, jnp.ones(2))


@pytest.mark.parametrize("flag", ["jax_scan3", "jax_custom_vjp3"])
def test_a_jax_that_goes_around_the_guards_is_refused(flag):
    guards.require.cache_clear()  # as in a program that sets the flag at its start
    jax.config.update(flag, True)
    try:
        with pytest.raises(RuntimeError, match=flag):
            results(running_total, jnp.ones(2))
    finally:
        jax.config.update(flag, False)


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
