"""What bench, profile and run --sanitize say before they reach a GPU."""

from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.bench.workloads import read_workloads
from kimectl.cli.app import app
from kimectl.tensorio.safetensors import write_tensors
from tests.host.sample_plans import sample_plan

SPEC = "dtype: bf16\ninputs: {x: [4, 8]}\nops: {y: x + 1}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample_plan().save("a.kime")
    sample_plan(stripped=True).save("stripped.kime")
    write_tensors("in.safetensors", {"x": np.zeros((2, 5), np.float32)})
    write_tensors("right.safetensors", {"x": np.zeros((2, 5), DType.BF16.numpy)})
    Path("a.yaml").write_text(SPEC)


def test_a_shape_that_is_named_twice_is_measured_once():
    Path("a.CSV").write_text("m,n,k\n2,8,16\n1,8,16\n")
    workloads = read_workloads([Path("a.CSV")], [(1, 8, 16)], "bf16", {})
    assert [each.source.name for each in workloads] == ["1x8x16", "2x8x16"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("bench", "nothing to measure"),
        ("bench absent.csv", "cannot read absent.csv"),
        ("bench absent.kime", "absent.kime"),
        ("bench --gemm 16x16", "expected MxNxK"),
        ("bench --gemm 0x8x8", "0x8x8"),
        ("bench --gemm 8x8x8 --dtype f17", "f17"),
        ("bench --gemm 8x8x8 --set m=4", "--set sizes the buckets of a plan or spec"),
        ("bench a.kime --against troch", "did you mean 'torch'"),
        ("bench --gemm 8x8x8 --direction dgrad", "for a CSV file of convolutions"),
        ("bench a.yaml --direction dgard", "did you mean 'dgrad'"),
        ("bench a.yaml --arch sm_5", "unknown architecture"),
        ("bench a.kime --arch sm_90", "a plan is already compiled"),
        ("bench a.kime --cache hot", "cold or warm"),
        ("bench a.kime --set tokens", "expected a dim and one size"),
        ("bench a.kime --set tokens=0", "a size of 0"),
        ("bench a.kime --set token=1", "a.kime: .* did you mean 'tokens'"),
        ("bench a.kime --set tokens=33", "a.kime: tokens=33 is outside"),
        ("bench a.yaml --set tokens=1", "a.yaml: .*no bucketed dim 'tokens'"),
        ("bench a.kime --json a.kime", "named twice"),
        ("bench a.kime --json out --csv ./out", "named twice"),
        ("bench a.kime --html .", "not a regular file"),
        ("bench a.kime --device tpu", "unknown device"),
        ("bench --serving", "one plan or spec"),
        ("bench a.kime a.yaml --serving", "one plan or spec"),
        ("bench a.kime --serving --lines", "one plan or spec"),
        ("profile absent.yaml", "cannot read absent.yaml"),
        ("profile a.kime --trace out --json out", "named twice"),
        ("profile a.kime --apart", "needs --timeline"),
        ("profile a.py --timeline", "a.py: --timeline .* takes a plan, a spec"),
        ("profile a.kime --device tpu", "unknown device"),
        ("run a.kime --sanitize --device cpu", "none runs"),
        ("run stripped.kime --sanitize", "is stripped"),
        ("run a.kime --sanitize --inputs in.safetensors", "in.safetensors: the input 'x' is f32"),
    ],
)
def test_bad_input_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    "line",
    [
        "bench a.yaml --lines --energy --json out.json",
        "bench a.yaml --serving --json out.json",
        "profile a.yaml --ncu --json out.json",
        "profile a.yaml --timeline --json out.json",
        "run a.kime --sanitize --inputs right.safetensors",
        "gate a.kime a.kime --json out.json",
    ],
)
def test_no_gpu_exits_4(cli, line):
    done = cli(*line.split(), CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (4, "")
    assert "no GPU" in done.stderr and not Path("out.json").exists()
    assert ("--static" in done.stderr) == line.startswith("gate")


def test_convolutions_are_read_in_each_direction():
    Path("c.csv").write_text("stride,taps,filters,channels,side,batch,us\n2,3,16,8,10,4,1.5\n2,2,16,8,9,4,\n")
    workloads = read_workloads([Path("c.csv")], [], "bf16", {}, ["forward,dgrad", "wgrad"])
    assert {each.spec.name: each.spec.outputs[0].shape for each in workloads} == {
        "4x10x8x16x3x2": (4, 5, 5, 16),
        "4x9x8x16x2x2": (4, 5, 5, 16),
        "4x10x8x16x3x2-dgrad": (4, 10, 10, 8),
        "4x9x8x16x2x2-dgrad": (4, 9, 9, 8),
        "4x10x8x16x3x2-wgrad": (16, 8, 3, 3),
        "4x9x8x16x2x2-wgrad": (16, 8, 2, 2),
    }
