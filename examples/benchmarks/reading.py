"""`read_runs` beside pandas' own reader of the same file."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import duration, ratio, seconds, show

import jaxmetrics as jm

KEYS = ["loss/policy", "loss/value", "entropy", "grad_norm", "episode/return"]
TAPPED = [
    f"block/{key}/{part}" for key in range(16) for part in ("rms", "max_abs", "mean", "zeros")
]


def write(folder: Path, values: np.ndarray, keys: list[str]) -> Path:
    """What `Jsonl` writes, without a million calls to the system."""
    folder.mkdir()
    kinds = {"kinds": dict.fromkeys(keys, "array")} if values.ndim > 2 else {}
    with (folder / "metrics.jsonl").open("w") as lines:
        for step, row in enumerate(values):
            results = dict(zip(keys, row.tolist(), strict=True))
            record = {"version": 1, "step": step, "time": 1.7e9 + step / 7, "results": results}
            print(json.dumps(record | kinds, separators=(",", ":")), file=lines)
    return folder / "metrics.jsonl"


def measure(folder: Path, shape: tuple[int, ...], keys: list[str], rounds: int) -> list[str]:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    file = write(folder, values, keys)
    layers = [f"/{layer}" for layer in range(shape[2])] if len(shape) > 2 else [""]
    columns = list(map("".join, itertools.product(keys, layers)))
    np.testing.assert_array_equal(jm.read_runs(folder)[columns], values.reshape(shape[0], -1))
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(seconds(lambda: len(jm.read_runs(folder))))
        theirs.append(seconds(lambda: len(pd.read_json(file, lines=True))))
    size = f"{file.stat().st_size / 2**20:.0f} MiB"
    counts = [f"{shape[0]:,}", f"{len(columns):,}", size]
    return [*counts, duration(ours), duration(theirs), f"{ratio(ours, theirs):.2f}"]


def main() -> None:
    logs = [((10**5, 5), KEYS, 5), ((10**6, 5), KEYS, 2), ((10**4, 64, 48), TAPPED, 1)]
    with tempfile.TemporaryDirectory() as root:
        rows = [measure(Path(root, str(number)), *log) for number, log in enumerate(logs)]
    headings = ["Records", "Curves", "File", "read_runs", "pandas.read_json", "Ratio"]
    show("Reading runs", headings, rows)
