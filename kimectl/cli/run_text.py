"""`kimectl run --text`."""

import json
import warnings
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.cli.console import print_table, warn
from kimectl.cli.run_generate import run_generate
from kimectl.importers.card import FEATURES, GENERATION, QUESTIONS, SEQUENCES, TOKENS
from kimectl.models.language import LanguageModel
from kimectl.models.loading import load_model
from kimectl.models.model import Model

_SHOWN_VALUES = 6
_SHOWN_LABELS = 5
_SHOWN_CHARACTERS = 60


def run_texts(
    plan: Path, texts: list[str], pairs: list[str], device: str, as_json: bool, generating: dict[str, Any]
) -> None:
    """`generating` has the options that only a language model takes, if any were given."""
    if len(texts) == 1:
        texts = texts * (len(pairs) or 1)
    if pairs and len(pairs) != len(texts):
        raise InputError("give a --pair for each --text, or one --text for all of them")
    model = load_model(plan, device, cache_tokens=generating.pop("cache_tokens", None))
    with model, warnings.catch_warnings(record=True) as caught:
        if pairs and model.task in (FEATURES, TOKENS, GENERATION):
            raise InputError(f"--pair is for classifying and answering, which {model.plan.name} does not do")
        if isinstance(model, LanguageModel):
            return run_generate(model, texts, generating, as_json)
        if generating:
            option = next(iter(generating)).replace("_", "-")
            raise InputError(f"--{option} is for a language model, which {model.plan.name} is not")
        warnings.simplefilter("always", UserWarning)
        key, results = _results(model, texts, pairs)
    for warning in caught:
        warn(str(warning.message))
    inputs = [{"text": text} | ({"pair": pairs[index]} if pairs else {}) for index, text in enumerate(texts)]
    if as_json:
        print(json.dumps([given | {key: result} for given, result in zip(inputs, results, strict=True)]))
        return
    rows: list[list[str]] = []
    for given, result in zip(inputs, results, strict=True):
        headings, cells = _cells(key, result)
        names = [_short(text) for text in given.values()]
        rows += [[*(names if index == 0 else [""] * len(names)), *row] for index, row in enumerate(cells)]
    print_table(f"{model.plan.name} on {model.plan.device}", [*inputs[0], *headings], rows)


def _results(model: Model, texts: list[str], pairs: list[str]) -> tuple[str, list[Any]]:
    if model.task == QUESTIONS:
        if not pairs:
            raise InputError(f"{model.plan.name} answers questions; give each --text its context with --pair")
        return "answer", model.answer(texts, pairs)
    if model.task == SEQUENCES:
        return "labels", model.classify(texts, pairs or None)
    if model.task == TOKENS:
        return "entities", model.tag(texts)
    return "embedding", model.embed(texts).tolist()


def _cells(key: str, result: Any) -> tuple[list[str], list[list[str]]]:
    if key == "embedding":
        values = " ".join(f"{value:7.4f}" for value in result[:_SHOWN_VALUES])
        return ["embedding"], [[f"{values} ... ({len(result)} values)"]]
    if key == "labels":
        return ["label", ">score"], [
            [each["label"], f"{each['score']:.4f}"] for each in result[:_SHOWN_LABELS]
        ]
    if key == "answer":
        return ["answer", ">score"], [[result["text"], f"{result['score']:.4f}"]]
    rows = [[each["text"], each["label"], f"{each['score']:.4f}"] for each in result]
    return ["entity", "label", ">score"], rows or [["", "", ""]]


def _short(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."
