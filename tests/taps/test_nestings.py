"""Taps count as a plain Python program does, under any nesting of JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests.taps import nestings
from tests.taps.nestings import at_random, counted, expected, nested

# Where JAX, left alone, moves a tap out of its loop, runs it for idle lanes, or runs it twice.
HARD = [
    "grad scan",
    "grad remat scan jit",
    "vmap cond",
    "vmap vmap while_loop switch",
    "grad remat while_loop",
    "grad scan custom_vjp_recomputing",
    "grad vmap cond custom_jvp_running_twice",
    "scan shard_map fori_loop",
]
PROGRAMS = [nested(*(getattr(nestings, name) for name in text.split())) for text in HARD]
PROGRAMS += [at_random(seed, depth=3 + seed % 2) for seed in range(10)]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.text)
def test_counts_and_results(program):
    plain = jax.jit(program.traced)
    starts = [(2, 1), (4, 3), (5, 0)]
    results = [plain(*jnp.float32(start)) for start in starts]  # also compiles it without its taps
    collected = jax.jit(jm.collect(plain))
    for start, (_, slope) in zip(starts, results, strict=True):
        result, metrics = collected(jm.Metrics(), *jnp.float32(start))
        assert (result[0], counted(metrics)) == expected(program, *start)
        np.testing.assert_allclose(result[1], slope, rtol=1e-6)


AROUND = ["scan custom_vjp remat", "vmap cond custom_jvp", "jit shard_map while_loop"]


@pytest.mark.parametrize("text", AROUND)
def test_grad_and_seeds_around_collect(text):
    program = nested(*(getattr(nestings, name) for name in text.split()))

    def loss(x, w):
        (result, _), metrics = jm.collect(program.traced)(jm.Metrics(), x, w)
        return result, metrics

    starts = np.array([[2, 4, 5], [1, 3, 0]])
    slopes, seeds = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(*jnp.float32(starts))
    wanted = jax.jit(jax.vmap(jax.grad(program.traced, has_aux=True)))(*jnp.float32(starts))[0]
    np.testing.assert_allclose(slopes, wanted, rtol=1e-6)
    for seed, start in enumerate(starts.T.tolist()):
        metrics = jax.tree.map(lambda array: array[seed], seeds)  # noqa: B023
        assert counted(metrics) == expected(program, *start)[1]
