"""Whole commands under full disks, kills, memory caps, awkward paths and each other."""

import json
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kimectl
from tests.host.test_spec_load import EXCESSES, refusal

ROOT = Path(__file__).parents[2]
SPEC = "dtype: f16\ninputs: {x: [8]}\nweights: {w: [4096, 8]}\nops: {y: x * w}\n"
KERNEL = '#include "en-tête.cuh"\n__global__ void fill(float* x) { *x = VALUE; }\n'
W = (np.arange(4096 * 8) % 5).astype(np.float16).reshape(4096, 8)


@pytest.fixture(autouse=True)
def folder(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    (tmp_path / "k.cu").write_text("__global__ void fill(float* x) { *x = 1; }")
    save_file({"w": W}, tmp_path / "w.safetensors")
    return tmp_path


def python(script, *words, folder):
    return subprocess.run(
        [sys.executable, "-B", "-c", f"import resource, signal, sys\n{script}", *words],
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )


def with_room(size, line, folder, on_excess="SIG_IGN"):
    """Past `size` bytes a write fails as on a full disk or, with SIG_DFL, kills the process."""
    script = f"""
signal.signal(signal.SIGXFSZ, signal.{on_excess})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
from kimectl.cli import main; main()"""
    return python(script, *line.split(), folder=folder)


@pytest.mark.parametrize(
    "line",
    [
        "compile spec.yaml --weights w.safetensors -o out/new.kime",
        "refit bare.kime --weights w.safetensors -o out/new.kime",
        "compile k.cu -o out/new.cubin",
    ],
)
def test_a_full_disk_or_a_kill_leaves_the_old_file(cli, folder, line):
    kimectl.compile(folder / "spec.yaml").save(folder / "bare.kime")
    output = folder / line.split()[-1]
    assert cli(*line.split()).returncode == 0
    new = output.read_bytes()
    output.write_bytes(old := new[:-1])  # of the same kind, or it would be refused
    killed = with_room(len(new) // 2, line, folder, "SIG_DFL")
    assert (killed.returncode, output.read_bytes()) == (-signal.SIGXFSZ, old)
    for size in (0, len(new) - 1):
        done = with_room(size, line, folder)
        assert (done.returncode, done.stderr.count("\n")) == (4, 1), done.stderr
        assert done.stderr.startswith(f"error: cannot write out/{output.name}")
        assert [path.read_bytes() for path in output.parent.iterdir()] == [old]
    assert (with_room(len(new), line, folder).returncode, output.read_bytes()) == (0, new)


@pytest.mark.parametrize(("on_excess", "status"), [("SIG_IGN", 4), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_full_disk_or_a_kill_in_tuning_leaves_the_choices_recorded_before(folder, on_excess, status):
    (folder / "spec.yaml").write_text(SPEC.replace("{y: x * w}", "{h: softmax(x * w), y: softmax(h)}"))
    script = f"""
import os, kimectl
from tests.compile.test_lock import Lock, new_selection
selection, lock = new_selection("spec.yaml"), Lock("spec.lock", must_exist=False)
selection.choose_by_model()
first, second = lock.begin(selection)
lock.record(selection, first, "a GPU")
signal.signal(signal.SIGXFSZ, signal.{on_excess})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("spec.lock") + 20,) * 2)
from kimectl.cli import main; main(lambda: lock.record(selection, second, "a GPU"))"""
    done = python(script, folder=folder)
    assert done.returncode == status, done.stderr
    assert [entry["line"] for entry in json.loads((folder / "spec.lock").read_text())["choices"]] == ["h"]


@pytest.mark.parametrize("options", ["", "--debug"])
def test_a_disk_that_is_full_before_the_compile_is_one_error(folder, monkeypatch, options):
    monkeypatch.setenv("KIMECTL_CACHE", str(folder / "cache"))
    done = with_room(0, f"compile k.cu {options}", folder)
    assert (done.returncode, done.stderr.count("\n")) == (4, 1), done.stderr
    assert not [*folder.rglob("*.partial"), *folder.rglob("*.entry"), *folder.rglob("*.cubin")]


def test_every_limit_of_a_spec_is_refused_under_a_memory_cap(folder):
    for index, (content, _) in enumerate(EXCESSES.values()):
        (folder / f"{index}.yaml").write_text(content)
    script = """
import kimectl, kimectl.build.api
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (128 << 20),) * 2)
for path in sys.argv[1:]:
    try:
        kimectl.compile(path, arch="sm_90a")
    except kimectl.InputError as error:
        print(repr(str(error)))"""
    done = python(script, *(f"{index}.yaml" for index in range(len(EXCESSES))), folder=folder)
    assert done.returncode == 0, done.stderr
    for message, excess in zip(done.stdout.splitlines(), EXCESSES, strict=True):
        assert refusal(excess) in message


def test_paths_with_spaces_and_accents(cli, folder):
    name = "mes modèles [v2]/l'été"
    place = folder / name
    place.mkdir(parents=True)
    save_file({"dense.weight": W}, place / "poids à moi.safetensors")
    save_file({"x": np.ones((1, 8), np.float16)}, place / "entrée 1")
    (place / "en-tête.cuh").write_text("#define VALUE 2\n")
    (folder / f"{name}.cu").write_text(KERNEL, encoding="utf-8")

    def run(*words):
        done = cli(*words, KIMECTL_CACHE=f"{place} cache")
        assert done.returncode == 0, done.stderr
        return done.stdout

    advice = run("init", f"{name}.yaml", "--weights", name).partition("next: kimectl ")[2]
    run(*shlex.split(advice), "--set", "tokens=1,", "--arch", "sm_80", "-o", f"{name}.kime")
    run("refit", f"{name}.kime", "--weights", name, "-o", f"{name} 2.kime")
    assert json.loads(run("inspect", f"{name} 2.kime", "--json"))["name"] == "l'été"
    run("run", f"{name} 2.kime", "--device", "cpu", "--inputs", place / "entrée 1", "-o", place / "résultat")
    np.testing.assert_array_equal(load_file(place / "résultat")["y"], [W.sum(axis=1)])
    run("gate", f"{name}.kime", f"{name} 2.kime", "--static", "--markdown", place / "résumé 1.md")
    assert (place / "résumé 1.md").stat().st_size
    for options in ([], ["--debug"]):
        run("compile", f"{name}.cu", "-I", name, "-o", f"{name}.ptx", *options)
        assert "1073741824" in (folder / f"{name}.ptx").read_text(encoding="utf-8")  # 2.0f
    assert f"{place} cache" in run("cache")


def test_concurrent_compiles_of_one_plan_share_an_empty_cache(cli, folder):
    def build(output):
        words = ("compile", "spec.yaml", "--weights", "w.safetensors", "-o", output)
        done = cli(*words, KIMECTL_CACHE=str(folder / "cache"))
        return done.returncode, done.stderr

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(build, ["shared.kime"] * 3)) == [(0, "")] * 3
    assert build("cached.kime") == (0, "")
    assert (folder / "shared.kime").read_bytes() == (folder / "cached.kime").read_bytes()
    assert not list(folder.rglob("*.partial"))
