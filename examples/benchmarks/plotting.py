"""The time and memory of plotting many seeds that logged at differing steps."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from timing import duration, seconds, show

import jaxmetrics as jm

POINTS = 1000


def measure(folder: Path, seeds: int) -> list[str]:
    random = np.random.default_rng(0)
    writer = jm.writers.Jsonl(folder)
    for seed in range(seeds):
        for step in np.cumsum(random.integers(1, 2000, POINTS)).tolist():
            writer.write(jm.Record(step, {"return": step / 1e5 + random.normal()}, run=seed))
    writer.close()

    def plot() -> None:
        jm.plot_runs(folder, out=folder / "curves.png")

    plot()
    times = [seconds(plot) for _ in range(3)]
    tracemalloc.start()
    plot()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    size = sum(log.stat().st_size for log in folder.glob("*/metrics.jsonl"))
    return [str(seeds), f"{size / 2**20:.1f} MiB", duration(times), f"{peak / 2**20:.0f} MiB"]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        rows = [measure(Path(root, str(seeds)), seeds) for seeds in (30, 300)]
    show("Plotting", ["Seeds", "Logs", "Time", "Peak of Python's and NumPy's memory"], rows)
