"""What commit 311454d stored opens whole, and carries on to the results that it gave."""

import json
import pickle
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxmetrics as jm
from tests import released, streams

FORMATS = Path(__file__).parents[1] / "data" / "formats"
EXPECTED = json.loads((FORMATS / "released-results.json").read_text())


def through_flax(like):
    return serialization.from_bytes(like, (FORMATS / "released-states.msgpack").read_bytes())


def through_orbax(like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FORMATS / "released-states-orbax", like)


@pytest.mark.slow
@pytest.mark.parametrize("restore", [through_flax, through_orbax])
def test_metrics_and_episodes(restore):
    state = released.advance(restore(released.start()), released.values(1))
    results = jm.summarize(state["metrics"])
    # It was stored within an evaluation, so its windows of episodes are withheld until a reset.
    assert np.isnan(results["episode"]["return"])
    results["episode"] = jm.summarize(state["metrics"].reset())["episode"]
    streams.assert_same(results, EXPECTED["states"])


@pytest.mark.slow
def test_pickled_metrics():
    metrics = pickle.loads((FORMATS / "released-metrics.pkl").read_bytes())
    streams.assert_same(jm.summarize(metrics.extend(released.values(1))), EXPECTED["metrics"])


@pytest.mark.slow
def test_a_logger_that_holds_device_metrics():
    pickled = pickle.loads((FORMATS / "released-device-logger.pkl").read_bytes())
    restored = jm.MetricsLogger()
    restored.set_state(json.loads((FORMATS / "released-device-logger.json").read_text()))
    for logger in (pickled, restored):
        streams.assert_same(released.logged(logger, 1).reduce(), EXPECTED["logger"])
