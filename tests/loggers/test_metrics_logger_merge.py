"""Each value counts once, over any cycles, levels and restores."""

import copy
import itertools
import json
import math
import pickle
import random
import statistics
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm

SAMPLE = Path(__file__).parents[1] / "data/formats/logger-state-v1.json"
ALL = {"window": math.inf}
KEYS = {  # options, and the plain answer
    "total": ({"reduce": "sum"}, sum),
    "sum": ({"reduce": "sum", "clear_on_reduce": True}, sum),
    "mean": (ALL, statistics.fmean),
    "recent_mean": (ALL | {"clear_on_reduce": True}, statistics.fmean),
    "min": ({"reduce": "min"}, min),
    "max": ({"reduce": "max", "clear_on_reduce": True}, max),
    "window": ({"reduce": "sum", "window": 10_000}, sum),
    "series": ({"reduce": None}, sorted),
    "median": ({"percentiles": [50]}, statistics.median),
}
CLEARED = {"sum", "recent_mean", "max", "series", "median"}


def restored(logger):
    fresh = jm.MetricsLogger()
    fresh.set_state(json.loads(json.dumps(logger.get_state(), allow_nan=False, sort_keys=True)))
    return fresh


def having(values, **options):
    logger = jm.MetricsLogger()
    for value in values:
        logger.log_value("x", value, **options)
    return logger


class Node:
    """A logger beside plain lists of the values that should have reached it."""

    def __init__(self, children=()):
        self.logger, self.children = jm.MetricsLogger(), children
        self.ever, self.new, self.outbox, self.delivered = [], [], [], []
        self.logger.log_value("total", 0, reduce="sum")

    def log(self, value):
        for key, (options, _) in KEYS.items():
            self.logger.log_value(key, value, **options)
        self.ever.append(value)
        self.new.append(value)

    def reduce(self):
        result = self.logger.reduce()
        skipped = sum(map(math.isnan, self.new))
        assert result.get("_nonfinite", {}) == (dict.fromkeys(KEYS, skipped) if skipped else {})
        for key, (_, answer) in KEYS.items() if self.ever else ():
            values = [x for x in (self.new if key in CLEARED else self.ever) if not math.isnan(x)]
            wanted = answer(values) if values or answer in (sum, sorted) else math.nan
            found = {"median": lambda x: x["50"], "series": sorted}.get(key, float)(result[key])
            assert found == pytest.approx(wanted, rel=1e-12, abs=1e-9, nan_ok=True), key
        self.outbox.append((pickle.dumps(result), self.new))
        self.new = []

    def merge(self, rng):
        """Takes some waiting results in any order, and some that it has had before."""
        results = []
        for child in self.children:
            results += rng.sample(child.delivered, min(len(child.delivered), rng.randrange(2)))
            rng.shuffle(child.outbox)
            for _ in range(rng.randint(0, len(child.outbox))):
                data, values = child.outbox.pop()
                results.append(data)
                child.delivered.append(data)
                self.ever += values
                self.new += values
        self.logger.aggregate([pickle.loads(data) for data in results])


@pytest.mark.parametrize("seed", range(12))
def test_each_value_counts_once(seed):
    rng = random.Random(seed)
    leaves = [Node() for _ in range(4)]
    middles = [Node(leaves[:3]), Node(leaves[3:])]
    nodes = [*leaves, *middles, root := Node(middles)]
    logged = []
    for _ in range(300):
        node, action = rng.choice(nodes), rng.random()
        if action < 0.4:
            for _ in range(rng.randint(1, 4)):
                logged.append(rng.choice([rng.randint(-9, 9), rng.gauss(0, 5), math.nan]))
                node.log(logged[-1])
        elif action < 0.6:
            node.reduce()
        elif action < 0.8:
            node.merge(rng)
        elif action < 0.9:
            node.logger = restored(node.logger)
        else:
            rng.choice([node.logger.peek, node.logger.get_state])()
    for node in nodes:
        while any(child.outbox for child in node.children):
            node.merge(rng)
        node.reduce()
    assert len(root.ever) == len(logged)
    assert root.logger.peek("total") == pytest.approx(np.nansum(logged), abs=1e-9)


@pytest.mark.parametrize("workers_get", ["their own state", "nothing", "the root's state"])
@pytest.mark.parametrize("root_reduces", [True, False])
def test_restore(workers_get, root_reduces):
    root, workers = jm.MetricsLogger(), [having([30], reduce="sum") for _ in range(2)]
    root.merge_and_log_n_dicts([worker.reduce() for worker in workers])
    if root_reduces:
        root.reduce()
    sources = {"nothing": [jm.MetricsLogger()] * 2, "the root's state": [root] * 2}
    workers, root = [restored(each) for each in sources.get(workers_get, workers)], restored(root)
    for worker in workers:
        worker.log_value("x", 5, reduce="sum")
    root.log_n_dicts([worker.reduce() for worker in workers])
    assert root.reduce() == {"x": 70}


def test_a_worker_restored_from_before_its_last_result():
    root, worker = jm.MetricsLogger(), having([30], reduce="sum")
    checkpoint = pickle.dumps(worker)
    for _ in range(1100):
        worker.log_value("x", 1)
        root.aggregate([worker.reduce()])
    worker = pickle.loads(checkpoint)
    worker.log_value("x", 5)
    root.aggregate([worker.reduce()])
    assert root.peek("x") == 30 + 1100 + 5


def test_many_checkpoints_between_reduces():
    root, worker = jm.MetricsLogger(), jm.MetricsLogger()
    for value in range(50):
        worker.log_value("x", value, reduce=None)
        worker = restored(worker)
    assert len(worker.get_state()["unsent"]) <= 16
    root.aggregate([worker.reduce()])
    assert root.peek("x") == list(range(50))


def merged(*loggers):
    root = jm.MetricsLogger()
    root.aggregate([logger.reduce() for logger in loggers])
    return root


def test_no_mean_of_means():
    empty = having([math.nan], **ALL)
    assert merged(having([1, 1, 1], **ALL), having([9], **ALL), empty).peek("x") == 3


def test_a_merged_window_keeps_the_newest_of_all_workers():
    assert merged(having([1, 1, 7, 7], window=4), having([3, 3, 9, 9], window=4)).peek("x") == 8


def test_emas_weigh_each_worker_alike_at_any_depth():
    def worker(value):
        return having([value], ema_coeff=0.5)

    root = merged(merged(worker(1), worker(1), worker(1)), merged(worker(9)))
    assert root.peek("x") == 3
    root.log_value("x", 5)
    assert root.peek("x") == 4
    one = worker(0)
    first = one.reduce()
    one.log_value("x", 8)
    root.reduce()
    root.aggregate([one.reduce(), first, worker(10).reduce()])
    assert root.peek("x") == 7


def test_emas_merged_one_worker_at_a_time_are_averaged_within_an_interval():
    root, workers = jm.MetricsLogger(), [having([1]), having([3])]
    for worker in (*workers, workers[0]):
        root.log_dict(worker.reduce())
    assert root.reduce() == {"x": 2}
    root.log_dict(workers[1].reduce())
    assert root.reduce() == {"x": 3}


def test_one_result_can_go_under_several_keys():
    root, result = jm.MetricsLogger(), having([2], reduce="sum").reduce()
    root.aggregate([result, copy.deepcopy(result), {}], key="all")
    root.log_dict(result, key=("worker", 0))
    assert root.reduce() == {"all": {"x": 2}, "worker": {"0": {"x": 2}}}


def nested(steps, returns):
    logger = jm.MetricsLogger()
    logger.log_value("env/steps", steps, reduce="sum", with_throughput=True)
    logger.log_value("env/episode/return", returns, **ALL)
    logger.log_value("env/lag", steps, percentiles=[50])
    logger.log_value("learner/loss", steps)
    return logger


def test_branches_merge_with_their_weights():
    root, workers = jm.MetricsLogger(), [nested(10, [1, 1, 1, math.nan]), nested(20, 9)]
    for _ in range(2):
        branches = [pickle.loads(pickle.dumps(each.reduce()["env"])) for each in workers]
        root.aggregate(branches, key="runners")
        root.aggregate([each["episode"] for each in branches], key="runners/episode")
    result = root.reduce()
    assert result["runners"].pop("steps_throughput") > 0
    assert result == {
        "runners": {"steps": 30, "episode": {"return": 3}, "lag": {"50": 15}},
        "_nonfinite": {"runners": {"episode": {"return": 1}}},
    }


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("restore", [restored, lambda logger: logger])
def test_a_result_and_its_branches_count_once(order, restore):
    root, result = jm.MetricsLogger(), nested(10, 1).reduce()
    parts = [(result, "w"), (result["env"], "w/env"), ({"env": result["env"]}, "w")]
    for at in order:
        root.aggregate([parts[at][0]], key=parts[at][1])
        root = restore(root)
    assert root.peek("w/env/steps") == 10
    assert root.peek("w/learner") == {"loss": 10}


def test_sibling_branches_can_be_pooled():
    worker, root = jm.MetricsLogger(), jm.MetricsLogger()
    for agent, value in (("a", 1), ("b", 5)):
        worker.log_value((agent, "steps"), value, reduce="sum")
        worker.log_value((agent, "loss"), value)
    root.aggregate(worker.reduce().values())
    assert root.reduce() == {"steps": 6, "loss": 3}


def test_log_dict_merges_results_at_any_depth_and_logs_the_rest():
    root, worker = jm.MetricsLogger(), nested(10, [1, math.nan])
    for _ in range(3):
        result = worker.reduce()
        root.log_dict({"nested": {"w": result}, "count": 1}, reduce="sum")
        root.log_dict(result["env"], key="branch", reduce="sum")
        root.log_dict({**result})
    for key in ("nested/w/env/steps", "branch/steps", "env/steps"):
        assert root.peek(key) == 10
    assert root.peek("count") == 3
    worker.log_value("env/steps", 5)
    with pytest.raises(ValueError, match="parent"):
        root.log_dict({"nested": {"w": worker.reduce()}, "count/more": 1})
    assert root.peek("nested/w/env/steps") == 10


def test_edits_of_a_result_are_never_ignored():
    root, result = jm.MetricsLogger(), nested(10, 1).reduce()
    env = result.pop("env")
    root.aggregate([result])
    assert root.peek() == {"learner": {"loss": 10}}
    root.aggregate([env], key="env")
    assert root.peek("env/steps") == 10
    for name in ("loss", "rate"):
        edited = copy.deepcopy(result)
        edited["learner"][name] = 0.5
        with pytest.raises(TypeError, match=f"learner/{name}.*added or changed"):
            root.aggregate([edited])
    root.log_dict(edited)
    assert root.peek("learner") == {"loss": 10, "rate": 0.5}


def test_a_refused_merge_changes_nothing():
    root, good = having([1], reduce="sum"), having([2], reduce="sum").reduce()
    with pytest.raises(ValueError, match=r"'x' is Sum.* and Max"):
        root.aggregate([good, having([3], reduce="max").reduce()])
    with pytest.raises(ValueError, match=r"'x' is Sum.* and Ema"):
        root.aggregate([having([3]).reduce()])
    with pytest.raises(ValueError, match="parent"):
        root.aggregate([good], key="x")
    with pytest.raises(TypeError, match="without their weights"):
        root.aggregate([good, dict(good)])
    with pytest.raises(TypeError, match=r"Pass \[result\]"):
        root.aggregate(good)
    root.aggregate([good])
    assert root.reduce() == {"x": 3}


def sample_logger():
    """The logger whose state is the stored sample."""
    logger = jm.MetricsLogger()
    metrics = jm.Metrics({"bins": jm.Histogram([0, 1]), "updates": jm.Counter()})
    for values in ([1, 2], [6, math.nan]):
        logger.reduce()
        for value in values:
            logger.log_value("ema", value, ema_coeff=0.5)
            for key, (options, _) in KEYS.items():
                logger.log_value(key, value, **options)
            logger.log_value("note", f"got {value}", reduce="item")
            metrics = metrics.update({"bins": jnp.float32(value), "updates": 1})
            metrics = logger.log_metrics(metrics, key="device")
    return logger


def test_the_stored_sample_still_loads():
    logger, stored = jm.MetricsLogger(), json.loads(SAMPLE.read_text())
    logger.set_state(stored)
    root = merged(copy.deepcopy(logger))
    result = logger.reduce()
    assert result["device"].pop("bins").tolist() == [0, 0, 1]
    assert result.pop("_nonfinite") == dict.fromkeys(["ema", *KEYS], 1) | {"device": {"bins": 1}}
    assert result == {
        **{"ema": 3.75, "total": 9, "sum": 6, "mean": 3, "recent_mean": 6, "min": 1, "max": 6},
        **{"window": 9, "series": [6], "median": {"50": 6}, "note": "got nan"},
        "device": {"updates": 4},
    }
    assert root.peek("total") == 6
    assert json.loads(json.dumps(sample_logger().get_state()))["keys"] == stored["keys"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": None}, "get_state"),
        ({"version": 2}, "Upgrade"),
        ({"keys": {"x": {}}}, "unchanged"),
        ({"unsent": None}, "unchanged"),
    ],
)
def test_a_bad_state_is_refused(change, message):
    logger = having([1], reduce="sum")
    with pytest.raises(ValueError, match=message):
        logger.set_state(logger.get_state() | change)
    logger.log_value("x", 1)
    assert logger.reduce() == {"x": 2}
