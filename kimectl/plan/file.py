"""The plan file: a safetensors file with the manifest as metadata. docs/plan-format.md describes it."""

import hashlib
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any

from kimectl import __version__
from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, path_text, replacing
from kimectl.base.records import from_data, to_data
from kimectl.base.sizes import names_in
from kimectl.base.targets import TARGETS
from kimectl.base.tensors import Tensor, Weight
from kimectl.plan.launch import LIBRARY, SIZES, Pointer
from kimectl.plan.model import Kernel, Movers, Plan, Program
from kimectl.plan.sharing import SharedProgram, share, unshare
from kimectl.tensorio.formats import Format, identify
from kimectl.tensorio.mapped import LazyTensor, MappedFile, as_bytes, fetch, map_file
from kimectl.tensorio.safetensors import Header, encode_header, read_header
from kimectl.tensorio.values import (
    ArrayValues,
    Values,
    check_unchanged,
    quantization_error,
    row_chunks,
    values_sha256,
)

FORMAT = 2
TEXTS = ("source", "ptx")

_BLANK = "0" * 64
_ASSETS = "assets/"
_ADVICE = {
    Format.YAML: "; `kimectl compile` makes a plan of it",
    Format.SAFETENSORS: "; give checkpoints with --weights",
}


@dataclass(frozen=True)
class _Manifest:
    plan: Mapping[str, Any]  # the Plan, less its values, its assets and its kernels' cubins and texts
    sha256: Mapping[str, str]  # of each tensor in the file
    quantization_errors: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Programs:
    programs: tuple[SharedProgram, ...]


class PackedKernel(Kernel):
    """A kernel from a file. Inflating its texts would be half the cost of a load, which never reads them."""

    _packed: Mapping[str, bytes]

    @classmethod
    def of(cls, kernel: Kernel, packed: Mapping[str, bytes]) -> Kernel:
        """`kernel`, with the texts in `packed` in place of its own."""
        result = object.__new__(cls)
        vars(result).update({name: value for name, value in vars(kernel).items() if name not in TEXTS})
        vars(result).update(_packed=packed)
        return result

    @cached_property
    def source(self) -> str:
        return self._inflate("source")

    @cached_property
    def ptx(self) -> str:
        return self._inflate("ptx")

    def _inflate(self, text: str) -> str:
        try:
            return zlib.decompress(self._packed[text]).decode()
        except (zlib.error, UnicodeDecodeError):
            raise InputError(f"the {text} of the kernel '{self.name}' is not compressed text") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and astuple(self) == astuple(other)

    __hash__ = Kernel.__hash__


def check_replaceable(path: StrPath) -> None:
    """Refuses to let a plan take the place of any other kind of file. A damaged plan is still a plan."""
    if not (os.path.isfile(path_text(path, "a file to write")) and os.path.getsize(path)):
        return
    try:
        found = identify(path, map_file(path))
    except InputError as error:
        raise InputError(f"cannot write a plan over {path}: {error}") from None
    if found is not Format.PLAN:
        raise InputError(
            f"cannot write a plan over {path}: it is {found.value}, and would be lost; "
            "choose another name, or delete that file first"
        )


def holds_weights(path: StrPath) -> bool:
    """By its header alone. A plan that is absent or damaged has none to lose."""
    try:
        return any(name.startswith("weights/") for name in read_header(path, map_file(path)).tensors)
    except InputError:
        return False


def stored_format(path: StrPath) -> int:
    """Of a file that `read_plan` accepts."""
    return int(read_header(path, map_file(path)).metadata["kimectl_format"])


def write_plan(plan: Plan, path: StrPath, last_check: Callable[[], None] = lambda: None) -> None:
    """`last_check` runs just before the new file takes the place of the old, and may still refuse."""
    check_plan(plan)
    check_replaceable(path)
    fields = to_data(replace(plan, programs=(), values={}, assets={}), terse=True)
    fields |= to_data(_Programs(tuple(map(share, plan.programs))), terse=True)
    del fields["values"], fields["assets"]
    if not plan.state_dims:
        del fields["state_dims"]
    code = {_ASSETS + name: content for name, content in sorted(plan.assets.items())}
    for prefix, kernel in _kernel_fields(fields):
        code[f"{prefix}/cubin"] = kernel.pop("cubin")
        code |= {f"{prefix}/{text}": zlib.compress(kernel.pop(text).encode()) for text in TEXTS}
    held = sorted(
        (each for each in plan.weights if each.name in plan.values), key=lambda each: -each.held.dtype.bytes
    )
    layout = [(f"weights/{weight.name}", weight.held.shape, weight.held.dtype.numpy) for weight in held]
    errors = {weight.name: _error_text(None) for weight in held if weight.quantization}
    layout += [(name, (len(content),), DType.U8.numpy) for name, content in code.items()]
    digests = {name: hashlib.sha256(code.get(name, b"")) for name, _, _ in layout}
    metadata = {"kimectl_format": str(FORMAT), "kimectl_checksum": _BLANK, "kimectl_key": plan.key}

    def header() -> bytes:
        manifest = {"plan": fields, "sha256": {name: digest.hexdigest() for name, digest in digests.items()}}
        manifest |= {"quantization_errors": errors} if errors else {}
        blank = encode_header(layout, metadata | {"manifest": json.dumps(manifest, separators=(",", ":"))})
        return blank.replace(_BLANK.encode(), hashlib.sha256(blank).hexdigest().encode(), 1)

    def check() -> None:
        check_unchanged(plan.values.values())
        check_replaceable(path)
        last_check()

    try:
        start = len(header())
    except InputError as error:
        launches = sum(len(bucket.steps) for program in plan.programs for bucket in program.buckets)
        raise InputError(
            f"cannot write {path}: with {launches:,} launches, {error}; "
            "use fewer lines, buckets or architectures in one plan"
        ) from None
    check_unchanged(plan.values.values())
    with replacing(path, last_check=check) as file:
        # The header comes last, since it holds the weights' hashes and errors. They do not change its length.
        file.seek(start)
        for weight in held:
            for chunk in row_chunks(weight):
                content = as_bytes(plan.values[weight.name].rows(*chunk))
                digests[f"weights/{weight.name}"].update(content)
                file.write(content)
        errors.update({name: _error_text(quantization_error(plan.values[name])) for name in errors})
        file.writelines(code.values())
        file.seek(0)
        file.write(header())


def _error_text(error: float | None) -> str:
    return f"{math.nan if error is None else error:<13.6e}"


def _read_error(text: str) -> float | None:
    try:
        return error if math.isfinite(error := float(text)) else None
    except ValueError:
        raise InputError(f"the quantisation error {text!r} is no number") from None


def _prefix(arch: str, kernel: str) -> str:
    return f"kernels/{arch}/{kernel}"


def _kernel_fields(fields: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Each kernel's entry in the manifest, and the start of its tensors' names."""
    return [
        (_prefix(program["arch"], kernel["name"]), kernel)
        for program in fields["programs"]
        for kernel in program["kernels"]
    ]


def read_plan(path: StrPath) -> Plan:
    """The plan, with every byte of its file verified. Its values stay mapped."""
    data = map_file(path)
    if (found := identify(path, data)) is not Format.PLAN:
        raise InputError(f"{path} is not a plan: it is {found.value}{_ADVICE.get(found, '')}")
    header = read_header(path, data)
    version = header.metadata.get("kimectl_format", "")
    if version.isdecimal() and float(version) > FORMAT:
        raise InputError(
            f"{path} has plan format {version}, newer than the format {FORMAT} that kimectl {__version__} "
            "reads; upgrade kimectl, or compile the plan again"
        )
    try:
        return _decode(data, header)
    except InputError as error:
        data.check()
        raise InputError(f"{path} is damaged: {error}; copy or compile it again") from None


def _decode(data: MappedFile, header: Header) -> Plan:
    checksum = header.metadata.get("kimectl_checksum", _BLANK).encode(errors="replace")
    blank = data.bytes_at(0, header.end).replace(checksum, _BLANK.encode(), 1)
    if len(checksum) != len(_BLANK) or hashlib.sha256(blank).hexdigest().encode() != checksum:
        raise InputError("its header fails its checksum")
    if (version := header.metadata.get("kimectl_format")) not in ("1", "2"):
        raise InputError("its format is not stated")
    unread = dict(header.tensors)
    code: dict[str, bytes] = {}

    def take(name: str) -> bytes:
        content = fetch(unread.pop(name).load()).tobytes()
        _verify(name, hashlib.sha256(content).hexdigest(), manifest)
        return content

    try:
        manifest = from_data(_Manifest, json.loads(header.metadata["manifest"]))
        for prefix, kernel in _kernel_fields(manifest.plan):
            code |= {name: take(name) for name in (f"{prefix}/{part}" for part in ("cubin", *TEXTS))}
            kernel.update(dict.fromkeys(TEXTS, ""), cubin=code[f"{prefix}/cubin"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"its manifest does not describe its tensors ({error!r})") from None
    assets = {name.removeprefix(_ASSETS): take(name) for name in header.tensors if name.startswith(_ASSETS)}
    fields = {**manifest.plan, "values": {}, "assets": assets}
    if version == "1":
        plan = from_data(Plan, fields, strict=True)
    else:
        shared = from_data(_Programs, {"programs": fields["programs"]}, strict=True).programs
        plan = from_data(Plan, fields | {"programs": []}, strict=True)
        plan = replace(plan, programs=tuple(map(unshare, shared)))
    check_plan(plan)
    programs = tuple(_with_texts(program, code) for program in plan.programs)
    return replace(plan, programs=programs, values=_values(plan, data, unread, manifest))


def _with_texts(program: Program, code: Mapping[str, bytes]) -> Program:
    kernels = (
        PackedKernel.of(each, {text: code[f"{_prefix(program.arch, each.name)}/{text}"] for text in TEXTS})
        for each in program.kernels
    )
    return replace(program, kernels=tuple(kernels))


def _values(
    plan: Plan, data: MappedFile, tensors: Mapping[str, LazyTensor], manifest: _Manifest
) -> dict[str, Values]:
    if not tensors:
        return {}
    from concurrent.futures import ThreadPoolExecutor

    weights = {f"weights/{weight.name}": weight.held for weight in plan.weights}

    def verified(name: str) -> ArrayValues:
        weight, stored = weights.get(name), tensors[name]
        if not weight or (stored.shape, stored.dtype) != (weight.shape, weight.dtype):
            raise InputError(f"the tensor '{name}' fits none of its weights")
        error = _read_error(manifest.quantization_errors.get(weight.name, "nan"))
        values = ArrayValues(weight, stored.load, error=error)
        return replace(values, sha256=_verify(name, values_sha256(weight, values), manifest))

    # hashlib releases the interpreter's lock. The largest go first, so that the threads end together.
    order = sorted(tensors, key=lambda name: -tensors[name].load().nbytes)
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return {values.weight.name: values for values in pool.map(verified, order)}


def _verify(name: str, sha256: str, manifest: _Manifest) -> str:
    if sha256 != manifest.sha256.get(name):
        raise InputError(f"the tensor '{name}' fails its checksum")
    return sha256


def check_plan(plan: Plan) -> None:
    """Refuses a plan whose parts do not refer to each other."""
    weights = _unique("weights", (weight.name for weight in plan.weights))
    for weight in plan.weights:
        if min(weight.shape, default=0) < 0 or (weight.transpose and len(weight.shape) != 2):
            raise InputError(f"the weight '{weight.name}' has an impossible shape")
        if fault := weight.quantization_fault:
            raise InputError(f"the weight '{weight.name}' is impossible: {fault}")
    _check_state(plan)
    if not _unique("programs", (program.arch for program in plan.programs)):
        raise InputError("the plan has no program")
    for program in plan.programs:
        if program.arch not in TARGETS:
            raise InputError(f"the architecture '{program.arch}' is unknown")
        kernels = _unique("kernels", (kernel.name for kernel in program.kernels))
        launches = program.launches
        if unknown := {launch.kernel for launch in launches} - kernels:
            raise InputError(f"a launch names the kernel '{min(unknown)}', which {program.arch} lacks")
        if any((launch.kernel == LIBRARY) != bool(launch.library) for launch in launches):
            raise InputError(f"a launch of {program.arch} is half a kernel's and half a library's")
        if unknown := {slot.weight for slot in program.slots} - weights:
            raise InputError(f"a slot names the weight '{min(unknown)}', which the plan lacks")
        for bucket in program.buckets:
            for tensor in plan.inputs + plan.outputs:
                if unknown := set().union(*map(names_in, tensor.shape)) - bucket.dims.keys():
                    raise InputError(f"'{tensor.name}' uses the dim '{min(unknown)}', which a bucket lacks")
        if program.movers:
            _check_movers(plan, program, program.movers)
    for name, content in plan.assets.items():
        if not (isinstance(name, str) and isinstance(content, bytes)):
            raise InputError(f"the asset {name!r} must be bytes under a name, not {type(content).__name__}")


def _check_state(plan: Plan) -> None:
    given: tuple[Tensor | Weight, ...] = (*plan.inputs, *plan.weights)
    others = {each.name for each in given}
    if shared := _unique("state tensors", (tensor.name for tensor in plan.state)) & others:
        raise InputError(f"the state '{min(shared)}' has the name of an input or a weight")
    for tensor in plan.state:
        sizes = (plan.state_dims.get(size) if isinstance(size, str) else size for size in tensor.shape)
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            raise InputError(f"the state '{tensor.name}' has an impossible shape")


def _check_movers(plan: Plan, program: Program, movers: Movers) -> None:
    tensors = [tensor.name for tensor in plan.inputs + plan.outputs]
    for bucket in program.buckets:
        own = movers.inward.launch.arguments[len(bucket.dims) + len(tensors) :]
        if {each.name for each in bucket.fixed} != {*tensors, SIZES} or bucket.scratch_bytes:
            raise InputError(f"a bucket of {program.arch} lacks the fixed buffers of its movers")
        if own != tuple(map(Pointer, (SIZES, *tensors[: len(plan.inputs)]))):
            raise InputError(f"the mover of {program.arch} does not take the plan's inputs")


def _unique(what: str, names: Iterable[str]) -> set[str]:
    counts = Counter(names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"two {what} are named '{repeated[0]}'")
    return set(counts)
