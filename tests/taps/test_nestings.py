"""The three rules of `collect` hold under any nesting of JAX's transformations.

For a longer sweep, set JAXMETRICS_NESTINGS to the number of random programs, or to `first:stop`.
"""

import contextlib
import copy
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten
from jaxmetrics.taps.tracing import custom_rules
from tests.taps import nestings
from tests.taps.nestings import Expected, World, named, nested

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning")]

# Where JAX, left alone, moves a tap out of its loop, runs it for idle lanes, or runs it twice.
HARD = [
    "scope grad remat scan scope jit",
    "grad vmap cond",
    "vmap vmap while_loop switch",
    "grad remat while_loop",
    "linearize loop_on_a_ref",
    "grad reverse_scan custom_vjp_recomputing",
    "grad vmap cond custom_jvp_running_twice",
    "grad custom_jvp_elsewhere",
    "grad scan mesh_of_copies scope",
    "vjp scan mesh_of_sums cond",
]
SEEDS = range(*map(int, os.environ.get("JAXMETRICS_NESTINGS", "8").split(":")))
STARTS = [(2, 1), (4, 3), (3, 0)]


def in_a_module(layers, costly=False):
    """The program inside a linen module from which it draws keys, and what it does on the side."""
    world, key = World(costly), jax.random.key(0)

    class Model(nn.Module):
        def __call__(self, x, w):
            if not nestings.has_higher_custom_derivative(layers):  # which may be refused
                world.draw = lambda: self.make_rng("noise")
            x, rest = nested(layers, world).traced(x, w)
            return x, rest, jax.random.key_data(self.make_rng("noise"))

    return lambda x, w: Model().apply({}, x, w, rngs={"noise": key}), world


def compiled(function, *args):
    # These programs are run three times, so optimizing them would only take longer.
    return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})


def accepted_by_jax(seed):
    """A random program that runs without `collect`: its layers, itself compiled, and its world."""
    random = np.random.default_rng(seed)
    while True:
        layers = nestings.at_random(random, depth=3 + seed % 2)
        function, world = in_a_module(layers, costly=seed % 3 == 0)
        with contextlib.suppress(Exception):  # such as forward mode through a custom_vjp
            return layers, compiled(function, *jnp.zeros(2)), world


def callbacks_of(world):
    jax.effects_barrier()
    seen, world.callbacks[:] = sorted(world.callbacks), []
    return seen


def sums_in(results):
    ours = {key: x for key, x in results.items() if not key.startswith("_") and "grad/" not in key}
    return {key: total for key, total in ours.items() if np.any(total)}


def check(layers, outside, world, monkeypatch):
    print("layers:", *(layer.__name__ for layer in layers))
    function, inner_world = in_a_module(layers, world.costly)
    rehearse = custom_rules._rehearsed

    def uncounted(*args):  # the one extra trace that the rules allow
        before = copy.copy(inner_world.traces)
        jaxpr, inner_world.traces = rehearse(*args), before
        return jaxpr

    monkeypatch.setattr(custom_rules, "_rehearsed", uncounted)
    prefix = "s/" * sum(layer in (nestings.scope, nestings.vjp) for layer in layers)
    skip = ["**/a/skipped", "**/update_norm"] if world.costly else ["**/a/skipped"]
    if {nestings.unchecked_mesh, nestings.unchecked_mesh_of_sums} & {*layers}:
        skip.append("**/grad")  # which is refused there, since devices may hold shares of it
    collected = jm.collect(function, locate=True, skip=skip)
    inside = compiled(collected, jm.Metrics(), *jnp.zeros(2))
    extra = inner_world.traces - world.traces
    assert not world.traces - inner_world.traces
    assert set(extra) <= ({"taps"} if nestings.has_higher_custom_derivative(layers) else set())

    for start in STARTS:
        wanted = outside(*jnp.float32(start))
        result, metrics = inside(jm.Metrics(), *jnp.float32(start))
        for ours, theirs in zip(result, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)
        assert callbacks_of(inner_world) == callbacks_of(world)

        expected = Expected.of(nested(layers, World(world.costly)), *start)
        results = jm.summarize(metrics)
        flat = flatten(results)
        assert result[0] == expected.result
        top = (flat.pop(f"{prefix}top/{name}", ()) for name in "xw")
        assert list(zip(*top, strict=True)) == expected.top
        np.testing.assert_equal(sums_in(flat), expected.sums)
        in_one_order = nestings.SIDE_BY_SIDE.isdisjoint(layers)
        firsts = expected.broken[: 1 if in_one_order else None] or [None]
        assert results.get("_first_nonfinite") in firsts
        outer, *rest = (layer for layer in layers if layer is not nestings.scope)
        if (
            outer in (nestings.grad, nestings.vjp)
            and nestings.FAITHFUL.issuperset(rest)
            and expected.runs
        ):
            assert flat[f"{prefix}grad/sum"] == pytest.approx(expected.gradient)
            assert flat[f"{prefix}grad/mean"] == pytest.approx(expected.gradient / expected.runs)
            if f"{prefix}by" in flat:
                assert flat[f"{prefix}grad/by"].sum() == pytest.approx(expected.gradient)


@pytest.mark.parametrize("text", HARD)
def test_hard_programs(text, monkeypatch):
    function, world = in_a_module(named(text))
    check(named(text), compiled(function, *jnp.zeros(2)), world, monkeypatch)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed, monkeypatch):
    check(*accepted_by_jax(seed), monkeypatch)


@pytest.mark.parametrize(
    "text", ["scan custom_vjp remat", "vmap cond custom_jvp", "jit mesh_of_copies while_loop"]
)
def test_grad_and_seeds_around_collect(text):
    program = nested(named(text), World())

    def loss(x, w):
        (result, _), metrics = jm.collect(program.traced, skip=("grad", "a/skipped"))(
            jm.Metrics(), x, w
        )
        return result, metrics

    starts = jnp.float32(STARTS).T
    slopes, seeds = compiled(jax.vmap(jax.grad(loss, has_aux=True)), *starts)(*starts)
    wanted = compiled(jax.vmap(jax.grad(program.traced, has_aux=True)), *starts)(*starts)[0]
    np.testing.assert_allclose(slopes, wanted, rtol=1e-6)
    results = flatten(jm.summarize(seeds))
    for seed, start in enumerate(STARTS):
        sums = sums_in({key: totals[seed] for key, totals in results.items()})
        np.testing.assert_equal(sums, Expected.of(program, *start).sums)
