"""`kimectl gate` over files, and what it writes."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kimectl.bench.report import OURS, Timing, write_report
from kimectl.cli import main
from kimectl.gate import outputs
from kimectl.gate.timed import StoppingRule, judge_timed
from kimectl.gate.verdicts import Check, Judgement, Verdict
from kimectl.gate.waivers import read_waivers
from kimectl.measure.method import Method
from tests.host.synthetic_pairs import measuring, plan, steady
from tests.host.synthetic_reports import HOSTILE, case, report


@pytest.fixture
def gate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["kimectl", "gate", *arguments.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    write_report(report(case(), case(tokens=32)), "base.json")
    plan().save("base/mlp.kime")
    return run


OTHER = case(tokens=32)


@pytest.mark.parametrize(
    ("new", "status", "text"),
    [
        (report(case(), OTHER), 0, "assume 2.1% of noise"),
        (report(case(ours=5), OTHER, case(tokens=64)), 0, "only NEW has this case"),
        (report(case(ours=10.6), OTHER), 1, "at least 3.8% slower"),
        (report(case(ours=10.6, code="a"), OTHER), 1, "at least 3.8% slower"),
        (report(case(ours=10.4), OTHER), 3, "could have seen is 5.2%"),
        (report(case(timings=(Timing(OURS, (5.0,), 0.0),)), OTHER), 3, "too few rounds"),
        (report(OTHER), 1, "VANISHED"),
        (report(case(flops=1), OTHER), 1, "INCOMPARABLE"),
        (report(case(timings=(), failure="y is wrong"), OTHER), 1, "WRONG"),
        (report(case(), OTHER, case(line="h", timings=(), failure="it hung")), 1, "line h: it hung"),
        (report(case("another")), 2, "no case in common"),
        (report(), 2, "no case in common"),
        (report(case(), case(), OTHER), 2, "twice"),
        (report(case(), gpu="Other GPU"), 2, "gpu is Synthetic GPU in BASE and Other GPU in NEW"),
        (replace(report(case()), method=Method(cache="warm")), 2, "cache is cold in BASE and warm in NEW"),
    ],
)
def test_saved_reports(gate, new, status, text):
    write_report(new, "new.json")
    found, out = gate("base.json new.json")
    assert (found, text in out) == (status, True), out


def test_the_margin_the_noise_and_floors_apply_to_saved_reports(gate):
    write_report(report(case(ours=10.4), case(tokens=32, peer=None)), "new.json")
    assert gate("base.json new.json --max-slowdown 10%")[0] == 0
    assert gate("base.json new.json --noise 0% --max-slowdown 2.5%")[0] == 1
    for tokens, floor, status in ((16, 1.0, 0), (16, 1.3, 1), (32, 1.0, 3)):
        Path("budgets.yaml").write_text(f"- {{dims: {{tokens: {tokens}}}, min_cublaslt_ratio: {floor}}}")
        assert gate("base.json new.json --max-slowdown 10% --budgets budgets.yaml")[0] == status


def test_reports_of_the_same_code_pass_whatever_their_times(gate):
    def status(old, new, library="1", **fields):
        write_report(report(case(code=old, **fields)), "base.json")
        slower = report(case(ours=20, code=new, **fields))
        versions = {} if library == "1" else {"cuBLASLt": library}
        write_report(replace(slower, environment=replace(slower.environment, versions=versions)), "new.json")
        return gate("base.json new.json")[0]

    assert [status("a", "a"), status("a", "b"), status("", "")] == [0, 1, 1]
    assert status("a", "a", library="2") == status("a", "a", choices=("cublaslt rank=0",)) == 0
    assert status("a", "a", library="2", choices=("cublaslt rank=0",)) == 1


def waiver_lines(out, reason="Reviewed."):
    lines = [line for line in out.splitlines() if line.startswith("- {plan:")]
    return "".join(line.replace('reason: ""', f'reason: "{reason}"') + "\n" for line in lines)


@pytest.mark.parametrize("name", ["mlp", 'a: "b", [é] #c'])
def test_a_waiver_accepts_its_change_and_no_other(gate, name):
    Path("base/mlp.kime").rename(f"base/{name}.kime")
    plan(launches=2).save(f"new/{name}.kime")
    status, out = gate("base new --static")
    assert status == 1
    Path("new/waivers.yaml").write_bytes(("\ufeff" + waiver_lines(out)).replace("\n", "\r\n").encode())
    command = "base new --static --waivers new/waivers.yaml --junit g.xml"
    status, out = gate(command)
    assert (status, "PASS (2 waived)" in out, "Reviewed." in out) == (0, True, True)
    assert ElementTree.parse("g.xml").find("testsuite").get("failures") == "0"

    Path("budgets.yaml").write_text("max_launches: 1")
    assert "REGRESSION (2 regression, 2 waived)" in gate(f"{command} --budgets budgets.yaml")[1]
    plan(launches=3).save(f"new/{name}.kime")
    assert gate(command)[0] == 1
    # Once merged, it fails nothing, and does not cover the same step from another base.
    plan(launches=2).save(f"new/{name}.kime")
    plan(launches=2).save(f"base/{name}.kime")
    status, out = gate(command)
    assert (status, "waivers.yaml:1 accepts nothing" in out) == (0, True)
    plan(cubin=b"later").save(f"base/{name}.kime")
    assert gate(command)[0] == 1


def test_a_renamed_plan_and_a_slower_report_can_be_waived_but_not_a_wrong_result(gate):
    plan().save("new/other.kime")
    write_report(report(case(ours=20), OTHER), "slow.json")
    write_report(report(case(ours=20), case(tokens=32, timings=(), failure="y is wrong")), "wrong.json")
    assert gate("base new --static")[0] == 2
    for sides, waived in (("base new --static", 0), ("base.json slow.json", 0), ("base.json wrong.json", 1)):
        Path("waivers.yaml").write_text("# none yet\n")
        status, out = gate(f"{sides} --waivers waivers.yaml")
        Path("waivers.yaml").write_text(waiver_lines(out))
        assert (status, gate(f"{sides} --waivers waivers.yaml")[0]) == (1, waived)


@pytest.mark.parametrize("change", ["001234567890", "123456789e12"])
def test_a_change_that_looks_like_a_number_is_read_as_it_is_written(tmp_path, change):
    (tmp_path / "w.yaml").write_text(f"- {{plan: mlp, change: {change}, reason: fine}}")
    assert read_waivers(tmp_path / "w.yaml")[0].change == change


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yes please", ": expected a list of waivers"),
        ("- mlp", ":1: a waiver: expected a mapping"),
        ("- {plan: mlp, change: 0123456789ab}", ":1: a waiver needs `reason:`"),
        ('- {plan: mlp, change: 0123456789ab, reason: ""}', ":1: reason: expected why"),
        ("- plan: mlp\n  change: '*'\n  reason: all", ":2: change: expected the 12 hexadecimal digits"),
        ("- plan: mlp\n  chnage: 0123456789ab", ":2: unknown key 'chnage'; did you mean 'change'?"),
        ("- [", ":2: invalid YAML"),
        pytest.param("#" * 300_000, ": a waivers file may hold at most 256 KiB", id="large"),
    ],
)
def test_a_bad_waiver_is_refused_with_its_place(gate, text, message):
    Path("w.yaml").write_text(text)
    status, out = gate("base base --static --waivers w.yaml")
    assert (status, f"w.yaml{message}" in out) == (2, True), out


def test_an_empty_base_passes_what_keeps_the_budgets(gate):
    Path("empty").mkdir()
    Path("budgets.yaml").write_text("max_registers: 39")
    assert gate("empty base --static")[0] == 0
    assert gate("empty base --static --budgets budgets.yaml")[0] == 1
    assert gate("missing base --static")[0] == 2


def test_a_built_plan_is_locked_if_every_launch_is_tuned(gate):
    (program,) = plan().programs
    buckets = [
        replace(each, steps=(replace(each.steps[0], tuned=each.dims["tokens"] == 1),))
        for each in program.buckets
    ]
    replace(plan(), programs=(replace(program, buckets=tuple(buckets)),)).save("part.kime")
    assert gate("base base --static --locked")[0] == gate("part.kime part.kime --static")[0] == 0
    status, out = gate("part.kime part.kime --static --locked")
    assert (status, "line y at tokens=32 on sm_90a is not tuned" in out) == (1, True)


def test_folders_pair_by_stem_and_two_files_always_pair(gate):
    replace(plan(), name="renamed").save("new/mlp.kime")
    for side in ("base", "new"):
        Path(side, "budgets.yaml").write_text("- {plan: mlp, max_launches: 1}")
    assert gate("base new --static --budgets new/budgets.yaml")[0] == 0
    assert gate("base/mlp.kime new/mlp.kime --static")[0] == 0
    plan().save("base/gone.kime")
    status, out = gate("base new --static --budgets new/budgets.yaml")
    assert (status, "VANISHED (2 vanished, 2 pass)" in out) == (1, True)


def test_subfolders_are_searched(gate):
    plan().save("new/mlp.kime")
    plan().save("base/deep/er/mlp.kime")
    plan(spill_bytes=8, cubin=b"new").save("new/deep/er/mlp.kime")
    plan().save("base/.hidden/mlp.kime")
    Path("new/deep/loop").symlink_to("..")
    for side in ("base", "new"):
        Path(side, "deep/budgets.yaml").write_text("- {plan: deep/*, max_launches: 1}")
    assert gate("base new --static --budgets new/deep/budgets.yaml --json g.json")[0] == 1
    verdicts = {check["plan"]: check["verdict"] for check in json.loads(Path("g.json").read_text())["checks"]}
    assert verdicts == {"mlp": "pass", "deep/er/mlp": "regression"}


def test_a_side_that_lies_in_the_other_is_no_part_of_it(gate):
    plan().save("mlp.kime")
    assert gate(". base --static")[1].endswith("PASS (2 pass)\n")


@pytest.mark.parametrize(
    "fault",
    [
        "missing",
        "base --max-slowdown 3",
        "base --max-processes x",
        "base --unknown",
        "base --budgets",
        "base.json",
    ],
)
def test_an_error_leaves_no_old_verdict(gate, fault):
    reports = "--static --json g.json --junit g.xml --markdown g.md"
    for _ in range(2):
        assert gate(f"{reports} base base")[0] == 0
    assert gate(f"{reports} --help")[0] == 0 and len(list(Path().glob("g.*"))) == 3
    assert gate(f"{reports} base {fault}")[0] == 2
    assert not list(Path().glob("g.*"))


def test_a_failing_gate_still_writes_its_files(gate):
    plan(spill_bytes=8, cubin=b"new").save("new.kime")
    assert gate("base/mlp.kime new.kime --static --json g.json --junit g.xml --markdown g.md")[0] == 1
    assert json.loads(Path("g.json").read_text())["checks"][0]["footprints"]["new"]["spill_bytes"] == 8
    assert ElementTree.parse("g.xml").find("testsuite").get("failures") == "2"
    assert "line y spills 8 bytes, up from 0" in Path("g.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (f"base base --max-slowdown={text}", "such as 3%")
            for text in ("3", "0.03", "-3%", "nan%", "3,5%")
        ),
        ("base", "needs BASE and NEW"),
        ("base missing", "cannot read missing"),
        ("base base.json", "two of a kind"),
        ("base empty", "holds no plan"),
        ("base both", "both mlp.kime and mlp.yaml"),
        ("base base --max-processes 5", "choose from 6, 10"),
        ("base.json base.json --static", "holds no code"),
        ("base.json base.json --json base.json", "would be overwritten"),
        ("base base --static --arch sm_80", "mlp.kime has no code for sm_80"),
        ("base base --static --arch h200x", "unknown architecture"),
        pytest.param(f"{'a' * 300} --calibrate 5", "name too long", id="long name"),
        ("base base --locked --no-lock", "exclude each other"),
        ("base.json base.json --locked", "has no lock"),
        ("base base --static -D N=1", "are for .cu and .ptx files"),
        ("base base --base HEAD", "give one path"),
        ("base base --calibrate 5", "--calibrate takes only"),
    ],
)
def test_bad_usage(gate, arguments, message):
    Path("empty").mkdir()
    plan().save("both/mlp.kime")
    Path("both/mlp.yaml").touch()
    status, out = gate(arguments)
    assert (status, message in out) == (2, True), out


def test_json_holds_raw_samples_and_junit_counts_undecided_as_an_error():
    measure = measuring(lambda comparison, _: steady(new=103.0 if comparison.dims["tokens"] == 1 else 90.0))
    judgement = judge_timed({"mlp": plan()}, {"mlp": plan()}, (), StoppingRule(0.03), measure)
    document = json.loads(outputs.as_json(judgement))
    assert (document["format"], document["verdict"], len(document["conditions"])) == (1, "undecided", 16)
    assert document["checks"][1]["samples"] == {"new": [[90.0] * 3] * 6, "base": [[100.0] * 3] * 6}
    suite = ElementTree.fromstring(outputs.as_junit(judgement)).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["2", "0", "1"]


@pytest.mark.parametrize(
    "name", [HOSTILE, "a|b", r"a\|b", "``` x", "_a_", "~~a~~", "- a", "1. a", "]]>\0\ud800\uffff"]
)
def test_names_stay_text(name):
    judgement = Judgement("static", None, (Check(name, {}, "case", Verdict.WRONG, name),), (name,))
    text = outputs.printable(name)
    assert ElementTree.fromstring(outputs.as_junit(judgement)).find(".//failure").get("message") == text
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(outputs.as_markdown(judgement))
    cells = [[child.content for child in token.children] for token in tokens if token.children]
    assert cells[-5:] == [[text], ["case"], ["wrong"], [text], [text]]


@pytest.mark.parametrize("name", ["@team", "#12", "www.example.org", "https://example.org", ":smile:"])
def test_what_a_forge_would_link_is_in_a_code_span(name):
    assert f"| ` {name} ` |" in outputs.as_markdown(
        Judgement("static", None, (Check(name, {}, "case", Verdict.PASS),))
    )
