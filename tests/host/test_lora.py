"""Merging an adapter into a plain spec's weights: the rounding, swapping, and what is refused."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.base.dtypes import DType, round_to_odd
from kimectl.checkpoints.refit import refit
from kimectl.ir.evaluation import round_to
from kimectl.plan.file import read_plan
from kimectl.tensorio.casts import convert
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from tests.adapters import held, write_adapter
from tests.host.codeless_plans import codeless
from tests.host.quantized_samples import with_zero_points

LAYERS = {"mlp.up": (96, 64), "mlp.down": (64, 96)}
UP_A, UP_B = (f"base_model.model.mlp.up.lora_{factor}.weight" for factor in "AB")


def plan_of(dtype="bf16", inner=96, hidden=64, **up):
    weights = {
        "up": {"shape": [inner, hidden], "from": "mlp.up.weight"} | up,
        "down": {"shape": [hidden, inner], "from": "mlp.down.weight"},
        "gain": {"shape": [hidden], "from": "norm.weight"},
    }
    ops = {"y": "linear(linear(x, up), down) * gain"}
    return codeless({"dtype": dtype, "inputs": {"x": [2, hidden]}, "weights": weights, "ops": ops})


def tensors_of(plan):
    random = np.random.default_rng(0)
    return {each.source: random.normal(0, 0.1, each.stored_shape).astype("f4") for each in plan.weights}


@pytest.fixture
def base(tmp_path):
    write_tensors(tmp_path / "base.safetensors", tensors_of(plan_of()))
    return tmp_path / "base.safetensors"


@pytest.fixture
def adapter(tmp_path):
    write_adapter(tmp_path / "adapter", LAYERS)
    return tmp_path / "adapter"


def saved(loaded, folder):
    loaded.save(folder / "saved.kime")
    return (folder / "saved.kime").read_bytes()


def edit(adapter, change):
    path = adapter / "adapter_model.safetensors"
    tensors = {key: np.array(array) for key, array in read_tensors(path).items()}
    change(tensors)
    write_tensors(path, tensors)


@pytest.mark.parametrize(("dtype", "transpose"), [("bf16", False), ("f16", False), ("bf16", True)])
def test_the_sum_is_rounded_once(tmp_path, dtype, transpose):
    plan = plan_of(dtype, 4200, 1056 if dtype == "bf16" else 64, transpose=transpose)
    tensors = tensors_of(plan)
    write_tensors(tmp_path / "base.safetensors", tensors)
    changes = write_adapter(tmp_path / "a", {"mlp.up": plan.weights[0].shape}, fan_in_fan_out=transpose)
    given = tensors["mlp.up.weight"].T if transpose else tensors["mlp.up.weight"]
    exact, kind = given + changes["mlp.up.weight"], plan.weights[0].dtype
    found = held(refit(plan, tmp_path / "base.safetensors", lora=tmp_path / "a"))["up"]
    assert np.array_equal(found, round_to(exact, kind))
    assert not np.array_equal(found, exact.astype("f4").astype(kind.numpy))


def test_f64_becomes_bf16_as_by_rounding_to_odd():
    ties = (np.arange(1 << 16, dtype="u4") << 16 | 0x8000).view("f4")
    with np.errstate(all="ignore"):
        values = ties[np.isfinite(ties)].astype("f8") * np.array([[1], [1 + 1e-12], [1 - 1e-12], [1e200]])
        wanted = round_to_odd(values).astype(DType.BF16.numpy)
    assert convert(values, DType.BF16).tobytes() == wanted.tobytes()
    assert convert(values.T, DType.BF16).tobytes() == wanted.T.tobytes()


@pytest.mark.parametrize("as_dict", [False, True])
def test_swapping_leaves_nothing_of_the_last_adapter(tmp_path, base, adapter, as_dict):
    weights = read_tensors(base) if as_dict else base
    write_adapter(tmp_path / "other", {"mlp.up": LAYERS["mlp.up"]}, 2)
    swapped, seen = kimectl.load(plan_of(), "cpu"), set()
    for lora in (None, adapter, adapter, tmp_path / "other", None):
        fresh = kimectl.load(plan_of(), "cpu")
        for loaded in (swapped, fresh):
            loaded.refit(weights, lora=lora)
        assert saved(swapped, tmp_path) == saved(fresh, tmp_path)
        seen.add(saved(fresh, tmp_path))
    assert (len(seen), swapped.refits) == (3, 5)


def test_a_partial_refit_takes_an_adapter_away_whole_or_not_at_all(tmp_path, base, adapter):
    refit(plan_of(), base, lora=adapter).save(tmp_path / "tuned.kime")
    loaded, tensors = kimectl.load(tmp_path / "tuned.kime", "cpu"), dict(read_tensors(base))
    before, gain = saved(loaded, tmp_path), {"norm.weight": tensors.pop("norm.weight")}
    write_adapter(tmp_path / "other", {"mlp.up": LAYERS["mlp.up"]}, 2)
    write_tensors(tmp_path / "up.safetensors", {"mlp.up.weight": tensors["mlp.up.weight"]})
    for lora in (None, tmp_path / "other"):
        with pytest.raises(InputError, match="earlier adapter would stay merged in 'down'"):
            loaded.refit({"up": tensors["mlp.up.weight"]}, partial=True, lora=lora)
        with pytest.raises(InputError, match="earlier adapter would stay merged in 'down'"):
            refit(read_plan(tmp_path / "tuned.kime"), tmp_path / "up.safetensors", True, lora=lora)
    with pytest.raises(InputError, match=r"changes the weight 'down' .*, which .*up\.safetensors lacks"):
        loaded.refit(tmp_path / "up.safetensors", partial=True, lora=adapter)
    loaded.refit(gain, partial=True)
    assert saved(loaded, tmp_path) == before
    loaded.refit(tensors, partial=True, lora=tmp_path / "other")
    assert [each.name for each in loaded.weights if each.adapted] == ["up"]


def test_a_plan_with_an_adapter_is_no_base_for_another(tmp_path, base, adapter):
    refit(plan_of(), base, lora=adapter).save(tmp_path / "tuned.kime")
    refit(plan_of(), tmp_path / "tuned.kime").save(tmp_path / "copy.kime")
    for name in ("tuned.kime", "copy.kime"):
        with pytest.raises(InputError, match="merged into 'up', 'down' already"):
            refit(plan_of(), tmp_path / name, lora=adapter)


def test_a_prefix_chooses_a_layer_of_the_adapter_too(tmp_path):
    plan = plan_of("f64")
    tensors = {f"h.{n}.{name}": array + n for n in (0, 1) for name, array in tensors_of(plan).items()}
    layers = {f"h.{n}.{name}": shape for n in (0, 1) for name, shape in LAYERS.items()}
    write_tensors(tmp_path / "base.safetensors", tensors)
    changes = write_adapter(tmp_path / "a", layers)
    first = replace(plan, weights=tuple(replace(each, source=f"h.0.{each.source}") for each in plan.weights))
    with pytest.raises(InputError, match=r"4 of its 8 tensors reach no weight.*h\.1\..*prefix"):
        refit(first, tmp_path / "base.safetensors", lora=tmp_path / "a")
    for each in (plan, first):
        found = held(refit(each, tmp_path / "base.safetensors", prefix="h.1.", lora=tmp_path / "a"))["up"]
        wanted = tensors["h.1.mlp.up.weight"] + changes["h.1.mlp.up.weight"]
        np.testing.assert_allclose(found, wanted, rtol=1e-12, equal_nan=False)


def test_either_file_names_the_adapter_and_empty_fields_are_harmless(tmp_path, base, adapter):
    wanted = held(refit(plan_of(), base, lora=adapter))["up"]
    config = json.loads((adapter / "adapter_config.json").read_text()) | {"use_later": False, "later": None}
    (adapter / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for path in adapter.iterdir():
        assert np.array_equal(held(refit(plan_of(), base, lora=str(path)))["up"], wanted)


CONFIGS = [
    ({"use_later": True}, "`use_later` is True"),
    ({"kasa_config": {}}, "`kasa_config`"),
    ({"peft_type": None}, "`peft_type` is None"),
    ({"r": 8}, "does not have the rank 8"),
    ({"r": 0}, "a rank of 0"),
    ({"r": "4"}, "r: expected an integer"),
    ({"lora_alpha": float("nan")}, "an alpha of nan"),
    ({"use_rslora": "false"}, "use_rslora: expected true or false"),
    ({"rank_pattern": {"(": 4}}, "no regular expression"),
    ({"target_modules": "a{99999999999999999999}"}, "no regular expression"),
    ({"rank_pattern": {"down": 2}}, r"down\.lora_A.* the rank 2"),
    ({"target_modules": ["up"]}, "'mlp.down', which `target_modules`"),
    ({"target_modules": "up|down"}, "which `target_modules`"),
    ({"exclude_modules": ["up"]}, "'mlp.up', which `target_modules`"),
    ({"target_modules": ["up", "down"], "layers_to_transform": 3}, "which `target_modules`"),
    ({"use_dora": True}, "lacks lora_magnitude_vector"),
    ({"init_lora_weights": "loftq"}, "`init_lora_weights` is 'loftq'"),
]
EDITS = [
    (dict.clear, "holds no tensors"),
    (lambda tensors: tensors.pop(UP_B), "lacks lora_B.weight for 'mlp.up'"),
    (lambda tensors: tensors[UP_B].put(5, np.nan), "NaN or infinite"),
    (lambda tensors: tensors[UP_B].fill(1e6), "once it is merged, .*overflow f16"),
    (lambda tensors: tensors.update({UP_B: tensors[UP_B][:50]}), "do not fit the weight 'up'"),
    (lambda tensors: tensors.update({UP_A: tensors[UP_A].ravel()}), "cannot be multiplied"),
    (lambda tensors: tensors.update({UP_A: tensors[UP_A].astype("i4")}), "not floats"),
    (lambda tensors: tensors.update({"base_model.model.score.weight": np.ones(3)}), "reach no .*score"),
    (lambda tensors: tensors.update({"base_model.model.mlp.up.bias": np.ones(96)}), r"reach no .*up\.bias"),
    (lambda tensors: tensors.update({"base_model.model.norm.weight": np.ones(65)}), r"needs shape \[64\]"),
    (lambda tensors: tensors.update({"mlp.up.lora_magnitude_vector": np.ones(96)}), "has no meaning"),
    (lambda tensors: tensors.update({"mlp.up.lora_A.weight": tensors[UP_A]}), "reach no weight"),
]


@pytest.mark.parametrize(("damage", "cause"), CONFIGS + EDITS)
def test_a_refused_adapter_changes_nothing(tmp_path, base, adapter, damage, cause):
    if isinstance(damage, dict):
        write_adapter(adapter, LAYERS, **damage)
    else:
        edit(adapter, damage)
    loaded = kimectl.load(plan_of("f16"), "cpu")
    before = saved(loaded, tmp_path)
    with pytest.raises(InputError, match=f"adapter_(config.json|model.safetensors).*{cause}"):
        loaded.refit(base, lora=adapter)
    assert (saved(loaded, tmp_path), loaded.refits) == (before, 0)


def test_codes_with_scales_of_their_own_take_no_adapter(base, adapter):
    plan = plan_of()
    codes = replace(plan.weights[0], dtype=DType.E4M3)
    with pytest.raises(InputError, match=r"changes the weight 'up' .*fp8_e4m3"):
        refit(replace(plan, weights=(codes, *plan.weights[1:])), base, lora=adapter)


def test_codes_take_an_adapter_once_they_are_expanded(tmp_path):
    codes, config, values = with_zero_points("gptq", LAYERS["mlp.up"], 4, 32, "mlp.up.")
    others = {name: each for name, each in tensors_of(plan_of()).items() if name != "mlp.up.weight"}
    write_tensors(tmp_path / "model.safetensors", others | codes)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    change = write_adapter(tmp_path / "a", LAYERS)["mlp.up.weight"]
    with pytest.raises(InputError, match=r"only quantised.*`ignore: \[quantization\]`"):
        refit(plan_of("f16", quantize="uint4", group=32), tmp_path, lora=tmp_path / "a")
    found = held(refit(plan_of("f16", ignore=["quantization"]), tmp_path, lora=tmp_path / "a"))["up"]
    assert np.array_equal(found, (values + change).astype(np.float16))
    again = refit(plan_of("f16", ignore=["quantization"], quantize="int8"), tmp_path, lora=tmp_path / "a")
    assert 0 < np.abs(held(again)["up"] - found).max() < np.abs(found).max() / 200


def test_weights_that_a_spec_joins_must_change_alike(tmp_path):
    weights = {"a": {"shape": [8, 8], "from": "a.weight"}}
    weights["b"] = {"shape": [8, 8], "from": "b.weight", "same_as": "a"}
    ops = {"y": "linear(linear(x, a), b)"}
    plan = codeless({"dtype": "f32", "inputs": {"x": [2, 8]}, "weights": weights, "ops": ops})
    write_adapter(tmp_path, {"a": (8, 8)})
    with pytest.raises(InputError, match="tied tensors differ"):
        kimectl.load(plan, "cpu").refit(tensors_of(plan), lora=tmp_path)


def test_paths_that_are_no_adapter_are_explained(tmp_path, base, adapter):
    for lora, cause in [
        (tmp_path, f"did you mean {adapter}"),
        (base, "has no adapter_config.json"),
        ("someone/adapter", "hf download"),
        ("", "path is empty"),
        ({}, "lora takes the path"),
    ]:
        with pytest.raises(InputError, match=cause):
            kimectl.load(plan_of(), "cpu").refit(base, lora=lora)


def test_an_adapter_that_is_rewritten_meanwhile_writes_no_plan(tmp_path, base, adapter):
    plan = refit(plan_of(), base, lora=adapter)
    with open(adapter / "adapter_model.safetensors", "r+b") as file:
        file.truncate(100)
    with pytest.raises(InputError, match="changed while it was in use"):
        plan.save(tmp_path / "tuned.kime")
    assert not os.path.exists(tmp_path / "tuned.kime")
