"""What a plan says of its model beyond the spec. It is stored among the plan's assets."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.records import from_data, to_data

CARD, TOKENIZER = "model.json", "tokenizer.json"

# The tasks, named as sentence-transformers and transformers' pipelines name them.
FEATURES = "feature-extraction"
SEQUENCES = "sequence-classification"
TOKENS = "token-classification"
QUESTIONS = "question-answering"
IMAGES = "image-classification"
GENERATION = "text-generation"


@dataclass(frozen=True)
class Packing:
    """What must be known to pack a padded batch without changing its results."""

    longest: int | None = None  # the most tokens that have a position
    padding_id: int | None = None  # if positions count the other tokens, from this id plus 1
    # The longest stretch in which the model ignores distances between rows, and so a hole in the mask.
    hole_span: int | None = None
    first_column: tuple[str, ...] = ()  # the outputs that transformers reads there, even under padding


@dataclass(frozen=True)
class Tokenizing:
    absent: str = ""  # why the plan has no tokenizer, if it has none
    max_length: int | None = None
    truncation_side: str = "right"
    token_types: bool = False  # whether the model gets the tokenizer's type ids, or zeros
    split_special_tokens: bool = False


@dataclass(frozen=True)
class Sentences:
    """sentence-transformers' settings that are not in the spec."""

    max_length: int | None = None
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    width: int | None = None  # embeddings are cut to it


@dataclass(frozen=True)
class Generating:
    longest: int  # the most tokens in a sequence. The plan's page table may hold fewer.
    stop_ids: tuple[int, ...] = ()
    chat_template: str = ""  # in Jinja
    tool_template: str = ""  # takes its place for a chat with tools
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # the template's `bos_token` and the like


@dataclass(frozen=True)
class Card:
    task: str
    maths: Mapping[str, Any]  # the config's fields that the spec was made from
    modules: Mapping[str, Any]  # the same of sentence-transformers' modules; empty without them
    labels: tuple[str, ...]
    scores: str  # what turns logits into scores: softmax, sigmoid or none
    packing: Packing
    tokenizing: Tokenizing
    sentences: Sentences
    generating: Generating | None = None


def card_assets(card: Card, tokenizer: bytes | None) -> dict[str, bytes]:
    return {CARD: json.dumps(to_data(card)).encode()} | ({TOKENIZER: tokenizer} if tokenizer else {})


def read_card(assets: Mapping[str, bytes]) -> Card | None:
    if CARD not in assets:
        return None
    try:
        return from_data(Card, json.loads(assets[CARD]))
    except (InputError, ValueError) as error:
        raise InputError(f"the plan's {CARD} is damaged ({error}); compile it again") from None
