import pytest

from jaxmetrics.analysis.load.roles import OTHER, is_lower_better, role_of

LOWER = """loss val_loss trainLoss logloss loss/mean loss/max losses/value_loss reward_loss eval/ppl
    perplexity top1_error test/WER nll cross_entropy negative_log_likelihood bits_per_byte fid_score
    approx_kl regret episode/cost step_time seconds_per_step eval/perplexity/bits_per_token"""
HIGHER = """return episode/return/mean rollout/EpRewMean accuracy losses/accuracy F1 bleu score
    losses/explained_variance log_likelihood time/steps_per_second time/fps episode/length"""


@pytest.mark.parametrize(
    ("keys", "is_lower"), [(LOWER, True), (HIGHER, False)], ids=["low", "high"]
)
def test_direction_of_usual_keys(keys, is_lower):
    assert [key for key in keys.split() if is_lower_better(key) != is_lower] == []


def test_a_module_that_is_named_like_a_goal_is_none():
    keys = ["model/score/output/mean", "model/score/output_grad/rms", "optimizer/param_norm/score"]
    assert set(map(role_of, keys)) == {OTHER}
