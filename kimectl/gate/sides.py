"""From the paths BASE and NEW to their plans, by name."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.base.files import file_error
from kimectl.base.targets import parse_target
from kimectl.importers.folder import is_model_folder
from kimectl.plan.model import Plan

SPECS = (".yaml", ".yml")

Load = Callable[[Path], Plan]


def kind_of(path: Path) -> str:
    try:
        path.stat()
    except OSError as error:
        raise file_error("read", path, error) from None
    if path.is_dir():
        return "plan or spec" if is_model_folder(path) else "folder"
    return "bench report" if path.suffix.lower() == ".json" else "plan or spec"


def load_sides(
    base: Path, new: Path, budgets: Path | None, load: Load
) -> tuple[dict[str, Plan], dict[str, Plan]]:
    """Two folders' files pair up by their paths. Two files always pair up, under the name of NEW's plan."""
    if kind_of(new) != "folder":
        before, after = load(base), load(new)
        return {after.name: before}, {after.name: after}
    # A budgets file is YAML too, and where it lives among NEW's specs, BASE's copy does as well.
    skipped = [
        budgets.resolve().relative_to(side.resolve())
        for side in (base, new)
        if budgets and budgets.resolve().is_relative_to(side.resolve())
    ]
    old_files, new_files = list_folder(base, skipped, new), list_folder(new, skipped, base)
    return (
        {name: load(path) for name, path in old_files.items()},
        {name: load(path) for name, path in new_files.items()},
    )


def list_folder(
    folder: Path, skipped: Collection[Path] = (), other_side: Path | None = None
) -> dict[str, Path]:
    """Its plans and specs at any depth, by their paths in it without the suffix."""
    found: dict[str, Path] = {}
    for path in _files(folder, {other_side.resolve()} if other_side else set()):
        inside = path.relative_to(folder)
        if path.suffix.lower() not in (".kime", *SPECS) or inside in skipped:
            continue
        if (first := found.setdefault(inside.with_suffix("").as_posix(), path)) != path:
            raise InputError(f"{path.parent} holds both {first.name} and {path.name}; keep one of them")
    if not found:
        raise InputError(f"{folder} holds no plan (.kime) and no spec (.yaml)")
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


def load_plan(path: Path, arch: str | None, use_lock: bool, warn: Callable[[str], None]) -> Plan:
    if path.suffix.lower() not in SPECS and not path.is_dir():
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
