"""What the task metrics share: their base classes, and the rules for labels and predictions."""

import abc
import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmetrics.core import keys
from jaxmetrics.core.exact import Array, Total, as_floats, float_dtype, namespace
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import Prepared, Unordered
from jaxmetrics.stats.bins import Binned, flat_index

ANY_CLASS = 2**31 - 1  # stands for the number of classes where that is unknown


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TaskMetric(Unordered):
    """A metric whose first two arguments name the model's output and the truth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update({name: keys.as_key(vars(self)[name]) for name in self._source_fields})

    @property
    def _source_fields(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self) if not field.kw_only][:2]

    @property
    def sources(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(vars(self)[name] for name in self._source_fields)

    def canonical(self) -> Self:
        names: dict[str, Any] = {name: name for name in self._source_fields}
        return dataclasses.replace(self, **names)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TableMetric(TaskMetric, Binned):
    """Keeps the total weight in each cell of a table that has a row for each label."""

    @property
    @abc.abstractmethod
    def _table_shape(self) -> tuple[int, int]: ...

    def _cells(self, labels: Array, columns: Array, usable: Array) -> tuple[Array, Array]:
        """What `prepare` returns."""
        return labels * self._table_shape[1] + columns, nan_unless(usable)

    def _table(self, state: Total) -> Total:
        return jax.tree.map(lambda words: words.reshape(self._table_shape), state)

    @property
    def _bin_count(self) -> int:
        return math.prod(self._table_shape)

    def init(self) -> Total:
        return Total.zero((self._bin_count,))


def checked_count(metric: Metric, name: str, count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(
            f"{type(metric).__name__} got {name}={count!r}. Pass an integer of at least 1."
        )
    return int(count)


def checked_threshold(metric: Metric, threshold: float | None) -> float | None:
    if threshold is None:
        return None
    if not (isinstance(threshold, numbers.Real) and math.isfinite(threshold)):
        raise ValueError(
            f"{type(metric).__name__} got threshold={threshold!r}. Pass a finite number, such as "
            "0.5 for probabilities or 0 for logits."
        )
    return float(threshold)


def checked_flag(metric: Metric, name: str, flag: object) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise ValueError(f"{type(metric).__name__} got {name}={flag!r:.80}. Pass True or False.")
    return bool(flag)


def checked_choice(metric: Metric, name: str, choice: object, choices: Sequence[str]) -> str:
    if not (isinstance(choice, str) and choice in choices):
        raise ValueError(
            f"{type(metric).__name__} got {name}={choice!r:.80}. Pass one of "
            f"{', '.join(map(repr, choices))}."
        )
    return choices[choices.index(choice)]


def checked_ignore(metric: Metric, ignore: Any, names: Sequence[str] = ()) -> tuple[int, ...]:
    """One label or several, as sorted integers. A class may be given by one of `names`."""

    def code(label: Any) -> int:
        if isinstance(label, str) and label in names:
            return names.index(label)
        is_integer = np.ndim(label) == 0 and np.asarray(label).dtype.kind in "iu"
        if not is_integer:
            raise ValueError(
                f"{type(metric).__name__} got ignore={ignore!r:.80}. Pass integer labels"
                f"{' or names of its classes' if names else ''}, such as -100 or (0, 255)."
            )
        return int(label)

    several = np.iterable(ignore) and not isinstance(ignore, str)
    return tuple(sorted(set(map(code, ignore if several else [ignore]))))


def without_ignored(observations: Any, labels: Array, ignore: Any) -> Any:
    """What `prepare` returns, so that examples with an ignored label count as masked."""
    if jnp.issubdtype(labels.dtype, jnp.integer):  # in uint8, -100 must not match 156
        limits = jnp.iinfo(labels.dtype)
        ignore = [label for label in ignore if limits.min <= label <= limits.max]
    elif ignore:
        labels = as_floats(labels)
    if not ignore:
        return observations
    differs = (labels != np.array(label, labels.dtype) for label in ignore)
    return Prepared(observations, functools.reduce(operator.and_, differs))


def nan_unless(usable: Array, values: Any = 0.0) -> Array:
    """The values as floats, with NaN where they are not usable, so that those are skipped."""
    return jnp.where(usable, jnp.asarray(values).astype(float_dtype()), np.nan)


def class_index(codes: Array, classes: int) -> tuple[Array, Array]:
    """Bools, integers or whole floats as int32, and whether each is one of the classes."""
    is_whole: Any = True
    if jnp.issubdtype(codes.dtype, jnp.floating):
        xp, codes = namespace(codes), as_floats(codes)
        is_whole = (codes == xp.floor(codes)) & (xp.abs(codes) < 2.0**31)
        codes = xp.where(is_whole, codes, 0).astype(np.int32)
    index, outside = flat_index([codes], [classes])
    return index, is_whole & (outside == 0)


def is_score(scores: Array, from_logits: bool) -> Array:
    """Whether each float is a logit, which may be -inf, or else a probability."""
    return scores < np.inf if from_logits else (scores >= 0) & (scores <= 1)


def has_class_axis(outputs: Array, labels: Array) -> bool:
    """Whether a model's outputs are a score for each class, and not one number for each label."""
    if outputs.shape == labels.shape:
        return False
    if not outputs.ndim or outputs.shape[:-1] != labels.shape:
        scores = ", ".join([*map(str, labels.shape), "classes"])
        remedy = "If you shift or flatten one of the two, do the same to the other."
        if labels.shape[-1:] == (1,) and labels.shape[:-1] in (outputs.shape, outputs.shape[:-1]):
            scores = ", ".join([*map(str, labels.shape[:-1]), "classes"])
            remedy = "To drop the labels' last axis of size 1, pass labels[..., 0]."
        raise ValueError(
            f"it got predictions of shape {outputs.shape} and labels of shape {labels.shape}. Pass "
            f"predictions shaped like the labels, or scores shaped [{scores}], with a last axis of "
            f"classes. {remedy}"
        )
    if outputs.shape[-1] < 2:
        raise ValueError(
            f"its scores have the shape {outputs.shape}, with fewer than two classes. For a binary "
            "model's one output, pass scores[..., 0]."
        )
    return True


def check_unused_threshold(threshold: float | None, scores: Array) -> None:
    if threshold is not None:
        raise ValueError(
            f"it has threshold={threshold}, but its scores of shape {scores.shape} have an axis of "
            "classes. Leave out threshold to predict the highest, or pass scores[..., 1]."
        )


def predicted_class(
    predictions: Array, threshold: float | None, classes: int
) -> tuple[Array, Array]:
    """The class that each prediction shaped like the labels stands for, and whether it has one."""
    if threshold is not None:
        scores = as_floats(predictions)
        return (scores > threshold).astype(np.int32), is_score(scores, from_logits=True)
    if jnp.issubdtype(predictions.dtype, jnp.floating):
        raise TypeError(
            f"it got {predictions.dtype} predictions shaped like the labels, {predictions.shape}. "
            "For binary or multi-label scores, declare it with threshold=0.5, or 0 for logits. For "
            "one-hot labels, pass labels.argmax(-1). For classes, cast them with astype(int)."
        )
    return class_index(predictions, classes)
