"""What episode tracking adds to a rollout that does almost nothing else."""

from typing import Any

import gymnax
import h100
import jax
import jax.numpy as jnp
import numpy as np
import tapped_programs
import timing
from gymnax.wrappers.purerl import LogWrapper

import jaxmetrics as jm

ACCELERATOR_ENVS, STEPS, WINDOW = 4096, 128, 100
ENVS = ACCELERATOR_ENVS if timing.on_accelerator() else 1024
MEAN = jm.Mean()
CARTPOLE, _ = gymnax.make("CartPole-v1")


def rollout(env: Any, mode: str, state: Any, key: jax.Array) -> Any:
    """A random policy. Like any rollout to learn from, it returns its transitions."""

    def step(carry: Any, key: jax.Array) -> Any:
        env_state, episodes, metrics = carry
        envs = len(jax.tree.leaves(env_state)[0])
        keys = jax.random.split(key, envs + 1)
        actions = jax.random.randint(keys[0], (envs,), 0, 2)
        obs, env_state, reward, done, truncated, info = jax.vmap(env.step)(
            keys[1:], env_state, actions
        )
        if mode == "step":
            episodes, finished = episodes.step(reward, done, truncated=truncated)
            metrics = metrics.update(finished)
        logged = {name: info[name] for name in info if name.startswith("returned_episode")}
        return (env_state, episodes, metrics), (reward, done, truncated, obs, logged)

    (env_state, episodes, metrics), transitions = jax.lax.scan(
        step, state, jax.random.split(key, STEPS)
    )
    if mode == "rollout":
        reward, done, truncated, *_ = transitions
        episodes, finished = episodes.rollout(reward, done, truncated=truncated)
        metrics = metrics.extend(finished)
    return (env_state, episodes, metrics), transitions


def lengths_by_hand(ends: np.ndarray) -> list[int]:
    lengths, running = [], np.zeros(ENVS, int)
    for ended in ends:
        running += 1
        lengths += running[ended].tolist()
        running[ended] = 0
    return lengths


def program(envs: int, env: Any, mode: str, over: jm.Metric) -> tuple[Any, tuple[Any, ...]]:
    """A jitted rollout and its arguments."""
    key, episodes = jax.random.key(0), jm.Episodes(envs, autoreset="same_step")
    tracking = (episodes, jm.Metrics(episodes.metrics(over))) if mode else (None, None)
    state = jax.vmap(env.reset)(jax.random.split(key, envs))[1], *tracking
    # Only `Tracked` has taps, so `collect` leaves the other programs as they are.
    run = jax.jit(jm.collect(lambda state, key: rollout(env, mode, state, key)))
    return run, (jm.Metrics(jax.eval_shape(run, jm.Metrics(), state, key)[1]), state, key)


def contender(env: Any, mode: str, over: jm.Metric) -> timing.Run:
    run, arguments = program(ENVS, env, mode, over)
    ((_, _, metrics), (_, done, truncated, _, logged)), tapped = run(*arguments)
    ends = np.asarray(jnp.logical_or(done, truncated))
    lengths = lengths_by_hand(ends)  # every step earns 1, so these are the returns too
    results = jm.summarize(metrics) if mode else jm.summarize(tapped).get("episode")
    if results:
        assert (results["count"], results["steps"]) == (len(lengths), ENVS * STEPS)
        counted = lengths if over == MEAN else lengths[-WINDOW:]
        np.testing.assert_allclose(results["return"], np.mean(counted), 1e-6)
    elif logged:
        np.testing.assert_array_equal(logged["returned_episode_returns"][ends], lengths)
    return lambda: run(*arguments)


def contenders() -> dict[str, tuple[Any, str, jm.Metric]]:
    found: dict[str, tuple[Any, str, jm.Metric]] = {
        "bare rollout": (CARTPOLE, "", MEAN),
        "gymnax LogWrapper": (LogWrapper(CARTPOLE), "", MEAN),
        "Tracked": (jm.episodes.Tracked(CARTPOLE), "", MEAN),
    }
    for over in (MEAN, jm.Window(WINDOW)):
        found[f"Episodes.step and update, {over}"] = CARTPOLE, "step", over
        found[f"Episodes.rollout and extend, {over}"] = CARTPOLE, "rollout", over
    return found


def report_launches(device: jax.Device) -> None:
    """So small a step takes a GPU as long as it takes to launch its kernels."""
    rows = []
    for name, settings in contenders().items():
        run, arguments = program(ACCELERATOR_ENVS, *settings)
        launches = tapped_programs.cost(h100.compiled(device, run, *arguments)).launches
        rows.append([name, f"{launches / STEPS:.1f}"])
    title = f"Episodes of {ACCELERATOR_ENVS:,} CartPoles: compiled for an H100, not run"
    timing.show(title, ["Work", "Launches for each step"], rows)


def main() -> None:
    runs = {name: contender(*settings) for name, settings in contenders().items()}
    times = timing.take_turns(runs, rounds=61)
    bare = times["bare rollout"]
    rows = [[name, timing.duration(x), f"{timing.ratio(x, bare):.3f}"] for name, x in times.items()]
    timing.show(f"Episodes of {ENVS:,} CartPoles", ["Work", "Time", "Ratio to bare"], rows)
