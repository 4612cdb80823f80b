"""`read_runs` beside pandas' own reader of the same file."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import duration, ratio, seconds, show

import jaxmetrics as jm

KEYS = ["loss/policy", "loss/value", "entropy", "grad_norm", "episode/return"]


def measure(folder: Path, records: int, rounds: int) -> list[str]:
    values = np.random.default_rng(0).normal(size=(records, len(KEYS))).astype(np.float32)
    file = folder / "metrics.jsonl"
    folder.mkdir()
    with file.open("w") as lines:  # what `Jsonl` writes, without a million calls to the system
        for step, row in enumerate(values):
            results = dict(zip(KEYS, row.tolist(), strict=True))
            record = {"version": 1, "step": step, "time": 1.7e9 + step / 7, "results": results}
            print(json.dumps(record, separators=(",", ":")), file=lines)
    np.testing.assert_array_equal(jm.read_runs(folder)[KEYS], values)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(seconds(lambda: len(jm.read_runs(folder))))
        theirs.append(seconds(lambda: len(pd.read_json(file, lines=True))))
    size = f"{file.stat().st_size / 2**20:.0f} MiB"
    return [f"{records:,}", size, duration(ours), duration(theirs), f"{ratio(ours, theirs):.2f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        rows = [measure(Path(root, str(n)), n, rounds) for n, rounds in [(10**5, 5), (10**6, 2)]]
    show("Reading runs", ["Records", "File", "read_runs", "pandas.read_json", "Ratio"], rows)
