import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmetrics as jm

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.end_to_end
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
def test_the_code_of_a_page_runs(page):
    """The blocks hold assertions of their own."""
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / path if path else page
            assert target.exists(), f"{name(page)} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                slugs = [
                    re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
                ]
                assert anchor in slugs, f"{name(page)} links to {path}#{anchor}"


@pytest.mark.end_to_end
def test_docstring_examples():
    # Only these are imported, since the file for nnx does not import on every JAX.
    files = [x for x in (ROOT / "jaxmetrics").rglob("*.py") if ">>>" in x.read_text("utf-8")]
    paths = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    names = [path.removesuffix(".__init__") for path in paths]
    known = {"jm": jm, "jax": jax, "jnp": jnp, "np": np}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=known) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(r.attempted for r in results)
