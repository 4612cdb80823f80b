"""Unbiased evaluation with `limit`, beside the usual biased figure.

Stopping at the first N episodes to finish favours short ones, since an environment that fails early
gets to report again. `limit=1` waits for one episode from each of N environments instead.

python examples/evaluation.py
"""

import argparse
from typing import Any

import gymnax
import jax

import jaxmetrics as jm


def evaluate(num_envs: int, key: jax.Array) -> jm.Metrics:
    """Plays CartPole at random, and scores the same steps in both ways."""
    env, _ = gymnax.make("CartPole-v1")
    limited = jm.Episodes(num_envs, autoreset="same_step", limit=1)
    unlimited = jm.Episodes(num_envs, autoreset="same_step")
    metrics = jm.Metrics({"unbiased": limited.metrics(), "biased": unlimited.metrics()})

    def step(carry: Any) -> Any:
        limited, unlimited, metrics, state, key = carry
        key, action_key, env_key = jax.random.split(key, 3)
        action = jax.random.randint(action_key, num_envs, 0, env.num_actions)
        keys = jax.random.split(env_key, num_envs)
        _, state, reward, terminated, truncated, _ = jax.vmap(env.step)(keys, state, action)

        limited, one_each = limited.step(reward, terminated, truncated=truncated)
        unlimited, every = unlimited.step(reward, terminated, truncated=truncated)
        needs_more = metrics.compute()["biased"]["count"] < num_envs
        metrics = metrics.update({"unbiased": one_each, "biased": jm.Masked(every, needs_more)})
        return limited, unlimited, metrics, state, key

    key, reset_key = jax.random.split(key)
    _, state = jax.vmap(env.reset)(jax.random.split(reset_key, num_envs))
    start = limited, unlimited, metrics, state, key
    return jax.lax.while_loop(lambda carry: ~carry[0].complete, step, start)[2]


def main(argv: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=4096)
    args = parser.parse_args(argv)

    results = jm.summarize(jax.jit(evaluate, static_argnums=0)(args.episodes, jax.random.key(0)))
    for name, method in [("unbiased", "one from each environment"), ("biased", "first to finish")]:
        mean, count = results[name]["return"], results[name]["count"]
        print(f"{name:>8}: mean return {mean:.1f} over {count} episodes ({method})")
    return results


if __name__ == "__main__":
    main()
