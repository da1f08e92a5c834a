import numpy as np
import pytest
from typer.testing import CliRunner

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.files import PLANS
from kimectl.checkpoints.loading import load_values
from kimectl.cli.app import app
from kimectl.spec.load import load_spec
from kimectl.tensorio.safetensors import write_tensors


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def init(*words):
    return CliRunner().invoke(app, ["init", *words], catch_exceptions=False).output


def spec_for(shapes, *words, dtype=np.float32):
    """The spec that `init` writes for a checkpoint of these shapes, with its weights found there."""
    write_tensors("model.safetensors", {name: np.ones(shape, dtype) for name, shape in shapes.items()})
    init("--weights", "model.safetensors", *words)
    spec = load_spec("spec.yaml")
    assert list(load_values(spec.weights, "model.safetensors")) == [weight.name for weight in spec.weights]
    return spec


def model(prefix, shapes):
    return {f"{prefix.format(layer)}.{name}": shape for layer in (10, 2, 0) for name, shape in shapes.items()}


LLAMA = model(
    "model.layers.{}",
    {
        "self_attn.q_proj.weight": (4, 4),
        "mlp.gate_proj.weight": (12, 4),
        "mlp.up_proj.weight": (12, 4),
        "mlp.down_proj.weight": (4, 12),
    },
)


def gpt(order):
    matrices = {"mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4), "attn.c_proj": (4, 4)}
    shapes = {f"{name}.weight": shape[::order] for name, shape in matrices.items()}
    return model("h.{}", shapes | {f"{name}.bias": shape[1:] for name, shape in matrices.items()})


@pytest.mark.parametrize("template", sorted(PLANS.rglob("*.yaml")), ids=lambda path: path.stem)
def test_every_template_works_where_it_is_written(template):
    init("new/my spec.yaml", "--template", template.stem)
    spec = load_spec("new/my spec.yaml")
    assert spec.weights == load_spec(template).weights
    assert all(kernel.source.is_file() for kernel in spec.kernels.values())


def test_it_overwrites_only_with_force(folder):
    (folder / "spec.yaml").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        init()
    assert (folder / "spec.yaml").read_text() == "mine"
    init("--force")
    assert load_spec("spec.yaml").name == "bert-ffn"


def test_a_gated_block_whose_layer_can_be_set():
    spec = spec_for(LLAMA, dtype=np.float16)
    assert spec.dtype is DType.F16
    assert spec.document["ops"] == {"h": "silu(linear(x, gate)) * linear(x, up)", "y": "linear(h, down)"}
    assert spec.weights[0].source == "model.layers.0.mlp.gate_proj.weight"
    assert load_spec("spec.yaml", {"layer": 10}).weights[2].source == "model.layers.10.mlp.down_proj.weight"


def test_bert_with_its_biases():
    matrices = {"attention.output.dense": (4, 4), "intermediate.dense": (16, 4), "output.dense": (4, 16)}
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
    spec = spec_for(model("bert.encoder.layer.{}", shapes), "--match", "layer.2.")
    assert spec.document["ops"] == {"h": "gelu(linear(x, up) + up_bias)", "y": "linear(h, down) + down_bias"}
    assert spec.weights[3].source == "bert.encoder.layer.2.output.dense.bias"


@pytest.mark.parametrize(("order", "transpose"), [(1, True), (-1, False)])
def test_gpt2_is_transposed_and_its_descendants_are_not(folder, order, transpose):
    up, _, down, _ = spec_for(gpt(order)).weights
    assert (up.shape, up.transpose, down.shape, down.transpose) == ((16, 4), transpose, (4, 16), transpose)
    square, _ = spec_for(gpt(order), "--force", "--match", "h.0.attn*").weights
    assert square.transpose == transpose


def test_other_matrices_become_linear_lines():
    spec = spec_for({"a.weight": (3, 4), "a.bias": (3,), "b": (5, 6), "vector": (7,), "empty": (0, 2)})
    assert spec.document["ops"] == {"y1": "linear(x4, w1) + w1_bias", "y2": "linear(x6, w2)"}
    assert [output.shape for output in spec.outputs] == [("tokens", 3), ("tokens", 5)]


def test_scales_and_stacked_biases_are_no_layers():
    shapes = {"a.weight": (3, 4), "b.weight_scale": (3, 1), "experts.up_bias": (2, 3)}
    assert [weight.source for weight in spec_for(shapes).weights] == ["a.weight"]


def test_with_no_config_the_activation_is_called_a_guess(folder):
    spec_for(LLAMA)
    assert "silu is a guess" in (folder / "spec.yaml").read_text()


def test_at_most_sixteen_matrices_are_taken_in_natural_order():
    spec = spec_for({f"m{index}": (2, 2) for index in range(40)})
    assert [weight.source for weight in spec.weights] == [f"m{index}" for index in range(16)]


def test_names_stay_text():
    names = ['a", dtype: i8', "b: [#] 'é' \\n 😀", "007", "null", "*on"]
    spec = spec_for(dict.fromkeys([*names, "line\nbreak", "{layer}"], (2, 2)))
    assert sorted(weight.source for weight in spec.weights) == sorted(names)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--template", "nope"], "choose from .*bert-ffn"),
        (["--match", "x"], "needs --weights"),
        (["--template", "bert-ffn", "--weights", "model.safetensors"], "not both"),
        (["--weights", "model.safetensors", "--match", "other"], "no .* matrix whose name matches 'other'"),
        (["model.safetensors", "--weights", "model.safetensors", "--force"], "ends in .yaml"),
    ],
)
def test_bad_usage_writes_nothing(folder, words, message):
    write_tensors("model.safetensors", {"w": np.ones((2, 2), np.float32)})
    with pytest.raises(InputError, match=message):
        init(*words)
    assert [path.name for path in folder.iterdir()] == ["model.safetensors"]


def test_force_does_not_write_through_a_link_to_another_kind_of_file(folder):
    (folder / "model.safetensors").write_text("weights")
    (folder / "spec.yaml").symlink_to("model.safetensors")
    with pytest.raises(InputError, match=r"ends in \.yaml"):
        init("--force")
    assert (folder / "model.safetensors").read_text() == "weights"
