import ast
import importlib
import inspect
import re
import sys

import pytest

from tests.helpers import ROOT, finish, start

ROWS = re.findall(r"^\| (`\w+/`.*?) \|.*\| (.*) \|$", (ROOT / "CONTRIBUTING.md").read_text(), re.M)
MAY_IMPORT = {
    package: set(re.findall(r"`(\w+)`", allowed))
    for packages, allowed in ROWS
    for package in re.findall(r"`(\w+)/`", packages)
}


def imports(package):
    for path in (ROOT / "jaxreg" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "package", sorted(path.parent.name for path in ROOT.glob("jaxreg/*/__init__.py"))
)
def test_import_directions(package):
    names = list(imports(package))
    used = {name.split(".")[1] for name in names if name.startswith("jaxreg.")} & set(MAY_IMPORT)
    assert used - {package} <= MAY_IMPORT[package]
    assert MAY_IMPORT[package] <= set(list(MAY_IMPORT)[: list(MAY_IMPORT).index(package)])
    private = [name for name in names if name.startswith("jax._src")]
    assert sorted(private) == (
        ["jax._src.checkify", "jax._src.config"] if package == "_jax" else []
    )


@pytest.mark.parametrize("package", ["models", "data", "runs"])
def test_the_library_at_work_reaches_it_through_public_names(package):
    """The table says which of them may share the plumbing in `_core`."""
    library = r"jaxreg\.(?!_core|models|data|runs)(\w+\.)*_"
    assert [name for name in imports(package) if re.match(library, name)] == []


@pytest.mark.parametrize("package", ["_core", "_cpu", "_depth", "_jax", "_norm", "_regularisers"])
def test_the_core_needs_only_jax(package):
    roots = {name.split(".")[0] for name in imports(package)} - sys.stdlib_module_names
    assert roots <= {"jax", "jaxreg", "numpy", "typing_extensions"}  # The last, for checkers only.


def test_no_library_code_asks_for_the_backend_while_tracing():
    files = set(ROOT.glob("jaxreg/**/*.py")) - set(ROOT.glob("jaxreg/cli/*.py"))
    assert not [file for file in files if "default_backend" in file.read_text()]


def test_the_functions_import_without_flax():
    assert (
        finish(start("-c", "import sys, jaxreg.analysis; print('flax' in sys.modules)")).strip()
        == "False"
    )


@pytest.mark.parametrize(
    "package", ["", ".nnx", ".linen", ".training", ".analysis", ".models", ".data", ".runs"]
)
def test_a_package_shows_only_what_it_lists(package):
    """The reference is generated from `__all__`, so a name outside it would go undocumented."""
    module = importlib.import_module(f"jaxreg{package}")
    shown = (name for name, value in vars(module).items() if not inspect.ismodule(value))
    assert {name for name in shown if not name.startswith("_")} == set(module.__all__)
