"""Whole models beside transformers at its best, and what it costs to build and serve one. It needs a GPU.

python -m tests.perf.models [CASE ...] [--dtype T] [--tune] [--locks FOLDER] [--eager-only]

A name selects the cases that start with it. The models have their published configs, and seeded weights.
Each case prepares in a process of its own, all at once, and then they are measured one at a time.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import kimectl
from kimectl.base.errors import CheckError, KimeError
from kimectl.base.processes import Worker, call_in_child, child_environment
from kimectl.importers.folder import read_folder
from kimectl.runtime.core.device import context_of, find_gpu
from tests.model_folders import ERROR_RATIO, batch_for, outputs_of, relative_error, seed_weights

# transformers' defaults are the base models' published configs.
_MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "bert": ("BertModel", {}),
    "minilm": ("BertModel", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "modernbert": ("ModernBertModel", {}),
    "vit": ("ViTForImageClassification", {"num_labels": 1000}),
}
# The length of each sequence, or a 1 for each image.
_LENGTHS = {
    "bert-1x32": [32],
    "bert-1x128": [128],
    "bert-32x256": [256] * 32,
    "bert-ragged": random.Random(0).choices(range(8, 257), k=64),
    "minilm-64x128": [128] * 64,
    "modernbert-1x128": [128],
    "modernbert-8x2048": [2048] * 8,
    "vit-1": [1],
    "vit-64": [1] * 64,
}
_SERVING, _BUILDS = "serving", ("build-untuned", "build-tuned")  # all of BERT-base
_ROUNDS, _SAMPLE_MS = 9, 15.0
_BURSTS, _BURST = 12, 16
_SECONDS = 900.0


@dataclass(frozen=True)
class Options:
    dtype: str
    tune: bool
    locks: Path | None
    compiled_peer: bool


class Case:
    """One case's model, on both sides."""

    def __init__(self, name: str, folder: Path, options: Options) -> None:
        self._name, self._folder, self._options = name, folder, options
        self._graphs: dict[str, Any] = {}

    def prepare(self) -> None:
        """All that is slow and may share the GPU."""
        import torch
        import transformers

        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        transformers.logging.disable_progress_bar()
        self._torch = torch
        architecture, config = _MODELS[self._name.partition("-")[0] if self._name in _LENGTHS else "bert"]
        kind = getattr(transformers, architecture)
        with torch.device("cuda"):
            seeded = seed_weights(kind(kind.config_class(**config)))
        dtype = {"f16": torch.float16, "bf16": torch.bfloat16}[self._options.dtype]
        seeded.to(dtype).save_pretrained(self._folder)
        if self._name in _BUILDS:
            return
        with ThreadPoolExecutor(1) as pool:
            untuned = pool.submit(self._compile, tune=False)
            if self._name in _LENGTHS:
                self._prepare_peer(kind.from_pretrained(self._folder, dtype=dtype).cuda(), dtype)
            self._plan = untuned.result()

    def _compile(self, tune: bool) -> kimectl.Plan:
        """With the one bucket that the folder's whole plan would use."""
        dims, locks = {}, self._options.locks
        if self._name in _LENGTHS:
            dim, sizes = next(iter(read_folder(self._folder).spec(print).dims.items()))
            dims = {dim: [next(size for size in sizes if size >= sum(_LENGTHS[self._name]))]}
        lock = locks and locks / f"{self._name}-{self._options.dtype}.lock"
        return kimectl.compile(
            self._folder, dims=dims, tune=tune, lock=lock if lock and (tune or lock.exists()) else None
        )

    def _prepare_peer(self, peer: Any, dtype: Any) -> None:
        torch = self._torch
        batch = {name: each.cuda() for name, each in batch_for(peer, _LENGTHS[self._name]).items()}
        batch.pop("token_type_ids", None)
        if "pixel_values" in batch:
            batch["pixel_values"] = batch["pixel_values"].to(dtype)
        elif batch["attention_mask"].all():
            del batch["attention_mask"]
        self._peer, self._batch = peer, batch
        self._checked, self._exact = next(iter(outputs_of(peer, batch, "f32", "cuda").items()))
        _keep_masks(sys.modules[type(peer).__module__], dtype)
        self._errors = {"eager": self._capture("eager")}
        if self._options.compiled_peer:
            torch._dynamo.config.cache_size_limit = 64
            for layer in peer.modules():
                if type(layer).__name__.endswith("Layer"):
                    layer.forward = torch.compile(layer.forward, dynamic=False)
            self._errors["compiled"] = self._capture("compiled")

    def _capture(self, side: str) -> float:
        """Records the peer as it now is in a graph, and gives the error of a replay."""
        torch, attention = self._torch, self._torch.nn.attention
        backends = [getattr(attention.SDPBackend, f"{name}_ATTENTION") for name in ("CUDNN", "EFFICIENT")]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with attention.sdpa_kernel(backends, set_priority=True):
            with torch.cuda.stream(stream):
                for _ in range(2):
                    self._peer(**self._batch)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = self._peer(**self._batch)
        graph.replay()
        self._graphs[side] = graph
        return self._error(outputs)

    def _error(self, outputs: Mapping[str, Any]) -> float:
        return float(relative_error(outputs[self._checked], self._exact, self._batch.get("attention_mask")))

    def measure(self) -> str:
        if self._name in _BUILDS:
            return self._build()
        plans = {"untuned": self._plan} if self._options.tune else {}
        started = time.perf_counter()
        plans["ours"] = self._compile(tune=True) if self._options.tune else self._plan
        note = f"; tuning took {time.perf_counter() - started:.0f} s" if self._options.tune else ""
        return (self._serve(plans["ours"]) if self._name == _SERVING else self._race(plans)) + note

    def _race(self, plans: Mapping[str, kimectl.Plan]) -> str:
        sides: dict[str, Callable[[], object]] = {name: each.replay for name, each in self._graphs.items()}
        for name, plan in plans.items():
            model = kimectl.load_model(plan)
            inputs = _packed(self._torch, model.plan, self._batch)
            error = self._error(model(**self._batch))
            if not error <= ERROR_RATIO * self._errors["eager"]:
                raise CheckError(f"the {name} plan is off by {error:.3g}, and the peers by {self._errors}")
            sides[name] = partial(model.plan, inputs)
        sides["model()"] = partial(model, **self._batch)
        times = _in_turns(self._torch, sides)
        ratio = min(times[name] for name in self._graphs) / times["ours"]
        steps = plan.programs[0].buckets[0].steps
        return (
            f"ratio {ratio:.2f}; us: {', '.join(f'{name} {us:.1f}' for name, us in times.items())}; "
            f"{len(steps)} launches, {sum(step.tuned for step in steps)} tuned; "
            f"error {error:.1e}, {error / self._errors['eager']:.2f} of eager's"
        )

    def _serve(self, plan: kimectl.Plan) -> str:
        """The host's time for calls that never repeat a size or an address, and the time to load."""
        torch, path = self._torch, self._folder / "bert.kime"
        plan.save(path)
        loading = statistics.median(call_in_child(_SECONDS, _load_seconds, path) for _ in range(3))
        model = kimectl.load_model(plan)
        model.plan.warm()
        sizes = random.Random(0).sample(range(1, 513), _BURSTS * _BURST)
        batches = [{"input_ids": torch.randint(1000, (1, size), device="cuda")} for size in sizes]
        packed = [_packed(torch, model.plan, batch) for batch in batches]
        plan_us = _host_microseconds(torch, [partial(model.plan, inputs) for inputs in packed])
        model_us = _host_microseconds(torch, [partial(model, **batch) for batch in batches])
        return (
            f"host us at a new size and address: plan {plan_us:.1f}, model() {model_us:.1f}; "
            f"loading {loading:.2f} s; {model.plan.memory}"
        )

    def _build(self) -> str:
        """From an empty cache. Untuned, it has two cores."""
        cores = sorted(os.sched_getaffinity(0))
        words = ["compile", str(self._folder), "-o", str(self._folder / "bert.kime")]
        if self._name == "build-tuned":
            words.append("--tune")
        else:
            os.sched_setaffinity(0, cores := cores[:2])
        environment = child_environment() | {"KIMECTL_CACHE": str(self._folder / "cache")}
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "kimectl", *words], env=environment, check=True)
        return f"{time.perf_counter() - started:.1f} s on {len(cores)} cores"


def _keep_masks(module: Any, dtype: Any) -> None:
    """Each mask is made once, ready to add. In a capture, transformers would make one even for no padding."""

    def kept(create: Callable[..., Any], made: list[Any], *arguments: Any, **keywords: Any) -> Any:
        if not made:
            mask = create(*arguments, **keywords)
            if mask is not None and not mask.is_floating_point():
                mask = mask.new_zeros(mask.shape, dtype=dtype).masked_fill(~mask, -10000)
            made.append(mask)
        return made[0]

    for name in ("create_bidirectional_mask", "create_bidirectional_sliding_window_mask"):
        if hasattr(module, name):
            setattr(module, name, partial(kept, getattr(module, name), []))


def _packed(torch: Any, plan: kimectl.LoadedPlan, batch: Mapping[str, Any]) -> dict[str, Any]:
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


def _in_turns(torch: Any, sides: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median microseconds of a call, on the GPU's clock. The first round only sizes the samples."""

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
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for turn in range(_ROUNDS):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            samples[name].append(sample(sides[name], counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _host_microseconds(torch: Any, calls: list[partial[Any]]) -> float:
    """In bursts that are too short for the host to wait. Results are kept, so that each has a new address."""
    times = []
    for first in range(0, len(calls), _BURST):
        torch.cuda.synchronize()
        started = time.perf_counter()
        results = [call() for call in calls[first : first + _BURST]]
        times.append((time.perf_counter() - started) * 1e6 / len(results))
    return statistics.median(times)


def _load_seconds(path: Path) -> float:
    """With kimectl imported and CUDA up."""
    load_model = kimectl.load_model
    with context_of(find_gpu()):
        started = time.perf_counter()
        with load_model(path):
            return time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = [*_LENGTHS, _SERVING, *_BUILDS]
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}; by default all but the builds")
    parser.add_argument("--dtype", choices=("f16", "bf16"), default="f16")
    parser.add_argument("--tune", action="store_true", help="tune each case's plan, and time it untuned too")
    parser.add_argument("--locks", type=Path, help="a folder of each case's choices, which --tune writes")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile, which is slow")
    given = parser.parse_args()
    if unknown := [word for word in given.cases if not any(name.startswith(word) for name in known)]:
        parser.error(f"no case starts with {unknown[0]}")
    names = [name for name in known if name.startswith(tuple(given.cases or [*_LENGTHS, _SERVING]))]
    options = Options(given.dtype, given.tune, given.locks, not given.eager_only)
    print(f"{find_gpu().name}, {given.dtype}", flush=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    failures, started = 0, time.perf_counter()
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: cleanup.enter_context(Worker(Case, name, root / name, options)) for name in names}
        with ThreadPoolExecutor(len(names)) as pool:
            prepared: dict[str, Future[None]] = {
                name: pool.submit(worker.call, _SECONDS, Case.prepare) for name, worker in workers.items()
            }
        print(f"prepared in {time.perf_counter() - started:.0f} s", flush=True)
        for name, worker in workers.items():
            try:
                prepared[name].result()
                print(f"{name}: {worker.call(_SECONDS, Case.measure)}", flush=True)
            except KimeError as error:
                failures += 1
                print(f"{name}: FAILED: {error}", flush=True)
            worker.close()
    return 1 if failures else 0


if __name__ == "__main__":
    from tests.perf import models  # workers must be able to import the classes that they are sent

    sys.exit(models.main())
