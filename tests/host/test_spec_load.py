"""Spec files as people save them, overrides, and limits."""

import pytest

from kimectl.base.errors import InputError
from kimectl.base.tensors import Quantization
from kimectl.spec import limits
from kimectl.spec.load import load_spec, parse_overrides

CLEAN = """\
dtype: bf16
dims:
  on: [1, 16]
  no: 4096
  layer: 0
inputs:
  x: [on, no]
weights:
  a: {shape: [no], dtype: f32, from: "h.{layer}.a"}
  b: {shape: [no], dtype: f32, from: b}
ops:
  y: layer_norm(x, a, b, eps=1e-5)
"""


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=None):
        path = tmp_path / "my spéc.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_spec(path, overrides)

    return load


def meaning(spec):
    return spec.name, spec.dims, spec.inputs, spec.weights, spec.outputs, [line.value for line in spec.lines]


def test_a_clean_file(load):
    spec = load(CLEAN)
    assert (spec.name, spec.dims, spec.inputs[0].shape) == ("my spéc", {"on": (1, 16)}, ("on", 4096))
    assert spec.lines[0].place.endswith("my spéc.yaml:12")


VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "markers": f"---\n{CLEAN}---\n",
    "underscores": CLEAN.replace("4096", "4_096"),
    "quoted": CLEAN.replace("4096", '"4096"').replace("[1, 16]", "['1', '16']"),
    "unsorted": CLEAN.replace("[1, 16]", "[16, 1, 16]"),
    "dtypes": CLEAN.replace("bf16", "torch.BFloat16").replace("f32", "FP32"),
    "alias": CLEAN.replace("a: {shape: [no]", "a: {shape: &row [no]").replace(
        "b: {shape: [no]", "b: {shape: *row"
    ),
    "merge": CLEAN.replace("a: {", "a: &a {").replace("b: {shape: [no], dtype: f32,", "b: {<<: *a,"),
    "folded": CLEAN.replace("y: layer_norm(x, ", "y: |\n    layer_norm(x,\n    "),
    "flow": CLEAN.replace(
        "ops:\n  y: layer_norm(x, a, b, eps=1e-5)", "ops: {y: layer_norm(x, a, b, eps=1e-5)}"
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_mean_the_same(load, variant):
    assert VARIANTS[variant] != CLEAN
    assert meaning(load(VARIANTS[variant])) == meaning(load(CLEAN))


@pytest.mark.parametrize("name", ["007", "1.10", "1_000", "no", "2026-01-02", "12"])
def test_a_name_stays_as_written(load, name):
    assert load(f"name: {name}\n{CLEAN}").name == name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4096", "064", ":4: cannot read `064`: write numbers without leading zeros"),
        ("  layer: 0", "  no: 8", ":5: duplicate key 'no'; the first is on line 4"),
        ("  layer: 0", "\tlayer: 0", r":5: invalid YAML: .*not tabs"),
        ('"h.{layer}.a"', "h.{layer}.a", r":9: invalid YAML: .*put quotes"),
        ("[on, no]", "[on, no", r":8: invalid YAML: .*starts on line 7"),
        ("[on, no]", "\n    - on\n    - noo", ":9: unknown dim 'noo'; did you mean 'no'"),
        ("[on, no]", "[min(on, no]", r":7: a '\(' is never closed"),
        ("[on, no]", "&loop [*loop]", r":7: the alias \*loop has no complete anchor"),
        ("from: b", "form: b", ":10: unknown key 'form'; did you mean 'from'"),
        ("4096", "!!python/name:os.sep", ":4: the YAML tag"),
        ("ops:", "---\nops:", ":12: a second YAML document"),
        ("  y:", "  - y:", ":11: ops: expected a mapping"),
        ("dtype: bf16", "dtype:\N{NO-BREAK SPACE}bf16", ":2: invalid YAML: .*line 1 has a no-break space"),
        ("dtype: bf16", "```yaml\ndtype: bf16", ":1: invalid YAML: .*Markdown fence"),
        (CLEAN, "# nothing", ": the file is empty"),
    ],
)
def test_mistakes_give_their_line(load, old, new, message):
    with pytest.raises(InputError, match=rf"my spéc\.yaml{message}"):
        load(CLEAN.replace(old, new))


def test_unreadable_files(load, tmp_path):
    with pytest.raises(InputError, match=r":13: not YAML text .*UTF-8"):
        load(f"{CLEAN}# café au lait\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"cannot read .*absent\.yaml"):
        load_spec(tmp_path / "absent.yaml")


def test_overrides(load):
    spec = load(CLEAN, parse_overrides(["no=64", "layer = 7", "on=8,2,4"]))
    assert (spec.dims, spec.weights[0].shape, spec.weights[0].source) == ({"on": (2, 4, 8)}, (64,), "h.7.a")
    assert spec.document["dims"] == {"on": [2, 4, 8], "no": 64, "layer": 7}
    assert load(CLEAN, {"on": 3}).inputs[0].shape == (3, 4096)
    for buckets in [5], "5,", "[5]":
        assert load(CLEAN.replace("[1, 16]", "1"), {"on": buckets}).dims == {"on": (5,)}


def test_bad_overrides(load):
    with pytest.raises(InputError, match="did you mean 'layer'"):
        load(CLEAN, {"layers": 1})
    with pytest.raises(InputError, match=r"\(--set no\): .*not a size"):
        load(CLEAN, {"no": 1.5})
    with pytest.raises(InputError, match="DIM=SIZE"):
        parse_overrides(["hidden"])


def chain(count, expression="relu(x)"):
    return CLEAN + "".join(f"  y{index}: {expression}\n" for index in range(count))


def test_the_most_lines(load):
    assert (
        len(load(chain(limits.LINES - 1, "silu(x * a + b) * (x * b + a) + y")).graph.definitions)
        == limits.LINES
    )


def aliases(template):
    levels = (f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 14))
    return "a0: &a0 {k: 1}\n" + "\n".join(levels)


def balanced(depth):
    return f"({balanced(depth - 1)}+{balanced(depth - 1)})" if depth else "x"


EXCESSES = {
    "bytes": (CLEAN + "#" * limits.BYTES, "1 MiB"),
    "values": (f"a: [{'1,' * 400_000}]", limits.VALUES),
    "nesting": ("[" * 100 + "]" * 100, limits.NESTING),
    "aliases": (aliases("[{}]"), limits.VALUES),
    "aliased text": (f"a: &a {'x' * 4000}\nb: [{'*a,' * 1000}]", limits.BYTES),
    "merges": (f"a: &a {{{','.join(map(str, range(999)))}}}\nb: {{<<: [{'*a,' * 999}]}}", limits.VALUES),
    "lines": (chain(limits.LINES), limits.LINES),
    "characters": (chain(1, "x+" * 3000 + "x"), limits.TEXT_CHARACTERS),
    "digits": (chain(1, "x*0x" + "f" * 4000), limits.NAME_CHARACTERS),
    "depth": (chain(1, "-" * 4000 + "x"), limits.EXPRESSION_DEPTH),
    "long sum": (chain(1, "x+" * 150 + "x"), limits.EXPRESSION_DEPTH),
    "terms": (chain(1, balanced(9)), limits.EXPRESSION_TERMS),
    "all terms": (chain(200, balanced(8)), limits.SPEC_TERMS),
    "axes": (CLEAN.replace("[on, no]", str([1] * 9)), limits.AXES),
    "buckets": (CLEAN.replace("[1, 16]", str(list(range(1, 300)))), limits.BUCKETS),
    "dims": (CLEAN.replace("  layer: 0\n", "".join(f"  d{n}: 1\n" for n in range(300))), limits.NAMES),
}


def refusal(excess):
    return f"{'a spec may hold at most' if excess == 'bytes' else 'limit of'} {EXCESSES[excess][1]}"


@pytest.mark.parametrize("excess", EXCESSES)
def test_limits(load, excess):
    with pytest.raises(InputError, match=rf"{refusal(excess)}\b"):
        load(EXCESSES[excess][0])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"quantize": "INT4"}, Quantization("int4", 64)),
        ({"quantize": "fp4", "group": "k // 6"}, Quantization("fp4", 32)),
        ({"quantize": "int8"}, Quantization("int8", 192)),
        ({"quantize": "int3"}, "one of int4, uint4, fp4, int8, uint8, fp8"),
        ({"group": 32}, "no `quantize`"),
        ({"quantize": "int4", "group": 128}, "divides the rows' length 192"),
        ({"quantize": "int4", "group": 0}, "outside the range"),
        ({"quantize": "fp8", "dtype": "f32"}, "only f16 and bf16"),
    ],
)
def test_quantized_weights(write_spec, fields, expected):
    weights = {"w": {"shape": [8, "k"]} | fields}
    path = write_spec(dims={"k": 192}, inputs={"x": [8, "k"]}, weights=weights, ops={"y": "linear(x, w)"})
    if isinstance(expected, Quantization):
        assert load_spec(path).weights[0].quantization == expected
        return
    with pytest.raises(InputError, match=rf"yaml:\d+: .*{expected}"):
        load_spec(path)
