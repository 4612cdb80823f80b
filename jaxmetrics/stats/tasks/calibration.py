"""How well a model's confidence matches how often it is right."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Total, as_floats, divide
from jaxmetrics.core.mean import Quotient
from jaxmetrics.stats.tasks import inputs
from jaxmetrics.stats.tasks.ranking import chance_in_top


class _Forecasts(NamedTuple):
    confidence: Array
    came_true: Array  # 1 or 0, or its chance if the top class is tied
    squared_error: Array  # NaN for an example that is not usable

    def excess(self) -> Array:
        return self.confidence - self.came_true


class _Errors(NamedTuple):
    excess: Total  # Σ w (confidence - outcome), in each bin
    brier: Quotient


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration(inputs.TaskMetric):
    """Whether probabilities can be believed: the expected calibration error and Brier score.

    The result is a dict, in which lower is better:

    - `ece` is the expected calibration error. Examples are put in equal bins by their confidence,
      which is the probability of the top class, or of class 1 for binary scores. Each bin has a gap
      between its mean confidence and the share of its predictions that came true. `ece` is the mean
      gap, in which each bin counts by its examples. A bin includes its upper edge.
    - `brier` is the squared error of the probabilities, summed over the classes. With two classes
      it is halved, as in scikit-learn.

    Ties, non-finite scores, masks and weights are treated as in `Accuracy`. A probability outside
    [0, 1] counts as non-finite too.

    Args:
        scores: The name of the model's output. That is either a score for each class, on a last
            axis that the labels lack, or the scores of class 1 shaped like the labels. Like all
            names, it is looked up in the dict in which the metric is declared.
        labels: The name of the true classes, counted from 0. They may be bools, integers or whole
            floats.
        from_logits: True for logits, and False for probabilities.
        bins: The number of equal bins of confidence from 0 to 1.
        ignore: A label or several, such as -100 for padding. Examples with these labels are left
            out as if masked, and are not counted as non-finite.

    Example:
        >>> metrics = jm.Metrics({"fit": jm.Calibration("p", "label", from_logits=False)})
        >>> jm.summarize(metrics.update({"p": jnp.full(2, 0.75), "label": jnp.array([0, 1])}))
        {'fit': {'brier': 0.3125, 'ece': 0.25}}
    """

    scores: keys.Key
    labels: keys.Key
    from_logits: bool = dataclasses.field(kw_only=True)
    bins: int = dataclasses.field(default=15, kw_only=True)
    ignore: int | Sequence[int] = dataclasses.field(default=(), kw_only=True)

    flat = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(
            from_logits=inputs.checked_flag(self, "from_logits", self.from_logits),
            bins=inputs.checked_count(self, "bins", self.bins),
            ignore=inputs.checked_ignore(self, self.ignore),
        )

    def prepare(self, scores: Array, labels: Array) -> Any:
        forecast = self._of_top_class if inputs.has_class_axis(scores, labels) else self._of_class_1
        return inputs.without_ignored(forecast(scores, labels), labels, self.ignore)

    def _of_class_1(self, scores: Array, labels: Array) -> _Forecasts:
        scores = jnp.asarray(as_floats(scores))
        labels, is_known = inputs.class_index(labels, 2)
        confidence = jax.nn.sigmoid(scores) if self.from_logits else scores
        came_true = as_floats(labels)
        is_usable = is_known & inputs.is_score(scores, self.from_logits)
        squared = inputs.nan_unless(is_usable, (confidence - came_true) ** 2)
        return _Forecasts(confidence, came_true, squared)

    def _of_top_class(self, scores: Array, labels: Array) -> _Forecasts:
        classes = scores.shape[-1]
        labels, is_known = inputs.class_index(labels, classes)
        came_true, is_usable = chance_in_top(scores, labels)
        scores = jnp.asarray(as_floats(scores))
        if self.from_logits:
            scores = jax.nn.softmax(scores)
        else:
            is_usable &= inputs.is_score(scores, from_logits=False).all(axis=-1)
        errors = scores - jax.nn.one_hot(labels, classes, dtype=scores.dtype)
        squared: Array = jnp.sum(errors**2, axis=-1) / (2 if classes == 2 else 1)
        squared = inputs.nan_unless(is_known & is_usable, squared)
        return _Forecasts(scores.max(axis=-1), came_true, squared)

    def init(self) -> _Errors:
        return _Errors(Total.zero((self.bins,)), Quotient.zero())

    def measure(self, batch: Batch) -> _Errors:
        def bins(x: _Forecasts) -> Array:
            above = jnp.ceil(x.confidence * self.bins).astype(np.int32)
            return jnp.clip(above - 1, 0, self.bins - 1)

        brier = Quotient.of(batch.reduce(sums=[lambda x: x.squared_error]))
        (excess,) = batch.reduce(sums=[_Forecasts.excess], by=(bins, self.bins)).sums
        return _Errors(excess, brier)

    def merge(self, a: _Errors, b: _Errors) -> _Errors:
        return _Errors(a.excess + b.excess, a.brier.plus(b.brier))

    def compute(self, state: _Errors) -> dict[str, Array]:
        gaps = jnp.abs(state.excess.rounded()).sum()
        return {"ece": divide(gaps, state.brier.weight.rounded()), "brier": state.brier.value()}
