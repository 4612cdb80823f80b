"""One update of each task metric beside metrax, and the cost of their options and of `Top`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import timing

import jaxmetrics as jm

UPDATES = {256: 100, 65_536: 1}  # in one call, so that dispatch does not hide a small batch's cost
CLASSES, MANY_CLASSES = 10, 100
IMAGENET_21K = 21_841
TOP_SCORES = 1_000_000
IGNORING: dict[str, Callable[..., jm.Metric]] = {
    "Accuracy": functools.partial(jm.Accuracy, "x", "y"),
    "Classification": functools.partial(jm.Classification, "x", "y", CLASSES),
    "Calibration": functools.partial(jm.Calibration, "x", "y", from_logits=True),
}


class Contest(NamedTuple):
    metric: jm.Metric
    rivals: Sequence[Any]
    outputs: str
    truth: str
    convert: Callable[[jax.Array], jax.Array] = lambda outputs: outputs  # to what metrax takes


def argmax(logits: jax.Array) -> jax.Array:
    return logits.argmax(-1)


def contests() -> dict[str, Contest]:
    import metrax  # which the run on an accelerator does without

    class IoU:
        """metrax's mean IoU, over all classes."""

        @staticmethod
        def from_model_output(predictions: jax.Array, labels: jax.Array) -> Any:
            images = predictions[None, None], labels[None, None]
            return metrax.IoU.from_model_output(*images, CLASSES, jnp.arange(CLASSES))

    return {
        "Accuracy of classes": Contest(jm.Accuracy("x", "y"), [metrax.Accuracy], "guess", "class"),
        f"Accuracy of {CLASSES} logits": Contest(
            jm.Accuracy("x", "y"), [metrax.Accuracy], "logits", "class", argmax
        ),
        f"Accuracy of {MANY_CLASSES} logits": Contest(
            jm.Accuracy("x", "y"), [metrax.Accuracy], "many_logits", "class", argmax
        ),
        "Classification, 2 classes": Contest(
            jm.Classification("x", "y", 2, threshold=0.5),
            [metrax.Precision, metrax.Recall],
            "probability",
            "binary",
        ),
        f"Classification, {CLASSES} classes": Contest(
            jm.Classification("x", "y", CLASSES), [metrax.Accuracy, IoU], "logits", "class", argmax
        ),
        "Auc": Contest(
            jm.Auc("x", "y", from_logits=False),
            [metrax.AUCROC, metrax.AUCPR],
            "probability",
            "binary",
        ),
        "Calibration": Contest(
            jm.Calibration("x", "y", from_logits=False), [], "probability", "binary"
        ),
        "Regression": Contest(
            jm.Regression("x", "y"),
            [metrax.MSE, metrax.RMSE, metrax.MAE, metrax.RSQUARED],
            "probability",
            "target",
        ),
    }


def batches(shape: tuple[int, int]) -> dict[str, jax.Array]:
    rng = np.random.default_rng(0)
    arrays = {
        "logits": rng.normal(size=(*shape, CLASSES)),
        "many_logits": rng.normal(size=(*shape, MANY_CLASSES)),
        "guess": rng.integers(CLASSES, size=shape),
        "class": rng.integers(CLASSES, size=shape),
        "probability": rng.random(shape),
        "binary": rng.integers(2, size=shape),
        "target": rng.normal(size=shape),
    }
    return jax.tree.map(jnp.asarray, arrays)


def updating(update: Callable[..., Any], state: Any, *data: jax.Array) -> timing.Run:
    def over_batches(state: Any, *data: jax.Array) -> Any:
        return jax.lax.scan(lambda state, batch: (update(state, *batch), None), state, data)[0]

    return timing.looping(jax.jit(over_batches, donate_argnums=0), state, *data)


def ours(metrics: jm.Metrics, x: jax.Array, y: jax.Array) -> jm.Metrics:
    return metrics.update({"x": x, "y": y})


def compare(contest: Contest, data: dict[str, jax.Array]) -> list[str]:
    outputs, truth = data[contest.outputs], data[contest.truth]

    def measured(x: jax.Array, y: jax.Array) -> list[Any]:
        return [rival.from_model_output(contest.convert(x), y) for rival in contest.rivals]

    def theirs(states: list[Any], x: jax.Array, y: jax.Array) -> list[Any]:
        return [state.merge(new) for state, new in zip(states, measured(x, y), strict=True)]

    runs = {"ours": updating(ours, jm.Metrics({"score": contest.metric}), outputs, truth)}
    if contest.rivals:  # `empty()` has other types than an update gives, so it is no scan carry
        runs["theirs"] = updating(theirs, jax.jit(measured)(outputs[0], truth[0]), outputs, truth)
    times = timing.take_turns(runs, rounds=9)
    cells = [timing.duration([each / len(truth) for each in times[name]]) for name in runs]
    return [*cells, f"{timing.ratio(*times.values()):.2f}"] if contest.rivals else [*cells, "", ""]


def cost_of_ignore(data: dict[str, jax.Array]) -> list[str]:
    """For each metric, an update that ignores a tenth of its labels, over a plain one."""
    scores, labels = data["logits"], data["class"]
    padded, ratios = jnp.where(data["probability"] < 0.1, -100, labels), []
    for make in IGNORING.values():
        runs = {
            "with": updating(ours, jm.Metrics({"score": make(ignore=-100)}), scores, padded),
            "without": updating(ours, jm.Metrics({"score": make()}), scores, labels),
        }
        ratios.append(f"{timing.ratio(*timing.take_turns(runs, rounds=61).values()):.2f}")
    return ratios


def cost_of_top() -> list[str]:
    scores = jax.random.normal(jax.random.key(0), (TOP_SCORES,))
    metrics, top_k = (
        jm.Metrics({"top": jm.Top("x", 8, keep="y")}),
        jax.jit(jax.lax.top_k, static_argnums=1),
    )
    runs = {
        "ours": timing.looping(jax.jit(ours), metrics, scores, jnp.arange(TOP_SCORES)),
        "top_k": lambda: top_k(scores, 8),
    }
    times = timing.take_turns(runs)
    return [*map(timing.duration, times.values()), f"{timing.ratio(*times.values()):.2f}"]


def cost_of_many_classes(batch: int = 4096) -> list[str]:
    metrics = jm.Metrics({"score": jm.Classification("x", "y", IMAGENET_21K, confusion=False)})
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(metrics))
    guesses, labels = jax.random.randint(jax.random.key(0), (2, 1, batch), 0, IMAGENET_21K)
    times = timing.take_turns({"ours": updating(ours, metrics, guesses, labels)})
    return [f"{batch:,}", f"{size / 2**20:.2f} MiB", timing.duration(times["ours"])]


def over_a_vocabulary() -> None:
    """Accuracy of a language model's logits, beside one read of them."""
    shape = (8, 1024, 50_304) if timing.on_accelerator() else (1, 256, 50_304)
    logits = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    labels = logits.argmax(-1)
    runs = {"jnp.max": functools.partial(jax.jit(lambda x: x.max(-1)), logits)}
    runs["argmax"] = functools.partial(jax.jit(argmax), logits)
    for top_k, ties in itertools.product((1, 5), ("share", "first")):
        metrics = jm.Metrics({"score": jm.Accuracy("x", "y", top_k=top_k, ties=ties)})
        runs[f"top {top_k}, ties={ties!r}"] = timing.looping(jax.jit(ours), metrics, logits, labels)
    assert jm.summarize(runs["top 1, ties='first'"]())["score"] == 1
    times = timing.take_turns(runs)
    rows = [
        [name, timing.duration(each), f"{timing.ratio(each, times['jnp.max']):.2f}"]
        for name, each in times.items()
    ]
    timing.show(f"Accuracy of bfloat16{list(shape)}", ["Work", "Time", "Reads"], rows)


def options() -> None:
    rows = [[f"{size:,}", *cost_of_ignore(batches((n, size)))] for size, n in UPDATES.items()]
    timing.show("An update with ignore=, over one without", ["Batch", *IGNORING], rows)
    title = f"Classification(confusion=False) of {IMAGENET_21K:,} classes"
    timing.show(title, ["Batch", "State", "Update"], [cost_of_many_classes()])
    header = ["Top(k=8) with ids", "lax.top_k", "Ratio"]
    timing.show(f"The largest of {TOP_SCORES:,} scores", header, [cost_of_top()])


def main() -> None:
    over_a_vocabulary()
    if timing.on_accelerator():
        return
    rows = []
    for size, updates in UPDATES.items():
        data = batches((updates, size))
        rows += [[name, f"{size:,}", *compare(each, data)] for name, each in contests().items()]
    timing.show("Task metrics", ["Update", "Batch", "jaxmetrics", "metrax", "Ratio"], rows)
    options()
