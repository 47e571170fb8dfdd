"""Sphinx's settings."""

import jaxreg

project = "jaxreg"
release = jaxreg.__version__
extensions = ["myst_parser"]

myst_heading_anchors = 4  # The anchors that the same Markdown has in a repository.
default_role = "literal"  # A docstring's single backticks are code.
highlight_language = "none"
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"jaxreg {release}"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
