"""Whole decoders through `generate`, by the wall clock, beside PyTorch at its best. It needs a GPU.

python -m tests.perf.decoders [CASE ...] [--peer MODE] [--tune] [--output FOLDER] [--timeline]
python -m tests.perf.decoders --output FOLDER --table

A name selects the cases that start with it, and `8b-one:int4` quantises one. The models have their published
configs, and seeded weights with a trained model's exponents, which are made on the GPU. A case's plan has
those of the usual buckets that it needs. Its logits, for the prompt and for cached steps, are checked against
f32 before it is timed.

A token's time is that between streamed tokens while all the sequences decode. The peer replays one graph of a
step at the mean length, so it needs no mask and reads no more of the cache than kimectl does. It is in bf16
for the quantised cases too. A prefill's time is that of a whole call for one new token.

Peers and plans compile at once, and then every case is measured. With --tune, each case's timed bucket is
tuned, and the case is measured again. The output folder gets each case's lock, and each result in
decoders.json, as they come. A later run adds to that file, and builds its plans with those locks.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kimectl.base.processes import Worker, call_in_child
from kimectl.base.text import figure, markdown_lines
from kimectl.build.builder import Builder, LockFile
from kimectl.build.sources import Source
from kimectl.importers.folder import read_folder
from kimectl.plan.model import Plan
from kimectl.runtime.core.device import find_gpu
from tests.perf.decoding import Case, Sides, compile_peer
from tests.perf.running import Log, run_command, saved_results, starting_with, tuned_share

_LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_1B = _LLAMA_3 | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_8B = _LLAMA_3 | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
_TINY = _1B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384}
MODELS = {"1b": _1B, "8b": _8B, "tiny": _TINY}
_MEMORY = "memory"
CASES = {
    "1b-one": Case(1, 32, 128),
    "8b-one": Case(1, 1024, 128),
    "8b-batch": Case(32, 1024, 128),
    "1b-prefill": Case(1, 2048, 1),
    "8b-prefill": Case(1, 2048, 1),
    f"8b-{_MEMORY}": Case(32, 1024, 4),  # with every bucket warm
    "tiny-one": Case(1, 20, 16),
    "tiny-batch": Case(3, 20, 16),
    "tiny-prefill": Case(1, 30, 1),
    f"tiny-{_MEMORY}": Case(3, 20, 4),
}
_USUAL: tuple[str, ...] = (
    "1b",
    "8b-one",
    "8b-one:int8",
    "8b-one:int4",
    "8b-batch",
    "8b-prefill",
    f"8b-{_MEMORY}",
)
_USUAL += ("1b-one:lossless", "8b-one:lossless")
_PEERS = ("eager", "compiled", "autotuned")
_QUANTISATIONS = ("int8", "int4", "fp8", "lossless")
_RESULTS = "decoders.json"
_SECONDS = 240.0


def _parts(name: str) -> tuple[str, Case, str | None]:
    """Its model, its sizes and its quantisation."""
    case, _, quantize = name.partition(":")
    return case.partition("-")[0], CASES[case], quantize or None


def build_plan(name: str, root: Path, builder: Builder, lock: Path | None = None) -> Plan:
    """Stripped. If the builder tunes, it has only the timed bucket."""
    (model, case, quantize), dims = _parts(name), {}
    (path := root / name / model).mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(MODELS[model]))
    folder = read_folder(path, config_only=True)
    if _MEMORY not in name:
        usual = folder.spec(print, "bf16").dims
        for dim, size in case.timed.items():
            sizes = {size} if builder.tunes else {size, case.first[dim]}
            fitting = ([each for each in usual[dim] if each >= size] or usual[dim][-1:] for size in sizes)
            dims[dim] = sorted({each[0] for each in fitting})
    spec = folder.spec(print, "bf16", False, dims, quantize)
    # It lacks the buckets that are not timed.
    locked = LockFile(lock, named=builder.tunes, quiet=True) if lock else None
    return Source(spec, locked, None, folder.assets).build(builder)


def markdown(results: dict[str, Any]) -> str:
    columns = list(dict.fromkeys(key for each in results.values() for key in each["figures"]))
    rows = [
        [f"`{name}`", each["gpu"], *(figure(found[key]) if key in found else "" for key in columns)]
        for name, each in results.items()
        for found in [each["figures"]]
    ]
    return "\n".join(markdown_lines(["case", "GPU", *(f">{key}" for key in columns)], rows))


class Run:
    """Each model has a process, which holds its weights and peers. One that a fault ends starts again."""

    def __init__(self, given: argparse.Namespace, workers: dict[str, Worker[Sides]], root: Path) -> None:
        self._given, self._workers, self._root = given, workers, root
        self._output: Path = given.output or root
        self.log = Log(self._output / _RESULTS, "CPU" if given.device == "cpu" else find_gpu().name)
        self._plans: dict[str, Path] = {}

    def all(self, names: list[str]) -> None:
        log, timed = self.log, [name for name in names if _MEMORY not in name]
        peers = {(*_parts(name)[:2], mode) for name in timed for mode in self._modes(name)[1:]}
        with ThreadPoolExecutor(len(peers) + len(names) + len(self._workers)) as pool:
            for model, case, mode in peers:
                pool.submit(log.attempt, f"{model}'s {mode} peer", self._compile_peer, model, case, mode)
            for model, worker in self._workers.items():
                pool.submit(log.attempt, model, worker.call, _SECONDS, id)
            for name in names:
                pool.submit(log.attempt, name, self._build, name)
        log.say(f"ready, on the {log.gpu}")
        for name in filter(self._plans.__contains__, names):
            log.attempt(name, self._measure, name)
        timed = [name for name in timed if name in self._plans]
        for name in timed if self._given.tune else ():
            log.attempt(name, self._tune, name)
        for name in timed if self._given.timeline else ():
            log.attempt(name, self._timeline, name)

    def _modes(self, name: str) -> tuple[str, ...]:
        most = ("none", *_PEERS).index(self._given.peer)
        return _PEERS[: most if _parts(name)[1].timed["tokens"] == 1 else min(most, 2)]

    def _compile_peer(self, model: str, case: Case, mode: str) -> None:
        arguments = MODELS[model], self._given.device, case, mode, self._root / "turns"
        call_in_child(_SECONDS, compile_peer, *arguments)

    def _lock(self, name: str) -> Path:
        return self._output / f"{name.replace(':', '-')}.lock"

    def _build(self, name: str) -> None:
        lock = self._lock(name)
        with Builder(self.log.say, arch="sm_90a" if self._given.device == "cpu" else None) as builder:
            plan = build_plan(name, self._root, builder, lock if lock.exists() else None)
        plan.save(path := self._root / name / "plan.kime")
        self._plans[name] = path
        self.log.say(f"built {name}: {tuned_share(plan)}")

    def _tune(self, name: str) -> None:
        with Builder(self.log.say, tune=True) as builder:
            build_plan(name, self._root, builder, self._lock(name))
        self._build(name)
        self._measure(name)

    def _call(self, name: str, method: Any, *arguments: object) -> Any:
        model, case, _ = _parts(name)
        try:
            return self._workers[model].call(_SECONDS, method, case, self._plans[name], *arguments)
        except Exception:  # it may have ruined the process's context
            self._workers[model].close()
            raise

    def _measure(self, name: str) -> None:
        if _MEMORY in name:
            result = self._call(name, Sides.memory)
        else:
            result = self._call(
                name, Sides.race, self._modes(name), self._given.rounds, self._given.unchecked
            )
        self.log.record(name, _parts(name)[2] or "bf16", result)

    def _timeline(self, name: str) -> None:
        sizes = (f"--set={dim}={size}" for dim, size in _parts(name)[1].timed.items())
        run_command("profile", self._plans[name], "--timeline", *sizes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default {' '.join(_USUAL)}")
    parser.add_argument("--output", type=Path, help=f"the folder of the locks and of {_RESULTS}")
    parser.add_argument(
        "--peer", choices=("none", *_PEERS), default=_PEERS[-1], help="the most work that the peer may take"
    )
    parser.add_argument("--tune", action="store_true", help="then tune each case, and measure it again")
    parser.add_argument("--timeline", action="store_true", help="at the end, show one step of each case")
    parser.add_argument("--rounds", type=int, default=3, help="of generating; a prefill has 20 times as many")
    parser.add_argument("--unchecked", action="store_true", help="time a plan even if its logits are wrong")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu suits the tiny cases")
    parser.add_argument("--table", action="store_true", help="only print the folder's results; needs no GPU")
    given = parser.parse_args()
    if given.table:
        print(markdown(saved_results(given.output, _RESULTS, parser.error)))
        return 0
    names = [
        case + colon + quantize
        for word, colon, quantize in (each.partition(":") for each in given.cases or _USUAL)
        for case in starting_with([word], list(CASES), parser.error)
    ]
    if any(_parts(name)[2] not in (None, *_QUANTISATIONS) for name in names):
        parser.error(f"a colon takes one of {', '.join(_QUANTISATIONS)}")
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        if given.output:
            given.output.mkdir(parents=True, exist_ok=True)
        models = dict.fromkeys(_parts(name)[0] for name in names)
        workers = {each: cleanup.enter_context(Worker(Sides, MODELS[each], given.device)) for each in models}
        run = Run(given, workers, root)
        run.all(list(dict.fromkeys(names)))
    return 1 if run.log.failures else 0


if __name__ == "__main__":
    sys.exit(main())
