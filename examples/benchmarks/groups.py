"""`By` at few and at many groups."""

import jax
import numpy as np
import timing

import jaxmetrics as jm

SIZE, GROUPS = 100_000, (10, 1000)
METRICS = {jm.Sum(): np.sum, jm.Mean(): np.mean, jm.Counter(): np.sum, jm.Max(): np.max}


def updating(metric: jm.Metric, groups: int) -> timing.Run:
    rng = np.random.default_rng(0)
    x = rng.integers(99, size=SIZE).astype("i4" if metric == jm.Counter() else "f4")
    codes = rng.integers(groups, size=SIZE)
    empty, values = (
        jm.Metrics({"x": jm.By("g", metric, groups)}),
        jax.device_put({"x": x, "g": codes}),
    )
    update = jax.jit(jm.Metrics.update)
    expected = [METRICS[metric](x[codes == code]) for code in range(groups)]
    np.testing.assert_allclose(jm.summarize(update(empty, values))["x"], expected, 1e-6)
    return lambda: update(empty, values)


def main() -> None:
    rows = []
    for metric in METRICS:
        few, many = timing.take_turns({str(n): updating(metric, n) for n in GROUPS}).values()
        rows.append([metric, *map(timing.duration, (few, many)), f"{timing.ratio(many, few):.2f}"])
    header = ["Metric", *(f"{n:,} groups" for n in GROUPS), "Ratio"]
    timing.show(f"By, on {SIZE:,} observations", header, rows)
