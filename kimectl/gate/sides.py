"""From the paths BASE and NEW to their plans or kernels, by name."""

import filecmp
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Generic, TypeVar

from kimectl.base.errors import InputError
from kimectl.base.files import KERNELS, StrPath, file_error
from kimectl.base.targets import DEFAULT_TARGET, parse_target
from kimectl.callables.loading import is_python
from kimectl.gate.verdicts import VANISHED, Check, Verdict, some
from kimectl.importers.folder import is_model_folder
from kimectl.nvrtc.headers import find_headers
from kimectl.nvrtc.model import Job, Options, read_source
from kimectl.plan.model import Plan
from kimectl.sass.files import KernelCode, is_kernel_file, is_source, read_kernels
from kimectl.spec.kernel_tensors import MissingReference
from kimectl.spec.load import load_spec
from kimectl.spec.model import Document, KernelOptions
from kimectl.tensorio.formats import is_onnx

SPECS = (".yaml", ".yml")

Load = Callable[[Path], Plan]
Content = TypeVar("Content")


class Kind(StrEnum):
    PLAN = "plan or spec"
    KERNELS = "kernel file"
    REPORT = "bench report"
    CASES = "Python file"
    FOLDER = "folder"


_IN_FOLDERS = {Kind.PLAN: (".kime", *SPECS), Kind.KERNELS: (".cu", ".ptx", ".cubin")}


@dataclass(frozen=True)
class Side:
    path: Path
    warn: Callable[[str], None]
    options: Options = field(default_factory=Options)  # for kernels' sources
    # For a side from git: its messages as users should see them, and whether the revision lacks it.
    spell: Callable[[str], str] = str
    is_absent: bool = False
    is_from_git: bool = False
    # The one case of a Python file that is wanted, and the root of its version where git says what that is.
    case: str = ""
    tree: Path | None = None


@dataclass(frozen=True)
class Sides(Generic[Content]):
    base: Mapping[str, Content]
    new: Mapping[str, Content]
    paths: Mapping[str, Path]  # NEW's
    failures: Sequence[Check]  # of the files that could not be loaded
    notes: Sequence[str]

    @property
    def are_whole(self) -> bool:
        """Whether both are there, and were loaded in full."""
        return bool(self.base) and not self.failures


def kind_of(path: Path) -> Kind:
    try:
        path.stat()
    except OSError as error:
        raise file_error("read", path, error) from None
    if path.is_dir():
        return Kind.PLAN if is_model_folder(path) else Kind.FOLDER
    if is_python(path):
        return Kind.CASES
    if is_kernel_file(path):
        return Kind.KERNELS
    return Kind.REPORT if path.suffix.lower() == ".json" else Kind.PLAN


def content_kind(base: Side, new: Side, skipped: Collection[Path]) -> Kind:
    """What the sides are, or hold. Kernel files that lie among specs are taken for the specs' sources."""
    kind = kind_of(new.path)
    if not base.is_absent and (old := kind_of(base.path)) is not kind:
        raise InputError(f"{base.path} is a {old} and {new.path} is a {kind}; give two of a kind")
    if kind is not Kind.FOLDER:
        return kind
    for kind in _IN_FOLDERS:
        if any(_listings(base, new, kind, skipped)):
            return kind
    raise InputError(f"{new.path} holds no plan (.kime), no spec (.yaml) and no kernel (.cu, .ptx, .cubin)")


def _listings(
    base: Side, new: Side, kind: Kind, skipped: Collection[Path]
) -> tuple[dict[str, Path], dict[str, Path]]:
    # Budgets and waivers are YAML too, and where they live among NEW's specs, BASE's copies do as well.
    inside = [
        path.resolve().relative_to(side.path.resolve())
        for side in (base, new)
        for path in skipped
        if path.resolve().is_relative_to(side.path.resolve())
    ]
    before = {} if base.is_absent else _listing(base.path, kind, inside, new.path)
    return before, _listing(new.path, kind, inside, base.path)


def load_sides(
    base: Side, new: Side, kind: Kind, skipped: Collection[Path], load: Callable[[Side, Path], Content]
) -> Sides[Content]:
    """Two folders' files pair up by their paths. Two files always pair up, under NEW's name."""
    notes = [f"{base.spell(str(base.path))} does not exist, so all of NEW is new."] if base.is_absent else []
    if kind_of(new.path) is Kind.FOLDER:
        old_files, new_files = _listings(base, new, kind, skipped)
        if not new_files:
            raise InputError(f"{new.path} holds no {kind}")
        if not (old_files or notes):
            notes.append(f"{base.spell(str(base.path))} holds no {kind}, so all of NEW is new.")
        after, errors = _load_all(new, new_files, load)
        if not after:
            raise next(iter(errors.values()))
    else:
        content = load(new, new.path)
        name = content.name if isinstance(content, Plan) else new.path.name
        old_files, new_files = {} if base.is_absent else {name: base.path}, {name: new.path}
        after, errors = {name: content}, {}
    failures = [
        Check(name, {}, "load", Verdict.BROKEN, f"NEW: {_brief(error)}") for name, error in errors.items()
    ]
    before, old_errors = _load_all(
        base, {name: path for name, path in old_files.items() if name not in errors}, load
    )
    for name, error in old_errors.items():
        is_compiled = old_files[name].suffix.lower() in SPECS or is_source(old_files[name])
        # One file that was typed, and does not load, may well be the wrong file.
        if kind_of(new.path) is not Kind.FOLDER and not (is_compiled and base.is_from_git):
            raise error
        cause = base.spell(_brief(error))
        if not is_compiled:
            failures.append(Check(name, {}, "load", Verdict.BROKEN, f"BASE: {cause}"))
        elif name not in after:
            failures.append(Check(name, {}, "load", Verdict.VANISHED, f"{VANISHED}; in BASE: {cause}"))
        # The change that mends a source must pass. But a missing file may be the fault of BASE's copy alone.
        elif lacking := _files_named(base, old_files[name])[False] & _files_named(new, new_files[name])[True]:
            reason = f"BASE lacks {min(lacking)}, so nothing was compared: {cause}"
            failures.append(Check(name, {}, "load", Verdict.UNDECIDED, reason))
        else:
            reason = f"BASE does not compile, so NEW is judged as new: {cause}"
            failures.append(Check(name, {}, "load", Verdict.PASS, reason))
    for name in before if base.is_from_git else ():
        if borrowed := _borrowed(base, new, old_files[name]):
            reason = (
                f"BASE reads {borrowed} from the working tree, where it has changed; "
                "name it by a relative path, or through a folder of headers"
            )
            failures.append(Check(name, {}, "load", Verdict.UNDECIDED, reason))
    return Sides(before, after, new_files, failures, notes)


def _load_all(
    side: Side, files: Mapping[str, Path], load: Callable[[Side, Path], Content]
) -> tuple[dict[str, Content], dict[str, InputError]]:
    loaded, errors = {}, {}
    for name, path in files.items():
        try:
            loaded[name] = load(side, path)
        except InputError as error:
            errors[name] = error
    return loaded, errors


def _brief(error: InputError) -> str:
    return some([line.strip() for line in str(error).splitlines() if line.strip(" ^~")], " | ")


def _borrowed(base: Side, new: Side, path: Path) -> Path | None:
    """A changed file that an absolute path, a link or --pre-include takes from outside BASE's checkout."""
    assert base.tree and new.tree
    for file in (Path(found).resolve() for _, found in _files_read(base, path) if found):
        # The installed kimectl compiles both sides, even if it lies in the repository.
        if file.is_relative_to(new.tree) and not file.is_relative_to(KERNELS):
            old = base.tree / (inside := file.relative_to(new.tree))
            if old.is_file() and not filecmp.cmp(old, file, shallow=False):
                return inside
    return None


def _files_named(side: Side, path: Path) -> dict[bool, set[str]]:
    """By whether they are there."""
    named: dict[bool, set[str]] = {True: set(), False: set()}
    for name, found in _files_read(side, path):
        named[bool(found)].add(name)
    return named


def _files_read(side: Side, path: Path) -> Iterator[tuple[str, StrPath | None]]:
    """The sources, headers and references that a spec or a source names, with the paths of those found."""
    sources: list[tuple[Path, Options | KernelOptions]] = [(path, side.options)] if is_source(path) else []
    if path.suffix.lower() in SPECS:
        try:
            spec = load_spec(path)
        except InputError as error:
            yield from [(error.name, None)] if isinstance(error, MissingReference) else ()
            return
        sources = [(each.source, each.options) for each in spec.kernels.values()]
        if isinstance(spec.document, Document):
            yield from ((Path(each.path).name, each.path) for each in spec.document.code.values())
    for source, declared in sources:
        yield source.name, source if source.is_file() else None
        with suppress(InputError):
            options = Options(include_dirs=declared.include_dirs, flags=declared.flags)
            headers = find_headers(Job(read_source(source), DEFAULT_TARGET, options))
            yield from ((include.name, found) for include, found in headers.paths.items())


def list_folder(folder: Path) -> dict[str, Path]:
    """Its plans and specs."""
    if not (found := _listing(folder, Kind.PLAN, (), None)):
        raise InputError(f"{folder} holds no plan (.kime) and no spec (.yaml)")
    return found


def _listing(folder: Path, kind: Kind, skipped: Collection[Path], other_side: Path | None) -> dict[str, Path]:
    """At any depth, by their paths in it. A plan or a spec goes without its suffix."""
    found: dict[str, Path] = {}
    for path in _files(folder, {other_side.resolve()} if other_side else set()):
        inside = path.relative_to(folder)
        if path.suffix.lower() not in _IN_FOLDERS[kind] or inside in skipped:
            continue
        name = inside.with_suffix("") if kind is Kind.PLAN else inside
        if (first := found.setdefault(name.as_posix(), path)) != path:
            raise InputError(f"{path.parent} holds both {first.name} and {path.name}; keep one of them")
    return found


def _files(folder: Path, barred: set[Path]) -> Iterator[Path]:
    """All that are not hidden. Links are followed, unless they lead to a folder on the way here."""
    barred = barred | {folder.resolve()}
    try:
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                yield path
            elif path.resolve() not in barred:
                yield from _files(path, barred)
    except OSError as error:
        raise file_error("read", folder, error) from None


def load_kernels(side: Side, path: Path, arch: str | None) -> tuple[KernelCode, ...]:
    return read_kernels(path, arch, side.options)


def load_plan(path: Path, arch: str | None, use_lock: bool, warn: Callable[[str], None]) -> Plan:
    if path.suffix.lower() not in SPECS and not (path.is_dir() or is_onnx(path)):
        from kimectl.plan.file import read_plan

        plan = read_plan(path)
        held = [program.arch for program in plan.programs]
        for target in map(parse_target, arch.split(",") if arch else ()):
            if target.name not in held:
                raise InputError(f"{path} has no code for {target.name}, only for {', '.join(held)}")
        return plan
    # Comparing built plans needs no compiler.
    from kimectl.build import api

    return api.compile(path, arch=arch, lock=None if use_lock else False, warn=warn)
