"""Users' kernels with several outputs, updates in place, scratch, maps, types and Python references."""

from dataclasses import replace

import numpy as np
import pytest
import yaml

import kimectl
from kimectl.base.files import PLANS
from kimectl.gate.paired_timing import time_pairs
from kimectl.gate.timed import Comparison
from kimectl.passes.pipeline import lower
from kimectl.planner.selection import Selection
from kimectl.spec.load import load_spec
from kimectl.tune.tuner import context_for
from kimectl.tune.worker import TuningWorker
from kimectl.verify.host_check import HostCall, HostCheck
from kimectl.verify.inner_lines import line_values
from kimectl.verify.once import random_inputs, with_random_weights
from tests.exported_plans import Library
from tests.gpu.checks import assert_right, step_faults, verified_faults
from tests.kernel_specs import KERNELS, LAYERS, PYTHON, ROWS, write_kernel_spec

SIZES = {"rows": 37}, {"rows": 5}, {"rows": 1}
EVERYTHING = {
    "ops": {"a, b": "signs(doubled(x))", "c": "blend(narrow(a), b)", "y": "row_sums(blend(x, c))"},
    "outputs": ["b", "y"],
}


@pytest.fixture
def build(tmp_path):
    def build(changes=None, **document):
        path = write_kernel_spec(tmp_path, changes, **document)
        return with_random_weights(kimectl.compile(path, warn=lambda message: None))

    return build


@pytest.fixture
def rejections(tmp_path, gpu):
    """What the tuner says of each candidate of each launch, after it has also replayed the sound ones."""

    def rejections(changes=None, **document):
        spec = load_spec(write_kernel_spec(tmp_path, changes, **document))
        selection, worker, found = (
            Selection(spec, lower(spec, gpu.target), gpu.target),
            TuningWorker("cuda"),
            [],
        )
        selection.choose_by_model()
        for site in selection.sites:
            worker.open(replace(context_for(selection, site), rotation_bytes=0))
            for built in selection.build((site, each) for each in selection.ranked(site)):
                found.append(worker.admit(0, built.kernel, built.launch))
        return [fault for fault in found if fault]

    return rejections


def test_the_example_tunes_and_is_right_between_its_buckets():
    warnings, dims = [], {"tokens": [19], "hidden": 1032}
    spec = yaml.safe_load((PLANS / "custom-add-rms-norm.yaml").read_text())
    spec["kernels"]["add_norm"]["source"] = str(PLANS / spec["kernels"]["add_norm"]["source"])
    spec["ops"]["h"] = "2 * x"  # a product would take most of the time
    plan = kimectl.compile(spec, dims=dims, tune=True, warn=warnings.append)
    assert warnings == [] and all(step.tuned for step in plan.programs[0].buckets[0].steps)
    assert_right(plan, {"tokens": 19}, {"tokens": 6})


@pytest.mark.parametrize("device_sizes", [False, True])
def test_outputs_maps_updates_and_scratch_are_right_at_each_size(build, device_sizes):
    plan = build(**EVERYTHING, device_sizes=device_sizes)
    assert_right(plan, *SIZES, SIZES[0])
    assert verified_faults(plan, SIZES[1]) == {}


def test_the_callers_tensors_and_the_weights_stay_as_they_were(build):
    import torch

    inputs = {"x": ROWS, "z": {"shape": ROWS, "dtype": "bf16"}, "step": [64]}
    lines = {"a": "blend(x, x)", "b": "blend(z, z)", "c": "blend_row(g, step)"}
    plan = build(inputs=inputs, weights={"g": [64]}, ops=lines, outputs=list(lines))
    given = {"x": torch.ones(5, 64), "z": torch.ones(5, 64, dtype=torch.bfloat16), "step": torch.ones(64)}
    given = {name: each.cuda() for name, each in given.items()}
    with kimectl.load(plan) as loaded:
        first, second = loaded(given), loaded(given)
        assert all((each == 1).all() for each in given.values())
        assert all((first[name] == 1.5).all() for name in "ab") and torch.equal(first["c"], second["c"])


def test_state_is_updated_in_place(build, rejections):
    document = {"inputs": {"x": ROWS, "step": [64]}, "state": {"s": [64]}}
    document["ops"] = {"s": "blend_row(s, step)", "y": "x + s"}
    plan = build(**document)
    assert step_faults(plan, [random_inputs(plan, SIZES[1], seed) for seed in range(3)]) == []
    assert verified_faults(plan, SIZES[1]) == {} and rejections(**document) == []


def test_each_line_of_a_shared_buffer_is_checked_and_shown(build, gpu):
    plan = build(**LAYERS)
    inputs = random_inputs(plan, SIZES[1])
    assert HostCheck(plan, inputs).verify({}, gpu).fault == ""
    on_device, on_host = (
        line_values(HostCall(plan, inputs), ["layer.0.r"], each)["layer.0.r"] for each in (gpu, None)
    )
    assert on_device.source == "device"
    np.testing.assert_allclose(*(each.array.astype(np.float32) for each in (on_device, on_host)), atol=0.07)

    wrong = build({"arguments": ["x", "residual", "gamma", {"f32": 1}]}, **LAYERS)
    assert "line 'layer.0.n' is wrong" in HostCheck(wrong, inputs).verify({}, gpu).fault
    assert "line 'layer.0.n' is wrong" in str(verified_faults(wrong, SIZES[1]))


def test_updates_in_place_are_tuned_as_a_chain(tmp_path, monkeypatch):
    for name, value in {"_CANDIDATES": 2, "_MINOR_CANDIDATES": 2, "_SIBLINGS": 0, "_LEADERS": 2}.items():
        monkeypatch.setattr(f"kimectl.tune.tuner.{name}", value)
    ops, warnings = LAYERS["ops"] | {"layer": LAYERS["ops"]["layer"] | {"repeat": 6}}, []
    path = write_kernel_spec(tmp_path, **LAYERS | {"ops": ops})
    plan = kimectl.compile(path, dims={"rows": [40]}, tune=True, warn=warnings.append)
    assert not [each for each in warnings if "rejected" in each]
    assert all(step.tuned for step in plan.programs[0].buckets[0].steps)
    assert verified_faults(plan, *SIZES[:2]) == {}


def test_the_timed_gate_runs_each_sides_python_reference(build):
    plan = build(**PYTHON)
    (samples,), _ = time_pairs([Comparison("python", SIZES[0], plan, plan)], seed=0)
    assert not samples.failure and min(samples.base + samples.new) > 0


def test_the_tuner_accepts_every_sound_candidate(rejections):
    assert rejections(**EVERYTHING) == []


def test_the_tuner_rejects_a_wrong_second_output_and_scratch_that_is_not_zeroed(rejections):
    (fault,) = rejections({"reference": {"low": "-relu(-x)", "high": "x"}}, ops={"y, _": "signs(x)"})
    assert "'y.1' is wrong" in fault
    scratch = KERNELS["row_sums"]["scratch"] | {"finished": {"shape": ["rows"], "dtype": "i32"}}
    faults = rejections({"scratch": scratch}, ops={"y": "row_sums(x)"})
    assert len(faults) == 2 and all("unwritten" in each for each in faults)


def test_repeated_launches_find_their_operand_restored(rejections, cli):
    """`once` traps otherwise."""
    assert rejections(ops={"h": "x + 1", "y": "once(h)"}) == []
    done = cli("bench", "spec.yaml", "--lines", "--against", "none", "--cache", "warm")
    assert done.returncode == 0 and "restores" in done.stdout + done.stderr, done.stdout + done.stderr


def test_a_python_reference_checks_from_the_spec_and_a_plan_runs_without_it(
    build, rejections, tmp_path, run_line
):
    plan = build(**PYTHON)
    plan.save(tmp_path / "plan.kime")
    with kimectl.load(tmp_path / "plan.kime") as loaded:
        assert np.isfinite(loaded(random_inputs(plan, SIZES[1]))).all()
    assert not (tmp_path / "ran").exists()
    assert verified_faults(plan, SIZES[1]) == {} and rejections(**PYTHON) == []
    assert not run_line("run spec.yaml --check")[0]

    (reference := tmp_path / "reference.py").write_text(reference.read_text().replace("> 0", "< 0"))
    assert ["'sums.1' is wrong" in fault for fault in rejections(**PYTHON)] == [True]
    reference.write_text(reference.read_text().replace("cumsum", "cumprod"))
    assert run_line("run spec.yaml --check")[0] == 1


def test_an_exported_plan_gives_the_same_bits(build, tmp_path):
    from tests.gpu.test_export import assert_same_in_every_bucket

    plan = build(**EVERYTHING)
    plan.save(tmp_path / "plan.kime")
    with kimectl.load(plan) as loaded, Library(plan, tmp_path / "c").load(tmp_path / "plan.kime") as exported:
        assert_same_in_every_bucket(plan, loaded, exported.context())
