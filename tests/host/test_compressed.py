import json
from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.tensors import Weight
from kimectl.checkpoints.loading import load_values
from kimectl.runtime.refit import match_dict, sort_given
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import quantization_error, whole
from tests.host.quantized_samples import bits, checkpoint, packed, quantized

INT4 = quantized("int4", 128, source="l.weight")
FP8 = quantized("fp8", 256, source="l.weight")
LAYOUTS = {
    "int4 groups": (INT4, (1, 128), {}),
    "int4 f16, finer than stored": (quantized("int4", 32, dtype=DType.F16), (1, 64), {}),
    "int4 rows": (INT4, (1, 256), {}),
    "int4 experts": (quantized("int4", 64, (3, 5, 128)), (1, 64), {}),
    "int8 packed": (quantized("int8", 128), (1, 128), {}),
    "int8 bytes": (quantized("int8", 256), (1, 256), {"pack": False}),
    "fp8 scalar": (FP8, (6, 256), {"scale_shape": ()}),
    "fp8 tensor": (FP8, (6, 256), {"scale_shape": (1,)}),
    "fp8 rows": (FP8, (1, 256), {}),
    "fp8 flat rows": (FP8, (1, 256), {"scale_shape": (6,)}),
    "fp8 blocks": (quantized("fp8", 128, (300, 256)), (128, 128), {"scale_name": "_scale_inv"}),
    "fp8 partial blocks": (quantized("fp8", 64, (130, 320)), (128, 128), {}),
    "fp8 expert blocks": (quantized("fp8", 128, (2, 130, 256)), (128, 128), {}),
    "fp8 a scale an expert": (quantized("fp8", 64, (3, 5, 64)), (5, 64), {"scale_shape": (3,)}),
}


def from_dict(weights, tensors, partial=False):
    match = match_dict(weights, tensors)
    match.require(partial)
    return sort_given(match, tensors)


@pytest.fixture
def from_file(tmp_path):
    def load(weights, tensors):
        write_tensors(tmp_path / "w.safetensors", tensors)
        return load_values(weights, tmp_path / "w.safetensors")

    return load


def test_the_samples_pack_as_compressed_tensors_does():
    assert packed(np.array([-8, -7, 0, 1, 2, 3, 4, 7]), 4).view(np.uint32).tolist() == [0xFCBA9810]
    assert packed(np.array([-128, -1, 0, 127]), 8).view(np.uint32).tolist() == [0xFF807F00]


@pytest.mark.parametrize(("weight", "tile", "options"), LAYOUTS.values(), ids=LAYOUTS)
def test_codes_and_scales_are_kept_exactly(from_file, weight, tile, options):
    tensors, wanted = checkpoint(weight, tile, **options)
    for values in (from_file([weight], tensors)["w"], from_dict([weight], tensors)[0][weight]):
        np.testing.assert_array_equal(bits(whole(weight, values)), bits(wanted))
        np.testing.assert_array_equal(values.rows(2, 5), values.rows(0, weight.rows)[2:5])
        assert values.rows(2, 5).flags.c_contiguous and quantization_error(values) is None


def test_a_weights_parts_may_lie_in_different_shards(tmp_path):
    tensors, wanted = checkpoint(INT4, (1, 128))
    files = {name: f"{index}.safetensors" for index, name in enumerate(tensors)}
    for name, file in files.items():
        write_tensors(tmp_path / file, {name: tensors[name]})
    index = {"weight_map": files | {"other": "absent.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert (whole(INT4, load_values([INT4], tmp_path)["w"]) == wanted).all()


@pytest.mark.parametrize(
    ("order", "dtype"), [(np.full(256, -1), DType.I8), (np.arange(256) // 128, DType.E4M3)]
)
def test_zero_points_and_orders_that_change_nothing_pass(from_file, order, dtype):
    tensors, wanted = checkpoint(INT4, (1, 128))
    tensors |= {"l.weight_zero_point": np.zeros((6, 2), dtype.numpy), "l.weight_g_idx": order}
    assert (whole(INT4, from_file([INT4], tensors)["w"]) == wanted).all()


@pytest.mark.parametrize(
    ("stored", "weight", "change", "message"),
    [
        (INT4, INT4, {"_zero_point": np.zeros((1, 2), np.int32)}, "asymmetrically"),
        (INT4, INT4, {"_zero_point": np.ones((6, 2), np.int8)}, "asymmetrically"),
        (INT4, INT4, {"_g_idx": np.arange(256) % 2}, "activation reordering"),
        (INT4, INT4, {"_scale": np.ones((6, 4))}, "every 64 columns; set `group: 64`"),
        (INT4, INT4, {"_scale": np.ones((6, 16))}, "every 16 columns, and groups are multiples of 32"),
        (INT4, INT4, {"_scale": np.ones((2, 6))}, "neither for the tensor nor"),
        (INT4, INT4, {"_scale": np.ones((6, 2), np.uint8)}, "needs floats as its scales"),
        (INT4, INT4, {"_scale": np.full((6, 2), np.nan)}, "NaN or infinite as bf16"),
        (INT4, INT4, {"_scale": np.full((6, 2), 1e38)}, "overflow bf16"),
        (INT4, INT4, {"_scale": None}, "give 'l.weight_scale' too"),
        (INT4, INT4, {"_shape": np.array([6, 250])}, r"'l.weight_shape' is \[6, 250\]"),
        (INT4, INT4, {"_packed": np.zeros((5, 32), np.int32)}, r"shape \[6, 32\], not \[5, 32\]"),
        (INT4, INT4, {"_packed": np.zeros((6, 128), np.uint8)}, "only int4 and int8 packed in i32"),
        (INT4, FP8, {}, "set `quantize: int4`"),
        (INT4, replace(INT4, transpose=True), {}, "transpose"),
        (FP8, INT4, {}, "set `quantize: fp8`"),
        (FP8, FP8, {"_scale": np.ones((1, 2))}, "set `group: 128`"),
        (FP8, FP8, {"": np.full((6, 256), np.nan, DType.E4M3.numpy)}, "codes that are NaN"),
        (FP8, FP8, {"": np.ones((6, 256), DType.E5M2.numpy)}, "floats of 16 bits or more"),
    ],
)
def test_what_cannot_be_kept_exactly_is_refused(from_file, stored, weight, change, message):
    tensors = checkpoint(stored, (1, 128 if stored is INT4 else 256))[0]
    tensors |= {f"l.weight{suffix}": tensor for suffix, tensor in change.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(InputError, match=f"w.safetensors: the weight 'w' .*{message}"):
        from_file([weight], tensors)
    with pytest.raises(InputError, match=message):
        from_dict([weight], tensors)


@pytest.mark.parametrize("stored", [INT4, FP8])
def test_an_unquantised_weight_does_not_take_codes_for_values(from_file, stored):
    with pytest.raises(InputError, match="add `quantize:` to the weight"):
        from_file([replace(stored, quantization=None)], checkpoint(stored, (1, 256))[0])


def test_a_dict_may_mix_both_kinds_but_holds_no_stray_part():
    other, (tensors, _) = replace(FP8, name="v", source="v"), checkpoint(INT4, (1, 128))
    values, plain = from_dict([INT4, other], tensors | {"v": "its tensor"})
    assert list(values) == [INT4] and plain == {other: "its tensor"}
    with pytest.raises(InputError, match="'v' is absent, but its layer has 'v_scale'"):
        from_dict([INT4, other], tensors | {"v_scale": np.ones(1)}, True)


@pytest.mark.parametrize("declared", [(6,), (6, 1)])
@pytest.mark.parametrize(
    ("tile", "shape"), [((1, 256), (6, 1)), ((1, 256), (6,)), ((6, 256), (1,)), ((6, 256), ())]
)
def test_fp8_codes_and_scales_may_be_weights_of_their_own(from_file, declared, tile, shape):
    codes, scale = (
        Weight("w", (6, 256), DType.E4M3, "l.weight"),
        Weight("s", declared, DType.F32, "l.weight_scale"),
    )
    tensors, wanted = checkpoint(FP8, tile, shape)
    values = from_file([codes, scale], tensors)
    product = whole(codes, values["w"]).astype(np.float32) * whole(scale, values["s"]).reshape(6, 1)
    assert (product.astype(wanted.dtype) == wanted).all()
    with pytest.raises(InputError, match="needs shape"):
        from_file([replace(scale, shape=(3, 2), source="bias")], {"bias": tensors["l.weight_scale"]})


def block_config(tile):
    return {"quant_method": "fp8", "weight_block_size": list(tile)}


def groups_config(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def write_config(folder, quantization):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))


@pytest.mark.parametrize(
    ("shape", "tile", "config"),
    [
        ((192, 192), (96, 96), block_config((96, 96))),
        ((192, 192), (128, 128), block_config((128, 128))),
        ((200, 256), (100, 128), block_config((100, 128))),
        ((256, 256), (64, 64), groups_config(block_structure=[64, 64])),
        ((256, 256), (32, 128), groups_config(block_structure="32x128")),
        ((6, 192), (1, 128), groups_config(group_size=128)),
        ((6, 192), (1, 96), groups_config(group_size=96)),
        ((6, 192), (1, 192), groups_config(group_size=128)),
    ],
)
def test_the_config_gives_the_size_of_a_block(from_file, tmp_path, shape, tile, config):
    weight = quantized("fp8", 32, shape)
    tensors, wanted = checkpoint(weight, tile)
    write_config(tmp_path, config)
    np.testing.assert_array_equal(bits(whole(weight, from_file([weight], tensors)["w"])), bits(wanted))


@pytest.mark.parametrize(
    ("shape", "tile", "config", "message"),
    [
        ((192, 256), (96, 128), {}, "could have a scale for each 96x128 or 128x128 block; .*config.json"),
        ((6, 192), (1, 128), {}, "could have a scale for each 1x96 or 1x128 block"),
        ((256, 256), (64, 64), {}, "If it has other blocks, .*config.json"),
        ((256, 256), (128, 128), block_config((64, 64)), "does not fit the 64x64 blocks of .*config.json"),
        ((256, 256), (128, 128), block_config((0, 128)), "config.json gives a block size of"),
    ],
)
def test_a_block_size_is_not_guessed(from_file, tmp_path, shape, tile, config, message):
    weight = quantized("fp8", 32, shape)
    write_config(tmp_path, config)
    with pytest.raises(InputError, match=message):
        from_file([weight], checkpoint(weight, tile)[0])


def test_the_specs_group_settles_a_row_of_groups(from_file):
    weight = quantized("int4", 96, (6, 192))
    tensors, wanted = checkpoint(weight, (1, 96))
    assert (whole(weight, from_file([weight], tensors)["w"]) == wanted).all()


def test_rotations_that_only_the_config_shows_are_refused(from_file, tmp_path):
    tensors, wanted = checkpoint(INT4, (1, 128))

    def load(weight, location):
        groups = {"u": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}
        write_config(tmp_path, {"transform_config": {"config_groups": groups}})
        return whole(weight, from_file([weight], tensors)["w"])

    with pytest.raises(InputError, match=r"activations rotated.*`ignore: \[transform_config\]`"):
        load(INT4, "input")
    assert (load(INT4, "weight_input") == wanted).all()
    assert (load(replace(INT4, ignore=("transform_config",)), "input") == wanted).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"l.weight": np.ones((6, 256), np.float32), "l.weight_packed": None}, "'l.weight_scale'.* unused"),
        ({"l.weight": np.ones((6, 256), np.float32)}, "'l.weight' unused"),
        ({"l.weight_scale_inv": np.ones((6, 2))}, "'l.weight_scale_inv' unused"),
        ({"l.pre_quant_scale": np.ones(256)}, "'l.pre_quant_scale' unused"),
        (
            {"l.weight_packed": np.ones((6, 128), np.uint8), "l.weight_scale": np.ones((6, 8), np.uint8)},
            "MXFP4",
        ),
    ],
)
def test_a_quantised_weight_leaves_no_part_unused(from_file, change, message):
    tensors = checkpoint(INT4, (1, 128))[0] | change
    for load in (from_file, from_dict):
        with pytest.raises(InputError, match=message):
            load([INT4], {name: tensor for name, tensor in tensors.items() if tensor is not None})


def test_an_input_that_stays_in_16_bits_needs_no_scale(from_file):
    tensors, wanted = checkpoint(INT4, (1, 128))
    tensors |= {"l.input_scale": np.float32([0.02]), "l.input_zero_point": np.int8([3])}
    assert (whole(INT4, from_file([INT4], tensors)["w"]) == wanted).all()
