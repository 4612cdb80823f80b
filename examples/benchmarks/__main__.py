"""Runs the benchmarks on JAX's default back end, and prints their tables as Markdown.

pip install ".[benchmarks]"
python examples/benchmarks [SECTION ...]

On a GPU or TPU, the sections that measure large values use the sizes of a real model. The name
`accelerator` stands for those sections.
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
from pathlib import Path

ACCELERATOR = ["bins", "groups", "task_metrics", "rollouts", "training", "language_model_step"]
SECTIONS = [
    *["many_keys", "large_values", *ACCELERATOR, "programs", "thresholds", "taps", "instrumenting"],
    *["host_logger", "many_records", "latency", "scaling", "accuracy", "reading", "event_files"],
    *["comparing", "intervals", "plotting", "watching", "diagnosis"],
]
PACKAGES = ["jax", "flax", "clu", "google-metrax", "ray", "gymnax"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures jaxmetrics beside its peers.")
    names = f"accelerator, or any of {', '.join(SECTIONS)}; default: all"
    parser.add_argument("sections", nargs="*", help=names)
    given = parser.parse_args().sections or SECTIONS
    sections = [x for name in given for x in (ACCELERATOR if name == "accelerator" else [name])]
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {SECTIONS}")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"{machine}, {versions}", flush=True)
    here = Path(__file__).parent
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [here, here.parent])),
        "COLUMNS": "200",
    }
    for section in sections:  # a process each, since some choose their own number of devices
        command = [sys.executable, "-c", f"import {section}; {section}.main()"]
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
