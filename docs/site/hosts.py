"""Finds what a built site would load from another host. A link that a reader follows is no load."""

import re
from html.parser import HTMLParser
from pathlib import Path

_FOREIGN = r"(?:[a-z]+:)?//[^\s\"'),]+"
_IN_STYLES = re.compile(rf"(?:url\(|@import)\s*[\"']?\s*({_FOREIGN})", re.IGNORECASE)
_IN_SCRIPTS = re.compile(rf"(?:\bimport|\bfrom|\bfetch|\.src\s*=)\s*\(?\s*[\"'`]({_FOREIGN})")
_IN_ATTRIBUTES = re.compile(rf"(?:^|[\s,])({_FOREIGN})", re.IGNORECASE)
_LOADING = {"src", "srcset", "href", "xlink:href", "poster", "data"}


class _Page(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.urls: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if name == "style":
                self.urls += _IN_STYLES.findall(value or "")
            elif name in _LOADING and tag != "a":
                self.urls += _IN_ATTRIBUTES.findall(value or "")

    def handle_data(self, data: str) -> None:
        if self.cdata_elem:
            self.urls += (_IN_STYLES if self.cdata_elem == "style" else _IN_SCRIPTS).findall(data)


def _in_page(text: str) -> list[str]:
    page = _Page()
    page.feed(text)
    return page.urls


def foreign_loads(site: Path) -> list[tuple[str, str]]:
    """Each file of the site that loads from another host, with the address."""
    readers = {
        ".html": _in_page,
        ".svg": _in_page,
        ".css": _IN_STYLES.findall,
        ".js": _IN_SCRIPTS.findall,
    }
    return [
        (file.relative_to(site).as_posix(), url)
        for file in sorted(site.rglob("*"))
        if file.suffix in readers
        for url in readers[file.suffix](file.read_text("utf-8"))
    ]
