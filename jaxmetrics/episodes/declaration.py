"""The metrics that match what `Episodes.step` returns."""

from typing import Any

from jaxmetrics.core import keys
from jaxmetrics.core.metric import Metric
from jaxmetrics.core.protocol import with_shape
from jaxmetrics.episodes.settings import EpisodeSettings
from jaxmetrics.stats.simple import Counter


def declaration(settings: EpisodeSettings, over: Metric, overrides: Any) -> dict[str, Any]:
    shapes: dict[str, tuple[int, ...]] = {"length": (), "truncated": ()}
    for name in {"reward_per_step", *settings.reward_sums}:
        shapes |= {keys.join(name, field.key): field.shape for field in settings.rewards}
    shapes |= {f"info/{field.key}": field.shape for field in settings.info}
    counters = ["count", "steps", "nonfinite_rewards"] + ["short"] * bool(settings.min_length)
    declared = dict.fromkeys(sorted(shapes), over) | dict.fromkeys(counters, Counter())

    leaves = keys.walk(overrides or {}, lambda node: node is None or isinstance(node, Metric))
    for parent, metric, _ in sorted(leaves, key=lambda leaf: len(leaf[0])):  # the innermost wins
        matched = [key for key in declared if f"{key}/".startswith(f"{parent}/")]
        if not matched:
            raise KeyError(f"Cannot override {parent!r}. {keys.suggestion(parent, declared)}")
        declared |= dict.fromkeys(matched, metric)
    return keys.nest({key: _shaped(key, declared[key], shapes.get(key, ())) for key in declared})


def _shaped(key: str, metric: Any, shape: tuple[int, ...]) -> Metric:
    if not isinstance(metric, Metric):
        raise TypeError(f"Key {key!r} needs a metric such as Mean(), but got {metric!r:.80}.")
    if metric.shape not in ((), shape):
        raise ValueError(
            f"Key {key!r} has shape {shape}, but got {metric!r}. Leave out shape=, since each "
            "key takes the shape of its field."
        )
    return with_shape(metric, shape)
