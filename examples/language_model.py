"""A transformer of 12 layers learns a text, and logs every layer and every gradient.

It runs on the GPUs that it finds, or else on 4 simulated CPU devices, with its parameters sharded
under plain `jit`. Every metric is measured where its value lies, so no value is gathered for them.
The default text is Python's language reference.

python examples/language_model.py [--text FILE] [--size gpt2] [--steps 100]
"""

import argparse
import functools
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from transformer import SIZES, Size, Transformer

import jaxmetrics as jm

DEVICES, MICROBATCHES, REPORT_EVERY = 4, 2, 10
PADDING = -1
MAGNITUDES = np.geomspace(1e-8, 1, 16)
GRADIENT_HISTOGRAM = jm.Histogram([*-MAGNITUDES[::-1], 0, *MAGNITUDES])
TOP_5 = jm.Accuracy("logits", "labels", top_k=5)
HARDEST = jm.Top("loss", 3, keep="start")
DERIVED = {"perplexity": jm.Derived(jnp.exp, "loss")}
OPTIMIZER = jm.watch(optax.adamw(1e-3), over=jm.Summary(), stacked="blocks")

Tree = Any


class Passages(NamedTuple):
    tokens: jax.Array  # [microbatches, batch, length + 1]
    starts: jax.Array  # where each begins in the text


def default_text() -> bytes:
    return "\n".join(pydoc_data.topics.topics.values()).encode()


def batches(text: bytes, size: Size) -> Iterator[Passages]:
    """Random passages of the text, padded where it ends."""
    if len(text) < 2:
        raise SystemExit("The text needs two bytes or more to learn from.")
    padded = np.append(np.frombuffer(text, np.uint8), np.full(size.length, PADDING, np.int16))
    random = np.random.default_rng(0)
    while True:
        starts = random.integers(len(text) - 1, size=(MICROBATCHES, size.batch), dtype=np.int32)
        yield Passages(padded[starts[..., None] + np.arange(size.length + 1)].astype("i4"), starts)


def logits_of(graph: Any, params: Tree, tokens: jax.Array) -> jax.Array:
    # Logs each layer's output and its gradient, without the padding. The model has no taps.
    model = jm.instrument(nnx.merge(graph, params), include="blocks", mask=tokens[:, 1:] != PADDING)
    return model(jnp.maximum(tokens[:, :-1], 0))


def summed_loss(graph: Any, params: Tree, passages: Passages) -> jax.Array:
    logits, labels = logits_of(graph, params, passages.tokens), passages.tokens[:, 1:]
    is_real = labels != PADDING
    losses = optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), jnp.maximum(labels, 0)
    )
    jm.tap("loss", losses, mask=is_real)  # each token counts once, however its passage is padded
    jm.tap("tokens", is_real, jm.Counter())
    jm.tap("top5", {"logits": logits, "labels": labels}, TOP_5, mask=is_real)
    jm.tap("hardest", {"loss": losses.mean(1, where=is_real), "start": passages.starts}, HARDEST)
    return jnp.sum(losses, where=is_real)


def train_step(graph: Any, state: tuple[Tree, Tree], batch: Passages) -> tuple[Tree, Tree]:
    params, moments = state

    def accumulate(total: Tree, passages: Passages) -> tuple[Tree, None]:
        return optax.tree.add(total, jax.grad(summed_loss, 1)(graph, params, passages)), None

    total, _ = jax.lax.scan(accumulate, optax.tree.zeros_like(params), batch)
    grads = optax.tree.scale(1 / jnp.sum(batch.tokens[..., 1:] != PADDING), total)
    jm.tap("grad", grads, jm.Summary())
    jm.tap("grad_histogram", grads, GRADIENT_HISTOGRAM)
    updates, moments = OPTIMIZER.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments


def make_mesh() -> Mesh:
    devices = jax.devices()[: np.gcd(jax.device_count(), DEVICES)]
    return jax.make_mesh((len(devices),), ("shard",), (AxisType.Auto,), devices=devices)


def start(mesh: Mesh, size: Size) -> tuple[Any, tuple[Tree, Tree]]:
    """The model's graph, and its parameters and moments, each cut along its last axis."""
    graph, _ = nnx.split(nnx.eval_shape(lambda: Transformer(size, nnx.Rngs(0))))

    def initialize() -> tuple[Tree, Tree]:
        params = nnx.to_pure_dict(nnx.state(Transformer(size, nnx.Rngs(0))))
        return params, OPTIMIZER.init(params)

    def cut(leaf: jax.Array) -> NamedSharding:
        return NamedSharding(mesh, P(*[None] * (leaf.ndim - 1), "shard") if leaf.ndim else P())

    return graph, jax.jit(initialize, out_shardings=jax.tree.map(cut, jax.eval_shape(initialize)))()


def logged_step(mesh: Mesh, graph: Any, state: Tree, **options: Any) -> Any:
    """The jitted `(metrics, state, batch) -> (state, metrics)`. The options are `collect`'s."""
    everywhere, shardings = NamedSharding(mesh, P()), jax.tree.map(lambda x: x.sharding, state)
    return jax.jit(
        jm.collect(functools.partial(train_step, graph), **options),
        in_shardings=(everywhere, shardings, NamedSharding(mesh, P(None, "shard"))),
        out_shardings=(shardings, everywhere),
    )


def empty_metrics(mesh: Mesh, step: Any, state: Tree, batch: Passages) -> jm.Metrics:
    """A state with every key that the step taps, so that the step compiles only once."""
    metrics = jm.Metrics(DERIVED)
    metrics = metrics.declare(jax.eval_shape(step, metrics, state, batch)[1])
    return jax.device_put(metrics, NamedSharding(mesh, P()))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a transformer on a text file.")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--size", choices=SIZES, default="small", help="gpt2 needs an accelerator")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/language_model"))
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)

    mesh, size = make_mesh(), SIZES[options.size]
    data = batches(options.text.read_bytes() if options.text else default_text(), size)
    graph, state = start(mesh, size)
    # Both steps say where the first NaN arose. Only the step before a report makes histograms.
    full = logged_step(mesh, graph, state, locate=True)
    light = logged_step(mesh, graph, state, locate=True, skip="grad_histogram")
    metrics = empty_metrics(mesh, full, state, next(data))
    shown = ["loss", "perplexity", "top5", "tokens_per_second", "model/blocks/*/rms"]
    writers = [
        jm.writers.Console(keys=shown),
        jm.writers.Jsonl(options.out, resume_step=0),
        jm.writers.TensorBoard(options.out, resume_step=0),
    ]
    with jm.Reporter(writers) as reporter:
        for number in range(1, options.steps + 1):
            reports = number % REPORT_EVERY == 0 or number == options.steps
            step, previous = full if reports else light, state
            state, metrics = step(metrics, state, next(data))
            jax.block_until_ready(previous)  # simulated devices can deadlock behind a long queue
            if reports:
                metrics = reporter.report(metrics, step="tokens", rates="tokens")


if __name__ == "__main__":
    main()
