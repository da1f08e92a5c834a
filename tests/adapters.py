"""Adapters that PEFT writes and merges, and what a plan holds afterwards."""

import copy
import json
import warnings

import numpy as np

from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import whole


def adapted(model, folder, seed=1, **config):
    """Saves an adapter whose every trainable tensor has moved. Returns PEFT's model, which has a copy."""
    import peft
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tuned = peft.get_peft_model(
            copy.deepcopy(model), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config)
        )
        generator, seen = torch.Generator().manual_seed(seed), set()
        for name, tensor in tuned.named_parameters():
            if tensor.requires_grad and tensor.untyped_storage().data_ptr() not in seen:
                seen.add(tensor.untyped_storage().data_ptr())
                noise = 0.1 * torch.randn(tensor.shape, generator=generator)
                tensor.data.copy_(noise if ".lora_" in name and "magnitude" not in name else tensor + noise)
        tuned.save_pretrained(folder)
    return tuned.eval()


def merged(tuned):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tuned.merge_and_unload()


def write_adapter(folder, layers, seed=1, **config):
    """Needs no torch. `layers` has each module's [outputs, inputs]. Returns each one's change, in f64."""
    random, tensors, changes = np.random.default_rng(seed), {}, {}
    for name, (outputs, inputs) in layers.items():
        a, b = (random.normal(0, 0.1, shape).astype(np.float32) for shape in ((4, inputs), (outputs, 4)))
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        changes[f"{name}.weight"] = 2 * b.astype(np.float64) @ a
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "adapter_model.safetensors", tensors)
    stated = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": list(layers)}
    (folder / "adapter_config.json").write_text(json.dumps(stated | config))
    return changes


def held(plan):
    return {
        weight.name: whole(weight, plan.values[weight.name]).astype(np.float64) for weight in plan.weights
    }


def assert_same_weights(found, wanted, base):
    """To f32's precision, where the adapter makes a difference that is far greater."""
    found, wanted, base = map(held, (found, wanted, base))
    assert max(np.abs(wanted[name] - base[name]).max() for name in wanted) > 1e-2
    for name, values in wanted.items():
        assert np.abs(found[name] - values).max() <= 2e-6 * max(1, np.abs(values).max()), name
