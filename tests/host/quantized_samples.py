"""Weights that are hard to quantise, and checkpoints that come quantised."""

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.tensors import SCHEMES, Quantization, Weight


def quantized(scheme, group, shape=(6, 256), dtype=DType.BF16, source="w", transpose=False):
    return Weight("w", shape, dtype, source, transpose, Quantization(scheme, group))


def awkward(weight, seed=0):
    """Random rows, then rows of zeros, ties, subnormals, the largest numbers and every magnitude."""
    random, dtype = np.random.default_rng(seed), weight.dtype.numpy
    rows = random.standard_normal((weight.rows, weight.columns)).astype(dtype)
    largest = SCHEMES[weight.quantization.scheme][1]
    most = int(np.array(weight.dtype.largest, dtype).view(np.uint16))
    signs = random.integers(0, 2, weight.columns).astype(np.uint16) << 15
    rows[0] = signs.view(dtype)
    rows[1] = random.integers(-4 * largest, 4 * largest, weight.columns) / 4
    rows[1, ::32] = largest
    for row, (low, high) in enumerate([(0, 4), (0, 200), (most - 3, most + 1), (0, most + 1)], 2):
        rows[row] = (random.integers(low, high, weight.columns).astype(np.uint16) | signs).view(dtype)
    return rows.reshape(weight.shape)


def packed(codes, bits):
    """Element i of a word is at bit i * bits, with half its range added."""
    fields = (codes.astype(np.int64) + (1 << bits - 1)).reshape(*codes.shape[:-1], -1, 32 // bits)
    return (fields << np.arange(0, 32, bits)).sum(axis=-1).astype(np.uint32).view(np.int32)


def checkpoint(weight, tile, scale_shape=None, pack=True, scale_name="_scale", seed=0):
    """Tensors in which each `tile` of rows and columns has a scale, and the values that they stand for."""
    random, small = np.random.default_rng(seed), weight.quantization
    *stack, rows, columns = weight.shape
    if small.scheme == "fp8":
        codes = (random.standard_normal(weight.shape) * 100).clip(-448, 448).astype(DType.E4M3.numpy)
    else:
        codes = random.integers(-small.largest - 1, small.largest + 1, weight.shape).astype(np.int8)
    scales = random.uniform(0.1, 0.2, (*stack, -(-rows // tile[0]), -(-columns // tile[1]))) / small.largest
    scales = scales.astype(small.scale_dtype(weight.dtype).numpy)
    spread = scales.astype(np.float32).repeat(tile[0], -2).repeat(tile[1], -1)[..., :rows, :columns]
    tensors = {scale_name: scales if scale_shape is None else scales.reshape(scale_shape)}
    if pack and small.scheme != "fp8":
        tensors |= {"_packed": packed(codes, small.bits), "_shape": np.array(weight.shape)}
    else:
        tensors[""] = codes
    values = (codes.astype(np.float32) * spread).astype(weight.dtype.numpy)
    return {weight.source + suffix: tensor for suffix, tensor in tensors.items()}, values


def with_zero_points(layout, shape, bits, width, layer="l.", symmetric=False, reordered=False, seed=0):
    """A layer's tensors, its `quantization_config`, and the f16 values that they stand for."""
    random, (rows, columns), middle = np.random.default_rng(seed), shape, 1 << bits - 1
    grid, groups = (rows, -(-columns // width)), np.arange(columns, dtype=np.int32) // width
    groups = random.permutation(groups) if reordered else groups
    codes = random.integers(-middle, middle, shape)
    zeros = np.zeros(grid, int) if symmetric else random.integers(-middle, middle, grid)
    scales = (random.uniform(0.1, 0.2, grid) / middle).astype(np.float16)
    values = ((codes - zeros[:, groups]) * scales[:, groups].astype(float)).astype(np.float16)
    config = {"quant_method": layout.removesuffix("_v2"), "bits": bits, "group_size": width}
    if layout == "awq":
        order = np.arange(rows).reshape(-1, 4, 2).mT.reshape(-1)  # 0, 2, 4, 6, 1, 3, 5, 7
        tensors = {
            "qweight": packed(codes[order].T, 4),
            "qzeros": packed(zeros[order].T, 4),
            "scales": scales.T,
        }
    elif layout.startswith("gptq"):
        ones = packed(np.full(32 // bits, 1 - middle), bits) if layout == "gptq" else 0
        tensors = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T, bits) - ones}
        tensors |= {"scales": scales.T, "g_idx": groups}
        config |= {"checkpoint_format": layout}
    else:
        tensors = {"weight": codes.astype(np.int8), "weight_zero_point": zeros.astype(np.int8)}
        if layout == "packed":
            tensors = {"weight_packed": packed(codes, bits), "weight_zero_point": packed(zeros.T, bits).T}
        tensors |= {"weight_scale": scales} | ({"weight_g_idx": groups} if reordered else {})
        weights = {"num_bits": bits, "group_size": width}
        config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    return {layer + name: np.ascontiguousarray(each) for name, each in tensors.items()}, config, values


def embedding_spec(ids="ids", rows=300, scheme="int8", id_type="i64"):
    return {
        "dtype": "bf16",
        "inputs": {"ids": {"shape": [37], "dtype": id_type}},
        "weights": {"table": {"shape": [rows, 160], "quantize": scheme}, "g": [160]},
        "ops": {"x": f"embedding({ids}, table) * 3", "y": "rms_norm(x, g)"},
        "outputs": ["x", "y"],
    }


def bits(array):
    return np.ascontiguousarray(array).view(np.uint8)
