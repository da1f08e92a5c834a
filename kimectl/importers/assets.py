"""Keeping a plan's labels and tokenizer in step with the checkpoint that its weights come from."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, path_text
from kimectl.base.tensors import Tensor
from kimectl.checkpoints.config import ModelConfig
from kimectl.checkpoints.names import listing
from kimectl.checkpoints.onnx import RECORD
from kimectl.importers.card import TOKENIZER, Card, Generating, card_assets, read_card
from kimectl.importers.fields import shown
from kimectl.importers.folder import FAMILIES, read_folder
from kimectl.importers.tokenizer import has_tokenizer
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.tensorio.formats import Format, identify, needing_onnx
from kimectl.tensorio.mapped import map_file

_MODEL_KEYS = {"model_type", "architectures", "architecture"}


def parsed_once(weights: StrPath) -> StrPath:
    """What to pass on in place of a checkpoint's path, since an ONNX file is slow to open."""
    if not _holds_onnx(weights):
        return weights
    with needing_onnx():
        from kimectl.checkpoints.onnx.record import OnnxWeights
    return OnnxWeights.open(weights)


def following(plan: Plan, weights: StrPath, prefix: str = "") -> Plan:
    """The plan as it must be once it has these weights."""
    if prefix and RECORD in plan.assets:  # it chooses a part of a larger model, which is not the plan's
        return plan
    return replace(plan, assets=assets_for(plan.inputs, plan.assets, weights))


def assets_for(
    inputs: Iterable[Tensor],
    held: Mapping[str, bytes],
    weights: StrPath,
    warn: Callable[[str], None] = lambda message: None,
) -> Mapping[str, bytes]:
    """Those of a plan that holds `held`, once it has `weights`. Another model's checkpoint is refused."""
    old, names = read_card(held), {tensor.name for tensor in inputs}
    if RECORD in held and _holds_onnx(weights):
        with needing_onnx():
            from kimectl.importers.onnx import OnnxWeights, check_same_model
        check_same_model(OnnxWeights.open(weights), held)
    if RECORD in held or not (old or {"input_ids", "ends"} <= names or "pixel_values" in names):
        return held
    path = Path(path_text(weights, "a checkpoint"))
    folder = path if os.path.isdir(path) else path.parent
    if os.path.isfile(path) and identify(path, map_file(path)) is Format.PLAN:
        given = read_plan(path).assets
        new, tokenizer = read_card(given), given.get(TOKENIZER)
        brings_tokenizer = tokenizer is not None
    elif os.path.lexists(path) and ModelConfig(folder / "config.json").top.keys() & _MODEL_KEYS:
        try:
            model = read_folder(folder, path)
        except InputError as error:
            if old:
                raise
            # A spec that was written by hand may implement what the importer does not.
            if str(ModelConfig(folder / "config.json").top.get("model_type")) in FAMILIES:
                warn(f"kimectl.load will take the plan, but load_model will not: {error}")
            return held
        new, tokenizer, brings_tokenizer = model.card, model.tokenizer, has_tokenizer(folder)
    else:
        return held
    if not new:
        return held
    if old:
        _check_same_maths(old, new, path)
        # `save_pretrained` of a model alone writes neither of these, and its fine-tune goes on using both.
        if not brings_tokenizer:
            new, tokenizer = replace(new, tokenizing=old.tokenizing), held.get(TOKENIZER)
            if old.generating and new.generating:
                new = replace(new, generating=_with_old_tokens(new.generating, old.generating))
        if old.modules and not new.modules:
            new = replace(new, modules=old.modules, sentences=old.sentences)
        new = replace(new, packing=old.packing)
    return card_assets(new, tokenizer)


def _holds_onnx(weights: StrPath) -> bool:
    path = Path(path_text(weights, "a checkpoint"))
    return os.path.isfile(path) and identify(path, map_file(path)) is Format.ONNX


def _with_old_tokens(new: Generating, old: Generating) -> Generating:
    chatting = new if new.chat_template else old
    return replace(
        new,
        stop_ids=new.stop_ids or old.stop_ids,
        chat_template=chatting.chat_template,
        tool_template=chatting.tool_template,
        special_tokens=old.special_tokens,
    )


def _check_same_maths(old: Card, new: Card, path: Path) -> None:
    ours: dict[str, Any] = {**old.maths, **(old.modules if new.modules else {})}
    theirs: dict[str, Any] = {**new.maths, **new.modules}
    if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
        key, others = differing[0], f" (also {listing(differing[1:])})" if differing[1:] else ""
        raise InputError(
            f"{path} is not the plan's model: its `{key}` gives {shown(theirs.get(key))}, and the plan was "
            f"compiled for {shown(ours.get(key))}{others}; compile a plan of its own"
        )
