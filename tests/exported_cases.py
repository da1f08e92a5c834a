"""Exporting a function or a module, and comparing its imported spec with it."""

import inspect

import pytest

from kimectl.build.sources import read_source
from tests.imported_checks import assert_close, results

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def as_module(function, count):
    """Its forward has the function's parameters."""
    if isinstance(function, nn.Module):
        return function.eval()
    names = inspect.signature(function).parameters if inspect.isfunction(function) else "abcd"[:count]
    listed = ", ".join(names)
    forward = eval(f"lambda self, {listed}: function({listed})", {"function": function})
    return type("Function", (nn.Module,), {"forward": forward})()


def exported(function, *inputs, dynamic=False):
    """With `dynamic`, every input's first two axes are `batch` and `length`."""
    axes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=64)}
    shapes = [axes] * len(inputs) if dynamic else None
    return torch.export.export(as_module(function, len(inputs)), inputs, dynamic_shapes=shapes)


def imported(function, *inputs, dynamic=False, **options):
    return read_source(exported(function, *inputs, dynamic=dynamic), pytest.fail, **options).imported


def check(function, *inputs, then=None, error=2e-6, **options):
    """`then` are inputs of other sizes, on which it is compared instead. It gives the imported model."""
    found = imported(function, *inputs, dynamic=then is not None, **options)
    inputs = then or inputs
    with torch.no_grad():
        wanted = function(*(each.clone() for each in inputs))
    got = results(found, {each.name: given for each, given in zip(found.spec.inputs, inputs, strict=True)})
    wanted = wanted.values() if isinstance(wanted, dict) else [wanted] if torch.is_tensor(wanted) else wanted
    for (name, array), tensor in zip(got.items(), wanted, strict=True):
        assert "dtype" in options or array.dtype.name == str(tensor.dtype).removeprefix("torch."), name
        assert_close(array, tensor, error, name)
    return found
