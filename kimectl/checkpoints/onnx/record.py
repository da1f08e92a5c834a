"""What a plan remembers of the ONNX file that it came from, and the tensors that another file gives it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.records import from_data, to_data
from kimectl.base.sizes import Size
from kimectl.base.tensors import Weight
from kimectl.base.text import printable
from kimectl.checkpoints.inferred import as_inferred, as_parameter
from kimectl.checkpoints.names import listing, without_wrappers
from kimectl.checkpoints.onnx import RECORD
from kimectl.checkpoints.onnx.naming import Name, are_equal, name_weights
from kimectl.checkpoints.onnx.uses import Use, Walk
from kimectl.tensorio.mapped import LazyTensor, as_bytes, fetch
from kimectl.tensorio.onnx_file import OnnxFile

_OTHER_GRAPH = "its graph is not the one that the plan came from"


@dataclass(frozen=True)
class _Entry:
    weight: str = ""
    transposed: bool = False
    # For a constant, hashes of its type and shape, and of its values.
    form: str = ""
    values: str = ""


@dataclass(frozen=True)
class Step:
    """A value of the imported graph. `importers/onnx/comparing.py` makes and compares them."""

    op: str  # with the options that are neither sizes nor floats
    dtype: DType
    args: tuple[int, ...] = ()
    sizes: tuple[Size, ...] = ()  # its shape, and then those among its options
    name: str = ""  # of an input or a weight
    numbers: Mapping[str, float] | None = None
    hashes: Mapping[str, str] | None = None  # of a constant, in each type that an export may round it to


@dataclass(frozen=True)
class Computation:
    steps: tuple[Step, ...]
    inputs: Mapping[str, int]  # the step of each
    outputs: Mapping[str, int]
    buckets: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Record:
    graph: str
    uses: tuple[_Entry, ...]
    computation: Computation | None = None


def _short(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def compared_name(name: str) -> str:
    """The same for a weight in every export, though one exporter may keep a name that another drops."""
    return without_wrappers(as_parameter(name))


class OnnxWeights:
    """It can stand for its file's path, so that the file is parsed once however often it is opened."""

    def __init__(self, file: OnnxFile) -> None:
        self.file, self.walk = file, Walk(file)
        self.names = name_weights(file, self.walk)
        self._constants: dict[object, _Entry] = {}

    def __fspath__(self) -> str:
        return str(self.file.path)

    __str__ = __fspath__

    @staticmethod
    def open(path: StrPath) -> "OnnxWeights":
        return path if isinstance(path, OnnxWeights) else OnnxWeights(OnnxFile.read(path))

    def assets(self, computation: Computation | None) -> dict[str, bytes]:
        uses = [
            _Entry(name.text, name.transposed) if (name := self.names.get(use)) else self._constant(use)
            for use in self.walk.uses
        ]
        record = to_data(Record(self.walk.digest, tuple(uses), computation), terse=True)
        return {RECORD: json.dumps(record, separators=(",", ":")).encode()}

    def is_taken_whole(self, weights: Iterable[Weight], is_plain: bool) -> bool:
        """Whether a spec takes all of the file's weights, as that of `init --model` does."""
        sources = {weight.source for weight in weights}
        names = {name.text for name in self.names.values()}
        return names <= sources | {
            key for name, key in self.synonyms(names, is_plain).items() if name in sources
        }

    def synonyms(self, keys: Iterable[str], is_plain: bool) -> dict[str, str]:
        """Other names that these may go by. `is_plain` says that the plan does no work on its parameters.

        A parameter stands for an inferred tensor unless this graph does work on it that another may fold.
        """
        worked_on = {name.text for use, name in self.names.items() if not self.walk.is_used_as_stored(use)}
        found = {as_inferred(key): key for key in keys if key not in worked_on}
        return found | {as_parameter(key): key for key in found.values() if is_plain}

    def record_in(self, assets: Mapping[str, bytes]) -> Record:
        try:
            return from_data(Record, json.loads(assets[RECORD]))
        except (InputError, ValueError, RecursionError):
            raise self.damaged() from None

    @staticmethod
    def damaged() -> InputError:
        return InputError(f"the plan's {RECORD} is damaged; compile it again")

    def tensors(self, assets: Mapping[str, bytes]) -> dict[str, LazyTensor]:
        """By the names that a plan with these assets has for them. `importers.assets` compares the rest."""
        if RECORD in assets:
            if self._has_graph(record := self.record_in(assets)):
                return self._by_place(record)
            self._check_known(record)
        aliases = {name.alias: name.tensor(use) for use, name in self.names.items() if name.alias}
        return aliases | {name.text: name.tensor(use) for use, name in self.names.items()}

    def plan_names(self, record: Record) -> dict[str, set[str]]:
        """For each of its weights, those of the plan that `tensors` gives it to, as they are compared."""
        entries = dict(zip(self.walk.uses, record.uses, strict=True)) if self._has_graph(record) else {}
        found: dict[str, set[str]] = {}
        for use, name in self.names.items():
            given = [entries[use].weight] if entries else [name.text, name.alias]
            found.setdefault(name.text, set()).update(map(compared_name, filter(None, given)))
        return found

    def doubt(self, record: Record) -> str:
        """Why it may be another model than the plan's. Empty if only its weights differ."""
        if not self._has_graph(record):
            return _OTHER_GRAPH
        for use, entry in zip(self.walk.uses, record.uses, strict=True):
            if not entry.weight and self._constant(use) != entry:
                place = f", which {use.slot[0]} '{use.node.name}' reads," if use.node else ""
                return f"'{use.source.name}'{place} has other values, and is a constant in the plan's code"
        return ""

    def _has_graph(self, record: Record) -> bool:
        return (record.graph, len(record.uses)) == (self.walk.digest, len(self.walk.uses))

    def _constant(self, use: Use) -> _Entry:
        if use.source not in self._constants:
            tensor = use.tensor
            values = _short(as_bytes(fetch(tensor.load()))) if isinstance(tensor.dtype, DType) else ""
            form = _short(f"{tensor.dtype} {tensor.shape}".encode())
            self._constants[use.source] = _Entry(form=form[:6], values=values)
        return self._constants[use.source]

    def error(self, cause: str) -> InputError:
        return InputError(
            printable(f"{self.file.path} does not fit the plan: {cause}; compile a plan of its own")
        )

    def _by_place(self, record: Record) -> dict[str, LazyTensor]:
        """In the same graph, each node takes the tensor that the same node reads here, whatever its name."""
        tensors: dict[str, LazyTensor] = {}
        firsts: dict[str, tuple[Use, bool]] = {}
        for use, entry in zip(self.walk.uses, record.uses, strict=True):
            if not entry.weight:
                continue
            tensor = Name(entry.weight, entry.transposed).tensor(use)
            first, transposed = firsts.setdefault(entry.weight, (use, entry.transposed))
            is_same = (first.source, transposed) == (use.source, entry.transposed)
            if not (are_equal(tensors.setdefault(entry.weight, tensor), tensor) or is_same):
                raise self.error(
                    f"its '{first.source.name}' and '{use.source.name}' differ, but the plan holds them as "
                    f"one weight, '{entry.weight}', since they were equal in the file that it came from"
                )
        return tensors

    def _check_known(self, record: Record) -> None:
        known = {compared_name(entry.weight) for entry in record.uses}
        names = dict.fromkeys(name.text for name in self.names.values())
        if unknown := [name for name in names if compared_name(name) not in known]:
            raise self.error(
                f"{_OTHER_GRAPH}, and the plan has no place for {listing(unknown)}. "
                "It is another model, or its exporter has folded other tensors"
            )
