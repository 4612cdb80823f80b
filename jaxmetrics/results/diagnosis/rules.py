"""The rules: one for the layers of a quantity, and one for a loss or a total norm.

Both work on logarithms, so that a change is a factor, whatever the units. Both compare the newest
reports with a past that ends a little earlier, so that a fault does not hide in its own beginning.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxmetrics.results.diagnosis.keys import Sizes, Total

_GAP = 8  # reports between the past and the present
_RECENT = 20  # reports in the recent past
_SETTLED = 8  # reports in a past, before its spread means anything

_LAYER_FACTOR = math.log(4)
_LAYER_SPREADS = 3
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
        layers: The layers that moved with the finding's, and may have passed the fault on.
        lasts_until: The step up to which a loss or norm may still show the same cause.
    """

    finding: Finding
    rank: tuple[float, ...]
    layers: tuple[int, ...] = ()
    lasts_until: int = 0


class _Past(NamedTuple):
    """Statistics of the logarithms, with a row for each new report. NaN where there are none."""

    size: np.ndarray
    mean: np.ndarray
    spread: np.ndarray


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
        np.cumsum(new, axis=1, out=new)
        self._sums = sums[:, len(logs) :].copy()
        whole = sums[:, _RECENT:-_GAP]
        return _past_of(*(whole - sums[:, : len(logs)])), _past_of(*whole)


def _past_of(size: np.ndarray, total: np.ndarray, squares: np.ndarray) -> _Past:
    mean = total / size
    return _Past(size, mean, np.sqrt(np.abs(squares / size - mean * mean)))


class LayerRule:
    """Finds a layer that leaves both its own past and the other layers.

    The recent past shows a sudden fault, even in a quantity that has drifted, and the whole past
    shows a slow one. A layer that has been on the move all along, as a head is or one that started
    at zero, has a past with a wide spread, and stays within it.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.subject = sizes
        count = len(sizes.quantity.layers)
        self._history = _History(count)
        self._newest = np.full((_LAYER_REPORTS - 1, count), np.nan)
        self._has_moved = np.zeros(count, bool)

    def judge(self, steps: np.ndarray, values: np.ndarray) -> Iterator[Sign]:
        """Takes a row of sizes for each new report."""
        logs = np.maximum(np.log(values), _LOG_OF_ZERO)
        recent, whole = self._history.extend(logs)
        # So few reports may be calm by chance.
        recent = recent._replace(spread=whole.spread.clip(recent.spread, 1.5 * recent.spread))
        rows = np.concatenate([self._newest, logs])
        self._newest = rows[len(logs) :].copy()
        held = [rows[lag : lag + len(logs)] for lag in range(_LAYER_REPORTS)]
        lowest, highest = np.min(held, axis=0), np.max(held, axis=0)
        found = []
        for past in (recent, whole):
            least = np.maximum(_LAYER_FACTOR, _LAYER_SPREADS * past.spread)
            for direction, moves in ((1, lowest - past.mean), (-1, past.mean - highest)):
                has_left = (moves >= least) & (past.size >= _SETTLED) & ~self._has_moved
                at = np.flatnonzero(has_left.any(axis=1))
                if not at.size:
                    continue
                now = direction * logs[at]
                changes = now - direction * past.mean[at]
                changes -= np.maximum(_of_the_calmest(changes), 0)
                is_odd = has_left[at] & (changes >= _LAYER_FACTOR)
                is_odd &= now - _of_the_calmest(now) >= _APART
                for layer in np.flatnonzero(is_odd.any(axis=0)):
                    first = is_odd[:, layer].argmax()
                    found.append(
                        (at[first], layer, direction, changes[first], past.mean[at[first]])
                    )
        for row, layer, direction, changes, usual in sorted(found, key=lambda each: each[:2]):
            if not self._has_moved[layer]:
                self._has_moved[layer] = True
                yield self._sign(int(steps[row]), layer, direction, changes, logs[row] - usual)

    def _sign(
        self, step: int, layer: int, direction: int, changes: np.ndarray, factors: np.ndarray
    ) -> Sign:
        """Names where the change begins, since a layer passes it on, forward or backward."""
        quantity = self.subject.quantity
        calm = np.flatnonzero(~(changes >= min(changes[layer] / 2, _LAYER_FACTOR)))
        first = calm[calm < layer].max(initial=-1) + 1
        end = calm[calm > layer].min(initial=len(changes))
        source = first if end == len(changes) else end - 1 if first == 0 else layer
        moved, named = quantity.layers[first:end], quantity.layers[source]
        size = abs(factors[source])
        change = f"{'grew' if direction > 0 else 'shrank'} {_rounded(np.exp(size))} times"
        if factors[source] < _LOG_OF_ZERO / 2:
            change = "fell to 0"
        if len(moved) > 1:
            others = f"and layers {moved[0]} to {moved[-1]} moved together"
        else:
            most = "the" if len(calm) == len(changes) - 1 else "some"
            others = f"while {most} other layers did not"
        text = f"{self.subject.called} {change} in layer {named} by step {step:,}, {others}"
        finding = Finding(step, quantity.name, named, "grows" if direction > 0 else "shrinks", text)
        # A fault in the forward pass changes the gradients too, but not the other way round.
        return Sign(finding, ("grad" in quantity.name.lower(), len(moved) > 1, -size), moved)


def _of_the_calmest(rows: np.ndarray) -> np.ndarray:
    """Each row's lower quartile. The median would move with a fault that most layers inherit."""
    place = np.count_nonzero(~np.isnan(rows), axis=1, keepdims=True) // 4
    return np.take_along_axis(np.sort(rows, axis=1), place, axis=1)


class TotalRule:
    """Finds a loss or a total norm that rises. It spikes if it is soon back, and else diverges.

    A loss is held to the best that it has been. A norm often drifts upward, so it is held to its
    whole past. Near 0 both swing by large factors, so a rise must also matter beside their start.
    """

    def __init__(self, total: Total) -> None:
        self.subject = total
        self._history = _History()
        self._steps, self._logs = np.zeros(_GAP, np.int64), np.full(_GAP, np.nan)
        self._start, self._limit = math.nan, math.inf
        self._is_up = self._is_signed = False

    def judge(self, steps: np.ndarray, values: np.ndarray) -> Iterator[Sign]:
        """Takes a row with the value of each new report."""
        values = values[:, 0]
        # Factors mean nothing for a loss that can be negative.
        is_signed = np.logical_or.accumulate(values < 0) | self._is_signed
        self._is_signed = is_signed[-1]
        is_usable = ~is_signed & (values > 0)
        if not is_usable.any():
            return
        new = np.log(values[is_usable])
        recent, whole = self._history.extend(new)
        limits = self._limits(recent, whole)
        steps, logs = np.append(self._steps, steps[is_usable]), np.append(self._logs, new)
        self._steps, self._logs = steps[-_GAP:].copy(), logs[-_GAP:].copy()
        was_high = logs[_GAP - 1 : -1] > limits  # in the report before
        if not was_high.any():
            self._is_up = False
            return
        presents = sliding_window_view(logs[1:], _GAP)
        is_up = presents.min(axis=1) > limits
        was_up, self._is_up = np.append(self._is_up, is_up[:-1]), is_up[-1]
        stands_out = (
            presents.max(axis=1) > recent.mean + _LOSS_FACTOR + _SPIKE_SPREADS * recent.spread
        )
        is_spike = was_high & (new <= limits) & stands_out & (recent.size >= _SETTLED)
        for row in np.flatnonzero((is_up | is_spike) & ~was_up):
            present = steps[row + 1 : row + 1 + _GAP].tolist()
            yield self._sign(is_up[row], present, np.exp(presents[row]), np.exp(recent.mean[row]))

    def _sign(self, is_up: bool, steps: list[int], values: np.ndarray, usual: float) -> Sign:
        key, step, start = self.subject.key, steps[-1], f"from about {_rounded(usual)}"
        if is_up:
            text = f"{key} rose {start} to {_rounded(values[-1])} by step {step:,}, and stayed up"
        else:
            peak = f"{_rounded(values.max())} at step {steps[values.argmax()]:,}"
            text = f"{key} jumped {start} to {peak}, and was back by step {step:,}"
        finding = Finding(step, key, None, "diverges" if is_up else "spike", text)
        lasts_until = step + 3 * (step - steps[0])
        return Sign(finding, (_TOTALS_RANK, not self.subject.is_loss), lasts_until=lasts_until)

    def _limits(self, recent: _Past, whole: _Past) -> np.ndarray:
        """For each new report, the logarithm above which it is too high."""
        is_early = whole.size <= _SETTLED
        if is_early.any():
            self._start = whole.mean[is_early][-1]
        start = np.where(is_early, whole.mean, self._start)
        if not self.subject.is_loss:
            usual = np.maximum(whole.mean, recent.mean)
            limits = np.maximum(usual + np.maximum(_NORM_FACTOR, 3 * whole.spread), start)
            return np.where(whole.size >= _SETTLED, limits, np.nan)
        margin = _LOSS_FACTOR * (1 + 4 / whole.size) + 3 * recent.spread
        limits = np.maximum(
            recent.mean + margin, np.logaddexp(recent.mean, start + _SHARE_OF_FIRST_LOSS)
        )
        lowest = np.fmin.accumulate(np.fmin(np.where(is_early, np.inf, limits), self._limit))
        self._limit = lowest[-1]
        return np.where(is_early, limits, lowest)


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"
