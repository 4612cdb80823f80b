"""Loads what the real systems returned."""

import json
import pathlib

import pytest


def each_case(system, wanted=lambda case: True):
    """Parametrizes a test by `case`, whose `target` is the right answer."""
    path = pathlib.Path(__file__).parents[1] / "data" / "reference" / f"{system}.json"
    cases = filter(wanted, json.loads(path.read_text(encoding="utf-8"))["cases"])
    named = {
        case["name"]: case | {"target": case.get("correct", case["expected"])} for case in cases
    }
    return pytest.mark.parametrize("case", named.values(), ids=named)
