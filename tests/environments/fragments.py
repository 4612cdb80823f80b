"""Runs the fragments of docs/episodes.md, and counts the same episodes in plain Python."""

import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxmetrics as jm

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "episodes.md"
ENVS = 4


def fragment(suite):
    page = PAGE.read_text(encoding="utf-8")
    return re.search(rf"^### {suite}\n\n```py\n(.*?)```", page, re.MULTILINE | re.DOTALL)[1]


def play(code, policy, steps):
    """Yields the fragment's variables after its set-up, and then after each step."""
    setup, each_step = code.split("# each step")
    names = {"jax": jax, "jnp": jnp, "jm": jm, "num_envs": ENVS, "key": jax.random.key(0)}
    random = np.random.default_rng(0)
    for step in range(1 + steps):
        names["keys"] = jax.random.split(jax.random.key(step), ENVS)
        if step:
            names["action"] = policy(names, random)
        exec(each_step if step else setup, names)
        yield dict(names)


def counted(rewards, endings, dummies=None):
    """The return and length of each episode, in order of finishing."""
    running, episodes = [[] for _ in range(ENVS)], []
    for step, (reward, ended) in enumerate(zip(rewards, endings, strict=True)):
        for env in range(ENVS):
            if dummies is None or not dummies[step][env]:
                running[env].append(np.asarray(reward, np.float64)[env])
            if ended[env]:
                episodes.append((sum(running[env]), len(running[env])))
                running[env] = []
    assert len(episodes) > ENVS
    return [np.array(column) for column in zip(*episodes, strict=True)]


def tracked(history, *path):
    """One key's values for each finished episode, in order of finishing."""
    values = []
    for names in history:
        masked = names["finished"]
        for part in path:
            masked = masked[part]
        values += list(np.asarray(masked.value)[np.asarray(names["finished"]["count"].mask)])
    return np.array(values)
