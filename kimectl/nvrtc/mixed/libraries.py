"""The libraries whose headers serve host code, and so may be skipped.

A header that is in none of them could hold anything, such as a better overload or a `#pragma pack`, and is
never skipped.
"""

import re
from dataclasses import dataclass

from kimectl.base.libraries import install_command


@dataclass(frozen=True)
class HostLibrary:
    """`headers` is a pattern for its headers, and `names` for the macros and the names that they define.

    `brings` lists the device headers that they include. With `if_absent`, one that is found is read.
    """

    title: str
    headers: str
    names: str
    brings: tuple[str, ...] = ()
    if_absent: bool = False


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_C = _any_of(
    "assert ctype errno fenv inttypes iso646 locale math setjmp signal stdalign stdarg stdbool stddef stdio"
    " stdlib string time uchar wchar wctype"
)
_CXX = _any_of(
    "any atomic barrier bitset charconv chrono codecvt compare complex concepts condition_variable deque"
    " exception execution filesystem format forward_list fstream future initializer_list iomanip ios iosfwd"
    " iostream istream iterator latch list locale map memory memory_resource mutex new ostream queue random"
    " ranges ratio regex semaphore set shared_mutex source_location span sstream stack stdexcept streambuf"
    " string string_view system_error thread typeindex typeinfo unordered_map unordered_set valarray variant"
    r" vector version bits/stdc\+\+\.h"
)
_POSIX = _any_of(
    r"sys/\w+ arpa/\w+ netinet/\w+ alloca dirent dlfcn execinfo fcntl getopt glob libgen malloc memory netdb"
    " poll pthread sched semaphore strings termios unistd"
)
_GIVEN = ("cmath", "cstddef", "cstdlib", "stdbool.h", "initializer_list", "new")
_HALVES = ("cuda_fp16.h", "cuda_bf16.h")

# nvcc includes a part of it in every source.
STANDARD = HostLibrary(
    "the host's standard library",
    rf"c{_C}|(?:{_C}|{_POSIX})\.h|{_CXX}",
    _any_of(
        r"_*GLIBC\w+ __cpp_lib_\w+ _POSIX_\w+ _*(?:BYTE_ORDER|(?:BIG|LITTLE)_ENDIAN) __WORDSIZE BUFSIZ EOF"
        r" (?:PATH|NAME|SSIZE|WCHAR|FILENAME)_MAX CLOCKS_PER_SEC FE_[A-Z]+ FP_(?:FAST_\w+|NAN|INFINITE|ZERO)"
        r" PRI[diuxX]\w+ E(?:DOM|RANGE|INVAL|NOMEM) SIG(?:INT|TERM|SEGV|ABRT) M_\w+[fl] va_\w+"
    ),
    if_absent=True,
)
_LIBRARIES = (
    STANDARD,
    HostLibrary(
        "PyTorch",
        r"(?:torch|ATen|c10|THC?)/.+",
        r"at|c10|torch|gpuAtomic\w+|(?:TORCH|AT|ATEN|C10|CAFFE2|THC|PYBIND11|CUDA_KERNEL)_\w+",
        ("torch_dispatch.h",),
    ),
    HostLibrary("Python", r"Python\.h|(?:pybind11|nanobind|numpy)/.+", r"(?:Py|PY|PYBIND11|NB|NPY)_\w+"),
    HostLibrary(
        "cuBLAS", r"cublas\w*\.h", r"cublas\w+|CUBLAS\w+", (*_HALVES, "cuComplex.h", "library_types.h")
    ),
    HostLibrary("cuSPARSE", r"cusparse\w*\.h", r"cusparse\w+|CUSPARSE\w+", ("cuda_fp16.h", "cuComplex.h")),
    HostLibrary("cuSOLVER", r"cusolver\w*\.h", r"cusolver\w+|CUSOLVER\w+", (*_HALVES, "cuComplex.h")),
    HostLibrary("cuFFT", r"cufft\w*\.h", r"cufft\w+|CUFFT\w+", ("cufft_types.h",)),
    HostLibrary("cuRAND", r"curand\.h", r"curand\w+|CURAND\w+", if_absent=True),
    HostLibrary("cuDNN", r"cudnn\w*\.h", r"cudnn\w+|CUDNN\w+"),
    HostLibrary("NCCL", r"nccl\.h", r"nccl\w+|NCCL\w+", _HALVES),
    HostLibrary(
        "NVIDIA's tools",
        r"nvToolsExt\w*\.h|nvtx3/.+|(?:nvml|nvrtc|cuda_profiler_api|cudaProfiler|cuda_occupancy)\.h",
        r"(?:nvtx|nvml|nvrtc)\w+|NV(?:TX|ML|RTC)_\w+",
    ),
    HostLibrary(
        "Thrust",
        r"thrust/(?!(?:pair|tuple|functional|version)\.h|detail/).+",
        r"thrust|THRUST_\w+",
    ),
    HostLibrary("CUB's device-wide algorithms", r"cub/(?:device/.+|util_allocator\.cuh)", r"Device[A-Z]\w+"),
    HostLibrary("CUTLASS's host utilities", r"cutlass/util/.+", r"HostTensor|DeviceAllocation"),
    HostLibrary(
        "the CUDA runtime's host side", r"(?:driver_functions|channel_descriptor)\.h", r"make_cuda\w+"
    ),
    HostLibrary("OpenMP", r"omp\.h", r"omp_\w+"),
    HostLibrary("MPI", r"mpi\.h", r"O?MPI_\w+"),
    HostLibrary("OpenGL", r"GL(?:UT|FW)?/.+|cuda_gl_interop\.h", r"GL\w+"),
    HostLibrary(
        "the CUDA samples' helpers",
        r"helper_(?:cuda|cuda_drvapi|functions|gl|image|string|timer)\.h",
        r"MIN|MAX|EXIT_WAIVED|checkCudaErrors|getLastCudaError|sdk[A-Z]\w+",
        if_absent=True,
    ),
)

# Device headers of NVIDIA's that kimectl does not install.
_PACKAGES = {
    r"curand_\w+\.h": install_command("curand"),
    r"nvshmemx?\.h": "pip install nvidia-nvshmem-cu13",
    r"(?:cublas|cufft|cusolver|curand)dx\.hpp": "pip install nvidia-mathdx",
    r"npp\w*\.h": install_command("npp"),
    r"nvjpeg\.h": install_command("nvjpeg"),
    r"cufile\.h": install_command("cufile"),
    r"cupti\w*\.h": install_command("cupti"),
}


def host_library(header: str) -> HostLibrary | None:
    return next((library for library in _LIBRARIES if re.fullmatch(library.headers, header)), None)


def is_skipped(header: str) -> bool:
    """Not so those of the standard library whose device side every source is given."""
    return bool(host_library(header)) and header not in _GIVEN


def package_command(header: str) -> str | None:
    """The command that installs one of NVIDIA's headers."""
    return next((command for headers, command in _PACKAGES.items() if re.fullmatch(headers, header)), None)
