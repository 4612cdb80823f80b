"""Fine-tunes a pretrained GPT-2 on a text, and logs every module without editing the model.

The first report is of the model as it was downloaded. Its residual stream, `model/h/output`, has
activations of over 1,000 in the middle layers. The default text is Python's language reference.

python examples/fine_tune.py [--model openai-community/gpt2] [--text FILE] [--steps 50]
jaxmetrics plot runs/fine_tune
"""

import argparse
import functools
import pydoc_data.topics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gpt2
import jax
import numpy as np
import optax

import jaxmetrics as jm

REPORT_EVERY = 10
OPTIMIZER = jm.watch(optax.adamw(3e-5), stacked="params/h")

Tree = Any


def loss(model: gpt2.Gpt2, params: Tree, tokens: jax.Array) -> jax.Array:
    logits = jm.instrument(model.apply)(params, tokens[:, :-1])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jm.tap("loss", losses).mean()


def train_step(model: gpt2.Gpt2, state: tuple[Tree, Tree], tokens: jax.Array) -> tuple[Tree, Tree]:
    params, moments = state
    updates, moments = OPTIMIZER.update(jax.grad(loss, 1)(model, params, tokens), moments, params)
    return optax.apply_updates(params, updates), moments


def batches(tokens: np.ndarray, batch: int, length: int) -> Iterator[np.ndarray]:
    """Random passages, each with one more token to predict."""
    random = np.random.default_rng(0)
    while True:
        yield tokens[random.integers(len(tokens) - length, size=(batch, 1)) + np.arange(length + 1)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a pretrained GPT-2 on a text file.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    parser.add_argument("--out", type=Path, default=Path("runs/fine_tune"))
    options = parser.parse_args(arguments)

    reference = "\n".join(pydoc_data.topics.topics.values())
    text = options.text.read_text("utf-8-sig") if options.text else reference
    model, params, tokenizer = gpt2.load(options.model)
    tokens = np.array(tokenizer.compile().encode(text).ids, np.int32)
    longest = min(len(tokens) - 1, model.config.n_positions)
    if not 0 < options.length <= longest:
        parser.error(f"this model and text allow a --length of at most {max(longest, 0)} tokens")
    data = batches(tokens, options.batch, options.length)

    step = jax.jit(jm.collect(functools.partial(train_step, model), locate=True), donate_argnums=1)
    state = params, OPTIMIZER.init(params)
    metrics = jm.Metrics().declare(jax.eval_shape(step, jm.Metrics(), state, next(data))[1])
    shown = [
        "loss",
        "model/h/output/max_abs",
        "model/h/output_grad/rms",
        "optimizer/grad_norm/total",
    ]
    writers = [jm.writers.Console(keys=shown), jm.writers.Jsonl(options.out, resume_step=0)]
    with jm.Reporter(writers) as reporter:
        for number in range(1, options.steps + 1):
            state, metrics = step(metrics, state, next(data))
            if number in (1, options.steps) or number % REPORT_EVERY == 0:
                metrics = reporter.report(metrics, step=number)


if __name__ == "__main__":
    main()
