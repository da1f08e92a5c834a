"""The device holds, makes and gives back the same small form as the host, bit for bit."""

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.plan.file import read_plan
from kimectl.tensorio.quantize import dequantize, quantize, split
from kimectl.tensorio.safetensors import write_tensors
from tests.gpu.serving_plans import captured, compiled
from tests.host.quantized_samples import awkward, checkpoint, quantized

WEIGHTS = {
    "int4-128-bf16": quantized("int4", 128, (136, 256)),
    "int4-96-f16": quantized("int4", 96, (72, 192), DType.F16),
    "uint4-128-f16": quantized("uint4", 128, (72, 256), DType.F16),
    "uint4-32-bf16": quantized("uint4", 32, (72, 160)),
    "uint8-row-bf16": quantized("uint8", 416, (72, 416)),
    "fp4-32-bf16": quantized("fp4", 32, (72, 160)),
    "fp4-64-f16-transposed": quantized("fp4", 64, (64, 128), DType.F16, transpose=True),
    "int8-row-bf16": quantized("int8", 416, (72, 416)),
    "fp8-128-bf16": quantized("fp8", 128, (136, 256)),
    "fp8-row-f16": quantized("fp8", 256, (64, 256), DType.F16),
}
each_weight = pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)


def plan_of(weight):
    small, (rows, columns) = weight.quantization, weight.shape
    return compiled(f"""
dtype: {weight.dtype}
inputs: {{x: [{columns}, {columns}]}}
weights:
  w:
    shape: [{rows}, {columns}]
    quantize: {small.scheme}
    group: {small.group}
    transpose: {str(weight.transpose).lower()}
ops: {{y: "linear(x, w)"}}
""")


def on_gpu(array):
    import torch

    raw = torch.from_numpy(array.copy().reshape(-1).view(np.uint8)).cuda()
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def as_stored(weight, array):
    return array.T.copy() if weight.transpose else array


def assert_holds(loaded, weight, wanted, folder, how):
    loaded.save(folder / "saved.kime")
    held = read_plan(folder / "saved.kime").values["w"].rows(0, weight.rows)
    parts = zip(split(weight, held), split(weight, wanted), strict=True)
    for part, (got, right) in zip(("codes", "scales", "zero points"), parts, strict=False):
        np.testing.assert_array_equal(got.view(np.uint8), right.view(np.uint8), f"the {part}, {how}")


def assert_computes(loaded, wanted):
    """A kernel may scale bytes after the product, and so round differently."""
    result = loaded(x=np.eye(wanted.shape[1], dtype=wanted.dtype)).T
    np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=2**-7, atol=1e-7)


@each_weight
def test_the_device_quantises_to_the_hosts_bits(weight, tmp_path):
    forms = {
        "from the host": lambda array: array,
        "from the device": on_gpu,
        "from device f32": lambda array: on_gpu(array.astype(np.float32) * np.float32(1 + 2**-16)),
        "from device f64 by columns": lambda array: on_gpu(array.astype(float).T).t(),
    }
    with kimectl.load(plan_of(weight)) as loaded:
        for seed, (how, form) in enumerate(forms.items()):
            given = awkward(weight, seed)
            loaded.refit({"w": form(as_stored(weight, given))})
            assert_holds(loaded, weight, quantize(weight, given), tmp_path, how)


@each_weight
def test_a_loaded_plan_computes_with_the_dequantised_values_and_saves_the_same_file(weight, tmp_path):
    given = np.random.default_rng(0).standard_normal(weight.shape).astype(weight.dtype.numpy)
    with kimectl.load(plan_of(weight), "cpu") as on_host:
        on_host.refit({"w": as_stored(weight, given)})
        on_host.save(tmp_path / "host.kime")
    with kimectl.load(tmp_path / "host.kime") as loaded:
        loaded.save(tmp_path / "device.kime")
        assert (tmp_path / "device.kime").read_bytes() == (tmp_path / "host.kime").read_bytes()
        assert_computes(loaded, dequantize(weight, quantize(weight, given)))


@pytest.mark.parametrize(
    ("name", "tile"), [("int4-128-bf16", (1, 128)), ("int8-row-bf16", (1, 416)), ("fp8-128-bf16", (128, 128))]
)
def test_a_quantised_checkpoint_is_used_as_it_is(name, tile, tmp_path):
    weight, path = WEIGHTS[name], tmp_path / "model.safetensors"
    with kimectl.load(plan_of(weight)) as loaded:
        for seed in range(3):
            tensors, wanted = checkpoint(weight, tile, seed=seed)
            write_tensors(path, tensors)
            loaded.refit([path, tensors, {key: on_gpu(each) for key, each in tensors.items()}][seed])
            assert_computes(loaded, wanted)


@pytest.mark.parametrize(("bad", "dtype"), [(np.nan, np.float16), (-np.inf, np.float16), (1e5, np.float32)])
def test_a_device_tensor_that_cannot_be_quantised_changes_nothing(bad, dtype, tmp_path):
    weight = WEIGHTS["int4-96-f16"]
    given, spoiled = awkward(weight), np.ones(weight.shape, dtype)
    spoiled[-1, -1] = bad
    with kimectl.load(plan_of(weight)) as loaded:
        loaded.refit({"w": given})
        with pytest.raises(InputError, match=r"NaN or infinite values|overflow f16"):
            loaded.refit({"w": on_gpu(spoiled)})
        assert_holds(loaded, weight, quantize(weight, given), tmp_path, "after a refusal")


def test_a_captured_graph_sees_a_quantised_refit():
    weight = WEIGHTS["int4-128-bf16"]
    given = np.random.default_rng(0).standard_normal(weight.shape).astype(weight.dtype.numpy)
    x = on_gpu(np.eye(weight.columns, dtype=given.dtype))
    with kimectl.load(plan_of(weight)) as loaded:
        loaded.refit({"w": -given})
        y = loaded(x=x)
        graph = captured(lambda: loaded(x=x, out={"y": y}))
        loaded.refit({"w": on_gpu(given)})
        graph.replay()
        wanted = dequantize(weight, quantize(weight, given)).astype(np.float32)
        np.testing.assert_array_equal(y.float().cpu().numpy().T, wanted)


def test_experts_are_quantised_as_their_rows_and_uploaded_in_chunks(tmp_path):
    weight = quantized("int4", 128, (3, 1400, 4096))
    plan = compiled("""
dtype: bf16
inputs: {x: [16, 4096], ends: {shape: [3], dtype: i32}}
weights: {w: {shape: [3, 1400, 4096], quantize: int4}}
ops: {y: "grouped_linear(x, w, ends)"}
""")
    given = np.random.default_rng(0).random(weight.shape, np.float32).astype(weight.dtype.numpy)
    with kimectl.load(plan) as loaded:
        assert weight.bytes <= loaded.memory.weights < 1.1 * weight.bytes
        for how, array in (("from the host", given), ("from the device", -given)):
            loaded.refit({"w": array if array is given else on_gpu(array)})
            assert_holds(loaded, weight, quantize(weight, array.reshape(-1, 4096)), tmp_path, how)


@pytest.mark.parametrize("shape", [(24, 1), (1,), ()])
def test_a_scale_on_the_device_may_have_a_checkpoints_shape(shape):
    plan = compiled("{dtype: f32, inputs: {x: [2, 24]}, weights: {w_scale: [24]}, ops: {y: x * w_scale}}")
    scale = np.asarray(np.random.default_rng(0).random(shape), np.float32)
    with kimectl.load(plan) as loaded:
        loaded.refit({"w_scale": on_gpu(scale)})
        result = loaded(x=np.ones((2, 24), np.float32))
    np.testing.assert_array_equal(result, np.broadcast_to(scale.reshape(-1), (2, 24)))
