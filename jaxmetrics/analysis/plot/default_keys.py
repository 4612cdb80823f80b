"""Decides what gets a panel, and in which order if the user named no keys.

A log has dozens of keys, or thousands with a model's layers, and a researcher looks at a few first:
the return or accuracy, the loss, and whatever went wrong. Nothing in a log marks the first two, so
they are recognized by the usual words in their names. Counters and keys that never change are left
out, since their curves say nothing. A wrong guess costs little, because the plot lists what it left
out and `keys=` overrides all of this.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxmetrics.analysis.load.roles import GOAL, LOSS, role_of, words_in
from jaxmetrics.analysis.load.run import LoadedRun, first_few
from jaxmetrics.core.keys import NONFINITE, is_under, join, parents
from jaxmetrics.results.layers import Layered, in_number_order, layered
from jaxmetrics.runs.logs import skipped_values

_MOST_PANELS = 24
_MOST_FAULTS = 4  # keys of findings that lead the panels
_EARLY_GRIDS = 12  # so that a model's many modules leave room for the other curves
_MOST_SCORES_APART = 8
_FEWEST_RISES = 5  # after so many, whole numbers that only ever rise are taken for a counter
_COUNTED = words_in("step steps timesteps frames tokens samples episodes epoch iteration updates")
_TELLING = words_in("rms std norm zeros")


def quantities_in(keys: Iterable[str]) -> list[Layered]:
    """What gets a panel, by name. A plain key is a quantity with no layers.

    A few returns or losses, as of several agents, stay curves, whose seeds can be compared.
    """
    plain = set(keys)
    found = [
        each
        for each in layered(plain)
        if len(each.layers) > _MOST_SCORES_APART or role_of(each.name) > LOSS
    ]
    plain.difference_update(*(each.keys for each in found))
    found += [Layered(key, (), (key,)) for key in plain]
    return sorted(found, key=lambda each: in_number_order(each.name))


def default_quantities(runs: Sequence[LoadedRun], known: set[str]) -> tuple[list[Layered], str]:
    """What to draw, in order, and a sentence on what was left out."""
    logged = known.union(*map(parents, known))
    quantities = quantities_in(key for key in known if _has_own_panel(key, known, logged))
    named = {key: each for each in quantities for key in (*each.keys, each.name)}
    faults = _with_findings(runs, named)
    ordered = [named[name] for name in _in_order(quantities, faults)]
    reasons = {}
    for each in ordered:
        metric, _, part = each.name.rpartition("/")
        is_detail = part in ("mean", "max_abs") and join(metric, "rms") in named
        reason = "beside an rms" if is_detail else _why_all_dull(each, runs)
        if reason and each.name not in faults:
            reasons[each.name] = reason
    if len(reasons) == len(ordered):
        reasons = {}
    chosen = [each for each in ordered if each.name not in reasons]
    reasons |= {each.name: f"past the first {_MOST_PANELS}" for each in chosen[_MOST_PANELS:]}
    left_out = "; ".join(
        f"{first_few((key for key in reasons if reasons[key] == reason), 4)} ({reason})"
        for reason in dict.fromkeys(reasons.values())
    )
    return chosen[:_MOST_PANELS], left_out and f"Not drawn: {left_out}."


def leading_keys(known: Iterable[str]) -> list[str]:
    """The first goal and the first loss, or if there is neither, the first key of all."""
    keys = by_interest(key for key in known if not is_under(key, NONFINITE))
    firsts = {role_of(key): key for key in reversed(keys)}
    return [firsts[kind] for kind in (GOAL, LOSS) if kind in firsts] or keys[:1]


def by_interest(keys: Iterable[str]) -> list[str]:
    """Keys that were never finite, then goals, losses, the rest, and timings."""
    return sorted(
        keys, key=lambda key: (not is_under(key, NONFINITE), role_of(key), in_number_order(key))
    )


def counter_of_copy(key: str, known: set[str]) -> str | None:
    """The x axis of a copy made by `against=`. A key such as `vs_random/wins` is no such copy."""
    parts = key.removeprefix("vs_").split("/") if key.startswith("vs_") else []
    for cut in range(1, len(parts)):
        counter, original = join(*parts[:cut]), join(*parts[cut:])
        if original in known and any(f"/{other}".endswith(f"/{counter}") for other in known):
            return counter
    return None


def _with_findings(runs: Sequence[LoadedRun], named: Mapping[str, Layered]) -> list[str]:
    """The first few panels in which something went wrong. A whole metric is shown by one part."""
    names = []
    for finding in (finding for run in runs for finding in run.findings):
        keys = (join(finding.key, part) for part in ("", "rms", "mean"))
        names += [named[key].name for key in keys if key in named][:1]
    return list(dict.fromkeys(names))[:_MOST_FAULTS]


def _in_order(quantities: Sequence[Layered], faults: Sequence[str]) -> list[str]:
    """The main goal and loss, what went wrong, the layers' outputs and gradients, and the rest."""
    plain = by_interest(each.name for each in quantities if not each.layers)
    grids = sorted((each.name for each in quantities if each.layers), key=_place_of_grid)
    scores = [key for key in plain if role_of(key) <= LOSS or is_under(key, NONFINITE)]
    first = [*faults, *grids[:2]]
    leading = [*scores[:1], *leading_keys(scores)] if first else []
    return list(dict.fromkeys([*leading, *first, *scores, *grids[:_EARLY_GRIDS], *plain, *grids]))


def _place_of_grid(name: str) -> tuple[bool, bool, int]:
    """Sizes and dead units come first, and the outermost module before those inside it."""
    return not name.endswith("/rms"), not words_in(name) & _TELLING, name.count("/")


def _has_own_panel(key: str, known: set[str], logged: set[str]) -> bool:
    # Skipped values are noted in their metric's panel, but one that was never finite has none.
    if is_under(key, NONFINITE):
        return key.partition("/")[2] not in logged
    return counter_of_copy(key, known) is None


def _why_all_dull(quantity: Layered, runs: Sequence[LoadedRun]) -> str | None:
    first, *others = quantity.keys
    reason = _why_dull(first, runs)
    return reason if reason and all(_why_dull(key, runs) for key in others) else None


def _why_dull(key: str, runs: Sequence[LoadedRun]) -> str | None:
    """Why a key needs no panel, if so. A return that never moves is a finding, and is drawn."""
    curves = [run.log.curves[key][1] for run in runs if key in run.log.curves]
    if not curves or role_of(key) <= LOSS or is_under(key, NONFINITE):
        return None
    if any(skipped_values(run.log.curves, key)[0].size for run in runs):
        return None
    if not all(np.isfinite(values).all() for values in curves):
        return None
    longest = max(map(len, curves))
    if longest > 1 and all((values == values[0]).all() for values in curves):
        return "constant"
    if not all((values == np.round(values)).all() for values in curves):
        return None
    last_word = re.split(r"[\W_]", re.sub(r"(/[0-9]+)+$", "", key))[-1].lower()
    least_rise = min(np.diff(values.astype(float)).min(initial=np.inf) for values in curves)
    is_named_so = last_word == "count" or (last_word in _COUNTED and least_rise >= 0)
    return "counters" if is_named_so or (least_rise > 0 and longest > _FEWEST_RISES) else None
