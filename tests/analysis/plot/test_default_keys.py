import numpy as np
import pandas as pd
import pytest

from jaxmetrics import plot_runs
from jaxmetrics.analysis.load.loading import load_runs
from jaxmetrics.analysis.plot.layout import lay_out
from jaxmetrics.analysis.plot.view import View
from jaxmetrics.results.record import Record
from jaxmetrics.writers import Jsonl
from tests.analysis.sweeps import titles
from tests.writers.samples import every_kind, write_all

NOISE = np.random.default_rng(0).normal(size=8)
RISING = np.arange(8)


def layout(runs):
    return lay_out(load_runs(runs), View())


def drawn(columns):
    plot = layout(pd.DataFrame({"run": "a", "step": RISING, **columns}))
    return [panel.quantity.name for panel in plot.panels], plot.left_out


def test_the_sweep_example_leads_with_returns_and_losses():
    varying = ["entropy", "episode/length", "episode/return", "episode/steps_per_second"]
    varying += ["grad_norm", "loss/policy", "loss/value"]
    dull = {"episode/steps": RISING * 4096, "episode/count": RISING // 2}
    dull |= {"episode/nonfinite_rewards": 0, "episode/reward_per_step": 1.0}
    keys, left_out = drawn(dict.fromkeys(varying, NOISE) | dull)
    assert keys == [
        *("episode/return", "loss/policy", "loss/value"),
        *("entropy", "episode/length", "grad_norm", "episode/steps_per_second"),
    ]
    assert left_out == (
        "Not drawn: episode/count and episode/steps (counters); "
        "episode/nonfinite_rewards and episode/reward_per_step (constant)."
    )


def test_other_tools_names():
    ordered = ["AverageEpRet", "rollout/ep_rew_mean", "train/loss/mean", "lr", "train/loss/std"]
    assert drawn(dict.fromkeys(sorted(ordered), NOISE)) == (ordered, "")


@pytest.mark.parametrize(
    ("columns", "is_drawn"),
    [
        ({"seen": RISING}, False),
        ({"total_steps": RISING // 4}, False),
        ({"loss/count": RISING % 2}, False),
        ({"level": RISING // 4}, True),
        ({"seen": RISING / 2}, True),
        ({"seen": np.where(RISING < 5, RISING, np.nan)}, True),
        ({"seen": np.where(RISING < 6, RISING, np.nan)}, False),
        ({"goal_steps": 8 - RISING}, True),
        ({"return": RISING}, True),
        ({"return": -200}, True),
        ({"final": np.where(RISING == 7, 3, np.nan)}, True),
        ({"norm": np.inf}, True),
        ({"norm": 1, "_nonfinite/norm": RISING}, True),
    ],
)
def test_only_counters_and_constants_are_left_out(columns, is_drawn):
    key = next(iter(columns))
    keys, left_out = drawn({"other": NOISE, **columns})
    assert (key in keys, key in left_out) == (is_drawn, not is_drawn)


def test_dull_keys_are_drawn_if_they_are_all_or_are_asked_for():
    assert drawn({"steps": RISING, "lr": 1}) == (["lr", "steps"], "")
    runs = pd.DataFrame({"run": "a", "step": RISING, "steps": RISING, "loss": NOISE})
    assert titles(plot_runs(runs, keys="steps")) == ["steps"]
    assert plot_runs(runs).legends[0].get_title().get_text() == "Not drawn: steps (counters)."


def test_choice_of_keys(tmp_path):
    copy = Record(1, {"vs_episode/count/loss": 1}, origin_step=10)
    write_all(Jsonl(tmp_path), [every_kind(), copy, Record(20, {"vs_random/loss": 1})])
    by_default = ["loss", "per_agent", "vs_random/loss", "größe", "peak", "solved"]
    assert titles(plot_runs(tmp_path)) == by_default
    chosen = plot_runs(tmp_path, keys=["vs_episode", ("per_agent", 2), "episode"])
    assert titles(chosen) == ["vs_episode/count/loss", "per_agent/2", "episode/count"]
    assert [axes.get_xlabel() for axes in chosen.axes] == ["episode/count", "step", "step"]
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        plot_runs(tmp_path, keys="los")


def test_keys_sort_by_their_numbers_and_the_last_are_listed():
    keys = [f"size={2**power}" for power in range(25)]
    left_out = f"Not drawn: {keys[-1]} (past the first 24)."
    assert drawn(dict.fromkeys(sorted(keys), NOISE)) == (keys[:24], left_out)


@pytest.mark.parametrize("block", ["model/h{module}/{part}/{n}", "model/h/{n}{module}/{part}"])
def test_an_instrumented_run_leads_with_its_loss_and_its_blocks(block):
    parts = [f"{x}/{y}" for x in ("output", "output_grad") for y in ("rms", "mean", "zeros")]
    modules = ["", *(f"/{name}" for name in "abcdefghijklmno")]
    keys = [block.format(module=m, part=p, n=n) for m in modules for p in parts for n in range(3)]
    keys += [f"model/embed/{part}" for part in parts] + ["loss", "validation/loss", "lr"]
    names, _ = drawn(dict.fromkeys(keys, NOISE))
    layers = "model/h" if block.endswith("{n}") else "model/h/*"
    first = ["loss", f"{layers}/output/rms", f"{layers}/output_grad/rms", "validation/loss"]
    assert names[:4] == first
    assert {"lr", "model/embed/output/rms"} < set(names)
    assert not [name for name in names if name.endswith("mean")]


def test_a_few_agents_returns_stay_curves():
    returns = [f"agent_{number}/return" for number in range(3)]
    assert drawn(dict.fromkeys(returns, NOISE)) == (returns, "")
