"""`kimectl.compile` of a dict."""

import copy
from pathlib import Path

import numpy as np
import pytest
import yaml

import kimectl
from kimectl import InputError
from kimectl.spec.load import load_spec, spec_from_dict

GOLDEN = Path(__file__).parent.parent / "golden"
PLAIN = {
    "dtype": "f16",
    "dims": {"t": [4, 8], "n": 16},
    "inputs": {"x": ["t", "n"], "i": {"shape": ["t"], "dtype": "i32"}},
    "weights": {"w": {"shape": [16, 16], "transpose": True}},
    "ops": {"y": "x + sum(w)", "j": "i + 1"},
    "outputs": ["y", "j"],
}


def test_a_dict_gives_the_plan_of_its_file_and_is_not_changed(write_spec):
    given = copy.deepcopy(PLAIN)
    plan = kimectl.compile(given, dims={"t": np.array([2, 4]), "n": np.int64(16)})
    assert plan.key == kimectl.compile(write_spec(**PLAIN), dims={"t": [2, 4]}).key
    assert str(plan.outputs[1].dtype) == "i32"
    assert given == PLAIN


def test_pythons_own_spellings_mean_the_same():
    written = PLAIN | {
        "dims": {"t": range(4, 9, 4), "n": np.int32(16)},
        "inputs": {"x": ("t", "n"), "i": {"shape": ("t",), "dtype": np.dtype("int32")}},
        "weights": {"w": {"shape": np.array([16, 16]), "transpose": np.True_}},
        "dtype": np.float16,
    }
    ours, plain = spec_from_dict(written), spec_from_dict(PLAIN)
    assert (ours.dims, ours.graph, ours.weights) == (plain.dims, plain.graph, plain.weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ops": {"y": "relu(z)"}}, r"spec \(ops.y\): .*'z'"),
        ({"inputs": {"x": {4, 8}}}, r"spec \(inputs.x\): a spec cannot hold a set"),
        ({"dims": {"t": [4, 2.5]}}, r"spec \(dims.t.1\)"),
        ({"dims": {"t": range(10**30)}}, r"spec \(dims.t\)"),
        ({"output": "y"}, "did you mean 'outputs'"),
    ],
)
def test_an_error_names_the_path_of_keys(change, message):
    with pytest.raises(InputError, match=message):
        kimectl.compile(PLAIN | change)


def test_a_dict_that_holds_itself_is_refused():
    document = dict(PLAIN)
    document.update(dict.fromkeys("abcdefgh", document))
    with pytest.raises(InputError, match="levels of nesting"):
        kimectl.compile(document)


def test_a_kernels_source_is_in_the_current_folder(write_spec, tmp_path, monkeypatch):
    kernel = {"source": "k.cu", "function": "k", "inputs": ["x"], "output": [8], "reference": "x"}
    kernel |= {"arguments": ["x", "out"], "grid": [1], "block": [8]}
    document = {"dtype": "f32", "inputs": {"x": [8]}, "kernels": {"k": kernel}, "ops": {"y": "k(x)"}}
    from_file = load_spec(write_spec(**document))
    monkeypatch.chdir(tmp_path)
    kernel["source"] = Path("k.cu")
    assert spec_from_dict(document).kernels["k"].source == from_file.kernels["k"].source == tmp_path / "k.cu"


def test_only_a_named_lock_is_read(tmp_path, monkeypatch):
    document = yaml.safe_load((GOLDEN / "format-1.yaml").read_text())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "spec.lock").write_text("damaged")
    for lock in (None, GOLDEN / "format-1.lock"):
        plan = kimectl.compile(document, arch="sm_90a", lock=lock, warn=lambda message: None)
        assert plan.programs[0].buckets[0].steps[0].tuned == bool(lock)


def test_a_saved_plan_is_called_by_the_names_that_its_spec_gives(tmp_path):
    document = {
        "dtype": "f32",
        "inputs": {"x": [3]},
        "ops": {"y": "x + 1", "z": "x * 2"},
        "outputs": ["y", "z"],
    }
    kimectl.compile(document | {"names": {"x": "gpu_0/input.1", "y": "495"}}).save(
        path := tmp_path / "a.kime"
    )
    results = kimectl.load(path, "cpu")({"gpu_0/input.1": np.float32([1, 2, 3])})
    assert {name: each.tolist() for name, each in results.items()} == {"495": [2, 3, 4], "z": [2, 4, 6]}
