"""Telling a URL from a local path."""

import os
import re


def url_scheme(path: str | os.PathLike[str]) -> str | None:
    """`"gs"` for `gs://bucket`, and for the `gs:/bucket` that `pathlib` makes of it."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):/", os.fspath(path))
    return match[1] if match else None
