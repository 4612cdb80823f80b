import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm

DECLARED = {"loss": jm.Mean(), "steps": jm.Counter()}
LOSSES = np.arange(2 * 4 * 6, dtype=np.float32).reshape(2, 4, 6)  # seeds, devices, time


def streamed(program):
    """The (step, loss) points of each run that `program(train)` streams."""
    memory, runs = jm.writers.Memory(), {}

    def train(metrics, losses, **options):
        def tick(state, inputs):
            index, loss = inputs
            state = state.update({"loss": loss, "steps": jnp.ones(loss.shape, bool)})
            return reporter.stream(state, "steps", when=index % 2 == 1, **options), None

        return jax.lax.scan(tick, metrics, (jnp.arange(6), jnp.moveaxis(losses, -1, 0)))[0]

    with jm.Reporter([memory]) as reporter:
        program(train)
    for record in memory.records:
        runs.setdefault(record.run, []).append((record.step, record.results["loss"]))
    return runs


def curve(losses):
    pairs = losses.reshape(-1, 3, 2)
    return [(2 * len(pairs) * (n + 1), pairs[:, n].mean()) for n in range(3)]


def test_one_run_in_a_jitted_scan():
    runs = streamed(lambda train: jax.jit(train)(jm.Metrics(DECLARED), LOSSES))
    assert runs == {None: curve(LOSSES)}


def test_nested_vmaps_number_their_lanes_as_seeds():
    def program(train):
        jax.jit(jax.vmap(jax.vmap(lambda losses: train(jm.Metrics(DECLARED), losses))))(LOSSES)

    assert streamed(program) == dict(enumerate(map(curve, LOSSES.reshape(8, 6))))


@pytest.mark.slow
def test_runs_may_be_numbered_or_named_by_the_caller():
    def program(train):
        empty = jm.Metrics(DECLARED)
        jax.vmap(lambda losses, run: train(empty, losses, run=run))(LOSSES, jnp.array([7, 3]))
        jax.vmap(lambda losses: train(empty, losses, run="ppo"))(LOSSES)

    names = (7, 3, "ppo_seed_0", "ppo_seed_1")
    assert streamed(program) == {name: curve(LOSSES[n % 2]) for n, name in enumerate(names)}


def test_when_differs_between_lanes():
    memory = jm.writers.Memory()
    with jm.Reporter([memory]) as reporter:

        @jax.vmap
        def lane(loss, when):
            return reporter.stream(jm.Metrics().log("loss", loss), 2**40, when=when)

        states = jax.jit(lane)(jnp.array([1.0, 2.0, 3.0]), jnp.array([True, False, False]))
    assert [(r.run, r.step, r.results) for r in memory.records] == [(0, 2**40, {"loss": 1.0})]
    np.testing.assert_array_equal(jm.summarize(states)["loss"], [np.nan, 2, 3])


@pytest.mark.parametrize("devices", [jax.pmap, jax.vmap])
def test_seeds_inside_devices_are_not_doubled(devices):
    def program(train):
        seeds = jax.vmap(lambda state, x: train(state, x, axis_name="d"), in_axes=(None, 0))
        devices(seeds, axis_name="d")(jm.Metrics(DECLARED).split(4), LOSSES.swapaxes(0, 1))

    assert streamed(program) == dict(enumerate(map(curve, LOSSES)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_seeds_around_a_mesh_whose_second_axis_holds_copies(kind):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (kind, kind))

    def program(train):
        @jax.shard_map(in_specs=P("data"), out_specs=P("data"))
        def on_devices(state, losses):
            return train(state, losses, axis_name="data")

        with jax.set_mesh(mesh):
            parts = jax.device_put(jm.Metrics(DECLARED).split(4), P("data"))
            losses = jax.device_put(LOSSES, P(None, "data"))
            jax.jit(jax.vmap(on_devices, in_axes=(None, 0)))(parts, losses)

    assert streamed(program) == dict(enumerate(map(curve, LOSSES)))


def test_a_sharded_batch_under_plain_jit_is_one_run():
    def program(train):
        with jax.set_mesh(jax.make_mesh((4,), ("data",))):
            jax.jit(train)(jm.Metrics(DECLARED), jax.device_put(LOSSES[0], P("data")))

    assert streamed(program) == {None: curve(LOSSES[0])}


def test_devices_are_merged_or_named_but_never_guessed():
    def program(train, run=lambda: jax.lax.axis_index("d")):
        jax.pmap(lambda losses: train(jm.Metrics(DECLARED), losses, run=run()), "d")(LOSSES)

    assert streamed(program) == dict(enumerate(map(curve, LOSSES)))
    with pytest.raises(ValueError, match="Pass axis_name="):
        streamed(lambda train: program(train, lambda: None))


def test_streaming_from_a_loss_function_leaves_its_gradient_alone():
    memory = jm.writers.Memory()
    with jm.Reporter([memory]) as reporter:

        def loss(x, step):
            reporter.stream(jm.Metrics().log("x", x), step, prefix="train")
            return x**2

        assert jax.jit(jax.grad(loss))(3.0, 4) == 6.0
    assert [(r.step, r.results) for r in memory.records] == [(4, {"train": {"x": 3.0}})]


@pytest.mark.parametrize("when", [True, np.True_])
def test_records_keep_their_order_in_an_unrolled_or_differentiated_scan(when):
    def loss(x, unroll):
        def tick(carry, _):
            y, state = carry
            state = state.update({"loss": y, "steps": 1})
            return (jnp.sin(y), reporter.stream(state, "steps", when=when)), None

        return jax.lax.scan(tick, (x, jm.Metrics(DECLARED)), length=8, unroll=unroll)[0][0]

    memory = jm.writers.Memory()
    with pytest.warns(UserWarning, match="step 1 again"), jm.Reporter([memory]) as reporter:
        jax.jit(loss, static_argnums=1)(1.0, 4).block_until_ready()
        jax.jit(jax.value_and_grad(loss), static_argnums=1)(1.0, 1)
    assert [record.step for record in memory.records] == 2 * list(range(1, 9))
    assert [record.run_config for record in memory.records] == 8 * [{}] + 8 * [{"repeat": 1}]


def test_lanes_cannot_share_a_run():
    reporter = jm.Reporter([])
    lanes = jax.vmap(lambda x: reporter.stream(jm.Metrics().log("x", x), 0, run=jnp.int32(0)))
    with pytest.raises(ValueError, match="its own run="), pytest.warns(UserWarning), reporter:
        lanes(jnp.ones(2))


def test_bad_arguments():
    metrics = jm.Metrics(DECLARED)
    with jm.Reporter([]) as reporter:
        with pytest.raises(ValueError, match="when of shape"):
            reporter.stream(metrics, 0, when=jnp.ones(2, bool))
        with pytest.raises(ValueError, match="leading axes"):
            reporter.stream(metrics.split(2), 0)


def test_streaming_without_a_cpu_back_end_raises_while_tracing(reporter, monkeypatch):
    def local_devices(backend):
        raise RuntimeError(f"Unknown backend {backend}")  # as with JAX_PLATFORMS=cuda

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with pytest.raises(RuntimeError, match="JAX_PLATFORMS=cuda,cpu"):
        jax.eval_shape(lambda x: reporter.stream(jm.Metrics().log("x", x), 0), 1.0)
