"""`kimectl inspect` of kernels' code: a file's kernels, one's text or mix, and two versions."""

import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Literal, Protocol

from kimectl.base.errors import InputError
from kimectl.base.text import printable
from kimectl.cli.console import print_table, warn
from kimectl.sass.cubin import Entry, read_entries
from kimectl.sass.diff import diff_lines
from kimectl.sass.files import KernelCode
from kimectl.sass.listing import beside_source
from kimectl.sass.mix import instruction_mix, mix_changes
from kimectl.sass.sources import instructions, known_texts, standalone_source, traced_instructions

View = Literal["source", "ptx", "sass", "mix"]

_RESOURCES = {"registers": ">registers", "spill_bytes": ">spill B", "stack_bytes": ">stack B"}
_RESOURCES |= {"shared_bytes": ">shared B"}


class Kernels(Protocol):
    """Those of a plan, or of a file."""

    def labelled(self) -> Mapping[str, KernelCode]: ...

    def pick(self, name: str) -> KernelCode: ...


def show_file(path: Path, kernels: Sequence[KernelCode], as_json: bool) -> None:
    if as_json:
        rows = [asdict(each.function) | {"arch": each.arch, "sha256": each.sha256} for each in kernels]
        print(json.dumps({"source": str(path), "kernels": rows}, indent=2))
        return
    print_table(
        str(path),
        ("kernel", "arch", *_RESOURCES.values(), "code"),
        (
            (
                each.function.name,
                each.arch,
                *(getattr(each.function, name) for name in _RESOURCES),
                each.sha256[:8],
            )
            for each in kernels
        ),
    )


def show_kernel(kernel: KernelCode, view: View, as_json: bool) -> None:
    if view == "mix":
        _print_mix(kernel, as_json)
    elif view == "sass":
        code = traced_instructions(kernel, warn)
        print(printable(f"// {kernel.function.name} on {kernel.arch}: {len(code)} instructions"))
        print("\n".join(beside_source(code, known_texts(kernel))))
    else:
        print(_text(kernel, view).rstrip("\n"))


def _text(kernel: KernelCode, view: View) -> str:
    if view == "source":
        return standalone_source(kernel, warn)
    if not kernel.ptx:
        raise InputError(f"there is no PTX of {kernel.function.name}: a cubin holds only SASS")
    return kernel.ptx


def _print_mix(kernel: KernelCode, as_json: bool) -> None:
    code = instructions(kernel)
    mix, name = instruction_mix(code), kernel.function.name
    if as_json:
        print(
            json.dumps({"kernel": name, "arch": kernel.arch, "instructions": len(code), "mix": mix}, indent=2)
        )
        return
    rows = []
    for kind, counts in mix.items():
        total, opcodes = (
            sum(counts.values()),
            ", ".join(f"{opcode} {count}" for opcode, count in counts.items()),
        )
        rows.append((kind, total, f"{total / len(code):.0%}", opcodes))
    print_table(
        f"{name} on {kernel.arch}: {len(code)} instructions", ("class", ">count", ">share", "opcodes"), rows
    )


def _change(was: object, now: object) -> str:
    return str(now) if was == now else f"{was} → {now}"


def show_difference(old: KernelCode, new: KernelCode, view: View, paths: Sequence[Path]) -> None:
    names = [printable(f"{path}: {each.function.name}") for path, each in zip(paths, (old, new), strict=True)]
    if view == "mix":
        _print_mix_changes(old, new)
        return
    if view == "sass":
        hunks = diff_lines(traced_instructions(old, warn), traced_instructions(new, warn))
        lines = [f"--- {names[0]}", f"+++ {names[1]}", *hunks] if hunks else []
    else:
        before, after = (_text(each, view).split("\n") for each in (old, new))
        lines = list(difflib.unified_diff(before, after, names[0], names[1], lineterm=""))
    same = f"{names[1]} has the same {'instructions' if view == 'sass' else view}"
    if view == "sass" and _entry(old).sha256 != _entry(new).sha256:
        same += ", but other data, branch targets or scheduling"
    print("\n".join(lines) or same)


def _entry(kernel: KernelCode) -> Entry:
    entries = read_entries(kernel.cubin, kernel.function.name)
    return next(each for each in entries if each.symbol == kernel.function.symbol)


def _print_mix_changes(old: KernelCode, new: KernelCode) -> None:
    before, after = instructions(old), instructions(new)
    rows = []
    for kind, counts in mix_changes(instruction_mix(before), instruction_mix(after)).items():
        was, now = map(sum, zip(*counts.values(), strict=True))
        changed = (f"{opcode} {_change(*pair)}" for opcode, pair in counts.items() if pair[0] != pair[1])
        rows.append((kind, was, now, f"{now - was:+}" if now != was else "", ", ".join(changed)))
    title = (
        f"{_change(old.function.name, new.function.name)}: {_change(len(before), len(after))} instructions"
    )
    print_table(title, ("class", ">old", ">new", ">change", "opcodes"), rows)


def show_differences(old: Kernels, new: Kernels, paths: Sequence[Path]) -> None:
    """A row for each pair of kernels, and then the mix and the instructions of those that differ."""
    before, after = old.labelled(), new.labelled()
    if len(before) == len(after) == 1:
        before = dict(zip(after, before.values(), strict=True))
    # Launches that share their kernels on both sides share a row.
    pairs: dict[tuple[str, ...], list[str]] = {}
    for label in {**after, **before}:
        names = (side[label].function.name if label in side else "" for side in (before, after))
        pairs.setdefault(tuple(names), []).append(label)
    rows, changed = [], []
    for label, *alike in pairs.values():
        was, now = before.get(label) or after[label], after.get(label) or before[label]
        state = "same" if was.sha256 == now.sha256 else "changed"
        state = "added" if label not in before else "removed" if label not in after else state
        resources = (_change(getattr(was.function, name), getattr(now.function, name)) for name in _RESOURCES)
        rows.append((f"{label}, and {len(alike)} more" if alike else label, state, *resources))
        if state == "changed" and was.cubin and now.cubin:  # a call of cuBLASLt has none
            changed.append((was, now))
    print_table(f"{paths[0]} → {paths[1]}", ("kernel", "code", *_RESOURCES.values()), rows)
    for was, now in changed:
        _print_mix_changes(was, now)
        show_difference(was, now, "sass", paths)
        print()
