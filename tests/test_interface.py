"""What `help`, editors and errors show of the public names."""

import importlib
import inspect
import re

import jax.numpy as jnp
import pytest

import jaxreg
from jaxreg.cli import main

PACKAGES = ["", ".nnx", ".linen", ".training", ".analysis", ".models", ".data", ".runs"]
PUBLIC = {
    f"jaxreg{package}.{name}": value
    for package in PACKAGES
    for module in [importlib.import_module(f"jaxreg{package}")]
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value)
}


def parameters(value):
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    return [p for p in signature.parameters.values() if p.name != "self"]


def test_no_signature_hides_its_keywords():
    own = {name: value for name, value in PUBLIC.items() if not hasattr(value, "_fields")}
    kinds = {name: [p.kind for p in parameters(value)] for name, value in own.items()}
    open_ended = [name for name in own if inspect.Parameter.VAR_KEYWORD in kinds[name]]
    assert open_ended == ["jaxreg.analysis.skip_report"]  # Its keywords are the user's own.


def test_each_function_documents_each_argument():
    missing = [
        (name, p.name)
        for name, value in PUBLIC.items()
        if inspect.isfunction(value)
        for p in parameters(value)
        if not re.search(rf"^ +\**{p.name}: ", value.__doc__, re.MULTILINE)
    ]
    assert missing == []


def test_each_docstring_has_an_example():
    assert [name for name, value in PUBLIC.items() if ">>> " not in value.__doc__] == []


@pytest.mark.parametrize("keyword", ["replace", "exection"])
def test_an_unknown_keyword_is_refused_in_the_name_of_the_function(keyword):
    with pytest.raises(TypeError, match=rf"^gated_residual\(\) .* '{keyword}'"):
        jaxreg.gated_residual(True, jnp.sin, 1.0, rate=0.2, **{keyword: True})


def test_the_command_prints_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"jaxreg {jaxreg.__version__}\n"
