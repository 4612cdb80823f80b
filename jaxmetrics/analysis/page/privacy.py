"""Keeps the author's folders out of a page, since a page is made to be passed on."""

import collections
import functools
import re
from collections.abc import Callable, Collection, Sequence

from jaxmetrics.analysis.load.run import LoadedRun
from jaxmetrics.analysis.plot.notes import name_of
from jaxmetrics.results.text import printable

_START = r"(?<![^\s'\"=,:(\[])(?:file://)?"  # so not the slash in `steps/s` or in `s3://a/b`
_ROOT = r"(?:[A-Za-z]:|~\w*)?[/\\]"
_ANY_PATH = rf"(?<=['\"]){_ROOT}[^'\"]+(?=['\"])|{_ROOT}[^\s'\",:/\\]+[/\\][^\s'\",:]+"


def redactor(runs: Sequence[LoadedRun]) -> Callable[[object], str]:
    """A function that gives any value as the text that the page may show.

    A path that tells runs apart, as a name or in a config, keeps as many of its last parts as that
    takes. Any other, as in an error's message, keeps only its last.
    """
    alike = collections.defaultdict(set)
    for run in runs:
        texts = [(0, name_of(run)), (1, run.experiment), *run.config.items()]
        for origin, text in texts:
            if isinstance(text, str) and re.match(_ROOT, text) and len(_parts(text)) > 1:
                alike[origin].add(text)
    # These may have spaces in them, at which a path that is not known would seem to end.
    short = {str(run.source.files[0].parent): name_of(run) for run in runs if run.source}
    short = {folder: _parts(name)[-1] for folder, name in short.items() if re.match(_ROOT, folder)}
    for paths in alike.values():
        short |= _distinct_ends(paths)
    known = "".join(rf"{re.escape(path)}(?!\w)|" for path in sorted(short, key=len, reverse=True))
    any_path = re.compile(f"{_START}({known}{_ANY_PATH})")

    @functools.cache
    def redacted(text: str) -> str:
        text = any_path.sub(lambda path: short.get(path[1]) or f"…/{_parts(path[1])[-1]}", text)
        return printable(text)

    return lambda value: redacted(str(value))


def _parts(path: str) -> list[str]:
    return re.findall(r"[^/\\]+", path) or [path]


def _distinct_ends(paths: Collection[str]) -> dict[str, str]:
    for count in range(1, max(len(_parts(path)) for path in paths) + 1):
        ends = {path: "/".join(["…", *_parts(path)[-count:]]) for path in paths}
        if len(set(ends.values())) == len(ends):
            break
    return ends
