import argparse
import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
import wandb
from PIL import Image

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Wandb
from tests.writers.samples import INF, NAN, VIDEO, every_kind, frames_of, write_all
from tests.writers.stored import wandb_runs

pytestmark = pytest.mark.end_to_end

FRAME = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    fine = {"kinds": {"fine": "histogram"}, "edges": {"fine": tuple(range(1202))}}
    records = [
        every_kind(),
        Record(20, {"fine": np.ones(1203, int), "frame": FRAME}, **fine),
        Record(5, {"loss": 0.5, "step": 1, "step_": 2, "_step": 3, "a*": 4, "a%2A": 5, "a%": 6}),
        Record(30, {"raw": [1, NAN, 3, INF]}, kinds={"raw": "histogram"}),
        Record(40, {"rollout": VIDEO}),
        Record(50, {"p" * 300: FRAME, "p" * 301: FRAME, "v" * 300: VIDEO, "n" * 300: 1}),
    ]
    write_all(Wandb(dir=folder, project="tests", name="own", config={"lr": 0.1}), records)
    return wandb_runs(folder)["own"]


def test_own_run_gets_the_options_and_is_finished(run):
    assert run.info.project == "tests"
    assert {item.key: item.value_json for item in run.info.config.update}["lr"] == "0.1"
    assert len(run.exits) == 1


def test_numbers_are_exact_and_texts_kept(run):
    curves = run.curves()
    assert curves["loss"] == [(10, 0.1), (5, 0.5)]
    assert curves["episode/count"] == [(10, 2**53 + 1)]
    assert curves["note"] == [(10, "Infinity")]


def test_keys_that_wandb_would_misread_are_renamed(run):
    names = ["step_", "step__", "_step_", "a%2A", "a%252A", "a%"]
    assert [run.curves()[name] for name in names] == [[(5, value)] for value in range(1, 7)]


def test_histograms(run):
    ((_, sizes),), ((_, fine),), ((_, raw),) = (run.curves()[k] for k in ("sizes", "fine", "raw"))
    assert sizes == {"_type": "histogram", "values": [1, 2, 3], "bins": [-1, 0, 1, 2]}
    assert fine["values"] == [3] * 401
    assert fine["bins"] == list(range(-1, 1203, 3))
    assert sum(raw["values"]) == 2


def test_pictures(run):
    ((_, frame),), ((_, visits),) = run.curves()["frame"], run.curves()["visits"]
    np.testing.assert_array_equal(Image.open(run.files / frame["path"]), FRAME)
    assert visits["caption"] == "0 to 50"


def test_keys_too_long_for_a_file_are_shortened_for_pictures_and_videos(run):
    (row,) = [row for row in run.rows if row["step"] == 50]
    files = [value["path"] for value in row.values() if isinstance(value, dict) and "path" in value]
    assert [(run.files / path).is_file() for path in files] == [True] * 3
    assert row["n" * 300] == 1


def test_a_group_too_long_for_the_server_is_shortened(tmp_path):
    for name in ("n" * 128, "n" * 129):
        write_all(Wandb(dir=tmp_path, name=name), [Record(1, {"a": 1}, run=0)])
    groups = {run.info.run_group for run in wandb_runs(tmp_path).values()}
    assert "n" * 128 in groups and list(map(len, groups)) == [128, 128]


def test_seeds_are_runs_of_one_group_even_with_a_fixed_id(tmp_path):
    records = [Record(step, {"a": step + seed}, run=seed) for step in (10, 20) for seed in (0, 1)]
    write_all(Wandb(dir=tmp_path, name="ppo", id="fixed"), records)
    first, second = (wandb_runs(tmp_path)[f"ppo/seed_{seed}"] for seed in (0, 1))
    assert first.curves() == {"a": [(10, 10), (20, 20)]}
    assert second.curves() == {"a": [(10, 11), (20, 21)]}
    assert first.info.run_group == second.info.run_group == "ppo"
    assert first.info.run_id != second.info.run_id


def test_users_run_stays_open_and_theirs(tmp_path):
    with (
        wandb.init(dir=tmp_path, project="tests", name="mine") as mine,
        pytest.warns(UserWarning, match="drops a row of yours"),
    ):
        write_all(Wandb(run=mine), [Record(10, {"a": 1}), Record(10, {"a": 2}, run="eval")])
        write_all(Wandb(), [Record(20, {"a": 3})])
        assert wandb.run is mine
        mine.log({"theirs": 4})
    runs = wandb_runs(tmp_path)
    assert runs["mine"].curves() == {"a": [(10, 1), (20, 3)]}
    assert runs["mine"].rows[-1]["theirs"] == 4
    assert runs["mine/eval"].curves() == {"a": [(10, 2)]}
    assert runs["mine/eval"].info.project == "tests"


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="projekt"):
        Wandb(projekt="tests")
    with pytest.raises(TypeError, match="pass name="):
        Wandb(run="my run")


def test_video(run):
    ((_, video),) = run.curves()["rollout"]
    assert video["_type"] == "video-file"
    np.testing.assert_array_equal(frames_of((run.files / video["path"]).read_bytes())[0], VIDEO)


def test_crash_is_told_and_its_lanes_are_resumed_with_their_own_configs(tmp_path):
    def train(error):
        writer = Wandb(dir=tmp_path, resume="auto")
        with contextlib.suppress(error or ()), jm.Reporter([writer], config={"gamma": 0.9}) as log:
            for lr in (0.1, 0.2):
                log.write({"a": 1}, 1, config={"lr": lr})
            log.flush()
            if error:
                raise error
        runs = wandb_runs(tmp_path)
        for path in tmp_path.glob("wandb/offline-run-*/*.wandb"):
            path.unlink()
        assert {name: (run.config["lr"], run.config["gamma"]) for name, run in runs.items()} == {
            "lr=0.1": (0.1, 0.9),
            "lr=0.2": (0.2, 0.9),
        }
        codes = [run.exits[0].exit_code for run in runs.values()]
        return {name: run.info.run_id for name, run in runs.items()}, codes

    (ids, failed), (again, killed), (last, finished) = map(
        train, [KeyError, KeyboardInterrupt, None]
    )
    assert (failed, killed, finished) == ([1, 1], [255, 255], [0, 0])
    assert ids == again == last
    assert len(set(ids.values())) == 2
    assert not (tmp_path / "wandb/wandb-resume.json").exists()


def test_seeds_inherit_from_the_users_run_which_keeps_its_resume_file_and_old_config(tmp_path):
    options = {"tags": ["a", "b"], "job_type": "train", "config": {"lr": 1}, "resume": "auto"}
    with wandb.init(dir=tmp_path, name="mine", **options) as mine:
        records = [Record(1, {"a": 1}, run=run, config={"lr": 2}) for run in (0, None)]
        with pytest.warns(UserWarning) as caught:
            write_all(Wandb(run=mine), records)
        assert json.loads((tmp_path / "wandb/wandb-resume.json").read_text())["run_id"] == mine.id
    assert any("lr was 1 and is 2" in str(warning.message) for warning in caught)
    runs = wandb_runs(tmp_path)
    seed = runs["mine/seed_0"].info
    assert (list(seed.tags), seed.job_type) == (["a", "b"], "train")
    assert (runs["mine"].config["lr"], runs["mine"].config["earlier_values"]) == (2, [{"lr": 1}])


def test_no_secret_of_the_options_or_of_the_users_run_is_passed_on(tmp_path):
    config = argparse.Namespace(lr=1, hub={"hf_token": "hunter22"})
    write_all(Wandb(dir=tmp_path, name="own", config=config), [Record(1, {"a": 1})])
    with (
        wandb.init(dir=tmp_path, name="mine", config={"api_key": "hunter22"}) as mine,
        pytest.warns(UserWarning) as caught,
        jm.Reporter([Wandb(run=mine)], config={"api_key": "hunter22"}) as reporter,
    ):
        reporter.write({"a": 1}, 1, run=0)
        reporter.write({"a": 1}, 1)
    assert not any("hunter22" in str(each.message) for each in caught)
    runs = wandb_runs(tmp_path)
    assert "earlier_values" not in runs["mine"].config
    for name in ("own", "mine/seed_0"):
        assert "REDACTED" in str(runs[name].info) and "hunter22" not in str(runs[name].info)


UNCLOSED = """
import sys
import jaxmetrics as jm

reporter = jm.Reporter([jm.writers.Wandb(dir=".")])
for step in range(100):
    for seed in (0, 1):
        reporter.write({"a": seed}, step, run=seed)
if len(sys.argv) > 1:
    raise KeyError
"""


@pytest.mark.parametrize("crash", [[], ["crash"]])
def test_seeds_of_an_unclosed_reporter_under_a_sweep_agent(tmp_path, monkeypatch, crash):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # this process's, if it has run W&B
    child = subprocess.run([sys.executable, "-c", UNCLOSED, *crash], capture_output=True, text=True)
    assert child.returncode == child.stderr.count("Traceback") == len(crash), child.stderr
    runs = [wandb_runs(tmp_path)[f"seed_{seed}"] for seed in (0, 1)]
    for seed, run in enumerate(runs):
        assert run.curves() == {"a": [(step, seed) for step in range(100)]}
        assert (run.info.sweep_id, run.exits[0].exit_code) == ("sweep", len(crash))
    assert runs[0].info.run_id == "trial" != runs[1].info.run_id
