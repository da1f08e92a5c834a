import csv
import json

from kimectl.bench.report import CUBLASLT, OURS, read_report
from tests.gpu.doubling import doubling_spec

BLOCK = """
name: block
dtype: bf16
dims: {tokens: [16]}
inputs: {x: [tokens, 256]}
weights: {w: [512, 256], v: [256, 512]}
ops:
  h: relu(linear(x, w))
  y: linear(h, v) + x
"""


def test_a_spec_is_timed_whole_and_by_line_beside_cublaslt(cli, write_spec, tmp_path, gpu):
    done = cli(
        "bench", write_spec(BLOCK), "--lines", "--json", "r.json", "--csv", "r.csv", "--html", "r.html"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = read_report(tmp_path / "r.json")
    whole, *lines = report.cases
    assert report.environment.gpu == gpu.name and CUBLASLT in report.environment.versions
    assert [(each.side, each.note) for each in whole.timings] == [(OURS, ""), (CUBLASLT, "products only")]
    assert [(case.line, len(case.timings)) for case in lines] == [("h", 1), ("y", 1)]
    assert len(whole.code) == 64 and not any(case.code for case in lines)
    assert whole.flops == sum(case.flops for case in lines) == 2 * 2 * 16 * 256 * 512
    for ours in (case.timings[0] for case in report.cases):
        assert len(ours.samples) == report.method.rounds and min(ours.latency) > 0 and ours.error < 0.02
    assert all(len(each.apart) == report.method.rounds for each in whole.timings)
    assert whole.ratio_apart and "ratio apart" in done.stdout and "ratio back to back" in done.stdout
    with (tmp_path / "r.csv").open() as file:
        assert [row["side"] for row in csv.DictReader(file)] == [OURS, CUBLASLT, OURS, OURS]
    assert "block tokens=16 / y" in done.stdout and "block" in (tmp_path / "r.html").read_text()


def test_torch_is_a_peer_with_a_warm_cache(cli, write_spec, tmp_path):
    done = cli("bench", write_spec(BLOCK), "--against", "none,torch", "--cache", "warm", "--json", "r.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = read_report(tmp_path / "r.json")
    assert report.method.cache == "warm"
    assert [timing.side for timing in report.cases[0].timings] == [OURS, "torch"]
    assert report.cases[0].ratio_apart


def test_a_wrong_kernel_is_not_timed_and_the_next_case_is_with_its_energy(cli, tmp_path):
    specs = [doubling_spec(tmp_path, body) for body in ("wrong", "right")]
    done = cli("bench", *specs, "--against", "none", "--energy", "--json", "r.json")
    assert done.returncode == 1 and "'y' is wrong" in done.stderr, done.stdout + done.stderr
    wrong, right = json.loads((tmp_path / "r.json").read_text())["cases"]
    assert "'y' is wrong" in wrong["failure"] and wrong["timings"] == []
    (ours,) = right["timings"]
    assert "NVML gave no energy" in done.stderr if ours["joules"] is None else ours["joules"] > 0
