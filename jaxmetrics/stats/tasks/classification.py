"""The confusion matrix, and the scores that follow from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, final

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array, Total, divide
from jaxmetrics.core.results import Confusion
from jaxmetrics.stats.bins import checked_names
from jaxmetrics.stats.tasks import inputs
from jaxmetrics.stats.tasks.ranking import top_class
from jaxmetrics.stats.tasks.table import TableMetric

_MOST_CLASSES = 8192  # whose matrix takes 512 MiB


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classification(TableMetric):
    """Precision, recall, F1 and IoU, with the confusion matrix that they come from.

    The result is a dict. `precision`, `recall`, `f1` and `iou` are macro means over the classes
    that occur as a label or a prediction, with 0 for an undefined score; `accuracy` is over all
    examples. `by_class` has the four scores of each class, NaN where undefined: arrays if `classes`
    is a count, or a key for each name. `confusion` has a row for each label and a column for each
    prediction. It sums weights, so it is in floats, but counts are exact up to 2^46 in a cell.

    Ties, non-finite scores, masks and weights are as in `Accuracy`, which is the one to use for a
    vocabulary. A predicted class that is out of range counts as non-finite too. To score a binary
    model without choosing a threshold, see `Auc`.

    Args:
        predictions: The name of a value, relative to the dict in which this is declared: integer
            classes shaped like the labels, or scores with one more, last axis of classes.
        labels: The name of the true classes, from 0: bools, integers or whole floats.
        classes: How many there are, from 2 to 8,192, or their distinct names in order.
        threshold: For binary scores shaped like the labels: those above it predict class 1.

    Example:
        >>> metrics = jm.Metrics({"pets": jm.Classification("guess", "truth", ("cat", "dog"))})
        >>> values = {"guess": jnp.array([0, 1, 1, 1]), "truth": jnp.array([0, 0, 1, 1])}
        >>> pets = jm.summarize(metrics.update(values))["pets"]
        >>> pets["accuracy"], pets["by_class"]["recall"]
        (0.75, {'cat': 0.5, 'dog': 1.0})
        >>> pets["confusion"]
        array([[1., 1.],
               [0., 2.]])
    """

    predictions: keys.Key
    labels: keys.Key
    classes: int | Sequence[str]
    threshold: float | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        classes = self.classes
        if isinstance(classes, int | np.integer):
            classes = int(classes)
        else:
            classes = checked_names(self, "classes", classes, "their number, or ")
        vars(self).update(classes=classes, threshold=inputs.checked_threshold(self, self.threshold))
        if not 2 <= self._count <= _MOST_CLASSES:
            raise ValueError(
                f"Classification got classes={classes!r:.80}, but takes from 2 to {_MOST_CLASSES}. "
                "A binary task has 2, and Accuracy takes any number."
            )
        if self.threshold is not None and self._count != 2:
            raise ValueError(
                f"Classification got a threshold and {self._count} classes, but a threshold parts "
                "two. Leave it out, and pass scores with a last axis of classes."
            )

    @property
    def _count(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self._count, self._count

    def prepare(self, predictions: Array, labels: Array) -> Any:
        if inputs.has_class_axis(predictions, labels):
            inputs.check_unused_threshold(self.threshold, predictions)
            if predictions.shape[-1] != self._count:
                raise ValueError(
                    f"it has {self._count} classes, but got scores of shape {predictions.shape}. "
                    "Pass a score for each class on the last axis, or change its classes."
                )
            predicted, is_usable = top_class(predictions)
        else:
            predicted, is_usable = inputs.predicted_class(predictions, self.threshold, self._count)
        labels, is_known = inputs.class_index(labels, self._count)
        return self._cells(labels, predicted, is_known & is_usable)

    def compute(self, state: Total) -> dict[str, Any]:
        table = self._table(state)
        matrix = table.rounded()
        right, labelled, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
        scores = {
            "precision": divide(right, predicted),
            "recall": divide(right, labelled),
            "f1": divide(2 * right, labelled + predicted),
            "iou": divide(right, labelled + predicted - right),
        }
        occurring = (labelled + predicted > 0).sum(dtype=matrix.dtype)
        names = tuple(
            map(str, range(self.classes) if isinstance(self.classes, int) else self.classes)
        )
        return {
            "accuracy": divide(right.sum(), labelled.sum()),
            **{score: divide(jnp.nansum(each), occurring) for score, each in scores.items()},
            "by_class": {
                score: each
                if isinstance(self.classes, int)
                else dict(zip(names, each, strict=True))
                for score, each in scores.items()
            },
            "confusion": Confusion(table, names),
        }
