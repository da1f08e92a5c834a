"""The published figures' groups, verdicts, tables and plot, and the sharing of a GPU."""

import threading
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kimectl.base.errors import InputError
from kimectl.bench.figures.groups import GROUPS, has_size
from kimectl.bench.figures.sharing import GpuLock
from kimectl.bench.figures.tables import summary_table
from kimectl.bench.report import write_report
from kimectl.bench.shapes import random_products
from kimectl.cli.figures import app
from tests.host.synthetic_reports import case, report, timing


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
def test_every_goal_has_cases(group):
    specs = group.specs()
    measured = [dims for spec in specs for dims in spec.buckets if has_size(dims, group.sizes)]
    assert len({spec.name for spec in specs}) == len(specs)
    for goal in group.goals:
        assert sum(has_size(dims, goal.sizes) for dims in measured) >= max(1, len(goal.sizes))


@pytest.mark.parametrize("seed", range(20))
def test_random_products_keep_to_their_ranges(seed):
    shapes = random_products(seed)
    assert shapes == random_products(seed) != random_products(seed + 1) and len(shapes) == 30
    assert all(1 <= m <= 8192 and 256 <= min(n, k) <= max(n, k) <= 32768 for m, n, k in shapes)
    assert sum(n % 64 == k % 64 == 0 for _, n, k in shapes) == 20
    assert sum(bool(n % 64 and k % 64) for _, n, k in shapes) == 10
    assert sum(bool(n % 8 and k % 8) for _, n, k in shapes) == 3


@pytest.mark.parametrize(
    "cases, row",
    [
        ([case(peer=10), case(peer=16)], ["2", "1.26", "1.00", "met"]),
        ([case(peer=10), case(peer=14)], ["2", "1.18", "1.00", "missed"]),
        ([case(peer=9.79), case(peer=20)], ["2", "1.40", "0.98", "missed"]),
        ([case(peer=20), case(peer=None)], ["1 of 2", "2.00", "2.00", "incomplete"]),
        ([case(timings=(), failure="wrong")], ["0 of 1", "", "", "incomplete"]),
    ],
)
def test_a_goal_is_met_only_by_all_of_its_cases(cases, row):
    assert summary_table({"gemm-small": report(*cases)})[1] == [
        ["gemm-small", *row[:3], "mean 1.20, worst 0.98", row[3]]
    ]


def test_goals_for_some_sizes_and_for_untuned_plans():
    int4 = report(case(tokens=1, peer=31), case(tokens=16, peer=29), case(tokens=64, peer=23))
    random = report(case(untuned=timing("untuned", 11.0)))
    rows = summary_table({"int4": int4, "random": random})[1]
    assert [(row[3], row[5]) for row in rows] == [
        ("2.90", "missed"),
        ("2.30", "met"),
        ("", "incomplete"),
        ("1.20", "met"),
        ("0.91", "missed"),
    ]


def publish(folder):
    words = ["publish", str(folder), "--page", str(folder / "page.md"), "--plot", str(folder / "plot.svg")]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_publishing_replaces_the_marked_tables_and_marks_every_loss(tmp_path):
    noted = replace(case(tokens=1, peer=9.0), notes=("torch is left out",), quantization_error=0.11)
    write_report(report(noted, case(), case(tokens=64, timings=(), failure="wrong")), tmp_path / "int4.json")
    write_report(report(case()), tmp_path / "moe.json")
    page = tmp_path / "page.md"
    page.write_text(
        "A\n<!-- figures: int4 -->\nold\n<!-- end -->\nB\n<!-- figures: summary --><!-- end -->\n"
    )
    assert "<!-- figures: moe -->" in publish(tmp_path).stderr
    text = page.read_text()
    assert text.startswith("A\n") and "\nB\n" in text and "old" not in text
    assert "| tokens=1 | 10.00 | 9.00 | **0.90** | 2 | 2.00 | 2e-03 | 0.110 |" in text
    assert "| 12.00 | 1.20 |" in text and "| moe | 1 | 1.20 | 1.20 | worst 1.20 | met |" in text
    assert "- tokens=1: torch is left out\n- tokens=64: **Failed**: wrong" in text
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall("{*}circle")) == 3
    publish(tmp_path)
    assert page.read_text() == text


def test_bad_input_is_refused(tmp_path):
    with pytest.raises(InputError, match="has no group's report"):
        publish(tmp_path)
    with pytest.raises(InputError, match="did you mean 'conv'"):
        CliRunner().invoke(app, ["measure", str(tmp_path), "covn"], catch_exceptions=False)


def test_turns_are_shared_but_never_with_one_that_is_alone():
    turns, inside, both = GpuLock(), [], threading.Barrier(2, timeout=60)

    def meet(_):
        with turns.shared():
            return both.wait()

    def visit(number):
        kind = "shared" if number % 3 else "alone"
        with getattr(turns, kind)():
            inside.append(kind)
            threading.Event().wait(0.001)
            seen = list(inside)
            inside.remove(kind)
        return seen

    with ThreadPool(6) as pool:
        assert sorted(pool.map(meet, range(2), chunksize=1)) == [0, 1]
        assert all(seen == ["alone"] or "alone" not in seen for seen in pool.map(visit, range(200)))
