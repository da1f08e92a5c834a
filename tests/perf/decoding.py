"""Checking and timing one decoder on both sides. tests/perf/decoders.py describes the method."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import kimectl
from kimectl.base.errors import CheckError
from kimectl.base.sizes import round_up
from tests.model_folders import ERROR_RATIO, relative_error
from tests.perf.running import Result, captured, medians

_CHECKED_STEPS = 4
_PEER_ERROR_RATIO = 1.5  # a peer is dropped only if it is plainly wrong
_BACKENDS = ("CUDNN", "FLASH")
_TRIAL_STEPS, _PREFILL_ROUNDS = 8, 5


@dataclass(frozen=True)
class Case:
    sequences: int
    prompt: int
    new: int

    @property
    def first(self) -> dict[str, int]:
        """The sizes of a step that takes all the prompts."""
        return {"tokens": self.sequences * self.prompt, "sequences": self.sequences}

    @property
    def timed(self) -> dict[str, int]:
        return self.first if self.new == 1 else dict.fromkeys(self.first, self.sequences)

    @property
    def mean_length(self) -> int:
        return self.prompt + self.new // 2

    @property
    def checked(self) -> list[int]:
        """The sequences that are compared with f32."""
        return sorted({0, self.sequences - 1})


def compile_peer(config: Mapping[str, Any], device: str, case: Case, mode: str, turns: Path) -> None:
    """Fills Inductor's cache from one layer, so that several cases can compile at once."""
    from tests.perf.worker import autotune_in_turns

    autotune_in_turns(turns)
    sides = Sides({**config, "num_hidden_layers": 1}, device)
    ids, caches = (
        sides.random_ids(case, case.mean_length),
        sides.llama.caches(case.sequences, case.mean_length),
    )
    first = 0 if case.new == 1 else case.mean_length - 1
    sides.llama.step(ids[:, first:].clone(), caches, first, mode)()


class Sides:
    def __init__(self, config: Mapping[str, Any], device: str) -> None:
        import torch

        from tests.perf.llama import Llama

        torch.set_grad_enabled(False)
        torch._dynamo.config.cache_size_limit = 64
        self._torch, self._device, self.llama = torch, device, Llama(config, device)
        self._peers: dict[Case, Callable[[int], float]] = {}

    def random_ids(self, case: Case, length: int) -> Any:
        ids = np.random.default_rng(0).integers(
            self.llama.config["vocab_size"], size=(case.sequences, length)
        )
        return self._torch.tensor(ids, device=self._device)

    @contextmanager
    def _loaded(self, case: Case, path: Path) -> Iterator[Any]:
        room = (case.sequences + 1) * round_up(case.prompt + case.new + _CHECKED_STEPS + 1, 64)
        with kimectl.load_model(path, self._device, cache_tokens=room) as model:
            model.plan.refit(self.llama.named)
            yield model

    def race(self, case: Case, path: Path, modes: Sequence[str], rounds: int, unchecked: bool) -> Result:
        prompts = self.random_ids(case, case.prompt).tolist()
        steps, rounds = (1, rounds * _PREFILL_ROUNDS) if case.new == 1 else (case.new - 1, rounds)
        with self._loaded(case, path) as model:
            error, fault = self._check(model, case, prompts)
            if fault and not unchecked:
                raise CheckError(fault)
            if fault:
                print(f"WRONG: {fault}", flush=True)
            calls: list[float] = []
            sides = {"µs": partial(_generate, model, prompts, case.new, calls)}
            if modes and case not in self._peers:
                self._peers[case] = self._best_peer(case, modes)
            if modes:
                sides["peer µs"] = partial(self._peers[case], steps)
            times = medians(sides, rounds)
        return {
            **times,
            **({"ratio": times["peer µs"] / times["µs"]} if modes else {}),
            **({"µs with the prompt": float(np.median(calls)) / case.new} if case.new > 1 else {}),
            "error over eager's": error,
        }

    def _reference(self, ids: Any, count: int, weights: Sequence[Any] = ()) -> tuple[Any, Any]:
        """In f32 and in bf16, with the values that `weights` hold once they are quantised."""
        forms = {each.source: each.quantization for each in weights if each.quantization}
        exact, eager = (
            self.llama.logits(ids, count, dtype, forms).cpu().numpy()
            for dtype in (self._torch.float32, self._torch.bfloat16)
        )
        return exact, eager

    def _check(self, model: Any, case: Case, prompts: list[list[int]]) -> tuple[float, str]:
        """The worse of the prompt's and the cached steps' errors over eager's, and what is wrong."""
        count = min(case.new, _CHECKED_STEPS + 1)
        chosen = np.array(model.generate(prompts, max_new_tokens=count, stop=[]))
        sequences, rows = [model.sequence() for _ in prompts], []
        # One prompt at a time fits a step.
        first = [
            model.step({each: ids}, logits="last").logits[each]
            for each, ids in zip(sequences, prompts, strict=True)
        ]
        rows.append([first[index][0] for index in case.checked])
        for ids in chosen.T[:-1]:
            given = {each: [int(token)] for each, token in zip(sequences, ids, strict=True)}
            logits = model.step(given, logits="last").logits
            rows.append([logits[sequences[index]][0] for index in case.checked])
        for each in sequences:
            each.close()
        found, chosen = np.array(rows).swapaxes(0, 1), chosen[case.checked]
        ids = np.concatenate([np.array(prompts)[case.checked], chosen[:, :-1]], axis=1)
        exact, eager = self._reference(
            self._torch.tensor(ids, device=self._device), count, model.plan.weights
        )
        ratios = [
            float(
                relative_error(found[:, part], exact[:, part])
                / relative_error(eager[:, part], exact[:, part])
            )
            for part in (slice(1), slice(1, None))[:count]
        ]
        error = float(np.max(ratios))
        if not error <= ERROR_RATIO:
            return error, f"the logits' errors over eager's, for the prompt and then for steps, are {ratios}"
        # Rounding may choose any token that is this close to the best.
        behind = exact.max(-1) - np.take_along_axis(exact, chosen[..., None], -1)[..., 0]
        if not behind.max() <= 2 * ERROR_RATIO * np.abs(eager - exact).max():
            return error, f"generate chose tokens whose logits are behind the best by {behind.tolist()}"
        return error, ""

    def _best_peer(self, case: Case, modes: Sequence[str]) -> Callable[[int], float]:
        """It gives the microseconds of one of so many steps."""
        from torch.nn.attention import SDPBackend, sdpa_kernel

        ids, first = self.random_ids(case, case.mean_length), 0 if case.new == 1 else case.mean_length - 1
        exact, eager = self._reference(ids[case.checked], 1)
        caches, given = self.llama.caches(*ids.shape), ids[:, first:].clone()
        for row in range(case.sequences):
            own = [[each[row : row + 1] for each in cache] for cache in caches]
            self.llama.step(ids[row : row + 1].clone(), own, 0, "eager")()
        peers = {}
        for mode, backend in product(modes, _BACKENDS):
            try:
                replay = step = self.llama.step(given, caches, first, mode)
                with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
                    if self._device != "cpu":
                        graph, logits = captured(step)
                        replay = partial(_replay, graph, step, logits)
                    given.copy_(ids[:, first:])
                    error = relative_error(replay()[case.checked, None], exact)
                if not error <= _PEER_ERROR_RATIO * relative_error(eager, exact):
                    raise CheckError(f"its logits are off by {error:.3g}")
                peers[f"{mode} {backend.lower()}"] = partial(_steps, replay, given)
            except Exception as failure:  # the others are still of use
                print(f"no {mode} peer with {backend}: {type(failure).__name__}: {failure}"[:300], flush=True)
        if not peers:
            raise CheckError("no peer ran")
        steps = 1 if case.new == 1 else _TRIAL_STEPS
        times = medians({name: partial(peer, steps) for name, peer in peers.items()}, 3)
        print("peers, in µs:", ", ".join(f"{name} {us:.0f}" for name, us in times.items()), flush=True)
        return peers[min(times, key=times.__getitem__)]

    def memory(self, case: Case, path: Path) -> Result:
        """By the driver's count, which takes in the graphs and the code."""
        cuda, prompts = self._torch.cuda, self.random_ids(case, case.prompt).tolist()
        cuda.synchronize()
        free = cuda.mem_get_info()[0]
        with self._loaded(case, path) as model:
            model.warm()
            model.generate(prompts, max_new_tokens=case.new, stop=[])
            used, held = free - cuda.mem_get_info()[0], model.plan.memory
        return {
            "MB beside weights and cache": (used - held.weights - held.state) / 1e6,
            "MB of it in plan.memory": (held.plans + held.scratch) / 1e6,
        }


def _replay(graph: Any, step: object, logits: Any) -> Any:
    """`step` holds tensors that the graph reads."""
    graph.replay()
    return logits


def _steps(replay: Callable[[], object], ids: Any, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        replay()
    ids[:, -1].tolist()
    return (time.perf_counter() - started) * 1e6 / steps


def _stream(model: Any, prompts: list[list[int]], new: int) -> Iterator[int]:
    """The sequence of each token, as it comes."""
    return (index for index, _ in model.generate(prompts, max_new_tokens=new, stop=[], stream=True))


def _generate(model: Any, prompts: list[list[int]], new: int, calls: list[float]) -> float:
    """The microseconds of a step in which all decode, or else of the call. The call's also go to `calls`."""
    times: list[list[float]] = [[] for _ in prompts]
    started = time.perf_counter()
    for index in _stream(model, prompts, new):
        times[index].append(time.perf_counter())
    calls.append((time.perf_counter() - started) * 1e6)
    if any(len(each) != new for each in times):
        raise CheckError(f"generate gave {[*map(len, times)]} tokens, and not {new} each")
    if new == 1:
        return calls[-1]
    # From the last sequence's first token, to the first sequence's last.
    latest, ending = max(each[0] for each in times), min(times, key=lambda each: each[-1])
    if len(shared := [each for each in ending if each >= latest]) < new // 2:
        raise CheckError(f"the sequences decoded together for only {len(shared)} steps")
    return (shared[-1] - shared[0]) * 1e6 / (len(shared) - 1)
