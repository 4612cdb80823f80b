"""PPO over several seeds as one compiled call, which logs while it runs.

python examples/ppo_in_one_jit.py --seeds 4 --out runs/ppo_in_one_jit
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ppo_agent
from ppo import REPORT_EVERY, State, make_writers, require_same_seeds
from ppo_agent import LEARNING_RATE, NUM_ENVS, UPDATES

import jaxmetrics as jm


def train(
    seed: jax.Array,
    reporter: jm.Reporter,
    updates: int,
    *,
    config: dict[str, Any] | None = None,
    learning_rate: float | jax.Array = LEARNING_RATE,
    num_envs: int = NUM_ENVS,
) -> State:
    """One seed's whole training. In a sweep, `config` tells it from the other runs."""
    episodes = jm.Episodes(num_envs, autoreset="same_step")
    metrics = jm.Metrics(
        {
            "episode": episodes.metrics(),
            "loss": {"policy": jm.Mean(), "value": jm.Mean()},
            "entropy": jm.Mean(),
            "grad_norm": jm.Mean(),
        }
    )

    def train_step(state: State, _: None) -> tuple[State, None]:
        agent, episodes, metrics = state
        agent, rollout, stats = ppo_agent.update(agent, learning_rate=learning_rate)
        episodes, finished = episodes.rollout(
            rollout.reward, rollout.terminated, truncated=rollout.truncated
        )
        return (agent, episodes, metrics.extend({"episode": finished}).extend(stats)), None

    def train_and_report(state: State, _: None, length: int = REPORT_EVERY) -> tuple[State, None]:
        # The inner loop never waits for the host. Each seed of the `vmap` is a run of its own.
        agent, episodes, metrics = jax.lax.scan(train_step, state, length=length)[0]
        metrics = reporter.stream(metrics, "episode/steps", rates=["episode/steps"], config=config)
        return (agent, episodes, metrics), None

    state = ppo_agent.init(seed, num_envs=num_envs), episodes, metrics
    reports, rest = divmod(updates, REPORT_EVERY)
    state = jax.lax.scan(train_and_report, state, length=reports)[0]
    return train_and_report(state, None, rest)[0] if rest else state


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains PPO on CartPole inside one jit.")
    parser.add_argument("--seeds", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--updates", type=int, default=UPDATES, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="runs/ppo_in_one_jit")
    args = parser.parse_args()
    if min(args.seeds, args.updates) < 1:
        parser.error("--seeds and --updates must be at least 1")
    require_same_seeds(args.out, {args.out / f"seed_{n}" for n in range(args.seeds)})

    print(f"Compiling PPO for {args.seeds} seed(s)...", flush=True)
    with jm.Reporter(make_writers(args.out, args.updates)) as reporter:
        train_all = jax.jit(jax.vmap(lambda seed: train(seed, reporter, args.updates)))
        train_all(jnp.arange(args.seeds))

    print(jm.read_status(args.out, keys=["episode/return"])["episode/return"].round(1).to_string())
    jm.plot_runs(args.out, keys=["episode/return", "loss"], out=args.out / "curves.png")
    print(f"Saved {args.out / 'curves.png'}")


if __name__ == "__main__":
    main()
