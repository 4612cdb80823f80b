import numpy as np
import pytest

import jaxmetrics as jm

LOGITS, SCORES, LABELS = np.zeros((5, 3)), np.zeros(5), np.zeros(5, int)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jm.Accuracy("x", "y", top_k=0), "top_k=0"),
        (lambda: jm.Accuracy("x", "y", threshold=np.nan), "threshold=nan"),
        (lambda: jm.Accuracy(LOGITS, LABELS), "A key is a string"),
        (lambda: jm.Classification("x", "y", 1), "classes=1"),
        (lambda: jm.Classification("x", "y", 50_000), "classes=50000.*8192"),
        (lambda: jm.Classification("x", "y", ("cat", "cat")), "distinct names"),
        (lambda: jm.Classification("x", "y", 3, threshold=0.5), "threshold and 3 classes"),
        (lambda: jm.Accuracy("x", "y", ignore=0.5), "ignore=0.5.*integer labels"),
        (lambda: jm.Accuracy("x", "y", ignore=True), "ignore=True"),
        (lambda: jm.Accuracy("x", "y", ties="last"), "'first', 'share'"),
        (lambda: jm.Classification("x", "y", 8193), "confusion=False"),
        (lambda: jm.Classification("x", "y", ("a", "b"), ignore="c"), "names of its classes"),
        (lambda: jm.Classification("x", "y", 2, ignore=(0, 1)), "leaves no class"),
        (lambda: jm.Classification("x", "y", 3, average="mean"), "'macro', 'micro'"),
        (lambda: jm.Classification("x", "y", 3, average="binary"), "two classes"),
        (lambda: jm.Classification("x", "y", 2, average="binary", ignore=1), "class 1"),
        (lambda: jm.Classification("x", "y", 2, average="binary", multilabel=True), "one label"),
        (lambda: jm.Classification("x", "y", 3, multilabel=True, ignore=-1), "Mask the examples"),
        (lambda: jm.Classification("x", "y", 3, confusion="no"), "True or False"),
        (lambda: jm.Auc("x", "y"), "from_logits"),
        (lambda: jm.Auc("x", "y", from_logits=None), "from_logits=None"),
        (lambda: jm.Calibration("x", "y"), "from_logits"),
        (lambda: jm.Calibration("x", "y", from_logits=True, bins=2.5), "bins=2.5"),
    ],
)
def test_a_bad_setting_is_named(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()


@pytest.mark.parametrize(
    ("metric", "outputs", "truth", "remedy"),
    [
        (jm.Accuracy("x", "y"), SCORES, LABELS, "threshold=0.5"),
        (jm.Accuracy("x", "y"), LOGITS, LOGITS, "one-hot"),
        (jm.Accuracy("x", "y"), LOGITS, LABELS[:, None], "last axis of classes"),
        (jm.Accuracy("x", "y"), LOGITS[:, :1], LABELS, r"scores\[..., 0\]"),
        (jm.Accuracy("x", "y", top_k=2), LABELS, LABELS, "Pass the logits"),
        (jm.Accuracy("x", "y", top_k=5), LOGITS, LABELS, "only 3 classes"),
        (jm.Accuracy("x", "y", threshold=0), LOGITS, LABELS, "Leave out threshold"),
        (jm.Classification("x", "y", 4), LOGITS, LABELS, "has 4 classes"),
        (jm.Classification("x", "y", 3, multilabel=True), LOGITS, LABELS, "for each class"),
        (jm.Classification("x", "y", 3, multilabel=True), LOGITS, LOGITS, "threshold=0.5"),
        (jm.Auc("x", "y", from_logits=True), LOGITS, LABELS, "one score for each label"),
        (jm.Regression("x", "y"), SCORES[:, None], SCORES, "one shape"),
    ],
)
def test_bad_inputs_name_the_key_and_a_remedy(metric, outputs, truth, remedy):
    with pytest.raises((TypeError, ValueError), match=f"Key 'score'.*{remedy}"):
        jm.Metrics({"score": metric}).update({"x": outputs, "y": truth})
