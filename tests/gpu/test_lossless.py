"""Lossless weights keep every bit: in their slots, in each kernel that reads them, and through refits."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import kimectl
from kimectl import MachineError
from kimectl.base.tensors import CELL_BYTES
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.spec.load import spec_from_dict
from kimectl.verify.once import with_random_weights
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools
from tests.decoder_folders import assert_steps_accurate, seeded_decoder
from tests.exported_plans import UNCHECKED, Library
from tests.gpu.checks import covering, expected, faults
from tests.gpu.serving_plans import captured, stall
from tests.gpu.test_quantized_weights import on_gpu
from tests.host.product_specs import GATED_GROUPS
from tests.lossless_cases import (
    BF16,
    every_pattern,
    experts,
    few_lossless_rows,
    lossless,
    mixed,
    product,
    tables,
    with_mixed_values,
    with_values,
)
from tests.perf.exponents import spills, trained

GATED = "silu(linear(x, w)) * linear(x, v)"
SHAPE = (1000, 200)
IDENTITY = np.eye(SHAPE[1]).astype(BF16)


@cache
def identity_plan():
    """Given IDENTITY, it gives w transposed."""
    return kimectl.compile(product(*SHAPE, [SHAPE[1]]))


def plans_of(spec, target, family, most=None):
    """A plan for each of a few choices of this family, at the last launch."""
    selection = Selection(spec, lower(spec, target), target)
    selection.choose_by_model()
    site = selection.chains[-1][-1]
    first, *others = [each for each in selection.ranked(site) if each.family == family]
    choices = [first, *covering(others + first.variants(site.task, site.dims), [first])][:most]
    for choice, built in zip(choices, selection.build((site, each) for each in choices), strict=True):
        selection.choose(site, choice, built)
        yield str(choice), assemble_plan(spec, [selection], {})


def held(loaded, folder):
    loaded.save(folder / "saved.kime")
    return read_plan(folder / "saved.kime").values["w"].rows(0, loaded.weights[0].rows)


def assert_same_bits(found, wanted):
    np.testing.assert_array_equal(found.view(np.uint16), wanted.view(np.uint16))


def assert_same_values(found, wanted):
    """Any NaN is the same, and so is either zero."""
    np.testing.assert_array_equal(found.astype(np.float32), wanted.astype(np.float32))


def from_gpu(tensor):
    return tensor.float().cpu().numpy()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_every_pattern_is_read_back_and_expanded(arch, tmp_path):
    w = every_pattern(192)
    plan = with_values(kimectl.compile(tables(*w.shape), arch=arch), w=w)
    with kimectl.load(plan) as loaded:
        assert_same_bits(held(loaded, tmp_path), w)
        assert loaded.memory.weights == plan.programs[0].weight_bytes + (spills(w) + 1) * CELL_BYTES
        found = loaded(ids=np.arange(len(w), dtype=np.int32)[::-1].copy(), ones=np.ones(192, BF16))
        numbers = ~np.isnan(w.astype(np.float32))
        for values in (found["picked"][::-1], found["whole"]):
            assert_same_values(values, w)
            assert_same_bits(values[numbers], w[numbers])
        loaded.refit({"w": on_gpu(w[::-1].T).t()}, check=False)
        assert_same_bits(held(loaded, tmp_path), w[::-1])


@pytest.mark.parametrize(("family", "tokens"), [("decode", 16), ("decode", 128), ("gemv", 8), ("gemv", 1)])
def test_every_pattern_reaches_the_tensor_cores(gpu, family, tokens):
    w = every_pattern()
    spec = spec_from_dict(product(*w.shape, [tokens], device_sizes=family == "gemv"))
    ((_, plan),) = plans_of(spec, gpu.target, family, most=1)
    with kimectl.load(with_values(plan, w=w)) as loaded:
        found = np.concatenate([loaded(x=x) for x in np.eye(128).astype(BF16).reshape(-1, tokens, 128)]).T
    # Zero times another column's infinity or NaN spoils a sum.
    wild = ~np.isfinite(wanted := w.astype(np.float32))
    assert_same_values(found, np.where(wild.sum(1, keepdims=True) > wild, np.nan, wanted))


def assert_each_is_right(spec, target, family, most):
    plans, (tokens,) = dict(plans_of(spec, target, family, most)), spec.dims["m"]
    first = with_random_weights(with_mixed_values(next(iter(plans.values()))))
    cases = [expected(first, {"m": rows}) for rows in {tokens, tokens // 3 + 1}]
    wrong = {choice: faults(replace(plan, values=first.values), cases) for choice, plan in plans.items()}
    assert {choice: found for choice, found in wrong.items() if found} == {}


@pytest.mark.parametrize(
    "document",
    [
        product(328, 2048, [13]),
        product(203, 1003, [60], GATED),
        product(712, 320, [700], GATED),
        experts(GATED_GROUPS, [40], 7, 192, 256),
    ],
    ids=["few rows", "ragged", "many rows", "experts"],
)
def test_decodes_configurations_are_right(gpu, document):
    assert_each_is_right(spec_from_dict(document), gpu.target, "decode", most=5)


@pytest.mark.parametrize("name", ["residual", "one ragged step", "gated", "siblings"])
def test_gemvs_configurations_are_right(gpu, name):
    assert_each_is_right(few_lossless_rows(name), gpu.target, "gemv", most=6)


def test_siblings_and_a_pair_each_find_their_own_spills():
    document = product(*SHAPE, [SHAPE[1]]) | {"outputs": ["y", "z", "larger"]}
    document["weights"] |= {name: lossless(*SHAPE) for name in "uvt"}
    document["inputs"]["other"] = document["inputs"]["x"]
    document["ops"] |= {"z": "linear(x, u)", "larger": "maximum(linear(other, v), linear(other, t))"}
    values = {name: mixed(SHAPE, seed, spilled=0.3) for seed, name in enumerate("wuvt")}
    plan = with_values(kimectl.compile(document), **values)
    assert len(plan.programs[0].buckets[0].steps) == 2
    with kimectl.load(plan) as loaded:
        found = loaded(x=IDENTITY, other=IDENTITY)
    for name, wanted in (
        ("y", values["w"]),
        ("z", values["u"]),
        ("larger", np.maximum(values["v"], values["t"])),
    ):
        assert_same_values(found[name].T, wanted)


def test_a_portable_plan_expands_its_weight():
    w = mixed(SHAPE, spilled=0.5)
    plan = kimectl.compile(product(*SHAPE, [SHAPE[1]]), arch="sm_90")
    with kimectl.load(with_values(plan, w=w)) as loaded:
        assert_same_values(loaded(x=IDENTITY).T, w)


def test_a_captured_graph_follows_a_table_that_grows_and_shrinks(tmp_path):
    import torch

    plan, x, stream = identity_plan(), on_gpu(IDENTITY), torch.cuda.Stream()
    with kimectl.load(with_values(plan, w=trained(SHAPE))) as loaded:
        y = loaded(x=x)
        graph = captured(lambda: loaded(x=x, out={"y": y}))
        forms = (np.asarray, on_gpu, lambda w: on_gpu(w.astype(np.float32)), np.asarray, on_gpu)
        for seed, (spilled, form) in enumerate(zip((0.3, 1, 0.5, 0.05, 0), forms, strict=True)):
            w, before = mixed(SHAPE, seed, spilled), held(loaded, tmp_path).copy()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):  # this call still needs the old table
                stall()
                late = loaded(x=x)
            loaded.refit({"w": form(w)}, check=bool(seed % 2))
            graph.replay()
            torch.cuda.synchronize()
            assert_same_values(from_gpu(late).T, before)
            assert_same_values(from_gpu(y).T, w)
            table = loaded.memory.weights - plan.programs[0].weight_bytes
            assert table == ((spills(w) + 1) * CELL_BYTES if spilled > 0.2 else 0)


def test_a_refused_refit_changes_nothing(tmp_path):
    w, spoiled = mixed(SHAPE, spilled=0.5), mixed(SHAPE, 1, spilled=1)
    spoiled[-1, -1] = np.nan
    with kimectl.load(with_values(identity_plan(), w=w)) as loaded:
        with pytest.raises(kimectl.InputError, match="NaN"):
            loaded.refit({"w": on_gpu(spoiled)})
        assert_same_bits(held(loaded, tmp_path), w)


@pytest.mark.alone
def test_a_refit_that_lacks_memory_leaves_the_old_weights_whole():
    import torch

    document = product(8192, 8192, [1], "linear(x, v) + linear(x, w)")
    calm = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    wild = torch.randint(-(2**15), 2**15, calm.shape, device="cuda", dtype=torch.int16).view(calm.dtype)
    negated, x = -calm, np.ones((1, 8192), BF16)
    with kimectl.load(kimectl.compile(document)) as loaded:
        loaded.refit({"w": calm, "v": calm})
        before = loaded(x=x)
        with loaded.context, ExitStack() as hoard:
            for size in (1 << 30, 1 << 26, 1 << 23):
                with suppress(MachineError):
                    while True:
                        hoard.enter_context(DeviceMemory(size, "the test"))
            with pytest.raises(MachineError, match="the outliers of 'v'"):
                loaded.refit({"w": negated, "v": wild}, check=False)
        assert_same_bits(loaded(x=x), before)


def test_the_benchmarks_copies_share_a_table():
    plan = with_values(identity_plan(), w=mixed(SHAPE, spilled=1))
    spec, dims = spec_from_dict(dict(plan.spec)), {"m": SHAPE[1]}
    tested = PlanUnderTest(plan, DeviceReference(DeviceTools(), spec, dims, plan.values), 1 << 20)
    assert not tested.verify().fault
    tested.guarded.poison(["y"])
    tested.enqueue(tested.guarded.rotation[-1])
    assert not tested.judge_again().fault


def test_a_tied_decoder_is_as_accurate_as_transformers(tmp_path):
    original = seeded_decoder(tmp_path, tie_word_embeddings=True)
    plan = kimectl.compile(tmp_path, quantize="lossless", dims={"tokens": [8, 128], "sequences": 128})
    with kimectl.load(plan) as loaded:
        assert_steps_accurate(loaded, original, "bf16", "cuda")


def test_the_c_runtime_loads_and_refits_tables(tmp_path):
    import torch

    plan, first = identity_plan(), mixed(SHAPE, spilled=0.5)
    with_values(plan, w=first).save(path := tmp_path / "plan.kime")
    tensors = {"x": on_gpu(IDENTITY), "y": on_gpu(np.zeros(SHAPE[::-1], BF16))}
    with Library(plan, tmp_path).load(path) as exported:
        context = exported.context()

        def assert_holds(w):
            torch.cuda.synchronize()
            context.enqueue({"m": SHAPE[1]}, tensors)
            context.synchronize()
            assert_same_values(from_gpu(tensors["y"]).T, w)

        assert_holds(first)
        for seed, (spilled, device) in enumerate(((1, "cuda"), (0.05, "cpu"), (0.6, "cpu"), (0, "cuda")), 1):
            given = on_gpu(w := mixed(SHAPE, seed, spilled)).to(device)
            torch.cuda.synchronize()
            exported.refit_weights({"w": given}, UNCHECKED * (seed % 2))
            assert_holds(w)
        exported.refit(path)
        assert_holds(first)
