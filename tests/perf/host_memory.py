"""The host's peak memory while Llama-3-8B is compiled, refitted and loaded: python -m tests.perf.host_memory.

It writes a synthetic checkpoint of that model's shapes and an adapter, and runs each job in its own process.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.importers.folder import read_folder
from kimectl.tensorio.mapped import as_bytes
from kimectl.tensorio.safetensors import encode_header

_LIMIT = 2e9
_RANK = 16
_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_ON_GPU = """
import kimectl
with kimectl.load("plain.kime") as plan:
    plan.refit("model", lora="adapter")
    plan.save("plain.kime")
"""


def _write(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    dtype = DType.BF16.numpy
    noise = as_bytes(np.random.default_rng(0).normal(0, 0.02, 1 << 21).astype(dtype))
    with path.open("wb") as file:
        file.write(encode_header([(name, shape, dtype) for name, shape in shapes.items()], {}))
        size = sum(map(math.prod, shapes.values())) * dtype.itemsize
        for start in range(0, size, len(noise)):
            file.write(noise[: size - start])


def _make(folder: Path, layers: int) -> None:
    model, adapter = folder / "model", folder / "adapter"
    model.mkdir()
    adapter.mkdir()
    (model / "config.json").write_text(json.dumps(_CONFIG | {"num_hidden_layers": layers}))
    spec = read_folder(model, config_only=True).spec(print, "bf16", False, {})
    shapes = {weight.source: weight.stored_shape for weight in spec.weights}
    _write(model / "model.safetensors", shapes)
    config = {"peft_type": "LORA", "r": _RANK, "target_modules": "all-linear"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    factors = {
        f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight": own
        for name, shape in shapes.items()
        if name.endswith("_proj.weight")
        for factor, own in (("A", (_RANK, shape[1])), ("B", (shape[0], _RANK)))
    }
    _write(adapter / "adapter_model.safetensors", factors)


def _shares(pid: int) -> int:
    """The resident bytes of a process and its descendants, with each shared page counted once."""
    try:
        (own,) = re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    except (OSError, ValueError):  # it has just ended
        return 0
    return (int(own) << 10) + sum(_shares(int(child)) for child in children.split())


def _measure(folder: Path, title: str, words: Sequence[str]) -> int:
    """Prints two peaks, mapped pages included: the largest process's, and the sampled sum of all."""
    start, total = time.perf_counter(), 0
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    environment |= {"KIMECTL_CACHE": tempfile.mkdtemp(dir=folder)}
    job = subprocess.Popen([sys.executable, *words], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
        total = max(total, _shares(job.pid))
        time.sleep(0.1)
    job.returncode, largest = os.waitstatus_to_exitcode(ended[1]), ended[2].ru_maxrss << 10
    if job.returncode:
        raise SystemExit(f"{title} failed")
    sizes = f"largest process {largest / 1e6:5,.0f} MB, all {total / 1e6:5,.0f} MB"
    print(f"{title:<33}{sizes}, {time.perf_counter() - start:4.0f} s", flush=True)
    return max(largest, total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--gpu", action="store_true", help="also load, refit and save on a GPU")
    parser.add_argument("--folder", help="where the files go: up to 58 GB at 32 layers")
    parser.add_argument("--only", choices=("bf16", "int4"), help="the jobs of one plan")
    options = parser.parse_args()
    kimectl, load = ["-m", "kimectl"], "import kimectl; kimectl.load('plain.kime', '{}').close()"
    compile_, refit = [*kimectl, "compile", "model", "--arch", "sm_90a"], [*kimectl, "refit"]
    merge = ["--weights", "model", "--lora", "adapter"]
    # The jobs of a row follow each other, and the rows run side by side.
    rows = {
        "bf16": {
            "compile": [*compile_, "-o", "plain.kime"],
            "load": ["-c", load.format("cuda" if options.gpu else "cpu")],
            "refit --lora": [*refit, "plain.kime", *merge],
        },
        "int4": {
            "compile --quantize int4": [*compile_, "--quantize", "int4", "-o", "small.kime"],
            "refit --lora, int4": [*refit, "small.kime", *merge],
        },
    }
    if options.gpu:
        rows["bf16"] |= {"load, refit with lora= and save": ["-c", _ON_GPU]}

    with tempfile.TemporaryDirectory(dir=options.folder) as name, ThreadPoolExecutor() as pool:
        _make(Path(name), options.layers)

        def run(jobs: Mapping[str, Sequence[str]]) -> int:
            return max(_measure(Path(name), title, words) for title, words in jobs.items())

        if max(pool.map(run, [rows[options.only]] if options.only else rows.values())) > _LIMIT:
            raise SystemExit(f"a peak is over {_LIMIT / 1e9:g} GB")


if __name__ == "__main__":
    main()
