import json

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.base.files import PLANS
from kimectl.base.targets import TARGETS
from kimectl.nvrtc.toolkit import header_folders
from kimectl.passes.pipeline import lower
from kimectl.planner.kernels import Built
from kimectl.planner.lock import Lock
from kimectl.planner.selection import Selection
from kimectl.spec.load import load_spec

SOURCE = """#include "factor.cuh"
namespace mine {
__global__ void twice(float* out, const float* x, int count) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index < count) out[index] = FACTOR * x[index];
}
}
template <class T, int BY> __global__ void times(T* out, const T* x, int count) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  if (index < count) out[index] = BY * x[index];
}
"""
TWICE = {
    "source": "twice.cu",
    "function": "mine::twice",
    "inputs": ["x"],
    "output": ["rows", 64],
    "arguments": ["out", "x", "rows * 64"],
    "tune": {"THREADS": [64, 256]},
    "grid": ["cdiv(rows * 64, THREADS)"],
    "block": "THREADS",
    "reference": "2 * x",
}


@pytest.fixture
def spec(tmp_path, write_spec):
    (tmp_path / "twice.cu").write_text(SOURCE)
    (tmp_path / "factor.cuh").write_text("#define FACTOR 2\n")

    def write(changes=None, **document):
        common = {"dims": {"rows": [4, 64]}, "inputs": {"x": ["rows", 64]}, "ops": {"y": "twice(x)"}}
        return write_spec(dtype="f32", **common | {"kernels": {"twice": TWICE | (changes or {})}} | document)

    return write


def choices(plan):
    return [step.choice for bucket in plan.programs[0].buckets for step in bucket.steps]


def test_two_kernels_feed_a_product_and_run_on_the_cpu_without_their_source(spec, tmp_path):
    path = spec(
        kernels={"twice": TWICE, "thrice": TWICE | {"function": "times<float, 3>", "reference": "3 * x"}},
        inputs={"x": ["rows", 64], "w": [8, 64]},
        ops={"y": "linear(twice(x + 1) - thrice(x), w)"},
    )
    plan = kimectl.compile(path, warn=lambda message: None)
    assert sum(choice.startswith("user") for choice in choices(plan)) == 4
    plan.save(tmp_path / "plan.kime")
    (tmp_path / "twice.cu").unlink()
    x, w = np.arange(5 * 64, dtype=np.float32).reshape(5, 64), np.eye(8, 64, dtype=np.float32)
    np.testing.assert_array_equal(kimectl.load(tmp_path / "plan.kime", "cpu")(x=x, w=w), 2 - x[:, :8])


OWN_NAME = '__device__ void note() { printf("%s %s %s", __FILE__, __builtin_FILE(), __BASE_FILE__); }'
PACKAGE_NAME = """#define CCCL_ENABLE_ASSERTIONS
#include <cuda/cmath>
__device__ void note() { cuda::ceil_div(1, int(threadIdx.x)); }"""


@pytest.mark.parametrize(
    ("header", "named"),
    [
        ("namespace { __device__ void note() { int unused; assert(threadIdx.x); } }", "twice.cu or a header"),
        (OWN_NAME, "source/inner/factor.cuh"),
        (f"\ufeff{OWN_NAME}", "source/inner/factor.cuh"),
        (PACKAGE_NAME, "/ceil_div.h"),
    ],
    ids=["assert", "own name", "BOM", "package"],
)
def test_a_spec_gives_the_same_plan_in_any_folder(spec, tmp_path, monkeypatch, header, named):
    text, saved = spec(dims={"rows": [4]}).read_text(), []
    for folder in (tmp_path / "first-home", tmp_path / "second-home/deeper"):
        (folder / "inner").mkdir(parents=True)
        (folder / "inner/factor.cuh").write_text(f"{header}\n#define FACTOR 2\n")
        (folder / "twice.cu").write_text(
            SOURCE.replace("factor", "inner/factor").replace("if (", "note(); if (")
        )
        (folder / "spec.yaml").write_text(text)
        monkeypatch.setenv("KIMECTL_CACHE", str(folder / "cache"))
        plan = kimectl.compile(folder / "spec.yaml", arch="sm_90a")
        plan.save(folder / "plan.kime")
        saved.append((folder / "plan.kime").read_bytes())
    assert saved[0] == saved[1]
    (kernel,) = plan.programs[0].kernels
    assert not [each for each in (str(tmp_path), *header_folders()) if each.encode() in kernel.cubin]
    assert named.encode() in kernel.cubin


def test_an_absolute_source_gives_the_same_plan_from_any_folder(spec, tmp_path):
    beside = kimectl.compile(spec(), arch="sm_90a")
    (tmp_path / "far/away").mkdir(parents=True)
    moved = spec({"source": str(tmp_path / "twice.cu")}).rename(tmp_path / "far/away/spec.yaml")
    assert kimectl.compile(moved, arch="sm_90a").key == beside.key


def test_an_overload_is_named_as_the_error_spells_it(spec, tmp_path):
    (tmp_path / "twice.cu").write_text(
        SOURCE + "namespace mine { __global__ void twice(double*, const double*, int) {} }"
    )
    name = "mine::twice(float*, float const*, int)"
    with pytest.raises(InputError, match="overloaded") as error:
        kimectl.compile(spec())
    assert name in str(error.value)
    (kernel,) = kimectl.compile(spec({"function": name})).programs[0].kernels
    assert kernel.function == "_ZN4mine5twiceEPfPKfi"


def test_each_bucket_takes_its_first_candidate_that_is_allowed_and_can_launch(spec):
    path = spec({"tune": {"THREADS": [2048, 256, 64]}, "constraints": ["THREADS <= rows * 32"]})
    assert choices(kimectl.compile(path)) == ["user THREADS=64", "user THREADS=256"]


def test_an_invariant_spec_has_one_choice_for_all_buckets(spec):
    path = spec({"constraints": ["THREADS > 64"]}, batch_invariant=True)
    assert choices(kimectl.compile(path)) == ["user THREADS=256"] * 2
    with pytest.raises(InputError, match=r"at rows=64: .*batch_invariant keeps THREADS=64"):
        kimectl.compile(spec({"constraints": ["THREADS > rows"]}, batch_invariant=True))


def test_a_lock_replays_a_choice_and_notices_a_changed_header(spec, tmp_path):
    checked, path = load_spec(spec()), tmp_path / "spec.lock"
    selection, lock = Selection(checked, lower(checked), TARGETS["sm_90a"]), Lock(path, must_exist=False)
    for site in selection.sites:
        last = selection.ranked(site)[-1]
        selection.choose(site, last, *selection.build([(site, last)]))
        lock.record(selection, site, "H100")
    assert len(json.loads(path.read_text())["choices"]) == 2
    warnings = []
    plan = kimectl.compile(spec(), arch="sm_90a", lock=path, warn=warnings.append)
    assert (choices(plan), warnings) == (["user THREADS=256"] * 2, [])
    (tmp_path / "factor.cuh").write_text("#define FACTOR 3\n")
    kimectl.compile(spec(), arch="sm_90a", lock=path, warn=warnings.append)
    assert "code has changed" in warnings[0]
    (tmp_path / "factor.cuh").write_text("#define FACTOR 2\nstatic_assert(THREADS < 256);\n")
    with pytest.raises(kimectl.CompileError, match=r"(?s)spec.lock: .*THREADS=256`, cannot be built.*assert"):
        kimectl.compile(spec(), arch="sm_90a", lock=path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "absent.cu"}, "cannot read .*absent.cu"),
        ({"function": "mine::twise"}, "did you mean 'mine::twice'"),
        ({"arguments": ["out", "x"]}, "takes 3"),
        ({"arguments": ["out", "x", {"i64": "rows"}]}, "takes"),
        ({"arguments": ["out", "x", "rows * 100000000"]}, "argument 3 is 6400000000, which does not fit i32"),
        ({"arguments": ["out", "x", {"u32": "rows - 5"}]}, "argument 3 is -1, which does not fit u32"),
        ({"arguments": ["out", "x", {"f32": 1.5}]}, "argument 3 .* integer, but is given a float"),
        ({"arguments": ["out", {"f64": 1.5}, "rows"]}, "argument 2 .* is given a float"),
        ({"block": 2048}, r"a block of \[2048, 1, 1\]"),
        ({"shared": "rows * 4096"}, "rows=64: .* 262144 bytes of shared memory"),
        ({"grid": ["rows * 64 // THREADS"]}, r"rows=3 THREADS=256 its grid is \[0, 1, 1\]"),
        ({"cluster": 2}, r"rows=3 THREADS=64 its grid is \[3, 1, 1\], which clusters"),
        ({"constraints": ["THREADS <= rows"]}, "at rows=4: nothing meets the constraints"),
        ({"constraints": ["THREADS % (rows - 4) == 0"]}, "divides by zero"),
    ],
)
def test_a_wrong_declaration_names_its_place_and_cause(spec, changes, message):
    with pytest.raises(InputError, match=rf"spec.yaml:\d+: .*{message}"):
        kimectl.compile(spec(changes), arch="sm_90a")


@pytest.mark.parametrize(("name", "candidates"), [("rms-norm", 6), ("swiglu", 2), ("scaled-add", 4)])
def test_every_candidate_of_an_example_builds_and_moves_whole_vectors(name, candidates):
    checked = load_spec(PLANS / f"custom-{name}.yaml")
    selection = Selection(checked, lower(checked), TARGETS["sm_90a"])
    site = selection.sites[-1]
    results = selection.build((site, choice) for choice in selection.ranked(site))
    assert len(results) == candidates
    for built in results:
        assert isinstance(built, Built), built
        assert built.kernel.stack_bytes == 0
        assert "ld.global.nc.v4" in built.kernel.ptx and "st.global.v4" in built.kernel.ptx
