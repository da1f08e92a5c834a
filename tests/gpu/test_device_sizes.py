"""One graph for all of a bucket's sizes and addresses, and the faults that its kernels report."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kimectl
from kimectl import InputError, Memory
from kimectl.plan.summary import predict_memory
from kimectl.runtime.core.resources import set_bytes
from kimectl.spec.check import check_spec
from kimectl.verify.once import with_random_weights
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.serving_plans import assert_right as assert_result
from tests.gpu.serving_plans import captured, compiled, loaded, on_gpu, on_host, stall, weights
from tests.sized_specs import ENCODER, ROWS

pytest_plugins = ["tests.gpu.serving_fixtures"]

# The same kernels but for their sizes, launched at each call's own.
PLAIN = ENCODER.replace("device_sizes: true", "")
OUTSIDE = "the id 100 is outside its table, which has 100 rows"


def call(tokens, sequences=3, seed=0, outside=False):
    random = np.random.default_rng([seed, tokens])
    ids = random.integers(0, 100, tokens)
    ids[-1:] = 100 if outside else 99
    return {
        "ids": ids,
        "keep": (random.random((tokens, 1)) < 0.8) | outside,
        "skip": random.standard_normal((tokens, 128)).astype(np.float16),
        "ends": np.sort(random.integers(0, tokens + 1, sequences)).astype(np.int32),
    }


def same(result, wanted):
    return all(on_host(result[name]).tobytes() == on_host(wanted[name]).tobytes() for name in wanted)


@pytest.fixture
def encoder():
    with loaded(ENCODER) as plan:
        yield plan


def test_one_graph_serves_each_size_and_address_whatever_the_arena_holds(torch, encoder):
    encoder.warm()
    memory, (lane,) = encoder.memory, encoder._engine._lanes.values()
    graphs = dict(lane.fixed)
    for step, tokens in enumerate([512, 1, 33, 32, 511, 7, 129, 128, 65, 300, 2]):
        sequences = 1 + 5 * step % 16
        given = on_gpu(call(tokens, sequences, step))
        room = torch.full((tokens + 2 * step + 1, 128), 77.0, dtype=torch.float16, device="cuda")
        set_bytes(lane.arena.address, 0xFF, lane.arena.bytes, 0)
        result = encoder(given, out={"states": room[step : step + tokens]})
        assert_result(ENCODER, result, given)
        assert (room[:step] == 77).all() and (room[step + tokens :] == 77).all()
        assert same(encoder(call(tokens, sequences, step)), result)
    encoder.check()
    assert lane.fixed == graphs and len(graphs) == 4
    assert memory == predict_memory(compiled(ENCODER), compiled(ENCODER).programs[0]) and not memory.scratch


def test_calls_in_a_row_keep_their_own_sizes_and_addresses(torch, encoder):
    calls = [on_gpu(call(tokens, 1 + tokens % 16)) for tokens in range(1, 512, 13)]
    wanted = [encoder({name: on_host(array) for name, array in each.items()}) for each in calls]
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            stall()
            # The arena grows on the way, with work in it.
            results = [encoder({name: array.clone() for name, array in each.items()}) for each in calls * 2]
        torch.cuda.synchronize()
        assert [same(*pair) for pair in zip(results, wanted * 2, strict=True)] == [True] * len(results)


def test_no_token_still_gives_each_sequence_its_zeros(encoder):
    for given in (call(0), on_gpu(call(0))):
        encoder(on_gpu(call(9)))
        result = encoder(given)
        assert result["states"].shape == (0, 128)
        assert on_host(result["pooled"]).tolist() == [[0] * 128] * 3


def test_a_captured_call_gives_the_eager_bits_and_sees_refits(encoder):
    given, results = on_gpu(call(70)), []
    encoder(given)
    graph = captured(lambda: results.append(encoder(given)))
    for seed in (1, 2):
        encoder.refit(on_gpu(weights(ENCODER, seed)))
        eager = encoder(given)
        graph.replay()
        assert_result(ENCODER, eager, given, weights(ENCODER, seed))
        assert same(results[0], eager)


def test_threads_and_streams_do_not_meet(torch, encoder):
    calls = [call(40 + 50 * index, seed=index) for index in range(6)]
    wanted = [encoder(each) for each in calls]

    def serve(index):
        with torch.cuda.stream(torch.cuda.Stream() if index % 3 else torch.cuda.default_stream()):
            given = calls[index] if index == 5 else on_gpu(calls[index])
            return all(same(each, wanted[index]) for each in [encoder(given) for _ in range(30)])

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(serve, range(6)))


def test_a_call_after_the_first_is_still_checked(torch, encoder):
    given = on_gpu(call(8))
    encoder(given)
    for change, out, message in [
        ({"skip": given["skip"].cpu()}, {}, "not on a GPU"),
        ({"skip": given["skip"].float()}, {}, "must be f16"),
        ({}, {"states": given["skip"]}, "overlaps"),
        (on_gpu(call(513)), {}, "outside the plan's buckets"),
    ]:
        with pytest.raises(InputError, match=message):
            encoder(given | change, out=out)
    encoder.close()
    with pytest.raises(InputError, match="closed"):
        encoder(given)
    assert encoder.memory == Memory(0, 0, 0)


@pytest.mark.parametrize("spec", [ENCODER, PLAIN], ids=["fixed", "plain"])
def test_a_fault_is_raised_once_and_only_where_it_was_made(torch, spec):
    good, bad, other = on_gpu(call(20)), on_gpu(call(20, outside=True)), torch.cuda.Stream()
    with loaded(spec) as plan:
        with pytest.raises(InputError, match=f"^{OUTSIDE}"):
            plan(call(20, outside=True))
        assert_result(spec, wanted := plan(call(20)), good)
        out = plan(good)
        plan(bad)
        with pytest.raises(InputError, match=f"^{OUTSIDE}"):
            plan.check()
        plan.check()

        for _ in range(3):
            plan(good, out=out)
        plan(bad)
        torch.cuda.synchronize()
        assert same(plan(call(20)), wanted)
        plan(good, stream=other)
        plan.check(other)
        with pytest.raises(InputError, match=f"in an earlier call on this stream, {OUTSIDE}"):
            plan(good, out=out)
        assert same(plan(good, out=out), wanted)

        graph = captured(lambda: plan(bad))
        plan.check()
        graph.replay()
        with pytest.raises(InputError, match=OUTSIDE):
            plan.check()


def test_the_ids_of_an_earlier_longer_call_are_no_fault(encoder):
    with pytest.raises(InputError, match=OUTSIDE):
        encoder(call(30, outside=True))
    assert_result(ENCODER, encoder(call(29)), call(29))


def test_arrays_of_another_library_wait_and_raise_their_own_fault(encoder):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def foreign(arrays):
        return {name: Foreign(tensor) for name, tensor in arrays.items()}

    out = encoder(on_gpu(call(21)))
    with pytest.raises(InputError, match=f"^{OUTSIDE}"):
        encoder(foreign(on_gpu(call(21, outside=True))), out=foreign(out))
    encoder(foreign(on_gpu(call(21, seed=1))), out=foreign(out))
    assert_result(ENCODER, out, call(21, seed=1))


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("m", [64, 2000])
def test_every_kind_of_configuration_skips_the_rows_past_the_call(write_spec, gpu, name, m):
    assert_every_kind_is_right(write_spec(device_sizes=True, dims={"m": [m]}, **ROWS[name]), gpu, m)


@pytest.mark.parametrize("name", ROWS)
def test_the_portable_product_skips_them_too(write_spec, name):
    plan = kimectl.compile(write_spec(device_sizes=True, dims={"m": [700]}, **ROWS[name]), arch="sm_80")
    assert_right(plan, *({"m": m} for m in (700, 1, 129)))


def test_a_convolution_skips_the_images_past_the_call(compile_spec):
    plan = compile_spec(
        device_sizes=True,
        dims={"n": [40]},
        inputs={"x": {"shape": ["n", 3, 32, 32], "layout": "nchw"}},
        weights={"patch": [128, 3, 16, 16], "w": [64, 128, 3, 3]},
        ops={"p": "conv2d(x, patch, stride=16)", "y": "conv2d(p, w, padding=1)"},
    )
    assert_right(plan, *({"n": n} for n in (40, 1, 17)))


@pytest.mark.parametrize("dims", [{"tokens": 512, "sequences": 16}, {"tokens": 77, "sequences": 3}])
def test_verifying_holds_only_the_live_lines(dims, monkeypatch):
    plan = compiled(ENCODER)
    reference, held = DeviceReference(DeviceTools(), check_spec(plan.spec, plan.name), dims), []
    compare = reference.compare

    def counting(*arguments):
        held.append(len(reference._live.held.keys() & reference.lines.keys()))
        return compare(*arguments)

    monkeypatch.setattr(reference, "compare", counting)
    assert PlanUnderTest(plan, reference, rotation_bytes=0).verify().fault == ""
    assert len(held) > 10 and max(held) <= 5


def test_run_reports_a_fault_and_checks_the_lines(cli, tmp_path):
    from kimectl.tensorio.safetensors import write_tensors

    with_random_weights(compiled(ENCODER)).save(tmp_path / "a.kime")
    write_tensors(tmp_path / "bad.safetensors", call(5, outside=True))
    done = cli("run", "a.kime", "--inputs", "bad.safetensors")
    assert done.returncode == 2 and OUTSIDE in " ".join(done.stderr.split())
    done = cli("run", "a.kime", "--check", "--set", "tokens=50")
    assert done.returncode == 0, done.stderr


def test_bench_and_profile_take_the_movers_in_and_group_the_layers(cli, write_spec):
    sizes = ("--set", "tokens=100", "--set", "sequences=4")
    done = cli("bench", write_spec(ENCODER), *sizes, "--lines")
    assert done.returncode == 0, done.stdout + done.stderr
    done = cli("profile", "spec.yaml", *sizes, COLUMNS="200")
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(row in done.stdout for row in ("(inputs)", "layer.*.h ×4", "(outputs)"))


def test_a_model_is_tuned_as_a_chain_and_its_lock_rebuilds_it(write_spec, tmp_path):
    spec, lock, warnings = write_spec(ENCODER.replace("[4, 16]", "[16]")), tmp_path / "spec.lock", []
    tuned = kimectl.compile(spec, tune=True, lock=lock, warn=warnings.append)
    assert all(step.tuned for bucket in tuned.programs[0].buckets for step in bucket.steps)
    assert kimectl.compile(spec, lock=lock, warn=warnings.append).key == tuned.key
    assert warnings == []
    with kimectl.load(tuned) as plan:
        plan.refit(weights(ENCODER))
        for tokens in (20, 300):
            assert_result(ENCODER, plan(call(tokens)), call(tokens))
