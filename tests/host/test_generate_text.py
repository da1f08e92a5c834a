"""A language model's texts, chats and command line."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import kimectl
from kimectl import InputError
from kimectl.cli import main
from kimectl.models.answers import Answer, Pieces
from kimectl.models.chat import ChatTemplate
from kimectl.models.scheduler import Inbox, Request
from tests.decoder_folders import BOS, EOS, seeded_decoder
from tests.generation_checks import greedy
from tests.model_folders import plan_of, seeded, write_json

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CHAT = [{"role": "system", "content": " Be <brief> & é. "}, {"role": "user", "content": "Why {{ 1 + 1 }}?"}]
# It has what templates use beyond plain Jinja.
TEMPLATE = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% if tools is not none %}{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{% endif %}
{% for message in messages %}
    {% if message.role == "note" %}{% continue %}{% endif %}
    {% if message.role == "nobody" %}{{ raise_exception("no such role") }}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}
[{{ message["role"] | upper }} {{ "name" in message }}] {{ message.content.strip() }}{{ eos_token }}
    {% endgeneration %}
{% endfor %}
{{ seen.count }} {{ strftime_now("%Y") }} {{ documents }}
{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="module")
def model(folder):
    made = seeded_decoder(folder, num_hidden_layers=1)
    write_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    plan_of(folder, tokens=[256], sequences=[2]).save(folder / "tiny.kime")
    return made


@pytest.fixture(scope="module")
def lm(model, folder):
    return kimectl.load_model(folder / "tiny.kime", "cpu")


@pytest.fixture(scope="module")
def tokenizer(model, folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def run(model, folder, monkeypatch, capsys):
    def run(*words, plan=folder / "tiny.kime"):
        monkeypatch.setattr(sys, "argv", ["kimectl", "run", str(plan), "--device", "cpu", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


def test_texts_and_chats_are_continued_as_by_transformers_and_streams_join_to_the_same(lm, model, tokenizer):
    prompts = ["Once upon", CHAT, "é"]
    ids = [
        tokenizer.encode(prompts[0]),
        tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"],
        tokenizer.encode(prompts[2]),
    ]
    wanted = [tokenizer.decode(greedy(model, each, 12), skip_special_tokens=True) for each in ids]
    assert lm.generate(prompts, 12, stop=[]) == wanted
    assert lm.generate(prompts[0], 12, stop=[]) == wanted[0]
    assert "".join(lm.generate(CHAT, 12, stop=[], stream=True)) == wanted[1]
    pieces = list(lm.generate(prompts, 12, stop=[], stream=True))
    assert ["".join(piece for index, piece in pieces if index == each) for each in range(3)] == wanted


def test_a_stop_token_is_no_part_of_the_text(lm, tokenizer):
    ids = lm.generate(tokenizer.encode("Once upon"), 12, stop=[])
    at = next(at for at in range(1, 12) if ids[at] not in ids[:at] and lm.decode([ids[at]]).isascii())
    assert lm.generate("Once upon", 12, stop=ids[at]) == lm.decode(ids[:at])
    assert "".join(lm.generate("Once upon", 12, stop=ids[at], stream=True)) == lm.decode(ids[:at])


def test_a_stop_text_ends_its_own_result_and_frees_its_pages_at_once(lm, tokenizer):
    options = {"max_new_tokens": 40, "temperature": 50.0, "seed": 1}
    whole, other = lm.generate(["a", CHAT], stop=[], **{**options, "seed": [1, 2]})
    stop = re.search(r"(?<=..)[ -~]{4}", whole)[0]
    assert len(tokenizer.encode(stop)) > 1 and stop not in other
    wanted = whole[: whole.index(stop)]
    assert lm.generate(["a", CHAT], stop=[stop, BOS], **{**options, "seed": range(1, 3)}) == [wanted, other]
    assert "".join(lm.generate("a", stop=stop, stream=True, **options)) == wanted
    ids = lm.generate(tokenizer.encode("a"), stop=stop, **options)
    assert stop in lm.decode(ids) and stop not in lm.decode(ids[:-1])
    (answer,) = answers = lm.answers(["a"], stop, False, **options)
    assert ["".join(each.read()) for each in lm.news(answers)][-1] == ""
    assert answer.request.new == ids and lm.free_tokens == lm.cache_tokens


def test_texts_add_to_the_folders_stop_tokens_and_ids_replace_them(lm):
    stops = lm.prompter.stops
    assert stops("ab") == ({EOS}, ["ab"]) and stops(["<s>"]) == ({BOS, EOS}, [])
    assert stops([0, "ab"]) == ({0}, ["ab"]) and stops([]) == (set(), [])


@pytest.mark.parametrize(
    "variables",
    [{}, {"enable_thinking": False}, {"tools": [{"name": "<é>", "b": 1, "a": None}]}, {"bos_token": "x"}],
)
def test_a_chat_has_the_ids_of_apply_chat_template(lm, tokenizer, variables):
    chat = [*CHAT, {"role": "note", "content": "-"}, {"role": "assistant", "content": "So.", "name": "x"}]
    wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True, **variables)["input_ids"]
    assert lm.tokenize(chat, variables=variables) == [wanted]


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_takes_the_template_for_them(model, folder, tmp_path, in_files):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    named = [{"name": "tool_use", "template": "{{ tools[0].name }}"}, {"name": "default", "template": "b"}]
    write_json(tmp_path / "tokenizer_config.json", chat_template=named)
    if in_files:
        transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
        assert (tmp_path / "chat_template.jinja").exists()
    lm = kimectl.load_model(folder / "tiny.kime", "cpu")
    lm.plan.refit(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for variables, text in (({"tools": [{"name": "f"}]}, "f"), ({"tools": None}, "b")):
        assert theirs.apply_chat_template(CHAT, tokenize=False, **variables) == text
        assert lm.decode(lm.tokenize(CHAT, variables=variables)[0]) == text
    with pytest.raises(InputError, match="continue_final_message is not implemented"):
        lm.tokenize(CHAT, variables={"continue_final_message": True})


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        ([{"role": "nobody", "content": ""}], "prompt 0: the chat template of .* no such role"),
        ([{"content": "a"}], "message 0 is .* a dict with a role"),
        ([*CHAT, "a"], "message 2 is 'a'"),
        ([{"role": "user", "text": "a"}], "message 0 has no content"),
        ([{"role": "user", "content": sys.stdout}], "only JSON's types"),
    ],
)
def test_a_bad_chat_is_refused(lm, chat, message):
    with pytest.raises(InputError, match=message):
        lm.generate(chat)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("\n{% if %}", "line 2 of the chat template"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_clearly(source, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate("m", source, {}).render(CHAT, {})


def llama2_tokenizer():
    """It drops a text's first space, and spells unknown characters as bytes."""
    words = ["<s>", "▁", "▁a", "▁cat", "s", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({word: at for at, word in enumerate(words)}, []))
    steps = tokenizers.decoders
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    made.add_special_tokens(["<s>"])
    return made


def spelled(text):
    return [5 + byte for byte in text.encode()]


@pytest.mark.parametrize(
    ("prompt", "ids", "wanted"),
    [
        ([0, 2], [3, 4, 0, 3], [" cat", "s", "", " cat"]),
        ([], [3, 1, 2], ["cat", " ", " a"]),
        ([2, *spelled("語"), 0], [3], [" cat"]),
        (spelled("語"), [*spelled("日🙂"), 3], ["", "", "日", "", "", "", "🙂", " cat"]),
        ([2], spelled("é語")[:3], ["", "é", "\ufffd"]),
    ],
)
def test_pieces_keep_their_spaces_and_never_split_a_character(prompt, ids, wanted):
    decode = llama2_tokenizer().decode
    pieces = Pieces(decode, prompt)
    assert [pieces.add([each], last=at == len(ids)) for at, each in enumerate(ids, 1)] == wanted
    assert Pieces(decode, prompt).whole(ids) == "".join(wanted)


@pytest.mark.parametrize(
    ("stops", "wanted", "count"),
    [
        (["ts a"], [" ca", "", ""], 3),
        (["at"], [" c"], 1),
        (["s a", "cats a"], [" ", "", ""], 3),
        (["ts!", "é?"], [" ca", "", "ts a", "", "é"], 0),
        (["aé"], [" cat", "s", " ", "", ""], 5),
    ],
)
def test_a_stream_holds_back_only_what_may_start_a_stop_text(stops, wanted, count):
    ids = [3, 4, 2, *spelled("é")]

    def answered(strides):
        request = Request(0, [2], len(ids))
        request.inbox, pieces = Inbox(), []
        answer = Answer(request, True, Pieces(llama2_tokenizer().decode, [2]), stops)
        for end in strides:
            if not answer.ended_by:
                request.new, request.ended = ids[:end], end == len(ids)
                pieces.append("".join(answer.read()))
        assert (answer.ids, answer.ended_by) == ((ids[:count], "stop") if count else (ids, "length"))
        return pieces

    assert answered(range(1, 6)) == wanted and answered([5]) == ["".join(wanted)]


def test_a_refit_renews_the_template_and_the_stop_tokens(model, folder, tmp_path):
    lm = kimectl.load_model(folder / "tiny.kime", "cpu")
    assert "[USER" in lm.decode(lm.tokenize(CHAT)[0])
    seeded_decoder(tmp_path, num_hidden_layers=1)
    write_json(tmp_path / "generation_config.json", eos_token_id=[5, 257])
    lm.plan.refit(tmp_path)
    assert lm.decode(lm.tokenize(CHAT)[0]).endswith("assistant: ") and lm.stop_ids == {5, 257}


def test_generating_imports_no_torch(lm, folder):
    script = (
        "import kimectl, sys; print(kimectl.load_model(sys.argv[1], 'cpu').generate([1], 2), *sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, folder / "tiny.kime"], capture_output=True, text=True
    )
    assert done.stdout.startswith(str(lm.generate([1], 2))), done.stderr
    assert not {"torch", "transformers", "tokenizers"} & set(done.stdout.split())


def test_run_prints_the_answer_as_text_and_its_rate_apart(run, lm):
    options = {"max_new_tokens": 40, "temperature": 50.0, "seed": 1}
    answer = lm.generate("a", **options)
    assert re.search(r"[\0-\x08\x0e-\x1f]", answer)
    status, out, errors = run(
        "--text", "a", *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    )
    assert status == 0 and not re.search(r"[\0-\x08\x0e-\x1f\x7f-\x9f]", out)
    assert re.sub(r"\\(x..|r)|\s", "", out) == re.sub(r"[\0-\x1f\x7f-\x9f\s]", "", answer)
    assert re.fullmatch(
        r"1 token in and \d+ out on cpu: the first after .* ms, .* tokens a second.*\n", errors
    )


def test_run_gives_json_for_each_chat(run, lm):
    texts, system = [CHAT[1]["content"], "b"], CHAT[0]["content"]
    chats = [[CHAT[0], {"role": "user", "content": text}] for text in texts]
    words = ["--text", texts[0], "--text", "b", "--chat", "--system", system, "--max-new-tokens", "5"]
    found = json.loads(run(*words, "--json")[1])
    assert [each["text"] for each in found] == texts
    assert [each["answer"] for each in found] == lm.generate(chats, 5)
    assert [each["ids"] for each in found] == lm.generate(lm.tokenize(chats), 5)
    assert found[0]["ended_by"] == "length" and found[0]["tokens_per_second"] > 0
    assert "\n---\n" in (plain := run(*words))[1] and "cut off" in plain[2]
    stopped = json.loads(run(*words, "--json", "--stop", found[0]["answer"][:2])[1])[0]
    assert (stopped["answer"], stopped["ended_by"]) == ("", "stop") and len(stopped["ids"]) < 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--chat"], "--chat goes with --text"),
        (["--text", "a", "--top-k", "3"], "go with --temperature"),
        (["--text", "a", "--system", "b"], "--system goes with --chat"),
        (["--text", "a", "--pair", "b"], "--pair is for classifying"),
        (["--text", ""], "has no tokens"),
        (["--text", "a", "--max-new-tokens", "600"], "has positions for 512"),
        (["--text", "a" * 70, "--cache-tokens", "64"], "holds 64"),
        (["--text", "a", "--temperature", "-1"], "temperature takes"),
    ],
)
def test_run_refuses_options_that_cannot_work(run, words, message):
    status, out, errors = run(*words)
    assert (status, out) == (2, "") and message in errors


def test_run_refuses_to_chat_with_an_encoder(run, tmp_path):
    seeded(tmp_path, "BertModel")
    plan_of(tmp_path).save(plan := tmp_path / "bert.kime")
    assert "--chat is for a language model" in run("--text", "a", "--chat", plan=plan)[2]
