import contextlib
import itertools
import json
import math
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from jaxmetrics.analysis.status.watching import Watcher
from jaxmetrics.results.record import Record
from jaxmetrics.runs.buckets import parts
from jaxmetrics.writers import Csv, Jsonl, TensorBoard
from tests.analysis.sweeps import log
from tests.runs.bucket import bucket  # noqa: F401

COLUMNS = ["state", "step", "steps_per_second", "silent_seconds", "problem"]


def lines(steps, times, **curves):
    return "".join(
        json.dumps({"version": 1, "step": int(step), "time": float(at), "results": results}) + "\n"
        for step, at, *values in zip(steps, times, *curves.values(), strict=True)
        for results in [dict(zip(curves, map(float, values), strict=True))]
    )


def killed_job(folder, gaps, silence):
    """The files of a job that did 100 steps in each gap, and never closed its Reporter."""
    times = time.time() - silence - sum(gaps) + np.cumsum([0, *gaps])
    (folder / "metrics.jsonl").write_text(lines(100 * np.arange(len(times)), times, loss=times))
    outcome = {"version": 1, "state": "open", "time": times[0]}
    (folder / "metrics.outcome.json").write_text(json.dumps(outcome))


def only_row(folder, keys=()):
    status = jm.read_status(folder, keys)
    assert len(status) == 1
    return status.iloc[0]


@pytest.mark.parametrize("writer", [Jsonl, Csv, TensorBoard])
def test_each_way_to_end(tmp_path, writer):
    for name, error in [("a", None), ("b", ZeroDivisionError), ("c", KeyboardInterrupt)]:
        with (
            contextlib.suppress(ZeroDivisionError, KeyboardInterrupt),
            jm.Reporter([writer(tmp_path / name)]) as reporter,
        ):
            reporter.write({"loss": 2.0}, 1)
            reporter.write({"loss": 0.5}, 7)
            if error:
                raise error("it broke\nand why")
    (tmp_path / "dqn.csv").write_text("frames,loss\n3,0.25\n")
    with jm.Reporter([writer(tmp_path / "d")]) as reporter:
        reporter.write({"other": 1.0}, 2)
        reporter.flush()
        status = jm.read_status(tmp_path, ["loss"], step=["step", "frames"]).sort_index()
    assert (status.index.name, list(status)) == ("run", [*COLUMNS, "loss"])
    assert status.index.tolist() == ["a", "b", "c", "d", "dqn"]
    assert status.state.tolist() == ["finished", "failed", "interrupted", "open", "unknown"]
    assert status.step.tolist() == [7, 7, 7, 2, 3]
    np.testing.assert_array_equal(status.loss, [0.5, 0.5, 0.5, np.nan, 0.25])
    assert status.problem.tolist() == ["", "failed with ZeroDivisionError: it broke", "", "", ""]


@pytest.mark.parametrize(
    ("gap", "silence", "state"),
    [(1, 50, "open"), (1, 70, "stalled"), (100, 950, "open"), (100, 1050, "stalled")],
)
def test_a_silent_run_is_stalled(tmp_path, gap, silence, state):
    killed_job(tmp_path, [gap] * 5, silence)
    row = only_row(tmp_path)
    assert (row.state, row.step) == (state, 500)
    assert row.steps_per_second == pytest.approx(100 / gap)
    assert silence - 1e-3 <= row.silent_seconds < silence + 10


def test_the_pace_is_recent_and_leaves_out_restarts_and_bursts(tmp_path):
    killed_job(tmp_path, [1] * 200 + [4] * 60 + [86_400] + [4] * 60, silence=0)
    assert only_row(tmp_path).steps_per_second == pytest.approx(25)
    killed_job(tmp_path, [1e-4, 1e-4, 1e-4, 100] * 10, silence=500)
    row = only_row(tmp_path)
    assert (row.state, row.steps_per_second) == ("open", pytest.approx(4, rel=0.1))


def test_a_resumed_run_is_open_again(tmp_path):
    killed_job(tmp_path, [1] * 5, silence=3600)
    assert only_row(tmp_path).state == "stalled"
    for _ in range(2):
        with jm.Reporter([Jsonl(tmp_path, resume_step=300)]) as reporter:
            reporter.write({"loss": 1.0}, 350)
            reporter.flush()
            assert only_row(tmp_path)[["state", "step"]].tolist() == ["open", 350]
        assert only_row(tmp_path).state == "finished"


@pytest.mark.parametrize("writer", [Jsonl, Csv, TensorBoard])
def test_a_problem_has_the_first_key_and_its_place(tmp_path, writer):
    def step(xs):
        jax.lax.scan(lambda _, x: (None, jm.tap("hidden", x)), None, xs)

    step, metrics = jax.jit(jm.collect(step, locate=True)), jm.Metrics({"hidden": jm.Mean()})
    with jm.Reporter([writer(tmp_path)]) as reporter:
        for number, xs in enumerate([[1, 1, 1], [1, 1, np.nan], [np.nan] * 3]):
            _, metrics = step(metrics, jnp.array(xs, float))
            metrics = reporter.report(metrics, 1000 * number)
    row = only_row(tmp_path, ["hidden"])
    assert row.problem == (
        "hidden was non-finite at step 1,000; first non-finite tap: hidden in call 1 at loop "
        "index [2]"
    )
    assert math.isnan(row.hidden)


@pytest.mark.parametrize("writer", [Jsonl, Csv, TensorBoard])
def test_a_loss_that_turns_nan_is_a_problem(tmp_path, writer):
    with jm.Reporter([writer(tmp_path)]) as reporter:
        for step in range(100):
            reporter.write({"loss": 1.0 if step < 4 else math.nan, "return": step}, step)
    row = only_row(tmp_path, ["loss"])
    assert math.isnan(row.loss) and row.problem == "loss was non-finite at step 4"
    for key, score in {"loss": math.nan, "return": 94.5}.items():
        with pytest.warns(UserWarning, match=r"\('loss' at step 4\)"):
            row = jm.compare(tmp_path, key, by="run").iloc[0]
        np.testing.assert_equal([row.iqm, row.nonfinite], [score, 1])


def test_a_key_that_was_never_finite(tmp_path):
    (tmp_path / "a.csv").write_text("step,loss,lr\n5,nan,1\n")
    row = only_row(tmp_path, ["loss"])
    assert math.isnan(row.loss) and row.problem == "loss was non-finite at step 5"


def test_keys(tmp_path):
    with jm.Reporter([Jsonl(tmp_path)]) as reporter:
        reporter.write({"state": 3, "run": 4, "loss": {"a": 1, "b": 2**53 + 1}}, 1)
    status = jm.read_status(tmp_path, ["state", "run", "loss"])
    assert list(status)[5:] == ["results/state", "results/run", "loss/a", "loss/b"]
    assert status["loss/b"].tolist() == [2**53 + 1]
    with pytest.raises(KeyError, match="Did you mean 'state'"):
        jm.read_status(tmp_path, "stat")


def test_one_bad_run_does_not_hide_the_others(tmp_path):
    for seed in range(4):
        log(tmp_path, {1: seed}, run=seed, config={"lr": 1})
    (tmp_path / "seed_1/metrics.jsonl").write_text("notes\n")
    (tmp_path / "seed_2/metrics.config.json").write_text("notes\n")
    (tmp_path / "seed_3/metrics.jsonl").write_text("")
    status = jm.read_status(tmp_path, ["return"])
    assert [problem[:15] for problem in status.problem] == ["", *["cannot be read:"] * 2, ""]
    assert status.step.isna().tolist() == [False, True, False, True]


def test_a_frame_gives_the_same_but_for_the_state(tmp_path):
    killed_job(tmp_path, [1] * 5, silence=0)
    same = ["step", "steps_per_second", "problem", "loss"]
    of_frame = jm.read_status(jm.read_runs(tmp_path), ["loss"])
    pd.testing.assert_frame_equal(of_frame[same], jm.read_status(tmp_path, ["loss"])[same])
    assert of_frame.state.tolist() == ["unknown"]


@pytest.mark.parametrize("seed", range(3))
def test_a_log_that_grows_by_any_bytes_agrees_with_numpy(tmp_path, seed):
    random = np.random.default_rng(seed)
    steps, loss = np.cumsum(random.integers(1, 9, 60)), random.normal(size=60)
    times, skipped = 1.7e9 + np.cumsum(random.uniform(1, 3, 60)), random.random(60) < 0.05
    text = lines(steps, times, loss=loss, **{"_nonfinite/grad": skipped})
    watcher, first_line = Watcher(tmp_path, "step"), text.index("\n") + 1
    ends = [0, *np.sort(random.integers(2 * first_line + 20, len(text), 12)), len(text)]
    for start, end in itertools.pairwise(ends):
        with (tmp_path / "metrics.jsonl").open("a") as file:
            file.write(text[start:end])
        (row,), last = watcher.look(), text[: end + 1].count("\n") - 1
        assert (row.step, row.values["loss"]) == (steps[last], loss[last])
        speed = (steps[last] - steps[0]) / (times[last] - times[0])
        assert row.steps_per_second == pytest.approx(speed)
        bad = steps[: last + 1][skipped[: last + 1]]
        assert row.problem == (f"grad was non-finite at step {bad[0]}" if bad.size else "")


def test_runs_that_are_replaced_damaged_added_and_deleted(tmp_path):
    def look():
        return {x.run.name: (x.step, x.problem[:14]) for x in watcher.look()}

    watcher = Watcher(tmp_path, "step")
    log(tmp_path / "a", {1: 1, 2: np.inf})
    assert look() == {"a": (2, "return was non")}
    with jm.Reporter([Jsonl(tmp_path / "a", resume_step=1)]) as reporter:
        for step in (2, 3):
            reporter.write({"return": 1.0}, step)
    log(tmp_path / "b", {5: 1})
    assert look() == {"a": (3, ""), "b": (5, "")}
    (tmp_path / "b/metrics.jsonl").write_text("notes\n")
    assert look() == look() == {"a": (3, ""), "b": (5, "cannot be read")}
    (tmp_path / "b/metrics.jsonl").write_text(lines([9], [0], loss=[1]))
    shutil.rmtree(tmp_path / "a")
    assert look() == {"b": (9, "")}


@pytest.mark.parametrize("place", ["tmp_path", pytest.param("bucket", marks=pytest.mark.slow)])
def test_only_what_is_new_is_read(request, monkeypatch, place):
    def counting(*arguments, blocks=parts.blocks):
        for start, data in blocks(*arguments):
            read.append(len(data))
            yield start, data

    def look():
        read.clear()
        (row,) = watcher.look()
        return row.state, row.step

    read, root = [], f"{request.getfixturevalue(place)}/sweep"
    watcher = Watcher(root, "step")
    monkeypatch.setattr(parts, "blocks", counting)
    with jm.Reporter([writer := Jsonl(root)]) as reporter:
        for step in range(300):
            writer.write(Record(step, {"loss": 1 / 3}))
        reporter.flush()
        assert look() == ("open", 299) and sum(read) > 20_000
        assert look() == ("open", 299) and not read
        reporter.write({"loss": 0.5}, 300)
        reporter.flush()
        assert look() == ("open", 300) and sum(read) < 2000
    assert look() == ("finished", 300)


@pytest.mark.parametrize(
    "late", [[500], [400, 500], [500, 1001, 600, 1002], [500, *range(1001, 1100)]]
)
def test_late_evaluations_do_not_change_the_pace(tmp_path, late):
    steps = np.array([*range(1001), *late])
    times = 1.7e9 + np.maximum.accumulate(steps) + 0.25 * (steps < np.maximum.accumulate(steps))
    (tmp_path / "metrics.jsonl").write_text(lines(steps, times, loss=times))
    assert only_row(tmp_path).steps_per_second == pytest.approx(1)


@pytest.mark.parametrize("records", [99, 100, 400])
def test_a_job_that_went_back_has_its_own_pace(tmp_path, records):
    steps = [*range(1001), *range(500, 500 + records)]
    times = 1.7e9 + np.append(np.arange(1001), 1001 + np.arange(records) / 2)
    (tmp_path / "metrics.jsonl").write_text(lines(steps, times, loss=times))
    assert only_row(tmp_path).steps_per_second == pytest.approx(2)


def test_an_evaluation_that_a_restart_repeats_is_not_averaged(tmp_path):
    first, second = (
        lines(steps, steps, loss=steps) + lines([3], [3], score=[score])
        for steps, score in (([1, 2, 3], 100), ([2, 3], 50))
    )
    (tmp_path / "metrics.jsonl").write_text(first + second)
    with pytest.warns(UserWarning, match="goes back"):
        assert jm.read_runs(tmp_path).score.dropna().tolist() == [50]
    assert only_row(tmp_path, ["score"]).score == 50
