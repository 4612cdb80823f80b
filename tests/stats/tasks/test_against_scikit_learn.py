"""Real models' outputs on scikit-learn's own data sets, and the cases that are hard in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit
from sklearn import datasets
from sklearn import metrics as sk
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import scale

import jaxmetrics as jm
from tests.stats.tasks import cases
from tests.stats.tasks.together import assert_close, scored, update

SIZE = 20_000  # to which the tests of Auc pad their scores, so that they share a compiled update


@functools.cache
def held_out(load, model, method, **settings):
    """The outputs of a model that saw every third example, and the truth."""
    features, truth = load(return_X_y=True)
    fitted = model(**settings).fit(scale(features)[::3], truth[::3])
    return getattr(fitted, method)(scale(features)).astype(np.float32), truth


def weights_for(truth):
    return np.random.default_rng(0).lognormal(size=len(truth)).astype(np.float32)


@pytest.mark.slow
def test_digits():
    logits, labels = held_out(datasets.load_digits, LogisticRegression, "decision_function")
    weights, probabilities = weights_for(labels), cases.probabilities_of(logits.astype(float))
    metrics = jm.Metrics(
        {
            "top3": jm.Accuracy("logits", "labels", top_k=3),
            "report": jm.Classification("logits", "labels", 10),
            "of_logits": jm.Calibration("logits", "labels", from_logits=True),
            "of_probabilities": jm.Calibration("p", "labels", from_logits=False, bins=7),
            "auc": jm.Auc("logits", "one_hot", from_logits=True, shape=(10,)),
        }
    )
    values = {"logits": logits, "labels": labels, "p": probabilities, "one_hot": np.eye(10)[labels]}
    results = jm.summarize(metrics.update(jm.Weighted(values, weights)))
    auc = results.pop("auc")
    wanted = {
        "top3": sk.top_k_accuracy_score(labels, logits, k=3, sample_weight=weights),
        "report": cases.classification(logits.argmax(-1), labels, weights.astype(float), 10),
        "of_logits": cases.calibration(probabilities, labels, weights),
        "of_probabilities": cases.calibration(probabilities, labels, weights, bins=7),
    }
    assert_close(results, wanted)
    roc = sk.roc_auc_score(values["one_hot"], logits, average=None, sample_weight=weights)
    assert (abs(auc["roc"] - roc) <= np.minimum(auc["roc_error"], 1e-3)).all()


@pytest.mark.slow
def test_breast_cancer():
    logits, labels = held_out(datasets.load_breast_cancer, LogisticRegression, "decision_function")
    p = expit(logits.astype(float))
    metrics = jm.Metrics(
        {
            "report": jm.Classification("p", "labels", 2, threshold=0.7),
            "of_logits": jm.Calibration("logits", "labels", from_logits=True),
            "of_both": jm.Calibration("both", "labels", from_logits=False),
        }
    )
    values = {"logits": logits, "labels": labels == 1, "p": p, "both": np.stack([1 - p, p], -1)}
    wanted = {
        "report": cases.classification((p > 0.7).astype(int), labels, None, 2, "binary"),
        "of_logits": cases.calibration(p, labels),
        "of_both": cases.calibration(values["both"], labels),
    }
    assert_close(jm.summarize(metrics.update(values)), wanted)


def test_absent_classes_stay_out_of_macro_means_and_undefined_scores_count_as_zero():
    names = ("right", "never_predicted", "never_true", "absent", *(f"c{n}" for n in range(20)))
    predicted, labels = np.array([0, 0, 2, 0, 24]), np.array([0, 1, 1, 0, 0])
    results = scored(jm.Classification("x", "y", names), predicted, labels)
    report = results["m"]
    assert results["_nonfinite"] == {"m": 1}
    for name, score in [("precision", sk.precision_score), ("recall", sk.recall_score)]:
        wanted = score(
            labels[:4], predicted[:4], labels=range(24), average=None, zero_division=np.nan
        )
        np.testing.assert_allclose([report["by_class"][name][each] for each in names], wanted)
        assert report[name] == pytest.approx(np.nansum(wanted) / 3)
    assert report["f1"] == pytest.approx(sk.f1_score(labels[:4], predicted[:4], average="macro"))


def doubled(metrics, times):
    return jax.jit(lambda m: jax.lax.fori_loop(0, times, lambda _, m: m.merge(m), m))(metrics)


def test_a_matrix_counts_exactly_past_32_bits():
    ones = {"x": np.ones(3, int), "y": np.ones(3, int)}
    metrics = doubled(jm.Metrics({"m": jm.Classification("x", "y", 3)}).update(ones), 40)
    assert jm.summarize(metrics.update(ones))["m"]["confusion"][1, 1] == 3 * 2**40 + 3


def test_weighted_cells_keep_their_digits_in_a_large_batch():
    labels = (np.arange(2**21) % 2**18 == 0).astype(np.int32)
    weights = np.where(labels, 1e-9, 0.1).astype(np.float32)
    matrix = scored(jm.Classification("x", "y", 3), labels, labels, weights)["m"]["confusion"]
    np.testing.assert_allclose(matrix.diagonal(), np.bincount(labels, weights, 3), rtol=1e-7)


def auc_state(scores, labels, from_logits):
    values = {"x": scores.astype(np.float32), "y": labels.astype(np.int32)}
    padded = jax.tree.map(lambda x: np.pad(x, (0, SIZE - len(x))), values)
    metrics = jm.Metrics({"m": jm.Auc("x", "y", from_logits=from_logits)})
    return update(metrics, padded, np.arange(SIZE) < len(labels))


def auc_errors(scores, labels, from_logits):
    results = jm.summarize(auc_state(scores, labels, from_logits))
    assert "_nonfinite" not in results
    wanted = cases.auc(scores.astype(np.float32), labels)
    errors = [abs(results["m"][name] - wanted[name]) for name in ("roc", "average_precision")]
    assert errors[0] <= results["m"]["roc_error"]
    return errors


def separated(share=0.2):
    rng = np.random.default_rng(0)
    labels = rng.random(SIZE) < share
    return rng.normal(size=SIZE) + 1.65 * labels, labels


@pytest.mark.parametrize(
    ("model", "method", "settings"),
    [
        (LogisticRegression, "decision_function", {}),
        (LogisticRegression, "decision_function", {"C": 1e-6, "fit_intercept": False}),
        (LogisticRegression, "predict_proba", {"C": 100}),
        (GaussianNB, "predict_proba", {}),
        (RandomForestClassifier, "predict_proba", {"n_estimators": 10, "random_state": 0}),
    ],
)
def test_auc_of_real_classifiers(model, method, settings):
    scores, labels = held_out(datasets.load_breast_cancer, model, method, **settings)
    from_logits = method == "decision_function"
    roc, precision = auc_errors(scores if from_logits else scores[:, 1], labels, from_logits)
    assert roc < 1e-3 and precision < 3e-3


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize(
    ("centre", "spread"), [(0, 1e-4), (0, 1), (-9, 0.2), (9, 0.2), (-25, 0.3), (0, 300)]
)
@pytest.mark.parametrize("share", [0.5, 0.01])
def test_auc_of_small_large_and_crowded_scores(centre, spread, share, from_logits):
    scores, labels = separated(share)
    logits = centre + spread * scores
    roc, precision = auc_errors(logits if from_logits else expit(logits), labels, from_logits)
    assert roc < 1e-3 and precision < 3e-3


@pytest.mark.parametrize(("centre", "spread"), [(5.01, 1e-4), (0, 1e-9), (1e6, 1e3)])
def test_the_bound_covers_scores_too_close_to_tell_apart(centre, spread):
    scores, labels = separated()
    assert auc_errors(centre + spread * scores, labels, True)[0] > 0.3


def test_the_bound_covers_random_scores_and_weights_and_no_area_passes_1():
    rng, empty = np.random.default_rng(0), jm.Metrics({"m": jm.Auc("x", "y", from_logits=True)})
    for _ in range(60):
        labels = rng.random(1000) < rng.choice([0.02, 0.5, 0.98])
        scores = rng.normal(size=1000) + rng.choice([-9, 0, 1, 9]) * labels
        scores = np.float32(rng.choice([0, 1, -9, 32, 4096]) + 10 ** rng.uniform(-8, 3) * scores)
        weights = np.float32(rng.lognormal(0, rng.choice([1, 5]), 1000))
        found = jm.summarize(update(empty, jm.Weighted({"x": scores, "y": labels}, weights)))["m"]
        exact = sk.roc_auc_score(labels, scores, sample_weight=weights.astype(float))
        assert abs(found["roc"] - exact) <= found["roc_error"]
        assert max(found["roc"], found["average_precision"]) <= 1


def test_auc_orders_the_ends_and_ties_both_zeros():
    logits = np.array([-np.inf, -3e38, -1, -0.0, 0.0, 1, 3e38])
    results = jm.summarize(auc_state(logits, np.array([0, 0, 0, 1, 0, 1, 1]), True))
    assert results["m"]["roc"] == pytest.approx(11.5 / 12)
    p = np.array([-0.0, 1e-30, 0.5, 1 - 1e-7, 1, -0.1, 1.1])
    results = jm.summarize(auc_state(p, np.array([0, 1, 0, 0, 1, 1, 1]), False))
    assert (results["m"]["roc"], results["_nonfinite"]) == (pytest.approx(4 / 6), {"m": 2})


def test_auc_of_one_class_is_nan():
    results = [jm.summarize(auc_state(np.arange(3), np.full(3, n), True))["m"] for n in (0, 1)]
    found = [[each[name] for name in ("roc", "roc_error", "average_precision")] for each in results]
    np.testing.assert_equal(found, [[np.nan] * 3, [np.nan, np.nan, 1]])


def test_auc_of_ten_billion_examples():
    metrics = auc_state(*separated(), True)
    assert_close(jm.summarize(doubled(metrics, 19)), jm.summarize(metrics))


@functools.cache
def diabetes():
    predictions, targets = held_out(datasets.load_diabetes, LinearRegression, "predict")
    return predictions, targets.astype(np.float32)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, y: (x, y),
        lambda x, y: (x + 1e8, y + 1e8),
        lambda x, y: (x * 1e-6, y + 1e4),
        lambda x, y: (y + x * 1e-5, y),
    ],
    ids=["plain", "offset", "other scales", "nearly exact"],
)
def test_regression_on_diabetes_in_uneven_batches(change):
    predictions, targets = change(*diabetes())
    weights, metrics = weights_for(targets), jm.Metrics({"m": jm.Regression("x", "y")})
    for part in np.split(np.argsort(targets), [1, 30, 300]):
        values = jm.Weighted({"x": predictions, "y": targets}, weights)
        metrics = update(metrics, values, np.isin(np.arange(len(targets)), part))
    assert_close(jm.summarize(metrics)["m"], cases.regression(predictions, targets, weights))


def test_a_variance_that_overflows_gives_no_perfect_score():
    targets = diabetes()[1] * np.float32(1e17)
    values = jm.Weighted({"x": targets * np.float32(1.001), "y": targets}, weights_for(targets))
    fit = jm.summarize(update(jm.Metrics({"m": jm.Regression("x", "y")}), values, targets > 0))["m"]
    assert np.isfinite(fit["mse"])
    assert np.isnan([fit["r2"], fit["explained_variance"], fit["pearson"]]).all()


def test_regression_of_billions_of_bfloat16_examples():
    predictions, targets = (np.tile(x + 1e3, 50).astype(jnp.bfloat16) for x in diabetes())
    metrics = jm.Metrics({"m": jm.Regression("x", "y")}).update({"x": predictions, "y": targets})
    many = jax.jit(lambda m: jax.lax.fori_loop(0, 200_000, lambda _, sum: sum.merge(m), m))(metrics)
    assert_close(jm.summarize(many)["m"], cases.regression(predictions, targets))


@pytest.mark.slow
def test_regression_is_undefined_for_constants():
    varied, constant = np.arange(6.0).reshape(3, 2), np.full((3, 2), 0.1)
    pair = np.where([True, False], varied, constant), np.where([False, True], varied, constant)
    fit = scored(jm.Regression("x", "y", shape=(2,)), *pair)["m"]
    assert np.isnan([*fit["pearson"], fit["r2"][0], fit["explained_variance"][0]]).all()
    assert fit["r2"][1] == pytest.approx(sk.r2_score(varied[:, 1], constant[:, 1]))
