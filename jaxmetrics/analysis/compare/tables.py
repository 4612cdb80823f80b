"""Writes the frame from `compare` for a terminal, a page, a spreadsheet or a paper."""

import csv
import io
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxmetrics._extras import require
from jaxmetrics.analysis.compare.aggregates import interval_columns
from jaxmetrics.results.text import printable
from jaxmetrics.runs.formats.csv import as_text

if TYPE_CHECKING:
    from pandas import DataFrame

_SCORES = ["iqm", "mean", "median", "optimality_gap", "curve_mean"]
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as options of the line before
    "*": "{*}",
}
_LATEX_HEADINGS = {
    "iqm": "IQM",
    "interval": r"95\% interval",
    "nonfinite": "Non-finite",
    "p_better": "P(better)",
}


def as_terminal(table: "DataFrame") -> str:
    """Aligned columns. No cell is ever cut or wrapped, however narrow the terminal."""
    return _tabulated(table, "simple", printable)


def as_markdown(table: "DataFrame") -> str:
    """A table as GitHub renders it."""
    return _tabulated(table, "pipe", lambda text: _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text)))


def as_csv(table: "DataFrame") -> str:
    """Every number in full, with a blank for NaN. No text can run as a formula."""

    def cell(value: object) -> object:
        return "" if value != value else as_text(value) if isinstance(value, str) else value

    text = io.StringIO()
    rows = [[*table.index.names, *table.columns]]
    rows += [[*labels, *row] for labels, row in _rows(table)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def as_latex(table: "DataFrame") -> str:
    """A `tabular` with the rules of the booktabs package."""
    labels = table.index.nlevels
    header, *rows = _cells(table, _latex_text)
    for at, name in enumerate(header[labels:], labels):
        header[at] = _LATEX_HEADINGS.get(name, name.replace("_", " ").capitalize())
    for row in rows:
        row[labels:] = map(_latex_number, row[labels:])
    lines = [" & ".join(row) + r" \\" for row in [header, *rows]]
    begin = rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(header) - labels)}}}"
    body = [r"\toprule", lines[0], r"\midrule", *lines[1:], r"\bottomrule"]
    remark = f"% {printable(str(table.columns.name))}"
    return "\n".join([begin, *body, r"\end{tabular}", remark, ""])


FORMATS = {"terminal": as_terminal, "markdown": as_markdown, "csv": as_csv, "latex": as_latex}


def _tabulated(table: "DataFrame", style: str, escape: Callable[[str], str]) -> str:
    """The table, and a line that says which direction is better."""
    tabulate = require("tabulate", install="tabulate", purpose="Printing a table")
    tabulate.MIN_PADDING = 0  # or a row outgrows 100 columns; only the command gets here
    header, *rows = _cells(table, escape)
    sides = ["left" if at < table.index.nlevels else "right" for at in range(len(header))]
    text = tabulate.tabulate(rows, header, style, colalign=sides, disable_numparse=True)
    return f"{text}\n\n{escape(str(table.columns.name))}\n"


def _rows(table: "DataFrame") -> list[tuple[tuple[object, ...], list[float]]]:
    index: Any = table.index
    levels = [index]
    if index.nlevels > 1:  # its own tuples turn integers into floats if one is missing
        pairs = zip(index.levels, index.codes, strict=True)
        levels = [[level[at] if at >= 0 else None for at in codes] for level, codes in pairs]
    rows = map(list, table.itertuples(index=False, name=None))
    return list(zip(zip(*levels, strict=True), rows, strict=True))


def _cells(table: "DataFrame", escape: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows. An interval is one cell, and all scores have the same decimals."""
    formats = dict.fromkeys(_SCORES, _score_format(table)) | {"p_better": ".2f"}
    ends = {end for name in formats for end in interval_columns(name)}
    columns = []
    for name in (name for name in table.columns if name not in ends):
        spec, (low, high) = formats.get(name, ",.0f"), interval_columns(name)
        columns.append([name, *(_number(value, spec) for value in table[name])])
        if low in table:
            pairs = zip(table[low], table[high], strict=True)
            cells = ("-" if math.isnan(a) else f"[{a:{spec}}, {b:{spec}}]" for a, b in pairs)
            columns.append(["interval", *cells])
    labels = [table.index.names, *(labels for labels, _ in _rows(table))]
    return [
        [*("" if label is None or label != label else escape(str(label)) for label in row), *cells]
        for row, cells in zip(labels, zip(*columns, strict=True), strict=True)
    ]


def _score_format(table: "DataFrame") -> str:
    """Three digits of the smallest interquartile mean, and one of the narrowest interval."""
    sizes = [(abs(iqm), 3) for iqm in table["iqm"]]
    sizes += [(width, 1) for width in table["high"] - table["low"]]
    largest = max((abs(iqm) for iqm in table["iqm"] if not math.isnan(iqm)), default=0)
    places = [n - 1 - math.floor(math.log10(size)) for size, n in sizes if size > largest * 1e-9]
    decimals = max([0, *places])
    return f".{decimals}f" if decimals <= 6 and largest < 1e9 else ".3e"


def _number(value: float, spec: str) -> str:
    return "-" if math.isnan(value) else "never" if math.isinf(value) else format(value, spec)


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX.get(char, char) for char in printable(text))
    return re.sub(r"-(?=-)|[!?](?=`)", r"\g<0>{}", escaped)  # these would join into other signs


def _latex_number(cell: str) -> str:
    if cell in ("-", "never"):
        return "--" if cell == "-" else cell
    cell = re.sub(r"e([+-]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", cell)
    return "$" + re.sub(r",(?=\d)", "{,}", cell) + "$"
