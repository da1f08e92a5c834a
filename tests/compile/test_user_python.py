import ctypes
import struct

import ml_dtypes
import numpy as np
import pytest

import kimectl
from kimectl import InputError, LaunchConfig
from kimectl.base.dtypes import DType
from kimectl.custom.arguments import OnDevice, bind_values, check_device, pointer_bytes
from kimectl.custom.maps import map_layout
from kimectl.runtime.arrays import View
from kimectl.runtime.core.binding import MapLayout

SCALE = "template <class T> __global__ void scale(T* x, T by) { x[threadIdx.x] *= by + SHIFT; }"
PTX = """.version 8.0
.target sm_80
.address_size 64
// .entry k(.param .f32 a) {
.visible .entry k2(.param .f32 a) { ret; }
.visible .entry k(.param .u64 .ptr .global .align 16 a, .param .b32 b, .param .s32 c)
.reqntid 0x20, 2 { ret; }
"""
TENSOR = np.zeros(4, np.float32)


class Pair(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("scale", ctypes.c_float))


def taking(ctype):
    structs = "struct Pair { int a; float b; }; struct Half { short a; }; struct Map { long a[16]; };"
    return kimectl.compile_kernel(f"{structs} __global__ void k({ctype} value) {{}}", arch="sm_90a")


def bound(ctype, value):
    return bind_values("k", taking(ctype).signature.parameters, [value])[0]


def test_a_template_compiles_from_text_with_its_options():
    kernel = kimectl.compile_kernel(SCALE, "scale<double>", "sm_80", defines={"SHIFT": 2}, max_registers=32)
    assert (kernel.name, kernel.arch, kernel.config) == ("scale<double>", "sm_80", None)
    assert kernel.cubin.startswith(b"\x7fELF") and "0d4000000000000000" in kernel.ptx
    assert kernel.options.max_registers == 32 and 0 < kernel.resources.registers <= 32


def test_a_file_finds_its_headers(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "far/far.h").write_text("#define FAR 700\n")
    (tmp_path / "near.h").write_text("#define NEAR 77\n")
    path = tmp_path / "{k}.cu"
    path.write_text(
        '#include "near.h"\n#include <far.h>\n__global__ void k(int* x) { *x = (NEAR + FAR) * ON; }'
    )
    assert "777" in kimectl.compile_kernel(str(path), include_dirs=tmp_path / "far", defines={"ON": True}).ptx


def test_ptx_text_gives_its_signature():
    kernel = kimectl.compile_kernel("\ufeff" + PTX.replace("\n", "\r\n"), "k")
    assert [*map(str, kernel.signature.parameters)] == ["a pointer", "4 untyped bytes", "a 32-bit integer"]
    kernel.check(TENSOR, np.float32(1), -1, grid=1, block=(32, 2))
    with pytest.raises(InputError, match=r"block of \[64, 1, 1\]; its source fixes \[32, 2, 1\]"):
        kernel.check(TENSOR, np.float32(1), -1, grid=1, block=64)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.cu", {}, "cannot read absent.cu"),
        (PTX, {}, "2 kernels, so name one"),
        (SCALE, {"fastmath": True}, "did you mean 'fast_math'"),
        (SCALE, {"include_dirs": ["absent"]}, "no folder absent"),
        (SCALE, {"function": "scale<int>"}, '"SHIFT" is undefined'),
    ],
)
def test_a_bad_compile_names_its_cause(source, options, message):
    with pytest.raises(InputError, match=message):
        kimectl.compile_kernel(source, **options)


@pytest.mark.parametrize(
    ("ctype", "value", "content"),
    [
        ("int", -2, struct.pack("i", -2)),
        ("unsigned", np.uint32(2**32 - 2), struct.pack("i", -2)),
        ("long", 2**40, struct.pack("q", 2**40)),
        ("short", ctypes.c_int16(-7), struct.pack("h", -7)),
        ("bool", True, b"\1"),
        ("float", 3, struct.pack("f", 3)),
        ("float", 0.1, struct.pack("f", 0.1)),
        ("double", 0.1, struct.pack("d", 0.1)),
        ("double", ctypes.c_double(0.1), struct.pack("d", 0.1)),
        ("Half", ml_dtypes.bfloat16(1), b"\x80\x3f"),
        ("Pair", Pair(1, 2), struct.pack("if", 1, 2)),
        ("float*", None, bytes(8)),
        ("float*", ctypes.c_void_p(256), struct.pack("q", 256)),
    ],
)
def test_a_scalar_becomes_its_parameters_bytes(ctype, value, content):
    assert bound(ctype, value) == content


@pytest.mark.parametrize(
    ("ctype", "value", "message"),
    [
        ("int", 1.0, "the float 1.0, but the kernel takes a 32-bit integer"),
        ("int", 2**31, r"numpy.uint32\(2147483648\)"),
        ("int", 2**32, "does not fit"),
        ("int", -(2**31) - 1, "does not fit"),
        ("int", np.int64(1), "int64 of 8 bytes"),
        ("int", np.float32(1), "float32 of 4 bytes"),
        ("int", TENSOR, "is a tensor"),
        ("float", 1e39, "does not fit a 32-bit float"),
        ("float", 10**400, "does not fit a 32-bit float"),
        ("float", np.float64(1), "float64 of 8 bytes"),
        ("float", ctypes.c_int(1), "takes a 32-bit float"),
        ("double", TENSOR, "is a tensor"),
        ("Half", 1.0, "give it a NumPy or ctypes type"),
        ("Map", TENSOR, "takes 128 untyped bytes"),
        ("float*", [1.0], "is a list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_or_ambiguous_argument_is_refused(ctype, value, message):
    with pytest.raises(InputError, match=f"argument 1 of k .*{message}"):
        bound(ctype, value)


def test_arguments_are_counted():
    with pytest.raises(InputError, match="given 2 arguments, but takes 1: a 32-bit float"):
        taking("float").check(1, 2, grid=1, block=1)


def test_a_tensor_must_be_dense_and_on_the_device():
    argument = bound("float*", TENSOR)
    assert isinstance(argument, OnDevice)
    assert pointer_bytes(argument, View(512, (2, 3), DType.F32, (3, 1), 0)) == struct.pack("q", 512)
    with pytest.raises(InputError, match="not contiguous"):
        pointer_bytes(argument, View(512, (2, 3), DType.F32, (1, 2), 0))
    with pytest.raises(InputError, match="is not on a GPU, but the kernel is on cuda:0"):
        check_device(argument, 0)
    with pytest.raises(InputError, match="needs a tensor on a GPU"):
        kimectl.tensor_map(TENSOR, 4)


def test_a_configuration_is_set_and_replaced():
    kernel = taking("int")
    with pytest.raises(InputError, match="needs a grid and a block"):
        kernel.check(1, grid=1)
    kernel.config = LaunchConfig([4, np.int64(2)], 128, shared_bytes=227 << 10)
    kernel.check(1)
    kernel.check(1, grid=0, cluster=2)
    assert kernel.config.replace(block=(8, 8), stream=7) == LaunchConfig(
        (4, 2, 1), (8, 8, 1), 1, 227 << 10, 7
    )
    assert kernel.config.block == (128, 1, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": 8 / 2}, "grid takes whole numbers, not 4.0"),
        ({"grid": -1}, "cannot be negative"),
        ({"grid": (1, 1, 1, 1)}, "1 to 3 sizes"),
        ({"grid": (2, 65536)}, "sides are 1 to"),
        ({"grid": 3}, "do not divide"),
        ({"block": 512}, "it allows 256"),
        ({"block": 0}, "sides are 1 to"),
        ({"cluster": 4}, r"its source fixes \[2, 1, 1\]"),
        ({"shared_bytes": 227 << 10}, "233472 bytes of shared memory"),
        ({"shared": 1}, "did you mean 'shared_bytes'"),
    ],
)
def test_a_configuration_past_a_limit_is_refused(changes, message):
    source = """__global__ __launch_bounds__(256) void __cluster_dims__(2) k(int* x) {
      __shared__ int tile[256]; tile[threadIdx.x] = 1; __syncthreads(); *x = tile[*x]; }"""
    kernel = kimectl.compile_kernel(source, arch="sm_90a", config=LaunchConfig(4, 256))
    kernel.check(TENSOR)
    with pytest.raises(InputError, match=message):
        kernel.check(TENSOR, **changes)


def test_a_map_lists_its_axes_innermost_first():
    view = View(1024, (1, 40, 60), DType.F16, (7, 72, 1), 0)
    assert map_layout(view, 2, (1, 8, 64), 128) == MapLayout(2, (60, 40, 1), (144, 5760), (64, 8, 1), 128)


@pytest.mark.parametrize(
    ("address", "shape", "strides", "box", "swizzle", "message"),
    [
        (0, (8,) * 6, None, (8,) * 6, 0, "1 to 5"),
        (0, (64, 64), None, (8,), 0, "a box of 2 sides"),
        (0, (0, 64), None, (8, 8), 0, "an axis holds 1 to"),
        (0, (64, 64), (1, 64), (8, 8), 0, "must be contiguous"),
        (8, (64, 64), None, (8, 8), 0, "address 0x8"),
        (0, (64, 63), None, (8, 8), 0, r"strides of \[126\] bytes"),
        (0, (64, 64), None, (257, 8), 0, "1 to 256"),
        (0, (64, 64), None, (8, 4), 0, "box rows of 8 bytes"),
        (0, (4, 64, 64), None, (4, 256, 256), 0, "shared memory holds"),
        (0, (64, 64), None, (8, 8), "128B", "0, 32, 64 or 128"),
        (0, (64, 64), None, (8, 64), 64, "swizzle spans 64"),
    ],
)
def test_a_map_past_a_limit_is_refused(address, shape, strides, box, swizzle, message):
    with pytest.raises(InputError, match=message):
        map_layout(View(address, shape, DType.F16, strides, 0), 2, box, swizzle)
