"""Kernels with their markers off and on, and their lines for `--ncu`."""

import re
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

import kimectl
from kimectl.base.errors import CompileError, InputError
from kimectl.base.files import KERNELS, PLANS
from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.bench.runner import BenchJob
from kimectl.nvrtc.build import compile_many
from kimectl.plan.file import read_plan
from kimectl.plan.launch import argument_bytes
from kimectl.profile.stalls import Sampled, by_compiling
from kimectl.profile.timeline.marking import Kind, Marker, read_markers, with_markers
from kimectl.profile.timeline.recorder import chain_of
from kimectl.sass.cubin import read_entries
from kimectl.sass.plans import PlanKernels
from kimectl.sass.sources import instructions
from tests.family_cases import assignments
from tests.marked_kernels import NAME, SOURCE, marked_spec

PHASES = ("first fill", "main loop", "epilogue")
PRODUCT = ("consumer", "producer of x", "producer of w", *PHASES)
MARKERS = {
    **dict.fromkeys(("tile", "stream", "decode", "tile_norm"), PRODUCT),
    **dict.fromkeys(("gemv", "split_attention"), ("first loads", *PHASES)),
    "attention": ("consumer", "producer", *PHASES),
}


@cache
def family_jobs():
    return {
        family: choice.kernel(site.task, DEFAULT_TARGET).job
        for family, (_, _, site, choice) in assignments(DEFAULT_TARGET).items()
        if family not in ("user", "cublaslt")
    }


def without_markers(text):
    """As if none had ever been written."""
    text = re.sub(r"TIMELINE_(?:WAIT\(|SPAN\(\"[^\"]*\", )(.*?)\);$", r"\1;", text, flags=re.S | re.M)
    text = re.sub(
        r"^.*(TIMELINE_(ROLE|PHASE)\(|\.mark_first_fill\(|kimectl/timeline\.cuh).*\n", "", text, flags=re.M
    )
    assert "TIMELINE_" not in text
    return text


def test_markers_that_are_off_change_no_byte_of_a_cubin(tmp_path):
    bare = shutil.copytree(KERNELS, tmp_path / "bare", ignore=shutil.ignore_patterns("kimectl"))
    for header in bare.rglob("*.cuh"):
        header.write_text(without_markers(header.read_text()))
    jobs = [family_jobs()[family] for family in (*MARKERS, "pointwise")]
    others = [replace(job, source=replace(job.source, folder=bare)) for job in jobs]
    others = [replace(job, options=replace(job.options, include_dirs=(bare,))) for job in others]
    assert [each.cubin for each in compile_many(jobs)] == [each.cubin for each in compile_many(others)]
    # Those were the bare headers: the macro finds no marker in them.
    (probe,) = compile_many([replace(others[0], options=with_markers(others[0]).options)])
    assert not read_markers(probe.ptx)


def test_every_family_records_and_none_spills_for_it():
    jobs = family_jobs()
    plain, marked = compile_many(jobs.values()), compile_many(map(with_markers, jobs.values()))
    for family, before, after in zip(jobs, plain, marked, strict=True):
        names = {marker.name for marker in read_markers(after.ptx).values()}
        assert names >= {"previous launch", *MARKERS.get(family, ())}, family
        assert after.ptx.count("%globaltimer") >= 2 and "%clock" not in before.ptx, family
        assert after.function().spill_bytes <= before.function().spill_bytes, family
        assert not after.serialises_wgmma, family


def chain(plan, folder, **dims):
    return chain_of(BenchJob(plan, dims), plan.programs[0], folder, 132)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_each_launch_of_a_saved_plan_gets_its_own_memory(write_spec, tmp_path, arch):
    document = {"dims": {"m": [300]}, "inputs": {"x": ["m", 64]}, "weights": {"w": [64, 64]}}
    ops = {"h": "linear(x, w)", "g": "linear(h, w)", "y": "linear(g, w)"}
    spec = write_spec(**document, ops=ops, outputs=["y"], device_sizes=True)
    kimectl.compile(spec, arch=arch).save(tmp_path / "a.kime")
    found = chain(read_plan(tmp_path / "a.kime"), tmp_path, m=5)
    launches = found.launches(found.grids, {place: 4096 * place for place in found.grids})
    program = found.program_of(launches)
    assert [step.launch for step in program.call_steps(program.buckets[0])] == launches
    assert [launch.arguments[-4].size for launch in launches] == [0, 4096, 8192, 12288, 16384]
    assert launches[2].kernel == launches[3].kernel and launches[3].overlap == TARGETS[arch].overlaps_launches
    # The first mover runs at the call's sizes, and all else at the bucket's.
    assert (found.grids[0].blocks, found.grids[4].blocks) == (1, 10)
    for launch in launches:
        kernel = next(each for each in program.kernels if each.name == launch.kernel)
        (entry,) = read_entries(kernel.cubin, kernel.name)
        assert (entry.symbol, entry.parameter_bytes) == (
            kernel.function,
            (*map(argument_bytes, launch.arguments),),
        )


def test_a_plan_of_other_code_is_refused(compile_spec, tmp_path):
    plan, other = (compile_spec(inputs={"x": [64]}, ops={"y": line}) for line in ("x * 2", "exp(x)"))
    (program,), cubin = plan.programs, other.programs[0].kernels[0].cubin
    stale = replace(plan, programs=(replace(program, kernels=(replace(program.kernels[0], cubin=cubin),)),))
    with pytest.raises(InputError, match=r"no longer gives the plan's code.*profile its spec"):
        chain(stale, tmp_path)


HOST = "#include <iostream>\nint main() { std::cout << 1; }\n"


@pytest.mark.parametrize("host", ["", HOST])
def test_a_users_markers_keep_their_names(tmp_path, host):
    found = chain(kimectl.compile(marked_spec(tmp_path, SOURCE + host)), tmp_path)
    assert not found.notes and [(each.blocks, each.warps) for each in found.grids.values()] == [(16, 2)] * 2
    kinds = {"late": Kind.ROLE, "early": Kind.ROLE, "work": Kind.PHASE, NAME: Kind.SPAN}
    wanted = {Marker(kind, name) for name, kind in (*kinds.items(), (NAME, Kind.RESUME))}
    assert set(found.marked[0].markers.values()) == wanted


@pytest.mark.parametrize(
    "old, new, message",
    [
        (" TIMELINE_PARAMETER", "", "needs TIMELINE_PARAMETER after its last parameter"),
        ("TIMELINE_START();", "", r"TIMELINE_START\(\) as its first statement"),
        ("__forceinline__", "__noinline__", "must be inlined"),
        ('"work"', f'"{"long" * 13}"', "name has 1 to 48 bytes"),
    ],
)
def test_misused_markers_are_explained(tmp_path, old, new, message):
    plan = kimectl.compile(marked_spec(tmp_path, SOURCE.replace(old, new)))
    with pytest.raises(CompileError, match=rf"(?s)marked\.cu.*{message}"):
        chain(plan, tmp_path)


@pytest.mark.parametrize(
    "name, cause", [("custom-rms-norm", "it has no TIMELINE_PARAMETER"), ("custom-scaled-add", "it is PTX")]
)
def test_a_plan_in_which_nothing_records_is_refused(name, cause):
    plan = kimectl.compile(PLANS / f"{name}.yaml")
    with pytest.raises(InputError, match=f"no launch that can record.*is not recorded: {cause}"):
        chain(plan, PLANS, **plan.programs[0].buckets[0].dims)


def test_what_the_markers_cost_a_kernel_is_noted(tmp_path):
    plan = kimectl.compile(marked_spec(tmp_path))
    marked, plain = chain(plan, tmp_path).marked[0], plan.programs[0].kernels[0]
    heavy = replace(marked, kernel=replace(marked.kernel, registers=255, spill_bytes=8))
    assert (
        heavy.harm(plain, "sm_90a", 256, 1)
        == "spills 8 more bytes and fits 1 blocks on a multiprocessor, not 8"
    )
    assert heavy.harm(plain, "sm_90a", 64, 1) == "spills 8 more bytes"


def test_a_library_call_is_left_out_with_a_note(compile_spec, tmp_path):
    inputs = {"x": [64, 64], "w": [64, 64]}
    found = chain(compile_spec(inputs=inputs, ops={"h": "x @ w", "y": "softmax(h)"}, cublaslt=True), tmp_path)
    assert list(found.grids) == [1] and found.notes == (
        "line 'h' is not recorded: its code is the library's",
    )


def test_a_stall_at_a_barrier_is_laid_to_the_line_that_waits(compile_spec, tmp_path):
    plan = compile_spec(inputs={"x": [512, 512]}, weights={"w": [512, 512]}, ops={"y": "linear(x, w)"})
    kernel = PlanKernels(plan, tmp_path, {}, pytest.fail).pick("y")
    locate = by_compiling(kernel, pytest.fail)
    waits = [each for each in instructions(kernel) if "TRYWAIT" in each.text]
    lines = dict(locate(Sampled(0, each.text, Counter()), each.offset) for each in waits)
    found = {place.partition(":")[0] for place, source in lines.items() if ".wait(" in source}
    assert found == {"mainloop.cuh", "loader.cuh"} and all(" < " in place for place in lines)
