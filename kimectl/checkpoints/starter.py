"""A starting spec for a checkpoint, whose layers are recognised by their names and shapes."""

import fnmatch
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.records import section
from kimectl.checkpoints.config import ModelConfig, Section
from kimectl.checkpoints.inferred import as_inferred, as_parameter
from kimectl.checkpoints.names import natural_order
from kimectl.checkpoints.opening import Checkpoint
from kimectl.checkpoints.unused import foreign_form
from kimectl.spec import limits
from kimectl.tensorio.mapped import LazyTensor

# A family's usual activation, then its layers' names: the widening ones, and last the narrowing one.
_BLOCKS = (
    ("silu", "gate_proj", "up_proj", "down_proj"),
    ("silu", "w1", "w3", "w2"),
    ("gelu_tanh", "wi_0", "wi_1", "wo"),
    ("relu", "wi", "wo"),
    ("gelu", "intermediate.dense", "output.dense"),
    ("gelu_tanh", "c_fc", "c_proj"),
    ("gelu", "dense_h_to_4h", "dense_4h_to_h"),
    ("gelu", "fc1", "fc2"),
    ("gelu", "lin1", "lin2"),
    ("relu", "linear1", "linear2"),
)
# Narrower types come with scales, which names and shapes do not explain.
_PLAIN_TYPES = (DType.F64, DType.F32, DType.F16, DType.BF16)
_NO_LAYERS = ("_scale", "_scale_inv", "_zero_point", "_bias")  # even where they have two axes
_GPT_WIDENING = ("c_fc.weight", "c_attn.weight")

# Where a config has several of these, the first holds.
_ACTIVATION_KEYS = (
    "hidden_activation",
    "dense_act_fn",
    "feed_forward_proj",
    "mlp_hidden_act",
    "hidden_act",
    "activation_function",
    "activation",
)
# The activations of architectures whose configs may name none, where that is not their layers' usual one.
_DEFAULTS = {"clip": "quick_gelu", "opt": "relu", **dict.fromkeys(("gemma", "siglip", "bloom"), "gelu_tanh")}
# Settings that put more than an activation between a block's products, and the values that do not.
_EXTRA_STEPS = {"swiglu_limit": 0, "activation_sparsity_pattern": 0, "mlp_multipliers": 1}
_SECTION_WORDS = {"visual": "vision", "language": "text", "llm": "text"}

MOST_MATRICES = 16

_LAYER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,5})(?=\.)")
# transformers' activations as expressions of a line.
ACTIVATIONS = {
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


@dataclass(frozen=True)
class Linear:
    source: str
    outputs: int
    inputs: int
    dtype: DType | str
    transpose: bool
    bias: str | None


@dataclass(frozen=True)
class Block:
    usual_activation: str
    widening: tuple[Linear, ...]  # the gate, if there is one, and the up projection
    down: Linear
    between: str | None  # a tensor of some further step, such as a norm, that works on the inner width


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names of which some part matches the glob, with layer 2 before layer 10."""
    found = [name for name in names if pattern in name or fnmatch.fnmatchcase(name, f"*{pattern}*")]
    return sorted(found, key=natural_order)


def stated_activation(config: ModelConfig, tensor: str) -> str | None:
    """The activation, in transformers' words, of the part of the model that holds this tensor."""
    for part in _sections_of(config, tensor):
        if extra := next((key for key in _EXTRA_STEPS if _adds_a_step(part, key)), None):
            raise InputError(
                f"{config.path} sets `{extra}`, which init cannot write; start from a --template"
            )
        family = re.split(r"[\d_]", str(part.get("model_type", "")))[0]
        key = next((key for key in _ACTIVATION_KEYS if isinstance(part.get(key), str)), None)
        if key is None:
            if family in _DEFAULTS:
                return _DEFAULTS[family]
            continue
        name: str = part[key].lower()
        # Gemma's first configs and T5 1.1's say gelu, and their code has always used the tanh form.
        if name == "gated-gelu" or (family, key, name) == ("gemma", "hidden_act", "gelu"):
            return "gelu_tanh"
        return name.removeprefix("gated-")
    return None


def _adds_a_step(part: Section, key: str) -> bool:
    values = part[key] if isinstance(part.get(key), list) else [part.get(key)]
    return any(value not in (None, _EXTRA_STEPS[key]) for value in values)


def _sections_of(config: ModelConfig, tensor: str) -> list[Section]:
    """Those that may describe the tensor, the likeliest first. Each tower of a model has its own."""
    part = config.top
    words = [
        _SECTION_WORDS.get(word, word) for word in (each.partition("_")[0] for each in tensor.split("."))
    ]
    for word in words:
        nested = section(part, f"{word}_config") or section(part, word)
        if nested and word == "text":
            return [nested, part]
        part = nested or part
    if part is config.top and {"vision", "audio"}.intersection(words) and "vocab_size" in part:
        return []  # the config is the language model's alone
    return [section(part, "text_config"), part]


class Layers:
    """Looks only at the tensors that it must, since some shards may be absent."""

    def __init__(self, checkpoint: Mapping[str, LazyTensor]) -> None:
        self._checkpoint, self._names = checkpoint, set(checkpoint)
        # GPT-2 stores [K, N], and its descendants [N, K] under the same names. A widening layer tells which.
        telling = next((name for name in checkpoint if name.endswith(_GPT_WIDENING)), None)
        shape = checkpoint[telling].shape if telling else ()
        self._swapped = len(shape) == 2 and shape[0] < shape[1]

    def linear(self, name: str) -> Linear | None:
        if name.endswith(_NO_LAYERS):
            return None
        stored = self._checkpoint[name]
        if len(stored.shape) != 2 or 0 in stored.shape or stored.dtype not in _PLAIN_TYPES:
            return None
        transpose = self._swapped and name.endswith((*_GPT_WIDENING, "c_proj.weight"))
        outputs, inputs = stored.shape[::-1] if transpose else stored.shape
        bias_name = f"{as_parameter(name).removesuffix('weight')}bias"
        bias = self._checkpoint[bias_name] if bias_name in self._names else None
        fits = bias and bias.shape == (outputs,) and bias.dtype in _PLAIN_TYPES
        return Linear(name, outputs, inputs, stored.dtype, transpose, bias_name if fits else None)

    def first_block(self, names: list[str]) -> Block | None:
        among = set(names)
        for name in names:
            for activation, *stems in _BLOCKS:
                if not f".{as_parameter(name)}".endswith(f".{stems[0]}.weight"):
                    continue
                prefix = as_parameter(name).removesuffix(f"{stems[0]}.weight")
                sources = [f"{prefix}{stem}.weight" for stem in stems]
                sources = [each if each in among else as_inferred(each) for each in sources]
                layers = [layer for source in sources if source in among and (layer := self.linear(source))]
                if len(layers) == len(stems):
                    *widening, down = layers
                    if all((each.outputs, each.inputs) == (down.inputs, down.outputs) for each in widening):
                        return Block(activation, tuple(widening), down, self._between(prefix, down))
        return None

    def _between(self, prefix: str, down: Linear) -> str | None:
        if down.inputs == down.outputs:  # then widths tell nothing
            return None
        for name in self._checkpoint:
            if name.startswith(prefix) and not re.search("att(n|ention)", name.removeprefix(prefix)):
                owner = re.sub("bias$", "weight", name)
                owner = owner if owner in self._names else as_inferred(owner)
                shape = self._checkpoint[owner if owner in self._names else name].shape
                if len(shape) != 2 and shape[:1] == (down.inputs,):
                    return name
        return None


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
        source = self._quoted(layer.source) + (", transpose: true" if layer.transpose else "")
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
        for part in ("dims", "inputs", "weights", "ops"):
            lines += [
                f"{part}:",
                *(f"  {name}: {value}" for name, value in getattr(self, part).items()),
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


def _block(block: Block, config: ModelConfig) -> StarterSpec:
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
    name, formulas = stated or block.usual_activation, ACTIVATIONS | (_GATED_ACTIVATIONS if gated else {})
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
    title = f"{len(layers)} linear {'layers' if several else 'layer'}"
    draft = StarterSpec(f"{title}; --match chooses among the rest" if more else title)
    for index, layer in enumerate(layers, start=1):
        suffix = str(index) if several else ""
        operand = "x" if one_width else f"x{layer.inputs}"
        draft.inputs[operand] = f"[tokens, {layer.inputs}]"
        draft.ops[f"y{suffix}"] = draft.product(f"w{suffix}", layer, operand, (layer.outputs, layer.inputs))
    return draft
