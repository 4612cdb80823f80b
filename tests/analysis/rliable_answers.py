"""Records what rliable gives for a few score matrices, in `tests/data/reference/rliable.json`.

rliable does not import beside pandas 3, so the tests read its answers from that file. To renew it:

pip install rliable "pandas<3" && python tests/analysis/rliable_answers.py
"""

import importlib.metadata
import json
from pathlib import Path

import numpy as np

ANSWERS = Path(__file__).parents[1] / "data/reference/rliable.json"
THRESHOLDS = [0.255, 0.755, 1.505]


def answers_for(scores):
    from rliable import library, metrics

    iqm, interval = library.get_interval_estimates(
        scores, lambda x: np.array([metrics.aggregate_iqm(x)]), reps=50_000
    )
    profile, band = library.create_performance_profile(scores, THRESHOLDS, reps=5000)
    return {
        name: {
            "scores": matrix.tolist(),
            "iqm": iqm[name].item(),
            "interval": interval[name].ravel().tolist(),
            "mean": metrics.aggregate_mean(matrix),
            "median": metrics.aggregate_median(matrix),
            "p_better": metrics.probability_of_improvement(matrix, scores["a"]),
            "profile": profile[name].tolist(),
            "profile_interval": band[name].tolist(),
        }
        for name, matrix in scores.items()
    }


if __name__ == "__main__":
    np.random.seed(0)
    cases = []
    for seeds, tasks in [(3, 5), (5, 7), (10, 26)]:
        difficulty = np.random.normal(0, 0.7, tasks)
        shape = 2, seeds, tasks
        a, b = np.random.lognormal(np.add(difficulty, [[[-0.4]], [[-0.1]]]), 0.5, shape).round(2)
        cases.append(answers_for({"a": a, "b": b}))
    source = f"rliable {importlib.metadata.version('rliable')}; scores are [seed, task]"
    lines = ",\n".join(map(json.dumps, cases))
    ANSWERS.write_text(f'{{"format": "{source}", "cases": [\n{lines}\n]}}\n')
