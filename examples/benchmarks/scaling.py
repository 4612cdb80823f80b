"""How time, compile time and memory grow with keys, batches, windows and devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from jax.sharding import NamedSharding, PartitionSpec

import jaxmetrics as jm

HEADER = ["Update", "Compile", "Read", "State bytes"]


def measure(
    step: Callable[..., Any], metrics: jm.Metrics, x: jax.Array, expected: Any
) -> list[Any]:
    """The step donates its state, as a training step should."""

    def read(state: jm.Metrics) -> Any:
        return jm.summarize(state.combine() if state.batch_shape else state)

    size = sum(leaf.nbytes for leaf in jax.tree.leaves(metrics))
    compiling = timing.compile_seconds(step, metrics, x)
    jitted = jax.jit(step, donate_argnums=0)
    metrics = jitted(metrics, x)
    np.testing.assert_allclose(np.hstack(jax.tree.leaves(read(metrics))), expected, 0.01)
    reads = [timing.seconds(lambda: read(metrics) and None) for _ in range(9)]
    run = timing.looping(jitted, metrics, x)
    # Simulated devices can deadlock behind a long queue, so with several each call is awaited.
    runs = {"": (lambda: jax.block_until_ready(run())) if metrics.batch_shape else run}
    (updates,) = timing.take_turns(runs, rounds=7).values()
    return [*map(timing.duration, (updates, [compiling], reads)), f"{size:,}"]


def feed_one(metrics: jm.Metrics, x: jax.Array) -> jm.Metrics:
    return metrics.update({"x": x})


def by_keys(count: int) -> list[Any]:
    keys, x = [f"key{number:04}" for number in range(count)], jnp.linspace(1, 2, count)
    metrics = jm.Metrics(dict.fromkeys(keys, jm.Mean()))
    return measure(lambda state, x: state.update(dict(zip(keys, x, strict=True))), metrics, x, x)


def by_batch(metric: jm.Metric, size: int) -> list[Any]:
    x = np.random.default_rng(0).uniform(1, 2, size).astype(np.float32)
    answers = {
        jm.Mean: lambda: x.mean(),
        jm.Summary: lambda: [size, x.max(), x.mean(), x.min(), size, x.std(), x.sum(), x.var()],
        jm.Window: lambda: x[-metric.size :].mean(),
        jm.Quantiles: lambda: np.quantile(x, metric.q, method="inverted_cdf"),
    }
    return measure(feed_one, jm.Metrics({"x": metric}), jnp.asarray(x), answers[type(metric)]())


def by_devices(count: int) -> list[Any]:
    mesh = jax.make_mesh((count,), ("d",), devices=jax.devices()[:count])
    split = NamedSharding(mesh, PartitionSpec("d"))
    metrics = jm.Metrics({"mean": jm.From("x", jm.Mean()), "x": jm.Window(100)}).split(count)
    step = jax.shard_map(feed_one, mesh=mesh, in_specs=split.spec, out_specs=split.spec)
    x = jnp.linspace(1, 2, 1024)
    return measure(step, *jax.device_put((metrics, x), split), [x.mean(), x[-100:].mean()])


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    timing.show("Scalar means", ["Keys", *HEADER], [[n, *by_keys(n)] for n in (10, 200, 2000)])
    metrics = jm.Mean(), jm.Summary(), jm.Window(100), jm.Quantiles()
    rows = [[m, f"{n:,}", *by_batch(m, n)] for m in metrics for n in (1, 1000, 10**6)]
    timing.show("Batches", ["Metric", "Batch", *HEADER], rows)
    rows = [[f"{n:,}", *by_batch(jm.Window(n), 64)] for n in (10, 1000, 10**5)]
    timing.show("Windows, fed 64 values", ["Size", *HEADER], rows)
    rows = [[n, *by_devices(n)] for n in (1, 2, 4, 8) if n <= jax.device_count()]
    timing.show(
        "Devices that share 1,024 values, for a Mean and a Window(100)", ["Devices", *HEADER], rows
    )
