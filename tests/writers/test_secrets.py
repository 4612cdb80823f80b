"""No secret reaches a file, a folder's name, a tracker, a message or the page."""

import pickle
import shutil
import warnings
from pathlib import Path

import pytest

import jaxmetrics as jm
from jaxmetrics.results.secrets import REDACTED, without_secrets
from jaxmetrics.runs.configs import read_config
from jaxmetrics.runs.outcomes import read_outcome

SAMPLE = Path(__file__).parents[1] / "data/formats/run-named-with-secret"
SECRET = "s3cr3tXYZ"
NAMES = """api_key apiKey APIKEY OPENAI_API_KEY wandb/key wandb_key hf_token HF_TOKEN hub_token
token model/token use_auth_token push_to_hub_token access_token github_token password db/password
db_pass passwd client_secret secret_key aws_secret_access_key aws_access_key_id private_key
credentials credentials/user api_keys/gemini headers/Authorization x-api-key"""
ORDINARY = """eos_token pad_token bos_token image_token cls_token mask_token max_tokens tokenizer
tokenizer/name special_tokens token_type token/type key rng_key obs_key metric_key sort_keys
keyword monkey forward_pass passes secretary password_file api_key_env credentials_path author
access pwd api hub_model_id"""


def test_names_of_secrets_and_ordinary_ones():
    config = dict.fromkeys(NAMES.split() + ORDINARY.split(), SECRET)
    assert without_secrets(config) == config | dict.fromkeys(NAMES.split(), REDACTED)


@pytest.mark.parametrize(
    "value",
    [
        {"use_auth_token": True, "hf_token": None, "api_key": "", "token": 3},
        {"eos_token": "<|reserved_special_token_250|>", "think_token": "begin_of_the_reasoning"},
        "https://host:8080/users/me@example.org s3://bucket/a:b git@github.com:me/repo.git",
        "ssh://git@host/repo Tokenizer(eos_token='</s>', max_tokens=3, token=None)",
        "runs/ppo,eos_token=end,url=http%3A%2F%2Fhost%3A80,seed=0",
        ["--max_tokens", "100", "--eos_token", "end"],
        {"token": "cls", "pool": {"token": "mean"}, "stop": {"token": "<|endoftext|>"}},
        "token=cls,seed=1 Pool(token='first') Predict the next token: {text}. Bad token: '<'",
        "sk-resnet50-imagenet-baseline-seed-1 abfss://imagenet-validation-shards@corp.net/a",
    ],
)
def test_ordinary_values_stay(value):
    assert without_secrets(value) == value


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:{}@host:5432/db",
        "redis://:{}@host",
        "Could not reach 'https://me@corp:{}@host/x'.",
        "https://host/x?a=1&token={}&b=2",
        "https://host/x?X-Amz-Signature={}",
        "Client(api_key='{}', retries=3)",
        '{{"password": "{}", "user": "me"}}',
        "Server=x;Password={};",
        "train.py --hf_token {} --lr 1",
        "train.py --token={}",
        "Authorization: Bearer {}",
        "Hub(token='{}')",
        "token: {}",
        "runs/api_key={},seed=0",
        "db=mysql%3A%2F%2Fme%3A{}@host,seed=0",
    ],
)
def test_secrets_inside_texts(text):
    cleaned = without_secrets(text.format(SECRET))
    assert SECRET not in cleaned
    assert cleaned.replace(f"{REDACTED} {REDACTED}", f"Bearer {REDACTED}") == text.format(REDACTED)
    assert without_secrets(cleaned) == cleaned


def test_secrets_known_by_their_looks_or_their_flag():
    token = "hf_" + "a1B2" * 9
    config = {"note": f"use {token}", "bot_token": "12345:AAbb" * 3, "argv": ["--api-key", SECRET]}
    expected = {"note": f"use {REDACTED}", "bot_token": REDACTED, "argv": ["--api-key", REDACTED]}
    assert without_secrets(config) == expected
    assert without_secrets(f"sk-proj-{token} https://{'a1' * 20}@host").count(REDACTED) == 2
    assert without_secrets({"token": "xo--12-abcdef"}) == {"token": REDACTED}
    assert without_secrets("amqp://me:a/b@c@host").count("a/b") == 0


def test_no_secret_leaves_a_job(tmp_path, capsys):
    class Told(jm.writers.Memory):
        def set_error(self, kind, message):
            self.error = kind, message

    told = Told()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in (1, 2):
            files = [each(tmp_path) for each in (jm.writers.Jsonl, jm.writers.Csv)]
            writers = [*files, jm.writers.TensorBoard(tmp_path), jm.writers.Console(), told]
            config = {"hf_token": f"{SECRET}{step}", "db": f"db://me:{SECRET}{step}@x", "n": step}
            with pytest.raises(OSError), jm.Reporter(writers, config=config) as reporter:
                reporter.write({"loss": 1}, step, config={"api_key": f"{SECRET}{step}", "lr": 1})
                raise OSError(f"{SECRET}{step} was refused")
    (folder,) = tmp_path.iterdir()
    assert folder.name == f"api_key={REDACTED},lr=1"
    assert read_outcome(folder).error == told.error == ("OSError", f"{REDACTED} was refused")
    shown = str([each.message for each in caught]) + "".join(capsys.readouterr())
    assert "n was 1 and is 2" in shown
    left = [shown.encode(), pickle.dumps(told.records), *map(Path.read_bytes, folder.iterdir())]
    assert not any(SECRET.encode() in data for data in left)


def test_warning_of_a_writers_error_has_no_secret():
    class Unreachable(jm.writers.Memory):
        def write(self, record):
            raise OSError(f"No answer from https://me:{SECRET}@host")

    with pytest.warns(UserWarning) as caught, jm.Reporter([Unreachable()], on_error="warn") as each:
        each.write({"loss": 1}, 0)
    assert f"me:{REDACTED}@host" in str(caught[0].message)


def test_stored_run_with_a_secret_in_its_name_opens_and_resumes(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    (folder,) = tmp_path.iterdir()
    assert SECRET in folder.name
    assert SECRET not in repr(read_config(folder))

    def resume():
        with jm.Reporter([jm.writers.Jsonl(tmp_path, resume_step=1)]) as reporter:
            reporter.write({"loss": 5}, 2, config={"api_key": SECRET, "seed": 0})

    resume()
    assert list(tmp_path.iterdir()) == [folder]
    assert jm.read_run(folder)["loss"][1].tolist() == [1, 5]
    shutil.copytree(folder, tmp_path / "api_key=other,seed=0")
    with pytest.raises(ValueError, match="differ only in a secret"):
        resume()


@pytest.mark.slow
def test_page_and_status_show_a_stored_runs_problems_but_not_its_secrets(tmp_path):
    shutil.copytree(SAMPLE, runs := tmp_path / "runs")
    with pytest.raises(OSError), jm.Reporter([jm.writers.Jsonl(runs, resume_step=2)]):
        raise OSError(f"No answer from db://me:{SECRET}@host")
    with jm.Reporter([jm.writers.Jsonl(runs)], config={"hf_token": "other", "lr": 0.1}) as reporter:
        for step, loss in enumerate([1.0, float("nan")]):
            reporter.write({"loss": loss}, step, config={"api_key": SECRET, "seed": 1})
    for text in (jm.read_status(runs).to_csv(), jm.to_html(runs)):
        assert SECRET not in text
        assert "OSError: No answer from" in text
        assert "non-finite" in text
