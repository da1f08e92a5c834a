import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.base.text import figure
from kimectl.bench.export import write_csv
from kimectl.bench.report import Case, Timing, read_report, write_report
from kimectl.cli.tables import print_report
from kimectl.measure.statistics import median_interval
from tests.host.synthetic_reports import HOSTILE, case, golden, report

GOLDEN = Path(__file__).parent.parent / "golden/synthetic-report.json"


def holds(new, old):
    """Whether `new` has every field and value of `old`."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_the_golden_file_is_read_whole_and_written_with_nothing_lost(tmp_path):
    assert read_report(GOLDEN) == golden()
    write_report(golden(), tmp_path / "report.json")
    assert holds(json.loads((tmp_path / "report.json").read_text()), json.loads(GOLDEN.read_text()))


def test_derived_fields():
    timed, wrong = json.loads(GOLDEN.read_text())["cases"]
    assert [timed[name] for name in ("tflops", "terabytes_per_second", "roofline_share", "ratio")] == (
        pytest.approx([32, 2, 0.8, 2])
    )
    assert timed["timings"][0]["median_us"] == 10
    assert timed["timings"][0]["interval_us"] == [9.97, 10.03]
    assert wrong["ratio"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_by_another_shell_reads_the_same(tmp_path, encoding):
    (tmp_path / "report.json").write_text(GOLDEN.read_text(), encoding=encoding, newline="\r\n")
    assert read_report(tmp_path / "report.json") == golden()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format 2"),
        ('"format": 1,', "", "not a bench report"),
        ('"cases": [', '"cases": [[', "not a bench report"),
        ("9.96", "NaN", "positive times"),
        ("9.96", "0", "positive times"),
        ("9.96", '"fast"', r"cases\[0\].timings\[0\].samples"),
        ('"tflops": 500.0', '"tflops": 0', "ceilings"),
        ('"flops": 320000000', '"flops": -1', "out of range"),
        ('"y is wrong"', '""', "neither a failure"),
    ],
)
def test_a_damaged_report_is_refused(tmp_path, old, new, cause):
    (tmp_path / "bad.json").write_text(GOLDEN.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=f"bad.json.*{cause}"):
        read_report(tmp_path / "bad.json")


@pytest.mark.parametrize("count", [6, 9, 30])
def test_the_median_interval_covers_the_median_of_skewed_noise(count):
    draws = np.random.default_rng(count).lognormal(size=(2000, count)).tolist()
    assert 0.94 < np.mean([low <= 1 <= high for low, high in map(median_interval, draws)]) < 0.98


def test_few_samples_give_their_range():
    assert median_interval([5.0]) == (5.0, 5.0)
    assert median_interval([3.0, 1.0, 2.0]) == (1.0, 3.0)


def test_figures():
    values = (0, 0.01234, 1.234, 12.345, 177.26, 12345.6)
    assert list(map(figure, values)) == ["0.0", "0.0123", "1.23", "12.35", "177.3", "12346"]


def test_the_table_shows_every_measure_and_the_failures(capsys):
    print_report(golden())
    out = capsys.readouterr().out
    row = "tokens=16 10.00 9.97–10.03 15.00 4.00 32.00 2.00 80% 2.0e-03 (products only) 12.00 20.00 2.00"
    assert row in " ".join(out.split())
    assert "FAILED made-up tokens=32: y is wrong" in out


def test_the_summary_counts_whole_plans_only(capsys):
    print_report(report(case(peer=40.0), case(tokens=1, peer=2.5), case(peer=1.0, line="h"), case(peer=None)))
    out = capsys.readouterr().out
    assert "geometric mean 1.00, worst 0.25 at made-up tokens=1\n" in out
    assert "latency" not in out


def test_a_name_cannot_drive_the_terminal(capsys):
    print_report(report(case(HOSTILE), replace(golden().cases[1], plan=HOSTILE), gpu=HOSTILE))
    out = capsys.readouterr().out
    assert "\x1b" not in out
    assert out.count("[a](b)") == 4


def read_csv(tmp_path, written):
    write_csv(written, tmp_path / "report.csv")
    with (tmp_path / "report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_csv_has_a_row_for_each_side_and_each_failure(tmp_path):
    rows = read_csv(tmp_path, golden())
    assert [(row["side"], row["median_us"], row["ratio"], row["failure"]) for row in rows] == [
        ("kimectl", "10", "2", ""),
        ("cuBLASLt", "12", "", ""),
        ("torch", "20", "", ""),
        ("", "", "", "y is wrong"),
    ]


@pytest.mark.parametrize("name", [HOSTILE, "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_csv_holds_no_formula(tmp_path, name):
    (row,) = read_csv(tmp_path, report(case(name, peer=None, line=name, choices=(name,)), gpu=name))
    assert all(row[column][0] in "'\\" for column in ("plan", "line", "choices", "gpu"))


def test_a_narrow_terminal_gets_several_tables_and_no_folded_number(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_report(golden())
    out = capsys.readouterr().out
    assert "continued" in out
    assert all(text in out for text in ("9.97–10.03", "2.0e-03", "(products only) 12.00", "2.00"))


def test_a_peer_that_does_part_of_the_work_sets_the_ratio_only_when_alone():
    ours, part = Timing("kimectl", (10.0,), 0), Timing("cuBLASLt", (8.0,), 0, note="products only")
    case = Case("block", {}, 1, 1, (), 0, (ours, part, Timing("torch", (15.0,), 0)))
    assert (case.ratio, replace(case, timings=(ours, part)).ratio) == (1.5, 0.8)


def test_a_plan_that_calls_cublaslt_has_no_ratio(capsys):
    borrowed = case(choices=("norm", "cublaslt rank=0"), peer=90.0)
    print_report(report(borrowed, case()))
    out = capsys.readouterr().out
    assert borrowed.ratio is None and "uses cuBLASLt" in out and "geometric mean 1.20" in out
