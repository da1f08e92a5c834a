"""`kimectl export`: the files that it writes and spares, and that they build cleanly with no toolkit."""

import ctypes
import importlib.metadata
import re
from dataclasses import replace

import pytest

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.base.sizes import Condition
from kimectl.export.project import default_prefix, project_files
from kimectl.plan.launch import Integer, LibraryCall, MapArgument, Matrix, Pointer, Product
from tests.exported_plans import WARNINGS, Library, Refused, Status, build, build_with_cmake, export, run
from tests.host.sample_plans import sample_plan
from tests.host.test_manual import PAGES

HOSTILE = '"); */ /* \\ ??/ ??= \n#error é😀 ${X}) %s%n kime_load \\'


def with_launch(plan, line="y", **changes):
    program = plan.programs[0]
    step = program.buckets[0].steps[0]
    steps = (replace(step, line=line, launch=replace(step.launch, **changes)),)
    buckets = tuple(replace(bucket, steps=steps) for bucket in program.buckets)
    return replace(plan, programs=(replace(program, buckets=buckets),))


def hostile_plan():
    plan = with_launch(sample_plan(stripped=True), HOSTILE, arguments=(Pointer(HOSTILE),))
    conditions = Condition(("!=", "tokens", 7), HOSTILE), Condition(1, HOSTILE * 100)
    return replace(
        plan, name=f"Bad {HOSTILE}", inputs=(replace(plan.inputs[0], name=HOSTILE),), conditions=conditions
    )


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_replaces_only_what_an_export_wrote(cli, tmp_path):
    folder = tmp_path / "out"
    sample_plan().save(tmp_path / "plan.kime", strip=True)
    done = cli("export", "plan.kime", "-o", "out/", "--prefix", "first")
    assert (done.returncode, "is stripped" in done.stdout) == (0, True)
    (folder / "notes.txt").write_text("mine")
    assert cli("export", "plan.kime", "-o", "out", "--prefix", "second").returncode == 0
    assert contents(folder) == project_files(sample_plan(), "second") | {"notes.txt": b"mine"}

    with (folder / "src/weights.c").open("a") as file:
        file.write("/* mine */\n")
    before = contents(folder)
    done = cli("export", "plan.kime", "-o", "out")
    assert (done.returncode, "out/src/weights.c: it was edited" in done.stderr) == (2, True)
    assert contents(folder) == before
    assert cli("export", "plan.kime", "-o", "out", "--force").returncode == 0
    assert b"mine" not in (folder / "src/weights.c").read_bytes()


def test_a_folder_of_another_project_is_left_alone(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)\n")
    with pytest.raises(InputError, match="is not an export's"):
        export(sample_plan(), tmp_path)
    assert contents(tmp_path) == {"CMakeLists.txt": b"project(mine)\n"}
    with pytest.raises(InputError, match="it is not a folder"):
        export(sample_plan(), tmp_path / "CMakeLists.txt")


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("llama3-8B.mlp", "llama3_8b_mlp"),
        ("--a__b--", "a_b"),
        ("7b", "kime_7b"),
        ("x", "kime_x"),
        ("模型", "kime"),
        ("verify", "kime_verify"),
    ],
)
def test_any_name_gives_a_prefix(name, prefix):
    assert default_prefix(name) == prefix
    assert f"include/{prefix}_plan.h" in project_files(sample_plan(), prefix)


@pytest.mark.parametrize("prefix", ["", "9a", "a__b", "a-b", "Ab", "ab\n", "../ab", "verify"])
def test_a_bad_prefix_is_refused(prefix):
    with pytest.raises(InputError, match="the prefix"):
        project_files(sample_plan(), prefix)


MATRIX = Matrix(DType.F16, 1, 1, 1)
UNEXPORTABLE = {
    "calls cuBLASLt": {"library": LibraryCall(Product(MATRIX, MATRIX, MATRIX), 0)},
    "buffer 'nowhere' has no place": {"arguments": (Pointer("nowhere"),)},
    "name 'width', which has no value": {"shared_bytes": "width"},
    "4294967296 does not fit 'i32'": {"arguments": (Integer(2**32),)},
    "tensor map of 'x'": {"arguments": (MapArgument("x", 2, (1,) * 6, (16,) * 5, (1,) * 6, 0),)},
}


@pytest.mark.parametrize("cause", UNEXPORTABLE)
def test_what_cannot_be_exported_is_named(cause):
    with pytest.raises(InputError, match=f"cannot export .*, because of the launch of 'logits': .*{cause}"):
        project_files(with_launch(sample_plan(), "logits", **UNEXPORTABLE[cause]), "kime")


def test_names_stay_text_and_shapes_need_no_gpu(tmp_path):
    plan = hostile_plan()
    library = Library(plan, tmp_path, "-O0")
    library.c.kime_describe.restype = ctypes.POINTER(ctypes.c_char_p * 2)
    assert [each.decode() for each in library.c.kime_describe().contents] == [plan.name, plan.key]
    assert (library.find(HOSTILE), library.find("y"), library.find("z")) == (0, 1, -1)
    assert library.shape(HOSTILE, {"tokens": 9}) == ((9, 5), 90)
    with pytest.raises(Refused, match="cannot run at these sizes: " + re.escape(HOSTILE.replace("\n", "?"))):
        library.shape("y", {"tokens": 7})
    with pytest.raises(Refused, match="tokens=33 is outside the plan's buckets"):
        library.shape("y", {"tokens": 33})
    for name, *arguments in (
        ("enqueue",),
        ("synchronize",),
        ("reset_state",),
        ("refit", b"", 0),
        ("check_file",),
    ):
        with pytest.raises(Refused, match=f"BAD_ARGUMENT: kime_{name}: `.*` is NULL"):
            library.call(name, None, *arguments)
    with pytest.raises(Refused, match="NO_GPU"):
        library.load(None, device=9999)
    header = (tmp_path / "include/kime_plan.h").read_text()
    assert all(f"KIME_{each.name} = {each.value}" in header for each in Status)


PROGRAM = """
#include <cstdio>
#include "first_plan.h"
#include "second_plan.h"
int main() {
  first_plan *plan;
  const bool refused = first_load("absent", 0, nullptr, &plan) == FIRST_UNREADABLE_FILE;
  std::printf("%s %s %d [%s]", first_describe()->key, second_describe()->key, refused, second_last_error());
  second_free(nullptr);
}
"""
PROJECT = """
cmake_minimum_required(VERSION 3.16)
project(both LANGUAGES CXX)
add_subdirectory(first)
add_subdirectory(second)
add_executable(both both.cpp)
target_link_libraries(both PRIVATE first_plan second_plan)
"""


def test_two_exports_link_into_one_cpp_program(tmp_path):
    plans = {"first": sample_plan(), "second": hostile_plan()}
    for prefix, plan in plans.items():
        export(plan, tmp_path / prefix, prefix)
    (tmp_path / "both.cpp").write_text(PROGRAM)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    built = build_with_cmake(tmp_path)
    assert run(built / "both") == f"{plans['first'].key} {plans['second'].key} 1 []"
    symbols = run("nm", "--extern-only", "--defined-only", built / "first/libfirst_plan.a")
    names = re.findall(r"^[0-9a-f]+ \w (\w+)$", symbols, re.MULTILINE)
    assert "first_enqueue" in names and all(name.startswith("first_") for name in names)


def test_the_example_builds_as_c_and_cpp_and_reports_errors(tmp_path):
    project = export(sample_plan(), tmp_path)
    run(
        "g++",
        "-std=c++11",
        *WARNINGS,
        "-fsyntax-only",
        f"-I{project}/include",
        "-xc++",
        project / "example.c",
    )
    example = build_with_cmake(project) / "kime_example"
    sample_plan().save(tmp_path / "stripped.kime", strip=True)
    with pytest.raises(AssertionError, match=r"error: .*stripped.kime is stripped"):
        run(example, tmp_path / "stripped.kime", "tokens=3")
    with pytest.raises(AssertionError, match="no dim or tensor named rows"):
        run(example, tmp_path / "stripped.kime", "rows=3")


def test_the_manuals_example_compiles(tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", PAGES["docs/export.md"], re.DOTALL)
    (export(sample_plan(), tmp_path, "mlp") / "src/manual.c").write_text(source)
    assert build(tmp_path, "manual.o", ["manual"], "-c").stat().st_size


def agreement(ours):
    """C that compiles only if these declarations, renamed, and the driver's functions are as in cuda.h."""
    ours = re.sub(r"/\*.*?\*/", "", ours, flags=re.DOTALL)
    same = [f"{name} == Our{name}" for name in re.findall(r"(CU\w+) = ", ours)]
    same += [
        f"SAME_TYPE({name}, Our{name})"
        for name in re.findall(r"^typedef [^{\n]*\b(CU\w+);", ours, re.MULTILINE)
    ]
    for body, name in re.findall(r"^typedef \w+ \{(.*?)^\} (\w+);", ours, re.DOTALL | re.MULTILINE):
        same += [f"{operator}({name}) == {operator}(Our{name})" for operator in ("sizeof", "_Alignof")]
        members = re.findall(r"(\w+)(?:\[\d+\])?[,;]", re.sub(r"\{.*\}", "", body))
        members += ["clusterDim.x", "clusterDim.y", "clusterDim.z"] if "clusterDim" in members else []
        same += [f"SAME_MEMBER({name}, Our{name}, {member})" for member in members]
    assert len(same) > 80
    renamed = re.sub(r"(?<!struct )\bCU", "OurCU", ours)
    checks = "".join(
        f'_Static_assert({each}, "{each}");\n'
        for each in (each.replace(" == Our", " == (long)Our") for each in same)
    )
    return f"""
#include <cuda.h>
{renamed}
#include "driver.h"
#define SAME_TYPE __builtin_types_compatible_p
#define SAME_MEMBER(A, B, m) offsetof(A, m) == offsetof(B, m) && sizeof ((A *)0)->m == sizeof ((B *)0)->m
{checks}
_Static_assert(CU_STREAM_PER_THREAD == OurCU_STREAM_PER_THREAD, "the per-thread stream");
#define TEXT(name) #name
#define CHECK(name, version, parameters) \\
  _Static_assert(SAME_TYPE(__typeof__(name), CUresult parameters), #name); \\
  _Static_assert(!__builtin_strcmp(TEXT(name), #name version), "the symbol of " #name);
DRIVER_FUNCTIONS(CHECK)
"""


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        ("driver.h", "", ""),
        ("driver.h", 'X(cuMemAlloc, "_v2"', 'X(cuMemAlloc, ""'),
        ("driver.h", "(CUgraphExec *, CUgraph, unsigned long long)", "(CUgraphExec *, CUgraph, unsigned)"),
        ("cuda_types.h", "TFLOAT32 = 11", "TFLOAT32 = 12"),
        ("cuda_types.h", "from_port, to_port", "to_port, from_port"),
    ],
)
def test_the_drivers_declarations_are_those_of_cuda_h(tmp_path, source, right, wrong):
    files = importlib.metadata.files("nvidia-cuda-runtime")
    headers = next(file for file in files if file.name == "cuda.h").locate().parent
    sources = export(sample_plan(), tmp_path) / "src"
    (sources / source).write_text((sources / source).read_text().replace(right, wrong))
    (sources / "agreement.c").write_text(agreement((sources / "cuda_types.h").read_text()))

    def compile_it():
        build(tmp_path, "agreement.o", ["agreement"], "-c", "-Wno-pedantic", f"-I{headers}")

    if wrong:
        with pytest.raises(AssertionError, match="static assertion failed"):
            compile_it()
    else:
        compile_it()
