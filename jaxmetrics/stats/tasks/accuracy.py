"""The share of predictions that are right."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, final

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array
from jaxmetrics.core.mean import Mean, Quotient
from jaxmetrics.stats.tasks import inputs
from jaxmetrics.stats.tasks.ranking import chance_in_top


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Accuracy(inputs.TaskMetric):
    """The share of examples whose label is the predicted class, or one of the `top_k` best.

    The scores are never sorted, gathered or copied, so they can be a language model's logits, even
    with a sharded vocabulary. For F1 and a confusion matrix, see `Classification`.

    Masks and weights have the shape of the labels. A score of -inf is valid. An example is skipped,
    and counted as non-finite, if one of its scores is NaN or +inf, if all of them are -inf, or if
    its label is out of range.

    Args:
        predictions: The name of the model's output. That is either a score for each class, on a
            last axis that the labels lack, or integer classes shaped like the labels. Like all
            names, it is looked up in the dict in which the metric is declared.
        labels: The name of the true classes, counted from 0. They may be bools, integers or whole
            floats.
        top_k: How many of the highest scores count as predicted.
        threshold: For a yes-or-no task with one score for each label. A score above it predicts
            class 1.
        ignore: A label or several, such as -100 for padding. Examples with these labels are left
            out as if masked, and are not counted as non-finite.
        ties: What equal scores count for. With `"share"`, the default, an example scores its chance
            of being in the top k if ties fell at random. So a model that gives every class the same
            score does no better than guessing. With `"first"`, the lowest class wins.

    Example:
        >>> metrics = jm.Metrics({"top2": jm.Accuracy("logits", "labels", top_k=2)})
        >>> logits = jnp.array([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]])
        >>> jm.summarize(metrics.update({"logits": logits, "labels": jnp.array([1, 2])}))
        {'top2': 0.5}
    """

    predictions: keys.Key
    labels: keys.Key
    top_k: int = dataclasses.field(default=1, kw_only=True)
    threshold: float | None = dataclasses.field(default=None, kw_only=True)
    ignore: int | Sequence[int] = dataclasses.field(default=(), kw_only=True)
    # Stored states say `ties='share'` only if it was spelt out, so the default is a value apart.
    ties: Literal["first", "share"] | None = dataclasses.field(
        default=None, kw_only=True, metadata={"unstored": ("first",)}
    )

    flat = False
    on_host = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(
            top_k=inputs.checked_count(self, "top_k", self.top_k),
            threshold=inputs.checked_threshold(self, self.threshold),
            ignore=inputs.checked_ignore(self, self.ignore),
        )
        if self.ties is not None:
            vars(self).update(
                ties=inputs.checked_choice(self, "ties", self.ties, ("first", "share"))
            )

    def __setstate__(self, settings: dict[str, Any]) -> None:
        super().__setstate__({"ties": "first"} | settings)  # the oldest pickles have no `ties`

    def prepare(self, predictions: Array, labels: Array) -> Any:
        return inputs.without_ignored(self._is_right(predictions, labels), labels, self.ignore)

    def _is_right(self, predictions: Array, labels: Array) -> Array:
        if inputs.has_class_axis(predictions, labels):
            return self._is_in_top(predictions, labels)
        if self.top_k > 1:
            raise ValueError(
                f"top_k={self.top_k} needs scores with a last axis of classes, but its predictions "
                f"are shaped like the labels, {labels.shape}. Pass the logits, and integer labels."
            )
        classes = inputs.ANY_CLASS if self.threshold is None else 2
        labels, is_known = inputs.class_index(labels, classes)
        predicted, is_class = inputs.predicted_class(predictions, self.threshold, classes)
        if self.threshold is None:  # a negative prediction is a wrong one
            return inputs.nan_unless(is_known, is_class & (predicted == labels))
        return inputs.nan_unless(is_known & is_class, predicted == labels)

    def _is_in_top(self, scores: Array, labels: Array) -> Array:
        inputs.check_unused_threshold(self.threshold, scores)
        if self.top_k > scores.shape[-1]:
            raise ValueError(
                f"it has top_k={self.top_k}, but its scores of shape {scores.shape} have only "
                f"{scores.shape[-1]} classes. Lower top_k, or put the classes on the last axis."
            )
        labels, is_known = inputs.class_index(labels, scores.shape[-1])
        credit, is_usable = chance_in_top(scores, labels, self.top_k, self.ties == "first")
        return inputs.nan_unless(is_known & is_usable, credit)

    def init(self) -> Quotient:
        return Mean().init()

    def measure(self, batch: Batch) -> Quotient:
        return Mean().measure(batch)

    def merge(self, a: Quotient, b: Quotient) -> Quotient:
        return Mean().merge(a, b)

    def compute(self, state: Quotient) -> Array:
        return Mean().compute(state)
