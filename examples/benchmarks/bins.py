"""Statistics, bins and quantiles of a large value, beside one `jnp.sum`, which only reads it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import timing

import jaxmetrics as jm


def metrics_for(features: int) -> dict[str, jm.Metric]:
    return {
        "Mean": jm.Mean(),
        "Summary": jm.Summary(),
        "Magnitude": jm.Magnitude(),
        "Mean of each feature": jm.Mean(shape=(features,)),
        "Summary of each feature": jm.Summary(shape=(features,)),
        "Histogram, 64 bins": jm.Histogram(np.linspace(-4, 4, 65)),
        "Histogram, 256 bins": jm.Histogram(np.linspace(-4, 4, 257)),
        "Quantiles": jm.Quantiles((0.9,)),
    }


def check(metric: jm.Metric, state: jm.Metrics, values: np.ndarray) -> None:
    found, axes = jm.summarize(state)["x"], (0, 1) if metric.shape else None
    if isinstance(metric, jm.Histogram):
        expected = np.histogram(values, len(metric.edges) - 1, (-4, 4))[0]
        np.testing.assert_array_equal(found[1:-1], expected)
    elif isinstance(metric, jm.Quantiles):
        np.testing.assert_allclose(found["p90"], np.quantile(values, 0.9), 0.011)
    elif isinstance(metric, jm.Summary):
        np.testing.assert_allclose(found["std"], values.std(axes), 1e-6)
    elif isinstance(metric, jm.Magnitude):
        np.testing.assert_allclose(found["rms"], np.sqrt(np.mean(values**2)), 1e-6)
    else:
        np.testing.assert_allclose(found, values.mean(axes), atol=1e-7)


def columns_for(x: jax.Array) -> list[list[str]]:
    """Each metric's time, its ratio to one sum, and its temporaries."""
    runs, temporaries, values = {}, [], np.asarray(x).astype(np.float64)
    for name, metric in metrics_for(x.shape[-1]).items():
        arguments = jm.Metrics({"x": metric}), {"x": x}
        program = jax.jit(jm.Metrics.update).lower(*arguments).compile()
        runs[name] = functools.partial(program, *arguments)
        check(metric, runs[name](), values)
        temporaries.append(f"{program.memory_analysis().temp_size_in_bytes / 2**20:.1f}")
    runs["sum"] = functools.partial(jnp.sum, x, dtype=jnp.float32)
    *times, total = timing.take_turns(runs).values()
    ratios = [f"{timing.ratio(each, total):.3g}" for each in times]
    return [list(map(timing.duration, times)), ratios, temporaries]


def main() -> None:
    shape, dtype = (16, 512, 512), "float32"
    if timing.on_accelerator():
        shape, dtype = (16, 1024, 4096), "bfloat16"
    normal = jax.random.normal(jax.random.key(0), shape).astype(dtype)
    *plain, _ = columns_for(normal)
    columns = [*plain, *columns_for(jnp.maximum(normal, 0))]
    header = ["Metric", "Normal values", "Ratio", "Half of them zero", "Ratio", "Temporaries, MiB"]
    rows = zip(metrics_for(shape[-1]), *columns, strict=True)
    timing.show(f"{dtype}{list(shape)}, as a ratio to jnp.sum", header, rows)
