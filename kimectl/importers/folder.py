"""A Hugging Face model's folder, as a spec and the assets that its plan carries."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kimectl.base.dtypes import DType, parse_dtype
from kimectl.base.errors import InputError, needing_packages
from kimectl.base.files import StrPath
from kimectl.base.text import printable
from kimectl.checkpoints.compressed import plain_name
from kimectl.checkpoints.names import without_tools
from kimectl.checkpoints.opening import Checkpoint, open_checkpoint
from kimectl.importers.card import (
    FEATURES,
    GENERATION,
    IMAGES,
    QUESTIONS,
    SEQUENCES,
    Card,
    Tokenizing,
    card_assets,
)
from kimectl.importers.decoders import DECODERS
from kimectl.importers.families import ENCODERS, TIMM_RESNET, Family
from kimectl.importers.fields import Fields
from kimectl.importers.generation import read_generating
from kimectl.importers.matrices import HEAD, Matrices, has_own_head
from kimectl.importers.sentence import read_modules, reranker_scores
from kimectl.importers.tokenizer import Made, has_tokenizer, read_tokenizer

if TYPE_CHECKING:
    import jinja2

    from kimectl.spec.model import Spec

FAMILIES = ENCODERS | DECODERS

_DTYPES = (DType.F32, DType.F16, DType.BF16)
_BUCKETED = ("tokens", "sequences", "batch")
_MOST_LABELS = 1 << 20
_IMAGE_SIDE = 224
_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    family: Family
    dtype: DType | str | None  # the checkpoint's, unless it lacks the family's landmark
    values: Mapping[str, Any]  # for the family's template
    card: Card
    tokenizer: bytes | None
    surplus: str | None  # a tensor of a layer past the config's last
    checkpoint: Checkpoint

    @property
    def assets(self) -> dict[str, bytes]:
        return card_assets(self.card, self.tokenizer)

    @property
    def title(self) -> str:
        return f"{self.family.title} for {self.card.task.replace('-', ' ')}"

    def text(
        self, dtype: object, batch_invariant: bool, warn: Callable[[str], None], quantize: str | None = None
    ) -> str:
        """Its spec, as YAML."""
        if self.dtype is None:
            raise InputError(
                f"{self.path} is no {self.family.title} model: it lacks '{self.family.landmark}'"
            )
        if quantize and not self.card.generating:
            raise InputError(f"--quantize is for decoders, and {self.path} holds {self.title}")
        matrices = Matrices(self.checkpoint, quantize, warn)
        usual = matrices.asked.dtype(self.dtype)
        chosen = usual if dtype is None else parse_dtype(getattr(dtype, "__name__", str(dtype)))
        if chosen not in _DTYPES:
            raise InputError(f"{self.path} cannot run in {chosen}; give a --dtype of f16, bf16 or f32")
        if matrices.asked.is_lossless and chosen is not DType.BF16:
            advice = "leave it out, or give --dtype bf16 to round the weights to that"
            raise InputError(
                f"--quantize lossless is for bf16, and {self.path} would run in {chosen}; {advice}"
            )
        if chosen is DType.F32 and matrices.asked.dtype(chosen) is not chosen:
            raise InputError(f"{self.path} cannot run quantised in f32; give a --dtype of f16 or bf16")
        if caveat := self.values.get("caveat"):
            warn(f"{self.path} {caveat}")
        if dtype is None and chosen is DType.F32:
            warn(
                f"{self.path} holds f32 weights, so its products use no tensor cores; "
                "for speed, give --dtype f16 or --dtype bf16 to compile, init or bench"
            )
        if self.family.tokenizer and not self.tokenizer and has_tokenizer(self.path):
            warn(f"the plan takes ids, but no text: {self.card.tokenizing.absent}")
        if self.surplus:
            warn(
                f"{self.path} holds {self.surplus!r}, but its config has only {self.values['layers']} layers"
            )
        return _template(self.family.template).render(
            self.values,
            title=self.title,
            name=json.dumps(model_name(self.path), ensure_ascii=False),  # a JSON string is YAML too
            dtype=chosen,
            batch_invariant=batch_invariant,
            matrices=matrices,
        )

    def spec(
        self,
        warn: Callable[[str], None],
        dtype: object = None,
        batch_invariant: bool = False,
        dims: Mapping[str, object] | None = None,
        quantize: str | None = None,
    ) -> "Spec":
        import yaml

        from kimectl.spec.load import spec_from_dict

        # A model's calls have any size, so one size is one bucket.
        overrides = {
            name: [size] if name in _BUCKETED and str(size).isdecimal() else size
            for name, size in (dims or {}).items()
        }
        document = yaml.safe_load(self.text(dtype, batch_invariant, warn, quantize))
        try:
            spec = spec_from_dict(document, overrides)
        except InputError as error:
            raise InputError(f"{self.path}, as a {error}") from None
        if not self.card.generating:
            return spec
        sizes, longest = spec.document["dims"], self.card.generating.longest
        if sizes["context"] > longest:
            raise InputError(
                f"{self.path} has a context of {longest} tokens; --set context can only lower it"
            )
        most = spec.buckets[-1]["sequences"]
        return spec if most == sizes["slots"] else spec_from_dict(document, overrides | {"slots": most})


@cache
def _template(name: str) -> "jinja2.Template":
    with needing_packages("compiling a model's folder"):
        import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template(f"{name}.yaml.jinja")


def is_model_folder(path: Path) -> bool:
    """As against a folder of plans or specs."""
    return os.path.isfile(path / "config.json") and any(path.glob("*.safetensors"))


def model_name(folder: StrPath) -> str:
    path = Path(os.path.abspath(folder))
    cached = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/[^/]+$", str(path))
    return printable(cached[1] if cached else path.name).strip()[:100] or "model"


def read_folder(folder: StrPath, weights: StrPath | None = None, config_only: bool = False) -> ModelFolder:
    """`weights` is the checkpoint, where the folder has several. A decoder's spec needs only a config."""
    path = Path(folder)
    if not os.path.lexists(path / "config.json"):
        open_checkpoint(path)  # it has advice for a model's name, an adapter and the hub's cache
        raise InputError(f"{path} is not a model's folder: it has no config.json")
    config = Fields.of(path / "config.json")
    if config.get("auto_map") and not _is_in_transformers(config):
        raise config.error("auto_map", "so the model is its own Python code, which kimectl does not run")
    is_timm = "architecture" in config.data and config.get("model_type") in (None, "timm_wrapper")
    family = TIMM_RESNET if is_timm else FAMILIES[config.choice("model_type", None, FAMILIES)]
    is_decoder = GENERATION in family.heads.values()
    if not is_decoder:
        config.refuse(quantization_config=None, compression_config=None)
    modules = read_modules(path)
    if modules.task and is_decoder:
        raise InputError(
            f"{path / 'modules.json'} makes embeddings, but kimectl runs {family.title} only to generate"
        )
    task = IMAGES if is_timm else modules.task or _task(config, family)
    if modules.task and not family.tokenizer:
        raise InputError(f"{path / 'modules.json'} is for a model of texts, and {family.title} takes images")

    checkpoint = Checkpoint({}) if config_only else open_checkpoint(weights or path)
    stored = checkpoint.tensors
    keys = {without_tools(plain_name(key)): key for key in stored}
    prefix = family.prefix if family.prefix + family.landmark in keys else ""
    if is_decoder and (config_only or any(name.startswith(family.prefix) for name in keys)):
        prefix = family.prefix
    network = family.read(config, task, {name.removeprefix(prefix) for name in keys})
    labels = (
        () if task in (FEATURES, GENERATION) else _labels(config, "num_classes" if is_timm else "num_labels")
    )
    if task == QUESTIONS and len(labels) != 2:
        raise config.error("id2label", "but an answer has two logits, of its start and its end")

    landmark, head = keys.get(prefix + family.landmark), keys.get(HEAD)
    if is_decoder:
        # transformers ties them only if the checkpoint does not say otherwise.
        if config.taken[_TIED] and landmark and head:
            config.taken[_TIED] = not has_own_head(stored[landmark], stored[head])
        landmark = landmark or head

    tokenizing, tokenizer, special = Made(Tokenizing())
    if family.tokenizer:
        tokenizing, tokenizer, special = read_tokenizer(path, config, family.tokenizer)
        if not tokenizing.max_length and not network.packing.longest:
            length = config.unrecorded().size("max_position_embeddings", 8192)
            tokenizing = replace(tokenizing, max_length=length)
    card = Card(
        task,
        maths={"architectures": task, **config.taken, "num_labels": len(labels)},
        modules=modules.maths,
        labels=labels,
        scores=_scores(path, config, len(labels)) if task == SEQUENCES else "softmax",
        packing=network.packing,
        tokenizing=tokenizing,
        sentences=modules.settings,
        generating=network.generating and read_generating(path, config, network.generating, special),
    )
    values = {
        "task": task,
        "tied": config.taken.get(_TIED),
        "base": prefix,
        "labels": len(labels),
        "modes": modules.modes,
        "steps": modules.steps,
        "first_position": 0 if network.packing.padding_id is None else network.packing.padding_id + 1,
        **network.values,
    }
    if not family.tokenizer and "image" not in values:
        values["image"] = _image_size(path)
    dtype = stored[landmark].dtype if landmark else DType.BF16 if config_only else None
    next_layer = rf"\b(layers?|h)\.{values.get('layers')}\."
    surplus = next((name for name in keys if re.search(next_layer, name)), None)
    return ModelFolder(path, family, dtype, values, card, tokenizer, surplus, checkpoint)


def _is_in_transformers(config: Fields) -> bool:
    """Phi-3's folders bring the code that transformers has since taken in, and no longer runs from there."""
    named = str(config.part("auto_map").get("AutoModelForCausalLM"))
    return config.get("model_type") == "phi3" and named.endswith("modeling_phi3.Phi3ForCausalLM")


def _task(config: Fields, family: Family) -> str:
    tasks = {family.classes + head: task for head, task in family.heads.items()}
    classes = config.get("architectures") or [next(iter(tasks))]
    if not isinstance(classes, list) or not isinstance(classes[0], str) or classes[0] not in tasks:
        raise config.error("architectures", f"which kimectl does not implement; it has {', '.join(tasks)}")
    return tasks[classes[0]]


def _labels(config: Fields, count_key: str) -> tuple[str, ...]:
    names = config.part("id2label").data
    if isinstance(listed := config.get("label_names"), list):  # timm's spelling
        names = {str(index): name for index, name in enumerate(listed)}
    if not names:
        count = config.unrecorded().size(count_key, 2)
        if count > _MOST_LABELS:
            raise config.error(count_key, f"past the limit of {_MOST_LABELS}")
        return tuple(f"LABEL_{index}" for index in range(count))
    if names.keys() != set(map(str, range(len(names)))):
        raise config.error("id2label", f"but must name each label from 0 to {len(names) - 1}")
    return tuple(str(names[str(index)]) for index in range(len(names)))


def _scores(folder: Path, config: Fields, labels: int) -> str:
    usual = "single_label_classification" if labels > 1 else "multi_label_classification"
    known = {"single_label_classification": "softmax", "multi_label_classification": "sigmoid"}
    known |= {"regression": "none"}
    problem = config.unrecorded().choice("problem_type", usual, known)
    stated = reranker_scores(folder, config)
    # A cross-encoder with several labels leaves the softmax to its caller.
    return stated if stated and labels == 1 else known[problem]


def _image_size(folder: Path) -> list[int]:
    """A network of convolutions takes any, so it is the one that the folder's image processor gives."""
    processor = Fields.of(folder / "preprocessor_config.json", optional=True)
    key = "crop_size" if processor.get("do_center_crop") and processor.get("crop_size") else "size"
    if not isinstance(processor.get(key), dict):
        return processor.sizes(key, [_IMAGE_SIDE] * 2, 2)
    size = processor.part(key)
    return [size.size(axis, size.size("shortest_edge", _IMAGE_SIDE)) for axis in ("height", "width")]
