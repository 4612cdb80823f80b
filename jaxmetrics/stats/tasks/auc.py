"""Areas under the ROC and precision-recall curves, from counts in fixed bins of the logit.

An exact area needs every score, which a state of fixed size cannot hold. So we count the scores in
bins, and treat those in one bin as tied. A score's bin is computed from its bits, because the
rounding of a logarithm could put a higher score in a lower bin. Only a pair of scores that share a
bin can then be put in the wrong order, and `roc_error` is the most that such pairs can matter.
"""

import dataclasses
from typing import final

import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array, Total, as_floats, divide
from jaxmetrics.stats.tasks import inputs

# A logit's size has 128 bins for each doubling, except from 1 to 32. The scores of rare classes
# crowd there, so bins stay as narrow as they are below 1. Stored states depend on all of this.
_SMALLEST, _EVEN_FROM, _EVEN_TO, _LARGEST = 2.0**-19, 1.0, 32.0, 2.0**12
_PER_UNIT = 256
_EACH_SIDE = 19 * 128 + 31 * _PER_UNIT + 7 * 128
_ROUNDING = 1e-6  # of the sums in `compute`


def _bits(x: Array) -> Array:
    return x.astype(np.float32).view(np.int32)


def _like_logit(probabilities: Array) -> Array:
    """Close to the logit in base 4, since a float's bits are close to its logarithm."""
    nearer_end = jnp.abs(jnp.minimum(probabilities, 1 - probabilities))
    size = (_bits(np.array(0.5)) - _bits(nearer_end)).astype(np.float32) * 2.0**-24
    return jnp.where(probabilities < 0.5, -size, size)


def _bin(logits: Array) -> Array:
    size = jnp.abs(logits)

    def by_doubling(low: float, high: float) -> Array:
        return (_bits(jnp.clip(size, low, high)) - _bits(np.array(low))) >> 16

    even = ((jnp.clip(size, _EVEN_FROM, _EVEN_TO) - _EVEN_FROM) * _PER_UNIT).astype(np.int32)
    steps = by_doubling(_SMALLEST, _EVEN_FROM) + even + by_doubling(_EVEN_TO, _LARGEST)
    return _EACH_SIDE + jnp.where(logits < 0, -steps, steps)


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Auc(inputs.TableMetric):
    """How well scores rank positives above negatives: the ROC area and the average precision.

    The result is a dict of `roc`, `average_precision` and `roc_error`. For a multi-label task, pass
    `shape=(classes,)` to score each class separately. For scores at one threshold, such as F1, see
    `Classification`.

    Scores are counted in fixed bins, which take 352 KiB, and those in the same bin count as tied.
    The exact area is always within `roc_error` of `roc`. Two logits fall in different bins if they
    differ by 0.8% of their size, for sizes from 2e-6 to 4,096. For sizes from 1 to 32, a difference
    of 1/256 is enough.

    `roc` is NaN unless both classes occur, and `average_precision` is NaN if no label is positive.
    An example is skipped, and counted as non-finite, if its label is not 0 or 1, its logit is NaN
    or +inf, or its probability is outside [0, 1].

    Args:
        scores: The name of the scores of class 1, which are shaped like the labels. Like all names,
            it is looked up in the dict in which the metric is declared.
        labels: The name of the true classes, 0 or 1. They may be bools, integers or whole floats.
        from_logits: True for logits or other unbounded scores, and False for probabilities.

    Example:
        >>> metrics = jm.Metrics({"auc": jm.Auc("logit", "label", from_logits=True)})
        >>> values = {"logit": jnp.array([-2, 0.5, 0.1, 3]), "label": jnp.array([0, 0, 1, 1])}
        >>> jm.summarize(metrics.update(values))["auc"]["roc"]
        0.75
    """

    scores: keys.Key
    labels: keys.Key
    from_logits: bool = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(from_logits=inputs.checked_flag(self, "from_logits", self.from_logits))

    @property
    def _table_shape(self) -> tuple[int, int]:
        return 2, 2 * _EACH_SIDE + 1

    def prepare(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        if scores.shape != labels.shape:
            raise ValueError(
                f"it takes one score for each label, but got the shapes {scores.shape} and "
                f"{labels.shape}. Of two logits, pass logits[..., 1] - logits[..., 0]. For each "
                "class against the rest, pass one-hot labels and declare shape=(classes,)."
            )
        scores = jnp.asarray(as_floats(scores))
        labels, is_known = inputs.class_index(labels, 2)
        bins = _bin(scores if self.from_logits else _like_logit(scores))
        return self._cells(labels, bins, is_known & inputs.is_score(scores, self.from_logits))

    def compute(self, state: Total) -> dict[str, Array]:
        weights = self._table(state).rounded()[:, ::-1]  # from the highest score down
        down_to = jnp.cumsum(weights, axis=1)
        negatives, positives = divide(weights, down_to[:, -1:])
        recall = divide(down_to[1], down_to[1, -1])
        precision = jnp.where(weights[1] > 0, down_to[1] / down_to.sum(axis=0), 0)

        def mean(values: Array, shares: Array) -> Array:
            return jnp.clip(jnp.sum(values * shares) / jnp.sum(shares), 0, 1)  # against rounding

        return {
            "roc": mean(recall - positives / 2, negatives),
            "average_precision": mean(precision, positives),
            "roc_error": mean(positives / 2, negatives) + _ROUNDING,
        }
