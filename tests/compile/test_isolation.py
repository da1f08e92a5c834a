"""Our own NVRTC compiles, whatever the caller's process holds, and its faults are the machine's."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import pytest

import kimectl
from kimectl.base.errors import CompileError, MachineError
from kimectl.base.libraries import find_library
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.families.codegen.source import OPTIONS
from kimectl.nvrtc import link
from kimectl.nvrtc.build import compile_many, compile_source
from kimectl.nvrtc.cuda import compile_cuda
from kimectl.nvrtc.flags import changes_compiler
from kimectl.nvrtc.headers import find_headers
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.model import Job, Source

PLAIN = Job(Source("#include <stdint.h>\n__global__ void k(float* x) { *x = sinf(*x); }"), DEFAULT_TARGET)
ENDLESS = Source(
    "template <int N, class T> struct Tree { Tree<N - 1, T*> a; Tree<N - 1, T[1]> b; };\n"
    "template <class T> struct Tree<0, T> {};\n__global__ void k(int* x) { *x = sizeof(Tree<24, int>); }"
)
UNROLLED = Source(
    "__global__ void k(float* x) {\n#pragma unroll\nfor (int i = 0; i < 300; ++i) x[i] = sinf(x[i + 1]);\n}"
)
LOADS = "{.reg .u64 a;" + "ld.volatile.u64 a, [a];" * 30_000 + "}"
LONG = Source(f'__global__ void k() {{ asm volatile("{LOADS}"); }}')
# Small kernels come out the same either way. A tensor-core product does not.
SPEC = "dtype: bf16\ninputs: {x: [16, 256]}\nweights: {w: [256, 256]}\nops: {y: 'gelu(linear(x, w))'}"
# As torch or CuPy would: it opens libraries for all to see, and compiles something for a debugger.
AFTER_OTHER_CODE = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor

spec, *paths = sys.argv[1:]
*_, nvrtc = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in paths]
program, source = ctypes.c_void_p(), b"__global__ void k(float* x) { *x /= x[1]; }"
nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"k.cu", 0, None, None)
nvrtc.nvrtcCompileProgram(program, 2, (ctypes.c_char_p * 2)(b"-G", b"--no-cache"))

import kimectl
from tests.compile.test_isolation import linked

with ThreadPoolExecutor(4) as pool:
    print(*set(pool.map(lambda _: linked(), range(4))), kimectl.compile(spec, arch="sm_90a").key)
"""


def linked():
    """Through both NVRTC and nvJitLink."""
    return kimectl.compile_kernel(PLAIN.source.text, arch="sm_90a", link_time_optimization=True).cubin.hex()


def without_cache(script, *words, folder):
    return subprocess.check_output(
        [sys.executable, "-c", script, *words],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"KIMECTL_CACHE": str(folder), "KIMECTL_CACHE_SIZE": "0"},
        text=True,
    ).split()


def builtins():
    return find_library("nvrtc").path.with_name("libnvrtc-builtins.so.13.0")


def others():
    """Folders in which pip has installed other releases of NVRTC and nvJitLink, with --target."""
    return [*filter(None, os.environ.get("KIMECTL_TEST_OTHER_NVRTC", "").split(os.pathsep))]


def test_nvrtc_may_be_open_already_without_its_builtins(write_spec, tmp_path):
    spec, path = write_spec(inputs={"x": [8]}, ops={"y": "relu(x)"}), find_library("nvrtc").path
    printed = without_cache(AFTER_OTHER_CODE, spec, path, folder=tmp_path)
    assert printed == [linked(), kimectl.compile(spec, arch="sm_90a").key]


@pytest.mark.parametrize("folder", [None, *others()])
def test_what_other_code_has_opened_and_compiled_changes_no_cubin(write_spec, tmp_path, folder):
    paths = [builtins(), find_library("nvrtc").path]
    if folder:
        names = ("libnvJitLink.so.*", "libnvrtc-builtins.so.*", "libnvrtc.so.*")
        paths = [path for name in names for path in Path(folder).rglob(name)]
    printed = without_cache(AFTER_OTHER_CODE, write_spec(SPEC), *paths, folder=tmp_path)
    assert printed == [linked(), kimectl.compile(write_spec(SPEC), arch="sm_90a").key]


def test_a_debug_compile_does_not_change_later_ones(write_spec, tmp_path):
    script = """
import os, sys
from kimectl.nvrtc.build import compile_many
from kimectl.nvrtc.model import Job, Options
from tests.compile.test_isolation import PLAIN
from tests.compile.test_lock import new_selection

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # one compiler takes all the jobs
selection = new_selection(sys.argv[1])
job = selection.ranked(selection.sites[0])[0].kernel(selection.sites[0].task, selection.target).job
options = Options(debug=True), Options(flags=("--device-debug",)), Options(flags=("-Ofc=max",))
*earlier, last = compile_many([*(Job(PLAIN.source, job.target, each) for each in options), job])
print(*(", debug" in binary.ptx for binary in earlier), last.cubin == compile_many([job])[0].cubin)
"""
    assert without_cache(script, write_spec(SPEC), folder=tmp_path) == ["True", "True", "False", "True"]


def test_built_in_kernels_share_a_process():
    assert not changes_compiler(OPTIONS)


def test_a_compile_error_comes_back_from_a_source_larger_than_a_pipe():
    source = Source("// padding\n" * 100_000 + "__global__ void k() { oops; }")
    with pytest.raises(CompileError, match=r"100001.*oops"):
        compile_source(Job(source, DEFAULT_TARGET))


@pytest.mark.parametrize(
    "text",
    [
        "#error out of memory",
        "#error fatal: out of memory",
        'static_assert(false, "fatal: out of memory");',
        'oops("catastrophic error: out of memory");',
    ],
)
def test_a_source_that_speaks_of_memory_is_only_a_bad_source(text):
    (result,) = compile_many([Job(Source(text), DEFAULT_TARGET)])
    assert isinstance(result, CompileError) and "out of memory" in str(result)


@pytest.fixture
def compiler():
    """One that is running, and has both libraries open."""
    with Compiler() as compiler:
        link.assemble(compiler, PLAIN, compile_cuda(compiler, PLAIN, find_headers(PLAIN)).ptx)
        yield compiler


def limit_memory(compiler, spare):
    pages = int(Path(f"/proc/{compiler.process.pid}/statm").read_text().split()[0])
    resource.prlimit(compiler.process.pid, resource.RLIMIT_CORE, (0, 0))
    resource.prlimit(compiler.process.pid, resource.RLIMIT_AS, (pages * resource.getpagesize() + spare,) * 2)


# The front end reports the lack as an error in the source, the optimiser aborts, and ptxas says nothing.
@pytest.mark.parametrize("source", [ENDLESS, UNROLLED, LONG], ids=["front end", "optimiser", "assembler"])
def test_nvrtc_out_of_memory_is_the_machines_fault(compiler, source):
    job = Job(source, DEFAULT_TARGET)
    limit_memory(compiler, 24 << 20)
    with pytest.raises(MachineError, match="memory"):
        compile_cuda(compiler, job, find_headers(job))


def test_nvjitlink_out_of_memory_is_the_machines_fault(compiler):
    limit_memory(compiler, 16 << 20)
    with pytest.raises(MachineError, match="memory"):
        link.assemble(compiler, PLAIN, f".version 8.0\n.target sm_80\n.entry k() {LOADS}")


def test_running_out_of_files_is_the_machines_fault(compiler):
    resource.prlimit(compiler.process.pid, resource.RLIMIT_NOFILE, (3, 3))
    with pytest.raises(MachineError, match="Too many open files"):
        compile_cuda(compiler, PLAIN, find_headers(PLAIN))


def test_a_killed_compiler_is_the_machines_fault(compiler):
    job = Job(ENDLESS, DEFAULT_TARGET)
    threading.Timer(0.2, compiler.process.send_signal, [signal.SIGKILL]).start()
    with pytest.raises(MachineError, match=r"the compiler ended with signal 9 \(Killed\)"):
        compile_cuda(compiler, job, find_headers(job))


def test_cancelling_ends_the_process_for_good(compiler):
    process = compiler.process
    compiler.cancel()
    assert process.wait(10) == -signal.SIGKILL
    with pytest.raises(CancelledError):
        compile_cuda(compiler, PLAIN, find_headers(PLAIN))


def test_a_fault_ends_the_compiles_under_way():
    def fail():
        raise MachineError("full")

    with pytest.raises(MachineError, match="full"):
        compile_many([PLAIN, Job(ENDLESS, DEFAULT_TARGET)], fail)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("kimectl-compile")]


def test_missing_builtins_stop_a_build_and_make_no_lock_stale(cli, tmp_path):
    folder = tmp_path / "site/nvidia/cu13/lib"
    folder.mkdir(parents=True)
    shutil.copy(find_library("nvrtc").path, folder)
    spec = Path(__file__).parents[2] / "plans/custom-rms-norm.yaml"
    paths = os.pathsep.join([str(tmp_path / "site"), str(spec.parents[1])])
    words = "compile", spec, "--lock", spec.with_suffix(".lock"), "--arch", "sm_90a"
    done = cli(*words, PYTHONPATH=paths, KIMECTL_CACHE=str(tmp_path / "cache"))
    shutil.rmtree(folder)
    assert done.returncode == 4 and f"{folder}/libnvrtc-builtins.so.13.0" in done.stderr
    assert "stale" not in done.stderr and not list(tmp_path.glob("*.kime"))


@pytest.mark.parametrize(("other", "wins"), [("13.5.79", False), ("13.0.48", True)])
def test_of_several_wheels_the_first_of_our_release_is_taken(tmp_path, monkeypatch, other, wins):
    path = tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"
    path.parent.mkdir(parents=True)
    path.symlink_to(ours := find_library("nvrtc").path)
    (tmp_path / f"nvidia_cuda_nvrtc-{other}.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert find_library.__wrapped__("nvrtc").path == (path if wins else ours)
