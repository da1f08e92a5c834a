"""Small specs of every kind of product, each with the sizes to run it at and the launches it should take."""

from dataclasses import dataclass

from kimectl.spec.check import check_spec
from tests.documents import typed

E4M3, E5M2 = "fp8_e4m3", "fp8_e5m2"
SCALED = "linear(x, w) * x_scale * w_scale"
GROUPED = "grouped_linear(x, w, ends) + bias"
GATED_GROUPS = "silu(grouped_linear(x, w, ends)) * grouped_linear(x, v, ends) + bias"
RAGGED = ((136, 200), (72, 328), (264, 64), (8, 8), (131, 77))


@dataclass(frozen=True)
class Case:
    document: dict
    launches: int = 1

    @property
    def spec(self):
        return check_spec(self.document, "product")

    @property
    def sizes(self):
        """Each dim at its largest, at an odd size below that, and at 1."""
        largest = {name: buckets[-1] for name, buckets in self.document["dims"].items()}
        smaller = {name: size // 3 | 1 for name, size in largest.items()}
        return [largest, smaller, dict.fromkeys(largest, 1)] if largest else [{}]


def document(ops, inputs, weights=None, dtype="bf16", **dims):
    """`ops` may be the one line `y`. A dim is one bucket or a list of them."""
    return {
        "dtype": dtype,
        "dims": {name: size if isinstance(size, list) else [size] for name, size in dims.items()},
        "inputs": inputs,
        "weights": weights or {},
        "ops": ops if isinstance(ops, dict) else {"y": ops},
    }


def narrow(line, first, second, m, n, k):
    """For products of 8-bit operands."""
    inputs = {"x": typed(first, "m", k), "x_scale": typed("f32", "m", 1), "whole": typed("f32")}
    weights = {"w": typed(second, n, k), "v": typed(second, n, k), "w_scale": typed("f32", n), "bias": [n]}
    return document(line, inputs, weights, m=m)


def block_scaled(first, second, m, n, k):
    inputs = {"x": typed(first, "m", k), "x_scale": typed("f32", "m", k // 128)}
    weights = {"w": typed(second, n, k), "w_scale": typed("f32", -(-n // 128), k // 128), "bias": [n]}
    return document("scaled_linear(x, w, x_scale, w_scale) + bias", inputs, weights, m=m)


def matmul(form, m, n, k, /, dtype="bf16", line="{}", batches=((), ()), option="", **dims):
    """`form` has n or t for each operand, as in BLAS. The product takes the place of `{}` in `line`."""
    a, b = (m, k)[:: -1 if form[0] == "t" else 1], (k, n)[:: -1 if form[1] == "t" else 1]
    inputs = {"a": typed(dtype, *batches[0], *a), "b": typed(dtype, *batches[1], *b)}
    inputs |= {"c": [*max(batches, key=len), m, n], "bias": [n], "alpha": typed("f32"), "beta": typed("f32")}
    product = f"matmul(a{'.T' * (form[0] == 't')}, b{'.T' * (form[1] == 't')}{option})"
    return document(line.format(product), inputs, dtype="bf16" if "8" in dtype else dtype, **dims)


def grouped(line, m, groups, n, k, dtype="f16"):
    inputs = {"x": typed(dtype, "m", k), "ends": typed("i32", groups)}
    weights = {"w": typed(dtype, groups, n, k), "v": typed(dtype, groups, n, k), "bias": [n]}
    return document(line, inputs, weights, "bf16" if dtype == "bf16" else "f16", m=m)


def ragged(m, shapes=RAGGED, dtype="f16"):
    n, k = map(max, zip(*shapes, strict=True))
    weights = {f"w{index}": typed(dtype, *shape) for index, shape in enumerate(shapes)}
    inputs = {"x": typed(dtype, "m", k), "ends": typed("i32", len(shapes))}
    line = f"grouped_linear(x, [{', '.join(weights)}], ends) + bias"
    return document(line, inputs, weights | {"bias": [n]}, "f16", m=m)


FP8 = {
    "e4m3 by e5m2": Case(narrow(SCALED, E4M3, E5M2, [9, 300], 200, 400)),
    "e5m2 by e4m3": Case(narrow(SCALED, E5M2, E4M3, [9, 300], 200, 400)),
    "one scale": Case(narrow("gelu(linear(x, w) * whole + bias)", E5M2, E5M2, 70, 131, 144)),
    "gated pair": Case(narrow("silu(linear(x, w)) * linear(x, v)", E4M3, E4M3, [9, 300], 136, 272)),
    "odd K": Case(narrow(SCALED, E4M3, E4M3, 70, 67, 136), 2),
    "mixed block scales": Case(block_scaled(E5M2, E4M3, 70, 131, 128)),
    "batched nt": Case(matmul("nt", 70, 136, 144, E4M3, batches=((3,), (3,)))),
    "nn": Case(matmul("nn", 70, 131, 144, E4M3), 2),
    "weight as [K, N]": Case(
        document("x @ w", {"x": typed(E4M3, "m", 80)}, {"w": typed(E4M3, 80, 67)}, m=70)
    ),
    "experts": Case(grouped(GROUPED, 300, 5, 136, 144, E4M3)),
}

_WHOLE = "cast(linear(x, w), i32)"
INTEGERS = {
    "i8 by u8": Case(narrow(_WHOLE, "i8", "u8", [9, 300], 200, 400)),
    "u8 by i8": Case(narrow(_WHOLE, "u8", "i8", [9, 300], 200, 400)),
    "odd sizes": Case(narrow(_WHOLE, "i8", "i8", 70, 67, 131), 2),
    "saturating to i8": Case(narrow("cast(linear(x, w) * 0.125, i8)", "i8", "i8", 70, 136, 144)),
    "gated pair": Case(narrow("cast(relu(linear(x, w)) - linear(x, v), i32)", "i8", "i8", 70, 136, 144)),
    "batched tn": Case(matmul("tn", 70, 131, 77, "i8", "cast({}, i32)", ((3,), (3,))), 3),
    "experts": Case(grouped("cast(grouped_linear(x, w, ends), i32)", 300, 5, 136, 144, "i8")),
    "i32 operands": Case(narrow(_WHOLE, "i32", "i32", 70, 67, 44)),
}

_BLAS, _TF32 = "alpha * {} + beta * c", ", precision=tf32"
_FORMS = ("nn", "nt", "tn", "tt")
MATMULS = {
    **{form: Case(matmul(form, 200, 328, 136, "f16", _BLAS)) for form in _FORMS},
    **{f"batched {form}": Case(matmul(form, 72, 136, 200, batches=(("g",), ("g",)), g=5)) for form in _FORMS},
    **{f"odd {form}": Case(matmul(form, 67, 131, 77, batches=((2,), (2,))), 3) for form in _FORMS},
    "column-major": Case(matmul("nn", 200, 136, 72, line="(alpha * {} + bias).T")),
    "column-major c": Case(
        document(
            "(0.5 * matmul(a, b.T) + 2 * c.T).T", {"a": [3, 72, 40], "b": [3, 136, 40], "c": [3, 136, 72]}
        )
    ),
    "shared a": Case(matmul("tn", 72, 136, 200, batches=((), (2, 3)))),
    "shared b": Case(matmul("tn", 72, 136, 200, batches=((2, 3), ()))),
    "few rows": Case(matmul("nn", "m", 520, 1096, m=[1, 13])),
    "one by one": Case(matmul("nn", 1, 1, 1), 3),
    "bucketed N": Case(matmul("nt", "s", "s", 64, batches=((3,), (3,)), s=200)),
    "bucketed K": Case(matmul("nn", 72, 64, "k", batches=((3,), (3,)), k=200), 2),
    "all bucketed": Case(matmul("tt", "m", "n", "k", m=150, n=140, k=130), 3),
    "weight as [K, N]": Case(document("x @ w", {"x": ["m", 136]}, {"w": [136, 131]}, m=[9, 300])),
    "weight as [N, K]": Case(
        document("(x @ w.T) * (x @ v.T)", {"x": ["m", 136]}, {"w": [131, 136], "v": [131, 136]}, m=70)
    ),
    "tf32 linear": Case(
        document(f"linear(x, w{_TF32})", {"x": ["m", 100]}, {"w": [131, 100]}, "f32", m=[9, 300])
    ),
    "tf32 nt": Case(matmul("nt", 70, 131, 100, "f32", _BLAS, ((3,), (3,)), _TF32)),
    "tf32 tn": Case(matmul("tn", 70, 131, 77, "f32", _BLAS, ((3,), (3,)), _TF32), 3),
    "tf32 tn, copying a": Case(matmul("tn", 72, 132, 77, "f32", option=_TF32), 2),
    "tf32 tn, copying b": Case(matmul("tn", 132, 72, 77, "f32", option=_TF32), 2),
    "tf32 nn": Case(matmul("nn", 70, 132, 100, "f32", _BLAS, ((3,), (3,)), _TF32)),
    "tf32 tt": Case(matmul("tt", 132, 70, 100, "f32", _BLAS, ((3,), ()), _TF32)),
    "tf32 weight as [K, N]": Case(
        document(f"matmul(x, w{_TF32})", {"x": ["m", 100]}, {"w": [100, 131]}, "f32", m=[9, 300])
    ),
    "f32 tn": Case(matmul("tn", 72, 132, 77, "f32", _BLAS, ((3,), (3,)))),
    "f64 nn": Case(matmul("nn", 70, 130, 78, "f64", _BLAS)),
    "attention": Case(
        document(
            {"scores": "q @ k.T * 0.125", "y": "softmax(scores) @ v"},
            {name: [2, "s", 64] for name in "qkv"},
            s=150,
        ),
        3,
    ),
    "a transpose alone": Case(document("x.T", {"x": [2, "m", 131]}, m=150)),
    "a transpose in a line": Case(document("relu(x.T) + r", {"x": [136, "m"], "r": ["m", 136]}, m=150)),
    "a transposed linear": Case(document("linear(x, w).T", {"x": ["m", 72]}, {"w": [136, 72]}, m=70), 2),
}

GROUPS = {
    "odd N": Case(grouped(GROUPED, 300, 5, 67, 72, "bf16")),
    "odd K": Case(grouped(GATED_GROUPS, 300, 5, 72, 77), 2),
    "one group": Case(grouped(GROUPED, 300, 1, 136, 72)),
    "most groups": Case(grouped(GROUPED, 3000, 1024, 16, 16)),
    "f32": Case(grouped(GATED_GROUPS, 300, 5, 67, 44, "f32")),
    "experts as an input": Case(
        document(
            "grouped_linear(x, w, ends)", {"x": ["m", 72], "w": [5, 136, 72], "ends": typed("i32", 5)}, m=300
        )
    ),
    "ragged": Case(ragged([20, 700])),
    "ragged FP8": Case(ragged(300, ((136, 144), (67, 272), (8, 16)), E4M3)),
    "longest list": Case(ragged(700, [(8 + 5 * index, 256 - 7 * index) for index in range(32)])),
}

CASES = {
    f"{kind}: {name}": case
    for kind, cases in {"fp8": FP8, "integer": INTEGERS, "matmul": MATMULS, "grouped": GROUPS}.items()
    for name, case in cases.items()
}
