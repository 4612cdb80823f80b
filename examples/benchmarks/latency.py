"""How long `report` holds its caller, and how long the import takes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import timing

import jaxmetrics as jm

IMPORT = """
import time, jax, flax
start = time.perf_counter()
import jaxmetrics
print(time.perf_counter() - start)
"""


def report_seconds(metrics: jm.Metrics) -> list[float]:
    memory = jm.writers.Memory()
    with jm.Reporter([memory]) as reporter:
        times = []
        for _ in range(101):
            times.append(timing.seconds(lambda: reporter.report(metrics, 0) and None))
            reporter.flush()
    assert len(memory.records) == len(times)
    return times


def main() -> None:
    episodes = jm.Episodes(64, autoreset="same_step")
    mixed = {"episode": episodes.metrics(jm.Window(100)), "loss": jm.Ema(), "norm": jm.Summary()}
    states = {
        "200 means": jm.Metrics().log("x", list(jnp.ones(200))),
        "9 keys in 4 groups": jm.Metrics(mixed),
    }
    rows = [[f"report, {name}", timing.duration(report_seconds(x))] for name, x in states.items()]
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(7)]
    rows.append(["import jaxmetrics, after jax and flax", timing.duration(imports)])
    timing.show(f"Latency on {jax.devices()[0].device_kind}", ["Work", "Time"], rows)
