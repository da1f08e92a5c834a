"""Llama in PyTorch at its best: stacked projections, a static cache, and each layer as two functions.

Attention lies between the two, so one compilation serves every layer and every backend.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from kimectl.base.tensors import Quantization
from tests.perf.exponents import pool

Tensors = dict[str, Any]

# Inductor's options. With the last, it also writes and tunes its own kernels for products of one row.
MODES: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "compiled": {},
    "autotuned": {"coordinate_descent_tuning": True},
}
_WORDS, _HEAD, _FINAL = "model.embed_tokens", "lm_head", "model.norm"
_DRAWN_ROWS = 8192
_STACKS = (
    ("input_layernorm",),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("post_attention_layernorm",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def _before(
    x: Any, added: Any, gain: Any, qkv: Any, eps: float, cos: Any, sin: Any, keys: Any, values: Any, at: Any
) -> tuple[Any, Any]:
    x, (batch, kv_heads, _, size) = x + added, keys.shape
    heads = functional.linear(functional.rms_norm(x, gain.shape, gain, eps), qkv)
    heads = heads.view(batch, len(at), -1, size)
    both = heads[:, :, :-kv_heads]
    turned = torch.addcmul(both * cos, both.roll(size // 2, -1), sin)
    keys[:, :, at] = turned[:, :, -kv_heads:].transpose(1, 2)
    values[:, :, at] = heads[:, :, -kv_heads:].transpose(1, 2)
    return x, turned[:, :, :-kv_heads].contiguous()


def _after(x: Any, a: Any, out: Any, gain: Any, gate_up: Any, down: Any, eps: float) -> tuple[Any, Any]:
    x = x + functional.linear(a, out)
    gate, up = functional.linear(functional.rms_norm(x, gain.shape, gain, eps), gate_up).chunk(2, -1)
    return x, functional.linear(functional.silu(gate) * up, down)


def _ending(x: Any, added: Any, gain: Any, head: Any, eps: float) -> tuple[Any, Any]:
    logits = functional.linear(functional.rms_norm(x + added, gain.shape, gain, eps), head)
    return logits, logits.argmax(-1)


def _frequencies(config: Mapping[str, Any]) -> Any:
    size = config["head_dim"]
    plain = config["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    if not (scaling := config.get("rope_scaling")):
        return plain
    turns = plain * scaling["original_max_position_embeddings"] / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(plain / scaling["factor"], plain, ((turns - low) / (high - low)).clamp(0, 1))


def dequantized(weight: Any, form: Quantization) -> Any:
    """The values that a plan holds for it, by the steps in docs/quantization.md."""
    groups = weight.float().unflatten(-1, (-1, form.group))
    scales = groups.abs().amax(-1, keepdim=True) / groups.new_tensor([form.largest])
    scales = scales.to(weight.dtype).float() if form.bits == 4 else scales
    codes = (groups / scales).clamp_(-form.largest, form.largest)
    codes = codes.to(torch.float8_e4m3fn).float() if form.scheme == "fp8" else codes.round_()
    return codes.mul_(scales).flatten(-2).to(weight.dtype)


class Llama:
    """Seeded bf16 weights that keep activations near 1. `named` has them as a checkpoint does, as views."""

    def __init__(self, config: Mapping[str, Any], device: str) -> None:
        self.config, self._device = config, device
        self._generator = torch.Generator(device).manual_seed(0)
        self._pool = torch.tensor(pool(), device=self._device)
        self.named: Tensors = {}
        hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        self._head = _WORDS if config["tie_word_embeddings"] else _HEAD
        for name in dict.fromkeys((_WORDS, self._head)):
            self._seed([name], [config["vocab_size"]], hidden)
        self._seed([_FINAL], [hidden])
        shapes: list[tuple[list[int], int]] = [([hidden], 0), ([queries, keys, keys], hidden)]
        shapes += [([hidden], queries), ([hidden], 0), ([inner, inner], hidden), ([hidden], inner)]
        self._layers = [
            [self._seed(names, *shape) for names, shape in zip(layer, shapes, strict=True)]
            for layer in self._layer_names()
        ]

    def _layer_names(self) -> Iterator[list[list[str]]]:
        for layer in range(self.config["num_hidden_layers"]):
            yield [[f"model.layers.{layer}.{name}" for name in stack] for stack in _STACKS]

    def _seed(self, names: list[str], rows: list[int], columns: int = 0) -> Any:
        """With no columns, a norm's gain. A matrix has a trained model's exponents."""
        stack = torch.empty(
            (sum(rows), columns) if columns else rows, dtype=torch.bfloat16, device=self._device
        )
        if columns:
            values = (self._pool * columns**-0.5).to(stack.dtype)
            for part in stack.split(_DRAWN_ROWS):
                picks = torch.randint(len(values), part.shape, generator=self._generator, device=self._device)
                part.copy_(values[picks])
        else:
            stack.normal_(1, 0.1, generator=self._generator)
        self.named |= {f"{name}.weight": part for name, part in zip(names, stack.split(rows), strict=True)}
        return stack

    def _cache(self, batch: int, length: int, dtype: Any) -> Any:
        shape = batch, self.config["num_key_value_heads"], length, self.config["head_dim"]
        return [torch.zeros(shape, dtype=dtype, device=self._device) for _ in "kv"]

    def caches(self, batch: int, length: int) -> list[Any]:
        return [self._cache(batch, length, torch.bfloat16) for _ in self._layers]

    def _turns(self, first: int, stop: int, dtype: Any) -> tuple[Any, Any, Any]:
        """The cosines, the sines with their signs, and the positions."""
        at = torch.arange(first, stop)
        angles = at[:, None, None] * _frequencies(self.config)
        cos, sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)
        return cos.to(self._device, dtype), sin.to(self._device, dtype), at.to(self._device)

    def _layer(self, parts: Any, x: Any, added: Any, weights: Any, turns: Any, cache: Any) -> tuple[Any, Any]:
        (cos, sin, at), eps = turns, self.config["rms_norm_eps"]
        x, q = parts[0](x, added, *weights[:2], eps, cos, sin, *cache, at)
        a = functional.scaled_dot_product_attention(
            q.transpose(1, 2), *cache, is_causal=len(at) > 1, enable_gqa=True
        )
        x, added = parts[1](x, a.transpose(1, 2).reshape(len(x), -1).contiguous(), *weights[2:], eps)
        return x, added

    def step(self, ids: Any, caches: list[Any], first: int, mode: str) -> Callable[[], Any]:
        """A call that takes `ids` as the tokens from `first` on: one for each row, or else all from 0.

        It attends over the whole caches, gives the last logits, and replaces the last ids by the next.
        """
        parts: list[Any] = [_before, _after, _ending]
        if (options := MODES[mode]) is not None:
            parts = [torch.compile(each, dynamic=False, options=options) for each in parts]
        turns = self._turns(first, first + ids.shape[1], torch.bfloat16)
        words, gain, head = (self.named[f"{name}.weight"] for name in (_WORDS, _FINAL, self._head))
        nothing = words.new_zeros(ids.numel(), words.shape[1])

        def call() -> Any:
            x, added = functional.embedding(ids.view(-1), words), nothing
            for weights, cache in zip(self._layers, caches, strict=True):
                x, added = self._layer(parts, x, added, weights, turns, cache)
            last = (each.view(*ids.shape, -1)[:, -1] for each in (x, added))
            logits, ids[:, -1] = parts[2](*last, gain, head, self.config["rms_norm_eps"])
            return logits

        return call

    def logits(self, ids: Any, count: int, dtype: Any, forms: Mapping[str, Quantization]) -> Any:
        """Of each row's last `count` tokens, with no cache kept. `forms` names the quantised matrices."""

        def held(name: str) -> Any:
            weight, form = self.named[name := f"{name}.weight"], forms.get(name)
            return (dequantized(weight, form) if form else weight).to(dtype)

        x = held(_WORDS)[ids.reshape(-1)]
        added, cache = torch.zeros_like(x), self._cache(len(ids), ids.shape[1], dtype)
        layer = partial(
            self._layer, (_before, _after), turns=self._turns(0, ids.shape[1], dtype), cache=cache
        )
        for stacks in self._layer_names():
            x, added = layer(x, added, [torch.cat([*map(held, names)]) for names in stacks])
        x, added = (each.view(*ids.shape, -1)[:, -count:] for each in (x, added))
        return _ending(x, added, held(_FINAL), held(self._head), self.config["rms_norm_eps"])[0].float()
