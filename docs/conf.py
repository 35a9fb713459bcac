"""Sphinx configuration. Build with `sphinx-build -W --keep-going -q docs docs/_build`."""

from xlvin.version import __version__

project = "xlvin"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
default_role = "code"  # docstrings put identifiers in single backticks
myst_heading_anchors = 3  # the same anchors as on GitHub
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
html_theme = "furo"
html_show_copyright = False
