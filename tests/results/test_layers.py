import itertools

import numpy as np
import pytest

import jaxmetrics as jm
from jaxmetrics.results.layers import in_number_order, layered, layered_results
from jaxmetrics.results.writable import results_of


def found(keys):
    return {quantity.name: quantity.layers for quantity in layered(keys)}


def spelt(template, *ranges):
    return [template.format(*numbers) for numbers in itertools.product(*ranges)]


@pytest.mark.parametrize(
    ("template", "layers", "name"),
    [
        ("hidden/{}", range(48), "hidden"),
        ("hidden/{}", [0, 5], "hidden"),
        ("model/h/{}/output/rms", range(12), "model/h/*/output/rms"),
        ("Dense_{}/output", range(3), "Dense_*/output"),
        ("layers.{}.fc1", range(20, 24), "layers.*.fc1"),
        ("Encoder_0/layer{:02}", range(1, 13), "Encoder_0/layer*"),
        ("layers_{}/moe", range(1, 12, 2), "layers_*/moe"),
    ],
)
def test_keys_that_differ_in_one_number_are_one_quantity(template, layers, name):
    keys = spelt(template, layers)
    assert layered(["loss", *sorted(keys)]) == [(name, tuple(layers), tuple(keys))]


@pytest.mark.parametrize(
    "keys",
    [
        "top1 top5 top10",
        "q1_loss q2_loss",
        "x/p25 x/p50 x/p75",
        "x/p20 x/p40 x/p60 x/p80",
        "pass@1 pass@2 pass@4 pass@8",
        "q0.1 q0.2 q0.3",
        "hidden/3",
        "model/output/0/rms model/output/1/rms",
        "loss loss_1 loss_2",
    ],
)
def test_numbers_that_count_nothing_are_no_layers(keys):
    assert layered(keys.split()) == []


def test_of_several_numbers_the_layer_is_the_element_or_else_the_first_that_counts():
    assert set(found(spelt("Block_{}/Dense_{}", range(3), range(6)))) == {
        f"Block_*/Dense_{number}" for number in range(6)
    }
    assert found(spelt("Dense_{}/rms/{}", range(3), range(2))) == {
        f"Dense_{number}/rms": (0, 1) for number in range(3)
    }
    assert set(found(spelt("towers/{}/h/{}/rms", range(2), range(12)))) == {
        "towers/0/h/*/rms",
        "towers/1/h/*/rms",
    }


def test_haikus_first_module_has_no_number():
    keys = ("mlp/linear/rms", "mlp/linear_1/rms", "mlp/linear_2/rms")
    assert layered(keys) == [("mlp/linear_*/rms", (0, 1, 2), keys)]


def test_a_record_has_the_quantities_that_its_log_has(tmp_path):
    random = np.random.default_rng(0)
    results = {
        "loss": 1.0,
        "scanned": random.random(12),
        "features": random.random((2, 5)),
        "one": np.ones(1),
        "losses": [1.0, 2.0, 3.0],
        **{f"h/{layer}/rms": random.random() for layer in range(11)},
    }
    memory = jm.writers.Memory()
    with jm.Reporter([memory, jm.writers.Jsonl(tmp_path)]) as reporter:
        reporter.write(results, 1)
    frame = jm.read_runs(tmp_path)
    live = dict(layered_results(dict(results_of(memory.records[0]))))
    assert sorted(live) == layered(frame.columns)
    assert {each.name for each in live} == {"features/0", "features/1", "h/*/rms", "scanned"}
    for quantity, values in live.items():
        np.testing.assert_array_equal(values, frame[list(quantity.keys)].iloc[0])


def test_numbers_in_keys_sort_as_numbers():
    keys = ["h.2.a", "h.10.a", "h/2", "h/10", "lr=0.05", "lr=0.1", "lr=2", "lr=10"]
    assert sorted(set(keys), key=in_number_order) == keys
