"""Functions with a custom derivative: their taps count once a call, and nothing else changes."""

import equinox as eqx
import equinox.internal
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxmetrics as jm
from tests.taps.results import collected, results, uncollected

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy(x, draw, tap):
    """Scales `x` by a random number, in a function whose forward rule draws the same way."""

    def forward(x):
        noise = jax.random.uniform(draw())
        return tap(x) * noise, noise

    f = jax.custom_vjp(lambda x: forward(x)[0])
    f.defvjp(forward, lambda noise, back: (noise * back,))
    return f(x) * jax.random.uniform(draw())


def in_linen(x, tap):
    class Model(nn.Module):
        def __call__(self, x):
            return noisy(x, lambda: self.make_rng("noise"), tap)

    return Model().apply({}, x, rngs={"noise": jax.random.key(0)})


def in_haiku(x, tap):
    hk = pytest.importorskip("haiku")
    return hk.transform(lambda x: noisy(x, hk.next_rng_key, tap)).apply({}, jax.random.key(0), x)


def in_nnx(x, tap):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def forward(rngs, x):
        noise = jax.random.uniform(rngs())
        return tap(x) * noise, noise

    f = nnx.custom_vjp(
        lambda rngs, x: forward(rngs, x)[0], nondiff_argnums=(nnx.DiffState(0, False),)
    )
    f.defvjp(forward, lambda noise, back: (nnx.State({}), noise * back[1]))
    rngs = nnx.Rngs(0)
    return f(rngs, x) * jax.random.uniform(rngs())


@pytest.mark.parametrize("is_tapped", [False, True])
@pytest.mark.parametrize("model", [in_linen, in_haiku, in_nnx])
def test_a_model_draws_the_same_random_numbers(model, is_tapped):
    grad = jax.grad(lambda x: model(x, lambda x: jm.tap("x", x, jm.Sum()) if is_tapped else x))
    assert collected(grad, 2.0) == (uncollected(grad, 2.0), {"x": 2} if is_tapped else {})


def test_a_second_derivative_of_a_rule_that_calls_its_random_function_is_refused():
    class Model(nn.Module):
        def noise(self):
            return jax.random.uniform(self.make_rng("noise"))

        def __call__(self, x):
            f = jax.custom_vjp(lambda x: jm.tap("x", x, jm.Sum()) * self.noise())
            f.defvjp(lambda x: (f(x),) * 2, lambda y, back: (y * back,))
            return f(x) * self.noise()

    rngs = {"noise": jax.random.key(0)}
    second = jax.grad(jax.grad(lambda x: Model().apply({}, x, rngs=rngs)))
    with pytest.raises(ValueError, match=r"'x'.*may change the random keys.*pass them in"):
        collected(second, 2.0)


def test_a_callback_runs_once_when_only_the_function_taps():
    calls = []

    def forward(x):
        io_callback(calls.append, None, x)
        return 2 * x, None

    f = jax.custom_vjp(lambda x: forward(jm.tap("x", x, jm.Sum()))[0])
    f.defvjp(forward, lambda _, back: (2 * back,))
    assert collected(jax.grad(f), 3.0) == (2, {"x": 3})
    jax.effects_barrier()
    assert calls == [3]


def test_a_tap_that_would_repeat_a_callback_is_refused():
    def ask(x):
        return io_callback(lambda x: x, jax.typeof(x), x)

    f = jax.custom_vjp(lambda x: jm.tap("answer", ask(x)))
    f.defvjp(lambda x: (ask(x), None), lambda _, back: (back,))
    with pytest.raises(ValueError, match=r"'answer'.*callback.*tap it in the caller"):
        collected(jax.grad(f), jnp.float32(3))


def test_the_point_of_the_call_is_logged_and_not_the_rule_s():
    f = jax.custom_jvp(lambda x: jm.tap("x", x) ** 2)
    f.defjvp(lambda x, t: (f(x[0] + 0.5), t[0]))
    assert results(jax.grad(f), 1.0) == {"x": 1}


def test_a_rule_that_taps_the_function_s_key_warns():
    f = jax.custom_vjp(lambda x: jm.tap("x", x, jm.Max()))
    f.defvjp(lambda x: (x, None), lambda _, back: (jm.tap("x", 1000 * back, jm.Max()),))
    with pytest.warns(UserWarning, match="'x' is tapped both.*another key"):
        assert collected(jax.grad(f), 1.0) == (1000, {"x": 1})


def test_a_ref_in_a_custom_vjp():
    def forward(x):
        ref = jax.new_ref(x)
        ref[...] += 1
        return jm.tap("x", ref[...], jm.Sum()), None

    f = jax.custom_vjp(lambda x: forward(x)[0])
    f.defvjp(forward, lambda _, back: (5 * back,))
    assert collected(f, 2.0) == (3, {"x": 3})
    assert collected(jax.value_and_grad(f), 2.0) == ((3, 5), {"x": 3})


def test_a_ref_as_an_argument_of_a_custom_vjp():
    @jax.custom_vjp
    def stash(ref, x):
        return jm.tap("x", x, jm.Sum())

    def backward(ref, back):
        ref[...] = back
        return None, back

    stash.defvjp(lambda ref, x: (x, ref), backward)

    def step(x):
        ref = jax.new_ref(0.0)
        return jax.grad(lambda x: 3 * stash(ref, x))(x), ref[...]

    assert collected(step, 2.0) == ((3, 3), {"x": 2})


def test_custom_root():
    def root(a):
        def solve(f, x):
            return lax.fori_loop(
                0, 8, lambda _, x: jm.tap("guess", x, jm.Last()) - f(x) / (2 * x), x
            )

        return jm.tap(
            "root", lax.custom_root(lambda x: x * x - a, a, solve, lambda g, y: y / g(1.0))
        )

    slope, found = collected(jax.grad(root), 4.0)
    assert slope == pytest.approx(0.25)
    assert found == pytest.approx({"root": 2, "guess": 2})


@pytest.mark.slow
def test_grad_through_optimistix():
    optx = pytest.importorskip("optimistix")

    def root(a):
        solution = optx.root_find(lambda x, a: x * x - a, optx.Newton(1e-6, 1e-6), a, a)
        return jm.tap("root", solution.value)

    slope, found = collected(jax.grad(root), jnp.float32(4))
    assert (slope, found["root"]) == pytest.approx((0.25, 2))


@pytest.mark.parametrize("kind", ["lax", "bounded", "checkpointed"])
@pytest.mark.slow
def test_equinox_s_loops_under_vmap_leave_out_what_has_finished(kind):
    def count_down(x):
        def step(x):
            return jm.tap("x", x, jm.Sum()) - 1

        return eqx.internal.while_loop(lambda x: x > 0.5, step, x, max_steps=4, kind=kind, base=2)

    def total(xs):
        return jax.vmap(count_down)(xs).sum()

    xs, step = jnp.array([1.0, 3.0, -5.0]), total if kind == "lax" else jax.grad(total)
    result, found = collected(step, xs)
    np.testing.assert_array_equal(result, uncollected(step, xs))
    assert found == {"x": 1 + 3 + 2 + 1}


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
    with pytest.warns(UserWarning, match="'(for|back)ward'.*Put grad inside") as caught:
        assert jax.grad(lambda x: jm.collect(compiled)(jm.Metrics(), x)[0])(5.0) == 6
    assert any("'backward'" in str(each.message) for each in caught)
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
