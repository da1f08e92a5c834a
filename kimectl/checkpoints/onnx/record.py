"""What a plan remembers of the ONNX file that it came from, and the tensors that another file gives it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.records import from_data, to_data
from kimectl.base.tensors import Weight
from kimectl.base.text import printable
from kimectl.checkpoints.names import listing, without_wrappers
from kimectl.checkpoints.onnx import RECORD
from kimectl.checkpoints.onnx.naming import Name, are_equal, name_weights
from kimectl.checkpoints.onnx.uses import Use, Walk
from kimectl.tensorio.mapped import LazyTensor, as_bytes, fetch
from kimectl.tensorio.onnx_file import OnnxFile


@dataclass(frozen=True)
class _Entry:
    weight: str = ""
    transposed: bool = False
    # For a constant, hashes of its type and shape, and of its values.
    form: str = ""
    values: str = ""


@dataclass(frozen=True)
class _Record:
    graph: str
    inputs: str  # a hash of their fixed sizes
    uses: tuple[_Entry, ...]


def _short(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


class OnnxWeights:
    def __init__(self, file: OnnxFile) -> None:
        self.file, self.walk = file, Walk(file)
        self.names = name_weights(file, self.walk)
        self._constants: dict[object, _Entry] = {}

    def assets(self) -> dict[str, bytes]:
        uses = [
            _Entry(name.text, name.transposed) if (name := self.names.get(use)) else self._constant(use)
            for use in self.walk.uses
        ]
        record = to_data(_Record(self.walk.digest, self._inputs(), tuple(uses)), terse=True)
        return {RECORD: json.dumps(record, separators=(",", ":")).encode()}

    def assets_if_whole(self, weights: Iterable[Weight]) -> dict[str, bytes]:
        """For a spec that takes all of the file's weights, as that of `init --model` does."""
        sources = {weight.source for weight in weights}
        return self.assets() if all(name.text in sources for name in self.names.values()) else {}

    def tensors(self, assets: Mapping[str, bytes]) -> dict[str, LazyTensor]:
        """By the names that a plan with these assets has for them."""
        if RECORD in assets:
            try:
                record = from_data(_Record, json.loads(assets[RECORD]))
            except (InputError, ValueError, RecursionError):
                raise InputError(f"the plan's {RECORD} is damaged; compile it again") from None
            if (record.graph, len(record.uses)) == (self.walk.digest, len(self.walk.uses)):
                return self._by_place(record)
            self._check_known(record)
        aliases = {name.alias: name.tensor(use) for use, name in self.names.items() if name.alias}
        return aliases | {name.text: name.tensor(use) for use, name in self.names.items()}

    def _inputs(self) -> str:
        shapes = [
            [size if isinstance(size, int) else None for size in each.shape or ()]
            for each in self.walk.inputs
        ]
        return _short(repr(shapes).encode())

    def _constant(self, use: Use) -> _Entry:
        if use.source not in self._constants:
            tensor = use.tensor
            values = _short(as_bytes(fetch(tensor.load()))) if isinstance(tensor.dtype, DType) else ""
            form = _short(f"{tensor.dtype} {tensor.shape}".encode())
            self._constants[use.source] = _Entry(form=form[:6], values=values)
        return self._constants[use.source]

    def _error(self, cause: str) -> InputError:
        return InputError(
            printable(f"{self.file.path} does not fit the plan: {cause}; compile a plan of its own")
        )

    def _by_place(self, record: _Record) -> dict[str, LazyTensor]:
        """In the same graph, each node takes the tensor that the same node reads here, whatever its name."""
        tensors: dict[str, LazyTensor] = {}
        firsts: dict[str, tuple[Use, bool]] = {}
        has_same_sizes = record.inputs == self._inputs()
        for use, entry in zip(self.walk.uses, record.uses, strict=True):
            if not entry.weight:
                self._check_constant(use, entry, has_same_sizes)
                continue
            tensor = Name(entry.weight, entry.transposed).tensor(use)
            first, transposed = firsts.setdefault(entry.weight, (use, entry.transposed))
            is_same = (first.source, transposed) == (use.source, entry.transposed)
            if not (are_equal(tensors.setdefault(entry.weight, tensor), tensor) or is_same):
                raise self._error(
                    f"its '{first.source.name}' and '{use.source.name}' differ, but the plan holds them as "
                    f"one weight, '{entry.weight}', since they were equal in the file that it came from"
                )
        return tensors

    def _check_constant(self, use: Use, entry: _Entry, has_same_sizes: bool) -> None:
        """An export for other sizes has other shapes among its integers, and masks of other sizes."""
        found, dtype = self._constant(use), use.tensor.dtype
        # An export in another float type has the same numbers, but rounded.
        if found == entry or found.form != entry.form:
            return
        if has_same_sizes or (isinstance(dtype, DType) and dtype.is_float):
            place = f", which {use.slot[0]} '{use.node.name}' reads," if use.node else ""
            raise self._error(
                f"'{use.source.name}'{place} has other values, and is a constant in the plan's code"
            )

    def _check_known(self, record: _Record) -> None:
        known = {without_wrappers(entry.weight) for entry in record.uses}
        names = dict.fromkeys(name.text for name in self.names.values())
        if unknown := [name for name in names if without_wrappers(name) not in known]:
            raise self._error(
                f"its graph is not the one that the plan came from, and the plan has no place for "
                f"{listing(unknown)}. It is another model, or its exporter has folded other tensors"
            )
