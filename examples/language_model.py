"""A transformer learns a text, with its parameters sharded over 4 devices under plain `jit`.

Every metric is measured where its value lies, so no gradient is gathered or copied for them.

python examples/language_model.py [--text FILE] [--steps 100]
"""

import argparse
import functools
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from transformer import LENGTH, Transformer

import jaxmetrics as jm

DEVICES, MICROBATCHES, BATCH, REPORT_EVERY = 4, 2, 32, 10
PADDING = -1
MAGNITUDES = np.geomspace(1e-8, 1, 16)
GRADIENT_HISTOGRAM = jm.Histogram([*-MAGNITUDES[::-1], 0, *MAGNITUDES])
TOP_5 = jm.Accuracy("logits", "labels", top_k=5)
DERIVED = {
    "perplexity": jm.Derived(jnp.exp, "loss"),
    "activation_rms": jm.Derived(lambda layers: jax.tree.map(jnp.sqrt, layers), "mean_square"),
}
OPTIMIZER = jm.watch(optax.adamw(3e-3))

Tree = Any


def batches(text: bytes, size: int = BATCH) -> Iterator[np.ndarray]:
    """Random lines of the text, cut or padded to one length."""
    lines = [line[: LENGTH + 1] for line in map(bytes.strip, text.splitlines()) if len(line) > 1]
    if not lines:
        raise SystemExit("The text has no line of two bytes or more to learn from.")
    random = np.random.default_rng(0)
    while True:
        tokens = np.full((MICROBATCHES * size, LENGTH + 1), PADDING, np.int32)
        for row, number in zip(tokens, random.integers(len(lines), size=len(tokens)), strict=True):
            row[: len(lines[number])] = list(lines[number])
        yield tokens.reshape(MICROBATCHES, size, -1)


def logits_of(graph: Any, params: Tree, tokens: jax.Array) -> jax.Array:
    return nnx.merge(graph, params)(jnp.maximum(tokens[:, :-1], 0))


def summed_loss(graph: Any, params: Tree, tokens: jax.Array) -> jax.Array:
    logits, labels = logits_of(graph, params, tokens), tokens[:, 1:]
    is_real = labels != PADDING
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), jnp.maximum(labels, 0)
    )
    jm.tap("loss", losses, mask=is_real)  # each token counts once, however its line is padded
    jm.tap("tokens", is_real, jm.Counter())
    jm.tap("top5", {"logits": logits, "labels": labels}, TOP_5, mask=is_real)
    return jnp.sum(losses, where=is_real)


def train_step(graph: Any, state: tuple[Tree, Tree], batch: jax.Array) -> tuple[Tree, Tree]:
    params, moments = state

    def accumulate(total: Tree, tokens: jax.Array) -> tuple[Tree, None]:
        return optax.tree.add(total, jax.grad(summed_loss, 1)(graph, params, tokens)), None

    total, _ = jax.lax.scan(accumulate, optax.tree.zeros_like(params), batch)
    grads = optax.tree.scale(1 / jnp.sum(batch[..., 1:] != PADDING), total)
    jm.tap("grad", grads, jm.Summary())
    jm.tap("grad_histogram", grads, GRADIENT_HISTOGRAM)
    updates, moments = OPTIMIZER.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments


def start(mesh: Mesh) -> tuple[Any, tuple[Tree, Tree]]:
    """The model's graph, and its parameters and moments, each cut along its last axis."""
    graph, _ = nnx.split(nnx.eval_shape(lambda: Transformer(nnx.Rngs(0))))

    def initialize() -> tuple[Tree, Tree]:
        params = nnx.to_pure_dict(nnx.state(Transformer(nnx.Rngs(0))))
        return params, OPTIMIZER.init(params)

    def cut(leaf: jax.Array) -> NamedSharding:
        return NamedSharding(mesh, P(*[None] * (leaf.ndim - 1), "shard") if leaf.ndim else P())

    return graph, jax.jit(initialize, out_shardings=jax.tree.map(cut, jax.eval_shape(initialize)))()


def logged_step(mesh: Mesh, graph: Any, state: Tree, batch: np.ndarray) -> tuple[Any, jm.Metrics]:
    """The jitted `(metrics, state, batch) -> (state, metrics)`, and its empty metrics."""
    everywhere, shardings = NamedSharding(mesh, P()), jax.tree.map(lambda x: x.sharding, state)
    step = jm.collect(functools.partial(train_step, graph))
    metrics = jm.Metrics(DERIVED)
    metrics = metrics.declare(jax.eval_shape(step, metrics, state, batch)[1])
    inputs = everywhere, shardings, NamedSharding(mesh, P(None, "shard"))
    jitted = jax.jit(step, in_shardings=inputs, out_shardings=(shardings, everywhere))
    return jitted, jax.device_put(metrics, everywhere)


def make_mesh() -> Mesh:
    devices = jax.devices()[: np.gcd(jax.device_count(), DEVICES)]
    return jax.make_mesh((len(devices),), ("shard",), (AxisType.Auto,), devices=devices)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small transformer on a text file.")
    parser.add_argument("--text", type=Path, default=Path(pydoc_data.topics.__file__))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/language_model"))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)

    mesh, data = make_mesh(), batches(options.text.read_bytes())
    graph, state = start(mesh)
    step, metrics = logged_step(mesh, graph, state, next(data))
    shown = ["loss", "perplexity", "top5", "tokens_per_second", "activation_rms", "dead_units"]
    writers = [
        jm.writers.Console(keys=shown),
        jm.writers.Jsonl(options.out, resume_step=0),
        jm.writers.TensorBoard(options.out, resume_step=0),
    ]
    with jm.Reporter(writers) as reporter:
        for number in range(1, options.steps + 1):
            (state, metrics), previous = step(metrics, state, next(data)), state
            jax.block_until_ready(previous)  # simulated devices can deadlock behind a long queue
            if number % REPORT_EVERY == 0 or number == options.steps:
                metrics = reporter.report(metrics, step="tokens", rates="tokens")


if __name__ == "__main__":
    main()
