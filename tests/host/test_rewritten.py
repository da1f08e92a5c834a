"""Files that another process writes while a compile or a refit reads them."""

import json
import os
import threading

import numpy as np
import pytest
from safetensors.numpy import save

import kimectl
from kimectl import InputError
from kimectl.base.files import taking_turns
from kimectl.checkpoints.loading import load_values
from kimectl.checkpoints.refit import refit
from kimectl.cli import refit as refit_command
from kimectl.plan.file import read_plan, write_plan
from kimectl.spec.check import check_spec
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import whole
from tests.host.sample_plans import plan_of

SHAPE = (256, 256)  # large enough to stay in the file until it is wanted


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def plan():
    """Also saved as `a.kime`, with every value 9."""
    document = {"dtype": "f32", "inputs": {"x": [*SHAPE]}, "ops": {"y": "x * a + b"}}
    stripped = plan_of(check_spec(document | {"weights": {"a": [*SHAPE], "b": [*SHAPE]}}, "s"))
    write_tensors("nines.safetensors", filled(9))
    refit(stripped, "nines.safetensors").save("a.kime")
    return read_plan("a.kime")


def filled(number, names="ab"):
    return {name: np.full(SHAPE, number, np.float32) for name in names}


def held(path):
    plan = read_plan(path)
    return [np.unique(whole(weight, plan.values[weight.name])).tolist() for weight in plan.weights]


def old(path):
    """File times are coarse, so a file that is to be rewritten at once is dated back."""
    os.utime(path, (1, 1))
    return path


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(bytes(8))


def copy_with_times(path):
    before = os.stat(path)
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:
        overwrite(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [overwrite, copy_with_times, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("name", ["new.safetensors", "new.npz", "new.kime"])
def test_nothing_is_read_from_a_file_that_was_written_to(plan, folder, name, change):
    write_tensors("new.safetensors", filled(1))
    np.savez("new.npz", **filled(1))
    refit(plan, "new.safetensors").save("new.kime")
    new = refit(plan, old(name))
    assert (new.values["a"].rows(0, 2) == 1).all()
    change(name)
    for use in (lambda: new.values["b"].rows(0, 2), lambda: new.save("a.kime")):
        with pytest.raises(InputError, match=f"{name} changed while it was in use"):
            use()
    assert held("a.kime") == [[9], [9]]
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize(
    "change",
    [
        os.remove,
        lambda path: write_tensors(path, filled(2)),
        lambda path: os.rename(path, "moved"),
        lambda path: os.link(path, "linked"),
        lambda path: os.chmod(path, 0o400),
    ],
)
def test_a_file_that_stays_whole_is_still_read(plan, change):
    write_tensors("new.safetensors", filled(1))
    new = refit(plan, "new.safetensors")
    change("new.safetensors")
    new.save("a.kime")
    assert held("a.kime") == [[1], [1]]


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_of_two_saves_are_not_mixed(plan, folder, indexed):
    for name in "ab":
        write_tensors(f"model/{name}.safetensors", filled(1, name))
    if indexed:
        index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
        (folder / "model/model.safetensors.index.json").write_text(json.dumps(index))
    new = refit(plan, "model")
    write_tensors("model/b.safetensors", filled(2, "b"))
    with pytest.raises(InputError, match=r"b\.safetensors changed while it was in use"):
        new.save("a.kime")
    assert held("a.kime") == [[9], [9]]


@pytest.mark.parametrize(
    ("times", "refused"),
    [
        ({"b": 0, "index": 5, "config": 600, "a": 610}, True),
        ({"b": 0, "index": 5, "a": 610}, True),
        ({"config": 0, "a": 10, "b": 20, "index": 21}, False),
        ({"index": 5, "config": 600, "a": 610, "b": 620}, False),
        ({"config": 0, "b": 10, "index": 11, "a": 600}, False),  # a download
        ({"b": 10, "index": 11, "a": 600, "config": 9000}, False),  # and its config, edited later
        ({"b": 10, "index": 10.1, "config": 10.2, "a": 60}, False),  # a copy
    ],
)
def test_a_save_that_stopped_between_shards_is_refused(plan, folder, times, refused):
    paths = {"index": "model.safetensors.index.json", "config": "config.json"}
    paths = {name: folder / "model" / paths.get(name, f"{name}.safetensors") for name in times}
    for name in "ab":
        write_tensors(f"model/{name}.safetensors", filled(1, name))
    paths["index"].write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}}))
    for name, path in paths.items():
        if name == "config":
            path.write_text("{}")
        os.utime(path, (1e9 + times[name],) * 2)
    if refused:
        with pytest.raises(
            InputError, match=r"a\.safetensors was written after its index.*b\.safetensors before"
        ):
            refit(plan, "model")
        paths["index"].touch()
    assert (refit(plan, "model").values["b"].rows(0, 2) == 1).all()


def test_a_loaded_plan_needs_no_checkpoint_after_its_refit(plan, folder):
    write_tensors("new.safetensors", filled(1))
    loaded, x = kimectl.load(plan, "cpu"), np.ones(SHAPE, np.float32)
    loaded.refit("new.safetensors")
    (folder / "new.safetensors").write_bytes(save(filled(2)))
    assert (loaded(x=x) == 2).all()


def test_a_plan_on_the_cpu_notices_a_copy_over_its_file(plan):
    loaded = kimectl.load(old("a.kime"), "cpu")
    os.truncate("a.kime", 0)
    with pytest.raises(InputError, match=r"a\.kime changed"):
        loaded(x=np.ones(SHAPE, np.float32))


def test_a_stack_in_fortrans_order_is_watched_too():
    document = {"dtype": "f32", "inputs": {"x": [256]}, "weights": {"w": [2, *SHAPE]}, "ops": {"y": "x * w"}}
    np.savez("w.npz", w=np.ones((2, *SHAPE), np.float32, order="F"))
    values = load_values(check_spec(document, "s").weights, old("w.npz"))["w"]
    os.truncate("w.npz", 0)
    with pytest.raises(InputError, match="changed"):
        values.rows(0, 2)


def test_a_refit_in_place_waits_for_another_and_keeps_its_work(plan, folder):
    write_tensors("a.safetensors", filled(1, "a"))
    write_tensors("b.safetensors", filled(2, "b"))
    second = threading.Thread(
        target=refit_command.command, args=(folder / "a.kime", "b.safetensors"), kwargs={"partial": True}
    )
    with taking_turns("a.kime") as last_check:
        first = refit(read_plan("a.kime"), "a.safetensors", partial=True)
        second.start()
        second.join(0.5)
        assert second.is_alive()
        write_plan(first, "a.kime", last_check)
    second.join()
    assert held("a.kime") == [[1], [2]]


def test_a_refit_in_place_does_not_undo_a_compile_that_came_between(plan):
    write_tensors("new.safetensors", filled(1))
    with taking_turns("a.kime") as last_check:
        refit(plan, "new.safetensors").save("a.kime")
        with pytest.raises(InputError, match="something else replaced it"):
            write_plan(plan, "a.kime", last_check)
    assert held("a.kime") == [[1], [1]]
