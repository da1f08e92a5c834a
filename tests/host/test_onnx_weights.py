"""An ONNX file as a checkpoint, and refits between PyTorch's exports of one model."""

import json
import warnings
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
torch = pytest.importorskip("torch")

import kimectl  # noqa: E402
from kimectl import InputError  # noqa: E402
from kimectl.build.sources import read_source  # noqa: E402
from kimectl.checkpoints.inferred import as_parameter  # noqa: E402
from kimectl.checkpoints.opening import open_checkpoint  # noqa: E402
from kimectl.checkpoints.starter import draft_spec  # noqa: E402
from kimectl.tensorio.onnx_file import OnnxFile  # noqa: E402
from kimectl.tensorio.safetensors import write_tensors  # noqa: E402
from tests.model_folders import plan_of  # noqa: E402
from tests.onnx_models import encoder_model, exported, normal, on_cpu, onnx_model, padded_batch  # noqa: E402

nn = torch.nn
IDS = {"ids": torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])}
IMAGES = {"x": torch.from_numpy(normal(2, 3, 8, 8))}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
        self.norm, self.scale = nn.LayerNorm(16), nn.Parameter(torch.full([16], 0.5))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (2, 8)).transpose(1, 2) for each in (self.q, self.k, self.v))
        attended = nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return nn.functional.gelu(self.norm(x + self.scale * attended))


class Text(nn.Module):
    """Before `trained`, its blocks are equal, so an exporter stores their parameters once."""

    def __init__(self, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(10, 16), nn.Linear(16, 10, bias=False)
        self.blocks = nn.Sequential(Block(), Block())
        self.blocks[1].load_state_dict(self.blocks[0].state_dict())
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.blocks(self.table(ids)))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.deep, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.GroupNorm(2, 8)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.norm(self.deep(x)) * x.mean((2, 3), keepdim=True).sigmoid()
        return nn.functional.interpolate(x, scale_factor=2, mode="bilinear")


def trained(module, seed=1):
    torch.manual_seed(seed)
    with torch.no_grad():
        for tensor in (*module.parameters(), *module.buffers()):
            tensor += torch.rand(tensor.shape) / 4 if tensor.is_floating_point() else 0
    return module.eval()


def assert_computes(plan, module, inputs):
    with torch.no_grad():
        torch.testing.assert_close(plan(inputs), module(**inputs), rtol=1e-4, atol=1e-4)


def spec_of(path, folder, is_plain=False):
    text = read_source(path, print).imported.text
    (spec := folder / "spec.yaml").write_text(text.replace(".inferred_", ".") if is_plain else text)
    return spec


@pytest.fixture(params=[False, True], ids=["torchscript", "dynamo"])
def dynamo(request):
    return request.param


def test_a_text_model_is_refitted_from_either_exporter_and_from_its_parameters(dynamo, tmp_path):
    fresh, axes = Text(), ("batch", "length")
    path = exported(fresh, IDS, tmp_path / "fresh.onnx", dynamo, axes)
    plan, text = on_cpu(path), read_source(path, print).imported.text
    assert [text.count(f"{op}(") for op in ("attention", "layer_norm", "gelu")] == [2, 2, 2]
    sources = {each.source for each in plan.weights}
    assert set(map(as_parameter, sources)) == {name for name, _ in fresh.named_parameters()}
    assert sum("inferred_" in name for name in sources) == (0 if dynamo else 7)
    assert_computes(plan, fresh, {"ids": IDS["ids"][:1, :3]})
    for seed, exporter in enumerate((dynamo, not dynamo)):
        plan.refit(exported(other := trained(Text(), seed), IDS, tmp_path / f"{seed}.onnx", exporter, axes))
        assert_computes(plan, other, IDS)
    if not dynamo:
        with pytest.raises(InputError, match="only inferred"):
            plan.refit(other.state_dict())
        plan = on_cpu(spec_of(path, tmp_path, is_plain=True), None, path)
        plan.refit(tmp_path / "1.onnx")
        assert_computes(plan, other, IDS)
    plan.refit((other := trained(Text(), 2)).state_dict())
    assert_computes(plan, other, IDS)
    plan.refit(path)
    assert_computes(plan, fresh, IDS)


@pytest.mark.parametrize("axes", [("batch", "length"), ()], ids=["the same graph", "another graph"])
def test_a_plan_with_a_tied_head_refuses_an_untied_one(axes, tmp_path):
    plan = on_cpu(exported(Text(), IDS, tmp_path / "tied.onnx", False, ("batch", "length")))
    untied = exported(Text(is_tied=False), IDS, tmp_path / "untied.onnx", False, axes)
    with pytest.raises(InputError, match=r"holds them as one weight|no place for 'head\.inferred_weight'"):
        plan.refit(untied)


def test_a_filter_with_a_batch_norm_folded_in_is_not_taken_for_the_parameter(dynamo, tmp_path):
    first, second = trained(Vision()), trained(Vision(), 2)
    plan = on_cpu(exported(first, IMAGES, tmp_path / "first.onnx", dynamo))
    assert_computes(plan, first, IMAGES)
    with pytest.raises(InputError, match=r"stem\.0\.folded_weight.*batch norm.*export the new model"):
        plan.refit(second.state_dict(), partial=True)
    plan.refit(exported(second, IMAGES, tmp_path / "second.onnx", dynamo))
    assert_computes(plan, second, IMAGES)


class Tempered(nn.Module):
    """An exporter folds these into numbers and ones with made-up names, as it does true constants."""

    def __init__(self):
        super().__init__()
        self.norm, self.heat = nn.GroupNorm(1, 3), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.norm(x) * self.heat.sqrt()


def test_what_is_folded_from_a_parameter_stays_a_weight(dynamo, tmp_path):
    plan, other = on_cpu(exported(Tempered(), IMAGES, tmp_path / "fresh.onnx", dynamo)), trained(Tempered())
    with pytest.raises(InputError, match=r"the plan has no weight|lacks"):
        plan.refit(other.state_dict())
    plan.refit(exported(other, IMAGES, tmp_path / "other.onnx", dynamo))
    assert_computes(plan, other, IMAGES)


def test_a_spec_takes_an_onnx_files_matrices_by_pytorchs_names(tmp_path, write_spec):
    model = trained(Text())
    path = exported(model, IDS, tmp_path / "model.onnx", False)
    weights = {"w": {"shape": [16, 16], "from": "blocks.1.k.inferred_weight"}}
    spec = write_spec(dtype="f32", inputs={"x": [2, 16]}, weights=weights, ops={"y": "linear(x, w)"})
    x = torch.from_numpy(normal(2, 16))
    torch.testing.assert_close(on_cpu(spec, weights=path)(x=x), model.blocks[1].k(x).detach())
    assert set(map(as_parameter, open_checkpoint(path).tensors)) == model.state_dict().keys()


def test_a_config_beside_the_weights_does_not_make_the_plan_a_folders(tmp_path):
    folder = tmp_path / "vit"
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(**sizes)).save_pretrained(folder)
    graph = '(float[2, 8] pixel_values) => (float[] y) { y = Mul(pixel_values, "layernorm.weight") }'
    plan = on_cpu(onnx_model(graph, {"layernorm.weight": normal(8)}, folder / "model.onnx"))
    plan.refit(folder / "model.onnx")
    assert list(plan.assets) == ["onnx.json"]


def test_made_up_names_that_have_changed_places_do_not_mislead(tmp_path):
    first, second = (encoder_model(tmp_path / f"{seed}.onnx", seed) for seed in (0, 1))
    inputs = padded_batch([5, 3], 5, vocabulary=100, types=False)
    wanted, plan = on_cpu(second)(inputs), on_cpu(first)
    plan.refit(second)
    np.testing.assert_array_equal(plan(inputs), wanted)
    (spec := tmp_path / "spec.yaml").write_text(read_source(first, print).imported.text)
    np.testing.assert_array_equal(on_cpu(spec, weights=second)(inputs), wanted)


CHAIN = """
(float[2, 4] x) => (float[2, 4] y) {{ a = MatMul(x, {})  b = {}(a)  c = MatMul(b, {})  y = Mul(c, val_9) }}
"""


def chain(path, names=("val_1", "val_2"), activation="Relu", factor=2.0):
    tensors = {name: normal(4, 4, seed=seed) for seed, name in enumerate(names)}
    return onnx_model(
        CHAIN.format(names[0], activation, names[1]), tensors | {"val_9": np.float32(factor)}, path
    )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"factor": 3.0}, "'val_9'.* has other values, and is a constant in the plan's code"),
        ({}, {"activation": "Tanh"}, "its graph is not the one that the plan came from"),
        ({"names": ("w", "w")}, {"names": ("w", "v")}, "its 'w' and 'v' differ"),
    ],
)
def test_a_file_that_the_plan_cannot_follow_is_refused(first, second, message, tmp_path):
    plan, x = on_cpu(chain(tmp_path / "first.onnx", **first)), normal(2, 4)
    before = plan(x=x)
    with pytest.raises(InputError, match=message):
        plan.refit(chain(tmp_path / "second.onnx", **second))
    np.testing.assert_array_equal(plan(x=x), before)


class Tunable(nn.Module):
    def __init__(self, eps=1e-5, factor=2.0, heads=2, slope=0.1, shift=(1.0, 2.0), is_swapped=False):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16, eps)
        self.factor, self.heads, self.slope, self.is_swapped = factor, heads, slope, is_swapped
        self.shift = list(shift) * 8

    def forward(self, x):
        a, b = (self.b, self.a) if self.is_swapped else (self.a, self.b)
        x = nn.functional.leaky_relu(a(x), self.slope).unflatten(-1, (self.heads, -1)).softmax(-1).flatten(2)
        return self.norm(b(x) * self.factor + torch.tensor(self.shift, dtype=x.dtype))


ROWS, AXES = {"x": torch.from_numpy(normal(2, 5, 16))}, ("batch", "length")


@pytest.fixture(scope="module")
def tunable(tmp_path_factory):
    return exported(trained(Tunable()), ROWS, tmp_path_factory.mktemp("onnx") / "first.onnx", True, AXES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 1e-6}, "at node '/norm/.*the eps of its layer_norm is 1e-06 where the plan has 1e-05"),
        ({"factor": 2.001}, "at node '/Mul' the value of its number is 2.001 where the plan has 2"),
        ({"heads": 4}, r"has \[batch, length, 4, 4\] where the plan has \[batch, length, 2, 8\]"),
        ({"slope": 0.2}, "is 0.2 where the plan has 0.1"),
        ({"shift": (2.0, 1.0)}, "a constant has other values"),
        ({"is_swapped": True}, "it reads 'a.bias' where the plan reads 'b.bias'"),
    ],
)
def test_another_model_with_the_same_weights_is_refused(tunable, change, message, tmp_path):
    other = exported(Tunable(**change), ROWS, tmp_path / "other.onnx", False, AXES)
    for refit in (on_cpu(tunable).refit, lambda path: on_cpu(tunable, weights=path)):
        with pytest.raises(InputError, match=message):
            refit(other)


@pytest.mark.parametrize(("axes", "dtype"), [(AXES, torch.float32), ((), torch.float32), (AXES, torch.half)])
def test_an_export_with_fixed_sizes_or_in_16_bits_is_the_same_model(tunable, axes, dtype, tmp_path):
    (spec := tmp_path / "spec.yaml").write_text(read_source(tunable, print).imported.text)
    other = trained(Tunable(), 2).to(dtype)
    path = exported(other, {"x": ROWS["x"].to(dtype)}, tmp_path / "other.onnx", False, axes)
    for plan in (on_cpu(tunable), on_cpu(spec, None, tunable)):
        plan.refit(path)
        assert_computes(plan, other.float(), ROWS)


def test_a_constant_of_another_type_is_compared_too(tmp_path):
    first, second = Tunable(), Tunable(factor=3.0).half()
    plan = on_cpu(exported(first, ROWS, tmp_path / "first.onnx", False, AXES))
    with pytest.raises(InputError, match="is 3 where the plan has 2"):
        plan.refit(exported(second, {"x": ROWS["x"].half()}, tmp_path / "second.onnx", False, AXES))


def test_a_record_with_no_computation_takes_only_the_same_graph(tunable, tmp_path):
    built = plan_of(tunable)
    record = json.loads(built.assets["onnx.json"]) | {"inputs": "0123456789ab"}
    del record["computation"]
    plan = kimectl.load(replace(built, assets={"onnx.json": json.dumps(record).encode()}), "cpu")
    plan.refit(tunable)
    with pytest.raises(InputError, match="does not record enough"):
        plan.refit(exported(Tunable(), ROWS, tmp_path / "other.onnx", False, AXES))


def test_a_file_is_parsed_once(tunable, tmp_path, monkeypatch):
    (spec := tmp_path / "spec.yaml").write_text(read_source(tunable, print).imported.text)
    read, paths = OnnxFile.read, []
    monkeypatch.setattr(OnnxFile, "read", lambda path: paths.append(path) or read(path))
    plan = on_cpu(spec, None, tunable)
    assert len(paths) == 1
    plan.refit(tunable)
    assert len(paths) == 2


class Scaled(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight * 0.25, self.bias)


def test_an_inferred_matrix_is_taken_only_from_another_export(tmp_path):
    first, second = (trained(nn.Sequential(Scaled(16, 16)), seed) for seed in (1, 2))
    inputs, state = {"input": ROWS["x"]}, second.state_dict()
    path = exported(first, inputs, tmp_path / "first.onnx", False)
    write_tensors(saved := tmp_path / "model.safetensors", {key: each.numpy() for key, each in state.items()})
    plan = on_cpu(path)
    for refit in (
        lambda: plan.refit(state),
        lambda: plan.refit(saved),
        lambda: plan.refit({"0.weight": state["0.weight"]}, partial=True),
        lambda: plan.refit({f"net.{key}": each for key, each in state.items()}, prefix="net."),
        lambda: on_cpu(path, weights=saved),
        lambda: on_cpu(spec_of(path, tmp_path), weights=saved),
    ):
        with pytest.raises(InputError, match=r"'0\.inferred_weight': .*scaling.*export the new model.*init"):
            refit()
    assert_computes(plan, first, inputs)
    plan.refit({"0.bias": state["0.bias"]}, partial=True)
    for model, exporter in ((second, False), (first, True)):
        plan.refit(exported(model, inputs, tmp_path / f"{exporter}.onnx", exporter))
        assert_computes(plan, model, inputs)


def test_a_matrix_is_not_scaled_twice_or_left_unscaled_by_an_onnx_file(tmp_path):
    model, inputs = trained(nn.Sequential(Scaled(16, 16))), {"input": ROWS["x"]}
    folded = exported(model, inputs, tmp_path / "folded.onnx", False)
    program = torch.export.export(model, (ROWS["x"],))
    for refit in (on_cpu(program).refit, lambda path: on_cpu(program, weights=path)):
        with pytest.raises(InputError, match=r"cannot give '0\.weight': kimectl only inferred"):
            refit(folded)
    whole = tmp_path / "whole.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (ROWS["x"],), whole, input_names=["input"], dynamo=True, optimize=False)
    with pytest.raises(InputError, match=r"cannot give '0\.inferred_weight'"):
        on_cpu(spec_of(folded, tmp_path), weights=whole)


def test_a_computed_tensor_that_equals_a_parameter_is_not_taken_for_its_own(tmp_path):
    class Offset(nn.LayerNorm):
        def forward(self, x):
            return nn.functional.layer_norm(x, [16], 1 + self.weight, self.bias)

    model = nn.Sequential(nn.LayerNorm(16), Offset(16))
    nn.init.zeros_(model[1].weight)
    plan = on_cpu(exported(model, {"input": ROWS["x"]}, tmp_path / "model.onnx", True))
    with pytest.raises(InputError, match=r"1\.inferred_weight"):
        plan.refit(trained(model).state_dict())


def test_a_matrix_that_a_layer_computes_is_not_taken_for_its_parameter(tmp_path):
    first, second = (trained(nn.Sequential(Scaled(16, 16)), seed) for seed in (1, 2))
    inputs = {"input": ROWS["x"]}
    plan = on_cpu(exported(first, inputs, tmp_path / "first.onnx", True))
    with pytest.raises(InputError, match=r"cannot give '0\.inferred_weight'"):
        plan.refit(second.state_dict())
    for model, exporter in ((second, True), (first, False)):
        plan.refit(exported(model, inputs, tmp_path / f"{exporter}.onnx", exporter))
        assert_computes(plan, model, inputs)


def test_a_head_that_only_equals_the_table_is_not_left_behind(dynamo, tmp_path):
    model = Text(is_tied=False)
    model.head.weight.data = model.table.weight.data.clone()
    plan = on_cpu(exported(model, IDS, tmp_path / "model.onnx", dynamo))
    with pytest.raises(InputError, match=r"cannot give .*'table\.inferred_weight'"):
        plan.refit(trained(model).state_dict())


def test_a_starting_spec_finds_the_block_and_biases_of_inferred_matrices(tmp_path):
    model = nn.Sequential(OrderedDict(fc1=nn.Linear(16, 32), act=nn.GELU(), fc2=nn.Linear(32, 16)))
    path = exported(model, {"input": ROWS["x"]}, tmp_path / "model.onnx", False)
    text = draft_spec(open_checkpoint(path), "").text()
    assert all(each in text for each in ("fc1.inferred_weight", "fc1.bias", "fc2.bias", "gelu("))


def test_a_large_constant_outlasts_refits_and_reaches_an_edited_spec(tmp_path):
    graph = "(float[n, 200] x) => (float[] y) { m = Cast<to = 1>(mask)  v = Mul(w, m)  y = MatMul(x, v) }"
    mask, x = normal(200, 200) > 0, normal(3, 200)
    first, second = (
        onnx_model(graph, {"mask": mask, "w": normal(200, 200, seed=seed)}, tmp_path / f"{seed}.onnx")
        for seed in (1, 2)
    )
    (spec := tmp_path / "spec.yaml").write_text(read_source(first, print).imported.text)
    plan, wanted = on_cpu(first), x @ (normal(200, 200, seed=2) * mask)
    assert len(plan.weights) == 2
    plan.refit({"w": normal(200, 200)})
    plan.refit(second)
    for each in (plan, on_cpu(spec, weights=second), on_cpu(first, weights=second)):
        np.testing.assert_allclose(each(x=x), wanted, atol=1e-4)
