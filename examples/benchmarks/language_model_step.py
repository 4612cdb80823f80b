"""The step of `examples/language_model.py`, against the same step with no metrics."""

import functools
import pydoc_data.topics
from pathlib import Path

import jax
import language_model as example
import numpy as np
import timing
from jax.sharding import NamedSharding, PartitionSpec


def main() -> None:
    jax.config.update("jax_num_cpu_devices", example.DEVICES)
    mesh = example.make_mesh()
    batch = next(example.batches(Path(pydoc_data.topics.__file__).read_bytes()))
    graph, state = example.start(mesh)
    step, metrics = example.logged_step(mesh, graph, state, batch)
    batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec(None, "shard")))
    shardings = jax.tree.map(lambda x: x.sharding, state)
    bare = jax.jit(functools.partial(example.train_step, graph), out_shardings=shardings)
    moments = (each[1][0].mu for each in (bare(state, batch), step(metrics, state, batch)[0]))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), *moments)

    runs = {
        "no metrics": lambda: bare(state, batch),
        "all its metrics": lambda: step(metrics, state, batch),
    }
    times = timing.take_turns(runs, rounds=31)
    rows = [
        [name, timing.duration(each), f"{timing.ratio(each, times['no metrics']):.3f}"]
        for name, each in times.items()
    ]
    timing.show(f"Language model on {mesh.size} devices", ["Step", "Time", "Ratio"], rows)
