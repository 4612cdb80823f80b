"""`Classification`, which counts labels against predictions.

Its state has one of two forms. Usually it is the confusion matrix, which `TableMetric` keeps. With
`confusion=False` or `multilabel=True`, it is just three sums for each class. Either way,
`class_scores` turns the state into precision, recall, F1 and IoU.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Total, as_floats, divide
from jaxmetrics.core.mean import Quotient
from jaxmetrics.core.metric import COMPUTE_ONLY, State
from jaxmetrics.core.protocol import Prepared
from jaxmetrics.core.reductions import side_by_side
from jaxmetrics.results.kinds import Confusion
from jaxmetrics.stats.bins import checked_names
from jaxmetrics.stats.tasks import inputs
from jaxmetrics.stats.tasks.class_scores import AVERAGES, ClassSums
from jaxmetrics.stats.tasks.ranking import top_class

_MOST_IN_MATRIX = 8192  # classes, whose matrix takes 512 MiB
# Without a matrix, more named classes than this get arrays, since each key is slow to compile.
_MOST_NAMED = 200


class _Example(NamedTuple):
    """One example's classes. For several labels, these are flags with a last axis of classes."""

    predicted: Array
    label: Array
    is_right: Array  # 1 if all of the example is, 0 if not, and NaN if it is not usable


class _Sums(NamedTuple):
    """The state without a matrix."""

    classes: ClassSums  # of `Total`s
    accuracy: Quotient


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classification(inputs.TableMetric):
    """Precision, recall, F1 and IoU, over all classes and for each, and a confusion matrix.

    The result is a dict:

    - `accuracy` is the share of examples that are right.
    - `precision`, `recall`, `f1` and `iou` are averages over the classes, in which an undefined
      score counts as 0.
    - `by_class` has those four scores for each class, and NaN where one is undefined. Each is an
      array if `classes` is a number, and a dict if it lists names. Without a confusion matrix, more
      than 200 names give arrays too, since thousands of keys are slow to compile.
    - `confusion` has a row for each label and a column for each prediction. It is in floats, since
      it sums weights, but counts are exact up to 2^46 in a cell.

    Of equal scores, the lower class is predicted. Non-finite scores, masks and weights are treated
    as in `Accuracy`, and a predicted class that is out of range counts as non-finite too. To score
    a binary model without choosing a threshold, see `Auc`.

    Args:
        predictions: The name of the model's output. That is either a score for each class, on a
            last axis that the labels lack, or integer classes shaped like the labels. Like all
            names, it is looked up in the dict in which the metric is declared.
        labels: The name of the true classes, counted from 0. They may be bools, integers or whole
            floats.
        classes: The number of classes, at least 2, or their distinct names in order.
        threshold: For binary or multi-label scores, which are shaped like the labels. A score above
            it predicts 1.
        ignore: A label or several, such as 255 or the name of a void class. Examples with these
            labels are left out as if masked. An ignored class is left out of the averages and is
            NaN in `by_class`, but to predict it for another example is still a miss.
        average: `"binary"` is the score of class 1 of two. It is the default for a yes-or-no task:
            one with a `threshold` and one label, or with two unnamed classes. Otherwise the default
            is `"macro"`, the plain mean over the classes that occur as a label or a prediction.
            `"weighted"` weighs each class by its examples, and `"micro"` pools the classes' counts.
            Checkpoints do not depend on it.
        multilabel: If true, an example may have any number of classes. Labels and predictions are
            then 0 or 1, with a last axis of classes, and masks and weights lack that axis. A macro
            average covers all classes, `accuracy` needs every class right, and there is no
            `confusion`.
        confusion: Whether to keep the matrix, which is possible up to 8,192 classes. Without it,
            the state takes 24 bytes a class.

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
    _: dataclasses.KW_ONLY
    threshold: float | None = None
    ignore: int | str | Sequence[int | str] = ()
    average: Literal["macro", "micro", "weighted", "binary"] | None = dataclasses.field(
        default=None, metadata=COMPUTE_ONLY
    )
    multilabel: bool = False
    confusion: bool = True

    flat = False

    def __post_init__(self) -> None:
        super().__post_init__()
        classes, names = self.classes, tuple[str, ...]()
        if isinstance(classes, int | np.integer):
            classes = int(classes)
        else:
            classes = names = checked_names(self, "classes", classes, "their number, or ")
        multilabel = inputs.checked_flag(self, "multilabel", self.multilabel)
        vars(self).update(
            classes=classes,
            threshold=inputs.checked_threshold(self, self.threshold),
            ignore=inputs.checked_ignore(self, self.ignore, names),
            multilabel=multilabel,
            confusion=inputs.checked_flag(self, "confusion", self.confusion) and not multilabel,
        )
        average = self._default_average() if self.average is None else self.average
        vars(self).update(average=inputs.checked_choice(self, "average", average, AVERAGES))
        problem = self._conflict()
        if problem:
            raise ValueError(f"Classification got {problem}")

    def _default_average(self) -> str:
        # With rare positives, always saying no would have a macro F1 of almost 0.5.
        is_yes_or_no = (self.classes == 2 or self.threshold is not None) and not self.multilabel
        return "binary" if is_yes_or_no and 1 not in self._ignored_classes else "macro"

    def _conflict(self) -> str | None:
        """What is wrong with this combination of settings, and the remedy."""
        count, ignored = self._count, self._ignored_classes
        if count < 2:
            return f"classes={self.classes!r}, but needs at least 2. A binary task has 2."
        if self.confusion and count > _MOST_IN_MATRIX:
            return (
                f"classes={self.classes!r:.80}, but a confusion matrix has at most "
                f"{_MOST_IN_MATRIX}. Pass confusion=False, which takes any number."
            )
        if self.threshold is not None and count != 2 and not self.multilabel:
            return (
                f"a threshold and {count} classes, but a threshold separates two. Leave it out and "
                "pass scores with a last axis of classes, or pass multilabel=True."
            )
        if self.multilabel and self.ignore:
            return (
                "ignore and multilabel=True, where a label is 0 or 1 for each class. Mask the "
                "examples to leave out, or drop a class's column from labels and predictions."
            )
        if len(ignored) == count:
            return f"ignore={self.ignore!r:.80}, which leaves no class. Ignore fewer."
        if self.average == "binary" and (count != 2 or self.multilabel or 1 in ignored):
            return (
                "average='binary', which scores class 1 of a task with two classes and one label "
                "an example. Pass 'macro', 'micro' or 'weighted', or read a class from by_class."
            )
        return None

    @property
    def _count(self) -> int:
        return self.classes if isinstance(self.classes, int) else len(self.classes)

    @property
    def _ignored_classes(self) -> list[int]:
        return [label for label in vars(self)["ignore"] if 0 <= label < self._count]

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self._count, self._count

    def prepare(self, predictions: Array, labels: Array) -> Any:
        if self.multilabel:
            return Prepared(self._flags(predictions, labels), rows=True)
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
        label, is_known = inputs.class_index(labels, self._count)
        is_usable &= is_known
        observations = (
            self._cells(label, predicted, is_usable)
            if self.confusion
            else _Example(predicted, label, inputs.nan_unless(is_usable, predicted == label))
        )
        return inputs.without_ignored(observations, labels, self.ignore)

    def _flags(self, predictions: Array, labels: Array) -> _Example:
        if predictions.shape != labels.shape or labels.shape[-1:] != (self._count,):
            raise ValueError(
                f"with multilabel=True, predictions and labels both need the shape "
                f"[..., {self._count}], but have {predictions.shape} and {labels.shape}. Pass a 0 "
                "or 1 for each class, as jax.nn.one_hot gives, and not the classes' numbers."
            )
        predicted, is_usable = inputs.predicted_class(predictions, self.threshold, 2)
        label, is_known = inputs.class_index(labels, 2)
        is_right = inputs.nan_unless(
            jnp.all(is_usable & is_known, axis=-1), (predicted == label).all(axis=-1)
        )
        return _Example(
            predicted == 1, label == 1, jnp.broadcast_to(is_right[..., None], label.shape)
        )

    def init(self) -> State:
        if self.confusion:
            return super().init()
        return _Sums(ClassSums(*[Total.zero((self._count,))] * 3), Quotient.zero())

    def measure(self, batch: Batch) -> State:
        if self.confusion:
            return super().measure(batch)
        return _of_flags(batch) if self.multilabel else _of_classes(batch, self._count)

    def update(self, state: State, batch: Batch) -> State:
        if self.confusion:
            return super().update(state, batch)
        return self.merge(state, self.measure(batch))

    def merge(self, a: State, b: State) -> State:
        return jax.tree.map(Total.__add__, a, b, is_leaf=lambda node: isinstance(node, Total))

    def compute(self, state: State) -> dict[str, Any]:
        results: dict[str, Any] = {}
        if self.confusion:
            table = self._table(state)
            sums = ClassSums.of_matrix(table.rounded())
            accuracy = divide(sums.right.sum(), sums.labelled.sum())
            names = range(self.classes) if isinstance(self.classes, int) else self.classes
            results["confusion"] = Confusion(table, tuple(map(str, names)))
        else:
            sums = ClassSums(*(jnp.asarray(each.rounded()) for each in state.classes))
            accuracy = state.accuracy.value()
        sums = sums.without(self._ignored_classes)
        averages = sums.averaged(str(self.average), with_absent=self.multilabel)
        has_no_data = jnp.isnan(accuracy)
        return results | {
            "accuracy": accuracy,
            **{score: jnp.where(has_no_data, np.nan, each) for score, each in averages.items()},
            "by_class": {score: self._by_name(each) for score, each in sums.scores().items()},
        }

    def _by_name(self, scores: Array) -> Any:
        if isinstance(self.classes, int) or (self._count > _MOST_NAMED and not self.confusion):
            return scores
        return dict(zip(self.classes, scores, strict=True))


def _is_right(example: _Example) -> Array:
    return example.is_right


def _of_classes(batch: Batch, classes: int) -> _Sums:
    by_label = batch.reduce(sums=[_is_right], by=(batch.values.label, classes))
    by_prediction = batch.reduce(sums=[_is_right], by=(batch.values.predicted, classes))
    sums = ClassSums(by_label.sums[0], by_label.weight, by_prediction.weight)
    return _Sums(sums, Quotient.of(batch.reduce(sums=[_is_right])))


def _of_flags(batch: Batch) -> _Sums:
    def of_class(*column: Any) -> ClassSums:
        terms = (lambda x: x.label & x.predicted, lambda x: x.label, lambda x: x.predicted)
        found = Batch(*column).reduce(sums=[lambda x, f=f: as_floats(f(x)) for f in terms])
        return ClassSums(*found.sums)

    arrays = batch.values, batch.valid, batch.weights
    examples = Batch(*jax.tree.map(lambda array: array[..., 0], arrays))
    with side_by_side(batch.valid.shape[-1]):
        classes = jax.vmap(of_class, in_axes=-1)(*arrays)
    return _Sums(classes, Quotient.of(examples.reduce(sums=[_is_right])))
