"""The step of `examples/language_model.py`, against the same step with less logging or none."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import language_model as example
import numpy as np
import timing
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

import jaxmetrics as jm


def steps(size: example.Size) -> None:
    mesh = example.make_mesh()
    batch = next(example.batches(example.default_text(), size))
    graph, state = example.start(mesh, size)
    logged = functools.partial(example.logged_step, mesh, graph, state)
    full, unlocated = logged(locate=True), logged()
    metrics = example.empty_metrics(mesh, full, state, batch)
    plain_metrics = example.empty_metrics(mesh, unlocated, state, batch)
    skipping = logged(skip=tuple(plain_metrics.compute().keys() - {"_nonfinite", "perplexity"}))
    batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec(None, "shard")))
    shardings = jax.tree.map(lambda x: x.sharding, state)
    bare = jax.jit(functools.partial(example.train_step, graph), out_shardings=shardings)
    outcomes = bare(state, batch), bare(state, batch), full(metrics, state, batch)[0]
    plain, again, logged_moments = (ravel_pytree(each[1][0].mu)[0] for each in outcomes)
    # On a GPU, an embedding's gradient varies from run to run.
    np.testing.assert_allclose(
        logged_moments, plain, atol=1e-4 + 4 * float(abs(again - plain).max())
    )

    times = timing.take_turns(
        {
            "no logging": lambda: bare(state, batch),
            "every tap skipped": lambda: skipping(plain_metrics, state, batch),
            "all its logging but locate": lambda: unlocated(plain_metrics, state, batch),
            "all its logging": lambda: full(metrics, state, batch),
        }
    )
    rows = [
        [name, timing.duration(each), f"{timing.ratio(each, times['no logging']):.3f}"]
        for name, each in times.items()
    ]
    title = f"Language model on {mesh.size} device(s), {size}"
    timing.show(title, ["Step", "Time", "Ratio"], rows)
    located = timing.ratio(times["all its logging"], times["all its logging but locate"])
    print(f"With locate, over without: {located:.3f}")


def layers(size: example.Size) -> None:
    """Taps of the layers' outputs with no model around them, which would hide their cost."""
    shape = size.layers, size.batch, size.length, size.width
    outputs = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)

    def tapping(metric: jm.Metric, by_iteration: bool) -> timing.Run:
        def layer(_: None, x: jax.Array) -> Any:
            jm.tap("x", x, metric, by_iteration=by_iteration)
            return None, None

        step = jax.jit(jm.collect(lambda outputs: jax.lax.scan(layer, None, outputs)))
        return functools.partial(step, step(jm.Metrics(), outputs)[1], outputs)

    rows = []
    for metric in (jm.Mean(), jm.Magnitude(), jm.Summary()):
        times = timing.take_turns({str(apart): tapping(metric, apart) for apart in (True, False)})
        ratio = f"{timing.ratio(*times.values()):.2f}"
        rows.append([type(metric).__name__, *map(timing.duration, times.values()), ratio])
    timing.show("A tap in each layer", ["Metric", "by_iteration", "Plain", "Ratio"], rows)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", example.DEVICES)
    size = example.SIZES["gpt2" if timing.on_accelerator() else "small"]
    steps(size)
    layers(size)
