"""Sources and options through the real NVRTC and nvJitLink."""

import pickle
import threading

import pytest

from kimectl.base.errors import CompileError, InputError
from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.nvrtc.build import compile_many, compile_source
from kimectl.nvrtc.model import Job, Options, Source, read_source
from kimectl.nvrtc.toolkit import disassemble

DIVIDE = "__global__ void divide(float* y, float* x) { y[threadIdx.x] = x[threadIdx.x] / x[64]; }\n"
HUNGRY = """
__device__ __noinline__ void hungry(float* x, int n) {
  float held[96];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) held[i] = x[i];
  for (int j = 0; j < n; ++j)
    _Pragma("unroll") for (int i = 0; i < 96; ++i) held[i] *= held[(i + 7) % 96];
  _Pragma("unroll") for (int i = 0; i < 96; ++i) x[i] = held[i];
}
__global__ void modest(float* x) { *x = 1; }
__global__ void caller(float* x, int n) { hungry(x, n); }
"""
PTX = """// .entry commented(.param .u8 no) { déjà vu
.version 8.0
.target sm_80
.address_size 64
.shared .align 4 .b8 tile[512];
.visible .entry fill(.param .u64 .ptr .global .align 16 out, /* , */
  .param .align 8 .b8 pair[0x18], .param .f32 x)
.reqntid 32, 4
{
  .reg .b64 address;
  .reg .b32 value;
  ld.param.u64 address, [out];
  ld.volatile.shared.b32 value, [tile];
  st.global.b32 [address], value;
  ret;
}
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMECTL_CACHE", str(tmp_path / "cache"))


def build(text, name="kernel.cu", target=DEFAULT_TARGET, **options):
    return compile_source(Job(Source(text, name), target, Options(**options)))


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_kernel_is_described_on_every_target(target, linked):
    text = """struct alignas(64) Map { char bytes[128]; };
    extern "C" __global__ __launch_bounds__(96) void k(int* p, short n, const __grid_constant__ Map map) {
      __shared__ int tile[100];
      volatile int local[10];
      local[n] = tile[p[0]] = map.bytes[1]; __syncthreads(); *p = tile[n] + local[p[1]];
    }"""
    binary = build(text, target=target, link_time_optimization=linked)
    kernel = binary.function()
    assert binary.cubin.startswith(b"\x7fELF") and f".target {target.name}" in binary.ptx
    assert (kernel.name, kernel.symbol, kernel.parameter_bytes) == ("k", "k", (8, 2, 128))
    assert (kernel.shared_bytes, kernel.stack_bytes, kernel.spill_bytes, kernel.max_threads) == (
        400,
        40,
        0,
        96,
    )
    assert 4 <= kernel.registers <= 32


def test_kernels_have_the_names_that_the_source_gives_them():
    text = """namespace ops { __global__ void copy(void (*)(int)) {} }
    namespace { __global__ void hidden() {} }
    __global__ void twin(int) {} __global__ void twin(double) {}
    template <class T, int N> __global__ void scale(T) {}
    template __global__ void scale<char, 1>(char);"""
    binary = build(text, instances=("scale<float, 2*2>",))
    names = {"ops::copy", "hidden", "twin(int)", "twin(double)", "scale<char, 1>", "scale<float, 2*2>"}
    assert {function.name for function in binary.functions} == names
    assert binary.function("scale<char,1>").parameter_bytes == (1,)
    assert binary.function("_Z4twind").parameter_bytes == (8,)
    for name, message in (("twin", "overloaded"), ("hiden", "did you mean 'hidden'"), (None, "6 kernels")):
        with pytest.raises(InputError, match=message):
            binary.function(name)


@pytest.mark.parametrize("linked", [False, True])
def test_a_spill_in_a_called_function_counts_for_its_caller_only(linked):
    assert build(HUNGRY, link_time_optimization=linked).function("caller").spill_bytes == 0
    capped = build(HUNGRY, max_registers=32, link_time_optimization=linked)
    assert capped.function("caller").registers <= 32
    assert capped.function("caller").spill_bytes > 0 == capped.function("modest").spill_bytes


@pytest.mark.parametrize(
    ("options", "mark"),
    [
        ({"fast_math": True}, "div.approx.ftz"),
        ({"flush_to_zero": True}, "div.rn.ftz"),
        ({"flush_to_zero": True, "link_time_optimization": True}, "div.rn.ftz"),
        ({"fast_math": True, "link_time_optimization": True}, "div.approx.ftz"),
        ({"line_info": True}, ".loc\t"),
        ({"debug": True}, ", debug"),
        ({"flags": ("--prec-div=false",)}, "div.full"),
        ({"defines": (("divide", "first"), ("divide", "renamed"))}, "renamed"),
    ],
)
def test_an_option_shows_in_the_ptx(options, mark):
    assert mark not in build(DIVIDE).ptx
    assert mark in build(DIVIDE, **options).ptx


def test_assembler_options_show_in_the_sass():
    plain = disassemble(build(DIVIDE).cubin)
    assert "LDG.E" in plain and "STRONG.GPU" not in plain
    assert "STRONG.GPU" in disassemble(build(DIVIDE, load_caching="cg").cubin)
    assert len(disassemble(build(DIVIDE, optimization=0).cubin)) > len(plain)


def test_defines_reach_the_source_and_not_the_built_in_header():
    text = "__global__ void k(T x) { assert(x); }"
    checked = build(text, defines=(("T", "unsigned short"),))
    assert checked.function().parameter_bytes == (2,) and "__assertfail" in checked.ptx
    assert "__assertfail" not in build(text, defines=(("T", "int"), ("NDEBUG", "1"))).ptx


def test_the_standard_is_chosen():
    text = 'static_assert(__cplusplus == YEAR, ""); __global__ void k() { assert(threadIdx.x); }'
    for standard, year in (("c++11", "201103"), ("c++20", "202002")):
        assert build(text, standard=standard, defines=(("YEAR", year),)).function().name == "k"


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ("cuda.h", "*p = sizeof(CUtensorMap);"),
        ("cutlass/epilogue/collective/collective_builder.hpp", "*p = 1;"),
        ("stdint.h", "*p = uint8_t(UINT64_MAX) + INT32_MIN + INT64_C(1);"),
        (
            "cstdint cuda/std/cstdint cuda/atomic",
            "*p = std::uint32_t(INT8_MAX); cuda::atomic_ref<int>(*p)++;",
        ),
        (
            "cuda/std/cstdint cstdint cassert cstdio cfloat math.h",
            'assert(p); printf("%f", FLT_MAX - INFINITY);',
        ),
        (
            "cuda_fp16.h cuda_bf16.h cuda_fp8.h",
            "*p = float(__half(1.f)) + float(nv_bfloat16(__nv_fp8_e4m3(1.f)));",
        ),
        ("cuda_runtime.h mma.h cooperative_groups.h", "*p = cooperative_groups::this_thread_block().size();"),
        ("cub/cub.cuh", "*p = cub::BlockReduce<int, 64>().Sum(p[threadIdx.x]);"),
        (
            "cstdint cute/tensor.hpp cutlass/half.h",
            "*p = cute::size(cute::Shape<cute::_2>()) * cutlass::half_t(2);",
        ),
    ],
)
def test_common_headers_work_unaided(headers, body):
    includes = "".join(f"#include <{header}>\n" for header in headers.split())
    binary = build(f"{includes}__global__ void k(int* p) {{ {body} }}")
    assert binary.function("k").parameter_bytes == (8,)
    assert "warning" not in binary.log


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_ptx_is_assembled_and_described(arch):
    kernel = build(PTX, "fill.ptx", TARGETS[arch]).function()
    assert (kernel.name, kernel.parameter_bytes) == ("fill", (8, 24, 4))
    assert (kernel.max_threads, kernel.shared_bytes) == (128, 512)


def test_files_with_bom_and_crlf_compile_as_clean_ones_do(tmp_path):
    files = {
        "k.cu": '#include "sub/a.h"\n#include "sub/b.h"\n__global__ void k(int* p) { *p = A + b; }\n',
        "sub/a.h": '#pragma once\n#include "b.h"\n#include "c.h"\n#define A \\\n C\n',
        "sub/b.h": "#pragma once\nconstexpr int b = 2;\n",
        "sub/c.h": "#define C 1\n",
    }
    cubins = set()
    for folder, encoding, newline in (("clean", "utf-8", "\n"), ("café au lait", "utf-8-sig", "\r\n")):
        (tmp_path / folder / "sub").mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text, encoding=encoding, newline=newline)
        cubins.add(compile_source(Job(read_source(tmp_path / folder / "k.cu"), DEFAULT_TARGET)).cubin)
    assert len(cubins) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "k.cu",
            "\n__global__ void k() {\n  int x = oops;\n}",
            r'k.cu:3: error: .*"oops".*\n +int x = oops;',
        ),
        (
            "k.cu",
            "template <class T> __device__ void f(T t) {\nt.no(); }\n__global__ void k() { f(1); }",
            r"k.cu:2: .*\n +t.no",
        ),
        ("k.cu", '__global__ void k() {\n  asm("frob;");\n}', r"k.cu:2: error: .*'frob'\n +frob;"),
        ("k.cu", "", "has no kernel"),
        ("k.cu", "template <int> __global__ void k() {}", "--instance"),
        ("k.cu", "__global__ void k() {}\nint main() { k<<<1, 1>>>(); }", "holds host code"),
        (
            "k.cu",
            "#include <cuda.h>\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); }",
            "holds host code",
        ),
        ("k.cu", "#include <iostream>\n", "<iostream> is for host code"),
        ("k.cu", '#include "mine.h"\n', "name that folder with -I"),
        ("k.cu", "__global__ void k() {}\n\0 more", "k.cu:2: a NUL"),
        ("k.ptx", PTX.replace("ret;", "frob;"), r"k.ptx:15: error: .*\n +frob;"),
        ("k.ptx", PTX.replace("sm_80", "sm_100").replace("8.0", "8.8"), "newer than the architecture"),
        ("k.ptx", DIVIDE, "is not PTX"),
        ("k.ptx", "", "is not PTX"),
        ("k.ptx", ".version 8.0\n.target sm_80\n.address_size 64\n", "has no kernel"),
    ],
)
def test_a_bad_source_is_explained(name, text, message):
    with pytest.raises(CompileError, match=message):
        build(text, name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("k.cu", {"flags": ("--frob",)}, "--frob"),
        ("k.cu", {"flags": ("-I/somewhere",)}, "give the folder with -I"),
        ("k.cu", {"flags": ("-arch=compute_80",)}, "choose that with --arch"),
        ("k.cu", {"flags": ("-dlto",)}, "leave no cubin"),
        ("k.cu", {"instances": ("absent<int>",)}, "absent"),
        ("k.cu", {"defines": (("A B", "1"),)}, "not a macro's name"),
        ("k.cu", {"defines": (("A", "1\n#error"),)}, "one line"),
        ("k.cu", {"defines": (("A", "1 \\"),)}, "one line"),
        ("k.cu", {"max_registers": 300}, "16 to 255"),
        ("k.ptx", {"flags": ("--frob",)}, "--frob"),
        ("k.ptx", {"fast_math": True}, "'fast math' does not apply"),
    ],
)
def test_a_bad_option_is_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        build(PTX if name == "k.ptx" else DIVIDE, name, **options)


def test_many_jobs_keep_their_order_and_their_errors():
    good, bad = Job(Source(DIVIDE), DEFAULT_TARGET), Job(Source("oops"), DEFAULT_TARGET)
    callers = []
    first, error, again = compile_many(
        [good, bad, pickle.loads(pickle.dumps(good))], lambda: callers.append(threading.current_thread())
    )
    assert first is again and first.function().name == "divide"
    assert isinstance(error, CompileError)
    assert callers == [threading.current_thread()] * 3


def test_an_interrupt_abandons_the_remaining_jobs(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compile_many([Job(Source(f"{DIVIDE}// {index}"), DEFAULT_TARGET) for index in range(2000)], interrupt)
    for thread in threading.enumerate():
        if thread.name.startswith("kimectl-compile"):
            thread.join()
    assert 1 <= len(list(tmp_path.rglob("*.entry"))) < 1000
