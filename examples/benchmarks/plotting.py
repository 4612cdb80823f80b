"""Plotting many seeds that logged at differing steps, and the page of a deep model's long run."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
from timing import duration, ratio, seconds, show

import jaxmetrics as jm

POINTS = 1000
LAYERS, TAPPED_KEYS, REPORTS = 48, 16, 10_000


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


def write_deep_run(folder: Path, reports: int) -> None:
    """A log as `instrument` gives it for scanned layers, with each `Magnitude`'s four parts."""
    random = np.random.default_rng(0)
    ends = ("output", "output_grad")
    tapped = [f"model/blocks/{chr(97 + n // 2)}/{ends[n % 2]}" for n in range(TAPPED_KEYS)]
    writer = jm.writers.Jsonl(folder)
    for report in range(reports):
        results = {"loss": 2 + np.exp(-report / 1000) + 0.01 * random.normal()}
        for key in tapped:
            rms, max_abs, mean, zeros = random.lognormal(0, 0.05, (4, LAYERS))
            parts = {"rms": rms, "max_abs": 4 * max_abs, "mean": mean - 1, "zeros": zeros / 2}
            results |= {f"{key}/{part}": values for part, values in parts.items()}
        writer.write(jm.Record(10 * report, results))
    writer.close()


def measure_page(folder: Path, reports: int = REPORTS) -> list[str]:
    write_deep_run(folder, reports)
    page, reading, making = folder / "page.html", [], []
    for _ in range(2):
        reading.append(seconds(lambda: len(jm.read_runs(folder))))
        making.append(seconds(lambda: jm.to_html(folder, out=page)))
    sizes = [f"{file.stat().st_size / 1e6:.1f} MB" for file in (folder / "metrics.jsonl", page)]
    return [*sizes, duration(reading), duration(making), f"{ratio(making, reading):.2f}"]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        rows = [measure(Path(root, str(seeds)), seeds) for seeds in (30, 300)]
    show("Plotting", ["Seeds", "Logs", "Time", "Peak of Python's and NumPy's memory"], rows)
    with tempfile.TemporaryDirectory() as root:
        row = measure_page(Path(root))
    title = f"The page of {LAYERS} layers, {TAPPED_KEYS} tapped keys and {REPORTS:,} reports"
    show(title, ["Log", "Page", "read_runs", "to_html", "Ratio"], [row])
