"""Published checkpoints on the CPU reference against transformers, and the commands on a model's folder."""

import json

import numpy as np
import pytest

import kimectl
from kimectl.importers.folder import read_folder
from kimectl.plan.file import read_plan
from tests.decoder_folders import assert_same_tokens, assert_steps_accurate
from tests.gpu.test_resnet import patches, pytorch_logits
from tests.model_folders import (
    F32_ERROR,
    MINILM,
    assert_accurate,
    downloaded,
    model_of,
    outputs_of,
    plan_of,
    relative_error,
    seeded,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

REVIEWS = [
    "A gorgeous, witty, seductive film.",
    "Two hours of my life that I will never get back; naïve and dull.",
    "Fine, I suppose?",
    "The acting is superb, though the plot wanders in its second half and never quite finds its way home.",
]


def original_and_batch(folder, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(REVIEWS, padding=True, return_tensors="pt", return_token_type_ids=False)
    return kind.from_pretrained(folder, dtype=torch.float32), dict(batch)


def test_minilm_embeds_as_sentence_transformers_does():
    folder = downloaded(MINILM)
    original, batch = original_and_batch(folder, transformers.AutoModel)
    for dtype in ("bf16", "f16", "f32"):
        model = model_of(folder, dtype)
        assert_accurate(model(**batch), original, batch, dtype)
    hidden = outputs_of(original, batch)["last_hidden_state"] * batch["attention_mask"][..., None]
    assert relative_error(model.embed(REVIEWS), torch.nn.functional.normalize(hidden.sum(1))) < F32_ERROR
    assert len(model.tokenize("word " * 400)[0]) == 256


def test_a_classifier_whose_folder_has_only_a_vocabulary():
    folder = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    original, batch = original_and_batch(folder, transformers.AutoModelForSequenceClassification)
    model = model_of(folder)
    assert_accurate(model(**batch), original, batch)
    found, wanted = model.classify(REVIEWS), outputs_of(original, batch)["logits"].softmax(-1).amax(-1)
    assert [labels[0]["label"] for labels in found[:2]] == ["POSITIVE", "NEGATIVE"]
    assert [labels[0]["score"] for labels in found] == pytest.approx(wanted.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "half", "stop_id"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "bf16", 2), ("distilbert/distilgpt2", "f16", 50256)],
)
def test_a_decoders_prefill_and_cached_steps(name, half, stop_id):
    folder = read_folder(downloaded(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path)
    assert_same_tokens(folder, [*REVIEWS, "<|im_start|>user\n  In 1984, 東京 🙂<|im_end|> <|endoftext|>"])
    assert folder.card.generating.stop_ids == (stop_id,)
    assert folder.card.generating.chat_template == (tokenizer.chat_template or "")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32)
    ids = np.array(tokenizer.encode(" ".join(REVIEWS))[:48]).reshape(2, -1)
    for dtype in (half, "f32"):
        with kimectl.load(plan_of(folder.path, dtype, tokens=32, sequences=32), device="cpu") as plan:
            assert_steps_accurate(plan, original, dtype, ids=ids, steps=[(16, 12), (1, 1), (7, 11)])


def test_resnet_50():
    folder, batch = downloaded("microsoft/resnet-50"), {"pixel_values": torch.tensor(patches(1)).float()}
    original = transformers.AutoModelForImageClassification.from_pretrained(folder)
    for dtype in ("bf16", "f32"):
        model = model_of(folder, dtype)
        assert_accurate(model(**batch), original, batch, dtype)
    assert model.labels[1].startswith("goldfish")


def test_timms_resnet_18():
    folder, images = downloaded("timm/resnet18.a1_in1k"), patches(1).astype(np.float32)
    wanted = pytorch_logits(folder / "model.safetensors", images)
    assert relative_error(model_of(folder)(pixel_values=images)["logits"], wanted) < F32_ERROR


def test_the_commands_take_a_folder(tmp_path, cli):
    seeded(tmp_path / "tiny.v1", "BertForSequenceClassification").half().save_pretrained(tmp_path / "tiny.v1")
    done = cli("compile", "tiny.v1", "--set", "tokens=32", "--batch-invariant", "--strip")
    assert done.returncode == 0 and "carries the tokenizer" in done.stdout, done.stderr
    plan = read_plan(tmp_path / "tiny.v1.kime")
    assert plan.missing and plan.spec["batch_invariant"] and str(plan.outputs[0].dtype) == "f16"
    assert [dict(each.dims) for each in plan.programs[0].buckets] == [{"tokens": 32, "sequences": 256}]
    assert cli("refit", "tiny.v1.kime", "--weights", "tiny.v1").returncode == 0
    (found,) = json.loads(cli("run", "tiny.v1.kime", "--text", "Why?", "--json", "--device", "cpu").stdout)
    assert found["labels"] == model_of(tmp_path / "tiny.v1", "f16").classify("Why?")
    assert "attention(" in cli("inspect", "tiny.v1", "--graph").stdout
    assert "tiny.v1 tokens=32" in cli("gate", "tiny.v1.kime", "tiny.v1", "--static").stdout
    refused = cli("compile", "tiny.v1", "-o", "tiny.v1/model.safetensors")
    assert refused.returncode == 2 and "it is the input" in refused.stderr
