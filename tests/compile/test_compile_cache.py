"""When the cache hits, when it must not, and what it survives."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kimectl
from kimectl.base.errors import CompileError, InputError
from kimectl.base.files import KERNELS
from kimectl.base.libraries import Library, find_library
from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.cache import Cache, open_cache
from kimectl.nvrtc.model import Job, Options, Source

KERNEL = "\n__global__ void k(int* p) { *p = VALUE; }\n"
PLAIN = Job(Source(f"#define VALUE 1{KERNEL}"), DEFAULT_TARGET)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMECTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KIMECTL_CACHE_SIZE", raising=False)
    return open_cache()


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def identities(cache):
    """A rebuilt entry is a new file."""
    return {path: status.st_ino for path, status in cache.entries().items()}


def start_python(script, *arguments, **keywords):
    imports = "from kimectl.nvrtc.build import *; from kimectl.nvrtc.model import *; import sys\n"
    imports += "from kimectl.base.targets import DEFAULT_TARGET\n"
    command = [sys.executable, "-c", imports + script, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **keywords)


OLD, NEW = "#define VALUE 1111", "#define VALUE 2222"
BY_MACRO = "#define TEXT(x) #x\n#define NAME(x) TEXT(x.h)\n#include NAME(v)"


@pytest.mark.parametrize(
    ("opening", "before", "change"),
    [
        ('#include "v.h"', {"own/v.h": OLD}, {"own/v.h": NEW}),
        ("#include <a/b.h>", {"two/a/b.h": '#include "../v.h"', "two/v.h": OLD}, {"two/v.h": NEW}),
        ("#include <v.h>", {"two/v.h": OLD}, {"one/v.h": NEW}),
        ('#include "v.h"', {"one/v.h": OLD}, {"own/v.h": NEW}),
        ("#include <a/b.h>", {"two/a/b.h": '#include "v.h"', "one/v.h": OLD}, {"two/a/v.h": NEW}),
        (f"#include <stdint.h>\n#ifndef VALUE\n{OLD}\n#endif", {}, {"one/stdint.h": NEW}),
        (f'#if __has_include("v.h")\n{NEW}\n#else\n{OLD}\n#endif', {}, {"two/v.h": ""}),
        (BY_MACRO, {"own/v.h": OLD}, {"own/v.h": NEW}),
        (BY_MACRO, {"two/v.h": OLD}, {"one/v.h": NEW}),
        (BY_MACRO, {"two/v.h": '#include "w.h"', "one/w.h": OLD}, {"two/w.h": NEW}),
        ('#include "a/b.h"', {"own/a/b.h": BY_MACRO, "one/v.h": OLD}, {"own/a/v.h": NEW}),
        ('#include /* odd */ "v.h"', {"own/v.h": OLD}, {"own/v.h": NEW}),
        ("", {"one/forced.h": OLD}, {"one/forced.h": NEW}),
    ],
)
def test_a_change_to_any_header_is_seen(tmp_path, cache, opening, before, change):
    root = tmp_path / "my café #1 $"
    write(root, before)
    flags = () if opening else ("--pre-include=forced.h",)
    options = Options(include_dirs=(root / "one", root / "two"), flags=flags)
    job = Job(Source(opening + KERNEL, folder=root / "own"), DEFAULT_TARGET, options)
    first, stored = compile_source(job), identities(cache)
    assert "1111" in first.ptx and len(stored) == 1
    assert compile_source(job) == first and identities(cache) == stored
    write(root, change)
    assert "2222" in compile_source(job).ptx


@pytest.mark.parametrize(
    "flags",
    [
        ("--pre-include=v.h",),
        ("-include=v.h",),
        ("--pre-include", "v.h"),
        (" -include ", " v.h "),
        ("--pre-include=inner/../outer.h",),
    ],
)
def test_a_pre_included_header_is_in_the_key(tmp_path, monkeypatch, cache, flags):
    files = {
        "v.h": OLD,
        "outer.h": BY_MACRO,
        "inner/v.h": NEW,
        "inner/outer.h": BY_MACRO,
        "inner/inner/x": "",
    }
    write(tmp_path, files)
    job = Job(Source(KERNEL), DEFAULT_TARGET, Options(flags=flags))
    monkeypatch.chdir(tmp_path)
    first, stored = compile_source(job), identities(cache)
    assert "1111" in first.ptx and len(stored) == 1
    assert compile_source(job) == first and identities(cache) == stored
    monkeypatch.chdir(tmp_path / "inner")
    assert "2222" in compile_source(job).ptx
    write(tmp_path, {"inner/v.h": "#define VALUE 3333"})
    assert "3333" in compile_source(job).ptx


def test_a_header_named_to_the_front_end_is_read_each_time(tmp_path):
    job = Job(Source(KERNEL), DEFAULT_TARGET, Options(flags=(f"-Xcudafe=--preinclude={tmp_path}/v.h",)))
    for text, value in ((OLD, "1111"), (NEW, "2222")):
        write(tmp_path, {"v.h": text})
        assert value in compile_source(job).ptx


@pytest.mark.parametrize("flag", ["-Xptxas=-optf=", "--ptxas-options=--options-file="])
def test_an_options_file_is_read_each_time(tmp_path, flag):
    job = Job(PLAIN.source, DEFAULT_TARGET, Options(flags=(f"{flag}{tmp_path}/options",)))
    write(tmp_path, {"options": "-O3"})
    optimised = compile_source(job).cubin
    write(tmp_path, {"options": "-O0"})
    assert compile_source(job).cubin != optimised


@pytest.mark.parametrize("flag", ["-Ione", " -I one", "--include-path=one", "\t--include-path"])
def test_a_raw_include_folder_is_refused(flag):
    with pytest.raises(InputError, match="give the folder with -I"):
        Options(flags=(flag,))


def test_the_environment_has_no_say(monkeypatch, cache):
    before = compile_source(PLAIN)
    cache.clear()
    monkeypatch.setenv("NVRTC_APPEND_FLAGS", "-G")
    monkeypatch.setenv("NV_NVVM_VERSION", "none")  # NVRTC fails if it sees this
    assert compile_source(PLAIN).cubin == before.cubin


def test_the_current_folder_is_not_searched(tmp_path, monkeypatch):
    write(tmp_path, {"v.h": OLD})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CompileError, match=r"v\.h"):
        compile_source(Job(Source(f'#include "v.h"{KERNEL}'), DEFAULT_TARGET))


def test_targets_and_options_are_kept_apart_and_failures_are_not_kept(cache):
    compile_source(PLAIN)
    compile_source(Job(PLAIN.source, TARGETS["sm_80"]))
    compile_source(Job(PLAIN.source, DEFAULT_TARGET, Options(fast_math=True)))
    with pytest.raises(CompileError):
        compile_source(Job(Source(KERNEL), DEFAULT_TARGET))
    assert len(cache.entries()) == 3


def test_another_checkout_hits_a_copied_cache_and_builds_the_same_cubin(tmp_path, cache):
    header = "namespace { __device__ int n; __global__ void k(uint32_t* p) { assert(p); *p = n++; } }"
    script = """binary = compile_source(Job(Source('#include "probe.cuh"\\n#warning'), DEFAULT_TARGET))
import resource; print(binary.cubin.hex(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 0)"""

    def compile_in(checkout, cache_name):
        if not (root := tmp_path / checkout).exists():
            shutil.copytree(Path(kimectl.__file__).parent, root / "kimectl")
            shutil.copytree(KERNELS, root / "kernels")
            write(root, {"kernels/probe.cuh": f"#include <stdint.h>\n{header}"})
        environment = os.environ | {"KIMECTL_CACHE": str(tmp_path / cache_name), "PYTHONPATH": str(root)}
        return start_python(script, cwd=root, env=environment).communicate()[0].split()

    cubin, compiled = compile_in("here", "cache")
    assert compiled == "True"
    shutil.copytree(cache.folder, tmp_path / "copy")
    assert compile_in("over there", "copy") == [cubin, "False"]
    assert compile_in("over there", "empty") == [cubin, "True"]


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-9], lambda old: old[:99] + b"?!" + old[101:]]
)
def test_a_damaged_entry_is_rebuilt(cache, damage):
    cubin = compile_source(PLAIN).cubin
    (path,) = cache.entries()
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    assert compile_source(PLAIN).cubin == cubin
    assert path.read_bytes() != damaged and cache.read(path.stem)


def test_a_cache_that_cannot_be_written_does_not_stop_a_compile(cache):
    cache.folder.write_text("a file is in the way, even for root")
    assert compile_source(PLAIN).function().name == "k"


def test_processes_share_a_cache_while_it_evicts(cache):
    script = """jobs = [Job(Source(f"__global__ void k{n}() {{}}"), DEFAULT_TARGET) for n in range(12)]
print(*(binary.function().name for binary in compile_many(jobs)))"""
    processes = [start_python(script, env=os.environ | {"KIMECTL_CACHE_SIZE": "8K"}) for _ in range(3)]
    for process in processes:
        assert process.communicate()[0].split() == [f"k{n}" for n in range(12)]
    entries = cache.entries()
    assert 0 < sum(status.st_size for status in entries.values()) <= 8192
    assert all(cache.read(path.stem) for path in entries)


def test_the_least_recently_used_entries_go_first(tmp_path):
    small, keys = Cache(tmp_path, 4500), [digit * 64 for digit in "01234"]
    for age, key in enumerate(keys[:4]):
        small.write(key, os.urandom(1000))
        os.utime(tmp_path / "compiled" / f"{key}.entry", (age, age))
    assert small.read(keys[0])
    small.write(keys[4], os.urandom(1000))
    assert sorted(path.stem[0] for path in small.entries()) == ["0", "3", "4"]


def test_clearing_leaves_other_files(cache):
    compile_source(PLAIN)
    write(cache.folder, {"notes.txt": "mine", "compiled/mine.entry": "mine"})
    cache.clear()
    assert {path.name for path in cache.folder.rglob("*.*")} == {"notes.txt", "mine.entry"}


def test_the_size_limit_is_read_as_people_write_it(monkeypatch):
    for text, size in {"0": 0, "4096": 4096, "500m": 500 << 20, "1.5 GiB": 3 << 29, "2GB": 2 << 30}.items():
        monkeypatch.setenv("KIMECTL_CACHE_SIZE", text)
        assert open_cache().limit_bytes == size
    monkeypatch.setenv("KIMECTL_CACHE_SIZE", "lots")
    with pytest.raises(InputError, match="KIMECTL_CACHE_SIZE is 'lots'"):
        open_cache()


def test_a_missing_header_package_hurts_only_the_sources_that_include_it():
    script = """sys.modules["cutlass_library"] = None
print(compile_source(Job(Source("__global__ void k() {}"), DEFAULT_TARGET)))
try:
    compile_many([Job(Source("#include <cute/tensor.hpp>"), DEFAULT_TARGET)])
except MachineError as error:
    print(error)"""
    output = start_python(script).communicate()[0]
    assert "name='k'" in output and "pip install nvidia-cutlass" in output


def test_the_compiler_has_one_version_however_it_is_packaged(tmp_path):
    installed = find_library("nvrtc")
    bare = Path(shutil.copy(installed.path, tmp_path / "libnvrtc.so.13"))
    assert Library("nvrtc", bare).version == installed.version
    assert f"V{installed.version}\n" in compile_source(PLAIN).ptx
    bare.unlink()


def test_ctrl_c_still_ends_a_wait_after_a_compile():
    script = """import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
compile_source(Job(Source("__global__ void k() {}"), DEFAULT_TARGET))
threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
try:
    threading.Event().wait()
except KeyboardInterrupt:
    print("interrupted")"""
    process = start_python(script)
    try:
        assert process.communicate(timeout=60)[0] == "interrupted\n"
    finally:
        process.kill()
