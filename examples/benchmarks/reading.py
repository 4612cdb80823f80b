"""`read_runs` beside pandas' own reader of the same file."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import duration, ratio, seconds, show

import jaxmetrics as jm

KEYS = ["loss/policy", "loss/value", "entropy", "grad_norm", "episode/return"]


def measure(folder: Path, records: int, rounds: int) -> list[str]:
    values = np.random.default_rng(0).normal(size=(records, len(KEYS))).astype(np.float32)
    writer = jm.writers.Jsonl(folder)
    for step, row in enumerate(values):
        results = dict(zip(KEYS, row.tolist(), strict=True))
        writer.write(jm.Record(step, results, time=1.7e9 + step / 7))
    writer.close()
    file = folder / "metrics.jsonl"
    np.testing.assert_array_equal(jm.read_runs(folder)[KEYS], values)
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(seconds(lambda: len(jm.read_runs(folder))))
        theirs.append(seconds(lambda: len(pd.read_json(file, lines=True))))
    size = f"{file.stat().st_size / 2**20:.0f} MiB"
    return [f"{records:,}", size, duration(ours), duration(theirs), f"{ratio(ours, theirs):.2f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        rows = [measure(Path(root, str(n)), n, rounds) for n, rounds in [(10**5, 7), (10**6, 3)]]
    show("Reading runs", ["Records", "File", "read_runs", "pandas.read_json", "Ratio"], rows)
