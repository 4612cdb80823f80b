"""A Reporter's time and memory as its records grow tenfold, beside writing the lines by hand."""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import timing

import jaxmetrics as jm

COUNTS = 10_000, 100_000
RESULTS = {"train": {f"loss_{n}": 1 / (n + 3) for n in range(10)}}


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )


def by_hand(path: Path, count: int) -> float:
    start = time.perf_counter()
    with path.open("w", buffering=1) as file:
        for step in range(count):
            file.write(json.dumps({"step": step, "time": time.time(), **RESULTS}) + "\n")
    return time.perf_counter() - start


def measure(method: str, count: int) -> list[object]:
    """One row, from the first call until everything has been written."""
    values = RESULTS if method == "write" else jm.Metrics().log("train", RESULTS["train"])
    with tempfile.TemporaryDirectory() as folder:
        with jm.Reporter([jm.writers.Jsonl(folder)]) as reporter:
            call = getattr(reporter, method)
            call(values, 0)
            reporter.flush()
            before, start = peak_mib(), time.perf_counter()
            for step in range(1, count + 1):
                call(values, step)
        seconds, grown = time.perf_counter() - start, peak_mib() - before
        assert len(jm.read_run(folder)["train/loss_0"][0]) == count + 1
        ratio = seconds / by_hand(Path(folder, "by_hand"), count)
    return [method, count, timing.duration([seconds / count]), f"{ratio:.1f}", f"{grown:.0f} MiB"]


def main() -> None:
    cases = [(method, count) for method in ("write", "report") for count in COUNTS]
    # A process for each, since a peak of memory cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(measure, cases, chunksize=1)
    header = ["Call", "Records", "Time per record", "Over json.dumps by hand", "Added peak memory"]
    timing.show("Records of 10 numbers, to Jsonl", header, rows)
