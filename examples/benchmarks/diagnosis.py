"""How often `diagnose` finds a planted fault, how often it cries wolf, and how long it takes."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from diagnosis_runs import FAULTS, HEALTHY, Fault, is_held_out
from diagnosis_training import FAULT_STEP
from plotting import LAYERS, REPORTS, TAPPED_KEYS, write_deep_run
from timing import duration, ratio, seconds, show

import jaxmetrics as jm

MOST_REPORTS_LATE = 10


def log_of(root: Path, name: str, run: object) -> Path:
    """Trains the run, unless its log is there already."""
    name = next((known for known, healthy in HEALTHY.items() if healthy == run), name)
    if not (root / name).exists():
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            run.log_to(Path(scratch, "log"))
            Path(scratch, "log").rename(root / name)
    return root / name


def visible_from(root: Path, name: str, fault: Fault) -> tuple[np.ndarray, int | None]:
    """The steps of the reports, and the first at which the fault is visible."""
    twin = f"{fault.twin.model}, seed {fault.twin.seed}, {fault.twin.steps} steps"
    logs = log_of(root, name, fault), log_of(root, twin, fault.twin)
    broken, healthy = (jm.read_runs(log).set_index("step")[fault.curve] for log in logs)
    factors = (1 - broken) / (1 - healthy) if "zeros" in fault.curve else broken / healthy
    least = 2 if fault.curve == "loss" else 4
    steps = factors.index[(factors >= least) | (factors <= 1 / least)]
    return factors.index.to_numpy(), int(steps[0]) if len(steps) else None


def judge_fault(root: Path, name: str) -> list[object]:
    """Only the first finding counts, since that is the one that `status` shows."""
    fault = FAULTS[name]
    steps, visible = visible_from(root, name, fault)
    findings = jm.diagnose(root / name)
    if findings.empty or visible is None:
        return [name, visible, "-", "-", len(findings), "missed"]
    first = findings.iloc[0]
    planted = min((each.steps[0] for each in fault.breaks.get("changes", ())), default=FAULT_STEP)
    late = int(steps.searchsorted(first.step) - steps.searchsorted(visible))
    layer = None if pd.isna(first.layer) else first.layer
    verdict = "found" if late <= MOST_REPORTS_LATE else "late"
    if fault.layer not in (None, layer):
        verdict = "wrong layer"
    if first.step <= planted or "nonfinite" in set(findings.kind):
        verdict = "false alarm" if first.step <= planted else "made a NaN"
    return [name, visible, late, first.text, len(findings), verdict]


def measure_findings(root: Path, held_out: bool) -> None:
    which = "held out" if held_out else "seen while the rules were made"
    rows = [judge_fault(root, name) for name in FAULTS if is_held_out(name) == held_out]
    header = ["Fault", "Visible at step", "Reports later", "First finding", "Findings", "Verdict"]
    show(f"Faults {which}", header, rows)
    rows = []
    for name in HEALTHY:
        if is_held_out(name) == held_out:
            findings = jm.diagnose(log_of(root, name, HEALTHY[name]))
            rows.append([name, len(findings), "".join(findings.text[:1])])
    show(f"Healthy runs {which}", ["Run", "Findings", "The first"], rows)


def measure_time(folder: Path) -> None:
    write_deep_run(folder, REPORTS)
    reading, diagnosing = [], []
    for _ in range(2):
        reading.append(seconds(lambda: len(jm.read_runs(folder))))
        diagnosing.append(seconds(lambda: len(jm.diagnose(folder))))
    title = f"Diagnosing {LAYERS} layers, {TAPPED_KEYS} tapped keys and {REPORTS:,} reports"
    row = [duration(reading), duration(diagnosing), f"{ratio(diagnosing, reading):.2f}"]
    show(title, ["read_runs", "diagnose", "Ratio"], [row])


def main(logs: str | None = None) -> None:
    """Given a folder, it keeps the logs there, and trains only the runs that it lacks."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(logs or scratch)
        root.mkdir(exist_ok=True)
        measure_findings(root, held_out=False)
        measure_findings(root, held_out=True)
        measure_time(Path(scratch, "deep"))


if __name__ == "__main__":
    main(*sys.argv[1:])
