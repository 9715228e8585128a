"""Sphinx builds the manual from the project's root, so that links to the README work there too."""

# Autodoc edits pydantic's annotations, after which no further model class could be defined.
import avalanche_sd.experiments.running.trained  # noqa: F401

project = "avalanche-sd"
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*", "build", "runs"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True

html_title = project
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
