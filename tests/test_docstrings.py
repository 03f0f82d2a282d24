"""Every public function with two or more parameters lists them, in NumPy's style."""

import inspect
import re

import pytest

import bayesbandit as bb


def exported(module):
    for thing in (getattr(module, name) for name in module.__all__):
        yield from exported(thing) if inspect.ismodule(thing) else [thing]


def public():
    """The exported functions and classes, and the classes' methods."""
    for thing in exported(bb):
        methods = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else []
        yield from (method for name, method in methods if not name.startswith("_"))
        yield thing


def parameters(thing):
    function = thing.__init__ if inspect.isclass(thing) else thing
    is_inherited_from_python = not inspect.isfunction(function)
    names = () if is_inherited_from_python else inspect.signature(function).parameters
    return [name for name in names if name != "self"]


def listed(thing):
    section = re.search(
        r"^Parameters\n-+\n(.*?)(?=^\w[\w ]*\n-+$|\Z)", inspect.getdoc(thing) or "", re.M | re.S
    )
    heads = re.findall(r"^(\S.*?)(?: : .*)?$", section[1], re.M) if section else []
    return [name.lstrip("*") for head in heads for name in head.split(", ")]


CHECKED = {
    f"{thing.__module__}.{thing.__qualname__}": thing
    for thing in public()
    if len(parameters(thing)) > 1
}


@pytest.mark.parametrize("name", CHECKED)
def test_parameters_are_listed(name):
    assert sorted(listed(CHECKED[name])) == sorted(parameters(CHECKED[name]))
