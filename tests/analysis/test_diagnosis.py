import io
import json

import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from jaxmetrics.analysis.status.watching import Watcher

GREW = "block/output grew 20 times in layer 5 by step 42, while the other layers did not"


def results_at(step, grows_at=40):
    sizes = np.ones(8)
    sizes[5] = 20 if step >= grows_at else 1
    return {"loss": 47.0 if step >= 60 else 3.0, "block/output/rms": sizes}


def test_the_console_status_and_the_call_agree(tmp_path):
    printed, problems = io.StringIO(), []
    watcher = Watcher(tmp_path, "step")
    with jm.Reporter([jm.writers.Jsonl(tmp_path), jm.writers.Console(file=printed)]) as reporter:
        for step in range(80):
            reporter.write(results_at(step), step)
            if step in (20, 41, 42, 79):
                reporter.flush()
                problems.append(watcher.look()[0].problem)
    assert problems == ["", "", GREW, GREW]
    findings = jm.diagnose(tmp_path)
    assert findings[["step", "key", "kind"]].to_numpy().tolist() == [
        [42, "block/output/rms", "grows"],
        [67, "loss", "diverges"],
    ]
    assert findings.layer.tolist() == [5, pd.NA]
    warnings = [line.partition("warning: ")[2] for line in printed.getvalue().splitlines()]
    assert list(filter(None, warnings)) == findings.text.tolist()
    frame = jm.read_runs(tmp_path)
    pd.testing.assert_frame_equal(jm.diagnose(frame), findings)
    assert jm.read_status(frame).problem.tolist() == [GREW]


def test_runs_are_listed_earliest_first(tmp_path):
    with jm.Reporter([jm.writers.Csv(tmp_path)]) as reporter:
        for step in range(50):
            reporter.write(results_at(step), step, run=0)
            reporter.write(results_at(step, 30) | {"x": np.inf if step > 44 else 0}, step, run=1)
            reporter.write(results_at(0), step, run=2)
    assert jm.diagnose(tmp_path)[["run", "step", "kind"]].to_numpy().tolist() == [
        ["seed_1", 32, "grows"],
        ["seed_0", 42, "grows"],
        ["seed_1", 45, "nonfinite"],
    ]
    assert jm.read_status(tmp_path).problem["seed_1"].endswith("; x was non-finite at step 45")
    healthy = jm.diagnose(tmp_path / "seed_2")
    assert healthy.empty
    assert list(healthy) == ["run", "step", "key", "layer", "kind", "text"]


def test_a_log_of_the_hugging_face_trainer(tmp_path):
    history = [{"step": n, "loss": 2.0, "grad_norm": 90 if n == 30 else 1} for n in range(50)]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    text = "grad_norm jumped from about 1 to 90 at step 30, and was back by step 31"
    assert jm.diagnose(tmp_path).text.tolist() == [text]


def test_an_attempt_that_another_tools_job_gave_up_is_no_problem(tmp_path):
    rows = [(step, results_at(step)["loss"]) for step in range(80)]
    rows += [(step, 3.0) for step in range(50, 90)]
    pd.DataFrame(rows, columns=["iteration", "train_loss"]).to_csv(
        tmp_path / "log.csv", index=False
    )
    with pytest.warns(UserWarning, match="goes back"):
        assert jm.diagnose(tmp_path, step="iteration").empty
    assert jm.read_status(tmp_path, step="iteration").problem.tolist() == [""]
