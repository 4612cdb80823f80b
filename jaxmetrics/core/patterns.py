"""Patterns for keys: `*` stands for any text within one part, and `**` for any number of parts.

A key may itself hold a `*`. A pattern with the same text matches it, as `*` is some text too.
"""

import functools
import re

from jaxmetrics.core.keys import parents


def matches(key: str, pattern: str) -> bool:
    """Whether the whole key fits the pattern: `"h/*/mlp"` fits `"h/3/mlp"`, but not `"h/3"`."""
    return _compiled(pattern).fullmatch(f"{key}/" if key else "") is not None


def selects(key: str, pattern: str) -> bool:
    """Whether the key, or one of the keys above it, fits the pattern."""
    return any(matches(each, pattern) for each in (key, *parents(key)))


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    def expression(part: str) -> str:
        if part == "**":
            return "(?:[^/]+/)*"
        return "[^/]*".join(map(re.escape, re.split(r"\*+", part))) + "/"

    return re.compile("".join(map(expression, pattern.split("/"))))
