import logging
import math
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxmetrics as jm
from jaxmetrics import logs
from jaxmetrics.runs.outcomes import read_outcome


def points(folder):
    run = jm.read_run(folder)
    return {key: (steps.tolist(), values.tolist()) for key, (steps, values) in run.items()}


def texts(output):
    return [line.split(": ", 1)[1] for line in output.splitlines()]


def test_text_and_traces_go_their_own_ways(name, tmp_path, capsys):
    logs.init(name, folder := tmp_path / "new" / "folder")
    logs.debug("hidden")
    logs.info("größe %d%%", 5)
    logs.warning("careful")
    logs.trace(step=jnp.int32(3), loss=0.1, grad={"norm": jnp.float32(2)})
    out, errors = capsys.readouterr()
    assert (texts(out), texts(errors)) == (["größe 5%"], ["careful"])
    assert texts((folder / "log.log").read_text("utf-8")) == ["größe 5%", "careful"]
    assert points(folder) == {"loss": ([3], [0.1]), "grad/norm": ([3], [2])}
    assert logging.getLevelName(15) == "TRACE"


def test_a_lower_level_shows_debug_text_but_no_trace(name, capsys):
    logs.init(name, level="DEBUG")
    logs.debug("shown")
    logs.trace(1, loss=1.0)
    assert texts(capsys.readouterr().out) == ["shown"]


def test_init_twice_doubles_nothing(name, tmp_path, capsys):
    memory, on_root = jm.writers.Memory(), logging.StreamHandler(sys.stdout)
    logging.root.addHandler(on_root)
    try:
        for step in (1, 2):
            logs.init(name, tmp_path, writers=[memory])
            logs.info("hello %d", step)
            logs.trace(step, loss=step)
    finally:
        logging.root.removeHandler(on_root)
    assert texts(capsys.readouterr().out) == ["hello 1", "hello 2"]
    assert texts((tmp_path / "log.log").read_text()) == ["hello 1", "hello 2"]
    assert points(tmp_path) == {"loss": ([1, 2], [1, 2])}
    assert [record.step for record in memory.records] == [1, 2]


def test_children_keep_their_metrics_and_records_apart(name, tmp_path, capsys):
    train = logs.getLogger(f"{name}.train")
    train.add_metrics({"x": jm.Mean(), "bins": jm.From("x", jm.Histogram([0, 2, 4]))})
    logs.init(name, tmp_path, tensorboard=True)
    evaluation = logs.getLogger(f"{name}.eval")
    evaluation.add_metrics({"x": jm.Mean()})
    train.put(x=[1, math.nan, 3, math.inf])
    evaluation.put(x=10)
    train.trace(step=5, **train.summarize())
    assert evaluation.trace_and_log(7) == {"x": 10}
    assert evaluation.summarize() == {}
    logs.close()

    assert capsys.readouterr().out.endswith(f"INFO {name}.eval: step 7  x=10\n")
    assert points(tmp_path / f"{name}.eval") == {"x": ([7], [10])}
    trained = points(tmp_path / f"{name}.train")
    assert (trained["x"], trained["_nonfinite/bins"]) == (([5], [2]), ([5], [2]))
    assert trained["_edges/bins"] == ([5], [[0, 2, 4]])
    events = EventAccumulator(str(tmp_path / f"{name}.train")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("x")] == [(5, 2)]
    assert events.Histograms("bins")[0].histogram_value.num == 2


def test_the_pickle_has_rlogs_layout(name, tmp_path):
    logs.init(name, tmp_path, pickle=True)
    logs.add_metrics({"err": jm.Window(9, reduce=None, lifetime=False)})
    logs.info("started %s", "now")
    logs.put(err=np.array([0.1, 0.2]))
    logs.trace(10, **logs.summarize(), loss=np.float32(0.5), none=math.nan, text=1)
    for step in range(100):
        logs.getLogger(f"{name}./..").trace(step, score=step)
    logs.init(name, tmp_path, pickle=True)
    logs.info("again")
    logs.close()

    def load(file):
        data = (tmp_path / file).read_bytes()
        assert b"numpy" not in data
        return pickle.loads(data)

    first = load(f"{name}.pkl.1")
    time = first["loss"][0]["time"]
    assert first == {
        "text": ["started now"],
        "err": [{"step": 8, "value": 0.1, "time": time}, {"step": 9, "value": 0.2, "time": time}],
        "loss": [{"step": 10, "value": 0.5, "time": time}],
        "_nonfinite/none": [{"step": 10, "value": 1, "time": time}],
        "text/value": [{"step": 10, "value": 1, "time": time}],
    }
    assert load(f"{name}.pkl") == {"text": ["again"]}
    assert [point["value"] for point in load(f"{name}.%2F...pkl")["score"]] == list(range(100))


def test_a_failing_writer_stops_no_other_and_reaches_the_caller(name):
    class Full(jm.writers.Memory):
        def write(self, record):
            raise OSError("disk full")

    log = logs.init(name, writers=[Full()])
    log.addHandler(logs.WriterHandler(memory := jm.writers.Memory()))
    with pytest.raises(OSError, match="disk full"):
        log.trace(1, loss=2.0)
    assert [(each.run, each.results) for each in memory.records] == [(name, {"loss": 2})]


def test_standard_handlers_see_the_callers_place_and_extras(log):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    log.addHandler(handler)
    logs.error("one", extra={"seed": 3})
    log.info("two")
    assert [record.pathname for record in records] == [__file__] * 2
    assert records[0].seed == 3


def test_mistakes_are_named(name, tmp_path):
    log = logs.init(name, writers=[memory := jm.writers.Memory()])
    for arguments, error, message in [
        ({"tensorboard": True}, ValueError, "Pass path="),
        ({"path": tmp_path / "new", "level": "LOUD"}, ValueError, "LOUD"),
        ({"writers": [print]}, TypeError, "write"),
    ]:
        with pytest.raises(error, match=message):
            logs.init(name, **arguments)
    with pytest.raises(ValueError, match="name of its own"):
        logs.init("")
    with pytest.raises(TypeError, match="integer step"):
        log.trace("some text", loss=1)
    with pytest.raises(TypeError, match="'loss' got a tracer"):
        jax.jit(lambda x: log.trace(1, loss=x))(1.0)
    log.trace(2, loss=1.0)
    assert len(memory.records) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_uncaught_exception_leaves_complete_files(tmp_path):
    script = """
import sys
from jaxmetrics import logs
logs.info("no set-up")
logs.init("dqn", sys.argv[1], pickle=True)
for step in range(205):
    logs.trace(step, loss=step)
raise KeyboardInterrupt
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert texts(done.stdout) == ["no set-up"]
    assert len(pickle.loads((tmp_path / "dqn.pkl").read_bytes())["loss"]) == 205
    assert points(tmp_path)["loss"][1] == list(range(205))
    assert read_outcome(tmp_path).state == "interrupted"


def test_closing_stores_how_the_job_ended(name, tmp_path):
    logs.init(name, tmp_path / "good").trace(1, loss=1.0)
    logs.close()
    with pytest.raises(KeyError):
        try:
            logs.init(name, tmp_path / "bad").trace(1, loss=1.0)
            raise KeyError("lr")
        finally:
            logs.close()
    assert read_outcome(tmp_path / "good").state == "finished"
    failed = read_outcome(tmp_path / "bad")
    assert (failed.state, failed.error.type) == ("failed", "KeyError")


def test_a_trace_that_would_be_lost_raises_and_resets_nothing(name, tmp_path):
    logs.close()
    with pytest.raises(ValueError, match="'main' has no handler"):
        logs.trace(1, loss=1.0)
    log, stray = logs.init(name, tmp_path), logs.getLogger(f"eval-{name}")
    stray.add_metrics({"x": jm.Mean()})
    stray.put(x=1)
    for trace in (stray.trace, stray.trace_and_log):
        with pytest.raises(ValueError, match=r"getLogger\('dqn.eval'\)"):
            trace(1)
    stray.addHandler(logs.WriterHandler(memory := jm.writers.Memory()))
    stray.trace_and_log(1)
    assert memory.records[0].results == {"x": 1}
    logs.close()
    with pytest.raises(ValueError, match="no handler"):
        log.trace(1, loss=1.0)


def test_a_nan_is_counted_unless_it_means_no_data(name):
    log, logger = logs.init(name, writers=[memory := jm.writers.Memory()]), jm.MetricsLogger()
    log.add_metrics({"return": logs.Episodic("r", "d"), "pair": jm.Mean(shape=(2,))})
    log.put(r=1.0, d=False, pair=jm.Masked(np.ones(2), np.array([True, False])))
    logger.log_value("x", [])
    empty = {"peeked": logger.peek("x"), "reduced": pickle.loads(pickle.dumps(logger.reduce()))}
    log.trace(1, loss=math.nan, **empty, **log.summarize())
    assert memory.records[0].results["_nonfinite"] == {"loss": 1}


def test_a_summary_keeps_its_kinds_under_another_key(name):
    log = logs.init(name, writers=[memory := jm.writers.Memory()])
    log.add_metrics({"x": jm.Histogram([0, 1])})
    log.put(x=0.5)
    log.trace(step=1, train=log.summarize())
    assert memory.records[0].kinds["train/x"] == "histogram"
    assert memory.records[0].edges == {"train/x": (0, 1)}


def test_an_object_that_holds_a_logger_can_be_pickled(log):
    assert pickle.loads(pickle.dumps({"log": log}))["log"] is log
