"""PPO over several seeds as one compiled call, which logs while it runs.

python examples/ppo_in_one_jit.py --seeds 4 --out runs/ppo_in_one_jit
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import ppo_agent
from ppo import REPORT_EVERY, State, make_writers, require_same_seeds
from ppo_agent import NUM_ENVS, UPDATES

import jaxmetrics as jm


def train(seed: jax.Array, reporter: jm.Reporter, updates: int) -> State:
    """One seed's whole training."""
    episodes = jm.Episodes(NUM_ENVS, autoreset="same_step")
    metrics = jm.Metrics(
        {
            "episode": episodes.metrics(jm.Window(100)),
            "loss": {"policy": jm.Mean(), "value": jm.Mean()},
            "entropy": jm.Mean(),
            "grad_norm": jm.Mean(),
        }
    )

    def train_step(state: State, update: jax.Array) -> tuple[State, None]:
        agent, episodes, metrics = state
        agent, rollout, stats = ppo_agent.update(agent)
        episodes, finished = episodes.rollout(
            rollout.reward, rollout.terminated, truncated=rollout.truncated
        )
        metrics = metrics.extend({"episode": finished}).extend(stats)
        # The host is called only where `when` holds. Each seed of the `vmap` is a run of its own.
        due = (update % REPORT_EVERY == 0) | (update == updates)
        metrics = reporter.stream(metrics, "episode/steps", when=due, rates=["episode/steps"])
        return (agent, episodes, metrics), None

    state = ppo_agent.init(seed), episodes, metrics
    return jax.lax.scan(train_step, state, jnp.arange(1, updates + 1))[0]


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
        _, _, metrics = train_all(jnp.arange(args.seeds))

    # The seed axis is never merged implicitly, and a window outlives each report's reset.
    print("Final return of each seed:", jm.summarize(metrics)["episode"]["return"].round(1))
    jm.plot_runs(args.out, keys=["episode/return", "loss"], out=args.out / "curves.png")
    print(f"Saved {args.out / 'curves.png'}")


if __name__ == "__main__":
    main()
