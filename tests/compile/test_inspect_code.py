"""`kimectl inspect` of kernel files, and of the kernels in a plan."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

import kimectl
from kimectl.base.errors import InputError
from kimectl.nvrtc.model import Options
from kimectl.nvrtc.toolkit import disassemble
from kimectl.plan.file import read_plan
from kimectl.sass.cubin import read_entries
from kimectl.sass.diff import diff_lines
from kimectl.sass.files import read_kernels
from kimectl.sass.listing import Instruction
from tests.kernel_files import HEADER, SOURCE, write_kernels

SPEC = """
dtype: bf16
dims: {tokens: [16, 512]}
inputs: {x: [tokens, 256]}
weights: {w: [256, 256], g: [256]}
ops:
  p: linear(x, w)
  h: gelu(p)
  y: rms_norm(h, g)
"""
OWN = """
dtype: f32
inputs: {x: [128]}
kernels:
  mine:
    source: src/own.cu
    function: own<4>
    inputs: [x]
    output: [128]
    arguments: [out, x]
    defines: {GAIN: 3}
    tune: {THREADS: [128]}
    grid: 1
    block: THREADS
    reference: (x * x + 1) * 12
ops: {y: mine(x)}
"""
OWN_SOURCE = """#include "maths.cuh"
template <int N> __global__ void __launch_bounds__(THREADS) own(float* out, const float* x) {
  out[threadIdx.x] = square(x[threadIdx.x]) * (N * GAIN);
}
"""


@pytest.fixture
def out(run_line, tmp_path):
    write_kernels(tmp_path)
    Path("spec.yaml").write_text(SPEC)

    def run(line):
        status, printed, errors = run_line(f"{line} --arch sm_90a")
        assert status == 0, errors
        return printed

    return run


def instructions(text):
    return [" ".join(each.split()) for each in re.findall(r"/\*[0-9a-f]{4}\*/(.*?)(?:\(\*.*)?;", text)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize(
    "options", [Options(), Options(debug=True), Options(flags=("-rdc=true",))], ids=range(3)
)
def test_a_cubin_has_the_resources_that_the_compiler_reported(tmp_path, arch, options):
    compiled = read_kernels(write_kernels(tmp_path), arch, options)
    (tmp_path / "k.cubin").write_bytes(compiled[0].cubin)
    stored = read_kernels(tmp_path / "k.cubin", None, Options())
    assert {(each.function, each.arch, each.sha256) for each in stored} == {
        (each.function, arch, each.sha256) for each in compiled
    }
    named = {each.function.name: each.function for each in stored}
    assert named["scale"].shared_bytes == 512
    assert named["spilling"].spill_bytes or options.debug or arch == "sm_120"


def test_a_source_its_ptx_and_its_cubin_show_the_same_kernels(out):
    out("compile k.cu")
    out("compile k.cu -o k.ptx")
    Path("windows.cu").write_bytes(("\ufeff" + SOURCE).replace("\n", "\r\n").encode())
    tables = [
        json.loads(out(f"inspect {file} --json"))["kernels"] for file in ("k.cu", "k.cubin", "windows.cu")
    ]
    assert tables[0] == tables[1] == tables[2]
    assert re.search(r"scale +sm_90a +\d+ +0 +0 +512", out("inspect k.ptx"))
    assert out("inspect windows.cu --sass scale").replace("windows.cu", "k.cu") == out(
        "inspect k.cu --sass scale"
    )


def test_sass_is_the_cubins_own_and_stands_under_its_lines(out, run_line):
    out("compile k.cu")
    text = out("inspect k.cu --sass scale")
    assert re.search(r"// k.cu:10: __syncthreads\(\);\n.*BAR.SYNC", text)
    assert re.search(r"// maths.cuh:2 < k.cu:11: return x \* x \+ 1.0f;\n.*FFMA", text)
    raw = disassemble(Path("k.cubin").read_bytes()).split(".section\t.text._Z5scale")[1].split(".section")[0]
    status, plain, warning = run_line("inspect k.cubin --sass scale")
    assert instructions(plain) == [each for each in instructions(raw) if each != "NOP"]
    assert (status, "k.cu:" in plain, "without --line-info" in warning) == (0, False, True)
    out("compile k.cu --line-info")
    assert out("inspect k.cubin --sass scale") == text
    assert re.search(r"STL.*// spill", out("inspect k.cu --sass spilling"))


def test_a_function_in_a_section_of_its_own_follows_its_caller(out):
    out("compile k.cu -G")
    assert "return table[n & 63]" in out("inspect k.cubin --sass stacked")
    assert "table" not in out("inspect k.cubin --sass scale")


def test_the_mix_counts_each_instruction_once(out):
    counted = json.loads(out("inspect k.cu --mix scale --json"))
    total = sum(count for opcodes in counted["mix"].values() for count in opcodes.values())
    assert total == counted["instructions"] == len(instructions(out("inspect k.cu --sass scale")))
    assert counted["mix"]["shared memory"] == {"STS": 1, "LDS": 1} and counted["mix"]["f32"] == {"FFMA": 1}
    product = json.loads(out("inspect spec.yaml --mix h --json"))["mix"]
    assert product["tensor core"]["HGMMA"] and product["global memory"]["UTMALDG"] and "other" not in product


def test_a_diff_shows_what_changed_and_only_that(out, tmp_path):
    source = SOURCE.replace("void stacked", "void renamed")
    write_kernels(tmp_path / "new", HEADER.replace("x * x + 1.0f", "__sinf(x)"), source)
    text = out("inspect k.cu --diff new/k.cu")
    states = dict(re.findall(r"^(\w+) +(same|changed|added|removed) ", text, re.MULTILINE))
    assert states == {"scale": "changed", "spilling": "same", "renamed": "added", "stacked": "removed"}
    assert re.search(r"^- .*FFMA.*maths.cuh:2\n(\+ .*\n)*\+ .*MUFU.SIN", text, re.MULTILINE)
    assert "MUFU 0 → 1" in out("inspect k.cu --diff new/k.cu --mix scale")
    assert "+\tsin.approx" in out("inspect k.cu --diff new/k.cu --ptx scale")
    assert out("inspect k.cu --diff new/k.cu --sass spilling").endswith("has the same instructions\n")


def listing(texts):
    return [Instruction(16 * index, text, (), (), False) for index, text in enumerate(texts)]


def test_registers_count_in_a_diff_only_if_nothing_else_differs():
    old, swapped = ["FADD R1, R2, -R3", "EXIT"], ["FADD R1, R3, -R2", "EXIT"]
    assert [line[0] for line in diff_lines(listing(old), listing(swapped))] == ["@", "-", "+", " "]
    lines = diff_lines(listing(old), listing(["MOV R2, RZ", *swapped]))
    assert [line[0] for line in lines[:-1]] == ["@", "+", " ", " "] and lines[-1].endswith("registers: 1")


@pytest.mark.timeout(30)
def test_long_and_repetitive_kernels_are_lined_up():
    old = [f"LDS R1, [R2+{step}]" if step % 50 == 0 else "FFMA R1, R2, R3, R1" for step in range(40_000)]
    new = [*old[:1010], "NOP", *old[1010:30_020], *old[30_021:]]
    assert [line[0] for line in diff_lines(listing(old), listing(new)) if line[0] in "+-"] == ["+", "-"]


def test_a_line_picks_its_kernel(out, run_line):
    small, large = (
        {step["line"]: step["kernel"] for step in bucket["steps"]}
        for bucket in json.loads(out("inspect spec.yaml --json"))["buckets"]
    )
    assert small["h"] != large["h"] and "p" not in large

    def picked(words):
        return json.loads(out(f"inspect spec.yaml --json --mix {words}"))["kernel"]

    assert [picked("h"), picked("p"), picked("y")] == [large["h"], large["h"], large["y"]]
    assert picked("h --set tokens=9") == picked(small["h"]) == small["h"]
    assert small["h"] in run_line("inspect spec.yaml --arch sm_90a --ptx h")[2]
    assert "gemm.cuh:" in out("inspect spec.yaml --sass h")
    Path("relu.yaml").write_text(SPEC.replace("gelu", "relu"))
    text = out("inspect spec.yaml --diff relu.yaml --set tokens=16")
    assert re.search(r"h at tokens=16 +changed", text) and re.search(r"y at tokens=16 +same", text)


@pytest.mark.parametrize("spec", [SPEC, OWN], ids=["generated", "a user's"])
def test_each_printed_source_compiles_again_elsewhere_to_the_same_instructions(out, tmp_path, spec):
    write_kernels(tmp_path / "src")
    Path("maths.cuh").unlink()
    Path("src/own.cu").write_text(OWN_SOURCE)
    Path("spec.yaml").write_text(spec.replace("[16, 512]", "[16]"))
    out("compile spec.yaml")
    for kernel in json.loads(out("inspect spec.kime --json"))["kernels"]:
        Path("again.cu").write_text(text := out(f"inspect spec.kime --source {kernel['name']}"))
        out("compile again.cu")
        out(" ".join(["compile again.cu", *re.findall(r"--flag=\S+(?=\.\n)", text)]))
        assert out(f"inspect spec.kime --diff again.cubin --sass {kernel['name']}").endswith(
            "same instructions\n"
        )


def test_a_plan_whose_source_gives_other_code_shows_its_own_without_lines(out, run_line):
    plan = kimectl.compile("spec.yaml", arch="sm_90a")
    (program,) = plan.programs
    kernels = tuple(replace(each, source=each.source.replace("gelu", "relu")) for each in program.kernels)
    replace(plan, programs=(replace(program, kernels=kernels),)).save("old.kime")
    _, text, warning = run_line("inspect old.kime --sass h")
    assert "compiles to other code" in warning and ".cuh:" not in text
    assert len(instructions(text)) == len(instructions(out("inspect spec.yaml --sass h")))


def test_macros_and_instances_reach_the_compiler(out):
    Path("own.cu").write_text(OWN_SOURCE)
    options = "-D THREADS=64 -D GAIN=5 --instance 'own<3>'"
    assert re.search(r"FMUL R\d+, R\d+, 15 ", out(f"inspect own.cu {options} --sass own"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("k.cu --sass scal", "did you mean 'scale'"),
        ("k.cubin --source scale", "holds no source"),
        ("k.cubin --ptx scale", "holds only SASS"),
        ("k.cubin --arch sm_80", "k.cubin has no code for sm_80, only for sm_90a"),
        ("k.cubin -D N=1", "are for .cu and .ptx files"),
        ("k.cu --graph", "is a kernel file"),
        ("k.cu --diff missing.cu", "cannot read missing.cu"),
        ("short.cubin", "short.cubin is a damaged cubin: its table of sections ends at byte"),
        ("text.cubin", "text.cubin is not a cubin"),
        ("host.cubin", "it holds host code"),
        ("spec.yaml --sass hh", "did you mean 'h'"),
        ("spec.yaml --sass h --set tokens=513", "no bucket holds tokens=513"),
        ("spec.yaml --sass h --set token=1", "did you mean 'tokens'"),
    ],
)
def test_bad_input_is_refused(out, run_line, line, message):
    out("compile k.cu")
    cubin = Path("k.cubin").read_bytes()
    Path("short.cubin").write_bytes(cubin[:2000])
    Path("host.cubin").write_bytes(cubin[:18] + b"\x3e" + cubin[19:])
    Path("text.cubin").write_text(SOURCE)
    status, _, error = run_line(f"inspect {line}")
    assert (status, message in error) == (2, True), error


def test_damage_anywhere_in_a_cubin_is_an_input_error_or_harmless(tmp_path):
    cubin, draw, refused = (
        read_kernels(write_kernels(tmp_path), "sm_90a", Options())[0].cubin,
        random.Random(0),
        0,
    )
    for _ in range(3000):
        damaged = bytearray(cubin)
        for _ in range(8):
            damaged[draw.randrange(-2000, 4000)] = draw.randrange(256)
        try:
            read_entries(bytes(damaged), "k.cubin")
        except InputError as error:
            refused += str(error).startswith("k.cubin ")
    assert refused > 500


@pytest.fixture
def own(out, tmp_path):
    """Builds own.kime, with these options and this source."""

    def build(options="{}", source=OWN_SOURCE):
        write_kernels(tmp_path / "src")
        Path("src/own.cu").write_text(source)
        Path("own.yaml").write_text(OWN.replace("    grid:", f"    options: {options}\n    grid:"))
        out("compile own.yaml")

    return build


@pytest.mark.parametrize(
    "source",
    [
        OWN_SOURCE + "template __global__ void own<4>(float*, const float*);",
        OWN_SOURCE.replace("template", "namespace { template") + "}",
    ],
    ids=["instantiated", "unnamed namespace"],
)
def test_a_printed_instance_compiles_however_its_template_is_declared(out, own, source):
    own(source=source)
    Path("again.cu").write_text(out("inspect own.kime --source y"))
    assert out("inspect own.kime --diff again.cu --sass y").endswith("same instructions\n")
    for _ in range(2):
        Path("again.cu").write_text(out("inspect again.cu --instance own<4> --source own"))


@pytest.mark.parametrize("assembler", ["-Xptxas=-O1", "-Xptxas, -O1", "--ptxas-options=-dlcm=cg"])
def test_a_kernel_is_compiled_again_with_all_its_flags(out, own, run_line, assembler):
    own(f"{{flags: [-DEXTRA=5, {assembler}]}}", OWN_SOURCE.replace("GAIN", "GAIN * EXTRA"))
    _, text, warning = run_line("inspect own.kime --sass y")
    assert "own.cu:3" in text and not warning
    _, text, warning = run_line("inspect own.kime --source y")
    Path("again.cu").write_text(text)
    out("compile again.cu " + text.partition("compile it with ")[2].partition(".\n")[0])
    assert not warning and out("inspect own.kime --diff again.cubin --sass y").endswith("same instructions\n")


def test_a_plan_whose_flags_would_write_a_file_is_never_compiled_again(own, run_line, tmp_path):
    own()
    trace, plan = tmp_path / "trace.csv", read_plan("own.kime")
    for kernel in plan.spec["kernels"].values():
        kernel["options"] = {"flags": [f"--time={trace}"]}
    plan.save("own.kime", strip=True)
    for view in ("sass", "source"):
        status, _, error = run_line(f"inspect own.kime --{view} y")
        assert status == 2 and "could write files" in " ".join(error.split())
    assert not trace.exists()


def test_a_source_whose_header_has_changed_comes_with_a_warning(own, run_line):
    own()
    Path("src/maths.cuh").write_text(HEADER.replace("1.0f", "2.0f"))
    status, _, warning = run_line("inspect own.kime --source y")
    assert not status and "compiles to other code" in " ".join(warning.split())
