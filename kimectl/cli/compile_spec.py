"""`kimectl compile` for specs, models' folders and ONNX files."""

import logging
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.base.errors import InputError, KimeError
from kimectl.base.text import format_bytes
from kimectl.build.builder import Builder, LockOption, lock_beside
from kimectl.build.sources import Source, read_source
from kimectl.cli.arguments import is_model
from kimectl.cli.console import progress_bars, warn
from kimectl.cli.outputs import check_output
from kimectl.cli.plans import check_plan_output, checkpoint_files, quantization_lines
from kimectl.importers.card import TOKENIZER
from kimectl.plan.model import Plan
from kimectl.planner.kernels import Progress
from kimectl.spec.load import parse_overrides

# The spec that this thread is building.
_building: ContextVar[Path] = ContextVar("building")


@dataclass(frozen=True)
class CompileOptions:
    architectures: list[str]
    dtype: str | None
    quantize: str | None
    batch_invariant: bool
    weights: str | None
    strip: bool
    dims: list[str]
    tune: bool
    lock: Path | None
    locks_beside: bool
    no_lock: bool
    cluster: str | None
    gpus: list[str]

    def lock_of(self, spec: Path) -> LockOption:
        if self.no_lock:
            return False
        if self.locks_beside and is_model(spec):
            raise InputError(f"--locks is for specs' files; name a lock for {spec} with --lock")
        return lock_beside(spec) if self.locks_beside else self.lock

    def read(self, spec: Path, warn: Callable[[str], None]) -> Source:
        dims = parse_overrides(self.dims)
        source = read_source(
            spec, warn, dims, self.lock_of(spec), self.dtype, self.batch_invariant, self.quantize
        )
        if self.strip:
            return replace(source, weights=None, imported=None)
        return source.with_weights(self.weights, warn)

    def builder(self, warn: Callable[[str], None], progress: Progress | None = None) -> Builder:
        return Builder(warn, progress, self.architectures, self.tune, cluster=self.cluster, gpu=self.gpus)


def _plan_name(spec: Path) -> str:
    if not os.path.isdir(spec):
        return f"{spec.stem}.kime"
    from kimectl.importers.folder import model_name

    return f"{model_name(spec)}.kime"


def _check_outputs(spec: Path, output: Path, request: CompileOptions) -> None:
    lock = request.lock_of(spec)
    if is_model(spec):
        inputs = [*checkpoint_files(str(spec)), *([Path(lock)] if lock else [])]
    else:
        inputs = [spec, Path(lock or lock_beside(spec))]
    check_plan_output(output, request.weights, inputs)
    if lock and request.tune:
        check_output(Path(lock), ())


def _keep_weights(source: Source, output: Path, request: CompileOptions) -> None:
    from kimectl.plan.file import holds_weights

    is_bare = source.weights is None and not source.imported
    if is_bare and source.spec.weights and not request.strip and holds_weights(output):
        raise InputError(
            f"cannot write {output}: it holds weights, and the new plan would have none; "
            "add --weights, or --strip to drop them"
        )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _summary(plan: Plan, output: Path) -> str:
    lines = [f"wrote {output} ({format_bytes(output.stat().st_size)})"]
    for program in plan.programs:
        tuned = any(step.tuned for bucket in program.buckets for step in bucket.steps)
        counts = f"{_counted(len(program.buckets), 'bucket')}, {_counted(len(program.kernels), 'kernel')}"
        lines.append(f"  {program.arch}: {counts}, {'tuned' if tuned else 'not tuned'}")
    if lossless := {weight.name: weight.bytes for weight in plan.weights if weight.lossless}:
        held = sum(slot.bytes for slot in plan.programs[0].slots if slot.weight in lossless)
        sizes = f"{format_bytes(held)} on the device, for {format_bytes(sum(lossless.values()))}"
        lines.append(f"  {_counted(len(lossless), 'lossless weight')}: {sizes}")
    if plan.missing:
        lines.append("  stripped: it holds no weights; add them with `kimectl refit`")
    elif plan.weights:
        lines.append(f"  holds {_counted(len(plan.weights), 'weight')}")
    if TOKENIZER in plan.assets:
        lines[-1] += "; carries the tokenizer"
    return "\n".join(lines + quantization_lines(plan, plan.values))


def _compile_one(spec: Path, output: Path, request: CompileOptions) -> None:
    _check_outputs(spec, output, request)
    source = request.read(spec, warn)
    _keep_weights(source, output, request)
    values = source.values()
    with progress_bars() as progress, request.builder(warn, progress) as builder:
        plan = source.build(builder, values)
    plan.save(output, strip=request.strip)
    print(_summary(plan, output))


def _outputs(specs: list[Path], folder: Path, request: CompileOptions) -> dict[Path, Path]:
    if request.lock:
        raise InputError("a lock file holds one spec's choices; use --locks for the one beside each spec")
    if folder.suffix.lower() == ".kime":
        raise InputError(
            f"cannot write {len(specs)} plans to {folder}; with several specs, -o names a folder"
        )
    owners: dict[Path, Path] = {}
    for spec in specs:
        output = folder / _plan_name(spec)
        if output in owners:
            raise InputError(f"{owners[output]} and {spec} would both be written to {output}; rename one")
        _check_outputs(spec, output, request)
        owners[output] = spec
    return {spec: output for output, spec in owners.items()}


def _about_spec(message: object) -> str:
    spec = _building.get()
    return str(message) if f"{spec}:" in str(message) else f"{spec}: {message}"


def _compile_many(outputs: dict[Path, Path], request: CompileOptions) -> None:
    parse_overrides(request.dims)  # a fault in these is no one spec's

    def warn_of_spec(message: str) -> None:
        warn(_about_spec(message))

    def build(spec: Path) -> str | KimeError:
        _building.set(spec)
        try:
            source = request.read(spec, warn_of_spec)
            _keep_weights(source, outputs[spec], request)
            plan = source.build(builder, source.values())
            plan.save(outputs[spec], strip=request.strip)
            return _summary(plan, outputs[spec])
        except KimeError as error:
            return type(error)(_about_spec(error))

    failures: dict[Path, KimeError] = {}
    summaries = []
    with progress_bars() as progress, request.builder(warn_of_spec) as builder:
        progress("specs", 0, len(outputs))
        for spec, result in zip(outputs, builder.executor.map(build, outputs), strict=True):
            if isinstance(result, KimeError):
                failures[spec] = result
                print(f"error: {result}", file=sys.stderr)
            else:
                summaries.append(result)
            progress("specs", len(failures) + len(summaries), len(outputs))
    # Not before, since a live progress bar takes standard output over.
    for summary in summaries:
        print(summary)
    if failures:
        worst = max(failures.values(), key=lambda error: error.exit_status)
        raise type(worst)(f"{len(failures)} of {len(outputs)} specs failed: {', '.join(map(str, failures))}")


def compile_specs(specs: list[Path], output: Path | None, request: CompileOptions) -> None:
    if bool(request.lock) + request.locks_beside + request.no_lock > 1:
        raise InputError("--lock, --locks and --no-lock exclude each other")
    if request.strip and request.weights is not None:
        raise InputError("--weights and --strip exclude each other")
    if request.cluster:
        logging.disable()  # Dask logs a traceback for each fault that we go on to report
    if len(specs) == 1:
        _compile_one(specs[0], output or Path(_plan_name(specs[0])), request)
    else:
        _compile_many(_outputs(specs, output or Path(), request), request)
