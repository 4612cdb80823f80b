import array
import collections
import pickle
import threading

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmetrics as jm


@pytest.mark.parametrize(
    "make",
    [
        list,
        collections.deque,
        bytearray,
        pd.Series,
        np.ma.array,
        lambda values: array.array("i", values),
        lambda values: memoryview(bytearray(values)),
    ],
)
def test_a_value_that_changes_later_is_written_as_it_was(reporter, written, make):
    value = make([1, 2])
    reporter.write({"x": value, "nested": [value]}, 0)
    value[0] = 9
    results = written()[0].results
    assert list(results["x"]) == list(results["nested"][0]) == [1, 2]


def test_a_value_that_cannot_be_copied_is_passed_on(reporter, written):
    with pytest.warns(UserWarning, match="repr"):
        reporter.write({"lock": (lock := threading.Lock())}, 0)
        assert written()[0].results["lock"] is lock


def test_a_mask_holds(reporter, written):
    masked = np.ma.array([1, 3, 1000], mask=[0, 0, 1])
    results = dict.fromkeys(["curves", "raw", "binned"], masked) | {"one": masked[2]}
    options = {"kinds": {"raw": "histogram"}, "edges": {"binned": [0, 1]}}
    reporter.write(results | {"items": [masked[0], masked[2]]}, 0, **options)
    expected = {
        "binned": [1, 3, 0],
        "curves": [1, 3, np.nan],
        "items": [1, np.nan],
        "one": np.nan,
        "raw": [1, 3],
    }
    np.testing.assert_equal(written()[0].results, expected)


def test_non_finite_values_are_counted(reporter, written):
    for step, loss in enumerate([2.0, np.nan, jnp.bfloat16(jnp.nan)]):
        reporter.write({"loss": loss, "note": "nan"}, step, prefix="train")
    assert [record.flat().get("_nonfinite/train/loss") for record in written()] == [None, 1, 1]
    results = {
        "a": np.array([np.inf, 1, np.nan]),
        "b": np.nan,
        "_nonfinite/b": 7,
        "c": [[np.nan], 1],
    }
    reporter.write(results, 3)
    reporter.write({"loss": np.nan}, 4, count_nonfinite=False)
    assert written()[3].results["_nonfinite"] == {"a": 2, "b": 7, "c": 1}
    assert "_nonfinite" not in written()[4].results


def test_no_data_is_not_counted(reporter, written):
    declared = {"loss": jm.Mean(), "each": jm.Mean(shape=(2,)), "size": jm.Summary()}
    empty = pickle.loads(pickle.dumps(jm.summarize(jm.Metrics(declared))))
    derived = {"half": -empty["loss"] / 2, "one": np.float32(empty["each"][0]), "none": None}
    reporter.write(empty | derived | {"mixed": np.append(empty["each"], np.nan)}, 0)
    reporter.write({"size": {"max": np.inf}, "_nonfinite": {"size": 2}}, 1)
    assert [each.results["_nonfinite"] for each in written()] == [{"mixed": 1}, {"size": 2}]


def test_a_nan_loss_that_is_picked_from_a_summary_is_counted(reporter, written):
    metrics = jm.Metrics({"loss": jm.Mean(), "size": jm.Summary(), "unused": jm.Mean()})
    summary = jm.summarize(metrics.update({"loss": np.nan, "size": np.inf}))
    picked = {"loss": summary["loss"], "top": summary["size"]["max"], "unused": summary["unused"]}
    reporter.write(picked, 0)
    reporter.write(summary, 1)
    logger = jm.MetricsLogger()
    logger.log_value("loss", np.nan)
    reporter.write({"peeked": logger.peek("loss"), "reduced": logger.reduce()["loss"]}, 2)
    counted = [sorted(record.results["_nonfinite"]) for record in written()]
    assert counted == [["loss", "top"], ["loss", "size"], ["peeked", "reduced"]]


def test_frames_are_a_video(reporter, written):
    frames = np.zeros((20, 32, 32, 3), np.uint8)
    results = {"array": frames, "device": jnp.asarray(frames), "list": list(frames)}
    reporter.write(results, 0, kinds={"list": "video"})
    (record,) = written()
    assert record.kinds == dict.fromkeys(results, "video")
    assert {value.shape for value in record.results.values()} == {frames.shape}


@pytest.mark.parametrize(
    ("kind", "value"),
    [("video", np.zeros((2, 4, 4, 3))), ("confusion", np.ones((2, 3))), ("line", 1)],
)
def test_a_value_must_fit_its_kind(reporter, kind, value):
    with pytest.raises(ValueError, match=f"'{kind}' needs .*, but 'x' is"):
        reporter.write({"x": value}, 0, kinds={"x": kind})


def test_timings_left_at_the_end_go_to_the_last_run(memory):
    with jm.Reporter([memory], config={"lr": 0.1}) as reporter:
        reporter.write({"x": 1}, 5, config={"seed": 3})
        with reporter.time("save"):
            pass
    last = memory.records[-1]
    assert (last.step, last.config, last.kinds) == (
        5,
        {"lr": 0.1, "seed": 3},
        {"save_seconds": "scalar"},
    )


def test_an_object_that_becomes_its_repr_warns_once_for_its_key(reporter, written):
    frame = pd.DataFrame({"name": ["a", "b"], "score": [1, 2]})
    odd = {"frame": frame, "objects": [1, {2}], "complex": np.array([1j]), "rows": [["a", 1]]}
    fine = {"text": "a", "texts": ["a", None, 1], "names": np.array(["a"]), "ragged": [[1], [1, 2]]}
    fine |= {"none": None, "half": jnp.ones(2, jnp.bfloat16), "table": frame.to_dict("list")}
    with pytest.warns(UserWarning, match="only as the text of its repr. Pass") as caught:
        for step in range(3):
            reporter.write(odd | fine, step, kinds={"table": "table"})
        assert len(written()) == 3
    assert [str(each.message).split("'")[1] for each in caught] == list(odd)
