"""A log in parts, as it lies in a store that cannot append.

`metrics.jsonl` holds the log from byte 0, and `metrics.jsonl.000000012345` from byte 12,345. Parts
are joined by replacing the first and then deleting the rest. So a part that starts within an
earlier one is a leftover, which readers pass over, and a crash at any point leaves the log whole.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxmetrics.runs import storage
from jaxmetrics.runs.buckets.stores import seconds_until_writable
from jaxmetrics.runs.storage import Entry, Location

_Answer = TypeVar("_Answer")

_DIGITS = 12
_MOST_ATTEMPTS = 20
_JOIN_RATIO = 4
_LARGEST_JOIN = 2**28  # bytes, all of which are in memory at once


class Part(NamedTuple):
    """A file that holds a log from byte `start` on."""

    start: int
    entry: Entry

    @property
    def end(self) -> int:
        return self.start + self.entry.size


def part(log: Location, start: int) -> Location:
    """The file that holds a log from one byte on."""
    return log.with_name(f"{log.name}.{start:0{_DIGITS}}") if start else log


def log_name(name: str) -> str:
    """The name of the log that a file is part of."""
    stem, _, digits = name.rpartition(".")
    return stem if stem and len(digits) == _DIGITS and digits.isdecimal() else name


def split(entry: Entry) -> tuple[Location, Part]:
    """The log that a file belongs to, and which part of it the file is."""
    name = entry.file.name
    log = log_name(name)
    if log == name:
        return entry.file, Part(0, entry)
    return entry.file.with_name(log), Part(int(name[-_DIGITS:]), entry)


def parts_of(log: Location, listing: Iterable[Entry]) -> list[Part]:
    """A log's parts in the listing of its folder, in order, with the leftovers."""
    return [split(entry)[1] for entry in listing if log_name(entry.file.name) == log.name]


def without_leftovers(parts: Iterable[Part]) -> list[Part]:
    """The parts that do not start within an earlier one."""
    kept: list[Part] = []
    for each in parts:
        if not kept or each.start >= kept[-1].end:
            kept.append(each)
    return kept


def unbroken(parts: Iterable[Part]) -> list[Part]:
    """The parts that hold the log from its start, up to the first gap if there is one."""
    kept: list[Part] = []
    for each in parts:
        if each.start == end_of(kept):
            kept.append(each)
    return kept


def whole(log: Location, parts: Sequence[Part]) -> list[Part]:
    """The parts that hold a log, which may have no gap."""
    kept = unbroken(parts)
    beyond = [each for each in parts if each.start > end_of(kept)]
    if beyond:
        raise FileNotFoundError(
            f"{part(log, end_of(kept))} is missing, so the log breaks off before "
            f"{beyond[0].entry.file.name}. Restore that part, or move the later ones away."
        )
    return kept


def end_of(parts: Sequence[Part]) -> int:
    """The size of the log that some parts hold."""
    return parts[-1].end if parts else 0


def blocks(parts: Sequence[Part], start: int = 0) -> Iterator[tuple[int, bytes]]:
    """A log's bytes from `start` on, in blocks, each after its place in the log."""
    starts = {each.entry: each.start for each in parts}
    wanted = [(each.entry, max(0, start - each.start)) for each in parts if each.end > start]
    for entry, place, data in storage.read_blocks(wanted):
        yield starts[entry] + place, data


def joined(parts: Sequence[Part]) -> bytes:
    """The bytes of some parts that follow each other."""
    return b"".join(data for _, data in blocks(parts))


def join(parts: Sequence[Part], to_delete: Iterable[Part]) -> None:
    """Replaces the first of some parts with all their bytes, then deletes the others given.

    The oldest are deleted first. TensorBoard knows nothing of leftovers, but it lets later points
    replace earlier ones, so its curves stay whole as long as the leftovers reach the end.
    """
    if len(parts) > 1:
        storage.replace_if_unchanged(parts[0].entry.file, joined(parts), parts[0].entry)
    _delete(each for each in to_delete if each not in parts[:1])


def _delete(parts: Iterable[Part]) -> None:
    for each in parts:
        each.entry.file.unlink(missing_ok=True)


def tidy(parts: Sequence[Part], parts_left: int) -> None:
    """Deletes leftovers, and joins the newest parts if they have piled up.

    A part is joined with all after it once those are `_JOIN_RATIO` times its size. With uploads of
    equal size, the parts then count up like the digits of a number in base five. So their number,
    and how often each byte is sent, grow with the logarithm of the log's length.

    Args:
        parts: All the parts of a log with no gap.
        parts_left: How many of the newest parts to leave alone.
    """
    kept = unbroken(parts)
    _delete(each for each in parts if each not in kept and each.start < end_of(kept))
    kept = kept[: max(0, len(kept) - parts_left)]
    while kept and seconds_until_writable(kept[-1].entry.file):
        kept.pop()
    end = end_of(kept)
    for at, first in enumerate(kept[:-1]):
        is_outweighed = end - first.end >= _JOIN_RATIO * first.entry.size
        is_writable = not seconds_until_writable(first.entry.file)
        if is_outweighed and is_writable and end - first.start <= _LARGEST_JOIN:
            join(kept[at:], kept[at:])
            return


def join_neighbours(parts: Sequence[Part]) -> None:
    """Leaves as few parts as the gaps between them and the limit on a join's size allow."""
    kept = without_leftovers(parts)
    _delete(set(parts) - set(kept))
    groups: list[list[Part]] = []
    for each in kept:
        follows = groups and each.start == end_of(groups[-1])
        if follows and each.end - groups[-1][0].start <= _LARGEST_JOIN:
            groups[-1].append(each)
        else:
            groups.append([each])
    for group in groups:
        join(group, group)


def despite_changes(
    read: Callable[[list[Entry]], _Answer],
    listing: list[Entry],
    list_again: Callable[[], list[Entry]],
) -> _Answer:
    """Reads what a listing shows. If a writer has since joined or replaced it, tries again."""
    for _ in range(_MOST_ATTEMPTS - 1):
        try:
            return read(listing)
        except OSError:
            earlier, listing = listing, list_again()
            if listing == earlier:
                raise
    return read(listing)


def read_log(log: Location) -> bytes:
    """The whole text of a `metrics.jsonl` or `metrics.csv`, even while it is being written.

    Raises:
        FileNotFoundError: One of its parts is missing.
    """

    def listing() -> list[Entry]:
        return storage.list_entries(log.parent)

    return despite_changes(lambda x: joined(whole(log, parts_of(log, x))), listing(), listing)
