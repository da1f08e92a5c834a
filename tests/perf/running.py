"""What the benchmarks of whole models share: capturing a peer, timing sides in turns, and keeping results."""

import json
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NoReturn, TypeVar

from kimectl.base.errors import CheckError, KimeError
from kimectl.base.files import write_file
from kimectl.base.processes import child_environment
from kimectl.base.text import figure
from kimectl.plan.model import Plan
from kimectl.runtime.loaded import LoadedPlan

Result = dict[str, float]
Outputs = TypeVar("Outputs")

_ROUNDS, _SAMPLE_MS = 31, 15.0


def captured(call: Callable[[], Outputs]) -> tuple[Any, Outputs]:
    """A CUDA graph of the call, and the outputs that its replays write."""
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        return graph, call()


def medians(sides: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each side gives one sample a call. They take turns, in random order.

    At the power limit the clocks swing with the load, and a fixed order favours some places by up to 7%.
    """
    random = Random(0)
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name in random.sample(list(sides), len(sides)):
            samples[name].append(sides[name]())
    return {name: statistics.median(times) for name, times in samples.items()}


def in_turns(sides: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median microseconds of a call, on the GPU's clock. The first round only sizes the samples."""
    import torch

    def sample(call: Callable[[], object], calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # so that the GPU is not waiting for the first timed one
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / calls

    counts = {name: max(2, round(_SAMPLE_MS * 1e3 / sample(call, 3))) for name, call in sides.items()}
    return medians({name: partial(sample, call, counts[name]) for name, call in sides.items()}, _ROUNDS)


def packed(torch: Any, plan: LoadedPlan, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A batch in transformers' form, as the plan of a model's folder takes it."""
    if "pixel_values" in batch:
        return dict(batch)
    mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    ids = batch["input_ids"][mask]
    inputs = {
        "input_ids": ids,
        "position_ids": mask.nonzero()[:, 1].clone(memory_format=torch.contiguous_format),
        "token_type_ids": torch.zeros_like(ids),
        "ends": mask.sum(1).cumsum(0).int(),
    }
    return {each.name: inputs[each.name] for each in plan.inputs}


def run_command(*given: object, **environment: str) -> float:
    started, command = time.perf_counter(), [sys.executable, "-m", "kimectl", *map(str, given)]
    if subprocess.run(command, env=child_environment() | environment).returncode:
        raise CheckError(f"kimectl {given[0]} failed")
    return time.perf_counter() - started


def starting_with(words: Sequence[str], cases: Sequence[str], fail: Callable[[str], object]) -> list[str]:
    if unknown := [word for word in words if not any(name.startswith(word) for name in cases)]:
        fail(f"no case starts with {unknown[0]}")
    return list(dict.fromkeys(name for word in words for name in cases if name.startswith(word)))


def tuned_share(plan: Plan) -> str:
    tuned = [step.tuned for bucket in plan.programs[0].buckets for step in bucket.steps]
    return f"{sum(tuned)} of {len(tuned)} launches tuned"


def _read_results(path: Path) -> dict[str, Any]:
    """Each case's GPU, dtype and figures."""
    return json.loads(path.read_text()) if path.exists() else {}


def saved_results(folder: Path | None, file: str, fail: Callable[[str], NoReturn]) -> dict[str, Any]:
    if not (results := _read_results(folder / file) if folder else {}):
        fail(f"--table needs an --output folder that holds {file}")
    return results


def words(result: Result) -> str:
    return "; ".join(
        f"{key}: {value if type(value) is int else figure(value)}" for key, value in result.items()
    )


class Log:
    """Prints what happens, and adds each result to a file as it comes."""

    def __init__(self, path: Path, gpu: str) -> None:
        self._path, self.gpu, self._started = path, gpu, time.perf_counter()
        self.failures = 0

    def say(self, text: str) -> None:
        print(f"[{time.perf_counter() - self._started:3.0f} s] {text}", flush=True)

    def attempt(self, name: str, step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:  # the other cases go on
            self.failures += 1
            self.say(f"{name}: FAILED: {error if isinstance(error, KimeError) else traceback.format_exc()}")

    def record(self, name: str, dtype: str, result: Result) -> None:
        self.say(f"{name}: {words(result)}")
        entry = {"gpu": self.gpu, "dtype": dtype, "figures": result}
        write_file(self._path, json.dumps(_read_results(self._path) | {name: entry}, indent=1))
