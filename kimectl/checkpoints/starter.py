"""The text of a starting spec for a checkpoint."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.checkpoints.config import Config
from kimectl.checkpoints.layers import Block, Layers, Linear, matching, stated_activation
from kimectl.checkpoints.opening import Checkpoint
from kimectl.checkpoints.unused import foreign_form
from kimectl.spec import limits

MOST_MATRICES = 16

_LAYER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,5})(?=\.)")
# transformers' activations as expressions of a line.
_ACTIVATIONS = {
    **{
        name: name + "({0})"
        for name in ("relu", "silu", "gelu", "gelu_tanh", "leaky_relu", "sigmoid", "tanh")
    },
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh({0})"
    ),
    "gelu_python": "gelu({0})",
    "swish": "silu({0})",
    "quick_gelu": "{0} * sigmoid(1.702 * {0})",
    "relu2": "relu({0}) * relu({0})",
    "relu6": "clamp({0}, 0, 6)",
    "gelu_10": "clamp(gelu({0}), -10, 10)",
    "hardswish": "{0} * clamp({0} + 3, 0, 6) / 6",
    "linear": "({0})",
}
_GATED_ACTIVATIONS = {"swiglu": "silu({0})", "geglu": "gelu({0})", "reglu": "relu({0})"}


@dataclass
class StarterSpec:
    """A spec's sections, as YAML text by name."""

    title: str
    dims: dict[str, object] = field(default_factory=lambda: {"tokens": "[1, 16, 128, 1024]"})
    inputs: dict[str, str] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)
    ops: dict[str, str] = field(default_factory=dict)
    dtypes: set[DType | str] = field(default_factory=set)  # of the checkpoint's matrices

    def product(self, name: str, layer: Linear, operand: str, shape: Sequence[int | str]) -> str:
        """Declares the layer's weights, and returns its expression."""
        self.dtypes.add(layer.dtype)
        source = self._quoted(layer.source) + ", transpose: true" * layer.transpose
        self.weights[name] = f"{{shape: [{shape[0]}, {shape[1]}], from: {source}}}"
        if not layer.bias:
            return f"linear({operand}, {name})"
        self.weights[f"{name}_bias"] = f"{{shape: [{shape[0]}], from: {self._quoted(layer.bias)}}}"
        return f"linear({operand}, {name}) + {name}_bias"

    def _quoted(self, source: str) -> str:
        # A JSON string is a YAML string too, whatever it holds.
        source = _LAYER.sub("{layer}", source, count=1) if "layer" in self.dims else source
        return json.dumps(source, ensure_ascii=False)

    def text(self) -> str:
        # bf16 has the range of f32, so wider checkpoints convert to it without overflow.
        dtype = DType.F16 if self.dtypes == {DType.F16} else DType.BF16
        note = "" if self.dtypes == {dtype} else "  # the checkpoint's values are rounded to it"
        lines = [f"# {self.title[0].upper()}{self.title[1:]}.", f"dtype: {dtype}{note}"]
        for section in ("dims", "inputs", "weights", "ops"):
            lines += [
                f"{section}:",
                *(f"  {name}: {value}" for name, value in getattr(self, section).items()),
            ]
        return "\n".join([*lines, f"outputs: [{', '.join(name for name in self.ops if name[0] == 'y')}]\n"])


def draft_spec(checkpoint: Checkpoint, pattern: str) -> StarterSpec | None:
    """The first feed-forward block whose names match, or else the first matrices that do."""
    names, layers = matching(filter(_expressible, checkpoint.tensors), pattern), Layers(checkpoint.tensors)
    if block := layers.first_block(names):
        if block.between:
            raise InputError(
                f"{checkpoint.title} has {block.between!r} inside its feed-forward block, a step that init "
                "cannot write; start from a --template, and write that line yourself"
            )
        return _block(block, checkpoint.config)
    if form := foreign_form(names, checkpoint):  # its scales or factors would pass for layers
        raise InputError(f"{checkpoint.title} {form}")
    found = list(itertools.islice(filter(None, map(layers.linear, names)), MOST_MATRICES + 1))
    return _linears(found[:MOST_MATRICES], len(found) > MOST_MATRICES) if found else None


def _expressible(name: str) -> bool:
    """Whether `from:` can hold the name. There, braces mark a placeholder."""
    plain = name.isprintable() and name == name.strip() and not {"{", "}"} & set(name)
    return plain and 0 < len(name) < limits.TEXT_CHARACTERS - len("{layer}")


def _block(block: Block, config: Config) -> StarterSpec:
    gated = len(block.widening) > 1
    draft = StarterSpec(
        f"a {'gated' if gated else 'two-layer'} feed-forward block, without its norm and residual"
    )
    draft.dims |= {"hidden": block.down.outputs, "inner": block.down.inputs}
    if number := _LAYER.search(block.down.source):
        draft.dims["layer"] = number[0]
    draft.inputs["x"] = "[tokens, hidden]"
    first = draft.product("gate" if gated else "up", block.widening[0], "x", ("inner", "hidden"))
    stated = stated_activation(config, block.down.source)
    name, formulas = stated or block.usual_activation, _ACTIVATIONS | (_GATED_ACTIVATIONS if gated else {})
    if name not in formulas:
        raise InputError(
            f"{config.path} names the activation {name[:60]!r}, which init cannot write; "
            "start from a --template, and write that line yourself"
        )
    if formulas[name].count("{0}") > 1:
        draft.ops["a"], first = first, "a"
    hidden = formulas[name].format(first)
    if gated:
        up = draft.product("up", block.widening[1], "x", ("inner", "hidden"))
        hidden += f" * ({up})" if block.widening[1].bias else f" * {up}"
    draft.ops["h"] = hidden
    if not stated:
        draft.title += f"; no config.json names its activation, so {name} is a guess"
        draft.ops["h"] += "  # check this activation"
    draft.ops["y"] = draft.product("down", block.down, "h", ("hidden", "inner"))
    return draft


def _linears(layers: Sequence[Linear], more: bool) -> StarterSpec:
    several, one_width = len(layers) > 1, len({layer.inputs for layer in layers}) == 1
    draft = StarterSpec(
        f"{len(layers)} linear layer{'s' * several}{'; --match chooses among the rest' * more}"
    )
    for index, layer in enumerate(layers, start=1):
        suffix, operand = str(index) * several, "x" if one_width else f"x{layer.inputs}"
        draft.inputs[operand] = f"[tokens, {layer.inputs}]"
        draft.ops[f"y{suffix}"] = draft.product(f"w{suffix}", layer, operand, (layer.outputs, layer.inputs))
    return draft
