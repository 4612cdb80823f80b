"""Feeds a run's reports to the rules, and keeps one finding for each cause."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxmetrics.core.keys import is_under
from jaxmetrics.results.diagnosis.keys import MOST_LAYERS, Sizes, Total, watched
from jaxmetrics.results.diagnosis.rules import Finding, LayerRule, Sign, TotalRule
from jaxmetrics.results.kinds import Result
from jaxmetrics.results.layers import layered, layered_results

_Points = tuple[np.ndarray, np.ndarray]  # steps, and a value or a row of values at each
_Read = Callable[[Sequence[str]], _Points]  # gives a column for each key, with NaN for no data


class Diagnosis:
    """Judges the reports of one run as they come. Each call gives the findings that are new."""

    def __init__(self) -> None:
        self._keys: frozenset[str] = frozenset()
        self._watched = watched(self._keys)
        self._rules: dict[str, LayerRule | TotalRule] = {}
        self._last_steps: dict[str, int] = {}
        self._target_moves_from = math.inf
        self._named_layers: set[int] = set()
        self._known_until = {"spike": -math.inf, "diverges": -math.inf}

    def add_report(self, step: int, results: Mapping[str, Result]) -> list[Finding]:
        """Takes the `results_of` one record."""
        numbers = {key: each.value for key, each in results.items() if each.kind == "scalar"}
        arrays = {
            key: each
            for key, each in results.items()
            if each.kind == "array" and each.value.size <= MOST_LAYERS
        }
        for quantity, values in layered_results(arrays) if arrays else ():
            numbers.update(zip(quantity.keys, values.tolist(), strict=True))

        def read(keys: Sequence[str]) -> _Points:
            return np.array([step]), np.array([[numbers.get(key, np.nan) for key in keys]], float)

        return self._add(numbers.keys(), read)

    def add_curves(self, curves: Mapping[str, _Points]) -> list[Finding]:
        """Takes the next points of each key, sorted by step."""
        return self._add(curves.keys(), lambda keys: _side_by_side(curves, keys))

    def _add(self, keys: Collection[str], read: _Read) -> list[Finding]:
        if not self._keys.issuperset(keys):
            self._keys = self._keys.union(keys)
            self._watched = watched(self._keys)
        if self._watched.moving_target and self._target_moves_from == math.inf:
            steps, _ = _with_data(*read(self._watched.moving_target))
            self._target_moves_from = steps[0] if steps.size else math.inf
        with np.errstate(all="ignore"):
            signs = sorted(self._signs(read), key=lambda sign: (sign.finding.step, sign.rank))
        return [sign.finding for sign in signs if self._is_news(sign)]

    def _signs(self, read: _Read) -> Iterator[Sign]:
        for sizes in self._watched.sizes:
            steps, values = read(sum(sizes.parts, ()))
            by_part = values.reshape(len(steps), len(sizes.parts), len(sizes.quantity.layers))
            rows = sizes.combine(*by_part.swapaxes(0, 1))
            points = _with_data(steps, np.where(np.isinf(rows), np.nan, rows))
            yield from self._judge(sizes.quantity.name, LayerRule, sizes, *points)
        for total in self._watched.totals:
            steps, values = read([total.key])
            is_judged = np.isfinite(values[:, 0])
            yield from self._judge(total.key, TotalRule, total, steps[is_judged], values[is_judged])

    def _judge(
        self, name: str, kind: type, subject: Sizes | Total, steps: np.ndarray, rows: np.ndarray
    ) -> Iterator[Sign]:
        if not steps.size:
            return
        rule = self._rules.get(name)
        # A job that went back to a checkpoint, or a model that gained layers, has a new past.
        if rule is None or rule.subject != subject or steps[0] < self._last_steps[name]:
            rule = self._rules[name] = kind(subject)
        self._last_steps[name] = steps[-1]
        yield from rule.judge(steps, rows)

    def _is_news(self, sign: Sign) -> bool:
        finding = sign.finding
        if sign.follows_target and finding.step >= self._target_moves_from:
            return False
        if finding.layer is None:
            is_known = finding.step <= self._known_until[finding.kind]
            for kind in {"spike", finding.kind}:  # a spike does not tell of what stays up
                self._known_until[kind] = max(self._known_until[kind], sign.lasts_until)
            return not is_known
        # Layers that move together may have it from the one next to them.
        reach = len(sign.layers) > 1
        first, last = sign.layers[0] - reach, sign.layers[-1] + reach
        if any(first <= layer <= last for layer in self._named_layers):
            return False
        self._named_layers.add(finding.layer)
        return True


def nonfinite_finding(step: int, key: str, place: str | None, keys: Collection[str]) -> Finding:
    """A run's first non-finite value, with the `place` that `locate` gave, if any."""
    text = f"{place or key} was non-finite {'by' if place else 'at'} step {step:,}"
    located = re.fullmatch(
        r"(.*) in call \d+(?: at loop index .*?(\d+)\])?", place or "", re.DOTALL
    )
    if located:
        key, iteration = located.groups()
        for quantity in layered(keys):
            for layer, own in zip(quantity.layers, quantity.keys, strict=True):
                is_scanned = own == f"{quantity.name}/{layer}" and is_under(quantity.name, key)
                if str(layer) == iteration if is_scanned else is_under(own, key):
                    return Finding(step, key, layer, "nonfinite", text)
    return Finding(step, key, None, "nonfinite", text)


def _side_by_side(curves: Mapping[str, _Points], keys: Sequence[str]) -> _Points:
    if len(keys) == 1 and keys[0] in curves:
        steps, values = curves[keys[0]]
        return steps, values[:, None].astype(float)
    found = {column: curves[key] for column, key in enumerate(keys) if key in curves}
    distinct = {id(steps): steps for steps, _ in found.values()}  # most curves share their steps
    steps = np.unique(np.concatenate([np.empty(0, np.int64), *distinct.values()]))
    table = np.full((len(keys), len(steps)), np.nan)
    for column, (own, values) in found.items():
        table[column, slice(None) if len(own) == len(steps) else steps.searchsorted(own)] = values
    return steps, table.T


def _with_data(steps: np.ndarray, rows: np.ndarray) -> _Points:
    has_data = ~np.isnan(rows).all(axis=1)
    return steps[has_data], rows[has_data]
