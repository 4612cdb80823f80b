"""PPO learns CartPole on several devices, with its metrics inside the compiled step.

python examples/ppo.py --devices 2 --out runs/ppo
tensorboard --logdir runs/ppo
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import ppo_agent
from ppo_agent import NUM_ENVS, ROLLOUT_STEPS, UPDATES, Agent

import jaxmetrics as jm

REPORT_EVERY = 4  # updates

State = tuple[Agent, jm.Episodes, jm.Metrics]


def start(seed: jax.Array, num_envs: int) -> State:
    """What one device begins with."""
    agent = ppo_agent.init(seed, "device", num_envs)
    episodes = jm.Episodes(len(agent.obs), autoreset="same_step")
    metrics = jm.Metrics(
        {
            # Return, length and more, over the episodes of all devices since the last report.
            "episode": episodes.metrics(),
            "loss": {"policy": jm.Mean(), "value": jm.Mean()},
            "entropy": jm.Mean(),
            # Gradients are averaged over the devices, so all of them see the same norm.
            "grad_norm": jm.Replicated(jm.Mean()),
        }
    )
    return agent, episodes, metrics


def train_step(state: State) -> State:
    """One PPO update on one device. The metrics add no collective and no call to the host."""
    agent, episodes, metrics = state
    agent, rollout, stats = ppo_agent.update(agent, axis_name="device")
    episodes, finished = episodes.rollout(
        rollout.reward, rollout.terminated, truncated=rollout.truncated
    )
    metrics = metrics.extend({"episode": finished}).extend(stats)
    return agent, episodes, metrics


def train(
    step: Callable[[State], State], state: State, reporter: jm.Reporter, updates: int
) -> State:
    """The training loop. `report` returns at once, and the writers work in the background."""
    for update in range(1, updates + 1):
        agent, episodes, metrics = step(state)
        # Stay one update ahead. Simulated CPU devices can deadlock when dozens are queued.
        jax.block_until_ready(state)
        if update % REPORT_EVERY == 0 or update == updates:
            axes = ("device", "seed") if len(metrics.batch_shape) == 2 else ("device",)
            metrics = reporter.report(metrics, "episode/steps", axes=axes, rates=["episode/steps"])
        state = agent, episodes, metrics
    return state


def parallel(function: Callable[[Any], Any], seeds: int) -> Callable[[Any], Any]:
    """Maps a function over the devices and, if there are several, over the seeds on each."""
    return jax.pmap(jax.vmap(function) if seeds > 1 else function, axis_name="device")


def start_all(devices: int, seeds: int, num_envs: int = NUM_ENVS) -> State:
    """The first state of all devices and seeds."""
    numbers = np.tile(np.arange(seeds), (devices, 1))
    start_one = functools.partial(start, num_envs=num_envs)
    return parallel(start_one, seeds)(numbers if seeds > 1 else numbers[:, 0])


def make_writers(out: Path, updates: int) -> list[jm.Writer]:
    return [
        jm.writers.Console(total=updates * ROLLOUT_STEPS * NUM_ENVS),
        jm.writers.Jsonl(out),
        jm.writers.TensorBoard(out),
    ]


def require_same_seeds(out: Path, folders: set[Path]) -> None:
    """Stops if `out` has logs outside `folders`, which would pass for part of the new run."""
    logs = [*out.glob("metrics.jsonl"), *out.glob("*/metrics.jsonl")]
    if others := {log.parent for log in logs} - folders:
        sys.exit(f"{min(others)} holds a run that this one would not replace. Use another --out.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains PPO on CartPole under pmap.")
    parser.add_argument(
        "--devices",
        type=int,
        choices=[n for n in range(1, NUM_ENVS + 1) if NUM_ENVS % n == 0],
        help="default: every accelerator, or else 2 simulated CPU devices",
    )
    parser.add_argument("--seeds", type=int, default=1, help="runs to train at once (default: 1)")
    parser.add_argument("--updates", type=int, default=UPDATES, help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="default: runs/ppo, or runs/ppo_<N>_seeds")
    args = parser.parse_args()
    seeds, updates = args.seeds, args.updates
    if min(seeds, updates) < 1:
        parser.error("--seeds and --updates must be at least 1")
    out = args.out or Path("runs/ppo" if seeds == 1 else f"runs/ppo_{seeds}_seeds")
    require_same_seeds(out, {out / f"seed_{n}" for n in range(seeds)} if seeds > 1 else {out})

    jax.config.update("jax_num_cpu_devices", args.devices or 2)  # an accelerator still comes first
    available = jax.local_device_count()
    devices = args.devices or int(np.gcd(available, NUM_ENVS))
    if devices > available:
        parser.error(f"there are only {available} devices; set JAX_PLATFORMS=cpu to simulate more")
    print(f"Compiling PPO for {devices} {jax.default_backend()} device(s)...", flush=True)

    with jm.Reporter(make_writers(out, updates)) as reporter:
        train(parallel(train_step, seeds), start_all(devices, seeds), reporter, updates)

    keys = ["episode/return", "episode/length", "loss", "entropy", "grad_norm"]
    jm.plot_runs(out, keys=keys, out=out / "curves.png")
    print(f"Saved {out / 'curves.png'}. For all curves, run: tensorboard --logdir {out}")


if __name__ == "__main__":
    main()
