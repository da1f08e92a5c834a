"""Timelines as the kernels record them. The cases share a process, and no test judges a speed."""

import itertools
import json

import pytest

import kimectl
from kimectl.base.errors import CheckError
from kimectl.base.files import KERNELS
from kimectl.base.processes import Worker
from kimectl.bench.runner import BenchJob, BenchWorker
from kimectl.measure.method import Method
from kimectl.profile.timeline.layout import MOST_MARKS
from kimectl.profile.timeline.model import LOST, PREVIOUS_LAUNCH
from kimectl.profile.timeline.recorder import chain_of, record
from tests.documents import typed
from tests.marked_kernels import NAME, SOURCE, marked_spec
from tests.paged_specs import DECODER, document

CHAIN = """
name: chain
dtype: bf16
inputs: {x: [512, 1024]}
weights: {w: [1024, 1024]}
ops: {g: "linear(x, w)", h: "linear(g, w)", y: softmax(h)}
outputs: [y]
"""
WORK = {"set-up", PREVIOUS_LAUNCH, "first fill", "main loop", "epilogue"}


@pytest.fixture(scope="module")
def worker(gpu):
    with Worker(BenchWorker, f"cuda:{gpu.ordinal}") as process:
        yield process


@pytest.fixture
def timeline_of(worker, gpu, tmp_path):
    def run(plan, apart=False):
        job = BenchJob(plan, plan.programs[0].buckets[-1].dims, method=Method("warm", rounds=2, sample_ms=1))
        chain = chain_of(job, plan.programs[0], tmp_path, gpu.multiprocessors)
        timeline = worker.call(60, record, job, chain, apart)
        assert len(timeline.launches) == 2 * len(chain.steps)
        for tracks in timeline.tracks:
            assert 0 <= tracks.blocks["multiprocessor"].min() <= tracks.blocks["multiprocessor"].max() < 256
            assert (tracks.slices["start"] <= tracks.slices["end"]).all()
        return timeline

    return run


def phases(launch, role):
    return {each.phase: each for each in launch.phases if each.role == role}


def assert_whole_and_in_order(timeline):
    slack = 3 * timeline.resolution_ns / 1e3
    for before, launch in zip((None, *timeline.launches), timeline.launches, strict=False):
        assert (launch.recorded_blocks, launch.dropped_records) == (launch.blocks, 0), launch
        begins = launch.start_us if launch.ready_us is None else launch.ready_us
        assert launch.start_us <= begins <= launch.end_us
        assert not before or before.end_us <= begins + slack, (before, launch)


@pytest.mark.parametrize(
    "line, inputs, weights, producer",
    [
        ("linear(x, w)", {"x": [4096, 512]}, {"w": [4096, 512]}, "producer of x"),
        ("linear(x, w)", {"x": [16, 8192]}, {"w": [256, 8192]}, "producer of w"),
        (
            "linear(x, w)",
            {"x": [16, 1024]},
            {"w": typed("bf16", 512, 1024, quantize="int4")},
            "producer of w",
        ),
        ("attention(q, q, q, causal=True)", {"q": [4, 1024, 8, 128]}, None, "producer"),
    ],
    ids=["persistent", "split", "int4", "attention"],
)
def test_hoppers_kernels_have_roles_and_phases(timeline_of, compile_spec, line, inputs, weights, producer):
    timeline = timeline_of(compile_spec(inputs=inputs, weights=weights, ops={"y": line}))
    assert_whole_and_in_order(timeline)
    launch = timeline.launches[-1]
    consumer = phases(launch, "consumer")
    assert consumer.keys() >= WORK and "main loop" in phases(launch, producer)
    assert (
        consumer["first fill"].begins_us <= consumer["main loop"].begins_us < consumer["epilogue"].begins_us
    )
    assert 0 < consumer["main loop"].waiting_us < consumer["main loop"].median_us


def test_a_decoders_step_is_recorded_from_mover_to_mover(timeline_of, compile_spec):
    plan = compile_spec(**document(DECODER, tokens=[4], sequences=[4], layers=2))
    timeline = timeline_of(plan)
    assert_whole_and_in_order(timeline)
    assert (timeline.launches[0].line, timeline.launches[-1].line) == ("(inputs)", "(outputs)")
    own = [each for each in timeline.launches if each.kernel.startswith(("gemv", "split_attention"))]
    assert own and all(phases(launch, "").keys() >= WORK for launch in own)


def test_calls_apart_do_not_overlap(timeline_of, compile_spec):
    first, second = timeline_of(compile_spec(inputs={"x": [4096]}, ops={"y": "2 * x"}), apart=True).launches
    assert first.end_us < second.start_us


def test_a_users_kernel_records_its_markers(timeline_of, tmp_path):
    timeline = timeline_of(kimectl.compile(marked_spec(tmp_path)))
    assert_whole_and_in_order(timeline)
    early, late = (phases(timeline.launches[-1], role) for role in ("early", "late"))
    assert (list(early), list(late)) == (["set-up", "work"], ["set-up", "work", NAME])
    assert early["work"].warps == late[NAME].warps == 16 and early["work"].waiting_us > 0


def test_records_past_the_limit_are_dropped_and_counted(timeline_of, tmp_path):
    timeline = timeline_of(kimectl.compile(marked_spec(tmp_path, rounds=MOST_MARKS + 9)))
    assert {each.dropped_records for each in timeline.launches} == {16 * (10 + 12)}
    assert LOST in phases(timeline.launches[0], "early") and "dropped 352 records" in timeline.notes[0]


def test_a_kernel_that_is_wrong_only_with_markers_is_not_reported(timeline_of, tmp_path):
    source = SOURCE.replace("  out[index] =", "#ifdef KIMECTL_TIMELINE\n  return;\n#endif\n  out[index] =")
    with pytest.raises(CheckError, match="line 'h'"):
        timeline_of(kimectl.compile(marked_spec(tmp_path, source)))


def profiled(cli, tmp_path, *words):
    done = cli("profile", *words, "--json", "p.json")
    if done.returncode == 4 and "ERR_NVGPUCTRPERM" in done.stderr:
        pytest.skip("the driver does not permit reading counters")
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout, done.stderr)
    return json.loads((tmp_path / "p.json").read_text())["cases"]


@pytest.mark.alone
def test_the_command_writes_a_trace_a_picture_and_the_lines_that_stall(cli, write_spec, tmp_path):
    files = "--trace", "t.json", "--html", "p.html"
    (case,) = profiled(cli, tmp_path, write_spec(CHAIN), "--timeline", "--ncu", *files)
    assert case["timeline"]["plain_us"] > 0 and case["timeline"]["recorded_us"] > 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    launches = sorted((each for each in events if each.get("cat") == "launch"), key=lambda each: each["ts"])
    assert [each["name"] for each in launches] == ["g", "h", "y"] * 2
    assert any(a["ts"] + a["dur"] > b["ts"] for a, b in itertools.pairwise(launches))
    assert (tmp_path / "p.html").read_text().count('class="chart timeline"') == 2
    for launch in case["launches"]:
        assert launch["counters"]["gpu__time_duration.sum"] > 0
        assert any(".cuh:" in each["place"] and each["source"] for each in launch["stalls"]), launch


@pytest.mark.alone
def test_ncu_finds_tritons_lines(cli, tmp_path):
    case, *_ = profiled(
        cli, tmp_path, f"{KERNELS}/examples/triton_norm.py:rms_norm", "--set=rows=4096", "--ncu"
    )
    # Triton's cache names the first file that held this code, which may be another test's copy.
    stalls = case["launches"][0]["stalls"]
    assert any("norm.py:" in each["place"] and "tl.load" in each["source"] for each in stalls), case
