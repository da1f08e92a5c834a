"""Two versions of a kernel's instructions, lined up.

One added instruction renumbers registers and labels all through a kernel, so those do not count in lining up.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from kimectl.sass.listing import Instruction

_REGISTER = re.compile(r"\b(U?[RP]|B|SB)\d+\b")
# Branch targets, the kernel's own symbol wherever it is repeated, and a hint to the operand cache.
_UNSTABLE = re.compile(r"(?<=\.L_x_)\d+|(?<=`\()\$[^$]+(?=\$)|(?<=`\()[A-Za-z_]\w*(?=\)$)|\.reuse")
_CONTEXT = 3
# Lining up exactly takes time in proportion to the product of the lengths.
_EXACT_PAIRS = 1 << 20

Run = tuple[int, int, int]  # where it starts on each side, and its length


def diff_lines(old: Sequence[Instruction], new: Sequence[Instruction]) -> list[str]:
    """Hunks as `diff -u` has them. Registers' numbers count only if nothing else differs."""
    exact = [[_UNSTABLE.sub("", each.text) for each in side] for side in (old, new)]
    loose = [[_REGISTER.sub(r"\1", text) for text in side] for side in exact]
    before, after = exact if loose[0] == loose[1] else loose
    rows: list[tuple[str, Instruction]] = []
    renumbered = old_end = new_end = 0
    for old_start, new_start, length in (*_common_runs(before, after), (len(old), len(new), 0)):
        rows += [("-", each) for each in old[old_end:old_start]]
        rows += [("+", each) for each in new[new_end:new_start]]
        rows += [(" ", each) for each in new[new_start : new_start + length]]
        renumbered += sum(exact[0][old_start + step] != exact[1][new_start + step] for step in range(length))
        old_end, new_end = old_start + length, new_start + length
    remark = [f"other instructions that differ only in their registers: {renumbered}"] if renumbered else []
    return [*_hunks(rows), *remark]


def _common_runs(old: Sequence[str], new: Sequence[str]) -> Iterator[Run]:
    """Long kernels are first lined up by their rarer instructions, and then in the gaps between those."""
    old_end = new_end = 0
    is_long = len(old) * len(new) > _EXACT_PAIRS
    for old_start, new_start, length in SequenceMatcher(None, old, new, is_long).get_matching_blocks():
        gaps = old[old_end:old_start], new[new_end:new_start]
        if is_long and len(gaps[0]) * len(gaps[1]) <= _EXACT_PAIRS:
            yield from ((old_end + a, new_end + b, size) for a, b, size in _common_runs(*gaps))
        yield old_start, new_start, length
        old_end, new_end = old_start + length, new_start + length


def _hunks(rows: Sequence[tuple[str, Instruction]]) -> Iterator[str]:
    changed = [index for index, (sign, _) in enumerate(rows) if sign != " "]
    near = {index + step for index in changed for step in range(-_CONTEXT, _CONTEXT + 1)}
    shown = near.intersection(range(len(rows)))
    for index in sorted(shown):
        sign, each = rows[index]
        if index - 1 not in shown:
            yield "@@"
        place = f"  // {each.places[0]}" if each.places and sign != " " else ""
        yield f"{sign} /*{each.offset:04x}*/  {each.text} ;{place}"
