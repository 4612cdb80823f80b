"""The rules: one for the layers of a quantity, and one for a loss or a total norm.

Both work on logarithms, so that a change is a factor, whatever the units. Both compare the newest
reports with a past that ends a little earlier, so that a fault does not hide in its own beginning.
"""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmetrics.results.diagnosis.keys import Sizes, Total

_GAP = 8  # reports between the past and the present
_RECENT = 20  # reports in the recent past
_SETTLED = 8  # reports in a past, before its spread means anything
_SPREADS = 3  # so far from its mean, a value has left its past

_LAYER_FACTOR = math.log(4)
_FAR = math.log(10)  # for a change that half of the layers share, or that was always going on
_YOUNG = 16  # reports; at the start of training, layers find their sizes at their own pace
_LAYER_REPORTS = 3  # for so long, a layer must be out of line
_APART = math.log(2)  # a layer that only catches up with the others is fine
_LOG_OF_ZERO = -1000.0  # below that of any float

_LOSS_FACTOR = math.log(1.5)
_NORM_FACTOR = math.log(10)
_SHARE_OF_FIRST_LOSS = math.log(0.2)
_SPIKE_SPREADS = 6
_TOTALS_RANK = 2  # after every layer's


class Finding(NamedTuple):
    """Something that went wrong, with the columns of `diagnose`."""

    step: int
    key: str
    layer: int | None
    kind: Literal["nonfinite", "grows", "shrinks", "spike", "diverges"]
    text: str


class Sign(NamedTuple):
    """What a rule saw. It is a finding unless another sign of the same cause came first.

    Attributes:
        rank: Of the signs at one step, the lowest is the clearest.
        follows_target: Whether it is of a loss, a gradient or a last layer, which all change
            with what the model is to predict.
        layers: The layers that moved with the finding's, and may have passed the fault on.
        lasts_until: The step up to which a loss or norm may still show the same cause.
    """

    finding: Finding
    rank: tuple[float, ...]
    follows_target: bool
    layers: tuple[int, ...] = ()
    lasts_until: int = 0


class _Past:
    """Statistics of the logarithms, with a row for each new report. NaN where there are none."""

    def __init__(self, sums: np.ndarray) -> None:
        self.size, self.mean, self._squares = sums[0], sums[1] / sums[0], sums[2]

    @functools.cached_property
    def spread(self) -> np.ndarray:
        return np.sqrt(np.abs(self._squares / self.size - self.mean**2))


class _History:
    """Running sums, from which follow the recent past and the whole past of each column."""

    def __init__(self, *columns: int) -> None:
        self._sums = np.zeros((3, _GAP + _RECENT, *columns))  # of the powers 0, 1 and 2

    def extend(self, logs: np.ndarray) -> tuple[_Past, _Past]:
        """Takes new rows, and gives the recent and the whole past of each. Zeros are left out."""
        is_known = logs > _LOG_OF_ZERO
        known = np.where(is_known, logs, 0)
        sums = np.concatenate([self._sums, [is_known, known, known * known]], axis=1)
        new = sums[:, -len(logs) - 1 :]
        new.cumsum(axis=1, out=new)
        self._sums = sums[:, len(logs) :].copy()
        whole = sums[:, _RECENT:-_GAP]
        return _Past(whole - sums[:, : len(logs)]), _Past(whole)


class _Move(NamedTuple):
    """A layer that is out of line, and how far each layer has moved in the same direction."""

    row: int
    column: int
    direction: int
    sizes: np.ndarray
    excess: np.ndarray  # beyond what the calmest layers did


class LayerRule:
    """Finds a layer that leaves both its own past and the other layers.

    The recent past shows a sudden fault, even in a quantity that has drifted, and the whole past
    shows a slow one. A layer that has been on the move all along, as a head is or one that started
    at zero, has a past with a wide spread. It is fine until it is far from the others.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.subject = sizes
        count = len(sizes.quantity.layers)
        self._history = _History(count)
        self._newest = np.full((_LAYER_REPORTS - 1, count), np.nan)
        self._has_moved = np.zeros(count, bool)
        self._reports = 0

    def judge(self, steps: np.ndarray, values: np.ndarray) -> Iterator[Sign]:
        """Takes a row of sizes for each new report."""
        logs = np.maximum(np.log(values), _LOG_OF_ZERO)
        recent, whole = self._history.extend(logs)
        rows = np.concatenate([self._newest, logs])
        self._newest = rows[len(logs) :].copy()
        self._reports += len(logs)
        if not any((np.abs(logs - past.mean) >= _LAYER_FACTOR).any() for past in (recent, whole)):
            return
        held = sliding_window_view(rows, len(logs), axis=0).swapaxes(1, 2)
        lowest, highest = held.min(axis=0), held.max(axis=0)
        # A layer that has often been 0, as with stochastic depth, may be so a few times in a row.
        past_reports = np.arange(self._reports - len(logs), self._reports)[:, None] + 1 - _GAP
        highest[(highest == _LOG_OF_ZERO) & (past_reports - whole.size > 1)] = np.nan
        recent_spread = whole.spread.clip(recent.spread, 1.5 * recent.spread)  # it may be by chance
        spreads = _SPREADS * (1 + (_YOUNG / whole.size) ** 2)
        moves: list[_Move] = []
        for past, least, apart in (
            (recent, np.maximum(_LAYER_FACTOR, spreads * recent_spread), _APART),
            (whole, np.maximum(_LAYER_FACTOR, spreads * whole.spread), _APART),
            (whole, np.maximum(_FAR, spreads * recent_spread), _FAR),
        ):
            least[(past.size < _SETTLED) | self._has_moved] = np.inf
            moves += _first_moves(1, lowest - past.mean >= least, logs, past.mean, apart)
            moves += _first_moves(-1, past.mean - highest >= least, logs, past.mean, apart)
        for move in sorted(moves, key=lambda move: (move.row, move.column)):
            if not self._has_moved[move.column]:
                self._has_moved[move.column] = True
                yield self._sign(int(steps[move.row]), move)

    def _sign(self, step: int, move: _Move) -> Sign:
        """Names where the change begins, since a layer passes it on, forward or backward."""
        quantity, column, excess = self.subject.quantity, move.column, move.excess
        calm = np.flatnonzero(~(excess >= min(excess[column] / 2, _LAYER_FACTOR)))
        first = calm[calm < column].max(initial=-1) + 1
        end = calm[calm > column].min(initial=len(excess))
        source = first if end == len(excess) else end - 1 if first == 0 else column
        moved, layer, size = quantity.layers[first:end], quantity.layers[source], move.sizes[source]
        is_growth = move.direction > 0
        change = f"{'grew' if is_growth else 'shrank'} {_rounded(np.exp(size))} times"
        if size > -_LOG_OF_ZERO / 2:
            change = "fell to 0"
        others = f"while {'the' if len(calm) == len(excess) - 1 else 'some'} other layers did not"
        if len(moved) > 1:
            others = f"and layers {moved[0]} to {moved[-1]} moved together"
        text = f"{self.subject.called} {change} in layer {layer} by step {step:,}, {others}"
        finding = Finding(step, quantity.name, layer, "grows" if is_growth else "shrinks", text)
        is_gradient = "grad" in quantity.name.lower()
        # A fault in the forward pass changes the gradients too, but not the other way round.
        rank = is_gradient, len(moved) > 1, -size
        return Sign(finding, rank, is_gradient or end == len(excess), layers=moved)


def _first_moves(
    direction: int, has_left: np.ndarray, logs: np.ndarray, usual: np.ndarray, apart: float
) -> Iterator[_Move]:
    """Where each layer that has left its past first leaves the other layers too."""
    rows = np.flatnonzero(has_left.any(axis=1))
    if not rows.size:
        return
    now, sizes = direction * logs[rows], direction * (logs[rows] - usual[rows])
    # The median moves with a fault that most layers inherit, and the lower quartile does not.
    excess, over_most = (sizes - np.maximum(_quantile(sizes, share), 0) for share in (0.25, 0.5))
    is_odd = has_left[rows] & ((over_most >= _LAYER_FACTOR) | (excess >= _FAR))
    is_odd &= now - _quantile(now, 0.25) >= apart
    for column in np.flatnonzero(is_odd.any(axis=0)).tolist():
        first = is_odd[:, column].argmax()
        yield _Move(rows[first], column, direction, sizes[first], excess[first])


def _quantile(rows: np.ndarray, share: float) -> np.ndarray:
    """As `np.nanquantile` with `method="lower"`, which would loop over the rows in Python."""
    places = share * (np.count_nonzero(~np.isnan(rows), axis=1, keepdims=True) - 1)
    return np.take_along_axis(np.sort(rows, axis=1), places.astype(int), axis=1)


class TotalRule:
    """Finds a loss or a total norm that rises. It spikes if it is soon back, and else diverges.

    A loss is held to the best that it has been. A norm often drifts upward, so it is held to its
    whole past. Near 0 both swing by large factors, so a rise must also matter beside their start.
    """

    def __init__(self, total: Total) -> None:
        self.subject = total
        self._history = _History()
        self._steps, self._logs = np.zeros(_GAP, np.int64), np.full(_GAP, np.nan)
        self._start, self._best, self._limit = math.nan, math.nan, math.inf
        self._has_diverged = self._is_signed = False

    def judge(self, steps: np.ndarray, values: np.ndarray) -> Iterator[Sign]:
        """Takes a row with the value of each new report."""
        values = values[:, 0]
        if self._is_signed or not values.min() > 0:  # factors mean nothing once it is negative
            is_signed = np.logical_or.accumulate(values < 0) | self._is_signed
            is_usable, self._is_signed = ~is_signed & (values > 0), is_signed[-1]
            steps, values = steps[is_usable], values[is_usable]
            if not steps.size:
                return
        new = np.log(values)
        recent, whole = self._history.extend(new)
        limits = self._limits(recent, whole)
        steps, logs = np.concatenate([self._steps, steps]), np.concatenate([self._logs, new])
        self._steps, self._logs = steps[-_GAP:].copy(), logs[-_GAP:].copy()
        best = np.fmin.accumulate(np.fmin(recent.mean, self._best))
        self._best = best[-1]
        was_high = logs[_GAP - 1 : -1] > limits  # in the report before
        if not (self._has_diverged or was_high.any()):
            return
        presents = sliding_window_view(logs[1:], _GAP)
        lowest, highest = presents.min(axis=1), presents.max(axis=1)
        is_up = lowest > limits
        was_diverged = self._diverged_before(is_up, highest < limits - _LOSS_FACTOR / 2)
        stands_out = highest > recent.mean + _LOSS_FACTOR + _SPIKE_SPREADS * recent.spread
        is_spike = was_high & (new <= limits) & stands_out & (recent.size >= _SETTLED)
        usual = np.where(is_up, best if self.subject.is_loss else whole.mean, recent.mean)
        for row in np.flatnonzero((is_up | is_spike) & ~was_diverged):
            present = steps[row + 1 : row + 1 + _GAP].tolist()
            yield self._sign(is_up[row], present, np.exp(presents[row]), np.exp(usual[row]))

    def _diverged_before(self, is_up: np.ndarray, has_recovered: np.ndarray) -> np.ndarray:
        """It counts as diverged until it is well back, so that hovering at the limit is no news."""
        states = np.append(self._has_diverged, is_up)
        is_decided = np.append(True, is_up | has_recovered)
        states = states[np.maximum.accumulate(np.arange(len(states)) * is_decided)]
        self._has_diverged = states[-1]
        return states[:-1]

    def _sign(self, is_up: bool, steps: list[int], values: np.ndarray, usual: float) -> Sign:
        key, step, start = self.subject.key, steps[-1], f"from about {_rounded(usual)}"
        if is_up:
            text = f"{key} rose {start} to {_rounded(values[-1])} by step {step:,}, and stayed up"
        else:
            peak = f"{_rounded(values.max())} at step {steps[values.argmax()]:,}"
            text = f"{key} jumped {start} to {peak}, and was back by step {step:,}"
        finding = Finding(step, key, None, "diverges" if is_up else "spike", text)
        lasts_until = step + 3 * (step - steps[0])
        rank = _TOTALS_RANK, not self.subject.is_loss
        return Sign(finding, rank, follows_target=True, lasts_until=lasts_until)

    def _limits(self, recent: _Past, whole: _Past) -> np.ndarray:
        """For each new report, the logarithm above which it is too high."""
        early = whole.size.searchsorted(_SETTLED, "right")  # so many reports have a short past
        if early:
            self._start = whole.mean[early - 1]
        if not self.subject.is_loss:
            margin = np.maximum(_NORM_FACTOR, _SPREADS * whole.spread)
            limits = np.maximum(np.maximum(whole.mean, recent.mean) + margin, self._start)
            limits[:early] = np.nan
            return limits
        start = np.concatenate([whole.mean[:early], np.full(len(whole.mean) - early, self._start)])
        margin = _LOSS_FACTOR * (1 + 4 / whole.size) + _SPREADS * recent.spread
        least = np.logaddexp(recent.mean, start + _SHARE_OF_FIRST_LOSS)
        limits = np.maximum(recent.mean + margin, least)
        if early < len(limits):
            limits[early:] = np.minimum.accumulate(np.minimum(limits[early:], self._limit))
            self._limit = limits[-1]
        return limits


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"
