"""Exported plans on the GPU. Each result must have the bits that Python's runtime gives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kimectl
from kimectl.base.files import PLANS
from kimectl.base.sizes import ceil_div, resolve
from kimectl.plan.file import read_plan
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.samples import distributions, random_array
from tests.decoder_folders import CACHED, PREFILL, VOCABULARY, seeded_decoder, stepped_logits
from tests.exported_plans import KEEP_STATE, PARTIAL, Library, Refused, build_with_cmake, export, run
from tests.gpu.serving_plans import MIXED, MLP, compiled, stall
from tests.host.test_golden import GOLDEN
from tests.model_folders import seeded

DEVICE = "cuda"
SPECS = [*sorted(PLANS.glob("*.yaml")), *sorted(PLANS.glob("matmul/*.yaml"))]
LARGEST_FILE = 128 << 20  # larger weights reach the C code from the device's memory
# One plan of each way to launch. MIXED has scratch.
SMALL = {"plain": MLP, "scratch": MIXED, "movers": MLP + "device_sizes: true\n"}
LOOKUP = """
name: lookup
dtype: f16
dims: {tokens: [16]}
inputs: {ids: {shape: [tokens], dtype: i32}}
weights: {table: [10, 64]}
ops: {y: "embedding(ids, table)"}
"""


def torch_type(dtype):
    return getattr(torch, dtype.numpy_name)


def on_device(tensor, array):
    raw = torch.from_numpy(np.ascontiguousarray(array).reshape(-1).view(np.uint8).copy())
    return raw.to(DEVICE).view(torch_type(tensor.dtype)).reshape(array.shape)


def drawn(plan, tensors, sizes, seed=0):
    """As `random_array` draws them, but on the device, where that is far quicker."""
    spread, found = distributions(check_spec(plan.spec, plan.name)), {}
    generator, sizes = torch.Generator(DEVICE).manual_seed(seed), {**plan.state_dims, **sizes}
    for tensor in tensors:
        how = spread[tensor.name]
        if how.on_host:
            found[tensor.name] = on_device(tensor, random_array(tensor, how, sizes, seed))
            continue
        normal = torch.randn(resolve(tensor.shape, sizes), generator=generator, device=DEVICE)
        values = (normal.abs_() if how.folded else normal).mul_(how.scale).add_(how.shift)
        largest = min(tensor.dtype.largest, 2.0**30)
        found[tensor.name] = values.clamp_(-largest, largest).to(torch_type(tensor.dtype))
    return found


def blank(plan, sizes, byte=0xFF):
    """Outputs that differ from any result, and from those of another `byte`."""
    return {
        each.name: torch.full((each.bytes(sizes),), byte, dtype=torch.uint8, device=DEVICE)
        .view(torch_type(each.dtype))
        .reshape(resolve(each.shape, sizes))
        for each in plan.outputs
    }


def python_outputs(loaded, sizes, inputs):
    outputs = blank(loaded, sizes, 0xFE)
    loaded(inputs, out=outputs)
    loaded.check()
    return outputs


def c_outputs(context, sizes, inputs):
    outputs = blank(context.library.plan, sizes)
    torch.cuda.synchronize()
    context.enqueue(sizes, inputs | outputs)
    context.synchronize()
    return outputs


def differing(found, wanted):
    assert found.keys() == wanted.keys()
    torch.cuda.synchronize()
    return [
        name
        for name in wanted
        if not torch.equal(*(each[name].reshape(-1).view(torch.uint8) for each in (found, wanted)))
    ]


def assert_same_in_every_bucket(plan, loaded, context):
    """Full and part-filled, and each time again at new addresses."""
    for bucket in plan.programs[0].buckets:
        for sizes in bucket.dims, {dim: ceil_div(2 * size, 3) for dim, size in bucket.dims.items()}:
            calls = [drawn(plan, plan.inputs, sizes, seed) for seed in range(2)]
            for inputs in calls:
                assert not differing(
                    c_outputs(context, sizes, inputs), python_outputs(loaded, sizes, inputs)
                ), sizes


def few_buckets(path):
    """The smallest and the largest, or one for a whole network, whose kernels take long to compile."""
    spec = load_spec(path)
    return {
        dim: [sizes[len(sizes) // 2]] if len(spec.lines) > 16 else sorted({sizes[0], sizes[-1]})
        for dim, sizes in spec.dims.items()
    }


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.stem)
def test_a_bundled_spec(spec, tmp_path):
    plan = kimectl.compile(spec, dims=few_buckets(spec))
    library, weights = Library(plan, tmp_path), drawn(plan, plan.weights, {})
    path = tmp_path / "plan.kime" if sum(each.bytes for each in plan.weights) < LARGEST_FILE else None
    with kimectl.load(plan) as loaded:
        if weights:
            turned = {each.name: weights[each.name].T for each in plan.weights if each.transpose}
            loaded.refit(weights | turned)
        if path:
            loaded.save(path)
        with library.load(path) as exported:
            if not path:
                exported.refit_weights(weights)
            assert_same_in_every_bucket(plan, loaded, exported.context())


@pytest.mark.parametrize("name", ["format-1-folds", "format-1-quantized", "format-2", "format-2-state"])
def test_a_stored_plan(name, tmp_path):
    plan = read_plan(path := GOLDEN / f"{name}.kime")
    with kimectl.load(plan) as loaded, Library(plan, tmp_path).load(path) as exported:
        assert_same_in_every_bucket(plan, loaded, exported.context())


def saved(plan, folder):
    """The library, and the file."""
    plan.save(folder / "plan.kime")
    return Library(plan, folder), folder / "plan.kime"


def test_a_plan_for_an_older_gpu(tmp_path):
    plan = with_random_weights(compiled(MIXED, "sm_80"))
    library, path = saved(plan, tmp_path)
    with kimectl.load(plan) as loaded, library.load(path) as exported:
        assert_same_in_every_bucket(plan, loaded, exported.context())


def test_a_whole_encoder(tmp_path):
    seeded(tmp_path / "model", "BertModel")
    plan = kimectl.compile(tmp_path / "model", dtype="f16", dims={"tokens": [32, 256]})
    library, path = saved(plan, tmp_path)
    with kimectl.load(plan) as loaded, library.load(path) as exported:
        context = exported.context()
        assert_same_in_every_bucket(plan, loaded, context)
        sizes = {"tokens": 40, "sequences": 3}
        inputs, outputs = drawn(plan, plan.inputs, sizes), blank(plan, sizes)
        wanted, unwanted = python_outputs(loaded, sizes, inputs), plan.outputs[0].name
        del wanted[unwanted], outputs[unwanted]
        context.enqueue(sizes, inputs | outputs | {unwanted: None})
        assert wanted and not differing(outputs, wanted)


def test_a_decoders_steps_on_two_streams_in_turn(tmp_path):
    seeded_decoder(tmp_path / "model")
    plan = kimectl.compile(tmp_path / "model", dtype="f16", dims={"tokens": [8, 128], "sequences": 128})
    library, path = saved(plan, tmp_path)
    ids, steps, calls = np.random.default_rng(0).integers(VOCABULARY, size=(3, 80)), (PREFILL, *CACHED), []
    with kimectl.load(plan, state={"pages": 9}) as loaded:

        def recorded(**arrays):
            sizes = {"tokens": len(arrays["input_ids"]), "sequences": len(arrays["ends"])}
            inputs = {each.name: on_device(each, arrays[each.name]) for each in plan.inputs}
            calls.append((sizes, inputs, python_outputs(loaded, sizes, inputs), blank(plan, sizes)))
            return {name: each.cpu().numpy() for name, each in calls[-1][2].items()}

        recorded.inputs = plan.inputs
        assert len(list(stepped_logits(recorded, ids, steps))) == len(steps)
    streams = [torch.cuda.Stream() for _ in range(2)]
    with library.load(path, state=[9]) as exported:
        contexts = [exported.context(stream.cuda_stream) for stream in streams]
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            stall()  # the second step must not overtake the first
        for number, (sizes, inputs, _, outputs) in enumerate(calls):
            contexts[number % 2].enqueue(sizes, inputs | outputs)
        for context in contexts:
            context.synchronize()
    assert [differing(outputs, wanted) for _, _, wanted, outputs in calls] == [[]] * len(steps)


def test_state_is_reset_and_never_left_stale(tmp_path):
    plan = read_plan(path := GOLDEN / "format-2-state.kime")
    sizes = plan.programs[0].buckets[0].dims
    inputs, library, stream = drawn(plan, plan.inputs, sizes), Library(plan, tmp_path), torch.cuda.Stream()
    with kimectl.load(plan) as loaded:
        first, second = (python_outputs(loaded, sizes, inputs) for _ in range(2))
    assert differing(first, second)
    with pytest.raises(Refused, match="BAD_ARGUMENT: pages takes a number from 1"):
        library.load(path, state=[0])
    with library.load(path) as exported:
        context = exported.context(stream.cuda_stream)
        exported.refit(path)  # no call has written the state yet
        assert not differing(c_outputs(context, sizes, inputs), first)
        exported.refit(path, KEEP_STATE)
        assert not differing(c_outputs(context, sizes, inputs), second)
        exported.refit(path)
        with pytest.raises(Refused, match=r"STALE_STATE: .* was refitted"):
            context.enqueue()
        context.reset_state()
        outputs = c_outputs(context, sizes, inputs)
        assert not differing(outputs, first)
        graph = captured_in(stream, context.enqueue)
        graph.replay()
        assert not differing(outputs, second)
        with pytest.raises(Refused, match="STALE_STATE: a graph has captured"):
            exported.refit(path)


def captured_in(stream, call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph


@pytest.fixture(params=SMALL)
def small(request, tmp_path):
    """A plan on both sides, with inputs for a part-filled bucket."""
    plan = with_random_weights(compiled(SMALL[request.param]))
    library, path = saved(plan, tmp_path)
    sizes = {"tokens": 50}
    with kimectl.load(plan) as loaded, library.load(path) as exported:
        inputs = drawn(plan, plan.inputs, sizes)
        wanted = python_outputs(loaded, sizes, inputs)
        yield SimpleNamespace(
            plan=plan, path=path, loaded=loaded, exported=exported, sizes=sizes, inputs=inputs, wanted=wanted
        )


def refitted_file(small, path):
    """Gives Python's side other weights, and saves them. It returns them as the plan file holds them."""
    weights = drawn(small.plan, small.plan.weights, {}, seed=1)
    small.loaded.refit(
        weights | {each.name: weights[each.name].T for each in small.plan.weights if each.transpose}
    )
    small.loaded.save(path)
    return weights


def test_a_first_call_can_be_captured_and_its_graph_sees_a_refit(small, tmp_path):
    stream, outputs = torch.cuda.Stream(), blank(small.plan, small.sizes)
    context = small.exported.context(stream.cuda_stream)

    def call():
        context.enqueue(small.sizes, small.inputs | outputs)
        for refused in context.synchronize, lambda: small.exported.refit(small.path):
            with pytest.raises(Refused, match="IN_CAPTURE"):
                refused()

    graph = captured_in(stream, call)
    assert not differing(outputs, blank(small.plan, small.sizes))
    c_outputs(context, {"tokens": 3}, drawn(small.plan, small.plan.inputs, {"tokens": 3}))
    graph.replay()
    assert not differing(outputs, small.wanted)

    refitted_file(small, tuned := tmp_path / "tuned.kime")
    content = bytearray(tuned.read_bytes())
    content[-1] ^= 1
    (tmp_path / "damaged.kime").write_bytes(content)
    with pytest.raises(Refused, match="DAMAGED_FILE"):
        small.exported.refit(tmp_path / "damaged.kime")
    graph.replay()
    assert not differing(outputs, small.wanted)
    small.exported.refit(tuned)
    graph.replay()
    assert differing(outputs, small.wanted)
    assert not differing(outputs, python_outputs(small.loaded, small.sizes, small.inputs))


def test_a_refit_from_memory_comes_after_earlier_calls(small, tmp_path):
    stream, outputs = torch.cuda.Stream(), blank(small.plan, small.sizes)
    context, weights = (
        small.exported.context(stream.cuda_stream),
        refitted_file(small, tmp_path / "tuned.kime"),
    )
    name = small.plan.weights[-1].name
    spoiled = weights[name].clone()
    spoiled.view(-1)[-1] = torch.nan
    refusals = {
        "has NaN": weights | {name: spoiled},
        "NaN; did": weights | {name: spoiled.cpu()},
        "is not given": {},
        "has no weight 'other'": {"other": spoiled},
        "bytes of f16, not": weights | {name: spoiled[1:]},
    }
    for cause, given in refusals.items():
        with pytest.raises(Refused, match=f"BAD_ARGUMENT: .*{cause}"):
            small.exported.refit_weights(given)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        stall()
    context.enqueue(small.sizes, small.inputs | outputs)
    small.exported.refit_weights({name: weights.pop(name)}, PARTIAL)
    small.exported.refit_weights({name: each.cpu() for name, each in weights.items()}, PARTIAL)
    assert not differing(outputs, small.wanted)
    found = c_outputs(context, small.sizes, small.inputs)
    assert not differing(found, python_outputs(small.loaded, small.sizes, small.inputs))


def test_a_callers_arena_is_all_that_a_context_uses_and_bad_calls_are_refused(small):
    exported, margin = small.exported, 4096
    size = exported.arena_bytes([50])
    assert 0 < size < exported.arena_bytes()
    memory = torch.full((size + 2 * margin,), 0xA5, dtype=torch.uint8, device=DEVICE)
    for cause, arena in ("the arena has", memory[: size - 1]), ("not aligned to 256", memory[16:]):
        with pytest.raises(Refused, match=cause):
            exported.context(most=[50], arena=arena)
    context = exported.context(most=[50], arena=memory[margin:-margin])
    outputs, x = blank(small.plan, small.sizes), small.inputs["x"]
    first, tensors = next(iter(outputs)), small.inputs | outputs
    refusals = {
        "has no sizes": (None, {}),
        "'x' is not bound": (small.sizes, {}),
        "most_sizes": ({"tokens": 200}, tensors),
        "outside the plan's buckets": ({"tokens": -1}, tensors),
        "'x' needs": ({"tokens": 51}, tensors),
        "'x' is not aligned": (small.sizes, {"x": x.view(-1)[1:]}),
    }
    if not small.plan.programs[0].movers:
        refusals["overlaps 'x'"] = small.sizes, tensors | {first: x}
    for cause, call in refusals.items():
        with pytest.raises(Refused, match=f"BAD_ARGUMENT: .*{cause}"):
            context.enqueue(*call)
    context.enqueue({"tokens": 0}, dict.fromkeys(tensors))
    assert bool((memory == 0xA5).all()) and not differing(outputs, blank(small.plan, small.sizes))
    assert not differing(c_outputs(context, small.sizes, small.inputs), small.wanted)
    touched = memory != 0xA5
    assert touched.any() and not touched[:margin].any() and not touched[-margin:].any()


def test_two_contexts_on_two_streams_and_threads(small):
    streams, start = [torch.cuda.Stream() for _ in range(2)], threading.Barrier(2)
    sizes = [{"tokens": tokens} for tokens in np.random.default_rng(0).integers(1, 257, 40).tolist()]
    inputs = [drawn(small.plan, small.plan.inputs, each, seed) for seed, each in enumerate(sizes)]
    outputs = [blank(small.plan, each) for each in sizes]
    torch.cuda.synchronize()

    def serve(number):
        """In a new thread, which has no current CUDA context."""
        context = small.exported.context(streams[number].cuda_stream)
        start.wait(60)
        for index in range(number, len(sizes), 2):
            context.enqueue(sizes[index], inputs[index] | outputs[index])
        context.synchronize()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(serve, range(2)))
    for each, given, found in zip(sizes, inputs, outputs, strict=True):
        assert not differing(found, python_outputs(small.loaded, each, given)), each


@pytest.mark.parametrize("device_sizes", [False, True])
def test_a_fault_is_an_error_until_it_is_collected(device_sizes, tmp_path):
    plan = with_random_weights(compiled(f"{LOOKUP}device_sizes: {str(device_sizes).lower()}\n"))
    library, path = saved(plan, tmp_path)
    good, bad = ({"ids": torch.tensor([1, last, 2], dtype=torch.int32, device=DEVICE)} for last in (9, 12))
    sizes, message = {"tokens": 3}, "DEVICE_FAULT: the id 12 is outside its table, which has 10 rows"
    with kimectl.load(plan) as loaded, library.load(None) as exported:
        context, other, outputs = exported.context(), exported.context(), blank(plan, sizes)
        with pytest.raises(Refused, match="NO_WEIGHTS: lookup has no values for 'table'"):
            context.enqueue(sizes, bad | outputs)
        exported.refit(path)
        context.enqueue()
        other.synchronize()
        with pytest.raises(Refused, match=f"{message}, in an earlier call"):
            context.enqueue(sizes, good)
        with pytest.raises(Refused, match=f"{message}$"):
            context.synchronize()
        assert not differing(c_outputs(context, sizes, good), python_outputs(loaded, sizes, good))


def test_the_example_built_by_cmake(tmp_path):
    plan = with_random_weights(compiled(MLP))
    plan.save(tmp_path / "mlp.kime")
    example = build_with_cmake(export(plan, tmp_path / "project", "mlp")) / "mlp_example"
    x = random_inputs(plan, {"tokens": 37})["x"]
    (tmp_path / "x.bin").write_bytes(x.tobytes())
    printed = run(example, "mlp.kime", "tokens=37", "x=x.bin", "y=y.bin", cwd=tmp_path)
    assert printed == f"y: {37 * 256} values of f16\n"
    with kimectl.load(plan) as loaded:
        assert (tmp_path / "y.bin").read_bytes() == loaded(x=x).tobytes()
