"""`collect(locate=True)`: the place of the interval's first non-finite value."""

import pickle
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from tests.taps.results import results

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = np.nan


def place(metrics):
    return jm.summarize(metrics).get("_first_nonfinite")


def located(f, *args, **options):
    return results(f, *args, locate=True, **options).get("_first_nonfinite")


def rows(x):
    """Taps the first column as "z" and then the second as "a", against their sorted order."""
    lax.scan(lambda _, row: (None, (jm.tap("z", row[0]), jm.tap("a", row[1]))), None, x)


STEP = jax.jit(jm.collect(rows, locate=True))


def broken(*at):
    x = np.ones((3, 2), np.float32)
    for index in at:
        x[index] = NAN
    return x


def after(*inputs, metrics=None):
    metrics = metrics or jm.Metrics()
    for x in inputs:
        metrics = STEP(metrics, x)[1]
    return metrics


def test_the_first_place_is_kept_until_a_reset_and_calls_until_a_lifetime_reset():
    metrics = after(broken(), broken())
    assert jm.summarize(metrics) == {"a": 1, "z": 1}
    metrics = after(broken((1, 0), (1, 1), (2, 0)), broken((0, 1)), metrics=metrics)
    assert place(metrics) == {"key": "z", "call": 2, "loop": [1]}
    assert "_first_nonfinite" not in jax.jit(jm.Metrics.compute)(metrics)
    assert place(metrics.reset()) is None
    assert place(after(broken((2, 1)), metrics=metrics.reset())) == {
        "key": "a",
        "call": 4,
        "loop": [2],
    }
    assert place(after(broken((0, 0)), metrics=metrics.reset(lifetime=True)))["call"] == 0


def test_a_merge_keeps_the_earliest_place_and_the_larger_count():
    late_call, late_tap = after(broken(), broken((0, 0))), after(broken((1, 1)))
    first = after(broken((1, 0)))
    for a, b in [(late_call, late_tap), (late_tap, first)]:
        assert place(a.merge(b)) == place(b.merge(a)) == place(b)
    assert place(after(broken((0, 0)), metrics=late_call.merge(first).reset()))["call"] == 2


@pytest.mark.slow
def test_it_sees_just_what_is_counted_as_non_finite():
    def f(x):
        jm.tap("masked", x, mask=jnp.isfinite(x))
        jm.tap(
            "labels",
            {"p": jnp.array([0, 1]), "y": jnp.array([0, 1])},
            jm.Classification("p", "y", 2),
        )
        jm.tap("tree", {"z": x, "fine": 1.0, "b": {"y": x}})

    assert located(f, jnp.array([1, jnp.inf])) == {"key": "tree/b/y", "call": 0, "loop": []}
    assert located(lambda x: jm.tap("code", x, jm.Categories(("a", "b"))), 7)["key"] == "code"


def test_one_key_tapped_twice_keeps_its_place_in_the_order():
    def f(x):
        for key, value in zip("aba", x, strict=True):
            jm.tap(key, value)

    step = jax.jit(jm.collect(f, locate=True))
    for x, key in [([NAN, NAN, 0], "a"), ([0, NAN, NAN], "b"), ([0, 0, NAN], "a")]:
        assert place(step(jm.Metrics(), jnp.array(x))[1])["key"] == key


@pytest.mark.slow
def test_loops_are_listed_outermost_first_and_up_to_eight():
    def nest(depth, x):
        if not depth:
            return jm.tap("x", 1 / (1 - x))
        return lax.fori_loop(0, 2, lambda i, _: nest(depth - 1, x * (i == depth % 2)), x)

    def f(x):
        def step(i):
            return i + 1 + 0 * jnp.isnan(nest(8, jnp.float32(i == 12)))

        lax.while_loop(lambda i: i < 14, step, x)

    assert located(f, 10)["loop"] == [2, 0, 1, 0, 1, 0, 1, 0]


def test_a_backward_pass_gives_the_position_in_xs():
    def loss(x, shifts):
        def layer(x, shift):
            x = jm.tap_grad("grad", x)
            return jm.tap("hidden", x + jnp.sqrt(x * shift)), None

        return lax.scan(jax.checkpoint(layer), x, shifts)[0]

    found = located(jax.grad(loss), 1.0, jnp.array([1.0, 0.0, 1.0, 1.0]))
    assert found == {"key": "grad", "call": 0, "loop": [1]}


@pytest.mark.slow
def test_watch_names_the_gradient_of_the_part_that_broke():
    optimizer, params = jm.watch(optax.adam(0.1)), {"a": jnp.ones(2), "wide": jnp.ones(2)}
    grads = params | {"wide": jnp.array([1, NAN])}
    found = located(optimizer.update, grads, optimizer.init(params), params)
    assert found["key"] == "optimizer/grad_norm/wide"


@pytest.mark.parametrize(
    ("key", "shown"), [("é" * 128, "é" * 128), ("é" * 128 + "x", "..." + "é" * 126 + "x")]
)
def test_a_key_of_more_than_256_bytes_keeps_its_end(key, shown):
    assert located(lambda x: jm.tap(key, x), NAN)["key"] == shown


@pytest.mark.slow
def test_each_seed_has_its_own_place_in_results_and_records():
    x = np.stack([broken(), broken((2, 1)), broken((0, 0))])
    seeds = jax.vmap(STEP, (None, 0))(after(broken()), x)[1]
    assert place(seeds)["key"].tolist() == [None, "a", "z"]
    assert place(seeds.combine()) == {"key": "z", "call": 1, "loop": [0]}
    with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
        reporter.report(seeds, 1, axes="seed")
    assert [record.results.get("_first_nonfinite") for record in memory.records] == [
        None,
        {"key": "a", "call": 1, "loop": [2]},
        {"key": "z", "call": 1, "loop": [0]},
    ]


@pytest.mark.slow
def test_streaming_from_inside_reports_each_interval_s_place():
    def train(xs):
        def step(number, x):
            jm.tap("x", x)
            reporter.stream_taps(number, when=number % 2 == 0)
            return number + 1, None

        lax.scan(step, 1, xs)

    with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
        results(train, jnp.array([0, NAN, 0, 0, NAN, NAN]), locate=True)
    places = [record.results.get("_first_nonfinite", {}) for record in memory.records]
    assert [each.get("loop") for each in places] == [[1], None, [4]]


def on_devices(metrics, x):
    mesh = jax.make_mesh((len(x),), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    step = jax.shard_map(
        lambda m, x: STEP(m, x[0])[1], mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    return jax.jit(step)(metrics.split(len(x)), np.stack(x)).combine()


@pytest.mark.slow
def test_a_restart_on_other_devices_and_with_other_keys(tmp_path):
    metrics = on_devices(after(broken()), [broken(), broken((2, 0)), broken((1, 1)), broken()])
    jm.save(tmp_path / "saved.npz", metrics)
    metrics = jm.load(tmp_path / "saved.npz", like=jm.Metrics({"z": jm.Mean()}), drop="a")
    metrics = on_devices(metrics, [broken((0, 0)), broken()])
    assert place(metrics) == {"key": "a", "call": 1, "loop": [1]}
    metrics = on_devices(metrics.reset(), [broken(), broken((0, 0))])
    assert place(metrics) == {"key": "z", "call": 3, "loop": [0]}


def test_pickles_and_flax_keep_the_place_and_the_count():
    metrics = after(broken(), broken((1, 0)))
    like = jm.Metrics().declare(metrics)
    for restored in (
        pickle.loads(pickle.dumps(metrics)),
        flax.serialization.from_bytes(like, flax.serialization.to_bytes(metrics)),
        jm.from_checkpoint(jm.to_checkpoint(metrics), like),
    ):
        assert place(restored) == {"key": "z", "call": 1, "loop": [1]}
        assert place(after(broken((0, 0)), metrics=restored.reset()))["call"] == 2


def test_a_step_without_locate_shares_the_state_and_counts_no_call():
    metrics = jm.collect(rows)(after(broken()), broken((0, 0)))[1]
    assert place(metrics) is None
    assert place(after(broken((2, 0)), metrics=metrics)) == {"key": "z", "call": 1, "loop": [2]}


def test_the_stored_sample_carries_on():
    """It was saved after `broken()` and `broken((2, 1))`."""
    stored = Path(__file__).parents[1] / "data" / "formats" / "first-nonfinite-v1.npz"
    metrics = jm.load(stored, like=jm.Metrics({"a": jm.Mean(), "z": jm.Mean()}))
    assert place(metrics) == {"key": "a", "call": 1, "loop": [2]}
    assert place(after(broken((0, 0)), metrics=metrics.reset()))["call"] == 2


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.slow
def test_either_precision_in_one_process_and_with_strict_promotion(x64):
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert located(rows, broken((2, 0))) == {"key": "z", "call": 0, "loop": [2]}


@pytest.mark.slow
def test_a_short_reversed_scan_before_a_long_one():
    """XLA's CPU back end could not compile this while the place was picked by indexing."""

    def program(first, broken_from):
        def value(t, size):
            return jnp.where(t >= broken_from, NAN, jnp.sin(t * 1.0) + jnp.arange(size) % 2 * 0.25)

        def layer(t, _):
            jm.tap("wide", value(t, 20_000))
            jm.tap("layer", value(t + 1, 2), jm.Sum(), by_iteration=True)
            return t + 2, None

        def step(t, _):
            jm.tap("late", value(t, 2), jm.Sum())
            return t + 1, None

        jm.tap("early", value(first, 2), jm.Max())
        return lax.scan(step, lax.scan(layer, first + 1, length=3, reverse=True)[0], length=300)

    assert located(program, 0, 2) == {"key": "layer", "call": 0, "loop": [2]}
