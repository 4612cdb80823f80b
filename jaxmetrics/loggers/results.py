"""The nested dict that `reduce()` returns, and how a merge finds the state behind it."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import jax

from jaxmetrics.core import keys
from jaxmetrics.engine.first_nonfinite import PLACE
from jaxmetrics.loggers.exports import Export, Share
from jaxmetrics.results.kinds import Flat, Kind, Result, values_of, with_no_data_marked
from jaxmetrics.results.record import fields_of

_RESERVED = keys.NONFINITE, keys.DROPPED, keys.FIRST_NONFINITE


class Results(dict[str, Any]):
    """A nested dict of results. It and its branches carry what a merge and a writer need."""

    _flat: Flat
    _export: Export
    _branch: str
    _shown: dict[str, Any]  # the entries before any edit

    @classmethod
    def of(cls, flat: Flat, export: Export, branches: Container[str]) -> "Results":
        return cls._wrapped(
            keys.nest(with_no_data_marked(values_of(flat))), "", flat, export, branches
        )

    @classmethod
    def _wrapped(cls, node: dict[str, Any], branch: str, *shared: Any) -> "Results":
        flat, export, branches = shared
        for name in node if branches else ():
            if (key := f"{branch}{name}") in branches:
                node[name] = cls._wrapped(node[name], f"{key}/", *shared)
        made = cls(node)
        made._flat, made._export, made._branch, made._shown = flat, export, branch, node
        return made

    @property
    def kinds(self) -> dict[str, Kind]:
        """As in `Record`, for the keys whose kind cannot be inferred."""
        return self._field("kinds")

    @property
    def edges(self) -> dict[str, tuple[float, ...]]:
        """As in `Record`."""
        return self._field("edges")

    @property
    def labels(self) -> dict[str, tuple[str, ...]]:
        """As in `Record`."""
        return self._field("labels")

    def _field(self, name: str) -> dict[str, Any]:
        start = self._branch
        within = {
            key.removeprefix(start): each
            for key, each in self._flat.items()
            if type(each) is Result and key.startswith(start)
        }
        return fields_of(within)[name]

    def _is_unedited(self, name: Any) -> bool:
        if name not in self._shown:
            return False
        now, then = self[name], self._shown[name]
        # Pickling keeps the identity of everything but numbers.
        return now is then or (type(now) in (int, float) and repr(now) == repr(then))


def _children(results: Any) -> tuple[list[Any], tuple[str, ...]]:
    names = tuple(sorted(results))
    return [(jax.tree_util.DictKey(name), results[name]) for name in names], names


def _plain_dict(names: tuple[str, ...], values: Iterable[Any]) -> Any:
    return dict(zip(names, values, strict=True))


# Otherwise `jax.tree.map` would take a dict's subclass for a leaf.
jax.tree_util.register_pytree_with_keys(Results, _children, _plain_dict)


def taken_apart(tree: Mapping[Any, Any], prefix: str) -> tuple[list[Share], dict[str, Any]]:
    """What in a nested dict came from a `reduce()`, and its other values by key."""
    shares: list[Share] = []
    plain: list[tuple[str, Any]] = []

    def visit(node: Mapping[Any, Any], place: str, routes: dict[str, str] | None = None) -> None:
        keys.check_depth(place)
        if isinstance(node, Results) and routes is None:
            shares.append(Share(node._export, routes := {}))
        if isinstance(node, Results) and routes is not None:
            source = node._branch + PLACE  # which is shown at the top, and not in its own branch
            if source in node._export.metrics:
                routes[source] = keys.join(place, PLACE)
        for name, child in node.items():
            key = keys.join(place, keys.as_key(name))
            if isinstance(node, Results) and routes is not None and node._is_unedited(name):
                if isinstance(child, Results) and child._export is node._export:
                    visit(child, key, routes)
                elif node._branch + name in node._export.metrics:
                    routes[node._branch + name] = key
                # All else is a throughput or has a reserved name, and the merge redoes it.
            elif not isinstance(child, Mapping):
                plain.append((key, child))
            elif name not in _RESERVED or not _has_branches(node):
                visit(child, key)

    visit(tree, prefix)
    return [share for share in shares if share.routes], keys.unique(plain)


def _has_branches(node: Mapping[Any, Any]) -> bool:
    return any(isinstance(child, Results) for child in node.values())


def shares_of(results: Iterable[Any], prefix: str) -> list[Share]:
    """Refuses any value that has no state behind it."""
    if isinstance(results, Mapping):
        raise TypeError("Expected a list of results, but got one dict. Pass [result].")
    shares = []
    for each in results:
        found, plain = taken_apart(each, prefix) if isinstance(each, Mapping) else ([], [each])
        if plain:
            raise TypeError(
                f"Only what reduce() returned can be merged, but got {plain!r:.80}. Entries that "
                "were added or changed, a copy made with dict(), JSON and peek() hold numbers "
                "without their weights. Pass the result or a branch of it (they pickle), or log "
                "plain numbers with log_dict."
            )
        shares += found
    return shares
