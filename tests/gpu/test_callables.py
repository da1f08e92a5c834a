"""Cases in Python files. Each process imports torch, so cases share one wherever they can."""

import shutil
import subprocess
from pathlib import Path

import pytest

import kimectl
from kimectl.base.files import KERNELS
from kimectl.base.processes import Worker
from kimectl.bench.report import read_report
from kimectl.callables.loading import CaseFile
from kimectl.callables.worker import CaseWorker, admit, read_cases
from kimectl.gate.callables import CasePair, CaseSides
from kimectl.gate.revisions import checked_out
from kimectl.gate.sides import Side
from kimectl.profile.callables import profile_file

HEAD = """
import time, torch, kimectl
def inputs(device):
    return {"x": torch.randn(512, 1024, device=device), "y": torch.zeros(512, 1024, device=device)}
def case(expect=lambda x: 2 * x.double(), **options):
    return kimectl.case(inputs=inputs, expect=expect, **options)
"""
FAULTY = """
side, kept = [], {}
def other():
    side[:] = side or [torch.cuda.Stream()]
    return side[0]
@case()
def forked(x):
    other().wait_stream(main := torch.cuda.current_stream())
    with torch.cuda.stream(other()):
        y = x + x
    main.wait_stream(other())
    return y
@case()
def wrong(x): return 3 * x
@case()
def nan(x): return x / 0
@case()
def unwritten(x): return torch.empty_like(x)
@case(writes="y")
def half_written(x, y): y[256:] = 2 * x[256:]
@case()
def in_place(x): return x.mul_(2)
@case()
def remembered(x):
    if not kept:
        kept["x"] = x.clone()
    return 2 * kept["x"]
@case(scratch="y")
def other_stream(x, y):
    with torch.cuda.stream(other()):
        y.copy_(x)
    return 2 * y
def table():
    kept["table"] = kept["table"] if "table" in kept else torch.full((512, 1024), 2.0, device="cuda")
    return kept["table"]
@case()
def hidden(x): return x * table()
@case()
def syncs(x): return x * (2 + 0 * x[0, 0].item())
@case(timeout=2)
def hangs(x):
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_check_can_fail():
    wanted = {
        "forked": "",
        "wrong": "relative error is 0.5",
        "nan": "NaN or infinite",
        "unwritten": "524288 of 524288 elements left unwritten",
        "half_written": "262144 of 524288 elements left unwritten",
        "in_place": "writes to its input 'x'",
        "remembered": "is wrong",
        "other_stream": "is wrong",
        "hidden": "reads a tensor of float32[512, 1024], which is not among its inputs",
        # Each of these ends its process.
        "syncs": "may not wait for the GPU",
        "hangs": "hung",
    }
    Path("a.py").write_text(HEAD + FAULTY)
    file = CaseFile.at(Path("a.py"))
    with Worker(CaseWorker, file) as process:
        found = {each.name: admit(process, each, "cuda:0") for each in read_cases(process, file, {})}
    assert list(found) == list(wanted) and not found["forked"], found
    assert all(wanted[name] in fault for name, fault in found.items()), found


def test_the_triton_example_is_timed_alone_and_as_a_plans_peer(write_spec):
    pytest.importorskip("triton")
    shutil.copy(KERNELS / "examples/triton_norm.py", "norm.py")
    spec = write_spec(
        dims={"rows": [256]},
        inputs={"x": ["rows", 4096]},
        weights={"gamma": [4096]},
        ops={"y": "rms_norm(x, gamma, eps=1e-5)"},
    )
    report = kimectl.run_bench(spec, "norm.py", against=["none", "norm.py:rms_norm"], dims={"rows": 256})
    assert [case.failure for case in report.cases] == [""] * 3
    plan, returning, updating = report.cases
    assert [each.side for each in plan.timings] == ["kimectl", "norm.py:rms_norm"] and plan.ratio_apart
    assert (returning.plan, updating.bytes) == ("rms_norm", 2 * (4 * 256 + 1) * 4096)
    for timing in (returning.timings[0], updating.timings[0]):
        assert 0 < timing.error < 2**-8 and len(timing.samples) == len(timing.apart) == 9 and timing.latency
    Path("a.json").write_text(report.to_json())
    assert read_report("a.json") == report and "triton" in report.environment.versions


def test_a_wrong_peer_fails_the_case(write_spec):
    Path("a.py").write_text("def triple(x, y): y.copy_(3 * x)")
    spec = write_spec(inputs={"x": [64, 256]}, ops={"y": "x + x"})
    (case,) = kimectl.run_bench(spec, against=["none", "a.py:triple"]).cases
    assert "the peer a.py:triple: its 'y' is wrong" in case.failure and not case.timings


def test_a_profile_names_each_launch():
    Path("a.py").write_text(HEAD + "@case(scratch='y')\ndef four(x, y): return (y.copy_(x) + x).neg().neg()")
    (case,) = profile_file(Path("a.py"), {}, "cuda", None).cases
    assert not case.failure and [each.is_kernel for each in case.launches] == [False, True, True, True]
    assert all("elementwise" in each.kernel and each.registers and each.blocks for each in case.launches[1:])
    assert case.microseconds == pytest.approx(sum(each.microseconds for each in case.launches))


def test_the_gate_times_two_versions_of_a_package_in_turns_and_compares_their_results():
    """Two pairs of processes, where a whole gate takes six or more."""
    cases = """
import mine
case(name="same", updates="x", expect=lambda x: -x)(lambda x: x.neg_())
case(name="changed", expect=lambda x: mine.FACTOR * x.double())(lambda x: mine.FACTOR * x)
case(name="narrowed")(lambda x: (2 * x).to(mine.TYPE))
case(name="broken")(lambda x: mine.FACTOR * x)
"""
    Path("a.py").write_text(HEAD + cases)
    Path("mine.py").write_text("import torch\nFACTOR, TYPE = 2, torch.float32")
    for step in ("init", "add .", "-c user.name=A -c user.email=a@example.org commit --message base"):
        subprocess.run(["git", *step.split()], check=True, capture_output=True)
    Path("mine.py").write_text("import torch\nFACTOR, TYPE = 3, torch.float16")
    with checked_out("HEAD", Path("a.py")) as checkout:
        base = Side(checkout.counterpart(Path("a.py")), pytest.fail, tree=checkout.folder)
        with CaseSides(base, Side(Path("a.py"), pytest.fail), lambda *_: None, pairs=2) as sides:
            both = zip(sides.cases("BASE"), sides.cases("NEW"), strict=True)
            pairs = [CasePair(a.name, {}, a, b) for a, b in both]
            (same, changed, _, broken), _ = sides.time(pairs, 0)
            (again,), _ = sides.time(pairs[:1], 1)
    for samples in (same, changed, again):
        assert not samples.failure and len(samples.base) == len(samples.new) == 4
        assert min(samples.base + samples.new) > 0
    assert broken.failure.startswith("NEW: 'result' is wrong")
    assert {each.plan: each.verdict for each in sides.outputs} == {
        "changed": "changed",
        "narrowed": "incomparable",
    }
