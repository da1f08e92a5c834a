"""Files written for nvcc: their device half, through the real NVRTC."""

import ctypes
import json
import re
import subprocess
import sys

import pytest

import kimectl
from kimectl.base.errors import CompileError, InputError, MachineError
from kimectl.base.files import KERNELS
from kimectl.base.libraries import find_library
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.nvrtc.architectures import ARCHITECTURES
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.model import Job, Options, read_source

MAIN = "\nint main() { return 0; }\n"
PROGRAM = """#include <cstdio>
#include <iostream>
#include <vector>
#include <cublas_v2.h>
#define CHECK(call) if ((call) != cudaSuccess) { std::cerr << "}" << '{'; }
static cublasHandle_t handle;
const int WIDTH = 4;
struct Timer { std::vector<float> laps; void lap() { laps.push_back(1); } };
template <int N> __global__ void add(float* x) { x[threadIdx.x] += N * WIDTH; }
__global__ void twice(float* x) {
  x[threadIdx.x] *= __LINE__;
}
void run(float* x, int n) { add<2><<<1, 32>>>(x); CHECK(cudaGetLastError()) };
template <int N> void unused(float* x) { add<N><<<1, 32>>>(x); }
int main() { twice<<<1, 32>>>(nullptr); }
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMECTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("KIMECTL_CACHE_SIZE", raising=False)

    def compile_text(text, headers=None, **options):
        for name, content in {"k.cu": text, **(headers or {})}.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return compile_source(Job(read_source(tmp_path / "k.cu"), DEFAULT_TARGET, Options(**options)))

    return compile_text


def names(binary):
    return {function.name for function in binary.functions}


def stored(binary):
    """The constant that a kernel writes."""
    return int(re.search(r"mov\.[bu]32\s+%r\d+, (-?\d+);", binary.ptx)[1])


def test_a_program_gives_its_kernels_and_says_what_it_skipped(cli, tmp_path):
    (tmp_path / "k.cu").write_text(PROGRAM)
    for _ in ("compiled", "cached"):
        done = cli("compile", "k.cu", "--json", KIMECTL_CACHE=str(tmp_path / "cache"))
        report = json.loads(done.stdout)
        assert not done.stderr and {kernel["name"] for kernel in report["kernels"]} == {"twice", "add<2>"}
        assert report["skipped"]["sm_90a"] == {
            "headers": ["iostream", "vector", "cublas_v2.h"],
            "host_code": ["handle (k.cu:6)", "run (k.cu:13)", "unused (k.cu:14)", "main (k.cu:15)"],
            "in_headers": 0,
            "templates": ["add<N> (k.cu:14)"],
        }
    said = cli("compile", "k.cu", KIMECTL_CACHE=str(tmp_path / "cache")).stdout
    assert all(part in said for part in ("iostream", "main (k.cu:15)", "--instance", "add<N> (k.cu:14)"))


def test_the_manuals_program_prints_what_the_page_shows(cli, tmp_path):
    page = (KERNELS.parent / "docs" / "compiling.md").read_text()
    source, command, shown = re.search(
        r"(?s)(// program.cu.*?)```.*?\$ kimectl (.*?)\n(.*?)```", page
    ).groups()
    (tmp_path / "program.cu").write_text(source)
    assert re.findall(r"\w+", cli(*command.split()).stdout) == re.findall(r"\w+", shown)


def test_python_takes_a_program_as_text_and_its_lines_keep_their_numbers():
    kernel = kimectl.compile_kernel(PROGRAM, "twice", "sm_90a", line_info=True)
    assert "0f41300000" in kernel.ptx and re.search(r"\.loc\s+1 11 ", kernel.ptx)
    assert "main (kernel.cu:15)" in kernel.skipped.host_code
    assert kimectl.compile_kernel(PROGRAM, "add<7>", "sm_90a").name == "add<7>"
    with pytest.raises(InputError, match="name an instance: add<2>"):
        kimectl.compile_kernel(PROGRAM, "add", "sm_90a")


def test_host_code_changes_no_instruction(build):
    kernel = (
        "__global__ void k(float* x, int n) {\n#pragma unroll 4\nfor (int i = 0; i < n; ++i) x[i] /= SIZE; }"
    )
    options = {"defines": (("SIZE", "3"),), "fast_math": True}
    mixed = build(f"#include <string>\nstd::string name;\n{kernel}{MAIN}", **options)
    assert mixed.ptx == build(kernel, **options).ptx


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("__device__ int f(double) { return 1; } __device__ int f(int) { return 2; }\n#define V f(0)", 2),
        ("char f(int) { return 0; } __device__ double f(double);\n#define V sizeof(f(0))", 1),
        (
            "template <class> struct A { enum { v = 1 }; };\n"
            "template <> struct A<long> { enum { v = 2 }; };\n#define V A<int64_t>::v",
            2,
        ),
        ("constexpr int f(int n) { return n + 2; } const int N = f(3), M = N;\n#define V M", 5),
        ("const int N = 1; namespace a { const int N = 6; }\nnamespace b = a;\n#define V b::N", 6),
        ("#pragma pack(push, 1)\nstruct A { char c; int i; };\n#pragma pack(pop)\n#define V sizeof(A)", 5),
        ("void host() {\n#pragma pack(1)\n}\nstruct A { char c; int i; };\n#define V sizeof(A)", 5),
        ("void host() {\n#define V 7\n}", 7),
        ("struct A { int i; virtual void f() { std::cout << i; } };\n#define V sizeof(A)", 16),
        (
            "struct A { int i; A(std::string s) : i{1} {}\n A() = default;\n"
            "void show(std::ostream&) const;\n"
            "__device__ int get() const; };\nvoid A::show(std::ostream& o) const { o << i; }\n"
            "__device__ int A::get() const { return 9; }\n#define V A().get()",
            9,
        ),
        ("struct A { int i; } first, *second;\nenum { X = 3, Y };\n#define V sizeof(A) + Y", 8),
        ("#if CUDART_VERSION >= 12000\n#define V 2\n#else\n#define V 1\n#endif", 2),
        ("#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__\n#define V 2\n#else\n#define V 1\n#endif", 1),
        ('#if __has_include("absent.h")\n#include "absent.h"\n#else\n#define V 3\n#endif', 3),
        ('#ifdef _WIN32\n#include <windows.h>\n#endif\nconst char* s = R"(}\n#if ")";\n#define V 4', 4),
        ("typedef unsigned long long uint64_t;\n#define V sizeof(uint64_t)", 8),
        (
            "std::string out; struct x { std::string s; };\nusing std::cout;\n"
            "#define V [](int x) { return x; }(3)",
            3,
        ),
        ('extern "C" { int count; __device__ int f() { return 2; } }\n#define V f()', 2),
    ],
)
def test_device_code_keeps_its_meaning(build, code, value):
    source = f"#include <iostream>\n{code}\n__global__ void k(int* out) {{ *out = V; }}{MAIN}"
    assert stored(build(source)) == value


def test_a_headers_overload_that_only_a_library_calls_is_kept(build):
    header = """namespace mine { struct A { int i; };
    __device__ bool operator<(A a, A b) { return a.i > b.i; }
    __device__ void swap(A& a, A&) { a.i = 42; }
    __device__ void unneeded(at::Half) {} }"""
    source = """#include <algorithm>\n#include "a.h"
    __global__ void k(int* p) { mine::A a[2] = {{1}, {2}};
      std::reverse(a, a + 2); *p = std::min(a[0], a[1]).i; }"""
    assert ", 42;" in build(source, {"a.h": header}).ptx


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ('#include "tuning.h"\n#define V 1', r"k.cu:2: error: cannot find tuning.h.*-I"),
        ("#define V at::Half(1)", "needs PyTorch .torch/extension.h."),
        (
            "int f(int) { return 1; } __device__ int f(double) { return 2; }\n#define V f(0)",
            r"calls f \(k.cu:2\)",
        ),
        ("static int f(int) { return 1; };\n#define V f(0)", r"calls f \(k.cu:2\)"),
        ("struct A { int f() { return 1; } };\n#define V A().f()", r"calls f \(k.cu:2\)"),
        ("int n = 3;\n#define V n", r'k.cu:4: error: "n" is a host variable \(k.cu:2\)'),
        ("struct A { static int n; }; int A::n = 3;\n#define V A::n", '"n" is a host variable'),
        (
            "const int n = 1; namespace a { int n; __device__ int f() { return n; } }\n#define V a::f()",
            "host var",
        ),
        (
            "const int n = 1;\nnamespace a { const int n = C10_WARP_SIZE; }\nusing a::n;\n#define V n",
            "C10_WARP",
        ),
        (
            "#include <cuda_fp16.h>\nnamespace a { using half = at::Half;\n"
            "__device__ int f() { return sizeof(half); } }\n#define V a::f()",
            "needs PyTorch",
        ),
        ("struct A { int i; std::string s; };\n#define V sizeof(A)", r'k.cu:2: .*"string"(?s:.*)needs "A"'),
        (
            "template <class> struct A { enum { v = 1 }; };\n"
            "template <> struct A<int> { enum { v = C10_WARP_SIZE }; };\n#define V A<int>::v",
            "k.cu:3: .*C10_WARP_SIZE",
        ),
        ('static_assert(sizeof(int) == 2, "narrow");\n#define V 1', "narrow"),
        ("what is this;\n#define V 1", "k.cu:2: error"),
        ("#error stop here\n", "stop here"),
        (
            "#ifndef C10_WARP_SIZE\n#define C10_WARP_SIZE 64\n#endif\n#define V C10_WARP_SIZE",
            "k.cu:2: .*depends on C10",
        ),
        (
            "#define NEW (TORCH_VERSION_MAJOR > 1)\n#if NEW\n#define WIDE\n#endif\n"
            "#ifdef WIDE\n#define V 2\n#else\n#define V 1\n#endif",
            "k.cu:3: .*depends on TORCH_VERSION_MAJOR",
        ),
        (
            "__device__ int f(double) { return 1; }\n#ifdef TORCH_CHECK\n"
            "__device__ int f(int) { return 2; }\n#endif\n#define V f(0)",
            "depends on TORCH_CHECK",
        ),
        ("__globl__ void other(int* p) {}\n#define V 1", "k.cu:2: error"),
        ("__global__ void child() {}\n#define V 1; child<<<1, 1>>>()", "separate compilation"),
        ('\n#define V 1; asm("frob;")', r"k.cu:4: error: .*'frob'"),
        ("void host() { if (1) {\n#define V 1", "error"),
        ("const int N = 4; int n(N);\n#define V n", '"n" is a host variable'),
        ("KERNEL(other) {}\n#define V 1", "k.cu:2: error"),
    ],
)
def test_what_device_code_needs_is_never_skipped(build, code, message):
    with pytest.raises(CompileError, match=message):
        build(f"#include <torch/extension.h>\n{code}\n__global__ void k(int* out) {{ *out = V; }}{MAIN}")


def test_a_skipped_headers_macro_may_decide_host_code_or_be_stated(build):
    choice = "#if TORCH_VERSION_MAJOR > 1\n{0} = 2;\n#else\n{0} = 1;\n#endif\n"
    head = "#include <torch/extension.h>\n__global__ void k(int* p) {\n"
    assert stored(build(f"{head}*p = 3; }}\nvoid host(int* p) {{\n{choice.format('*p')}}}")) == 3
    doubtful = f"{head}{choice.format('*p')}}}"
    with pytest.raises(CompileError) as raised:
        build(doubtful)
    assert str(raised.value).count("device code depends on") == 1
    assert stored(build(doubtful, defines=(("TORCH_VERSION_MAJOR", "2"),))) == 2
    assert stored(build(doubtful, flags=("-UTORCH_VERSION_MAJOR",))) == 1


def test_a_macro_that_libcudacxx_would_make_too_late_is_refused(build):
    parts = [
        "#include <limits>",
        "#define __CUDA_NO_HALF_OPERATORS__",
        "#include <cuda_fp16.h>",
        "__global__ void k() {}",
    ]
    with pytest.raises(CompileError, match=r"k.cu:2: .*comes too late"):
        build("\n".join(parts))
    assert names(build("\n".join(parts), defines=(("__CUDA_NO_HALF_OPERATORS__", ""),))) == {"k"}


def test_one_run_gives_every_error_with_its_line_as_written(build, tmp_path):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "near.h").touch()
    kernels = "".join(f"__global__ void k{n}(int* p) {{ *p = TWICE(oops{n}); }}\n" for n in range(30))
    with pytest.raises(CompileError) as raised:
        build(f'#include "near.h"\n#include <far.h>\n#define TWICE(x) 2 * x\n{kernels}{MAIN}')
    said = str(raised.value)
    assert re.search(r"k.cu:1: .*near.h.*-I \S*include\n(?s:.*)k.cu:2: .*far.h", said)
    assert all(f'k.cu:{n + 4}: error: identifier "oops{n}"' in said for n in range(30))
    assert "*p = TWICE(oops0);" in said and "main" not in said


def test_a_missing_nvidia_header_names_its_package(build):
    with pytest.raises(MachineError, match=r"k.cu:1: .*pip install nvidia-nvshmem-cu13"):
        build("#include <nvshmem.h>\n__global__ void k() {}")


@pytest.mark.parametrize(
    ("headers", "condition"),
    [
        ("", "sizeof(uint) + sizeof(ushort) + sizeof(uint8_t) == 7 && M_SQRT2 > 1.41 && -INFINITY < -1e38f"),
        ("", "std::is_same_v<uint64_t, size_t> && std::numeric_limits<short>::max() == 32767"),
        ("cmath type_traits", "std::is_same_v<decltype(std::sqrt(1.f)), float>"),
        (
            "cmath",
            "sizeof(std::sqrt(2)) + sizeof(pow(1.f, 2.)) + sizeof(std::pow(1.f, 2))"
            " + sizeof(fmax(1.f, 0)) == 32",
        ),
        ("cfloat cuda/std/cmath cuda/atomic cuda_pipeline.h", "FLT_MANT_DIG == 24 && INFINITY > FLT_MAX"),
        (
            "algorithm array tuple",
            "std::clamp(9, 0, std::get<0>(std::tuple(3))) == std::array<int, 3>().size()",
        ),
        (
            "functional numeric optional utility",
            "std::plus<int>()(std::gcd(4, 6), *std::optional<int>(1)) == 3",
        ),
        ("bit numbers", "std::popcount(7u) == 3 && std::numbers::pi > 3"),
        ("cstddef cufft.h", "offsetof(cufftComplex, y) == 4"),
        ("", "__builtin_ctz(8) == 3 && __builtin_clz(1) == 31 && __builtin_popcount(5) == 2"),
        ("cublas_v2.h", "sizeof(half) + sizeof(nv_bfloat16) == 4"),
    ],
)
def test_device_code_has_what_nvcc_gives_it(build, headers, condition):
    includes = "".join(f"#include <{header}>\n" for header in headers.split())
    kernel = (
        "using namespace std;\n__global__ void k(float* x) { *x = pow(*x, x[1]) + sqrt(*x) + max(*x, 1.f); }"
    )
    binary = build(f"{includes}static_assert({condition});\n{kernel}", standard="c++20")
    assert names(binary) == {"k"} and "warning" not in binary.log
    with pytest.raises(CompileError, match="static assertion failed"):
        build(f"{includes}static_assert(!({condition}));\n{kernel}", standard="c++20")


# Each call with the size of its result under nvcc 13.0 and libstdc++.
MIXED_CALLS = {
    "pow(1.f, 2.f)": 4,
    "pow(1.f, 2)": 8,
    "pow(1.f, 2u)": 8,
    "pow(1.f, short(2))": 8,
    "pow(2, 1.f)": 8,
    "pow(2, 2)": 8,
    "fma(1.f, 1.f, 1.f)": 4,
    "fma(1.f, 2, 1.f)": 8,
    "fma(1.f, 1., 1.f)": 8,
    "remquo(1.f, 2.f, (int*)0)": 4,
    "remquo(1.f, 2, (int*)0)": 8,
    "ldexp(1.f, 2)": 4,
    "ldexp(1, 2)": 8,
    "scalbn(1, 2)": 8,
    "scalbln(1, 2L)": 8,
    "frexp(1, (int*)0)": 8,
    "atan2(1.f, 1)": 8,
    "fmod(1.f, 2)": 8,
}


@pytest.mark.parametrize("standard", ["c++11", "c++20"])
def test_maths_on_mixed_types_is_in_double(build, standard):
    checks = "".join(
        f'static_assert(sizeof({prefix}{call}) == {size}, "{prefix}{call}");\n'
        for call, size in MIXED_CALLS.items()
        for prefix in ("", "::", "std::")
    )
    kernel = "__global__ void k(float* x, int n) { *x = pow(*x, EXPONENT); }"
    for exponent, is_double in ("n", True), ("x[1]", False):
        text = f"#include <cmath>\n{checks}{kernel.replace('EXPONENT', exponent)}{MAIN}"
        assert ("fma.rn.f64" in build(text, standard=standard).ptx) == is_double


def test_a_source_that_is_taken_whole_keeps_nvrtcs_rule(build):
    """Stored locks have such cubins."""
    assert build(
        "static_assert(sizeof(pow(1.f, 2)) + sizeof(fmax(1.f, 0)) == 8);\n__global__ void k() {}"
    ).cubin


@pytest.mark.parametrize("header", ["cmath", "cuda/std/tuple", "cooperative_groups.h"])
def test_a_test_for_nvcc_takes_its_branch(build, header):
    branches = "#ifdef __NVCC__\n*x = 7;\n#else\n*x = 8;\n#endif\n"
    text = f"#include <iostream>\n#include <{header}>\n__global__ void k(int* x) {{\n{branches}}}{MAIN}"
    assert stored(build(text)) == 7


STATIC_MEMBERS = """#include <string>
int ask();
struct A { static const int N; static const int M = 3; static int count;
  static const int ASKED;
  static const std::string NAME;
};
const int A::N = 4; const int A::M; int A::count = 1;
const int A::ASKED = ask();
const std::string A::NAME = "a";
__global__ void k(int* x) { *x = VALUE; }
"""


def test_a_constant_member_may_be_defined_outside_its_class(build):
    assert stored(build(STATIC_MEMBERS.replace("VALUE", "A::N * A::M") + MAIN)) == 12


@pytest.mark.parametrize("member", ["count", "ASKED"])
def test_a_member_that_only_the_host_knows_is_an_error(build, member):
    with pytest.raises(CompileError, match=rf"(?s)k\.cu:10: error.*{member}") as raised:
        build(STATIC_MEMBERS.replace("VALUE", f"A::{member}") + MAIN)
    assert "must be a class" not in str(raised.value)


def test_a_files_own_pow_keeps_its_name(build):
    text = """#include <cmath>
    __device__ float pow(float x, int n) { return x * n; }
    namespace op { struct pow { __device__ float operator()(float x) const { return ::pow(x, 3); } }; }
    template <class F> __global__ void apply(float* x) { *x = F()(*x); }
    __global__ void pow(float* x) { *x = 2; }
    int main() { apply<op::pow><<<1, 1>>>(nullptr); }
    """
    binary = build(text, instances=("apply<const op::pow>",))
    assert names(binary) == {"pow", "apply<op::pow>", "apply<const op::pow>"}
    assert all(function.registers for function in binary.functions) and "f64" not in binary.ptx
    with pytest.raises(CompileError, match='overloaded function "pow"') as raised:
        build(f"#include <iostream>\n__global__ void k(float* x) {{ *x = pow(x, x); }}{MAIN}")
    assert "kimectl_pow" not in str(raised.value)


@pytest.mark.parametrize(
    "options", [{"standard": "c++11"}, {"debug": True}, {"link_time_optimization": True}]
)
def test_options_apply_to_a_device_half(build, options):
    assert names(build(f"#include <algorithm>\n{PROGRAM}", **options)) == {"twice", "add<2>"}


@pytest.mark.parametrize(
    ("host", "made", "listed"),
    [
        ("void f() { k<int, 1><<<1, 1>>>(0); k<char> << <1, 1>> >(0); }", {"int, 1", "char, 8"}, 0),
        ("#define GO(T) k<T, SIZE><<<1, 1>>>(0);\n#define SIZE 2\nvoid f() { GO(int) }", {"int, 2"}, 0),
        (
            "void f() { const int a = 2, b = a * 2; using T = int*; k<const T, b><<<1, 1>>>(0); }",
            {"int* const, 4"},
            0,
        ),
        (
            "const int n = 1; void f() { const int n = 2; { const int n = 3; } k<int, n><<<1, 1>>>(0); }",
            {"int, 2"},
            0,
        ),
        ("const int n = 1; void f(int n) { k<int, n><<<1, 1>>>(0); }", set(), 1),
        (
            "void f(const float* x, void* y) { k<<<1, 1>>>(x); k<<<1, 1>>>((int*)y); }",
            {"float const, 8", "int, 8"},
            0,
        ),
        ("void f(Thing t) { k<<<1, 1>>>(t.data()); k<Thing::type, 1><<<1, 1>>>(0); }", set(), 2),
        ("void f() { cudaFuncSetAttribute(k<int, 5>, 1, 2); }", {"int, 5"}, 0),
        (
            "template <class T, int N = 3> void g(T* x) { k<T, N><<<1, 1>>>(x); }\n"
            "void f(char* c) { g(c); g<int, 4>(0); }\ntemplate void g<short, 1>(short*);",
            {"char, 3", "int, 4", "short, 1"},
            0,
        ),
        (
            "template <int N> void g() { if constexpr (N > 2) k<int, N><<<1, 1>>>(0);"
            " else k<char, N><<<1, 1>>>(0); }\n"
            "void f() { g<1>(); g<3>(); }",
            {"char, 1", "int, 3"},
            0,
        ),
        (
            "template <int N> void g() { k<int, N><<<1, 1>>>(0); g<N - 1>(); }\n"
            "template <> void g<0>() {}\nvoid f() { g<0>(); g<1>(); }",
            {"int, 1"},
            1,
        ),
        (
            "template <class T> struct A { void f(); };\n"
            "template <class U> void A<U>::f() { k<U><<<1, 1>>>(0); }\n"
            "template struct A<int>;",
            {"int, 8"},
            0,
        ),
        ("namespace a { namespace { enum { N = 6 }; void f() { k<int, N><<<1, 1>>>(0); } } }", {"int, 6"}, 0),
        (
            'void f(at::Tensor x) { AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.type(), "f", ([&] {\n'
            "k<<<1, 1>>>(x.data_ptr<scalar_t>()); })); }\nPYBIND11_MODULE(name, m) { m.def(f); }",
            {"float, 8", "double, 8"},
            1,
        ),
        ("template __global__ void k<int, 9>(int*);\n// k<int, 1><<<1, 1>>>(0);", {"int, 9"}, 0),
        ("", set(), 1),
    ],
)
def test_launches_instantiate_their_templates(build, host, made, listed):
    kernels = "__global__ void plain() {}\ntemplate <class T, int N = 8> __global__ void k(T*) {}"
    binary = build(f"#include <torch/extension.h>\n{kernels}\n{host}\n")
    assert names(binary) == {"plain", *(f"k<{arguments}>" for arguments in made)}
    assert len(binary.skipped.templates) == listed


def test_an_error_in_a_launched_instance_is_an_error(build):
    with pytest.raises(CompileError, match=r"k.cu:1: error: .*class type"):
        build("template <class T> __global__ void k(T t) { t.no(); }\nvoid f() { k<int><<<1, 1>>>(1); }")


def test_a_file_of_unknown_instances_lists_them(build):
    with pytest.raises(CompileError, match=r"no kernel.*--instance.*k<N> \(k.cu:2\)"):
        build("template <int> __global__ void k() {}\ntemplate <int N> void f() { k<N><<<1, 1>>>(); }")


def test_the_cache_follows_headers_and_host_code(build):
    source = """#define NAME "v.h"\n#include NAME
    template <int N> __global__ void k(int* p) {{ *p = N + V; }}
    void f() {{ k<{}><<<1, 1>>>(0); }}"""
    for launched, value in ((1, 10), (1, 20), (2, 20), (1, 10)):
        assert stored(build(source.format(launched), {"v.h": f"#define V {value}\n"})) == launched + value


def test_a_file_as_people_save_it_gives_the_same_cubin_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMECTL_CACHE_SIZE", "0")
    files = {
        "k.cu": f'// café\n#include "a.h"\n__global__ void k() {{ say(); assert(0); }} /* µs */{MAIN}',
        "a.h": '#pragma once\n#include <map> // é\n__device__ void say() { \\\n printf("%s", __FILE__); }\n',
    }
    cubins = set()
    for folder, encoding, newline in (
        ("a", "utf-8", "\n"),
        ("é b", "utf-8-sig", "\r\n"),
        ("c", "latin-1", "\r\n"),
    ):
        (tmp_path / folder).mkdir()
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text, encoding=encoding, newline=newline)
        cubins.add(compile_source(Job(read_source(tmp_path / folder / "k.cu"), DEFAULT_TARGET)).cubin)
    assert len(cubins) == 1 and b"source/a.h" in cubins.pop()


def test_a_latin_1_string_keeps_its_bytes_and_a_latin_1_name_is_refused(build):
    assert "{181, 49" in build(b'__global__ void k() { printf("\xb51"); }').ptx
    with pytest.raises(InputError, match=r"k.cu:2: this is not UTF-8"):
        build(b"\n__global__ void caf\xe9() {}")


def test_only_a_file_that_needs_the_parser_imports_it(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMECTL_CACHE", str(tmp_path))
    script = """import sys, kimectl
for host in ("", "int main() {}"):
    kimectl.compile_kernel("__global__ void k() {}" + host, arch="sm_80")
    print("tree_sitter" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True"]


def test_every_architecture_of_nvrtc_is_accepted():
    nvrtc, count = ctypes.CDLL(str(find_library("nvrtc").path)), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    nvrtc.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
    assert {f"sm_{number}" for number in known} == {name.rstrip("af") for name in ARCHITECTURES}
    for name in ARCHITECTURES:
        kernel = kimectl.compile_kernel("__global__ void k() {}", arch=name)
        assert f".target {name}\n" in kernel.ptx
        kernel.check(grid=1, block=32)


@pytest.mark.parametrize(
    "probe",
    [
        "decltype(void(((T*)0)->name()))* = nullptr",
        "char (*)[sizeof(&T::name)] = nullptr",
    ],
)
def test_a_trait_is_not_answered_without_a_function_that_was_dropped(build, probe):
    source = f"""#include <string>
struct Layer {{ int width; RESULT name() const; }};
template <class T> __device__ int pick(int, {probe}) {{ return 11; }}
template <class T> __device__ int pick(long) {{ return 22; }}
__global__ void k(int* out) {{ *out = pick<Layer>(0); }}{MAIN}"""
    assert stored(build(source.replace("RESULT", "int"))) == 11
    with pytest.raises(CompileError, match=r'k.cu:2: error: device code may test whether "name" exists'):
        build(source.replace("RESULT", "std::string"))


def test_a_recursive_kernels_stack_counts(build):
    binary = build("""
__device__ __noinline__ int f(int* x, int n) {
  volatile int a[750];
  a[n] = n;
  return n ? f(x, x[n]) + a[*x] : 0;
}
__global__ void deep(int* x) { *x = f(x, x[1]); }
__global__ void flat(int* x) { *x = 1; }""")
    stacks = {each.symbol: each.stack_bytes for each in binary.functions}
    assert stacks["_Z4deepPi"] >= 3000 and stacks["_Z4flatPi"] == 0
