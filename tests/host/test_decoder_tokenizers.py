"""A decoder's plan encodes and decodes as AutoTokenizer does, and carries its chat template and stop ids."""

import json

import pytest

from kimectl import InputError
from kimectl.importers.folder import read_folder
from tests.decoder_folders import assert_same_tokens
from tests.model_folders import write_json

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TEXTS = [
    "Hello, World? Naïve café 東京 🙂 cafe\u0301",
    "  two  spaces\tand\n\na line ",
    "",
    "It's 1234567, I'LL say:  42",
    "<s>a</s> b <eos>c<|endoftext|> d <|end|>\n e<bos> <mask> <image> <extra>",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<bos>", "<eos>", "<pad>"]


def byte_pairs():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, 330, 1, show_progress=False, special_tokens=SPECIAL)
    return trained


def sentence_pieces():
    """As Llama 2's file is, with a normalizer that transformers 5 replaces."""
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(TEXTS[1:], 120, 1, show_progress=False, special_tokens=SPECIAL)
    model = json.loads(trained.to_str())["model"]
    pieces = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = {each: index for index, each in enumerate(pieces)}, list(map(tuple, model["merges"]))
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = tokenizers.normalizers
    made.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    made.add_special_tokens([*SPECIAL, tokenizers.AddedToken("<|end|>", rstrip=True)])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


def start(folder, model_type, train, **settings):
    write_json(folder / "config.json", model_type=model_type)
    write_json(folder / "tokenizer_config.json", **settings)
    train().save(str(folder / "tokenizer.json"))


def read(folder):
    return read_folder(folder, config_only=True)


@pytest.mark.parametrize(
    ("model_type", "train", "settings"),
    [
        ("llama", sentence_pieces, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}),
        ("llama", sentence_pieces, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("llama", sentence_pieces, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("llama", sentence_pieces, {}),
        ("llama", byte_pairs, {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", byte_pairs, {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}),
        ("llama", byte_pairs, {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<extra>"]}),
        ("mistral", sentence_pieces, {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("phi3", sentence_pieces, {"tokenizer_class": "LlamaTokenizer", "eos_token": "<|end|>"}),
        ("gemma2", sentence_pieces, {"tokenizer_class": "GemmaTokenizer", "image_token": "<image>"}),
        ("qwen2", byte_pairs, {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}),
        ("qwen3", byte_pairs, {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}),
        ("qwen3_moe", byte_pairs, {}),
        ("gpt2", byte_pairs, {"add_prefix_space": True, "add_bos_token": True}),
    ],
)
def test_a_folders_own_files_and_then_what_transformers_saves(model_type, train, settings, tmp_path):
    start(tmp_path, model_type, train, **settings)
    assert_same_tokens(read(tmp_path), TEXTS)
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_same_tokens(read(tmp_path), TEXTS)


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2"])
@pytest.mark.parametrize("settings", [{}, {"add_bos_token": True, "add_eos_token": True}])
def test_a_vocabulary_and_merges_alone(model_type, settings, tmp_path):
    write_json(tmp_path / "config.json", model_type=model_type)
    write_json(tmp_path / "tokenizer_config.json", **settings)
    byte_pairs().save_model(str(tmp_path))
    assert_same_tokens(read(tmp_path), TEXTS)


@pytest.mark.parametrize(
    ("model_type", "version", "more", "is_refused"),
    [
        ("mistral", "4.57.1", 100_000, True),
        ("mistral", "5.1.0", 100_000, False),
        ("mistral", "4.57.1", 0, False),
        ("qwen2", "4.57.1", 100_000, False),
    ],
)
def test_fix_mistral_regex_is_refused_only_where_it_acts(model_type, version, more, is_refused, tmp_path):
    start(tmp_path, model_type, byte_pairs, fix_mistral_regex=True)
    write_json(tmp_path / "config.json", transformers_version=version)
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {f"word{each}": each for each in range(len(model["vocab"]), more + 1)}
    write_json(tmp_path / "tokenizer.json", model=model)
    if is_refused:
        assert "`fix_mistral_regex` is true" in read(tmp_path).card.tokenizing.absent
    else:
        assert_same_tokens(read(tmp_path), TEXTS)


def test_sentencepieces_own_file_is_not_enough_and_only_text_is_refused(tmp_path):
    write_json(tmp_path / "config.json", model_type="llama", num_hidden_layers=1)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e")
    warned = []
    assert read(tmp_path).text(None, False, warned.append)
    assert len(warned) == 1 and "no text" in warned[0] and "save_pretrained(FOLDER) adds" in warned[0]


def test_the_chat_template_comes_from_its_file_or_else_the_tokenizers_config(tmp_path):
    start(tmp_path, "llama", byte_pairs)
    assert read(tmp_path).card.generating.chat_template == ""
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    for stated, wanted in (("plain", "plain"), (named, "listed")):
        write_json(tmp_path / "tokenizer_config.json", chat_template=stated)
        assert read(tmp_path).card.generating.chat_template == wanted
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\n{{ x }}".encode())
    assert read(tmp_path).card.generating.chat_template == "é\r\n{{ x }}"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xe9")
    with pytest.raises(InputError, match=r"chat_template\.jinja is not UTF-8"):
        read(tmp_path)


def test_stop_ids_come_from_the_generation_config_or_else_the_models(tmp_path):
    write_json(tmp_path / "config.json", model_type="llama")
    assert read(tmp_path).card.generating.stop_ids == (2,)
    write_json(tmp_path / "config.json", eos_token_id=0)
    write_json(tmp_path / "generation_config.json", do_sample=True)
    assert read(tmp_path).card.generating.stop_ids == (0,)
    write_json(tmp_path / "generation_config.json", eos_token_id=[7, 5, 7])
    assert read(tmp_path).card.generating.stop_ids == (7, 5)
    write_json(tmp_path / "generation_config.json", eos_token_id="</s>")
    with pytest.raises(InputError, match=r"generation_config\.json: `eos_token_id` is '</s>'"):
        read(tmp_path)
