"""Whole models beside transformers at its best, and what it costs to build and serve one. It needs a GPU.

python -m tests.perf.models [CASE ...] [--output FOLDER] [--dtype T] [--tune] [--eager-only] [--profile]
python -m tests.perf.models --output FOLDER --table

A name selects the cases that start with it. The models have their published configs, and seeded weights.
Windows are tried as a mask, in flex_attention and in FlashAttention.
Each case's peer compiles in a process of its own. Meanwhile each model gets one plan, with those of its usual
buckets that the cases need, and every case is measured. Then the models are tuned in the order given, and
each is measured again. The case build-tuned tunes all of BERT-base, and BERT's cases then use its choices.

The output folder gets each model's lock, and each result in models.json, as they come. A later run adds to
that file, and without --tune, takes its tuned plans from those locks.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import kimectl
from kimectl.base.errors import CheckError
from kimectl.base.processes import Worker, call_in_child
from kimectl.base.text import figure, markdown_lines
from kimectl.build.sources import read_source
from kimectl.planner.lock import read_entries
from kimectl.runtime.core.device import context_of, find_gpu
from tests.model_folders import ERROR_RATIO, batch_for, outputs_of, relative_error, seed_weights
from tests.perf.running import (
    Log,
    Result,
    captured,
    in_turns,
    packed,
    run_command,
    saved_results,
    starting_with,
    tuned_share,
    words,
)

Attend = Callable[[Any, Any, Any], Any]  # from [batch, heads, tokens, size] to [batch, tokens, heads, size]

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
_SERVING, _BUILD_UNTUNED, _BUILD_TUNED = "serving", "build-untuned", "build-tuned"  # all of BERT-base
_CASES = (*_LENGTHS, _SERVING, _BUILD_UNTUNED, _BUILD_TUNED)
_RESULTS = "models.json"
_COLUMNS = (
    "eager µs",
    "compiled µs",
    "flex µs",
    "flash µs",
    "untuned µs",
    "tuned µs",
    "ratio",
    "error over eager's",
)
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

    def prepare(self, folder: Path, compiled: bool) -> None:
        """Captures the peers."""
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
            self._try_capture("compiled")
            if hasattr(peer.config, "local_attention") and "attention_mask" not in batch:
                for side, make in (("flex", _flex_window), ("flash", _flash_window)):
                    self._try_capture(side, make)

    def _try_capture(self, side: str, window: Callable[[int, int, str], Attend] | None = None) -> None:
        """The case is still of use without this side. `window` makes the attention of the local layers."""
        try:
            if window:
                length, reach = self._batch["input_ids"].shape[1], self._peer.config.local_attention // 2
                _attend_locally(self._peer, window(length, reach, self._device))
            self._capture(side)
            if not self._errors[side] <= ERROR_RATIO * self._errors["eager"]:
                raise CheckError(f"it is too far from f32: {self._errors}")
        except Exception as error:
            self._graphs.pop(side, None)
            print(f"{self._name} has no {side} peer: {type(error).__name__}: {str(error)[:300]}", flush=True)

    def _capture(self, side: str) -> None:
        """Records the peer as it now is in a graph, and the error of a replay."""
        attention = self._torch.nn.attention
        backends = [getattr(attention.SDPBackend, f"{name}_ATTENTION") for name in ("CUDNN", "EFFICIENT")]
        with attention.sdpa_kernel(backends, set_priority=True):
            graph, outputs = captured(partial(self._peer, **self._batch))
        graph.replay()
        self._graphs[side], self._errors[side] = graph, self._error(outputs)

    def _error(self, outputs: Mapping[str, Any]) -> float:
        return float(relative_error(outputs[self._checked], self._exact, self._batch.get("attention_mask")))

    def race(self, plans: Mapping[str, Path]) -> Result:
        """The last plan is the one in the ratio."""
        sides: dict[str, Callable[[], object]] = {name: each.replay for name, each in self._graphs.items()}
        with ExitStack() as cleanup:
            for name, path in plans.items():
                model = cleanup.enter_context(kimectl.load_model(path, self._device))
                error = self._errors[name] = self._error(model(**self._batch))
                if not error <= ERROR_RATIO * self._errors["eager"]:
                    raise CheckError(f"the {name} plan is too far from f32: {self._errors}")
                sides[name] = partial(model.plan, packed(self._torch, model.plan, self._batch))
            times = in_turns(sides | {"model()": partial(model, **self._batch)})
        return {
            **{f"{side} µs": us for side, us in times.items()},
            "ratio": min(times[peer] for peer in self._graphs) / times[name],
            "error over eager's": error / self._errors["eager"],
        }

    def serve(self, path: Path) -> Result:
        """The host's time for calls that never repeat a size or an address, and the time to load."""
        torch, model = self._torch, kimectl.load_model(path, self._device)
        model.plan.warm()
        sizes = random.Random(0).sample(range(1, 513), _BURSTS * _BURST)
        batches = [{"input_ids": torch.randint(1000, (1, size), device=self._device)} for size in sizes]
        inputs = [packed(torch, model.plan, batch) for batch in batches]
        return {
            "host µs, packed": _host_microseconds(torch, [partial(model.plan, each) for each in inputs]),
            "host µs, model()": _host_microseconds(torch, [partial(model, **each) for each in batches]),
            "seconds to load": call_in_child(_SECONDS, _load_seconds, path),
            "MiB beside the weights": (model.plan.memory.plans + model.plan.memory.scratch) / 2**20,
        }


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


def _flex_window(length: int, reach: int, device: str) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def near(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (query - key).abs() <= reach

    blocks = create_block_mask(near, None, None, length, length, device)

    def attend(q: Any, k: Any, v: Any) -> Any:
        result: Any = flex_attention(q, k, v, block_mask=blocks)
        return result.transpose(1, 2)

    return attend


def _flash_window(length: int, reach: int, device: str) -> Attend:
    """PyTorch's own FlashAttention takes a window, which its public function does not offer."""
    import torch

    def attend(*tensors: Any) -> Any:
        q, k, v = (each.transpose(1, 2) for each in tensors)
        return torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            None,
            None,
            length,
            length,
            0.0,
            False,
            False,
            window_size_left=reach,
            window_size_right=reach,
        )[0]

    return attend


def _attend_locally(peer: Any, local: Attend) -> None:
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        if options["sliding_window"] is None:
            return sdpa_attention_forward(module, q, k, v, mask, **options)
        return local(q, k, v), None

    peer.config._attn_implementation = name = f"local_{id(local)}"
    AttentionInterface.register(name, attend)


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


def _build(folder: Path, lock: Path | None) -> Result:
    """With every bucket, from an empty cache. With a lock it tunes, and otherwise it has two cores."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, used := cores if lock else cores[:2])
    try:
        given = [
            "compile",
            folder,
            "-o",
            folder / "built.kime",
            *(["--tune", "--lock", lock] if lock else []),
        ]
        earlier = len(read_entries(lock)) if lock and lock.exists() else 0
        seconds = run_command(*given, KIMECTL_CACHE=str(folder / "cache"))
        return {"seconds": seconds, "cores": len(used)} | (
            {"choices at the start": earlier} if earlier else {}
        )
    finally:
        os.sched_setaffinity(0, cores)


def markdown(results: Mapping[str, Any]) -> str:
    races, others = [], []
    for name, each in ((name, results[name]) for name in _CASES if name in results):
        start, found = [f"`{name}`", each["gpu"], each["dtype"]], each["figures"]
        if name in _LENGTHS:
            races.append(start + [figure(found[key]) if key in found else "" for key in _COLUMNS])
        else:
            others.append([*start, words(found)])
    tables = (
        markdown_lines(["case", "GPU", "dtype", *(f">{key}" for key in _COLUMNS)], races),
        markdown_lines(["BERT-base", "GPU", "dtype", "figures"], others),
    )
    return "\n\n".join("\n".join(lines) for lines in tables if lines)


class Run:
    """The chosen cases. Each has a folder under `root`, and a model's first case holds its plans."""

    def __init__(self, given: argparse.Namespace, workers: Mapping[str, Worker[Case]], root: Path) -> None:
        self._given, self._workers, self._root = given, workers, root
        self._output: Path = given.output or root
        self.log = Log(self._output / _RESULTS, find_gpu().name)
        self._races: dict[str, list[str]] = {}  # by model, in the order given
        for name in workers:
            if name in _LENGTHS or name == _BUILD_TUNED:
                self._races.setdefault(_model_of(name), []).extend({name} & _LENGTHS.keys())
        self._plans: dict[str, dict[str, Path]] = {}  # by case

    def all(self) -> None:
        races = [name for names in self._races.values() for name in names]
        with ThreadPoolExecutor(3 * len(self._workers)) as pool:
            saved = {
                name: pool.submit(worker.call, _SECONDS, Case.save, self._root / name)
                for name, worker in self._workers.items()
            }
            for name in races:
                pool.submit(self.log.attempt, name, self._prepare, name, saved[name])
            for names in filter(None, [*self._races.values(), [_SERVING] if _SERVING in saved else []]):
                pool.submit(self.log.attempt, names[0], self._first_plans, names, saved[names[0]])
        self.log.say(f"ready, on the {self.log.gpu} in {self._given.dtype}")
        for name in races:
            self.log.attempt(name, self._race, name)
        if _SERVING in saved:
            self.log.attempt(_SERVING, self._serve)
        if _BUILD_UNTUNED in saved:
            self.log.attempt(_BUILD_UNTUNED, self._build, _BUILD_UNTUNED, None)
        for model, names in self._races.items():
            if whole := model == "bert" and _BUILD_TUNED in saved:
                self.log.attempt(_BUILD_TUNED, self._build, _BUILD_TUNED, self._lock(model))
            if names and (whole or self._given.tune):
                self.log.attempt(model, self._tuned_races, names, not whole)
        for name in races if self._given.profile else ():
            self.log.attempt(name, self._profile, name)

    def _record(self, name: str, result: Result) -> None:
        self.log.record(name, self._given.dtype, result)

    def _lock(self, model: str) -> Path:
        return self._output / f"{model}-{self._given.dtype}.lock"

    def _prepare(self, name: str, saved: Future[None]) -> None:
        saved.result()
        self._workers[name].call(_SECONDS, Case.prepare, self._root / name, not self._given.eager_only)

    def _first_plans(self, names: Sequence[str], saved: Future[None]) -> None:
        saved.result()
        self._add_plan(names, "untuned")
        if names[0] in _LENGTHS and self._lock(_model_of(names[0])).exists():
            self._add_plan(names, "tuned")

    def _add_plan(self, names: Sequence[str], stage: str, tune: bool = False) -> None:
        """One for all these cases, which are of one model."""
        folder, dims = self._root / names[0], {}
        if names[0] in _LENGTHS:
            dim, sizes = next(iter(read_source(folder, print).spec.dims.items()))
            dims[dim] = sorted({min(size for size in sizes if size >= sum(_LENGTHS[name])) for name in names})
        lock, warned = self._lock(_model_of(names[0])) if stage == "tuned" else None, list[str]()
        plan = kimectl.compile(folder, dims=dims, tune=tune, lock=lock, warn=warned.append)
        plan.save(path := folder / f"{stage}.kime")
        for name in names:
            self._plans.setdefault(name, {})[stage] = path
        # A lock may well hold other buckets too.
        for warning in [each for each in warned if "no such work" not in each][:3]:
            self.log.say(warning)
        self.log.say(f"built {_model_of(names[0])} {dims or 'whole'}: {tuned_share(plan)}")

    def _tuned_races(self, names: Sequence[str], tune: bool) -> None:
        self._add_plan(names, "tuned", tune)
        for name in names:
            self.log.attempt(name, self._race, name)

    def _race(self, name: str) -> None:
        self._record(name, self._workers[name].call(_SECONDS, Case.race, self._plans[name]))

    def _serve(self) -> None:
        with self._workers[_SERVING] as worker:
            self._record(_SERVING, worker.call(_SECONDS, Case.serve, self._plans[_SERVING]["untuned"]))

    def _build(self, name: str, lock: Path | None) -> None:
        self._record(name, _build(self._root / name, lock))

    def _profile(self, name: str) -> None:
        lengths, (*_, path) = _LENGTHS[name], self._plans[name].values()
        sizes = [f"batch={len(lengths)}"]
        if _model_of(name) != "vit":
            sizes = [f"tokens={sum(lengths)}", f"sequences={len(lengths)}"]
        run_command("profile", path, *(f"--set={each}" for each in sizes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(_CASES)}; by default all but the builds")
    parser.add_argument("--output", type=Path, help="the folder of the locks and of models.json")
    parser.add_argument("--dtype", choices=("f16", "bf16"), default="f16")
    parser.add_argument("--tune", action="store_true", help="then tune each model, and measure it again")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile, which is slow")
    parser.add_argument("--profile", action="store_true", help="at the end, show each case's launches")
    parser.add_argument("--table", action="store_true", help="only print the folder's results; needs no GPU")
    given = parser.parse_args()
    if given.table:
        print(markdown(saved_results(given.output, _RESULTS, parser.error)))
        return 0
    chosen = starting_with(given.cases, _CASES, parser.error)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: Worker(Case, name, given.dtype) for name in chosen or [*_LENGTHS, _SERVING]}
        run = Run(given, {name: cleanup.enter_context(each) for name, each in workers.items()}, root)
        run.all()
    return 1 if run.log.failures else 0


if __name__ == "__main__":
    from tests.perf import models  # workers must be able to import the classes that they are sent

    sys.exit(models.main())
