"""Specs of one attention, with each of its features, and values for them."""

from dataclasses import dataclass, field, replace

import numpy as np

from kimectl.base.dtypes import parse_dtype
from kimectl.families.table import FAMILIES, Choice
from kimectl.families.task import Task
from kimectl.spec.check import check_spec
from tests.documents import typed

# Around the edges of tiles, with empty ones between.
RAGGED = (1, 0, 63, 64, 65, 0, 0, 300, 128, 7, 129, 193)
SPARE_ROWS = 70


@dataclass(frozen=True)
class Case:
    """`queries` and `keys` are a length for each packed sequence, or one for a whole batch."""

    queries: int | tuple[int, ...]
    keys: int | tuple[int, ...] | None = None
    options: str = ""
    size: int = 64
    heads: int = 4
    kv_heads: int = 2
    batch: int = 3
    dtype: str = "bf16"
    extras: dict = field(default_factory=dict)  # the shapes of `bias` and `mask`
    shown: int = 0  # the mask hides all keys after so many, as padding does, and no others
    output: str | None = None  # its dtype
    settings: dict = field(default_factory=dict)  # of the spec

    @property
    def packed(self):
        return isinstance(self.queries, tuple)

    @property
    def dims(self):
        keys = self.queries if self.keys is None else self.keys
        if self.packed:
            return {"b": len(keys), "m": sum(self.queries) + SPARE_ROWS, "n": sum(keys) + SPARE_ROWS}
        return {"b": self.batch, "m": self.queries, "n": keys}

    @property
    def spec(self):
        lead, length = [] if self.packed else ["b"], "m" if self.keys is None else "n"
        inputs = {"q": [*lead, "m", self.heads, self.size]}
        inputs |= {name: [*lead, length, self.kv_heads, self.size] for name in "kv"}
        inputs |= {name: typed(_EXTRA_TYPES[name], *shape) for name, shape in self.extras.items()}
        inputs |= {name: typed("i32", "b") for name in self.ends}
        given = [f"{name}={name}" for name in (*self.extras, *self.ends)]
        line = f"attention({', '.join(filter(None, ['q, k, v', self.options, *given]))})"
        dims = {name: [size] for name, size in self.dims.items() if name in ("b", "m", length)}
        document = {"dtype": self.dtype, "dims": dims, "inputs": inputs, "ops": {"y": line}, "outputs": ["y"]}
        return check_spec(document | self.settings, "attention")

    @property
    def task(self):
        spec = self.spec
        task = Task.of(spec.lines[0], spec)
        return replace(task, outputs=(replace(task.output, dtype=parse_dtype(self.output or self.dtype)),))

    @property
    def ends(self):
        lengths = {"ends": self.queries, "key_ends": self.keys} if self.packed else {}
        return {name: np.cumsum(each, dtype=np.int32) for name, each in lengths.items() if each is not None}

    def inputs(self, seed=0):
        """With NaN wherever it must change nothing."""
        random, arrays = np.random.default_rng(seed), self.ends
        for tensor in self.spec.inputs:
            shape = [self.dims.get(extent, extent) for extent in tensor.shape]
            values = random.standard_normal(shape, np.float32)
            arrays.setdefault(
                tensor.name, (values > -0.5 if tensor.name == "mask" else values).astype(tensor.dtype.numpy)
            )
        if "mask" in arrays:
            hidden = slice(self.shown, None) if self.shown else slice(5, None, 7)
            arrays["mask"][..., : self.shown], arrays["mask"][..., hidden] = True, False
            arrays["k"][:, hidden], arrays["v"][:, hidden] = np.inf, np.nan
        for name in "qkv" if self.packed else "":
            arrays[name][-SPARE_ROWS:] = np.nan
        return arrays


_EXTRA_TYPES = {"bias": "f16", "mask": "bool"}

CASES = {
    "plain": Case(197),
    "many tiles": Case(130, batch=40, heads=12, kv_heads=12, size=32),
    "causal": Case(450, options="causal=True", size=128, dtype="f16", heads=12),
    "more keys": Case(70, 333, "causal=True, scale=0.2", size=256),
    "fewer keys": Case(300, 90, "causal=True", size=96),
    "one query": Case(1, 700, size=128, heads=8),
    "window": Case(600, options="window=64", size=80),
    "one-sided window": Case(150, 500, "window=[100, 0]", size=160, dtype="f16"),
    "softcap": Case(200, options="softcap=2.5, causal=True", size=40),
    "bias": Case(150, 170, extras={"bias": [4, "m", "n"]}),
    "padding": Case(530, extras={"mask": ["b", 1, 1, "m"]}, shown=300),
    "key mask": Case(140, extras={"mask": ["b", 1, 1, "m"]}, size=32),
    "everything": Case(
        90, 210, "window=[150, 9], softcap=20", extras={"bias": ["n"], "mask": ["b", 4, "m", "n"]}
    ),
    "packed": Case(RAGGED),
    "packed small heads": Case(RAGGED * 9, size=32, heads=12, kv_heads=12, dtype="f16"),
    "packed window": Case(RAGGED, options="window=64"),
    "packed keys": Case(RAGGED, RAGGED[::-1], "causal=True", size=128),
    "packed bias": Case(RAGGED, extras={"bias": [4, 300, 300]}),
    "f32 output": Case(130, size=72, output="f32"),
    "f32": Case(RAGGED, options="causal=True", dtype="f32"),
    "odd size": Case(70, 45, size=21, extras={"mask": ["m", "n"]}),
}


def choices(case, target):
    """Of all three families."""
    task, names = case.task, ("attention", "portable_attention", "plain_attention")
    scored = ((name, FAMILIES[name].candidates(task, case.dims, target)) for name in names)
    return {
        name: [Choice(name, settings) for _, settings in sorted(found, key=lambda each: each[0])]
        for name, found in scored
        if found
    }
