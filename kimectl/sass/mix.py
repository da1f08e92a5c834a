"""A kernel's instructions, counted by what they do. Each counts once, however often it runs."""

import re
from collections import Counter
from collections.abc import Sequence

from kimectl.sass.listing import Instruction

Mix = dict[str, dict[str, int]]  # by class and then by opcode, the most frequent opcode first

# The first pattern that matches an opcode gives its class.
_CLASSES = {
    "tensor core": r"\w*MMA|WARPGROUP\w*|UTC\w+|LDTM|STTM",
    "f64": r"D(ADD|MUL|FMA|SETP|MNMX)",
    "f32": r"F(ADD|MUL|FMA|SET|SETP|SEL|MNMX|CHK|SWZADD)(2|3|32I)?",
    "f16 and bf16": r"H(ADD|MUL|FMA|SET|SETP|MNMX)2(_32I)?|VHMNMX",
    "special function": r"MUFU",
    "conversion": r"[FI]2[FI]P?|FRND",
    "integer and logic": (
        r"V?I(ADD|MAD|MUL|MNMX|ABS|SETP|DP|SCADD)\w*|P?LOP\w*|LEA|SH[FLR]|BMSK|BREV|FLO|POPC|SGXT"
    ),
    "move": r"MOV\w*|SEL|PRMT|C?S2U?R|P2R|R2P|R2UR|LEPC",
    "global memory": r"LDG|STG|LDGSTS|LDGMC|ATOMG|REDG?|UTMA\w+|UBLK\w+",
    "shared memory": r"LDSM?|STSM?|ATOMS|STAS|REDAS",
    "local memory": r"LDL|STL",
    "constant memory": r"U?LDCU?",
    "other memory": r"LD|ST|ATOM|TEX|TLD4?|TX[DQ]|SU(LD|ST|ATOM|RED)|U?CCTL\w*",
    "warp exchange": r"SHFL|VOTEU?|MATCH|C?REDUX|ELECT",
    "synchronisation": r"\w*BAR(_\w+)?|SYNCS|WARPSYNC|FENCE|ACQBULK|PREEXIT|NANOSLEEP",
    "control": r"BR[AX]U?|JM[PX]U?|CALL|RET|EXIT|BSSY|BSYNC|BREAK|BPT|BMOV|YIELD|NOP|KILL|ENDCOLLECTIVE",
    "uniform": r"U\w+",
    "other": r".*",
}


def instruction_mix(code: Sequence[Instruction]) -> Mix:
    mix: Mix = {name: {} for name in _CLASSES}
    # The compiler writes many a move as a multiplication by zero, which would pass for arithmetic.
    opcodes = Counter("IMAD.MOV" if each.operation.startswith("IMAD.MOV") else each.opcode for each in code)
    for opcode, count in opcodes.most_common():
        kind = opcode.rpartition(".")[2]
        mix[next(name for name, pattern in _CLASSES.items() if re.fullmatch(pattern, kind))][opcode] = count
    return {name: counts for name, counts in mix.items() if counts}


def mix_changes(old: Mix, new: Mix) -> dict[str, dict[str, tuple[int, int]]]:
    """By class, each opcode of either side with its old count and its new one."""
    return {
        name: {
            opcode: (old.get(name, {}).get(opcode, 0), new.get(name, {}).get(opcode, 0))
            for opcode in old.get(name, {}) | new.get(name, {})
        }
        for name in _CLASSES
        if name in old or name in new
    }
