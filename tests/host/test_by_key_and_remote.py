import concurrent.futures
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxmetrics as jm
from tests.runs.bucket import bucket, store  # noqa: F401

SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "orbax-by-key-v1"


def test_the_orbax_sample_opens_whole():
    declared = {"steps": jm.Counter(), "loss": jm.Mean(), "recent": jm.Window(3, reduce=None)}
    like = jm.Metrics(declared)
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.restore(SAMPLE, {"metrics": jm.to_checkpoint(like)})
    results = jm.summarize(jm.from_checkpoint(tree["metrics"], like))
    np.testing.assert_equal(results, {"loss": 3, "recent": [2, 4, 5], "steps": 4 * 10**9})


@pytest.mark.parametrize("way", ["target", "abstract", "partial", "flax"])
def test_adding_a_key_between_restarts_keeps_the_others(tmp_path, way):
    saved = jm.Metrics({"steps": jm.Counter(), "old": jm.Mean()}).update({"steps": 2**31 - 1})
    like = jm.Metrics({"games": jm.Counter(), "steps": jm.Counter(), "new": jm.Window(50)})
    tree, target = ({"w": np.ones(2), "metrics": jm.to_checkpoint(x)} for x in (saved, like))
    if way == "flax":
        restored = serialization.from_bytes(target, serialization.to_bytes(tree))
    else:
        with ocp.CheckpointManager(tmp_path) as manager:
            manager.save(0, args=ocp.args.StandardSave(tree))
        arguments = {
            "target": ocp.args.StandardRestore(target),
            "abstract": ocp.args.StandardRestore(jax.eval_shape(lambda: target)),
            "partial": ocp.args.PyTreeRestore(target, partial_restore=True),
        }
        with ocp.CheckpointManager(tmp_path) as manager:
            restored = manager.restore(0, args=arguments[way])
    results = jm.summarize(jm.from_checkpoint(restored["metrics"], like, drop=["old"]))
    np.testing.assert_equal(results, {"games": 0, "new": np.nan, "steps": 2**31 - 1})


def test_a_wrong_or_cut_tree_raises():
    metrics = jm.Metrics().log("x", 1.0)
    with pytest.raises(TypeError, match="to_checkpoint"):
        jm.from_checkpoint(metrics, metrics)
    with pytest.raises(ValueError, match="cut short"):
        jm.from_checkpoint(jax.tree.map(lambda x: x[:-9], jm.to_checkpoint(metrics)), metrics)
    with pytest.raises(ValueError, match="was saved as"):
        jm.from_checkpoint(jm.to_checkpoint(metrics), jm.Metrics({"x": jm.Sum()}))


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [str, Path])
def test_a_url_is_saved_in_the_bucket(bucket, spelling, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    metrics = jm.Metrics().log("x", 2.0)
    with pytest.raises(FileNotFoundError):
        jm.load(f"{bucket}/run/metrics.npz", metrics)
    jm.save(spelling(f"{bucket}/run/metrics.npz"), metrics)
    assert jm.summarize(jm.load(f"{bucket}/run/metrics.npz", metrics)) == {"x": 2}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_save_and_load_wait_for_a_store_that_is_away(bucket):  # noqa: F811
    def away_for_two_requests():
        refusals = iter([True, True])
        return store().away(lambda request: next(refusals, False))

    metrics = jm.Metrics().log("x", 2.0)
    with away_for_two_requests():
        jm.save(f"{bucket}/metrics.npz", metrics)
    with away_for_two_requests():
        assert jm.summarize(jm.load(f"{bucket}/metrics.npz", metrics)) == {"x": 2}


@pytest.mark.slow
def test_threads_that_save_to_one_path_leave_one_whole_file(tmp_path):
    states = [jm.Metrics().log("x", jnp.arange(1.0 + n), jm.Window(500)) for n in (0, 400)]

    def save_and_load(state):
        jm.save(tmp_path / "metrics.npz", state)
        return jm.summarize(jm.load(tmp_path / "metrics.npz", state))["x"]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert set(threads.map(save_and_load, 30 * states)) <= {0, 200}
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.npz"]


def test_orbax_restores_into_a_target_with_shapes_and_shardings(tmp_path):
    declared = {f"m{size}": jm.From("x", jm.Window(size)) for size in range(1, 3)}
    empty = jm.Metrics(declared | {"x": jm.Quantiles()})
    used = jax.jit(jm.Metrics.update)(empty, {"x": np.random.default_rng(0).normal(size=99)})
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])

    def abstract(tree):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", {"w": jnp.ones(2), "metrics": jm.to_checkpoint(used)})
        checkpointer.wait_until_finished()
        target = abstract({"w": jnp.ones(2), "metrics": jm.to_checkpoint(empty)})
        same = checkpointer.restore(tmp_path / "new", target)
        # The manual's way for another declaration: that entry of the target is a NumPy array.
        more = empty.declare({"new": jm.Sum()})
        other = checkpointer.restore(tmp_path / "new", target | {"metrics": jm.to_checkpoint(more)})
    for tree in (same, other):
        restored = jm.from_checkpoint(tree["metrics"], empty)
        jax.tree.map(np.testing.assert_array_equal, restored, used)
