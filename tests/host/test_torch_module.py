import copy
import gc
import weakref

import pytest

import kimectl
from kimectl import InputError
from kimectl.spec.load import load_spec
from tests.host.sample_plans import plan_of

torch = pytest.importorskip("torch")

from kimectl.torch import PlanModule  # noqa: E402

SPEC = """
name: block
dtype: f32
dims: {tokens: [4, 64]}
inputs:
  x: [tokens, 8]
  skip: [tokens, 6]
weights:
  w: {shape: [6, 8], from: dense.weight}
  b: [6]
ops:
  y: linear(x, w) + b + skip
  z: cast(relu(y), bf16)
outputs: [y, z]
"""
STATE = {"dense.weight": torch.arange(48.0).view(6, 8) % 5 - 2, "b": torch.arange(6.0)}


@pytest.fixture
def stripped(write_spec):
    return lambda text=SPEC: plan_of(load_spec(write_spec(text)))


@pytest.fixture
def module(stripped):
    torch.compiler.reset()
    module = PlanModule(stripped(), "cpu")
    module.refit(STATE)
    return module


def sample(*leading):
    """Small integers, so that results are exact."""
    return tuple(torch.randint(-3, 4, (*leading, width)).float() for width in (8, 6))


def assert_right(result, x, skip, state=STATE):
    y = x @ state["dense.weight"].T + state["b"] + skip
    torch.testing.assert_close(result, {"y": y, "z": y.relu().bfloat16()}, rtol=0, atol=0)


@pytest.mark.parametrize("leading", [(5,), (2, 3), (0,)])
def test_inputs_go_by_position_or_name(module, leading):
    x, skip = sample(*leading)
    for result in (module(x, skip), module(x, skip=skip), module(skip=skip, x=x)):
        assert_right(result, x, skip)


def test_one_output_is_a_tensor_and_a_loaded_plan_is_shared(stripped):
    plan = kimectl.load(stripped(SPEC.replace("[y, z]", "[z]")), "cpu")
    module, (x, skip) = PlanModule(plan), sample(3)
    module.refit(STATE)
    assert torch.equal(module(x, skip), plan(x=x, skip=skip))
    assert repr(module) == "PlanModule('block' on cpu)"


def test_strided_inputs_are_right(module):
    x, skip = sample(6)
    assert_right(module(x.T.contiguous().T[::2], skip[1::2]), x[::2], skip[1::2])


def test_bad_calls_are_named(module):
    x, skip = sample(3)
    for given, named in (((x,), {}), ((x, skip, x), {}), ((x, skip), {"x": x}), ((x,), {"skp": skip})):
        with pytest.raises(InputError, match=r"block takes the inputs \(x, skip\)"):
            module(*given, **named)
    with pytest.raises(InputError, match="'skip' must be a torch tensor, not ndarray"):
        module(x, skip.numpy())
    with pytest.raises(InputError, match="'x' is f16, but must be f32"):
        module(x.half(), skip)


def test_one_compiled_graph_serves_every_bucket_and_follows_a_refit(module):
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*sample(2, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for leading in ((2, 2), (3, 7), (4, 16)):
            assert_right(compiled(*(given := sample(*leading))), *given)
        module.refit(negated := {name: -tensor for name, tensor in STATE.items()})
        assert_right(compiled(*given), *given, negated)
        with pytest.raises(InputError, match="tokens=65 is outside"):
            compiled(*sample(5, 13))


def test_compiled_modules_keep_their_own_weights(module, stripped):
    other, given = PlanModule(stripped(), "cpu"), sample(3)
    other.refit(negated := {name: -tensor for name, tensor in STATE.items()})
    run = torch.compile(lambda block, x, skip: block(x, skip=skip), fullgraph=True, backend="aot_eager")
    assert_right(run(module, *given), *given)
    assert_right(run(other, *given), *given, negated)


@pytest.mark.parametrize("leading", [(5,), (2, 3)])
def test_traced_shapes_are_the_real_ones(module, leading):
    arguments = (list(sample(*leading)), module._handle)
    assert set(torch.library.opcheck(torch.ops.kimectl.run, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("traced", [False, True])
def test_forward_works_with_gradients_on_and_backward_is_refused(module, traced):
    x, skip = sample(3)
    run = torch.compile(module, fullgraph=True, backend="aot_eager") if traced else module
    result = run(x.requires_grad_(), skip)
    assert_right(result, x, skip)
    with pytest.raises(InputError, match="no backward pass"):
        result["y"].sum().backward()


def test_refit_picks_its_tensors_from_a_whole_model(module):
    given, new = sample(3), {name: 2 * tensor for name, tensor in STATE.items()}
    state = {"head.weight": torch.ones(3), "1.w": new["dense.weight"].double(), "1.b": new["b"].half()}
    module.refit(state, prefix="1.")
    assert_right(module(*given), *given, new)
    module.refit({"b": torch.nn.Parameter(STATE["b"]), "other.weight": None}, partial=True)
    assert_right(module(*given), *given, new | {"b": STATE["b"]})


def test_a_refused_refit_changes_nothing(module):
    given, zeros = sample(3), torch.zeros(6)
    with pytest.raises(InputError, match=r"lacks 1 of 2 .*\n.*'0\.dense\.weight'"):
        module.refit({"0.b": zeros, "1.dense.weight": zeros}, prefix="0.")
    with pytest.raises(InputError, match=r"'7\.dense\.weight'.*nothing starts with '7\.'\n.*'7\.b'"):
        module.refit(STATE, prefix="7.", partial=True)
    with pytest.raises(InputError, match="its transpose would fit"):
        module.refit({"b": zeros, "dense.weight": torch.zeros(8, 6)})
    assert_right(module(*given), *given)


def test_load_state_dict_reaches_it_inside_a_model(module):
    model, given = torch.nn.ModuleDict({"block": module}), sample(3)
    new = {name: 3 * tensor for name, tensor in STATE.items()}
    model.load_state_dict({f"block.{name}": tensor for name, tensor in new.items()})
    assert_right(module(*given), *given, new)
    verdict = model.load_state_dict({"block.b": STATE["b"], "block.c": STATE["b"]}, strict=False)
    assert verdict == (["block.dense.weight"], ["block.c"])
    assert_right(module(*given), *given, new | {"b": STATE["b"]})
    with pytest.raises(RuntimeError, match=r"'b' needs shape \[6\]"):
        model.load_state_dict({"block.b": torch.zeros(7)}, strict=False)


def test_a_copy_is_refused_and_a_dropped_module_frees_its_plan(stripped):
    module = PlanModule(stripped(), "cpu")
    with pytest.raises(InputError, match="cannot be copied"):
        copy.deepcopy(module)
    plan = weakref.ref(module.plan)
    del module
    gc.collect()
    assert plan() is None


def test_load_state_dict_refuses_what_changes_a_layer_even_if_it_is_not_strict(module):
    given, zeros = sample(3), {name: 0 * tensor for name, tensor in STATE.items()}
    with pytest.raises(RuntimeError, match=r"leaves 'dense\.weight_scale' unused"):
        module.load_state_dict(zeros | {"dense.weight_scale": torch.ones(1)}, strict=False)
    assert_right(module(*given), *given)
    assert module.load_state_dict(zeros | {"dense.num_batches_tracked": torch.ones(())}) == ([], [])
    assert_right(module(*given), *given, zeros)


LAYERED = SPEC.replace("64]}", "64], layer: 0}").replace(
    "dense.weight", '"model.layers.{layer}.mlp.fc.weight"'
)
LAYERED = LAYERED.replace("b: [6]", 'b: {shape: [6], from: "model.layers.{layer}.mlp.fc.bias"}')


def test_a_spec_of_one_layer_serves_every_layer(stripped):
    def model_of(make):
        layers = [torch.nn.ModuleDict({"attn": torch.nn.Linear(2, 2), "mlp": make()}) for _ in range(4)]
        return torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"layers": torch.nn.ModuleList(layers)})})

    def assert_holds(module, layer):
        fc = original.model.layers[layer].mlp.fc
        torch.testing.assert_close(module(x, skip)["y"], fc(x) + skip)

    original, (x, skip) = model_of(lambda: torch.nn.ModuleDict({"fc": torch.nn.Linear(8, 6)})), sample(3)
    ours, state = model_of(lambda: PlanModule(stripped(LAYERED), "cpu")), original.state_dict()
    assert ours.load_state_dict(state) == ([], [])
    for layer, block in enumerate(ours.model.layers):
        assert_holds(block.mlp, layer)
    module = ours.model.layers[0].mlp
    for layer, options in [
        (3, {"prefix": "model.layers.3.mlp."}),
        (2, {"prefix": "model.layers.2.", "check": False}),
        (0, {}),
        (1, {"dims": {"layer": 1}}),
    ]:
        module.refit(state, **options)
        assert_holds(module, layer)
    module.load_state_dict(original.model.layers[3].mlp.state_dict())
    assert_holds(module, 3)
    missing = ours.load_state_dict({}, strict=False).missing_keys
    assert "model.layers.2.mlp.fc.weight" in missing


def test_a_compiled_models_state_dict_loads(module):
    given, new = sample(3), {name: 2 * tensor for name, tensor in STATE.items()}
    assert module.load_state_dict({f"_orig_mod.{name}": tensor for name, tensor in new.items()}) == ([], [])
    assert_right(module(*given), *given, new)


def test_a_peft_model_is_refused_until_it_is_merged(module):
    peft = pytest.importorskip("peft")
    base = torch.nn.ModuleDict({"dense": torch.nn.Linear(8, 6, bias=False)})
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["dense"], init_lora_weights=False))
    for partial in (False, True):
        with pytest.raises(InputError, match=r"LoRA.*merge_and_unload"):
            module.refit(model.state_dict() | {"b": STATE["b"]}, partial=partial)
    merged, (x, skip) = model.merge_and_unload(), sample(3)
    module.refit(merged.state_dict(), partial=True)
    torch.testing.assert_close(module(x, skip)["y"], merged.dense(x) + STATE["b"] + skip)
