"""Small seeded models of every family and head on the CPU reference, against transformers. None compiles."""

import itertools
import json
import shutil
import sys

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.build.sources import read_source
from kimectl.cli import main
from kimectl.importers.card import read_card
from kimectl.models.text import Tokenizer, entities
from kimectl.tensorio.safetensors import write_tensors
from tests.model_folders import (
    F32_ERROR,
    TEXTS,
    WORDS,
    add_modules,
    assert_accurate,
    batch_for,
    model_of,
    outputs_of,
    plan_of,
    relative_error,
    seeded,
    write_json,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet", "ModernBert")
TEXT_HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
ARCHITECTURES = [family + head for family in TEXT_FAMILIES for head in TEXT_HEADS]
ARCHITECTURES += [
    family + head for family in ("ViT", "ResNet") for head in ("Model", "ForImageClassification")
]


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its status and all that it printed."""

    def run(*words):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["kimectl", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        return ended.value.code or 0, printed.out + printed.err

    return run


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_family_and_head_gives_the_outputs_of_transformers(architecture, tmp_path):
    original = seeded(tmp_path, architecture)
    batch = batch_for(original)
    assert_accurate(model_of(tmp_path)(**batch), original, batch)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("family", ["Bert", "MPNet", "ModernBert", "ViT", "ResNet"])
def test_16_bits_are_as_accurate_as_those_of_transformers(family, dtype, tmp_path):
    original = seeded(tmp_path, f"{family}Model")
    batch = batch_for(original)
    found = model_of(tmp_path, dtype)(**batch)
    assert {each.dtype for each in found.values()} == {torch.float16 if dtype == "f16" else torch.bfloat16}
    assert_accurate(found, original, batch, dtype)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("BertModel", {"hidden_act": "quick_gelu", "layer_norm_eps": 0.5, "type_vocab_size": 3}),
        ("RobertaModel", {"hidden_act": "gelu_new", "pad_token_id": 0}),
        ("DistilBertModel", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("ModernBertModel", {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "norm_eps": 0.1}),
        (
            "ModernBertModel",
            {"layer_types": ["sliding_attention", "full_attention"] * 2, "local_attention": 7},
        ),
        ("ModernBertModel", {"hidden_activation": "relu2", "global_attn_every_n_layers": 1}),
        (
            "ModernBertForSequenceClassification",
            {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"},
        ),
        (
            "ViTModel",
            {"qkv_bias": False, "image_size": [16, 36], "patch_size": [8, 16], "pooler_act": "relu"},
        ),
        ("ResNetModel", {"layer_type": "basic", "hidden_sizes": [16, 32], "hidden_act": "silu"}),
        ("ResNetModel", {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}),
    ],
)
def test_the_fields_that_change_the_maths_are_honoured(architecture, config, tmp_path):
    original = seeded(tmp_path, architecture, **config)
    batch = batch_for(original)
    assert_accurate(model_of(tmp_path)(**batch), original, batch)


def test_the_old_spelling_of_a_config_is_the_same_model(tmp_path):
    thetas = {"full_attention": 500.0, "sliding_attention": 20.0}
    rope = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()}
    types = ["full_attention", "sliding_attention"] * 2
    original = seeded(tmp_path, "ModernBertModel", rope_parameters=rope, layer_types=types)
    model, batch = model_of(tmp_path), batch_for(original)
    old = {"global_rope_theta": 500, "local_rope_theta": 20, "global_attn_every_n_layers": 2}
    write_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **old)
    model.plan.refit(tmp_path)
    for each in (model, model_of(tmp_path)):
        assert_accurate(each(**batch), original, batch)


@pytest.mark.parametrize(
    "architecture", ["BertForPreTraining", "RobertaForMaskedLM", "ModernBertForMaskedLM"]
)
def test_a_pretraining_checkpoint_gives_its_base_model(architecture, tmp_path):
    base = seeded(tmp_path, architecture).base_model
    batch = batch_for(base)
    assert_accurate(model_of(tmp_path)(**batch), base, batch)


def test_the_dtype_is_the_checkpoints_and_f32_gets_advice(tmp_path):
    warned = []
    original = seeded(tmp_path, "BertModel")
    assert str(read_source(tmp_path, warned.append).spec.dtype) == "f32"
    assert len(warned) == 1 and "--dtype f16" in warned[0]
    assert str(read_source(tmp_path, pytest.fail, dtype=torch.float16).spec.dtype) == "f16"
    original.bfloat16().save_pretrained(tmp_path)
    assert str(read_source(tmp_path, pytest.fail).spec.dtype) == "bf16"
    with pytest.raises(InputError, match="cannot run in i8"):
        read_source(tmp_path, print, dtype="i8")


@pytest.mark.parametrize(
    ("architecture", "field", "value"),
    [
        ("BertModel", "model_type", "deberta-v2"),
        ("BertModel", "architectures", ["BertForMultipleChoice"]),
        ("BertModel", "auto_map", {"AutoModel": "modeling.Mine"}),
        ("BertModel", "position_embedding_type", "relative_key"),
        ("BertModel", "is_decoder", True),
        ("BertModel", "add_cross_attention", True),
        ("BertModel", "pruned_heads", {"0": [1]}),
        ("BertModel", "quantization_config", {"quant_method": "gptq"}),
        ("BertModel", "hidden_act", "mish"),
        ("BertModel", "hidden_size", "64\nops: {}"),
        ("BertModel", "layer_norm_eps", "1e-5) + (x"),
        ("BertModel", "num_attention_heads", 5),
        ("BertModel", "num_hidden_layers", 10**6),
        ("BertForSequenceClassification", "id2label", {"0": "a", "2": "b"}),
        ("MPNetModel", "relative_attention_num_buckets", 64),
        ("ModernBertModel", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("ModernBertModel", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
        ("ModernBertModel", "layer_types", ["chunked_attention"] * 4),
        ("ModernBertForSequenceClassification", "classifier_pooling", "max"),
        ("ViTModel", "head_dim", 16),
        ("ResNetModel", "layer_type", "preactivation"),
        ("ResNetModel", "hidden_sizes", [32]),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(architecture, field, value, tmp_path):
    seeded(tmp_path, architecture)
    write_json(tmp_path / "config.json", **{field: value})
    with pytest.raises(InputError, match=f"config.json: `{field}`"):
        plan_of(tmp_path)


def test_a_config_that_disagrees_with_its_checkpoint_is_reported_briefly(tmp_path):
    seeded(tmp_path, "BertModel")
    write_json(tmp_path / "config.json", num_hidden_layers=1)
    warned = []
    read_source(tmp_path, warned.append, dtype="f16")
    assert len(warned) == 1 and "encoder.layer.1." in warned[0]
    write_json(tmp_path / "config.json", hidden_size=128)
    with pytest.raises(InputError, match=r"(?s)needs shape \[\d+, 128\].*\nand \d+ more$"):
        plan_of(tmp_path)


def test_a_folders_name_stays_text(tmp_path):
    seeded(folder := tmp_path / 'a": {b}\n# {{ c }}', "BertModel")
    assert plan_of(folder).name == 'a": {b}\\n# {{ c }}'


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_left_padding_and_holes_are_right_or_refused(family, tmp_path):
    original = seeded(tmp_path, f"{family}ForTokenClassification")
    model = model_of(tmp_path)
    left = {name: each.flip(1) for name, each in batch_for(original).items()}
    assert_accurate(model(**left), original, left)
    for length, is_refused in ((9, family == "MPNet"), (40, family in ("MPNet", "ModernBert"))):
        holed = batch_for(original, (length, 6))
        holed["attention_mask"][0, 2:4] = 0
        if is_refused:
            with pytest.raises(InputError, match="row 0 of attention_mask has a 0 between its ones"):
                model(**holed)
        else:
            assert_accurate(model(**holed), original, holed)


def test_what_transformers_reads_from_padding_is_never_returned(tmp_path):
    batch = {name: each.flip(1) for name, each in batch_for(seeded(tmp_path, "BertModel")).items()}
    assert list(model_of(tmp_path)(**batch)) == ["last_hidden_state"]
    seeded(tmp_path, "BertForSequenceClassification")
    with pytest.raises(InputError, match="row 1 of attention_mask starts with padding"):
        model_of(tmp_path)(**batch)


@pytest.mark.parametrize("architecture", ["RobertaModel", "BertModel", "ViTModel"])
@pytest.mark.parametrize("lengths", [(30, 1, 17, 64, 5, 2, 3, 40), (20,) * 7])
def test_a_batch_past_the_buckets_is_split(architecture, lengths, tmp_path):
    original = seeded(tmp_path, architecture)
    batch = batch_for(original, lengths)
    dims = {"batch": 3} if "pixel_values" in batch else {"tokens": 64, "sequences": "3"}
    assert_accurate(model_of(tmp_path, **dims)(**batch), original, batch)


def test_results_are_of_the_inputs_kind_and_padding_is_filled(tmp_path):
    batch = batch_for(seeded(tmp_path, "BertForQuestionAnswering"), (6, 0, 3))
    model = model_of(tmp_path)
    wanted = model(**batch)["start_logits"]
    assert isinstance(wanted, torch.Tensor) and (wanted[batch["attention_mask"] == 0] == -10000).all()
    for convert in (torch.Tensor.tolist, torch.Tensor.numpy, lambda each: each.int().numpy()):
        found = model(**{name: convert(each) for name, each in batch.items()})["start_logits"]
        assert isinstance(found, np.ndarray) and np.array_equal(found, wanted)
    assert model(input_ids=np.empty((0, 4), int))["end_logits"].shape == (0, 4)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"input_ids": [5, 6]}, r"must be \[batch, length\]"),
        ({"input_ids": [[5, 6], [7]]}, "differ in length"),
        ({"input_ids": [[5.0]]}, "must hold integers"),
        ({"input_ids": [[len(WORDS)]]}, str(len(WORDS))),
        ({"input_ids": [[5] * 161]}, "has positions for 160"),
        ({"input_ids": [[5] * 150]}, "largest bucket .* holds 128"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, "attention_mask has shape"),
        ({"input_ids": [[5, 6]], "attention_mask": [[0, -10000]]}, "1 for a token and 0 for padding"),
        ({"input_ids": [[5]], "inputs_embeds": [[1]]}, "no inputs_embeds"),
        ({"pixel_values": [[1.0]]}, "takes input_ids"),
    ],
)
def test_a_bad_call_is_refused(given, cause, tmp_path):
    seeded(tmp_path, "BertModel")
    with pytest.raises(InputError, match=cause):
        model_of(tmp_path, tokens=128)(**given)


def hidden_states(folder, original, texts, **options):
    """Each text's, run alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batches = (dict(tokenizer(text, return_tensors="pt", **options)) for text in texts)
    return [outputs_of(original, batch)["last_hidden_state"][0] for batch in batches]


POOLS = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.amax(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: (ranks := torch.arange(1.0, len(rows) + 1)) @ rows / ranks.sum(),
}


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        *(({"pooling_mode": mode}, [mode]) for mode in POOLS),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, ["cls", "mean"]),
        ({"pooling_mode": ["mean", "max"]}, ["mean", "max"]),
    ],
)
def test_each_pooling_mode(pooling, modes, tmp_path):
    original = seeded(tmp_path, "BertModel")
    add_modules(tmp_path, **pooling)
    states = hidden_states(tmp_path, original, TEXTS)
    wanted = torch.stack([torch.cat([POOLS[mode](rows) for mode in modes]) for rows in states])
    assert relative_error(model_of(tmp_path).embed(TEXTS), wanted) < F32_ERROR


def test_dense_normalize_and_the_preparation_of_texts(tmp_path):
    original = seeded(tmp_path, "BertForSequenceClassification").bert
    add_modules(tmp_path, "Dense", "Normalize")
    write_json(tmp_path / "2_Dense/config.json", in_features=64, out_features=16, bias=True)
    dense = torch.nn.Linear(64, 16).requires_grad_(False)
    tensors = {f"linear.{name}": each.numpy() for name, each in dense.state_dict().items()}
    write_tensors(tmp_path / "2_Dense/model.safetensors", tensors)
    write_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    write_json(tmp_path / "sentence_bert_config.json", max_seq_length=12, do_lower_case=True)
    write_json(tmp_path / "config_sentence_transformers.json", prompts={"q": "Q. "}, default_prompt_name="q")
    model = model_of(tmp_path)
    for prompt, start in ((None, "q. "), ("", ""), ("Do ", "do ")):
        texts = [start + text.lower() for text in TEXTS]
        states = hidden_states(tmp_path, original, texts, truncation=True, max_length=12)
        wanted = torch.nn.functional.normalize(dense(torch.stack([rows.mean(0) for rows in states])).tanh())
        assert relative_error(model.embed(TEXTS, prompt), wanted) < F32_ERROR
    assert (model.embed("one").shape, model.embed([]).shape) == ((16,), (0, 16))


def test_a_folder_that_names_no_pooling_is_averaged_with_a_warning(tmp_path):
    states = hidden_states(tmp_path, seeded(tmp_path, "BertModel"), TEXTS)
    with pytest.warns(UserWarning, match="no modules.json"):
        found = model_of(tmp_path).embed(TEXTS)
    assert relative_error(found, torch.stack([rows.mean(0) for rows in states])) < F32_ERROR


@pytest.mark.parametrize(
    ("kinds", "file", "fields", "cause"),
    [
        (["LayerNorm"], "1_Pooling/config.json", {}, "lists Transformer, Pooling, LayerNorm"),
        ([], "1_Pooling/config.json", {"pooling_mode": "median"}, "`pooling_mode`"),
        ([], "1_Pooling/config.json", {"pooling_mode_median_tokens": True}, "`pooling_mode_median_tokens`"),
        (["Dense"], "2_Dense/config.json", {"activation_function": "os.system"}, "`activation_function`"),
        (["Dense"], "2_Dense/config.json", {"use_residual": True}, "`use_residual`"),
        ([], "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "`transformer_task`"),
    ],
)
def test_a_module_that_is_not_implemented_is_refused_by_name(kinds, file, fields, cause, tmp_path):
    seeded(tmp_path, "BertModel")
    add_modules(tmp_path, *kinds)
    write_json(tmp_path / file, **fields)
    with pytest.raises(InputError, match=cause):
        plan_of(tmp_path)


@pytest.mark.parametrize(
    ("config", "function"),
    [
        ({"num_labels": 3}, lambda logits: logits.softmax(-1)),
        ({"num_labels": 3, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ({"num_labels": 1}, torch.sigmoid),
        ({"num_labels": 1, "problem_type": "regression"}, torch.clone),
        (
            {"num_labels": 1, "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},
            torch.clone,
        ),
    ],
)
def test_classify_scores_pairs_as_the_config_says(config, function, tmp_path):
    original = seeded(tmp_path, "BertForSequenceClassification", **config)
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(tmp_path), ["Because.", "No idea at all"]
    batch = dict(tokenizer(["Why?"] * 2, pairs, padding=True, return_tensors="pt"))
    wanted = function(outputs_of(original, batch)["logits"])
    for found, scores in zip(model_of(tmp_path).classify("Why?", pairs), wanted, strict=True):
        assert [each["label"] for each in found] == [f"LABEL_{i}" for i in scores.argsort(descending=True)]
        assert [each["score"] for each in found] == pytest.approx(sorted(scores.tolist())[::-1], abs=1e-5)


def test_a_text_is_never_cut_unnoticed(tmp_path):
    seeded(tmp_path, "BertForSequenceClassification")
    with pytest.warns(UserWarning, match="text 1 has more than the 160 tokens"):
        model_of(tmp_path).classify(["a", "b " * 200])
    seeded(tmp_path, "BertForTokenClassification")
    with pytest.raises(InputError, match="text 0 has more than the 160 tokens"):
        model_of(tmp_path).tag("b " * 200)
    with pytest.raises(InputError, match=r"has no embed\(\); use tag\(\)"):
        model_of(tmp_path).embed("b")


def test_a_result_that_overflowed_is_an_error(tmp_path):
    original = seeded(tmp_path, "BertForSequenceClassification")
    original.bert.encoder.layer[0].output.dense.weight.data *= 50000
    original.save_pretrained(tmp_path)
    with pytest.raises(kimectl.CheckError, match="--dtype bf16"):
        model_of(tmp_path, "f16").classify(TEXTS)
    assert model_of(tmp_path, "bf16").classify(TEXTS)


def test_tag_joins_the_words_of_an_entity(tmp_path):
    seeded(tmp_path, "BertForTokenClassification")
    model, text = model_of(tmp_path), "ab c d e f g"
    card = read_card(model.plan.assets)
    (encoding,) = Tokenizer("tags", card, model.plan.assets).encode([text])
    labels = ["O", "B-PER", "I-PER", "I-LOC"]
    found = entities(text, encoding, 20 * np.eye(4)[[0, 1, 0, 2, 1, 3, 0, 3, 0]], labels)
    assert [(each["label"], each["text"], each["start"]) for each in found] == [
        ("PER", "ab c", 0),
        ("PER", "d", 5),
        ("LOC", "e", 7),
        ("LOC", "g", 11),
    ]
    assert [each["text"] for each in model.tag(text)] == text.split()


def test_answer_takes_the_likeliest_span_of_the_context(tmp_path):
    original, context = seeded(tmp_path, "BertForQuestionAnswering"), "a b c d e f g h i j"
    batch = dict(transformers.AutoTokenizer.from_pretrained(tmp_path)("x?", context, return_tensors="pt"))
    starts, ends = (each[0, 4:-1] for each in outputs_of(original, batch).values())
    first, last = max(
        ((i, j) for j in range(10) for i in range(j + 1)), key=lambda at: starts[at[0]] + ends[at[1]]
    )
    assert model_of(tmp_path).answer("x?", context)["text"] == context[2 * first : 2 * last + 1]


@pytest.fixture
def base_and_tuned(tmp_path):
    """Two classifiers' folders, with other weights, labels and vocabularies, and the second's model."""
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    seeded(base, "BertForSequenceClassification", id2label={0: "no", 1: "yes"})
    original = seeded(tuned, "BertForSequenceClassification", seed=1, id2label={0: "ham", 1: "spam"})
    (tuned / "vocab.txt").write_text("\n".join(WORDS[:5] + WORDS[:4:-1]))
    return base, tuned, original


def test_a_refit_brings_the_fine_tunes_weights_labels_and_tokenizer(base_and_tuned, tmp_path, command):
    base, tuned, original = base_and_tuned
    wanted, model = model_of(tuned).classify(TEXTS), model_of(base)
    assert model.classify(TEXTS) != wanted
    model.plan.refit(tuned)
    assert_accurate(model(**batch_for(original)), original, batch_for(original))
    assert model.labels == ("ham", "spam") and model.classify(TEXTS) == wanted
    model.plan.save(tmp_path / "saved.kime")
    plan_of(base).save(tmp_path / "base.kime")
    for weights in (tuned, tuned / "model.safetensors", tmp_path / "saved.kime"):
        assert (
            command("refit", tmp_path / "base.kime", "--weights", weights, "-o", tmp_path / "new.kime")[0]
            == 0
        )
        assert kimectl.load_model(tmp_path / "new.kime", "cpu").classify(TEXTS) == wanted


@pytest.mark.parametrize("family", ["Roberta", "DistilBert", "ModernBert"])
def test_a_refit_crosses_between_a_base_model_and_its_pretraining_checkpoint(family, tmp_path):
    bases = {
        head: seeded(tmp_path / head, family + head, seed).base_model
        for seed, head in enumerate(("Model", "ForMaskedLM"))
    }
    for first, second in itertools.permutations(bases):
        model, batch = model_of(tmp_path / first), batch_for(bases[first], (9, 4))
        model.plan.refit(tmp_path / second, partial=family == "Roberta")  # only one has a pooler
        found, wanted = model(**batch), outputs_of(bases[second], batch)
        states = (each["last_hidden_state"] for each in (found, wanted))
        assert relative_error(*states, batch["attention_mask"]) < F32_ERROR


def test_a_fine_tune_with_no_tokenizer_or_modules_keeps_the_plans(tmp_path):
    for name, seed in (("base", 0), ("tuned", 1)):
        seeded(tmp_path / name, "BertModel", seed)
        add_modules(tmp_path / name, "Normalize")
    model, wanted = model_of(tmp_path / "base"), model_of(tmp_path / "tuned").embed(TEXTS)
    add_modules(tmp_path / "tuned", "Normalize", pooling_mode="cls")
    with pytest.raises(InputError, match="`pooling_mode of 1_Pooling`"):
        model.plan.refit(tmp_path / "tuned")
    for name in ("vocab.txt", "tokenizer_config.json", "modules.json"):
        (tmp_path / "tuned" / name).unlink()
    model.plan.refit(tmp_path / "tuned")
    assert np.array_equal(model.embed(TEXTS), wanted)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "relu"},
        {"layer_norm_eps": 1e-5},
        {"num_attention_heads": 4},
        {"num_hidden_layers": 3},
        {"position_embedding_type": "relative_key"},
        {"architectures": ["BertForTokenClassification"]},
    ],
)
def test_a_refit_that_would_change_the_maths_is_refused_by_name(change, base_and_tuned):
    base, tuned, _ = base_and_tuned
    model = model_of(base)
    before = model.classify(TEXTS)
    write_json(tuned / "config.json", **change)
    with pytest.raises(InputError, match=f"`{next(iter(change))}`"):
        model.plan.refit(tuned)
    assert model.classify(TEXTS) == before


def test_an_edited_spec_with_the_folders_weights_is_a_model(tmp_path, command):
    original, spec = seeded(folder := tmp_path / "bert", "BertModel"), tmp_path / "bert.yaml"
    assert command("init", spec, "--model", folder, "--dtype", "f32")[0] == 0
    head, _ = spec.read_text().split("outputs:")
    assert len(head.splitlines()) < 60
    spec.write_text(f"{head}  sentence_embedding: first(x, ends)\noutputs: [sentence_embedding]\n")
    wanted = torch.stack([rows[0] for rows in hidden_states(folder, original, TEXTS)])
    model = kimectl.load_model(plan_of(spec, None, folder), "cpu")
    assert relative_error(model.embed(TEXTS), wanted) < F32_ERROR
    with pytest.raises(InputError, match="not compiled from a model's folder"):
        kimectl.load_model(plan_of(spec, None), "cpu")


@pytest.mark.parametrize(
    ("architecture", "pair", "key", "method"),
    [
        ("BertModel", [], "embedding", "embed"),
        ("BertForSequenceClassification", ["Because."], "labels", "classify"),
        ("BertForTokenClassification", [], "entities", "tag"),
        ("BertForQuestionAnswering", ["Just because."], "answer", "answer"),
    ],
)
def test_run_prints_a_texts_result(architecture, pair, key, method, tmp_path, command):
    seeded(tmp_path, architecture)
    if method == "embed":
        add_modules(tmp_path)
    plan_of(tmp_path).save(tmp_path / "a.kime")
    words = [
        "run",
        tmp_path / "a.kime",
        "--device",
        "cpu",
        "--text",
        "Why?",
        *(["--pair", *pair] if pair else []),
    ]
    wanted = getattr(model_of(tmp_path), method)("Why?", *pair)
    status, printed = command(*words, "--json")
    assert status == 0 and json.loads(printed)[0][key] == (wanted.tolist() if method == "embed" else wanted)
    status, printed = command(*words)
    assert status == 0 and "Why?" in printed


def test_texts_need_neither_torch_nor_transformers(tmp_path, cli):
    seeded(tmp_path / "model", "BertForSequenceClassification")
    plan_of(tmp_path / "model").save(tmp_path / "a.kime")
    shutil.rmtree(tmp_path / "model")
    done = cli("run", "a.kime", "--device", "cpu", "--text", "Why?", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and imported & {"tokenizers", "torch", "transformers"} == {"tokenizers"}
