import json
from pathlib import Path

import pytest

from jaxmetrics.core.record import Record
from jaxmetrics.writers import Jsonl
from tests.writers.samples import INF, NAN, history, write_all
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
    path.write_bytes(b"notes\n")
    write_all(Jsonl(tmp_path, resume_step=0), [Record(2, {"a": 2})])
    damaged, new = path.read_text().splitlines()
    assert (damaged, json.loads(new)["results"]) == ("notes", {"a": 2})


def test_newer_file_is_left_alone(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"version":2}\n')
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        Jsonl(tmp_path).write(Record(1, {"a": 1}))
    assert path.read_bytes() == b'{"version":2}\n'
