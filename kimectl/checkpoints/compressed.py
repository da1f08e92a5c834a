"""The layouts of weights that come quantised: compressed-tensors, GPTQ and AWQ.

In the first, `w` is `w_packed` or `w` itself, with companions whose names start with its own. In the others,
`layer.weight` is `layer.qweight`, beside `layer.qzeros` and `layer.scales`.
Errors' texts continue a sentence that starts with the weight.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import ceil_div, format_shape
from kimectl.base.tensors import Weight
from kimectl.checkpoints.codes import EXPANDED, Codes, checked_values
from kimectl.checkpoints.config import ModelConfig
from kimectl.tensorio.mapped import LazyTensor, fetch, take_rows
from kimectl.tensorio.values import Values

Tensors = Mapping[str, LazyTensor]

PACKED, QWEIGHT = "_packed", "qweight"
# Both multiply the codes, whatever the second's name suggests, unless a config says that it divides.
SCALES = ("_scale", "_scale_inv")

_BYTE_SCHEMES: dict[DType | str, str] = {DType.E4M3: "fp8", DType.I8: "int8"}
# Which field of an AWQ word holds each of its eight rows.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def takes_codes(weight: Weight) -> bool:
    return bool(weight.quantization) or EXPANDED in weight.ignore


def packed_names(name: str) -> list[str]:
    """What its codes may be called."""
    layer, dot, leaf = name.rpartition(".")
    return [name + PACKED, *([layer + dot + QWEIGHT] if leaf == "weight" else [])]


def plain_name(name: str) -> str:
    """The unquantised tensor's, if this is the name of packed codes."""
    layer, dot, leaf = name.rpartition(".")
    return f"{layer}{dot}weight" if leaf == QWEIGHT else name.removesuffix(PACKED)


def code_keys(key: str, tensors: Tensors) -> list[str]:
    """The codes that stand for `key`, and then their companions; or nothing."""
    packed = next((name for name in packed_names(key) if name in tensors), "")
    if packed.endswith(QWEIGHT):
        layer = packed.removesuffix(QWEIGHT)
        return [layer + leaf for leaf in (QWEIGHT, "qzeros", "scales", "g_idx") if layer + leaf in tensors]
    scales = [key + suffix for suffix in SCALES if key + suffix in tensors][:1]
    if not packed and not (scales and isinstance(dtype := tensors[key].dtype, DType) and dtype.bytes == 1):
        return []
    others = (key + suffix for suffix in ("_shape", "_zero_point", "_g_idx"))
    return [packed or key, *scales, *(name for name in others if name in tensors)]


def keys_of(weight: Weight, key: str, tensors: Tensors) -> list[str]:
    """The tensors that give `weight` under the name `key`: that one alone, or codes and their companions."""
    return (takes_codes(weight) and code_keys(key, tensors)) or [key]


def packed_floats(key: str, tensors: Tensors) -> str:
    """The name of the format whose codes are packed in bytes."""
    scales = tensors.get(key + SCALES[0])
    return "NVFP4" if scales and scales.dtype is DType.E4M3 else "MXFP4"


def is_symmetric(zero_points: LazyTensor) -> bool:
    """Packed ones are offset, so that all bits zero mean the most negative point."""
    return zero_points.dtype is not DType.I32 and not fetch(zero_points.load()).any()


def compressed_values(weight: Weight, key: str, tensors: Tensors, config: ModelConfig) -> Values:
    small = weight.quantization
    codes = read_codes(key, tensors, config, weight.shape, small.bits if small else 4)
    # GPT-2 stores its matrices transposed, and its quantisers turn them back.
    if weight.transpose and not (codes.name.endswith(QWEIGHT) and config.model_type == "gpt2"):
        raise InputError("says `transpose: true`, but a quantised checkpoint's rows cannot become columns")
    if codes.shape != weight.shape:
        raise InputError(
            f"needs shape {format_shape(weight.shape)}, but '{codes.name}' holds {format_shape(codes.shape)}"
        )
    return checked_values(weight, codes, config)


def read_codes(
    key: str, tensors: Tensors, config: ModelConfig, shape: tuple[int, ...] | None = None, bits: int = 4
) -> Codes:
    """`shape` and `bits` are those expected, since compressed-tensors' packed words tell neither."""
    name = code_keys(key, tensors)[0]
    if name.endswith(QWEIGHT):
        codes = _gptq_or_awq(name.removesuffix(QWEIGHT), tensors, config)
    else:
        codes = _compressed_tensors(key, name, tensors, shape, bits)
    if not (isinstance(dtype := codes.scales.dtype, DType) and dtype.is_float):
        raise InputError(f"needs floats as its scales, and '{codes.scales_name}' is {dtype}")
    if config.is_asymmetric and not codes.zeros and f"{key}_zero_point" not in tensors:
        raise InputError(f"lacks '{key}_zero_point', although {config.path} says `symmetric: false`")
    if config.is_reordered and not codes.order and codes.tiling(config).width < codes.shape[-1]:
        raise InputError(f"lacks its `g_idx`, although {config.path} says that its columns are reordered")
    if codes.scales_name.endswith(SCALES[1]) and config.divides_by_scales:
        with np.errstate(all="ignore"):
            return replace(
                codes, scales=LazyTensor.of(np.asarray(1 / fetch(codes.scales.load()).astype("f4")))
            )
    return codes


def _fields(words: Array, bits: int) -> Array:
    """Each word's, from the lowest, along the last axis."""
    octets: Array = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(*words.shape[:-1], -1)


def _word_rows(load: Callable[[], Array], flip: int = 0) -> Callable[[int, int], Array]:
    return lambda start, stop: np.ascontiguousarray(take_rows(load(), start, stop)).view(np.uint8) ^ flip


def _compressed_tensors(
    key: str, name: str, tensors: Tensors, shape: tuple[int, ...] | None, bits: int
) -> Codes:
    stored = tensors[name]
    if name == key and stored.dtype not in _BYTE_SCHEMES:
        raise InputError(
            f"is quantised from floats of 16 bits or more, or from int8 or e4m3 codes, not {stored.dtype}"
        )
    if name != key and stored.dtype is not DType.I32:
        form = packed_floats(key, tensors) if stored.dtype is DType.U8 else stored.dtype
        raise InputError(f"comes packed as {form} in '{name}'; only int4 and int8 packed in i32 load")
    if len(stored.shape) < 2 or 0 in stored.shape:
        raise InputError(f"needs a matrix of codes, and '{name}' has shape {format_shape(stored.shape)}")
    if tensor := tensors.get(f"{key}_shape"):
        if not isinstance(tensor.dtype, DType) or tensor.dtype.is_float or math.prod(tensor.shape) < 2:
            raise InputError(f"needs '{key}_shape' to hold a whole number for each axis")
        stated = tuple(int(each) for each in fetch(tensor.load().reshape(-1)[:8]).tolist())
        if shape and shape != stated:
            raise InputError(f"needs shape {format_shape(shape)}, but '{key}_shape' is {list(stated)}")
        shape = stated
    if name == key:
        kind, shape = _BYTE_SCHEMES[stored.dtype], stored.shape
    else:
        shape = shape or (*stored.shape[:-1], stored.shape[-1] * 32 // bits)
        shapes = {
            each: (*shape[:-1], shape[-1] * each // 32) for each in range(1, 9) if shape[-1] * each % 32 == 0
        }
        found = next((each for each in shapes if shapes[each] == stored.shape), None)
        if not found:
            wanted = format_shape(shapes.get(bits, shape))
            raise InputError(f"needs '{name}' to have shape {wanted}, not {format_shape(stored.shape)}")
        kind = _integers(name, found)
    if not (scales := next((key + suffix for suffix in SCALES if key + suffix in tensors), None)):
        raise InputError(f"comes as {kind} codes without their scales; give '{key}_scale' too")
    rows = _word_rows(stored.load, 0x80 if stored.dtype is DType.I8 else 0)
    codes = Codes(name, kind, shape, rows, scales, tensors[scales], order=tensors.get(f"{key}_g_idx"))
    zeros = tensors.get(f"{key}_zero_point")
    return (
        replace(codes, zeros=_zero_points(codes, key, zeros)) if zeros and not is_symmetric(zeros) else codes
    )


def _integers(name: str, bits: float) -> str:
    if bits not in (4, 8):
        raise InputError(f"has {bits:g}-bit codes in '{name}', and only those of 4 and 8 bits load")
    return f"int{bits:g}"


def _zero_points(codes: Codes, key: str, zeros: LazyTensor) -> Callable[[], Array]:
    """They are signed, or else packed down the columns and offset as the codes are."""
    shape, middle = codes.scales.shape, codes.middle
    bits = middle.bit_length()
    packed = middle and len(shape) > 1 and zeros.dtype is DType.I32
    if packed and zeros.shape == (*shape[:-2], ceil_div(shape[-2] * bits, 32), shape[-1]):
        return lambda: _fields(fetch(zeros.load()).mT, bits)[..., : shape[-2]].mT
    fits = zeros.shape == shape or math.prod(zeros.shape) == math.prod(shape) == 1
    if not (middle and fits and np.isin(fetch(zeros.load()), np.arange(-middle, middle)).all()):
        raise InputError(
            f"has zero points in '{key}_zero_point' that do not fit its {codes.kind} codes and scales"
        )
    return lambda: fetch(zeros.load()).astype(np.int16) + middle


def _gptq_or_awq(layer: str, tensors: Tensors, config: ModelConfig) -> Codes:
    """Both hold [K, N]. GPTQ packs its words along K, and AWQ along N."""
    name, method, form = layer + QWEIGHT, config.method, config.packing
    if absent := [layer + leaf for leaf in ("qzeros", "scales") if layer + leaf not in tensors]:
        raise InputError(f"comes as GPTQ or AWQ codes in '{name}', but without '{absent[0]}'")
    words, zeros, scales = (tensors[layer + leaf] for leaf in (QWEIGHT, "qzeros", "scales"))
    matrices = all(len(each.shape) == 2 and 0 not in each.shape for each in (words, zeros, scales))
    fits = matrices and words.dtype is zeros.dtype is DType.I32 and zeros.shape[0] == scales.shape[0]
    is_gptq = fits and method != "awq" and words.shape[1] == scales.shape[1]
    is_awq = fits and method != "gptq" and words.shape[0] % 2 == 0
    is_awq = is_awq and 8 * words.shape[1] == 8 * zeros.shape[1] == scales.shape[1]
    if not (is_gptq or is_awq):
        raise InputError(
            f"has a '{name}' that, with its companions, fits neither GPTQ nor AWQ's GEMM packing"
        )
    count = scales.shape[1]
    bits = 32 * zeros.shape[1] // count
    kind = _integers(name, 32 * zeros.shape[1] / count)
    turned = LazyTensor(scales.shape[::-1], scales.dtype, lambda: scales.load().T)
    if is_awq:
        awq = Codes(name, kind, (count, words.shape[0]), partial(_awq_rows, words), layer + "scales", turned)
        return replace(awq, zeros=lambda: _awq_fields(fetch(zeros.load())).T)

    # The first format takes one from each zero point, by a subtraction from the whole word.
    ones, middle = 0xFFFFFFFF // ((1 << bits) - 1), 1 << bits - 1
    stored = np.unique(fetch(zeros.load())).view(np.uint32).tolist()
    symmetric = {"gptq": [ones * (middle - 1)], "gptq_v2": [ones * middle]}
    if not (form := form or next((each for each in symmetric if symmetric[each] == stored), "")):
        raise InputError(
            f"has zero points in '{layer}qzeros', whose meaning depends on GPTQ's `checkpoint_format`; "
            "load it from a folder whose config.json has its `quantization_config`"
        )
    if config.quantization.get("sym") is True and stored != symmetric[form] and stored in symmetric.values():
        raise InputError(f"has zero points in '{layer}qzeros' that contradict `checkpoint_format: {form}`")
    offset = np.uint32(ones if form == "gptq" else 0)
    return Codes(
        name,
        kind,
        (count, words.shape[0] * 32 // bits),
        _word_rows(lambda: words.load().T),
        layer + "scales",
        turned,
        lambda: _fields(fetch(zeros.load()).view(np.uint32) + offset, bits).T,
        tensors.get(layer + "g_idx"),
    )


def _awq_fields(words: Array) -> Array:
    return _fields(words, 4).reshape(len(words), -1, 8)[..., _AWQ_FIELDS].reshape(len(words), -1)


def _awq_rows(stored: LazyTensor, start: int, stop: int) -> Array:
    """Neighbouring columns are paired while they are still in words, which is many times quicker."""
    words = fetch(stored.load()[:, start // 8 : ceil_div(stop, 8)]).view(np.uint32)
    pairs = (words[::2] >> shift & 0x0F0F0F0F | (words[1::2] >> shift & 0x0F0F0F0F) << 4 for shift in (0, 4))
    halves = [np.ascontiguousarray(each.T).view(np.uint8) for each in pairs]
    rows = np.stack([halves[field % 2][:, field // 2 :: 4] for field in _AWQ_FIELDS], axis=1)
    return rows.reshape(-1, len(words) // 2)[start % 8 :][: stop - start]
