"""Live curves for each seed from rejax's PPO, a trainer that knows nothing of jaxmetrics.

python examples/rejax_ppo.py --seeds 4 --out runs/rejax_ppo
"""

import argparse
from pathlib import Path
from typing import Any

import gymnax
import jax
import rejax
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from rejax.evaluate import evaluate

import jaxmetrics as jm

NUM_ENVS = 64
REPORT_EVERY = 8192  # environment steps
EVALUATION_EPISODES = 32


def train(key: jax.Array, reporter: jm.Reporter, steps: int) -> None:
    """One seed's whole training."""
    cartpole, params = gymnax.make("CartPole-v1")
    env = jm.episodes.Tracked(LegacyStepAPIWrapper(cartpole), key="train")  # rejax wants one `done`

    def evaluate_and_report(ppo: rejax.PPO, state: Any, key: jax.Array) -> None:
        # On the unwrapped environment, so that these episodes stay out of the training curves.
        _, returns = evaluate(ppo.make_act(state), key, env.unwrapped, params, EVALUATION_EPISODES)
        jm.tap("eval/return", returns)
        reporter.stream_taps(state.global_step)

    ppo = rejax.PPO.create(
        env=env, env_params=params, num_envs=NUM_ENVS, total_timesteps=steps, eval_freq=REPORT_EVERY
    ).replace(eval_callback=evaluate_and_report, skip_initial_evaluation=True)

    # rejax makes its optimizer itself, but a watched one has the same state and can take its place.
    state = ppo.init_state(key)
    actor = state.actor_ts.replace(tx=jm.watch(state.actor_ts.tx, key="actor"))
    ppo.train(train_state=state.replace(actor_ts=actor))


def main() -> None:
    parser = argparse.ArgumentParser(description="Logs rejax's PPO on CartPole as it trains.")
    parser.add_argument("--seeds", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=16 * REPORT_EVERY, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="runs/rejax_ppo")
    args = parser.parse_args()
    if min(args.seeds, args.steps) < 1:
        parser.error("--seeds and --steps must be at least 1")

    print(f"Compiling PPO for {args.seeds} seed(s)...", flush=True)
    shown = ["train/return", "eval/return", "actor/grad_norm"]
    with jm.Reporter([jm.writers.Console(keys=shown[:2]), jm.writers.Jsonl(args.out)]) as reporter:
        one_seed = jm.collect(lambda key: train(key, reporter, args.steps))
        keys = jax.random.split(jax.random.key(0), args.seeds)
        jax.jit(jax.vmap(one_seed, in_axes=(None, 0)))(jm.Metrics(), keys)

    jm.plot_runs(args.out, keys=shown, out=args.out / "curves.png")
    print(f"Saved {args.out / 'curves.png'}")


if __name__ == "__main__":
    main()
