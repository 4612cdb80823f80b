"""An equinox network learns scikit-learn's digits, with each batch cut over 2 devices.

The last batch of each pass is padded, and a mask keeps the padding out of every score. At the end
the scores are printed beside scikit-learn's, and the confusion matrix is in TensorBoard.

python examples/classifier.py [--epochs 10]
tensorboard --logdir runs/classifier
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn import datasets, model_selection
from sklearn import metrics as sk

import jaxmetrics as jm

DEVICES, BATCH = 2, 64
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
OPTIMIZER = optax.adam(3e-3)
TRAINING = {"loss": jm.Mean(), "accuracy": jm.Accuracy("logits", "labels")}
EVALUATION = {
    "loss": jm.Mean(),
    "top3": jm.Accuracy("logits", "labels", top_k=3),
    "digits": jm.Classification("logits", "labels", DIGITS),
    "calibration": jm.Calibration("logits", "labels", from_logits=True),
}


class Batch(NamedTuple):
    images: jax.Array
    labels: jax.Array
    is_real: jax.Array


def batches(images: np.ndarray, labels: np.ndarray, mesh: Mesh) -> Iterator[Batch]:
    """All of one size, so that each step compiles once."""
    for start in range(0, len(labels), BATCH):
        at = np.arange(start, start + BATCH)
        padded = (array.take(at, axis=0, mode="clip") for array in (images, labels))
        yield jax.device_put(Batch(*padded, at < len(labels)), NamedSharding(mesh, P("data")))


def forward(model: eqx.nn.MLP, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The loss to minimize, and the values that the metrics read."""
    logits = jax.vmap(model)(batch.images)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    values = {"loss": losses, "logits": logits, "labels": batch.labels}
    return losses.mean(where=batch.is_real), values


@eqx.filter_jit
def train_step(
    model: eqx.nn.MLP, moments: Any, metrics: jm.Metrics, batch: Batch
) -> tuple[eqx.nn.MLP, Any, jm.Metrics]:
    grads, values = eqx.filter_grad(forward, has_aux=True)(model, batch)
    updates, moments = OPTIMIZER.update(grads, moments)
    return eqx.apply_updates(model, updates), moments, metrics.update(values, mask=batch.is_real)


@eqx.filter_jit
def eval_step(model: eqx.nn.MLP, metrics: jm.Metrics, batch: Batch) -> jm.Metrics:
    return metrics.update(forward(model, batch)[1], mask=batch.is_real)


def print_beside_scikit_learn(results: Any, logits: np.ndarray, labels: np.ndarray) -> None:
    predicted, probabilities = logits.argmax(axis=-1), np.asarray(jax.nn.softmax(logits))
    digits, macro = results["digits"], {"average": "macro", "zero_division": 0}
    rows = {
        "loss": (results["loss"], sk.log_loss(labels, probabilities)),
        "top3": (results["top3"], sk.top_k_accuracy_score(labels, logits, k=3)),
        "accuracy": (digits["accuracy"], sk.accuracy_score(labels, predicted)),
        "precision": (digits["precision"], sk.precision_score(labels, predicted, **macro)),
        "recall": (digits["recall"], sk.recall_score(labels, predicted, **macro)),
        "f1": (digits["f1"], sk.f1_score(labels, predicted, **macro)),
        "iou": (digits["iou"], sk.jaccard_score(labels, predicted, **macro)),
        "brier": (results["calibration"]["brier"], sk.brier_score_loss(labels, probabilities)),
    }
    print(f"{'':10}{'jaxmetrics':>12}{'scikit-learn':>14}")
    for name, (ours, theirs) in rows.items():
        print(f"{name:10}{ours:12.5f}{theirs:14.5f}")


def run(epochs: int, out: Path) -> None:
    images, labels = datasets.load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = model_selection.train_test_split(
        images.astype(np.float32) / 16, labels, random_state=0
    )
    devices = jax.devices()[:DEVICES]
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    model = eqx.nn.MLP(64, len(DIGITS), width_size=64, depth=1, key=jax.random.key(0))
    moments = OPTIMIZER.init(eqx.filter(model, eqx.is_array))
    model, moments, training, evaluation = eqx.filter_shard(
        (model, moments, jm.Metrics(TRAINING), jm.Metrics(EVALUATION)), NamedSharding(mesh, P())
    )
    shown = ["train", "eval/loss", "eval/digits/accuracy", "eval/digits/f1"]
    writers = [jm.writers.Console(keys=shown), jm.writers.TensorBoard(out, resume_step=0)]
    random = np.random.default_rng(0)
    with jm.Reporter(writers) as reporter:
        for epoch in range(1, epochs + 1):
            order = random.permutation(len(train_labels))
            for batch in batches(train_images[order], train_labels[order], mesh):
                model, moments, training = train_step(model, moments, training, batch)
                jax.block_until_ready(moments)  # simulated devices can deadlock behind a long queue
            for batch in batches(test_images, test_labels, mesh):
                evaluation = eval_step(model, evaluation, batch)
            results = jm.summarize(evaluation)
            training = reporter.report(training, epoch, prefix="train")
            evaluation = reporter.report(evaluation, epoch, prefix="eval")
    logits = np.asarray(jax.vmap(model)(test_images))
    print_beside_scikit_learn(results, logits, test_labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier of handwritten digits.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/classifier"))
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    run(options.epochs, options.out)


if __name__ == "__main__":
    main()
