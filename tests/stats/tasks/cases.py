"""The task metrics, with inputs for them and scikit-learn's answers."""

import numpy as np
from scipy.special import expit, softmax
from sklearn import metrics as sk

import jaxmetrics as jm
from tests.catalogue import Case


def accuracy(scores, labels, weights=None, top_k=1):
    """A label that ties takes each of the tied places equally often."""
    own = np.take_along_axis(scores, labels[:, None], axis=-1)
    is_tied = -np.sort(-scores, axis=-1) == own
    return np.average(is_tied[:, :top_k].sum(axis=-1) / is_tied.sum(axis=-1), weights=weights)


def classification(predicted, labels, weights=None, classes=4, average="macro"):
    functions = {
        "precision": sk.precision_score,
        "recall": sk.recall_score,
        "f1": sk.f1_score,
        "iou": sk.jaccard_score,
    }
    every = {"labels": np.arange(classes), "sample_weight": weights}
    return {
        "accuracy": sk.accuracy_score(labels, predicted, sample_weight=weights),
        **{
            name: score(labels, predicted, average=average, sample_weight=weights, zero_division=0)
            for name, score in functions.items()
        },
        "by_class": {
            name: score(labels, predicted, average=None, **every)
            for name, score in functions.items()
        },
        "confusion": sk.confusion_matrix(labels, predicted, **every),
    }


def auc(scores, labels, weights=None):
    """With the error bound for scores that share a bin only if they are equal."""
    weights = np.ones(len(labels)) if weights is None else weights
    _, ranks = np.unique(scores, return_inverse=True)
    negative, positive = (np.bincount(ranks, weights * (labels == n)) for n in (0, 1))
    return {
        "roc": sk.roc_auc_score(labels, scores, sample_weight=weights),
        "average_precision": sk.average_precision_score(labels, scores, sample_weight=weights),
        "roc_error": negative @ positive / (2 * negative.sum() * positive.sum()) + 1e-6,
    }


def calibration(probabilities, labels, weights=None, bins=15, by_argmax=False):
    weights = np.ones(len(labels)) if weights is None else weights
    confidence, came_true, classes = probabilities, labels, None
    if probabilities.ndim == 2:
        confidence = probabilities.max(-1)
        is_top = probabilities == confidence[:, None]
        came_true = is_top[np.arange(len(labels)), labels] / is_top.sum(-1)
        came_true = np.where(by_argmax, probabilities.argmax(-1) == labels, came_true)
        classes = np.arange(probabilities.shape[-1])
    at, ece = np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], confidence), 0
    for inside in (at == n for n in np.unique(at)):
        said, seen = (
            np.average(x[inside], weights=weights[inside]) for x in (confidence, came_true)
        )
        ece += abs(said - seen) * weights[inside].sum() / weights.sum()
    brier = sk.brier_score_loss(labels, probabilities, sample_weight=weights, labels=classes)
    return {"ece": ece, "brier": brier}


def regression(predictions, targets, weights=None):
    functions = {
        "mse": sk.mean_squared_error,
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
        "explained_variance": sk.explained_variance_score,
    }
    pair = np.asarray(targets, np.float64), np.asarray(predictions, np.float64)
    covariance = np.cov(*pair, aweights=weights)
    return {name: score(*pair, sample_weight=weights) for name, score in functions.items()} | {
        "pearson": covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
    }


def of_valid(answer, convert=lambda outputs: outputs, **settings):
    def reference(values, valid, *weights):
        outputs, truth = (array[valid] for array in values)
        return answer(convert(outputs), truth, *(each[valid] for each in weights), **settings)

    return reference


def logits_and_labels(rng, shape):
    """In halves, so that there are ties."""
    labels = rng.integers(4, size=shape, dtype=np.int32)
    logits = np.round(2 * (rng.normal(size=(*shape, 4)) + np.eye(4)[labels])) / 2
    return logits.astype(np.float32), labels


def binary(rng, shape):
    labels = rng.integers(2, size=shape, dtype=np.int32)
    return (np.round(4 * (rng.normal(size=shape) + labels)) / 4).astype(np.float32), labels


def predictions_and_targets(rng, shape):
    targets = rng.normal(100, 2, shape)
    return (targets + rng.normal(0.3, 1, shape)).astype(np.float32), targets.astype(np.float32)


def probabilities_of(logits):
    return softmax(logits, axis=-1) if logits.ndim == 2 else expit(logits)


CASES = {
    "accuracy": Case(
        jm.Accuracy("x", "y", top_k=2), of_valid(accuracy, top_k=2), logits_and_labels
    ),
    "classification": Case(
        jm.Classification("x", "y", 4),
        of_valid(classification, lambda logits: logits.argmax(-1)),
        logits_and_labels,
    ),
    "auc": Case(jm.Auc("x", "y", from_logits=True), of_valid(auc), binary),
    "calibration": Case(
        jm.Calibration("x", "y", from_logits=True),
        of_valid(calibration, probabilities_of),
        logits_and_labels,
    ),
    "regression": Case(jm.Regression("x", "y"), of_valid(regression), predictions_and_targets),
}
