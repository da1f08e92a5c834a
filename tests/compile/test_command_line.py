"""`compile`, `inspect`, `refit` and `run` as a shell sees them."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kimectl

ROOT = Path(__file__).parents[2]
SPEC = """\
name: größe-模型
dtype: f16
dims: {tokens: [2, 8]}
inputs: {x: [tokens, 8]}
weights: {gate: [3, 8]}
ops:
  y: relu(linear(x, gate))
"""
W = np.arange(-12, 12, dtype=np.float16).reshape(3, 8)
X = np.arange(40, dtype=np.float16).reshape(5, 8) % 7
RUN = "run full.kime --device cpu"


@pytest.fixture(autouse=True)
def folder(tmp_path):
    (tmp_path / "spec.yaml").write_bytes(SPEC.encode())
    files = {"w": {"gate": W}, "other": {"gates": W}, "short": {"gate": W[:2]}, "x": {"x": X}}
    files |= {
        "f32": {"x": X.astype(np.float32)},
        "long": {"x": np.tile(X, (2, 1))},
        "wide": {"x": X.T.copy()},
    }
    for name, tensors in files.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
    kimectl.compile(tmp_path / "spec.yaml").save(tmp_path / "bare.kime")
    kimectl.compile(tmp_path / "spec.yaml", weights=tmp_path / "w.safetensors").save(tmp_path / "full.kime")
    whole = (tmp_path / "full.kime").read_bytes()
    (tmp_path / "cut.kime").write_bytes(whole[:-9])
    (tmp_path / "flipped.kime").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    (tmp_path / "old.kime").write_bytes((tmp_path / "bare.kime").read_bytes())
    save_file({"y": X}, tmp_path / "old.safetensors")
    (tmp_path / "old.json").write_bytes((ROOT / "tests/golden/synthetic-report.json").read_bytes())
    return tmp_path


@pytest.fixture
def start(folder):
    def start(line, **streams):
        return subprocess.Popen(
            [sys.executable, "-m", "kimectl", *line.split()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT), "KIMECTL_CACHE": str(folder / "cache")},
            stderr=subprocess.PIPE,
            # A background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **streams,
        )

    return start


def test_a_spec_is_compiled_refitted_inspected_and_run(cli, folder):
    assert "stripped" in cli("compile", "spec.yaml").stdout
    assert cli("refit", "spec.kime", "--weights", "w.safetensors").returncode == 0
    assert (folder / "spec.kime").read_bytes() == (folder / "full.kime").read_bytes()
    summary = json.loads(cli("inspect", "spec.kime", "--json").stdout)
    buckets = [(bucket["dims"], bucket["launches"]) for bucket in summary["buckets"]]
    assert (summary["name"], buckets) == ("größe-模型", [({"tokens": 2}, 1), ({"tokens": 8}, 1)])
    done = cli("run", "spec.kime", "--device", "cpu", "--inputs", "x.safetensors", "-o", "y.safetensors")
    assert "ran the NumPy reference" in done.stdout
    np.testing.assert_array_equal(
        load_file(folder / "y.safetensors")["y"], np.maximum(X @ W.T, 0), strict=True
    )


def test_check_fills_a_stripped_plan_and_says_what_it_proved(cli):
    done = cli("run", "bare.kime", "--device", "cpu", "--check", "--set", "tokens=7")
    assert done.returncode == 0
    assert re.search(r"(?s)random weights.*\[7, 3\].*no kernel ran", done.stdout)


def check_refusal(cli, folder, line, status, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = cli(*line.split(), CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (status, "")
    assert re.fullmatch(f"(?s)error: .*{message}.*", done.stderr)
    assert done.stderr.count("error:") == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[2, 8]}", "[2, 8}", r"spec\.yaml:3"),
        ("weights:", "wieghts:", r"spec\.yaml:5: .*did you mean 'weights'"),
        ("x, gate", "x, gaet", r"spec\.yaml:7: .*did you mean 'gate'"),
        ("[3, 8]", "[3, 9]", r"spec\.yaml:7: .*\[tokens, 8\] and gate \[3, 9\] differ"),
    ],
)
def test_a_mistake_in_a_spec(cli, folder, old, new, message):
    (folder / "spec.yaml").write_bytes(SPEC.replace(old, new).encode())
    check_refusal(cli, folder, "compile spec.yaml -o old.kime", 2, message)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("compile spec.yaml -o old.kime --weights other.safetensors", 2, "other.safetensors.*'gate'"),
        ("compile spec.yaml -o old.kime --arch sm_75", 2, "unknown architecture 'sm_75'"),
        ("compile spec.yaml -o old.kime --set token=1", 2, "did you mean 'tokens'"),
        ("compile spec.yaml -o spec.yaml", 2, "it is the input"),
        ("compile spec.yaml -o old.kime --tune", 4, "no GPU"),
        ("refit full.kime --weights short.safetensors", 2, r"\[2, 8\]"),
        ("inspect cut.kime", 2, "cut.kime"),
        ("inspect w.safetensors", 2, "w.safetensors is not a plan"),
        ("run flipped.kime --device cpu -o old.safetensors", 2, "flipped.kime.*damaged"),
        ("run absent.kime -o old.safetensors", 2, "cannot read absent.kime"),
        ("run bare.kime --device cpu -o old.safetensors", 2, "stripped.*refit"),
        (
            f"{RUN} -o old.safetensors --inputs f32.safetensors",
            2,
            "f32.safetensors: .*is f32, but must be f16",
        ),
        (f"{RUN} -o old.safetensors --inputs long.safetensors", 2, "tokens=10 is outside"),
        (f"{RUN} -o old.safetensors --inputs wide.safetensors", 2, r"must be \[tokens, 8\]"),
        (f"{RUN} -o old.safetensors --inputs w.safetensors", 2, "no input 'gate'"),
        ("run full.kime -o old.safetensors --device tpu", 2, "unknown device 'tpu'"),
        ("run full.kime -o old.safetensors", 4, "no GPU.*'cpu' runs the NumPy reference"),
        ("bench full.kime --json old.json", 4, "no GPU"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(cli, folder, line, status, message):
    check_refusal(cli, folder, line, status, message)


def test_an_ascii_locale_escapes_what_it_cannot_show(cli, folder):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": ""}
    (folder / "spec.yaml").rename(folder / "é.yaml")
    assert cli("compile", "é.yaml", **ascii_only).returncode == 0
    assert cli("run", "é.kime", "--device", "cpu", "--check", **ascii_only).returncode == 0
    assert r"gr\xf6\xdfe-\u6a21\u578b" in cli("inspect", "é.kime", **ascii_only).stdout
    assert json.loads(cli("inspect", "é.kime", "--json", **ascii_only).stdout)["name"] == "größe-模型"


def test_a_closed_pipe_changes_neither_the_work_nor_the_status(start, folder):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(f"{RUN} -o y.safetensors", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 0)
    assert load_file(folder / "y.safetensors")["y"].shape == (2, 3)


def test_output_to_a_full_disk_is_an_error(start):
    with open("/dev/full", "wb") as full:
        process = start("inspect full.kime --json", stdout=full)
    assert process.communicate()[1].startswith(b"error: cannot write the command's output")
    assert process.returncode == 4


def test_ctrl_c_during_a_compile_exits_130_and_keeps_the_old_file(start, folder):
    lines = "".join(f"  h{index + 1}: tanh(h{index}) + {index}\n" for index in range(2000))
    (folder / "spec.yaml").write_text(f"dtype: f16\ninputs: {{h0: [8]}}\nops:\n{lines}")
    process = start("compile spec.yaml -o old.kime")
    while not any(path.is_file() for path in folder.glob("cache/**/*")):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=60)[1].strip(), process.returncode) == (b"", 130)
    assert (folder / "old.kime").read_bytes() == (folder / "bare.kime").read_bytes()
