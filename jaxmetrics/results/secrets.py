"""Takes secrets out of configs and texts, since logs are shared, uploaded and kept for years.

A config's entries name its run's folder. So what is replaced must follow from the config alone, and
an ordinary setting such as `eos_token` must stay, or two different runs would become one.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "REDACTED"  # needs no escaping in a folder's name or a URL

_SERVICES = "wandb|comet|neptune|mlflow|databricks|openai|anthropic|aws|azure|github|slack|kaggle"
# A bare `token` is also a model's setting, as in `token="cls"` or `token="<|endoftext|>"`.
_PLAIN_TOKEN = r"[<\[{]|\w{0,5}(?![^\s,;'\")])"
_NO_PLAIN_TOKEN = rf"(?!['\"]?\ ?(?:[=:]|%3D)\ ?+['\"]?+(?:{_PLAIN_TOKEN}))"
_NAME = rf"""(?:
    pass(?:word|wd|phrase)s? | (?:db|smtp|mysql)[_./-]?(?:pass|pwd) | secrets? | credentials?
    | authorization | (?<![a-z0-9_-])token{_NO_PLAIN_TOKEN}
    | (?:api|access|secret|private|account|{_SERVICES})[_./ -]?keys?(?:[_-]?id)?
    | (?:api|access|auth|bearer|refresh|session|secret|security|hub|hf|huggingface|{_SERVICES})
      [_./ -]?token
)"""
_FLAGS = re.IGNORECASE | re.VERBOSE
_SECRET_NAME = re.compile(rf"{_NAME}/\Z|(?:secrets|credentials|passwords|api.?keys)/", _FLAGS)
# Any other token, such as `bot_token`, is a secret if it looks random and not like a word.
_RANDOM = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[\w.~+/=:-]{20,}")
# In each of these, the group `secret` is replaced. A folder's name has `://` percent-encoded, and
# may be cut short before a digest.
_IN_TEXT = [
    re.compile(pattern, _FLAGS)
    for pattern in (
        r"://[^\s/:]{0,256}:(?![0-9]+/)(?P<secret>[^\s/]{1,2048}|[^\s@]{1,256})@",
        r"https?://(?P<secret>[\w-]{20,2048})@",
        r"%3A%2F%2F[^\s/,]{0,256}?%3A(?P<secret>[^\s/,]{1,256})(?:@|~[0-9a-f]{10})",
        r"[?&](?:key|sig|[\w-]{0,16}signature)=(?P<secret>[^\s&'\"]+)",
        r"\b(?:authorization\W{1,4}\w+|bearer)\ (?P<secret>[\w.~+/=-]{8,})",
        rf"{_NAME}['\"]?\ ?[=:]\ ?b?(?P<quote>['\"])(?P<secret>.{{1,8192}}?)(?P=quote)",
        rf"(?:{_NAME}(?:\ ?=\ ?|:\ ?|%3D)|(?<!-)--[\w-]{{0,40}}{_NAME}\ |--token[\ =])"
        r"(?!(?:none|true|false)\b|b?['\"]|-)(?P<secret>[^\s,;&'\")}]+)",
        r"\b(?P<secret>(?:hf|gh[pousr])_[a-z0-9]{30,}|sk-(?=[\w-]{0,99}[a-z0-9]{14})[\w-]{32,})",
    )
]
_SHORTEST_REMEMBERED = 6  # a shorter text would also match parts of ordinary words

_remembered: set[str] = set()


def without_secrets(value: Any, name: str = "") -> Any:
    """A text, or a config of dicts and lists, with each secret replaced by `REDACTED`.

    >>> from jaxmetrics.results.secrets import without_secrets
    >>> without_secrets({"hf_token": "abc", "eos_token": "</s>", "db": "mysql://me:abc@host"})
    {'hf_token': 'REDACTED', 'eos_token': '</s>', 'db': 'mysql://me:REDACTED@host'}

    Args:
        value: Numbers, bools and None always stay, as `max_tokens=100` should.
        name: The key that the value has in its config.
    """
    if isinstance(value, str):
        return _text(value, name)
    if isinstance(value, Mapping):
        return {key: without_secrets(item, f"{name}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        # In a command line, a flag names the item after it.
        flags = [
            "",
            *(x.lstrip("-") if isinstance(x, str) and x[:2] == "--" else "" for x in value),
        ]
        items = [
            without_secrets(x, f"{name}/{flag}") for x, flag in zip(value, flags, strict=False)
        ]
        return items if isinstance(value, list) else tuple(items)
    return value


def message_of(error: BaseException) -> str:
    """An exception's text with no secret, not even one that it quotes bare from a config."""
    message = without_secrets(str(error))
    for secret in sorted(_remembered, key=len, reverse=True):
        message = message.replace(secret, REDACTED)
    return message


@functools.lru_cache(maxsize=4096)
def _text(text: str, name: str) -> str:
    name = name.rstrip("/").lower()
    is_token = name.endswith("token") and _RANDOM.fullmatch(text)
    is_setting = name.rpartition("/")[2] == "token" and re.match(_PLAIN_TOKEN, text)
    if text and (is_token or _SECRET_NAME.search(f"{name}/")) and not is_setting:
        return _replaced(text)
    for pattern in _IN_TEXT:
        text = pattern.sub(_replaced_in, text)
    return text


def _replaced_in(match: re.Match[str]) -> str:
    start, end = (place - match.start() for place in match.span("secret"))
    return match[0][:start] + _replaced(match["secret"]) + match[0][end:]


def _replaced(secret: str) -> str:
    if len(secret) >= _SHORTEST_REMEMBERED:
        _remembered.add(secret)
    return REDACTED
