"""Plans whose kernels have several outputs, scratch, maps, types, options or Python references."""

import shutil

import pytest

import kimectl
from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.base.files import KERNELS
from kimectl.base.sizes import resolve
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.bench.cases import split_lines
from kimectl.families.table import ranked_choices
from kimectl.ir import ops
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.pointers import Given, check_pointers
from kimectl.passes.explain import explain_program
from kimectl.passes.pipeline import exact_tasks, lower
from kimectl.plan.file import read_plan
from kimectl.plan.launch import Integer
from kimectl.planner.kernels import build_all
from kimectl.planner.selection import Selection
from kimectl.sass.plans import PlanKernels
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.tune.tuner import context_for
from kimectl.verify.buffers import RESTORE
from tests.exported_plans import Library
from tests.kernel_specs import LAYERS, OPTIONS, PYTHON, REFERENCE, ROWS, write_kernel_spec

EVERYTHING = {"ops": {"a, b": "signs(doubled(x))", "c": "blend(a, b)", "y": "row_sums(once(c))"}}
PASSED_ON = {"changes": {"reference": {"low": "x", "high": "x"}}, "ops": {"h": "x + 1", "y, _": "signs(h)"}}


@pytest.fixture
def build(tmp_path):
    def build(changes=None, **document):
        return kimectl.compile(write_kernel_spec(tmp_path, changes, **document), arch="sm_90a")

    return build


def own_steps(plan):
    return [step for step in plan.programs[0].buckets[0].steps if step.choice.startswith("user")]


def own_kernels(plan):
    kernels = {kernel.name: kernel for kernel in plan.programs[0].kernels}
    return [kernels[step.launch.kernel] for step in own_steps(plan)]


@pytest.mark.parametrize("device_sizes", [False, True])
def test_a_plan_with_every_feature_is_saved_explained_and_exported(build, tmp_path, device_sizes):
    plan = build(**EVERYTHING, device_sizes=device_sizes)
    plan.save(tmp_path / "plan.kime")
    stored = read_plan(tmp_path / "plan.kime")
    assert stored.programs[0].buckets == plan.programs[0].buckets and stored.key == plan.key
    shared = stored.programs[0].buckets[0].shared
    assert shared["a"] == shared["c"] and "b" not in shared
    assert explain_program(check_spec(stored.spec, ""), stored.programs[0]).current
    assert Library(stored, tmp_path / "exported").shape("y", {"rows": 5}) == ((5,), 20)


def test_a_plan_is_the_same_in_any_folder(tmp_path):
    paths = (write_kernel_spec(tmp_path / name, **PYTHON) for name in ("one", "two"))
    assert len({kimectl.compile(path, arch="sm_90a").key for path in paths}) == 1


@pytest.mark.parametrize(
    "document", [EVERYTHING, LAYERS, PYTHON, PASSED_ON], ids=["everything", "layers", "python", "passed on"]
)
def test_the_tuner_has_a_reference_for_all_that_a_launch_touches(tmp_path, document):
    spec, dims = load_spec(write_kernel_spec(tmp_path, **document)), {"rows": 37}
    exact = exact_tasks(spec, DEFAULT_TARGET, skipped={line.name for line in spec.lines})
    launched = [task for task in exact if task.value.op is not ops.PYTHON]
    build_all(
        [
            (ranked_choices(task, dims, DEFAULT_TARGET)[0].kernel(task, DEFAULT_TARGET), dims)
            for task in launched
        ]
    )
    selection = Selection(spec, lower(spec), DEFAULT_TARGET)
    selection.choose_by_model()
    known = {*spec.graph.buffers, *(task.name for task in exact)}
    for site in selection.sites:
        context = context_for(selection, site)
        named = {*context.reads, *context.tolerances, *context.scratch}
        assert set(selection.step(site).launch.buffers) <= named <= known
        assert set(context.overwrites.values()) <= set(context.reads)
        assert set(context.scratch).isdisjoint(context.tolerances)


def test_a_line_that_is_timed_alone_restores_what_an_earlier_one_left(build):
    plan = build(ops={"h": "x + 1", "a": "blend(h, x)", "b": "blend(x, a)", "y": "blend(b, a)"})
    lines = {each.name: each for each in split_lines(plan.programs[0].buckets[0], "haby", (), {}, {"y": 64})}
    assert [each.stored for each in lines.values()] == [("h",), ("a",), ("b",), ("y",)]
    restored = {
        name: [step.launch.buffers for step in each.steps if step.launch.kernel == RESTORE]
        for name, each in lines.items()
    }
    assert restored == {"h": [], "a": [["a", "h"]], "b": [], "y": [["y", "b"]]}
    assert all("b" in step.launch.buffers for step in lines["b"].steps)


def test_a_line_alone_first_runs_all_that_wrote_its_scratch(build):
    plan = build(weights={"g": [64]}, ops={"a": "blend(x, x) + x", "n": "rms_norm(a, g)"}, outputs=["a", "n"])
    first, second = split_lines(plan.programs[0].buckets[0], "an", (), {})
    assert len(first.steps) == 2 and second.prelude == first.steps


def test_a_map_follows_the_calls_size_and_a_null_is_zero(build):
    doubled, blend = own_steps(build(ops={"y": "blend(doubled(x), x)"}))
    written, read = doubled.launch.arguments
    assert (written.over, read.over, read.box, read.swizzle) == ("y", "x", (32, 8), 128)
    sizes = [resolve((*read.extents, *read.strides), {"rows": rows}) for rows in (5, 0)]
    assert sizes == [(64, 5, 256), (64, 1, 256)]
    assert blend.launch.arguments[2] == Integer(0, "u64")


def maps(**fields):
    return {"arguments": [{"map": name, "box": [8, 32], **fields} for name in ("out", "x")]}


def test_a_map_may_see_another_shape(build):
    (step,) = own_steps(build(maps(shape=["rows * 2", 32]), ops={"y": "doubled(x)"}))
    assert resolve(step.launch.arguments[0].extents, {"rows": 5}) == (32, 10)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (maps(box=[32]), "needs a box of 2 sides"),
        (maps(box=[8, 3]), "box rows of 12 bytes"),
        (maps(box=["rows", 32]), "a bucketed dim in its box"),
        (maps(swizzle=64), "its swizzle spans 64"),
        (maps(shape=["rows", 32]), "another size than that tensor's"),
        (maps(shape=[64, "rows"]), "a multiple of 16 bytes at every size"),
        ({"options": {"standard": 23}}, "unknown C++ standard 'c++23'"),
        ({"options": {"include_dirs": "absent"}}, "there is no folder"),
        ({"options": {"flags": "-arch=sm_80"}}, "would replace the target"),
        ({"options": {"defines": {"A": "1 /*"}}}, "with no comment"),
        ({"source": str(KERNELS / "examples/scaled_add.ptx")}, "is PTX, so the option"),
    ],
)
def test_mistakes(build, changes, message):
    with pytest.raises(InputError, match=r"spec\.yaml:\d+: ") as raised:
        build(changes, ops={"y": "doubled(x)"})
    assert message in str(raised.value)


def test_one_kernel_serves_several_dtypes_and_inspect_compiles_each_again(build, tmp_path):
    inputs = {"x": ROWS, "z": {"shape": ROWS, "dtype": "bf16"}}
    plan = build(inputs=inputs, ops={"a": "blend(x, x)", "b": "blend(z, z)"}, outputs=["a", "b"])
    found = PlanKernels(plan, tmp_path, {}, pytest.fail)
    for kernel, name in zip(own_kernels(plan), ("blend<float>", "blend<__nv_bfloat16>"), strict=True):
        job = found.pick(kernel.name).job
        assert job.options.instances == (name,)
        assert compile_source(job).cubin == kernel.cubin


def test_a_type_is_a_macro_unless_the_functions_name_has_it(build, tmp_path):
    text = (
        "#include <cuda_fp16.h>\n__global__ void k(scalar_t* x, int n) { static_assert(sizeof(sum_t) == 8); }"
    )
    (tmp_path / "own.cu").write_text(text)
    changes = {"source": "own.cu", "function": "k", "types": {"scalar_t": "out", "sum_t": "f64"}}
    assert own_kernels(build(changes, dtype="f16", ops={"y": "once(x)"}))[0].function == "_Z1kP6__halfi"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"fast_math": True}, lambda kernel: "div.approx" in kernel.ptx),
        ({"flush_to_zero": True}, lambda kernel: "div.rn.ftz" in kernel.ptx),
        ({"flags": ["--prec-div=false"]}, lambda kernel: "div.full" in kernel.ptx),
        ({"standard": "c++20"}, lambda kernel: "202002" in kernel.ptx),
        ({"line_info": True}, lambda kernel: ".loc" in kernel.ptx.replace(".local", "")),
        ({"debug": True}, lambda kernel: b".debug_info" in kernel.cubin),
        ({"optimization": 0}, lambda kernel: b"-O 0" in kernel.cubin),
        ({"load_caching": "cg"}, lambda kernel: b"-dlcm" in kernel.cubin),
        ({"max_registers": "CAP * 2"}, lambda kernel: kernel.registers <= 32),
        ({"link_time_optimization": True}, lambda kernel: kernel.name),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_each_option_reaches_the_compiler(build, tmp_path, options, shown):
    (tmp_path / "own.cu").write_text("""__global__ void once(float* x, int n) {
      float a[48];
      _Pragma("unroll") for (int i = 0; i < 48; i++) a[i] = x[i * n];
      _Pragma("unroll") for (int i = 0; i < 48; i++) x[i * n] = a[47 - i] + x[i];
      x[1] = x[2] / x[3];
      reinterpret_cast<int*>(x)[4] = __cplusplus;
    }""")
    changes = {"source": "own.cu", "tune": {"CAP": [16]}}
    plain, chosen = (
        own_kernels(build(changes | {"options": each}, ops={"y": "once(x)"}))[0] for each in ({}, options)
    )
    assert shown(chosen) and shown(chosen) != shown(plain) and chosen.cubin != plain.cubin


@pytest.mark.parametrize(
    ("changes", "dtype", "message"),
    [
        ({}, "bf16", "argument 1 of signs is `float*`, but 'low' is bf16; if that is meant, pass {raw: low}"),
        (
            {"arguments": ["low", "x", "high", 1]},
            "f32",
            "is `float const*`, but the kernel must write 'high'",
        ),
        ({"arguments": ["low", "high", {"i64": "rows"}, 1]}, "f32", "is given a number"),
    ],
)
def test_a_pointer_of_another_type_is_refused(build, changes, dtype, message):
    with pytest.raises(InputError, match=r"spec\.yaml:\d+: ") as raised:
        build(changes, dtype=dtype, ops={"a, b": "signs(x)"})
    assert message in str(raised.value)


def test_a_raw_pointer_is_not_checked(build):
    arguments = [*({"raw": name} for name in ("low", "high", "x")), "rows * 32"]
    assert own_steps(build({"arguments": arguments}, dtype="bf16", ops={"a, b": "signs(x)"}))


POINTEES = {
    "void*": "f32 bf16 i64",
    "char*": "f32 bf16 i64",
    "float4*": "f32 bf16 i64",
    "uint4* __restrict__": "f32 bf16 i64",
    "Pair<int, float>*": "f32 bf16 i64",
    "float**": "f32 bf16 i64",
    "unsigned long long": "f32 bf16 i64",
    "volatile float*": "f32",
    "const __nv_bfloat162*": "bf16",
    "half2*": "",
    "unsigned short*": "bf16",
    "unsigned*": "f32 bf16",
    "int*": "",
    "long*": "i64",
    "long long": "",
}


@pytest.mark.parametrize("linkage", ["", 'extern "C"'])
def test_what_each_pointer_takes(linkage):
    head = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\ntemplate <class, class> struct Pair;\n"
    found = kimectl.compile_kernel(
        f"{head}{linkage} __global__ void k({', '.join(POINTEES)}) {{}}", arch="sm_90a"
    )
    function = found.resources

    def takes(place, dtype):
        given = [Given("x", DType(dtype)) if index == place else None for index in range(len(POINTEES))]
        try:
            check_pointers(function, given)
        except InputError:
            return False
        return True

    taken = [
        " ".join(each for each in ("f32", "bf16", "i64") if takes(place, each))
        for place in range(len(POINTEES))
    ]
    assert taken == ["f32 bf16 i64" if linkage else each for each in POINTEES.values()]


def test_a_plan_never_runs_a_python_reference(build, tmp_path, run_line):
    plan = build(**PYTHON)
    plan.save(tmp_path / "plan.kime")
    assert (
        b"reference.py" not in (content := (tmp_path / "plan.kime").read_bytes()) and b"cumsum" not in content
    )
    for each in (plan, tmp_path / "plan.kime"):
        with pytest.raises(InputError, match="needs the spec"):
            kimectl.load(each, "cpu")
    for line in (
        "run plan.kime --check",
        "run plan.kime --check --device cpu",
        "bench plan.kime",
        "profile plan.kime",
    ):
        status, _, errors = run_line(line)
        assert status == 2 and "needs the spec" in " ".join(errors.split()), line
    for line in (
        "inspect plan.kime",
        "inspect spec.yaml --graph",
        "inspect plan.kime --source sums",
        "export plan.kime -o c",
    ):
        assert not run_line(line)[0], line
    assert not (tmp_path / "ran").exists()
    assert not run_line("run spec.yaml --check --device cpu")[0] and (tmp_path / "ran").exists()


def test_the_static_gate_sees_a_changed_python_reference_and_runs_neither(tmp_path, run_line):
    write_kernel_spec(tmp_path / "base", **PYTHON)
    shutil.copytree(tmp_path / "base", tmp_path / "new")
    line = "gate base/spec.yaml new/spec.yaml --static --arch sm_90a"
    assert not run_line(line)[0]
    (tmp_path / "new/reference.py").write_text(REFERENCE.replace("cumsum", "cumprod"))
    status, printed, _ = run_line(line)
    assert status and "Python reference" in " ".join(printed.split())
    assert not list(tmp_path.rglob("ran"))


def test_a_base_that_lacks_only_the_reference_is_not_passed_as_new(tmp_path, run_line):
    for side in ("base", "new"):
        write_kernel_spec(tmp_path / side, **PYTHON)
    (tmp_path / "base/reference.py").unlink()
    status, printed, _ = run_line("gate base new --static --arch sm_90a")
    assert status and "BASE lacks reference.py" in " ".join(printed.split())


def test_a_printed_source_compiles_again_with_the_options_that_it_names(build, tmp_path, run_line):
    options = OPTIONS | {"fast_math": True, "standard": "c++20", "max_registers": 32}
    build({"options": options}, ops={"y": "blend(x + 1, x)"})
    status, source, _ = run_line("inspect spec.yaml --source y")
    words = "--std=c++20 --fast-math --max-registers=32"
    assert not status and words in source.splitlines()[0]
    (tmp_path / "again.cu").write_text(source)
    assert not run_line(f"compile again.cu --arch sm_90a {words}")[0]


def test_a_quantised_weight_is_written_out_once_for_all_the_outputs(build):
    weights = {"table": {"shape": [64, 128], "quantize": "int8"}}
    changes = {
        "outputs": {"low": {"like": "x"}, "high": {"like": "x"}},
        "arguments": [*({"raw": each} for each in ("low", "high", "x")), 1],
    }
    plan = build(changes, dtype="bf16", weights=weights, ops={"a, b": "signs(table)"})
    assert [step.choice.split()[0] for step in plan.programs[0].buckets[0].steps] == ["dequantize", "user"]


def test_an_error_in_running_a_spec_names_the_spec_and_not_its_temporary_plan(tmp_path, run_line):
    (tmp_path / "reference.py").write_text("def running(): ...")
    write_kernel_spec(tmp_path, **PYTHON)
    assert run_line("run spec.yaml --check --device cpu")[2].startswith("error: spec.yaml: ")


@pytest.mark.parametrize(
    "flags",
    ["-Xptxas=-o=a", "-Xptxas --options-file=a", "-Xcudafe=-O1", "-Xptxas", "--time=a", "--create-pch=a"],
)
def test_a_flag_that_could_write_a_file_is_refused(build, flags):
    with pytest.raises(InputError, match=r"spec.yaml:\d+.*could write files"):
        build({"options": OPTIONS | {"flags": flags.split()}}, ops={"y": "once(x)"})


def test_narrow_scalars_have_their_own_sizes(build, tmp_path):
    build(ops={"y": "narrow(x)"}).save(tmp_path / "narrow.kime")
    (step,) = own_steps(read_plan(tmp_path / "narrow.kime"))
    scalars = [each for each in step.launch.arguments if isinstance(each, Integer)][:4]
    assert scalars == [Integer(1, "u8"), Integer(-3, "i8"), Integer(40000, "u16"), Integer(-39, "i16")]
    for scalar, message in ({"bool": 2}, "outside the range 0 to 1"), ({"i16": "rows"}, "must be fixed"):
        with pytest.raises(InputError, match=message):
            build({"arguments": ["out", scalar]}, ops={"y": "narrow(x)"})
