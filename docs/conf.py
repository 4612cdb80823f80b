"""Sphinx settings. From the repository's root: sphinx-build -W docs build/docs"""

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
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # they name private aliases, and the text says what each argument takes
napoleon_use_ivar = True
