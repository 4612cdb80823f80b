"""Errors and correlation of real-valued predictions."""

import dataclasses
import operator
from typing import NamedTuple, final

import jax.numpy as jnp

from jaxmetrics.core import keys
from jaxmetrics.core.batch import Batch
from jaxmetrics.core.exact import Array, Total, divide
from jaxmetrics.core.mean import Quotient
from jaxmetrics.stats.summary import Pooling, centred
from jaxmetrics.stats.tasks.inputs import TaskMetric


class _Spread(NamedTuple):
    centre: Total
    squares: Total  # Σ w (x - centre)²

    def deviation(self, x: Array) -> Array:
        return x - self.centre.high - self.centre.low


class _Fit(NamedTuple):
    """Any one spread follows from the others and `products`, but only through a cancellation."""

    predictions: _Spread
    targets: _Spread
    errors: _Spread
    products: Total  # Σ w (prediction - its centre) (target - its centre)
    absolute: Quotient


@final
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Regression(TaskMetric):
    """A dict of `mse`, `rmse`, `mae`, `r2`, `explained_variance` and `pearson`.

    The last three come from deviations about the means, so a large offset does them no harm. They
    are NaN for constant targets, and `pearson` for constant predictions too. All elements are
    pooled; to score several outputs apart, set `shape`.

    >>> metrics = jm.Metrics({"fit": jm.Regression("guess", "truth")})
    >>> values = {"guess": 1e6 + jnp.array([1.0, 3.0]), "truth": 1e6 + jnp.array([0.0, 4.0])}
    >>> fit = jm.summarize(metrics.update(values))["fit"]
    >>> fit["mse"], fit["r2"]
    (1.0, 0.75)

    Attributes:
        predictions: The name of a value, relative to the dict in which this is declared.
        targets: The name of the true values, which have the same shape.
    """

    predictions: keys.Key
    targets: keys.Key

    flat = False

    def prepare(self, predictions: Array, targets: Array) -> tuple[Array, ...]:  # type: ignore[override]
        if predictions.shape != targets.shape:
            raise ValueError(
                f"it got predictions of shape {predictions.shape} and targets of shape "
                f"{targets.shape}. Give them one shape, as with predictions[..., 0]."
            )
        predictions, targets = super().prepare(predictions, targets)
        return predictions, targets, predictions - targets

    def init(self) -> _Fit:
        none = _Spread(Total.zero(), Total.zero())
        return _Fit(none, none, none, Total.zero(), Quotient.zero())

    def measure(self, batch: Batch) -> _Fit:
        terms = [operator.itemgetter(at) for at in range(3)]
        negated = [lambda x, term=term: -term(x) for term in terms]
        found = batch.reduce(sums=[lambda x: abs(x[2]), *terms], maxima=[*negated, *terms])
        absolute = Quotient.of(found)
        predictions, targets, errors = (
            _Spread(*centred(batch, Quotient(total, absolute.weight), -lowest, highest, term))
            for term, total, lowest, highest in zip(
                terms, found.sums[1:], found.maxima[:3], found.maxima[3:], strict=True
            )
        )
        (products,) = batch.reduce(
            sums=[lambda x: predictions.deviation(x[0]) * targets.deviation(x[1])]
        ).sums
        return _Fit(predictions, targets, errors, products, absolute)

    def merge(self, a: _Fit, b: _Fit) -> _Fit:
        absolute = a.absolute.plus(b.absolute)
        pooling = Pooling(a.absolute.weight.high, b.absolute.weight.high, absolute.weight.high)
        pairs = list(zip(a[:3], b[:3], strict=True))
        gaps = [pooling.gap(x.centre, y.centre) for x, y in pairs]
        predictions, targets, errors = (
            _Spread(
                pooling.centre(x.centre, y.centre),
                x.squares + y.squares + pooling.between(gap, gap),
            )
            for (x, y), gap in zip(pairs, gaps, strict=True)
        )
        products = a.products + b.products + pooling.between(gaps[0], gaps[1])
        return _Fit(predictions, targets, errors, products, absolute)

    def compute(self, state: _Fit) -> dict[str, Array]:
        weight = state.absolute.weight.rounded()
        of_predictions, of_targets, of_errors = (
            divide(spread.squares.rounded(), weight) for spread in state[:3]
        )
        mse = of_errors + state.errors.centre.rounded() ** 2
        # A variance that overflowed says nothing of the correlation.
        scale = jnp.sqrt(of_predictions) * jnp.sqrt(of_targets)
        scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, jnp.nan)
        return {
            "mse": mse,
            "rmse": jnp.sqrt(mse),
            "mae": state.absolute.value(),
            "r2": 1 - divide(mse, of_targets),
            "explained_variance": 1 - divide(of_errors, of_targets),
            "pearson": jnp.clip(divide(state.products.rounded(), weight) / scale, -1, 1),
        }
