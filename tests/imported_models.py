"""Seeded PyTorch models that the importers must take whole, each `tiny` or at its `full` published size.

Nothing is downloaded. Statistics, gains, biases and layer scales are random, so that every branch matters.
"""

import importlib
import os
import sys
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType

import pytest

torch = pytest.importorskip("torch")


@dataclass(frozen=True)
class Case:
    module: "torch.nn.Module"
    draw: object  # from a batch size, a length and a generator to the inputs, by name
    length: int = 0  # of a text model's usual input

    def inputs(self, batch=2, length=None, seed=1):
        """Floats have the module's dtype, and all are on its device."""
        like = next(self.module.parameters())
        drawn = self.draw(batch, length or self.length, torch.Generator().manual_seed(seed))
        return {
            name: each.to(like.device, like.dtype if each.is_floating_point() else None)
            for name, each in drawn.items()
        }

    def export(self, batch=2, dynamic=False, longest=512):
        """With `dynamic`, the batch is the dim `batch`, and a text's length is the dim `length`."""
        inputs, axes = self.inputs(batch), {0: torch.export.Dim("batch", max=64)}
        if self.length:
            axes[1] = torch.export.Dim("length", max=longest)
        shapes = dict.fromkeys(inputs, axes) if dynamic else None
        # torch 2.11 cannot prove its own guard on the strides of repeated heads.
        deferred = {"prefer_deferred_runtime_asserts_over_guards": dynamic}
        return torch.export.export(self.module, (), inputs, dynamic_shapes=shapes, **deferred)

    def expected(self, inputs):
        with torch.no_grad():
            return self.module(**inputs)


@cache
def torchvision_models():
    """KIMECTL_TEST_TORCHVISION may name a build for another torch, whose compiled ops do not load."""
    if not (folder := os.environ.get("KIMECTL_TEST_TORCHVISION")):
        return pytest.importorskip("torchvision").models
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        # The models need none of those ops, which this module describes.
        patch.setitem(sys.modules, "torchvision._meta_registrations", ModuleType("empty"))
        models = importlib.import_module("torchvision").models
    del sys.modules["torchvision"]  # or transformers would try to use it
    return models


def transformers():
    return pytest.importorskip("transformers")


def seeded(module, seed=0):
    """Matrices keep the size of what passes through them, and no vector is left at 0 or 1."""
    generator = torch.Generator().manual_seed(seed)

    def noise(like):
        return torch.randn(like.shape, generator=generator)

    with torch.no_grad():
        for path, layer in module.named_modules():
            own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
            for name, tensor in own:
                if name not in layer.state_dict() or not tensor.is_floating_point():
                    continue
                if name == "running_var":
                    tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.5)
                elif "layer_scale" in f"{path}.{name}":
                    tensor.copy_(0.3 + 0.1 * noise(tensor))
                elif name == "weight" and tensor.ndim == 1:
                    tensor.copy_(0.8 + 0.1 * noise(tensor))
                elif name == "weight" and not isinstance(layer, torch.nn.Embedding):
                    # T5 does not scale its scores, and keeps that factor in q's matrix.
                    gain = 0.125 if path.endswith("SelfAttention.q") else 1.0
                    tensor.copy_(gain * noise(tensor) * tensor[0].numel() ** -0.5)
                else:
                    tensor.copy_((0.5 if name == "weight" else 0.1) * noise(tensor))
    return module.eval()


def _images(name, side):
    return lambda batch, _, generator: {name: torch.randn(batch, 3, side, side, generator=generator)}


def texts(vocabulary):
    def draw(batch, length, generator):
        """Every text but the first is padded."""
        lengths = torch.randint(max(1, length // 2), length + 1, (batch, 1), generator=generator)
        lengths[0] = length
        ids = torch.randint(1, vocabulary, (batch, length), generator=generator)
        return {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths).long()}

    return draw


def resnet50(tiny):
    models = torchvision_models()
    module = models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], 10, width_per_group=8) if tiny else None
    return Case(module or models.resnet50(), _images("x", 32 if tiny else 224))


def mobilenet_v3(tiny):
    models = torchvision_models()
    module = models.mobilenet_v3_small(width_mult=0.25, num_classes=10) if tiny else None
    return Case(module or models.mobilenet_v3_large(), _images("x", 48 if tiny else 224))


def efficientnet_b0(tiny):
    models = torchvision_models()
    block = models.efficientnet.MBConvConfig
    blocks = [block(1, 3, 1, 16, 8, 1), block(6, 3, 2, 8, 16, 2), block(6, 5, 2, 16, 24, 1)]
    module = models.EfficientNet(blocks, 0.2, num_classes=10) if tiny else models.efficientnet_b0()
    return Case(module, _images("x", 32 if tiny else 224))


def convnext_tiny(tiny):
    models = torchvision_models()
    block = models.convnext.CNBlockConfig
    blocks = [block(16, 32, 2), block(32, None, 1)]
    module = models.ConvNeXt(blocks, 0.1, num_classes=10) if tiny else models.convnext_tiny()
    return Case(module, _images("x", 32 if tiny else 224))


def whisper_encoder(tiny, attention="sdpa"):
    """At full size it is whisper-tiny's."""
    library = transformers()
    small = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    sizes = {**small, "num_mel_bins": 16, "max_source_positions": 24} if tiny else {}
    config = library.WhisperConfig(attn_implementation=attention, **sizes)
    module = importlib.import_module("transformers.models.whisper.modeling_whisper").WhisperEncoder(config)
    shape = config.num_mel_bins, 2 * config.max_source_positions
    return Case(module, lambda batch, _, rng: {"input_features": torch.randn(batch, *shape, generator=rng)})


def dinov2(tiny, attention="sdpa"):
    """At full size it is dinov2-small, whose table of positions is resampled for images of 224."""
    library = transformers()
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70}
    sizes = small if tiny else {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}
    config = library.Dinov2Config(attn_implementation=attention, patch_size=14, **sizes)
    return Case(library.Dinov2Model(config), _images("pixel_values", 42 if tiny else 224))


def t5_encoder(tiny):
    """At full size it is t5-small's."""
    library = transformers()
    sizes = {"vocab_size": 100, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = library.T5Config(**(sizes if tiny else {}))
    return Case(library.T5EncoderModel(config), texts(config.vocab_size), 24 if tiny else 128)


def bert(tiny, attention="sdpa"):
    """At full size it is bert-base's."""
    library = transformers()
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = library.BertConfig(
        attn_implementation=attention, **({**sizes, "intermediate_size": 64} if tiny else {})
    )
    return Case(library.BertModel(config), texts(config.vocab_size), 12 if tiny else 128)


def llama(tiny, attention="sdpa"):
    """At full size it is SmolLM2-135M's. Its head is tied to its embeddings."""
    library = transformers()
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes = (100, 64, 96, 2, 4, 2) if tiny else (49152, 576, 1536, 30, 9, 3)
    config = library.LlamaConfig(
        attn_implementation=attention,
        tie_word_embeddings=True,
        use_cache=False,
        **dict(zip(names.split(), sizes, strict=True)),
    )
    return Case(library.LlamaForCausalLM(config), texts(config.vocab_size), 12 if tiny else 128)


MODELS = {
    each.__name__: each
    for each in (
        *(resnet50, mobilenet_v3, efficientnet_b0, convnext_tiny),
        *(whisper_encoder, dinov2, t5_encoder, bert, llama),
    )
}
# These spell their attention out.
EAGER = {
    f"{each.__name__}_eager": partial(each, attention="eager") for each in (whisper_encoder, bert, llama)
}


def build(name, size="tiny", seed=0):
    """A Case, in f32 on the CPU. Its module can be moved and converted in place."""
    case = {**MODELS, **EAGER}[name]({"tiny": True, "full": False}[size])
    seeded(case.module, seed)
    return case


def by_name(result):
    """A module's result or a plan's, as a dict. One tensor is called `output`."""
    return dict(result) if hasattr(result, "keys") else {"output": result}
