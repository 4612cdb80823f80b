import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from tests import streams


@pytest.fixture
def metrics():
    return jm.Metrics({"loss": jm.Mean(), "steps": jm.Counter(), "games": jm.Counter()})


def points(records, key):
    return [(record.run, record.step, record.flat()[key]) for record in records]


def test_report_writes_each_interval_and_resets(reporter, written, metrics):
    for loss in (1.0, 3.0):
        metrics = reporter.report(metrics.update({"loss": loss, "steps": 10}), "steps")
    assert points(written(), "loss") == [(None, 10, 1.0), (None, 20, 3.0)]
    assert math.isnan(jm.summarize(metrics)["loss"])
    assert abs(written()[0].time - time.time()) < 3600


def test_a_step_past_int32_is_exact(reporter, written, metrics):
    for _ in range(3):
        metrics = metrics.update({"steps": 1_000_000_000})
    reporter.report(metrics, "steps")
    reporter.report(metrics, 2**40 + 1)
    assert [record.step for record in written()] == [3_000_000_000, 2**40 + 1]
    assert all(type(record.step) is int for record in written())


def test_state_and_step_may_be_donated_at_once(reporter, written):
    state = jm.Metrics({"bins": jm.Histogram([0, 1], lifetime=True), "w": jm.Window(3)})

    @jax.jit(donate_argnums=(0, 1))
    def step(state, count):
        return state.update({"bins": 0.5, "w": count}), count + 1

    count = jnp.int32(0)
    for index in range(50):
        state, count = step(state, count)
        reset = reporter.report(state, count)
        state = reset if index % 2 else state
    assert [(r.step, r.results["bins"][1]) for r in written()] == [(n, n) for n in range(1, 51)]


def test_records_say_how_to_show_each_result(reporter, written):
    declared = {
        "bins": jm.Histogram([0, 1, 2]),
        "grid": jm.Heatmap((2, 2)),
        "values": jm.Window(4, reduce=None),
        "vector": jm.Mean(shape=(2,)),
    }
    given = {"bins": jnp.array([1, jnp.nan, 3, jnp.inf]), "grid": jnp.array([0, 1]), "values": 2.0}
    reporter.report(jm.Metrics(declared).update(given), 0, prefix="train/")
    (record,) = written()
    assert record.kinds == {
        "_nonfinite/train/bins": "scalar",
        "train/bins": "histogram",
        "train/grid": "image",
        "train/values": "series",
        "train/vector": "array",
    }
    assert record.edges == {"train/bins": (0.0, 1.0, 2.0)}
    assert record.results["train"]["bins"].tolist() == [0, 0, 1, 1]
    assert record.results["_nonfinite"] == {"train": {"bins": 2}}


@pytest.mark.slow
def test_a_record_holds_exactly_what_summarize_gives(reporter, written):
    metrics = jax.jit(streams.extend)(jm.Metrics(streams.DECLARED), *streams.stream(0))
    reporter.report(metrics, 0)
    np.testing.assert_equal(written()[0].results, jm.summarize(metrics))


@pytest.mark.slow
def test_device_seed_and_time_axes(reporter, written, metrics):
    def run(losses):  # [time, device]
        def tick(state, loss):
            state = jax.vmap(lambda m, x: m.update({"loss": x, "steps": 1}))(state, loss)
            return state.reset(), state

        return jax.lax.scan(tick, metrics.split(2), losses)[1]

    losses = jnp.arange(12.0).reshape(2, 3, 2)
    history = jax.vmap(run)(losses)
    axes = ("seed", "time", "device")
    reporter.report(history, "steps", axes=axes)
    with pytest.warns(UserWarning, match="step 2 again"):
        reporter.report(history, 2 * np.arange(1, 4), axes=axes)
        reporter.flush()
    expected = [(s, 2 * t + 2, float(losses[s, t].mean())) for s in range(2) for t in range(3)]
    assert points(written(), "loss") == 2 * expected
    with pytest.raises(ValueError, match="one for each record"):
        reporter.report(history, 7, axes=axes)


def test_a_step_for_each_device_or_seed(reporter, written, metrics):
    reporter.report(metrics.split(2), jnp.array([5, 5]), axes="device")
    reporter.report(metrics.split(2), jnp.array([6, 7]), axes="seed")
    reporter.report(metrics.split(2), 8, axes="seed")
    reporter.report(metrics.split(1), 9, run="named")
    steps = [(record.run, record.step) for record in written()]
    assert steps == [(None, 5), (0, 6), (1, 7), (0, 8), (1, 8), ("named", 9)]


def test_reporting_under_pmap_compiles_the_step_no_more(reporter, written, metrics, compiles):
    step = jax.pmap(lambda state, loss: state.update({"loss": loss, "steps": 1}))
    state, losses = metrics.split(4), np.arange(4.0, dtype=np.float32)
    state = reporter.report(step(state, losses), "steps", axes=("device",))
    state = reporter.report(step(state, losses), "steps", axes=("device",))
    compiles.clear()
    state = reporter.report(step(state, losses), "steps", axes=("device",))
    assert points(written(), "loss") == [(None, 4, 1.5), (None, 8, 1.5), (None, 12, 1.5)]
    assert not compiles


@pytest.mark.parametrize("spec", [jax.P(), jax.P("a"), jax.P(("a", "b")), jax.P("a", "b")])
@pytest.mark.parametrize("width", [3, 20_000])  # a large state takes another way to the host
def test_a_sharded_state_is_read_whole_and_keeps_its_sharding(reporter, written, spec, width):
    values = np.random.default_rng(0).integers(100, size=(4, 2, width))
    declared = jm.Metrics({"max": jm.Max(shape=(width,)), "sum": jm.Sum()})
    state = jax.vmap(jax.vmap(lambda x: declared.update({"max": x, "sum": x})))(values)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    state = jax.device_put(state, sharding := jax.NamedSharding(mesh, spec))
    reset = reporter.report(state, 0, axes=("device", "seed"))
    expected = [{"max": x.max(0), "sum": x.sum()} for x in values.swapaxes(0, 1)]
    np.testing.assert_equal([record.results for record in written()], expected)
    assert all(x.sharding.is_equivalent_to(sharding, x.ndim) for x in jax.tree.leaves(reset))


def test_against_repeats_the_values_on_other_counters(reporter, written, metrics):
    updated = metrics.update({"loss": jnp.array([2, jnp.nan]), "steps": 100, "games": 3})
    reporter.report(updated, "steps", against=["games"], prefix="train")
    main, other = written()
    assert (main.step, main.origin_step, other.step, other.origin_step) == (100, None, 3, 100)
    assert other.results == {"vs_games": {"train": {"games": 3, "loss": 2.0, "steps": 100}}}


@pytest.mark.parametrize("method", ["report", "stream", "write"])
def test_against_takes_the_callers_own_numbers(reporter, written, metrics, method):
    given = {"loss": 2.0} if method == "write" else jm.Metrics().log("loss", 2.0)

    def send(updates):
        against = {"frames": 2**40, "updates": updates}
        getattr(reporter, method)(given, 100, against=against, prefix="train")

    (jax.jit(send) if method == "stream" else send)(7)
    results = {"train": {"frames": 2**40, "loss": 2.0, "updates": 7}}
    assert [(record.step, record.origin_step, record.results) for record in written()] == [
        (100, None, results),
        (2**40, 100, {"vs_frames": results}),
        (7, 100, {"vs_updates": results}),
    ]
    with pytest.raises(ValueError, match="would hide the key 'loss'"):
        getattr(reporter, method)(given, 100, against={"loss": 1})
    with pytest.raises(TypeError, match=r"against\['epoch'\]=0.5"):
        getattr(reporter, method)(given, 100, against={"epoch": 0.5})


def test_against_has_a_number_for_each_record_of_a_history(reporter, written, metrics):
    steps = np.array([1, 2, 3])
    reporter.report(metrics.split(3), steps, axes="time", against={"frames": 4 * steps})
    assert [(copy.origin_step, copy.step) for copy in written()[1::2]] == [(1, 4), (2, 8), (3, 12)]


def test_throughput_survives_a_restore(monkeypatch, tmp_path):
    metrics = jm.Metrics({"steps": jm.Counter(), "reward": jm.Sum()})

    def rates(state, schedule):
        memory = jm.writers.Memory()
        with jm.Reporter([memory]) as reporter:
            for now, added in schedule:
                monkeypatch.setattr(time, "perf_counter", lambda now=now: now)
                state = (
                    metrics if added is None else state.update({"steps": added, "reward": added})
                )
                state = reporter.report(state, "steps", rates=("steps", "reward"))
                reporter.flush()
        names = ("steps_per_second", "reward_per_second")
        return state, [[record.results[name] for record in memory.records] for name in names]

    state, before = rates(metrics, [(0.0, 0), (2.0, 40), (4.0, 60)])
    np.testing.assert_array_equal(before, 2 * [[np.nan, 20, 30]])
    jm.save(tmp_path / "saved", state)
    restored = jm.load(tmp_path / "saved", metrics)
    _, after = rates(restored, [(50.0, 0), (51.0, 10), (52.0, None), (54.0, 8)])
    np.testing.assert_array_equal(after, [[np.nan, 10, np.nan, 4], [np.nan, 10, 0, 4]])


def test_write_takes_a_snapshot_of_host_and_device_values(reporter, written):
    array, on_device = np.ones(2), jnp.float32(0.5)
    results = {"a": {"array": array}, "a/device": on_device, "exact": 0.1, "note": "text"}
    reporter.write(results, np.int64(3), prefix="eval", run="x", kinds={"a/array": "series"})
    array[:] = 0
    on_device.delete()
    (record,) = written()
    flat = record.flat()
    assert flat.pop("eval/a/array").tolist() == [1, 1]
    assert flat == {"eval/a/device": 0.5, "eval/exact": 0.1, "eval/note": "text"}
    assert (record.step, record.run, record.kinds["eval/a/array"]) == (3, "x", "series")


def test_write_takes_binned_counts(reporter, written):
    reporter.write({"h": np.array([0, 300, 0])}, 0, prefix="p", edges={"h": np.array([0, 1])})
    (record,) = written()
    assert (record.kinds, record.edges) == ({"p/h": "histogram"}, {"p/h": (0.0, 1.0)})


def test_time_puts_the_mean_on_the_next_record(memory, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    with jm.Reporter([memory]) as reporter:
        for seconds in (1, 3):
            with reporter.time("eval") as timer:
                assert timer.wait({"x": jnp.ones(())})["x"].is_ready()
                now[0] += seconds
        reporter.write({"eval/score": 1}, 5)
        reporter.write({"eval/score": 2}, 6)
        with reporter.time("save"):
            now[0] += 7
    assert timer.seconds == 3
    assert [(record.step, record.flat()) for record in memory.records] == [
        (5, {"eval/score": 1, "eval_seconds": 2.0}),
        (6, {"eval/score": 2}),
        (6, {"save_seconds": 7.0}),
    ]


def test_callbacks_add_results_in_order(memory):
    callbacks = [
        lambda record: {"double": 2 * record.results["loss"]},
        lambda record: None,
        lambda record: {"more": {"again": jnp.asarray(2 * record.results["double"])}},
    ]
    with jm.Reporter([memory], callbacks=callbacks) as reporter:
        reporter.write({"loss": 1.5}, 0)
    assert memory.records[0].results == {"double": 3.0, "loss": 1.5, "more": {"again": 6.0}}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"step": "stpes"}, KeyError, "Did you mean 'steps'"),
        ({"step": "loss"}, TypeError, "lifetime Counter"),
        ({"step": 1.5}, TypeError, "Pass an integer"),
        ({"rates": ["loss"]}, TypeError, "'loss' is Mean"),
        ({"against": ["nothing"]}, KeyError, "against="),
        ({"axes": ()}, ValueError, r"leading axes \(2,\)"),
        ({"axes": ("devices",)}, ValueError, "Name each one"),
        ({"axes": ("seed",), "run": 1}, ValueError, "numbers its own runs"),
        ({"prefix": "_x"}, ValueError, "starts with '_'"),
    ],
)
def test_bad_arguments_raise_in_the_caller(reporter, written, metrics, arguments, error, message):
    with pytest.raises(error, match=message):
        reporter.report(metrics.split(2), **{"step": 0, "axes": "device", **arguments})
    assert not written()


def test_the_wrong_method_names_the_right_one(reporter, metrics):
    with pytest.raises(TypeError, match=r"Reporter\.stream"):
        jax.jit(lambda state: reporter.report(state, 0))(metrics)
    with pytest.raises(TypeError, match=r"Reporter\.stream"):
        jax.jit(lambda loss: reporter.write({"loss": loss}, 0))(1.0)
    with pytest.raises(TypeError, match=r"Reporter\.report"):
        reporter.write(metrics, 0)
    with pytest.raises(TypeError, match=r"Reporter\.write"):
        reporter.report({"loss": 1.0}, 0)
    with pytest.raises(TypeError, match="write"):
        jm.Reporter([jm.writers.Console])
