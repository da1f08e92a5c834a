"""Cases in Python files, up to the GPU: declaring them, importing them, and pairing them in the gate."""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import kimectl
from kimectl import InputError
from kimectl.base.processes import Worker
from kimectl.bench.api import joined
from kimectl.bench.report import read_report
from kimectl.callables.loading import CaseFile
from kimectl.callables.worker import CaseWorker, read_cases
from kimectl.gate.callables import CaseSides, judge_cases
from kimectl.gate.revisions import checked_out
from kimectl.gate.sides import Side
from kimectl.gate.timed import PairSamples, StoppingRule
from kimectl.gate.verdicts import Check, Verdict
from kimectl.measure.method import Ceilings
from kimectl.measure.sensors import Conditions
from kimectl.profile.callables import Launched, cut, divide, short_name
from kimectl.runtime.core.device import Gpu
from tests.host.synthetic_reports import case, report

GIVEN = {"inputs": dict, "expect": lambda: 0}
SPEC = "dtype: bf16\ndims: {rows: [4]}\ninputs: {x: [rows, 8]}\nweights: {gain: [8]}\nops: {y: x * gain}\n"


def declared(name="f", options="", head=""):
    return (
        f"import kimectl\n{head}\n"
        f"@kimectl.case(inputs=lambda: {{}}, expect=lambda x: x, {options})\ndef {name}(x): ...\n"
    )


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def listed(path, name="", **sizes):
    file = CaseFile.at(Path(path), name)
    with Worker(CaseWorker, file) as process:
        return [(each.name, each.dims, each.flops) for each in read_cases(process, file, sizes)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_declared_function_can_still_be_called_and_has_each_combination_of_sizes():
    sizes = [{"m": [1, 2], "n": range(3, 5)}, {"m": 9, "n": 9}]
    double = kimectl.case(sizes=sizes, flops=lambda m: m / 2, bytes=7, name="d", **GIVEN)(lambda x: 2 * x)
    assert double(4) == 8
    assert [tuple(each.values()) for each in double.sizes] == [(1, 3), (1, 4), (2, 3), (2, 4), (9, 9)]
    assert double.work({"m": 9, "n": 9}) == (5, 7)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"expect": None}, "needs two"),
        ({"expect": 3}, "expect takes a function"),
        ({"expect": abs}, "expect is the call itself"),
        ({"sizes": {"m": []}}, "nothing to measure"),
        ({"sizes": {"m": [1.5]}}, "the size m takes a whole number"),
        ({"sizes": {"device": 1}}, "cannot be called 'device'"),
        ({"sizes": {"m": range(10**9)}}, "more than 1000"),
        ({"sizes": [1, 2]}, "sizes takes a dict"),
        ({"flops": float("nan")}, "flops takes a number"),
        ({"tolerance": 1}, "below 1"),
        ({"tolerance": {"y": float("nan")}}, "below 1"),
        ({"timeout": 0}, "timeout takes seconds"),
        ({"writes": "y", "updates": ["y"]}, "'y' is named twice"),
        ({"name": "a:b"}, "name takes letters"),
    ],
)
def test_a_bad_declaration_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        kimectl.case(**GIVEN | options)(abs)


def test_a_file_lists_its_own_cases_and_those_that_it_imports_by_name():
    head = (
        "from .library import taken\nfor n in 'ab': kimectl.case(inputs=lambda: {}, expect=id, name=n)(abs)"
    )
    write({"pkg/__init__.py": "", "pkg/library.py": declared("taken") + declared("left")})
    write({"pkg/cases.py": declared(options="sizes={'m': [1, 2]}, flops=lambda m: 10 * m", head=head)})
    found = listed("pkg/cases.py")
    assert [name for name, *_ in found] == ["taken", "a", "b", "f", "f"]
    assert found[-1] == ("f", {"m": 2}, 20)
    assert listed("pkg/cases.py", "f", m=7) == [("f", {"m": 7}, 70)]


@pytest.mark.parametrize(
    "text, line, message",
    [
        ("x = (\n", "bench a.py", "a.py:1: importing it raised SyntaxError"),
        ("\nimport absent\n", "profile a.py", "a.py:2: importing it raised ModuleNotFoundError: .*'absent'"),
        ("import sys\nsys.exit(0)", "gate a.py a.py", "a.py:2: importing it raised SystemExit"),
        ("import os\nos._exit(0)", "bench a.py", "a.py could not be imported: .*status 0"),
        ("import kimectl\n@kimectl.case\ndef f(): ...", "bench a.py", "a.py:2: kimectl.case takes keywords"),
        ("", "bench a.py", "a.py declares no case"),
        ("", "bench b.py", "cannot read b.py"),
        (declared() + declared(), "bench a.py", "two cases called 'f'"),
        (declared("norm"), "bench a.py:nrom", "no case 'nrom'; did you mean 'norm'"),
        (declared(options="sizes={'rows': 1}"), "bench a.py --set row=2", "did you mean 'rows'"),
        (declared(options="flops=lambda: 1 // 0"), "bench a.py", "a.py:3: counting .* ZeroDivisionError"),
        (declared(options="bytes=lambda m: m"), "bench a.py", "bytes takes 'm', which it is not given"),
        (declared(), "bench a.py --lines", "are for plans"),
        (declared(), "bench a.py --against a.py:f", "are for plans"),
        (declared(), "bench a.py --serving", "one plan or spec"),
        (declared(), "bench a.yaml --against a.py", "write FILE.py:NAME"),
        (declared(), "bench a.yaml --against a.py:g", "has no function 'g'"),
        (declared(), "bench a.yaml --against a.py:f --against c.py:f", "functions of one file"),
        ("def f(x, gian): ...", "bench a.yaml --against a.py:f", "takes 'gian'.*did you mean 'gain'"),
        (declared(), "gate a.py a.py --static", "need a GPU"),
        (declared(), "gate a.py a.py --locked", "has no lock"),
        (declared(), "gate a.py a.py --budgets budgets.yaml", "--budgets and --arch are for plans"),
        (declared(), "gate a.py --calibrate 2 --triton", "in place of BASE"),
        (declared(), "gate a.yaml a.py", "give two of a kind"),
        (declared("g"), "gate c.py a.py", "no case in common: BASE has f, and NEW has g"),
    ],
    ids=range(25),
)
def test_bad_input_names_its_place_and_cause(run_line, text, line, message):
    write({"a.py": text, "c.py": declared(), "a.yaml": SPEC, "budgets.yaml": "- max_launches: 1"})
    status, _, errors = run_line(line)
    assert status == 2 and re.search(message, errors), errors


@pytest.mark.parametrize("line", ["bench a.py", "profile a.py:f", "gate a.py a.py"])
def test_no_gpu_exits_4_and_what_a_file_prints_is_no_part_of_the_output(cli, line):
    write({"a.py": declared(head="print('hello', flush=True)")})
    done = cli(*line.split(), "--json", "out.json", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (4, "")
    assert "no GPU" in done.stderr and "hello" in done.stderr and not Path("out.json").exists()


def commit():
    for step in ("init", "add .", "-c user.name=A -c user.email=a@example.org commit --message step"):
        subprocess.run(["git", *step.split()], check=True, capture_output=True)


def typed(base, new, **names):
    sides = (
        Side(Path(base), pytest.fail, case=names.get("old", "")),
        Side(Path(new), pytest.fail, case=names.get("now", "")),
    )
    return CaseSides(*sides, lambda *_: None)


@contextmanager
def since_head(path):
    with checked_out("HEAD", Path(path)) as checkout:
        old = checkout.counterpart(Path(path))
        base = Side(
            old,
            pytest.fail,
            spell=checkout.spell,
            is_absent=not old.exists(),
            is_from_git=True,
            tree=checkout.folder,
        )
        with CaseSides(
            base, Side(Path(path), pytest.fail, tree=checkout.repository), lambda *_: None
        ) as sides:
            yield sides


def flops(sides):
    return [sides.cases(side)[0].flops for side in ("BASE", "NEW")]


USER = declared(options="flops=work.FLOPS", head="from mine import work")


@pytest.mark.parametrize(
    "home, on_path", [("python", "python"), ("src", "env/site-packages"), (".", "absent")]
)
def test_each_side_of_a_revision_imports_its_own_version_of_a_package(monkeypatch, home, on_path):
    """The package is installed as editable, is installed as a copy, or is not installed."""
    write({"bench/a.py": USER, f"{home}/mine/__init__.py": "", f"{home}/mine/work.py": "FLOPS = 1"})
    write({".gitignore": "env\n__pycache__"})
    commit()
    write({f"{home}/mine/work.py": "FLOPS = 22"})
    write({"env/site-packages/mine/__init__.py": "", "env/site-packages/mine/work.py": "FLOPS = 333"})
    monkeypatch.syspath_prepend(Path(on_path).resolve())
    with since_head("bench/a.py") as sides:
        assert flops(sides) == [1, 22] and not sides.are_alike


def test_two_checkouts_keep_apart_though_one_is_installed(monkeypatch):
    for side, number in (("old", 1), ("new", 2)):
        write({f"{side}/a.py": USER, f"{side}/pyproject.toml": ""})
        write({f"{side}/python/mine/__init__.py": "", f"{side}/python/mine/work.py": f"FLOPS = {number}"})
    monkeypatch.syspath_prepend(Path("new/python").resolve())
    with typed("old/a.py", "new/a.py") as sides:
        assert flops(sides) == [1, 2]
    with typed("new/a.py", "old/a.py") as sides:
        assert flops(sides) == [2, 1]


def test_a_source_that_is_read_by_a_relative_path_is_each_sides_own_and_names_the_change():
    write({"a.py": declared(options="flops=len(open('k.cu').read())"), "k.cu": "1"})
    commit()
    versions = []
    for text in ("22", "33", "22"):
        write({"k.cu": text})
        with since_head("a.py") as sides:
            assert flops(sides) == [1, 2]
            versions.append(json.dumps(sides.versions("f")))
    assert versions[0] == versions[2] != versions[1]


def verdicts(sides, slowdown=1.0):
    def measure(pairs, seed):
        results = [PairSamples((10.0,) * 3, (10.0 * slowdown,) * 3) for _ in pairs]
        return results, Conditions("GPU", None, None, (), None)

    judgement = judge_cases(sides, StoppingRule(0.03), measure, must_match=False)
    return {(check.label, check.kind): check.verdict for check in judgement.checks}, judgement


@pytest.mark.parametrize(
    "module, message",
    [
        ("generated", "there is no HEAD:build/generated.py"),
        ("mine.fast", "mine.fast is built only on the other side"),
        ("copied", "was installed from the other side"),
    ],
)
def test_base_neither_borrows_nor_does_without_what_git_lacks(monkeypatch, module, message):
    write({"a.py": declared(head=f"try: import {module}\nexcept ImportError: pass"), "mine/__init__.py": ""})
    commit()
    record = "env/site-packages/copied-1.dist-info"
    write({"build/generated.py": "", "mine/fast.so": "", "env/site-packages/copied.py": ""})
    write({f"{record}/METADATA": "Name: copied", f"{record}/RECORD": "copied.py,,"})
    write({f"{record}/direct_url.json": json.dumps({"url": Path.cwd().as_uri(), "dir_info": {}})})
    for folder in ("build", "env/site-packages"):
        monkeypatch.syspath_prepend(Path(folder).resolve())
    with since_head("a.py") as sides:
        found, judgement = verdicts(sides)
    assert found == {("a.py", "load"): "undecided", ("f", "case"): "pass"}
    assert message in judgement.checks[0].reason


def test_cases_pair_up_by_name_and_size():
    write({"a.py": declared(options="sizes={'m': [1, 2]}") + declared("other") + declared("wide")})
    write({"b.py": declared(options="sizes={'m': [2, 3]}") + declared("other") + declared("wide")})
    with typed("a.py", "b.py") as sides:
        sides.outputs += [Check("other", {}, "outputs", Verdict.CHANGED)]
        sides.outputs += [Check("wide", {}, "outputs", Verdict.INCOMPARABLE)]
        assert verdicts(sides, 1.1)[0] == {
            ("f m=1", "case"): "vanished",
            ("f m=2", "time"): "regression",
            ("f m=3", "case"): "pass",
            ("other", "time"): "regression",
            ("other", "outputs"): "changed",
            ("wide", "outputs"): "incomparable",
        }
    with typed("a.py", "a.py", old="other", now="wide") as sides:
        assert verdicts(sides)[0] == {("wide", "time"): "pass"} and not sides.are_alike


@pytest.mark.parametrize("before", [{"b.py": ""}, {"a.py": "def f(x): ..."}])
def test_the_change_that_declares_the_first_case_passes(before):
    write(before)
    commit()
    write({"a.py": declared()})
    with since_head("a.py") as sides:
        found, judgement = verdicts(sides)
    assert found == {("f", "case"): "pass"} and "all of NEW is new" in judgement.notes[-1]


def test_the_python_api_gates_reports_and_checks_its_arguments():
    Path("a.json").write_text(report(case()).to_json())
    assert read_report("a.json") == report(case())
    judgement = kimectl.run_gate("a.json", Path("a.json"), max_slowdown="10%")
    assert judgement.verdict == json.loads(judgement.to_json())["verdict"] == "pass"
    assert "PASS" in judgement.to_markdown() and 'failures="0"' in judgement.to_junit()
    with pytest.raises(InputError, match="such as '3%'"):
        kimectl.run_gate("a.json", "a.json", max_slowdown=3)
    with pytest.raises(InputError, match="needs BASE and NEW"):
        kimectl.run_gate("a.json")
    for wrong in ({"gemm": ["1x2x3"]}, {"dims": {"m": "1"}}, {"against": 1}):
        with pytest.raises(InputError, match=f"{next(iter(wrong))} takes"):
            kimectl.run_bench(**wrong)
    with pytest.raises(InputError, match="files takes the path"):
        kimectl.run_bench(["a.py"])


def test_cases_of_one_name_in_two_files_are_told_apart():
    name, each = case().plan, report(case())
    assert [found.plan for found in joined([("a.py", each)]).cases] == [name]
    assert [found.plan for found in joined([("", each), ("a.py", each)]).cases] == [name, f"a.py:{name}"]


def test_a_prefix_is_cut_from_every_second_call_and_the_rest_stay_in_order():
    chain = {node: [node - 1] if node else [] for node in range(8)}
    assert cut(range(8), chain, 2, 0) == ([2, 3, 6, 7], [(1, 4)])
    assert cut(range(8), chain, 2, 1) == ([3, 7], [(2, 4)])
    assert cut(range(8), chain, 2, 2) == ([], [])
    # Each call is two branches, and a launch that joins them.
    forks = {
        node: [node - 2, node - 1] if node % 3 == 2 else [node // 3 * 3 - 1][: node // 3]
        for node in range(12)
    }
    assert cut(range(12), forks, 3, 2) == ([5, 11], [(3, 6), (4, 6), (3, 7), (4, 7)])


def test_only_a_lone_launch_has_rates():
    gpu, ceilings = Gpu(0, "GPU", (9, 0), 100, 1 << 30, ""), Ceilings(100.0, 1.0)
    kernel, times = Launched("k", 400, 256, 32, 0), [[10.0] * 9, [14.0] * 9, [20.0] * 9]
    two = divide([Launched("memset"), kernel], times, 0, 8_000_000, gpu, ceilings)
    assert (two.microseconds, two.rates.memory_share) == (10, 0.8)
    assert [(each.microseconds, each.is_kernel, each.rates) for each in two.launches] == [
        (4, False, None),
        (6, True, None),
    ]
    (one,) = divide([kernel], times[::2], 0, 8_000_000, gpu, ceilings).launches
    assert (one.bound, one.occupancy, one.waves) == ("memory", 1, 0.5)
    assert short_name("_ZN2at6native4fillIfEEvPT_") == "fill" and short_name("norm") == "norm"
