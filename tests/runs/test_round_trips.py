"""Random records of every kind, with awkward keys and texts, read back from each format."""

import collections
import json
import os
import warnings

import numpy as np
import pytest

from jaxmetrics import read_run
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Csv, Jsonl, TensorBoard
from tests.writers.samples import INF, NAN, write_all
from tests.writers.stored import csv_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROUNDS = 6 * int(os.environ.get("JAXMETRICS_RANDOM_ROUNDS", 1))
TEXTS = ["42", "1,000", "1234e56", "Infinity", "nan", "TRUE", "12%", "(3)", "1_0", "٤٢", "#NAME?"]
TEXTS += ["12s", "tensor(0.5)", "N/A", "null", "[1]", "'", '"', ",", ";", " ", "\t", "\n", "\r\n"]
TEXTS += ["\r", "=1", "-", "step", "time", "origin_step", "größe", "\u2028", "\ufeff", "\\", "a"]
NUMBERS = [0, -1, True, 2**53 + 1, 0.1, 1.25e-07, 5e-324, 1e300, INF, -INF]


def random_records(seed):
    """Each key keeps one kind, but for `mixed`, which is now a number and now a text."""
    random = np.random.default_rng(seed)

    def text():
        return "".join(random.choice(TEXTS, random.integers(1, 3)))

    def number():
        return NUMBERS[random.integers(len(NUMBERS))]

    makers = {
        "scalar": number,
        "integer": lambda: int(random.integers(-(2**63), 2**63)),
        "text": text,
        "array": lambda: random.permutation([NAN, INF, random.normal()]),
        "series": lambda: random.normal(size=random.integers(1, 4)),
        "histogram": lambda: random.integers(1, 9, size=3),
        "image": lambda: random.integers(256, size=(2, 3, 3), dtype=np.uint8),
        "video": lambda: random.integers(256, size=(2, 2, 2, 3), dtype=np.uint8),
        "table": lambda: random.integers(2**62, size=2),
    }
    if seed % ROUNDS == 0:  # TensorBoard's pictures of these are slow to draw
        makers["line"] = lambda: random.normal(size=4)
        makers["confusion"] = lambda: random.integers(9, size=(2, 2))
    names = list(dict.fromkeys(text() for _ in range(40)))
    kinds = dict(zip(names, [*makers, "text", "scalar", "scalar"], strict=False))
    records = []
    for step in range(2**40, 2**40 + 12):
        chances = {"line": step == 2**40, "confusion": step == 2**40}
        results = {
            key: makers[kind]()
            for key, kind in kinds.items()
            if random.random() < chances.get(kind, 0.6)
        }
        results["mixed"] = 0.5 if step % 2 else text()
        shown = {key: kind for key, kind in kinds.items() if kind not in ("integer", "text")}
        edges = {key: (0.0, 1.0) for key, kind in kinds.items() if kind == "histogram"}
        records.append(Record(step, results, kinds=shown, edges=edges))
    return records


def points_of(records):
    points = collections.defaultdict(list)
    for record in records:
        for key, value in record.results.items():
            points[key].append((record.step, value))
    return points


def numbers_of(records, rounded):
    """The scalars, and the elements of arrays."""
    numbers = collections.defaultdict(list)
    for record in records:
        for key, value in record.results.items():
            if record.kinds[key] == "array":
                for at in np.flatnonzero(~np.isnan(value)):
                    numbers[f"{key}/{at}"].append((record.step, value[at]))
            elif isinstance(value, int | float):
                numbers[key].append((record.step, value))
    return {key: rounded(points) for key, points in numbers.items()}


def read(folder):
    return {key: list(zip(*curve, strict=True)) for key, curve in read_run(folder).items()}


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_json_lines_read_back_as_written(tmp_path, seed):
    write_all(Jsonl(tmp_path), records := random_records(seed))
    found = read(tmp_path)
    edges = [found.pop(key) for key in list(found) if key.startswith("_edges/")]
    assert {tuple(each) for points in edges for _, each in points} == {(0, 1)}
    np.testing.assert_equal(found, points_of(records))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_csv_keeps_numbers_as_numbers_and_texts_as_texts(tmp_path, seed):
    def rounded(points):
        has_floats = any(isinstance(value, float) for _, value in points)
        return [(step, float(value) if has_floats else value) for step, value in points]

    warnings.filterwarnings("ignore", ".* under 'mixed' .* are not numbers")
    write_all(Csv(tmp_path), records := random_records(seed))
    assert read(tmp_path) == numbers_of(records, rounded)
    for record, row in zip(records, csv_rows(tmp_path), strict=True):
        cells = {key.removeprefix("'"): cell.removeprefix("'") for key, cell in [*row.items()][4:]}
        for key, value in record.results.items():
            if isinstance(value, str):
                assert cells[key] == value
            elif record.kinds[key] not in ("scalar", "array"):
                stored = json.loads(cells[key])
                assert (stored["counts"] if key in record.edges else stored) == value.tolist()


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), *range(1, ROUNDS)])
def test_event_files_keep_numbers_as_float32(tmp_path, seed):
    def rounded(points):
        with np.errstate(over="ignore"):
            return [(step, np.float32(float(value))) for step, value in points]

    write_all(TensorBoard(tmp_path), records := random_records(seed))
    assert read(tmp_path) == numbers_of(records, rounded)


def test_our_csv_may_be_cut_anywhere_in_its_last_row(tmp_path):
    write_all(Csv(tmp_path), [Record(step, {"note": "a\nb", "loss": 1.25e-07}) for step in (1, 2)])
    whole = (file := tmp_path / "metrics.csv").read_bytes()
    for size in range(whole.rindex(b"\n2,") + 2, len(whole) - 1):
        file.write_bytes(whole[:size])
        with pytest.warns(UserWarning, match="last row .* is unfinished"):
            assert read(tmp_path) == {"loss": [(1, 1.25e-07)]}
