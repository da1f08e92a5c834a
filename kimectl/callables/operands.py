"""A call's torch tensors: copies between guard bands, and when its results are right. Any device will do."""

import gc
import inspect
import random
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kimectl.base.errors import CheckError, InputError, suggest
from kimectl.base.sizes import format_shape
from kimectl.callables.declare import DEVICE, Call, DeclaredCase, Tolerance, arguments_for
from kimectl.callables.loading import CaseFile
from kimectl.verify.buffers import GUARD_BYTES, CheckResult
from kimectl.verify.by_lines import POISON
from kimectl.verify.tolerance import OWN_SLACK, Comparison, UnevenTolerance, rounding_tolerance

Tensors = Mapping[str, Any]  # among a call's operands there may be numbers too

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 24
_MOST_HELD_BYTES = 64 << 10
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Operands:
    """A copy of `values` on the device, with their strides. Tensors that share memory still do."""

    def __init__(self, values: Tensors, device: str) -> None:
        self.values, self.layout, self._blocks = dict(values), dict(values), dict[str, Any]()
        self._block_of: dict[str, str] = {}  # a block has the name of its first tensor
        first: dict[int, str] = {}
        for name, tensor in tensors_in(values).items():
            memory = tensor.untyped_storage()
            self._block_of[name] = key = first.setdefault(memory.data_ptr(), name)
            if key == name:
                size = memory.nbytes() + 2 * GUARD_BYTES
                self._blocks[key] = torch.full((size,), POISON, dtype=torch.uint8, device=device)
                whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(memory)
                self._blocks[key][GUARD_BYTES:-GUARD_BYTES].copy_(whole)
            place = tensor.storage_offset() + GUARD_BYTES // tensor.itemsize, tensor.shape, tensor.stride()
            copy = torch.empty(0, dtype=tensor.dtype, device=device)
            copy.set_(self._blocks[key].untyped_storage(), *place)
            self.values[name] = copy.requires_grad_(tensor.requires_grad)
            self.layout[name] = key, memory.nbytes(), tensor.dtype, place

    @property
    def bytes(self) -> int:
        return sum(len(block) for block in self._blocks.values())

    def sharing(self, names: Collection[str]) -> set[str]:
        """These, and the tensors in the same memory."""
        blocks = {self._block_of[name] for name in names}
        return {name for name, key in self._block_of.items() if key in blocks}

    def load(self, source: "Operands") -> None:
        """From a copy of the same layout, which may hold further tensors."""
        for key, block in self._blocks.items():
            block.copy_(source._blocks[key])

    def differ_from(self, source: "Operands", names: Collection[str]) -> None:
        """Shifts each of these that has the source's floats. Integers may be offsets, whose order matters."""
        for name in (each for each in names if self.values[each].is_floating_point()):
            ours, theirs = (_words(each.values[name]) for each in (self, source))
            if torch.equal(ours, theirs):
                overwrite(ours, theirs.roll(1))

    def damage(self, source: "Operands", changes: Collection[str]) -> CheckResult | None:
        """What a call wrote since `load` that it should not have."""
        changing = self.sharing(changes)
        for key, block in self._blocks.items():
            if (block[:GUARD_BYTES] != POISON).any() or (block[-GUARD_BYTES:] != POISON).any():
                return CheckResult(0.0, f"writes out of bounds of '{key}'", strayed=True)
            if key not in changing and not torch.equal(block, source._blocks[key]):
                advice = "if it should, name that in updates, writes or scratch"
                return CheckResult(0.0, f"writes to its input '{key}'; {advice}")
        return None


def tensors_in(values: Tensors) -> dict[str, Any]:
    return {name: each for name, each in values.items() if isinstance(each, torch.Tensor)}


def form(tensor: Any) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{format_shape(tuple(tensor.shape))}"


def _words(tensor: Any) -> Any:
    return tensor.detach().view(_WORDS[tensor.itemsize])


def poison(tensor: Any) -> None:
    """Sets every bit, which is NaN in each type of float."""
    with torch.inference_mode():  # in which it may have been made
        _words(tensor).fill_(-1)


def overwrite(tensor: Any, values: Any) -> None:
    """It may repeat its elements along an axis, as `expand` makes it."""
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor.detach()[once].copy_(values[once])


def draw(file: CaseFile, case: DeclaredCase, dims: Mapping[str, int], device: str, seed: int) -> Tensors:
    """The case's sizes and inputs."""
    for start in (torch.manual_seed, np.random.seed, random.seed):
        start(seed)
    with file.blaming("inputs", CheckError):
        made = case.inputs(**arguments_for(case.inputs, "inputs", {**dims, DEVICE: device}, [DEVICE]))
        if not isinstance(made, Mapping) or not all(isinstance(name, str) for name in made):
            raise InputError(f"inputs must return a dict by name, not {type(made).__name__}")
        for name, value in made.items():
            if not isinstance(value, torch.Tensor | int | float | str | torch.dtype | None):
                raise InputError(
                    f"the input '{name}' is {type(value).__name__}; only torch tensors can be kept out of "
                    "L2, so give each by itself, beside numbers and strings"
                )
        tensors = tensors_in(made)
        if unknown := [name for name in case.call.changes if name not in tensors]:
            raise InputError(f"inputs gives no tensor '{unknown[0]}'{suggest(unknown[0], tensors)}")
        read = [each for name, each in tensors.items() if name not in case.call.writes + case.call.scratch]
        floats = [_words(each) for each in read if each.is_floating_point()]
        if floats and not any(each.any() for each in floats):
            raise InputError("its inputs are all zeros, which hide errors and run faster; draw random ones")
    return {**dims, **made}


def refuse_held_tensors(call: Call) -> None:
    """A tensor that the function does not get as an argument would be the same in each call."""
    if not inspect.isfunction(function := inspect.unwrap(call.function)):
        return
    seen = inspect.getclosurevars(function)
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    for name, value in {**seen.globals, **seen.nonlocals, **defaults}.items():
        held = value.state_dict() if isinstance(value, torch.nn.Module) else {name: value}
        if sum(each.nbytes for each in tensors_in(held).values()) > _MOST_HELD_BYTES:
            raise CheckError(
                f"it uses '{name}', which is not among its inputs and would stay in L2; "
                "take those tensors as arguments"
            )


def other_floats(known: Iterable[Any]) -> list[Any]:
    """The large tensors of floats that Python holds on `known`'s devices, one for each memory but theirs."""
    taken = {(each.device, each.untyped_storage().data_ptr()) for each in known}
    devices, found = {device for device, _ in taken}, {}
    for each in gc.get_objects():
        if type(each) in _PLAIN_TYPES and each.device in devices and each.layout == torch.strided:
            memory = each.untyped_storage()
            if each.is_floating_point() and memory.nbytes() > _MOST_HELD_BYTES:
                found[each.device, memory.data_ptr()] = each
    return [each for key, each in found.items() if key not in taken]


def negate(tensor: Any) -> None:
    """Flips the sign of each float in its memory. Doing that twice restores every bit."""
    words = torch.empty(0, dtype=_WORDS[tensor.itemsize], device=tensor.device).set_(tensor.untyped_storage())
    words.bitwise_xor_(torch.iinfo(words.dtype).min)


def _named(returned: Any, role: str) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        named = {str(name): each for name, each in returned.items()}
    elif isinstance(returned, list | tuple):
        named = {f"result {index}": each for index, each in enumerate(returned)}
    else:
        named = {"result": returned}
    named = {name: each for name, each in named.items() if each is not None}
    for name, each in named.items():
        if not isinstance(each, torch.Tensor) or each.is_complex():
            raise InputError(
                f"{role} gave {type(each).__name__} as its {name}; a result is a torch tensor of real numbers"
            )
    return named


def results_of(call: Call, returned: Any, values: Tensors) -> dict[str, Any]:
    """What the call returned, and then what it writes and updates. Each tensor counts once."""
    given = {name: values[name] for name in call.writes + call.updates}
    results = {
        next((key for key, other in given.items() if other is each), name): each
        for name, each in _named(returned, "the call").items()
    }
    if not (results := results | given):
        raise InputError("the call returns no tensor, and names none in writes or updates")
    return results


def paired(results: Tensors, names: Sequence[str], whose: str) -> dict[str, str]:
    """For each of `names`, the name of its result: the same one if all are, and otherwise by their order."""
    if len(names) != len(results):
        raise CheckError(
            f"its results are {', '.join(results)}, but {whose} has {', '.join(names) or 'none'}"
        )
    if set(names) == set(results):
        return {name: name for name in names}
    if any(
        theirs != ours and theirs in results and not theirs.startswith("result")
        for theirs, ours in zip(names, results, strict=True)
    ):
        raise CheckError(f"its results are {', '.join(results)}, but {whose} has {', '.join(names)}")
    return dict(zip(names, results, strict=True))


def tolerance_for(tolerance: Tolerance, name: str, result: Any) -> float:
    """One number for all results leaves integers exact."""
    stated = tolerance.get(name) if isinstance(tolerance, Mapping) else tolerance
    if not result.is_floating_point():
        return (stated or 0.0) if isinstance(tolerance, Mapping) else 0.0
    return rounding_tolerance(torch.finfo(result.dtype).eps / 2) if stated is None else stated


def compare(result: Any, expected: Any, tolerance: float) -> Comparison:
    """`compare_arrays` for tensors, where they are. The call may be attention, so the bound is uneven."""
    sums, most = np.zeros(5), np.zeros(2)
    whole = not result.is_floating_point()
    parts = (each.detach().reshape(-1).split(_CHUNK) for each in (result, expected))
    for part, other in zip(*parts, strict=True) if result.numel() else ():
        other = other.to(part.device)
        got, wanted = part.double(), other.double()
        known = wanted.isfinite()
        sound = known & got.isfinite()
        difference, size = (got - wanted).abs().where(sound, 0.0), wanted.abs().where(sound, 0.0)
        unwritten = _words(part) == -1
        if part.dtype == other.dtype == torch.int64:  # float64 drops their last bits
            difference = difference.maximum((part != other).double())
        if whole and part.dtype != torch.bool:  # for which that pattern is a value like any other
            unwritten &= difference > 1
        totals = difference.square(), size.square(), known & ~sound, unwritten, ~known
        sums += [float(each.sum()) for each in totals]
        most = np.maximum(most, [float((difference - OWN_SLACK * tolerance * size).max()), float(size.max())])
    return Comparison.of(UnevenTolerance(tolerance), result.numel(), [*sums, *most], whole)


def judge(results: Tensors, expected: Tensors, tolerances: Mapping[str, float]) -> CheckResult:
    """All three are by the names of the results."""
    errors, faults = [0.0], []
    for name, result in results.items():
        if result.shape != expected[name].shape:
            faults.append(f"'{name}' is {form(result)}, where {form(expected[name])} is expected")
            continue
        found = compare(result, expected[name], tolerances[name])
        errors.append(found.error)
        faults += [f"'{name}' {found.fault}"] if found.fault else []
    return CheckResult(max(errors), "; ".join(faults))


def counterparts(ours: Tensors, theirs: Tensors) -> dict[str, str] | None:
    """For each of ours, one of theirs of the same shape and type: by name, and then in order."""
    found = {name: name for name in ours if name in theirs and form(ours[name]) == form(theirs[name])}
    for name in (each for each in ours if each not in found):
        free = (
            each for each in theirs if each not in found.values() and form(theirs[each]) == form(ours[name])
        )
        if (other := next(free, None)) is None:
            return None
        found[name] = other
    return found if len(ours) == len(theirs) else None


class Expected:
    """The result of `expect`, from a copy of the inputs that the call never sees."""

    def __init__(self, file: CaseFile, case: DeclaredCase, values: Tensors, device: str) -> None:
        self._tolerance, uses = case.tolerance, case.uses
        hidden = case.call.writes + case.call.scratch
        with file.blaming("expect", CheckError):
            offered = {name: each for name, each in values.items() if name not in hidden}
            own = Operands(arguments_for(case.expect, "expect", offered), device)
            self._returned = _named(case.expect(**own.values), "expect")
            if case.uses != uses:
                raise InputError(
                    "expect calls the case itself, which checks nothing; compute it in another way"
                )
            self._values = {name: each.detach().clone() for name, each in self._returned.items()}

    def tolerances(self, results: Tensors) -> dict[str, float]:
        for name in self._tolerance if isinstance(self._tolerance, Mapping) else ():
            if name not in results:
                raise CheckError(f"tolerance names '{name}', which is no result{suggest(name, results)}")
        return {name: tolerance_for(self._tolerance, name, each) for name, each in results.items()}

    def judge(self, results: Tensors) -> CheckResult:
        theirs = {each.untyped_storage().data_ptr() for each in self._returned.values() if each.numel()}
        for name, result in results.items():
            if result.untyped_storage().data_ptr() in theirs:
                return CheckResult(
                    0.0, f"'{name}' is the very memory that expect returned, which checks nothing"
                )
        pairs = paired(results, list(self._values), "expect")
        expected = {ours: self._values[name] for name, ours in pairs.items()}
        return judge(results, expected, self.tolerances(results))
