"""What RLog's accumulators returned for the same puts, or should have."""

import json
import math
import pickle
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxmetrics as jm
from jaxmetrics import logs

CASES = json.loads((Path(__file__).parents[1] / "data/reference/rlog.json").read_text())["cases"]
TRANSFORMS = {"clip": lambda x: np.clip(x, -1, 1), "int": np.trunc, "": None}

# RLog's Avg over `done` is a Ratio, which takes in unfinished episodes. These cases ask for the
# mean return of the finished ones, which is Episodic.
FINISHED_ONLY = {"episodes_span_resets", "tiny_episode_spans_reset", "tiny_no_finished_episode"}

SKIPPED = {"_nonfinite": {"sum": 1, "avg": 1, "max": 1}}
NONFINITE_SKIPPED = {
    "non_finite": [
        {"sum": -3.27, "avg": -1.635, "max": -0.35} | SKIPPED,
        {"sum": 0, "avg": math.nan, "max": math.nan} | SKIPPED,
        {"sum": 0.64, "avg": 0.64, "max": 0.64} | SKIPPED,
        {"sum": -2.63, "avg": -2.63 / 3, "max": 0.64},
    ],
    "tiny_clip_nan": [{"clipped": math.nan, "_nonfinite": {"clipped": 1}}],
}


def translated(metric, finished_only):
    kind, (first, *rest) = metric["class"], metric["metargs"]
    function, _, source = first.rstrip(")").rpartition("(")
    transform, lifetime = TRANSFORMS[function], not metric.get("resetable", True)
    if kind == "FPSMetric":
        return logs.Rate(source, lifetime=lifetime)
    if kind == "EpisodicMetric" or finished_only:
        return logs.Episodic(source, *rest, over=jm.Mean(lifetime=lifetime))
    if kind == "EWMAvgMetric":
        average = translated(metric | {"class": "AvgMetric"}, False)
        return logs.Smoothed(average, 1 - metric.get("beta", 0.1))
    if kind == "AvgMetric" and rest != [1]:
        return jm.Ratio(source, *rest, transform=transform, lifetime=lifetime)
    if kind == "ValueMetric":
        return jm.From(source, jm.Window(100, reduce=None, lifetime=lifetime))
    inner = {"SumMetric": jm.Sum, "AvgMetric": jm.Mean, "MaxMetric": jm.Max}[kind]
    return jm.From(source, inner(lifetime=lifetime), transform=transform)


def as_in_rlog(metric, finished_only):
    arguments = dict(metric)
    kind = arguments.pop("class")
    return getattr(logs, "EpisodicMetric" if finished_only else kind)(**arguments)


@pytest.mark.filterwarnings("ignore:No metric reads 'frame_no'")
@pytest.mark.parametrize("rlogs_names", [False, True])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, rlogs_names, log, clock):
    finished_only, metrics = case["name"] in FINISHED_ONLY, case["config"]["metrics"]
    if rlogs_names:
        log.addMetrics(*(as_in_rlog(metric, finished_only) for metric in metrics))
    else:
        log.add_metrics({metric["name"]: translated(metric, finished_only) for metric in metrics})
    expected = NONFINITE_SKIPPED.get(case["name"]) or case.get("correct", case["expected"])
    for period, wanted in zip(case["inputs"]["periods"], expected, strict=True):
        columns = period["put"]
        for row in zip(*columns.values(), strict=True):
            values = [float(value) if isinstance(value, str) else value for value in row]
            log.put(**dict(zip(columns, values, strict=True)))
        clock[0] += period["seconds"]
        summary = log.summarize()
        assert summary.keys() == wanted.keys()
        for key, value in wanted.items():
            value = math.nan if value == "nan" else value
            assert summary[key] == pytest.approx(value, rel=1e-10, abs=1e-12, nan_ok=True), key
        if period["reset"]:
            log.reset()


def test_a_program_in_rlogs_style(name, tmp_path, capsys, clock):
    rlog = logs
    rlog.init(name, path=f"{tmp_path}/", tensorboard=True, pickle=True, timestamp=5)
    rlog.info("Saving to %s", "a folder")
    train = rlog.getLogger(f"{name}.train")
    train.trace(step=0, warm_up=1.5)
    train.addMetrics(rlog.AvgMetric("R/ep", metargs=["reward", 1]))  # replaced below
    train.addMetrics(
        rlog.SumMetric("episodes", resetable=False, metargs=["done"]),
        rlog.AvgMetric("R/ep", metargs=["reward", "done"]),
        rlog.EWMAvgMetric("smooth R/ep", metargs=["reward", "done"], beta=0.75),
        rlog.AvgMetric("R/step", emph=True, metargs=["reward", 1]),
        rlog.AvgMetric("clipped", metargs=["clip(reward)", "int(done)"]),
        rlog.EpisodicMetric("finished", metargs=["reward", "done"]),
        rlog.MaxMetric("best", metargs=["reward"]),
        rlog.FPSMetric("fps", metargs=["frame_no"]),
        rlog.ValueMetric("errors", metargs=["error"], tb_type="histogram"),
    )
    for step in range(1, 201):
        clock[0] += 0.5
        train.put(reward=2 if step <= 100 else 6, done=step % 25 == 0, frame_no=4, error=step / 2)
        if step % 100 == 0:
            summary = train.summarize()
            train.trace(step=step, **summary)
            train.info("{episodes:3d} episodes, {R/ep:.1f} each".format(**summary))
            train.reset()
    train.trace("100% done")
    rlog.addMetrics([rlog.AvgMetric("score", metargs=["points", 2])])
    rlog.put(points=9)
    assert rlog.summary() == rlog.getRootLogger().traceAndLog(200) == {"score": 4.5}
    rlog.close()

    assert summary == {
        "episodes": 8,
        "R/ep": 150,
        "smooth R/ep": 75,
        "R/step": 6,
        "clipped": 25,
        "finished": 150,
        "best": 6,
        "fps": 8,
        "errors": [step / 2 for step in range(101, 201)],
    }
    assert f"{name}.train:   8 episodes, 150.0 each" in capsys.readouterr().out
    stored = pickle.loads((tmp_path / f"5_{name}.train.pkl").read_bytes())
    assert stored["text"][-1] == "100% done"
    assert [(each["step"], each["value"]) for each in stored["R/ep"]] == [(100, 50), (200, 150)]
    assert [each["value"] for each in stored["errors"]] == [step / 2 for step in range(1, 201)]
    events = EventAccumulator(str(tmp_path / f"{name}.train")).Reload()
    assert [event.value for event in events.Scalars("R/ep")] == [50, 150]
    assert events.Histograms("errors")[0].histogram_value.num == 100


def test_rlogs_handlers_and_line_format(name, tmp_path, capsys):
    log = logs.init(name, prefix="5% ", datefmt="at %Y")
    handlers = logs.PickleHandler(tmp_path, timestamp=17), logs.TensorboardHandler(tmp_path)
    for handler in handlers:
        log.addHandler(handler)
    log.info("text")
    log.trace(step=3, loss=0.5)
    for handler in handlers:
        handler.close()
    assert capsys.readouterr().out.startswith("5% at 2")
    assert pickle.loads((tmp_path / f"17_{name}.pkl").read_bytes())["loss"][0]["value"] == 0.5
    assert EventAccumulator(str(tmp_path / name)).Reload().Scalars("loss")[0].step == 3
    logs.init(name, relative_time=True).info("text")
    assert re.fullmatch(rf"0\d:\d\d:\d\d INFO {name}: text\n", capsys.readouterr().out)


def test_functions_in_metargs_take_arrays_and_skip_nan(log):
    log.addMetrics(logs.AvgMetric("x", metargs=["clip(a)", "int(b)"]))
    for a, b in [
        (np.float32(7), 1.9),
        ([-3, 0.5], jnp.array([2.5, 1])),
        (math.nan, 1),
        (1, math.inf),
    ]:
        log.put(a=a, b=b)
    assert log.summarize() == {"x": 0.5 / 4, "_nonfinite": {"x": 2}}


@pytest.mark.parametrize("metargs", [[], [1], ["abs(x)"], ["x", 0], ["x", "y", "z"]])
def test_bad_metargs_are_named(metargs):
    with pytest.raises(ValueError, match="'mean' got metargs="):
        logs.AvgMetric("mean", metargs=metargs)


def test_a_number_counts_once_for_each_value_of_the_other_argument(log, clock):
    log.addMetrics(
        logs.AvgMetric("steps", metargs=[1, "done"]),
        logs.EpisodicMetric("length", metargs=[1, "done"]),
        logs.EWMAvgMetric("frames", metargs=[4, "int(done)"]),
        logs.FPSMetric("per second", metargs=[2, "done"]),
        logs.EpisodicMetric("half", metargs=["done", 2]),
    )
    for done in (0, 0, 1, 0, 1, 0, 0, 0):
        log.put(done=bool(done))
    clock[0] += 4
    expected = {"steps": 4, "length": 2.5, "frames": 16, "per second": 4, "half": 0.125}
    assert log.summarize() == expected
    log.addMetrics(pickle.loads(pickle.dumps(logs.AvgMetric("vector", metargs=[1, "dones"]))))
    log.put(dones=jm.Masked(jnp.array([0, 1, 0, 0, 1]), np.array([1, 1, 1, 0, 0])))
    assert log.summarize()["vector"] == 3
