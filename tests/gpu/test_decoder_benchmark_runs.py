"""The decoders' benchmark, on its tiny model."""

from kimectl.base.processes import Worker
from kimectl.build.builder import Builder
from tests.perf.decoders import CASES, MODELS, build_plan
from tests.perf.decoding import Sides


def test_a_race_and_the_memory(tmp_path):
    with Builder(print) as builder:
        build_plan("tiny-batch", tmp_path, builder).save(plan := tmp_path / "tiny.kime")
    with Worker(Sides, MODELS["tiny"], "cuda") as worker:
        for case in (CASES["tiny-batch"], CASES["tiny-prefill"]):
            result = worker.call(100, Sides.race, case, plan, ["eager"], 1, False)
            assert result["ratio"] > 0 and result["error over eager's"] < 1.25
        assert worker.call(100, Sides.memory, CASES["tiny-memory"], plan)["MB of it in plan.memory"] > 0
