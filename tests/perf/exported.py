"""The host's time for an enqueue from C, of whole BERT-base in f16 with seeded weights. It needs a GPU.

python -m tests.perf.exported

Every call that is timed is also checked against the bits that Python's runtime gives.
"""

import ctypes
import random
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kimectl
from kimectl.base.errors import CheckError
from kimectl.base.sizes import resolve
from kimectl.plan.model import Plan
from tests.exported_plans import PROGRAMS, CContext, Library
from tests.model_folders import seed_weights

_BUCKETS = [32, 128, 512]  # as far as one sequence reaches
_BURSTS, _BURST = 24, 8  # too short for the host to wait


class Call(NamedTuple):
    sizes: Mapping[str, int]
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]


def build_bert(folder: Path, device: str) -> Plan:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.device(device), torch.no_grad():
        seed_weights(transformers.BertModel(transformers.BertConfig())).half().save_pretrained(folder)
    return kimectl.compile(folder, dtype="f16", dims={"tokens": _BUCKETS})


def new_call(plan: Plan, tokens: int, device: str) -> Call:
    import torch

    ids, sizes = torch.randint(1000, (tokens,), device=device), {"tokens": tokens, "sequences": 1}
    inputs = {
        "input_ids": ids,
        "position_ids": torch.arange(tokens, device=device),
        "token_type_ids": torch.zeros_like(ids),
        "ends": torch.tensor([tokens], dtype=torch.int32, device=device),
    }
    outputs = {
        each.name: torch.full(resolve(each.shape, sizes), torch.nan, device=device).to(
            getattr(torch, each.dtype.numpy_name)
        )
        for each in plan.outputs
    }
    return Call(sizes, inputs, outputs)


def words_of(library: Library, calls: Sequence[Call]) -> Any:
    """As time_enqueues.c takes them."""
    words = []
    for call in calls:
        tensors = {**call.inputs, **call.outputs}
        words += [call.sizes[dim] for dim in library.dims]
        for each in library.plan.inputs + library.plan.outputs:
            words += [tensors[each.name].data_ptr(), tensors[each.name].nbytes]
    return (ctypes.c_int64 * len(words))(*words)


def time_burst(context: CContext, calls: Sequence[Call] | None) -> float:
    """Microseconds for each call. With none, the context's last one is repeated."""
    library, each = context.library, ctypes.c_double()
    words = words_of(library, calls) if calls else None
    library.check(library.c.time_enqueues(context.handle, _BURST, words, ctypes.byref(each)))
    return each.value


def verify(loaded: kimectl.LoadedPlan, calls: Sequence[Call]) -> None:
    """NaN equals nothing, so an output that was never written fails."""
    for call in calls:
        for name, wanted in loaded(dict(call.inputs)).items():
            if not wanted.equal(call.outputs[name]):
                raise CheckError(f"'{name}' from C differs from Python's at {call.sizes}")


def measure(context: CContext, loaded: kimectl.LoadedPlan) -> dict[str, float]:
    import torch

    plan, sizes = context.library.plan, random.Random(0).sample(range(1, _BUCKETS[-1] + 1), _BURSTS * _BURST)
    first = [new_call(plan, tokens, "cuda") for tokens in (*_BUCKETS, 100)]
    calls = [new_call(plan, tokens, "cuda") for tokens in sizes]
    torch.cuda.synchronize()
    for call in first:
        context.enqueue(call.sizes, {**call.inputs, **call.outputs})
    context.synchronize()
    verify(loaded, first)
    same = [time_burst(context, None) for _ in range(_BURSTS)]
    new = [time_burst(context, calls[start : start + _BURST]) for start in range(0, len(calls), _BURST)]
    verify(loaded, [*first, *calls])
    return {"the same call": statistics.median(same), "a new size and new addresses": statistics.median(new)}


def main() -> None:
    import torch

    with tempfile.TemporaryDirectory() as name:
        folder, side = Path(name), torch.cuda.Stream()
        plan = build_bert(folder / "model", "cuda")
        plan.save(path := folder / "bert.kime")
        library = Library(plan, folder / "project", "-O2", PROGRAMS / "time_enqueues.c")
        launches, gpu = len(plan.programs[0].buckets[1].steps), torch.cuda.get_device_name()
        print(f"BERT-base in f16, {launches} launches at {_BUCKETS[1]} tokens, on the {gpu}")
        started = time.perf_counter()
        with library.load(path) as exported:
            print(f"load: {time.perf_counter() - started:.2f} s")
            with kimectl.load(path) as loaded:
                for label, stream in ("the default stream", 0), ("another stream", side.cuda_stream):
                    for case, microseconds in measure(exported.context(stream), loaded).items():
                        print(f"{label}, {case}: {microseconds:.2f} µs", flush=True)


if __name__ == "__main__":
    main()
