"""Specs with lossless weights, and values that take every way through their code."""

from dataclasses import replace

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.spec.load import spec_from_dict
from kimectl.tensorio.values import ArrayValues
from tests.decoding_specs import FEW_ROWS, few_rows
from tests.documents import typed
from tests.host.product_specs import grouped
from tests.perf.exponents import trained

BF16 = DType.BF16.numpy


def lossless(*shape, **keys):
    return typed("bf16", *shape, quantize="lossless", **keys)


def product(rows, columns, tokens, line="linear(x, w)", **keys):
    weights = {name: lossless(rows, columns) for name in ("w", "v") if f"{name})" in line}
    document = {"dtype": "bf16", "dims": {"m": tokens}, "inputs": {"x": ["m", columns]}, "weights": weights}
    return document | {"ops": {"y": line}, **keys}


def every_pattern(columns=128):
    """Each of the 65,536 three times: among its neighbours, as one of a group's two escapes, and spilled."""
    random, patterns = np.random.default_rng(0), np.arange(1 << 16, dtype=np.uint16)
    groups = trained((1 << 15, 128)).view(np.uint16)
    places = random.random(groups.shape, np.float32).argpartition(2)[:, :2]
    np.put_along_axis(groups, places, random.permutation(patterns).reshape(-1, 2), 1)
    parts = patterns, groups.reshape(-1), random.permutation(patterns)
    return np.concatenate(parts).view(BF16).reshape(-1, columns)


def mixed(shape, seed=0, spilled=0.02):
    """Values near those of a trained weight, with many escapes, and with this share of its rows spilled."""
    random, values = np.random.default_rng(seed), trained(shape, seed).astype(np.float32)
    tiny = random.random(shape) < np.where(random.random((*shape[:-1], 1)) < spilled, 0.2, 0.005)
    return np.where(tiny, values * 2.0 ** -random.integers(20, 60, shape), values).astype(BF16)


def with_values(plan, **arrays):
    """These are not checked, so they may have NaN."""
    weights = [each for each in plan.weights if each.name in arrays]
    values = {each.name: ArrayValues(each, arrays[each.name].view) for each in weights}
    return replace(plan, values={**plan.values, **values})


def with_mixed_values(plan):
    weights = [each for each in plan.weights if each.lossless]
    return with_values(plan, **{each.name: mixed(each.shape, seed) for seed, each in enumerate(weights)})


def few_lossless_rows(name):
    """One of the specs of FEW_ROWS."""
    document = dict(few_rows(*FEW_ROWS[name]).document)
    weights = document["weights"]
    return spec_from_dict(
        document | {"weights": weights | {name: lossless(*weights[name]) for name in ("w", "w2", "w3")}}
    )


def experts(line, tokens, count, rows, columns):
    document = grouped(line, tokens, count, rows, columns, "bf16")
    document["weights"] |= {name: lossless(count, rows, columns) for name in "wv"}
    return document


def tables(rows, columns):
    """`picked` is an embedding of w, and `whole` its expansion times `ones`."""
    return {
        "dtype": "bf16",
        "inputs": {"ids": typed("i32", rows), "ones": [columns]},
        "weights": {"w": lossless(rows, columns)},
        "ops": {"picked": "embedding(ids, w)", "whole": "w * ones"},
        "outputs": ["picked", "whole"],
    }
