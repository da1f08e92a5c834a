"""From the paths BASE and NEW to their plans, by name."""

from collections.abc import Callable
from pathlib import Path

from kimectl.errors import InputError
from kimectl.files import file_error
from kimectl.plan.model import Plan
from kimectl.targets import parse_target

SPECS = (".yaml", ".yml")


def kind_of(path: Path) -> str:
    try:
        path.stat()
    except OSError as error:
        raise file_error("read", path, error) from None
    if path.is_dir():
        return "folder"
    return "bench report" if path.suffix.lower() == ".json" else "plan or spec"


def load_sides(
    base: Path, new: Path, arch: str | None, budgets: Path | None, warn: Callable[[str], None]
) -> tuple[dict[str, Plan], dict[str, Plan]]:
    """Two folders' files pair up by stem. Two files always pair up, under the name of NEW's plan."""
    if not new.is_dir():
        before, after = load_plan(base, arch, warn), load_plan(new, arch, warn)
        return {after.name: before}, {after.name: after}
    # A budgets file is YAML too, and where it lives among NEW's specs, BASE's copy does as well.
    among = budgets and budgets.resolve().parent in (base.resolve(), new.resolve())
    old_files, new_files = (
        list_folder(side, budgets.name if budgets and among else "") for side in (base, new)
    )
    return (
        {name: load_plan(path, arch, warn) for name, path in old_files.items()},
        {name: load_plan(path, arch, warn) for name, path in new_files.items()},
    )


def list_folder(folder: Path, skip: str = "") -> dict[str, Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise file_error("read", folder, error) from None
    found: dict[str, Path] = {}
    for path in paths:
        if path.suffix.lower() not in (".kime", *SPECS) or path.name.startswith(".") or path.name == skip:
            continue
        if found.setdefault(path.stem, path) != path:
            raise InputError(f"{folder} holds both {found[path.stem].name} and {path.name}; keep one of them")
    if not found:
        raise InputError(f"{folder} holds no plan (.kime) and no spec (.yaml)")
    return found


def load_plan(path: Path, arch: str | None, warn: Callable[[str], None]) -> Plan:
    if path.suffix.lower() not in SPECS:
        from kimectl.plan.file import read_plan

        plan = read_plan(path)
        held = [program.arch for program in plan.programs]
        for target in map(parse_target, arch.split(",") if arch else ()):
            if target.name not in held:
                raise InputError(f"{path} has no code for {target.name}, only for {', '.join(held)}")
        return plan
    # Comparing built plans needs no compiler.
    from kimectl import api

    lock = path.with_suffix(".lock")
    return api.compile(path, arch=arch, lock=lock if lock.exists() else None, warn=warn)
