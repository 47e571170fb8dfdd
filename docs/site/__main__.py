"""Builds the manual, and fails on a warning or on anything that would load from another host."""

import argparse
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from docs.site import hosts, pages


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m docs.site", description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=pages.ROOT / "build/site")
    out = parser.parse_args().out
    with tempfile.TemporaryDirectory() as work:
        source = Path(work, "source")
        pages.gather(source)
        options = ["--conf-dir", Path(__file__).parent, "--doctree-dir", Path(work, "trees")]
        if build_main(["--fail-on-warning", "--quiet", *map(str, (*options, source, out))]):
            sys.exit("The site has the faults above.")
    if foreign := hosts.foreign_loads(out):
        sys.exit("\n".join(f"{file} loads {url} from another host." for file, url in foreign))
    print(f"Open {out / 'index.html'}")


if __name__ == "__main__":
    main()
