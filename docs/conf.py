"""Sphinx settings. From the repository's root: sphinx-build -W docs build/docs"""

import re
from typing import Any

project = "jaxmetrics"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]

html_theme = "furo"
html_title = project
html_show_copyright = False

myst_heading_anchors = 3  # so that links to headings work here as they do in the repository
default_role = "code"

autodoc_default_options = {"members": True, "exclude-members": "replace"}  # flax adds `replace`
autodoc_inherit_docstrings = False  # or every metric would repeat the protocol
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # they name private aliases, and the text says what each argument takes
napoleon_use_ivar = True


def hide_private_arguments(*event: Any) -> tuple[str | None, str | None]:
    """`Metrics` and `Episodes` take their own fields last, as flax's dataclasses must."""
    signature, returns = event[-2:]
    return signature and re.sub(r"(, \*)?, _\w+=.*", ")", signature), returns


def setup(app: Any) -> None:
    app.connect("autodoc-process-signature", hide_private_arguments)
