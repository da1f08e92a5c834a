"""The static gate as a team runs it: over folders and kernel files, and against a git revision."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from kimectl.gate.judging import Request, judge
from kimectl.gate.sides import Side
from kimectl.gate.timed import StoppingRule
from tests.host.synthetic_pairs import measuring, steady
from tests.kernel_files import HEADER, SOURCE, WITH_STACK, write_kernels

SPEC = """
dtype: f16
inputs: {x: [16, 128]}
ops: {y: "gelu(x)"}
"""
OWN = """
dtype: f32
inputs: {x: [128]}
kernels:
  mine:
    source: ../src/k.cu
    function: scale
    inputs: [x]
    output: [128]
    arguments: [out, x, 128]
    grid: 1
    block: 128
    reference: x
ops: {y: mine(x)}
"""


@pytest.fixture
def gate(run_line):
    """The status, each plan's worst verdict, and all that was printed."""

    def run(words):
        status, out, errors = run_line(f"gate {words} --static --arch sm_90a --json g.json")
        verdicts = {}
        for check in json.loads(Path("g.json").read_text())["checks"] if Path("g.json").exists() else ():
            if verdicts.get(check["plan"], "pass") == "pass":
                verdicts[check["plan"]] = check["verdict"]
        return status, verdicts, " ".join((out + errors).split())

    return run


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def git(*words):
    settings = "user.name=Test", "user.email=test@example.org", "protocol.file.allow=always"
    options = [word for setting in settings for word in ("-c", setting)]
    return subprocess.run(["git", *options, *words], check=True, capture_output=True, text=True).stdout


def commit(folder="."):
    git("-C", folder, "init")
    git("-C", folder, "add", "--all")
    git("-C", folder, "commit", "--allow-empty", "--message", "a change")


def test_one_plan_that_does_not_compile_leaves_the_others_judged(gate):
    write({f"{side}/{name}.yaml": SPEC for side in ("base", "new") for name in "abcd"})
    write({"new/a.yaml": SPEC.replace("gelu", "gleu"), "new/b.yaml": SPEC.replace("gelu", "relu")})
    write({"base/d.yaml": "ops: [", "budgets.yaml": "- {plan: a, max_launches: 1}"})
    status, verdicts, out = gate("base new --budgets budgets.yaml")
    assert (status, verdicts) == (2, {"a": "broken", "b": "changed", "c": "pass", "d": "pass"})
    assert "NEW: new/a.yaml:4" in out and "BASE does not compile" in out and "y differs from BASE's" in out
    write({"new/a.yaml": SPEC, "new/b.yaml": SPEC})
    assert gate("base new")[0] == 0
    assert gate("budgets.yaml new/a.yaml")[0] == 2
    Path("new/d.yaml").unlink()
    assert gate("base new")[1]["d"] == "vanished"


def test_the_timed_gate_compares_outputs_too_and_needs_no_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"base/a.yaml": SPEC, "new/a.yaml": SPEC.replace("gelu", "relu"), "empty/.keep": ""})
    write({"wider/a.yaml": SPEC.replace("128", "256")})
    measure = measuring(lambda *_: steady())
    request = Request(StoppingRule(0.03), measure, 0.0, None, None, "sm_90a", True, False, must_match=False)

    def verdicts(*paths):
        judgement = judge(*(Side(Path(path), pytest.fail) for path in paths), request)
        return {check.kind: check.verdict for check in judgement.checks}

    assert verdicts("base", "new") == {"time": "pass", "outputs": "changed"}
    assert verdicts("empty", "new") == {"case": "pass"}
    assert verdicts("base", "wider") == {"case": "incomparable"}


def test_a_base_that_was_copied_without_its_sources_does_not_pass(gate, tmp_path):
    write({"base/plans/own.yaml": OWN, "plans/own.yaml": OWN})
    write_kernels(tmp_path / "src")
    assert gate("base/plans plans")[:2] == (3, {"own": "undecided"})
    write({"base/src/k.cu": SOURCE})
    assert gate("base/plans plans")[:2] == (3, {"own": "undecided"})
    write({"base/src/maths.cuh": HEADER})
    assert gate("base/plans plans")[0] == 0
    write({"base/src/k.cu": SOURCE.replace("maths.cuh", "mahts.cuh")})
    assert gate("base/plans plans")[0] == 0


@pytest.mark.parametrize(
    ("header", "source", "kernel", "verdict", "text"),
    [
        (HEADER, "// a comment\n" + SOURCE, "scale", "pass", "same code"),
        (HEADER.replace("1.0f", "2.0f"), SOURCE, "scale", "pass", "→"),
        (WITH_STACK, SOURCE, "scale", "regression", "it has 1024 bytes of stack, up from 0"),
        (HEADER, SOURCE.replace("s[128]", "s[8192]"), "scale", "regression", "for its shared memory"),
        (HEADER, SOURCE.replace("48", "64"), "spilling", "regression", "it spills"),
        (HEADER, SOURCE.replace("__global__ void stacked", "__device__ void f"), "stacked", "vanished", ""),
    ],
    ids=["comment", "constant", "stack", "shared", "spills", "deleted"],
)
def test_each_kernel_of_a_file_is_a_case(gate, run_line, tmp_path, header, source, kernel, verdict, text):
    write_kernels(tmp_path / "base")
    write_kernels(tmp_path / "new", header, source)
    expected = {f"k.cu:{name}": "pass" for name in ("scale", "stacked", "spilling")} | {
        f"k.cu:{kernel}": verdict
    }
    run_line("compile base/k.cu --arch sm_90a -o old.cubin")
    for sides in ("base new", "base/k.cu new/k.cu", "old.cubin new/k.cu"):
        status, verdicts, out = gate(sides)
        assert (status, verdicts, text in out) == (verdict != "pass", expected, True), out
        assert out.count("same code") == (3 if text == "same code" else 2)


def test_kernel_files_take_budgets_and_waivers_and_are_not_timed(gate, run_line, tmp_path):
    write_kernels(tmp_path / "base")
    write_kernels(tmp_path / "new", WITH_STACK)
    for side in ("base", "new"):
        run_line(f"compile {side}/k.cu --arch sm_90a -o {side}.ptx")
    assert gate("base.ptx new.ptx")[1]["new.ptx:scale"] == "regression"
    change = next(
        each["change"] for each in json.loads(Path("g.json").read_text())["checks"] if each["change"]
    )
    write({"waivers.yaml": f"- {{plan: 'new.ptx:scale', change: {change}, reason: A table.}}"})
    assert gate("base.ptx new.ptx --waivers waivers.yaml")[0] == 0
    write({"budgets.yaml": "- {plan: '*:s[ct]*', max_stack_bytes: 255}"})
    verdicts = gate("base base --budgets budgets.yaml")[1]
    assert [name for name in verdicts if verdicts[name] != "pass"] == ["k.cu:stacked"]
    status, _, error = run_line("gate base/k.cu new/k.cu")
    assert status == 2 and "add --static" in error


def test_base_is_the_revisions_whole_tree_and_the_repository_is_left_alone(gate, tmp_path, monkeypatch):
    write({".gitignore": "g.json\n", ".gitattributes": "src export-ignore\n"})
    commit()
    write({"plans/own.yaml": OWN, "plans/act.yaml": SPEC})
    write_kernels(tmp_path / "src")
    for adopted in ("plans", "plans/own.yaml", "src", "src/k.cu"):
        status, _, out = gate(f"{adopted} --base HEAD")
        assert status == 0 and f"HEAD:{adopted} does not exist" in out
    commit()
    assert gate("plans --base HEAD")[2].count("same code") == 2

    write({"src/maths.cuh": WITH_STACK, "plans/act.yaml": SPEC.replace("gelu", "relu")})
    git("add", "plans")
    state = git("status", "--porcelain"), Path(".git/index").read_bytes()
    assert gate("plans --base HEAD")[:2] == (1, {"own": "regression", "act": "changed"})
    assert gate("src/k.cu --base HEAD")[1]["k.cu:scale"] == "regression"
    assert (git("status", "--porcelain"), Path(".git/index").read_bytes()) == state
    commit()
    monkeypatch.chdir("plans")
    monkeypatch.setenv("GIT_DIR", ".git")
    assert [gate(f"own.yaml --base {revision}")[0] for revision in ("HEAD", "HEAD~1")] == [0, 1]
    assert gate(". --base HEAD~1")[0] == 1


def test_a_built_plan_is_taken_from_git(gate, run_line):
    for line in ("gelu(x)", "softmax(softmax(x))"):
        write({"spec.yaml": SPEC.replace("gelu(x)", line)})
        run_line("compile spec.yaml --arch sm_90a")
        commit()
    status, _, out = gate("spec.kime --base HEAD~1")
    assert (status, "2 launches, up from 1" in out, gate("spec.kime --base HEAD")[0]) == (1, True, 0)


def test_included_folders_and_submodules_are_the_revisions_own(gate):
    write({"library/maths.cuh": HEADER, "project/k.cu": SOURCE})
    commit("library")
    commit("project")
    os.chdir("project")
    git("submodule", "add", "../library", "third party")
    commit()
    write({"third party/maths.cuh": WITH_STACK})
    commit("third party")
    assert gate("k.cu --base HEAD -I 'third party'")[1]["k.cu:scale"] == "regression"
    assert gate("k.cu --base HEAD -I ../library")[0] == 0


def test_messages_name_the_revision_and_not_its_copy(gate):
    write({"spec.yaml": SPEC.replace("gelu", "gleu")})
    commit()
    write({"spec.yaml": SPEC})
    status, _, out = gate("spec.yaml --base HEAD")
    assert status == 0 and "HEAD:spec.yaml:4" in out and "kimectl-" not in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("repo/spec.yaml --base nowhere", "--base nowhere: the repository"),
        ("repo/spec.yaml --base=--all", "has no such commit"),
        ("repo/spec.yaml --base ''", "has no such commit"),
        ("repo/spec.yaml --base HEAD:spec.yaml", "has no such commit"),
        ("repo/spce.yaml --base HEAD", "cannot read repo/spce.yaml"),
        ("repo/ignored.yaml --base HEAD", "git ignores repo/ignored.yaml"),
        ("outside.yaml --base HEAD", "cannot find the git repository of outside.yaml"),
    ],
)
def test_a_bad_revision_or_path_is_refused(gate, words, message, monkeypatch, tmp_path):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    write(dict.fromkeys(("repo/spec.yaml", "repo/ignored.yaml", "outside.yaml"), SPEC))
    write({"repo/.gitignore": "ignored.yaml"})
    commit("repo")
    status, _, out = gate(words)
    assert (status, message in out) == (2, True), out


def test_a_budget_that_checks_nothing_is_never_silent(gate, tmp_path):
    write({"base/act.yaml": "ops: [", "new/act.yaml": SPEC, "b.yaml": "- {plan: akt, max_launches: 0}"})
    status, _, out = gate("base new --budgets b.yaml")
    assert status == 2 and "covers no case" in out
    write_kernels(tmp_path / "src")
    write({"b.yaml": "- max_arena_bytes: 0"})
    assert "budgets were not checked" in gate("src src --budgets b.yaml")[2]


@pytest.mark.parametrize("words", ["absolute.yaml", "flags.yaml", "src/k.cu --flag=--pre-include=first.h"])
def test_a_base_that_reads_the_working_tree_does_not_pass_as_the_same_code(gate, tmp_path, words):
    write_kernels(tmp_path / "src")
    flagged = OWN.replace("../", "").replace(
        "    grid:", "    options: {flags: [--pre-include=first.h]}\n    grid:"
    )
    write({"absolute.yaml": OWN.replace("..", str(tmp_path)), "flags.yaml": flagged, "first.h": "// one\n"})
    commit()
    assert gate(f"{words} --base HEAD")[0] == 0
    name = "src/k.cu" if words == "absolute.yaml" else "first.h"
    write({name: Path(name).read_text() + "// two\n"})
    status, _, out = gate(f"{words} --base HEAD")
    assert status == 3 and f"BASE reads {name} from the working tree" in out
