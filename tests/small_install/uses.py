"""What a small install must do, and what it must refuse. As a script, it runs inside that install.

Each stage first runs in the full install, which records the results that the small one must give.
"""

import importlib
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import kimectl
from kimectl.tensorio.safetensors import read_tensors

IDS = [[2, 7, 9, 11, 3]]
CHAT = [{"role": "user", "content": "Hi"}]


def plans(folder):
    for path in sorted(folder.glob("golden/*.kime")):
        stored = read_tensors(path.with_suffix(".safetensors"))
        with kimectl.load(path, "cpu") as plan:
            out = {each.name: np.zeros_like(stored[each.name]) for each in plan.outputs}
            plan({each.name: stored[each.name] for each in plan.inputs}, out=out)
        for name, values in out.items():
            np.testing.assert_array_equal(values, stored[name])

    def states(model):
        return model(input_ids=IDS)["last_hidden_state"].astype(float).tolist()

    first, tuned = folder / "encoder", folder / "encoder-tuned"
    with kimectl.load_model(folder / "encoder.kime", "cpu") as model:
        original = states(model)
        model.plan.refit(tuned)
        refitted = states(model)
        model.plan.refit(first / "model.safetensors")
        assert states(model) == original != refitted
        model.plan.refit(dict(read_tensors(tuned / "model.safetensors")))
        assert states(model) == refitted
        model.plan.refit(first, lora=folder / "adapter")
        adapted = states(model)
        model.plan.save(folder / "adapted.kime")
    with kimectl.load_model(folder / "adapted.kime", "cpu") as model:
        assert states(model) == adapted != original
    with kimectl.load_model(folder / "decoder.kime", "cpu") as decoder:
        ids = decoder.generate(IDS, 4, stop=[])
        decoder.plan.refit(folder / "decoder-tuned")
        return [original, refitted, adapted, ids, decoder.generate(IDS, 4, stop=[])]


def texts(folder):
    with kimectl.load_model(folder / "encoder.kime", "cpu") as model:
        model.plan.refit(folder / "encoder-tuned")
        vectors = model.embed(["A cat sleeps.", "Why?"]).tolist()
    with kimectl.load_model(folder / "decoder.kime", "cpu") as decoder:
        return [vectors, decoder.generate("Once", 8, stop=[]), decoder.generate(CHAT, 8, stop=[])]


STAGES = {"plans": plans, "texts": texts}


def record(stage, folder):
    (folder / f"{stage}.json").write_text(json.dumps(STAGES[stage](folder)))


def assert_refused(words, function, *arguments):
    try:
        function(*arguments)
    except kimectl.MachineError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"{function} did not say: {words}")


def check_gpu_path(folder):
    runtime = importlib.import_module("kimectl.runtime")
    for module in pkgutil.walk_packages(runtime.__path__, "kimectl.runtime."):
        importlib.import_module(module.name)
    assert_refused("no GPU", kimectl.load, folder / "golden/format-2.kime")
    assert_refused("no GPU", kimectl.load_model, folder / "decoder.kime")


def check_refusals(stage, folder):
    assert_refused("pip install ", lambda: kimectl.compile(folder / "golden/format-1.yaml"))
    assert_refused("pip install ", lambda: kimectl.compile(folder / "encoder"))
    assert_refused("pip install ", lambda: kimectl.compile_kernel("__global__ void nothing() {}"))
    for command in ([Path(sys.prefix, "bin/kimectl")], [sys.executable, "-m", "kimectl"]):
        done = subprocess.run([*command, "inspect", "encoder.kime"], capture_output=True, text=True)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 4 and line.endswith("pip install kimectl"), done
    if stage == "plans":
        with kimectl.load_model(folder / "decoder.kime", "cpu") as decoder:
            assert_refused("pip install 'tokenizers<1'", decoder.generate, "Once")
            assert_refused("pip install jinja2", decoder.generate, CHAT)


def main(stage, folder):
    assert Path(kimectl.__file__).is_relative_to(sys.prefix)
    recorded = json.loads((folder / f"{stage}.json").read_text())
    for found, wanted in zip(STAGES[stage](folder), recorded, strict=True):
        if isinstance(wanted, str):
            assert found == wanted, (found, wanted)
        else:  # another NumPy may round a sum to the next bf16
            np.testing.assert_allclose(found, wanted, atol=0.05, equal_nan=False)
    check_gpu_path(folder)
    check_refusals(stage, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
