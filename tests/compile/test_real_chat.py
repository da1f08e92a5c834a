"""A published chat model's answer, on the CPU."""

import pytest

from tests.generation_checks import greedy
from tests.model_folders import downloaded, model_of

transformers = pytest.importorskip("transformers")


def test_smollm2_answers_as_it_does_in_transformers():
    folder = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    wanted = greedy(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), prompt, 7)
    with model_of(folder) as lm:
        assert lm.tokenize(chat) == [prompt] and lm.stop_ids == {tokenizer.eos_token_id}
        answer = "".join(lm.generate(chat, 7, stream=True))
    assert answer == tokenizer.decode(wanted) and "Paris" in answer
