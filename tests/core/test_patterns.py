import pytest

from jaxmetrics.core.patterns import matches, selects


@pytest.mark.parametrize(
    ("key", "pattern", "is_match", "is_selected"),
    [
        ("h/3/mlp", "h/*/mlp", True, True),
        ("h/3/mlp/output", "h/*/mlp", False, True),
        ("h/3", "h/*/mlp", False, False),
        ("h/3/4/mlp", "h/*/mlp", False, False),
        ("Dense_11", "Dense_*", True, True),
        ("h/3/4/mlp", "**/mlp", True, True),
        ("mlp", "**/mlp", True, True),
        ("xmlp", "**/mlp", False, False),
        ("h", "h/**", True, True),
        ("", "**", True, True),
        ("", "*", False, False),
        ("a*b/[0]", "a*b/[0]", True, True),
        ("a/**", "a/**", True, True),
        ("axb", "a.b", False, False),
        ("loss_total", "loss", False, False),
    ],
)
def test_patterns(key, pattern, is_match, is_selected):
    assert (matches(key, pattern), selects(key, pattern)) == (is_match, is_selected)
