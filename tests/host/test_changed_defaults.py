"""States that version 0.1.0 stored under defaults that have since changed."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxmetrics as jm
from tests.host import changed_defaults as program

SAMPLE = Path(__file__).parents[1] / "data/formats/defaults-0.1.0.tar.xz"
OLD_VALUES = {
    "tracked": {"over": jm.Window(100)},
    "gradient": {"metric": jm.Mean()},
    "watched": {"depth": 1},
    "accumulated": {},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    shutil.unpack_archive(SAMPLE, folder, filter="data")
    return folder


def every_form(folder, name, like):
    yield pickle.loads((folder / f"{name}.pkl").read_bytes())
    yield serialization.from_bytes(like, (folder / f"{name}.msgpack").read_bytes())
    with ocp.StandardCheckpointer() as checkpointer:
        if not isinstance(like, jm.Metrics):
            yield checkpointer.restore(folder / f"{name}.orbax", like)
            return
        yield checkpointer.restore(folder / f"{name}.orbax", {"metrics": like})["metrics"]
    yield jm.load(folder / f"{name}.npz", like=like)


def stored_results(folder, name):
    return json.loads((folder / "results.json").read_text())[name]


def assert_results(metrics, wanted):
    results = jm.Record(0, jm.summarize(metrics)).flat()
    assert results.keys() == wanted.keys()
    for key, value in wanted.items():
        np.testing.assert_allclose(results[key], value, 1e-6, err_msg=key)


def declared(name, **options):
    function = getattr(program, name)
    shapes = jax.eval_shape(lambda: program.collected(function, jm.Metrics(), **options))
    return jm.Metrics(shapes)


@pytest.mark.slow
def test_a_state_that_is_only_fed_or_read_differently_loads_as_it_is(folder):
    wanted = stored_results(folder, "same_metrics")
    pickled, *restored = every_form(folder, "same_metrics", program.same_metrics())
    assert_results(pickled, wanted)  # a pickle holds its own settings
    binary = {f"yes_or_no/{score}": 0 for score in ("f1", "iou", "precision", "recall")}
    for metrics in restored:
        assert_results(metrics, wanted | binary)
        later = jm.summarize(program.same_metrics(jax.device_get(metrics)))
        assert (later["tokens"], later["top1"], later["eval"]["return"]) == (2**33, 0.5, 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("name", OLD_VALUES)
def test_a_state_whose_keys_changed_loads_with_the_old_value(folder, name):
    like = declared(name, **OLD_VALUES[name])
    for metrics in every_form(folder, name, like):
        assert_results(metrics, stored_results(folder, name))
        assert jax.tree.structure(metrics) == jax.tree.structure(like)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tracked", r"saved as Window\(size=100\), but is now declared as Mean\(\)"),
        ("gradient", r"saved as Mean\(\), but is now declared as Magnitude\(\)"),
        ("watched", r"'optimizer/grad_norm/params' \(Mean\(\)\)"),
    ],
)
def test_without_the_old_value_the_error_shows_the_difference(folder, name, message):
    with pytest.raises(ValueError, match=message):
        jm.load(folder / f"{name}.npz", like=declared(name))
    with pytest.raises(ValueError, match="saved with another declaration"):
        serialization.from_bytes(declared(name), (folder / f"{name}.msgpack").read_bytes())


def test_an_evaluation_that_was_stored_halfway_opens(folder):
    episodes = program.evaluation()
    like = {"episodes": episodes, "metrics": jm.Metrics(episodes.metrics())}
    for state in every_form(folder, "halfway", like):
        assert jm.summarize(state["metrics"])["return"] == 0.5
        ones = np.ones(program.ENVS)
        _, finished = jax.device_get(state["episodes"]).step(ones, ones, info={"cost": ones})
        assert finished["return"].value[finished["return"].mask].tolist() == [3, 4]
