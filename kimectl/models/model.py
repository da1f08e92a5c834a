"""A whole model: its padded batches, and its methods for texts."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import CheckError, InputError
from kimectl.base.parameters import TEXT, expect
from kimectl.importers.card import FEATURES, GENERATION, QUESTIONS, SEQUENCES, TOKENS, Card, read_card
from kimectl.models.batches import Images, Outputs, Sequences
from kimectl.models.text import Texts, Tokenizer, best_answer, entities, listed, ranked, scores_of
from kimectl.runtime.loaded import LoadedPlan

_METHODS = {
    FEATURES: "embed",
    SEQUENCES: "classify",
    TOKENS: "tag",
    QUESTIONS: "answer",
    GENERATION: "generate",
}
# Texts are embedded this many at a time, so that only their hidden states are ever held.
_TEXTS_AT_ONCE = 1024


@dataclass(frozen=True)
class _Carried:
    """What a plan's assets hold. A refit replaces them."""

    name: str
    assets: Mapping[str, bytes]

    @cached_property
    def card(self) -> Card:
        card = read_card(self.assets)
        assert card
        return card

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.name, self.card, self.assets)


class Model:
    """A whole model. Any number of threads may use it at once."""

    def __init__(self, plan: LoadedPlan) -> None:
        self.plan = plan
        self._last = _Carried(plan.name, plan.assets)
        is_text = plan.inputs[0].name != "pixel_values"
        self._batches = Sequences(plan, self._last.card.packing) if is_text else Images(plan)

    @property
    def _carried(self) -> _Carried:
        if self._last.assets is not (assets := self.plan.assets):
            self._last = _Carried(self.plan.name, assets)
        return self._last

    @property
    def task(self) -> str:
        return self._carried.card.task

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each of the logits."""
        return self._carried.card.labels

    def __call__(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
        *,
        pixel_values: Any = None,
        **others: Any,
    ) -> Outputs:
        """The outputs of transformers' model for a padded batch, as arrays of the inputs' kind."""
        given = {"input_ids": input_ids, "token_type_ids": token_type_ids, "position_ids": position_ids}
        given = {name: value for name, value in given.items() if value is not None}
        if isinstance(self._batches, Images):
            if others or given or attention_mask is not None or pixel_values is None:
                raise InputError(f"{self.plan.name} takes pixel_values, by that name, and nothing else")
            return self._batches.run(pixel_values)
        if others or pixel_values is not None or input_ids is None:
            extra = f", but no {next(iter(others), 'pixel_values')}" if input_ids is not None else ""
            raise InputError(
                f"{self.plan.name} takes input_ids, and with them attention_mask, token_type_ids and "
                f"position_ids{extra}"
            )
        return self._batches.run(given, attention_mask)

    def tokenize(self, texts: Texts, pairs: Texts | None = None) -> list[list[int]]:
        """The ids of each text, or of each text and its pair, truncated to the model's length."""
        self._sequences()
        seconds = None if pairs is None else listed(pairs, "pairs")
        return [each.ids for each in self._carried.tokenizer.encode(listed(texts, "texts"), seconds)]

    def embed(self, texts: Texts, prompt: str | None = None) -> Array:
        """A float32 row for each text. `prompt` goes before each, in place of the folder's default one."""
        expect(TEXT.or_none(), prompt=prompt)
        carried, name = self._ready(FEATURES, "last_hidden_state", "sentence_embedding"), self.plan.name
        settings = carried.card.sentences
        if prompt and not settings.pools_prompt:
            raise InputError(f"{name} pools with `include_prompt` false, which kimectl does not implement")
        start = settings.default_prompt if prompt is None else prompt
        prompted = [start + text for text in listed(texts, "texts")]
        pools = any(each.name == "sentence_embedding" for each in self.plan.outputs)
        if not pools:
            warnings.warn(
                f"the folder of {name} had no modules.json to say how it pools, so an embedding is the "
                "mean of last_hidden_state, and is not normalised",
                stacklevel=2,
            )
        parts = []
        for first in range(0, len(prompted) or 1, _TEXTS_AT_ONCE):
            outputs = self._run(carried, carried.tokenizer.encode(prompted[first : first + _TEXTS_AT_ONCE]))
            if pools:
                parts.append(outputs["sentence_embedding"].astype(np.float32))
            else:
                (width,) = (each.shape[-1] for each in self.plan.outputs if each.name == "last_hidden_state")
                means = [rows.astype(np.float32).mean(axis=0) for rows in outputs["last_hidden_state"]]
                parts.append(np.array(means, np.float32).reshape(-1, int(str(width))))
        embeddings = self._finite(np.concatenate(parts)[:, : settings.width])
        return embeddings[0] if isinstance(texts, str) else embeddings

    def classify(self, texts: Texts, pairs: Texts | None = None) -> Any:
        """For each text, or each text and its pair, every label with its score, the highest first."""
        carried = self._ready(SEQUENCES, "logits")
        seconds = None if pairs is None else listed(pairs, "pairs")
        encodings = carried.tokenizer.encode(_repeated(texts, seconds), seconds)
        if cut := _too_long(encodings, carried):
            warnings.warn(f"{cut}, so it was truncated", stacklevel=2)
        scores = scores_of(self._finite(self._run(carried, encodings)["logits"]), carried.card.scores)
        results = [ranked(row, self._labels(carried, row)) for row in scores]
        return results[0] if isinstance(texts, str) and isinstance(pairs, str | None) else results

    def tag(self, texts: Texts) -> Any:
        """For each text, its labelled pieces in order, such as names."""
        carried, items = self._ready(TOKENS, "logits"), listed(texts, "texts")
        encodings = _whole(carried.tokenizer.encode(items), carried)
        logits = map(self._finite, self._run(carried, encodings)["logits"])
        results = [
            entities(text, encoding, rows, self._labels(carried, rows))
            for text, encoding, rows in zip(items, encodings, logits, strict=True)
        ]
        return results[0] if isinstance(texts, str) else results

    def answer(self, questions: Texts, contexts: Texts) -> Any:
        """For each question, the likeliest piece of its context."""
        carried, items = self._ready(QUESTIONS, "start_logits"), listed(contexts, "contexts")
        encodings = _whole(carried.tokenizer.encode(_repeated(questions, items), items), carried)
        outputs = self._run(carried, encodings)
        starts, ends = (map(self._finite, outputs[name]) for name in ("start_logits", "end_logits"))
        results = list(map(best_answer, items, encodings, starts, ends))
        return results[0] if isinstance(questions, str) and isinstance(contexts, str) else results

    def generate(self, prompts: Any, *arguments: Any, **options: Any) -> Any:
        """Only a `LanguageModel` can."""
        self._ready(GENERATION)

    def close(self) -> None:
        self.plan.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kimectl model {self.plan.name!r} for {self.task} on {self.plan.device}>"

    def _sequences(self) -> Sequences:
        if isinstance(self._batches, Images):
            raise InputError(f"{self.plan.name} takes images, not text; call it with pixel_values")
        return self._batches

    def _ready(self, task: str, *outputs: str) -> _Carried:
        """For a method that serves `task`, and needs one of `outputs`."""
        self._sequences()
        carried = self._carried
        if carried.card.task != task:
            raise InputError(
                f"{self.plan.name} is for {carried.card.task.replace('-', ' ')}, so it has no "
                f"{_METHODS[task]}(); use {_METHODS[carried.card.task]}()"
            )
        if not any(each.name in outputs for each in self.plan.outputs):
            raise InputError(
                f"{_METHODS[task]}() needs the output {outputs[-1]}, which {self.plan.name} lacks"
            )
        return carried

    def _run(self, carried: _Carried, encodings: Sequence[Any]) -> Outputs:
        types = [each.type_ids for each in encodings] if carried.card.tokenizing.token_types else None
        return self._sequences().run_lists([each.ids for each in encodings], types)

    def _finite(self, values: Array) -> Array:
        if not np.isfinite(values).all():
            raise CheckError(
                f"{self.plan.name} gave NaN or infinity; "
                "if its values overflow f16, compile it with --dtype bf16"
            )
        return values

    def _labels(self, carried: _Carried, logits: Array) -> Sequence[str]:
        if len(labels := carried.card.labels) != logits.shape[-1]:
            raise InputError(
                f"{self.plan.name} gives {logits.shape[-1]} logits, but its folder names {len(labels)} labels"
            )
        return labels


def _repeated(texts: Texts, pairs: Sequence[str] | None) -> list[str]:
    """One string goes with each of the pairs, as a query does with its passages."""
    return listed(texts, "texts") * (len(pairs) if isinstance(texts, str) and pairs is not None else 1)


def _too_long(encodings: Sequence[Any], carried: _Carried) -> str:
    cut = next((index for index, each in enumerate(encodings) if each.overflowing), None)
    if cut is None:
        return ""
    return f"text {cut} has more than the {carried.tokenizer.max_length} tokens that {carried.name} takes"


def _whole(encodings: list[Any], carried: _Carried) -> list[Any]:
    if cut := _too_long(encodings, carried):
        raise InputError(f"{cut}, and its end would be missed; divide it")
    return encodings
