import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kimectl
from kimectl import InputError, MachineError
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    compiled,
    inputs,
    on_gpu,
    poisoned,
    stall,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]


@pytest.mark.parametrize(("tokens", "bucket"), [(1, 0), (4, 0), (5, 1), (64, 1), (65, 2), (256, 2)])
def test_a_call_builds_only_the_smallest_bucket_that_fits(mlp, tokens, bucket):
    given = on_gpu(inputs(MLP, tokens))
    assert_right(MLP, mlp(**given), given)
    assert mlp.memory.plans == compiled(MLP).programs[0].buckets[bucket].arena_bytes


def test_out_is_returned_and_nothing_beside_it_is_written(mlp):
    given, room = on_gpu(inputs(MLP, 37)), poisoned(MLP, 64)["y"]
    y = room[8:45]
    assert mlp(**given, out={"y": y}) is y
    assert mlp(given["x"], out=y) is y
    assert_right(MLP, y, given)
    assert room[:8].isnan().all() and room[45:].isnan().all()


def test_several_outputs_come_as_a_dict_and_out_may_give_some(mixed):
    given, z = on_gpu(inputs(MIXED, 9)), poisoned(MIXED, 9)["z"]
    result = mixed(given, out={"z": z})
    assert list(result) == ["y", "z"] and result["z"] is z
    assert_right(MIXED, result, given)


def test_repeated_calls_give_the_same_bits_and_follow_their_inputs(torch, mlp):
    given, out = on_gpu(inputs(MLP, 50)), poisoned(MLP, 50)
    first = mlp(**given)
    for _ in range(4):
        out["y"].fill_(torch.nan)
        assert torch.equal(mlp(**given, out=out), first)
    given["x"].copy_(on_gpu(inputs(MLP, 50, seed=1))["x"])
    assert_right(MLP, mlp(**given, out=out), given)


def test_calls_stay_right_over_more_buffers_than_are_remembered(torch, mlp):
    x = on_gpu(inputs(MLP, 2))["x"]
    many, results = x.repeat(1100, 1, 1), poisoned(MLP, 2)["y"].repeat(1100, 1, 1)
    for index in range(1100):
        for _ in range(3 if index < 80 else 1):
            mlp(x=many[index], out={"y": results[index]})
    assert torch.equal(results, mlp(x=x).expand_as(results))


@pytest.mark.parametrize("shape", [(0, 256), (3, 0, 256)])
def test_size_zero_does_nothing(torch, mlp, shape):
    x = torch.empty(shape, dtype=torch.float16, device="cuda")
    assert mlp(x=x).shape == mlp(x=x.cpu().numpy()).shape == shape
    assert mlp.memory.plans == 0


def test_leading_axes_count_as_rows(torch, mlp):
    x = on_gpu(inputs(MLP, 30))["x"]
    flat = mlp(x=x)
    assert torch.equal(mlp(x=x.view(2, 3, 5, 256)), flat.view(2, 3, 5, 256))
    assert torch.equal(
        mlp(x=x.view(6, 5, 256), out=torch.empty_like(x).view(6, 5, 256)), flat.view(6, 5, 256)
    )


@pytest.mark.parametrize("way", ["current", "object", "handle"])
def test_a_call_keeps_the_order_of_its_stream(torch, mlp, way):
    given, stream = on_gpu(inputs(MLP, 20)), torch.cuda.Stream()
    x, y = torch.zeros_like(given["x"]), poisoned(MLP, 20)["y"]
    mlp.warm(stream=stream)
    for _ in range(4):  # launched plainly, then as a new graph, then as a known one
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            stall()
            x.copy_(given["x"])
        with torch.cuda.stream(stream if way == "current" else torch.cuda.default_stream()):
            mlp(x=x, out=y, stream={"current": None, "object": stream, "handle": stream.cuda_stream}[way])
        with torch.cuda.stream(stream):
            assert_right(MLP, y.clone(), given)


@pytest.mark.parametrize(("name", "spec"), [("mlp", MLP), ("mixed", MIXED)], ids=["arenas", "scratch"])
def test_threads_and_streams_share_one_plan(torch, request, name, spec):
    plan, barrier = request.getfixturevalue(name), threading.Barrier(4, timeout=60)
    # Two streams in each bucket, so that sharing an arena would show.
    calls = [on_gpu(inputs(spec, tokens)) for tokens in (40, 60, 200, 250)]
    torch.cuda.synchronize()

    def serve(given):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            barrier.wait()
            stall()
            results = [plan(given) for _ in range(30)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(serve, calls))
    for given, results in zip(calls, served, strict=True):
        assert_right(spec, results[0], given)
        torch.testing.assert_close(results, results[:1] * 30, rtol=0, atol=0)


def test_threads_may_pass_numpy_arrays_at_once(mlp):
    calls = [inputs(MLP, 30, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for given, result in zip(calls, pool.map(mlp, calls), strict=True):
            assert_right(MLP, result, given)


def test_another_thread_may_synchronise_the_device_during_calls(torch, mlp):
    x, results = on_gpu(inputs(MLP, 2))["x"], poisoned(MLP, 2)["y"].repeat(40, 1, 1)

    def serve():
        for y in results:
            for _ in range(3):
                mlp(x=x, out=y)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        while not serving.done():
            torch.cuda.synchronize()
        serving.result()
    assert torch.equal(results, mlp(x=x).expand_as(results))


BAD_CALLS = {
    "dtype": (lambda x, y: {"x": x.bfloat16()}, "'x' is bf16, but must be f16"),
    "foreign dtype": (lambda x, y: {"x": x.long()}, "i64, but must be f16"),
    "width": (lambda x, y: {"x": x.view(16, 128)}, r"\[16, 128\], but must be \[tokens, 256\]"),
    "rank": (lambda x, y: {"x": x[0]}, r"shape \[256\]"),
    "too many rows": (lambda x, y: {"x": x.repeat(33, 1), "out": None}, "tokens=264 .* tokens=256"),
    "host tensor": (lambda x, y: {"x": x.cpu()}, "'x' is not on a GPU"),
    "NumPy beside torch": (lambda x, y: {"x": x.cpu().numpy()}, "'x' is not on a GPU"),
    "no array": (lambda x, y: {"x": [1.0], "out": None}, "'x' is a list"),
    "missing": (lambda x, y: {}, "missing the input 'x'"),
    "unknown input": (lambda x, y: {"x": x, "xx": x}, "no input 'xx'; did you mean 'x'"),
    "unknown output": (lambda x, y: {"x": x, "out": {"yy": y}}, "no output 'yy'"),
    "output dtype": (lambda x, y: {"x": x, "out": y.float()}, "'y' is f32"),
    "output size": (lambda x, y: {"x": x, "out": y[:7]}, r"'y' has shape \[7, 256\]"),
    "broadcast output": (lambda x, y: {"x": x, "out": y[:1].expand(8, 256)}, "'y' overlaps itself"),
    "strided overlap": (lambda x, y: {"x": y[::2], "out": y[4:]}, "'y' overlaps 'x'"),
    "in place": (lambda x, y: {"x": y}, "'y' overlaps 'x'"),
    "overlap": (lambda x, y: {"x": y[:5], "out": y[3:]}, "'y' overlaps 'x'"),
    "stream": (lambda x, y: {"x": x, "stream": "fast"}, "stream= takes"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_a_bad_call_is_refused_before_any_launch(torch, mlp, case):
    arguments, message = BAD_CALLS[case]
    x, y = on_gpu(inputs(MLP, 8))["x"], poisoned(MLP, 8)["y"]
    # A good call on the same memory must not vouch for the bad one.
    good = mlp(x=x, out={"y": y}).clone()
    y.fill_(torch.nan)
    with pytest.raises(InputError, match=message):
        mlp(**{"out": {"y": y}, **arguments(x, y)})
    assert y.isnan().all()
    assert torch.equal(mlp(x=x), good)


def test_inputs_must_agree_on_a_dim(mixed):
    given = on_gpu(inputs(MIXED, 8))
    with pytest.raises(InputError, match=r"'skip' has shape \[7, 128\].*tokens=8"):
        mixed(x=given["x"], skip=given["skip"][:7])


def test_a_closed_plan_refuses_even_a_known_call(mlp):
    given, out = on_gpu(inputs(MLP, 8)), poisoned(MLP, 8)
    for _ in range(3):
        mlp(**given, out=out)
    mlp.close()
    for use in (lambda: mlp(**given, out=out), mlp.warm, lambda: mlp.refit({})):
        with pytest.raises(InputError, match="closed"):
            use()


def test_a_plan_for_another_architecture_says_how_to_compile_it(gpu):
    other = "sm_120" if gpu.capability[0] < 12 else "sm_90a"  # an earlier one would run from its PTX
    spec = "{dtype: f16, inputs: {x: [8]}, ops: {y: relu(x)}}"
    with pytest.raises(MachineError, match=f"compiled for {other}.*--arch {gpu.target.name}"):
        kimectl.load(compiled(spec, other))
    with kimectl.load(compiled(spec, (other, gpu.target.name))) as plan:
        x = inputs(spec, 8)["x"]
        assert (plan(x=x) == x.clip(0)).all()


def test_a_device_that_is_absent_is_named():
    with pytest.raises(MachineError, match="no GPU cuda:99"):
        kimectl.load(compiled(MLP), "cuda:99")
