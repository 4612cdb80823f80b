"""What RLlib's MetricsLogger returned for the same calls, or should have."""

import json
import math
import pickle
import time
from pathlib import Path

import pytest

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten

CASES = json.loads((Path(__file__).parents[1] / "data/reference/rllib.json").read_text())["cases"]
CASES = {case["name"]: case for case in CASES}
NAN = math.nan

# A ray 2.61 logger that is not the root restarts its lifetime sums. Ours read as in 2.40.
LEFT_OUT = {"v261_lifetime_sum_non_root"}
# The narrow windows have no single right answer, so the root's is worked out here.
NARROW = {"v240_merge_narrow_window", "v261_merge_narrow_window"}


def named(kind):
    return [
        name
        for name, case in CASES.items()
        if case["config"]["kind"] == kind and name not in LEFT_OUT
    ]


def options_of(case):
    """The case's options. Where 2.61's defaults clash with 2.40's, they are spelt out."""
    spelt = {}
    for key, given in case["config"]["log_value_kwargs"].items():
        options = spelt[key] = dict(given)
        if options.get("window") == "inf":
            options["window"] = math.inf
        if case["name"].startswith("v261"):
            if options.get("reduce") == "mean":
                options.setdefault("window", math.inf)
            if "window" in options or options.get("reduce") in ("sum", "min", "max"):
                options["clear_on_reduce"] = True
    return spelt


def log(logger, cycle, options):
    for key, values in cycle.items():
        for value in values:
            value = float(value) if isinstance(value, str) else value
            logger.log_value(tuple(key.split("/")), value, **options[key])


def check(result, expected, options, prefix=""):
    """Where 2.61 has no data, a sum is 0, a series is empty and anything else is NaN."""
    result, expected = flatten(result), flatten(expected)
    assert result.keys() == expected.keys()
    for key, value in expected.items():
        if value in ("nan", None):
            reduce = options.get(key.removeprefix(prefix), {}).get("reduce")
            value = {"sum": 0, "item_series": []}.get(reduce, NAN)
        assert result[key] == pytest.approx(value, rel=1e-10, abs=1e-12, nan_ok=True), key


def skipping_nonfinite(name):
    """The `nan_inf` cases, in which RLlib lets inf through and gives NaN a window slot."""
    windows = [-2.26, -2.26, -4.36 / 3, -2.24 / 3]
    if name.startswith("v261"):
        windows = [-2.26, NAN, 0.16, -0.43]
    keys = ("mean_win", "sum", "lifetime", "min", "max")
    rows = zip(
        windows,
        [-4.52, 0, 0.16, -0.43],
        [-4.52, -4.52, -4.36, -4.79],
        [-2.55, NAN, 0.16, -0.43],
        [-1.97, NAN, 0.16, -0.43],
        strict=True,
    )
    for cycle, row in enumerate(rows):
        values = dict(zip(keys, row, strict=True))
        after = values | {"sum": 0, "min": NAN, "max": NAN}
        after["mean_win"] = NAN if name.startswith("v261") else row[0]
        values |= {"_nonfinite": dict.fromkeys(keys, 1)} if cycle < 3 else {}
        yield {"peek": values, "reduce": values, "peek_after_reduce": after}


@pytest.mark.parametrize("name", named("single"))
def test_one_logger(name):
    case, logger = CASES[name], jm.MetricsLogger()
    options, expected = options_of(case), case.get("correct", case["expected"])
    if name.endswith("nan_inf"):
        expected = skipping_nonfinite(name)
    if name.endswith("ema_nan"):
        counted = {when: {"x": 4.44, "_nonfinite": {"x": 1}} for when in ("peek", "reduce")}
        assert expected[0]["peek"] == {"x": 4.44}
        expected = [expected[0] | counted, *expected[1:]]
    for cycle, wanted in zip(case["inputs"]["cycles"], expected, strict=True):
        log(logger, cycle, options)
        check(logger.peek(), wanted["peek"], options)
        check(logger.reduce(), wanted["reduce"], options)
        check(logger.peek(), wanted["peek_after_reduce"], options)


def newest_four(cycle):
    aged = [
        (age, worker, value)
        for worker, logged in enumerate(cycle)
        for age, value in enumerate(reversed(logged.get("sum", [])))
    ]
    values = [value for *_, value in sorted(aged)[:4]]
    return {"mean": sum(values) / 4, "sum": sum(values), "min": min(values), "max": max(values)}


@pytest.mark.parametrize("name", named("merge"))
def test_merging(name):
    case, root = CASES[name], jm.MetricsLogger()
    config, cycles, options = case["config"], case["inputs"]["cycles"], options_of(case)
    workers, totals = [jm.MetricsLogger() for _ in cycles[0]], [0] * len(cycles[0])
    for cycle, wanted in zip(cycles, case.get("correct", case["expected"]), strict=True):
        results = []
        for at, (worker, logged) in enumerate(zip(workers, cycle, strict=True)):
            log(worker, logged, options)
            results.append(worker.reduce())
            reads = dict(wanted["workers"][at])
            if name == "v261_merge_sum_min_max":  # 2.61's workers show only what is new
                reads["lifetime"] = totals[at] = totals[at] + reads["lifetime"]
            check(results[-1], reads, options)
        if config["results_copied_before_merge"]:
            results = pickle.loads(pickle.dumps(results))
        merge = root.aggregate if name.startswith("v261") else root.merge_and_log_n_dicts
        merge(results, key=config["merge_key"])
        merged = newest_four(cycle) if name in NARROW else wanted["root"]
        check(root.reduce(), merged, options, prefix="runners/")


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


@pytest.mark.parametrize("name", named("log_time"))
def test_log_time(name, clock):
    case, logger = CASES[name], jm.MetricsLogger()
    for seconds, wanted in zip(case["inputs"]["block_seconds"], case["expected"], strict=True):
        for key, options in case["config"]["log_time_kwargs"].items():
            with logger.log_time(key, **options):
                clock[0] += seconds
        check(logger.reduce(), wanted, {})


@pytest.mark.parametrize("inside", [True, False])
def test_throughput_of_a_block(clock, inside):
    case, logger = CASES["v240_throughput"], jm.MetricsLogger()
    for seconds, units, wanted in zip(*case["inputs"].values(), case["expected"], strict=True):
        with logger.log_time("t", window=1, key_for_unit_count="n"):
            clock[0] += seconds
            if inside:
                logger.log_value("n", units, reduce="sum", clear_on_reduce=True)
        clock[0] += 7
        if not inside:
            logger.log_value("n", units, reduce="sum", clear_on_reduce=True)
        check(logger.peek(), wanted, {})
        check(logger.reduce(), wanted, {})


def test_throughput_of_sums(clock):
    case, logger = CASES["v261_throughput"], jm.MetricsLogger()
    for seconds, units, wanted in zip(*case["inputs"].values(), case["expected"], strict=True):
        logger.log_value("n", units, reduce="sum", clear_on_reduce=True, with_throughput=True)
        logger.log_value("total", units, reduce="lifetime_sum", with_throughput=True)
        clock[0] += seconds
        check(logger.reduce(), wanted, {})


def test_throughput_across_a_restore(clock):
    logger, rates = jm.MetricsLogger(), []
    logger.log_value("steps", 0, reduce="sum", with_throughput=True)
    assert math.isnan(logger.reduce()["steps_throughput"])
    for new in (40, 60):
        clock[0] += 2
        logger.log_value("steps", new)
        rates.append(logger.reduce()["steps_throughput"])
    assert logger.peek("steps", throughput=True) == 30
    state, restored = logger.get_state(), jm.MetricsLogger()
    clock[0] += 1000
    restored.set_state(state)
    clock[0] += 1
    restored.log_value("steps", 10)
    assert rates == [20, 30]
    assert restored.reduce() == {"steps": 110, "steps_throughput": 10}


def test_throughputs_after_a_merge(clock):
    root, workers = jm.MetricsLogger(), [jm.MetricsLogger(), jm.MetricsLogger()]
    for worker, seconds, units in zip(workers, (1, 3), (100, 60), strict=True):
        with worker.log_time("t", key_for_unit_count="n", key_for_throughput="speed"):
            worker.log_value("n", units, reduce="sum", with_throughput=True)
            clock[0] += seconds
    clock[0] += 4
    root.aggregate([worker.reduce() for worker in workers])
    assert root.reduce() == {"t": 2, "speed": 160 / 4, "n": 160, "n_throughput": 160 / 8}
