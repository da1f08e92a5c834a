"""What can be compiled: a spec's file, a dict, a model's folder, or a traced model."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.tensors import Weight
from kimectl.build.builder import Builder, LockFile, LockOption, find_lock
from kimectl.checkpoints.loading import load_values
from kimectl.checkpoints.names import listing
from kimectl.plan.model import Plan
from kimectl.spec.load import load_spec, spec_from_dict
from kimectl.spec.model import Spec
from kimectl.tensorio.formats import is_onnx, needing_onnx
from kimectl.tensorio.values import Values

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from kimectl.importers.onnx import OnnxWeights
    from kimectl.importers.traced.graph import Traced
    from kimectl.importers.traced.writer import Imported

Compilable: TypeAlias = "StrPath | Mapping[str, Any] | ExportedProgram"
Tracer: TypeAlias = "Callable[[Mapping[str, object]], Traced]"


@dataclass(frozen=True)
class Source:
    spec: Spec
    lock: LockFile | None
    weights: StrPath | None = None  # a folder brings its own
    assets: Mapping[str, bytes] = field(default_factory=dict)
    imported: "Imported | None" = None  # of a traced model: its spec's text, and its own weights

    def with_weights(self, weights: StrPath | None, warn: Callable[[str], None]) -> "Source":
        if weights is None:
            return self
        from kimectl.importers.assets import assets_for, parsed_once

        source = replace(self, weights=(weights := parsed_once(weights)))
        if is_onnx(weights) and not self.assets:
            source = source._remembering(weights)
        return replace(source, assets=assets_for(self.spec.inputs, source.assets, weights, warn))

    def _remembering(self, weights: StrPath) -> "Source":
        """With the record of the ONNX file, if the spec seems to have been written for it."""
        with needing_onnx():
            from kimectl.importers.onnx import OnnxWeights, import_like

        # The `from:` names of a spec are its author's word, but a traced model's are nobody's.
        model = OnnxWeights.open(weights)
        if not model.is_taken_whole(self.spec.weights, is_plain=not self.imported):
            return self
        try:
            imported = import_like(model, self.spec)
        except InputError:  # a spec that was written by hand may implement what the importer does not
            return replace(self, assets=model.assets(None))
        return replace(self, assets=_record(model, imported), imported=self.imported or imported)

    def values(self) -> dict[str, Values]:
        if self.weights is None:
            return self.imported.values() if self.imported else {}
        values = load_values(self.spec.weights, self.weights, assets=self.assets)
        return values | self._constants([each for each in self.spec.weights if each.name not in values])

    def _constants(self, weights: Sequence[Weight]) -> dict[str, Values]:
        """Those that are in no checkpoint, and that only importing the model gives."""
        imported = self.imported
        if weights and not imported and self.weights is not None and is_onnx(self.weights):
            from kimectl.importers.onnx import import_like

            imported = import_like(self.weights, self.spec)
        tensors = imported.tensors if imported else {}
        if lacking := [each for each in weights if each.source not in tensors]:
            raise InputError(
                f"{self.weights} does not give {listing([each.name for each in lacking])}, which the spec's "
                "model holds as a constant or an unsaved buffer; compile that model itself, give its plan as "
                f"the weights, or add the tensor to the checkpoint as '{lacking[0].source}'"
            )
        return imported.values(weights) if imported else {}

    def build(self, builder: Builder, values: Mapping[str, Values] | None = None) -> Plan:
        return replace(builder.build(self.spec, values, self.lock), assets=self.assets)


def read_source(
    source: Compilable,
    warn: Callable[[str], None],
    dims: Mapping[str, object] | None = None,
    lock: LockOption = None,
    dtype: object = None,
    batch_invariant: bool = False,
    quantize: str | None = None,
) -> Source:
    """Only a spec's file has a lock beside it."""
    named = None if lock is None or lock is False else LockFile(lock, named=True)
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        from kimectl.importers.folder import read_folder

        folder = read_folder(source)
        spec = folder.spec(warn, dtype, batch_invariant, dims, quantize=quantize)
        return Source(spec, named, source, folder.assets)
    read, model = _onnx_tracer(source, warn) or (_tracer(source, warn), None)
    if read:
        from kimectl.importers.traced.writer import import_model

        if quantize is not None:
            raise InputError(
                "--quantize is for a model's folder; in a traced model's spec, write `quantize:`"
            )
        imported = import_model(read, dims, dtype, warn, batch_invariant)
        return Source(
            imported.spec, named, assets=_record(model, imported) if model else {}, imported=imported
        )
    if isinstance(source, Mapping):
        found = Source(spec_from_dict(source, dims), named)
    else:
        found = Source(load_spec(source, dims), find_lock(source, lock, overridden=bool(dims)))
    for key, value in {
        "dtype": dtype,
        "quantize": quantize,
        "batch_invariant": batch_invariant or None,
    }.items():
        if value is not None:
            raise InputError(f"--{key.replace('_', '-')} is for a model's folder; in a spec, write `{key}:`")
    return found


def _onnx_tracer(source: object, warn: Callable[[str], None]) -> "tuple[Tracer, OnnxWeights] | None":
    """As `_tracer`, with the opened file."""
    if not (isinstance(source, str | os.PathLike) and is_onnx(source)):
        return None
    with needing_onnx():
        from kimectl.importers.onnx import OnnxWeights, read_onnx
    model = OnnxWeights.open(source)
    return (lambda dims: read_onnx(model, dims, warn)), model


def _record(model: "OnnxWeights", imported: "Imported") -> Mapping[str, bytes]:
    from kimectl.importers.onnx import computation_of

    return model.assets(computation_of(imported.traced, imported.results))


def _tracer(source: object, warn: Callable[[str], None]) -> "Tracer | None":
    """For a traced model, what reads it with the given dims."""
    if isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(".pt2"):
        raise InputError(
            f"{os.fsdecode(source)}: loading a .pt2 file unpickles it, which can run any code; "
            "if you trust it, call kimectl.compile(torch.export.load(path)) in Python"
        )
    # Whoever holds one of PyTorch's objects has imported it.
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.export.ExportedProgram):
        from kimectl.importers.exported.program import read_program

        return lambda dims: read_program(source, dims)
    if torch and isinstance(source, torch.nn.Module):
        raise InputError("a module must be exported first: give torch.export.export(module.eval(), (x,))")
    return None
