import json
from pathlib import Path

import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Csv
from tests.writers.samples import INF, NAN, history, write_all
from tests.writers.stored import csv_curves, csv_rows

SAMPLE = Path(__file__).parents[1] / "data/formats/metrics-v1.csv"
MARKED = SAMPLE.with_name("metrics-v1-marked.csv")  # its text "Infinity" has an apostrophe


def test_format_is_that_of_the_sample(tmp_path):
    write_all(Csv(tmp_path), history())
    assert (tmp_path / "metrics.csv").read_bytes() == MARKED.read_bytes()


@pytest.mark.parametrize("change", [b"", b"\xef\xbb\xbf"])
def test_sample_can_be_resumed(tmp_path, change):
    (tmp_path / "metrics.csv").write_bytes(change + SAMPLE.read_bytes() + b"\r\n")
    write_all(Csv(tmp_path, resume_step=10), [Record(11, {"new": 1, "loss": 2})])
    curves = csv_curves(tmp_path)
    assert (curves["loss"], curves["new"]) == ([(10, 0.1), (11, 2)], [(11, 1)])
    assert "vs_episodes/loss" not in curves


def test_late_column_is_blank_in_earlier_rows(tmp_path):
    write_all(Csv(tmp_path), [Record(1, {"loss": 2}), Record(2, {"loss": 1, "score": 8})])
    assert [(row["loss"], row["score"]) for row in csv_rows(tmp_path)] == [("2", ""), ("1", "8")]


def test_texts_survive_a_late_column_and_a_restart(tmp_path):
    key, text = 'a,"b"\nc', 'one, "two"\r\n3,4,,1\n'
    write_all(Csv(tmp_path), [Record(1, {key: text})])
    write_all(Csv(tmp_path), [Record(2, {"late": 1, key: "x"})])
    assert [(row[key], row["late"]) for row in csv_rows(tmp_path)] == [(text, ""), ("x", "1")]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@SUM(A1)", " =a", "\ta", "\ra", "'=a"])
def test_no_key_or_text_becomes_a_formula(tmp_path, text):
    write_all(Csv(tmp_path), [Record(1, {text: text, "negative": -1.5})])
    (row,) = csv_rows(tmp_path)
    assert (row[f"'{text}"], row["negative"]) == (f"'{text}", "-1.5")


def test_keys_do_not_replace_the_own_columns(tmp_path):
    write_all(Csv(tmp_path), [Record(1, {"step": 7, "time": 8}, time=2.5)])
    (row,) = csv_rows(tmp_path)
    assert [row[name] for name in ("step", "time", "'step", "'time")] == ["1", "2.5", "7", "8"]


def test_raw_values_are_binned(tmp_path):
    write_all(Csv(tmp_path), [Record(1, {"h": [1, NAN, 3, INF]}, kinds={"h": "histogram"})])
    cell = json.loads(csv_rows(tmp_path)[0]["h"])
    assert (sum(cell["counts"]), cell["edges"][0], cell["edges"][-1]) == (2, 1, 3)


def test_value_too_large_for_a_cell_goes_to_a_file_that_the_cell_names(tmp_path):
    frame, note = np.random.default_rng(0).integers(255, size=(199, 99, 3)), "=é\n" * 20_000
    results = {"frame": frame, "small": frame[:99], "note": note, "a": 1}
    write_all(Csv(tmp_path), [Record(1, results)])
    (row,) = csv_rows(tmp_path)
    np.testing.assert_equal(np.load(tmp_path / row["frame"])["array"], frame)
    assert json.loads((tmp_path / row["small"]).read_bytes()) == frame[:99].tolist()
    assert (tmp_path / row["note"]).read_bytes().decode() == note
    assert jm.read_runs(tmp_path)["a"].tolist() == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"step,time,origin_step,version,a\r\n1,0.0,,2,5\r\n", "Line 2.*version 2.*Upgrade"),
        (b"step;time;origin_step;version\r\n", "another program"),
        (b"step,time,origin_step,version,a\r\n3E+09,0.0,,1,5\r\n", "Line 2.*Repair"),
    ],
)
def test_file_that_cannot_be_continued_is_left_alone(tmp_path, content, message):
    (tmp_path / "metrics.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Csv(tmp_path).write(Record(9, {"b": 1}))
    assert (tmp_path / "metrics.csv").read_bytes() == content


def test_two_writers_on_one_folder_keep_values_under_their_keys(tmp_path):
    train, evaluate = Csv(tmp_path), Csv(tmp_path)
    train.write(Record(1, {"loss": 2}))
    evaluate.write(Record(2, {"eval/return": 200}))
    train.write(Record(3, {"loss": 1, "lr": 0.1}))
    assert csv_curves(tmp_path) == {
        "loss": [(1, 2), (3, 1)],
        "eval/return": [(2, 200)],
        "lr": [(3, 0.1)],
    }


def test_control_characters_are_spelt_out(tmp_path):
    write_all(Csv(tmp_path), [Record(1, {"a\0b\udc80": "\x1b[2J"})])
    assert csv_rows(tmp_path)[0][r"a\x00b\udc80"] == r"\x1b[2J"
