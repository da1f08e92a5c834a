"""`kimectl compile`, `cache` and `doctor` as a shell runs them."""

import json
import os
import subprocess
import sys

import pytest

KERNEL = """#include <factor.h>
template <class T> __global__ __launch_bounds__(THREADS) void scale(T* x) {
  __shared__ T tile[THREADS];
  int unused;
  tile[threadIdx.x] = x[threadIdx.x]; __syncthreads(); x[threadIdx.x] = tile[threadIdx.x ^ 1] * FACTOR;
}
"""
SPILLING = """__global__ void hungry(volatile float* x) {
  float held[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
"""
SPEC = "name: layer\ndtype: bf16\ndims: {m: [4], k: 64}\ninputs: {x: [m, k]}\nweights: {w: [64, k]}\n"
SPEC += "ops:\n  y: linear(x, w)\n"


@pytest.fixture
def kimectl(tmp_path):
    def run(*words, status=0, prelude=""):
        command = [sys.executable, "-c", f"{prelude}\nfrom kimectl.cli import main; main()", *words]
        environment = os.environ | {"KIMECTL_CACHE": str(tmp_path / "cache")}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result

    (tmp_path / "include").mkdir()
    files = {
        "k.cu": KERNEL,
        "include/factor.h": "#define FACTOR 2\n",
        "hungry.cu": SPILLING,
        "layer.yaml": SPEC,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return run


def test_cuda_compiles_to_ptx_for_two_targets_and_the_ptx_to_a_cubin(kimectl, tmp_path):
    options = "-DTHREADS=64", "-I", "include", "--instance", "scale<double>", "--arch", "sm_80,90a", "--json"
    result = kimectl("compile", "k.cu", "-o", "out/k.ptx", *options)
    report = json.loads(result.stdout)
    assert report["outputs"] == {"sm_80": "out/k.sm_80.ptx", "sm_90a": "out/k.sm_90a.ptx"}
    assert [(kernel["name"], kernel["shared_bytes"]) for kernel in report["kernels"]] == [
        ("scale<double>", 512)
    ] * 2
    assert report["kernels"][0]["occupancy"]["warps"] == 64
    assert result.stderr.count('variable "unused"') == 1

    table = kimectl("compile", "out/k.sm_80.ptx", "--arch", "sm_90a", "--dynamic-shared", "100000").stdout
    assert "scale<double>" in table and "shared memory" in table
    assert (tmp_path / "k.sm_80.cubin").read_bytes().startswith(b"\x7fELF")


def test_a_spill_or_an_error_leaves_the_old_output(kimectl, tmp_path):
    kimectl("compile", "hungry.cu", "--fail-on-spill")
    old = (tmp_path / "hungry.cubin").read_bytes()
    assert (
        "hungry"
        in kimectl("compile", "hungry.cu", "--fail-on-spill", "--max-registers", "24", status=1).stderr
    )
    assert "#include <factor.h>" in kimectl("compile", "k.cu", "-o", "hungry.cubin", status=2).stderr
    assert (tmp_path / "hungry.cubin").read_bytes() == old


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("k.cu --tune", "--tune is an option for a spec"),
        ("layer.yaml -O3", "-O is an option for a .cu or .ptx kernel"),
        ("notes.txt", "give a spec"),
        ("absent.cu --arch sm_80", "cannot read absent.cu"),
        ("k.cu -o k.o", "a .cubin or a .ptx"),
        ("k.cu --arch sm_70", "unknown architecture"),
        ("k.cu --arch sm_80 -I absent", "no such folder"),
        ("k.cu --arch sm_80 -o k.cu/k.cubin", "cannot write"),
        ("k.ptx --arch sm_80 -o ./k.ptx", "it is the input"),
        ("layer.yaml -o layer.yaml", "it is the input"),
        ("layer.yaml --weights w.safetensors -o w.safetensors", "it is the input"),
        ("layer.yaml -o include", "not a regular file"),
    ],
)
def test_misuse_is_refused(kimectl, words, message):
    assert message in kimectl("compile", *words.split(), status=2).stderr


def test_a_spec_compiles_to_a_stripped_plan(kimectl, tmp_path):
    summary = kimectl("compile", "layer.yaml", "--arch", "sm_90a", "--set", "m=4,8").stdout
    assert "sm_90a: 2 buckets" in summary and "stripped" in summary
    assert (tmp_path / "layer.kime").is_file()


def test_the_cache_is_shown_and_cleared(kimectl):
    kimectl("compile", "hungry.cu", "--arch", "sm_80,sm_89")
    assert json.loads(kimectl("cache", "--json").stdout)["entries"] == 2
    assert "entries  0" in kimectl("cache", "clear").stdout


def test_doctor_passes_where_compiling_works_and_names_a_fix_for_each_lack(kimectl):
    hide = "import sys; sys.modules['cutlass_library'] = sys.modules['torch'] = None"
    report = json.loads(kimectl("doctor", "--json", prelude=hide).stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert report["can_compile"] and checks["NVRTC"]["detail"].startswith("13.")
    assert checks["CUTLASS headers"]["fix"] == "pip install nvidia-cutlass"
    assert all(check["ok"] != bool(check["fix"]) for check in checks.values())


def test_a_kernel_compiles_over_its_earlier_outputs(cli, tmp_path):
    (tmp_path / "k.cu").write_text('extern "C" __global__ void k(int* x) { *x = 1; }')
    for words in ("-o k.cubin", "-o k.cubin", "-o k.ptx", "-o k.ptx --lto", "-o k.ptx -G", "-o k.ptx"):
        done = cli("compile", "k.cu", "--arch", "sm_90a", *words.split())
        assert done.returncode == 0, done.stderr
