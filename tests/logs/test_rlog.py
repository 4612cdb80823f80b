"""What RLog's accumulators returned for the same puts, or should have."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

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


@pytest.mark.filterwarnings("ignore:No metric reads 'frame_no'")
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(case, log, clock):
    finished_only = case["name"] in FINISHED_ONLY
    log.add_metrics({m["name"]: translated(m, finished_only) for m in case["config"]["metrics"]})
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
