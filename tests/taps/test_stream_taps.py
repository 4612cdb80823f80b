"""`Reporter.stream_taps` reports the collected state from inside the program."""

import jax
import jax.numpy as jnp
import pytest

import jaxmetrics as jm


def train(reporter, scale):
    @jax.jit
    def step(number, _):
        jm.tap("loss", scale * number)
        jm.tap("steps", 1, jm.Counter())
        reporter.stream_taps("steps", when=number % 2 == 0, config={"scale": scale})
        return number + 1, None

    jax.lax.scan(step, 1, length=5)


def test_seeds_around_collect_are_runs_and_each_report_resets():
    memory = jm.writers.Memory()
    with jm.Reporter([memory]) as reporter:
        seeds = jax.vmap(jm.collect(train), (None, None, 0))
        _, metrics = jax.jit(lambda x: seeds(jm.Metrics(), reporter, x))(jnp.array([1.0, 10.0]))
    seen = [(each.config["scale"], each.step, each.results["loss"]) for each in memory.records]
    assert sorted(seen) == [(1, 2, 1.5), (1, 4, 3.5), (10, 2, 15), (10, 4, 35)]
    assert jm.summarize(metrics)["loss"].tolist() == [5, 50]


def test_a_seed_that_skips_a_branch_or_has_left_a_loop_does_not_report():
    def until(last):
        def step(number, _):
            jm.tap("n", 1, jm.Sum())
            jax.lax.cond(number != last - 2, lambda: reporter.stream_taps(number), lambda: None)

        jax.lax.fori_loop(0, last, step, None)

    memory = jm.writers.Memory()
    with jm.Reporter([memory]) as reporter:
        jax.jit(jax.vmap(jm.collect(until), (None, 0)))(jm.Metrics(), jnp.array([1, 3]))
    seen = [(each.run, each.step, each.results["n"]) for each in memory.records]
    assert sorted(seen) == [(0, 0, 1), (1, 0, 1), (1, 2, 2)]


def test_outside_collect_nothing_happens_and_under_an_inner_vmap_it_raises():
    memory = jm.writers.Memory()
    with jm.Reporter([memory]) as reporter:
        train(reporter, 1.0)
        with pytest.raises(ValueError, match=r"stream_taps.*vmap around collect"):
            jm.collect(jax.vmap(lambda x: train(reporter, x)))(jm.Metrics(), jnp.ones(2))
    assert not memory.records
