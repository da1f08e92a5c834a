"""The installed bindings have all that the GPU code uses, which no other test shows without a GPU."""

import ast
import inspect
from operator import attrgetter
from pathlib import Path

import pynvml
import pytest
from cuda.bindings import driver

import kimectl

NODES = [
    node
    for path in Path(kimectl.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_bytes()))
]


def member(node, name):
    """`a.b`, if the node is `name.a.b`."""
    if not isinstance(node, ast.Attribute):
        return None
    if isinstance(node.value, ast.Name):
        return node.attr if node.value.id == name else None
    return (owner := member(node.value, name)) and f"{owner}.{node.attr}"


@pytest.mark.parametrize(("name", "module"), [("cuda", driver), ("pynvml", pynvml)])
def test_every_name_exists_and_every_call_fits(name, module):
    used = {member(node, name) for node in NODES} - {None}
    assert len(used) > 10
    found = {each: attrgetter(each)(module) for each in used}
    for call in (node for node in NODES if isinstance(node, ast.Call)):
        function = found.get(member(call.func, name))
        if inspect.isroutine(function) and not any(isinstance(each, ast.Starred) for each in call.args):
            inspect.signature(function).bind(*call.args, **{each.arg: None for each in call.keywords})
