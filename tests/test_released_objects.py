"""States and loggers that were stored by earlier versions, or pickled today, open whole."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxmetrics as jm
from tests import released_objects as released
from tests.streams import assert_same

FORMATS = Path(__file__).parent / "data" / "formats"


class Sample:
    def __init__(self, folder):
        shutil.unpack_archive(FORMATS / "released-ae43c69.tar.xz", folder, filter="data")
        self.folder = folder
        self.pickles = pickle.loads((folder / "pickles.pkl").read_bytes())
        self.results = json.loads((folder / "results.json").read_text())

    def __getitem__(self, name):
        """The object, also sent through a pickle of today."""
        return pickle.loads(pickle.dumps(pickle.loads(self.pickles[name])))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("sample"))


@pytest.mark.slow
def test_states_and_loggers(sample):
    assert_same(jm.summarize(sample["Metrics"]), sample.results["Metrics"])
    results, expected = sample["MetricsLogger"].reduce(), dict(sample.results["reduce"])
    assert results["host"].pop("items") == expected.pop("host/items")
    assert results.edges["histogram"] == (-1, 0, 2)
    assert results.kinds["series"] == results["host"].kinds["items"] == "series"
    assert_same(results, expected)


def test_episodes(sample):
    x, done = np.array([1.0, 2.0], np.float32), np.array([True, False])
    episodes = jm.Episodes(2, autoreset="next_step", gamma=0.5, info={"cost": 0.0})
    today = episodes.step(x, done, info={"cost": x})[0]
    jax.tree.map(np.testing.assert_array_equal, sample["Episodes"], today)


def through_pickle(sample, like):
    return sample["state"]


def through_flax(sample, like):
    return serialization.from_bytes(like, (sample.folder / "state.msgpack").read_bytes())


def through_orbax(sample, like):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(sample.folder / "orbax", like)


def by_key(sample, like):
    tree = serialization.msgpack_restore((sample.folder / "by-key.msgpack").read_bytes())
    return through_flax(sample, like) | {"metrics": jm.from_checkpoint(tree, like["metrics"])}


@pytest.mark.slow
def test_every_metric_and_the_keys_of_watch_and_tracked_carry_on(sample):
    like = released.start()
    for restore in (through_pickle, through_flax, through_orbax, by_key):
        state = jax.device_get(restore(sample, like))  # so that all share one compiled step
        later = released.advance(state, released.values(1))["metrics"]
        assert_same(jm.summarize(later), sample.results["later"])


@pytest.mark.slow
def test_a_program_that_has_not_imported_jaxmetrics_loads_a_pickle():
    program = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)).__name__)"
    given = (FORMATS / "released-logger.pkl").read_bytes()
    done = subprocess.run([sys.executable, "-c", program], input=given, capture_output=True)
    assert done.stdout.split() == [b"MetricsLogger"], done.stderr


def located():
    declared = {"x": jm.Mean(), "max": jm.From("x", jm.Max()), "size": jm.Derived(abs, "x")}
    step = jm.collect(lambda x: jm.tap("x", x), locate=True)
    return step(jm.Metrics(declared), jnp.array([-1.0, -5.0, jnp.nan]))[1]


def test_a_pickle_holds_the_checkpoint_and_none_of_the_engine():
    metrics = located()
    pickled = pickle.dumps(metrics)
    assert jm.to_checkpoint(metrics)["jaxmetrics-checkpoint"].tobytes() in pickled
    assert not re.search(rb"Group|Layout|Entry|Recipe|Packing|Quotient|jax\._src", pickled)
    for loaded in (pickle.loads(pickled), pickle.loads((FORMATS / "pickle-v2.pkl").read_bytes())):
        assert jax.tree.structure(loaded) == jax.tree.structure(metrics)
        assert jm.summarize(loaded) == jm.summarize(metrics)
        assert jm.summarize(loaded)["size"] == 3


def test_a_pickle_keeps_leading_axes_even_with_no_keys():
    for metrics in (jm.Metrics(), jm.Metrics().log("x", 2.0)):
        assert pickle.loads(pickle.dumps(metrics.split(3))).batch_shape == (3,)


def test_a_pickle_of_another_float_is_refused():
    pickles = pickle.dumps(jm.Metrics()), (FORMATS / "released-metrics.pkl").read_bytes()
    for pickled in pickles:
        with jax.enable_x64(), pytest.raises(ValueError, match="holds float32 state"):
            pickle.loads(pickled)


def test_copies_work_on_tracers_and_outlive_a_donation():
    metrics = jm.Metrics().log("x", 2.0)
    kept = copy.deepcopy(metrics)
    step = jax.jit(lambda m: copy.copy(copy.deepcopy(m)).log("x", 4.0), donate_argnums=0)
    assert (jm.summarize(step(metrics)), jm.summarize(kept)) == ({"x": 3.0}, {"x": 2.0})
