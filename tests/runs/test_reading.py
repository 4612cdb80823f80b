from pathlib import Path

import numpy as np
import pytest

from jaxmetrics.results.record import Record
from jaxmetrics.runs.finding import find_sources
from jaxmetrics.runs.reading import read_run, results_in
from jaxmetrics.writers import Jsonl
from tests.writers.samples import INF, NAN, write_all

SAMPLE = Path(__file__).parents[1] / "data/formats/metrics-v1.jsonl"
IN_SAMPLE = {
    "loss": ([10, 3_000_000_000], [0.1, 0.05]),
    "episode/count": ([10], [2**53 + 1]),
    "solved": ([10], [True]),
    "peak": ([10], [-INF]),
    "größe": ([10], [1.5]),
    "note": ([10], ["Infinity"]),
    "per_agent": ([10], [[1, NAN, 3]]),
    "recent": ([10], [[NAN, 4, 5]]),
    "sizes": ([10], [[1, 2, 3, 0]]),
    "_edges/sizes": ([10], [[0, 1, 2]]),
    "visits": ([10], [[[0, 1, 2], [3, 4, 50]]]),
    "_nonfinite/loss": ([10], [2]),
    "late": ([3_000_000_000], [8]),
    "vs_episodes/loss": ([7], [0.05]),
}


def read_bytes(folder, data):
    (folder / "metrics.jsonl").write_bytes(data)
    return read_run(folder)


def round_trip(folder, values, **settings):
    records = [Record(step, {"k": value}, **settings) for step, value in enumerate(values)]
    write_all(Jsonl(folder), records)
    return read_run(folder)["k"][1]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"\xef\xbb\xbf\n" + data.replace(b"\n", b"\n \r\n\n"),
        lambda data: data.rstrip(),
        lambda data: data + b"\0" * 9,
    ],
    ids=["as written", "CRLF", "BOM", "blank lines", "no last newline", "power cut"],
)
def test_sample(tmp_path, change):
    curves = read_bytes(tmp_path, change(SAMPLE.read_bytes()))
    as_lists = {key: (steps.tolist(), values.tolist()) for key, (steps, values) in curves.items()}
    np.testing.assert_equal(as_lists, IN_SAMPLE)


def test_last_line_may_be_cut_anywhere(tmp_path):
    first, second, _ = SAMPLE.read_bytes().splitlines(keepends=True)
    for length in range(len(first) - 1):
        assert list(read_bytes(tmp_path, second + first[:length])) == ["loss", "late"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"version":1,"step":2,"res\n', "damaged"),
        (b"notes", "damaged"),
        (b"\xff\n", "utf-8"),
        (b"[1]\n", "JSON object"),
        (b'{"step":2,"results":{}}\n', "'version'"),
        (b'{"version":1,"step":2.5,"results":{}}\n', "'step'.*2.5"),
        (b'{"version":1,"step":2}\n', "'results'"),
        (b'{"version":1,"step":2,"results":{"a":"1,5"}}\n', "'a'.*'1,5'"),
        (b'{"version":1,"step":2,"results":{"a":{"b":1}}}', "'a'"),
        (b'{"version":1,"step":2,"results":{}}' * 2, "Extra data"),
        (b'{"version":1,"step":2,"results":{},"texts":{"a":null}}', "text for 'a'"),
        (b'{"version":1,"step":2,"results":{"a":1},"labels":{"a":3}}', "damaged"),
        (b'{"version":99}', "format version 99.*Upgrade"),
    ],
)
def test_damage_names_its_line(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"Line 5 of .*metrics.jsonl.*{cause}") as raised:
        read_bytes(tmp_path, SAMPLE.read_bytes() + b"\n" + line)
    assert "delete" not in str(raised.value)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2**63 - 1, -(2**63)], np.int64),
        ([0.1, 5e-324, INF], np.float64),
        ([1, 0.5], np.float64),
        ([2**53 + 1, 0.5], object),
        ([2**63 + 1, -1], object),
        ([True, False], bool),
        (["a", 1, ["b", "c"]], object),
    ],
)
def test_values_come_back_exactly(tmp_path, values, dtype):
    found = round_trip(tmp_path, values)
    assert (found.tolist(), found.dtype) == (values, dtype)


def test_series_of_changing_length_and_shape(tmp_path):
    short, long, ragged = round_trip(tmp_path, [[1], [2, 3], [np.ones((2, 2)), np.ones((2, 3))]])
    assert (short.tolist(), long.tolist()) == ([1], [2, 3])
    assert [item.shape for item in ragged] == [(2, 2), (2, 3)]


def test_raw_values_come_back_binned(tmp_path):
    (counts,) = round_trip(tmp_path, [[1, NAN, 3, INF], [NAN]], kinds={"k": "histogram"})
    (edges,) = read_run(tmp_path)["_edges/k"][1]
    assert (counts.sum(), len(counts), edges[0], edges[-1]) == (2, len(edges) + 1, 1, 3)


def test_a_sample_of_some_kinds_has_the_newest_of_a_rare_key(tmp_path):
    names = [["often", "rare"] if step == 3 else ["often"] for step in range(20)]
    records = [
        Record(step, {key: [1, 2] for key in keys}, kinds=dict.fromkeys(keys, "histogram"))
        for step, keys in enumerate(names)
    ]
    write_all(Jsonl(tmp_path), records)
    sample = results_in(*find_sources(tmp_path), ["histogram"], 2, lambda step: True)
    found = [(step, key) for step, key, _ in sample]
    assert found == [(0, "often"), (3, "often"), (3, "rare"), (19, "often")]


def test_our_csv_gives_the_numbers_of_the_json_lines():
    curves = read_run(SAMPLE.with_suffix(".csv"))
    for key in ("loss", "episode/count", "solved", "peak", "größe", "late", "vs_episodes/loss"):
        assert tuple(part.tolist() for part in curves[key]) == IN_SAMPLE[key]


@pytest.mark.parametrize(
    "text", [SAMPLE.read_text("utf-8").encode("utf-16"), b"step,loss\n1,2\n", b'[\n{"step":1}\n]']
)
def test_a_file_in_another_form_is_told_the_formats(tmp_path, text):
    with pytest.raises(ValueError, match=r"The logs that can be read are .* one of those\.$"):
        read_bytes(tmp_path, text)


def test_path_of_the_file_works_too():
    assert set(read_run(str(SAMPLE))) == set(IN_SAMPLE)


def test_folder_without_a_log_says_what_it_has(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        read_run(tmp_path / "typo")
    with pytest.raises(FileNotFoundError, match=r"has no metrics\.jsonl"):
        read_run(tmp_path)
    write_all(Jsonl(tmp_path), [Record(1, {"a": 1}, run=seed) for seed in (0, 1)])
    with pytest.raises(FileNotFoundError, match=r"subfolders: seed_0, seed_1\..*read_run.*seed_0"):
        read_run(tmp_path)
