import gc
import json
import math
import pickle
import subprocess
import sys
import threading
import tracemalloc
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm

ALL = {"window": math.inf}
NUMERIC = [{}, ALL, {"window": 3}, {"reduce": "sum"}, {"reduce": "min"}, {"reduce": "max"}]


@pytest.fixture
def logger():
    return jm.MetricsLogger()


@pytest.mark.parametrize("options", [*NUMERIC, {"reduce": "item"}])
def test_host_precision(logger, options):
    for _ in range(1 if options.get("reduce") == "sum" else 3001):
        logger.log_value("x", 0.1, **options)
    assert logger.reduce() == {"x": 0.1}
    assert type(logger.peek("x")) is float


def test_sums_are_exact_or_compensated(logger):
    for value in (2**62, np.int64(2**62), np.array([2**62, 2**62]), True, math.nan, jnp.int32(2)):
        logger.log_value("whole", value, reduce="sum")
    logger.log_value("float", 1e16, reduce="sum")
    for _ in range(100):
        logger.peek()
        logger.log_value("float", 0.5)
    assert logger.reduce() == {"whole": 2**64 + 3, "float": 1e16 + 50, "_nonfinite": {"whole": 1}}


def test_overflow_is_infinite_and_a_huge_integer_is_skipped(logger):
    for value in (1e308, 1e308, 1.0):
        logger.log_value("sum", value, reduce="sum")
    logger.log_value("mean", 10**400)
    logger.log_value("mean", 2)
    assert logger.reduce() == {"sum": math.inf, "mean": 2, "_nonfinite": {"mean": 1}}


def test_a_long_ema_matches_the_recurrence(logger):
    values = np.random.default_rng(0).normal(5, 1, 5000).tolist()
    ema = values[0]
    for value in values:
        logger.log_value("x", value, ema_coeff=1e-3)
        ema += 1e-3 * (value - ema)
    assert logger.peek("x") == pytest.approx(ema, rel=1e-12)


def test_numpy_may_be_set_to_raise(logger):
    with np.errstate(all="raise"):
        for _ in range(1999):
            logger.log_value("x", 1e-300, ema_coeff=0.9)
        assert logger.reduce() == {"x": 1e-300}


@pytest.mark.slow
def test_arrays_count_as_on_the_device(logger):
    metrics = jm.Metrics({"ema": jm.Ema(0.25), "mean": jm.Mean(), "window": jm.Window(4)})
    masked = jm.Masked(np.array([[2, 4], [np.nan, np.nan]]), np.array([[True], [False]]))
    for value in (np.array([1.0, np.inf, 3.0]), 8, masked, np.zeros(0), jnp.ones(2, jnp.bfloat16)):
        metrics = metrics.update(dict.fromkeys(("ema", "mean", "window"), value))
        logger.log_value("ema", value, ema_coeff=0.25)
        logger.log_value("mean", value, **ALL)
        logger.log_value("window", value, window=4)
    result, expected = logger.reduce(), jm.summarize(metrics)
    assert result.pop("_nonfinite") == expected.pop("_nonfinite")
    assert result == pytest.approx(expected, rel=1e-6)
    assert result["mean"] == float(Fraction(20, 7))


def test_values_survive_donation_and_changes_in_place(logger):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    on_device, on_host, listed = jnp.zeros(2), np.zeros(2), [0]
    for _ in range(3):
        logger.log_dict({"device": on_device, "host": on_host}, key="sum", reduce="sum")
        logger.log_dict({"device": on_device, "host": on_host, "list": listed}, reduce=None)
        donated, on_device = on_device, step(on_device)
        on_host += 1
        listed[0] += 1
    assert donated.is_deleted()
    result = logger.reduce()
    assert result["sum"] == {"device": 6, "host": 6}
    assert result["list"] == [[0], [1], [2]]
    for key in ("device", "host"):
        assert {type(item) for item in result[key]} == {np.ndarray}
        np.testing.assert_array_equal(result[key], [[0, 0], [1, 1], [2, 2]])


def test_logging_does_not_wait_for_the_device(logger):
    @jax.jit
    def step(metrics, rounds):
        costly = jax.lax.fori_loop(0, rounds, lambda _, x: jnp.tanh(x @ x), jnp.ones((512, 512)))
        return costly.max(), metrics.update({"device": costly.max()})

    metrics = jm.Metrics({"device": jm.Sum()})
    for rounds in (0, 300):  # the first compiles, the second keeps the device busy
        logger.reset()
        value, metrics = step(metrics, rounds)
        for _ in range(50):
            logger.log_value("sum", value, reduce="sum")
        logger.log_value("item", value, reduce="item")
        metrics = logger.log_metrics(metrics)
    assert not value.is_ready()
    assert logger.reduce() == pytest.approx({"sum": 50, "item": 1, "device": 1})


@pytest.mark.parametrize("options", [{}, {"reduce": None}])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]])
def test_a_tracer_is_refused(logger, options, wrap):
    with pytest.raises(TypeError, match=r"'loss' got a tracer.*log it outside"):
        jax.jit(lambda x: logger.log_value("loss", wrap(x), **options))(1.0)
    assert "loss" not in logger


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduce": "avg"}, "Pass one of"),
        ({"window": 0}, "at least 1"),
        ({"window": 2.5}, "whole"),
        ({"window": "10"}, "at least 1"),
        ({"ema_coeff": 2}, "at most 1"),
        ({"ema_coeff": 0.1, "window": 5}, "Leave out ema_coeff"),
        ({"ema_coeff": 0.1, "reduce": "sum"}, "Leave out ema_coeff"),
        ({"reduce": "lifetime_sum", "window": 5}, "no window"),
        ({"reduce": "lifetime_sum", "clear_on_reduce": True}, "never cleared"),
        ({"percentiles": [150]}, "0 to 100"),
        ({"percentiles": True, "reduce": "sum"}, "reduce='percentiles'"),
        ({"with_throughput": True}, "Only a sum"),
    ],
)
def test_bad_options(logger, options, message):
    with pytest.raises(ValueError, match=f"'x'.*{message}"):
        logger.log_value("x", 1.0, **options)
    assert logger.reduce() == {}


def test_a_misspelt_option(logger):
    with pytest.raises(TypeError, match="'windw'"):
        logger.log_value("x", 1.0, windw=3)
    with pytest.raises(TypeError, match=r"'x'.*Did you mean 'window'"):
        logger.log_dict({"x": 1.0}, windw=3)
    assert logger.reduce() == {}


def test_later_calls_may_leave_out_clear_on_reduce_but_not_change_the_statistic(logger, recwarn):
    logger.log_value("x", 1, reduce="sum", clear_on_reduce=True)
    logger.log_value("x", 2, reduce="sum")
    logger.log_dict({"x": 3})
    logger.log_value("x", 4)
    assert not recwarn
    for options in ({"reduce": "mean"}, {"reduce": "lifetime_sum"}, {"clear_on_reduce": False}):
        with pytest.raises(ValueError, match="'x' is Sum"):
            logger.log_value("x", 5, **{"reduce": "sum"} | options)
    assert (logger.reduce(), logger.reduce()) == ({"x": 10}, {"x": 0})


@pytest.mark.parametrize("source", ["value", "metrics"])
def test_ctrl_c_while_waiting_for_a_device_loses_nothing(logger, monkeypatch, source):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    if source == "value":
        logger.log_value("x", jnp.float32(2), reduce="sum")
    else:
        logger.log_metrics(jm.Metrics({"x": jm.Sum()}).update({"x": 2.0}))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(np, "asarray", interrupt)
        logger.reduce()
    assert logger.reduce() == {"x": 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [*NUMERIC, {"percentiles": [50]}, {"ema_coeff": 1}])
def test_the_largest_floats_give_no_warning_and_no_nan(logger, options):
    root = jm.MetricsLogger()
    for value in (1e308, np.full(3, 1e308), 1e308):
        logger.log_value("x", value, **options)
        root.aggregate([logger.reduce()])
        assert jax.tree.leaves(root.reduce())[0] > 1e307


def test_a_refused_call_changes_nothing(logger):
    logger.log_value("a/b", 1.0, reduce="sum", with_throughput=True)
    for value in ("text", None, {"c": 1}, 1j, [[1], [1, 2]]):
        with pytest.raises(TypeError, match=r"'a/b' takes a real number"):
            logger.log_value("a/b", value)
    with pytest.raises(TypeError, match="'bad'"):
        logger.log_dict({"a": {"b": 5}, "new": 1, "bad": "text"})
    for key, message in [
        ("a", "parent"),
        ("a/b/c", "parent"),
        ("a/b_throughput", "throughput"),
        ("_a", "starts with"),
        ("a//c", "empty part"),
    ]:
        with pytest.raises(ValueError, match=message):
            logger.log_value(key, 1.0)
    with pytest.raises(TypeError, match="A key is"):
        logger.log_value(["a", "c"], 1.0)
    with pytest.raises(ValueError, match="needs a sum"), logger.log_time("t"):
        logger.log_time("u", key_for_unit_count="t").__enter__()
    assert logger.peek().keys() == {"a", "t"}
    assert logger.peek("a/b") == 1


def test_the_first_call_fixes_the_settings(logger, recwarn):
    logger.log_value("x", 1, reduce="sum")
    logger.log_value("x", 2)
    logger.log_value("x", 3, reduce="lifetime_sum")
    for _ in range(2):
        logger.log_value("p", 3, percentiles=np.array([25, 75]))
    assert not recwarn
    with pytest.raises(ValueError, match=r"'x' is Sum.* ask for Max"):
        logger.log_value("x", 4, reduce="max")
    with pytest.raises(ValueError, match="ask for Throughput"):
        logger.log_value("x", 0, reduce="sum", with_throughput=True)
    assert logger.reduce() == {"x": 6, "p": {"25": 3, "75": 3}}


def test_keys_peek_delete_and_reset(logger):
    logger.log_value(("env", 0, "steps"), 1, reduce="sum")
    logger.log_value("env/0/steps", 2)
    logger.log_dict({0: {"steps": 4}, "time": 0.5}, key="env")
    logger.log_value("lag", 1.0, percentiles=[50], window=5)
    assert logger.peek("env") == {"0": {"steps": 7}, "time": 0.5}
    assert logger.peek(("lag", 50)) == 1
    assert all(key in logger for key in ("env", ("env", 0), "lag/50"))
    assert not any(key in logger for key in ("en", "env/time/x"))
    logger.log_value("n", math.nan, reduce="sum", with_throughput=True)
    assert (logger.peek("_nonfinite/n"), logger.peek("n_throughput")) == (1, 0)
    assert logger.peek("none", default=None) is None
    with pytest.raises(KeyError, match="Did you mean 'env/time'"):
        logger.peek("env/tim")
    with pytest.raises(ValueError, match="no throughput"):
        logger.peek("env/time", throughput=True)

    logger.delete("env", 0)
    logger.delete("none", key_error=False)
    with pytest.raises(KeyError, match="none"):
        logger.delete("none")
    logger.log_value("env/0", 3, reduce="max")
    assert logger.peek("env") == {"0": 3, "time": 0.5}
    logger.reset()
    logger.log_value("env/0", 1.0)
    assert logger.reduce() == {"env": {"0": 1}}


def test_set_value(logger):
    root = jm.MetricsLogger()
    for key, options in {"ema": {}, "window": {"window": 5}, "total": {"reduce": "sum"}}.items():
        logger.log_value(key, 3, **options)
        logger.get_state()
        logger.set_value(key, 60)
    logger.set_value("size", 7, reduce="sum", clear_on_reduce=True)
    logger.log_value("total", 5)
    root.aggregate([result := logger.reduce()])
    assert result == {"ema": 60, "window": 60, "total": 65, "size": 7}
    assert root.reduce() == {"ema": 60, "window": 60, "total": 8, "size": 7}


def test_a_blocks_throughput_takes_no_values(logger):
    with logger.log_time("t", key_for_unit_count="n", key_for_throughput="speed"):
        pass
    with pytest.raises(ValueError, match="'speed' is the throughput"):
        logger.log_value("speed", 1.0)


def test_a_block_that_raises_is_still_timed(logger):
    with pytest.raises(ZeroDivisionError), logger.log_time("t", reduce=None):
        print(1 / 0)
    assert len(logger.peek("t")) == 1


def test_a_result_is_a_plain_dict_to_its_readers(logger):
    logger.log_dict({"a": {"b": np.float32(0.5)}, "c": jnp.int32(2)}, reduce="sum")
    result, plain = logger.reduce(), {"a": {"b": 0.5}, "c": 2}
    assert json.dumps(result) == json.dumps(plain)
    assert repr(result) == repr(plain)
    assert jax.tree.map(lambda x: 2 * x, result) == {"a": {"b": 1}, "c": 4}
    assert pickle.loads(pickle.dumps(result)) == plain


def test_results_reach_a_writer(logger, tmp_path):
    device = jm.Metrics({"bins": jm.Histogram([0, 1, 2])}).update({"bins": jnp.array([0.5, 7])})
    with jm.Reporter([jm.writers.Jsonl(tmp_path), memory := jm.writers.Memory()]) as reporter:
        logger.log_metrics(device)
        logger.log_value("map", np.eye(12), reduce="item")
        for step, values in enumerate([[1, math.nan, 3, math.inf], [math.nan]]):
            for value in values:
                logger.log_value("values", value, reduce=None)
            reporter.write(pickle.loads(pickle.dumps(logger.reduce())), step)
        logger.log_metrics(device, key="learner")
        reporter.write(logger.reduce()["learner"], 2)
    assert memory.records[2].edges == {"bins": (0, 1, 2)}
    kinds = memory.records[0].kinds
    assert (kinds["bins"], kinds["map"], kinds["values"]) == ("histogram", "image", "series")
    run = {key: values.tolist() for key, (_, values) in jm.read_run(tmp_path).items()}
    assert (run["values"], run["_nonfinite/values"]) == ([[1, 3]], [2, 1])
    assert (run["bins"][0], run["_edges/bins"][0]) == ([0, 1, 0, 1], [0, 1, 2])


def test_threads_lose_nothing(logger):
    def work():
        for _ in range(20_000):
            logger.log_value("n", 1, reduce="sum", clear_on_reduce=True)

    threads, total = [threading.Thread(target=work) for _ in range(4)], 0
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        total += logger.reduce().get("n", 0)
    assert total + logger.reduce()["n"] == 80_000


def test_memory_stays_flat_over_a_million_values(logger):
    blocks = []
    for _ in range(10):
        for at, options in enumerate(NUMERIC):
            for value in range(17_000):
                logger.log_value(at, value + 0.5, **options)
        logger.get_state()
        gc.collect(1)
        blocks.append(sys.getallocatedblocks())
    assert max(blocks) - blocks[0] < 5000
    assert len(pickle.dumps(logger)) < 10_000
    assert logger.peek(3) == 10 * 17_000**2 / 2


def test_buffers_are_bounded_without_any_read(logger):
    before, array = sys.getallocatedblocks(), np.ones(2**18)
    for value in range(10**6):
        logger.log_value("x", value + 0.5)
    assert sys.getallocatedblocks() - before < 20_000
    tracemalloc.start()
    for _ in range(60):
        logger.log_value("arrays", array, reduce="sum")
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 6 * array.nbytes
    assert logger.peek("arrays") == 60 * 2**18


@pytest.mark.slow
def test_host_values_start_no_back_end():
    script = """
import jax, jaxmetrics as jm
from jaxmetrics import logs
jax.config.update("jax_platforms", "missing")
worker, root = jm.MetricsLogger(), jm.MetricsLogger()
for at, reduce in enumerate(["ema", "sum", "min", "percentiles", None]):
    worker.log_value(at, 1.0, reduce=reduce)
worker.log_value("window", [1.0, 2.0], window=2)
root.aggregate([worker.reduce()])
root.set_state(root.get_state())
logs.init("plain")
logs.add_metrics({"a": jm.Ratio("r", "d"), "b": logs.Episodic("r", "d"), "r": jm.Window(3)})
logs.put(r=2.0, d=True)
print(root.reduce()["window"], logs.trace_and_log(1)["b"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["1.5 2.0"], done.stderr
