"""Checkpoints with zero points, in each layout, and those that are expanded."""

import json
from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.checkpoints.loading import load_values
from kimectl.checkpoints.opening import open_checkpoint
from kimectl.checkpoints.quantizer import Quantizer
from kimectl.tensorio.quantize import quantize
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import whole
from tests.host.quantized_samples import quantized, with_zero_points
from tests.host.test_compressed import from_dict

SHAPE = (24, 192)
UINT4 = quantized("uint4", 64, SHAPE, DType.F16, "l.weight")
EXPANDED = replace(UINT4, quantization=None, ignore=("quantization",))
LAYOUTS = [
    *((layout, bits) for layout in ("packed", "gptq", "gptq_v2") for bits in (4, 8)),
    ("awq", 4),
    ("bytes", 8),
]


@pytest.fixture
def saved(tmp_path):
    def save(tensors, config):
        write_tensors(tmp_path / "model.safetensors", tensors)
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
        return tmp_path

    return save


def loaded(weight, folder):
    return whole(weight, load_values([weight], folder)["w"])


def grouped(**weights):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 64} | weights}}}


def keys_and_warnings(folder, scheme=None, source="l.weight", **options):
    warnings = []
    return Quantizer(open_checkpoint(folder), scheme, warnings.append).keys(source, **options), warnings


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
@pytest.mark.parametrize(("width", "group"), [(64, 64), (128, 64), (192, 192)])
def test_codes_and_zero_points_are_kept_exactly(saved, layout, bits, width, group):
    weight = quantized(f"uint{bits}", group, SHAPE, DType.F16, "l.weight")
    tensors, config, wanted = with_zero_points(layout, SHAPE, bits, width)
    folder = saved(tensors, config)
    values = load_values([weight], folder)["w"]
    np.testing.assert_array_equal(whole(weight, values), wanted)
    np.testing.assert_array_equal(values.rows(3, 13), values.rows(0, 24)[3:13])
    np.testing.assert_array_equal(loaded(EXPANDED, folder), wanted)
    assert keys_and_warnings(folder) == (f", quantize: uint{bits}, group: {group}", [])
    with pytest.raises(InputError, match=f"asymmetrically; set `quantize: uint{bits}`"):
        loaded(quantized(f"int{bits}", group, SHAPE, DType.F16, "l.weight"), folder)


@pytest.mark.parametrize(("layout", "bits"), LAYOUTS)
def test_zero_points_in_the_middle_need_no_room_and_no_config(saved, layout, bits):
    tensors, config, wanted = with_zero_points(layout, SHAPE, bits, 64, symmetric=True)
    assert keys_and_warnings(saved(tensors, config))[0] == f", quantize: int{bits}, group: 64"
    for scheme in (f"int{bits}", f"uint{bits}"):
        weight = quantized(scheme, 64, SHAPE, DType.F16, "l.weight")
        np.testing.assert_array_equal(whole(weight, from_dict([weight], tensors)[0][weight]), wanted)


@pytest.mark.parametrize("head", [False, True])
def test_asking_for_the_codes_that_it_has_keeps_them(saved, head):
    folder = saved(*with_zero_points("awq", SHAPE, 4, 64)[:2])
    assert keys_and_warnings(folder, "int4", head=head) == (", quantize: uint4, group: 64", [])
    keys, (warning,) = keys_and_warnings(folder, "fp8", head=head)
    assert keys == ", quantize: fp8, group: 192, ignore: [quantization]" and "comes as int4" in warning


def test_gptqs_format_is_not_guessed(saved):
    tensors, config, wanted = with_zero_points("gptq", SHAPE, 4, 64)
    with pytest.raises(InputError, match="depends on GPTQ's `checkpoint_format`"):
        from_dict([UINT4], tensors)
    folder = saved(tensors, None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}')
    np.testing.assert_array_equal(loaded(UINT4, folder), wanted)
    tensors = with_zero_points("gptq_v2", SHAPE, 4, 64, symmetric=True)[0]
    with pytest.raises(InputError, match="contradict `checkpoint_format: gptq`"):
        loaded(UINT4, saved(tensors, config | {"sym": True}))


def test_gptqs_own_file_completes_the_config_and_must_agree_with_it(saved):
    tensors, config, wanted = with_zero_points("gptq_v2", SHAPE, 4, 64)
    folder = saved(tensors, config | {"checkpoint_format": None})
    (folder / "quantize_config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(loaded(UINT4, folder), wanted)
    with pytest.raises(InputError, match=r"is 'gptq', but .*quantize_config.json: `checkpoint_format` is"):
        loaded(UINT4, saved(tensors, config | {"checkpoint_format": "gptq"}))
    (folder / "quantize_config.json").write_text('{"rotation": "random"}')
    with pytest.raises(InputError, match=r"quantize_config.json: `rotation` is 'random'"):
        loaded(UINT4, saved(tensors, config))


@pytest.mark.parametrize(
    ("layout", "width", "settings"),
    [("gptq", 192, {"desc_act": True}), ("packed", 64, grouped(actorder="weight"))],
)
def test_an_order_that_leaves_groups_whole_needs_no_index(saved, layout, width, settings):
    tensors, config, wanted = with_zero_points(layout, SHAPE, 4, width)
    tensors.pop("l.g_idx", None)
    np.testing.assert_array_equal(loaded(UINT4, saved(tensors, config | settings)), wanted)


@pytest.mark.parametrize(("semantics", "value"), [(None, 12), ("inverse", 0.75)])
def test_inverse_scales_divide_only_where_the_config_says_so(saved, semantics, value):
    tensors = {"l.weight": np.full(SHAPE, 3, DType.E4M3.numpy), "l.weight_scale_inv": np.full(24, 4, "f4")}
    folder = saved(tensors, {"quant_method": "fp8", "weight_scale_semantics": semantics})
    assert (loaded(quantized("fp8", 192, SHAPE, DType.F16, "l.weight"), folder) == value).all()


@pytest.mark.parametrize("stored", [DType.I32, DType.I8, DType.E4M3, DType.F32])
def test_a_model_whose_embedding_is_not_in_16_bits_takes_its_scales_type(saved, stored):
    checkpoint = open_checkpoint(saved(*with_zero_points("packed", SHAPE, 4, 64)[:2]))
    assert Quantizer(checkpoint, None, print).dtype(stored) is DType.F16


@pytest.mark.parametrize("layout", ["gptq", "packed"])
def test_reordered_columns_are_expanded_exactly(saved, layout):
    tensors, config, wanted = with_zero_points(layout, SHAPE, 4, 64, reordered=True)
    folder = saved(tensors, config)
    with pytest.raises(InputError, match=r"activation reordering.*`ignore: \[quantization\]`"):
        loaded(UINT4, folder)
    np.testing.assert_array_equal(loaded(EXPANDED, folder), wanted)
    again = replace(quantized("int8", 192, SHAPE, DType.F16, "l.weight"), ignore=EXPANDED.ignore)
    np.testing.assert_array_equal(load_values([again], folder)["w"].rows(0, 24), quantize(again, wanted))
    keys, (warning,) = keys_and_warnings(folder)
    assert keys == ", ignore: [quantization]" and "desc_act" in warning
    assert keys_and_warnings(folder, "int8")[0] == ", quantize: int8, group: 192, ignore: [quantization]"


@pytest.mark.parametrize("layout", ["gptq", "awq", "packed"])
def test_experts_come_one_by_one_under_a_prefix(saved, layout):
    experts = [with_zero_points(layout, SHAPE, 4, 64, f"model.e.{each}.up.", seed=each) for each in range(3)]
    folder = saved({name: each for tensors, _, _ in experts for name, each in tensors.items()}, experts[0][1])
    stack = replace(UINT4, shape=(3, *SHAPE), source="e.*.up.weight")
    np.testing.assert_array_equal(loaded(stack, folder), [wanted for _, _, wanted in experts])
    assert keys_and_warnings(folder, source="model.e.*.up.weight")[0] == ", quantize: uint4, group: 64"
    with pytest.raises(InputError, match="takes 2 experts"):
        loaded(replace(stack, shape=(2, *SHAPE)), folder)


def test_only_a_bias_of_zeros_may_go_unused(saved):
    tensors, config, wanted = with_zero_points("gptq", SHAPE, 4, 64)
    np.testing.assert_array_equal(loaded(UINT4, saved(tensors | {"l.bias": np.zeros(24)}, config)), wanted)
    with pytest.raises(InputError, match=r"'l\.bias' unused"):
        loaded(UINT4, saved(tensors | {"l.bias": np.ones(24)}, config))


@pytest.mark.parametrize(
    ("layout", "change", "settings", "message"),
    [
        ("gptq", {}, {"checkpoint_format": "marlin"}, "checkpoint_format` is 'marlin'"),
        ("gptq", {}, {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {}, {"quant_method": "hqq"}, "quant_method` is 'hqq'"),
        ("awq", {}, {"version": "GEMV"}, "version` is 'gemv'"),
        ("awq", {}, {"quant_method": "gptq", "version": None}, "fits neither GPTQ nor AWQ"),
        ("packed", {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("gptq", {"l.qzeros": None}, {}, "without 'l.qzeros'"),
        ("gptq", {"l.qzeros": np.zeros((3, 2), np.int32)}, {}, "-bit codes"),
        ("gptq", {"l.qweight": np.zeros((24, 24), np.int16)}, {}, "fits neither"),
        ("gptq", {"l.qweight": np.zeros((20, 24), np.int32)}, {}, r"holds \[24, 160\]"),
        ("gptq", {"l.scales": np.full((3, 24), np.nan, np.float16)}, {}, "NaN or infinite"),
        ("gptq", {"l.scales": np.full((3, 24), 6e4, np.float16)}, {}, "overflow f16"),
        ("gptq", {"l.g_idx": np.arange(192) // 64 * 2}, {}, "does not share its columns among 3 groups"),
        ("gptq", {"l.g_idx": np.zeros(192, np.int32)}, {}, "does not share its columns among 3 groups"),
        ("gptq", {"l.g_idx": None}, {"desc_act": True}, "lacks its `g_idx`"),
        ("gptq", {}, {"rotation": "hadamard"}, "rotation` is 'hadamard'"),
        ("packed", {}, grouped(actorder="group"), "lacks its `g_idx`"),
        ("packed", {"l.weight_zero_point": None}, grouped(symmetric=False), "lacks 'l.weight_zero_point'"),
        ("packed", {"l.weight_shape": np.full(2, np.nan)}, {}, "a whole number for each axis"),
        ("packed", {"l.weight_packed": None, "l.weight": np.ones(SHAPE)}, {}, "save_compressed=True"),
        ("packed", {"l.weight_packed": np.zeros((24, 18), np.int32)}, {}, "3-bit codes"),
        ("packed", {"l.weight_zero_point": np.full((24, 3), 8, np.int8)}, {}, "do not fit its int4 codes"),
        ("packed", {"l.weight_zero_point": np.ones((24, 1), np.int8)}, {}, "do not fit its int4 codes"),
    ],
)
def test_what_would_be_misread_is_refused(saved, layout, change, settings, message):
    tensors, config, _ = with_zero_points(layout, SHAPE, 4, 64)
    folder = saved(
        {name: each for name, each in (tensors | change).items() if each is not None}, config | settings
    )
    with pytest.raises(InputError, match=message):
        keys_and_warnings(folder)
        loaded(EXPANDED, folder)


@pytest.mark.parametrize(
    ("scheme", "options", "keys"),
    [
        (None, {}, ""),
        ("INT4", {}, ", quantize: int4, group: 64"),
        ("int4", {"head": True}, ", quantize: int8, group: 192"),
        ("fp8", {"head": True}, ", quantize: fp8, group: 192"),
        ("int4", {"source": "absent", "columns": 256}, ", quantize: int4, group: 128"),
    ],
)
def test_floats_are_quantised_as_asked(saved, scheme, options, keys):
    folder = saved({"l.weight": np.ones(SHAPE, np.float32)}, None)
    assert keys_and_warnings(folder, scheme, **options) == (keys, [])


def test_odd_rows_stay_as_they_are_and_odd_schemes_are_refused(saved):
    folder = saved({"l.weight": np.ones(SHAPE, np.float32)}, None)
    keys, (warning,) = keys_and_warnings(folder, "int8", transpose=True)
    assert not keys and "rows of 24" in warning
    with pytest.raises(InputError, match=r"--quantize is one of int4.*not 'nf4'"):
        keys_and_warnings(folder, "nf4")
