import pickle

import numpy as np
import pytest

from jaxmetrics.results.diagnosis.keys import watched
from jaxmetrics.results.diagnosis.run import Diagnosis, nonfinite_finding
from jaxmetrics.results.record import Record
from jaxmetrics.results.writable import results_of

REPORTS, LAYERS, FAULT = 200, 12, 100
STEPS = 10 * np.arange(REPORTS)
LATER = np.arange(REPORTS) >= FAULT


def noise(*shape, spread=0.05, seed=0):
    return np.random.default_rng(seed).lognormal(0, spread, (REPORTS, *shape))


def sizes(factors, layers):
    """Steady layers, of which some are multiplied by a factor for each report."""
    values = noise(LAYERS)
    values[:, layers] *= np.reshape(factors, (-1, 1))
    return values


def curves_of(columns, rows=slice(None)):
    """As a reader gives them. A key with `{}` stands for those of unrolled layers."""
    curves = {}
    for name, values in columns.items():
        named = {name: values}
        if values.ndim > 1:
            form = name if "{}" in name else name + "/{}"
            named = {form.format(layer): column for layer, column in enumerate(values.T)}
        for key, column in named.items():
            if (is_known := ~np.isnan(column[rows])).any():
                curves[key] = STEPS[rows][is_known], column[rows][is_known]
    return curves


def found(columns):
    return Diagnosis().add_curves(curves_of(columns))


def places(columns):
    return [(each.kind, each.key, each.layer) for each in found(columns)]


@pytest.mark.parametrize(
    ("name", "key", "called"),
    [
        ("block/mlp/output/rms", "block/mlp/output/rms", "block/mlp/output"),
        ("h/{}/output/rms", "h/*/output/rms", "h/*/output"),
        ("opt/grad_norm/Dense_{}", "opt/grad_norm/Dense_*", "opt/grad_norm/Dense_*"),
    ],
)
@pytest.mark.parametrize(
    ("factor", "kind", "verb"), [(12, "grows", "grew"), (1 / 12, "shrinks", "shrank")]
)
def test_one_layer(name, key, called, factor, kind, verb):
    values = np.ones((REPORTS, LAYERS))
    values[FAULT:, 7] = factor
    text = f"{called} {verb} 12 times in layer 7 by step 1,020, while the other layers did not"
    assert found({name: values}) == [(1020, key, 7, kind, text)]


def test_a_slow_fault_is_found_in_a_long_run():
    values = np.random.default_rng(0).lognormal(0, 0.05, (10_000, 3))
    values[8000:, 1] *= 1.001 ** np.arange(2000)
    steps = np.arange(10_000)
    (finding,) = Diagnosis().add_curves({f"h/rms/{n}": (steps, values[:, n]) for n in range(3)})
    assert finding.layer == 1
    assert 4 < 1.001 ** (finding.step - 8000) < 5


@pytest.mark.parametrize("start", [0, 20, 60])
@pytest.mark.parametrize(("rate", "kind"), [(1.04, "grows"), (0.96, "shrinks")])
def test_a_fault_that_takes_most_of_the_run(start, rate, kind):
    factors = rate ** np.maximum(np.arange(REPORTS) - start, 0)
    assert places({"h/rms": sizes(factors, [3])}) == [(kind, "h/rms", 3)]


@pytest.mark.parametrize(("layers", "source"), [(slice(4, None), 4), (slice(0, 7), 6)])
def test_a_change_that_is_passed_on_is_one_finding_where_it_begins(layers, source):
    assert places({"h/rms": sizes(np.where(LATER, 30, 1), layers)}) == [("grows", "h/rms", source)]


def test_each_layer_gets_one_finding_under_its_clearest_key():
    zeros = 1 - sizes(np.where(LATER, 0, 1), [2]) / 2
    columns = {
        "a/output/rms": sizes(np.where(LATER, 10, 1), [9]),
        "b/output/rms": sizes(np.where(LATER, 100, 1), [9]),
        "b/output_grad/rms": sizes(np.where(LATER, 1000, 1), [9]),
        "relu/output/rms": noise(LAYERS),
        "relu/output/zeros": zeros,
    }
    assert places(columns) == [("shrinks", "relu/output/zeros", 2), ("grows", "b/output/rms", 9)]
    assert "share of active units in relu/output fell to 0 in layer 2" in found(columns)[0].text


def test_a_summary_is_read_as_a_size_and_a_share():
    steady, count = noise(LAYERS), np.full((REPORTS, LAYERS), 1000)
    summary = {"act/mean": steady, "act/std": steady, "act/count": count, "act/nonzero": count}
    assert places(summary | {"act/std": sizes(np.where(LATER, 0.01, 1), [3])}) == []
    assert places(summary | {"act/std": sizes(np.where(LATER, 50, 1), [3])}) == [
        ("grows", "act/std", 3)
    ]
    assert places(summary | {"act/nonzero": 500 * sizes(np.where(LATER, 0.01, 1), [5])}) == [
        ("shrinks", "act/nonzero", 5)
    ]


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(sizes(np.where(LATER, 100, 1), slice(None)), id="all layers at once"),
        pytest.param(sizes(np.where(STEPS == 1000, 100, 1), [3]), id="one report"),
        pytest.param(sizes(np.clip(STEPS / 1000, 0, 1) ** 2, [3]), id="from zero"),
        pytest.param(sizes(np.where(LATER, 1, 0.01), [3]), id="catching up"),
        pytest.param(sizes(1 + STEPS / 10, [11]), id="a head that grows all along"),
        pytest.param(noise(LAYERS) * (noise(LAYERS, seed=1) > 0.97), id="stochastic depth"),
        pytest.param(noise(LAYERS, spread=1.5), id="noise"),
    ],
)
def test_healthy_layers(values):
    assert found({"h/rms": values}) == []


def test_where_the_target_moves_only_the_outputs_of_inner_layers_are_judged():
    columns = {
        "h/output/rms": sizes(np.where(LATER, 100, 1), [2, LAYERS - 1]),
        "h/output_grad/rms": sizes(np.where(LATER, 100, 1), [5]),
    }
    assert {each.layer for each in found(columns)} == {2, 5, LAYERS - 1}
    assert places(columns | {"value_loss": noise()}) == [("grows", "h/output/rms", 2)]


def test_a_loss_that_stays_up_diverges_once_and_its_norm_adds_nothing():
    columns = {"loss": np.where(LATER, 47.0, 3), "grad_norm": np.where(LATER, 100.0, 1)}
    text = "loss rose from about 3 to 47 by step 1,070, and stayed up"
    assert found(columns) == [(1070, "loss", None, "diverges", text)]


def test_a_loss_that_creeps_up_is_told_once_and_again_only_after_it_has_recovered():
    steps = np.arange(10_000)
    loss = np.random.default_rng(0).lognormal(steps % 5000 / 5000, 0.05)
    findings = Diagnosis().add_curves({"loss": (steps, loss)})
    assert [each.step // 5000 for each in findings] == [0, 1]
    assert findings[0].text.startswith("loss rose from about 0.99 to 1.8 ")


def test_each_spike_is_told_when_it_is_over():
    loss = np.full(REPORTS, 3.0)
    loss[[0, 50, 51, 150]] = 10_000, 9, 12, 20
    assert [(each.kind, each.text) for each in found({"loss": loss})] == [
        ("spike", "loss jumped from about 3 to 12 at step 510, and was back by step 520"),
        ("spike", "loss jumped from about 3 to 20 at step 1,500, and was back by step 1,510"),
    ]


@pytest.mark.parametrize("start", [2, 30])
def test_a_loss_that_rises_early_or_slowly(start):
    loss = noise() * (1.02 if start > 10 else 2) ** np.maximum(np.arange(REPORTS) - start, 0)
    assert places({"loss": loss}) == [("diverges", "loss", None)]


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"loss": np.where(LATER, 47.0, 3), "ep/return": noise()}, id="RL"),
        pytest.param({"val_loss": np.where(LATER, 47.0, 3)}, id="held out"),
        pytest.param({"loss": np.where(LATER, 1, np.sin(STEPS + 4) / 100)}, id="signed"),
        pytest.param({"loss": np.exp(-STEPS / 50) + 1e-5 * noise(spread=2)}, id="near zero"),
        pytest.param({"grad_norm": noise() * (1 + STEPS / 100)}, id="a norm that drifts"),
    ],
)
def test_healthy_totals(columns):
    assert found(columns) == []


@pytest.mark.parametrize("spread", [0.1, 0.3, 1])
def test_noise_alone_is_no_finding(spread):
    for seed in range(100):
        values = noise(spread=spread, seed=seed)
        assert found({"loss": values, "grad_norm": values}) == []


def test_which_keys_are_totals():
    losses = (
        "loss train/loss loss/mean Loss/train train_loss_step total_loss learning/loss TrainLoss"
    )
    norms = "grad_norm train/grad_norm optimizer/grad_norm/total/max grad_2.0_norm_total l2_grads"
    others = (
        "loss/std loss_scale eval/loss val_loss kl_loss loss/aux task/3/loss _nonfinite/loss "
        "optimizer/grad_norm/head grad_norm/std learning_rate"
    )
    totals = watched(frozenset(f"{losses} {norms} {others}".split())).totals
    assert dict(totals) == dict.fromkeys(losses.split(), True) | dict.fromkeys(norms.split(), False)


@pytest.mark.parametrize(
    "names",
    [
        ["task/return/mean", "task/return/std"],
        ["grad_norm/blocks/var", "grad_norm/blocks/std"],
        ["update_ratio/blocks"],
        ["layer_norm/output/mean", "layer_norm/output/max_abs"],
    ],
)
def test_what_is_no_size_is_not_judged(names):
    assert found(dict.fromkeys(names, sizes(np.where(LATER, 100, 1), [3]))) == []


def troubled_run(seed):
    """Faults at random places, in keys that come at different steps and have gaps."""
    random = np.random.default_rng(seed)
    columns = {"loss": noise(seed=seed), "grad_norm": noise(spread=0.3, seed=seed)}
    columns |= {name: noise(LAYERS, seed=seed) for name in ("h/rms", "g/{}/output_grad/rms")}
    for values in columns.values():
        for _ in range(3):
            start, length = random.integers(20, REPORTS), random.choice([1, 4, 12, REPORTS])
            layers = [random.integers(LAYERS)] * (values.ndim - 1)
            values[start : start + length, *layers] *= random.choice([0, 0.01, 5, 100])
        values[30:][random.random(values[30:].shape) < 0.02] = np.nan
        values[random.random(REPORTS) < random.choice([0, 0.5])] = np.nan
    columns["return"] = np.where(
        np.arange(REPORTS) > random.integers(FAULT, 2 * REPORTS), 1, np.nan
    )
    return columns


@pytest.mark.parametrize("seed", range(8))
def test_a_live_run_and_a_finished_one_give_the_same_findings(seed):
    columns = troubled_run(seed)
    whole = found(columns)
    assert whole

    by_parts, cuts = Diagnosis(), np.random.default_rng(seed).integers(REPORTS, size=12)
    parts = np.split(np.arange(REPORTS), np.sort(cuts))
    assert [x for rows in parts for x in by_parts.add_curves(curves_of(columns, rows))] == whole

    live, told = Diagnosis(), []
    for row, step in enumerate(STEPS.tolist()):
        unrolled = curves_of({k: x for k, x in columns.items() if k != "h/rms"}, [row])
        results = {key: values[0] for key, (_, values) in unrolled.items()}
        record = Record(step, results | {"h/rms": columns["h/rms"][row]})
        news = live.add_report(step, dict(results_of(record)))
        assert all(each.step == step for each in news)
        told += news
    assert told == whole


def test_the_state_does_not_grow():
    diagnosis, lengths = Diagnosis(), []
    for start in (1000, 3000, 5000):
        curves = curves_of({"loss": noise(), "h/rms": noise(LAYERS)})
        diagnosis.add_curves({key: (start + steps, x) for key, (steps, x) in curves.items()})
        lengths.append(len(pickle.dumps(diagnosis)))
    assert max(lengths) - min(lengths) < 8  # a count's digits


def test_a_job_that_goes_back_is_not_held_to_what_it_had_reached():
    diagnosis, curves = Diagnosis(), curves_of({"loss": 1 + 9 * np.exp(-STEPS / 1000)})
    assert diagnosis.add_curves(curves) == diagnosis.add_curves(curves) == []


@pytest.mark.parametrize(
    ("place", "key", "layer"),
    [
        (None, "grad", None),
        ("scanned in call 7 at loop index [3, 2]", "scanned", 2),
        ("h/1/output in call 7 at loop index [2]", "h/1/output", 1),
        ("head in call 7 at loop index [2]", "head", None),
    ],
)
def test_the_layer_of_a_non_finite_value(place, key, layer):
    keys = [form.format(n) for form in ("scanned/rms/{}", "h/{}/output/rms") for n in range(3)]
    assert nonfinite_finding(10, "grad", place, [*keys, "head"])[:4] == (
        10,
        key,
        layer,
        "nonfinite",
    )
