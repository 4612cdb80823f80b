"""Jobs in a used folder: reruns, late evaluations, other experiments and early failures."""

import collections
import contextlib
import csv
import io
import itertools
import json
import random

import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets import parts
from jaxmetrics.runs.configs import read_config
from jaxmetrics.runs.outcomes import read_outcome
from tests.runs.test_files import READERS, log, losses, name  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def superseded(writer, url):
    """The points of each key in a run's superseded files."""
    from tensorboard.compat.proto.event_pb2 import Event

    folder, points = storage.locate(url), collections.defaultdict(list)
    for file in (x.file for x in storage.list_entries(folder) if "superseded" in x.file.name):
        data = file.read_bytes()
        if writer == "Jsonl" and file.name.endswith(".jsonl"):
            for line in map(json.loads, data.splitlines()):
                for key, value in line["results"].items():
                    points[key].append((line["step"], value))
        if writer == "Csv" and file.name.endswith(".csv"):
            header = parts.read_log(folder / "metrics.csv").partition(b"\n")[0]
            for row in csv.DictReader(io.StringIO((header + b"\n" + data).decode())):
                for key in filter(row.get, list(row)[4:]):
                    points[key].append((int(row["step"]), float(row[key])))
        while writer == "TensorBoard" and file.name.startswith("events") and data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            for value in event.summary.value:
                points[value.tag].append((event.step, value.simple_value))
    return points


def job(folder, steps, config=None, names=READERS, resume_step=None, run=None, **results):
    made = [getattr(jm.writers, each)(folder, resume_step=resume_step) for each in names]
    with jm.Reporter(made, config=config) as reporter:
        for step in steps:
            reporter.write(results, step, run=run)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(3))
def test_random_jobs_against_a_dict_of_curves(name, tmp_path, seed):  # noqa: F811
    chance, expected, written = random.Random(seed), collections.defaultdict(dict), set()
    url = f"memory://{tmp_path.name}" if seed == 2 else str(tmp_path)
    for number in range(1, 9):
        first, records = chance.randrange(12), []
        resume_step = chance.choice([None, None, first - number % 2])
        resume_step = None if resume_step in {x for x, _ in written} else resume_step
        written.add((resume_step, number))  # a process resumes from each checkpoint once
        for curve in expected.values():
            for step in [x for x in curve if resume_step is not None and x > resume_step]:
                del curve[step]
        for step in range(first, first + chance.randrange(1, 8)):
            keys = chance.sample(["a", "a1", "b/x", "b/y"], chance.randrange(1, 4))
            records.append(Record(step, dict.fromkeys(keys, number)))
            for key in keys:
                expected[key] = {x: n for x, n in expected[key].items() if x < step}
                expected[key][step] = number
                written.add(((key, step), number))
        log(name, url, records, resume_step=resume_step)
    copy = tmp_path / "copy"
    for entry in storage.list_entries(storage.locate(url)):
        storage.replace(copy / entry.file.name, [entry.file.read_bytes()])
    assert {key: x for key, x in READERS[name](copy).items() if x} == {
        key: sorted(x.items()) for key, x in expected.items() if x
    }
    stored = [*READERS[name](copy).items(), *superseded(name, url).items()]
    found = [((key, step), n) for key, points in stored for step, n in points]
    assert sorted(found) == sorted(each for each in written if isinstance(each[0], tuple))


@pytest.mark.parametrize("resume_step", [None, 0])
def test_second_attempt_stands_alone(tmp_path, resume_step):
    job(tmp_path, range(5), {"lr": 1}, loss=np.nan, each=np.ones(3), note="a,\n'b")
    job(tmp_path, range(2), {"lr": 1}, resume_step=resume_step, loss=2, each=np.zeros(2), note="c")
    found = jm.read_run(tmp_path)
    assert sorted(found) == ["each", "loss", "note"]
    assert all(steps.tolist() == [0, 1] for steps, _ in found.values())
    points = [(0, 0), (1, 0)]
    for read in (READERS["Csv"], READERS["TensorBoard"]):
        found = {key: x for key, x in read(tmp_path).items() if x and key != "note"}
        assert found == {"loss": [(0, 2), (1, 2)], "each/0": points, "each/1": points}


def test_rerun_that_is_nan_shows_none_of_the_earlier_values(tmp_path):
    job(tmp_path, range(3), loss=1)
    job(tmp_path, range(2), loss=np.nan)
    assert list(jm.read_run(tmp_path)) == ["_nonfinite/loss"]


def test_rerun_replaces_the_place_of_a_nan_and_the_copies_for_other_axes(name, tmp_path):  # noqa: F811
    place = {"_nonfinite/h": 1, "_first_nonfinite": {"key": "h", "call": 1, "loop": []}}
    for number, more in enumerate([place, {}]):
        with jm.Reporter([getattr(jm.writers, name)(tmp_path)]) as reporter:
            for step in range(1, 4 - number):
                results = {"h/mean": number} | more | {"kept": 5} if more else {"h/mean": number}
                reporter.write(results, step, against={"frames": 100 * step})
    found = jm.read_run(tmp_path)
    assert not [key for key in found if key.startswith("_")]
    assert np.array(found["vs_frames/h/mean"]).tolist() == [[100, 200], [1, 1]]
    assert np.array(found["vs_frames/kept"]).tolist() == [[100, 200, 300], [5, 5, 5]]


def test_rerun_that_dies_at_any_point_of_a_rewrite_loses_nothing(name, tmp_path, monkeypatch):  # noqa: F811
    replace = storage.replace
    for last in range(1, 6):
        folder, calls = tmp_path / str(last), itertools.count(1)
        for steps in ([0, 1], [2, 3]):  # two event files
            job(folder, steps, names=[name], loss=1, other=5)

        def dying(file, chunks, calls=calls, last=last, **options):
            if next(calls) >= last:
                raise OSError("killed")
            replace(file, chunks, **options)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(storage, "replace", dying)
            job(folder, [1], names=[name], loss=2)
        job(folder, [1], names=[name], loss=3)
        others = [(step, 5) for step in range(4)]
        assert READERS[name](folder) == {"loss": [(0, 1), (1, 3)], "other": others}
        assert set(superseded(name, folder)["loss"]) == {(1, 1), (2, 1), (3, 1), (1, 2)}


def test_job_that_goes_backwards_keeps_its_own_values(name, tmp_path):  # noqa: F811
    log(name, tmp_path, losses([1, 2, 3], 1))
    with pytest.warns(UserWarning, match="already has 'loss' from step 3 on"):
        log(name, tmp_path, losses([3, 3, 2], 2))
    assert list(zip(*jm.read_run(tmp_path)["loss"], strict=True)) == [
        (1, 1),
        (3, 2),
        (3, 2),
        (2, 2),
    ]


@pytest.mark.parametrize("first_config", [{"lr": 0.1}, None])
def test_other_experiment_is_refused_and_changes_nothing(name, tmp_path, first_config):  # noqa: F811
    job(tmp_path, range(5), first_config, [name], score=500)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"another config \(lr was.*resume_step=-1"):
        job(tmp_path, range(9), {"lr": 0.5}, score=10)
    assert contents(tmp_path) == before
    job(tmp_path, [0], {"lr": 0.5}, resume_step=-1, score=10)
    assert (READERS[name](tmp_path), read_config(tmp_path).config) == (
        {"score": [(0, 10)]},
        {"lr": 0.5},
    )


def test_other_experiment_that_starts_with_a_new_key_does_not_get_the_run(tmp_path):
    job(tmp_path, range(5), {"lr": 0.1}, score=500)
    made = [getattr(jm.writers, each)(tmp_path) for each in READERS]
    with (
        pytest.raises(ValueError, match="another"),
        jm.Reporter(made, config={"lr": 9}) as reporter,
    ):
        reporter.write({"parameters": 3, "each": np.ones(2), "bad": np.nan}, 0)
        reporter.flush()
        reporter.write({"score": 10}, 1)
        reporter.flush()
    assert (read_config(tmp_path).config, read_outcome(tmp_path).state) == ({"lr": 0.1}, "finished")
    for writer, read in READERS.items():
        assert {key: x for key, x in read(tmp_path).items() if x} == {
            "score": [(step, 500) for step in range(5)]
        }
        assert superseded(writer, tmp_path)["parameters"] == [(0, 3)]


def test_writer_that_is_used_again_after_close_writes_another_job(name, tmp_path):  # noqa: F811
    writer = getattr(jm.writers, name)(tmp_path)

    def train(lr, steps, score):
        with jm.Reporter([writer], config={"lr": lr}) as reporter:
            for step in steps:
                reporter.write({"score": score}, step)

    train(0.1, range(4), 500)
    with pytest.raises(ValueError, match="another config"):
        train(0.5, range(2), 10)
    train(0.1, range(2), 7)
    train(0.1, [2], 8)
    assert READERS[name](tmp_path) == {"score": [(0, 7), (1, 7), (2, 8)]}


@pytest.mark.parametrize("config", [None, {"episodes": 10}])
def test_late_evaluation_hides_no_value_config_or_failure(tmp_path, config):
    with contextlib.suppress(TypeError):
        job(tmp_path, [0, 1, 2, "bad"], {"lr": 0.1}, loss=1)
    job(tmp_path, [1, 2], config, score=5, **jm.summarize(jm.Metrics({"loss": jm.Mean()})))
    for read in READERS.values():
        assert read(tmp_path) == {"loss": [(0, 1), (1, 1), (2, 1)], "score": [(1, 5), (2, 5)]}
    stored = read_config(tmp_path)
    assert stored.config == {"lr": 0.1}
    assert [each["config"] for each in stored.earlier] == ([config] if config else [])
    assert read_outcome(tmp_path).error.type == "TypeError"


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize(
    ("runs_of_jobs", "is_known"), [([[None]], True), ([["a", "b"]], True), ([["a"], ["b"]], False)]
)
def test_resumed_job_that_fails_before_its_first_record(
    tmp_path, in_bucket, runs_of_jobs, is_known
):
    root = storage.locate(f"memory://{tmp_path.name}" if in_bucket else tmp_path)
    for runs in runs_of_jobs:
        with jm.Reporter([jm.writers.Jsonl(str(root)), jm.writers.Csv(str(root))]) as reporter:
            for run in runs:
                reporter.write({"loss": 1}, 5, run=run)
    for message in ("once", "twice"):
        with contextlib.suppress(OSError), jm.Reporter([jm.writers.Jsonl(root, resume_step=5)]):
            raise OSError(message)
        for run in sum(runs_of_jobs, []):  # noqa: RUF017
            state, _, error, _ = read_outcome(root / run if run else root)
            assert (state, error) == (
                ("failed", ("OSError", message)) if is_known else ("finished", None)
            )


def test_damaged_event_file_stops_no_later_job(tmp_path):
    log("TensorBoard", tmp_path, losses([1, 2], 1))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes() + b"no frame at all")
    log("TensorBoard", tmp_path, losses([2], 2))
    assert file.read_bytes().endswith(b"no frame at all")
    assert superseded("TensorBoard", tmp_path) == {"loss": [(2, 1)]}
