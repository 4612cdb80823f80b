"""Precision, recall, F1 and IoU, from three sums for each class.

The scores need only how often each class was the label, the prediction, and both. Those sums are
the margins and the diagonal of a confusion matrix, or they can be kept without one.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core.exact import Array, divide

AVERAGES = ("macro", "micro", "weighted", "binary")


class ClassSums(NamedTuple):
    """For each class, the total weight of three sets of examples.

    Attributes:
        right: Those that have the class as both their label and their prediction.
        labelled: Those that have it as their label.
        predicted: Those that have it as their prediction.
    """

    right: Any  # each is a `Total` in a state, and then an array
    labelled: Any
    predicted: Any

    @classmethod
    def of_matrix(cls, matrix: Array) -> "ClassSums":
        return cls(matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0))

    def without(self, ignore: list[int]) -> "ClassSums":
        """The sums as if these classes never occurred. Other classes keep their misses."""
        return jax.tree.map(lambda sums: sums.at[np.array(ignore, np.int32)].set(0), self)

    def scores(self) -> dict[str, Array]:
        """Each score of each class, which is NaN where it would divide by zero."""
        right, labelled, predicted = self
        return {
            "precision": divide(right, predicted),
            "recall": divide(right, labelled),
            "f1": divide(2 * right, labelled + predicted),
            "iou": divide(right, labelled + predicted - right),
        }

    def averaged(self, average: str, with_absent: bool) -> dict[str, Array]:
        """Each score over all classes. As in scikit-learn, an undefined one counts as 0.

        Args:
            average: One of `AVERAGES`.
            with_absent: Whether a macro average covers classes that are neither label nor
                prediction.
        """
        sums = self
        weights: Array = jnp.ones(1, self.right.dtype)
        if average == "micro":
            sums = jax.tree.map(lambda each: each.sum(keepdims=True), self)
        elif average == "binary":
            sums = jax.tree.map(lambda each: each[1:], self)
        elif average == "weighted":
            weights = self.labelled
        else:
            weights = ((self.labelled + self.predicted > 0) | with_absent).astype(weights.dtype)
        total = weights.sum()
        return {
            name: jnp.where(total > 0, divide(jnp.nansum(weights * each), total), 0)
            for name, each in sums.scores().items()
        }
