"""Seeded random streams, and what they should give: plain Python floats, one episode at a time."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm
from jaxmetrics.core.keys import flatten

TICKS, ENVS = 48, 8
COUNTERS = ("count", "steps", "nonfinite_rewards", "short")
AGGREGATES = {
    "": math.fsum,
    "step": lambda values: math.fsum(values) / len(values),
    "max": max,
    "min": min,
    "last": lambda values: values[-1],
    "any": lambda values: float(any(values)),
}


def clip(reward):
    return jnp.clip(reward, -1, 1)


PLAIN = {"autoreset": "same_step"}
FULL = {
    "autoreset": "next_step",
    "gamma": 0.9,
    "reward": {"red": 0.0, "blue": {"parts": np.zeros(2)}},
    "info": {
        "cost": 0.0,
        "speed@step": np.zeros(2),
        "depth@max": 0.0,
        "depth@min": 0.0,
        "fuel@last": 0.0,
        "hit@any": False,
    },
    "reward_transform": clip,
    "limit": 5,
    "min_length": 3,
}
SMALL = {"autoreset": "next_step", "gamma": 0.9, "info": {"depth@max": 0.0}, "limit": 5}


def stream(seed, settings, *, optional=True, spoilt=0.15):
    """The arguments of `rollout`, with a share of NaNs and infinities."""
    random = np.random.default_rng(seed)

    def chance(probability):
        return random.random((TICKS, ENVS)) < probability

    def numbers(example):
        shape = (TICKS, ENVS, *np.shape(example))
        good = random.normal(size=shape) * 2
        good = good > 1.5 if example is False else good
        bad = random.choice([np.nan, np.inf, -np.inf], shape)
        return np.where(random.random(shape) < spoilt, bad, good).astype(np.float32)

    steps = {"reward": jax.tree.map(numbers, settings.get("reward", 0.0)), "done": chance(0.15)}
    if "info" in settings:
        steps["info"] = {key.split("@")[0]: numbers(x) for key, x in settings["info"].items()}
    if optional:
        discount = random.choice([1, 1, 1, 0.75, 0.25, 0], (TICKS, ENVS)).astype(np.float32)
        steps |= {"truncated": chance(0.05), "first": chance(0.05), "discount": discount}
    return steps


def expected(settings, steps):
    """Each key of `finished` as a `[time, envs, ...]` array: NaN where masked, 0 for counters."""
    ticks, envs = steps["done"].shape
    flags = {name: steps.get(name, np.zeros((ticks, envs))) for name in ("truncated", "first")}
    results = collections.defaultdict(lambda: np.full((ticks, envs), np.nan))
    results |= {name: np.zeros((ticks, envs)) for name in COUNTERS}

    for env in range(envs):
        episode, count, dummy = [], 0, False
        for tick in range(ticks):
            if dummy or flags["first"][tick, env] or count == settings.get("limit"):
                episode, dummy = [], False
                continue
            episode.append(tick)
            results["steps"][tick, env] = 1
            for reward in jax.tree.leaves(steps["reward"]):
                results["nonfinite_rewards"][tick, env] += np.sum(~np.isfinite(reward[tick, env]))
            if not (steps["done"][tick, env] or flags["truncated"][tick, env]):
                continue
            results["count"][tick, env] = 1
            results["length"][tick, env] = len(episode)
            results["truncated"][tick, env] = flags["truncated"][tick, env]
            results["short"][tick, env] = len(episode) < settings.get("min_length", 0)
            for key, shape, index, value in _fields(settings, steps, env, episode):
                array = results.setdefault(key, np.full((ticks, envs, *shape), np.nan))
                array[tick, env, *index] = value
            episode, count, dummy = [], count + 1, settings["autoreset"] == "next_step"
    if "min_length" not in settings:
        del results["short"]
    return dict(results)


def _fields(settings, steps, env, episode):
    discounts = steps.get("discount", np.ones(steps["done"].shape))[episode, env].tolist()
    for key, array in flatten({"reward": steps["reward"]}).items():
        for index in np.ndindex(array.shape[2:]):
            rewards = array[episode, env, *index].tolist()
            for name, value in _returns(settings, rewards, discounts).items():
                yield name + key.removeprefix("reward"), array.shape[2:], index, value
    for key in settings.get("info", ()):
        name, _, suffix = key.partition("@")
        array = steps["info"][name]
        for index in np.ndindex(array.shape[2:]):
            finite = list(filter(math.isfinite, array[episode, env, *index].tolist()))
            value = AGGREGATES[suffix](finite) if finite else math.nan
            yield f"info/{key}", array.shape[2:], index, value


def _returns(settings, rewards, discounts):
    def total(values, weights):
        terms = [x * weight for x, weight in zip(values, weights, strict=True) if math.isfinite(x)]
        return math.fsum(terms) if terms else math.nan

    length = len(rewards)
    results = {"return": total(rewards, [1] * length)}
    if "reward_transform" in settings:
        rewards = [x if math.isnan(x) else max(-1, min(1, x)) for x in rewards]
    results["reward_per_step"] = total(rewards, [1] * length) / length
    if (gamma := settings.get("gamma")) is not None:
        weights = [1.0]
        for discount in discounts[:-1]:
            weights.append(gamma * discount * weights[-1] + 1)
        results["mean_discounted_return"] = total(rewards, weights) / length
        results["discounted_return"] = total(rewards, [gamma**at for at in range(length)])
    return results


def dense(finished):
    """`finished` in the form that `expected` gives."""
    return {
        key: np.where(each.mask, np.asarray(each.value, float), 0 if key in COUNTERS else np.nan)
        for key, each in flatten(finished).items()
    }


def assert_close(actual, wanted, tolerance=1e-5):
    assert actual.keys() == wanted.keys()
    for key in wanted:
        assert np.shape(actual[key]) == np.shape(wanted[key]), key
        np.testing.assert_allclose(actual[key], wanted[key], tolerance, tolerance, err_msg=key)


def summary(results, window=None):
    """What `metrics(Mean())`, or `metrics(Window(window))`, should read after these results."""

    def mean(column):
        return np.mean(column[~np.isnan(column)][-window if window else 0 :])

    return {
        key: array.sum()
        if key in COUNTERS
        else np.apply_along_axis(mean, 0, array.reshape(-1, *array.shape[2:]))
        for key, array in results.items()
    }


def summarized(metrics):
    """Without the counts of skipped values, which `test_nonfinite.py` checks."""
    return flatten(jm.summarize(metrics) | {"_nonfinite": {}})


def part(steps, index):
    return jax.tree.map(lambda array: array[index], steps)


def scanned(episodes, steps):
    """`rollout` as a user would write it from `step`."""
    return jax.lax.scan(lambda episodes, tick: episodes.step(**tick), episodes, steps)
