"""What commit 311454d pickled opens whole, and carries on to the results that it gave."""

import json
import pickle
from pathlib import Path

import pytest

from tests.loggers import released

FORMATS = Path(__file__).parents[1] / "data" / "formats"
EXPECTED = json.loads((FORMATS / "released-logger-results.json").read_text())


@pytest.mark.parametrize("again", [False, True])
def test_a_pickled_logger(again):
    logger = pickle.loads((FORMATS / "released-logger.pkl").read_bytes())
    if again:
        logger = pickle.loads(pickle.dumps(logger))
    found = json.loads(json.dumps(released.carried_on(logger)))
    for name in ("peeked", "later"):
        expected = EXPECTED[name]
        assert found[name].keys() == expected.keys(), name
        for key, value in expected.items():
            if not isinstance(value, str):
                value = pytest.approx(value, rel=1e-14, abs=0, nan_ok=True)
            assert found[name][key] == value, key
