import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.cli.app import app
from kimectl.plan.file import read_plan
from kimectl.tensorio.safetensors import write_tensors
from tests.host.sample_plans import as_lists, sample_plan, sample_tensors, stored_values


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample_plan().save("a.kime")
    write_tensors("new.safetensors", sample_tensors(seed=1))
    write_tensors("part.safetensors", {"scale": np.float32([1, 2, 3])})
    return tmp_path


def kimectl(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def values_in(path):
    plan = read_plan(path)
    return stored_values(plan.weights, plan.values)


def test_refit_in_place_keeps_the_key():
    assert "refitted 3 of 3" in kimectl("refit a.kime --weights new.safetensors")
    assert values_in("a.kime") == as_lists(sample_tensors(seed=1))
    assert read_plan("a.kime").key == sample_plan().key


def test_a_partial_refit_keeps_the_other_weights():
    assert "refitted 1 of 3" in kimectl("refit a.kime --weights part.safetensors --partial -o b.kime")
    assert values_in("a.kime") == as_lists(sample_tensors())
    assert values_in("b.kime") == as_lists(sample_tensors()) | {"scale": [1, 2, 3]}


def test_stripping_and_refitting_gives_the_same_file(folder):
    kimectl("refit a.kime --strip -o b.kime")
    assert values_in("b.kime") == {}
    assert "no values for w, bias" in kimectl("refit b.kime --weights part.safetensors --partial")
    kimectl("refit b.kime --weights a.kime")
    assert (folder / "b.kime").read_bytes() == (folder / "a.kime").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("refit a.kime", "either --weights"),
        ("refit a.kime --strip --weights new.safetensors", "either --weights"),
        ("refit a.kime --weights part.safetensors", "lacks 2 of 3"),
        ("refit a.kime --weights new.safetensors -o new.safetensors", "it is the input"),
        ("inspect a.kime --ptx gem", "did you mean 'gemm'"),
        ("inspect a.kime --json --ptx gemm", "only one of"),
        ("inspect a.kime --arch sm_89", "only for sm_90a, sm_80"),
    ],
)
def test_a_refused_command_changes_no_file(folder, line, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InputError, match=message):
        kimectl(line)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_refit_imports_no_compiler_or_driver():
    script = (
        "import sys; from kimectl.checkpoints.refit import refit; from kimectl.plan.file import read_plan;"
        "refit(read_plan('a.kime'), 'new.safetensors').save('a.kime'); print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "kimectl.plan.file" in modules
    assert not {"cuda", "kimectl.nvrtc", "kimectl.runtime", "yaml", "typer", "rich"} & set(modules)


def test_inspect_json():
    summary = json.loads(kimectl("inspect a.kime --json"))
    assert (summary["format"], summary["name"], summary["stripped"]) == (2, "sample", False)
    assert summary["memory"] == {"weights": 512 + 12, "plans": 256 * 32, "scratch": 512 * 32, "state": 0}
    logical = sample_tensors()["layers.0.w"].T.astype(DType.BF16.numpy).tobytes()
    weight = {"name": "w", "shape": [3, 5], "dtype": "bf16", "sha256": hashlib.sha256(logical).hexdigest()}
    assert weight.items() <= summary["weights"][1].items()
    kernel = {"arch": "sm_80", "registers": 40, "sha256": hashlib.sha256(b"\x7fELFgemm").hexdigest()}
    assert kernel.items() <= summary["kernels"][2].items()
    bucket = {"dims": {"tokens": 32}, "launches": 1, "arena_bytes": 8192, "staging_bytes": 512 + 256}
    assert bucket.items() <= summary["buckets"][1].items()
    assert summary["buckets"][1]["steps"][0]["grid"] == [4, 1, 1]


def test_inspect_a_stripped_plan():
    kimectl("refit a.kime --strip")
    assert [weight["sha256"] for weight in json.loads(kimectl("inspect a.kime --json"))["weights"]] == [
        None
    ] * 3
    tables = kimectl("inspect a.kime --arch sm_80")
    assert "sm_90a" not in tables
    for text in (
        "stripped",
        sample_plan().key,
        "layers.0.w (transposed)",
        "tile [8x8]",
        "tokens=32 on sm_80",
    ):
        assert text in tables


def test_inspect_prints_a_kernels_text():
    # The sample's source is only a comment, so it cannot be what its cubin was made from.
    text, warning = kimectl("inspect a.kime --source copy").splitlines()
    assert text == "// é copy" and warning.startswith("warning: this text may not give the code of copy")
    assert kimectl("inspect a.kime --ptx gemm") == ".entry gemm\n"
