"""Jobs that would change NVRTC's state are compiled in a process of their own."""

import os
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

import pytest

from kimectl.compiler.build import compile_source
from kimectl.compiler.flags import needs_own_process
from kimectl.compiler.isolated import run_isolated
from kimectl.compiler.model import Job, Options, Source
from kimectl.errors import CompileError, MachineError
from kimectl.families.entry import OPTIONS
from kimectl.targets import DEFAULT_TARGET

# Small kernels come out the same either way. A tensor-core product does not.
SPEC = "dtype: bf16\ninputs: {x: [16, 256]}\nweights: {w: [256, 256]}\nops: {y: 'gelu(linear(x, w))'}"
SCRIPT = """
import sys, kimectl

before = kimectl.compile(sys.argv[1], arch="sm_90a").key
for options in ({"debug": True}, {"flags": ["--device-debug"]}, {"flags": ["-Ofc=max"]}):
    kernel = kimectl.compile_kernel("__global__ void k(float* x) { *x /= x[1]; }", arch="sm_90a", **options)
    print(", debug" in kernel.ptx)
print(kimectl.compile(sys.argv[1], arch="sm_90a").key == before)
"""


def test_a_debug_compile_does_not_change_later_ones(write_spec, tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, write_spec(SPEC)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KIMECTL_CACHE": str(tmp_path), "KIMECTL_CACHE_SIZE": "0"},
        text=True,
    )
    assert printed.split() == ["True", "True", "False", "True"]


def test_built_in_kernels_start_no_process():
    assert not needs_own_process(OPTIONS)


def test_a_compile_error_comes_back_from_a_source_larger_than_a_pipe():
    source = Source("// padding\n" * 100_000 + "__global__ void k() { oops; }")
    with pytest.raises(CompileError, match=r"100001.*oops"):
        compile_source(Job(source, DEFAULT_TARGET, Options(debug=True)))


def test_a_compiler_that_dies_is_reported():
    with pytest.raises(MachineError, match=r"k\.cu: the compiler ended with status 1\. last words"):
        run_isolated("k.cu", partial(sys.exit, "last words"), lambda: False)


def test_stopping_ends_the_process():
    with pytest.raises(CancelledError):
        run_isolated("k.cu", partial(time.sleep, 3600), iter([False, True]).__next__)
