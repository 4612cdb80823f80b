"""`ignore`, `average`, `multilabel`, `confusion` and `ties`, against scikit-learn."""

import itertools
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sklearn import metrics as sk

import jaxmetrics as jm
from jaxmetrics import logs
from tests.stats.tasks import cases
from tests.stats.tasks.together import assert_close, scored, update

SEEDS = range(int(os.environ.get("JAXMETRICS_SEEDS", "2")))
SIZE, CLASSES, IGNORE = 96, 6, (-100, 2)
SCORES = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "iou": sk.jaccard_score,
}


def tags(**options):
    return jm.Classification("p", "tags", CLASSES, multilabel=True, threshold=0.5, **options)


DECLARATION = {
    "top2": jm.Accuracy("x", "y", top_k=2, ignore=IGNORE, ties="share"),
    "calibration": jm.Calibration("x", "y", from_logits=True, ignore=IGNORE),
    "matrix": jm.Classification("x", "y", CLASSES, ignore=IGNORE, average="weighted"),
    "sums": jm.Classification("x", "y", CLASSES, ignore=IGNORE, confusion=False),
    "multilabel": tags(average="micro"),
}


def sample(seed):
    """Class 4 is never a label, and class 5 never occurs. Logits tie, and padding's are NaN."""
    rng = np.random.default_rng(seed)
    labels = rng.choice([-100, 0, 1, 2, 3], SIZE).astype(np.int32)
    logits = np.round(rng.normal(size=(SIZE, CLASSES)) + (labels[:, None] == np.arange(CLASSES)))
    logits[:, 5], logits[labels == -100] = -9, np.nan
    flags = rng.random((SIZE, CLASSES)) < [0.5, 0.2, 0.1, 0.9, 0, 0]
    p = np.clip(rng.normal(0.2 + 0.6 * flags, [0.2] * 5 + [0]), 0, 1)
    values = {"x": logits.astype("f4"), "y": labels, "p": p.astype("f4"), "tags": flags}
    return values, rng.random(SIZE) < 0.8, rng.lognormal(size=SIZE).astype("f4")


def shared_accuracy(scores, labels, weights, k):
    """scikit-learn's accuracy, averaged over every order of the classes that can matter."""
    hits = []
    for row, label in zip(scores, labels, strict=True):
        tied = np.flatnonzero(row == row[label])
        orders = list(itertools.permutations(tied))
        hits.append(np.mean([(row > row[label]).sum() + x.index(label) < k for x in orders]))
    return np.average(hits, weights=weights)


def report(predicted, labels, weights, average, classes):
    """With the averages over `classes`. All other classes are NaN."""
    given = {"y_true": labels, "y_pred": predicted, "sample_weight": weights}
    every = {"labels": np.arange(CLASSES), "average": None, **given}
    by_class = {n: SCORES[n](**every, zero_division=np.nan) for n in ("precision", "recall", "f1")}
    by_class["iou"] = sk.jaccard_score(**every, zero_division=0) + 0 * by_class["f1"]
    is_scored = np.isin(np.arange(CLASSES), classes)
    return {
        "accuracy": sk.accuracy_score(**given),
        "by_class": {name: np.where(is_scored, x, np.nan) for name, x in by_class.items()},
        **{
            name: score(**given, labels=classes, average=average, zero_division=0)
            for name, score in SCORES.items()
        },
    }


def single_report(values, valid, weights, average):
    kept = valid & ~np.isin(values["y"], IGNORE)
    predicted, labels = values["x"][kept].argmax(-1), values["y"][kept]
    classes = np.setdiff1d(np.union1d(predicted, labels), IGNORE)
    return report(predicted, labels, weights[kept].astype(float), average, classes)


def multi_report(values, valid, weights, average):
    flags = values["p"][valid] > 0.5, values["tags"][valid]
    return report(*flags, weights[valid].astype(float), average, np.arange(CLASSES))


def expected(values, valid, weights):
    kept = valid & ~np.isin(values["y"], IGNORE)
    x, y, w = (each[kept] for each in (values["x"].astype(float), values["y"], weights))
    matrix = sk.confusion_matrix(y, x.argmax(-1), sample_weight=w, labels=range(CLASSES))
    return {
        "top2": shared_accuracy(x, y, w, 2),
        "calibration": cases.calibration(cases.probabilities_of(x), y, w),
        "matrix": single_report(values, valid, weights, "weighted") | {"confusion": matrix},
        "sums": single_report(values, valid, weights, "macro"),
        "multilabel": multi_report(values, valid, weights, "micro"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_every_option_with_masks_and_weights_on_four_devices(axis_type):
    for seed in SEEDS:
        values, valid, weights = sample(seed)
        with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(axis_type,))):
            sharded = jax.device_put((jm.Weighted(values, weights), valid), P("data"))
            metrics = update(jm.Metrics(DECLARATION), *sharded)
        assert_close(jm.summarize(jax.device_get(metrics)), expected(values, valid, weights))


@pytest.mark.slow
@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_a_checkpoint_restores_under_each_average(average):
    def declared(average):
        one = jm.Classification("x", "y", CLASSES, ignore=IGNORE, confusion=False, average=average)
        return jm.Metrics({"one": one, "many": tags(average=average)})

    for seed in SEEDS:
        values, valid, weights = given = sample(seed)
        saved = update(declared("macro"), jm.Weighted(values, weights), valid)
        wanted = {"one": single_report(*given, average), "many": multi_report(*given, average)}
        for restored in (
            jm.from_checkpoint(jm.to_checkpoint(saved), declared(average)),
            serialization.from_bytes(declared(average), serialization.to_bytes(saved)),
        ):
            assert_close(jm.summarize(restored), wanted)


@pytest.mark.slow
def test_under_by_in_a_tap_under_vmap():
    values, valid, weights = sample(0)
    groups, names = np.arange(SIZE) % 5, tuple("abcde")

    def tap(values, group, valid, weight):
        for key, metric in DECLARATION.items():
            sources = {name: values[name] for name in metric.sources} | {"group": group}
            jm.tap(key, jm.Weighted(sources, weight), jm.By("group", metric, names), mask=valid)

    _, metrics = jax.jit(jm.collect(jax.vmap(tap)))(jm.Metrics(), values, groups, valid, weights)
    results = {key: each["b"] for key, each in jm.summarize(metrics).items()}
    assert_close(results, expected(values, valid & (groups == 1), weights))


@pytest.mark.slow
def test_in_the_host_loggers():
    values, valid, weights = sample(0)
    log = logs.init("task_options")
    try:
        log.add_metrics(DECLARATION)
        for rows in np.split(np.arange(SIZE), [7]):
            part = jax.tree.map(lambda x, rows=rows: x[rows], values)
            part["y"], part["tags"] = (
                jm.Weighted(jm.Masked(part[name], valid[rows]), weights[rows])
                for name in ("y", "tags")
            )
            log.put(**part)
        assert_close(log.summarize(), expected(values, valid, weights))
    finally:
        logs.close()
    logger, restored = jm.MetricsLogger(), jm.MetricsLogger()
    logger.log_metrics(update(jm.Metrics(DECLARATION), jm.Weighted(values, weights), valid))
    restored.set_state(logger.get_state())
    assert_close(restored.reduce(), expected(values, valid, weights))


def test_no_data_is_nan():
    values, valid, weights = sample(0)
    metrics = update(jm.Metrics(DECLARATION), jm.Weighted(values, weights), valid & False)
    results = jm.summarize(metrics)
    assert not results["matrix"].pop("confusion").any()
    assert all(np.isnan(result).all() for result in jax.tree.leaves(results))


def test_a_multilabel_example_is_skipped_whole_and_counted_once():
    values, valid, weights = sample(0)
    values["p"][0, 2:4], weights[1], valid[:2] = np.nan, np.nan, True
    results = jm.summarize(update(jm.Metrics(DECLARATION), jm.Weighted(values, weights), valid))
    assert results["_nonfinite"]["multilabel"] == 2
    valid[:2] = False
    assert_close(results["multilabel"], multi_report(values, valid, weights, "micro"))
    with pytest.raises(ValueError, match=r"mask .* has shape \(96, 6\).*shape \(96,\)"):
        update(jm.Metrics(DECLARATION), values, values["tags"])


@pytest.mark.slow
def test_multilabel_follows_the_laws_for_each_element_of_a_shape():
    def flags(rng, shape):
        return rng.random((*shape, CLASSES)).astype("f4"), rng.random((*shape, CLASSES)) < 0.5

    def reference(values, valid, weights):
        heads = [{"p": values[0][:, :, n], "tags": values[1][:, :, n]} for n in range(2)]
        reports = [multi_report(head, valid, weights, "macro") for head in heads]
        return jax.tree.map(lambda *each: np.stack(each), *reports)

    jm.testing.check_metric(tags(shape=(2,)), reference=reference, sample=flags, weighted=True)


def test_a_model_that_always_says_no_has_a_binary_f1_of_zero():
    labels, metric = np.arange(100) < 3, jm.Classification("x", "y", 2, average="binary")
    for predicted in (np.zeros(100, bool), np.arange(100) % 2 == 0):
        results = scored(metric, predicted, labels)["m"]
        for name, score in SCORES.items():
            assert results[name] == pytest.approx(score(labels, predicted, zero_division=0))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, jnp.bfloat16])
def test_an_ignored_label_matches_only_itself_in_any_type(dtype):
    labels = np.array([255, 156, 1, 0]).astype(dtype)  # 156 is -100 in eight bits
    metric = jm.Accuracy("x", "y", ignore=(255, -100, 2**40))
    assert scored(metric, np.array([0, 156, 1, 1]), labels) == {"m": pytest.approx(2 / 3)}


def test_ignored_labels_may_be_the_codes_of_by():
    by_label = jm.By("y", jm.Accuracy("x", "y", ignore=-100), ("a", "b"))
    assert scored(by_label, np.array([0, 0, 0]), np.array([0, 1, -100])) == {"m": {"a": 1, "b": 0}}


@pytest.mark.parametrize("count", [200, 201, 21_841])
def test_many_classes_take_little_state_and_few_keys(count):
    names = [f"n{code}" for code in range(count)]
    metric = jm.Classification("x", "y", names, confusion=False, ignore="n7")
    metrics = jm.Metrics({"m": metric})
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(metrics)) < 25 * count
    recall = jax.eval_shape(lambda: metric.compute(metric.init()))["by_class"]["recall"]
    assert len(jax.tree.leaves(recall)) == (count if count <= 200 else 1)
    if count > 1000:
        labels, other = np.random.default_rng(0).integers(count, size=(2, 50_000))
        predicted, kept = np.where(other % 2, labels, other), labels != 7
        classes = np.setdiff1d(np.union1d(labels[kept], predicted[kept]), 7)
        wanted = sk.f1_score(labels[kept], predicted[kept], labels=classes, average="macro")
        assert scored(metric, predicted, labels)["m"]["f1"] == pytest.approx(wanted)


def test_another_average_under_one_key_is_refused_by_name():
    with pytest.raises(ValueError, match=r"but now got .*average='micro'"):
        jm.Metrics({"m": tags()}).declare({"m": tags(average="micro")})
    assert pickle.loads(pickle.dumps(tags(average="micro"))) != tags()


def test_a_yes_or_no_task_is_scored_on_its_positives():
    always_no = scored(
        jm.Classification("x", "y", 2, threshold=0.5), np.zeros(100), np.arange(100) < 3
    )
    assert always_no["m"]["f1"] == 0
    for classes, options, average in [
        (2, {}, "binary"),
        (("no", "yes"), {"threshold": 0}, "binary"),
        (("cat", "dog"), {}, "macro"),
        (2, {"multilabel": True, "threshold": 0}, "macro"),
        (2, {"ignore": 1}, "macro"),
        (3, {}, "macro"),
    ]:
        assert jm.Classification("x", "y", classes, **options).average == average
