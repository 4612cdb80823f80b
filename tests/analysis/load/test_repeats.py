import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Jsonl
from tests.writers.samples import INF, write_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def log(folder, points, key="return", runs=(0,)):
    records = [Record(step, {key: value}, run=run) for run in runs for step, value in points]
    write_all(Jsonl(folder), records)
    return folder


def test_several_episodes_that_end_on_one_step(tmp_path):
    log(tmp_path, [(1, 1), (2, 2), (3, 100), (3, 130), (3, 40)], runs=range(5))
    assert jm.read_runs(tmp_path)["return"].tolist() == [1, 2, 90] * 5
    assert jm.read_runs(tmp_path, repeats=None)["return"].tolist() == [1, 2, 90] * 5
    assert jm.read_runs(tmp_path, repeats="last")["return"].tolist() == [1, 2, 40] * 5
    with pytest.raises(ValueError, match="'mean' or 'last'"):
        jm.read_runs(tmp_path, repeats="median")


@pytest.mark.parametrize("repeats", ["last", "mean"])
def test_counts_of_nonfinite_values_are_summed(tmp_path, repeats):
    log(tmp_path, [(1, 4), (1, 1), (1, 0)], key="_nonfinite/loss")
    assert jm.read_runs(tmp_path, repeats=repeats)["_nonfinite/loss"].tolist() == [5]


def test_copies_never_warn(tmp_path):
    with jm.Reporter([Jsonl(tmp_path)]) as reporter:
        for step in range(4):
            reporter.write({"loss": step}, step, against={"episodes": 7})
    assert jm.read_runs(tmp_path).loss.tolist() == [0, 1, 2, 3]


def test_a_later_attempt_replaces_the_earlier_from_its_first_step_on(tmp_path):
    attempts = [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (2, 2), (3, 2), (4, 2), (3, 500), (3, 10)]
    log(tmp_path, attempts)
    with pytest.warns(UserWarning, match="'seed_0' goes back and repeats steps"):
        frame = jm.read_runs(tmp_path)
    assert (frame.step.tolist(), frame["return"].tolist()) == ([1, 2, 3], [1, 2, 255])
    assert jm.read_runs(tmp_path, repeats="last")["return"].tolist() == [1, 2, 10, 2, 1]


def test_a_restart_also_holds_for_a_key_that_repeats_no_step(tmp_path):
    rows = "step,loss,return 2,1, 3,,1 4,1, 7,,1 2,3, 4,,3"
    (tmp_path / "log.csv").write_text("\n".join(rows.split()))
    with pytest.warns(UserWarning, match="goes back"):
        frame = jm.read_runs(tmp_path).set_index("step")
    assert frame["return"].dropna().to_dict() == {3: 1, 4: 3}


def test_evaluations_that_end_out_of_order_are_all_kept(tmp_path):
    log(tmp_path, [(3, 3), (3, 5), (1, 1), (2, 2)])
    assert jm.read_runs(tmp_path)["return"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("values", "mean"),
    [
        ([2**53 + 1] * 3, 2**53 + 1),
        ([1.7e308, 1.5e308], 1.6e308),
        ([1, INF], INF),
        ([INF, -INF], -INF),
    ],
)
def test_means_at_the_edges(tmp_path, values, mean):
    log(tmp_path, [(1, value) for value in values])
    assert jm.read_runs(tmp_path, repeats="mean")["return"].tolist() == [mean]


@pytest.mark.parametrize("repeats", ["last", "mean"])
def test_agrees_with_pandas(tmp_path, repeats):
    random = np.random.default_rng(0)
    steps, values = np.sort(random.integers(40, size=100)), random.normal(size=100)
    log(tmp_path, list(zip(steps.tolist(), values.tolist(), strict=True)))
    found = jm.read_runs(tmp_path, repeats=repeats).set_index("step")["return"]
    pd.testing.assert_series_equal(
        found, pd.Series(values).groupby(steps).agg(repeats), check_names=False
    )
