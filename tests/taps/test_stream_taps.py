"""`Reporter.stream_taps` reports the collected state from inside the program."""

import jax
import jax.numpy as jnp
import pytest

import jaxmetrics as jm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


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


def test_a_report_has_the_layers_before_it_and_none_after_it():
    def layers(x):
        jax.lax.map(lambda x: jm.tap("x", x, jm.Sum(), by_iteration=True), x * jnp.arange(3))

    def step(number):
        layers(number)
        reporter.stream_taps(number)
        layers(100)

    with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
        _, metrics = jax.jit(jm.collect(lambda: jax.lax.map(step, jnp.arange(1, 3))))(jm.Metrics())
    assert [each.results["x"].tolist() for each in memory.records] == [[0, 1, 2], [0, 102, 204]]
    assert jm.summarize(metrics)["x"].tolist() == [0, 100, 200]


def test_a_reporter_that_never_met_a_collect_warns_when_it_closes():
    reporter = jm.Reporter([memory := jm.writers.Memory()])
    train(reporter, 1.0)
    with pytest.warns(UserWarning, match=r"Nothing was collected.*reporter.write"):
        reporter.close()
    assert not memory.records


@pytest.mark.slow
def test_one_call_inside_collect_is_enough():
    with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
        reporter.stream_taps(1)
        jm.collect(lambda: (jm.tap("x", 1.0), reporter.stream_taps(2)))(jm.Metrics())
        reporter.stream_taps(3)
    assert [record.step for record in memory.records] == [2]


def test_under_an_inner_vmap_it_raises():
    with jm.Reporter([]) as reporter, pytest.raises(ValueError, match=r"stream_taps.*vmap around"):
        jm.collect(jax.vmap(lambda x: train(reporter, x)))(jm.Metrics(), jnp.ones(2))
