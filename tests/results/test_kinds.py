"""A result keeps its kind, edges and labels all the way from `compute` to a writer."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.protocol import Count, Table

BIG = 2**31 - 1  # float32 would round it


@dataclasses.dataclass(frozen=True)
class Highest(jm.Metric):
    """The three highest values, with ids of every type that a column can have."""

    def init(self):
        return jnp.full(3, -jnp.inf)

    def update(self, state, batch):
        return self.merge(state, jnp.where(batch.valid, batch.values, -jnp.inf))

    def merge(self, a, b):
        return jax.lax.top_k(jnp.concatenate([a, b]), 3)[0]

    def compute(self, state):
        ids = BIG - jnp.arange(3)
        wide = Count(ids.astype(jnp.uint32), jnp.full(3, 2**22, jnp.uint32))
        return Table({"value": state, "batch/id": ids, "wide": wide}, jnp.isfinite(state).sum())


def reported(metrics, **options):
    with jm.Reporter([memory := jm.writers.Memory()]) as reporter:
        reporter.report(metrics, 1, **options)
    return memory.records


def test_summarize_trims_a_table_and_compute_pads_it():
    empty = jm.Metrics({"top": Highest(), "other": Highest()})
    metrics = empty.update({"top": jnp.array([2.0, 5.0])})
    results = jm.summarize(metrics)
    assert jax.tree.map(np.ndarray.tolist, results) == {
        "other": {"batch": {"id": []}, "value": [], "wide": []},
        "top": {
            "batch": {"id": [BIG, BIG - 1]},
            "value": [5, 2],
            "wide": [2**54 + BIG, 2**54 + BIG - 1],
        },
    }
    padded = jax.jit(jm.Metrics.compute)(metrics)["top"]
    assert padded["batch"]["id"].tolist() == [BIG, BIG - 1, -1]
    np.testing.assert_array_equal(padded["value"], [5, 2, np.nan])


def test_several_tables_are_padded_to_the_longest_and_each_record_has_its_own():
    def log(x, codes):
        return jm.Metrics({"x": jm.By("code", Highest(), 2)}).update({"x": x, "code": codes})

    seeds = jax.vmap(log)(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[0, 0], [0, 1]]))
    expected = [[[2, 1], [np.nan, np.nan]], [[3, np.nan], [4, np.nan]]]
    np.testing.assert_array_equal(jm.summarize(seeds)["x"]["value"], expected)
    first, second = (record.results["x"] for record in reported(seeds, axes="seed"))
    assert first["batch"]["id"].tolist() == [[BIG, BIG - 1], [-1, -1]]
    assert second["value"].tolist() == [[3], [4]]


@pytest.fixture(scope="module")
def every_type():
    declared = {
        "top": jm.From("x", Highest()),
        "bins": jm.From("x", jm.Histogram((0, 1))),
        "recent": jm.From("x", jm.Window(3, reduce=None)),
        "pets": jm.Classification("code", "code", ("cat", "dog")),
    }
    return jm.Metrics(declared).update({"x": np.array([0.5, 2.0]), "code": np.array([0, 1])})


def check_described(record, prefix):
    kinds = {key.removeprefix(prefix): x for key, x in record.kinds.items() if x != "scalar"}
    tables = dict.fromkeys(["top/batch/id", "top/value", "top/wide"], "table")
    assert kinds == tables | {
        "bins": "histogram",
        "recent": "series",
        "pets/confusion": "confusion",
    }
    assert record.edges == {f"{prefix}bins": (0, 1)}
    assert record.labels[f"{prefix}pets/confusion"] == ("cat", "dog")


@pytest.mark.slow
def test_a_prefix_and_another_axis_keep_what_describes_a_result(every_type):
    record, copy = reported(every_type, prefix="eval", against={"frames": 7})
    check_described(record, "eval/")
    check_described(copy, "vs_frames/eval/")


@pytest.mark.slow
def test_so_do_a_host_logger_and_a_callback(every_type):
    logger, memory = jm.MetricsLogger(), jm.writers.Memory()
    logger.log_metrics(every_type, key="worker")
    results = pickle.loads(pickle.dumps(logger.reduce()))
    with jm.Reporter([memory]) as reporter:
        reporter.write(results["worker"], 1)
    with jm.Reporter([memory], callbacks=[lambda record: results]) as reporter:
        reporter.write({"loss": 0.5}, 1)
    check_described(memory.records[0], "")
    check_described(memory.records[1], "worker/")
