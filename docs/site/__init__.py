"""Builds the manual as a web site. In a clone, run `python -m docs.site`."""
