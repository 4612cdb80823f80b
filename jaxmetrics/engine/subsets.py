"""Reads and replaces some of a state's keys, and leaves the arrays of the others alone.

Each function takes a state whose leading axes, if it has any, all have size 1.
"""

from collections.abc import Collection

import numpy as np

from jaxmetrics.engine import rows
from jaxmetrics.engine.group import Group
from jaxmetrics.engine.layout import Layout
from jaxmetrics.engine.metrics import (
    Metrics,
    entries_of,
    formulas_of,
    from_groups,
    groups_of,
    merged_over,
)


def only(metrics: Metrics, wanted: Collection[str]) -> Metrics:
    """The state of these keys alone, with no leading axes."""
    if entries_of(metrics).keys() <= set(wanted):
        return merged_over(metrics, None)  # with its derived keys
    groups = []
    for group in groups_of(metrics):
        if entries := tuple(each for each in group.layout.entries if each.key in wanted):
            layout = Layout(group.recipe, entries)
            groups.append(Group(rows.take(group.reshaped(()).arrays, _rows(group, layout)), layout))
    return from_groups(groups)


def overwritten(metrics: Metrics, part: Metrics) -> Metrics:
    """The state with the keys of `part`, which `only` took from it, put back."""
    parts = {group.recipe: group for group in groups_of(part)}

    def put_back(group: Group, new: Group) -> Group:
        arrays = rows.replaced(group.reshaped(()).arrays, [(_rows(group, new.layout), new.arrays)])
        return Group(arrays, group.layout).reshaped(group.batch_shape)

    groups = (put_back(x, parts[x.recipe]) if x.recipe in parts else x for x in groups_of(metrics))
    return from_groups(groups, formulas_of(metrics))


def _rows(group: Group, layout: Layout) -> np.ndarray:
    return np.array([group.layout.rows[key] for key in layout.rows], np.int32)
