import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.plan.file import read_plan
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import whole
from tests.gpu.serving_plans import (
    MLP,
    assert_right,
    captured,
    compiled,
    inputs,
    on_gpu,
    poisoned,
    stall,
    weights,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]


def each(change, arrays):
    return {name: change(array) for name, array in arrays.items()}


def by_source(values):
    return {weight.source: values[weight.name] for weight in compiled(MLP).weights}


def as_safetensors(values, folder):
    write_tensors(folder / "model.safetensors", by_source(values))
    return folder / "model.safetensors"


def as_npz(values, folder):
    np.savez(folder / "model.npz", **each(np.float32, by_source(values)))
    return str(folder / "model.npz")


def spread(tensor):
    """The same values in every second element, from an odd address."""
    return tensor.repeat_interleave(2, -1)[..., 1::2]


FORMS = {
    "safetensors": as_safetensors,
    "folder": lambda values, folder: as_safetensors(values, folder).parent,
    "f32 npz": as_npz,
    "NumPy": lambda values, _: values,
    "sources": lambda values, _: by_source(values),
    "f64 NumPy by columns": lambda values, _: each(lambda array: np.asfortranarray(array, float), values),
    "bytes": lambda values, _: each(np.ndarray.tobytes, values),
    "host torch": lambda values, _: each(lambda tensor: tensor.cpu(), on_gpu(values)),
    "pinned torch": lambda values, _: each(lambda tensor: tensor.cpu().pin_memory(), on_gpu(values)),
    "device": lambda values, _: on_gpu(values),
    "device parameters": lambda values, _: each(lambda tensor: tensor.requires_grad_(), on_gpu(values)),
    "device f32": lambda values, _: on_gpu(each(np.float32, values)),
    "device f64": lambda values, _: on_gpu(each(np.float64, values)),
    "device by columns": lambda values, _: each(lambda tensor: tensor.t().contiguous().t(), on_gpu(values)),
    "device strided": lambda values, _: each(spread, on_gpu(values)),
    "host and device": lambda values, _: values | on_gpu({"up": values["up"]}),
}


def assert_holds(plan, values, folder):
    """Bit for bit, as read back from the device."""
    plan.save(folder / "held.kime")
    saved = read_plan(folder / "held.kime")
    for weight in saved.weights:
        wanted = values[weight.name].T if weight.transpose else values[weight.name]
        np.testing.assert_array_equal(whole(weight, saved.values[weight.name]), wanted, weight.name)


@pytest.mark.parametrize("form", FORMS)
def test_refit_takes_weights_in_any_form(mlp, tmp_path, form):
    new, given = weights(MLP, 1), inputs(MLP, 9)
    mlp.refit(FORMS[form](new, tmp_path))
    assert_right(MLP, mlp(given), given, new)
    assert_holds(mlp, new, tmp_path)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float8_e4m3fn"])
def test_the_device_rounds_as_the_host_does(torch, mlp, tmp_path, dtype):
    exact = np.random.default_rng(0).standard_normal((512, 256))
    if "float8" not in dtype:  # which has no infinity
        exact[0, :2] = np.inf, -np.inf
    gate = torch.from_numpy(exact).to(getattr(torch, dtype))
    mlp.refit({"gate": gate.cuda()}, partial=True)
    assert_holds(mlp, weights(MLP) | {"gate": gate.double().numpy().astype(np.float16)}, tmp_path)


def test_a_partial_refit_keeps_the_other_weights(mlp, tmp_path):
    new = weights(MLP, 1)
    mlp.refit(on_gpu({"down": new["down"]}), partial=True)
    write_tensors(tmp_path / "norm.safetensors", {"norm": new["norm"]})
    mlp.refit(tmp_path / "norm.safetensors", partial=True)
    assert_holds(mlp, weights(MLP) | {"down": new["down"], "norm": new["norm"]}, tmp_path)


def overflowing(array):
    wide = array.astype(np.float32)
    wide[-1, -1] = -65520  # the first value that rounds to infinity
    return wide


# Each spoils the last weight, after three good ones.
FAULTS = {
    "missing": (lambda down: {}, r"lacks 1 of 4 weights:\n.*'down'"),
    "unknown": (lambda down: {"down": down, "dwon": down}, "no weight 'dwon'; did you mean 'down'"),
    "shape": (lambda down: {"down": down[:-1]}, r"'down' needs shape \[256, 512\], not \[255, 512\]"),
    "transposed": (lambda down: {"down": down.T.copy()}, "'down' .* its transpose would fit"),
    "integers": (lambda down: {"down": down.astype(np.int32)}, "'down' is f16, and i32"),
    "overflow": (lambda down: {"down": overflowing(down)}, "'down' has f32 values that overflow f16"),
}


@pytest.mark.parametrize("place", [dict, on_gpu], ids=["host", "device"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_refused_refit_changes_nothing(mlp, tmp_path, place, fault):
    spoil, message = FAULTS[fault]
    new = weights(MLP, 1)
    down = new.pop("down")
    with pytest.raises(InputError, match=message):
        mlp.refit(place(new | spoil(down)))
    assert_holds(mlp, weights(MLP), tmp_path)
    # The largest value that fits passes, whatever was refused before.
    mlp.refit(place({"down": np.full(down.shape, 65519, np.float32)}), partial=True)
    assert_holds(mlp, weights(MLP) | {"down": np.full(down.shape, 65504, np.float16)}, tmp_path)


def test_a_refused_file_or_bytes_change_nothing(mlp, tmp_path):
    new = weights(MLP, 1)
    with pytest.raises(InputError, match=r"'down' .* overflow"):
        mlp.refit(as_safetensors(new | {"down": overflowing(new["down"])}, tmp_path))
    with pytest.raises(InputError, match="'down' takes 262,144 bytes, not 3"):
        mlp.refit(new | {"down": b"abc"})
    assert_holds(mlp, weights(MLP), tmp_path)


@pytest.mark.parametrize("place", [dict, on_gpu], ids=["host", "device"])
def test_graphs_made_earlier_give_the_new_results(mlp, place):
    given, ours, theirs = on_gpu(inputs(MLP, 40)), poisoned(MLP, 40), poisoned(MLP, 40)
    for _ in range(3):
        mlp(**given, out=ours)
    graph = captured(lambda: mlp(**given, out=theirs))
    graph.replay()
    before, new = mlp.memory, weights(MLP, 1)
    mlp.refit(place(new))
    graph.replay()
    mlp(**given, out=ours)
    assert_right(MLP, theirs, given, new)
    assert_right(MLP, ours, given, new)
    assert mlp.memory == before


@pytest.mark.parametrize("apart", [False, True], ids=["one stream", "three streams"])
def test_a_refit_comes_between_the_calls_around_it(torch, mlp, apart):
    given, new = on_gpu(inputs(MLP, 3)), weights(MLP, 1)
    ready, before, after = on_gpu(new), poisoned(MLP, 3), poisoned(MLP, 3)
    late = each(torch.zeros_like, ready)
    streams = [torch.cuda.Stream() for _ in range(3)] if apart else [torch.cuda.Stream()] * 3
    for stream in streams:
        mlp.warm(stream=stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        for _ in range(3):
            stall()
        mlp(**given, out=before)
    with torch.cuda.stream(streams[1]):
        stall()
        for name, tensor in late.items():
            tensor.copy_(ready[name])
        mlp.refit(late)
    with torch.cuda.stream(streams[2]):
        mlp(**given, out=after)
    torch.cuda.synchronize()
    assert_right(MLP, before, given)
    assert_right(MLP, after, given, new)


def test_a_call_straight_after_a_refit_reads_no_old_weight(torch, mlp):
    given, sets = on_gpu(inputs(MLP, 1)), [on_gpu(weights(MLP, seed)) for seed in (0, 1)]
    results = poisoned(MLP, 1)["y"].repeat(40, 1, 1)
    mlp.warm()
    stall()  # the queue fills, so that launches can overlap
    for index, y in enumerate(results):
        mlp.refit(sets[index % 2])
        mlp(**given, out=y)
    for seed in (0, 1):
        assert_right(MLP, results[seed], given, weights(MLP, seed))
    assert torch.equal(results, results[:2].repeat(20, 1, 1))


def test_other_threads_see_wholly_old_or_wholly_new_weights(torch, mlp):
    given, done = inputs(MLP, 60), threading.Event()
    sets, answers, tensors = [on_gpu(weights(MLP, 0)), weights(MLP, 1)], set(), on_gpu(given)
    for values in sets:
        mlp.refit(values)
        answers.add(mlp(given).tobytes())
    torch.cuda.synchronize()
    progress = [threading.Semaphore(0) for _ in range(3)]

    def serve(index):
        seen = set()
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                results = [mlp(tensors if index else given) for _ in range(3)]
                seen.update((y.cpu().numpy() if index else y).tobytes() for y in results)
                progress[index].release()
        return seen

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve, index) for index in range(3)]
        try:
            for turn in range(12):
                mlp.refit(sets[turn % 2])
                for served in progress:
                    while served.acquire(blocking=False):
                        pass
                    # The second round from now starts after this refit.
                    assert served.acquire(timeout=10) and served.acquire(timeout=10)
        finally:
            done.set()
            seen = [server.result() for server in servers]
    assert len(answers) == 2 and seen == [answers] * 3


SERVER = """
import sys, numpy, kimectl
with kimectl.load(sys.argv[1] + "/full.kime") as plan:
    numpy.save(sys.argv[1] + "/y.npy", plan(x=numpy.load(sys.argv[1] + "/x.npy")))
heavy = {"typer", "rich", "yaml", "torch", "nvrtc"}
print([name for name in sys.modules if heavy.intersection(name.split("."))])
print("libnvrtc" in open("/proc/self/maps").read())
"""


def test_a_stripped_plan_is_refitted_saved_and_served_by_a_process_with_no_compiler(tmp_path):
    compiled(MLP).save(tmp_path / "stripped.kime")
    given, new = inputs(MLP, 70), weights(MLP, 1)
    with kimectl.load(tmp_path / "stripped.kime") as plan:
        plan.refit({"norm": new["norm"]}, partial=True)
        with pytest.raises(InputError, match="stripped: it has no values for gate, up, down"):
            plan(given)
        plan.refit(on_gpu(new))
        plan.save(tmp_path / "full.kime")
        assert plan.key == read_plan(tmp_path / "full.kime").key == compiled(MLP).key
    np.save(tmp_path / "x.npy", given["x"])
    done = subprocess.run(
        [sys.executable, "-c", SERVER, tmp_path],
        capture_output=True,
        text=True,
        cwd=Path(kimectl.__file__).parent.parent,
        timeout=60,
    )
    assert done.stdout.split() == ["[]", "False"], done.stderr
    assert_right(MLP, np.load(tmp_path / "y.npy"), given, new)
