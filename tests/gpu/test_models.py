"""Whole models' kernels against transformers: small seeded ones of each family, and the real MiniLM."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import kimectl
from tests.model_folders import (
    MINILM,
    TEXTS,
    add_modules,
    assert_accurate,
    batch_for,
    downloaded,
    outputs_of,
    relative_error,
    seeded,
)

SENTENCES = [
    "A cat sleeps on the warm roof.",
    "The kitten is napping on top of the house.",
    "How many tokens fit in the smallest bucket?",
    "The weights are swapped in place, and nothing is compiled again. " * 12,
]


def on_gpu(batch):
    return {name: each.cuda() for name, each in batch.items()}


def same(first, second):
    """Bit for bit, and with no NaN."""
    return first.keys() == second.keys() and all(
        first[name].cpu().equal(second[name].cpu()) for name in first
    )


def in_parallel(build, names):
    """Importing transformers takes each process long, so one test checks several models."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(build, names))


@pytest.mark.parametrize(
    ("dtype", "architectures"),
    [
        ("f32", "BertModel RobertaForSequenceClassification ModernBertForTokenClassification"),
        ("f16", "XLMRobertaModel DistilBertForTokenClassification MPNetModel ViTForImageClassification"),
        ("bf16", "BertForQuestionAnswering ModernBertModel ViTModel ResNetModel"),
    ],
    ids=["f32", "f16", "bf16"],
)
def test_each_family_is_as_accurate_as_transformers(dtype, architectures, tmp_path):
    originals = {name: seeded(tmp_path / name, name) for name in architectures.split()}

    def build(name):  # so that the batch takes two calls
        dims = {"tokens": 320} if originals[name].main_input_name == "input_ids" else {"batch": 5}
        return kimectl.compile(tmp_path / name, dtype=dtype, dims=dims)

    for original, plan in zip(originals.values(), in_parallel(build, originals), strict=True):
        batch = batch_for(original, (120, 1, 37, 64, 5, 90, 128, 17))
        with kimectl.load_model(plan) as model:
            found = model(**on_gpu(batch))
            assert all(each.is_cuda for each in found.values())
            assert_accurate(found, original, batch, dtype, "cuda")
            assert same(model(**batch), found), plan.name


def test_calls_with_no_padding_graphs_bad_ids_and_a_fine_tune(tmp_path):
    import torch

    original, tuned = (seeded(tmp_path / str(seed), "RobertaModel", seed) for seed in range(2))
    for seed in "01":
        add_modules(tmp_path / seed, "Normalize")
    model = kimectl.load_model(kimectl.compile(tmp_path / "0", dtype="f16", dims={"tokens": [32, 256]}))
    for lengths in ((31,), (50,) * 3, (77,) * 5):
        batch = batch_for(original, lengths)
        ids = batch["input_ids"].cuda()
        assert_accurate(found := model(input_ids=ids), original, batch, "f16", "cuda")
        assert same(model(**on_gpu(batch)), found)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = model(input_ids=ids)
    before = model.embed(TEXTS)
    model.plan.refit(tmp_path / "1")
    graph.replay()
    assert_accurate(captured, tuned, batch, "f16", "cuda")
    with kimectl.load_model(
        kimectl.compile(tmp_path / "1", dtype="f16", dims={"tokens": [32, 256]})
    ) as fresh:
        assert np.array_equal(model.embed(TEXTS), fresh.embed(TEXTS))
    assert relative_error(model.embed(TEXTS), before) > 0.5

    with pytest.raises(kimectl.InputError, match="100000"):
        model(input_ids=[[5, 100000]])
    assert same(model(input_ids=ids), captured)


def test_a_text_has_the_same_bits_alone_and_in_any_batch(tmp_path):
    folders = [tmp_path / f"{family}Model" for family in ("Bert", "MPNet", "ModernBert")]
    for folder in folders:
        seeded(folder, folder.name, hidden_size=128, intermediate_size=1024)
        add_modules(folder, "Normalize")
    build = partial(kimectl.compile, dtype="bf16", dims={"tokens": [32, 4096]}, batch_invariant=True)
    texts = [*TEXTS, "a longer text " * 12, "of middling length " * 4]
    for plan in in_parallel(build, folders):
        with kimectl.load_model(plan) as model:
            alone = np.stack([model.embed(text) for text in texts])
            assert len(np.unique(alone, axis=0)) == len(texts)
            for count in (3, 20, 300):
                order = np.random.default_rng(count).integers(len(texts), size=count)
                assert np.array_equal(model.embed([texts[i] for i in order]), alone[order]), plan.name


def test_the_real_minilm_whole():
    import torch
    from transformers import AutoModel, AutoTokenizer

    folder = downloaded(MINILM)
    original = AutoModel.from_pretrained(folder, dtype=torch.float32)
    batch = dict(AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt"))
    hidden = outputs_of(original, batch)["last_hidden_state"] * batch["attention_mask"][..., None]
    with kimectl.load_model(kimectl.compile(folder, dtype="f16", dims={"tokens": 512})) as model:
        assert_accurate(model(**on_gpu(batch)), original, batch, "f16", "cuda")
        found = model.embed(SENTENCES)
    assert relative_error(found, torch.nn.functional.normalize(hidden.sum(1))) < 3e-3
    assert found[0] @ found[1] > 0.4 > found[0] @ found[2]
