import numpy as np
import pytest
import wandb
from PIL import Image

from jaxmetrics.core.record import Record
from jaxmetrics.writers import Wandb
from tests.writers.samples import INF, NAN, every_kind, write_all
from tests.writers.stored import wandb_runs

FRAME = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    fine = {"kinds": {"fine": "histogram"}, "edges": {"fine": tuple(range(1202))}}
    records = [
        every_kind(),
        Record(20, {"fine": np.ones(1203, int), "frame": FRAME}, **fine),
        Record(5, {"loss": 0.5, "step": 1, "step_": 2, "_step": 3, "a*": 4, "a%2A": 5, "a%": 6}),
        Record(30, {"raw": [1, NAN, 3, INF]}, kinds={"raw": "histogram"}),
    ]
    write_all(Wandb(dir=folder, project="tests", name="own", config={"lr": 0.1}), records)
    return wandb_runs(folder)["own"]


def test_own_run_gets_the_options_and_is_finished(run):
    assert run.info.project == "tests"
    assert {item.key: item.value_json for item in run.info.config.update}["lr"] == "0.1"
    assert len(run.exits) == 1


def test_numbers_are_exact_and_texts_kept(run):
    curves = run.curves()
    assert curves["loss"] == [(10, 0.1), (5, 0.5)]
    assert curves["episode/count"] == [(10, 2**53 + 1)]
    assert curves["note"] == [(10, "Infinity")]


def test_keys_that_wandb_would_misread_are_renamed(run):
    names = ["step_", "step__", "_step_", "a%2A", "a%252A", "a%"]
    assert [run.curves()[name] for name in names] == [[(5, value)] for value in range(1, 7)]


def test_histograms(run):
    ((_, sizes),), ((_, fine),), ((_, raw),) = (run.curves()[k] for k in ("sizes", "fine", "raw"))
    assert sizes == {"_type": "histogram", "values": [1, 2, 3], "bins": [-1, 0, 1, 2]}
    assert fine["values"] == [3] * 401
    assert fine["bins"] == list(range(-1, 1203, 3))
    assert sum(raw["values"]) == 2


def test_pictures(run):
    ((_, frame),), ((_, visits),) = run.curves()["frame"], run.curves()["visits"]
    np.testing.assert_array_equal(Image.open(run.files / frame["path"]), FRAME)
    assert visits["caption"] == "0 to 50"


def test_seeds_are_runs_of_one_group_even_with_a_fixed_id(tmp_path):
    records = [Record(step, {"a": step + seed}, run=seed) for step in (10, 20) for seed in (0, 1)]
    write_all(Wandb(dir=tmp_path, name="ppo", id="fixed"), records)
    first, second = (wandb_runs(tmp_path)[f"ppo/seed_{seed}"] for seed in (0, 1))
    assert first.curves() == {"a": [(10, 10), (20, 20)]}
    assert second.curves() == {"a": [(10, 11), (20, 21)]}
    assert first.info.run_group == second.info.run_group == "ppo"
    assert first.info.run_id != second.info.run_id


def test_users_run_stays_open_and_theirs(tmp_path):
    with wandb.init(dir=tmp_path, project="tests", name="mine") as mine:
        write_all(Wandb(run=mine), [Record(10, {"a": 1}), Record(10, {"a": 2}, run="eval")])
        write_all(Wandb(), [Record(20, {"a": 3})])
        assert wandb.run is mine
        mine.log({"theirs": 4})
    runs = wandb_runs(tmp_path)
    assert runs["mine"].curves() == {"a": [(10, 1), (20, 3)]}
    assert runs["mine"].rows[-1]["theirs"] == 4
    assert runs["mine/eval"].curves() == {"a": [(10, 2)]}
    assert runs["mine/eval"].info.project == "tests"


def test_bad_arguments_fail_at_once():
    with pytest.raises(TypeError, match="projekt"):
        Wandb(projekt="tests")
    with pytest.raises(TypeError, match="pass name="):
        Wandb(run="my run")
