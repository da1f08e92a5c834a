"""`kimectl run --text` for a language model."""

import json
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.text import figure
from kimectl.models.language import LanguageModel
from kimectl.models.prompts import Pieces


@dataclass
class _Answer:
    pieces: Pieces
    ids: list[int] = field(default_factory=list)
    text: str = ""


def run_generate(model: LanguageModel, texts: list[str], options: Mapping[str, Any], as_json: bool) -> None:
    """`options` has those of the command's that were given, by their names in Python."""
    options = dict(options)
    is_chat, system = options.pop("chat", False), options.pop("system", None)
    if system is not None and not is_chat:
        raise InputError("--system goes with --chat")
    opening = [] if system is None else [{"role": "system", "content": system}]
    prompts = model.tokenize(
        [[*opening, {"role": "user", "content": each}] for each in texts] if is_chat else texts
    )
    stops = model.stop_ids | model.prompter.stops(options.pop("stop", ()))
    answers = [_Answer(Pieces(model.decode, [] if is_chat else ids)) for ids in prompts]
    stream = model.generate(prompts, stop=stops, stream=True, **options)
    model.warm()

    def add(index: int, ids: Sequence[int]) -> None:
        answers[index].text += (piece := answers[index].pieces.add(ids, last=not ids))
        if index == 0 and not as_json:
            print(piece, end="", flush=True)

    times = [time.perf_counter()]
    try:
        with closing(stream):
            for index, new in stream:
                times.append(time.perf_counter())
                answers[index].ids.append(new)
                if new not in stops:
                    add(index, [new])
        for index in range(len(answers)):
            add(index, [])
    finally:
        if len(times) > 1 and not as_json:
            print()
    # The first token waits for the whole prompt, so it is left out of the rate unless it is the only one.
    timed = times[1:] if len(times) > len(answers) + 1 else times
    rate = (len(timed) - 1) / (timed[-1] - timed[0]) if len(timed) > 1 else 0.0
    cut = [not answer.ids or answer.ids[-1] not in stops for answer in answers]
    if as_json:
        results = [
            {"text": text, "answer": answer.text, "ids": answer.ids, "prompt_tokens": len(ids)}
            | {"ended_by": "length" if is_cut else "stop", "tokens_per_second": rate}
            for text, answer, ids, is_cut in zip(texts, answers, prompts, cut, strict=True)
        ]
        print(json.dumps(results))
        return
    for answer in answers[1:]:
        print(f"\n---\n\n{answer.text}")
    summary = f"{sum(map(len, prompts))} tokens in and {len(times) - 1} out on {model.plan.device}"
    if rate:
        summary += (
            f": the first after {figure(1000 * (times[1] - times[0]))} ms, {figure(rate)} tokens a second"
        )
    print(summary + ("; cut off at the limit of new tokens" if any(cut) else ""), file=sys.stderr)
