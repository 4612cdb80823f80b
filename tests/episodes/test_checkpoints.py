"""Episodes in progress survive flax's and orbax's checkpoints, and only into the same settings."""

import pathlib
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxmetrics as jm
from tests.episodes import oracle
from tests.episodes.oracle import ENVS, FULL, SMALL, TICKS, assert_close, dense, part

SAVED = SMALL | {"info": {"a": 0.0, "b": 0.0}}
CHANGES = [
    {"info": {"a": 0.0}},
    {"info": {"a": 0.0, "b": 0.0, "c": 0.0}},
    {"info": {"a": 0.0, "c": 0.0}},
    {"info": {"a": 0.0, "b@step": 0.0}},
    {"info": {"a": 0.0, "b": np.zeros(1)}},
    {"reward": {"red": 0.0}},
    {"reward_transform": oracle.clip},
    {"autoreset": "same_step"},
    {"gamma": 0.99},
    {"gamma": None},
    {"limit": 6},
    {"limit": None},
]


def on_devices(count, tree):
    mesh = jax.make_mesh((count,), ("envs",), axis_types=(AxisType.Auto,))
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("envs")))


def save_with_flax(episodes, path):
    path.write_bytes(serialization.to_bytes(episodes))
    return lambda target: serialization.from_bytes(target, path.read_bytes())


def save_with_orbax(episodes, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, {"episodes": episodes})
    return lambda target: checkpointer.restore(path, {"episodes": target})["episodes"]


each_library = pytest.mark.parametrize("save", [save_with_flax, save_with_orbax])


@pytest.mark.slow
@each_library
def test_resuming_mid_episode_on_another_device_count(save, tmp_path):
    # No episode ends early in the first stream, so that the limit is not reached before saving.
    before, after = oracle.stream(0, SMALL), oracle.stream(1, SMALL)
    before["done"][: TICKS // 2] = before["truncated"][: TICKS // 2] = False
    whole = jax.tree.map(lambda *halves: np.concatenate(halves), before, after)

    episodes, _ = jm.Episodes(ENVS, **SMALL).rollout(**before)
    restore = save(on_devices(2, episodes), tmp_path / "saved")
    restored = on_devices(4, restore(on_devices(4, jm.Episodes(ENVS, **SMALL))))
    _, finished = restored.rollout(**after)

    expected = part(oracle.expected(SMALL, whole), slice(TICKS, None))
    assert np.any(expected["length"] > np.arange(1, TICKS + 1)[:, None])
    assert_close(dense(finished), expected)


@each_library
def test_changed_settings_are_refused(save, tmp_path):
    restore = save(jm.Episodes(ENVS, **SAVED), tmp_path / "saved")
    for change in CHANGES:
        with pytest.raises(ValueError, match=r"were not saved with|structures do not match"):
            restore(jm.Episodes(ENVS, **SAVED | change))
    restored = restore(jm.Episodes(ENVS, **SAVED | {"info": {"b": 0, "a": 0}, "min_length": 2}))
    assert "short" in restored.metrics()


def test_the_stored_name_is_fixed():
    """A new name would make every existing checkpoint unreadable."""
    assert list(serialization.to_state_dict(jm.Episodes(ENVS, **FULL))) == [
        "Episodes_cbb50158b519b807"
    ]


def test_a_pickle_of_the_first_release_carries_on():
    sample = pathlib.Path(__file__).parents[1] / "data/formats/released-episodes.pkl"
    _, finished = pickle.loads(sample.read_bytes()).step(np.full(2, 4.0), np.ones(2))
    assert finished["discounted_return"].value.tolist() == [3, 4]


def test_a_pickle_names_no_class_but_episodes_and_carries_on():
    settings, steps = FULL, oracle.stream(0, FULL)
    episodes, _ = jm.Episodes(ENVS, **settings).rollout(**steps)
    stored = pickle.dumps(episodes)
    assert stored.count(b"jaxmetrics") == 1
    restored = pickle.loads(stored)
    assert jax.tree.structure(restored) == jax.tree.structure(episodes)
    jax.tree.map(np.testing.assert_array_equal, restored, episodes)
