"""Makes users' keys and texts safe to print and to store."""

import math
from typing import Any

import numpy as np


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise move the cursor or forge a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """Spells out lone surrogates, as in an undecodable file name, on which UTF-8 fails."""
    return text.encode(errors="backslashreplace").decode()


def place(first: dict[str, Any]) -> str:
    """Where `collect(locate=True)` saw the first non-finite value, in one line."""
    key, call, loop = (np.asarray(first.get(name, [])).tolist() for name in ("key", "call", "loop"))
    return printable(f"{key} in call {call}" + (f" at loop index {loop}" if loop else ""))


def number_text(number: float) -> str:
    """A number as a terminal or a table shows it: whole, or to five digits. NaN is a dash."""
    if isinstance(number, bool):
        return str(number)
    if isinstance(number, int):
        return f"{number:,}"
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if 1e4 <= abs(number) < 1e12 else f"{number:.5g}"
