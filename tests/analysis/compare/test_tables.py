import csv
import io

import numpy as np
import pytest
from markdown_it import MarkdownIt

import jaxmetrics as jm
from jaxmetrics.analysis.compare import tables
from tests.analysis.sweeps import score_frame

NAMES = ["=1+1", "[red]a|b", "*x* <b>&amp;`c`", "_a_b_ ~~$y$~~ \\", "line\nbreak\x1b[2J", "名前"]
SHOWN = sorted(name.replace("\n", "\\n").replace("\x1b", "\\x1b") for name in NAMES)


@pytest.fixture(scope="module")
def named():
    return jm.compare(score_frame({name: [[-1], [-2]] for name in NAMES}), "return", by="algo")


def test_names_stay_text_in_the_terminal(named):
    rows = tables.as_terminal(named).splitlines()[2:-2]
    assert [row.split("  ")[0] for row in rows] == SHOWN


def test_names_stay_text_in_markdown(named):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    cells = [token.children for token in parser.parse(tables.as_markdown(named)) if token.children]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert ["".join(part.content for part in cell) for cell in cells[9:-1:9]] == SHOWN


def test_names_stay_text_in_csv(named):
    _, *rows = csv.reader(io.StringIO(tables.as_csv(named)))
    guarded = {"=1+1": "'=1+1", "line\nbreak\x1b[2J": "line\nbreak\\x1b[2J"}
    assert [row[0] for row in rows] == [guarded.get(name, name) for name in sorted(NAMES)]
    assert rows[0][2] == "-1.5"


def test_names_stay_text_in_latex(named):
    cells = [line.split(" & ")[0].strip() for line in tables.as_latex(named).splitlines()[4:8]]
    assert cells == [
        r"{*}x{*} \textless{}b\textgreater{}\&amp;`c`",
        "=1+1",
        r"{[}red]a\textbar{}b",
        r"\_a\_b\_ \textasciitilde{}\textasciitilde{}\$y\$\textasciitilde{}\textasciitilde{} "
        r"\textbackslash{}",
    ]


@pytest.mark.parametrize(
    ("scores", "shown"),
    [
        ([1e-9, 3e-9], "2.000e-09"),
        ([0.99912, 0.99916], "0.99914"),
        ([12345, 12355], "12350"),
        ([0, 0], "0"),
    ],
)
def test_digits_suit_the_scores(scores, shown):
    table = jm.compare(
        score_frame({"a": np.transpose([scores])}), "return", by="algo", interval="percentile"
    )
    assert tables.as_terminal(table).splitlines()[2].split()[2] == shown
