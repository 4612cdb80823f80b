"""Decides which keys a call feeds, and checks what it feeds them."""

from collections.abc import Container, Mapping, Sequence

from jaxmetrics.core import keys
from jaxmetrics.engine.checks import checked_feed
from jaxmetrics.engine.feeds import Feed
from jaxmetrics.engine.layout import Entry, Layout


def route(
    layouts: Sequence[Layout], inputs: Mapping[str, Feed], over_time: bool
) -> dict[str, dict[str, Feed]]:
    """The feeds for each key, under the name of its group."""
    feeds: dict[str, dict[str, Feed]] = {}
    # First, since an unknown name is often why another one is missing.
    readers = [reader for source in inputs for reader in readers_of(layouts, source)]
    for layout, entry in readers:
        group = feeds.setdefault(layout.name, {})
        if entry.key not in group:
            group[entry.key] = feed_of(entry, inputs, over_time)
    if over_time and not _common_ticks(feeds):
        return {}
    return feeds


def readers_of(layouts: Sequence[Layout], source: str) -> list[tuple[Layout, Entry]]:
    """The keys that read a name, of which there must be one."""
    found = [(layout, entry) for layout in layouts for entry in layout.readers.get(source, ())]
    if not found:
        raise KeyError(_explain_unknown(source, layouts))
    return found


def feed_of(entry: Entry, inputs: Mapping[str, Feed], over_time: bool) -> Feed:
    require_sources(entry.key, entry.sources, inputs)
    return checked_feed(entry, [inputs[source] for source in entry.sources], over_time)


def require_sources(key: str, sources: Sequence[str], given: Container[str]) -> None:
    if missing := [source for source in sources if source not in given]:
        raise KeyError(
            f"Key {key!r} reads {' and '.join(map(repr, sources))}, but {missing[0]!r} was not "
            "given. Pass them in the same call."
        )


def _common_ticks(feeds: Mapping[str, Mapping[str, Feed]]) -> int:
    lengths = {feed.shape[0]: key for group in feeds.values() for key, feed in group.items()}
    if len(lengths) > 1:
        found = ", ".join(f"{key!r} has {ticks}" for ticks, key in lengths.items())
        raise ValueError(
            f"extend expects one leading time axis of one length, but {found}. "
            "Stack every value over the same ticks, or feed them in separate calls."
        )
    return next(iter(lengths), 0)


def _explain_unknown(source: str, layouts: Sequence[Layout]) -> str:
    entries = {entry.key: entry for layout in layouts for entry in layout.entries}
    known = {name for layout in layouts for name in layout.readers}
    for name in (source, *keys.parents(source)):
        if name in known:
            return (
                f"Key {name!r} takes one array, but got a container with {source!r} in it. Declare "
                "a metric for each part, or pool them with jnp.asarray. A By also groups just one "
                "array, so give each leaf of a tree its own key."
            )
        if name in entries:
            return _explain_sources(entries[name], source)
    return (
        f"Unknown key {source!r}. {keys.suggestion(source, known)} "
        "Declare it, or use log() to declare it on first use."
    )


def _explain_sources(entry: Entry, given: str) -> str:
    """For a value at or under a key whose metric reads other names."""
    text = (
        f"Key {entry.key!r} is {entry.metric!r}, which reads {' and '.join(entry.sources)}, but it "
        f"got a value named {given!r}. Pass the values that it reads instead."
    )
    if not all(source.startswith(f"{entry.key}/") for source in entry.sources):
        return text
    names = ", ".join(f"{source[len(entry.key) + 1 :]!r}: ..." for source in entry.sources)
    return (
        f"{text} In log or tap, pass the dict {{{names}}}, with one array for each. For a tree of "
        "arrays, log each leaf under a key of its own."
    )
