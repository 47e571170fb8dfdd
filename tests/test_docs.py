"""Runs every Python snippet and docstring example, and parses every jaxreg command of the docs."""

import doctest
import importlib
import pkgutil
import re
import shlex

import pytest

import jaxreg
from jaxreg.cli._console import parse
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), names)
    assert "jax" in names or "jaxreg" in names


def test_commands_parse():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"\bjaxreg (train|evaluate|compare|explain)\b(.*)", text)
    assert len(commands) > 10
    for name, flags in commands:
        schema = importlib.import_module(f"jaxreg.cli._{name}").Flags
        assert isinstance(parse(schema, name, shlex.split(flags, comments=True)), schema)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                assert anchor in anchors(target), (page.name, anchor)


def test_docstring_examples():
    names = [
        info.name
        for info in pkgutil.walk_packages(jaxreg.__path__, "jaxreg.")
        if info.name not in ("jaxreg.__main__", "jaxreg._kernels._native")
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10 and not any(
        result.failed for result in results
    )
