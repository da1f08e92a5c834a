"""The published figures' groups, tables and plot, and the sharing of a GPU."""

import re
import threading
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from kimectl.base.errors import InputError
from kimectl.bench.peers.cublaslt_products import NamedProduct, bare_products, spec_of, whole_call
from kimectl.bench.peers.patterns import needs_torch
from kimectl.bench.report import CUBLASLT, OURS, read_report, write_report
from kimectl.tune.turns import GpuLock
from tests.host.synthetic_reports import case, report, timing
from tests.perf.figures import app
from tests.perf.groups import GROUPS, has_size, random_products
from tests.perf.tables import summary_table
from tests.perf.worker import UNSCALED, UNTUNED, separate_untuned


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
def test_every_row_of_the_summary_has_cases(group):
    specs = group.specs()
    measured = [dims for spec in specs for dims in spec.buckets if has_size(dims, group.sizes)]
    assert len({spec.name for spec in specs}) == len(specs)
    for tokens in group.token_rows or ((),):
        assert sum(has_size(dims, tokens) for dims in measured) >= max(1, len(tokens))


@pytest.mark.parametrize("seed", range(20))
def test_random_products_keep_to_their_ranges(seed):
    shapes = random_products(seed)
    assert shapes == random_products(seed) != random_products(seed + 1) and len(shapes) == 30
    assert all(1 <= m <= 8192 and 256 <= min(n, k) <= max(n, k) <= 32768 for m, n, k in shapes)
    assert sum(n % 64 == k % 64 == 0 for _, n, k in shapes) == 20
    assert sum(bool(n % 64 and k % 64) for _, n, k in shapes) == 10
    assert sum(bool(n % 8 and k % 8) for _, n, k in shapes) == 3


def both_ways(peer, peer_apart):
    return case(timings=(timing(OURS, 10.0, apart=(10.0,)), timing(CUBLASLT, peer, apart=(peer_apart,))))


@pytest.mark.parametrize(
    "cases, row",
    [
        ([both_ways(10, 9), both_ways(16, 4)], ["2", "1.26", "1.00", "0.60", "0.40"]),
        ([both_ways(10, 9), case(peer=14)], ["2", "1.18", "1.00", "", ""]),
        ([case(peer=20), case(peer=None)], ["1 of 2", "2.00", "2.00", "", ""]),
        ([case(timings=(), failure="wrong")], ["0 of 1", "", "", "", ""]),
    ],
)
def test_the_summary_says_how_many_cases_it_is_of(cases, row):
    assert summary_table({"gemm-small": report(*cases)})[1] == [["gemm-small", *row]]


def test_the_summary_has_rows_by_tokens_and_for_untuned_plans():
    int4 = report(case(tokens=1, peer=31), case(tokens=16, peer=29), case(tokens=64, peer=23))
    random = report(replace(both_ways(12, 11), untuned=timing(UNTUNED, 11.0, apart=(12.5,))))
    assert [(row[0], row[3], row[5]) for row in summary_table({"int4": int4, "random": random})[1]] == [
        ("int4, 1 and 16 tokens", "2.90", ""),
        ("int4, 64 tokens", "2.30", ""),
        ("int4, 1024 tokens", "", ""),
        ("random", "1.20", "1.10"),
        ("random, untuned speed over tuned", "0.91", "0.80"),
    ]


def test_an_untuned_plan_is_no_peer_and_is_stored_whole(tmp_path):
    untuned = timing(UNTUNED, 11.0)
    separated = separate_untuned(case(timings=(timing(OURS, 10.0), untuned, timing(CUBLASLT, 12.0))))
    assert separated == case(untuned=untuned)
    write_report(report(separated), tmp_path / "random.json")
    assert read_report(tmp_path / "random.json").cases == (separated,)
    assert "untuned" in separate_untuned(case()).failure


def test_the_unscaled_peer_is_one_plain_call_of_the_library():
    specs = [spec for group in GROUPS.values() if UNSCALED in group.peers for spec in group.specs()]
    assert specs
    for spec in specs:
        for dims in spec.buckets:
            (product,) = bare_products(spec, dims)
            assert whole_call(spec_of(product), {}) == NamedProduct(product)
            assert not needs_torch(spec_of(product))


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
    assert "| 12.00 | 1.20 |" in text and "| moe | 1 | 1.20 | 1.20 |  |  |" in text
    assert "- tokens=1: torch is left out\n- tokens=64: **Failed**: wrong" in text
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall("{*}circle")) == 3
    publish(tmp_path)
    assert page.read_text() == text


def test_resuming_skips_only_the_groups_that_finished_with_no_failure(tmp_path):
    write_report(report(case()), tmp_path / "moe.json")
    write_report(report(case(timings=(), failure="wrong")), tmp_path / "conv.json")

    def measure(*words):
        words = ["measure", str(tmp_path), "--device", "nonsense", *words]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    assert re.search(r"moe\W+1\W+1.20", measure("--resume", "moe").stdout)
    for words in (["moe"], ["--resume", "moe", "conv"], ["--resume", "moe", "int8"]):
        with pytest.raises(InputError, match="nonsense"):  # it went on to look for the GPU
            measure(*words)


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
