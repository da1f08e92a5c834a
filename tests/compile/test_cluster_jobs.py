"""What a cluster's jobs carry, and which workers get them."""

import pickle
import shutil
from dataclasses import replace

import pytest
import yaml

from kimectl import InputError, MachineError
from kimectl.base.targets import TARGETS
from kimectl.build.cluster.executor import check_lock
from kimectl.build.cluster.jobs import RemoteCompile, RemoteTuning
from kimectl.build.cluster.source_bundle import pack
from kimectl.build.cluster.workers import WorkerInfo, check_gpus, check_versions, choose_models, versions
from kimectl.planner.lock import Lock
from kimectl.runtime.core.device import Gpu
from kimectl.spec.load import load_spec
from kimectl.tune.tuner import context_for
from tests.selections import selected

SPEC = {
    "dims": {"rows": [4, 64]},
    "inputs": {"x": ["rows", 64]},
    "weights": {"gamma": [64]},
    "ops": {"y": "rms_norm(x, gamma)"},
}
SOURCE = """#include "factor.cuh"
__global__ void twice(float* out, const float* x) {
  out[blockIdx.x * THREADS + threadIdx.x] = FACTOR * x[blockIdx.x * THREADS + threadIdx.x];
}
"""
TWICE = {
    "source": "twice.cu",
    "function": "twice",
    "inputs": ["x"],
    "output": ["rows", 64],
    "arguments": ["out", "x"],
    "tune": {"THREADS": [32, 64]},
    "grid": ["rows * 64 // THREADS"],
    "block": "THREADS",
    "reference": "2 * x",
}
A100, H100, H200 = (
    Gpu(0, name, capability, 100, 1 << 36, "0000:01:00.0")
    for name, capability in (("A100", (8, 0)), ("H100", (9, 0)), ("H200", (9, 0)))
)
SM_80, SM_90A = TARGETS["sm_80"], TARGETS["sm_90a"]


@pytest.fixture
def user_spec(tmp_path):
    """Its kernel's headers are beside it, above it, and behind a link."""
    root = tmp_path / "project"
    for folder in ("kernel", "elsewhere"):
        (root / folder).mkdir(parents=True)
    (root / "kernel/linked").symlink_to("../elsewhere")
    lines = {"ops": {"t": "twice(x)", "y": "rms_norm(t, gamma)"}, "kernels": {"twice": TWICE}}
    for name, text in {
        "kernel/twice.yaml": yaml.safe_dump({"dtype": "f32"} | SPEC | lines, sort_keys=False),
        "kernel/twice.cu": SOURCE,
        "kernel/factor.cuh": '#include "../one.cuh"\n#include "linked/sum.cuh"\n',
        "one.cuh": "#define ONE 1\n",
        "elsewhere/sum.cuh": '#include "other.cuh"\n#define FACTOR (ONE + OTHER)\n',
        "elsewhere/other.cuh": "#define OTHER 1\n",
    }.items():
        (root / name).write_text(text)
    return root / "kernel/twice.yaml"


def draft_of(path):
    return selected(load_spec(path), target=SM_90A)


def compiling(selection):
    site = selection.sites[0]
    recipe = selection.choices[site].kernel(site.task, selection.target)
    return RemoteCompile(pack(recipe.job), [(recipe, site.dims)])


def test_jobs_need_none_of_the_senders_files(user_spec, tmp_path):
    selection = draft_of(user_spec)
    sites = selection.chains[1]
    selection.tuned.add(sites[1])
    candidates = selection.build((sites[0], choice) for choice in selection.ranked(sites[0]))
    settings = [replace(context_for(selection, site), spec=None) for site in sites]
    sent = pickle.dumps((compiling(selection), RemoteTuning.of(selection, sites)))
    shutil.rmtree(tmp_path / "project")

    compile_job, tuning_job = pickle.loads(sent)
    assert compile_job() == [selection.built[selection.sites[0]]]
    far, wanted = tuning_job.restore(str(tmp_path / "worker"))
    assert wanted == sites and far.tuned == {sites[1]}
    assert far.build((wanted[0], choice) for choice in far.ranked(wanted[0])) == candidates
    assert [replace(context_for(far, site), spec=None) for site in wanted] == settings


def test_a_header_that_cannot_travel_is_an_error(user_spec, tmp_path):
    header, outside = user_spec.parent / "factor.cuh", tmp_path / "outside.cuh"
    outside.write_text("#define FACTOR 2\n")
    header.write_text(f'#define NAME "{outside}"\n#include NAME\n')
    with pytest.raises(InputError, match=r"factor\.cuh: a macro names an #include"):
        compiling(draft_of(user_spec))
    header.write_text(f'#include "{outside}"\n')
    job = compiling(draft_of(user_spec))
    outside.write_text("#define FACTOR 3\n")
    with pytest.raises(MachineError, match=r"twice\.cu would read other headers"):
        job()


def test_each_target_is_tuned_on_one_model():
    assert choose_models([H100, A100, H100], [], []) == {SM_80: "A100", SM_90A: "H100"}
    assert choose_models([H100, A100, H200], [SM_80], []) == {SM_80: "A100"}
    assert choose_models([H100, A100, H200], [SM_80, SM_90A], ["H200"]) == {SM_90A: "H200"}
    with pytest.raises(InputError, match="choose with --gpu 'H100' or --gpu 'H200'"):
        choose_models([H200, H100], [], [])
    with pytest.raises(MachineError, match="has the GPU 'B200'"):
        choose_models([H100], [], ["B200"])
    with pytest.raises(MachineError, match="needs --arch sm_90a"):
        choose_models([H100], [SM_80], [])


def test_a_lock_does_not_mix_models(write_spec, tmp_path):
    selection, lock = draft_of(write_spec(**SPEC)), tmp_path / "spec.lock"
    Lock(lock, must_exist=False).record(selection, selection.sites[0], "H100")
    check_lock(lock, SM_90A, "H100")
    check_lock(lock, SM_80, "A100")
    with pytest.raises(InputError, match="choices from the H100, and the cluster would tune on the H200"):
        check_lock(lock, SM_90A, "H200")


def test_a_gpu_has_one_job_at_a_time():
    check_gpus([WorkerInfo("a", "one", 1, H100), WorkerInfo("b", "two", 1, H100), WorkerInfo("c", "one", 0)])
    with pytest.raises(MachineError, match="a and b share a GPU"):
        check_gpus([WorkerInfo("a", "one", 1, H100), WorkerInfo("b", "one", 1, H100)])
    with pytest.raises(MachineError, match="a declares GPU=8"):
        check_gpus([WorkerInfo("a", "one", 8, H100)])


def test_another_nvrtc_is_refused_by_name():
    with pytest.raises(MachineError, match=r"the worker far has NVRTC 12\.9\.1, and this machine has 13"):
        check_versions("far", versions() | {"NVRTC": "12.9.1"})
