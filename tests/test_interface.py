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
    has_init = inspect.isclass(value) and not hasattr(value, "_fields")
    signature = inspect.signature(value.__init__ if has_init else value)
    return [p for p in signature.parameters.values() if p.name not in ("self", "cls")]


def test_no_signature_hides_its_keywords():
    kinds = {name: [p.kind for p in parameters(value)] for name, value in PUBLIC.items()}
    open_ended = [name for name in kinds if inspect.Parameter.VAR_KEYWORD in kinds[name]]
    assert open_ended == ["jaxreg.analysis.skip_report"]  # Its keywords are the user's own.


def methods(name, cls):
    """The public methods and properties that jaxreg wrote."""
    for member, value in inspect.getmembers_static(cls):
        fn = getattr(value, "fget", None) or getattr(value, "__func__", value)
        is_ours = inspect.isfunction(fn) and fn.__module__.startswith("jaxreg")
        if is_ours and (member == "__call__" or not member.startswith("_")):
            yield f"{name}.{member}", fn


METHODS = {
    full: fn
    for name, cls in PUBLIC.items()
    if inspect.isclass(cls)
    for full, fn in methods(name, cls)
}


def test_each_docstring_describes_each_argument():
    missing = {
        name: undescribed
        for name, value in (PUBLIC | METHODS).items()
        if (
            undescribed := [
                p.name
                for p in parameters(value)
                if p.name not in ("parent", "name") and not p.name.startswith("_")  # Linen's
                if not re.search(rf"^ +\**{p.name}: ", value.__doc__ or "", re.MULTILINE)
            ]
        )
    }
    assert missing == {}


def test_each_docstring_describes_the_result():
    def is_silent(fn):
        # With no arguments, the first line says it all.
        needs_more = parameters(fn) and inspect.signature(fn).return_annotation is not None
        return not fn.__doc__ or (needs_more and "Returns:" not in fn.__doc__)

    functions = {name: fn for name, fn in PUBLIC.items() if inspect.isfunction(fn)} | METHODS
    assert [name for name, fn in functions.items() if is_silent(fn)] == []


def test_each_docstring_has_an_example():
    assert [name for name, value in PUBLIC.items() if ">>> " not in value.__doc__] == []


@pytest.mark.parametrize("keyword", ["replace", "exection"])
def test_an_unknown_keyword_is_refused_in_the_name_of_the_function(keyword):
    with pytest.raises(TypeError, match=rf"^gated_residual\(\) .* '{keyword}'"):
        jaxreg.gated_residual(True, jnp.sin, 1.0, rate=0.2, **{keyword: True})


def test_the_command_prints_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"jaxreg {jaxreg.__version__}\n"
