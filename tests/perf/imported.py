"""Imported models beside eager PyTorch and torch.compile, each in a CUDA graph. It needs a GPU.

python -m tests.perf.imported [CASE ...] [--output FOLDER] [--tune] [--eager-only] [--cores N]
python -m tests.perf.imported --output FOLDER --table

A name selects the cases that start with it. A case is a model at one batch size, with its published config.
MiniLM is its published ONNX file, and the others come through torch.export with seeded weights. The peers get
channels-last images, cuDNN's search, Inductor's freezing, and the faster of two kinds of fused attention.
BERT's peer is instead the plan of its folder, on texts with no padding.

Each case builds both sides in a process of its own, with empty caches and its own cores. As many do that at
once as there are cores for, and they are then timed one at a time.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import kimectl
from kimectl.base.errors import CheckError
from kimectl.base.processes import Worker
from kimectl.base.text import figure, markdown_lines
from kimectl.runtime.core.device import find_gpu
from tests.model_folders import ERROR_RATIO, relative_error
from tests.perf.running import Log, Result, captured, in_turns, packed, saved_results, starting_with

_IMAGES = ("resnet50", "mobilenet_v3", "efficientnet_b0", "convnext_tiny")
_MODELS = (*_IMAGES, "whisper_encoder", "dinov2", "t5_encoder", "minilm", "bert")
CASES = tuple(f"{model}-{batch}" for model in _MODELS for batch in (1, 32))
_PEERS = ("eager", "compiled", "flash", "folder")
_COLUMNS = (
    *(f"{side} µs" for side in (*_PEERS, "untuned", "tuned")),
    *("ratio", "error over eager's", "torch.compile s", "kimectl s"),
)
# Over eager's. Freezing rounds each filter again once its batch norm is folded in.
_COMPILED_ERRORS = {"compiled": 2.0, "flash": 2.0}
_RESULTS, _SECONDS = "imported.json", 900.0


def _dtype(case: str) -> str:
    """T5's activations overflow in f16."""
    return "bf16" if case.startswith("t5_") else "f16"


def _minilm(models: Any) -> tuple[Any, str]:
    """Its transformers model as a case, and its ONNX file."""
    from huggingface_hub import hf_hub_download

    folder = os.environ.get("KIMECTL_TEST_MODEL") or "sentence-transformers/all-MiniLM-L6-v2"
    file = os.environ.get("KIMECTL_TEST_ONNX")
    module = models.transformers().BertModel.from_pretrained(folder, add_pooling_layer=False)
    case = models.Case(module, models.texts(module.config.vocab_size), 128)
    return case, file or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _with_dense_biases(peer: Any) -> Any:
    """T5 permutes its bias, which no fused attention of PyTorch's then takes."""
    for layer in peer.modules():
        if compute := getattr(layer, "compute_bias", None):
            layer.compute_bias = lambda *sizes, compute=compute, **rest: compute(*sizes, **rest).contiguous()
    return peer


class Case:
    def __init__(self, name: str, root: Path, cores: Sequence[int], device: str = "cuda") -> None:
        self._folder, self._device = root / name, device
        os.sched_setaffinity(0, cores)
        for variable in ("KIMECTL_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = str(self._folder / variable)
        import torch

        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        self._torch, self._models = torch, importlib.import_module("tests.imported_models")
        self._model, _, batch = name.partition("-")
        self._batch, self._file = int(batch), ""
        self._dtype = {"f16": torch.float16, "bf16": torch.bfloat16}[_dtype(name)]
        self._sides: dict[str, Callable[[], object]] = {}
        self._errors: dict[str, float] = {}
        self._seconds: Result = {}

    def prepare(self, compiled: bool) -> None:
        self._load()
        self.add_plan("untuned")
        self._torch.backends.cudnn.benchmark = True
        peer = _with_dense_biases(deepcopy(self._module).to(memory_format=self._torch.channels_last))
        self._capture("eager", peer, "CUDNN")
        if self._model == "bert":
            self._module.save_pretrained(self._folder / "model")
            self._add_folder()
        elif compiled:
            importlib.import_module("torch._inductor").config.freezing = True
            self._capture("compiled", self._torch.compile(peer, dynamic=False), "CUDNN")
            if self._model not in _IMAGES:
                # Another function, with no cached graph, so that the attention is chosen again.
                importlib.import_module("torch._functorch").config.enable_autograd_cache = False
                again = self._torch.compile(lambda **inputs: peer(**inputs), dynamic=False)
                self._capture("flash", again, "FLASH")

    def _load(self) -> None:
        if self._model == "minilm":
            case, self._file = _minilm(self._models)
        else:
            case = self._models.build(self._model, "full")
        # The file's weights are f32, and its plan does not round them all.
        source = case.module.to(self._device, self._torch.float32 if self._file else self._dtype)
        self._module = deepcopy(source).to(self._dtype)
        self._inputs = inputs = case.inputs(self._batch)
        if self._model == "bert":
            inputs["attention_mask"].fill_(1)
        if self._file:
            inputs["token_type_ids"] = self._torch.zeros_like(inputs["input_ids"])
        wide = {name: each.float() if each.is_floating_point() else each for name, each in inputs.items()}
        exact = self._models.by_name(source.float()(**wide))
        self._checked, self._exact = next(iter(exact.items()))

    def _capture(self, side: str, peer: Any, preferred: str) -> None:
        torch, attention = self._torch, self._torch.nn.attention
        inputs = {
            name: each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each
            for name, each in self._inputs.items()
        }
        kinds = (f"{preferred}_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
        with attention.sdpa_kernel(
            [getattr(attention.SDPBackend, each) for each in kinds], set_priority=True
        ):
            started = time.perf_counter()
            peer(**inputs)
            if side == "compiled":
                self._seconds["torch.compile s"] = time.perf_counter() - started
            graph, outputs = captured(partial(peer, **inputs))
        graph.replay()
        self._verify(side, self._models.by_name(outputs)[self._checked])
        # The graph reads the peer's weights and these inputs, so it must keep them.
        self._sides[side] = partial(lambda *_: graph.replay(), peer, inputs)

    def _verify(self, side: str, output: Any) -> None:
        self._errors[side] = float(relative_error(output, self._exact, self._inputs.get("attention_mask")))

    def add_plan(self, side: str, lock: Path | None = None, tune: bool = False) -> None:
        started = time.perf_counter()
        if self._file:
            sizes = dict(zip(("batch_size", "sequence_length"), self._inputs["input_ids"].shape, strict=True))
            plan = kimectl.compile(self._file, dims=sizes, dtype="f16", lock=lock, tune=tune)
        else:
            program = self._torch.export.export(self._module, (), self._inputs)
            plan = kimectl.compile(program, lock=lock, tune=tune)
        loaded = kimectl.load(plan, self._device)
        outputs = loaded(self._inputs)
        self._seconds.setdefault("kimectl s", time.perf_counter() - started)
        self._verify(side, outputs[self._checked] if isinstance(outputs, dict) else outputs)
        self._sides[side] = partial(loaded, self._inputs)
        if lock and self._model == "bert":
            self._add_folder(lock.with_suffix(".folder.lock"), tune)

    def _add_folder(self, lock: Path | None = None, tune: bool = False) -> None:
        dims = {"tokens": [self._inputs["input_ids"].numel()]}
        path = self._folder / ("tuned.kime" if lock else "untuned.kime")
        kimectl.compile(self._folder / "model", dims=dims, lock=lock, tune=tune).save(path)
        model = kimectl.load_model(path, self._device)
        self._verify("folder", model(**self._inputs)[self._checked])
        self._sides["folder"] = partial(model.plan, packed(self._torch, model.plan, self._inputs))

    def race(self) -> Result:
        allowed = {
            side: _COMPILED_ERRORS.get(side, ERROR_RATIO) * self._errors["eager"] for side in self._errors
        }
        if not all(error <= allowed[side] for side, error in self._errors.items()):
            raise CheckError(f"a side is too far from f32: {self._errors}")
        times, own = in_turns(self._sides), "tuned" if "tuned" in self._sides else "untuned"
        return {
            **{f"{side} µs": us for side, us in times.items()},
            "ratio": min(times[peer] for peer in _PEERS if peer in times) / times[own],
            "error over eager's": self._errors[own] / self._errors["eager"],
            **self._seconds,
        }


def markdown(results: Mapping[str, Any]) -> str:
    figures = {name: results[name]["figures"] for name in CASES if name in results}
    columns = [key for key in _COLUMNS if any(key in each for each in figures.values())]
    rows = [
        [f"`{name}`", *(figure(each[key]) if key in each else "" for key in columns)]
        for name, each in figures.items()
    ]
    lines = markdown_lines(["case", *(f">{key}" for key in columns)], rows)
    if ratios := [each["ratio"] for each in figures.values() if "folder µs" not in each]:
        mean, lowest = statistics.geometric_mean(ratios), min(ratios)
        lines += [
            "",
            f"Without BERT, the ratios' geometric mean is {mean:.2f}, and the lowest is {lowest:.2f}.",
        ]
    return "\n".join(lines)


def _measure(given: argparse.Namespace, cores: Mapping[str, Sequence[int]], root: Path, log: Log) -> None:
    """`cores` has those of each case."""

    def race(name: str) -> None:
        prepared[name].result()
        lock = (given.output or root) / f"{name}.lock"
        if given.tune or lock.exists():
            workers[name].call(_SECONDS, Case.add_plan, "tuned", lock, given.tune)
        log.record(name, _dtype(name), workers[name].call(_SECONDS, Case.race))

    with ExitStack() as cleanup:
        workers = {name: cleanup.enter_context(Worker(Case, name, root, own)) for name, own in cores.items()}
        with ThreadPoolExecutor(len(workers)) as pool:
            prepared = {
                name: pool.submit(worker.call, _SECONDS, Case.prepare, not given.eager_only)
                for name, worker in workers.items()
            }
        for name in workers:
            log.attempt(name, race, name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--output", type=Path, help="the folder of the locks and of imported.json")
    parser.add_argument("--tune", action="store_true", help="also time each plan tuned")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile, which is slow")
    parser.add_argument("--cores", type=int, default=2, help="for each case's builds")
    parser.add_argument("--table", action="store_true", help="only print the folder's results; needs no GPU")
    given = parser.parse_args()
    if given.table:
        print(markdown(saved_results(given.output, _RESULTS, parser.error)))
        return 0
    names, cores = starting_with(given.cases, CASES, parser.error) or CASES, sorted(os.sched_getaffinity(0))
    if not 0 < given.cores <= len(cores):
        parser.error(f"--cores must be from 1 to {len(cores)}")
    shares = [cores[end - given.cores : end] for end in range(given.cores, len(cores) + 1, given.cores)]
    with tempfile.TemporaryDirectory() as root:
        log = Log((given.output or Path(root)) / _RESULTS, find_gpu().name)
        for first in range(0, len(names), len(shares)):
            _measure(given, dict(zip(names[first:], shares, strict=False)), Path(root), log)
    return 1 if log.failures else 0


if __name__ == "__main__":
    from tests.perf import imported  # workers must be able to import the class that they are sent

    sys.exit(imported.main())
