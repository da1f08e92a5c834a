"""The bundled ResNet-18 with its real weights, against PyTorch in float32 on the CPU."""

import os

import numpy as np

import kimectl
from kimectl.base.files import PLANS


def checkpoint():
    if path := os.environ.get("KIMECTL_TEST_RESNET18"):
        return path
    from huggingface_hub import hf_hub_download

    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def pytorch_logits(path, images):
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    state = {name: tensor.float() for name, tensor in load_file(path).items()}

    def layer(x, convolution, norm, stride):
        w = state[f"{convolution}.weight"]
        vectors = (state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, w, None, stride, w.shape[-1] // 2), *vectors)

    x = functional.max_pool2d(layer(torch.tensor(images).float(), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in state else 1
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        x = (layer(x, f"{block}.conv2", f"{block}.bn2", 1) + shortcut).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def patches(count):
    """Coloured squares under noise, which reach the deep layers as noise alone would not."""
    random = np.random.default_rng(0)
    squares = random.standard_normal((count, 3, 14, 14)).repeat(16, 2).repeat(16, 3)
    return (squares + 0.25 * random.standard_normal(squares.shape)).astype(np.float16)


def test_resnet18_gives_pytorchs_logits():
    path, images = checkpoint(), patches(3)
    expected = pytorch_logits(path, images)
    plan = kimectl.compile(PLANS / "resnet18.yaml", weights=path, dims={"batch": [8]})
    with kimectl.load(plan) as model:
        for batch in (3, 1):
            logits, wanted = model(x=images[:batch]), expected[:batch]
            assert (logits.shape, logits.dtype) == (wanted.shape, np.float32)
            # All logits share a large offset, which would hide errors in what tells the classes apart.
            errors = np.linalg.norm(logits - wanted, axis=1) / (wanted.std(axis=1) * np.sqrt(1000))
            assert errors.max() < 0.01, errors
