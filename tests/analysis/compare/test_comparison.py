import contextlib
import itertools
import json
import math
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmetrics as jm
from tests.analysis.compare.rliable_answers import ANSWERS, STATISTICS
from tests.analysis.sweeps import log, run_frame, score_frame

CASES = json.loads(ANSWERS.read_text())["cases"]
IQM_CASES = json.loads(ANSWERS.with_name("rliable.json").read_text())["cases"]
SCORES = ["iqm", "low", "high", "mean", "median", "curve_mean"]
RAMP = {step: step for step in range(1, 101)}


@pytest.fixture(autouse=True)
def strict_warnings(request):
    """Any warning fails a test, unless it is expected or the test's own mark ignores it."""
    if not request.node.get_closest_marker("filterwarnings"):
        warnings.simplefilter("error", UserWarning)


def compare(*runs, **options):
    return jm.compare(pd.concat(runs), "return", **{"by": "algo"} | options)


@pytest.mark.parametrize("case", IQM_CASES, ids=["3 by 5", "5 by 7", "10 by 26"])
def test_agrees_with_rliable(case):
    runs = score_frame({name: each["scores"] for name, each in case.items()})
    table = compare(runs, task="env", baseline="a", interval="percentile")
    for name, expected in case.items():
        row, (low, high) = table.loc[name], expected["interval"]
        for column in ("iqm", "mean", "median", "p_better"):
            assert row[column] == pytest.approx(expected[column], rel=1e-12)
        assert [row.low, row.high] == pytest.approx([low, high], abs=0.02 * (high - low))


def chance_of_a_median_up_to(value, scores):
    """The exact bootstrap distribution of the median of an odd number of tasks' means."""
    tasks_below = [1]
    for task in np.transpose(scores):
        means = np.mean(list(itertools.product(task, repeat=len(task))), axis=1)
        below = np.mean(means <= value)
        tasks_below = np.convolve(tasks_below, [1 - below, below])
    return tasks_below[len(tasks_below) // 2 :].sum()


@pytest.mark.parametrize("case", CASES, ids=["3 by 5", "5 by 7", "10 by 26"])
def test_all_intervals_agree_with_rliable(case):
    runs = score_frame({name: each["scores"] for name, each in case.items()})
    table = compare(runs, task="env", baseline="a", all_intervals=True, interval="percentile")
    for name, expected in case.items():
        for column in (*STATISTICS, "p_better"):
            value, low, high = expected[column]
            prefix = "" if column == "iqm" else f"{column}_"
            assert table.loc[name, column] == pytest.approx(value, rel=1e-12)
            # Resampling moves an end by 0.8% of the width (one sigma), and 48 ends are compared.
            # rliable's p_better is slow, so its interval was recorded from fewer resamples.
            error = (0.06 if column == "p_better" else 0.03) * (high - low)
            ends = table.loc[name, [f"{prefix}low", f"{prefix}high"]].tolist()
            if column == "median" and len(scores := expected["scores"]) == 3:
                # This median takes so few values that chance decides between distant ones.
                # So ours and rliable's are both held to the exact quantile, within 2.5 sigma.
                for end, level in zip([*ends, low, high], [0.025, 0.975] * 2, strict=True):
                    assert chance_of_a_median_up_to(end - 1e-9, scores) < level + 0.004
                    assert chance_of_a_median_up_to(end + 1e-9, scores) > level - 0.004
            else:
                assert ends == pytest.approx([low, high], abs=error)
    plain = compare(runs, task="env", baseline="a", interval="percentile")
    assert list(plain) == ["runs", *SCORES, "incomplete", "nonfinite", "p_better"]
    pd.testing.assert_frame_equal(plain, table[list(plain)])


def test_all_intervals_of_one_task():
    scores = np.random.default_rng(0).normal(size=11)
    table = compare(
        score_frame({"a": scores[:, None], "b": [[0]]}),
        baseline="b",
        all_intervals=True,
        interval="percentile",
    )
    expected = stats.bootstrap([scores], np.median, method="percentile", rng=0).confidence_interval
    assert table.loc["a", ["median_low", "median_high"]].tolist() == pytest.approx([*expected])
    assert table.p_better["a"] == np.mean(scores > 0)
    assert table.p_better_low.isna().all()  # nothing shows how the baseline's one run would vary


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:.*logging 'return'")  # the runs log at random steps
def test_random_sweep_agrees_with_pandas(seed):
    random = np.random.default_rng(seed)
    runs = pd.concat(
        run_frame(
            f"{algo}{env}{seed}",
            {step: random.normal() for step in {*random.integers(1, end, 60), end - seed}},
            algo=algo,
            env=env,
            seed=seed,
        )
        for algo in "ab"
        for env, end in {"short": 200, "long": 1000}.items()
        for seed in range(5)
    ).sample(frac=1, random_state=seed)
    ranges = {"short": (-1, 2), "long": (5, -5)}
    table = compare(runs, task="env", last=0.25, normalize=ranges)
    final = runs[runs.step > 0.75 * runs.groupby("config/env").step.transform("max")]
    scores = final.groupby(["config/algo", "config/env", "run"])["return"].mean()
    for algo in "ab":
        scaled = [(scores[algo, env] - low) / (high - low) for env, (low, high) in ranges.items()]
        assert table.iqm[algo] == pytest.approx(stats.trim_mean(scaled, 0.25, axis=None))
        assert table["mean"][algo] == pytest.approx(np.mean(scaled))
    best = compare(runs, task="env", normalize=ranges, score="best", until=150)
    low, high = np.transpose([ranges[env] for env in runs["config/env"]])
    early = runs.assign(scaled=(runs["return"] - low) / (high - low)).query("step <= 150")
    peaks = early.sort_values("scaled").groupby("run").last().groupby("config/algo")
    np.testing.assert_allclose(best.iqm, peaks.scaled.agg(stats.trim_mean, 0.25))
    np.testing.assert_array_equal(best.best_step, peaks.step.median())
    again = compare(runs.iloc[::-1], task="env", last=0.25, normalize=ranges)
    pd.testing.assert_frame_equal(again, table)


@pytest.mark.parametrize(
    ("options", "score", "curve_mean"),
    [
        ({}, 95.5, 50.5),
        ({"last": 1}, 50.5, 50.5),
        ({"until": 10, "last": 0.3}, 9, 5.5),
        ({"normalize": (0, -1)}, -95.5, -50.5),
    ],
)
def test_scored_steps(options, score, curve_mean):
    row = compare(run_frame("r", RAMP, algo="a"), **options).loc["a"]
    assert (row.iqm, row.curve_mean) == (score, curve_mean)
    assert math.isnan(row.low)  # one run shows no spread


def test_curve_mean_does_not_favour_steps_that_were_logged_often():
    dense_start = dict.fromkeys(range(1, 51), 0) | {100: 1}
    assert compare(run_frame("r", dense_start, algo="a")).curve_mean["a"] == 0.5


@pytest.mark.parametrize("first", [11, 51, 91, 100])
@pytest.mark.parametrize("curve", [np.sqrt, np.sin, np.negative])
def test_a_log_that_starts_late_gains_nothing_in_curve_mean(first, curve):
    whole = run_frame("whole", {step: curve(step) for step in RAMP}, algo="a")
    late = run_frame("late", {step: curve(step) for step in range(first, 101)}, algo="b")
    with pytest.warns(UserWarning, match="start logging 'return' later than the others: 'late'"):
        table = compare(whole, late)
    values = curve(np.arange(1, 101))
    filled = np.where(np.arange(1, 101) < first, values[: first - 1].min(), values)
    assert table.curve_mean.tolist() == pytest.approx([values.mean(), filled.mean()])
    assert table.curve_mean["b"] <= table.curve_mean["a"]


def test_a_log_with_longer_gaps_does_not_start_late():
    sparse = run_frame("sparse", {50: 50, 100: 100}, algo="b")
    assert compare(run_frame("dense", RAMP, algo="a"), sparse).curve_mean.tolist() == [50.5, 75]


@pytest.mark.parametrize(
    ("points", "score", "step"),
    [
        ({1: 3, 2: 1, 3: 1, 4: 2}, -1, 2),
        ({1: 3, 2: 1, 3: math.inf}, -1, 2),
        ({1: 3, 2: -math.inf, 3: 1}, math.nan, math.nan),
    ],
)
@pytest.mark.filterwarnings("ignore:.*had non-finite")
def test_the_best_loss_survives_a_later_divergence(points, score, step):
    row = compare(run_frame("r", points, algo="a"), normalize=(0, -1), score="best").loc["a"]
    np.testing.assert_equal([row.iqm, row.best_step], [score, step])


@pytest.mark.parametrize(
    ("key", "options", "direction"),
    [
        ("loss", {}, "loss: lower is better"),
        ("size", {"lower_is_better": True}, "size: lower is better"),
        ("loss", {"normalize": (0, 1)}, "normalized loss: lower is better"),
        ("loss", {"score": "best"}, "best loss: lower is better"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*start logging")
def test_a_loss_is_judged_as_its_negative_would_be(key, options, direction):
    random = np.random.default_rng(0)
    runs = pd.concat(
        run_frame(f"{algo}{n}", {s: random.random() for s in range(30 * n, 99)}, algo=algo, seed=n)
        for algo in "ab"
        for n in range(3)
    )
    runs[key], runs["return"] = runs["return"], -runs["return"]
    shared = {"by": "algo", "baseline": "a", "score": options.get("score", "last")}
    table = jm.compare(runs, key, threshold=0.1, **shared | options)
    mirrored = jm.compare(runs, "return", threshold=-0.1, **shared)
    mirrored[["iqm", "mean", "median", "curve_mean"]] *= -1
    assert table.columns.name == direction and mirrored.columns.name.endswith("higher is better")
    same = table.columns.drop(["low", "high"])
    pd.testing.assert_frame_equal(table[same], mirrored[same], check_names=False)


def test_the_lower_loss_wins_unless_the_user_says_otherwise():
    runs = score_frame({"a": [[0.11], [0.13]], "b": [[9.01], [9.03]]})
    runs = runs.rename(columns={"return": "loss"})
    for options, iqm, p_better in [
        ({}, 0.12, 1),
        ({"lower_is_better": False}, 0.12, 0),
        ({"normalize": (0, -1)}, -0.12, 1),
    ]:
        row = jm.compare(runs, "loss", by="algo", baseline="b", **options).loc["a"]
        assert (row.iqm, row.p_better) == (pytest.approx(iqm), p_better)
    row = jm.compare(runs, "loss", by="algo", baseline="b", all_intervals=True).loc["a"]
    assert row.optimality_gap == pytest.approx(0.12)
    assert row.p_better_low < 0.5 < row.p_better_high  # two seeds prove little


def test_tasks_weigh_the_same_whatever_their_seeds():
    runs = [
        run_frame(f"{algo}{score}{n}", {10 + 90 * score: score}, algo=algo, env=score, seed=n)
        for algo, counts in {"a": (8, 2), "b": (2, 8)}.items()
        for score, count in enumerate(counts)
        for n in range(count)
    ]
    table = compare(*runs, task="env", score="best", threshold=0, all_intervals=True)
    for column in ("iqm", "low", "high", "mean", "median", "optimality_gap"):
        assert table[column].tolist() == pytest.approx([0.5, 0.5])
    assert table.best_step.tolist() == table.steps_to_threshold.tolist() == [55, 55]


def test_nan_gradients_warn_though_the_returns_stay_finite():
    runs = [run_frame(f"seed_{seed}", RAMP, algo="a", seed=seed) for seed in range(48)]
    runs[17]["_nonfinite/grad_norm"] = np.where(runs[17].step >= 60, 5, 0)
    with pytest.warns(UserWarning, match=r"^1 run.*'seed_17' \('grad_norm' at step 60\)\.$"):
        assert compare(*runs).loc["a", ["iqm", "nonfinite"]].tolist() == [95.5, 1]
    assert compare(*runs, until=59).nonfinite["a"] == 0


def test_median_of_one_task_is_that_of_its_runs():
    row = compare(score_frame({"a": [[1], [2], [4], [100]]})).loc["a"]
    assert (row.runs, row.iqm, row["mean"], row["median"]) == (4, 3, 26.75, 3)


def test_steps_to_threshold():
    runs = [run_frame(f"a{k}", {s: k * s for s in RAMP}, algo="a") for k in (0, 1, 2)]
    table = compare(*runs, run_frame("b", {50: 0, 100: 0}, algo="b"), threshold=30)
    assert table.steps_to_threshold.tolist() == [30, math.inf]


@pytest.mark.parametrize(
    ("points", "skipped_at", "flags", "has_score"),
    [
        ({10: 500}, None, (1, 0), False),
        ({10: None}, None, (1, 0), False),
        ({10: 500, 100: None}, 100, (1, 1), False),
        ({95: 500, 100: None}, 100, (0, 1), False),
        ({10: 500, 100: 500}, 100, (0, 1), False),
        ({10: 500, 100: 5}, 100, (0, 1), True),
        ({10: 500, 100: math.inf}, None, (0, 1), False),
        ({10: math.inf, 100: 5}, None, (0, 1), True),
        ({10: None, 100: 5}, 10, (0, 1), True),
    ],
    ids=[
        *("stopped", "no value", "diverged", "diverged late", "stale", "last partly NaN"),
        *("inf", "early inf", "early NaN"),
    ],
)
def test_an_unhealthy_run_is_flagged(points, skipped_at, flags, has_score):
    unhealthy = run_frame("bad", points, algo="a", seed=9)
    unhealthy["_nonfinite/return"] = np.where(unhealthy.step == skipped_at, 3, 0)
    healthy = [run_frame(f"{a}{n}", RAMP, algo=a, seed=n) for a in "ab" for n in range(4)]
    with pytest.warns(UserWarning, match="'bad'"):
        table = compare(unhealthy, *healthy, baseline="b", threshold=3)
    row = table.loc["a"]
    assert (row.runs, row.incomplete, row.nonfinite) == (5, *flags)
    assert set(row[[*SCORES, "p_better", "steps_to_threshold"]].notna()) == {has_score}
    assert table.loc["b"].notna().all()


@pytest.mark.parametrize(
    ("steps", "options", "incomplete"),
    [
        (range(1, 11), {"last": 1}, 1),
        (range(1, 93), {}, 1),
        (range(10, 91, 10), {"last": 0.5}, 1),
        (range(1, 99), {}, 0),
        (range(1, 100, 15), {}, 0),
        (range(1, 51), {"until": 50}, 0),
    ],
    ids=["a tenth", "92%", "one point short", "98%", "no point due", "reaches until"],
)
def test_a_run_that_stopped_within_the_scored_steps_is_flagged(steps, options, incomplete):
    short = run_frame("short", dict.fromkeys(steps, 7), algo="a")
    with pytest.warns(UserWarning, match="'short'") if incomplete else contextlib.nullcontext():
        table = compare(short, run_frame("whole", RAMP, algo="b"), **options)
    assert (table.iqm["a"], table.incomplete.tolist()) == (7, [incomplete, 0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*had non-finite")
def test_runs_that_all_diverged_are_not_scored_by_their_healthy_stretch(tmp_path):
    metrics = jm.Metrics({"loss": jm.Summary(), "window": jm.Window(3), "ema": jm.Ema(0.5)})
    with jm.Reporter([jm.writers.Jsonl(tmp_path)]) as reporter:
        for step, loss in enumerate([2.0, 1.0, math.nan, math.nan], 1):
            values = dict.fromkeys(["loss", "window", "ema"], loss)
            metrics = reporter.report(metrics.update(values), step)
    for key in ("window", "ema"):
        row = jm.compare(tmp_path, key, by="run").iloc[0]
        assert (math.isnan(row.iqm), row.nonfinite) == (True, 1)
    row = jm.compare(tmp_path, "loss/mean", by="run").iloc[0]
    assert (math.isnan(row.iqm), row.incomplete, row.nonfinite) == (True, 1, 1)


@pytest.mark.parametrize(
    ("score", "iqm", "effect"),
    [("last", math.nan, "A row has no score"), ("best", 70, "scored on the steps that they")],
)
def test_the_warning_of_a_killed_run_says_what_became_of_it(score, iqm, effect):
    killed = run_frame("killed", {step: step for step in range(1, 41)}, algo="a", seed=0)
    runs = killed, run_frame("whole", RAMP, algo="a", seed=1)
    with pytest.warns(UserWarning, match=f"'killed'.*{effect}.* until=40 "):
        np.testing.assert_equal(compare(*runs, score=score).iqm["a"], iqm)
    assert compare(*runs, score=score, until=40).incomplete["a"] == 0


def test_gaps_in_a_benchmark_warn():
    runs = score_frame({"a": np.ones((2, 2)), "b": np.ones((2, 1))})
    with pytest.warns(UserWarning, match="'b' has no run of the task 1"):
        table = compare(runs, task="env")
    assert (table.iqm.isna().tolist(), table.incomplete.tolist()) == ([False, True], [0, 1])
    with pytest.warns(UserWarning, match="only one run of the task 1, so it has no interval"):
        assert compare(runs.iloc[:3], task="env").low.isna().all()
    with pytest.warns(UserWarning, match="in steps 901 to 1,000"):
        assert compare(runs.iloc[4:], until=1000).incomplete["b"] == 2


def test_own_configs_must_match_and_the_jobs_should(tmp_path):
    for seed, lr in enumerate([0.1, 0.2]):
        job = {"algo": "a", "host": f"node{seed}"}
        log(tmp_path, {1: seed}, config=job, run_config={"lr": lr, "seed": seed})
        log(tmp_path, {1: seed}, config=job, run_config={"lr": 0.3, "seed": seed})
    for runs in (tmp_path, jm.read_runs(tmp_path)):
        with pytest.raises(ValueError, match=r"differ in 'lr' \(0.1, 0.2\).*Add 'lr' to by"):
            jm.compare(runs, "return", by="algo")
        with pytest.warns(UserWarning, match="'lr=0.3' are pooled.*differ in 'host'"):
            table = jm.compare(runs, "return", by="lr", baseline=np.float32(0.3).item())
        assert table.runs.to_dict() == {0.1: 1, 0.2: 1, 0.3: 2}
        assert table.p_better.tolist() == [0.25, 0.75, 0.5]


def test_a_seed_that_occurs_twice_names_what_differs(tmp_path):
    for gamma, seed in itertools.product([0.9, 0.99], range(3)):
        config = {"lr": 0.1, "gamma": gamma, "seed": seed}
        log(tmp_path / f"job{gamma}{seed}", {1: seed}, config=config)
    for runs in (tmp_path, jm.read_runs(tmp_path)):
        with pytest.raises(ValueError, match=r"seed=0 twice.*They differ in 'gamma'"):
            jm.compare(runs, "return", by="lr")
        assert jm.compare(runs, "return", by=["lr", "gamma"]).runs.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["seed", "SEED", "Seed"])
def test_seeds_in_any_case_of_jobs_and_of_lanes(tmp_path, name):
    for seed in range(2):
        log(tmp_path / "own", {1: seed}, run_config={"LR": 1, name: seed})
        log(tmp_path / f"jobs/{seed}", {1: seed}, config={"LR": 1, name: seed})
        for lane in range(2):
            log(tmp_path / f"lanes/{seed}", {1: lane}, run=lane, config={"LR": 1, name: seed})
    for folder, count in {"own": 2, "jobs": 2, "lanes": 4}.items():
        for runs in (tmp_path / folder, jm.read_runs(tmp_path / folder)):
            assert jm.compare(runs, "return", by="LR").runs.tolist() == [count]


def test_runs_with_other_names(tmp_path):
    for name in ("ppo", "dqn"):
        log(tmp_path, {1: len(name)}, run=name, run_config={"opt/lr": 0.1, "seed": 0})
    log(tmp_path, {1: 0}, run="train", key="loss", run_config={"opt/lr": 0.1, "seed": 0})
    with pytest.raises(ValueError, match=r"seed=0 twice.*Only their names differ. Add 'run' to by"):
        jm.compare(tmp_path, "return", by="opt/lr")
    with pytest.warns(UserWarning, match="No run of 'train"):
        table = jm.compare(tmp_path, "return", by=["run", "opt/lr"], baseline=("dqn", 0.1))
    assert table.index.tolist() == [("dqn", 0.1), ("ppo", 0.1), ("train", 0.1)]


def test_runs_without_a_seed_are_pooled_only_if_numbered(tmp_path):
    for run, seed in {
        "train": {},
        "eval": {},
        "trial9": {},
        "trial10": {},
        "trial9f86d081": {},
        "a": {"seed": 0},
    }.items():
        log(tmp_path, {1: 1}, run=run, config={"lr": 0.1}, run_config=seed)
    runs = jm.read_runs(tmp_path)
    assert compare(runs[runs.run.str.startswith("trial")], by="lr").runs.tolist() == [3]
    for other in ("train", "a,seed=0"):
        with pytest.raises(ValueError, match=f"'{other}'.* has no seed.*Add 'run' to by"):
            compare(runs[runs.run.isin(["eval", other])], by="lr")


def test_a_baseline_without_a_config_gets_its_own_row(tmp_path):
    log(tmp_path, {10: 5}, run_config={"lr": 0.1})
    log(tmp_path, {10: 5}, key="compile_seconds")
    for seed in (1, 2):
        (tmp_path / f"sb3_seed{seed}.csv").write_text(f"step,return\n10,{seed}\n")
    for runs in (tmp_path, jm.read_runs(tmp_path)):
        with pytest.warns(UserWarning, match="1 run.* other keys than 'return' are left out"):
            table = jm.compare(runs, "return", by="lr", baseline="sb3")
        assert table.iqm.to_dict() == {0.1: 5, "sb3": 1.5}


def test_configs_that_are_lists_or_none(tmp_path):
    for seed, config in enumerate([[64, 64], [64, 64], [32], None]):
        log(tmp_path / f"job{seed}", {1: seed}, config={"layers": config, "seed": seed})
    for runs in (tmp_path, jm.read_runs(tmp_path)):
        table = jm.compare(runs, "return", by="layers", baseline=(32,))
        assert table.iqm.to_dict() == {(32,): 2, (64, 64): 0.5, None: 3}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"by": "alog"}, KeyError, "Did you mean 'algo'"),
        ({"by": []}, ValueError, "by is empty"),
        ({"task": "algo"}, ValueError, "both the task and in by"),
        ({"task": None}, ValueError, "differ in 'env'"),
        ({"last": 10}, ValueError, "share of the steps"),
        ({"interval": "bca"}, ValueError, "'calibrated' or 'percentile'"),
        ({"lower_is_better": "no"}, ValueError, "a bool or None"),
        ({"score": "max"}, ValueError, "'last' or 'best'"),
        ({"baseline": "c"}, KeyError, "not one of the rows: 'a'"),
        ({"normalize": {0: (0, 1)}}, KeyError, "for the task 1"),
        ({"normalize": (1, 1)}, ValueError, "two different finite scores"),
        ({"threshold": math.nan}, ValueError, "finite number"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        compare(score_frame({"a": np.ones((2, 2))}), **{"task": "env"} | options)


def test_bad_frames():
    runs = run_frame("r", RAMP, algo="a")
    with pytest.raises(KeyError, match="Did you mean 'return'"):
        jm.compare(runs, "retrun", by="algo")
    with pytest.raises(ValueError, match="two rows for the run 'r' at step 1"):
        compare(runs, runs)
    with pytest.raises(ValueError, match="no column 'step'"):
        compare(runs.drop(columns="step"))
    with pytest.raises(ValueError, match="no runs"):
        compare(runs.iloc[:0])
    with pytest.raises(ValueError, match="'r' has no config entry 'env'"):
        compare(runs, run_frame("s", RAMP, algo="a", env="pong"), task="env")
