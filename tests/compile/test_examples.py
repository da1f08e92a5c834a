"""The examples in the README and the docs, each run as far as it goes with no GPU.

A file that an example reads is a small stand-in, chosen by its suffix, unless the page spells it out.
The pages in REAL run on real checkpoints instead, in test_tutorial.py.
"""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import typer
import yaml

import kimectl
from kimectl.bench.report import write_report
from kimectl.callables.loading import split_name
from kimectl.cli import main
from kimectl.cli.app import app
from kimectl.runtime.core.device import list_gpus
from kimectl.tensorio.safetensors import write_tensors
from tests.adapters import write_adapter
from tests.decoder_folders import quantized_decoder, seeded_decoder
from tests.host import test_lora
from tests.host.synthetic_reports import case, report
from tests.host.test_manual import PAGES, ROOT
from tests.onnx_models import onnx_model

SPEC = """
name: mlp
dtype: bf16
dims: {tokens: [16, 128], hidden: 64, layer: 0}
inputs: {x: [tokens, hidden]}
weights: {gate: [64, hidden], up: [64, hidden], down: [hidden, 64]}
ops: {y: "linear(silu(linear(x, gate)) * linear(x, up), down) + x"}
"""
MODEL = """
(float[batch_size, 64] x) => (float[batch_size, 64] y) {
    a = MatMul(x, gate)  b = MatMul(x, up)  h = Mul(a, b)  y = MatMul(h, down)
}
"""
CASES = """
import kimectl
@kimectl.case(sizes={"rows": 4}, inputs=lambda rows: {}, expect=lambda x: x)
def rms_norm(x): ...
"""
WEIGHTS = {name: np.eye(64, dtype=np.float32) for name in ("gate", "up", "down")}
# Other tensors of the stand-in checkpoint, for `init` to find.
LAYERS = {f"model.layers.{name}.weight": WEIGHTS["up"] for name in ("0.mlp.up", "3.self_attn.o_proj")}
WRITTEN = {"-o", "--output", "--json", "--csv", "--html", "--trace", "--junit", "--markdown"}
# These would reach another machine.
REMOTE = re.compile(r"--cluster|cluster=")
DECODERS = {"llama/": seeded_decoder, "llama-awq/": partial(quantized_decoder, layout="awq")}
REAL = ("README.md", "docs/tutorial.md", "docs/models.md", "docs/generation.md")


def blocks(*languages):
    return [
        (page, text.count("\n", 0, match.start()) + 1, match[1])
        for page, text in PAGES.items()
        if page not in REAL
        for match in re.finditer(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


def examples(*languages):
    return [pytest.param(block, id=f"{page}:{line}") for page, line, block in blocks(*languages)]


def commands():
    """Each distinct `kimectl` line of a shell block, and each in a workflow's steps."""
    lines = [block.replace("\\\n", " ") for _, _, block in blocks("sh", "console")]
    for _, _, block in blocks("yaml"):
        jobs = yaml.safe_load(block).get("jobs", {}) if "\njobs:" in block else {}
        lines += [step.get("run", "") for job in jobs.values() for step in job["steps"]]
    found = re.findall(r"^(?:\$ )?(kimectl .*)", "\n".join(lines), re.MULTILINE)
    return list(dict.fromkeys(shlex.join(shlex.split(line, comments=True)) for line in found))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The folder of one file of each kind, named `mlp`."""
    try:
        list_gpus()
    except kimectl.MachineError:
        pass
    else:
        pytest.skip("with a GPU these examples would tune and benchmark")
    folder = tmp_path_factory.mktemp("stand-ins")
    (folder / "mlp.yaml").write_text(SPEC)
    (folder / "mlp.lock").write_text('{"format": 1, "choices": []}')
    (folder / "mlp.csv").write_text("m,n,k\n16,64,64\n")
    (folder / "mlp.cu").write_text("__global__ void scale(float* x) { x[threadIdx.x] *= 2; }")
    (folder / "mlp.py").write_text(CASES)
    write_tensors(folder / "mlp.safetensors", WEIGHTS | LAYERS)
    np.savez(folder / "mlp.npz", gate=WEIGHTS["gate"])
    onnx_model(MODEL, WEIGHTS, folder / "mlp.onnx")
    write_report(report(case()), folder / "mlp.json")
    kimectl.compile(folder / "mlp.yaml", weights=folder / "mlp.safetensors").save(folder / "mlp.kime")
    return folder


@pytest.fixture
def provide(stand_ins, tmp_path, monkeypatch):
    """Makes the file or folder that a word names, if it names one, in an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def provide(word, before=""):
        path = split_name(word.replace("*", "mlp"))[0]
        assert not path.is_absolute() and ".." not in path.parts, f"{word} is outside the reader's folder"
        if path.parts[:1] == ("plans",):
            assert list(ROOT.glob(word)), f"there is no {word}"
        if word in DECODERS:
            pytest.importorskip("transformers")
            DECODERS[word](path)
            return word
        if word.endswith("/") or path.name == "plans":
            path /= "mlp.yaml" if path.name == "plans" else "model.safetensors"
        if not (stand_in := stand_ins / f"mlp{path.suffix}").exists():
            return word
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path if path.suffix == ".csv" and (ROOT / path).exists() else stand_in, path)
        if path.suffix == ".yaml":
            shutil.copy(stand_ins / "mlp.lock", path.with_suffix(".lock"))
        if before == "--budgets":
            path.write_text("- max_spill_bytes: 0")
        elif before == "--waivers":
            path.write_text("")
        elif before == "--inputs":
            write_tensors(path, {"x": np.ones((2, 64), "bfloat16")})
        return word.replace("*", "mlp")

    return provide


def adapt(plan, base, adapter):
    """Replaces these stand-ins by ones whose layers have names that an adapter can have."""
    layers = test_lora.plan_of()
    layers.save(plan, strip=True)
    write_tensors(base / "model.safetensors", test_lora.tensors_of(layers))
    shutil.rmtree(adapter)
    write_adapter(adapter, test_lora.LAYERS)


@pytest.mark.parametrize("line", commands())
def test_a_command_succeeds_or_stops_only_for_want_of_a_gpu(line, provide, monkeypatch, capsys, tmp_path):
    _, name, *words = shlex.split(line)
    for index, (before, word) in enumerate(zip([name, *words], words, strict=False)):
        if before not in {*WRITTEN, "init"}:
            words[index] = provide(word, before)
    if REMOTE.search(line):
        typer.main.get_command(app).commands[name].make_context(name, words)
        return
    for _, _, source in blocks("cuda") if "--instance" in words else ():
        if named := re.match(r"// (\w+\.cu)\n", source):
            Path(named[1]).write_text(source)
    if "--base" in words:
        commit = "-c user.name=Reader -c user.email=reader@example.org commit --allow-empty --message example"
        for step in ("init --initial-branch main", "add .", commit, commit):
            subprocess.run(["git", *step.split()], check=True, capture_output=True)
    if name == "run" and not {"--sanitize", "--device"} & set(words):
        words += ["--device", "cpu"]
    if "--lora" in words:
        adapt(words[0], *(Path(words[words.index(option) + 1]) for option in ("--weights", "--lora")))
    if DECODERS.keys() & words:  # one bucket is quicker to compile
        words += ["--set", "tokens=256", "--set", "sequences=256"]
    if name == "cache":
        monkeypatch.setenv("KIMECTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["kimectl", name, *words])
    with pytest.raises(SystemExit) as ended:
        main()
    output = capsys.readouterr()
    assert not ended.value.code or (ended.value.code == 4 and "no GPU" in output.err), output.out + output.err


@pytest.mark.parametrize("block", examples("python"))
def test_python_runs_up_to_its_first_need_of_a_gpu(block, provide, monkeypatch):
    statements = ast.parse(block).body
    for word in re.findall(r'"([\w./-]+)"', block):
        provide(word)
    monkeypatch.setattr(kimectl, "load", partial(kimectl.load, device="cpu"), raising=False)
    plan = kimectl.load(provide("mlp.kime"))
    names = {"kimectl": kimectl, "plan": plan, "x": np.ones((2, 64), "bfloat16"), **WEIGHTS}
    if "torch" in block:
        names["torch"] = pytest.importorskip("torch")
    for statement in statements:
        if REMOTE.search(text := ast.unparse(statement)) or "cuda" in text:
            break
        try:
            exec(text, names)
        except kimectl.MachineError as error:
            assert "no GPU" in str(error)
            break


@pytest.mark.parametrize("block", examples("yaml"))
def test_yaml_parses_a_whole_spec_compiles_and_budgets_hold(block, write_spec, tmp_path, cli):
    document = yaml.safe_load(block)
    if isinstance(document, list):
        llama = ROOT / "plans/llama3-8b-mlp.yaml"
        done = cli("gate", llama, llama, "--static", "--arch", "sm_90a", "--budgets", write_spec(block))
        assert done.returncode == 0, done.stdout + done.stderr
    elif {"inputs", "ops"} <= document.keys():
        shutil.copytree(ROOT / "kernels/examples", tmp_path, dirs_exist_ok=True)
        assert kimectl.compile(write_spec(block), arch="sm_90a").programs[0].kernels


def test_each_make_target_and_script_exists():
    shell = "\n".join(block for _, _, block in blocks("sh", "console"))
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    named = re.findall(r"(?:^|`)make ([\w-]+)", "\n".join(PAGES.values()), re.MULTILINE)
    assert {"demo", "test"} <= set(named) <= targets
    assert all((ROOT / script).exists() for script in re.findall(r"^python (\S+\.py)", shell, re.MULTILINE))
