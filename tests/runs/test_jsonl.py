import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from jaxmetrics.results.record import Record
from jaxmetrics.runs.formats import jsonl
from jaxmetrics.writers import Jsonl
from tests.writers.samples import INF, NAN, VIDEO, history, write_all
from tests.writers.stored import jsonl_curves

SAMPLE = Path(__file__).parents[1] / "data/formats/metrics-v1.jsonl"


def test_format_is_that_of_the_sample(tmp_path):
    write_all(Jsonl(tmp_path), history())
    assert (tmp_path / "metrics.jsonl").read_bytes() == SAMPLE.read_bytes()


def test_lines_are_standard_json(tmp_path):
    write_all(Jsonl(tmp_path), [Record(1, {"a": INF, "b": [NAN, -INF], "c": "two\nlines\udc80"})])
    line = json.loads((tmp_path / "metrics.jsonl").read_bytes(), parse_constant=pytest.fail)
    assert line["results"] == {"a": "Infinity", "b": [None, "-Infinity"]}
    assert line["texts"] == {"c": "two\nlines\\udc80"}


def test_complete_last_line_without_a_newline_is_kept(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"version":1,"step":1,"results":{"a":1}}')
    write_all(Jsonl(tmp_path), [Record(2, {"a": 2})])
    assert jsonl_curves(tmp_path) == {"a": [(1, 1), (2, 2)]}


def test_old_damage_stays_and_does_not_stop_new_records(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'notes\n{"version":1,"step":0,"results":{}}\n')
    write_all(Jsonl(tmp_path, resume_step=0), [Record(2, {"a": 2})])
    damaged, _, new = path.read_text().splitlines()
    assert (damaged, json.loads(new)["results"]) == ("notes", {"a": 2})


def test_newer_file_is_left_alone(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"version":3}\n')
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        Jsonl(tmp_path).write(Record(1, {"a": 1}))
    assert path.read_bytes() == b'{"version":3}\n'


@pytest.mark.parametrize(
    "content", [b'{"step": 1, "loss": 2}\n', b'{"version":1,"loss":2}', b'{"step": 1}\n{"st']
)
def test_another_tools_file_is_left_alone(tmp_path, content):
    (tmp_path / "metrics.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match="another program wrote it"):
        Jsonl(tmp_path, resume_step=0).write(Record(1, {"a": 1}, config={"lr": 1}))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def results_in(folder):
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    decoded = jsonl.decode(dict(enumerate(lines)), folder, list)
    return {(x["step"], key): each for x in decoded for key, each in jsonl.results_in(x, folder)}


def media():
    """The record behind the sample in `tests/data/formats/run-v2`."""
    rollout = (np.arange(2 * 16 * 16 * 3) % 256).astype(np.uint8).reshape(2, 16, 16, 3)
    return Record(
        11,
        {"loss": 0.5, "rollout": rollout, "confusion": np.array([[3, 1], [0, 2]])},
        time=1_700_000_002.5,
        kinds={"confusion": "confusion"},
        labels={"confusion": ("cat", "dog")},
    )


def test_version_2_is_that_of_the_sample(tmp_path):
    write_all(Jsonl(tmp_path), [media()])
    folders = tmp_path, SAMPLE.with_name("run-v2")
    new, old = (json.loads((folder / "metrics.jsonl").read_bytes()) for folder in folders)
    assert new | {"files": list(new["files"])} == old | {"files": ["rollout"]}
    for results in map(results_in, folders):
        np.testing.assert_array_equal(results[11, "rollout"].value, media().results["rollout"])
        assert results[11, "confusion"].labels == ("cat", "dog")


def test_version_1_log_is_resumed_with_large_arrays(tmp_path):
    shutil.copy(SAMPLE, tmp_path / "metrics.jsonl")
    write_all(Jsonl(tmp_path, resume_step=10), [media()])
    results = results_in(tmp_path)
    assert [results[step, "loss"].value for step in (10, 11)] == [0.1, 0.5]
    assert results[11, "rollout"].kind == "video"


def test_large_arrays_stay_out_of_the_log_and_come_back_exactly(tmp_path):
    grid = np.random.default_rng(0).normal(size=(64, 64))
    grid[0, :2] = NAN, INF
    values = {"video": VIDEO, "grid": grid, "frames": list(VIDEO), "mixed": [VIDEO[0], grid]}
    write_all(Jsonl(tmp_path), [Record(step, values | {"loss": 1}) for step in (1, 2)])
    assert (tmp_path / "metrics.jsonl").stat().st_size < 1000
    assert len(list((tmp_path / "metrics.arrays").iterdir())) == 3
    results = results_in(tmp_path)
    for key, value in values.items():
        for read, written in zip(results[2, key].value, value, strict=True):
            np.testing.assert_array_equal(read, written, strict=True)

    shutil.rmtree(tmp_path / "metrics.arrays")
    line = (tmp_path / "metrics.jsonl").read_bytes().splitlines()[0]
    assert list(dict(jsonl.results_in(json.loads(line), None))) == ["loss"]
    with pytest.raises(FileNotFoundError, match=r"Copy the folder metrics\.arrays"):
        results_in(tmp_path)
