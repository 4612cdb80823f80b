"""Every recorded run of ALF's metrics."""

import functools

import jax
import numpy as np

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten, nest
from tests.episodes.oracle import clip
from tests.episodes.reference import each_case

KEYS = {
    "EnvironmentSteps": "steps",
    "NumberOfEpisodes": "count",
    "AverageReturnMetric": "return",
    "AverageEpisodeLengthMetric": "length",
    "AverageRewardMetric": "reward_per_step",
    "AverageDiscountedReturnMetric": "mean_discounted_return",
    "EpisodicStartAverageDiscountedReturnMetric": "discounted_return",
    "AverageEnvInfoMetric": "info",
}
REDUCTIONS = {"result": "mean", "latest": "last", "std": "std"}
FIRST, LAST = 0, 2
ENVS = 8  # cases are padded with idle environments, so that they share compiled steps


def padded(rows):
    array = np.array(rows, float)
    return np.pad(array, [(0, 0), (0, ENVS - array.shape[1])] + [(0, 0)] * (array.ndim - 2))


@functools.cache
def tracker(gamma, transform, reward_shape, info):
    return jm.Episodes(
        ENVS,
        autoreset="same_step",
        gamma=gamma,
        reward=np.zeros(reward_shape),
        info=dict.fromkeys(info, 0.0),
        reward_transform=transform,
    )


def readings(case, config):
    """One ALF metric's results at each checkpoint, by `result`, `latest` or `std` and field."""
    inputs = jax.tree.map(padded, case["inputs"], is_leaf=lambda node: isinstance(node, list))
    key = KEYS[config["class"]]
    info = flatten(inputs["env_info"]) if key == "info" else {}
    chosen = config.get("fields", inputs.get("env_info"))
    fields = tuple(name for name in info if name.split("/")[0] in chosen)
    assert config.get("reward_clip", [-1, 1]) == [-1, 1]
    episodes = tracker(
        config.get("discount", config.get("discount_via_config", 0.99)),
        clip if "reward_clip" in config else None,
        inputs["reward"].shape[2:],
        fields,
    )
    window = jm.Window(case["config"]["buffer_size"], reduce=tuple(REDUCTIONS.values()), ddof=1)
    declared = flatten(episodes.metrics(window))
    names = [name for name in declared if name.split("/")[0] == key]
    states = {name: jm.Metrics({"it": declared[name]}) for name in names}  # alike, to compile once

    for row, step_type in enumerate(inputs["step_type"]):
        episodes, finished = episodes.step(
            inputs["reward"][row],
            step_type == LAST,
            first=step_type == FIRST,
            discount=inputs["discount"][row],
            info={name: values[row] for name, values in info.items()},
        )
        values = flatten(finished)
        states = {name: state.update({"it": values[name]}) for name, state in states.items()}
        if row + 1 in case["config"]["checkpoints"]:
            results = {name: jm.summarize(state)["it"] for name, state in states.items()}
            yield row + 1, in_alf_layout(nest(results)[key])
        if row + 1 == case["config"].get("reset_after_steps"):
            states = {name: state.reset(lifetime=True) for name, state in states.items()}


def in_alf_layout(results):
    if isinstance(results, int):
        return {"result": results}
    return {
        "/".join([name, *key.split("/")[:-1]]): value
        for key, value in flatten(results).items()
        for name, reduction in REDUCTIONS.items()
        if key.split("/")[-1] == reduction
    }


def with_nan_for_no_data(target):
    """ALF gives 0 for an empty buffer, in which case its `latest` is None."""
    flat = flatten(target)
    return {
        key: np.nan if flat.get("/".join(["latest", *key.split("/")[1:]]), 0) is None else value
        for key, value in flat.items()
    }


@each_case("alf")
def test_alf(case):
    for label, config in case["config"]["metrics"].items():
        for (steps, actual), target in zip(readings(case, config), case["target"], strict=True):
            assert steps == target["after_steps"]
            wanted = with_nan_for_no_data(target[label])
            assert {key for key in actual if not key.startswith("std")} <= wanted.keys()
            for key, value in wanted.items():
                np.testing.assert_allclose(
                    actual[key],
                    np.array(value, float),
                    1e-5,
                    1e-5,
                    err_msg=f"{label} {steps} {key}",
                )
