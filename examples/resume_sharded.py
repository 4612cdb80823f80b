"""A small language model under `shard_map`, whose curves survive being killed.

Kill it at any moment and run it again, on any number of devices: it carries on from its last
checkpoint, and the curves are those of a run that was never stopped.

python examples/resume_sharded.py --devices 4 --out runs/resume
python examples/resume_sharded.py --devices 2 --out runs/resume
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.training.train_state import TrainState

import jaxmetrics as jm

VOCABULARY, BATCH, LENGTH = 32, 48, 24
PADDING = -1
REPORT_EVERY, SAVE_EVERY = 10, 25  # a checkpoint may fall between two reports


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, 32, name="embed")(tokens)
        x = nn.gelu(nn.Dense(64, name="hidden")(x))
        return nn.Dense(VOCABULARY, name="output")(x)


def batch_at(step: int) -> np.ndarray:
    """Padded random walks. They depend on the step alone, so a resumed run sees the same ones."""
    random = np.random.default_rng(step)
    tokens = random.integers(1, 4, (BATCH, LENGTH)).cumsum(axis=1) % VOCABULARY
    lengths = random.integers(2, LENGTH + 1, (BATCH, 1))
    return np.where(np.arange(LENGTH) < lengths, tokens, PADDING)


def start() -> tuple[TrainState, jm.Metrics]:
    model = Model()
    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros(1, int))["params"]
    metrics = jm.Metrics(
        {
            "loss": jm.Mean(),
            "tokens": jm.Counter(),
            # Every device has the whole gradient, so its norms count once.
            "grad_norm": {layer: jm.Replicated(jm.Mean()) for layer in params},
        }
    )
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(1e-3)), metrics


def train_step(
    state: TrainState, metrics: jm.Metrics, batch: jax.Array
) -> tuple[TrainState, jm.Metrics]:
    """One step on one device's share of the batch."""
    inputs, targets = batch[:, :-1].clip(0), batch[:, 1:]
    is_token = targets != PADDING
    tokens = is_token.sum()

    def loss_of(params: Any) -> tuple[jax.Array, jax.Array]:
        logits = state.apply_fn({"params": params}, inputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets.clip(0))
        local = losses.mean(where=is_token)
        return jax.lax.psum(local * tokens, "data") / jax.lax.psum(tokens, "data"), local

    grads, loss = jax.grad(loss_of, has_aux=True)(state.params)
    metrics = metrics.update(
        {
            # Devices and steps differ in their number of tokens, so a mean of means would be off.
            "loss": jm.Weighted(loss, tokens),
            "tokens": tokens,
            "grad_norm": {layer: optax.tree.norm(grad) for layer, grad in grads.items()},
        }
    )
    return state.apply_gradients(grads=grads), metrics


def save(folder: Path, state: TrainState, metrics: jm.Metrics) -> None:
    """One rename publishes both files, so they are from the same step whenever a kill comes."""
    partial = folder / "partial"
    jm.save(partial / "metrics.npz", metrics.combine())  # combined, it suits any device count
    (partial / "model.msgpack").write_bytes(serialization.to_bytes(state))
    partial.rename(folder / f"step_{int(state.step):09}")
    for older in sorted(folder.glob("step_*"))[:-1]:
        shutil.rmtree(older)


def restore(folder: Path, state: TrainState, metrics: jm.Metrics) -> tuple[TrainState, jm.Metrics]:
    """The newest checkpoint, or the fresh state if there is none."""
    if newest := max(folder.glob("step_*"), default=None):
        state = serialization.from_bytes(state, (newest / "model.msgpack").read_bytes())
        metrics = jm.load(newest / "metrics.npz", metrics)
    return state.replace(step=np.int32(state.step)), metrics


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small model that resumes after a kill.")
    parser.add_argument("--devices", type=int, default=2, choices=[1, 2, 3, 4, 6, 8])
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="runs/resume")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)  # an accelerator still comes first

    state, metrics = restore(args.out / "checkpoints", *start())
    resume_step = int(state.step)
    print(f"Starting from step {resume_step} on {args.devices} device(s)", flush=True)
    metrics = metrics.split(args.devices)  # what was restored still counts once

    jax.set_mesh(jax.make_mesh((args.devices,), ("data",)))
    whole, split = jax.P(), jax.P("data")
    state, metrics = jax.device_put(state, whole), jax.device_put(metrics, split)
    step_on_all = jax.jit(jax.shard_map(train_step, out_specs=(whole, split)))

    # Whatever the killed run logged after its last checkpoint is about to be trained again.
    writers: list[jm.Writer] = [
        jm.writers.Console(total=args.steps),
        jm.writers.Jsonl(args.out, resume_step=resume_step),
        jm.writers.TensorBoard(args.out, resume_step=resume_step),
    ]
    with jm.Reporter(writers) as reporter:
        for step in range(resume_step + 1, args.steps + 1):
            batch = jax.device_put(batch_at(step), split)
            jax.block_until_ready(state)  # simulated CPU devices can deadlock on a long queue
            state, metrics = step_on_all(state, metrics, batch)
            if step % REPORT_EVERY == 0:
                metrics = reporter.report(metrics, step, axes=["device"], rates=["tokens"])
            if step % SAVE_EVERY == 0 or step == args.steps:
                reporter.flush()  # else a kill could lose records from before the checkpoint
                save(args.out / "checkpoints", state, metrics)


if __name__ == "__main__":
    main()
