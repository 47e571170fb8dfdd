"""Writes the reference from each public package's `__all__` and the docstrings.

Sphinx's autodoc would show a function's overloads in place of its keywords, and all that a module
inherits from Flax.
"""

import importlib
import inspect
import pkgutil
import re
import textwrap
import typing

from sphinx.ext.napoleon import Config, GoogleDocstring

import jaxreg
from docs.site.signatures import signature

_MODULES = [jaxreg] + [
    importlib.import_module(package.name)
    for package in pkgutil.iter_modules(jaxreg.__path__, "jaxreg.")
    if package.ispkg and "._" not in package.name
]
PACKAGES = {module.__name__: module for module in _MODULES if hasattr(module, "__all__")}
_PUBLIC = {
    f"{package}.{name}": getattr(module, name)
    for package, module in PACKAGES.items()
    for name in module.__all__
}
_GOOGLE = Config(
    napoleon_use_ivar=True,
    napoleon_use_rtype=False,
    napoleon_use_admonition_for_references=False,
)


def full_name(name: str, package: str | None = None) -> str | None:
    """The public name that some code in a text stands for, if it can mean only one thing."""
    if name in _PUBLIC:
        return name
    if package and f"{package}.{name}" in _PUBLIC and not name.islower():
        return f"{package}.{name}"
    # A plain word, such as `dropout` or `train`, is as likely to be an argument or a command.
    matches = [full for full in _PUBLIC if full.rpartition(".")[2] == name]
    return matches[0] if len(matches) == 1 and not re.fullmatch("[a-z]+", name) else None


def overview() -> str:
    """Every package and its names, in Markdown."""
    lines = ["", "## Packages"]
    for package, module in PACKAGES.items():
        names = (f"{{py:obj}}`~{package}.{name}`" for name in module.__all__)
        lines += ["", f"[**{package}**](reference/{package}.rst). {_summary(module)}"]
        lines += ["", ", ".join(names)]
    return "\n".join(lines) + "\n"


def page(package: str) -> str:
    """A package's page, in reStructuredText: a table of its names, and then each in full."""
    module = PACKAGES[package]
    members = {name: getattr(module, name) for name in module.__all__}
    # Functions first, then classes, and last the types of arguments.
    names = sorted(members, key=lambda n: (_is_type(members[n]), inspect.isclass(members[n])))
    rows = (f"* - :py:obj:`{name}`\n  - {_summary(members[name])}" for name in names)
    parts = [
        f"{package}\n{'=' * len(package)}",
        f".. py:module:: {package}",
        _prose(module, package),
        _directive("list-table", "", "\n".join(rows)),
        *(_entry(name, members[name], package) for name in names),
    ]
    return "\n\n".join(parts) + "\n"


def _is_type(value: object) -> bool:
    return typing.get_origin(value) is typing.Literal


def _summary(value: object) -> str:
    if _is_type(value):
        return f"One of {', '.join(f'`{choice!r}`' for choice in typing.get_args(value))}."
    return " ".join(inspect.getdoc(value).partition("\n\n")[0].split())


def _directive(kind: str, heading: str, *body: str) -> str:
    return f".. {kind}:: {heading}\n\n" + textwrap.indent("\n\n".join(body), "   ")


def _entry(name: str, value: object, package: str) -> str:
    if _is_type(value):
        return _directive("py:type", name, _summary(value))
    if not inspect.isclass(value):
        return _directive("py:function", name + signature(value), _prose(value, package))
    bases = [full for full, base in _PUBLIC.items() if base in value.__mro__[1:]]
    parts = [_prose(value, package), *(f"It has the methods of :py:obj:`{b}`." for b in bases)]
    for member, method in _methods(value).items():
        if isinstance(method, property):
            parts.append(_directive("py:property", member, _prose(method, package)))
        else:
            heading = member + signature(getattr(value, member))
            heading += "\n   :classmethod:" * isinstance(method, classmethod)
            parts.append(_directive("py:method", heading, _prose(getattr(value, member), package)))
    return _directive("py:class", name + signature(value), *parts)


def _methods(cls: type) -> dict[str, object]:
    """The public methods and properties that jaxreg wrote, less those of a public base."""
    found: dict[str, object] = {}
    for owner in cls.__mro__:
        if owner is not cls and owner in _PUBLIC.values():
            break
        for name, member in vars(owner).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            is_ours = inspect.isfunction(function) and function.__module__.startswith("jaxreg")
            if is_ours and (name == "__call__" or not name.startswith("_")):
                found.setdefault(name, member)
    return found


def _prose(value: object, package: str) -> str:
    def link(code: re.Match[str]) -> str:
        name = full_name(code[1], package)
        return f":py:obj:`{code[1]} <{name}>`" if name else code[0]

    text = str(GoogleDocstring(inspect.cleandoc(value.__doc__ or ""), _GOOGLE))
    return re.sub(r"(?<![\w:`])`([^`]+)`", link, text)
