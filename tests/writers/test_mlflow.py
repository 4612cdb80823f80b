import contextlib
import json
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pytest
from PIL import Image

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Mlflow
from tests.writers.samples import INF, NAN, VIDEO, every_kind, frames_of, write_all
from tests.writers.stored import mlflow_client, mlflow_curves, mlflow_runs, mlflow_uri

pytestmark = pytest.mark.end_to_end


@pytest.fixture
def store(tmp_path, monkeypatch):
    folder = tmp_path / "store"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_uri(folder))
    return folder


def artifacts(store, tmp_path):
    (run,) = mlflow_runs(store).values()
    return Path(mlflow_client(store).download_artifacts(run.info.run_id, "", str(tmp_path)))


def test_seeds_are_runs_that_end_on_close(store):
    writer = Mlflow(experiment="cartpole", name="ppo")
    write_all(writer, [Record(10, {"a": seed}, run=seed) for seed in (0, 1)])
    experiment = mlflow_client(store).get_experiment_by_name("cartpole")
    assert len(mlflow_runs(store)) == 2
    for seed in (0, 1):
        run = mlflow_runs(store)[f"ppo/seed_{seed}"]
        assert (run.info.status, run.info.experiment_id) == ("FINISHED", experiment.experiment_id)
        assert mlflow_curves(store, run) == {"a": [(10, seed)]}


def test_users_run_stays_open_and_is_the_seeds_parent(store):
    with mlflow.start_run(run_name="mine") as mine:
        for step, writer in enumerate([Mlflow(), Mlflow(run=mine), Mlflow(run=mine.info.run_id)]):
            write_all(writer, [Record(step, {"a": 1})])
        write_all(Mlflow(), [Record(5, {"a": 2}, run=0)])
        runs = mlflow_runs(store)
    assert {name: run.info.status for name, run in runs.items()} == {
        "mine": "RUNNING",
        "seed_0": "FINISHED",
    }
    assert mlflow_curves(store, mine) == {"a": [(0, 1), (1, 1), (2, 1)]}
    assert runs["seed_0"].data.tags["mlflow.parentRunId"] == mine.info.run_id


def test_experiment_from_the_environment(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "chosen")
    write_all(Mlflow(name="run"), [Record(1, {"a": 1})])
    experiment = mlflow_client(store).get_experiment(mlflow_runs(store)["run"].info.experiment_id)
    assert experiment.name == "chosen"


def test_more_metrics_than_one_batch_takes(store):
    write_all(Mlflow(), [Record(1, {"a": np.arange(1001)})])
    (run,) = mlflow_runs(store).values()
    assert run.data.metrics == {f"a/{number}": number for number in range(1001)}


def test_refused_keys_get_distinct_likenesses(store):
    keys = ["a@max", "a#max", "x" * 300, "x" * 301, "ü" * 200, ".", "..", "a/./b", "..c", "end\n"]
    write_all(Mlflow(), [Record(1, {key: number for number, key in enumerate(keys)})])
    (run,) = mlflow_runs(store).values()
    names = {number: name for name, number in run.data.metrics.items()}
    assert sorted(names) == list(range(len(keys)))
    assert names[0].startswith("a_max-")


def test_what_is_not_a_curve_becomes_an_artifact(store, tmp_path):
    raw = Record(20, {"raw": [1, NAN, 3, INF]}, kinds={"raw": "histogram"})
    write_all(Mlflow(), [every_kind(), raw])
    folder = artifacts(store, tmp_path)
    histogram = json.loads((folder / "histograms/sizes/10.json").read_text())
    assert histogram == {"counts": [1, 2, 3, 0], "edges": [0, 1, 2]}
    assert sum(json.loads((folder / "histograms/raw/20.json").read_text())["counts"]) == 2
    assert json.loads((folder / "series/recent/10.json").read_text()) == [None, 4, 5]
    assert (folder / "texts/note/10.txt").read_text() == "Infinity"
    assert len(list(folder.glob("images/visits+step+10+*.png"))) == 1


def test_pixels_come_back_unchanged_under_any_key(store, tmp_path):
    frame = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    write_all(Mlflow(), [Record(1, {"../größe@" * 30: frame})])
    (path,) = artifacts(store, tmp_path).glob("images/*.png")
    np.testing.assert_array_equal(Image.open(path), frame)


def test_bad_run_fails_at_once(store):
    with pytest.raises(TypeError, match="MLflow run or its id"):
        Mlflow(run=3)
    with pytest.raises(mlflow.MlflowException, match="not found"):
        Mlflow(run="0" * 32)


@pytest.mark.parametrize(("error", "status"), [(KeyError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_runs_end_as_the_job_did_and_the_users_is_left_alone(store, error, status):
    with mlflow.start_run(run_name="mine"):
        with contextlib.suppress(error), jm.Reporter([Mlflow()]) as reporter:
            reporter.write({"a": 1}, 1)
            reporter.write({"a": 1}, 1, run=0)
            reporter.flush()
            raise error
        statuses = {name: run.info.status for name, run in mlflow_runs(store).items()}
    assert statuses == {"mine": "RUNNING", "seed_0": status}


def test_resumed_run_continues_its_children(store):
    client = mlflow_client(store)
    parent = client.create_run("0", run_name="parent").info.run_id
    client.create_run("0", run_name="seed_0", tags={"mlflow.parentRunId": parent})  # has no mark
    for steps in ((1, 2), (3, 4)):
        records = [Record(step, {"a": seed}, run=seed) for step in steps for seed in (0, 1)]
        write_all(Mlflow(run=parent), records)
    assert len(client.search_runs(["0"])) == 3
    for seed in (0, 1):
        curves = mlflow_curves(store, mlflow_runs(store)[f"seed_{seed}"])
        assert curves == {"a": [(step, seed) for step in (1, 2, 3, 4)]}
    write_all(Mlflow(run=parent), [Record(5, {"a": 1}, run="seed_1")])
    assert len(client.search_runs(["0"])) == 4


def test_each_lane_has_its_parameters_and_a_restart_keeps_old_and_new(store):
    parent = mlflow_client(store).create_run("0").info.run_id

    def train(**job):
        lanes = [{"lr": lr} for lr in (0.1, 3e-4)]
        write_all(Mlflow(run=parent), [Record(1, {}, config=job, run_config=x) for x in lanes])

    train(gamma=0.99, layers=[8, 8])
    train(gamma=float(np.float32(0.99)), layers=[8, 8])
    for gamma in (0.9, 0.99):
        with pytest.warns(UserWarning, match=f"gamma was .* and is {gamma}"):
            train(gamma=gamma)
    for lr in ("0.1", "0.0003"):
        assert mlflow_runs(store)[f"lr={lr}"].data.params == {
            "lr": lr,
            "layers": "[8, 8]",
            "gamma": "0.99",
            "gamma.changed_1": "0.9",
            "gamma.changed_2": "0.99",
        }


def test_video_and_confusion_matrix_are_artifacts(store, tmp_path):
    results = {"eval/rollout": VIDEO, "confusion": np.eye(2, dtype=int)}
    write_all(Mlflow(), [Record(7, results, kinds={"confusion": "confusion"})])
    folder = artifacts(store, tmp_path)
    frames, _ = frames_of((folder / "videos/eval/rollout/7.gif").read_bytes())
    np.testing.assert_array_equal(frames, VIDEO)
    assert len(list(folder.glob("images/confusion+step+7+*.png"))) == 1


def test_the_run_that_mlflow_run_names_is_used_and_left_open(store, monkeypatch):
    launched = mlflow_client(store).create_run("0", run_name="launched")
    monkeypatch.setenv("MLFLOW_RUN_ID", launched.info.run_id)
    write_all(Mlflow(), [Record(1, {"a": 1}), Record(1, {"a": 2}, run=0)])
    runs = mlflow_runs(store)
    assert runs.keys() == {"launched", "seed_0"}
    assert (runs["launched"].data.metrics, runs["launched"].info.status) == ({"a": 1}, "RUNNING")
    assert runs["seed_0"].data.tags["mlflow.parentRunId"] == launched.info.run_id
    other = store.with_name("other")  # which has no run of that id
    write_all(Mlflow(tracking_uri=mlflow_uri(other)), [Record(1, {"a": 3})])
    assert mlflow_curves(other) == {"a": [(1, 3)]}


def test_another_job_creates_the_experiment_first(store, monkeypatch):
    create = mlflow.MlflowClient.create_experiment

    def after_a_rival(client, name):
        create(client, name)
        return create(client, name)

    monkeypatch.setattr(mlflow.MlflowClient, "create_experiment", after_a_rival)
    write_all(Mlflow(experiment="shared"), [Record(1, {"a": 1})])
    (run,) = mlflow_runs(store).values()
    assert mlflow_client(store).get_experiment(run.info.experiment_id).name == "shared"


def test_jobs_that_start_together_on_a_new_store_all_log(tmp_path):
    program = """
import jaxmetrics as jm, mlflow.store.tracking.sqlalchemy_store
writer = jm.writers.Mlflow(experiment="shared", tracking_uri="sqlite:///mlflow.db")
print(flush=True)
writer.write(jm.Record(1, {"a": 1}, run=input()))
writer.close()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    jobs = {name: subprocess.Popen([sys.executable, "-c", program], **pipes) for name in "ab"}
    for job in jobs.values():
        job.stdout.readline()
    for name, job in jobs.items():
        job.stdin.write(name.encode())
        job.stdin.close()
    for job in jobs.values():
        with job:
            assert job.wait() == 0
    found = {name: run.data.metrics for name, run in mlflow_runs(tmp_path).items()}
    assert found == {"a": {"a": 1}, "b": {"a": 1}}


@pytest.mark.parametrize(("failing", "records"), [("metrics", 2), ("params", 2), ("params", 1)])
def test_parameters_that_could_not_be_sent_are_sent_later(store, monkeypatch, failing, records):
    log_batch, failures = mlflow.MlflowClient.log_batch, [ConnectionError()]

    def failing_once(client, run, **batch):
        if failing in batch and failures:
            raise failures.pop()
        return log_batch(client, run, **batch)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", failing_once)
    writer, record = Mlflow(), Record(1, {"a": 1}, config={"lr": 0.1})
    with pytest.raises(ConnectionError):
        writer.write(record)
    write_all(writer, [record] * (records - 1))
    (run,) = mlflow_runs(store).values()
    assert (run.data.params, run.info.status) == ({"lr": "0.1"}, "FINISHED")


def test_any_config_name_and_run_name_is_accepted(store):
    rng, pieces = np.random.default_rng(0), ["/", "/", ".", "a", "ü", "@", " ", "x" * 120]
    names = {"".join(rng.choice(pieces, rng.integers(1, 7))) for _ in range(300)}
    config = dict.fromkeys(names | {"/data/path", "a//b", "x" * 251}, 1)
    write_all(Mlflow(name="n" * 300), [Record(1, {"a": 1}, config=config)])
    ((name, run),) = mlflow_runs(store).items()
    assert (len(name), len(run.data.params)) == (250, len(config))


def test_what_mlflow_is_set_to_applies_only_to_its_own_store(store, monkeypatch):
    other = store.with_name("other")
    assert mlflow_client(other).create_experiment("a stranger's") == "1"
    mlflow_client(other).rename_experiment("0", "renamed")
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # so that it is undone
    assert mlflow.set_experiment("mine").experiment_id == "1"
    with mlflow.start_run() as active:
        write_all(Mlflow(tracking_uri=mlflow_uri(other)), [Record(1, {"a": 1})])
        write_all(Mlflow(tracking_uri="sqlite:///store/mlflow.db"), [Record(1, {"a": 2})])
    write_all(Mlflow(name="later"), [Record(1, {"a": 3})])
    (run,) = mlflow_runs(other).values()
    assert (run.info.experiment_id, run.data.metrics) == ("0", {"a": 1})
    assert mlflow_curves(store, active) == {"a": [(1, 2)]}
    assert mlflow_runs(store)["later"].info.experiment_id == "1"


def test_the_default_experiment_is_the_one_that_mlflow_would_choose(store, monkeypatch):
    from mlflow.tracking.default_experiment.registry import (
        DatabricksNotebookExperimentProvider as Notebook,
    )

    own = mlflow_client(store).create_experiment("/Users/me/notebook")
    monkeypatch.setattr(Notebook, "in_context", lambda self: True)
    monkeypatch.setattr(Notebook, "get_experiment_id", lambda self: own)
    write_all(Mlflow(name="ours"), [Record(1, {"a": 1})])
    with mlflow.start_run(run_name="theirs"):
        assert [run.info.experiment_id for run in mlflow_runs(store).values()] == [own, own]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_that_holds_a_secret_is_resumed_without_repeating_it(store):
    client = mlflow_client(store)
    parent = client.create_run("0", run_name="parent").info.run_id
    tags = {"mlflow.parentRunId": parent, "jaxmetrics.run": "made from the secret"}
    child = client.create_run("0", run_name="api_key=hunter22,lr=0.1", tags=tags)
    client.log_param(child.info.run_id, "api_key", "hunter22")
    with jm.Reporter([Mlflow(run=parent)]) as reporter:
        reporter.write({"a": 1}, 5, config={"api_key": "hunter22", "lr": 0.1})
    assert mlflow_curves(store, child) == {"a": [(5, 1)]}
    assert client.get_run(child.info.run_id).data.params.keys() == {"api_key", "lr"}


def test_a_writer_that_is_used_again_starts_a_run_of_its_own(store):
    writer = Mlflow()
    with jm.Reporter([writer]) as reporter:
        reporter.write({"a": 1}, 1)
    with contextlib.suppress(KeyError), jm.Reporter([writer]) as reporter:
        reporter.write({"a": 2}, 1)
        raise KeyError
    runs = mlflow_client(store).search_runs(["0"])
    assert {run.data.metrics["a"]: run.info.status for run in runs} == {1: "FINISHED", 2: "FAILED"}
