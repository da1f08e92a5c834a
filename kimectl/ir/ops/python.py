"""The reference of a user's kernel that is a Python function. This is the only place that runs one."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from types import ModuleType

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError, suggest
from kimectl.base.faults import Fault
from kimectl.base.sizes import format_shape, resolve
from kimectl.ir.node import Node, Op


@dataclass(frozen=True)
class PythonCode:
    """A file as it was when its spec was read, and one of its functions."""

    path: str
    text: bytes = field(repr=False)
    function: str


@dataclass(frozen=True)
class PythonReference:
    """One of a function's results. A plan keeps only the digest, so a stored spec has no `code`."""

    digest: str
    output: int = 0
    kernel: str = field(default="", repr=False, compare=False)
    outputs: tuple[str, ...] = field(default=(), repr=False, compare=False)
    code: PythonCode | None = field(default=None, repr=False, compare=False)


class WithoutCode(InputError):
    """A Python reference was needed, and only its digest is known."""

    @staticmethod
    def of(kernel: str) -> "WithoutCode":
        return WithoutCode(
            f"the reference of the kernel '{kernel}' is a Python function, which no plan holds; "
            "this needs the spec, as in `kimectl run SPEC --check` or `kimectl bench SPEC`"
        )


@contextmanager
def _blaming(code: PythonCode, what: str) -> Iterator[None]:
    try:
        yield
    except SyntaxError as error:
        raise InputError(f"{error.filename or code.path}:{error.lineno or 1}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        lines = [
            each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == code.path
        ]
        place, cause = f"{code.path}:{lines[-1]}" if lines else code.path, str(error).partition("\n")[0]
        raise InputError(
            f"{place}: {what} raised {type(error).__name__}: {cause}".removesuffix(": ")
        ) from None


@lru_cache(maxsize=32)
def _function(code: PythonCode) -> Callable[..., object]:
    """Each version of a file is a module of its own, so that a gate's two sides share no name."""
    module = ModuleType(f"kimectl_reference_{abs(hash(code)):x}")
    module.__file__, sys.modules[module.__name__] = code.path, module
    with _blaming(code, "importing it"):
        exec(compile(code.text, code.path, "exec"), vars(module))
    functions: dict[str, Callable[..., object]]
    functions = {name: each for name, each in vars(module).items() if callable(each)}
    if code.function not in functions:
        raise InputError(f"{code.path} has no function '{code.function}'{suggest(code.function, functions)}")
    return functions[code.function]


def _picked(returned: object, reference: PythonReference, subject: str) -> object:
    names = reference.outputs
    if isinstance(returned, Mapping) and set(returned) == set(names):
        return returned[names[reference.output]]
    if isinstance(returned, tuple) and len(returned) == len(names):
        return returned[reference.output]
    if len(names) > 1 or isinstance(returned, tuple | Mapping):
        wanted = f"{', '.join(names)}, as a tuple or a dict" if len(names) > 1 else "one array"
        raise InputError(f"{subject} must return {wanted}")
    return returned


class _Python(Op):
    """Its options are a PythonReference, and its dtype is its output's. It is given a node at known sizes."""

    def gives_integers(self, node: Node) -> bool:
        """Codes of one byte are usually rounded from floats, so that a tie may fall either way."""
        return node.dtype in (DType.I32, DType.I64, DType.BOOL)

    def reference(self, node: Node, *arguments: Array) -> Array:
        reference: PythonReference = node.options
        if not (code := reference.code):
            raise WithoutCode.of(reference.kernel)
        # Copies, since a function may well update them in place as its kernel does.
        given = [
            np.array(array, np.float64 if each.dtype.is_float else each.dtype.numpy)
            for each, array in zip(node.args, arguments, strict=True)
        ]
        function, subject = _function(code), f"{code.path}: {code.function}"
        with _blaming(code, code.function):
            returned = function(*given)
        name, picked = reference.outputs[reference.output], _picked(returned, reference, subject)
        if picked is None:
            raise InputError(f"{subject} returns None for '{name}'; return its value, even if it is in place")
        with _blaming(code, f"converting '{name}' to an array"):
            exact = np.asarray(picked)
            result = exact.astype(np.float64, casting="same_kind")
        if node.dtype is DType.I64 and exact.dtype.kind in "iu":
            most = int(DType.I64.largest)
            if (large := exact[(exact > most) | (exact < -most)]).size:
                raise InputError(f"{subject}: {Fault.INEXACT_INTEGER.message(int(large[0]), most)}")
        if result.shape != (shape := resolve(node.shape, {})):
            raise InputError(
                f"{subject} returns {format_shape(result.shape)} for '{name}', but the kernel "
                f"'{reference.kernel}' declares {format_shape(shape)}"
            )
        return result


PYTHON = _Python("python", internal=True)
