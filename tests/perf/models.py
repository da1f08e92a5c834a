"""Whole models beside transformers at its best, and what it costs to build and serve one. It needs a GPU.

python -m tests.perf.models [CASE ...] [--dtype T] [--tune] [--locks FOLDER] [--eager-only] [--profile]

A name selects the cases that start with it. The models have their published configs, and seeded weights.
Each case's peer compiles in a process of its own. Meanwhile each model gets one plan, with those of its usual
buckets that the cases need. A case is measured, with the GPU to itself, as soon as its plan is ready.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import kimectl
from kimectl.base.errors import CheckError, KimeError
from kimectl.base.processes import Worker, call_in_child, child_environment
from kimectl.build.builder import Builder
from kimectl.build.sources import read_source
from kimectl.runtime.core.device import context_of, find_gpu
from kimectl.tune.turns import GpuLock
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
    "bert-ragged": random.Random(0).sample([8 + 248 * index // 63 for index in range(64)], 64),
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


def _model_of(case: str) -> str:
    return case.partition("-")[0] if case in _LENGTHS else "bert"


class Case:
    """One case's model, on both sides."""

    def __init__(self, name: str, dtype: str, device: str = "cuda") -> None:
        import torch
        import transformers

        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False
        transformers.logging.disable_progress_bar()
        self._torch, self._name, self._device = torch, name, device
        architecture, self._config = _MODELS[_model_of(name)]
        self._kind = getattr(transformers, architecture)
        self._dtype = {"f16": torch.float16, "bf16": torch.bfloat16}[dtype]
        self._graphs: dict[str, Any] = {}
        self._errors: dict[str, float] = {}

    def save(self, folder: Path) -> None:
        """Every case of a model has the same weights."""
        with self._torch.device(self._device):
            seeded = seed_weights(self._kind(self._kind.config_class(**self._config)))
        seeded.to(self._dtype).save_pretrained(folder)

    def prepare(self, folder: Path, compiled: bool) -> str:
        """Captures the peers. It says why there is no compiled one, if that failed."""
        torch = self._torch
        self._peer = peer = self._kind.from_pretrained(folder, dtype=self._dtype).to(self._device)
        batch = {name: each.to(self._device) for name, each in batch_for(peer, _LENGTHS[self._name]).items()}
        batch.pop("token_type_ids", None)
        if "pixel_values" in batch:
            batch["pixel_values"] = batch["pixel_values"].to(self._dtype)
        elif batch["attention_mask"].all():
            del batch["attention_mask"]
        self._batch = batch
        self._checked, self._exact = next(iter(outputs_of(peer, batch, "f32", self._device).items()))
        _keep_masks(sys.modules[type(peer).__module__], self._dtype)
        self._capture("eager")
        if compiled:
            torch._dynamo.config.cache_size_limit = 64
            for layer in peer.modules():
                if type(layer).__name__.endswith("Layer"):
                    layer.forward = torch.compile(layer.forward, dynamic=False)
            try:
                self._capture("compiled")
            except RuntimeError as error:
                return f"; NO COMPILED PEER: {str(error)[:300]}"
        return ""

    def _capture(self, side: str) -> None:
        """Records the peer as it now is in a graph, and the error of a replay."""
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
        self._graphs[side], self._errors[side] = graph, self._error(outputs)

    def _error(self, outputs: Mapping[str, Any]) -> float:
        return float(relative_error(outputs[self._checked], self._exact, self._batch.get("attention_mask")))

    def race(self, plans: Mapping[str, Path]) -> str:
        """The last plan is the one in the ratio."""
        sides: dict[str, Callable[[], object]] = {name: each.replay for name, each in self._graphs.items()}
        for name, path in plans.items():
            model = kimectl.load_model(path, self._device)
            error = self._errors[name] = self._error(model(**self._batch))
            if not error <= ERROR_RATIO * self._errors["eager"]:
                raise CheckError(f"the {name} plan is too far from f32: {self._errors}")
            sides[name] = partial(model.plan, _packed(self._torch, model.plan, self._batch))
        times = _in_turns(self._torch, sides | {"model()": partial(model, **self._batch)})
        return (
            f"ratio {min(times[peer] for peer in self._graphs) / times[name]:.2f}; "
            f"us: {', '.join(f'{side} {us:.1f}' for side, us in times.items())}; "
            f"errors: {', '.join(f'{side} {each:.1e}' for side, each in self._errors.items())}"
        )

    def serve(self, path: Path) -> str:
        """The host's time for calls that never repeat a size or an address, and the time to load."""
        torch, model = self._torch, kimectl.load_model(path, self._device)
        model.plan.warm()
        sizes = random.Random(0).sample(range(1, 513), _BURSTS * _BURST)
        batches = [{"input_ids": torch.randint(1000, (1, size), device=self._device)} for size in sizes]
        packed = [_packed(torch, model.plan, batch) for batch in batches]
        plan_us = _host_microseconds(torch, [partial(model.plan, inputs) for inputs in packed])
        model_us = _host_microseconds(torch, [partial(model, **batch) for batch in batches])
        return (
            f"host us at a new size and address: plan {plan_us:.1f}, model() {model_us:.1f}; "
            f"loading {call_in_child(_SECONDS, _load_seconds, path):.2f} s; {model.plan.memory}"
        )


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


def _command(*words: object, **environment: str) -> float:
    started, command = time.perf_counter(), [sys.executable, "-m", "kimectl", *map(str, words)]
    if subprocess.run(command, env=child_environment() | environment).returncode:
        raise CheckError(f"kimectl {words[0]} failed")
    return time.perf_counter() - started


def _build(folder: Path, tune: bool) -> str:
    """With every bucket, from an empty cache. Untuned, it has two cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, used := cores if tune else cores[:2])
    try:
        words = ["compile", folder, "-o", folder / "built.kime", *(["--tune"] if tune else [])]
        return f"{_command(*words, KIMECTL_CACHE=str(folder / 'cache')):.1f} s on {len(used)} cores"
    finally:
        os.sched_setaffinity(0, cores)


class Run:
    """The chosen cases. Each has a folder under `root`, and a model's first case holds its plans."""

    def __init__(self, given: argparse.Namespace, workers: Mapping[str, Worker[Case]], root: Path) -> None:
        self._given, self._workers, self._root = given, workers, root
        self._turns, self._started = GpuLock(), time.perf_counter()
        self.failures = 0

    def all(self) -> None:
        races = [name for name in self._workers if name in _LENGTHS]
        groups = {
            model: [name for name in races if _model_of(name) == model] for model in map(_model_of, races)
        }
        with ThreadPoolExecutor(3 * len(self._workers)) as pool:
            self._saved = saved = {
                name: pool.submit(worker.call, _SECONDS, Case.save, self._root / name)
                for name, worker in self._workers.items()
            }
            plans = {pool.submit(self._plans, names): names for names in groups.values()}
            whole = [pool.submit(self._plans, [_SERVING])] if _SERVING in saved else []
            peers = {name: pool.submit(self._prepare, name) for name in races}
            wait(peers.values())
            self._say("the peers are ready")
            for done in as_completed(plans):
                for name in plans[done]:
                    self._report(name, partial(self._race, name, peers[name], done))
        for done in whole:
            self._report(_SERVING, partial(self._serve, done))
        for done, names in plans.items() if self._given.profile else ():
            for name in names:
                self._report(name, partial(self._profile, name, done))
        for name in (name for name in _BUILDS if name in saved):
            self._report(name, partial(_build, self._root / name, tune=name == "build-tuned"))

    def _say(self, text: str) -> None:
        print(f"[{time.perf_counter() - self._started:3.0f} s] {text}", flush=True)

    def _report(self, name: str, measure: Callable[[], str]) -> None:
        try:
            self._say(f"{name}: {measure()}")
        except Exception as error:  # the other cases go on
            self.failures += 1
            self._say(f"{name}: FAILED: {error if isinstance(error, KimeError) else traceback.format_exc()}")

    def _prepare(self, name: str) -> str:
        self._saved[name].result()
        return self._workers[name].call(_SECONDS, Case.prepare, self._root / name, not self._given.eager_only)

    def _plans(self, names: Sequence[str]) -> dict[str, Path]:
        """Of these cases' model: untuned, and then tuned if it is to be or has a lock."""
        self._saved[names[0]].result()
        folder, given, dims = self._root / names[0], self._given, {}
        stages: dict[str, Path | None] = {"untuned": None}
        if names[0] in _LENGTHS:
            dim, sizes = next(iter(read_source(folder, print).spec.dims.items()))
            dims[dim] = sorted({min(size for size in sizes if size >= sum(_LENGTHS[name])) for name in names})
            lock = given.locks and given.locks / f"{_model_of(names[0])}-{given.dtype}.lock"
            if given.tune or (lock and lock.exists()):
                stages["tuned"] = lock
        for stage, lock in stages.items():
            source = read_source(folder, print, dims, lock)
            with Builder(self._say, tune=given.tune and stage == "tuned", turns=self._turns) as builder:
                source.build(builder, source.values()).save(folder / f"{stage}.kime")
            self._say(f"built {_model_of(names[0])} {stage}, with {dims or 'every bucket'}")
        return {stage: folder / f"{stage}.kime" for stage in stages}

    def _race(self, name: str, peer: Future[str], plans: Future[dict[str, Path]]) -> str:
        note, paths = peer.result(), plans.result()
        with self._workers[name] as worker, self._turns.alone():
            return worker.call(_SECONDS, Case.race, paths) + note

    def _serve(self, plans: Future[dict[str, Path]]) -> str:
        with self._workers[_SERVING] as worker:
            return worker.call(_SECONDS, Case.serve, plans.result()["untuned"])

    def _profile(self, name: str, plans: Future[dict[str, Path]]) -> str:
        lengths, (*_, path) = _LENGTHS[name], plans.result().values()
        sizes = [f"batch={len(lengths)}"]
        if _model_of(name) != "vit":
            sizes = [f"tokens={sum(lengths)}", f"sequences={len(lengths)}"]
        return f"profiled above in {_command('profile', path, *(f'--set={each}' for each in sizes)):.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = [*_LENGTHS, _SERVING, *_BUILDS]
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)}; by default all but the builds")
    parser.add_argument("--dtype", choices=("f16", "bf16"), default="f16")
    parser.add_argument("--tune", action="store_true", help="tune the plans, and time them untuned too")
    parser.add_argument("--locks", type=Path, help="a folder of each model's choices, which --tune writes")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile, which is slow")
    parser.add_argument("--profile", action="store_true", help="afterwards, show each case's launches")
    given = parser.parse_args()
    if unknown := [word for word in given.cases if not any(name.startswith(word) for name in known)]:
        parser.error(f"no case starts with {unknown[0]}")
    names = [name for name in known if name.startswith(tuple(given.cases or [*_LENGTHS, _SERVING]))]
    print(f"{find_gpu().name}, {given.dtype}", flush=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        run = Run(
            given, {name: cleanup.enter_context(Worker(Case, name, given.dtype)) for name in names}, root
        )
        run.all()
    return 1 if run.failures else 0


if __name__ == "__main__":
    from tests.perf import models  # workers must be able to import the classes that they are sent

    sys.exit(models.main())
