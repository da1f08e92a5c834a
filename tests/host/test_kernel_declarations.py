"""A kernel's outputs, scratch, arguments and options in a spec, and references that are Python functions."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import yaml
from jsonschema import Draft202012Validator

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate
from kimectl.bench.peers.patterns import beyond_torch
from kimectl.ir.evaluation import run_graph
from kimectl.spec import check
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.spec.rows import row_dependence
from kimectl.verify.samples import distributions
from kimectl.verify.tolerance import line_tolerance
from tests.kernel_specs import KERNELS, LAYERS, PYTHON, ROWS, write_kernel_spec

X = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
GIVEN = {
    "table": np.linspace(-1, 1, 3200, dtype=np.float32).reshape(50, 64),
    "ids": np.array([49, 3], np.int32),
}


@pytest.fixture
def load(tmp_path):
    return lambda changes=None, **document: load_spec(write_kernel_spec(tmp_path, changes, **document))


def test_a_line_names_each_output_and_the_last_line_is_returned(load):
    results = run_graph(load(ops={"a, b": "signs(x)"}).graph, {"x": X})
    assert list(results) == ["a", "b"]
    np.testing.assert_array_equal(np.stack([*results.values()]), [np.minimum(X, 0), np.maximum(X, 0)])


def test_a_reference_reads_an_earlier_output_as_it_is_stored(load):
    spec = load({"outputs": {"low": ROWS, "high": {"like": "x", "dtype": "bf16"}}}, ops={"a, b": "signs(x)"})
    results = run_graph(spec.graph, {"x": X})
    np.testing.assert_array_equal(results["a"], X - results["b"].astype(np.float32))
    assert results["a"].max() > 0


@pytest.mark.parametrize("line", ["blend(x, x)", "blend(x, x).T", "blend(x, x)[:, :8]"])
def test_an_output_takes_its_dtype_from_the_call(load, line):
    spec = load(inputs={"x": {"shape": ROWS, "dtype": "f16"}}, ops={"y": line})
    assert spec.outputs[0].dtype is DType.F16


def test_scratch_holds_the_largest_candidate(load):
    parts, finished = load(ops={"y": "row_sums(x)"}).kernels["row_sums"].scratch
    assert [evaluate(each.bytes, {"rows": 10}) for each in (parts, finished)] == [10 * 8 * 4, 10 * 4]


def test_the_schema_takes_every_kind_of_entry(tmp_path):
    schema = json.loads(Path(check.__file__).with_name("schema.json").read_text())
    lines = {f"y{number}, _": f"{name}(x)" for number, name in enumerate(KERNELS)}
    document = yaml.safe_load(write_kernel_spec(tmp_path, ops=lines).read_text())
    assert list(Draft202012Validator(schema).iter_errors(document)) == []
    document["kernels"]["signs"]["output"] = ROWS
    assert not Draft202012Validator(schema).is_valid(document)


def test_a_stored_spec_holds_no_absolute_folder(load, tmp_path):
    spec = load({"options": {"include_dirs": str(tmp_path / "headers")}}, **LAYERS)
    assert spec.kernels["add_norm"].options.include_dirs == (tmp_path / "headers",)
    assert str(tmp_path) not in json.dumps(spec.document)
    assert check_spec(json.loads(json.dumps(spec.document)), "plan").outputs == spec.outputs


SIGNS, SUMS = {"a, b": "signs(x)"}, {"y": "row_sums(x)"}
COUNTER = {"finished": ["rows"]}


@pytest.mark.parametrize(
    ("lines", "changes", "message"),
    [
        ({"y": "signs(x)"}, {}, "signs has 2 outputs, so it needs a line of its own"),
        ({"a, b, c": "signs(x)"}, {}, "as in `low, high: signs(...)`"),
        ({"a, b": "signs(signs(x))"}, {}, "signs has 2 outputs"),
        ({"a, b": "x + 1"}, {}, "the line has 2 names, but `x + 1` gives one value"),
        ({"a, a": "signs(x)"}, {}, "names must differ"),
        ({"_, _": "signs(x)"}, {}, "cannot all be _"),
        ({"a,": "signs(x)"}, {}, "'' is not a name"),
        ({"a, x": "signs(x)"}, {}, "'x' is already used under `inputs`"),
        ({", ".join(f"a{n}" for n in range(17)): "signs(x)"}, {}, "the limit of 16 names"),
        (
            {"l": {"repeat": 1, "ops": {"a, b": "signs(x)", "b": "a"}}, "y": "x"},
            {},
            "'b' is already that of a line",
        ),
        (SIGNS, {"output": ROWS}, "needs either `output:` or `outputs:`"),
        (SIGNS, {"outputs": {}}, "`outputs` is empty"),
        (SIGNS, {"outputs": {f"o{n}": ROWS for n in range(17)}}, "past the limit of 16"),
        (SIGNS, {"outputs": {"low": ROWS, "x": ROWS}}, "'x' is already the name"),
        (SIGNS, {"outputs": {"low": {"in_place": "z"}}}, "in_place: the kernel has no input 'z'"),
        (SIGNS, {"outputs": {"low": {"inplace": "x"}}}, "did you mean 'in_place'?"),
        (SIGNS, {"outputs": {"low": {"in_place": "x", "dtype": "f16"}}}, "takes no other key"),
        (
            SIGNS,
            {"outputs": {"low": {"in_place": "x"}, "high": {"in_place": "x"}}},
            "cannot both take the place",
        ),
        (SIGNS, {"arguments": ["low", "x"]}, "must include `high`"),
        (SIGNS, {"arguments": ["low", {"raw": "hihg"}]}, "no tensor 'hihg'; did you mean 'high'?"),
        (SIGNS, {"arguments": ["low", {"map": "high"}]}, "needs `box:`"),
        (SIGNS, {"arguments": ["low", {"box": [8, 8]}]}, "needs `map:`"),
        (SIGNS, {"reference": "relu(x)"}, "expected an expression for each of low, high"),
        (SIGNS, {"reference": {"low": "x"}}, "needs `high:`"),
        (SIGNS, {"reference": {"low": "high", "high": "x"}}, "'high' is not computed yet"),
        (SIGNS, {"reference": {"low": "x", "high": "sum(x)"}}, "but the output 'high' of signs is declared"),
        (SIGNS, {"reference": "reference.py"}, "or FILE.py:NAME"),
        (SUMS, {"reference": "reference.py"}, "write `reference: FILE.py:NAME`"),
        (SIGNS, {"reference": "absent.py:f"}, "absent.py"),
        (SIGNS, {"inputs": {"x": {"shape": ROWS, "below": 3}}}, "for an input of integers"),
        (SIGNS, {"types": {"T": "y"}}, "'y' is no tensor of the kernel and no dtype"),
        (SUMS, {"types": {"PARTS": "x"}}, "'PARTS' is already a macro"),
        (SUMS, {"scratch": {"x": [1]}}, "'x' is already the name of an input"),
        (SUMS, {"arguments": ["out", "x", "parts"]}, "must include `finished`, the kernel's scratch"),
        (SUMS, {"scratch": {"parts": ["100 - rows"], **COUNTER}}, "fall as a dim grows"),
        (SUMS, {"scratch": {"parts": [2**30, 2**30], **COUNTER}}, "scratch has 1 to"),
        (SUMS, {"tune": {"PARTS": list(range(1, 70))}}, "69 sizes, past the limit of 64"),
        (SUMS, {"options": {"fastmath": True}}, "did you mean 'fast_math'?"),
        (SUMS, {"options": {"optimization": 4}}, "outside the range 0 to 3"),
        (SUMS, {"options": {"max_registers": "rows"}}, "no bucketed dim"),
        (SUMS, {"options": {"defines": {"A": "1\n#include <x>"}}}, "no control characters"),
    ],
)
def test_mistakes(load, lines, changes, message):
    with pytest.raises(InputError, match=r"spec\.yaml:\d+: ") as raised:
        load(changes, ops=lines)
    assert message in str(raised.value)


def test_a_python_reference_runs_only_when_a_value_is_wanted(load, tmp_path):
    spec = load(**PYTHON | {"ops": {"sums, signs": "running(table, ids)"}})
    assert distributions(spec)["ids"].below == 50
    assert line_tolerance(spec.lines[1]) == 0 < line_tolerance(spec.lines[0])
    assert row_dependence(spec, "rows") and "Python" in beyond_torch(spec)
    assert not (tmp_path / "ran").exists()
    # As a worker gets it, which needs no file.
    (tmp_path / "reference.py").unlink()
    results = run_graph(check_spec(pickle.loads(pickle.dumps(spec.document)), "plan").graph, GIVEN)
    np.testing.assert_allclose(results["sums"], GIVEN["table"][[49, 3]].cumsum(axis=1), rtol=1e-5)
    assert results["signs"].tolist() == [1, 0] and (tmp_path / "ran").exists()


@pytest.mark.parametrize("planted", [False, True])
def test_a_stored_spec_never_leads_to_a_file(load, tmp_path, planted):
    text = json.dumps(load(**PYTHON).document)
    assert ".py" not in text
    document = json.loads(text)
    if planted:
        document["kernels"]["running"]["reference"] = f"{tmp_path}/reference.py:running"
    with pytest.raises(InputError, match="'running' is a Python function, which no plan holds"):
        run_graph(check_spec(document, "plan", tmp_path).graph, GIVEN)
    assert not (tmp_path / "ran").exists()


def test_device_sizes_needs_a_reference_that_shows_its_rows(load):
    with pytest.raises(InputError, match="has a Python reference"):
        load(**PYTHON, device_sizes=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "reference.py:2: running raised ZeroDivisionError: division by zero"),
        ("raise SystemExit", "reference.py:2: running raised SystemExit"),
        ("return (", "reference.py:2: '(' was never closed"),
        ("pass\nimport absent_module", "reference.py:3: importing it raised ModuleNotFoundError"),
        ("pass\nruning = running; del running", "has no function 'running'; did you mean 'runing'?"),
        ("return table", "must return sums, signs, as a tuple or a dict"),
        ("return None, ids", "returns None for 'sums'"),
        ("return 'text', ids", "converting 'sums' to an array raised TypeError"),
        (
            "return {'signs': ids, 'sums': table}",
            "returns [50, 64] for 'sums', but the kernel 'running' declares [2, 64]",
        ),
    ],
)
def test_a_faulty_function_is_named(load, tmp_path, body, message):
    (tmp_path / "reference.py").write_text(f"def running(table, ids):\n    {body}\n")
    with pytest.raises(InputError) as raised:
        run_graph(load(**PYTHON).graph, GIVEN)
    assert message in str(raised.value)


def test_a_function_may_change_its_arguments_and_return_torchs_tensors(load, tmp_path):
    pytest.importorskip("torch")
    lines = "import torch", "def f(x, by):", "    return torch.from_numpy(x).add_(torch.from_numpy(by))"
    (tmp_path / "reference.py").write_text("\n".join(lines))
    spec, x = (
        load({"reference": "reference.py:f"}, dtype="f64", ops={"y": "blend(x, x) + x"}),
        X.astype(float),
    )
    np.testing.assert_array_equal(run_graph(spec.graph, {"x": x})["y"], 3 * X.astype(float))


def test_a_function_that_returns_an_integer_past_exactness_is_refused_and_not_clipped(load, tmp_path):
    (tmp_path / "reference.py").write_text("def f(x):\n    return x << 53\n")
    inputs = {"x": {"shape": ROWS, "dtype": "i64"}}
    graph = load({"reference": "reference.py:f"}, inputs=inputs, ops={"y": "once(x)"}).graph
    ones = np.ones((2, 64), np.int64)
    assert (run_graph(graph, {"x": ones})["y"] == 2**53).all()
    with pytest.raises(InputError, match=f"reference.py: f: the i64 value {2**54} is past"):
        run_graph(graph, {"x": 2 * ones})


def test_a_macro_may_be_empty(load):
    spec = load({"options": {"defines": {"API": "", "ON": None}}}, ops={"y": "once(x)"})
    assert spec.kernels["once"].options.defines == {"API": "", "ON": "1"}
