"""`kimectl run --text` for a language model."""

import json
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.text import figure
from kimectl.models.language import LanguageModel


def run_generate(model: LanguageModel, texts: list[str], options: Mapping[str, Any], as_json: bool) -> None:
    """`options` has those of the command's that were given, by their names in Python."""
    options = dict(options)
    is_chat, system = options.pop("chat", False), options.pop("system", None)
    if system is not None and not is_chat:
        raise InputError("--system goes with --chat")
    opening = [] if system is None else [{"role": "system", "content": system}]
    prompts = [[*opening, {"role": "user", "content": each}] if is_chat else each for each in texts]
    answers = model.answers(prompts, options.pop("stop", None), stream=True, **options)
    model.warm()
    times = [time.perf_counter()]  # the start, and then each token's
    try:
        with closing(model.news(answers)) as news:
            for answer in news:
                now, before, pieces = time.perf_counter(), len(answer.ids), answer.read()
                times += [now] * (len(answer.ids) - before)
                if answer is answers[0] and not as_json:
                    print(*pieces, end="", flush=True)
    finally:
        if len(times) > 1 and not as_json:
            print()
    # The first token waits for the whole prompt, so it is left out of the rate unless it is the only one.
    timed = times[1:] if len(times) > len(answers) + 1 else times
    rate = (len(timed) - 1) / (timed[-1] - timed[0])
    lengths = [len(answer.request.prompt) for answer in answers]
    if as_json:
        results = [
            {"text": text, "answer": answer.text, "ids": answer.ids, "prompt_tokens": length}
            | {"ended_by": answer.ended_by, "tokens_per_second": rate}
            for text, answer, length in zip(texts, answers, lengths, strict=True)
        ]
        print(json.dumps(results))
        return
    for answer in answers[1:]:
        print(f"\n---\n\n{answer.text}")
    noun = "token" if sum(lengths) == 1 else "tokens"
    summary = (
        f"{sum(lengths)} {noun} in and {len(times) - 1} out on {model.plan.device}: "
        f"the first after {figure(1000 * (times[1] - times[0]))} ms, {figure(rate)} tokens a second"
    )
    if any(answer.ended_by == "length" for answer in answers):
        summary += "; cut off at the limit of new tokens"
    print(summary, file=sys.stderr)
