"""The check that the manual's site loads nothing from other hosts. CI builds the site itself."""

import pytest

from docs.site.hosts import foreign_loads

URL = "https://example.org/file"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.html", '<script defer src="{}"></script>'),
        ("a.html", '<link rel="stylesheet" href="{}">'),
        ("a.html", '<img srcset="small.png 1x, {} 2x">'),
        ("a.html", '<p style="background: url({})">'),
        ("a.html", '<style>@import "{}";</style>'),
        ("a.html", '<script type="module">import x from "{}";</script>'),
        ("a.css", "@font-face {{ src: url('{}') }}"),
        ("a.js", 'script.src = "{}";'),
        ("a.svg", '<svg><image href="{}"/></svg>'),
    ],
)
def test_a_load_from_another_host_is_found(tmp_path, name, text):
    for url, found in [(URL, True), (URL.removeprefix("https:"), True), ("_static/file", False)]:
        (tmp_path / name).write_text(text.format(url))
        assert foreign_loads(tmp_path) == [(name, url)] * found


def test_a_link_or_a_quotation_is_no_load(tmp_path):
    (tmp_path / "a.html").write_text(f'<a href="{URL}">paper</a><pre>url({URL})</pre>')
    (tmp_path / "a.css").write_text(f"/* From {URL} */ p {{ mask: url('data:image/png,x') }}")
    assert foreign_loads(tmp_path) == []
