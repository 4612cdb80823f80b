"""Logs that other tools wrote, and that spreadsheets saved."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

import jaxmetrics as jm
from jaxmetrics.analysis.status.watching import Watcher
from jaxmetrics.runs import storage
from tests.writers.stored import tensorboard_curves

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAMPLES = Path(__file__).parents[1] / "data/other_tools"


def save(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())
    return file


def read(path):
    curves = jm.read_run(path).items()
    return {key: list(zip(x.tolist(), y.tolist(), strict=True)) for key, (x, y) in curves}


@pytest.mark.parametrize(
    "text",
    [
        "step;loss, mean\r\n1;0,5\r\n2000;-1,25E-07\r\n",
        "step;loss, mean\n1;0.5\n2000;-1.25e-07\n",
        '"loss, mean";"STEP"\n"0,5";"1"\n"-1,25e-07";"2000"\n',
        "step\tloss, mean\t\n1\t0.5\t\n2000\t-1.25e-07\t\n",
        'Step,"loss, mean"\n1,0.5\n2000,-1.25e-07',
        '\ufeffLoss by step, 5" run,\n,\nstep,"loss, mean"\n1,0.5\n2000,-1.25e-07\n',
        "step;loss, mean\n1;0,5\n2000;-1.25e-07\n",
        "sep=;\nstep;loss, mean\n1;0,5\n2000;-1,25e-07\n",
        '"a\nnote",step,"loss, mean"\nx,1,0.5\ny,2000,-1.25e-07\n',
        "step;time;origin_step;version;loss, mean\n1;5,5;;1;0,5\n2000;6;;1;-1,25E-07\n",
    ],
)
def test_csv_reads_as_the_clean_one(tmp_path, text):
    assert read(save(tmp_path / "log.csv", text)) == {"loss, mean": [(1, 0.5), (2000, -1.25e-07)]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step;loss\n1;0,5\n2;1.500\n", "both '1.500' and '0,5'"),
        ("step;loss\n1;0.5\n2;1,500\n", "both '1,500' and '0.5'"),
        ("step;loss\n500;1\n1.000;2\n", "Row 3 .* '1.000' under 'step'"),
        ("step;loss\n500;1\n1,000;2\n", "Row 3 .* '1.000' under 'step'"),
        ("step,loss\n1.23457E+11,2\n", "Row 2 .* all their digits"),
        ("step;loss\n1;0,5\n2;\N{MINUS SIGN}1,25E\N{MINUS SIGN}07\n", "Row 3 .* a plain minus"),
        ("step;loss\n1;0,5\n2;1.500,5\n", "Row 3 .* '1.500,5' under 'loss'"),
        ("title\n\nstep\tloss\n1\t1\n2\t0,5\n", "Row 5 .* '0,5' under 'loss'"),
        ("time,step,loss\n1,10,4\n2,20,3\nTotal,30,7\n", "Row 4 .* 'Total' .* delete that row"),
        ("name,step,loss\na,10,4\na,20,3\nSum:,30,7", "Row 4 .* 'Sum:' .* delete that row"),
        ("frames;loss\n1;2\n", "no column 'step', only 'frames', 'loss'"),
    ],
)
def test_ambiguous_csv_names_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(save(tmp_path / "log.csv", text))


@pytest.mark.parametrize(
    "cell",
    ["tensor(0.5)", "tensor(nan)", "[3]", "1.5 it/s", "Array(2., dtype=float32)", "12s", "1m 5s"],
)
def test_numbers_with_a_unit_or_a_type_are_left_out_with_a_warning(tmp_path, cell):
    for name, text in {
        "log.csv": f'step,a,b,name\n1,2,"{cell}",resnet50\n',
        "log.jsonl": json.dumps({"step": 1, "a": 2, "b": cell, "name": "resnet50"}),
    }.items():
        with pytest.warns(UserWarning, match="'b' in .* is left out, since it holds texts"):
            assert read(save(tmp_path / name, text)) == {"a": [(1, 2)]}


def test_a_few_other_texts_do_not_silence_the_warning_and_digests_get_none(tmp_path):
    text = "step,a,b,commit\n1,2,tensor(0.5),1234abc\n2,2,np.float32(1),ab12cd3\n3,2,skip,fe0\n"
    with pytest.warns(UserWarning, match="'b' in .* is left out"):
        assert list(read(save(tmp_path / "log.csv", text))) == ["a"]


@pytest.mark.parametrize("name", ["log.tsv", "ppo_progress.TXT", "ppo_trainer_state.JSON"])
def test_renamed_copy_is_read_by_the_end_of_its_name(tmp_path, name):
    text = trainer_state(500) if "JSON" in name else "step\tloss\n500\t2\n"
    assert read(save(tmp_path / name, text))["loss"] == [(500, 2)]


def test_each_log_uses_the_first_step_column_that_it_has(tmp_path):
    save(tmp_path / "a/log.csv", "iteration,Frames,return\n1,100,5\n")
    save(tmp_path / "b/log.csv", "iteration,return\n2,5\n")
    save(tmp_path / "c/log.jsonl", '{"iteration": 1, "frames": 300, "return": 5}\n')
    save(tmp_path / "d/log.jsonl", '{"iteration": 4, "return": 5}\n')
    frame = jm.read_runs(tmp_path, step=["frames", "iteration", "unused"])
    assert frame.step.tolist() == [100, 2, 300, 4]
    with pytest.raises(ValueError, match="no column 'x' or 'y'"):
        jm.read_runs(tmp_path, step=("x", "y"))


def trainer_state(last):
    history = []
    for step in range(500, last + 1, 500):
        history.append({"epoch": step / 1000, "loss": 1000 / step, "step": step})
        history.append({"epoch": step / 1000, "eval_loss": 3.0, "step": step})
    state = {"best_metric": None, "global_step": last, "log_history": history, "max_steps": 2000}
    return json.dumps(state, indent=2)


def test_a_trainers_checkpoints_are_one_run(tmp_path):
    for name, last in [("a/checkpoint-500", 500), ("a/checkpoint-1000", 1000), ("b", 1000)]:
        save(tmp_path / name / "trainer_state.json", trainer_state(last))
    save(tmp_path / "b/checkpoint-500/trainer_state.json", trainer_state(500))
    frame = jm.read_runs(tmp_path)
    assert frame[["run", "step", "loss", "eval_loss"]].to_numpy().tolist() == [
        [run, step, 1000 / step, 3] for run in "ab" for step in (500, 1000)
    ]
    for path in ("a", "b", "a/checkpoint-1000", "b/trainer_state.json"):
        assert read(tmp_path / path)["loss"] == [(500, 2), (1000, 1)]
    save(tmp_path / "b/log.csv", "step,own\n1,2\n")
    assert list(read(tmp_path / "b")) == ["own"]
    with pytest.raises(ValueError, match="log_history is a list"):
        read(save(tmp_path / "c/trainer_state.json", "{}"))


def test_spinning_up(tmp_path):
    text = "Epoch\tAverageEpRet\tTotalEnvInteracts\tTime\n0\t-20.5\t4000\t3.5\n1\t8\t8000\t7.0\n"
    for seed in (0, 10):
        save(tmp_path / f"ppo/ppo_s{seed}/progress.txt", text)
    assert read(tmp_path / "ppo/ppo_s0")["AverageEpRet"] == [(4000, -20.5), (8000, 8)]
    assert jm.read_runs(tmp_path, step="Epoch").step.tolist() == [0, 1, 0, 1]


def test_mmengine():
    frame = jm.read_runs(SAMPLES / "mmengine").set_index("step")
    assert set(frame.run) == {"20260101_120000"} and frame.time.isna().all()
    assert frame["accuracy/top1"].dropna().to_dict() == {100: 50.5, 200: 70.5, 300: 90.5}
    assert frame.loc[250, ["loss", "results/time"]].tolist() == [1, 0.127]
    status = jm.read_status(SAMPLES / "mmengine").iloc[0]
    assert status.step == 300 and np.isnan(status.steps_per_second)


def test_a_late_evaluation_keeps_its_step_outside_mmengine(tmp_path):
    text = '{"step": 20, "loss": 1, "data_time": 2}\n{"step": 10, "accuracy": 3}\n'
    assert read(save(tmp_path / "log.jsonl", text))["accuracy"] == [(10, 3)]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("1,9 2,8 3,nan 4,nan 3,7 4,6", ""),
        ("1,9 2,8 3,nan 4,nan 3,7", ""),
        ("1,9 2,8 3,nan 4,nan 3,7 4,nan", "loss was non-finite at step 4"),
        ("1,9 2,nan 3,8 4,7 3,7", "loss was non-finite at step 2"),
        ("1,9 4,nan 2,8 3,7", "loss was non-finite at step 4"),
    ],
)
def test_a_restart_replaces_nans_too(tmp_path, rows, problem):
    save(tmp_path / "log.csv", "\n".join(["step,loss", *rows.split()]))
    assert jm.read_status(tmp_path).problem.tolist() == [problem]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@pytest.mark.parametrize(
    ("seconds", "is_clock"),
    [([1, 2, 3, 4, 5, 6, 1, 2], True), ([1, 2, 1, 3, 2], False), ([2, 2, 2], False)],
)
def test_time_is_the_clock_only_if_it_rises(tmp_path, name, seconds, is_clock):
    lines = ["step,time"] * (name == "log.csv")
    form = "{},{}" if lines else '{{"step": {}, "time": {}}}'
    watcher = Watcher(tmp_path, "step")
    for point in enumerate(seconds):
        lines.append(form.format(*point))
        save(tmp_path / name, "\n".join(lines) + "\n")
        (row,) = watcher.look()
    assert jm.read_runs(tmp_path)["time" if is_clock else "results/time"].tolist() == seconds
    assert np.isfinite(row.steps_per_second) == is_clock


def test_tensorboards_downloads(tmp_path):
    frame = jm.read_runs(SAMPLES / "tensorboard")
    assert frame.iloc[-1].to_dict() == {
        "run": "ppo_seed2",
        "step": 3000,
        "time": 1767268808.25,
        "config/seed": 2,
        "charts_return": 80,
        "losses_value_loss": 0.25,
    }
    assert jm.compare(frame, "charts_return", by="run").iqm.to_dict() == {"ppo": 60}
    assert jm.read_status(SAMPLES / "tensorboard").steps_per_second.tolist() == [250, 250]
    text = "Wall time,Step,Value,note\n1767268800250,1,2,x\n"
    frame = jm.read_runs(save(tmp_path / "run-.-tag-a.CSV", text))
    assert frame.iloc[0, 1:].to_dict() == {"step": 1, "time": 1767268800.25, "a": 2}
    assert list(read(SAMPLES / "tensorboard/run-ppo_seed1-tag-charts_return.csv")) == [
        "charts_return"
    ]


@pytest.mark.parametrize("text", [json.dumps({"env": {"ppo": [1]}}, indent=4), "Step 1: loss 2\n"])
def test_other_files_are_told_the_formats(tmp_path, text):
    for place in (save(tmp_path / "metrics.json", text), tmp_path):
        with pytest.raises((ValueError, FileNotFoundError), match=r"JSON Lines.*CSV.*TensorBoard"):
            jm.read_runs(place)


def write_events(file, events):
    with file.open("wb") as stream:
        for event in [Event(file_version="brain.Event:2"), *events]:
            RecordWriter(stream).write(event.SerializeToString())


def scalars(tag, steps, value):
    summary = {"value": [{"tag": tag, "simple_value": value}]}
    return [Event(step=step, summary=summary) for step in steps]


def test_restart_with_purge_step_hides_what_tensorboard_hides(tmp_path):
    def restart(step):
        return [Event(step=step, session_log={"status": "START"})]

    first = restart(0) + scalars("loss", range(9), 1) + scalars("score", [2, 8], 1)
    write_events(tmp_path / "events.out.tfevents.1", first)
    write_events(tmp_path / "events.out.tfevents.2", restart(5) + scalars("loss", [5, 6], 2))
    write_events(tmp_path / "events.out.tfevents.3", restart(6) + scalars("loss", [7], 3))
    assert read(tmp_path) == tensorboard_curves(tmp_path)
    assert read(tmp_path)["loss"][4:] == [(4, 1), (5, 2), (7, 3)]
    assert jm.read_runs(tmp_path).step.tolist() == [0, 1, 2, 3, 4, 5, 7]


def test_gap_of_zeros_warns_only_if_it_hides_events(tmp_path):
    write_events(file := tmp_path / "events.out.tfevents.1", scalars("loss", [0], 1))
    events = file.read_bytes()
    file.write_bytes(events + bytes(100))
    assert read(tmp_path) == {"loss": [(0, 1)]}
    file.write_bytes(events + bytes(100) + events)
    with pytest.warns(UserWarning, match=f"gap of zeros after byte {len(events)},"):
        assert read(tmp_path) == {"loss": [(0, 1)]}


@pytest.mark.parametrize("in_bucket", [False, True])
def test_images_are_not_kept_in_memory(tmp_path, monkeypatch, in_bucket):
    monkeypatch.setattr(storage, "_BLOCK_SIZE", 50_000)
    image = {"value": [{"tag": "frame", "image": {"encoded_image_string": bytes(70_000)}}]}
    frame = Event(summary=image).SerializeToString()
    write_events(file := tmp_path / "events.out.tfevents.1", scalars("loss", [0], 1))
    with file.open("ab") as stream:
        RecordWriter(stream).write(frame)
    root = storage.locate(f"memory://{tmp_path.name}" if in_bucket else tmp_path)
    storage.replace(root / file.name, [file.read_bytes()] * 100)
    jm.read_run(str(root))
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(jm.read_run(str(root))["loss"][1], np.ones(100))
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
