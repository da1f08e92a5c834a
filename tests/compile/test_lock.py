import json
from dataclasses import replace

import pytest

import kimectl
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.base.tensors import Quantization
from kimectl.bench.workloads import plan_of, read_workloads
from kimectl.build.builder import Builder, LocalExecutor, find_lock
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.lock import Lock, _offered
from kimectl.planner.selection import Selection
from kimectl.planner.signature import signature
from kimectl.spec.load import load_spec
from kimectl.tensorio.safetensors import read_tensors

SPEC = """
dtype: bf16
dims: {tokens: [4, 256], k: 512}
inputs: {x: [tokens, k]}
weights: {w: [256, k], g: [256]}
ops: {h: "linear(x, w)", y: "rms_norm(h, g)"}
"""


def new_selection(path):
    spec = load_spec(path)
    return Selection(spec, lower(spec), DEFAULT_TARGET)


@pytest.fixture
def spec(write_spec):
    return write_spec(SPEC)


@pytest.fixture
def selection(spec):
    """Choices that the model would not make, so that a rebuild shows whether it read them."""
    selection = new_selection(spec)
    wanted = [(site, selection.ranked(site)[-1]) for site in selection.sites]
    for (site, choice), built in zip(wanted, selection.build(wanted), strict=True):
        selection.choose(site, choice, built, tuned=True)
    return selection


@pytest.fixture
def lock(selection, tmp_path):
    lock = Lock(tmp_path / "spec.lock", must_exist=False)
    for site in selection.sites:
        lock.record(selection, site, "H100")
    return lock.path


def rebuild(spec, lock, **options):
    warnings = []
    return kimectl.compile(spec, lock=lock, arch="sm_90a", warn=warnings.append, **options), warnings


def edit(lock, change):
    data = json.loads(lock.read_text())
    change(data["choices"])
    lock.write_text(json.dumps(data))


def test_a_lock_rebuilds_the_same_cubins_from_an_empty_cache(spec, selection, lock, cli, tmp_path):
    before = lock.read_bytes()
    done = cli("compile", spec, "--lock", lock, "--arch", "sm_90a", KIMECTL_CACHE=str(tmp_path / "empty"))
    assert (done.returncode, done.stderr, lock.read_bytes()) == (0, "", before)
    assemble_plan(selection.spec, [selection], {}).save(tmp_path / "direct.kime")
    assert (tmp_path / "spec.kime").read_bytes() == (tmp_path / "direct.kime").read_bytes()
    assert (
        kimectl.load(tmp_path / "spec.kime", "cpu").key
        != kimectl.compile(spec, arch="sm_90a", lock=False).key
    )
    assert len(before.splitlines()) == len(selection.sites) + 2


def test_the_gate_sees_a_lock_that_is_deleted_and_with_locked_one_that_is_stale(spec, lock, cli, tmp_path):
    def gate(*words):
        done = cli("gate", "base.kime", spec, "--static", "--arch", "sm_90a", *words)
        return done.returncode, " ".join(done.stdout.split())

    rebuild(spec, None)[0].save(tmp_path / "base.kime")
    assert gate("--locked")[0] == 0
    whole = lock.read_text()
    for change, cause, by_default in (
        (lambda entries: entries[0].update(cubin="0" * 12), "its code has changed since it was tuned", 0),
        (lambda entries: entries.append(entries[0] | {"bucket": "tokens=9"}), "it no longer applies", 0),
        (lambda entries: entries.pop(), "line y at tokens=256 on sm_90a is not tuned", 1),
    ):
        lock.write_text(whole)
        edit(lock, change)
        status, out = gate("--locked")
        assert (status, cause in out, gate()[0]) == (1, True, by_default), out
    lock.unlink()
    status, out = gate("--locked")
    assert status == 1 and "no longer tuned: line h, line y" in out and "no spec.lock beside spec.yaml" in out


def test_every_command_builds_the_same_code_from_a_spec(spec, selection, lock, cli, tmp_path):
    before, locked = lock.read_bytes(), assemble_plan(selection.spec, [selection], {}).key
    unlocked = rebuild(spec, False)[0].key
    assert rebuild(spec, None)[0].key == locked != unlocked
    for option, key in (((), locked), (("--no-lock",), unlocked)):
        assert cli("compile", spec, "--arch", "sm_90a", *option).stderr == ""
        assert read_plan(tmp_path / "spec.kime").key == key
        assert json.loads(cli("inspect", spec, "--arch", "sm_90a", "--json", *option).stdout)["key"] == key
        assert (
            cli("gate", "spec.kime", spec, "--static", "--arch", "sm_90a", *option).stdout.count("same code")
            == 2
        )
        # That of bench and profile.
        (workload,) = read_workloads([spec], [], "bf16", {}, no_lock=bool(option))
        with Builder(pytest.fail, arch="sm_90a") as builder:
            assert plan_of(workload, builder).key == key
    assert lock.read_bytes() == before


def test_run_builds_a_spec_with_the_lock_beside_it(spec, cli, tmp_path):
    (tmp_path / "spec.lock").write_text("[")
    assert "spec.lock is not a usable lock file" in cli("run", spec, "--device", "cpu", "--check").stderr
    assert cli("run", spec, "--device", "cpu", "--check", "--no-lock", "-o", "y.safetensors").returncode == 0
    assert read_tensors(tmp_path / "y.safetensors")["y"].shape == (4, 256)
    assert "is a spec, so it holds no weights" in cli("run", spec, "--device", "cpu", "--no-lock").stderr


def test_with_other_dims_the_lock_beside_a_spec_gives_what_still_applies(spec, lock):
    plan, warnings = rebuild(spec, None, dims={"tokens": [4, 16]})
    assert [bucket.steps[0].tuned for bucket in plan.programs[0].buckets] == [True, False]
    assert warnings == [] != rebuild(spec, lock, dims={"tokens": [4, 16]})[1]


class KeepingTuner(LocalExecutor):
    """Its tuning keeps each choice, and needs no GPU."""

    def gpu_for(self, target, lock):
        return "another GPU" if target == DEFAULT_TARGET else None

    def tune(self, selection, sites):
        selection.tuned.update(sites)
        return iter(sites)


def test_tuning_writes_only_a_lock_that_is_named(spec, lock):
    before = lock.read_bytes()
    with Builder(pytest.fail) as builder:
        builder.executor = KeepingTuner(pytest.fail, None, [DEFAULT_TARGET], None)
        builder.build(load_spec(spec), lock=find_lock(spec, None))
        assert lock.read_bytes() == before
        builder.build(load_spec(spec), lock=find_lock(spec, lock))
    assert "another GPU" in lock.read_text()


def test_a_lock_survives_an_editor_and_renamed_lines(spec, lock):
    lock.write_text(lock.read_text(), encoding="utf-8-sig", newline="\r\n")
    spec.write_text(SPEC.replace("h:", "hidden:").replace("(h,", "(hidden,"))
    plan, warnings = rebuild(spec, lock)
    assert not warnings
    assert all(step.tuned for bucket in plan.programs[0].buckets for step in bucket.steps)


def test_every_choice_that_tuning_can_reach_is_taken_back(write_spec):
    selection = new_selection(
        write_spec(SPEC.replace("512", "8192").replace("[256, k], g: [256]", "[4096, k], g: [4096]"))
    )
    for site in selection.sites:
        for choice in selection.ranked(site)[::25]:
            variants = choice.variants(site.task, site.dims)
            twice = [each for variant in variants[-1:] for each in variant.variants(site.task, site.dims)]
            for each in (choice, *variants, *twice):
                assert _offered(selection, site, str(each)) == each


@pytest.mark.parametrize(
    ("change", "cause", "tuned"),
    [
        (lambda entries: entries[0].update(choice="gone tile=1"), "no longer a candidate", False),
        (lambda entries: entries[0].update(task="0" * 12), "no such work any more", False),
        (lambda entries: entries[0].update(cubin="0" * 12), "code has changed", True),
        (lambda entries: entries.pop(0), "has no sm_90a choice", False),
    ],
)
def test_a_stale_or_missing_entry_is_reported_and_the_rest_are_used(spec, lock, change, cause, tuned):
    edit(lock, change)
    plan, warnings = rebuild(spec, lock)
    assert cause in warnings[0]
    assert "line 'h' at tokens=4" in warnings[0]
    steps = [step for bucket in plan.programs[0].buckets for step in bucket.steps]
    assert [step.tuned for step in steps] == [tuned, True, True, True]


def test_a_changed_dim_makes_only_its_lines_stale(spec, lock):
    _, warnings = rebuild(spec, lock, dims={"k": 1024})
    assert ["line 'h'" in each for each in warnings] == [True] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"", "not a usable lock file"),
        (b"\xff\x00\x01", "not a usable lock file"),
        (b"[" * 100_000, "not a usable lock file"),
        (b'{"format": 1, "choices": [\n<<<<<<< HEAD\n]}', "line 2"),
        (b'{"format": 1, "choices": [{"arch": 90}]}', "not a usable lock file"),
        (b'{"format": 2, "choices": []}', "upgrade kimectl"),
    ],
    ids=range(7),
)
def test_an_unusable_lock_is_refused(spec, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.lock").write_bytes(content)
    with pytest.raises(kimectl.InputError, match=cause) as caught:
        rebuild(spec, tmp_path / "bad.lock")
    assert "bad.lock" in str(caught.value)


def test_two_choices_for_one_place_are_refused(spec, lock):
    edit(lock, lambda entries: entries.append(entries[0] | {"choice": "another"}))
    with pytest.raises(kimectl.InputError, match="two sm_90a choices for line 'h' at tokens=4"):
        rebuild(spec, lock)


def test_an_interrupted_run_resumes_and_a_finished_one_starts_over(spec, tmp_path):
    def tune(count):
        """How many sites were left, in a run that is stopped after `count` of them."""
        lock, selection = Lock(tmp_path / "spec.lock", must_exist=False), new_selection(spec)
        lock.apply(selection, pytest.fail)
        selection.choose_by_model()
        sites = lock.begin(selection)
        for site in sites[:count]:
            lock.record(selection, site, "H100")
        return len(sites)

    assert [tune(count) for count in (1, 2, 9, 3, 9, 0)] == [4, 3, 1, 4, 1, 4]


def test_entries_for_other_architectures_are_kept(selection, lock):
    edit(lock, lambda entries: entries.append(entries[0] | {"arch": "sm_80"}))
    again = Lock(lock, must_exist=True)
    again.record(selection, again.begin(selection)[0], "H100")
    assert [entry["arch"] for entry in json.loads(lock.read_text())["choices"]] == ["sm_80"] + ["sm_90a"] * 4


def test_a_missing_lock_says_how_to_make_it(spec, tmp_path):
    with pytest.raises(kimectl.InputError, match="no such file; --tune writes it"):
        kimectl.compile(spec, lock=tmp_path / "absent.lock")


def test_a_signature_tells_apart_all_that_changes_a_kernel(spec):
    task = new_selection(spec).sites[0].task

    def with_w(**changes):
        return task.with_operands(lambda each: replace(each, **changes) if each.buffer == "w" else each)

    tasks = [
        task,
        replace(task, values=(replace(task.value, tf32=True),)),
        replace(task, invariant=True),
        replace(task, outputs=task.outputs * 2, values=task.values * 2),
        *(with_w(role=role) for role in ("fold", "scratch")),
        *(with_w(strides=(step,)) for step in (8, 16)),
        *(with_w(quantization=Quantization("int4", group)) for group in (32, 64)),
    ]
    assert len(set(map(signature, tasks))) == len(tasks)
    assert signature(with_w(buffer="other")) == signature(replace(task, line="other")) == signature(task)
