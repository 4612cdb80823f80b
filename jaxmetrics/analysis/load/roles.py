"""Guesses from the words in a key's name what it measures, and whether lower is better."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*")


def words_in(text: str) -> set[str]:
    """The lower-case words of a key such as `rollout/EpRewMean`."""
    return {word.lower() for word in _WORD.findall(text)}


_GOALS = words_in(
    "return returns ret reward rewards rew score success win accuracy acc top1 f1 auc"
)
_LOSSES = words_in("loss losses perplexity ppl error err mse rmse mae nll xent ce bpb bpc wer cer")
# With one of these, a key is a detail of a goal or a loss, such as `return/std` or `loss_scale`.
_DETAILS = words_in("count sum var std min max nonzero nonfinite dropped per scale coef grad grads")
_DETAILS |= words_in("rms zeros param params update")
_TIMINGS = words_in("second seconds time fps sps")

# Beside losses, these are better when lower.
_COSTS = words_in("errors cost regret kl divergence distance fid ece brier latency seconds time")
_COST_PHRASES = re.compile(r"loss\b|cross.?entropy|neg(ative)?.?log|bits.?per", re.IGNORECASE)
_GAINS = re.compile(r"explained|likelihood|\b[fs]ps\b|per.?s(ec(ond)?s?)?\b", re.IGNORECASE)

GOAL, LOSS, OTHER, TIMING = range(4)


def role_of(key: str) -> int:
    """`GOAL`, `LOSS`, `OTHER` or `TIMING`, which sort in that order."""
    words = words_in(key)
    if words & _TIMINGS:
        return TIMING
    if words & _DETAILS or "/output/" in key:  # a model's head may be called `score`
        return OTHER
    return LOSS if words & _LOSSES else GOAL if words & _GOALS else OTHER


def is_lower_better(key: str, lower_is_better: bool | None = None) -> bool:
    """What the user said, or else what the key's name says. Higher, if neither says anything.

    The last part that tells decides, so `loss/max` is a loss, and `losses/accuracy` is none.
    """
    if lower_is_better is not None:
        if lower_is_better not in (True, False):
            raise ValueError(f"lower_is_better is a bool or None, but got {lower_is_better!r}.")
        return bool(lower_is_better)
    for part in reversed(key.split("/")):
        words = words_in(part)
        if words & _LOSSES or _COST_PHRASES.search(part):
            return True
        if _GAINS.search(part) or words & (_GOALS - {"score"}):  # as in `fid_score`
            return False
        if words & _COSTS:
            return True
    return False


def direction_text(quantity: str, lower_is_better: bool) -> str:
    """How a table or a picture says which direction it took."""
    return f"{quantity}: {'lower' if lower_is_better else 'higher'} is better"
