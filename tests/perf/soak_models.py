"""The soak's two models, their two sets of weights, and the results that a quiet call gives with each."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import kimectl
from tests.decoder_folders import VOCABULARY, seeded_decoder
from tests.model_folders import WORDS, seeded

Array = np.typing.NDArray[Any]

HIDDEN, MOST_TOKENS, MOST_SEQUENCES = 128, 512, 16
_LONGEST_TEXT, _LONGEST_PROMPT, _MOST_NEW = 128, 200, 16
# Of each row of an f16 result against the reference's. The usual error is a tenth of this.
_TOLERANCE = 1e-2
# A batch changes the last bits of logits, which are near 1. A lead of this much outlasts that.
_CLEAR_LEAD = 0.03


@dataclass(frozen=True)
class Batch:
    """A call of the encoder. `outputs` has the quiet results' bytes with each set of weights."""

    inputs: dict[str, Array]
    outputs: list[bytes]


@dataclass(frozen=True)
class Prompt:
    """With each set of weights, its greedy `new` ids, and the bytes of their `logits` when it runs alone."""

    ids: list[int]
    new: list[list[int]]
    logits: list[bytes]


@dataclass(frozen=True)
class Subjects:
    """The models hold the first of their `checkpoints`."""

    encoder: kimectl.LoadedPlan
    decoder: kimectl.LanguageModel
    checkpoints: dict[str, list[Path]]
    batches: list[Batch]
    prompts: list[Prompt]


def as_bytes(arrays: Sequence[Array]) -> bytes:
    return b"".join(each.tobytes() for each in arrays)


def check_close(found: Sequence[Array], reference: Sequence[Array]) -> None:
    """NaN fails it, so no result that equals a quiet one holds any."""
    for ours, wanted in zip(found, reference, strict=True):
        exact = wanted.astype(np.float64)
        errors = np.linalg.norm(ours - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
        if not (errors <= _TOLERANCE).all():
            raise kimectl.CheckError(f"a quiet call is {errors.max():.3g} away from the reference")


def encode(plan: kimectl.LoadedPlan, inputs: dict[str, Array]) -> list[Array]:
    outputs = plan(inputs)
    return [outputs[each.name] for each in plan.outputs]


def decode(model: kimectl.LanguageModel, ids: list[int]) -> Generator[Array, None, None]:
    """The logits of each greedy id, in steps that no other sequence shares."""
    with model.sequence() as sequence:
        for start in range(0, len(ids), model.step_tokens):
            step = model.step({sequence: ids[start : start + model.step_tokens]}, logits="last")
        while True:
            assert step.logits
            yield step.logits[sequence][0]
            step = model.step({sequence: None}, logits="last")


def first_logits(model: kimectl.LanguageModel, ids: list[int], count: int) -> list[Array]:
    with closing(decode(model, ids)) as rows:
        return list(islice(rows, count))


def prepare(folder: Path, device: str, cases: int, threads: int, seed: int, cleanup: ExitStack) -> Subjects:
    """`cases` is the number of batches, and four times that of prompts."""
    random = np.random.default_rng(seed)
    encoders, decoders = ([folder / f"{name}{index}" for index in (0, 1)] for name in ("encoder", "decoder"))
    for index in (0, 1):
        seeded(encoders[index], "BertModel", index, hidden_size=HIDDEN, intermediate_size=2 * HIDDEN)
        seeded_decoder(decoders[index], "Llama", index, intermediate_size=2 * HIDDEN)
    dims = {"tokens": [32, 128, MOST_TOKENS], "sequences": [MOST_SEQUENCES]}
    plan = kimectl.compile(encoders[0], dtype="f16", dims=dims)
    encoder = cleanup.enter_context(kimectl.load(plan, device))
    batches = _batches(encoder, plan, encoders, [_packed(random) for _ in range(cases)])

    plan = kimectl.compile(decoders[0], dtype="f16", dims={"tokens": [1, 8, 128], "sequences": [1, 8]})
    # Room for all that the threads can have open, since a step does not wait for pages.
    decoder = cleanup.enter_context(kimectl.load_model(plan, device, cache_tokens=1024 * threads))
    assert isinstance(decoder, kimectl.LanguageModel)
    prompts = _prompts(
        decoder, decoders, list(islice(_clear_prompts(plan, decoders, random), -(-cases // 4)))
    )
    checkpoints = {"encoder": encoders, "decoder": decoders}
    files = {name: [each / "model.safetensors" for each in pair] for name, pair in checkpoints.items()}
    return Subjects(encoder, decoder, files, batches, prompts)


def _log_uniform(random: np.random.Generator, most: int) -> int:
    return int((most + 1) ** random.random())


def _packed(random: np.random.Generator) -> dict[str, Array]:
    lengths = np.array(
        [_log_uniform(random, _LONGEST_TEXT) for _ in range(_log_uniform(random, MOST_SEQUENCES))]
    )
    lengths = lengths[lengths.cumsum() <= MOST_TOKENS]
    return {
        "input_ids": random.integers(len(WORDS), size=lengths.sum()),
        "position_ids": np.concatenate([np.arange(length) for length in lengths]),
        "token_type_ids": random.integers(2, size=lengths.sum()),
        "ends": lengths.cumsum().astype(np.int32),
    }


def _with_each_set(plan: kimectl.LoadedPlan, folders: Sequence[Path], work: Callable[[], Any]) -> list[Any]:
    """It ends with the first set in place."""
    results = []
    for folder in reversed(folders):
        plan.refit(folder)
        results.append(work())
    return results[::-1]


def _batches(
    encoder: kimectl.LoadedPlan, plan: kimectl.Plan, folders: Sequence[Path], calls: list[dict[str, Array]]
) -> list[Batch]:
    with kimectl.load(plan, "cpu") as reference:
        wanted = _with_each_set(reference, folders, lambda: [encode(reference, each) for each in calls])
    quiet = _with_each_set(encoder, folders, lambda: [encode(encoder, each) for each in calls])
    for ours, theirs in zip(quiet[0] + quiet[1], wanted[0] + wanted[1], strict=True):
        check_close(ours, theirs)
    return [Batch(inputs, list(map(as_bytes, pair))) for inputs, *pair in zip(calls, *quiet, strict=True)]


def _clear_prompts(
    plan: kimectl.Plan, folders: Sequence[Path], random: np.random.Generator
) -> Iterator[tuple[list[int], Array]]:
    """Prompts, with the reference's logits as [sets, new ids, vocabulary] up to the first close choice.

    No batch can change those ids, so `generate` must give them exactly.
    """
    models: list[Any] = [kimectl.load_model(plan, "cpu") for _ in folders]
    for model, folder in zip(models, folders, strict=True):
        model.plan.refit(folder)
    while True:
        ids, clear = random.integers(VOCABULARY, size=_log_uniform(random, _LONGEST_PROMPT)).tolist(), []
        with closing(decode(models[0], ids)) as first, closing(decode(models[1], ids)) as second:
            for rows in islice(zip(first, second, strict=True), _MOST_NEW):
                if np.diff(np.sort(rows)[:, -2:]).min() < _CLEAR_LEAD:
                    break
                clear.append(rows)
        if len(clear) >= 3:
            yield ids, np.swapaxes(clear, 0, 1)


def _prompts(
    decoder: kimectl.LanguageModel, folders: Sequence[Path], clear: list[tuple[list[int], Array]]
) -> list[Prompt]:
    def run_all() -> list[list[Array]]:
        return [first_logits(decoder, ids, wanted.shape[1]) for ids, wanted in clear]

    prompts = []
    for (ids, wanted), *quiet in zip(clear, *_with_each_set(decoder.plan, folders, run_all), strict=True):
        check_close([np.array(quiet)], [wanted])
        prompts.append(Prompt(ids, wanted.argmax(-1).tolist(), list(map(as_bytes, quiet))))
    return prompts
