"""The tokenizer that a plan carries gives AutoTokenizer's ids, whichever files the folder has."""

import json

import pytest

from kimectl import InputError
from kimectl.importers.folder import read_folder
from kimectl.models.text import Tokenizer
from tests.model_folders import WORDS, seeded, write_json

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXTS = [
    "Hello, World? Naïve café 東京 🙂",
    "  two  spaces\tand\na line ",
    "",
    "a [MASK] b <mask> c[SEP] </s> <s>x [PAD] <pad> [mask] NewWord newword <extra>",
    "x" * 101,
    "long text " * 40,
]
ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
MAX_LENGTH = 64


def word_pieces(folder):
    (folder / "vocab.txt").write_text("\n".join([*WORDS, *ANGLED, "é", "##ï"]) + "\n")


def byte_pairs(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, 300, 1, show_progress=False, special_tokens=ANGLED)
    trained.save_model(str(folder))


def unigrams(folder):
    trained = tokenizers.SentencePieceUnigramTokenizer()
    trained.train_from_iterator(TEXTS[:2], 60, show_progress=False, special_tokens=ANGLED, unk_token="<unk>")
    trained.save(str(folder / "tokenizer.json"))


KINDS = {
    "Bert": word_pieces,
    "DistilBert": word_pieces,
    "MPNet": word_pieces,
    "Roberta": byte_pairs,
    "XLMRoberta": unigrams,
}


def start(folder, kind):
    """The folder names no class, so its model's type decides."""
    seeded(folder, f"{kind}Model")
    (folder / "vocab.txt").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": MAX_LENGTH}))
    KINDS[kind](folder)


def assert_same_ids(folder):
    model, wanted = read_folder(folder), transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = Tokenizer("model", model.card, model.assets)
    for pairs in (None, TEXTS[::-1]):
        found, batch = tokenizer.encode(TEXTS, pairs), wanted(TEXTS, pairs, truncation=True)
        assert [each.ids for each in found] == batch["input_ids"]
        types = [each.type_ids for each in found] if model.card.tokenizing.token_types else None
        assert types == batch.get("token_type_ids")


@pytest.mark.parametrize("kind", KINDS)
def test_the_vocabulary_alone_and_then_what_transformers_saves(kind, tmp_path):
    start(tmp_path, kind)
    assert_same_ids(tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    saved.add_tokens(["NewWord"])
    saved.add_tokens(["<extra>"], special_tokens=True)
    saved(TEXTS, padding="max_length", truncation=True, max_length=8)  # the file keeps these settings
    saved.save_pretrained(tmp_path)
    assert_same_ids(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Bert", {"do_lower_case": False}),
        ("Bert", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("Bert", {"truncation_side": "left", "split_special_tokens": True}),
        ("Bert", {"cls_token": "<s>", "extra_special_tokens": ["<extra>"]}),
        ("Bert", {"added_tokens_decoder": {"500": {"content": "newword", "normalized": True}}}),
        ("Roberta", {"add_prefix_space": True}),
        ("XLMRoberta", {"add_prefix_space": False}),
    ],
)
def test_the_config_overrides_the_saved_tokenizer(kind, settings, tmp_path):
    start(tmp_path, kind)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", **settings)
    assert_same_ids(tmp_path)


def test_the_older_files_of_special_and_added_tokens(tmp_path):
    start(tmp_path, "Roberta")
    write_json(tmp_path / "special_tokens_map.json", mask_token={"content": "<mask>", "lstrip": True})
    write_json(tmp_path / "added_tokens.json", **{"NewWord": 401, "<extra>": 400})
    assert_same_ids(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "BertJapaneseTokenizer"}', "`tokenizer_class`"),
        ("tokenizer_config.json", '{"auto_map": {"AutoTokenizer": ["a.B", null]}}', "`auto_map`"),
        ("tokenizer.json", '{"model": {"type": "BPE"}}', "needs WordPiece"),
        ("tokenizer.json", '{"added_tokens": [3]}', "malformed"),
        ("tokenizer.json", "version https://git-lfs", "not valid JSON"),
    ],
)
def test_a_tokenizer_that_cannot_be_made_is_named_and_only_text_is_refused(file, content, cause, tmp_path):
    start(tmp_path, "Bert")
    (tmp_path / file).write_text(content)
    model, warned = read_folder(tmp_path), []
    assert model.spec(warned.append, "f16").outputs and cause in warned[0]
    with pytest.raises(InputError, match=cause):
        Tokenizer("model", model.card, model.assets)
