import importlib
import json
from pathlib import Path

import pytest

import jaxmetrics as jm

TEXT = (
    "The city council met on Tuesday night to talk about the new school. Most of the people who "
    "came to the meeting said that they were in favor of the plan, but some of them were worried "
    "about how much it would cost."
)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("fine_tune")


@pytest.mark.end_to_end
def test_a_pretrained_model_learns_and_shows_its_large_activations(example, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "run"
    text.write_text(TEXT, "utf-8-sig")
    example.main(f"--steps 3 --batch 1 --length 40 --text {text} --out {out}".split())

    first, last = jm.read_runs(out).to_dict("records")
    assert 2 < first["loss"] < 3.5  # an untrained model's is 10.8
    assert last["loss"] < first["loss"] - 0.2
    largest = [first[f"model/h/output/max_abs/{layer}"] for layer in range(6)]
    assert min(largest[2:5]) > 1000 > largest[0]
    assert first["model/wte/attend/output/rms"] > 10 > 1 > first["model/wte/output/rms"]
    for key in ("model/h/mlp/c_fc/output_grad/rms", "optimizer/grad_norm/params/h"):
        assert all(first[f"{key}/{layer}"] > 0 for layer in range(6))


@pytest.mark.end_to_end
def test_another_architecture_is_refused(example, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(SystemExit, match="model_type='bert'"):
        example.main(["--model", str(tmp_path)])
