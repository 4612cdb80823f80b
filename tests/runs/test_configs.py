"""Each run's config file, and the folders of a sweep."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.runs.configs import FILE_NAME, read_config
from jaxmetrics.writers import Csv, Jsonl, TensorBoard
from tests.writers.samples import INF, NAN, write_all
from tests.writers.stored import jsonl_curves

SAMPLE = Path(__file__).parents[1] / "data/formats/run-v2" / FILE_NAME


def lane(step, run=None, job=None, **own):
    return Record(step, {"a": step}, run=run, config=job or {}, run_config=own, time=5.0)


def test_names_are_readable_and_the_same_for_a_traced_value(tmp_path):
    write_all(Jsonl(tmp_path), [lane(1, "ppo", seed=0, tau=1.0, lr=3e-4)])
    write_all(Jsonl(tmp_path), [lane(2, "ppo", lr=float(np.float32(3e-4)), tau=1, seed=0)])
    (folder,) = tmp_path.iterdir()
    assert folder.name == "ppo,lr=0.0003,tau=1,seed=0"
    assert jsonl_curves(folder) == {"a": [(1, 1), (2, 2)]}


def test_distinct_lanes_get_distinct_folders_and_their_configs_back(tmp_path):
    values = [1, "1", 0.5, "0.5", None, "None", False, "False", INF, "inf", "", "..", "../x"]
    values += ["a,y=b", "a/b", "x.tfevents", "\0\udc80", "ü" * 300, "ü" * 301]
    configs = [{"x": value} for value in values] + [{"x": "a", "y": "b"}, {"metrics/x": 1}]
    records = [Record(1, {"who": who}, run_config=config) for who, config in enumerate(configs)]
    write_all(Jsonl(tmp_path / "run"), records)
    folders = {jsonl_curves(path)["who"][0][1]: path for path in (tmp_path / "run").iterdir()}
    assert [read_config(folders[who]).config for who in range(len(configs))] == configs
    assert not any("tfevents" in path.name for path in folders.values())


@pytest.mark.parametrize("restarts", [False, True])
def test_runs_whose_names_collide_are_refused(tmp_path, restarts):
    writer = Jsonl(tmp_path)
    writer.write(lane(1, lr=0.5))
    with pytest.raises(ValueError, match=r"holds run=None with config=\{'lr': 0.5\}.*Rename"):
        (Jsonl(tmp_path, resume_step=0) if restarts else writer).write(lane(2, "lr=0.5"))
    assert jsonl_curves(tmp_path / "lr=0.5") == {"a": [(1, 1)]}


def test_format_is_that_of_the_sample(tmp_path):
    write_all(Csv(tmp_path), [lane(1, "ppo", {"opt/b1": 0.9, "clip": INF}, seed=0)])
    with pytest.warns(UserWarning, match="b1 was 0.9 and is 0.8, clip was inf and is absent"):
        write_all(Csv(tmp_path), [lane(2, "ppo", {"opt/b1": 0.8, "layers": [8, 8]}, seed=0)])
    assert (tmp_path / "ppo,seed=0" / FILE_NAME).read_bytes() == SAMPLE.read_bytes()
    json.loads(SAMPLE.read_bytes(), parse_constant=pytest.fail)
    assert read_config(SAMPLE.parent) == (
        "ppo",
        {"seed": 0},
        {"opt/b1": 0.8, "layers": [8, 8], "seed": 0},
        [{"config": {"opt/b1": 0.9, "clip": INF, "seed": 0}, "replaced_at": 5.0, "step": 2}],
    )


def test_writers_of_one_folder_warn_once_and_only_of_a_change(tmp_path):
    def warnings_of(step, config):
        writers = [make(tmp_path) for make in (Jsonl, Csv, TensorBoard)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with jm.Reporter(writers, config=config) as reporter:
                reporter.write({"a": 1}, step)
        return sum("another config" in str(warning.message) for warning in caught)

    same = {"lr": np.float32(0.1), "odd": [NAN, "NaN"]}
    configs = [same | {"lr": 0.1}, same, None, same | {"lr": 0.2}]
    assert [warnings_of(*each) for each in enumerate(configs)] == [0, 0, 0, 1]
    assert [each["config"]["lr"] for each in read_config(tmp_path).earlier] == [0.1]


@pytest.mark.parametrize(
    ("content", "message"), [(b"[]", "damaged"), (b"{", "damaged"), (b'{"version":2}', "Upgrade")]
)
def test_config_that_cannot_be_read_is_left_alone(tmp_path, content, message):
    (tmp_path / FILE_NAME).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Jsonl(tmp_path).write(lane(1, job={"lr": 1}))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_values_that_are_equal_as_float32_are_one_group(tmp_path):
    for seed, lr in enumerate([3e-4, float(np.float32(3e-4))]):
        job = {"lr": lr, "betas": [lr, 1.0], "third": 1 / 3}
        write_all(Jsonl(tmp_path), [lane(1, seed, job)])
    frame = jm.read_runs(tmp_path)
    assert (set(frame["config/lr"]), set(frame["config/third"])) == ({3e-4}, {1 / 3})
    for runs in (tmp_path, frame.assign(**{"config/lr": [3e-4, float(np.float32(3e-4))]})):
        assert len(jm.compare(runs, "a", by=["lr", "betas"])) == 1
