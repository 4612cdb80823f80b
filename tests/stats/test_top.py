import math
import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmetrics as jm
from jaxmetrics.stats.smallest import smallest

SEEDS = range(int(os.environ.get("JAXMETRICS_SEEDS", "3")))
update = jax.jit(jm.Metrics.update)


def top(metric, values):
    results = jm.summarize(jm.Metrics({"top": metric}).update(values))
    return {name: column.tolist() for name, column in results["top"].items()}


# Sorted whole, up to 64 or 4k rows; in padded blocks; in blocks of blocks; across devices.
@pytest.mark.parametrize(
    ("shape", "k"),
    [((), 2), ((64,), 3), ((65,), 3), ((3, 1009), 800), ((5, 3, 3, 7, 3), 2), ((8, 4, 8), 3)],
)
def test_the_smallest_rows_are_those_of_a_full_sort(shape, k):
    find = jax.jit(smallest, static_argnums=1)
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        scores = rng.choice(np.float32([-1, 0, 1, np.inf]), shape, p=rng.dirichlet([0.3] * 4))
        columns = [scores, *rng.choice(np.int32([-5, 0, 7, 2**31 - 1]), (2, *shape))]
        flat = [np.ravel(column) for column in columns]
        first = np.lexsort(flat[::-1])[:k]
        np.testing.assert_array_equal(find(columns, k), [column[first] for column in flat])


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_tokens_sharded_two_ways_are_not_gathered(axis_type):
    shape, rng = (16, 8192), np.random.default_rng(0)
    losses, real = np.round(rng.normal(size=shape)).astype("f4"), rng.random(shape) < 0.9
    ids, positions = rng.permutation(16).astype("i4"), np.arange(shape[1], dtype="i4")[None]
    losses[3, 5], real[3, 5] = np.nan, True
    with jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"), axis_types=(axis_type,) * 2)):
        values = {
            "loss": jax.device_put(jm.Masked(losses, real), P("data", "model")),
            "id": jax.device_put(ids, P("data")),
            "at": positions,
        }
        metrics = jm.Metrics({"top": jm.Top("loss", 8, keep=("id", "at"))})
        compiled = update.lower(metrics, values).compile()
        results = jm.summarize(compiled(metrics, values))
    rows, columns = np.nonzero(real & np.isfinite(losses))
    table = {"at": columns, "id": ids[rows], "loss": losses[rows, columns]}
    first = np.lexsort((table["at"], table["id"], -table["loss"]))[:8]
    np.testing.assert_equal(results["top"], {name: x[first] for name, x in table.items()})
    assert results["_nonfinite"] == {"top": 1}
    collectives = re.findall(r"= (.*) (?:all-[\w-]+|collective-permute)\(", compiled.as_text())
    exchanged = re.findall(r"\[([\d,]+)\]", " ".join(collectives))
    assert max(math.prod(map(int, each.split(","))) for each in exchanged) < losses.size / 50


@pytest.mark.parametrize("x64", [False, True])
def test_ids_keep_every_digit_and_sign_and_break_ties(x64):
    ids = np.array([2**40 + 1, 2**31, -(2**40), 2**40, -1, 5])
    values = {"x": np.array([0.0, -0.0, 0.0, 0.0, -0.0, 9.0]), "id": ids}
    with jax.enable_x64(x64):
        found = top(jm.Top("x", 5, keep="id", largest=False), values)
    assert found == {"id": sorted(ids[:5]), "x": [0] * 5}


@pytest.mark.slow
def test_unfilled_rows_are_trimmed_on_the_host_and_padded_on_the_device():
    metrics = jm.Metrics({"top": jm.Top("x", 3, keep=["id", "flag"])})
    assert jm.summarize(metrics)["top"]["id"].size == 0
    values = {"x": np.array([-np.inf, -2]), "id": np.uint32([1, 2**32 - 1]), "flag": True}
    metrics = update(metrics, values)
    np.testing.assert_equal(
        jm.summarize(metrics)["top"], {"flag": [1], "id": [2**32 - 1], "x": [-2]}
    )
    np.testing.assert_array_equal(metrics.compute()["top"]["x"], [-2, np.nan, np.nan])
    metrics = update(metrics, values | {"id": np.uint32([1, 2**24 + 1])})
    assert metrics.compute()["top"]["id"][::2].tolist() == [2**24 + 1, -1]


def test_each_group_has_its_own_rows_in_a_tap_under_vmap():
    def example(loss, id):
        by_parity = jm.By("odd", jm.Top("loss", 2, keep="id"), ("even", "odd"))
        jm.tap("worst", {"loss": loss, "id": id, "odd": id % 2}, by_parity)

    losses = np.float32([3, 1, 4, 1, 5, 9])
    _, metrics = jax.jit(jm.collect(jax.vmap(example)))(jm.Metrics(), losses, np.arange(6))
    worst = jm.summarize(metrics)["worst"]
    assert (worst["even"]["id"].tolist(), worst["odd"]["id"].tolist()) == ([4, 2], [5, 1])


def test_the_stored_sample_carries_on():
    """It was fed the scores 3 and 1, with the ids 2**40 and -7."""
    stored = Path(__file__).parents[1] / "data" / "formats" / "top-v1.npz"
    metrics = jm.load(stored, like=jm.Metrics({"top": jm.Top("x", 4, keep="id")}))
    results = jm.summarize(metrics.update({"x": 2.0, "id": 5}))
    np.testing.assert_equal(results["top"], {"id": [2**40, 5, -7], "x": [3, 2, 1]})


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: jm.Top("x", 0), "k=0"),
        (lambda: jm.Top("x", 2, "id", "position"), "as one tuple"),
        (lambda: jm.Top("x", 2, keep=("id", "x")), "twice"),
        (lambda: top(jm.Top("x", 2, "id"), {"x": 1.0, "id": 1.0}), "keeps integers"),
        (lambda: top(jm.Top("x", 2, "id"), {"x": np.ones((2, 3)), "id": np.arange(3)}), "leading"),
        (lambda: top(jm.Top("x", 2), {"x": jm.Weighted(1.0, 2.0)}), "cannot weigh"),
    ],
)
def test_a_mistake_is_named(mistake, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        mistake()


def test_ids_that_would_change_are_refused_or_left_out():
    metrics, scores = jm.Metrics({"top": jm.Top("x", 2, keep="id")}), np.array([2.0, 1.0])
    ids = np.array([2**64 - 1, 2**63], np.uint64)
    with pytest.raises(ValueError, match=r"view\('int64'\)"):
        metrics.update({"x": scores, "id": ids})
    kept = jm.summarize(metrics.update({"x": scores, "id": ids.view("int64")}))["top"]["id"]
    np.testing.assert_array_equal(kept.view("uint64"), ids)

    metrics = metrics.update({"x": scores, "id": np.array([2**40 + 3, 5], np.uint64)})
    assert jm.summarize(metrics)["top"]["id"].tolist() == [2**40 + 3, 5]
    assert metrics.compute()["top"]["id"].tolist() == [-1, 5]
    with jax.enable_x64(), pytest.raises(ValueError, match="uint64"):
        jm.Metrics().log("top", {"x": scores, "id": jax.numpy.asarray(ids)}, jm.Top("x", 2, "id"))
